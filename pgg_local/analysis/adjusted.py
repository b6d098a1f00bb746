"""The adjusted estimator: a game's outcome, less the part that its stored distributions show to be chance.

A round's surprise is what happened minus what its distributions expected, so it has mean 0 given the past. Subtracting
any multiple of it leaves the estimate unbiased, as long as the multiple comes from other games. The paper's game has a
form of its own, which knows of the pool and has its own floor. The general form, at the end, serves every other game.

In the paper's game, let E be the endowment, T the rounds, and x a contribution over E. A round's features f are the
means of x and x(1 - x), for the row's seats and for the others, and max(0, 1 - |4s - j|) for j = 1, 2, 3, where s is
the pool over its largest value. With m their expectation and w from `_weights`, cross-fitted in five folds, an
outcome Y becomes Y - (E / T) sum over t of w_t . (f_t - m_t). If a kind of rare event should cause a variance V in n
pairs that hold k of them, its floor is sqrt(V / (1 + 4k)) / n, and the largest such floor counts.

In the general form, x is an answer's place in its range, and the surprises are those of x and 2x(1 - x). Each pair is
adjusted by a regression on `Surprises.controls` in the other pairs. Lots and a seat's other answers count as noise.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from pgg_local.analysis.intervals import NOISE, Integers, Values
from pgg_local.game.rules import Outcome

LEAST_PAIRS = 10
_FOLDS = 5
_RIDGE = 0.3
# The prior of the regression: this share of a round's mean contribution carries over to the next.
_CARRY_OVER = 0.9
# How fast each event that was seen lowers the floor, since the games' own variation then accounts for its kind.
_FADE = 4
# The general form averages over these ridge penalties. The largest adjusts almost nothing.
_PENALTIES = np.array([0.0005, 0.005, 0.05, 0.5, 5])


@dataclass(frozen=True)
class Moves:
    """Whole games of one cell: `contributions` [game, round, seat], and their `probabilities` with one more axis."""

    contributions: Integers
    probabilities: Values

    def select(self, games: Integers | slice) -> "Moves":
        return Moves(self.contributions[games], self.probabilities[games])

    @property
    def endowment(self) -> int:
        return int(self.probabilities.shape[-1] - 1)

    @property
    def are_certain(self) -> bool:
        """Whether no move was left to chance."""
        return bool((self.probabilities.max(axis=-1) > 1 - 1e-12).all())

    @cached_property
    def means(self) -> Values:
        return self.probabilities @ np.arange(self.endowment + 1)

    def features(self, seats: list[int]) -> tuple[Values, Values]:
        """The features [game, round, feature] as they came out, and as expected. The first is the mean of `seats`."""
        players, shares = self.contributions.shape[-1], np.linspace(0, 1, self.endowment + 1)
        groups = [group for group in (seats, [seat for seat in range(players) if seat not in seats]) if group]
        seen, expected = [], []
        for value in (shares, shares * (1 - shares)):
            seen += [value[self.contributions[..., group]].mean(axis=-1) for group in groups]
            expected += [(self.probabilities[:, :, group] @ value).mean(axis=-1) for group in groups]
        # Three tents over the pool, for players that respond to it in steps.
        sizes = players * self.endowment + 1
        tents = np.clip(1 - np.abs(np.linspace(0, 4, sizes)[:, None] - [1, 2, 3]), 0, None)
        spectrum = np.ones(1, complex)
        for seat in range(players):  # Seats draw independently, so the pool's distribution is a convolution.
            spectrum = spectrum * np.fft.rfft(self.probabilities[:, :, seat], sizes)
        pools = tents[self.contributions.sum(axis=-1)], np.fft.irfft(spectrum, sizes) @ tents
        return np.dstack([*seen, pools[0]]), np.dstack([*expected, pools[1]])


def adjusted_means(sides: tuple[Moves, Moves], seats: list[int], games: Integers) -> Values:
    """[side, pair]: the adjusted mean contribution of `seats`. `games` has each pair's number, which sets its fold."""
    seen, expected = map(np.stack, zip(*(side.features(seats) for side in sides), strict=True))
    folds = games % _FOLDS
    weights = _weights(seen, expected, [folds != fold for fold in range(_FOLDS)])
    return sides[0].endowment * less_surprises(seen, expected, weights[folds])


