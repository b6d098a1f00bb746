"""Plan from the config that a run folder holds."""

from collections.abc import Sequence
from pathlib import Path

from pgg_local.config.complete import amend
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.store import manifest
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.run import register

#: The keys whose change `run.json` must record.
REQUESTED = ("conditions", "pairings", "wordings", "games", "contrasts", "smallest_effect")


def amended(config: Config, keys: Sequence[str], folder: Path, uneven: bool) -> tuple[Config, bool]:
    """The config to play in `folder`, and whether the keys ask for something new."""
    changed = amend(config, keys)
    if changed.out:
        raise UserError("out= has no place here, since the command names its folder. Leave it out.")
    new = [key for key in REQUESTED if getattr(changed, key) != getattr(config, key)]
    if uneven and new and design.cells(changed) == design.cells(config):
        raise UserError(
            f"the cells of this run differ in size, and {new[0]}= here would fill them all. "
            "Add it to the command that played them."
        )
    return changed.model_copy(update={"out": str(folder)}), bool(new)


def plan_resume(folder: Path, keys: Sequence[str] = (), request: str | None = None) -> Plan:
    """The plan for all games of `folder`, or those of one request. Keys such as `engine` hold for this start alone."""
    stored = manifest.read_played(folder)
    asked = manifest.read_request(folder, request) if request else stored.config
    config, new = amended(asked, keys, folder, not request and stored.cells != design.cells(asked))
    plan = make_plan(config, cells=None if new or request else stored.cells)
    return register(plan) if new else plan
