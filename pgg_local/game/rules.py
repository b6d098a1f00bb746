"""Payoffs, in exact arithmetic."""

from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

DECIMALS = 4
_EXACT = Context()  # The calling program may have lowered the precision of its own.


class Sanction(NamedTuple):
    """The terms of punishment or reward: the most points on one target, and what a point does to each side."""

    most: int = 10
    cost: Fraction = Fraction(1)
    impact: Fraction = Fraction(1)
    #: Whether it can take no more than its target has gained in the round.
    capped: bool = False


@dataclass(frozen=True)
class Rules:
    """The size of a game, its stages and its payoffs."""

    rounds: int
    players: int
    endowment: int
    multiplier: Fraction
    stages: tuple[str, ...] = ("contribute",)
    individual_feedback: bool = False
    punishment: Sanction = Sanction()  # noqa: RUF009
    reward: Sanction = Sanction()  # noqa: RUF009
    message_tokens: int = 0

    @property
    def contributions(self) -> range:
        return range(self.endowment + 1)

    def gain(self, contribution: int, pool: int) -> Fraction:
        """What a player keeps, plus an equal share of the multiplied pool."""
        if not 0 <= contribution <= self.endowment:
            raise ValueError(f"a contribution of {contribution} is outside 0 to {self.endowment}")
        parts = self.multiplier.denominator * self.players
        return Fraction((self.endowment - contribution) * parts + self.multiplier.numerator * pool, parts)


class Outcome(NamedTuple):
    """What one player gave and got in a round. `gain` and `total` cover every stage."""

    contribution: int
    pool: int
    gain: Fraction
    total: Fraction
    punishment_received: int = 0
    reward_received: int = 0


def shown(points: Fraction) -> Decimal:
    """Points as a prompt shows them: `13`, `-73.8`, or rounded to four decimals where they do not end."""
    return _shown(points.numerator, points.denominator)


@lru_cache(maxsize=8192)  # By whole numbers, since a fraction is slow to hash.
def _shown(numerator: int, denominator: int) -> Decimal:
    scaled = Decimal(round(Fraction(numerator * 10**DECIMALS, denominator))).scaleb(-DECIMALS, _EXACT)
    return Decimal(f"{scaled:f}".rstrip("0").rstrip("."))
