"""Every random number of a run. Stored runs depend on these functions, so test vectors pin them for good."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence

from pgg_local.play.design import GameKey


def derive(*parts: object) -> int:
    """63 bits that follow from `parts` alone."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, parts)).encode()).digest()[:8], "big") >> 1


def uniform(seed: int, key: GameKey, round: int, seat: int) -> float:
    """In [0, 1). It leaves out the condition, which is what makes game 7 of two conditions a pair."""
    return (derive("contribution", seed, key.pairing, key.wording, key.game, round, seat) >> 10) / 2**53


def sampling_seed(seed: int, key: GameKey, round: int, seat: int, paired: bool) -> int:
    """For what an engine samples. Unpaired games are analysed as independent, so they must share nothing."""
    return derive("sampling", seed, key.pairing, key.wording, key.game, round, seat, "" if paired else key.condition)


def inverse_cdf(probabilities: Sequence[float], luck: float) -> int:
    """The first value whose cumulative probability exceeds `luck`. One with probability 0 is never chosen."""
    cumulative = list(itertools.accumulate(probabilities))
    return bisect.bisect_right(cumulative, luck * cumulative[-1])
