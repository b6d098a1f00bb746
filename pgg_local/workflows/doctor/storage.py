"""Checks of the models' files: that they are downloaded, and that they fit the disk and the GPUs."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pgg_local.config.model import is_path
from pgg_local.config.schema import Model
from pgg_local.engines.files import adapters, hub, weights
from pgg_local.engines.hardware import Placement
from pgg_local.workflows.doctor import machine
from pgg_local.workflows.doctor.diagnosis import Diagnosis, gigabytes

# What an engine may leave on disk: the parts for images, sound and speculative decoding, and a tied output layer.
_MAY_NOT_LOAD = re.compile(r"vision|visual|audio|multi_modal|projector|mtp|lm_head|per_layer")
_CHANGES_THE_SIZE = re.compile(r"offload|quant|load_format|hf_overrides")


def missing_files(models: Sequence[Model]) -> Iterator[tuple[str, bool]]:
    """What a machine with no internet lacks of `models`, in words, and whether `download` can fetch it."""
    for model in models:
        if not (model.scripted or model.url or weights.are_present(hub.description_folder(model))):
            yield f"the weights of {model.id}", not model.is_local
        # Even for a served model, whose adapter is checked against these files.
        if not adapters.is_downloaded(model):
            yield f"the weights of the adapter {model.adapter}", not is_path(model.adapter or "")


def disk(models: Sequence[Model]) -> Iterator[Diagnosis]:
    """Whether the cache has room for the weights that are yet to be fetched, where an index gives their size."""
    folders = {hub.description_folder(model) for model in models if not model.is_local}
    if not (missing := [folder for folder in folders if not weights.are_present(folder)]):
        return
    cache = missing[0].parents[2]
    needed, free = sum(map(_left_to_fetch, missing)), machine.free_bytes(cache)
    if not needed or free is None:
        yield Diagnosis("disk", "unknown", f"the size of the download, or the space in {cache}, cannot be read")
    elif needed <= free:
        yield Diagnosis("disk", "ok", f"{gigabytes(needed)} to fetch, and {gigabytes(free)} free in {cache}")
    else:
        yield Diagnosis(
            "disk",
            "failed",
            f"{gigabytes(needed)} of weights are yet to be fetched, and {cache} has {gigabytes(free)} free. "
            "Free some space, or set HF_HUB_CACHE to a folder on a larger disk.",
        )


def _left_to_fetch(snapshot: Path) -> int:
    try:
        total = int(json.loads((snapshot / "model.safetensors.index.json").read_bytes())["metadata"]["total_size"])
        # The blobs include those that are half fetched.
        return max(total - sum(path.stat().st_size for path in snapshot.parents[1].glob("blobs/*")), 0)
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def run_folder(folder: Path) -> Diagnosis:
    nearest = machine.nearest_folder(folder)
    if not os.access(nearest, os.W_OK):
        return Diagnosis("folder", "failed", f"{nearest} is read-only. Choose another out=.")
    free = machine.free_bytes(nearest)
    return Diagnosis(
        "folder", "ok", f"{nearest} is writable" + ("" if free is None else f", with {gigabytes(free)} free")
    )


def _least_bytes(model: Model) -> int:
    """A lower bound on the GPU memory of a model's weights. It is 0 where they are not at hand."""
    folder = hub.description_folder(model)
    if model.quantization or any(map(_CHANGES_THE_SIZE.search, model.engine_args)) or not weights.are_present(folder):
        return 0
    wide, total = 4 if model.dtype == "float32" else 2, 0
    for path in weights.files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in (name for name in file.keys() if not _MAY_NOT_LOAD.search(name)):  # noqa: SIM118
                    part = file.get_slice(name)
                    size = {"F32": wide, "F16": wide, "BF16": wide, "I32": 4, "F4": 0}.get(part.get_dtype(), 1)
                    total += size * math.prod(part.get_shape())
        except (SafetensorError, OSError):
            return 0
    return total


def gpu_memory(models: Sequence[Model], placements: Sequence[Placement]) -> Diagnosis:
    """Whether the weights alone fit their GPUs. The cache needs more, which only a start shows."""
    cards, load = machine.gpus() or [], Counter[int]()
    if any(gpu >= len(cards) for placement in placements for gpu in placement.gpus):
        return Diagnosis("memory", "unknown", "the driver does not give the memory of the GPUs")
    for model, placement in zip(models, placements, strict=True):
        if placement.gpus:
            load.update(dict.fromkeys(placement.gpus, _least_bytes(model) // len(placement.gpus)))
    gpu = max(load, key=lambda each: load[each] / max(cards[each].memory, 1))
    has = f"GPU {gpu} ({cards[gpu].name}) has {gigabytes(cards[gpu].memory)}"
    if not (load[gpu] and cards[gpu].memory):
        return Diagnosis("memory", "unknown", f"{has}, and the size of the loaded weights cannot be told")
    if load[gpu] <= cards[gpu].memory:
        return Diagnosis("memory", "ok", f"{has}, and the weights take at least {gigabytes(load[gpu])} of it")
    names = " and ".join(model.id for model, each in zip(models, placements, strict=True) if gpu in each.gpus)
    return Diagnosis(
        "memory",
        "failed",
        f"{has}, and the weights of {names} need at least {gigabytes(load[gpu])} of it. "
        "Use more GPUs with model.gpus, larger GPUs, or a quantised checkpoint.",
    )
