"""The files that hold a model's weights, and what their headers show."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pgg_local.errors import UserError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING = "model.embed_tokens.weight"


def _indexed(folder: Path) -> list[Path]:
    try:
        return [
            folder / name for name in sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        ]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{folder / _INDEX} is damaged. Download or copy the model again.") from None


def files(folder: Path) -> list[Path]:
    """The files that Transformers would load, which need not all exist. It prefers a single file to an index."""
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    return _indexed(folder) or sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def are_present(folder: Path) -> bool:
    return bool(found := files(folder)) and all(path.exists() for path in found)


def check(folder: Path, architecture: Mapping[str, Any]) -> None:
    """Refuse weights that are cut short, that hold an unmerged adapter, or that do not fit the config."""
    if (shards := _indexed(folder)) and shards != files(folder) and all(path.exists() for path in shards):
        raise UserError(
            f"{folder} holds two sets of weights: Transformers would load {_SINGLE}, and vLLM those in {_INDEX}. "
            "Remove one."
        )
    shapes: dict[str, list[int]] = {}
    for path in (path for path in files(folder) if path.suffix == ".safetensors"):
        try:
            with safe_open(path, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(
                f"{path} is not a whole safetensors file ({error}). It may be a Git LFS pointer, or cut short. "
                "Download or copy it again."
            ) from None
    if adapter := next((name for name in sorted(shapes) if ".lora_" in name), None):
        raise UserError(
            f"{folder} holds LoRA weights, such as {adapter}, that would go unused. Merge the adapter first."
        )
    rows = architecture.get("vocab_size")
    if _EMBEDDING in shapes and rows and shapes[_EMBEDDING][0] != rows:
        raise UserError(
            f"the weights in {folder} are for {shapes[_EMBEDDING][0]} tokens, and config.json has a vocab_size of "
            f"{rows}. Restore the config that belongs to them."
        )
