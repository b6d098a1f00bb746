"""The embedded engine: Transformers on a CPU or one GPU, computing each token of a conversation once."""

import ctypes
import gc
import itertools
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgg_local.caveats import Caveat
from pgg_local.config.schema import Sampler
from pgg_local.engines import steering
from pgg_local.engines.answers import Answers, Prefix, Readings, Tokens, Wanted
from pgg_local.engines.base import Engine, SamplingRequest, Variant, steerings_in
from pgg_local.engines.hardware import TRANSFORMERS, USABLE_MEMORY, Placement
from pgg_local.engines.messages import Completion
from pgg_local.engines.running import EngineSpec
from pgg_local.engines.scheduling import on_caller_thread
from pgg_local.engines.transformers.loading import Additions, is_out_of_memory, load, widening_caveat
from pgg_local.engines.transformers.packed_model import PackedModel, Span
from pgg_local.engines.transformers.prefix_cache import PrefixCache, Slots
from pgg_local.errors import RunError, UserError

_USED_ARGS = {"cache_gb", "max_model_len", "trust_remote_code"}
_CPU_CACHE_GB = 2
# The cache's part of the GPU memory that the weights leave. The rest is for the forward pass.
_GPU_CACHE_PART = 0.7
# New tokens in a forward pass: what stays in a CPU's cache, and what keeps a GPU busy.
_PACK_TOKENS = {"cpu": 1024, "cuda": 8192}
# Each row of logits is as long as the vocabulary.
_PACK_ROWS = 256
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Logits that are worked on at once, in float64: what stays in a CPU's cache, and what keeps a GPU busy.
_DRAW_LOGITS = {"cpu": 2**18, "cuda": 2**24}


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which every layer would then have to fault in again."""
    trim_threshold, mmap_threshold = -1, -3  # From malloc.h.
    if _GLIBC:
        _GLIBC.mallopt(trim_threshold, 2**30)
        _GLIBC.mallopt(mmap_threshold, 2**25)


def _default_cache_bytes(placement: Placement, loaded: Any) -> float:
    if not placement.gpus:
        return _CPU_CACHE_GB * 2**30
    free, total = torch.cuda.mem_get_info(placement.gpus[0])
    if placement.share == 1:
        return _GPU_CACHE_PART * free
    # Some of what is free belongs to models that have yet to load, or to fill their caches.
    weights: int = loaded.get_memory_footprint()
    return _GPU_CACHE_PART * min(free, USABLE_MEMORY * placement.share * total - weights)


class TransformersEngine(Engine):
    """Batches requests into packed forward passes over a prefix cache."""

    def __init__(self, spec: EngineSpec, weights: Path, placement: Placement, variants: Sequence[Variant]) -> None:
        model = spec.checkpoint.model
        if spec.is_long:
            problem = "its position encoding changes with the length of a conversation"
            raise UserError(f"engine=transformers cannot batch {model.id}: {problem}. Use engine=vllm.")
        device = torch.device("cuda", placement.gpus[0]) if placement.gpus else torch.device("cpu")
        details = {"engine": TRANSFORMERS, "device": torch.cuda.get_device_name(device) if placement.gpus else "cpu"}
        super().__init__(spec.checkpoint.chat, spec.context, 0, details)
        self._gpu = placement.gpus[0] if placement.gpus else -1  # To torch, -1 is no GPU.
        with self._guard():
            widening = widening_caveat(model.id, weights)
            loaded = load(spec.checkpoint, weights, device)
            self._model = PackedModel(model.id, loaded, spec.context)
            self._additions = Additions(loaded, variants)
        self.details["dtype"] = str(loaded.dtype).removeprefix("torch.")
        if not placement.gpus:
            _keep_freed_memory()
        size = model.engine_args.get("cache_gb", 0) * 2**30 or _default_cache_bytes(placement, loaded)
        self.capacity = max(min(int(size / self._model.cache_bytes_per_token), 2**22), spec.context + 64)
        self._cache = PrefixCache(self.capacity)
        steering.check_engine(self, steerings_in(variants))
        if widening:
            self.caveats.append(widening)
        for name in sorted(model.engine_args.keys() - _USED_ARGS):
            text = f"engine_args.{name} of {model.id} is not used by engine=transformers."
            self.caveats.append(Caveat("Unused setting", text))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Work on our own GPU. A fault empties the cache, which may then list tokens that were never computed."""
        try:
            with torch.cuda.device(self._gpu):  # Quantised layers load onto the current GPU, and compute there.
                yield
        except BaseException as error:
            self._cache = PrefixCache(self.capacity)
            if is_out_of_memory(error):
                raise RunError("the model ran out of memory. Lower model.engine_args.cache_gb") from error
            raise

    def _use(self, variant: Variant) -> None:
        """Switch to a variant, and to its part of the cache."""
        self._additions.active = self._cache.owner = variant

    def _forward(self, spans: Sequence[Span], rows: Sequence[int]) -> Tensor:
        self.computed += sum(len(span.tokens) for span in spans)
        return self._model.logits(spans, rows, self.capacity)

    def _prefill(self, sequences: Sequence[tuple[Tokens, int]]) -> Iterator[Tensor]:
        """For each (tokens, count), the logits after its last `count` tokens, a forward pass at a time."""
        spans: list[Span] = []
        rows: list[int] = []
        new = held = 0
        for number, (tokens, count) in enumerate(sequences):
            slots, start = self._cache.lease(tokens, len(tokens) - count)
            spans.append(Span(tokens[start:], slots))
            new, held = new + len(tokens) - start, held + len(tokens)
            rows += range(new - count, new)
            full = new >= _PACK_TOKENS[self._model.device.type] or len(rows) >= _PACK_ROWS
            if full or number + 1 == len(sequences) or held + len(sequences[number + 1][0]) > self.capacity:
                yield self._forward(spans, rows)
                for span in spans:
                    self._cache.release(span.slots)
                spans, rows, new, held = [], [], 0, 0

    @on_caller_thread
    def read_async(self, prompts: list[Tokens], wanted: Wanted, variant: Variant) -> Readings:
        self._use(variant)
        # A prefix and those that extend it token by token are read from one sequence.
        prefixes = sorted(wanted)
        chains: list[list[Prefix]] = []
        for prefix in prefixes:
            if chains and chains[-1][-1] == prefix[:-1]:
                chains[-1].append(prefix)
            else:
                chains.append([prefix])
        sequences = [(prompt + list(chain[-1]), len(chain)) for prompt in prompts for chain in chains]
        # Each prompt has a row of logits for each prefix. A forward pass can end between any two chains.
        ids_by_row = itertools.cycle(np.array(wanted[prefix]) for prefix in prefixes)
        logprobs = []
        with self._guard():
            for logits in self._prefill(sequences):
                ids = [next(ids_by_row) for _ in range(len(logits))]
                rows = np.repeat(np.arange(len(ids)), list(map(len, ids)))
                logprobs.append((logits[rows, np.concatenate(ids)] - logits.logsumexp(-1)[rows]).cpu())
        by_prompt = torch.cat(logprobs).double().view(len(prompts), -1)
        parts = by_prompt.split([len(wanted[prefix]) for prefix in prefixes], 1)
        return {prefix: part.numpy() for prefix, part in zip(prefixes, parts, strict=True)}

    def _decode(
        self,
        batch: list[SamplingRequest],
        temperature: float,
        finished: Callable[[Tokens], bool],
        mask: Callable[[int, Tokens, Tensor], Tensor] | None = None,
    ) -> list[Tokens]:
        """Sample a token at a time for all requests together, as many as the cache holds."""
        self._use(batch[0].variant)
        size = min(self.capacity // max(len(request.tokens) + request.budget + 1 for request in batch), _PACK_ROWS)
        written: list[Tokens] = [[] for _ in batch]
        with self._guard():
            for first in range(0, len(batch), size):
                active = dict(enumerate(batch[first : first + size], first))
                logits = torch.cat(list(self._prefill([(request.tokens, 1) for request in active.values()])))
                slots = {number: self._hold(request.tokens) for number, request in active.items()}
                for step in itertools.count():
                    if mask:
                        rows = zip(active, logits, strict=True)
                        logits = torch.stack([mask(number, written[number], row) for number, row in rows])
                    seeds = [request.seed for request in active.values()]
                    top_p = [request.top_p for request in active.values()]
                    drawn = draw(logits, temperature, seeds, step, self.sampler, top_p)
                    for (number, request), token in zip(list(active.items()), drawn, strict=True):
                        written[number].append(token)
                        if step + 1 == request.budget or finished(written[number]):
                            self._cache.keep(request.tokens + written[number][:-1], slots[number])
                            self._cache.release(slots[number])
                            del active[number]
                        else:
                            slots[number] = np.append(slots[number], self._cache.take(1))
                    if not active:
                        break
                    spans = [Span(written[number][-1:], slots[number]) for number in active]
                    logits = self._forward(spans, range(len(spans)))
        return written

    def _hold(self, tokens: Tokens) -> Slots:
        """The slots of a prompt that was just computed. It is computed again if it has been pushed out since."""
        slots, start = self._cache.lease(tokens, len(tokens))
        if start < len(tokens):
            self._forward([Span(tokens[start:], slots)], [0])
        return slots

    @on_caller_thread
    def constrain_async(self, batch: list[SamplingRequest], answers: Answers, temperature: float) -> list[Tokens]:
        from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor

        processors = [OutlinesCoreLogitsProcessor(answers.index, "torch") for _ in batch if answers.index]

        def mask(number: int, tokens: Tokens, logits: Tensor) -> Any:
            if processors:
                so_far = torch.tensor([batch[number].tokens[-1:] + tokens])
                return processors[number].process_logits(so_far, logits[None].clone())[0]
            masked, allowed = torch.full_like(logits, -torch.inf), answers.tree[tuple(tokens)]
            masked[allowed] = logits[allowed]
            return masked

        # Outlines' kernel would otherwise need a C++ compiler.
        with torch.compiler.set_stance("force_eager"):
            return self._decode(batch, temperature, answers.is_whole, mask)

    @on_caller_thread
    def write_async(self, batch: list[SamplingRequest], temperature: float, stop: str | None) -> list[Completion]:
        def finished(tokens: Tokens) -> bool:
            return tokens[-1] in self.chat.eos or bool(stop and stop in self.chat.decode(tokens[-len(stop) :]))

        written = self._decode(batch, temperature, finished)
        return [self.completion(tokens, "eos" if tokens[-1] in self.chat.eos else "length", stop) for tokens in written]

    def forget(self) -> None:
        super().forget()
        self._cache = PrefixCache(self.capacity)

    def close(self) -> None:
        del self._model, self._additions
        gc.collect()
        torch.cuda.empty_cache()
        if _GLIBC:
            _GLIBC.malloc_trim(0)


def draw(
    logits: Tensor,
    temperature: float,
    seeds: Sequence[int],
    step: int,
    sampler: Sampler,
    top_p: Sequence[float] | None = None,
) -> list[int]:
    """The token at position `step` of each request. A row's draw depends on its own seed, and on no other row.

    The random numbers come from the CPU, so they are the same on any device.
    """
    tops = logits.amax(1, keepdim=True)
    if not tops.isfinite().all():
        raise RunError("the model gave NaN or impossible logits. If it runs in float16, try bfloat16")
    if temperature == 0:
        return logits.argmax(1).tolist()
    pick = _gumbel_max if sampler == "gumbel" else _inverse_cdf
    size = max(_DRAW_LOGITS[logits.device.type] // logits.shape[1], 1)
    drawn = []
    for first in range(0, len(logits), size):
        rows = slice(first, first + size)
        scaled = (logits[rows] - tops[rows]).double().div_(temperature)
        if top_p and min(top_p[rows]) < 1:
            scaled = _nucleus(scaled, top_p[rows])
        drawn.append(pick(scaled, seeds[rows], step))
    return torch.cat(drawn).tolist()


def _nucleus(logits: Tensor, top_p: Sequence[float]) -> Tensor:
    """Only the fewest likeliest tokens whose probabilities add up to `top_p`, and any that tie with the last."""
    ordered = logits.sort(1, descending=True).values
    # A limit of 2 is never reached, so rounding cannot cut a row whose top_p is 1.
    limits = logits.new_tensor([limit if limit < 1 else 2.0 for limit in top_p])[:, None]
    last = torch.searchsorted(ordered.softmax(1).cumsum(1), limits).clamp_(max=logits.shape[1] - 1)
    return logits.masked_fill_(logits < ordered.gather(1, last), -torch.inf)


def _gumbel_max(logits: Tensor, seeds: Sequence[int], step: int) -> Tensor:
    """Each token has noise of its own, so rounding changes the draw about as often as it moves probability."""
    uniform = np.empty(logits.shape)
    for row, seed in zip(uniform, seeds, strict=True):
        np.random.default_rng([seed, step]).random(out=row)
    return logits.sub_(torch.from_numpy(uniform).to(logits.device).log_().neg_().log_()).argmax(1)


def _inverse_cdf(logits: Tensor, seeds: Sequence[int], step: int) -> Tensor:
    """The sampler of format 1. Rounding in any token shifts all that follow it, so batches change far more draws."""
    cumulative = logits.exp_().cumsum(1)
    numbers = logits.new_tensor([[np.random.default_rng(seed).random(step + 1)[-1]] for seed in seeds])
    return torch.searchsorted(cumulative, cumulative[:, -1:] * numbers, right=True)[:, 0]
