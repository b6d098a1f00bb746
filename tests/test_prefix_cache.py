import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgg_local.engines.transformers.prefix_cache import PrefixCache
from pgg_local.errors import RunError

SEQUENCE = st.lists(st.sampled_from([1, 256, 70_000]), min_size=1, max_size=8)


@given(st.lists(st.lists(SEQUENCE, min_size=1, max_size=3), max_size=12))
def test_a_slot_always_holds_the_prefix_that_it_is_taken_for(packs):
    cache, memory = PrefixCache(24), {}
    for pack in packs:
        leases = [(tokens, *cache.lease(tokens, len(tokens) - 1)) for tokens in pack]
        for tokens, slots, start in leases:
            memory |= {slots[at]: tokens[: at + 1] for at in range(start, len(tokens))}
        for tokens, slots, _ in leases:
            assert [memory[slot] for slot in slots] == [tokens[: at + 1] for at in range(len(tokens))]
            cache.release(slots)
    assert sorted(cache.take(24)) == list(range(24))


def test_the_longest_common_prefix_is_reused():
    cache, starts = PrefixCache(100), []
    for tokens in ([1, 2, 3, 4], [1, 2, 9], [1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 5, 0], [1, 2, 9], [7]):
        slots, start = cache.lease(tokens, len(tokens) - 1)
        cache.release(slots)
        starts.append(start)
    assert starts == [0, 2, 4, 5, 2, 0]


def test_slots_in_use_are_never_given_away():
    cache = PrefixCache(4)
    cache.lease([1, 2, 3], 0)
    with pytest.raises(RunError, match="cache_gb"):
        cache.lease([4, 5], 0)
