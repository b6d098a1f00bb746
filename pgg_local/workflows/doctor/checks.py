"""The checks of whether this machine can play a lineup: its software, and room for the weights."""

import ctypes
import importlib.util
import logging
import math
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from huggingface_hub import is_offline_mode

from pgg_local.config.compose import Job
from pgg_local.config.hydra_config import launcher_settings
from pgg_local.config.model import Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub, weights
from pgg_local.engines.hardware import Placement
from pgg_local.errors import UserError

log = logging.getLogger(__name__)

_INSTALL = "Run `PGG_INSTALL=gpu scripts/setup.sh`, or `pip uninstall torch` and then `pip install -r requirements.txt`"
# The first driver of each major version of CUDA, on Linux.
_DRIVERS = {12: "driver 525 or later", 13: "driver 580 or later"}
# Below this, a model that shares a GPU may have no room for its cache beside vLLM's own buffers.
_LITTLE_ROOM = 2 * 2**30
_MORE_MEMORY = "Use more GPUs with model.gpus, larger GPUs, or a quantised checkpoint."


class Diagnosis(NamedTuple):
    """What a check found. Only `failed` stops a command, so a check that cannot tell says `unknown`."""

    check: str
    status: Literal["ok", "unknown", "warning", "failed", "skipped"]
    #: For a warning or a failure, the cause and the fix.
    text: str


