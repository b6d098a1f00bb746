"""PEFT's format for LoRA. Only the plain kind is taken, which every engine computes alike."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.engines.files import weights
from pgg_local.engines.files.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pgg_local.errors import UserError

_MERGE = "Merge it into its base with PEFT's merge_and_unload, and give the merged folder as the model."
# The settings that we apply, and those that only choose layers or steer training. Any other must be off, so that what
# a later PEFT adds is refused too.
_APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform", "target_modules"),
    *("ensure_weight_tying", "eva_config", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
}
# Other ways to start training, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_LAYER = re.compile(r"(?:^|\.)((?:layers|h|blocks)\.(\d+)\..+)")
# The linear layers whose input or output has the model's hidden size.
_READS_HIDDEN = {"q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj"}
_WRITES_HIDDEN = {"o_proj", "down_proj"}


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
    return found[1] if (found := _LAYER.search(module)) and not weights.NOT_FOR_TEXT.search(module) else None


def settings(folder: Path) -> dict[str, Any]:
    """An adapter's config, once it is shown to be plain LoRA."""
    try:
        found = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{folder / ADAPTER_CONFIG} is not valid JSON. Download or copy the adapter again.") from None
    unsupported = [key for key in sorted(found.keys() - _APPLIED - _HARMLESS) if found[key] and found[key] != "none"]
    if str(found.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
        unsupported.insert(0, "init_lora_weights")
    if found.get("task_type") not in (None, "CAUSAL_LM"):
        unsupported.insert(0, "task_type")
    if found.get("peft_type") != "LORA":
        unsupported.insert(0, "peft_type")
    if unsupported:
        setting = f"{unsupported[0]}={found.get(unsupported[0])}"
        raise UserError(f"the adapter in {folder} has {setting:.100}, and only plain LoRA is supported. {_MERGE}")
    return found


def _for_module(config: Mapping[str, Any], key: str, patterns: str, module: str) -> Any:
    own = (
        value for pattern, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({pattern})$", module)
    )
    return next(own, config[key])


def updates(folder: Path) -> dict[str, Update]:
    """An adapter's updates, by `within_layers`. It must hold nothing else that text passes through."""
    config, tensors, found = settings(folder), weights.shapes(folder / ADAPTER_WEIGHTS), {}
    for name in sorted(name for name in tensors if not weights.NOT_FOR_TEXT.search(name)):
        if not ((module := _TENSOR.fullmatch(name)) and (layer := within_layers(module[1]))):
            raise UserError(
                f"the adapter in {folder} holds {name:.200}, and only LoRA on the blocks' linear layers is supported. "
                f"{_MERGE}"
            )
        pair = (f"base_model.model.{module[1]}.lora_A.weight", f"base_model.model.{module[1]}.lora_B.weight")
        try:
            (rank, inputs), (outputs, other_rank) = (tensors[each][0] for each in pair)
            scale = _for_module(config, "lora_alpha", "alpha_pattern", module[1]) / rank
            whole = rank == other_rank == _for_module(config, "r", "rank_pattern", module[1]) and math.isfinite(scale)
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, re.error):
            whole = False
        if not whole:
            raise UserError(
                f"{name:.200} in {folder} lacks its other half, or does not have the rank and alpha of "
                f"{ADAPTER_CONFIG}. Download or copy the adapter again."
            )
        found[layer] = Update(pair, (outputs, inputs), rank, scale * (rank**0.5 if config.get("use_rslora") else 1))
    if not found:
        raise UserError(f"{folder / ADAPTER_WEIGHTS} holds no weights for text. Save the adapter again.")
    return found


def is_untrained(folder: Path) -> bool:
    """Whether every update is zero, as it is before training."""
    from safetensors.torch import load_file

    tensors = load_file(folder / ADAPTER_WEIGHTS)
    return not any(update.scale and tensors[update.tensors[1]].any() for update in updates(folder).values())


def check_fit(folder: Path, base_id: str, base: Path, architecture: Mapping[str, Any]) -> None:
    """Refuse an adapter whose shapes are not the base's: by its config, and by its weights where they are at hand."""
    files = [path for path in weights.files(base) if path.suffix == ".safetensors"] if weights.are_present(base) else []
    stored = {within_layers(name): each for path in files for name, each in weights.shapes(path).items()}
    modules = {name.rpartition(".")[0] for name in stored if name}
    transposed = settings(folder).get("fan_in_fan_out")
    for layer, update in updates(folder).items():
        # Quantised weights are packed, so their shapes say nothing.
        shape, dtype = stored.get(f"{layer}.weight", ([], ""))
        expected = tuple(shape[::-1] if transposed else shape) if dtype in weights.FLOATS else update.shape
        if (modules and layer not in modules) or int(layer.split(".")[1]) >= architecture.get("num_hidden_layers", 1e9):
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
