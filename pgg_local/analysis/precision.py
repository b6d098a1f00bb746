"""How many games each cell needs for an interval of a given half-width, judged from a pilot."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis import intervals
from pgg_local.analysis.contrasts import KEYS, Comparison, chosen, comparisons
from pgg_local.analysis.games import ALL, per_seat, per_unit
from pgg_local.analysis.intervals import Estimate
from pgg_local.errors import UserError

_SIZES = range(2, 10**12)


def games_needed(frame: pd.DataFrame, half_width: float) -> pd.DataFrame:
    """A row for each row of `effects(frame)`, with its keys and:

    `n`, the games per cell so far; `half_width`, that of the interval so far; `games_needed` per cell; and
    `limited_by`: `variance`, `floor`, or with no number `wordings` (more games cannot do it) or `pilot` (too small).
    """
    if not 0 < half_width < math.inf:
        raise UserError(f"The precision must be a number of points above 0, such as 0.25, not {half_width}.")
    rows = []
    for wordings in comparisons(per_unit(per_seat(frame)), "contribution", chosen(frame, None)):
        rows += [_row([one], one.estimate(), one.estimate, half_width) for one in wordings]
        if len(wordings) > 1:
            now = intervals.pooled([one.estimate() for one in wordings])
            rows.append(_row(wordings, now, partial(_pooled, wordings), half_width) | {"wording": ALL})
    table = pd.DataFrame(rows, columns=[*KEYS, "n", "half_width", "games_needed", "limited_by"])
    return table.astype({"n": "int64", "half_width": "float64", "games_needed": "Int64"})


def _row(
    wordings: Sequence[Comparison], now: Estimate, expected: Callable[[int], Estimate], target: float
) -> dict[str, Any]:
    n = min(min(len(one.values), len(one.baseline)) for one in wordings)
    low, high = now.interval()
    row = wordings[0].keys | {"n": n, "half_width": (high - low) / 2, "games_needed": None}
    if n < 2:
        return row | {"limited_by": "pilot"}
    index = bisect_left(_SIZES, True, key=lambda size: _half_width(expected(size)) <= target)
    if index == len(_SIZES):
        return row | {"limited_by": "wordings" if len(wordings) > 1 else "variance"}
    size = _SIZES[index]
    return row | {"games_needed": size, "limited_by": "floor" if expected(size).floored else "variance"}


def _pooled(wordings: Sequence[Comparison], size: int) -> Estimate:
    """The pooled estimate to expect from `size` games, which shrink only the sampling noise in the wordings' spread."""
    now, then = [one.estimate() for one in wordings], [one.estimate(size) for one in wordings]
    lasting = max(0.0, float(np.var([one.diff for one in now], ddof=1)) - _noise(now))
    return intervals.pooled(then, spread=math.sqrt(lasting + _noise(then)))


def _noise(estimates: Sequence[Estimate]) -> float:
    return float(np.mean([estimate.se**2 for estimate in estimates]))


def _half_width(estimate: Estimate) -> float:
    return max((error.half_width() for error in estimate.errors), default=math.nan)
