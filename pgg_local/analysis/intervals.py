"""A difference with its uncertainty: from pairs, from two samples, or combined over wordings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, fdtrc, stdtr, stdtrit

Values = NDArray[np.float64]
Integers = NDArray[np.int64]
ALPHA = 0.05
NOISE = 1e-9  # Outcomes closer than this are equal: totals of points are sums of floats.
#: The columns that an estimate has in every table.
ESTIMATE = ["diff", "se", "ci_low", "ci_high", "p"]


class StandardError(NamedTuple):
    """A standard error and its degrees of freedom."""

    size: float
    df: float

    def half_width(self, level: float = 1 - ALPHA) -> float:
        return float(stdtrit(self.df, (1 + level) / 2)) * self.size

    def p(self, diff: float) -> float:
        return 2 * float(stdtr(self.df, -abs(diff) / self.size)) if self.size else float(diff == 0)


@dataclass(frozen=True)
class Estimate:
    """A difference with its uncertainty. The widest of `errors` sets the interval, which with none is ±`bound`."""

    diff: float
    se: float
    errors: tuple[StandardError, ...]
    bound: float
    floored: bool = False
    clipped: bool = True
    #: False where nothing was left to chance, so that there is no test to make.
    has_p: bool = True

    def interval(self, level: float = 1 - ALPHA) -> tuple[float, float]:
        if math.isnan(self.diff):
            return math.nan, math.nan
        half = max((error.half_width(level) for error in self.errors), default=math.inf)
        limit = self.bound if self.clipped else math.inf
        return max(self.diff - half, -limit), min(self.diff + half, limit)

    @property
    def p(self) -> float:
        if math.isnan(self.diff) or not self.has_p:
            return math.nan
        return max((error.p(self.diff) for error in self.errors), default=1.0)

    @property
    def equivalence_bound(self) -> float:
        """The least margin at which two one-sided tests at 5% show equivalence."""
        return max(abs(limit) for limit in self.interval(1 - 2 * ALPHA))

    def columns(self) -> dict[str, float]:
        return dict(zip(ESTIMATE, (self.diff, self.se, *self.interval(), self.p), strict=True))


def floor(bound: float, n: int) -> float:
    """The least standard error of n games, which allows for divergences too rare to have been seen."""
    return bound / (2 * n)


def hidden_bound(diff: float, bound: float, n: int) -> float:
    """How far games of a kind that was not seen could move a difference.

    What n games do not show may still have a rate of 3 / n, and turn a game's difference into the opposite extreme.
    """
    return 3 * (bound + abs(diff)) / n if n else math.nan


def sign_test(differences: Values, has_p: bool = True) -> dict[str, float]:
    """How many differences there are each way, and the two-sided p that both ways are equally likely."""
    higher, lower = int((differences > NOISE).sum()), int((differences < -NOISE).sum())
    p = min(1.0, 2 * float(bdtr(min(higher, lower), higher + lower, 0.5))) if has_p and len(differences) else math.nan
    return {"n_differing": higher + lower, "n_higher": higher, "n_lower": lower, "p_sign": p}


def exact(diff: float, bound: float) -> Estimate:
    """A difference that has no sampling error."""
    return Estimate(_denoised(diff), 0.0, (StandardError(0.0, 1),), bound, has_p=False)


def paired(
    differences: Values, bound: float, size: int | None = None, custom_floor: Callable[[int], float] | None = None
) -> Estimate:
    """The paired t with a guarded standard error, for differences within ±`bound`.

    Often most pairs are identical and a few diverge widely, and then the plain t covers far too little.
    With `size`, the estimate is the one to expect from that many pairs like these. `custom_floor` replaces `floor`.
    """
    seen = len(differences)
    if seen < 2:
        return Estimate(float(differences[0]) if seen else math.nan, math.nan, (), bound)
    n = size or seen
    mean = _denoised(float(differences.mean()))
    squares = (differences - mean) ** 2
    total = float(squares.sum())
    se = math.sqrt(total / (seen - 1) / n)
    tail = 2 * float((squares**2).sum()) / total if total else 0.0
    guarded = math.sqrt(se**2 + tail / n**2)
    least = custom_floor(n) if custom_floor else floor(bound, n)
    return Estimate(mean, se, (StandardError(max(guarded, least), n - 1),), bound, floored=least > guarded)


def welch(values: Values, baseline: Values, bound: float, size: int | None = None) -> Estimate:
    """Welch's t, with `size` as in `paired`. Two constant samples take the floor, since zero width would be false."""
    if not (len(values) and len(baseline)):
        return Estimate(math.nan, math.nan, (), bound)
    diff = _denoised(float(values.mean() - baseline.mean()))
    if min(len(values), len(baseline)) < 2:
        return Estimate(diff, math.nan, (), bound)
    parts = []
    for sample in (values, baseline):
        n = size or len(sample)
        parts.append(StandardError(float(sample.std(ddof=1)) / math.sqrt(n), n - 1))
    if max(part.size for part in parts) < NOISE:
        n = size or min(len(values), len(baseline))
        return Estimate(diff, 0.0, (StandardError(floor(bound, n), n - 1),), bound, floored=True)
    error = _sum(parts)
    return Estimate(diff, error.size, (error,), bound, clipped=False)


