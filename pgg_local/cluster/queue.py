"""Put drafted jobs in the queue, unless their work is already there."""

import hashlib
import logging
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from pgg_local.cluster import slurm
from pgg_local.cluster.jobs import JobScript, Run, draft_play
from pgg_local.cluster.lineups import by_lineup
from pgg_local.errors import UserError
from pgg_local.store import derived, files
from pgg_local.store.folder import RunFolder
from pgg_local.workflows.run import register

log = logging.getLogger(__name__)


def show(runs: Sequence[Run]) -> Iterator[str]:
    """The scripts that `submit` would queue."""
    yield from (_nothing_left(run) for run in runs if not run.shards)
    for group in by_lineup([run for run in runs if run.shards]):
        job = draft_play(group)
        yield from (job.script, *(run.report.script for run in group))
        if calls := [" ".join(call) for call in job.calls if call]:
            log.info("The first script is submitted once for each of: %s.", ", ".join(calls))


def submit(runs: Sequence[Run]) -> Iterator[str]:
    """Queue a job for each lineup and a report job for each run, and yield a sentence for each step."""
    due = []
    for run in runs:
        if ids := _playing(run):
            yield _already_queued(ids, run.plan.folder)
            # The cluster may have refused their report job the first time.
            if not slurm.queued(run.report.name):
                yield _submit_report(run, ids)
            continue
        register(run.plan)
        if run.shards:
            due.append(run)
            continue
        yield _nothing_left(run)
        if not _is_reported(run.plan.folder):
            yield _submit_report(run, [])
    for group in by_lineup(due):
        job = draft_play(group)
        if len(group) > 1:
            yield f"{len(group)} runs load the same models, so they share a job. Its logs are in {job.folder / 'logs'}"
            for run in group:
                files.write_text(_shared_job_note(run), f"{job.name}\nIts logs are in {job.folder / 'logs'}\n")
        ids = yield from _submit(job)
        yield from (_submit_report(run, ids) for run in group)


def submit_command(job: JobScript) -> Iterator[str]:
    """Queue the one job of `judge` or `probe`."""
    if ids := slurm.queued(job.name):
        yield _already_queued(ids, job.folder)
    else:
        yield from _submit(job)


def _shared_job_note(run: Run) -> Path:
    """The file that names the job which a run shares. By it a later submit, of any sweep, finds the run queued."""
    return run.plan.folder / "logs" / f"{run.name}.shared"


def _playing(run: Run) -> list[str]:
    """The waiting or running jobs that play `run`, alone or among others."""
    note = _shared_job_note(run)
    shared = note.read_text(encoding="ascii", errors="replace").split()[:1] if note.exists() else []
    return [job for name in (run.name, *shared) for job in slurm.queued(name)]


def _write(job: JobScript) -> Path:
    # Named by its text, so that two submits at once cannot swap their scripts.
    mark = hashlib.sha256(os.fsencode(job.script)).hexdigest()[:8]
    path = job.folder / "logs" / f"{job.kind}-{mark}.sbatch"
    files.write_text(path, job.script)
    return path


def _submit(job: JobScript) -> Generator[str, None, list[str]]:
    """Yield a sentence for each call of sbatch, and return the ids."""
    script, ids = _write(job), list[str]()
    for arguments in job.calls:
        waits = [ids[-job.throttle]] if job.throttle and len(ids) >= job.throttle else []
        ids.append(slurm.sbatch(script, arguments, waits))
        yield f"Submitted job {ids[-1]}: {' '.join([str(script), *arguments])}"
    return ids


def _submit_report(run: Run, after: Sequence[str]) -> str:
    try:
        job = slurm.sbatch(_write(run.report), after=after)
    except UserError as error:
        raise UserError(
            f"{error} This run's games are not affected. Submit again with slurm.report_partition, "
            "which adds only what is missing."
        ) from None
    return f"Submitted job {job}, which then writes {run.plan.folder / 'report.html'}"


def _already_queued(ids: Sequence[str], folder: Path) -> str:
    return f"Job {', '.join(ids)} is already queued for {folder}. To replace it, scancel it first."


def _nothing_left(run: Run) -> str:
    return f"Nothing is left to play in {run.plan.folder}."


def _is_reported(folder: Path) -> bool:
    return (folder / "report.html").exists() and not derived.stale(RunFolder.open(folder))
