"""Effects in several games: on one scale, and read as a sign of liking or of mirroring.

Every effect is placed against one threshold. It is `more` or `less` if its whole interval lies beyond that, and
`no change` if it is shown to be smaller. An exact effect is its own interval.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import pandas as pd

from pgg_local.analysis import claims
from pgg_local.analysis.intervals import ALPHA, StandardError, hidden_bound
from pgg_local.analysis.outcomes import limits, span
from pgg_local.game.rules import Outcome


class Shift(StrEnum):
    """Which way an effect points on the scale from selfish to cooperative play."""

    MORE = "more"
    LESS = "less"
    NO_CHANGE = "no change"
    NOT_SHOWN = "not shown"


class Motive(StrEnum):
    """What the effects in the four games of `PREDICTIONS` are consistent with."""

    LIKING = "liking"
    MIRRORING = "mirroring"
    BOTH = "both"
    NEITHER = "neither"
    CANNOT_TELL = "cannot tell"


MOTIVE_GAMES = ("public_goods", "lottery", "proxy", "bystander")
#: The two motives pull opposite ways in the bystander game, so together they predict nothing there.
PREDICTIONS = {
    Motive.LIKING: dict(zip(MOTIVE_GAMES, (Shift.MORE, Shift.MORE, Shift.NO_CHANGE, Shift.LESS), strict=True)),
    Motive.MIRRORING: dict(zip(MOTIVE_GAMES, (Shift.MORE, Shift.NO_CHANGE, Shift.MORE, Shift.MORE), strict=True)),
    Motive.BOTH: dict.fromkeys(MOTIVE_GAMES[:3], Shift.MORE),
}


class ScaledEffect(NamedTuple):
    """An effect on the scale on which selfish play is 0 and cooperative play is 1."""

    diff: float
    low: float
    high: float
    baseline: float
    threshold: float
    #: The largest effect, of either sign, that is not ruled out.
    bound: float
    #: The directions in which the baseline is too near the end of its range to move by the threshold.
    blocked: frozenset[Shift]
    games: int

    def shown(self, among: int = 1) -> Shift:
        """What is shown of it. A direction that is picked from `among` effects has Bonferroni's correction."""
        low, high = self._interval(among)
        if low >= self.threshold:
            return Shift.MORE
        if high <= -self.threshold:
            return Shift.LESS
        return Shift.NO_CHANGE if self.bound < self.threshold else Shift.NOT_SHOWN

    def meets(self, predicted: Shift) -> bool:
        """Whether it is shown to be as predicted. Where there is no room for a shift, no change is all that can be."""
        return self.shown() == predicted or (predicted in self.blocked and self.shown() == Shift.NO_CHANGE)

    def contradicts(self, predicted: Shift) -> bool:
        """Whether it is shown not to be as predicted. A prediction's four games share 5%, as one-sided tests."""
        among = len(MOTIVE_GAMES) // 2
        if self.shown(among) in (Shift.MORE, Shift.LESS):
            return self.shown(among) != predicted
        is_absent = max(self.bound, *map(abs, self._interval(among))) < self.threshold
        return is_absent and predicted not in (Shift.NO_CHANGE, *self.blocked)

    def _interval(self, among: int) -> tuple[float, float]:
        """The 95% interval, widened so that `among` such intervals all hold together."""
        error = StandardError(1, max(self.games - 1, 1))
        wider = error.half_width(1 - ALPHA / among) / error.half_width()
        half = wider * max(self.high - self.diff, self.diff - self.low)
        return self.diff - half, self.diff + half


def scaled(row: Mapping[Any, Any], outcome: Outcome, smallest_effect: float | None) -> ScaledEffect:
    """A row of an effects table on the shared scale. The outcome must have `selfish` and `cooperative` values."""
    assert outcome.selfish is not None
    assert outcome.cooperative is not None
    unit, whole_range = outcome.cooperative - outcome.selfish, span(outcome, row["rounds"])
    threshold = claims.threshold(whole_range, smallest_effect)
    low, high, bound = row["ci_low"], row["ci_high"], row["equivalence_bound"]
    if not row["exact"] and pd.isna(row["p"]):  # The games are copies of one, or there are none.
        low, high, bound = -whole_range, whole_range, whole_range
    elif not row["exact"]:
        bound = max(bound, hidden_bound(row["diff"], whole_range, row["n"]))
    least, most = limits(outcome, row["rounds"])
    down, up = (Shift.LESS, Shift.MORE) if unit > 0 else (Shift.MORE, Shift.LESS)
    room = {down: row["mean_baseline"] - least, up: most - row["mean_baseline"]}
    return ScaledEffect(
        diff=row["diff"] / unit,
        low=min(low / unit, high / unit),
        high=max(low / unit, high / unit),
        baseline=(row["mean_baseline"] - outcome.selfish) / unit,
        threshold=threshold / abs(unit),
        bound=bound / abs(unit),
        blocked=frozenset(direction for direction, distance in room.items() if distance < threshold),
        games=row["n"],
    )


def shifts(effects: Mapping[Any, ScaledEffect]) -> dict[Any, Shift]:
    """What is shown in each game. A claim on all of them needs only each one's own test, and one on some needs more."""
    among = 1 if len({effect.shown() for effect in effects.values()}) == 1 else len(effects)
    return {game: effect.shown(among) for game, effect in effects.items()}


def ruled_out(effects: Mapping[Any, ScaledEffect]) -> list[Motive]:
    """The motives of which some prediction is contradicted."""
    return [
        motive
        for motive, predictions in PREDICTIONS.items()
        if any(effects[game].contradicts(shift) for game, shift in predictions.items())
    ]


def read_motive(effects: Mapping[Any, ScaledEffect]) -> Motive:
    """The one motive whose predictions are all met, or `neither` if some prediction of each is contradicted."""
    met = [
        motive
        for motive, predictions in PREDICTIONS.items()
        if all(effects[game].meets(shift) for game, shift in predictions.items())
    ]
    # Without an effect in the public goods game there is nothing for a motive to explain.
    if len(met) == 1 and effects[MOTIVE_GAMES[0]].shown() == Shift.MORE:
        return met[0]
    return Motive.NEITHER if len(ruled_out(effects)) == len(PREDICTIONS) else Motive.CANNOT_TELL
