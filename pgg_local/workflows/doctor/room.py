"""The checks of whether the weights fit the disk and the GPUs."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pgg_local.config.model import Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub, weights
from pgg_local.engines.hardware import Placement
from pgg_local.workflows.doctor.diagnosis import Diagnosis

# Below this, a model that shares a GPU may have no room for its cache beside vLLM's own buffers.
_LITTLE_ROOM = 2 * 2**30
_MORE_MEMORY = "Use more GPUs with model.gpus, larger GPUs, or a quantised checkpoint."


def gigabytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GB"


def free_bytes(folder: Path) -> int | None:
    """None where it cannot be told. Some network file systems report no size at all."""
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None
    return None


def disk(models: Sequence[Model]) -> Iterator[Diagnosis]:
    """Whether the cache has room for the weights that are yet to be fetched, where an index gives their size."""
    missing = [folder for folder in set(map(hub.description_folder, models)) if not weights.are_present(folder)]
    if not missing:
        return
    cache = missing[0].parents[2]
    needed = 0
    for snapshot in missing:
        with suppress(OSError):  # The blobs include those that are half fetched.
            fetched = sum(path.stat().st_size for path in snapshot.parents[1].glob("blobs/*"))
            needed += max(weights.total_bytes(snapshot) - fetched, 0)
    free = free_bytes(cache)
    if not needed or free is None:
        yield Diagnosis("disk", "unknown", f"the size of the download, or the space in {cache}, cannot be read")
        return
    text = f"{gigabytes(needed)} of weights are yet to be fetched, and {cache} has {gigabytes(free)} free"
    if needed <= free:
        yield Diagnosis("disk", "ok", text)
    else:
        yield Diagnosis("disk", "failed", f"{text}. Free some space, or set HF_HUB_CACHE to a folder on a larger disk.")


def gpu_memory(placed: Sequence[tuple[Model, Placement]]) -> Diagnosis:
    """Whether the weights fit their GPUs, and each model's part of a shared one. Only a start shows the rest."""
    cards = hardware.cards()
    load = Counter[int]()
    cramped = []
    if any(gpu >= len(cards) or not cards[gpu].memory for _, placement in placed for gpu in placement.gpus):
        return Diagnosis("memory", "unknown", "the driver does not give the memory of the GPUs")
    for model, placement in placed:
        size = hardware.least_weight_bytes(model) // len(placement.gpus)
        load.update(dict.fromkeys(placement.gpus, size))
        budget = _allowed_share(model, placement) * min(cards[gpu].memory for gpu in placement.gpus)
        if budget - size < _LITTLE_ROOM:
            text = (
                f"{model.id} may take {gigabytes(budget)} of its GPU, and its weights need at least {gigabytes(size)}, "
                f"which leaves {'little' if budget > size else 'no'} room for its cache. {_MORE_MEMORY}"
            )
            cramped.append(Diagnosis("memory", "warning" if budget > size else "failed", text))
    gpu = max(load, key=lambda number: load[number] / cards[number].memory)
    has = f"GPU {gpu} ({cards[gpu].name}) has {gigabytes(cards[gpu].memory)}"
    if not load[gpu]:
        return Diagnosis("memory", "unknown", f"{has}, and the size of the loaded weights cannot be told")
    names = " and ".join(model.id for model, placement in placed if gpu in placement.gpus)
    text = f"{has}, and the weights of {names} need at least {gigabytes(load[gpu])} of it"
    if load[gpu] > cards[gpu].memory:
        return Diagnosis("memory", "failed", f"{text}. {_MORE_MEMORY}")
    return min(cramped, key=lambda finding: finding.status != "failed", default=Diagnosis("memory", "ok", text))


def _allowed_share(model: Model, placement: Placement) -> float:
    """The part that a model may take of each of its GPUs. It is infinite where neither we nor the user limit it."""
    asked = model.engine_args.get("gpu_memory_utilization")
    if placement.engine == hardware.VLLM and isinstance(asked, int | float):
        return asked
    return hardware.USABLE_MEMORY * placement.share if placement.share < 1 else math.inf
