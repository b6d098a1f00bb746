"""Every random number of a run. Stored runs depend on these functions, so test vectors pin them for good."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence

from pgg_local.game.state import Field
from pgg_local.play.design import GameKey


def derive(*parts: object) -> int:
    """63 bits that follow from `parts` alone."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, parts)).encode()).digest()[:8], "big") >> 1


def unit(bits: int) -> float:
    """A number in [0, 1), from the 63 bits of `derive`."""
    return (bits >> 10) / 2**53


def uniform(seed: int, key: GameKey, round: int, seat: int, field: Field) -> float:
    """A field's common random number. It leaves out the condition, so game 7 of two conditions is a pair."""
    target = [] if field.target is None else [field.target]
    return unit(derive(field.stream, seed, key.pairing, key.wording, key.game, round, seat, *target))


def lot(seed: int, key: GameKey, round: int, seat: int, field: Field) -> int | str:
    return field.values[int(uniform(seed, key, round, seat, field) * len(field.values))]


def target_rank(seed: int, key: GameKey, round: int, seat: int, stage: str, target: int) -> int:
    """What sorts the targets into the order in which a seat is asked of them, under every condition."""
    return derive("order", stage, seed, key.pairing, key.wording, key.game, round, seat, target)


def game_length(seed: int, key: GameKey, cap: int, end_chance: float) -> int:
    """The rounds of a game that ends after each with `end_chance`. It is the same under every condition."""
    for round in range(1, cap if end_chance else 0):
        if unit(derive("end", seed, key.pairing, key.wording, key.game, round)) < end_chance:
            return round
    return cap


def groups(seed: int, key: GameKey, population: int, kinds: Sequence[int], round: int) -> list[list[int]]:
    """A round's groups of strangers, which are the same under every condition.

    `kinds` has a number for each role. A place in a group goes to any seat whose role is of that place's kind.
    """

    def rank(seat: int) -> int:
        return derive("groups", seed, key.pairing, key.wording, key.game, round, seat)

    players, shuffled = len(kinds), sorted(range(population), key=rank)
    waiting = {kind: iter([seat for seat in shuffled if kinds[seat % players] == kind]) for kind in kinds}
    return [[next(waiting[kind]) for kind in kinds] for _ in range(population // players)]


def sampling_seed(seed: int, key: GameKey, round: int, seat: int, paired: bool) -> int:
    """The seed of what an engine samples. Unpaired games are analysed as independent, so they share no seed."""
    return derive("sampling", seed, key.pairing, key.wording, key.game, round, seat, "" if paired else key.condition)


def inverse_cdf(probabilities: Sequence[float], number: float) -> int:
    """The first value whose cumulative probability exceeds `number`. One with probability 0 is never chosen."""
    cumulative = list(itertools.accumulate(probabilities))
    return bisect.bisect_right(cumulative, number * cumulative[-1])
