"""Forward passes that read, replace or add to the outputs of a model's blocks. No game is played with them.

Each gives raw log-probabilities [row, branch, id], as `Answers.distribution` takes them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgg_local.engines.answers import Answers, Floats, Prefix, Tokens
from pgg_local.engines.base import Variant
from pgg_local.engines.hardware import Placement
from pgg_local.engines.running import EngineSpec, checked_weights
from pgg_local.engines.transformers.engine import TransformersEngine
from pgg_local.engines.transformers.loading import blocks, shifted
from pgg_local.engines.transformers.packed_model import Span
from pgg_local.engines.transformers.prefix_cache import Slots

Vectors = NDArray[np.float32]
#: A block, and what replaces its output at the answer's positions: [position, width].
Patch = tuple[int, Vectors]
# The answers' positions in one pass. Each of them has a row of logits as long as the vocabulary.
_PASS_POSITIONS = 256


class Tracer(TransformersEngine):
    """The engine, with access to its blocks. The answer's positions are those of `Answers.positions`."""

    def __init__(self, spec: EngineSpec, placement: Placement, prompts_at_once: int) -> None:
        checkpoint, variant = spec.checkpoint, Variant.of(spec.checkpoint.model)
        super().__init__(spec, checked_weights(checkpoint, [variant]), placement, [variant])
        self._use(variant)
        # Room for those prompts under no name, and under the name that is being read.
        self.capacity = 2 * prompts_at_once * (spec.context + _PASS_POSITIONS)
        self.forget()
        self._blocks = blocks(self._model.model)
        # The later blocks of such a model, Gemma 4 among them, take their keys and values from earlier ones.
        self._can_skip = not checkpoint.architecture.get("num_kv_shared_layers")

    def activations(self, prompt: Tokens, answers: Answers) -> tuple[Floats, Vectors]:
        """One row, and each block's output at the answer's positions: [block, position, width]."""
        outputs: list[Tensor] = []
        stem = self._stem(prompt)
        table = self._visiting(prompt, answers, stem, 1, lambda _, output: outputs.append(output.clone()))
        self._cache.release(stem.slots)
        return table, torch.stack(outputs).float().cpu().numpy()

    def patched(self, prompt: Tokens, answers: Answers, patches: Sequence[Patch]) -> Floats:
        """A row for each patch. Only the answer's positions are repeated, since a patch cannot change earlier tokens.

        A pass skips the blocks below its lowest patch, so patches are best given in the order of their blocks.
        """
        stem = self._stem(prompt)
        if stem.tokens:
            self._logprobs([stem], [0])
        computed = Span((), stem.slots)
        size, tables = max(_PASS_POSITIONS // len(answers.positions), 1), []
        for first in range(0, len(patches), size):
            part = patches[first : first + size]
            with self._skipping(min(layer for layer, _ in part)):
                tables.append(self._visiting(prompt, answers, computed, len(part), partial(_patch, part)))
        self._cache.release(stem.slots)
        return np.concatenate(tables)

    def steered(self, questions: Sequence[tuple[Tokens, Answers]], layer: int, vectors: Vectors) -> list[Floats]:
        """For each question, a row for each vector, which is added to one block's output at every position.

        The blocks up to that one are skipped, and the tokens with which several prompts start are computed once.
        """
        self.forget()
        spans: list[Span] = []
        rows: list[int] = []
        for prompt, answers in questions:
            stem = self._stem(prompt)
            spans += [stem] if stem.tokens else []
            rows += _branch_rows(answers, sum(len(span.tokens) for span in spans))
            spans += self._positions(prompt, answers, stem)
        bare: list[Any] = []
        with self._blocks[layer].register_forward_hook(lambda _, __, output: bare.append(output)):
            self._logprobs(spans, [0])
        tables: list[list[Floats]] = [[] for _ in questions]
        for vector in torch.as_tensor(vectors, device=self._model.device):
            steer = partial(_replace, shifted(bare[0], vector))
            with self._skipping(layer), self._blocks[layer].register_forward_hook(steer):
                parts = self._logprobs(spans, rows).split([len(answers.branches) for _, answers in questions])
            for table, part, (_, answers) in zip(tables, parts, questions, strict=True):
                table.append(part[:, answers.ids].double().cpu().numpy())
        self.forget()  # The cached keys and values are now steered ones.
        return list(map(np.stack, tables))

    def _skipping(self, layer: int) -> ExitStack:
        """While this is open, the blocks up to `layer` are not computed, so the caller must replace its output.

        The first block still runs, and the others repeat its output, which has the form that the model expects.
        """
        stack, first = ExitStack(), []
        if self._can_skip:
            stack.enter_context(self._blocks[0].register_forward_hook(lambda _, __, output: first.append(output)))
            for block in self._blocks[1 : layer + 1]:
                stack.callback(setattr, block, "forward", block.forward)
                block.forward = lambda *_, **__: first[-1]
        return stack

    def _stem(self, prompt: Tokens) -> Span:
        """What the cache lacks of the tokens before the answer's positions."""
        slots, start = self._cache.lease(prompt[:-1], len(prompt) - 1)
        return Span(prompt[start:-1], slots)

    def _positions(self, prompt: Tokens, answers: Answers, stem: Span) -> list[Span]:
        """The answer's positions in slots that nothing else shares. Those that follow each other make one span."""
        slots: dict[Prefix, Slots] = {}
        spans: list[Span] = []
        for place, prefix in enumerate(answers.positions):
            slots[prefix] = np.append(slots[prefix[:-1]] if prefix else stem.slots, self._cache.take(1))
            earlier = spans.pop().tokens if place and answers.positions[place - 1] == prefix[:-1] else ()
            spans.append(Span([*earlier, prefix[-1] if prefix else prompt[-1]], slots[prefix]))
        return spans

    def _visiting(
        self, prompt: Tokens, answers: Answers, stem: Span, copies: int, visit: Callable[[int, Tensor], None]
    ) -> Floats:
        """One pass over the stem, with a row for each of some copies of the answer's positions.

        `visit` gets each block's number and its output at those positions, [position, width], to keep or to edit.
        """
        spans = [span for _ in range(copies) for span in self._positions(prompt, answers, stem)]
        first, count = len(stem.tokens), len(answers.positions)
        rows = [row for copy in range(copies) for row in _branch_rows(answers, first + copy * count)]

        def hook(layer: int, _block: object, _inputs: object, output: Any) -> None:
            visit(layer, (output[0] if isinstance(output, tuple) else output)[0, first:])

        with ExitStack() as stack:
            for layer, block in enumerate(self._blocks):
                stack.enter_context(block.register_forward_hook(partial(hook, layer)))
            logprobs = self._logprobs([stem, *spans] if stem.tokens else spans, rows)
        self._cache.release(np.concatenate([span.slots[-len(span.tokens) :] for span in spans]))
        table: Floats = logprobs[:, answers.ids].double().cpu().numpy()
        return table.reshape(copies, len(answers.branches), -1)

    def _logprobs(self, spans: Sequence[Span], rows: Sequence[int]) -> Tensor:
        with self._guard():
            return self._forward(spans, rows).log_softmax(-1)


def _branch_rows(answers: Answers, first: int) -> list[int]:
    """The rows whose logits a score needs, where the answer's positions start at the row `first`."""
    return [first + answers.positions.index(prefix) for prefix in answers.branches]


def _replace(output: Any, *_: object) -> Any:
    return output


def _patch(patches: Sequence[Patch], layer: int, output: Tensor) -> None:
    for (patched_layer, replacement), positions in zip(patches, output.chunk(len(patches)), strict=True):
        if patched_layer == layer:
            positions.copy_(torch.as_tensor(replacement))
