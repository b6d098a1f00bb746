"""A Transformers model, changed to take packed sequences and to project its logits in fp32."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pgg_local.engines.hardware import cpu_dtype
from pgg_local.engines.transformers.attention import Pack, Span, attend
from pgg_local.errors import RunError, UserError

_ATTENTION = "pgg_local_packed"


class _Float32Head(torch.nn.Module):
    """The output layer in fp32. The games of a cell share their first prompt, so rounding would bias the effect."""

    def __init__(self, head: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight.detach().float()
        self.bias = None if head.bias is None else head.bias.detach().float()

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.nn.functional.linear(hidden.float(), self.weight, self.bias)


def _dtype(asked: str, device: torch.device) -> Any:
    if device.type == "cpu":
        asked = cpu_dtype(asked)
    elif asked == "auto" and not torch.cuda.is_bf16_supported():
        asked = "float32"
    return asked if asked == "auto" else getattr(torch, asked)


class PackedModel:
    """A loaded model with our attention, and its pool of keys and values."""

    def __init__(self, name: str, weights: Path, dtype: str, device: torch.device, context: int) -> None:
        transformers.AttentionInterface.register(_ATTENTION, attend)
        transformers.utils.logging.disable_progress_bar()
        try:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                weights, dtype=_dtype(dtype, device), output_loading_info=True, attn_implementation="eager"
            )
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(f"Transformers cannot load {name}: {cause}. Check its files, or use engine=vllm.") from None
        if report["missing_keys"]:  # Transformers fills them with random numbers.
            raise UserError(f"{name} has no weights for {min(report['missing_keys'])}. Download or copy it again.")
        self.device, self.dtype = device, model.dtype
        self._model = model.to(device).eval()
        self._model.set_output_embeddings(_Float32Head(model.get_output_embeddings()))
        self._pool: dict[int, Tensor] = {}
        if reason := self._unsupported(context) or self._disagreement():
            raise UserError(f"engine=transformers cannot batch {name}: {reason}. Use engine=vllm.")

    def _unsupported(self, context: int) -> str | None:
        """Why our attention cannot run this model, for reasons that a short trial would not show."""
        config = self._model.config.get_text_config()
        for kind in set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
            return f"it has layers of the kind {kind}"
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope" and context > rope.get("original_max_position_embeddings", 0):
            return "its position encoding changes with the length of a conversation"
        return None

    @torch.inference_mode()
    def _disagreement(self) -> str | None:
        """How the packed pass differs from the model's own, as it does if the model mixes tokens outside attention."""
        first, second = list(range(40, 52)), list(range(60, 66))
        expected = [
            self._model(torch.tensor([tokens], device=self.device)).logits[0, -1].softmax(-1)
            for tokens in (first, second)
        ]
        slots = np.arange(18, dtype=np.int32)
        try:
            self._model.set_attn_implementation(_ATTENTION)
            self.logits([Span(first[:-1], slots[:11])], [10], 18)
            found = self.logits([Span(second, slots[12:]), Span(first[-1:], slots[:12])], [6, 5], 18).softmax(-1)
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            return str(error).strip().partition("\n")[0]
        finally:
            self._pool.clear()
        if not found.isfinite().all():
            raise RunError("the model gives NaN. If it runs in float16, try bfloat16")
        distance = float((found - torch.stack(expected)).abs().sum(-1).max()) / 2
        return None if distance < (1e-3 if self.dtype == torch.float32 else 0.2) else "its layers share state"

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], rows: Sequence[int], capacity: int) -> Tensor:
        """Compute the spans' tokens into the pool, and give the logits after those at `rows`."""
        pack = Pack(spans, self._pool, capacity, self.device)
        keep = torch.tensor(rows, device=self.device)
        output = self._model(pack.tokens, position_ids=pack.positions, use_cache=False, logits_to_keep=keep, pack=pack)
        logits: Tensor = output.logits[0]
        return logits
