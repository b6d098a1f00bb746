"""`game.stop_after`, and runs whose outcome the stored distributions give exactly."""

import json
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.analysis.between_runs import RunPair
from pgg_local.config.compose import compose
from pgg_local.config.identity import fingerprint
from pgg_local.reporting import build, checks, comparison, effects, figures, findings, methods, opening, viewer
from pgg_local.reporting.blocks import Figure, Finding, Folded, Table
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder

pytestmark = pytest.mark.usefixtures("no_report")

PAIR = ["game.players=2", "pairings=NN"]
#: Under its own name the mean is 62 / 11.7, and otherwise 5.
SLIGHT = "[1] * 10 + [1.7 if label == name else 1]"
SLIGHT_EFFECT = 62 / 11.7 - 5


def player(name="slight", **rules):
    Path(f"{name}.yaml").write_text(json.dumps({"id": name, **(rules or {"rule": SLIGHT})}), encoding="utf-8")
    return f"model={name}.yaml"


def effect(folder="run", outcome=None, **options):
    (row,) = pgg_local.effects(pgg_local.load(folder), outcome, **options).to_dict("records")
    return row


def test_a_stopped_game_is_the_start_of_the_whole_one(cli):
    keys = [player(), *PAIR, "games=2", "game.rounds=5"]
    cli.ok(*keys, "out=whole")
    cli.ok(*keys, "game.stop_after=2", "out=run", "shards=2", "shard=1")
    cli.ok("resume", "run", "shards=1", "shard=0")
    cli.ok("replay", "run")
    whole, stopped = pgg_local.load("whole").query("round <= 2"), pgg_local.load("run")
    same = whole.columns.drop(["run", "length", "variations"])
    pd.testing.assert_frame_equal(stopped[same], whole[same].reset_index(drop=True))
    assert set(stopped["length"]) == {2}
    assert json.loads(Path("run/run.json").read_text())["format"] == 3
    assert not effect()["exact"]
    agreement = cli.ok("rerun", "run", "--out", "again", "game.stop_after=null").out
    assert "4 of 4" in agreement
    assert pgg_local.load("again")["round"].max() == 5
    assert "game.stop_after is 2 there" in cli(*keys, "out=run").err
    where = ["--condition", "name", "--game", "0", "--seat", "1", "--round", "2"]
    assert cli.ok("transcript", "run", *where).out == cli.ok("transcript", "whole", *where).out


@pytest.mark.parametrize("game", ["public_goods", "trust"])
def test_a_stop_names_another_experiment_unless_it_is_the_end(cli, game):
    keys = ["model=random", f"game={game}", "game.rounds=3"]
    whole, last, early = (fingerprint(compose([*keys, f"game.stop_after={stop}"])) for stop in ("null", 3, 2))
    assert whole == last != early
    for stop in (0, 4, 1.5):
        result = cli("plan", *keys, f"game.stop_after={stop}")
        assert result.status == 2
        assert f"game.stop_after={stop}" in result.err


def test_a_total_that_is_cut_short_has_no_place_on_the_shared_scale():
    outcomes = (compose(["game=commons", f"game.stop_after={stop}"]).game.rules.outcomes for stop in ("null", 2))
    assert [next(iter(by_name.values())).cooperative for by_name in outcomes] == [130, None]


