"""The jobs that runs need, with every check that can be made where they are submitted. Nothing here writes a file.

A job itself checks its node when it starts.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pgg_local.cluster import resources, scripts, slurm
from pgg_local.cluster.resources import Node
from pgg_local.config.schema import Config, Model, Slurm
from pgg_local.engines import hardware
from pgg_local.engines.pool import long_models
from pgg_local.engines.vllm import connection
from pgg_local.errors import UserError
from pgg_local.store import manifest
from pgg_local.workflows.doctor import checks, diagnosis
from pgg_local.workflows.doctor.diagnosis import Diagnosis
from pgg_local.workflows.plan import Plan
from pgg_local.workflows.precision import unfinished_shards


class JobScript(NamedTuple):
    """A job's script, not yet written or queued."""

    #: The folder whose `logs/` takes the script and its output.
    folder: Path
    #: Its name in the queue.
    name: str
    #: The command that it runs.
    kind: str
    script: str
    #: What follows the script in each call of sbatch. SLURM has no arrays of heterogeneous jobs.
    calls: Sequence[Sequence[str]] = ((),)
    throttle: int | None = None


class Run(NamedTuple):
    """A run to submit. Its plan is stored first, and is all that the jobs will read."""

    plan: Plan
    #: The name of a job that plays this run alone.
    name: str
    #: The shards that have games left.
    shards: Sequence[int]
    nodes: Sequence[Node]
    #: Whether its job starts a server for each model.
    serve: bool
    report: JobScript


def job_name(folder: Path, *work: object) -> str:
    """A job's name, which is the same for the same work in the same folder."""
    mark = hashlib.sha256(os.fsencode(folder.resolve()) + ascii(work).encode()).hexdigest()[:6]
    return f"pgg-{re.sub(r'[^A-Za-z0-9.]+', '-', folder.name).strip('-')[:32]}-{mark}"


def draft_run(plan: Plan) -> Run:
    config = plan.config
    loaded = hardware.loaded(plan.seats)
    if config.shard:
        raise UserError("submit plays every shard that has games left. Leave out shard=.")
    nodes = resources.nodes(plan.seats, config.slurm)
    serve = len(nodes) > 1 or (config.engine == hardware.SERVER and bool(loaded))
    if serve:
        resources.require_servable(plan.seats)
    for model in plan.seats:
        if serve or model.url or model.gguf:
            connection.settings(model)  # It refuses bad ones.
    spreads = serve or any(model.gpu_count > 1 for model in loaded)
    if spreads and config.engine not in (hardware.AUTO, *hardware.WITH_VLLM):
        raise UserError(f"engine={config.engine} cannot use several nodes, or several GPUs for a model. Leave it out.")
    name = job_name(plan.folder, sorted(plan.cells.items()), *([config.precision] if config.precision else []))
    # The games of `each_game` come to the same report job.
    folder = plan.report_folder
    report_name = f"{job_name(folder) if plan.parent else name}-report"
    report = JobScript(folder, report_name, "report", scripts.report(report_name, folder, config.slurm))
    run = Run(plan, name, unfinished_shards(plan), nodes, serve, report)
    draft_play([run])  # For its checks, which must all pass before any job of a sweep is queued.
    return run


