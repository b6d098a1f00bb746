"""Play from the config that a run folder holds: in that folder to resume, in another to rerun."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pgg_local.config.compose import amend
from pgg_local.config.schema import Config
from pgg_local.engines.pool import EnginePool
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.store import manifest, progress
from pgg_local.store.journal import Journal
from pgg_local.workflows.plan import Run, prepare
from pgg_local.workflows.run import play_missing, write_results

#: What `run.json` must hear of when it changes.
_ASKED = ("conditions", "pairings", "wordings", "games", "contrasts", "smallest_effect")


def _amended(config: Config, keys: Sequence[str], folder: Path, uneven: bool) -> tuple[Config, bool]:
    """The config to play in `folder`, and whether the keys ask for something new."""
    changed = amend(config, keys)
    if changed.out:
        raise UserError("out= has no place here, since the command names its folder. Leave it out.")
    new = [key for key in _ASKED if getattr(changed, key) != getattr(config, key)]
    if uneven and new and design.cells(changed) == design.cells(config):
        raise UserError(
            f"the cells of this run differ in size, and {new[0]}= here would fill them all. "
            "Add it to the command that played them."
        )
    return changed.model_copy(update={"out": str(folder)}), bool(new)


def _registered(run: Run, requests: Sequence[Config]) -> Run:
    for request in requests:
        run = replace(run, fingerprint=manifest.register(run.folder, request, run.fingerprint)[0].fingerprint)
    return run


def to_resume(folder: Path, keys: Sequence[str], request: str | None = None) -> Run:
    """All the games of `folder`, or those of one request. Keys such as `engine` hold for this start alone."""
    stored = manifest.read_played(folder)
    asked = manifest.read_request(folder, request) if request else stored.config
    config, new = _amended(asked, keys, folder, not request and stored.cells != design.cells(asked))
    run = prepare(config, cells=None if new or request else stored.cells)
    return _registered(run, [run.config] * new)


def to_rerun(folder: Path, out: Path, keys: Sequence[str]) -> Run:
    stored = manifest.read_played(folder)
    if out.resolve() == folder.resolve():
        raise UserError("--out is the run itself. Give a new folder.")
    config, new = _amended(stored.config, keys, out, stored.cells != design.cells(stored.config))
    run = prepare(config, cells=None if new else stored.cells, here=True)
    if run.cells == design.cells(config):
        return _registered(run, [run.config])
    # The folder grew unevenly, so its cells are no product of lists. Ask for them as they were asked for.
    asked = manifest.read_requests(folder)
    return _registered(run, [run.config.model_copy(update={key: getattr(one, key) for key in _ASKED}) for one in asked])


def unfinished_shards(run: Run) -> list[int]:
    journal = Journal(run.folder, run.fingerprint)
    return progress.unfinished_shards(journal, run.cells, run.config.game.rounds, run.config.shards)


def play(run: Run) -> None:
    with EnginePool() as pool:
        play_missing(run, pool, register=False)


def finish(run: Run) -> None:
    """A shard leaves the report to whoever sees that all are done."""
    if run.config.shards == 1:
        write_results(run.folder)
