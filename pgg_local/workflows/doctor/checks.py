"""Which checks apply to playing a lineup, or launching a sweep, on this machine."""

from collections.abc import Iterator, Sequence

from huggingface_hub import is_offline_mode

from pgg_local.config.compose import Job
from pgg_local.config.hydra_config import launcher_settings
from pgg_local.config.model import Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.hardware import Placement
from pgg_local.errors import UserError
from pgg_local.workflows.doctor import room, software
from pgg_local.workflows.doctor.diagnosis import Diagnosis, require
from pgg_local.workflows.doctor.splitting import split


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
        yield software.llama_server()
    try:
        placements = hardware.place(models, engine)
    except UserError as error:
        yield Diagnosis("engine", "failed", str(error))
        if engine == hardware.VLLM or needs_gpu:
            yield software.glibc()
        return
    try:
        yield from _examine_placed(list(zip(models, placements, strict=True)))
    except UserError as error:
        yield Diagnosis("files", "failed", str(error))


def _torch(wants_gpu: bool, needs_gpu: bool) -> Diagnosis:
    """The check of torch. A model that can also play on the CPU does so, with a warning."""
    build = software.torch_build()
    if not (wants_gpu and build and build.cpu_only and hardware.cards()):
        return software.torch(None)  # On a machine with no GPU, another torch would mend nothing.
    return software.torch("this machine has a GPU")._replace(status="failed" if needs_gpu else "warning")


def _examine_placed(placed: Sequence[tuple[Model, Placement]]) -> Iterator[Diagnosis]:
    """Whether each engine can start and load its weights, and whether they fit the GPUs and the disk."""
    yield from (Diagnosis("engine", "ok", f"{model.id} plays with {placement}") for model, placement in placed)
    on_gpus = [(model, placement) for model, placement in placed if placement.gpus]
    engines = {placement.engine for _, placement in on_gpus}
    if engines - {hardware.LLAMACPP}:
        yield software.driver()
    if hardware.VLLM in engines:
        yield from (software.compiler(), software.glibc())
    for model, placement in placed:
        if placement.engine == hardware.TRANSFORMERS:
            yield from _quantisation(model)
        elif placement.engine == hardware.VLLM:
            yield from split(model)
    if on_gpus:
        yield room.gpu_memory(on_gpus)
    if not is_offline_mode():
        yield from room.disk([model for model, _ in placed if not (model.is_local or model.gguf)])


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


def examine_launch(jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    """Whether the runs that a launcher starts side by side on this machine each have GPUs of their own.

    Every run is placed as if it were alone, and so takes the first GPUs unless it names others.
    """
    if jobs[0].for_launcher is None:
        return
    launcher = launcher_settings(jobs[0].for_launcher)
    kind = launcher["_target_"].rpartition(".")[2]
    in_joblib = kind == "JoblibLauncher" and launcher.get("n_jobs") != 1
    if not in_joblib and not (kind == "LocalLauncher" and launcher.get("gpus_per_node")):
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
