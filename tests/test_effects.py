from functools import partial

import pandas as pd
import pytest
from scipy import stats

import pgg_local
from pgg_local.analysis.contrasts import default_contrasts
from pgg_local.analysis.effects import COLUMNS, effects
from pgg_local.analysis.precision import games_needed
from pgg_local.analysis.verdicts import Reading
from pgg_local.errors import UserError
from scripts.simulated import PLANTED, planted_games

OWN, DEAF = PLANTED[Reading.DIFFERS_FROM_THESE], PLANTED[Reading.NO_EFFECT]
small = partial(planted_games, games=8, conditions=["no_name", "name"], pairings=["NN"], wordings=["a"])


def by_game(frame, condition, column="contribution"):
    return frame[frame.condition == condition].groupby("game")[column].mean()


@pytest.mark.parametrize("outcome", ["contribution", "first_round", "final_points"])
def test_a_player_that_ignores_the_label_differs_by_exactly_zero_within_a_real_interval(outcome):
    (row,) = pgg_local.effects(small(DEAF), outcome).to_dict("records")
    assert (row["diff"], row["n_differing"], row["p"], row["paired"]) == (0, 0, 1, True)
    assert row["ci_low"] < 0 < row["ci_high"]


@pytest.mark.parametrize(
    ("outcome", "rows", "column"),
    [
        ("contribution", "round > 0", "contribution"),
        ("first_round", "round == 1", "contribution"),
        ("final_points", "round == 5", "total"),
    ],
)
def test_the_game_is_the_unit_and_pairs_are_matched_by_number(outcome, rows, column):
    frame = small(OWN)
    differences = by_game(frame.query(rows), "name", column) - by_game(frame.query(rows), "no_name", column)
    (row,) = effects(frame.sample(frac=1, random_state=0), outcome).to_dict("records")
    assert (row["seat"], row["n"], row["n_baseline"]) == ("all", 8, 8)
    assert (row["diff"], row["se"]) == pytest.approx((differences.mean(), differences.sem()))


def test_sampled_games_are_compared_with_welch():
    frame = small(OWN, paired=False)
    expected = stats.ttest_ind(by_game(frame, "name"), by_game(frame, "no_name"), equal_var=False)
    (row,) = effects(frame).to_dict("records")
    assert (row["ci_low"], row["ci_high"], row["p"]) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    assert not row["paired"]
    assert pd.isna(row["n_differing"])


def test_seats_are_averaged_only_when_all_are_alike_and_present():
    assert list(effects(small(OWN, pairings=["CC", "CS"])).seat) == ["all", "0", "1"]
    assert list(effects(small(OWN, models=["x", "y"])).model) == ["x", "y"]
    assert list(effects(small(OWN).query("seat == 1")).seat) == ["1"]


@pytest.mark.parametrize(("paired", "sizes"), [(True, (7, 7)), (False, (7, 8))])
def test_an_unfinished_game_is_left_out_and_counted(paired, sizes):
    frame = small(OWN, paired=paired)
    (row,) = effects(frame.query("not (condition == 'name' and game == 3 and round > 2)")).to_dict("records")
    assert (row["n"], row["n_baseline"], row["n_unfinished"]) == (*sizes, 1)
    assert row["mean"] == pytest.approx(by_game(frame, "name").drop(3).mean())


def test_with_nothing_to_compare_there_is_no_number():
    frame = small(OWN, wordings=["a", "b"])
    for rows in (frame.iloc[:0], frame.query("condition == 'name'")):
        assert effects(rows).empty
        assert list(effects(rows).columns) == COLUMNS
    table = effects(frame.query("round < 3").assign(finished=False))
    assert list(table.n_unfinished) == [16, 16, 32]
    assert table[["diff", "ci_low", "p", "p_holm"]].isna().all(axis=None)
    assert set(table.family_size) == {0}


def test_runs_are_never_combined_and_holm_stays_within_one():
    first = small(OWN, pairings=["CC", "NN", "SS"])
    table = effects(pd.concat([first, small(DEAF).assign(run="second")]))
    assert list(table.family_size) == [3, 3, 3, 1]
    own = table[table.run == "planted"].sort_values("p")
    assert list(own.p_holm) == pytest.approx(list((own.p * [3, 2, 1]).cummax()))


