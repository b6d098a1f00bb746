"""The checks that apply to playing a lineup on this machine."""

from collections.abc import Iterator, Sequence

from huggingface_hub import is_offline_mode

from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.hardware import Placement
from pgg_local.errors import UserError
from pgg_local.workflows.doctor import machine, software, storage
from pgg_local.workflows.doctor.diagnosis import Diagnosis, require


def require_playable(seats: Sequence[Model], engine: str) -> None:
    """Refuse a lineup that this machine is sure to fail on, before any weights are fetched or loaded."""
    require(examine(seats, engine))


def examine(seats: Sequence[Model], engine: str) -> Iterator[Diagnosis]:
    """A diagnosis for each check that applies. Scripted and served models need nothing of this machine."""
    if not (models := [model for model in hardware.distinct(seats) if not model.url]):
        return
    wants_gpu = [model for model in models if model.gpu_count]
    yield _torch(wants_gpu)
    try:
        placements = hardware.place(models, engine)
    except UserError as error:
        yield Diagnosis("engine", "failed", str(error))
        placements = []
    if placements:
        yield from (Diagnosis("engine", "ok", _where(*each)) for each in zip(models, placements, strict=True))
    on_gpu = {placement.engine for placement in placements if placement.gpus}
    if on_gpu:
        yield software.driver()
    if "vllm" in on_gpu:
        yield software.compiler()
    if "vllm" in on_gpu or (not placements and (engine == "vllm" or any(model.needs_gpu for model in wants_gpu))):
        yield software.glibc()
    if not placements:
        return
    try:
        if on_gpu:
            yield storage.gpu_memory(models, placements)
        if not is_offline_mode():
            yield from storage.disk(models)
    except UserError as error:
        yield Diagnosis("files", "failed", str(error))


def _torch(wants_gpu: Sequence[Model]) -> Diagnosis:
    """The check of torch. A model that can also play on the CPU does so, with a warning."""
    build = machine.torch_build()
    if not (wants_gpu and build and build.cpu_only and machine.gpus()):
        return software.torch(None)  # On a machine with no GPU, another torch would mend nothing.
    found = software.torch("this machine has a GPU")
    return found if any(model.needs_gpu for model in wants_gpu) else found._replace(status="warning")


def _where(model: Model, placement: Placement) -> str:
    device = f"GPU {', '.join(map(str, placement.gpus))}" if placement.gpus else "the CPU"
    return f"{model.id} plays with {placement.engine} on {device}"


def downloads(seats: Sequence[Model], command: str) -> Iterator[Diagnosis]:
    """Whether the weights are here. Play fetches them where it can, and `command` does so beforehand."""
    missing = list(storage.missing_files(seats))
    for what, can_fetch in missing:
        if not can_fetch:
            yield Diagnosis("weights", "failed", f"{what} are missing. Copy the whole model there.")
        elif is_offline_mode():
            yield Diagnosis(
                "weights", "failed", f"{what} are missing, and HF_HUB_OFFLINE is set. Without it, run: {command}"
            )
        else:
            yield Diagnosis("weights", "warning", f"{what} are not downloaded. Play fetches them, or run: {command}")
    if not missing and any(not (model.scripted or model.url) for model in seats):
        yield Diagnosis("weights", "ok", "downloaded")
