"""Effects, findings and checks on the outcomes of game files, from players whose effects are known."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.analysis.effects import COLUMNS
from pgg_local.analysis.outcomes import limits
from pgg_local.analysis.precision import games_needed, looks
from pgg_local.config.compose import compose
from pgg_local.reporting import across_games, checks, comparison, effects, findings, opening
from pgg_local.reporting.blocks import Finding
from pgg_local.reporting.exports import flat_table
from pgg_local.reporting.gather import gather
from pgg_local.store import derived
from pgg_local.store.folder import open_folder
from pgg_local.store.load import open_together
from pgg_local.workflows.report import mean_outcomes
from tests.reports import play

# An outcome that starts above 0, falls with cooperation, and is called as one of pandas' summaries is.
BIDS = """
about: Two players bid.
players: 2
rounds: 2
round: [bid]
system: "The other player is {{ label }}. {{ disposition }}"
stages:
  bid: {ask: {price: {from: 100, to: 104}}, pay: price, question: "Bid. {{ answer_format }}", result: "{{ total }}"}
outcomes:
  mean: {about: price, value: price, range: [100, 104], selfish: 104, cooperative: 100}
"""
CENTIPEDE = """
about: Two players in turn take a growing pot, or pass.
players: 2
rounds: 2
system: "The other player is {{ label }}. {{ disposition }}"
stages:
  move:
    who: role == round - 1
    ask: {take: {to: 1}}
    let: {pot: 4 * round}
    question: "{{ answer_format }}"
ends: sum(all.take) > 0
outcomes:
  taken: {who: role == round - 1, value: take * pot, range: [0, 8], over_rounds: sum}
  late: {who: round == 2, value: pot, range: [0, 8], over_rounds: sum}
