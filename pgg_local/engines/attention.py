"""Attention for many sequences packed into one row, over a shared pool of keys and values.

Every other layer of a model treats tokens one by one, so it needs no padding and no change.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pgg_local.engines.prefix_cache import Slots

# Few distinct shapes mean few kernels to build.
_KEY_STEP = 32
_MAX_QUERIES = 128
# Query-key pairs in a tile: what stays in a CPU's cache, and what keeps a GPU busy.
_TILE_PAIRS = {"cpu": 2**16, "cuda": 2**22}


class Span(NamedTuple):
    """The new tokens at the end of a sequence, and the slots of the whole sequence."""

    tokens: Sequence[int]
    slots: Slots


class _Piece(NamedTuple):
    row: int
    queries: int
    slots: Slots


class _Tile:
    """Pieces of similar size, padded to one shape and attended to in one call."""

    def __init__(self, pieces: list[_Piece], device: torch.device) -> None:
        counts = np.array([[piece.queries] for piece in pieces])
        lengths = np.array([[len(piece.slots)] for piece in pieces])
        self.queries, self.keys = int(counts.max()), -(-int(lengths.max()) // _KEY_STEP) * _KEY_STEP
        # Padding repeats a real query or key, so nothing undefined is ever read.
        offsets = np.minimum(np.arange(self.queries), counts - 1)
        slots = np.stack([np.pad(piece.slots, (0, self.keys - len(piece.slots)), "edge") for piece in pieces])
        self.rows = torch.as_tensor(np.array([[piece.row] for piece in pieces]) + offsets, device=device).flatten()
        self.slots = torch.as_tensor(slots, device=device)
        self._positions = torch.as_tensor(lengths - counts + offsets, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[piece, 1, query, key]: 0 where the query may look, and minus infinity elsewhere."""
        if window not in self._masks:
            back = self._positions[:, None, :, None] - torch.arange(self.keys, device=self.rows.device)
            hidden = (back < 0) | (back >= window) if window else back < 0
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


def _tiles(spans: Sequence[Span], device: torch.device) -> Iterator[_Tile]:
    pieces, row = [], 0
    for tokens, slots in spans:
        for done in range(0, len(tokens), _MAX_QUERIES):
            count = min(_MAX_QUERIES, len(tokens) - done)
            pieces.append(_Piece(row + done, count, slots[: len(slots) - len(tokens) + done + count]))
        row += len(tokens)
    group: list[_Piece] = []
    keys = 0
    for piece in sorted(pieces, key=lambda piece: (piece.queries, len(piece.slots))):
        # Gathering a key costs about as much as 8 queries do.
        pairs = (len(group) + 1) * max(piece.queries, 8) * max(keys, len(piece.slots))
        if group and (pairs > _TILE_PAIRS[device.type] or piece.queries > 2 * group[0].queries):
            yield _Tile(group, device)
            group, keys = [], 0
        group.append(piece)
        keys = max(keys, len(piece.slots))
    yield _Tile(group, device)


class Pack:
    """One forward pass. `pool` maps each layer to its keys and values, and is filled on first use."""

    def __init__(self, spans: Sequence[Span], pool: dict[int, Tensor], capacity: int, device: torch.device) -> None:
        self.pool, self.capacity = pool, capacity
        starts = [len(slots) - len(tokens) for tokens, slots in spans]
        positions = [np.arange(start, len(span.slots)) for start, span in zip(starts, spans, strict=True)]
        fresh = [span.slots[start:] for start, span in zip(starts, spans, strict=True)]
        self.tokens = torch.tensor([[token for span in spans for token in span.tokens]], device=device)
        self.positions = torch.as_tensor(np.concatenate(positions), device=device)[None]
        self.fresh = torch.as_tensor(np.concatenate(fresh), device=device).long()
        self.tiles = list(_tiles(spans, device))


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack: Pack,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: [1, head, token, width] in, [1, token, head, width] out."""
    heads, key_heads, width = query.shape[1], key.shape[1], key.shape[3]
    if module.layer_idx not in pack.pool:
        pack.pool[module.layer_idx] = key.new_empty(pack.capacity, 2, key_heads, width)
    pool = pack.pool[module.layer_idx]
    # All writes come before any read, so a sequence can share what another of the same pack is computing.
    pool[:, 0].index_copy_(0, pack.fresh, key[0].transpose(0, 1))
    pool[:, 1].index_copy_(0, pack.fresh, value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1)
    output = queries.new_empty(queries.shape)
    for tile in pack.tiles:
        stored = pool.index_select(0, tile.slots.flatten()).view(-1, tile.keys, 2, key_heads, width)
        keys, values = stored.permute(2, 0, 3, 1, 4)
        asking = queries.index_select(0, tile.rows).view(-1, tile.queries, heads, width).transpose(1, 2)
        mask = tile.mask(sliding_window, query.dtype)
        if softcap:
            keys, values = (each.repeat_interleave(heads // key_heads, 1) for each in (keys, values))
            scores = (asking @ keys.mT).float() * (scaling or width**-0.5)
            mixed = ((scores / softcap).tanh() * softcap + mask).softmax(-1).to(values.dtype) @ values
        else:
            mixed = scaled_dot_product_attention(asking, keys, values, mask, scale=scaling, enable_gqa=True)
        output.index_copy_(0, tile.rows, mixed.transpose(1, 2).reshape(-1, heads, width))
    return output[None], None
