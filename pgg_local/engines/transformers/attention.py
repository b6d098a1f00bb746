"""Attention for many sequences packed into one row, over a shared pool of keys and values.

Every other layer of a model treats tokens one by one, so it needs no padding and no change.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgg_local.engines.transformers.prefix_cache import Slots

# Few distinct shapes mean few kernels to build.
_KEY_STEP = 32
_MAX_QUERIES = 128
# Query-key pairs in a tile: what stays in a CPU's cache, and what keeps a GPU busy.
_TILE_PAIRS = {"cpu": 2**16, "cuda": 2**20}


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
        self.rows = (np.array([[piece.row] for piece in pieces]) + offsets).flatten()
        self.slots = torch.as_tensor(slots, device=device).flatten()
        self._first = int((lengths - counts).min())
        self._positions = torch.as_tensor(lengths - counts + offsets, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor:
        """[piece, query, 1, key]: minus infinity where a query may not look. It covers only the last keys, where
        no window hides the first ones.
        """
        if window not in self._masks:
            keys = torch.arange(0 if window else self._first, self.keys, device=self.slots.device)
            back = self._positions[:, :, None, None] - keys
            hidden = (back < 0) | (back >= window) if window else back < 0
            self._masks[window] = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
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
    """One forward pass. `pool` maps each layer to its keys and values, and is filled on first use.

    `windows` has the number of tokens that each layer looks back over, or None for all of them.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        pool: dict[int, Tensor],
        windows: dict[int, int | None],
        capacity: int,
        device: torch.device,
    ) -> None:
        self.pool, self.windows, self.capacity = pool, windows, capacity
        starts = [len(slots) - len(tokens) for tokens, slots in spans]
        positions = [np.arange(start, len(span.slots)) for start, span in zip(starts, spans, strict=True)]
        fresh = [span.slots[start:] for start, span in zip(starts, spans, strict=True)]
        self.tokens = torch.tensor([[token for span in spans for token in span.tokens]], device=device)
        self.positions = torch.as_tensor(np.concatenate(positions), device=device)[None]
        self.fresh = torch.as_tensor(np.concatenate(fresh), device=device).long()
        self.tiles = list(_tiles(spans, device))
        rows = np.concatenate([tile.rows for tile in self.tiles])
        self.padded = torch.as_tensor(rows, device=device)
        self.unpadded = torch.as_tensor(np.unique(rows, return_index=True)[1], device=device)


def _scores(queries: Tensor, keys: Tensor, scaling: float) -> Tensor:
    """In fp32, as fused attention kernels have them. Those run at under half this speed on a CPU."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    # The factors came from bf16, so the faster instructions lose nothing.
    matmul.fp32_precision = "bf16" if keys.dtype == torch.bfloat16 else before
    try:
        return torch.baddbmm(
            keys.new_zeros((), dtype=torch.float32), queries.float(), keys.float().mT, beta=0, alpha=scaling
        )
    finally:
        matmul.fp32_precision = before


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
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: [1, head, token, width] in, [1, token, head, width] out.

    `s_aux` is the score of each head's attention sink, as in gpt-oss: a key that takes weight and has no value.
    """
    _batch, key_heads, tokens, width = key.shape
    if module.layer_idx not in pack.pool:
        pack.pool[module.layer_idx] = key.new_empty(2 * key_heads, pack.capacity, width)
    pool = pack.pool[module.layer_idx]
    # All writes come before any read, so a sequence can share what another of the same pack is computing.
    pool[:key_heads].index_copy_(1, pack.fresh, key[0])
    pool[key_heads:].index_copy_(1, pack.fresh, value[0])
    # The query heads that share a key head become more queries of it: [key head, token, head of its group, width].
    queries = query[0].view(key_heads, -1, tokens, width).transpose(1, 2)
    queries, group = queries.index_select(1, pack.padded), queries.shape[2]
    mixed = []
    for tile, asking in zip(pack.tiles, queries.split([len(tile.rows) for tile in pack.tiles], 1), strict=True):
        keys, values = pool.index_select(1, tile.slots).view(2, -1, tile.keys, width)
        asking = asking.reshape(-1, tile.queries * group, width)
        scores = _scores(asking, keys, scaling or width**-0.5)
        if softcap:
            scores = (scores / softcap).tanh_().mul_(softcap)
        mask = tile.mask(pack.windows.get(module.layer_idx, sliding_window))
        scores.view(key_heads, -1, tile.queries, group, tile.keys)[..., -mask.shape[-1] :].add_(mask)
        weights = scores.softmax(-1)
        if s_aux is not None:
            totals = scores.logsumexp(-1).view(key_heads, -1, group)
            weights *= (totals - s_aux.view(key_heads, 1, group)).sigmoid().view(len(scores), -1, 1)
        mixed.append(torch.bmm(weights.to(values.dtype), values).view(key_heads, -1, group * width))
    return torch.cat(mixed, 1).transpose(0, 1).index_select(0, pack.unpadded).view(1, tokens, -1, width), None