"""
PLAYERS = {
    # With no name it sends 0 or 2, and with its own 6. It returns a third, or two thirds.
    "trust": {
        "sent": "6 if label == name else [1, 0, 1] + [0] * 8",
        "returned": "pot // 3 * (2 if label == name else 1)",
    },
    # With no name the stock is emptied in one round.
    "commons": {"request": "10 if label == name else 20"},
    "dilemma": {"move": "[4, 1] if label == name else [1, 3]"},
    "bystander": {"contribution": "3 if label == name else 0"},
    "bids": {"price": "[1, 1, 0, 0, 0] if label == name else [0, 0, 0, 1, 1]"},
}
KEYS = {
    "trust": ["pairings=NN", "games=20", "game.rounds=1", "smallest_effect=3"],
    "commons": ["pairings=NNNNN", "games=8", "game.rounds=6"],
    "dilemma": ["pairings=NN", "games=21", "game.rounds=2"],
    "bystander": ["pairings=NNNNN", "games=4", "game.rounds=1"],
    "bids": ["pairings=CC,SS", "games=10"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outcomes")
    (folder / "bids.yaml").write_text(BIDS, "utf-8")
    played = {"public_goods": play(folder / "public_goods", "study=3", "pairings=NNNN")}
    for game, rules in PLAYERS.items():
        model = folder / f"plays_{game}.yaml"
        model.write_text(json.dumps({"id": "Planted", "rules": rules}), "utf-8")
        file = folder / "bids.yaml" if game == "bids" else game
        played[game] = play(folder / game, f"model={model}", f"game={file}", "study=3", *KEYS[game])
    return played


def report_on(*folders, **options):
    return gather(open_together(folders), **options)


def caveats(folder):
    return dict(checks.caveats(report_on(folder))[""])


def subjects(section):
    return [block.subject for block in section.blocks if isinstance(block, Finding)]


@pytest.mark.slow
def test_each_run_is_tested_on_its_own_outcome_and_seats(runs):
    table = pgg_local.effects(pgg_local.load(*runs.values()), estimator="plain").drop_duplicates("run").set_index("run")
    assert table[["outcome", "seat", "bound"]].T.to_dict("list") == {
        "bids": ["mean", "all", 4],
        "bystander": ["contribution", "all", 10],
        "commons": ["catch", "all", 120],
        "dilemma": ["cooperation", "all", 1],
        "public_goods": ["contribution", "all", 10],
        "trust": ["sent", "0", 10],
    }
    assert table.loc["bystander", "diff"] == 3
    assert table.loc["bids", "diff"] == -3
    assert list(pgg_local.effects(pgg_local.load(runs["public_goods"])).columns) == COLUMNS


def test_an_unknown_outcome_is_refused(runs):
    with pytest.raises(ValueError, match="no outcome 'contribution'"):
        pgg_local.effects(pgg_local.load(runs["trust"]), "contribution")


@pytest.mark.slow
def test_pairs_with_no_value_are_counted_and_not_filled(runs):
    frame = pgg_local.load(runs["trust"])
    sent_nothing = int((frame["sent"] == 0).sum())
    (row,) = pgg_local.effects(frame, "share_returned").to_dict("records")
    assert 0 < sent_nothing < 20
    assert (row["seat"], row["n"], row["n_undefined"], row["n_unfinished"]) == ("1", 20 - sent_nothing, sent_nothing, 0)
    assert row["diff"] == pytest.approx(1 / 3)
    assert f"{sent_nothing} of 20 pairs" in caveats(runs["trust"])["Undefined outcome"]
    (sampled,) = pgg_local.effects(frame.assign(decoding="sample"), "share_returned").to_dict("records")
    assert (sampled["n"], sampled["n_baseline"], sampled["n_undefined"]) == (20, 20 - sent_nothing, sent_nothing)


def test_roles_keep_their_final_points_apart_and_bystanders_have_none(runs):
    assert pgg_local.effects(pgg_local.load(runs["trust"]), "final_points")["seat"].tolist() == ["0", "1"]
    frame = pgg_local.load(runs["bystander"])
    totals = frame[frame["seat"] < 4].groupby("condition")["total"].mean()
    assert pgg_local.effects(frame, "final_points")["diff"].tolist() == pytest.approx(
        [totals["name"] - totals["no_name"]]
    )


@pytest.mark.slow
def test_a_total_rises_where_the_mean_falls(runs):
    frame = pgg_local.load(runs["commons"])
    assert pgg_local.effects(frame, estimator="plain")["diff"].tolist() == [6 * 10 - 20]
    assert pgg_local.effects(frame, "request", estimator="plain")["diff"].tolist() == [-10]
    assert "1.0 when told no name and 6.0 when" in caveats(runs["commons"])["Games of different lengths"]


def test_the_first_round_is_exact_only_where_no_chance_precedes_it(runs):
    frame = pgg_local.load(runs["dilemma"])
    (row,) = pgg_local.effects(frame, "first_round").to_dict("records")
    assert row["exact"]
    assert row["diff"] == pytest.approx(4 / 5 - 1 / 4)
    later = frame.assign(outcomes=frame["outcomes"].str.replace('"opens_game": true', '"opens_game": false'))
    assert not pgg_local.effects(later, "first_round")["exact"].any()
    assert not pgg_local.effects(frame.assign(reasoning="Hm."), "first_round")["exact"].any()


def test_each_order_of_the_words_weighs_the_same_in_an_exact_effect(runs):
    frame = pgg_local.load(runs["dilemma"])
    frame["cooperation_expected"] = ((frame["condition"] == "name") & (frame["word_order"] == 0)).astype(float)
    assert pgg_local.effects(frame, "first_round")["diff"].tolist() == pytest.approx([0.5])


@pytest.mark.parametrize(
    ("keys", "opening"),
    [
        (["game=trust"], ["sent"]),
        (["game=lottery"], ["contribution"]),
        (["game=commons"], ["request"]),
        (["game=proxy", "game.stages=talk,contribute"], []),
    ],
)
def test_which_outcomes_rest_on_the_first_answer(keys, opening):
    outcomes = compose(["model=random", *keys]).game.rules.outcomes
    assert [name for name, outcome in outcomes.items() if outcome.opens_game] == opening


def test_the_orders_of_the_words_are_kept_in_balance(runs):
    assert "multiple of 2" in caveats(runs["dilemma"])["Unbalanced orders"]
    assert list(looks(40, 2)) == [20, 26, 30, 36, 40]


def test_the_effect_of_the_order_is_reported(runs):
    report = report_on(runs["dilemma"])
    assert subjects(effects.word_order_section(report)) == [
        "The order of the answers is not shown to matter to Planted."
    ]
    seats = report.experiments[0].seats
    seats["cooperation"] = np.where(seats["word_order"] == 1, 0.9, 0.1)
    finding = effects.word_order_section(report).blocks[0]
    assert finding.subject == "The order of the answers matters to Planted."
    assert "0.900 with “defect” first and 0.100 with “cooperate” first" in finding.text


def test_the_order_is_tested_on_every_outcome(runs):
    report = report_on(runs["dilemma"])
    (experiment,) = report.experiments
    experiment.outcomes["vote"] = experiment.outcome._replace(name="vote", about="votes")
    experiment.effects["vote"] = experiment.main
    experiment.seats["vote"] = 1.0 * experiment.seats["word_order"]
    assert subjects(effects.word_order_section(report)) == [
        "The order of the answers is not shown to matter to Planted, in cooperation.",
        "The order of the answers matters to Planted, in votes.",
    ]


@pytest.mark.parametrize("decoding", ["exact", "sample"])
def test_at_temperature_0_a_game_for_each_order_of_the_words_is_no_sample(runs, decoding):
    frame = pgg_local.load(runs["dilemma"]).assign(temperature=0.0, decoding=decoding)
    is_named = frame["condition"] == "name"
    for period, has_p in ((2, False), (3, True)):
        planted = frame.assign(cooperation=1.0 * (is_named & (frame["game"] % period == 0)))
        assert pgg_local.effects(planted, estimator="plain")["p"].notna().all() == has_p


def test_the_means_after_play_weigh_each_game_the_same(tmp_path):
    (game := tmp_path / "short.yaml").write_text(f"{BIDS}ends: price > 103", "utf-8")
    folder = play(tmp_path / "run", f"game={game}", "pairings=N", "games=8", "decoding=sample")
    derived.write_decisions(open_folder(folder))
    frame = pgg_local.load(folder).query("condition == 'no_name'")
    by_game = frame.groupby("game")["mean"].mean().mean()
    assert abs(by_game - frame["mean"].mean()) > 0.01
    _, (heads, row) = mean_outcomes(folder)
    assert float(row[heads.index("told no name")]) == pytest.approx(by_game, abs=0.005)


def test_the_means_after_play_weigh_games_of_any_length_the_same(tmp_path):
    (model := tmp_path / "fading.yaml").write_text("{id: fading, rule: '11 - round'}", "utf-8")
    keys = ["pairings=NNNN", "games=8", "game.rounds=10", "game.end_chance=0.3", "conditions=no_name"]
    folder = play(tmp_path / "run", f"model={model}", *keys)
    derived.write_decisions(open_folder(folder))
    frame = pgg_local.load(folder)
    by_game = frame.groupby("game")["contribution"].mean().mean()
    assert abs(by_game - frame["contribution"].mean()) > 0.1
    assert mean_outcomes(folder)[1][1][-1] == f"{by_game:.2f}"
    assert subjects(findings.section(report_on(folder))) == [
        f"The mean contribution is {by_game:.2f} when told no name."
    ]


def centipede(tmp_path, *keys):
    """With no name the first seat ends the game at once. With its own it passes, and the second seat ends it."""
    (game := tmp_path / "centipede.yaml").write_text(CENTIPEDE, "utf-8")
    (model := tmp_path / "taker.yaml").write_text(
        "{id: taker, rule: 0 if label == name and round == 1 else 1}", "utf-8"
    )
    folder = play(tmp_path / "run", f"model={model}", f"game={game}", "games=1", *keys)
    derived.write_decisions(open_folder(folder))
    return folder


def test_a_seat_that_never_had_a_turn_has_a_sum_of_0(tmp_path):
    folder = centipede(tmp_path, "pairings=NN,CS")
    table = pgg_local.effects(pgg_local.load(folder)).set_index("seat")[["mean_baseline", "mean"]]
    assert table.T.to_dict("list") == {"0": [4, 0], "1": [0, 8], "all": [2, 4]}
    heading, (_, *rows) = mean_outcomes(folder)
    assert [row[-2:] for row in rows] == [["2.00", "4.00"]] * 2
    assert heading == "Mean taken"  # It rests on the pot, so no distribution gives it.
    assert "Undefined outcome" not in caveats(folder)


def test_a_sum_is_not_0_where_play_stops_before_it_is_measured(tmp_path):
    frame = pgg_local.load(centipede(tmp_path, "pairings=NN", "game.stop_after=1"))
    assert pgg_local.effects(frame)[["seat", "mean_baseline", "mean"]].to_numpy().tolist() == [["0", 4, 0]]
    assert pgg_local.effects(frame, "late")["diff"].isna().all()


@pytest.mark.slow
def test_a_sum_of_0_counts_where_it_lies_outside_the_range_of_a_round(tmp_path):
    (game := tmp_path / "high.yaml").write_text(BIDS.replace("about: price", "who: price > 102, over_rounds: sum"))
    rules = {"price": "104 if label == name else [1, 0, 0, 0, 1]", "move": "[1, 1]"}
    (model := tmp_path / "keen.yaml").write_text(json.dumps({"id": "keen", "rules": rules}), "utf-8")
    keys = [f"model={model}", "pairings=NN", "game.rounds=1"]
    folder = play(tmp_path / "high", *keys, f"game={game}", "games=8")
    report = report_on(folder, play(tmp_path / "other", *keys, "game=dilemma"))
    (row,) = report.experiments[0].main.itertuples()
    assert row.bound == 104
    assert row.ci_low < row.diff < row.ci_high
    assert f",{row.diff}," in across_games.section(report).files["across_games.csv"]
    assert "in 1 of 2 settings" in caveats(folder)["Constant cells"]
    sure = report.experiments[0].outcome._replace(opens_game=True)
    assert (limits(sure, 1), limits(sure, 2)) == ((100, 104), (0, 208))


def test_an_exact_run_that_compares_nothing_gives_the_mean_of_its_distributions(tmp_path):
    (model := tmp_path / "wary.yaml").write_text("{id: wary, rules: {move: '[1, 3]'}}", "utf-8")
    keys = ["game=dilemma", "pairings=NN", "games=2", "game.rounds=1", "conditions=no_name"]
    (subject,) = subjects(findings.section(report_on(play(tmp_path / "run", f"model={model}", *keys))))
    assert subject == "The mean of cooperation is 0.250 when told no name."


def test_every_mean_of_an_exact_run_weighs_each_order_of_the_words_the_same(tmp_path):
    # It takes the first word when collective, and else the second. Two of its three games list "cooperate" first.
    rule = "options.move[0 if disposition == 'C' else 1]"
    (model := tmp_path / "orderly.yaml").write_text(json.dumps({"id": "orderly", "rules": {"move": rule}}), "utf-8")
    # A label that varies by game keeps the games from being rounded up to a multiple of the orders.
    keys = ["games=3", "game.rounds=1", "conditions=no_name", "labels.no_name='player {{ game }}'"]
    folder = play(tmp_path / "run", f"model={model}", "game=dilemma", "pairings=CC,SS", *keys)
    derived.write_decisions(open_folder(folder))
    by_games = pgg_local.load(folder).groupby("pairing")["cooperation"].mean()
    assert by_games.to_dict() == pytest.approx({"CC": 2 / 3, "SS": 1 / 3})
    assert [row[-1] for row in mean_outcomes(folder)[1][1:]] == ["0.50", "0.50"]
    assert "plays much the same when collective and when selfish" in caveats(folder)["Dispositions"]
    (experiment,) = (report := report_on(folder)).experiments
    collective = replace(experiment, seats=experiment.seats.query("pairing == 'CC'"))
    collective.decisions = experiment.decisions.query("pairing == 'CC'")
    assert subjects(findings.section(replace(report, experiments=[collective]))) == [
        "The mean of cooperation is 0.500 when told no name."
    ]


def test_a_round_is_not_called_a_total(runs):
    files = effects.rounds_section(report_on(runs["commons"])).files
    assert "catch,catch,mean" in files["effects_by_round.csv"]


def test_a_script_gets_no_verdict_beside_a_model_in_another_role(runs):
    report = report_on(runs["trust"])
    (experiment,) = report.experiments
    seats = experiment.seats
    seats.loc[seats["seat"] == 1, ["model", "scripted"]] = "Receiver", False
    experiment.effects["share_returned"]["model"] = "Receiver"
    report = replace(report, experiments=[replace(experiment)])  # So that its models are read again.
    assert subjects(findings.section(report)) == ["Told its own name, Receiver scores higher on share returned."]


def test_a_game_is_not_all_zero_where_only_the_measured_seat_gives_nothing(tmp_path):
    (model := tmp_path / "miser.yaml").write_text("{id: miser, rule: '0'}", "utf-8")
    folder = play(tmp_path / "proxy", f"model={model}", "opponent=random", "game=proxy", "pairings=N")
    assert report_on(folder, drop_all_zero=True).runs[0].dropped == {}


@pytest.mark.slow
def test_findings_and_files_name_each_outcome(runs):
    report = report_on(runs["trust"])
    assert subjects(findings.section(report))[:2] == [
        "Told its own name, Planted scores higher on points sent.",
        "Told its own name, Planted scores higher on share returned.",
    ]
    assert "40 trust games" in opening.sentence(report)
    files = effects.section(report).files
    assert sorted(files) == ["effects.csv", "effects.tex", "effects_share_returned.csv"]
    assert "effects on the mean share returned" in files["effects.tex"]
    assert "+0.333" in files["effects.tex"]


@pytest.mark.slow
def test_checks_follow_the_scale(runs):
    assert "Large smallest_effect" in caveats(runs["trust"])
    assert "the least that it can be" in caveats(runs["bystander"])["Baseline at a bound"]
    assert "Baseline at a bound" not in caveats(runs["bids"])
    (experiment,) = report_on(runs["bids"]).experiments
    for selfish, is_warned in ((104, False), (100, True)):
        prices = np.where(experiment.decisions["disposition"] == "S", selfish, 102.0)
        decisions = experiment.decisions.assign(mean=prices, mean_expected=prices)
        text = dict(checks.of_games(replace(experiment, decisions=decisions))).get("Dispositions", "")
        assert ("scores lower on price when selfish" in text) == is_warned
        assert bool(text) == is_warned


def test_precision_is_in_the_units_of_the_outcome(runs):
    frame = pgg_local.load(runs["dilemma"])
    assert games_needed(frame, 0.5)["games_needed"].max() < 21 < games_needed(frame, 0.02)["games_likely"].min()


@pytest.mark.slow
def test_different_games_are_not_compared(runs):
    folders = runs["trust"], runs["dilemma"]
    with pytest.raises(ValueError, match="game=dilemma and trust has trust"):
        comparison.baseline_section(report_on(*folders, baseline="trust"))
    with pytest.raises(ValueError, match="measure sent and cooperation"):
        report_on(*folders, smallest_effect=0.5)
    assert subjects(comparison.section(report_on(*folders))) == []


def test_export_of_several_games(runs):
    table = flat_table(pgg_local.load(runs["public_goods"], runs["bids"]))
    bids = table[table["run"] == "bids"]
    assert set(bids["expected"]) == {100.5, 103.5}
    first, second = (bids[bids["round"] == round] for round in (1, 2))
    assert second["others_last"].tolist() == first["mean"].to_numpy().reshape(-1, 2)[:, ::-1].ravel().tolist()
    alone = flat_table(pgg_local.load(runs["public_goods"]))
    pd.testing.assert_frame_equal(table.iloc[: len(alone)][alone.columns], alone, check_dtype=False)


@pytest.mark.slow
@pytest.mark.figures
def test_one_report_on_all_these_games(runs, tmp_path):
    page = pgg_local.report(runs["trust"], runs["dilemma"], runs["commons"], out=tmp_path)
    assert "3 kinds" in page.read_text("utf-8")
    assert pd.read_csv(tmp_path / "effects.csv")["outcome"].tolist() == ["sent", "cooperation", "catch"]