def averaged(estimates: Sequence[Estimate]) -> Estimate:
    """The mean effect over just these wordings, each weighing the same. Only their own errors make its interval."""
    if len(estimates) == 1:
        return estimates[0]
    known = [estimate for estimate in estimates if not math.isnan(estimate.diff)]
    k, bound = len(known), estimates[0].bound
    mean = _denoised(float(np.mean([estimate.diff for estimate in known]))) if k else math.nan
    if k < 2 or not all(estimate.errors for estimate in known):
        return Estimate(mean, math.nan, (), bound)
    se = math.hypot(*(estimate.se for estimate in known)) / k
    error = _sum([StandardError(estimate.errors[0].size / k, estimate.errors[0].df) for estimate in known])
    floored = all(estimate.floored for estimate in known)
    has_p = any(estimate.has_p for estimate in known)
    return Estimate(mean, se, (error,), bound, floored, has_p=has_p)


def combined(estimates: Sequence[Estimate], spread: float | None = None) -> Estimate:
    """The mean effect over wordings like these.

    The interval is the wider of a t over the wordings' effects and that of `averaged`, so neither many games nor a
    chance agreement between wordings can make it narrow. In a plan, `spread` is the effects' standard deviation.
    """
    played = averaged(estimates)
    diffs = [estimate.diff for estimate in estimates if not math.isnan(estimate.diff)]
    if len(estimates) == 1 or not played.errors:
        return played
    spread = float(np.std(diffs, ddof=1)) if spread is None else spread
    between, (within,) = StandardError(spread / math.sqrt(len(diffs)), len(diffs) - 1), played.errors
    floored = played.floored and within.half_width() > between.half_width()
    return replace(played, se=between.size, errors=(between, within), floored=floored)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """One estimate minus another that is independent of it."""
    errors = (_sum([first.errors[0], second.errors[0]]),) if first.errors and second.errors else ()
    diff, se = _denoised(first.diff - second.diff), math.hypot(first.se, second.se)
    return Estimate(diff, se, errors, first.bound + second.bound, has_p=first.has_p or second.has_p)


def disagreement(estimates: Sequence[Estimate]) -> tuple[float, float]:
    """The standard deviation of the wordings' effects, and the p of Welch's ANOVA that they are all equal."""
    known = [estimate for estimate in estimates if not math.isnan(estimate.diff)]
    if len(known) < 2:
        return math.nan, math.nan
    diffs = np.array([estimate.diff for estimate in known])
    spread = _denoised(float(diffs.std(ddof=1)))
    if not spread or not all(estimate.errors for estimate in known):
        return spread, 1.0
    if not all(estimate.has_p for estimate in known):
        return spread, math.nan
    # statsmodels has this test too, but takes seconds to import.
    count = len(known)
    errors, dfs = np.array([estimate.errors[0] for estimate in known]).T
    weights = 1 / errors**2
    shares = weights / weights.sum()
    between = weights @ (diffs - shares @ diffs) ** 2 / (count - 1)
    imbalance = ((1 - shares) ** 2 / dfs).sum() / (count**2 - 1)
    return spread, float(fdtrc(count - 1, 1 / (3 * imbalance), between / (1 + 2 * (count - 2) * imbalance)))


def _sum(errors: Sequence[StandardError]) -> StandardError:
    """The error of a sum of independent terms, with Satterthwaite's degrees of freedom."""
    variance = sum(error.size**2 for error in errors)
    if not variance:
        return errors[0]
    return StandardError(math.sqrt(variance), variance**2 / sum(error.size**4 / error.df for error in errors))


def _denoised(value: float) -> float:
    return 0.0 if abs(value) < NOISE else value
