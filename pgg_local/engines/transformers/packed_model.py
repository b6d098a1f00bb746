"""A Transformers model, changed to take many sequences packed into one row, and checked against its own forward pass.

Only attention changes, to work over shared keys and values. Every other layer treats tokens one by one.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from pgg_local.engines.transformers.loading import block_weights, is_out_of_memory
from pgg_local.engines.transformers.prefix_cache import Slots
from pgg_local.errors import RunError, UserError, first_line

# Few distinct shapes mean few kernels to build.
_KEY_STEP = 32
_MAX_QUERIES = 128
# Query-key pairs in a tile: what stays in a CPU's cache, and what keeps a GPU busy.
_TILE_PAIRS = {"cpu": 2**16, "cuda": 2**20}
_ATTENTION = "pgg_local_packed"
# The check runs on this many tokens, or on more if the config names a longer window, and never on more than a game has.
_CHECK_TOKENS = 1024
_CHECK_ROWS = 16
_WINDOW_KEY = re.compile(r"window|chunk|local|block_size")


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
    """One forward pass of `model`: where its tokens' keys and values go, and the tiles in which they attend."""

    def __init__(self, model: "PackedModel", spans: Sequence[Span], capacity: int) -> None:
        self.storage, self.windows, self.capacity = model.storage, model.windows, capacity
        on_device = partial(torch.as_tensor, device=model.device)
        positions = [np.arange(len(slots) - len(tokens), len(slots)) for tokens, slots in spans]
        self.tokens = on_device([[token for span in spans for token in span.tokens]])
        self.positions = on_device(np.concatenate(positions))[None]
        self.fresh = on_device(np.concatenate([slots[len(slots) - len(tokens) :] for tokens, slots in spans])).long()
        self.tiles = list(_tiles(spans, model.device))
        rows = np.concatenate([tile.rows for tile in self.tiles])
        self.padded, self.unpadded = on_device(rows), on_device(np.unique(rows, return_index=True)[1])


def _scores(queries: Tensor, keys: Tensor, scaling: float) -> Tensor:
    """In fp32, as fused attention kernels have them. Those run at under half this speed on a CPU."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    # The factors came from bf16, so the faster instructions lose nothing.
    matmul.fp32_precision = "bf16" if keys.dtype == torch.bfloat16 else before
    try:
        unused = keys.new_zeros((), dtype=torch.float32)
        return torch.baddbmm(unused, queries.float(), keys.float().mT, beta=0, alpha=scaling)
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
    if module.layer_idx not in pack.storage:
        pack.storage[module.layer_idx] = key.new_empty(2 * key_heads, pack.capacity, width)
    stored = pack.storage[module.layer_idx]
    # All writes come before any read, so a sequence can share what another of the same pack is computing.
    stored[:key_heads].index_copy_(1, pack.fresh, key[0])
    stored[key_heads:].index_copy_(1, pack.fresh, value[0])
    # The query heads that share a key head become more queries of it: [key head, token, head of its group, width].
    queries = query[0].view(key_heads, -1, tokens, width).transpose(1, 2)
    queries, group = queries.index_select(1, pack.padded), queries.shape[2]
    mixed = []
    for tile, asking in zip(pack.tiles, queries.split([len(tile.rows) for tile in pack.tiles], 1), strict=True):
        keys, values = stored.index_select(1, tile.slots).view(2, -1, tile.keys, width)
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


class PackedModel:
    """A loaded model with our attention, and its keys and values."""

    def __init__(self, name: str, model: Any, context: int) -> None:
        transformers.AttentionInterface.register(_ATTENTION, attend)
        self.model, self.device = model, model.device
        #: Each layer's keys and values, by slot. They are allocated on first use.
        self.storage: dict[int, Tensor] = {}
        #: The number of tokens that each layer looks back over, or None for all of them.
        self.windows: dict[int, int | None] = {}
        #: The size of one token's keys and values, as the check measures it.
        self.cache_bytes_per_token = 0
        try:
            self._check(model.config.get_text_config(), context)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            if isinstance(error, RunError) or is_out_of_memory(error):
                raise
            raise UserError(f"engine=transformers cannot batch {name}: {first_line(error)}. Use engine=vllm.") from None

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], rows: Sequence[int], capacity: int) -> Tensor:
        """Compute the spans' keys and values, and give the logits after the tokens at `rows`."""
        pack, keep = Pack(self, spans, capacity), torch.tensor(rows, device=self.device)
        output = self.model(pack.tokens, position_ids=pack.positions, use_cache=False, logits_to_keep=keep, pack=pack)
        logits: Tensor = output.logits[0]
        return logits

    def _own_pass(self, tokens: list[int]) -> Any:
        """The model's own distributions after its last tokens. Each layer's window is read from the mask it is given.

        Some models tell their attention function of a window, and others only put it in the mask.
        """

        def note_window(layer: Any, _: object, arguments: dict[str, Any]) -> None:
            mask = arguments.get("attention_mask")
            if isinstance(mask, Tensor) and mask.ndim == 4 and mask.is_floating_point():
                seen = int((mask[0, 0, -1] == 0).sum())
                self.windows[layer.layer_idx] = seen if seen < len(tokens) else None

        with ExitStack() as hooks:
            for layer in self.model.modules():
                if hasattr(layer, "layer_idx"):
                    hooks.enter_context(layer.register_forward_pre_hook(note_window, with_kwargs=True))
            output = self.model(torch.tensor([tokens], device=self.device), use_cache=False, logits_to_keep=_CHECK_ROWS)
        return output.logits[0, -_CHECK_ROWS:].softmax(-1)

    @torch.inference_mode()
    def _check(self, config: Any, context: int) -> None:
        """Switch to our attention, and compare it with the model's own on a long sequence in parts, and a short one."""
        other_layers = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
        if other_layers:  # A trial would not show the harm.
            raise ValueError(f"it has layers of the kind {min(other_layers)}")
        sizes = [size for key, size in config.to_dict().items() if _WINDOW_KEY.search(key) and type(size) is int]
        length = min(context, max([_CHECK_TOKENS, *(size + 64 for size in sizes if size < context)]))
        random, rows = np.random.default_rng(0), _CHECK_ROWS
        short, long = (random.integers(40, 120, size).tolist() for size in (rows, max(length, 2 * rows)))
        expected = torch.stack([self._own_pass(short), self._own_pass(long)])
        slots = np.arange(len(long) + rows, dtype=np.int32)
        self.model.set_attn_implementation(_ATTENTION)
        block_weights(self.model)
        self.logits([Span(long[:-rows], slots[: -2 * rows])], [0], len(slots))
        spans = [Span(short, slots[-rows:]), Span(long[-rows:], slots[:-rows])]
        logits = self.logits(spans, range(2 * rows), len(slots))
        self.cache_bytes_per_token = sum(layer.nbytes for layer in self.storage.values()) // len(slots)
        self.storage.clear()
        if not self.cache_bytes_per_token:
            raise ValueError("none of its layers uses our attention")
        if not logits.isfinite().all():
            raise RunError("the model gives NaN. If it runs in float16, try bfloat16")
        distance = float((logits.softmax(-1).view_as(expected) - expected).abs().sum(-1).mean(-1).max()) / 2
        if not distance < (1e-3 if self.model.dtype == torch.float32 else 0.1):
            at_length = f"at up to {len(long):,} tokens"
            raise ValueError(f"our pass differs from its own by a total variation of {distance:.2g}, {at_length}")
