"""The adjusted estimator: unbiased, calibrated, and used exactly where it can serve."""

import itertools
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.analysis.adjusted import Moves, adjusted_means, chance_parts, floor, less_surprises
from pgg_local.analysis.distributions import Distributions
from pgg_local.analysis.effects import effects, effects_by_round, published
from pgg_local.analysis.outcomes import outcomes_of
from pgg_local.analysis.verdicts import Reading
from pgg_local.game.state import GameState
from pgg_local.play import draws
from scripts import calibrate_adjusted, calibrate_games, simulated
from tests import planted

small = partial(
    simulated.planted_games,
    lambda condition, *_: 1.5 * (condition == "name"),
    conditions=["no_name", "name"],
    pairings=["NN"],
    wordings=["a"],
    estimator="adjusted",
)


def every_game(seed):
    """All 729 games of 3 rounds, 2 seats and 3 answers, for players with a random distribution after each history."""
    given = np.array(list(itertools.product(range(3), repeat=6))).reshape(-1, 3, 2)
    chances = np.array(
        [
            [np.random.default_rng([seed, now, *game[:now].ravel()]).dirichlet([1] * 3, 2) for now in range(3)]
            for game in given
        ]
    )
    return Moves(given, chances), np.take_along_axis(chances, given[..., None], -1).prod(axis=(1, 2, 3))


@pytest.mark.parametrize("seats", [[0], [0, 1]])
def test_there_is_no_bias_whatever_the_weights(seats):
    moves, chance = every_game(0)
    seen, expected = moves.features(seats)
    truth = chance @ moves.contributions[..., seats].mean(axis=(1, 2))
    for seed in range(5):
        adjusted = 2 * less_surprises(seen, expected, np.random.default_rng(seed).normal(0, 10, seen.shape[1:]))
        assert abs(chance @ adjusted - truth) < 1e-9
        assert adjusted.std() > 1


def test_no_game_is_adjusted_by_weights_fitted_to_itself():
    (first, chance), (second, _) = every_game(0), every_game(1)
    # All of the possible games share fold 0, and 12 others give the weights.
    rows = np.r_[np.arange(729), np.arange(12) * 60]
    numbers = np.r_[np.arange(729) * 5, np.arange(12) * 5 + np.arange(12) % 4 + 1]
    adjusted = adjusted_means((first.select(rows), second.select(rows)), [0], numbers)[0, :729]
    assert abs(chance @ (adjusted - first.contributions[..., 0].mean(axis=1))) < 1e-9


def test_the_floor_worked_by_hand():
    # One round and one seat. Under the first condition a 10 has chance 0.01, and in 20 pairs it never came.
    rare, never = (
        np.tile(chances, (20, 1, 1, 1))
        for chances in (0.99 * simulated.point(0) + 0.01 * simulated.point(10), simulated.point(0))
    )
    found = floor((Moves(np.zeros((20, 1, 1), int), rare), Moves(np.zeros((20, 1, 1), int), never)))
    assert found(20) == pytest.approx(np.sqrt(20 * 0.01 * 10**2) / 20)


def test_the_row_is_narrower_and_keeps_the_plain_difference():
    frame = small(games=50)
    (ours,), (plain,) = (effects(frame, estimator=name).to_dict("records") for name in (None, "plain"))
    assert (ours["estimator"], plain["estimator"]) == ("adjusted", "plain")
    assert ours["diff_plain"] == plain["diff"] == plain["diff_plain"] != ours["diff"]
    assert ours["diff"] == pytest.approx(ours["mean"] - ours["mean_baseline"])
    assert ours["se"] < plain["se"] / 3
    assert ours["n_differing"] == plain["n_differing"]
    assert effects(frame.sample(frac=1, random_state=0)).equals(effects(frame))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.query("game < 9"),
        lambda frame: frame.query("round <= 3"),
        lambda frame: frame.query("round > 1"),
        lambda frame: frame.query("seat == 0"),
        lambda frame: frame.assign(reasoning="Hm."),
        lambda frame: frame.assign(decoding="sample"),
        lambda frame: frame.assign(probabilities=frame.probabilities.map(str)),
        lambda frame: frame.drop(columns="estimator"),
        lambda frame: frame.assign(pool=frame.contribution, contribution=(frame.contribution > 5).astype(int)),
    ],
)
def test_the_plain_estimator_serves_where_the_other_cannot(change):
    frame = change(small())
    assert effects(frame).equals(effects(frame, estimator="plain"))
    assert effects(frame)["diff"].notna().all()