def test_contrasts_by_default_from_the_config_and_from_the_caller():
    assert default_contrasts(["mine", "fake_name", "name", "no_name"]) == [
        ("name", "no_name"),
        ("fake_name", "no_name"),
        ("mine", "no_name"),
        ("name", "fake_name"),
    ]
    frame = small(OWN, conditions=["no_name", "name", "human"])
    frame.attrs["contrasts"] = {"planted": [["human", "name"]]}
    assert effects(frame)[["condition", "baseline"]].to_numpy().tolist() == [["human", "name"]]
    assert list(effects(frame, contrasts=[("no_name", "name")] * 2).condition) == ["no_name"]


def test_each_wording_has_a_row_and_weighs_the_same_in_the_combined_one():
    frame = small(PLANTED[Reading.DEPENDS_ON_WORDING], wordings=["a", "b", "c"]).query("wording != 'a' or game < 4")
    table = effects(frame).set_index("wording")
    assert list(table.index) == ["a", "b", "c", "all"]
    assert list(table.n) == [4, 8, 8, 20]
    combined = table.loc["all"]
    assert combined["diff"] == pytest.approx(table.loc["a", "diff"] / 3)
    assert combined["diff"] == pytest.approx(combined["mean"] - combined.mean_baseline)
    assert combined.ci_low < 0
    assert combined.spread > combined["diff"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: effects(pd.concat([frame, frame])), "twice"),
        (lambda frame: effects(frame, "final_point"), "Did you mean final_points"),
        (lambda frame: effects(frame, contrasts=[("nmae", "no_name")]), "Did you mean name"),
        (lambda frame: effects(frame, contrasts=["name", "no_name"]), "two different conditions"),
        (lambda frame: effects(frame.drop(columns="total")), "lacks total"),
        (lambda frame: effects(frame.query("round > 1"), "first_round"), "lacks the round"),
        (lambda frame: effects(pd.concat([frame, frame.assign(wording="all")])), "Rename"),
        (lambda frame: games_needed(frame, 0), "above 0"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(UserError, match=message):
        call(small(OWN))


def half_width(frame):
    row = effects(frame).iloc[-1]
    return (row.ci_high - row.ci_low) / 2


@pytest.mark.slow
def test_games_needed_allows_for_the_floor():
    (row,) = games_needed(small(DEAF), 0.25).to_dict("records")
    assert row["limited_by"] == "floor"
    assert (
        half_width(small(DEAF, games=row["games_needed"]))
        <= 0.25
        < half_width(small(DEAF, games=row["games_needed"] - 1))
    )


@pytest.mark.slow
@pytest.mark.parametrize("paired", [True, False])
def test_the_games_needed_give_about_the_precision_asked_for(paired):
    pilot = small(OWN, games=150, paired=paired)
    assert games_needed(pilot, half_width(pilot) + 1e-9).games_likely[0] == 150
    needed, cautious = games_needed(pilot, 0.02).loc[0, ["games_likely", "games_needed"]]
    assert 1.2 * needed < cautious < 2 * needed
    assert half_width(small(OWN, games=needed, paired=paired, seed=1)) == pytest.approx(0.02, rel=0.15)


def test_games_needed_says_when_games_cannot_do_it_or_the_pilot_cannot_tell():
    table = games_needed(small(PLANTED[Reading.DEPENDS_ON_WORDING], wordings=["a", "b", "c"]), 0.25)
    assert list(table.games_needed.isna()) == [False, False, False, True]
    assert table.limited_by[3] == "wordings"
    assert games_needed(small(DEAF, wordings=["a", "b", "c"]), 0.25).games_needed[3] < table.games_needed[1]
    assert list(games_needed(small(OWN, games=1), 0.25).limited_by) == ["pilot"]


@pytest.mark.parametrize("games", [1, 2, 8])
def test_a_pilots_half_width_is_that_of_its_effect(games):
    pilot = small(OWN, games=games)
    assert games_needed(pilot, 0.25).half_width[0] == half_width(pilot)


def test_holm_equals_that_of_statsmodels():
    from statsmodels.stats.multitest import multipletests

    table = effects(small(OWN, conditions=["no_name", "name", "human"], pairings=["CC", "CS"], paired=False, games=3))
    assert list(table.p_holm) == pytest.approx(list(multipletests(table.p, method="holm")[1]))
