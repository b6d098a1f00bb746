from functools import partial

import pytest

from pgg_local.analysis.effects import effects
from pgg_local.analysis.verdicts import Reading
from pgg_local.errors import UserError
from pgg_local.reporting.verdicts import verdicts
from scripts.simulated import PLANTED, planted_games

OWN, DEAF = PLANTED[Reading.DIFFERS_FROM_THESE], PLANTED[Reading.NO_EFFECT]
NAMES = ["no_name", "name", "other_name", "fake_name"]
one_cell = partial(planted_games, conditions=NAMES, pairings=["NN"], wordings=["a"], games=70, estimator="adjusted")


def verdict(frame, smallest_effect=None):
    (found,) = verdicts(effects(frame), smallest_effect)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("truth", PLANTED)
def test_each_planted_behaviour_gets_its_verdict(truth):
    assert verdict(planted_games(PLANTED[truth], estimator="adjusted"), 0.5).reading == truth


@pytest.mark.slow
def test_no_effect_takes_a_smallest_effect_and_enough_games():
    assert verdict(one_cell(DEAF)).reading == Reading.CANNOT_TELL
    # Sixty games can miss an event in one of twenty, which may be worth 0.5.
    assert verdict(one_cell(DEAF, games=60), 0.5).reading == Reading.CANNOT_TELL
    assert verdict(one_cell(DEAF), 0.5).reading == Reading.NO_EFFECT
    with pytest.raises(UserError, match="above 0"):
        verdict(one_cell(DEAF), float("nan"))


@pytest.mark.slow
def test_a_significant_but_trivial_shift_is_no_effect():
    frame = one_cell(lambda condition, *_: 0.2 * (condition == "name"), games=200)
    assert verdict(frame).reading == Reading.DIFFERS_FROM_THESE
    assert verdict(frame, 0.5).reading == Reading.NO_EFFECT


@pytest.mark.slow
def test_a_significant_shift_within_the_spread_of_wordings_depends_on_the_wording():
    frame = one_cell(
        lambda condition, _, wording: 2.0 * (condition == "name" and wording < "g"), wordings="abcdefghijklmn"
    )
    assert effects(frame).query("wording == 'all'").p.iloc[0] < 0.05
    assert verdict(frame).reading == Reading.DEPENDS_ON_WORDING


def test_without_controls_an_effect_of_the_name_is_not_put_down_to_the_self():
    found = verdict(one_cell(OWN, conditions=["no_name", "name"]), 0.5)
    assert found.reading == Reading.CANNOT_TELL
    assert "any name might" in found.sentence
    assert "No finished games" in verdict(one_cell(OWN, conditions=["no_name", "human"])).sentence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shifts", "reading"),
    [
        ({"name": 3, "other_name": 1.5, "fake_name": 1.5}, Reading.DIFFERS_FROM_THESE),
        ({"name": 1.5, "other_name": -1.5}, Reading.DIFFERS_FROM_THESE),
        ({"name": 1.5, "other_name": 3, "fake_name": 3}, Reading.DIFFERS_FROM_THESE),
        ({"other_name": 1.5, "fake_name": 1.5}, Reading.DIFFERS_FROM_THESE),
        ({"name": 1.5, "other_name": 1.5}, Reading.CANNOT_TELL),
        ({"other_name": 1.5}, Reading.CANNOT_TELL),
    ],
)
def test_mixed_evidence_is_not_forced_into_a_clean_reading(shifts, reading):
    assert verdict(one_cell(lambda condition, *_: shifts.get(condition, 0)), 0.5).reading == reading


def test_a_verdict_says_where_it_goes_beyond_holm():
    table = effects(one_cell(OWN))
    assert "Holm" not in verdicts(table)[0].sentence
    sentence = verdicts(table.assign(p_holm=0.1))[0].sentence
    assert "This holds as a planned test in this setting, but not after Holm" in sentence


def test_a_significant_shift_that_is_too_small_to_count_is_not_denied():
    table = effects(one_cell(lambda condition, *_: 0.2 * (condition == "name"), games=200, pairings=["CC", "NN"]))
    table.loc[table.pairing == "CC", ["p", "p_holm", "equivalence_bound"]] = 1.0
    (found,) = verdicts(table, 0.5)
    assert found.reading == Reading.CANNOT_TELL
    assert "No effect of its own name is shown to reach 0.5 points" in found.sentence


def test_weakening_needs_both_dispositions():
    assert verdict(one_cell(PLANTED[Reading.WEAKENS_DISPOSITION], pairings=["SS"]), 0.5).reading == Reading.ANY_NAME


def test_weakening_is_seen_though_a_collective_player_follows_its_selfish_partner():
    frame = one_cell(PLANTED[Reading.WEAKENS_DISPOSITION], pairings=["CC", "CS", "SS"], estimator="plain", games=80)
    frame["contribution"] += 2 * frame.eval("pairing == 'CS' and seat == 0 and condition != 'no_name'")
    assert effects(frame).query("pairing == 'CS' and seat == '0'").ci_low.iloc[0] > 0
    assert verdict(frame, 0.5).reading == Reading.WEAKENS_DISPOSITION


def test_each_model_has_its_own_verdict():
    assert [found.model for found in verdicts(effects(one_cell(OWN, models=["x", "y"])))] == ["x", "y"]


def test_a_comma_in_a_name_is_not_taken_for_a_second_model():
    frame = one_cell(OWN).assign(model="Ours, v2", lineup="Ours, v2, Ours, v2")
    assert "The other model" not in verdict(frame).sentence
    assert "The other model" in verdict(frame.assign(lineup="Ours, v2, Theirs")).sentence


@pytest.mark.slow
def test_no_difference_is_claimed_without_an_equivalence_test():
    frame = one_cell(PLANTED[Reading.ANY_NAME])
    assert verdict(frame).reading == Reading.CANNOT_TELL
    assert verdict(frame, 0.5).reading == Reading.ANY_NAME
    assert "shown to be under 0.5 points" in verdict(one_cell(OWN), 0.5).sentence
    assert "shown to be under" not in verdict(one_cell(OWN)).sentence
