"""Load a Transformers model with exactly the weights on disk, its variants, and its logits projected in fp32."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.quantizers import AutoHfQuantizer

from pgg_local.caveats import Caveat
from pgg_local.config.model import Steering
from pgg_local.engines import steering
from pgg_local.engines.base import BARE, Variant, adapters_in, steerings_in
from pgg_local.engines.files import lora
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.files.hub import read_config
from pgg_local.engines.files.weights import NOT_FOR_TEXT
from pgg_local.engines.hardware import cpu_dtype
from pgg_local.errors import UserError, first_line

# The number of tokens in a pass for which oneDNN lays a weight out. The layout serves any number.
_USUAL_ROWS = 256
#: The two matrices of each adapter's update to one layer.
_Factors = dict[Adapter | None, tuple[Tensor, Tensor]]


def block_weights(model: Any) -> None:
    """Have each linear layer on an x86 CPU keep its weight in the blocked layout in which oneDNN multiplies.

    Torch would otherwise convert the weight at every call, which can take half the time of a small batch. A layer
    converts at its first call, since some models never call a layer and read its weight themselves.
    """
    if model.device.type != "cpu" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    dtypes = {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.dtype in dtypes:
            layer.forward = partial(_blocked_linear, layer)  # type: ignore[method-assign]


def _blocked_linear(layer: torch.nn.Linear, hidden: Tensor) -> Any:
    if not layer.weight.is_mkldnn:
        blocked = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        layer.weight = torch.nn.Parameter(blocked, requires_grad=False)
    return torch.ops.mkldnn._linear_pointwise(hidden.to(layer.weight.dtype), layer.weight, layer.bias, "none", [], "")


def _dtype(asked: str, device: torch.device) -> Any:
    if device.type == "cpu":
        asked = cpu_dtype(asked)
    elif asked == "auto" and not torch.cuda.is_bf16_supported(including_emulation=False):
        asked = "float32"
    return asked if asked == "auto" else getattr(torch, asked)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn Transformers' faults into ours, and hide its warnings, which say that unused weights can be ignored."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # A broken file can raise anything.
        if is_out_of_memory(error):
            raise
        fix = "Install what it lacks" if isinstance(error, ImportError) else "Check its files"
        raise UserError(f"Transformers cannot load {name}: {first_line(error)}. {fix}, or use engine=vllm.") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def widening_caveat(name: str, folder: Path) -> Caveat | None:
    """Ask Transformers what it would do with quantised weights here, without loading them.

    A missing package is refused. Where kernels are missing, Transformers widens the weights, which gives the caveat.
    """
    settings = read_config(folder).get("quantization_config")
    if not settings:
        return None
    with _loading(name):
        if not AutoHfQuantizer.supports_quant_method(settings):
            return None  # Any tensors that it would leave unused are refused by `load`.
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
        if not getattr(quantizer.quantization_config, "dequantize", False):
            return None
    return Caveat(
        "Dequantised weights",
        f"{name} is stored in {settings['quant_method']}, which Transformers cannot compute in on this machine. "
        f"It widens the weights, to {_size_at_16_bits(folder)}, and so may round otherwise than the quantised model. "
        "To keep them quantised, use a recent GPU with engine=vllm, or with the packages kernels and triton.",
    )


def _size_at_16_bits(folder: Path) -> str:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:  # Only the model's own code knows its shapes.
        return "16 bits or more"
    return f"{2 * empty.num_parameters() / 2**30:,.1f} GB at 16 bits"


def load(checkpoint: Checkpoint, weights: Path, device: torch.device) -> Any:
    name = checkpoint.model.id
    # DeepGEMM's FP8 kernels are bound to the first GPU that runs them, and give garbage for a model on another.
    os.environ.setdefault("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1")
    with _loading(name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            weights,
            dtype=_dtype(checkpoint.model.dtype, device),
            attn_implementation="eager",
            trust_remote_code=checkpoint.runs_own_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # Transformers fills the first two kinds with random numbers, and drops the third.
    if report["missing_keys"]:
        raise UserError(f"{name} has no weights for {min(report['missing_keys'])}. Download or copy it again.")
    if report["mismatched_keys"]:
        key, stored, expected = min(report["mismatched_keys"])
        raise UserError(
            f"{key} of {name} has the shape {list(stored)}, and its config.json needs {list(expected)}. "
            "Restore the config that belongs to these weights."
        )
    unused = sorted(key for key in report["unexpected_keys"] if not NOT_FOR_TEXT.search(key))
    if unused:
        raise UserError(
            f"Transformers would leave {len(unused)} tensors of {name} unused, such as {unused[0]}, and so play "
            "another model. If they are for quantisation, use engine=vllm. Otherwise check its config.json."
        )
    # The games of a cell share their first prompt, so rounded logits would bias the effect.
    head = model.to(device).get_output_embeddings()
    if head.weight.dtype != torch.float32:
        head.weight = torch.nn.Parameter(head.weight.float())  # A new one, since the embedding may share the old.
    head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return model.eval()


def blocks(model: Any) -> Any:
    return steering.blocks(model, model.config.get_text_config().num_hidden_layers)


def shifted(output: Any, shift: Tensor) -> Any:
    """A block's output with `shift` added at every position. Some blocks give a tuple that starts with it."""
    if isinstance(output, tuple | list):
        return shifted(output[0], shift), *output[1:]
    return (output + shift).to(output.dtype)


class Additions:
    """Adds what the `active` variant has to the model: its adapter's updates to layers, and its vector to a block.

    The base's weights never change, so all variants share them.
    """

    def __init__(self, model: Any, variants: Sequence[Variant]) -> None:
        self.active = BARE
        layers = {lora.within_layers(name): module for name, module in model.named_modules()}
        factors: dict[str, _Factors] = {}
        for adapter in adapters_in(variants):
            tensors = lora.tensors(adapter.folder())
            for name, update in lora.updates(adapter.folder()).items():
                if type(layers.get(name)).__name__ not in ("Linear", "Conv1D"):
                    problem = f"{adapter.id} changes {name}, which is no plain linear layer in Transformers"
                    raise UserError(f"{problem}. Use engine=vllm.")
                down, up = (tensors[key].to(model.device, torch.float32) for key in update.tensors)
                factors.setdefault(name, {})[adapter] = down, up * update.scale
        for name, by_adapter in factors.items():
            layers[name].register_forward_hook(partial(self._adapt, by_adapter))
        for vector in steerings_in(variants):
            shift = torch.from_numpy(steering.shift(vector)).to(model.device)
            blocks(model)[vector.layer].register_forward_hook(partial(self._steer, vector, shift))

    def _steer(self, vector: Steering, shift: Tensor, _block: object, _inputs: object, output: Any) -> Any:
        return shifted(output, shift) if self.active.steering == vector else output

    def _adapt(self, factors: _Factors, _layer: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self.active.adapter not in factors:
            return output
        down, up = factors[self.active.adapter]
        return (output + inputs[0].float() @ down.T @ up.T).to(output.dtype)  # In fp32, as PEFT computes it.