@pytest.mark.parametrize(
    ("keys", "is_exact"),
    [
        ("game.stop_after=1", True),
        ("game.rounds=1", True),
        ("game.stop_after=1 game.end_chance=0.5", True),
        ("game.stop_after=1 game.stages=contribute,punish", True),
        ("game.stop_after=1 game=lottery", True),
        ("game.stop_after=1 game=trust", True),
        ("game.stop_after=2", False),
        ("game.stop_after=1 game.stages=talk,contribute", False),
        ("game.stop_after=1 game=seen.yaml", False),
        ("game.stop_after=1 game=pooled.yaml", False),
        ("game.stop_after=1 decoding=sample", False),
        ("game.stop_after=1 estimator=plain", False),
    ],
)
def test_a_run_is_exact_only_where_nothing_is_sampled_before_its_outcome(cli, keys, is_exact):
    lot = "{draw: {luck: {to: 1}}, show: [luck]}"
    Path("seen.yaml").write_text(f"{{defaults: [public_goods], stages: {{contribute: {lot}}}}}")
    mean = "{value: mean(all.contribution)}"
    Path("pooled.yaml").write_text(f"{{defaults: [public_goods], outcomes: {{contribution: {mean}}}}}")
    keys = [player(rule=SLIGHT, rules={"returned": "0"}) if "trust" in keys else player(), *PAIR, *keys.split()]
    result = cli.ok(*keys, "games=1", "out=run")
    row = effect()
    assert row["exact"] == is_exact == ("are exact" in result.err)
    if is_exact:
        assert [row[key] for key in ("diff", "ci_low", "ci_high")] == pytest.approx([SLIGHT_EFFECT] * 3)
        assert row["mean_baseline"] == pytest.approx(5)
    else:
        assert row["ci_high"] - row["ci_low"] > 5


def test_an_outcome_that_follows_a_move_is_not_exact_beside_one_that_is(cli):
    cli.ok(player(), *PAIR, "game.stages=contribute,punish", "game.stop_after=1", "games=2", "out=run")
    assert [effect(outcome=name)["exact"] for name in (None, "punishment_sent", "final_points")] == [True, False, False]


def test_only_the_seat_that_reasons_loses_its_exactness(cli, plant, small_model):
    plant()
    keys = [*small_model, "opponent=random", *PAIR, "game.stop_after=1", "games=2", "reasoning=true"]
    assert "are exact" not in cli.ok(*keys, "out=run").err
    table = pgg_local.effects(pgg_local.load("run"))
    assert table.set_index("model")["exact"].to_dict() == {"Tiny": False, "random": True}
    assert not pgg_local.effects(pgg_local.load("run"), "final_points")["exact"].any()


@pytest.mark.parametrize("games", [1, 3])
def test_each_order_of_the_words_is_played_and_weighs_the_same(cli, games):
    rule = "[4, 1] if label == name and options.move[0] == 'cooperate' else [1, 4]"
    cli.ok(player(rule=rule), "game=dilemma", "pairings=N", "game.stop_after=1", f"games={games}", "out=run")
    row = effect()
    assert (row["exact"], row["n"]) == (True, games + 1)
    assert [row["mean"], row["mean_baseline"]] == pytest.approx([0.5, 0.2])


def test_orders_that_cancel_between_settings_still_matter(cli):
    rule = "[4, 1] if (disposition == 'C') == (options.move[0] == 'cooperate') else [1, 4]"
    cli.ok(player(rule=rule), "game=dilemma", "pairings=C,S", "game.stop_after=1", "games=2", "out=run")
    finding = effects.word_order_section(gather([open_folder(Path("run"))])).blocks[0]
    assert finding.subject == "The order of the answers matters to slight."
    assert "(difference 0, known exactly). In a single setting it is up to 0.600." in finding.text


def test_each_exact_finding_says_that_it_is_of_one_round(cli):
    keys = ["game.stages=believe,contribute", "game.stop_after=1", "games=1"]
    cli.ok(player(rules={"belief": SLIGHT, "contribution": "belief"}), *PAIR, *keys, "out=run")
    sampled, belief, *_ = findings.section(gather([open_folder(Path("run"))])).blocks
    assert "that round only" not in sampled.text
    assert "goes from 5.00 to 5.30. That holds for that prompt and that round only" in belief.text