def with_skips(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    """Each diagnosis once. A fault is marked as skipped if the user has waived its check, for misjudging a machine."""
    waived = os.environ.get("PGG_SKIP_CHECKS", "").replace(",", " ").split()
    faults = ("warning", "failed")
    return [
        finding._replace(status="skipped") if finding.check in waived and finding.status in faults else finding
        for finding in dict.fromkeys(findings)
    ]


def require(findings: Iterable[Diagnosis]) -> None:
    """Raise the first failure, or else log the warnings."""
    for finding in sorted(with_skips(findings), key=lambda finding: finding.status != "failed"):
        if finding.status == "failed":
            raise UserError(finding.text)
        if finding.status == "warning":
            log.warning("%s", finding.text)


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
        yield llama_server()
    check = "engine"
    try:
        placements = hardware.place(models, engine)
        check = "files"
        yield from _examine_placed(list(zip(models, placements, strict=True)))
    except UserError as error:
        yield Diagnosis(check, "failed", str(error))
        if check == "engine" and (engine == hardware.VLLM or needs_gpu):
            yield glibc()


def _torch(wants_gpu: bool, needs_gpu: bool) -> Diagnosis:
    """The check of torch. A model that can also play on the CPU does so, with a warning."""
    build = torch_build()
    if not (wants_gpu and build and build.cpu_only and hardware.cards()):
        return torch(None)  # On a machine with no GPU, another torch would mend nothing.
    return torch("this machine has a GPU")._replace(status="failed" if needs_gpu else "warning")


def _examine_placed(placed: Sequence[tuple[Model, Placement]]) -> Iterator[Diagnosis]:
    """Whether each engine can start and load its weights, and whether they fit the GPUs and the disk."""
    yield from (Diagnosis("engine", "ok", f"{model.id} plays with {placement}") for model, placement in placed)
    on_gpus = [(model, placement) for model, placement in placed if placement.gpus]
    engines = {placement.engine for _, placement in on_gpus}
    if engines - {hardware.LLAMACPP}:
        yield driver()
    if hardware.VLLM in engines:
        yield from (compiler(), glibc())
    for model, placement in placed:
        if placement.engine == hardware.TRANSFORMERS:
            yield from _quantisation(model)
        elif placement.engine == hardware.VLLM:
            yield from split(model)
    if on_gpus:
        yield _gpu_memory(on_gpus)
    if not is_offline_mode():
        yield from _disk([model for model, _ in placed if not (model.is_local or model.gguf)])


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


class TorchBuild(NamedTuple):
    """The installed torch."""

    version: str
    cuda: str | None
    cpu_only: bool


def torch_build() -> TorchBuild | None:
    """What `torch.version` holds, if its source can be read."""
    with suppress(OSError, ValueError, KeyError):
        spec = importlib.util.find_spec("torch")
        text = Path(str(spec and spec.origin)).with_name("version.py").read_text(encoding="utf-8")
        values = dict(re.findall(r"""^(\w+)(?::[^=\n]+)? = ['"]?([^'"\n]*)""", text, re.MULTILINE))
        cuda = re.match(r"\d+\.\d+", values["cuda"])
        cpu_only = all(values.get(name, "None") == "None" for name in ("cuda", "hip", "xpu"))
        return TorchBuild(values["__version__"], cuda[0] if cuda else None, cpu_only)
    return None


def torch(gpu_user: str | None, fix: str = "") -> Diagnosis:
    """Whether torch can use a GPU. `gpu_user` names what needs one, if anything does, and `fix` is another way out."""
    if not hardware.installed("torch"):
        return Diagnosis("torch", "failed", hardware.NO_TORCH)
    build = torch_build()
    if not build:
        return Diagnosis("torch", "unknown", "its build cannot be read")
    if not build.cpu_only:
        return Diagnosis("torch", "ok", build.version + (f", for CUDA {build.cuda}" if build.cuda else ""))
    if not gpu_user:
        return Diagnosis("torch", "ok", f"{build.version}, for the CPU only")
    return Diagnosis("torch", "failed", f"{gpu_user}, and torch {build.version} can use only the CPU. {_INSTALL}.{fix}")


def driver() -> Diagnosis:
    """Whether the driver runs torch's CUDA. Within one major version, an older driver does."""
    build = torch_build()
    number = ctypes.c_int()
    failed = True
    with suppress(OSError, AttributeError):
        failed = ctypes.CDLL(hardware.DRIVER).cuDriverGetVersion(ctypes.byref(number))
    if failed or not (number.value and build and build.cuda):
        return Diagnosis("driver", "unknown", "its version of CUDA, or torch's, cannot be read")
    major, needed = number.value // 1000, int(build.cuda.partition(".")[0])
    supports = f"supports CUDA {major}.{number.value % 1000 // 10}"
    if major >= needed:
        return Diagnosis("driver", "ok", supports)
    text = (
        f"the NVIDIA driver {supports}, and torch {build.version} is built for {build.cuda}. Use a machine with "
        f"{_DRIVERS.get(needed, 'a newer driver')}, put NVIDIA's cuda-compat on LD_LIBRARY_PATH, or install builds of "
        f"torch and vLLM for CUDA {major}."
    )
    return Diagnosis("driver", "failed", text)


def llama_server() -> Diagnosis:
    path = shutil.which(hardware.LLAMA_SERVER)
    return Diagnosis("llama.cpp", "ok" if path else "failed", path or hardware.NO_LLAMA_SERVER)


def glibc() -> Diagnosis:
    """Whether vLLM installs from wheels. Once it is installed, the version no longer matters."""
    library, version = platform.libc_ver()
    if library != "glibc":
        return Diagnosis("glibc", "unknown", "this system has another C library")
    if hardware.installed("vllm") or list(map(int, re.findall(r"\d+", version))) >= [2, 31]:
        return Diagnosis("glibc", "ok", version)
    fault = f"vLLM's llguidance has wheels for glibc 2.31 and later, and this is {version}."
    return Diagnosis("glibc", "warning", f"{fault} To install vLLM, put Rust on the path first, or use a container.")


def compiler() -> Diagnosis:
    """For vLLM on a GPU, where Triton compiles C at first use, which is after the weights have loaded."""
    program = shutil.which(os.environ["CC"]) if os.environ.get("CC") else shutil.which("gcc") or shutil.which("clang")
    fault = "finds no C compiler. Install gcc, load its module, or set CC"
    if program:  # It is asked for the headers, since a module may have added to its search path.
        scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers.
        command = [program, "-E", f"-I{sysconfig.get_paths(scheme)['include']}", "-x", "c", "-"]
        errors = b""
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, timeout=30)
            if not done.returncode:
                return Diagnosis("compiler", "ok", f"{program}, with Python.h")
            errors = done.stderr
        if b"Python.h" not in errors:
            return Diagnosis("compiler", "unknown", f"{program} could not be tried")
        python = f"python{sysconfig.get_python_version()}"
        fault = f"{program} finds no Python.h. Install {python}-dev or {python}-devel, or use a Python from conda or uv"
    # With compiled code in its cache, Triton may need no compiler.
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111 (never raises)
    cached = any(Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).glob("*/cuda_utils*.so"))
    return Diagnosis("compiler", "warning" if cached else "failed", f"vLLM compiles code for the GPU, but {fault}.")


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


