"""Runs that load the same models, and so can share one job and one load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pgg_local.cluster import resources
from pgg_local.cluster.jobs import Run
from pgg_local.cluster.servers import served
from pgg_local.config.schema import Model
from pgg_local.errors import UserError
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.plan import Plan


def _servers(plan: Plan) -> list[list[Model]]:
    return resources.by_node(plan.seats, plan.config.slurm)


def _lineup(run: Run) -> object:
    """What runs must agree on to share a job. Those that load nothing are better played side by side."""
    config = run.plan.config
    if not (models := resources.loaded(config.seats)):
        return run.name
    return models, run.nodes, config.engine, config.shards, config.slurm


def by_lineup(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each job. A run that a sweep lists twice is played once."""
    unique = list({run.name: run for run in runs}.values())
    lineups, groups = list(map(_lineup, unique)), dict[int, list[Run]]()
    for run, lineup in zip(unique, lineups, strict=True):
        groups.setdefault(lineups.index(lineup), []).append(run)
    return list(groups.values())


@contextmanager
def served_together(plans: Sequence[Plan]) -> Iterator[list[Plan]]:
    """`plans`, which all have games left, with the addresses of one set of servers.

    The servers are started for the specs of all the plans, and so have every adapter and the longest context.
    """
    first = plans[0]
    if other := next((plan for plan in plans if _servers(plan) != _servers(first)), None):
        raise UserError(f"{other.folder} needs other servers than {first.folder}. Resume it by itself.")
    require_playable(_servers(first)[0], "vllm")
    specs = dict(enumerate(spec for plan in plans for spec in plan.specs.values()))
    with served(replace(first, specs=specs)) as all_served:
        addressed = iter(all_served.specs.values())
        yield [replace(plan, specs={seat: next(addressed) for seat in plan.specs}) for plan in plans]
