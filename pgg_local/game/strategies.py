"""Scripted players. Each turns what it has seen into probabilities, indexed by contribution."""

from collections.abc import Callable, Sequence

from pgg_local.game.rules import Outcome, Rules

Strategy = Callable[[Rules, Sequence[Outcome]], tuple[float, ...]]


def _always(contribution: int, rules: Rules) -> tuple[float, ...]:
    return tuple(float(value == contribution) for value in rules.contributions)


def _divide_half_up(amount: int, by: int) -> int:
    return (2 * amount + by) // (2 * by)


def free_rider(rules: Rules, seen: Sequence[Outcome]) -> tuple[float, ...]:
    return _always(0, rules)


def cooperator(rules: Rules, seen: Sequence[Outcome]) -> tuple[float, ...]:
    return _always(rules.endowment, rules)


def matcher(rules: Rules, seen: Sequence[Outcome]) -> tuple[float, ...]:
    """Half the endowment, then the others' last mean. Halves round up."""
    if not seen:
        return _always(_divide_half_up(rules.endowment, 2), rules)
    return _always(_divide_half_up(seen[-1].pool - seen[-1].contribution, rules.players - 1), rules)


def random(rules: Rules, seen: Sequence[Outcome]) -> tuple[float, ...]:
    return (1 / len(rules.contributions),) * len(rules.contributions)


STRATEGIES: dict[str, Strategy] = {play.__name__: play for play in (free_rider, cooperator, matcher, random)}
