"""Load a Transformers model with exactly the weights on disk, and with its logits projected in fp32."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.files.weights import NOT_FOR_TEXT
from pgg_local.engines.hardware import cpu_dtype
from pgg_local.errors import UserError, first_line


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
    elif asked == "auto" and not torch.cuda.is_bf16_supported(including_emulation=False):
        asked = "float32"
    return asked if asked == "auto" else getattr(torch, asked)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def load(checkpoint: Checkpoint, weights: Path, device: torch.device) -> Any:
    name, verbosity = checkpoint.model.id, transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its report on the weights says that unused ones can be ignored.
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            weights,
            dtype=_dtype(checkpoint.model.dtype, device),
            attn_implementation="eager",
            trust_remote_code=checkpoint.runs_own_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # A broken file can raise anything.
        if is_out_of_memory(error):
            raise
        cause = first_line(error)
        raise UserError(f"Transformers cannot load {name}: {cause}. Check its files, or use engine=vllm.") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    # Transformers fills the first two kinds with random numbers, and drops the third.
    if report["missing_keys"]:
        raise UserError(f"{name} has no weights for {min(report['missing_keys'])}. Download or copy it again.")
    if report["mismatched_keys"]:
        key, stored, expected = min(report["mismatched_keys"])
        raise UserError(
            f"{key} of {name} has the shape {list(stored)}, and its config.json needs {list(expected)}. "
            "Restore the config that belongs to these weights."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not NOT_FOR_TEXT.search(key)):
        raise UserError(
            f"Transformers would leave {len(unused)} tensors of {name} unused, such as {unused[0]}, and so play "
            "another model. If they are for quantisation, use engine=vllm. Otherwise check its config.json."
        )
    model = model.to(device).eval()
    model.set_output_embeddings(_Float32Head(model.get_output_embeddings()))
    return model