def by_lineup(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs that load the same models, and so share a job. A run that a sweep lists twice is played once."""
    lineups: list[object] = []
    groups: dict[int, list[Run]] = {}
    for run in {run.name: run for run in runs}.values():
        config = run.plan.config
        models = hardware.loaded(run.plan.seats)
        lineup = (models, long_models(run.plan.specs.values()), run.nodes, config.engine, config.shards, config.slurm)
        lineups.append(lineup if models else run.name)  # Runs that load nothing are better played side by side.
        groups.setdefault(lineups.index(lineups[-1]), []).append(run)
    return list(groups.values())


def draft_play(runs: Sequence[Run]) -> JobScript:
    """The job that plays runs of one lineup in turn, with a task for each shard that has games left in any."""
    first, *later = runs
    plan, config, single = first.plan, first.plan.config, len(first.nodes) == 1
    name = job_name(plan.folder, [run.name for run in runs]) if later else first.name
    arguments = ["resume", str(plan.folder), "--request", manifest.request_name(config)]
    for run in later:
        arguments += ["--then", str(run.plan.folder), manifest.request_name(run.plan.config)]
    arguments += ["--no-report", *(["--serve"] if first.serve else []), f"shards={config.shards}"]
    shards = sorted({shard for run in runs for shard in run.shards})
    time = resources.time_limit([model for run in runs for model in run.plan.seats], config.slurm)
    # It has the requeues of all its runs, since its time limit is that of one.
    settings = config.slurm.model_copy(update={"requeues": config.slurm.requeues * len(runs)})
    script = scripts.play(name, plan.folder, arguments, settings, first.nodes, time, shards if single else [])
    calls = [[]] if single else [[f"shard={shard}"] for shard in shards]
    return JobScript(plan.folder, name, "play", script, calls, config.slurm.throttle)


def examine(
    seats: Sequence[Model], engine: str, settings: Slurm, nodes: Sequence[Node], download: str
) -> Iterator[Diagnosis]:
    """What would stop a job after its wait in the queue. `download` is the command that fetches its models."""
    yield from checks.downloads(seats, download, "a compute node cannot fetch them")
    models = hardware.loaded(seats)
    if not models:
        return
    for model in models:
        yield from diagnosis.split(model)
    on_gpu = any(node.gpus for node in nodes) and any(model.gpu_count and not model.gguf for model in models)
    on_cpu = "" if any(model.needs_gpu for model in models) else " To play on the CPU, add slurm.gpus=0."
    yield diagnosis.torch("this job asks for a GPU" if on_gpu else None, on_cpu)
    needs_vllm = engine in hardware.WITH_VLLM or len(nodes) > 1 or any(map(hardware.vllm_only_settings, models))
    if needs_vllm and not hardware.installed("vllm"):
        yield from (Diagnosis("vllm", "failed", f"{hardware.NO_VLLM}, since this job needs it."), diagnosis.glibc())
    if settings.setup:  # Which may put llama.cpp or a compiler on the path.
        return
    if any(model.gguf for model in models):
        yield diagnosis.llama_server()
    if on_gpu and (needs_vllm or (engine == hardware.AUTO and hardware.installed("vllm"))):
        compiler = diagnosis.compiler()
        if compiler.status == "failed":  # The nodes may have one that this machine lacks.
            yield Diagnosis("compiler", "warning", f"{compiler.text} If the nodes are alike, the job will stop.")


def _partition(settings: Slurm, nodes: Sequence[Node]) -> Diagnosis:
    """Whether the partition has such nodes. `submit` leaves that to sbatch, which knows the cluster's own rules."""
    name = f"partition {settings.partition}" if settings.partition else "the default partition"
    offers = slurm.offers(settings.partition)
    if offers is None:
        return Diagnosis("slurm", "unknown", "sbatch is here, but sinfo gets no answer from the cluster")
    for node in nodes:
        if not any(offer.gpus >= node.gpus and offer.memory_gb >= node.memory_gb for offer in offers):
            text = f"sinfo shows no node in {name} with {node.gpus} GPUs and {node.memory_gb} GB."
            return Diagnosis("slurm", "warning", f"{text} Set slurm.partition, slurm.gpus_per_node or slurm.memory_gb.")
    return Diagnosis("slurm", "ok", f"{name} has nodes that are large enough")


def examine_cluster(config: Config, download: str) -> Iterator[Diagnosis]:
    """What `submit` would meet, for `doctor`. These are at most warnings, since this machine may still play."""
    if not slurm.installed():
        yield Diagnosis("slurm", "ok", "there is no sbatch here, which only submit needs")
        return
    try:
        nodes = resources.nodes(config.seats, config.slurm)
        yield _partition(config.slurm, nodes)
        findings = diagnosis.with_skips(examine(config.seats, config.engine, config.slurm, nodes, download))
        faults = [finding.text for finding in findings if finding.status == "failed"]
    except UserError as error:
        faults = [str(error)]
    yield from (Diagnosis("submit", "warning", fault) for fault in faults)
    if not faults:
        yield Diagnosis("submit", "ok", "this environment has what the job needs")