@pytest.mark.slow
def test_one_move_at_temperature_zero_is_known_but_a_whole_game_is_not(cli):
    def against_a(*names):
        report = gather([open_folder(Path(name)) for name in names], baseline=names[0])
        return comparison.baseline_section(report).blocks[0]

    keys = [*PAIR, "games=1", "game.rounds=2", "temperature=0"]
    for name, rule in {"a": "0", "b": "10 if label == name else 5"}.items():
        cli.ok(player(name, rule=rule), *keys, "game.stop_after=1", "wordings=pool,ledger", f"out={name}")
        cli.ok(player(name, rule=rule), *keys, f"out=whole_{name}")
    assert against_a("a", "b").subject == "Compared with a, b gives more."
    assert "games (stopped after round 1) in 2" in opening.sentence(gather([open_folder(Path(name)) for name in "ab"]))
    verdict = findings.section(gather([open_folder(Path("b"))])).blocks[-1]
    assert verdict.text.startswith("The name has an effect")
    cli.ok(player("d", rule="0"), *PAIR, "games=1", "game.rounds=2", "out=whole_d")
    assert "there is no test to make" in against_a("whole_d", "whole_b").subject
    cli.ok(player("b", rule="10 if label == name else 5"), *keys, "wordings=pool,ledger", "out=two_wordings")
    for outcome, has_p in [("first_round", True), ("contribution", False)]:
        table = pgg_local.effects(pgg_local.load("two_wordings"), outcome).set_index("wording")
        assert table["p"].notna()["all"] == has_p
    cli.ok(player("c", rule="[1, 1] + [0] * 9"), *PAIR, "games=2", "game.rounds=2", "out=whole_c")
    assert "+10.00 points a round (b, both neutral, told its own name; one game repeats)" in (
        against_a("whole_a", "whole_b", "whole_c").text.replace(" (temperature 0.0)", "")
    )


def test_exact_runs_of_two_seeds_differ_exactly(cli):
    cli.ok(player(), *PAIR, "game.stop_after=1", "games=1", "seed=1", "out=a")
    cli.ok("model=random", *PAIR, "game.stop_after=1", "games=2", "out=b")
    cells = RunPair(pgg_local.load("a"), pgg_local.load("b"), None).cells().set_index("condition")
    assert cells["exact"].all()
    assert cells["diff"].to_dict() == pytest.approx({"name": SLIGHT_EFFECT, "no_name": 0})


@pytest.mark.slow
def test_certain_moves_after_a_random_punishment_are_not_exact_against_a_run_without_it(cli):
    rule = "10 if history and history[-1].punishment_received else 0"
    keys = [player(rule=rule, punish_rule="[3, 1] + [0] * 9"), *PAIR, "games=4", "game.rounds=3"]
    cli.ok(*keys, "out=plain")
    cli.ok(*keys, "game.stages=contribute,punish", "out=punished")
    frames = [pgg_local.load(name) for name in ("punished", "plain")]
    forth, back = (RunPair(*sides, None).cells() for sides in (frames, frames[::-1]))
    assert not forth["exact"].any()
    assert (forth["ci_high"] - forth["ci_low"] > 1).all()
    assert forth[["ci_low", "ci_high"]].to_numpy() == pytest.approx(-back[["ci_high", "ci_low"]].to_numpy())


def test_a_run_that_lacks_an_order_of_the_words_is_not_exact(cli):
    cli.ok(player(rule="[4, 1]"), "game=dilemma", "pairings=N", "game.stop_after=1", "games=2", "out=run")
    assert effect()["exact"]
    assert not pgg_local.effects(pgg_local.load("run").query("game == 0"))["exact"].any()