def split(model: Model) -> Iterator[Diagnosis]:
    """Whether vLLM can split a model's layers evenly over its GPUs, which it finds out only when it loads."""
    stages = model.engine_args.get("pipeline_parallel_size", 1)
    parts = model.gpu_count // stages
    if parts < 2 or model.url:
        return
    config = hub.read_config(hub.description_folder(model), model)
    whole_experts = bool(model.engine_args.get("enable_expert_parallel"))
    obstacle = _obstacle(config, parts, whole_experts)
    if not obstacle:
        yield Diagnosis("split", "ok", f"the config of {model.id} allows {model.gpu_count} GPUs")
        return
    fewer = max((count for count in range(2, parts) if not _obstacle(config, count, whole_experts)), default=1)
    fix = f"Set its gpus to {fewer * stages}"
    if not _obstacle(config, parts, whole_experts=True):
        fix += ", or its engine_args.enable_expert_parallel to true"
    yield Diagnosis("split", "failed", f"{model.id} cannot be split over {model.gpu_count} GPUs: {obstacle}. {fix}.")


def _obstacle(config: Mapping[str, Any], parts: int, whole_experts: bool) -> str | None:
    """What keeps each layer from being cut into `parts`. With `whole_experts`, the experts are dealt out uncut."""

    def size(*names: str) -> int:
        """The first of these sizes that the config gives, or else 0, which any number divides."""
        return next((config[name] for name in names if isinstance(config.get(name), int) and config[name]), 0)

    heads, key_heads = size("num_attention_heads", "n_head"), size("num_key_value_heads")
    if heads % parts:
        return f"its {heads} attention heads do not divide by {parts}"
    # Fewer key heads than GPUs are copied. Latent attention has one, whatever the config says.
    if key_heads % parts and parts % key_heads and not config.get("kv_lora_rank"):
        return f"its {key_heads} key and value heads can be neither divided among {parts} nor copied evenly"
    widths = {"attention layers": size("num_attention_heads") * size("v_head_dim", "head_dim")}
    has_experts = size("num_experts", "num_local_experts", "n_routed_experts") > 1
    if not has_experts or config.get("first_k_dense_replace") or config.get("mlp_only_layers"):
        widths["feed-forward layers"] = size("intermediate_size")
    if has_experts and not whole_experts:
        widths["experts"] = size("moe_intermediate_size", "intermediate_size")
    block = _fp8_block(config)
    for name, width in widths.items():
        if width % parts:
            return f"its {name} are {width:,} wide, which does not divide by {parts}"
        if width // parts % block:
            return f"its {name} are {width:,} wide, and parts of {width // parts:,} would cut its FP8 blocks of {block}"
    return None


def _fp8_block(config: Mapping[str, Any]) -> int:
    """The side of the blocks of weights that share a scale, in either format that has them. 1 if there are none."""
    try:
        settings = config.get("quantization_config") or {}
        groups = (settings.get("config_groups") or {}).values()
        shapes = [settings.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
        return max([1, *(int(side) for shape in shapes if isinstance(shape, list) for side in shape)])
    except (AttributeError, LookupError, TypeError, ValueError):  # Some other format.
        return 1
