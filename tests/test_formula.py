"""The formulas of a game file."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgg_local.game.formula import Formula, FormulaError
from pgg_local.game.rules import seated


def value(source, seat=0):
    group = seated([{"x": 2, "move": "left", "block.cost": 5}, {"x": 7}, {"move": "right"}])
    return Formula(source)(group[seat])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1.6 * 3", Fraction(24, 5)),
        ("0.1 + 0.2 == 0.3", True),
        ("1 / 3 * 3", 1),
        ("7 // 2 + 7 % 2", 4),
        ("2 ** -2", Fraction(1, 4)),
        ("-(x - 5) ** 2", -9),
        ("(-x) ** 2", 4),
        ("2 ** 3 ** 2", 512),
        ("3 * -x ** 2 - -1", -11),
        ("6 / (x - 2 or 1)", 6),
        ("-x + block.cost", 3),
        ("1 < x <= 2", True),
        ("3 < x <= 2", False),
        ("all.x", [2, 7]),
        ("rest.x", [7]),
        ("mean(all.x)", Fraction(9, 2)),
        ("count(all.move, 'left')", 1),
        ("move in ['left', 'up']", True),
        ("min(x, 1) + max(all.x) + abs(-1) + floor(2.9) + ceil(2.1) + len(rest.move)", 15),
        ("[10, 20][x > 1]", 20),
        ("1 if x == 2 else 1 / 0", 1),
        ("x > 2 and 1 / 0", False),
    ],
)
def test_a_formula_has_its_exact_value(source, expected):
    assert value(source) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1 / (x - 2)", "divides by zero"),
        ("move + 1", "the word 'left' where a number is needed"),
        ("move * 1000000000", "where a number is needed"),
        ("all.x * 2", "a list where a number is needed"),
        ("move == 1", "compares the word 'left' with a number"),
        ("all.x[2]", "item 2 of a list of 2"),
        ("mean([])", "empty"),
        ("y", "seat 0 has no value for y"),
        ("9 ** (9 ** 9)", "grown past 100 digits"),
        ("(1 / 3) ** 300", "Round it with floor"),
        ("1 if move else 0", "the word 'left' where true or false is needed"),
        ("not move", "where true or false is needed"),
        ("all.x and 1 > 0", "a list where true or false is needed"),
        ("x == 0 or 1", "needs a test of its own"),
        ("sum([9 * 10 ** 99, 9 * 10 ** 99])", "grown past 100 digits"),
        ("min(x", "put quotes around a formula that holds a comma"),
        ("{{ x }}", "no braces"),
        ("x x", "not a formula: unexpected 'x'$"),
        ("1 if x", "needs an `else`"),
        ("x | abs", "holds only"),
        ("move.upper()", "holds only"),
        ("'a'.__class__", "a dot may follow only a name"),
        ("summ(all.x)", "Did you mean sum"),
        ("count(all.x)", "takes 2"),
        ("(" * 2000 + "1" + ")" * 2000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_its_cause(source, cause):
    with pytest.raises(FormulaError, match=cause):
        value(source)


@given(st.lists(st.decimals(-99, 99, places=2), min_size=3, max_size=3))
def test_decimals_are_never_rounded(numbers):
    first, second, third = numbers
    assert value(f"({first}) * ({second}) - ({third})") == Fraction(first) * Fraction(second) - Fraction(third)
