"""From what a user asks `submit` for to jobs in the queue.

All jobs are drafted and checked before the first is queued, and none is queued whose work is already there.
"""

import hashlib
import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pgg_local.cluster import resources, scripts, slurm
from pgg_local.cluster.resources import Node
from pgg_local.config.complete import amend
from pgg_local.config.compose import compose, compose_jobs
from pgg_local.config.schema import Config, Model
from pgg_local.engines import connection, hardware
from pgg_local.engines.running import long_models
from pgg_local.errors import UserError
from pgg_local.store import derived, files, manifest
from pgg_local.store.folder import RunFolder, open_folder, open_human_games
from pgg_local.store.load import open_together
from pgg_local.workflows.describe import announce
from pgg_local.workflows.doctor.diagnosis import require
from pgg_local.workflows.download import check_files
from pgg_local.workflows.plan import Plan, make_plan, make_plans, preview
from pgg_local.workflows.precision import unfinished_shards
from pgg_local.workflows.run import register
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)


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


def _job_name(folder: Path, *work: object) -> str:
    """A job's name, which is the same for the same work in the same folder."""
    mark = hashlib.sha256(os.fsencode(folder.resolve()) + ascii(work).encode()).hexdigest()[:6]
    return f"pgg-{re.sub(r'[^A-Za-z0-9.]+', '-', folder.name).strip('-')[:32]}-{mark}"


def _draft_run(plan: Plan) -> Run:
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
    name = _job_name(plan.folder, sorted(plan.cells.items()), *([config.precision] if config.precision else []))
    # The games of `each_game` come to the same report job.
    folder = plan.report_folder
    report_name = f"{_job_name(folder) if plan.parent else name}-report"
    report = JobScript(folder, report_name, "report", scripts.report(report_name, folder, config.slurm))
    run = Run(plan, name, unfinished_shards(plan), nodes, serve, report)
    _draft_play([run])  # For its checks, which must all pass before any job of a sweep is queued.
    return run


