"""Plan from the config that a run folder holds."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pgg_local.config import overrides
from pgg_local.config.complete import amend
from pgg_local.config.schema import ANALYSIS_KEYS, Config
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.store import manifest
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.precision import ShardGames
from pgg_local.workflows.run import register
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)

#: The keys whose change `run.json` must record.
REQUESTED = ("conditions", "pairings", "wordings", "games", "precision", *ANALYSIS_KEYS)


def amended(config: Config, keys: Sequence[str], out: Path, whole: manifest.Manifest | None) -> tuple[Config, bool]:
    """The config to play in `out`, and whether the keys ask for something new. It may stand for a `whole` folder."""
    changed = amend(config, keys)
    if changed.out:
        raise UserError("out= has no place here, since the command names its folder. Leave it out.")
    new = [key for key in REQUESTED if getattr(changed, key) != getattr(config, key)]
    if whole and new and design.cells(changed) == design.cells(config):
        has_caps = not config.precision and any(request.precision for request in manifest.asked_for(whole))
        if has_caps or whole.cells != design.cells(config):
            raise UserError(
                f"the cells of this run differ in size, and {new[0]}= here would fill them all. "
                "Add it to the command that played them."
            )
    return changed.model_copy(update={"out": str(out)}), bool(new)


def plan_resume(folder: Path, keys: Sequence[str] = (), request: str | None = None, quick: bool = False) -> Plan:
    """The plan for all games of `folder`, or those of one request. Keys such as `engine` hold for this start alone."""
    stored = manifest.read_played(folder)
    path = folder / "requests" / f"{request}.json"
    if request and not path.exists():
        raise UserError(f"{path} is missing. Restore it from a copy, or leave out --request.")
    requested = manifest.read_request(path) if request else None
    if request and not requested:
        log.warning("%s is damaged, so this plays what run.json asks for.", path)
    # A request plays its own games, and leaves the analysis settings as the folder has them now.
    asked = requested.config.model_copy(update=dict.fromkeys(ANALYSIS_KEYS)) if requested else stored.config
    config, is_new = amended(asked, keys, folder, None if requested else stored)
    if not quick:
        refuse_code_from(folder, config, keys)
    cells = design.cells(config) if requested else stored.cells
    plan = make_plan(config, cells=None if is_new else cells, quick=quick)
    stated = frozenset(overrides.parse(keys)).intersection(ANALYSIS_KEYS)
    plan = replace(plan, stated=stated, resumes=() if is_new or requested else manifest.asked_for(stored))
    lasting = {key: getattr(plan.config, key) for key in (*REQUESTED, "labels", "templates", "wording_files")}
    return register(plan, [asked.model_copy(update=lasting)] if is_new else [])


def plan_resumes(runs: Sequence[tuple[Path, str | None]], keys: Sequence[str]) -> tuple[list[Plan], list[UserError]]:
    """A plan for each folder and request, and the errors of those that have none.

    A folder that was removed while its job queued must not cost the other runs their turn.
    """
    plans, refusals = [], []
    for folder, request in runs:
        try:
            plans.append(plan_resume(folder, keys, request))
        except UserError as error:
            if len(runs) > 1:
                log.warning("%s is left out: %s", folder, error)
            refusals.append(error)
    return plans, refusals


def has_games_left(plan: Plan) -> bool:
    return any(ShardGames(plan, plan.config.shard, plan.config.shards).unfinished())
