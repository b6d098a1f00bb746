"""The checks that apply to playing a lineup on this machine, and those of whether its weights fit."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import is_offline_mode

from pgg_local.config.compose import Job
from pgg_local.config.model import Model, is_path
from pgg_local.engines import hardware
from pgg_local.engines.files import adapters, hub, weights
from pgg_local.engines.hardware import Placement
from pgg_local.errors import UserError
from pgg_local.workflows.doctor import diagnosis
from pgg_local.workflows.doctor.diagnosis import Diagnosis, require

# Below this, a model that shares a GPU may have no room for its cache beside vLLM's own buffers.
_LITTLE_ROOM = 2 * 2**30
_MORE_MEMORY = "Use more GPUs with model.gpus, larger GPUs, or a quantised checkpoint."


def require_playable(seats: Sequence[Model], engine: str) -> None:
    """Refuse a lineup that this machine is sure to fail on, before any weights are fetched or loaded."""
    require(examine(seats, engine))


def examine(seats: Sequence[Model], engine: str) -> Iterator[Diagnosis]:
    """A diagnosis for each check that applies. Scripted and served models need nothing of this machine."""
    models = hardware.loaded(seats)
    if not models:
        return
    wants_gpu = [model for model in models if model.gpu_count and not model.gguf]
    needs_gpu = any(model.needs_gpu for model in wants_gpu)
    yield _torch(bool(wants_gpu), needs_gpu)
    if any(model.gguf for model in models):
        yield diagnosis.llama_server()
    check = "engine"
    try:
        placements = hardware.place(models, engine)
        check = "files"
        yield from _examine_placed(list(zip(models, placements, strict=True)))
    except UserError as error:
        yield Diagnosis(check, "failed", str(error))
        if check == "engine" and (engine == hardware.VLLM or needs_gpu):
            yield diagnosis.glibc()


def _torch(wants_gpu: bool, needs_gpu: bool) -> Diagnosis:
    """The check of torch. A model that can also play on the CPU does so, with a warning."""
    build = diagnosis.torch_build()
    if not (wants_gpu and build and build.cpu_only and hardware.cards()):
        return diagnosis.torch(None)  # On a machine with no GPU, another torch would mend nothing.
    return diagnosis.torch("this machine has a GPU")._replace(status="failed" if needs_gpu else "warning")


def _examine_placed(placed: Sequence[tuple[Model, Placement]]) -> Iterator[Diagnosis]:
    """Whether each engine can start and load its weights, and whether they fit the GPUs and the disk."""
    yield from (Diagnosis("engine", "ok", f"{model.id} plays with {placement}") for model, placement in placed)
    on_gpus = [(model, placement) for model, placement in placed if placement.gpus]
    engines = {placement.engine for _, placement in on_gpus}
    if engines - {hardware.LLAMACPP}:
        yield diagnosis.driver()
    if hardware.VLLM in engines:
        yield from (diagnosis.compiler(), diagnosis.glibc())
    for model, placement in placed:
        if placement.engine == hardware.TRANSFORMERS:
            yield from _quantisation(model)
        elif placement.engine == hardware.VLLM:
            yield from diagnosis.split(model)
    if on_gpus:
        yield _gpu_memory(on_gpus)
    if not is_offline_mode():
        yield from _disk([model for model, _ in placed if not (model.is_local or model.gguf)])


def _quantisation(model: Model) -> Iterator[Diagnosis]:
    """What the Transformers engine would do with quantised weights, said before they are fetched."""
    folder = hub.description_folder(model)
    if not hub.read_config(folder).get("quantization_config"):
        return
    from pgg_local.engines.transformers.loading import widening_caveat

    try:
        caveat = widening_caveat(model.id, folder)
        if caveat:
            yield Diagnosis("quantisation", "warning", caveat.text)
    except UserError as error:
        yield Diagnosis("quantisation", "failed", str(error))


def gigabytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GB"


def free_bytes(folder: Path) -> int | None:
    """None where it cannot be told. Some network file systems report no size at all."""
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None
    return None


def _disk(models: Sequence[Model]) -> Iterator[Diagnosis]:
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


def _gpu_memory(placed: Sequence[tuple[Model, Placement]]) -> Diagnosis:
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


def examine_launch(jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    """Whether the runs that a launcher starts side by side on this machine each have GPUs of their own.

    Every run is placed as if it were alone, and so takes the first GPUs unless it names others.
    """
    if jobs[0].for_launcher is None:
        return
    launcher = jobs[0].for_launcher.hydra.launcher
    kind = launcher["_target_"].rpartition(".")[2]
    in_joblib = kind == "JoblibLauncher" and launcher.n_jobs != 1
    if not in_joblib and not (kind == "LocalLauncher" and launcher.gpus_per_node):
        return
    taken: dict[int, int] = {}
    for number, job in enumerate(jobs):
        models = [model for model in hardware.loaded(job.config.seats) if model.gpu_count]
        try:
            placements = hardware.place(models, job.config.engine)
        except UserError as error:
            yield Diagnosis("engine", "failed", str(error))
            return
        for gpu in sorted({gpu for placement in placements for gpu in placement.gpus}):
            if taken.setdefault(gpu, number) != number:
                fault = f"jobs {taken[gpu]} and {number} of this sweep could both load on GPU {gpu} at once."
                fix = "Give each run its own, as in 'model.gpus=[${hydra:job.num}]', or play in turn, with no launcher."
                yield Diagnosis("launcher", "failed", f"{fault} {fix}")
                return


def require_launchable(jobs: Sequence[Job]) -> None:
    """Refuse a sweep whose launcher would put several runs on one GPU."""
    require(examine_launch(jobs))


def downloads(seats: Sequence[Model], command: str, obstacle: str | None = None) -> Iterator[Diagnosis]:
    """The weights that are not here. `command` fetches them, and so does play, unless there is an `obstacle`."""
    if is_offline_mode():
        obstacle = obstacle or "HF_HUB_OFFLINE is set"
    missing = {}
    for model in seats:
        # A GGUF model's tokenizer is in the same file, so a served one needs that too.
        if model.gguf or not (model.scripted or model.url):
            folder = hub.folder_at_hand(model) if model.gguf else hub.description_folder(model)
            if not (folder and weights.are_present(folder)):
                missing[model.id] = f"the weights of {model.id}"
        if model.adapter and not adapters.is_downloaded(model):  # A server's copy is checked against these files.
            missing[model.adapter] = f"the weights of the adapter {model.adapter}"
    for address, what in missing.items():
        if is_path(address):
            yield Diagnosis("weights", "failed", f"{what} are missing. Copy the whole model there.")
        elif obstacle:
            yield Diagnosis("weights", "failed", f"{what} are missing, and {obstacle}. With internet, run: {command}")
        else:
            yield Diagnosis("weights", "warning", f"{what} are not downloaded. Play fetches them, or run: {command}")
