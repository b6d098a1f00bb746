"""Trends: the slope of a mean or an effect over runs, or conditions, that differ in one number.

A least-squares slope is a weighted sum of the points, with weights that the numbers fix beforehand. Games that share
their random numbers are not independent, so that sum is taken for each game number, and tested as a paired difference.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pgg_local.analysis import claims, intervals
from pgg_local.analysis.contrasts import Comparison, described
from pgg_local.analysis.effects import with_holm
from pgg_local.analysis.games import MEAN
from pgg_local.analysis.intervals import Estimate, Values

#: What a slope is of: the mean under a condition, the mean under its baseline, or their difference.
CONDITION_MEAN, BASELINE_MEAN, EFFECT = "mean", "mean_baseline", "diff"
_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?)")


class Point(NamedTuple):
    """One run's or condition's number, and its comparison in each wording. A lone condition is its own baseline."""

    value: float
    wordings: Mapping[str, Comparison]


class Series(NamedTuple):
    """The points of one contrast, pairing and seat, in order of value, and the `measures` whose slopes are tested."""

    points: Sequence[Point]
    measures: Sequence[str]

    @property
    def wordings(self) -> list[str]:
        """Those that every point has."""
        return sorted(set.intersection(*(set(point.wordings) for point in self.points)))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each point's means and effect."""
        for point in self.points:
            sides = [point.wordings[wording] for wording in self.wordings]
            row = self._keys(sides) | {"value": point.value, "n": sum(len(side.values) for side in sides)}
            row[CONDITION_MEAN] = _level(sides, CONDITION_MEAN)
            if row["condition"] == row["baseline"]:
                yield row | {"baseline": ""}
            else:
                effect = intervals.averaged([side.estimate() for side in sides])
                yield row | {BASELINE_MEAN: _level(sides, BASELINE_MEAN)} | effect.columns()

    def line(self, measure: str, low: float, high: float, log: bool) -> dict[str, Any]:
        """The line that is fitted to the points from `low` to `high`."""
        points = [point for point in self.points if low <= point.value <= high]
        x = np.array([np.log10(point.value) if log else point.value for point in points])
        centred, width = x - x.mean(), x.max() - x.min()
        by_wording = [[point.wordings[wording] for point in points] for wording in self.wordings]
        weights = width * centred / (centred @ centred)
        change = intervals.averaged([weighted_sum(sides, weights, measure) for sides in by_wording])
        everything = [side for sides in by_wording for side in sides]
        start = _level(everything, measure) + change.diff * centred.min() / width
        row = self._keys(everything) | change.columns() | {"measure": measure, "value_low": low, "value_high": high}
        return row | {"slope": change.diff / width, "start": start, "end": start + change.diff}

    def _keys(self, sides: Sequence[Comparison]) -> dict[str, Any]:
        return described(sides) | ({"wording": MEAN} if len(self.wordings) > 1 else {})


def numbered(texts: Mapping[Any, str]) -> list[dict[Any, float]]:
    """Each family of texts that differ in one number alone: that number, by the texts' keys."""
    families: dict[tuple[str | None, ...], dict[Any, float]] = defaultdict(dict)
    for key, text in texts.items():
        parts = _NUMBER.split(text)
        for place in range(1, len(parts), 2):
            families[*parts[:place], None, *parts[place + 1 :]][key] = float(parts[place].replace(",", ""))
    return [family for family in families.values() if len(set(family.values())) > 1]


def slopes(trends: Sequence[Sequence[Series]], smallest_effect: float | None, log: bool = False) -> pd.DataFrame:
    """A row for each series and measure, with the places of its `trend` and `series`. All are one family for Holm.

    `diff` is the change along the fitted line from the least value to the greatest, where the line is at `start` and
    `end`. With `log`, the line is straight in the value's logarithm. `turns` says that it goes both up and down.
    """
    lines: list[dict[str, Any]] = []
    steps: list[dict[str, Any]] = []
    for place, trend in enumerate(trends):
        for number, series in enumerate(trend):
            values = sorted({point.value for point in series.points})
            for measure in series.measures:
                keys = {"trend": place, "series": number, "line": len(lines)}
                lines.append(series.line(measure, values[0], values[-1], log) | keys)
                steps += [series.line(measure, low, high, log) | keys for low, high in pairwise(values)]
    table, by_step = (claims.with_threshold(with_holm(pd.DataFrame(rows)), smallest_effect) for rows in (lines, steps))
    shifts = pd.concat([rows[claims.is_shift(rows)] for rows in (table, by_step)])
    directions = (shifts["diff"] > 0).groupby(shifts["line"]).nunique()
    return table.assign(turns=table["line"].map(directions).eq(2))


def weighted_sum(sides: Sequence[Comparison], weights: Values, measure: str) -> Estimate:
    """The weighted sum of a measure over runs. Only the games of one seed depend on each other."""
    together: dict[tuple[str, int], list[int]] = defaultdict(list)
    for place, side in enumerate(sides):
        shares_draws = side.paired and not side.exact
        together[("seed", side.keys["seed"]) if shares_draws else ("alone", place)].append(place)
    # `difference` subtracts, so each part is estimated with the opposite sign.
    parts = [_part([sides[place] for place in places], -weights[places], measure) for places in together.values()]
    return reduce(intervals.difference, parts, intervals.exact(0, 0))


def _part(sides: Sequence[Comparison], weights: Values, measure: str) -> Estimate:
    """The weighted sum over runs that share their games' numbers, or of one that stands alone."""
    first, weight = sides[0], float(weights[0])
    bound = float(np.abs(weights) @ [side.bound for side in sides]) / (1 if measure == EFFECT else 2)

    def floor(games: int) -> float:
        floors = [side.floor(games) if side.floor else intervals.floor(side.bound, games) for side in sides]
        return math.hypot(*(weights * floors))

    if first.exact:
        return intervals.exact(weight * _level(sides, measure), bound)
    if first.paired:
        shared = reduce(np.intersect1d, [side.games for side in sides])
        sums = weights @ np.array([_per_game(side, measure)[np.isin(side.games, shared)] for side in sides])
        estimate = intervals.paired(sums, bound, custom_floor=floor if measure == EFFECT else None)
    elif measure == EFFECT:
        # Each side gets the guarded error. Welch's t would use up the whole 5% of false claims.
        means = [intervals.paired(weight * games, bound / 2) for games in (first.values, first.baseline)]
        estimate = intervals.difference(*means)
    else:
        estimate = intervals.paired(weight * _per_game(first, measure), bound)
    return replace(estimate, has_p=any(side.estimate().has_p for side in sides))


def _per_game(side: Comparison, measure: str) -> Values:
    if measure == EFFECT:
        return side.differences
    return side.values if measure == CONDITION_MEAN else side.baseline


def _level(sides: Sequence[Comparison], measure: str) -> float:
    """A measure's mean, in which each comparison weighs the same."""
    if measure == EFFECT:
        return _level(sides, CONDITION_MEAN) - _level(sides, BASELINE_MEAN)
    return float(np.mean([_per_game(side, measure).mean() for side in sides]))