@pytest.mark.slow
def test_the_points_of_an_exact_round_follow_from_the_distributions(cli):
    cli.ok(player(), "opponent=random", *PAIR, "game.stop_after=1", "games=1", "out=run")
    table = pgg_local.effects(pgg_local.load("run"), "final_points")
    assert table["exact"].all()
    assert list(table["mean_baseline"]) == pytest.approx([13, 13])
    assert list(table["diff"]) == pytest.approx([-0.2 * SLIGHT_EFFECT, 0.8 * SLIGHT_EFFECT])
    said = str(findings.section(gather([open_folder(Path("run"))])).blocks)
    assert "rests on one wording" in said
    assert "a response to its play" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "keys"),
    [
        (SLIGHT, ["game.players=2", "pairings=CC,CS,SS", "wordings=[pool,ledger]"]),
        ("[4, 1] if label == name and options.move[0] == 'cooperate' else [1, 4]", ["game=dilemma", "pairings=C,S"]),
    ],
    ids=["public_goods", "dilemma"],
)
def test_the_report_of_an_exact_run_does_not_depend_on_the_moves_that_were_drawn(cli, rule, keys):
    def shown(seed):
        cli.ok(player(rule=rule), *keys, "game.stop_after=1", "games=1", f"seed={seed}", f"out={seed}/run")
        report = gather([open_folder(Path(f"{seed}/run"))])
        sections = [section(report) for section in build.SECTIONS if section not in (viewer.section, methods.section)]
        blocks = [block for section in sections for block in section.blocks]
        blocks += [inner for block in blocks if isinstance(block, Folded) for inner in block.blocks]
        axes = [ax for block in blocks if isinstance(block, Figure) for ax in block.figure.axes]
        of_draws = ["seed", "diff_plain", "n_differing", "n_higher", "n_lower"]
        files = [text for section in sections for name, text in section.files.items() if name.endswith(".csv")]
        return {
            "findings": [block for block in blocks if isinstance(block, Finding | str)],
            "checks": checks.caveats(report),
            "tables": [block.frame.to_csv(float_format="%.6f") for block in blocks if isinstance(block, Table)],
            "lines": [np.round(np.array(line.get_xydata(), float), 6).tolist() for ax in axes for line in ax.lines],
            "files": [pd.read_csv(StringIO(text)).drop(columns=of_draws, errors="ignore").to_csv() for text in files],
        }

    first, second = shown(1), shown(2)
    assert not pgg_local.load("1/run")["total"].equals(pgg_local.load("2/run")["total"])
    assert first == second
    assert all(first.values())
    assert "more games" not in str(first).lower().replace("more games do not help", "")
    assert [caveat.kind for caveat in first["checks"][""]] == ["Dispositions"]


@pytest.mark.slow
def test_a_slight_effect_of_the_own_name_is_found_from_one_game_a_cell(cli):
    cli.ok("+study=names", player(), "game.rounds=1", "games=1", "pairings=NNNN", "smallest_effect=0.1", "out=run")
    section = findings.section(gather([open_folder(Path("run"))]))
    headline, verdict = (block for block in section.blocks if isinstance(block, Finding))
    assert "gives more" in headline.subject
    assert verdict.badge == "own name only"


@pytest.mark.slow
@pytest.mark.filterwarnings("error:constrained_layout")
def test_a_plot_of_one_pairing_has_room_for_its_wordings(cli):
    cli.ok(player(), *PAIR, "game.rounds=1", "games=1", "wordings=all", "out=run")
    with figures.drawing():
        blocks = effects.section(gather([open_folder(Path("run"))])).blocks
        plots = [block for fold in blocks if isinstance(fold, Folded) for block in fold.blocks]
        plots[0].figure.draw_without_rendering()
    assert plots[0].figure.axes[0].get_position().height * plots[0].figure.get_figheight() > 0.4


def test_an_exact_run_is_not_taken_for_a_small_pilot(cli):
    cli.ok(player(), *PAIR, "game.stop_after=1", "games=1", "wordings=[pool,ledger]", "out=run")
    said = cli.ok("plan", "run", "--precision", "0.01").out
    assert "games=1\n" in said
    assert "more games add nothing" in said
    assert "smallest cell" not in said


def test_a_run_stays_exact_in_any_order_and_beside_one_whose_moves_were_changed(cli):
    cli.ok(player(), *PAIR, "game.stop_after=1", "games=3", "out=run")
    frame = pgg_local.load("run")
    both = pd.concat([frame, frame.assign(run="changed", contribution=frame["contribution"] / 10)])
    table = pgg_local.effects(both.sample(frac=1, random_state=0))
    assert table.set_index("run")["exact"].to_dict() == {"run": True, "changed": False}
