"""How many games an interval of a given half-width takes: judged from a pilot, or found by playing until it is met."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from pgg_local.analysis import intervals
from pgg_local.analysis.contrasts import KEYS, Comparison, chosen, comparisons
from pgg_local.analysis.distributions import Distributions
from pgg_local.analysis.effects import beside_a_model, effects
from pgg_local.analysis.games import ALL, per_seat
from pgg_local.errors import UserError

EXACT = "exact"
_SIZES = range(2, 10**12)
# The chance that a pilot's variance is further below the true one than is allowed for.
_PILOT_RISK = 0.005


def looks(cap: int, word_orders: int = 1) -> Iterator[int]:
    """The numbers of pairs at which a run to a precision reads its intervals: 20, then about a fifth more each time.

    Each is rounded up so that it holds every order of a game's words equally often.
    """
    sizes = (word_orders * math.ceil(5 * round(4 * 1.2**step) / word_orders) for step in itertools.count())
    yield from dict.fromkeys(itertools.takewhile(lambda size: size < cap, sizes))
    yield cap


def is_precise(frame: pd.DataFrame, half_width: float) -> bool:
    """Whether every interval of one pairing and wording is narrow enough. It reads no estimate and no p."""
    return not too_wide(effects(frame), half_width).any()


def too_wide(table: pd.DataFrame, half_width: float) -> pd.Series:
    return ~((table["ci_high"] - table["ci_low"]) / 2 <= half_width) & ~beside_a_model(table)


def games_needed(frame: pd.DataFrame, half_width: float) -> pd.DataFrame:
    """A row for each contrast, pairing, seat and wording, and for the wordings combined, with its keys and:

    `n`, the games per cell so far; `half_width`, that of the interval so far; `games_likely` per cell if further games
    vary as these did; `games_needed`, which allows for the pilot's own error; and `limited_by`: `variance`, `floor`,
    `exact`, or with no number `wordings` (more games cannot do it) or `pilot` (too small).
    """
    if not 0 < half_width < math.inf:
        raise UserError(f"The precision must be a number of points above 0, such as 0.25, not {half_width}.")
    rows = []
    for wordings in comparisons(per_seat(frame), None, chosen(frame, None), Distributions(frame)):
        rows += [_row([wording], half_width) for wording in wordings]
        if len(wordings) > 1:
            rows.append(_row(wordings, half_width) | {"wording": ALL})
    table = pd.DataFrame(rows, columns=[*KEYS, "n", "half_width", "games_likely", "games_needed", "limited_by"])
    return table.astype({"n": "int64", "half_width": "float64", "games_likely": "Int64", "games_needed": "Int64"})


def _row(wordings: Sequence[Comparison], target: float) -> dict[str, Any]:
    now = [wording.estimate() for wording in wordings]
    low, high = intervals.combined(now).interval()
    n = min(min(len(wording.values), len(wording.baseline)) for wording in wordings)
    row = wordings[0].keys | {"n": n, "half_width": (high - low) / 2, "limited_by": "wordings"}
    if all(wording.exact and wording.run.rounds == 1 for wording in wordings):
        games = dict.fromkeys(["games_likely", "games_needed"], wordings[0].run.word_orders)
        return row if (high - low) / 2 > target else row | games | {"limited_by": EXACT}
    if n < 2:
        return row | {"limited_by": "pilot"}

    def expected(size: int, cautious: bool) -> intervals.Estimate:
        then = [_at_worst(wording, size) if cautious else wording.estimate(size) for wording in wordings]
        # More games shrink only the sampling noise in the wordings' spread.
        noise_now, noise_then = (np.mean([estimate.se**2 for estimate in estimates]) for estimates in (now, then))
        variance = np.var([estimate.diff for estimate in now], ddof=1) if len(now) > 1 else 0
        return intervals.combined(then, spread=math.sqrt(max(0.0, float(variance - noise_now)) + noise_then))

    def is_narrow(cautious: bool, size: int) -> bool:
        return max((error.half_width() for error in expected(size, cautious).errors), default=math.nan) <= target

    likely, needed = (bisect_left(_SIZES, True, key=partial(is_narrow, cautious)) for cautious in (False, True))
    if needed == len(_SIZES):
        return row if len(wordings) > 1 else row | {"limited_by": "variance"}
    # Games in which the outcome has no value are played too.
    played = max(1 + wording.undefined / max(len(wording.values), 1) for wording in wordings)
    row |= {"games_likely": math.ceil(_SIZES[likely] * played), "games_needed": math.ceil(_SIZES[needed] * played)}
    return row | {"limited_by": "floor" if expected(_SIZES[needed], True).floored else "variance"}


def _at_worst(pilot: Comparison, size: int) -> intervals.Estimate:
    """The estimate to expect from `size` games whose variance is at the pilot's upper limit."""
    estimate = pilot.estimate(size)
    samples = [pilot.differences] if pilot.paired else [pilot.values, pilot.baseline]
    factor = math.sqrt(max(map(_variance_factor, samples)))
    ((error, df),) = estimate.errors
    # The plain floor is fixed, and the adjusted one varies with the events that a sample happens to hold.
    least = max(pilot.floor.at_worst(size) if pilot.floor else 0, error if estimate.floored else 0)
    widened = max(least, factor * (estimate.se if estimate.floored else error))
    return replace(estimate, errors=(intervals.StandardError(widened, df),), floored=widened == least)


def _variance_factor(sample: intervals.Values) -> float:
    """How many times its own variance a sample's true one may be, by a chi-square that allows for heavy tails."""
    squares = (sample - sample.mean()) ** 2
    excess = max(float((squares**2).mean() / squares.mean() ** 2) - 3, 0) if squares.any() else 0
    df = 2 / (2 / (len(sample) - 1) + excess / len(sample))
    return float(df / chdtri(df, 1 - _PILOT_RISK))
