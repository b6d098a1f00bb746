"""The jobs that a run needs. Drafting them checks all that can be checked, and writes nothing."""

import hashlib
import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgg_local.cluster import resources, scripts, slurm
from pgg_local.config.schema import Model, Slurm
from pgg_local.engines import hardware
from pgg_local.engines.vllm import server
from pgg_local.errors import UserError
from pgg_local.store import derived, files, requests
from pgg_local.store.folder import RunFolder
from pgg_local.workflows.plan import Plan
from pgg_local.workflows.run import register
from pgg_local.workflows.share import unfinished_shards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """The scripts of a job and of the report job after it, not yet written or queued."""

    folder: Path
    #: The name of its jobs in the queue.
    name: str
    #: The command that it runs.
    kind: str
    script: str | None
    report: str | None = None
    #: What follows the script in each call of sbatch. SLURM has no arrays of heterogeneous jobs.
    calls: Sequence[Sequence[str]] = ((),)
    throttle: int | None = None
    #: The plan to store first, which is all that the jobs will read.
    plan: Plan | None = None


def _name(folder: Path, *work: object) -> str:
    """A job's name, which is the same for the same work in the same folder."""
    mark = hashlib.sha256(os.fsencode(folder.resolve()) + ascii(work).encode()).hexdigest()[:6]
    return f"pgg-{re.sub(r'[^A-Za-z0-9.]+', '-', folder.name).strip('-')[:32]}-{mark}"


def _check_engine(models: Sequence[Model], engine: str, serve: bool) -> None:
    own = resources.loaded(models)
    for model in models:
        if serve or model.url:
            server.settings(model)
    if serve and any(model.url for model in models):
        raise UserError(f"engine=server needs the address of {own[0].id} too. Give its url, or leave engine out.")
    if serve and engine == "transformers":
        raise UserError("these models need a node and a vLLM server each. Leave out engine=transformers.")
    several = any(model.gpu_count > 1 for model in own)
    if several and engine == "transformers":
        raise UserError("engine=transformers cannot spread a model over several GPUs. Leave it out.")


def needs_vllm(models: Sequence[Model], engine: str) -> bool:
    own = resources.loaded(models)
    return bool(own) and (engine in ("vllm", "server") or any(model.gpu_count > 1 for model in own))


def draft_run(plan: Plan) -> Draft:
    """The shards that have games left, and a report after them."""
    config, models = plan.config, plan.seats
    if config.shard:
        raise UserError("submit plays every shard that has games left. Leave out shard=.")
    name = _name(plan.folder, sorted(plan.cells.items()), *filter(None, [config.precision]))
    nodes = resources.nodes(models, config.slurm)
    serve = len(nodes) > 1 or (config.engine == "server" and bool(resources.loaded(models)))
    _check_engine(models, config.engine, serve)
    report = scripts.report(f"{name}-report", plan.folder, config.slurm)
    if not (shards := unfinished_shards(plan)):
        return Draft(plan.folder, name, "play", None, report, plan=plan)
    request = requests.name(config)
    arguments = ["resume", str(plan.folder), "--request", request, "--no-report", *(["--serve"] if serve else [])]
    time, single = resources.time_limit(models, config.slurm), len(nodes) == 1
    script = scripts.play(
        name,
        plan.folder,
        [*arguments, f"shards={config.shards}"],
        config.slurm,
        nodes,
        time,
        array=shards if single else [],
    )
    calls = [[]] if single else [[f"shard={shard}"] for shard in shards]
    return Draft(plan.folder, name, "play", script, report, calls, config.slurm.throttle, plan)


def draft_command(kind: str, folder: Path, words: Sequence[str], models: Sequence[Model], settings: Slurm) -> Draft:
    """`judge` or `probe` as one job. They resume by themselves, and rebuild the report."""
    # They load one model at a time.
    each = [resources.nodes([model], settings)[0] for model in models]
    nodes = [resources.Node(*map(max, zip(*each, strict=True)))]
    name, time = _name(folder, kind, *words), resources.time_limit(models, settings)
    script = scripts.play(name, folder, [kind, str(folder), *words], settings, nodes, time, log=kind)
    return Draft(folder, name, kind, script)


def check_ready(models: Sequence[Model], engine: str, download: Sequence[str]) -> None:
    """What this environment must hold before a job is worth queueing."""
    resources.require_weights(models, shlex.join(["download", *download]))
    if needs_vllm(models, engine) and not hardware.installed("vllm"):
        raise UserError("this job needs vLLM, which is not installed. Run `pip install -r requirements.txt`.")


def _write(folder: Path, kind: str, script: str) -> Path:
    # Named by its text, so that two submits at once cannot swap their scripts.
    mark = hashlib.sha256(os.fsencode(script)).hexdigest()[:8]
    path = folder / "logs" / f"{kind}-{mark}.sbatch"
    files.write_text(path, script)
    return path


def show(draft: Draft) -> Iterator[str]:
    """The scripts that `submit` would queue."""
    yield from (
        filter(None, [draft.script, draft.report]) if draft.script else [f"Nothing is left to play in {draft.folder}."]
    )
    if draft.script and (calls := [" ".join(call) for call in draft.calls if call]):
        log.info("The first script is submitted once for each of: %s.", ", ".join(calls))


def submit(draft: Draft) -> Iterator[str]:
    """Queue the jobs, and yield a sentence for each step."""
    if ids := slurm.queued(draft.name):
        yield f"Job {', '.join(ids)} is already queued for {draft.folder}. To replace it, scancel it first."
        # The cluster may have refused their report job the first time.
        report = not slurm.queued(f"{draft.name}-report")
    else:
        if draft.plan:
            register(draft.plan)
        if draft.script:
            script = _write(draft.folder, draft.kind, draft.script)
            for arguments in draft.calls:
                waits = [ids[-draft.throttle]] if draft.throttle and len(ids) >= draft.throttle else []
                ids.append(slurm.sbatch(script, arguments, waits))
                yield f"Submitted job {ids[-1]}: {' '.join([str(script), *arguments])}"
        else:
            yield f"Nothing is left to play in {draft.folder}."
        report = bool(ids) or not _is_reported(draft.folder)
    if draft.report and report:
        try:
            job = slurm.sbatch(_write(draft.folder, "report", draft.report), after=ids)
        except UserError as error:
            raise UserError(
                f"{error} This run's games are not affected. Submit again with slurm.report_partition, "
                "which adds only what is missing."
            ) from None
        yield f"Submitted job {job}, which then writes {draft.folder / 'report.html'}"


def _is_reported(folder: Path) -> bool:
    return (folder / "report.html").exists() and not derived.stale(RunFolder.open(folder))
