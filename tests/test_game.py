from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgg_local.game.rules import Outcome, Rules, shown
from pgg_local.game.strategies import STRATEGIES

PAPER = Rules(rounds=20, players=4, endowment=10, multiplier=Fraction("1.6"))


def test_payoffs_worked_by_hand():
    # The pool of 20 grows to 32, so each gets 8 on top of what they kept.
    assert [PAPER.gain(contribution, 20) for contribution in (0, 3, 7, 10)] == [18, 15, 11, 8]
    two = Rules(20, 2, 10, Fraction("1.6"))
    assert (two.gain(5, 7), two.gain(2, 7)) == (Fraction("10.6"), Fraction("13.6"))


@st.composite
def rounds(draw):
    players, endowment = draw(st.integers(2, 32)), draw(st.integers(1, 100))
    rules = Rules(1, players, endowment, Fraction(draw(st.integers(0, 4000)), 100))
    return rules, draw(st.lists(st.integers(0, endowment), min_size=players, max_size=players))


@given(rounds())
def test_points_are_conserved_and_giving_more_earns_less_than_the_others(case):
    rules, contributions = case
    pool = sum(contributions)
    gains = [rules.gain(contribution, pool) for contribution in contributions]
    assert sum(gains) == rules.players * rules.endowment - pool + rules.multiplier * pool
    assert gains[0] - gains[1] == contributions[1] - contributions[0]


@pytest.mark.parametrize("contribution", [-1, 11])
def test_an_illegal_contribution_is_never_clamped(contribution):
    with pytest.raises(ValueError, match="outside 0 to 10"):
        PAPER.gain(contribution, 20)


@pytest.mark.parametrize(
    ("points", "text"),
    [
        ("369/5", "73.8"),
        ("13", "13"),
        ("200", "200"),
        ("0", "0"),
        ("32/3", "10.6667"),
        ("-1/2", "-0.5"),
        ("-32/3", "-10.6667"),
        ("-1/100000", "0"),
    ],
)
def test_points_are_shown_without_float_noise(points, text):
    assert str(shown(Fraction(points))) == text


def after(contribution, pool):
    return [Outcome(contribution, pool, Fraction(0), Fraction(0))]


@pytest.mark.parametrize(
    ("name", "seen", "move"),
    [
        ("free_rider", after(0, 30), 0),
        ("cooperator", after(10, 10), 10),
        ("matcher", [], 5),
        ("matcher", after(5, 35), 10),
        ("matcher", after(10, 17), 2),
        ("matcher", after(0, 8), 3),
    ],
)
def test_strategies_make_the_expected_move(name, seen, move):
    assert STRATEGIES[name](PAPER, seen) == tuple(float(value == move) for value in range(11))


def test_the_random_player_is_uniform():
    assert STRATEGIES["random"](PAPER, []) == pytest.approx([1 / 11] * 11)