def by_lineup(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs that load the same models, and so share a job. A run that a sweep lists twice is played once."""
    lineups: list[object] = []
    groups: dict[int, list[Run]] = {}
    for run in {run.name: run for run in runs}.values():
        config = run.plan.config
        models = hardware.loaded(run.plan.seats)
        lineup = (models, long_models(run.plan.specs.values()), run.nodes, config.engine, config.shards, config.slurm)
        # Runs that load nothing are better played side by side.
        place = lineups.index(lineup) if models and lineup in lineups else len(lineups)
        lineups.append(lineup)
        groups.setdefault(place, []).append(run)
    return list(groups.values())


def _draft_play(runs: Sequence[Run]) -> JobScript:
    """The job that plays runs of one lineup in turn, with a task for each shard that has games left in any."""
    first, *later = runs
    plan, config, single = first.plan, first.plan.config, len(first.nodes) == 1
    name = _job_name(plan.folder, [run.name for run in runs]) if later else first.name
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


def _is_for_slurm(key: str) -> bool:
    return key.lstrip("+~").startswith(("slurm=", "slurm."))


def download_command(keys: Sequence[str], config_dir: Path | None = None, multirun: bool = False) -> str:
    """The command that fetches the models of `keys`."""
    options = [*(["-m"] if multirun else []), *(["--config-dir", str(config_dir)] if config_dir else [])]
    return "python -m pgg_local " + shlex.join(["download", *options, *(key for key in keys if not _is_for_slurm(key))])


def draft_sweep(keys: Sequence[str], config_dir: Path | None, multirun: bool, dry_run: bool) -> list[Run]:
    """Each run of a sweep."""
    sweep = compose_jobs(keys, config_dir, multirun)
    runs = []
    if sweep[0].for_launcher:
        raise UserError("submit writes SLURM jobs of its own, and uses no launcher. Leave out one or the other.")
    download = download_command(keys, config_dir, multirun)
    for plan in make_plans(sweep, preview if dry_run else make_plan):
        run = _draft_run(plan)
        runs.append(run)
        if run.shards and not dry_run:
            require(resources.examine(plan.seats, plan.config.engine, plan.config.slurm, run.nodes, download))
        announce(plan)
    return runs


def _configure(command: str, path: Path, keys: Sequence[str]) -> tuple[Config, Sequence[Model], list[str]]:
    """The config of `judge`, `probe` or `trace`, the models that it loads, and the keys that name them, if any do."""
    # Imported here, since they load pandas.
    from pgg_local.workflows import judge, probe, trace, trace_passes
    from pgg_local.workflows.humans import seats

    model_keys = [key for key in keys if key.lstrip("+").startswith("model")]
    if command == "judge":
        config = judge.configure(open_folder(path), keys)
        return config, config.seats[:1], model_keys
    if command == "trace":
        config = trace.configure(RunFolder.open(path).config, keys)
        return config, [config.seats[trace_passes.traced_seat(config)]], []
    people = open_human_games(path)
    if people:
        config, *_ = seats.configure(people, keys).values()
        return config, config.seats[:1], model_keys
    config = probe.configure(RunFolder.open(path).config, keys)
    return config, config.seats, []


def draft_job(command: str, path: Path, keys: Sequence[str], options: Sequence[str], dry_run: bool) -> JobScript:
    """The job that runs `judge`, `probe` or `trace` on a folder. These resume by themselves, and rebuild the report."""
    folder = open_folder(path)
    slurm_keys = list(filter(_is_for_slurm, keys))
    words = [key for key in keys if key not in slurm_keys]
    config, models, model_keys = _configure(command, path, words)
    engine: str = config.engine
    if engine == hardware.SERVER and hardware.loaded(models):
        # The job that played started its own servers. One model at a time needs none.
        engine = hardware.VLLM
        words.append(f"engine={engine}")
    # A whole block, as in slurm=FILE, leaves nothing of the folder's.
    if isinstance(folder, RunFolder) and not any(key.lstrip("+").startswith("slurm=") for key in keys):
        # The run's own partition, account and set-up, but not the resources that were chosen for its games.
        kept = folder.config.slurm.model_copy(update=dict.fromkeys(("gpus", "cpus", "memory_gb")))
        settings = amend(compose([]).model_copy(update={"slurm": kept}), slurm_keys).slurm
        refuse_code_from(path, config, [*words, *slurm_keys], settings)
    else:
        settings = compose(slurm_keys).slurm
        refuse_code_from(path, config, words)
    name = _job_name(path, command, *words, *options)
    time = resources.time_limit(models, settings)
    nodes = [resources.node_for_each(models, settings)]
    script = scripts.play(name, path, [command, str(path), *words, *options], settings, nodes, time, log=command)
    if not dry_run:
        require(resources.examine(models, engine, settings, nodes, download_command(model_keys or [str(path)])))
        for model in hardware.distinct(models):
            check_files(model)
    return JobScript(path, name, command, script)


def show_scripts(runs: Sequence[Run]) -> Iterator[str]:
    """The scripts that `queue_runs` would queue."""
    yield from (f"Nothing is left to play in {run.plan.folder}." for run in runs if not run.shards)
    groups = by_lineup([run for run in runs if run.shards])
    for place, group in enumerate(groups):
        job = _draft_play(group)
        yield from (job.script, *(report.script for report in _reports(group, groups[place + 1 :])))
        if any(job.calls):
            log.info("The first script is submitted once for each of: %s.", ", ".join(map(" ".join, job.calls)))


def queue_runs(runs: Sequence[Run]) -> Iterator[str]:
    """Queue a job for each lineup and one for each report, and yield a sentence for each step."""
    due = []
    # By the name of a report job, the jobs that it must wait for.
    playing: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        note = _shared_job_note(run)
        shared = note.read_text(encoding="ascii", errors="replace").split()[:1] if note.exists() else []
        ids = [job for name in (run.name, *shared) for job in slurm.queued(name)]
        playing[run.report.name] += ids
        if ids:
            yield _already_queued(ids, run.plan.folder)
            continue
        register(run.plan)
        if run.shards:
            due.append(run)
        else:
            yield f"Nothing is left to play in {run.plan.folder}."
    groups = by_lineup(due)
    for report in _reports(runs, groups):
        # The cluster may have refused the report job of queued games the first time.
        is_in_hand = slurm.queued(report.name) if playing[report.name] else _is_reported(report.folder)
        if not is_in_hand:
            yield _submit_report(report, playing[report.name])
    for place, group in enumerate(groups):
        ids = yield from _submit_lineup(group)
        for run in group:
            playing[run.report.name] += ids
        yield from (_submit_report(report, playing[report.name]) for report in _reports(group, groups[place + 1 :]))


def queue_command(job: JobScript) -> Iterator[str]:
    """Queue the one job of `judge`, `probe` or `trace`."""
    ids = slurm.queued(job.name)
    if ids:
        yield _already_queued(ids, job.folder)
    else:
        script = _write(job)
        yield f"Submitted job {slurm.sbatch(script)}: {script}"


def _reports(runs: Sequence[Run], later: Sequence[Sequence[Run]]) -> list[JobScript]:
    """The report jobs of `runs`, each once, but for those that must also wait for a `later` group of runs."""
    waiting = {run.report.name for group in later for run in group}
    return list({run.report.name: run.report for run in runs if run.report.name not in waiting}.values())


def _shared_job_note(run: Run) -> Path:
    """The file that names the job which a run shares. By it a later submit, of any sweep, finds the run queued."""
    return run.plan.folder / "logs" / f"{run.name}.shared"


def _write(job: JobScript) -> Path:
    # Named by its text, so that two submits at once cannot swap their scripts.
    path = job.folder / "logs" / f"{job.kind}-{hashlib.sha256(os.fsencode(job.script)).hexdigest()[:8]}.sbatch"
    files.write_text(path, job.script)
    return path


def _submit_lineup(runs: Sequence[Run]) -> Generator[str, None, list[str]]:
    """Yield a sentence for each call of sbatch, and return the ids."""
    job = _draft_play(runs)
    script = _write(job)
    ids = list[str]()
    if len(runs) > 1:
        yield f"{len(runs)} runs load the same models, so they share a job. Its logs are in {script.parent}"
        for run in runs:
            files.write_text(_shared_job_note(run), f"{job.name}\nIts logs are in {script.parent}\n")
    for arguments in job.calls:
        waits = [ids[-job.throttle]] if job.throttle and len(ids) >= job.throttle else []
        ids.append(slurm.sbatch(script, arguments, waits))
        yield f"Submitted job {ids[-1]}: {' '.join([str(script), *arguments])}"
    return ids


def _submit_report(report: JobScript, after: Sequence[str]) -> str:
    try:
        job = slurm.sbatch(_write(report), after=list(dict.fromkeys(after)))
    except UserError as error:
        fix = "Submit again with slurm.report_partition, which adds only what is missing."
        raise UserError(f"{error} This run's games are not affected. {fix}") from None
    return f"Submitted job {job}, which then writes {report.folder / 'report.html'}"


def _already_queued(ids: Sequence[str], folder: Path) -> str:
    return f"Job {', '.join(ids)} is already queued for {folder}. To replace it, scancel it first."


def _is_reported(folder: Path) -> bool:
    """Whether the folder of a run, or of several, has a report on all that it now holds."""
    if not (folder / "report.html").exists():
        return False
    if manifest.exists(folder):
        return not derived.stale(RunFolder.open(folder))
    return derived.recorded(folder, "sources") == derived.sources(open_together([folder]))
