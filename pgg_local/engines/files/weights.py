"""The files that hold a model's weights, and what their headers show. A GGUF file stands in for a model's folder."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from pgg_local.config.gguf_header import damaged, parts, read_header
from pgg_local.errors import UserError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("F64", "F32", "F16", "BF16")
_EMBEDDING = "model.embed_tokens.weight"
#: The parts of a checkpoint that no text passes through: those for images and sound, and for speculative decoding.
NOT_FOR_TEXT = re.compile(r"(^|\.)(vision|visual|audio|multi_modal|mm_projector|embed_vision|embed_audio|mtp)[._]")
_MOUNTS = Path("/proc/mounts")
# vLLM reads ahead by itself on NFS and Lustre.
_OTHER_NETWORK_STORAGE = ("gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs", "smb3", "fuse.")


class StoredTensor(NamedTuple):
    """What a safetensors header says of a tensor."""

    shape: list[int]
    dtype: str


def indexed(folder: Path) -> list[Path]:
    """The files that the index lists, if there is one."""
    try:
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged(folder / _INDEX, "is damaged") from None


def files(folder: Path) -> list[Path]:
    """The files that Transformers would load, which need not all exist. It prefers a single file to an index."""
    if folder.is_file():
        return parts(folder)
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    return indexed(folder) or sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def are_present(folder: Path) -> bool:
    paths = files(folder)
    return bool(paths) and all(path.exists() for path in paths)


def total_bytes(folder: Path) -> int:
    """The size of the weights by their files, or else by their index, which is fetched first. 0 if neither tells."""
    if are_present(folder):
        return sum(path.stat().st_size for path in files(folder))
    try:
        return int(json.loads((folder / _INDEX).read_bytes())["metadata"]["total_size"])
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def in_file(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: StoredTensor(part.get_shape(), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        raise damaged(path, f"is not a whole safetensors file ({error})") from None


def tensors(folder: Path) -> dict[str, StoredTensor]:
    """A model's tensors. There are none unless all its weights are at hand, as safetensors."""
    paths = [path for path in files(folder) if path.suffix == ".safetensors"] if are_present(folder) else []
    return {name: tensor for path in paths for name, tensor in in_file(path).items()}


def count_parameters(folder: Path, architecture: Mapping[str, Any]) -> int | None:
    """The size of the language model, by its files' headers. None where those are missing, or pack their weights."""
    if folder.is_file():
        return sum(sum(read_header(part).tensors.values()) for part in files(folder))
    stored = tensors(folder)
    if architecture.get("tie_word_embeddings") and _EMBEDDING in stored:
        stored.pop("lm_head.weight", None)
    if not stored or any(tensor.dtype in ("I32", "U32", "U8") for tensor in stored.values()):
        return None
    return sum(math.prod(tensor.shape) for name, tensor in stored.items() if not NOT_FOR_TEXT.search(name))


def need_prefetch(folder: Path) -> bool:
    """Whether the weights fit in memory, and lie on network storage from which vLLM would page them in piecemeal."""
    if not (are_present(folder) and _MOUNTS.exists()):
        return False
    first = files(folder)[0].resolve()
    mounts = [line.split()[1:3] for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines()]
    _, kind = max(((len(place), kind) for place, kind in mounts if first.is_relative_to(place)), default=(0, ""))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return kind.startswith(_OTHER_NETWORK_STORAGE) and total_bytes(folder) < 0.9 * memory


def check(folder: Path, architecture: Mapping[str, Any]) -> None:
    """Refuse weights that are cut short, that hold an unmerged adapter, or that do not fit the config."""
    for path in files(folder):
        if not path.exists():
            raise UserError(f"{path} is missing. Download or copy the model again.")
        with path.open("rb") as file:
            if folder.is_file():
                read_header(path)
            elif path.suffix == ".bin" and file.read(2) not in (b"PK", b"\x80\x02"):
                raise damaged(path, "holds no weights")
    if folder.is_file():
        return
    shards = indexed(folder)
    if shards and shards != files(folder) and all(path.exists() for path in shards):
        raise UserError(f"{folder} has two sets of weights: {_SINGLE} for Transformers, {_INDEX} for vLLM. Remove one.")
    if any(folder.glob("adapter_model.*")):
        raise UserError(f"{folder} holds an adapter that would go unused. Move it out, and give it as model.adapter.")
    _check_tensors(folder, architecture)


def _check_tensors(folder: Path, architecture: Mapping[str, Any]) -> None:
    is_quantised = architecture.get("quantization_config") or any(folder.glob("*quant*.json"))
    rows = architecture.get("vocab_size")
    fix = "Restore the config that belongs to these weights."
    for name, (shape, dtype) in tensors(folder).items():
        if ".lora_" in name:
            raise UserError(f"{folder} holds LoRA weights, such as {name}, that would go unused. Merge them first.")
        if name.endswith(".weight") and dtype not in FLOATS and not is_quantised:
            raise UserError(f"{name} in {folder} is {dtype}, and config.json has no quantization_config. {fix}")
        if name == _EMBEDDING and rows and shape[0] != rows:
            raise UserError(f"{folder} embeds {shape[0]} tokens, and config.json has a vocab_size of {rows}. {fix}")