def less_surprises(seen: Values, expected: Values, weights: Values) -> Values:
    """The mean over rounds of the first feature, less weighted surprises. The last axes are round and feature."""
    return np.asarray((seen[..., 0] - (weights * (seen - expected)).sum(axis=-1)).mean(axis=-1))


def _weights(seen: Values, expected: Values, trainings: list[NDArray[np.bool_]]) -> Values:
    """[fold, round, feature]: what a unit of surprise adds to the summed outcome from that round on.

    A ridge regression predicts each round's expected features from the round before. Those steps are then chained
    backwards from the last round.
    """
    rounds, width = seen.shape[2:]
    both = np.concatenate([seen[:, :, :-1], expected[:, :, :-1], expected[:, :, 1:]], axis=-1)
    products = np.zeros((len(trainings), rounds - 1, 2 * width, 3 * width))
    for fold, training in enumerate(trainings):
        if training.any():
            centred = both[:, training] - both[:, training].mean(axis=1, keepdims=True)
            by_round = np.concatenate(list(centred)).transpose(1, 2, 0)
            products[fold] = by_round[:, : 2 * width] @ by_round.mT

    def ridge(sums: Values, prior: Values) -> Values:
        xx, xy = sums[..., : 2 * width], sums[..., 2 * width :]
        return np.asarray(np.linalg.solve(xx + _RIDGE * np.eye(2 * width), xy + _RIDGE * prior))

    groups, prior = (width - 3) // 2, np.zeros((2 * width, width))
    prior[:groups, :groups] = _CARRY_OVER / groups
    nearness = np.exp(-np.abs(np.subtract.outer(np.arange(rounds - 1), np.arange(rounds - 1))) / 2)
    local = (nearness @ products.reshape(len(trainings), rounds - 1, 6 * width**2)).reshape(products.shape)
    steps = ridge(local, ridge(products.sum(axis=1, keepdims=True), prior))
    weights = np.zeros((len(trainings), rounds, 2 * width))
    weights[..., 0] = 1
    for now in reversed(range(rounds - 1)):
        later = weights[:, now + 1, :width] + weights[:, now + 1, width:]
        limit = 2 * (rounds - now)
        weights[:, now] = np.clip(weights[:, now] + (steps[:, now] @ later[..., None])[..., 0], -limit, limit)
    return weights[..., :width]


@dataclass(frozen=True)
class Floor:
    """For each kind of rare event in `pairs` pairs: the variance that its chances imply, and how often it came."""

    due: Values
    seen: Values
    #: How often its chances say that it should have come.
    likely: Values
    pairs: int

    def __call__(self, pairs: int) -> float:
        """The least standard error of that many pairs like these."""
        return self._size(pairs, self.seen * pairs / self.pairs)

    def at_worst(self, pairs: int) -> float:
        """The floor of that many new pairs, if each kind of event comes seldom by chance, and so lowers it little."""
        likely = self.likely * pairs / self.pairs
        return self._size(pairs, np.floor(likely - 2.5 * np.sqrt(likely)).clip(0))

    def _size(self, pairs: int, seen: Values) -> float:
        return float(np.sqrt(np.max(self.due * pairs / self.pairs / (1 + _FADE * seen)))) / pairs


def floor(sides: tuple[Moves, Moves]) -> Floor:
    """The floor of the standard error, from events that the distributions allow and that were seldom or never seen."""
    first, second = sides
    pairs, rounds, _ = first.contributions.shape
    endowment = first.endowment
    share_left = np.arange(rounds, 0, -1) / rounds
    # A pair diverges unless every seat's shared random number falls where the two CDFs give the same move.
    cdfs = [side.probabilities.cumsum(axis=-1) for side in sides]
    overlap = np.minimum(*cdfs) - np.maximum(cdfs[0] - first.probabilities, cdfs[1] - second.probabilities)
    hazard = 1 - overlap.clip(0).sum(axis=-1).clip(max=1).prod(axis=-1)
    apart = (first.contributions != second.contributions).any(axis=-1)
    together = apart.cumsum(axis=1) == apart
    due, seen, likely = np.zeros((3, 11))
    for side in sides:
        sizes = share_left[:, None, None] * np.abs(np.arange(endowment + 1) - side.means[..., None])
        # A surprise of class j is at least j - 0.5 tenths of the endowment.
        classes = (10 * sizes / endowment + 0.5).astype(np.int64)
        due += np.bincount(classes.ravel(), (side.probabilities * sizes**2).ravel(), 11)
        seen += np.bincount(np.take_along_axis(classes, side.contributions[..., None], -1).ravel(), minlength=11)
        likely += np.bincount(classes.ravel(), side.probabilities.ravel(), 11)
    due, seen, likely = (by_class[::-1].cumsum()[::-1] for by_class in (due, seen, likely))
    # Index 0 is reused for the event that a pair's games first differ.
    due[0] = (together * hazard * (endowment * share_left) ** 2).sum()
    seen[0] = apart.any(axis=1).sum()
    likely[0] = (together * hazard).sum()
    return Floor(due, seen, likely, pairs)


