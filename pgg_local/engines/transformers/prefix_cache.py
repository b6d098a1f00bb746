"""Which slot of the stored keys and values holds which token. Sequences that start alike share those slots."""

import bisect
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from pgg_local.errors import RunError

Slots = NDArray[np.int32]


def common_length(first: bytes, second: bytes) -> int:
    """The number of int32 tokens that two sequences share at their start."""
    count = min(len(first), len(second)) // 4
    differ = np.flatnonzero(np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count))
    return int(differ[0]) if len(differ) else count


def packed(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, np.int32).tobytes()


class PrefixCache:
    """Hands out slots, and counts the sequences that use each."""

    def __init__(self, capacity: int) -> None:
        #: Whose sequences come next. Only those of one owner share slots, since keys and values differ by adapter.
        self.owner: Hashable = None
        self._owner_numbers: dict[Hashable, int] = {}
        self._users = np.zeros(capacity, np.int32)
        # A stack with the low slots on top, so that a small run touches little memory.
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self._free_count = capacity
        self._kept: dict[bytes, Slots] = {}  # Oldest first.
        self._sorted: list[bytes] = []

    def _key(self, tokens: Sequence[int]) -> bytes:
        return packed([self._owner_numbers.setdefault(self.owner, len(self._owner_numbers))]) + packed(tokens)

    def lease(self, tokens: Sequence[int], reusable: int) -> tuple[Slots, int]:
        """A slot for each token, and how many at the start, `reusable` at most, are filled or about to be.

        The caller fills the rest, and then calls `release`. The sequence stays for later ones to share.
        """
        key = self._key(tokens)
        # In sorted order, the longest match is a neighbour.
        at = bisect.bisect_left(self._sorted, key)
        matches = [(common_length(key, other), other) for other in self._sorted[max(at - 1, 0) : at + 1]]
        shared, donor = max(matches, default=(0, b""))
        start = min(max(shared - 1, 0), reusable)
        known = self._kept[donor][:start] if start else np.empty(0, np.int32)
        self._users[known] += 1
        # An earlier turn of the same conversation holds nothing that this one lacks, bar a token of lookahead.
        if donor == key or (start and len(donor) // 4 - 2 <= start < len(tokens) - 2):
            self._drop(donor)
        slots = np.concatenate([known, self.take(len(tokens) - start)])
        self._keep(key, slots)
        return slots, start

    def take(self, count: int) -> Slots:
        """Fresh slots for the caller to fill and `release`. The oldest sequences make room."""
        while self._free_count < count:
            if not self._kept:
                raise RunError("the cache is too small for one conversation. Raise model.engine_args.cache_gb")
            self._drop(next(iter(self._kept)))
        self._free_count -= count
        slots = self._free[self._free_count : self._free_count + count][::-1].copy()
        self._users[slots] = 1
        return slots

    def keep(self, tokens: Sequence[int], slots: Slots) -> None:
        """Keep a sequence that the caller has filled, for later ones to share."""
        self._keep(self._key(tokens), slots)

    def _keep(self, key: bytes, slots: Slots) -> None:
        self._users[slots] += 1
        if key in self._kept:
            self._drop(key)
        self._kept[key] = slots
        bisect.insort(self._sorted, key)

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1
        freed = slots[self._users[slots] == 0]
        self._free[self._free_count : self._free_count + len(freed)] = freed[::-1]
        self._free_count += len(freed)

    def _drop(self, key: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        self.release(self._kept.pop(key))