def test_the_first_round_is_exact_from_one_pair():
    (row,) = effects(small(games=1), "first_round").to_dict("records")
    assert [row[key] for key in ("diff", "ci_low", "ci_high", "se")] == pytest.approx([1.5, 1.5, 1.5, 0])
    assert row["exact"]
    assert np.isnan(row["p"])
    assert not effects(small().assign(reasoning="Hm."), "first_round").exact.any()


@pytest.mark.parametrize("estimator", ["adjusted", "plain"])
def test_copies_of_one_game_get_no_p(estimator):
    (row,) = effects(small(games=100, temperature=0), estimator=estimator).to_dict("records")
    assert row["diff"] > 0
    assert np.isnan([row["p"], row["p_holm"]]).all()
    assert row["exact"] == (estimator == "adjusted")


def test_the_mean_over_these_wordings_narrows_with_games_and_the_extrapolation_does_not():
    one = simulated.PLANTED[Reading.DEPENDS_ON_WORDING]
    frame = simulated.planted_games(one, 80, 0, ["no_name", "name"], ["NN"], list("abcdef"), estimator="adjusted")
    rows = effects(frame).set_index("wording")
    assert rows["diff"]["all_played"] == rows["diff"]["all"]
    assert rows.ci_low["all"] < 0 < rows.ci_low["all_played"] < 0.25 < rows.ci_high["all_played"]
    assert "all_played" not in set(effects(frame, estimator="plain").wording)


def test_each_rounds_effect_is_that_of_the_table_cut_to_it():
    frame = small()
    by_round = effects_by_round(frame, {}).set_index("round")
    gaps = frame.pivot_table("contribution", "round", "condition")
    assert by_round["diff"].to_numpy() == pytest.approx((gaps["name"] - gaps["no_name"]).to_numpy())
    assert by_round.ci_low[3] == effects(frame.query("round == 3")).ci_low[0]
    assert effects(frame.query("round <= 3"))["diff"][0] == pytest.approx(by_round["diff"][:3].mean())


@pytest.mark.slow
def test_effects_by_round_hold_for_mixed_seats_and_games_of_any_length_in_any_order(cli, no_report):
    cli("+study=2", "model=random", "opponent=matcher", "games=8", "game.rounds=5", "game.end_chance=0.3", "out=run")
    frame = pgg_local.load("run")
    assert frame.length.nunique() > 1
    by_round = published(effects_by_round(frame.sample(frac=1, random_state=0), {}), has_game_files=False)
    cut = pd.concat([effects(rows, estimator="plain").assign(round=round) for round, rows in frame.groupby("round")])
    pd.testing.assert_frame_equal(by_round, cut[by_round.columns].reset_index(drop=True))


def test_a_run_that_stopped_midway_is_not_taken_for_a_table_cut_short(cli, no_report):
    cli("model=random", "games=2", "game.rounds=4", "pairings=NNNN", "out=run")
    assert effects(pgg_local.load("run").query("round <= 2")).n[0] == 2
    (journal,) = Path("run/journal").iterdir()
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(line for line in lines if b'"round":4' not in line))
    assert effects(pgg_local.load("run")).n[0] == 0


@pytest.mark.slow
def test_a_pilot_reports_the_exact_first_round_and_the_means_of_the_distributions(cli, plant, small_model):
    keys = [*small_model, "opponent=matcher", "game.players=2", "game.rounds=1", "games=1", "pairings=CC,SS", "out=run"]
    plant(behaviour=lambda text: planted.binomial(5 + 0.25 * ("Tiny" in text)))
    result = cli(*keys)
    assert "Tiny gives more in every disposition played" in result.err
    assert "+0.25 points a round (both collective; known exactly)" in result.err
    assert "10.00" not in result.err
    assert "matcher gives" not in result.err
    assert "selfish when told no name: +0.00" in result.err
    assert ["pool", "CC", "Tiny", "5.00", "5.25"] in [line.split() for line in result.out.splitlines()]
    table = pd.read_csv("run/effects.csv")
    assert table.scripted.tolist() == [False, True] * 2
    assert table["diff"][~table.scripted].tolist() == pytest.approx([0.25, 0.25])
    assert table.p_holm[table.scripted].isna().all()
    assert set(table.family_size) == {0}  # An exact row is not tested.