def answer_surprises(probabilities: Values, answers: Integers) -> Values:
    """[decision, 2]: the surprise in each answer's level, and in its spread. `answers` index `probabilities`."""
    level = np.linspace(0, 1, probabilities.shape[-1])
    features = np.stack([level, 2 * level * (1 - level)], axis=-1)
    return np.asarray(features[answers] - probabilities @ features)


@dataclass(frozen=True)
class Surprises:
    """The games of one cell, of any kind, as the general form of the estimator reads them."""

    #: [game, round, seat, 2], from `answer_surprises`. It is 0 where a seat was not asked, or the game was over.
    by_decision: Values
    #: The rounds that each game was to have before any move was made. An early end must not shorten them.
    lengths: Integers
    #: [game, seat]: after how many rounds it was sure that the seat has a value of the outcome.
    sure_after: Integers

    def select(self, games: Integers | slice) -> "Surprises":
        return Surprises(self.by_decision[games], self.lengths[games], self.sure_after[games])

    def controls(self, seats: list[int], counted: NDArray[np.bool_], outcome: Outcome) -> Values:
        """[game, control]: three sums of surprises for `seats`, and three for the others, over the `counted` rounds."""
        _, rounds, players, _ = self.by_decision.shape
        lengths = self.lengths[:, None]
        weights = counted / (lengths if outcome.over_rounds == "mean" else rounds)
        share_left = 1 - np.arange(rounds) / lengths
        others = [seat for seat in range(players) if seat not in seats]
        sums = []
        for group in filter(None, (seats, others)):
            level, spread = np.moveaxis(self.by_decision[:, :, group].mean(axis=2), -1, 0) * weights
            sums += [level, level * share_left, spread * share_left]
        return np.asarray(np.stack(sums, axis=-1).sum(axis=1))


def chance_parts(sides: tuple[Surprises, Surprises], differences: Values, seats: list[int], outcome: Outcome) -> Values:
    """[side, pair]: the part of each game's outcome that is put down to chance. Each has mean 0."""
    # A pair with no value is left out. That selects on the draws up to its first value, so only later ones count.
    sure_after = np.max([side.sure_after[:, seats] for side in sides], axis=(0, 2))
    counted = np.arange(sides[0].by_decision.shape[1]) >= sure_after[:, None]
    controls = np.stack([side.controls(seats, counted, outcome) for side in sides])
    return np.asarray((controls * _slopes_from_others(controls[0] - controls[1], differences)).sum(axis=-1))


def _slopes_from_others(controls: Values, differences: Values) -> Values:
    """[pair, control]: the slopes of a ridge regression on all the other pairs.

    Each penalty is weighted by its marginal likelihood, so that controls which explain nothing add little noise.
    """
    pairs = len(differences)
    centred = np.column_stack([controls, differences])
    centred -= centred.mean(axis=0)
    # Each pair's own term is taken out of the centred sums of products.
    products = centred.T @ centred - centred[:, :, None] * centred[:, None, :] * pairs / (pairs - 1)
    xx, xy, yy = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1, -1]
    sizes, axes = np.linalg.eigh(xx)
    along_axes = (xy[:, None] @ axes)[:, 0]
    # From here on, the arrays are [penalty, pair, control].
    penalised = sizes + _PENALTIES[:, None, None]
    slopes = along_axes / penalised
    unexplained = (yy - (slopes * along_axes).sum(axis=-1)).clip(NOISE)
    complexity = np.log(penalised / _PENALTIES[:, None, None]).sum(axis=-1)
    weights = softmax(-(complexity + (pairs - 2) * np.log(unexplained)) / 2, axis=0)
    return np.asarray(axes @ (weights[..., None] * slopes).sum(axis=0)[..., None])[..., 0]
