"""PEFT's format for LoRA. Only the plain kind is taken, which every engine computes alike."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config.gguf_header import damaged
from pgg_local.engines.files import weights
from pgg_local.engines.files.hub import ADAPTER_CONFIG, adapter_weights, read_json
from pgg_local.errors import UserError

_MERGE_ADVICE = (
    "Only plain LoRA on the blocks' linear layers is supported. "
    "Merge it into its base with PEFT's merge_and_unload, and give the merged folder as the model."
)
# The settings that we apply, and those that only choose layers or steer training.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform", "target_modules"),
    *("ensure_weight_tying", "eva_config", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
}
# The values that others may have. Any that is not listed must be off, so that what a later PEFT adds is refused too.
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": [None, "CAUSAL_LM"],
    # Other ways to start training, such as PiSSA, also change the base's weights.
    "init_lora_weights": ["true", "false", "gaussian", "eva", "orthogonal"],
}
_OFF: list[Any] = [None, False, "", "none", [], {}]
# The linear layers whose input or output has the model's hidden size.
_READS_HIDDEN = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")
_WRITES_HIDDEN = ("o_proj", "down_proj")


class Update(NamedTuple):
    """What an adapter adds to the output of one linear layer: `scale` times B A x."""

    #: The names of A and B in the adapter's file.
    tensors: tuple[str, str]
    #: The layer's outputs and inputs.
    shape: tuple[int, int]
    rank: int
    scale: float


def within_layers(module: str) -> str | None:
    """A module's name from its block on, such as layers.3.mlp.up_proj. What precedes that varies with the loader."""
    match = re.search(r"(?:^|\.)((?:layers|h|blocks)\.\d+\..+)", module)
    return match[1] if match and not weights.NOT_FOR_TEXT.search(module) else None


def settings(folder: Path) -> dict[str, Any]:
    """An adapter's config, once it is shown to be plain LoRA."""
    config: dict[str, Any] = {"peft_type": None} | read_json(folder / ADAPTER_CONFIG)
    for key, value in config.items():
        plain = str(value).lower() if key == "init_lora_weights" else value  # A boolean, or a word in any case.
        if key not in _UNDERSTOOD and plain not in _ALLOWED.get(key, _OFF):
            raise UserError(f"the adapter in {folder} has {key:.100}={value!s:.100}. {_MERGE_ADVICE}")
    return config


def tensors(folder: Path) -> dict[str, Any]:
    """An adapter's tensors. Nothing but tensors is unpickled from a .bin file, so it runs no code."""
    import torch
    from safetensors.torch import load_file

    path = adapter_weights(folder)
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # A damaged pickle can raise anything.
        stored = None
    if not isinstance(stored, dict) or not all(map(torch.is_tensor, stored.values())):
        raise damaged(path, "is not a whole file of plain tensors, and any code in it is never run")
    return {str(name): tensor for name, tensor in stored.items()}


def _for_module(patterns: Mapping[str, Any] | None, default: Any, module: str) -> Any:
    """A setting for one module: that of the first pattern which matches it."""
    for pattern, value in (patterns or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default


def _update(module: str, stored: Mapping[str, Any], config: Mapping[str, Any]) -> Update | None:
    """A module's update, or None where its tensors and the config do not agree."""
    down, up = f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"
    try:
        (rank, inputs), (outputs, rank_of_up) = stored[down].shape, stored[up].shape
        scale = _for_module(config.get("alpha_pattern"), config.get("lora_alpha"), module) / rank
        configured_rank = _for_module(config.get("rank_pattern"), config.get("r"), module)
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, re.error):
        return None
    if not (rank == rank_of_up == configured_rank and math.isfinite(scale)):
        return None
    return Update((down, up), (outputs, inputs), rank, scale * (rank**0.5 if config.get("use_rslora") else 1))


def updates(folder: Path) -> dict[str, Update]:
    """An adapter's updates, by `within_layers`. It must hold nothing else that text passes through."""
    config = settings(folder)
    path = adapter_weights(folder)
    stored = weights.in_file(path) if path.suffix == ".safetensors" else tensors(folder)
    by_layer = {}
    for name in sorted(name for name in stored if not weights.NOT_FOR_TEXT.search(name)):
        module = re.fullmatch(r"base_model\.model\.(.+)\.lora_[AB]\.weight", name)
        layer = within_layers(module[1]) if module else None
        if not module or not layer:
            raise UserError(f"the adapter in {folder} holds {name:.200}. {_MERGE_ADVICE}")
        update = _update(module[1], stored, config)
        if update is None:
            fault = f"lacks its other half, or does not have the rank and alpha of {ADAPTER_CONFIG}"
            raise UserError(f"{name:.200} in {folder} {fault}. Download or copy the adapter again.")
        by_layer[layer] = update
    if not by_layer:
        raise UserError(f"{path} holds no weights for text. Save the adapter again.")
    return by_layer


def is_untrained(folder: Path) -> bool:
    """Whether every update is zero, as it is before training."""
    checked, stored = updates(folder).values(), tensors(folder)
    return not any(update.scale and all(stored[name].any() for name in update.tensors) for update in checked)


def check_fit(folder: Path, base_id: str, base: Path, architecture: Mapping[str, Any]) -> None:
    """Refuse an adapter whose shapes are not the base's: by its config, and by its weights where they are at hand."""
    stored = {within_layers(name) or "": tensor for name, tensor in weights.tensors(base).items()}
    modules = {name.rpartition(".")[0] for name in stored if name}
    transposed = settings(folder).get("fan_in_fan_out")
    for layer, update in updates(folder).items():
        # Quantised weights are packed, so their shapes say nothing.
        shape, dtype = stored.get(f"{layer}.weight", ([], ""))
        expected = tuple(shape[::-1] if transposed else shape) if dtype in weights.FLOATS else update.shape
        block = int(layer.split(".")[1])
        if (modules and layer not in modules) or block >= architecture.get("num_hidden_layers", math.inf):
            problem = f"changes {layer}, which that model lacks"
        elif expected != update.shape or not _has_hidden_size(layer, update, architecture):
            problem = f"has the shape {list(update.shape)} for {layer}, which is not that model's"
        else:
            continue
        raise UserError(f"the adapter in {folder} is not for {base_id}: it {problem}. Choose its own base model.")


def _has_hidden_size(layer: str, update: Update, architecture: Mapping[str, Any]) -> bool:
    kind, (outputs, inputs) = layer.rpartition(".")[2], update.shape
    size = inputs if kind in _READS_HIDDEN else outputs if kind in _WRITES_HIDDEN else None
    return size is None or ".experts." in layer or size == architecture.get("hidden_size", size)
