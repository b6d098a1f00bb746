"""Every check of one config, for the `doctor` command."""

from collections.abc import Iterator

from pgg_local.config.compose import Job
from pgg_local.engines.files import hub
from pgg_local.workflows.doctor import checks, storage
from pgg_local.workflows.doctor.diagnosis import Diagnosis
from pgg_local.workflows.plan import make_plan


def examine_job(job: Job, download: str) -> Iterator[Diagnosis]:
    """The checks that play runs, and also those that it would meet only when it loads or writes."""
    config = job.config
    yield from checks.examine(config.seats, config.engine)
    try:
        plan = make_plan(config, in_sweep=job.in_sweep)
        yield from checks.downloads(plan.seats, download)
    except hub.UnavailableError as error:
        yield Diagnosis("files", "failed", str(error))
        return
    yield storage.run_folder(plan.folder)
    for url in dict.fromkeys(model.url for model in plan.seats if model.url):
        yield Diagnosis("server", "unknown", f"{url} is checked when play starts")
