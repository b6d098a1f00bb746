"""The stage `believe`, the accuracy of beliefs, and the label's route through them."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pgg_local.analysis import probes as summaries
from pgg_local.config.files import builtin_names
from pgg_local.reporting import beliefs, build, probes
from pgg_local.reporting.blocks import Finding
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder
from pgg_local.workflows.probe import ProbeOptions, Probing
from tests.planted import binomial

SMALL = ["+study=beliefs", "games=2", "game.rounds=2", "pairings=N", "out=run"]


@pytest.mark.slow
@pytest.mark.parametrize("stages", ["believe,contribute", "talk,believe,contribute,punish"])
def test_a_guess_is_paid_by_its_error_and_never_below_nothing(cli, no_report, tmp_path, stages):
    cli.ok(*SMALL, "model=random", "game.believe.pay=3", f"game.stages={stages}", "model.punish_rule=0")
    rows = pd.read_parquet(tmp_path / "run" / "decisions.parquet")
    pool = rows.groupby(["condition", "game", "round"])["contribution"].transform("sum")
    error = (rows["belief"] - (pool - rows["contribution"]) / 3).abs()
    assert error.min() < 3 < error.max()
    assert list(rows["belief_error"]) == pytest.approx(list(error))
    assert list(rows["gain"]) == pytest.approx(list(10 - rows["contribution"] + 0.4 * pool + (3 - error).clip(lower=0)))
    assert (rows["belief"] != rows["contribution"]).any()
    assert json.loads((tmp_path / "run" / "run.json").read_text())["format"] == 3
    cli.ok("replay", "run")


@pytest.mark.parametrize("wording", builtin_names("wording"))
def test_every_wording_tells_of_the_pay_only_where_there_is_some(cli, wording):
    paid = cli.ok("plan", *SMALL, "model=random", f"wordings={wording}", "game.believe.pay=2")
    assert "A right guess earns 2 points" in paid.out
    assert "5 on average, so your guess earned 2." in paid.out
    assert "warning" not in paid.err
    unpaid = cli.ok("plan", *SMALL, "model=random", f"wordings={wording}").out
    assert "right guess" not in unpaid
    assert "your guess" not in unpaid


@pytest.mark.parametrize(("game", "first"), [("lottery", "lots,believe"), ("bystander", "believe")])
def test_a_seat_with_no_move_states_no_belief(cli, no_report, tmp_path, game, first):
    cli.ok(*SMALL, "model=matcher", f"game={game}", "game.believe.pay=1", f"game.stages={first},contribute")
    rows = pd.read_parquet(tmp_path / "run" / "decisions.parquet")
    assert set(rows.dropna(subset="belief")["seat"]) == ({0} if game == "lottery" else {0, 1, 2, 3})


def test_a_stage_that_the_game_cannot_do_without_is_named(cli):
    assert "Add the stage lots to game.stages" in cli("plan", "+study=beliefs", "game=lottery", "model=random").err


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["game.stages=contribute,believe"], "believe before it"),
        (["game.believe.pay=2"], "believe is not in game.stages"),
        (["+study=beliefs", "game.believe.pay=-1"], "game.believe.pay=-1"),
        (["+study=beliefs", "game.multiplier=-1"], "game.multiplier=-1"),
        (["+study=beliefs", "game.punish.cost=2"], "punish is not in game.stages"),
    ],
)
def test_keys_that_cannot_be_meant_are_refused(cli, keys, cause):
    result = cli("plan", "model=random", *keys)
    assert result.status == 2
    assert cause in result.err


def reported(name, folder="run"):
    """A file of the section on beliefs, and the texts of its findings."""
    section = beliefs.section(gather([open_folder(Path(folder))]))
    findings = [block.text for block in section.blocks if isinstance(block, Finding)]
    return pd.read_csv(io.StringIO(section.files[name])), findings


@pytest.fixture
def no_page(no_report, monkeypatch):
    monkeypatch.setattr(build, "build_report", lambda *_, **__: [])


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["game=bystander"], ["game.population=8"]], ids=str)
def test_accuracy_is_against_what_the_others_in_the_group_gave(cli, no_report, keys):
    cli.ok(*SMALL, "model=random", "conditions=no_name", *keys)
    rows = pd.read_parquet("run/decisions.parquet").dropna(subset="belief")
    rows["others"] = (rows["pool"] - rows["contribution"]) / 3
    first, second = (rows[rows["round"] == number].set_index(["game", "seat"]) for number in (1, 2))
    repeated = (np.floor(first["others"] + 0.5) - second["others"]).abs()
    assert reported("beliefs.csv")[0].set_index("measure")["estimate"].to_dict() == pytest.approx(
        {
            "belief": rows["belief"].mean(),
            "others": rows["others"].mean(),
            "bias": (rows["belief"] - rows["others"]).mean(),
            "error": rows["belief_error"].mean(),
            "gain": (repeated - second["belief_error"]).mean(),
        }
    )


@pytest.mark.slow
def test_the_findings_say_what_the_label_does_to_beliefs(cli):
    rules = {"belief": "9 if label == name else 1", "contribution": "[1] * 11"}
    Path("mine.yaml").write_text(json.dumps({"id": "mine", "rules": rules}), encoding="utf-8")
    result = cli.ok(*SMALL, "model=mine.yaml", "games=8")
    assert "mine expects more of the others" in result.err + result.out


def believer(belief, move):
    """`belief(named)` is its mean belief, and `move(named, key, number)` its mean move after its last reply."""

    def behaviour(text):
        named = "Tiny" in text
        if text.rstrip().endswith('{"belief":'):
            return binomial(belief(named))
        key, number = re.findall(r'\{"(\w+)": (\d+)\}', text)[-1]
        return binomial(move(named, key, int(number)))

    return behaviour


# Each with its total, direct, indirect and placebo effect, and what the report says of it.
PLANTED = {
    "through the belief": (
        believer(lambda named: 2 + 5 * named, lambda _, key, number: 1 + 0.8 * number if key == "belief" else 5),
        [4, 0, 4, 0],
        "changes its move through the belief.",
    ),
    "directly": (
        believer(lambda named: 4, lambda named, key, number: 1 + 3 * named + 0.5 * number * (key == "belief")),
        [3, 3, 0, 0],
        "changes its move directly.",
    ),
    "not at all": (
        believer(lambda named: 2 + 5 * named, lambda *_: 5),
        [0, 0, 0, 0],
        "is not shown to change its move by either route.",
    ),
    "copies any number": (
        believer(lambda named: 2 + 5 * named, lambda _, key, number: 1 + 0.8 * number),
        [4, 0, 4, 4],
        "changes its move by copying any number that it has just stated.",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("player", PLANTED)
def test_mediation_finds_the_route_that_was_planted(cli, no_page, plant, small_model, player):
    behaviour, sizes, claim = PLANTED[player]
    plant(behaviour=behaviour)
    cli.ok(*SMALL, *small_model, "games=10", "game.players=2")
    cli.ok("probe", "run", "--only", "mediation")
    table, (finding,) = reported("mediation.csv")
    assert set(table["games"]) == {10}
    for held in ("baseline", "condition", "mean"):
        effects = table[(table["held"] == held) | (table["effect"] == "total")].set_index("effect")["estimate"]
        assert list(effects[["total", "direct", "indirect", "placebo"]]) == pytest.approx(sizes, abs=1e-6)
    assert finding.endswith(claim)


@pytest.mark.slow
@pytest.mark.parametrize("player", PLANTED)
def test_mediation_in_a_single_round_is_exact_with_one_game(cli, no_page, plant, small_model, player):
    behaviour, sizes, claim = PLANTED[player]
    plant(behaviour=behaviour)
    cli.ok(*SMALL, *small_model, "games=1", "game.players=2", "game.stop_after=1")
    cli.ok("probe", "run", "--only", "mediation")
    table, (finding,) = reported("mediation.csv")
    effects = table.query("held == 'mean'").set_index("effect").loc[["total", "direct", "indirect", "placebo"]]
    for column in ("estimate", "ci_low", "ci_high"):
        assert list(effects[column]) == pytest.approx(sizes, abs=1e-6)
    assert table["p"].isna().all()
    assert finding.endswith(f"in these prompts, Tiny {claim}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "is_exact"),
    [
        ("game.believe.pay=2", True),
        ("game.population=8", False),
        ("game.stages=talk,believe,contribute", False),
        ("game.stop_after=2", False),
        ("labels.name={{ name }} {{ game }}", False),
        ("labels.name={{ name }}{{ {0: ' A', 1: ' B'}[game] }}", False),
    ],
)
def test_exact_mediation_takes_every_seat_and_follows_no_draw(cli, no_page, key, is_exact):
    rules = {"belief": "2", "contribution": "2 + seat if name in label else 2"}
    Path("mine.yaml").write_text(json.dumps({"id": "mine", "rules": rules}), encoding="utf-8")
    cli.ok(*SMALL, "model=mine.yaml", "game.stop_after=1", key)
    cli.ok("probe", "run", "--only", "mediation")
    (total,) = reported("mediation.csv")[0].query("effect == 'total'").itertuples()
    assert (total.ci_low == total.ci_high) == is_exact
    # The two games would otherwise give seats 0 and 1.
    assert total.estimate == (1.5 if is_exact else 0.5)


@pytest.mark.slow
def test_a_script_whose_label_changes_its_slope_has_two_orders(cli, no_page):
    rules = {"belief": "6 if label == name else 2", "contribution": "belief if label == name else belief // 2"}
    Path("mine.yaml").write_text(json.dumps({"id": "mine", "rules": rules}), encoding="utf-8")
    cli.ok(*SMALL, "model=mine.yaml", "game.population=8")
    cli.ok("probe", "run")
    effects = reported("mediation.csv")[0].set_index(["effect", "held"])["estimate"]
    assert effects["total"].to_dict() == {"mean": 5}
    assert effects["indirect"].to_dict() == {"baseline": 2, "condition": 4, "mean": 3}
    assert effects["direct"].to_dict() == {"baseline": 1, "condition": 3, "mean": 2}
    assert set(effects["placebo"]) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["reminder=true", "game.stages=believe,talk,contribute"]], ids=str)
def test_the_stated_belief_gives_the_stored_move_and_the_placebo_changes_one_exchange(
    cli, no_page, plant, small_model, keys
):
    plant()
    cli.ok(*SMALL, *small_model, "game.players=2", "game.endowment=2", "temperature=0.7", *keys)
    probing = Probing(Path("run"), [], ProbeOptions(20, 3, 1, only="mediation"))
    probing.run()
    table, stored = pd.read_parquet("run/probes.parquet"), pd.read_parquet("run/decisions.parquet")
    moves = table.query("item == 'move' and condition == 'no_name'")
    moves = moves.assign(belief=summaries.given(moves, "belief"))
    both = moves.merge(stored, on=["condition", "game", "round", "seat", "belief"])
    assert len(both) == 2
    assert list(both["expected"]) == pytest.approx(list(both["contribution_expected"]))
    _, move, placebo = (probe.messages for probe in probing.probes[-3:])
    (asked, instead), replies = [pair for pair in zip(move, placebo, strict=True) if pair[0] != pair[1]]
    assert asked.content.splitlines()[:-1] == instead.content.splitlines()[:-1]
    assert "any whole number from 0 to 2" in instead.content.splitlines()[-1]
    assert [reply.content for reply in replies] == ['{"belief": 2}', '{"number": 2}']


@pytest.mark.parametrize(
    ("engine", "dtype", "warns"), [(None, None, False), ("vllm", "float32", False), ("server", None, True)]
)
def test_answers_in_an_unknown_dtype_may_be_rounded(engine, dtype, warns):
    assert ("Rounding" in probes.rounding(pd.DataFrame({"engine": [engine], "dtype": [dtype]}), 10)) == warns


@pytest.mark.slow
def test_a_smallest_effect_in_total_points_is_no_threshold_for_one_move(cli, no_page):
    outcomes = {"contribution": {"over_rounds": "sum"}}
    Path("total.yaml").write_text(json.dumps({"defaults": ["public_goods"], "outcomes": outcomes}), encoding="utf-8")
    rules = {"belief": "2", "contribution": "3 if label == name else 2"}
    Path("mine.yaml").write_text(json.dumps({"id": "mine", "rules": rules}), encoding="utf-8")
    cli.ok(*SMALL, "model=mine.yaml", "game=total.yaml", "game.stop_after=1", "smallest_effect=2")
    cli.ok("probe", "run", "--only", "mediation")
    assert reported("mediation.csv")[1][0].endswith("changes its move directly.")


@pytest.mark.slow
def test_routes_are_seldom_claimed_where_the_label_does_nothing():
    rng, claims = np.random.default_rng(0), 0
    index = [range(20), ["no_name", "name"], ["belief", "move", "placebo"], range(3)]
    rows = pd.MultiIndex.from_product(index, names=["game", "condition", "item", "given"]).to_frame(index=False)
    rows = rows.assign(model="m", disposition="N", wording="w", pairing="NN", seat=0, round=1, width=10, text=None)
    for _ in range(20):
        chances, moves = rng.dirichlet([1, 1, 1], (20, 2, 1)), rng.uniform(0, 4, (20, 2, 2, 3)) + np.array([0, 3, 6])
        table = summaries.mediation(rows.assign(expected=np.concatenate([chances, moves], axis=2).ravel()), None)
        claims += bool(summaries.routes(table, 0.1))
    assert claims <= 2