@pytest.mark.slow
@pytest.mark.parametrize("scenario", calibrate_adjusted.SCENARIOS)
def test_rare_events_are_covered_where_the_plain_interval_fails(scenario):
    assert calibrate_adjusted.rare_coverage(scenario, 1.3, 20, 300) >= 0.93
    sides = next(calibrate_adjusted.samples(calibrate_adjusted.rare(scenario, 0.2), 4000, 2, 1))
    simulated_effect = np.subtract(*calibrate_adjusted.means(sides)).mean()
    assert simulated.rare_event_truth(scenario, 0.2, 20) == pytest.approx(simulated_effect, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("player", simulated.PLAYERS.values(), ids=simulated.PLAYERS)
def test_ordinary_players_gain(player):
    runs = list(calibrate_adjusted.samples([player(1.5), player(0)], 20, 2, 150))
    plain = [np.subtract(*calibrate_adjusted.means(sides)).mean() for sides in runs]
    found = list(map(calibrate_adjusted.adjusted, runs))
    assert np.var([each.diff for each in found]) < np.var(plain)
    assert calibrate_adjusted.covered(found, np.mean(plain)) >= 0.93


# Seat 1 is not asked after an offer of 0, and its range follows the offer. Seat 2 is never asked. Taking all of an
# offer of 2 ends the game.
TINY_GAME = """
about: A game small enough to play in every way.
players: 3
rounds: 2
round: [offer, take]
system: You play with {{ label }}.
stages:
  offer:
    who: role == 0
    ask: {offered: {to: 2}}
    let: {pot: sum(all.offered)}
    tell: [pot]
    question: "{{ answer_format }}"
    result: "{{ pot }}"
  take:
    who: role == 1 and pot > 0
    ask: {taken: {to: pot}}
    let: {gone: sum(all.taken)}
    tell: [gone]
    question: "{{ answer_format }}"
    result: "{{ gone }}"
ends: gone == 2
outcomes:
  total_left: {who: role == 0, value: pot - gone, range: [0, 2], over_rounds: sum}
  offer_made: {who: role == 0, value: offered, range: [0, 2]}
  share_taken: {who: role == 1 and pot > 0, value: taken / pot, range: [0, 1]}
"""
# Every chance is a number of thirds.
TINY_PLAYER = {
    "id": "tiny",
    "display_name": "Tiny",
    "rule": "[2, 0, 1] if history and history[-1].gone else [0, 2, 1] if name in label else [1, 1, 1]",
    "rules": {"taken": "([1, 2] if name in label else [2, 1]) if pot == 1 else [1, 0, 2] if history else [1, 1, 1]"},
}


@pytest.mark.slow
def test_the_general_form_has_no_bias_over_every_pair_of_a_tiny_game(cli, no_report, monkeypatch):
    def third(seed, key, round, seat, field):
        """The 81 games have each combination of thirds for their four random numbers, so all are equally likely."""
        return (key.game // 3 ** (2 * (round - 1) + seat) % 3 + 0.5) / 3

    monkeypatch.setattr(draws, "uniform", third)
    Path("tiny.yaml").write_text(TINY_GAME)
    Path("player.yaml").write_text(json.dumps(TINY_PLAYER))
    cli.ok("game=tiny.yaml", "model=player.yaml", "games=81", "pairings=NNN", "conditions=no_name,name", "out=run")
    frame = pgg_local.load("run")
    row = frame.iloc[0].to_dict()

    def bias(outcome, mistake=lambda side: side):
        """The mean adjustment of each side over every pair that has a value, with the same 14 others to fit on."""
        stored, (seat,) = Distributions(frame), outcome.seats
        by_game = frame[frame.seat == seat].groupby(["condition", "game"])[outcome.name].agg(outcome.over_rounds)
        differences = (by_game["name"] - by_game["no_name"]).dropna()
        games, differences = differences.index.to_numpy(), differences.to_numpy()
        sides = [mistake(stored.surprises(row | {"condition": name}, games, outcome)) for name in ("name", "no_name")]
        others, parts = np.linspace(0, len(games) - 1, 14).astype(int), []
        for pair in range(len(games)):
            run = np.r_[pair, others]
            parts.append(chance_parts([side.select(run) for side in sides], differences[run], [seat], outcome)[:, 0])
        assert np.std(parts) > 0.001
        return np.abs(np.mean(parts, axis=0)).max()

    outcomes = outcomes_of(row)
    for outcome in outcomes.values():
        assert bias(outcome) < 1e-9
        assert effects(frame, outcome.name).estimator.tolist() == ["adjusted"]
    # The game does hold both traps: counting the rounds before the first value, and weighing by the rounds played.
    assert bias(outcomes["share_taken"], lambda side: replace(side, sure_after=0 * side.sure_after)) > 0.001
    frame["drawn_length"] = frame["length"]
    assert bias(outcomes["offer_made"]) > 0.001


@pytest.mark.parametrize("case", calibrate_games.CASES.values(), ids=calibrate_games.CASES)
def test_the_simulated_games_follow_the_real_rules(case):
    games = case.played(calibrate_games.LABELS["large"](calibrate_games.PLAYERS["responsive"]), 6, seed=0)

    def answer(game, round, seat, field):
        places, last_places = games.answers[round - 1, seat, field.name, field.target]
        assert len(field.values) == last_places[game] + 1
        return field.values[places[game]]

    for game, length in enumerate(games.lengths):
        state = GameState(games.rules, length, partial(answer, game))
        while not state.finished:
            asked = enumerate(state.fields)
            state.settle([{field.key: answer(game, state.round, seat, field) for field in own} for seat, own in asked])
        for name, simulated_values in games.outcomes.items():
            real = np.full(simulated_values.shape[1:], np.nan)
            real[: state.length] = np.array([[r.outcomes.get(name, np.nan) for r in own] for own in state.history]).T
            np.testing.assert_allclose(simulated_values[game], real)


def test_the_general_form_gains_in_the_trust_game():
    case, player = calibrate_games.CASES["trust"], calibrate_games.PLAYERS["responsive"]
    sides = [case.played(each, 2000, seed=2) for each in (calibrate_games.LABELS["large"](player), player)]
    for outcome in sides[0].rules.outcomes.values():
        for figures in calibrate_games.measure(sides, outcome, 60, seed=2):
            assert figures.variance < 0.5
            assert figures.coverage >= 0.93


@pytest.mark.slow
def test_a_new_folder_with_stages_is_adjusted_and_a_released_one_only_when_asked(cli, no_report):
    player = {"id": "keen", "rule": "range(11) | list if name in label else [1] * 11", "punish_rule": "[1] * 11"}
    Path("player.yaml").write_text(json.dumps(player))
    keys = ["model=player.yaml", "game.stages=contribute,punish", "game.end_chance=0.3", "game.rounds=3", "games=12"]
    keys += ["game.players=2", "pairings=NN", "conditions=no_name,name", "estimator=adjusted", "out=run"]
    cli.ok(*keys)
    cli.ok(*keys)
    frame = pgg_local.load("run")
    (new,), (plain,) = (effects(frame, estimator=name).to_dict("records") for name in (None, "plain"))
    assert new["estimator"] == "adjusted"
    assert new["diff_plain"] == plain["diff"]
    assert new["se"] < plain["se"]
    assert effects(frame, "punishment_sent").estimator.tolist() == ["adjusted"]
    for changed in (frame.assign(reasoning="Hm."), frame.query("round <= 2"), frame.query("game < 9")):
        assert effects(changed).equals(effects(changed, estimator="plain"))

    # The second release stored this key, and nothing else tells its folders apart.
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["config"]["estimator"] = "adjusted"
    Path("run/run.json").write_text(json.dumps(manifest))
    cli.ok(*keys)
    released = pgg_local.load("run")
    assert effects(released).equals(effects(frame, estimator="plain"))
    assert effects(released, estimator="adjusted").equals(effects(frame))
    cli.ok(*keys[:-2], "estimator=null", "out=run")
    assert effects(pgg_local.load("run")).equals(effects(frame))


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "finding"), [(0, "gives no more and no less"), (1, "Tiny gives more")])
def test_the_first_study_is_large_enough_to_answer(cli, plant, small_model, shift, finding):
    plant(behaviour=lambda text: planted.binomial(5 + shift * ("Tiny" in text)))
    result = cli.ok("+study=first", *small_model, "out=run")
    assert finding in result.err
    assert result.err.count("warning:") <= 1
    table = pd.read_csv("run/effects.csv")
    assert (table.ci_high - table.ci_low).max() / 2 < 0.75
