"""From a config to a run that is ready to play. This loads no weights and writes nothing."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pgg_local.config.identity import fingerprint
from pgg_local.config.schema import Config, Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.files.checkpoint import Checkpoint, open_checkpoint
from pgg_local.engines.pool import Need
from pgg_local.errors import UserError
from pgg_local.play import design, preflight
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Scripts
from pgg_local.store import manifest
from pgg_local.store.manifest import Imported, Manifest

log = logging.getLogger(__name__)

# Known only once the model's files have been read.
_RESOLVED_LATER = ("revision", "chat_template", "reasoning_tokens")
# What SLURM and Windows leave in a folder that is otherwise new.
_HARMLESS = ("logs", "desktop.ini", "Thumbs.db")


@dataclass(frozen=True)
class Run:
    #: With its revisions, chat templates and reasoning budget filled in.
    config: Config
    folder: Path
    fingerprint: str
    cells: Mapping[Cell, int]
    #: For `model` and `opponent`, unless scripted.
    needs: Mapping[str, Need]


def prepare(
    config: Config, *, cells: Mapping[Cell, int] | None = None, here: bool = False, in_sweep: bool = False
) -> Run:
    """Check all that can be checked.

    `cells` replaces the product of the config's lists. With `here`, this machine must be able to run the models.
    In a sweep, `out` is the folder that holds the runs.
    """
    scripts, cells = Scripts(config), cells or design.cells(config)
    preflight.check_prompts(scripts)
    config = _with_models(config, {role: hashed(model) for role, model in config.roles.items()})
    mark = fingerprint(config)
    folder = _folder(config, mark, in_sweep)
    if stored := _stored(folder):
        manifest.refuse_if_different(folder, stored.config, config, _RESOLVED_LATER)
        config = _adopt(config, stored, mark == stored.fingerprint)
    if here:
        hardware.place(hardware.distinct(list(config.roles.values())), config.engine)
    checkpoints = _checkpoints(config)
    config = _with_models(config, {role: checkpoint.model for role, checkpoint in checkpoints.items()})
    prompts = {role: preflight.prompt_tokens(scripts, cells, role, each) for role, each in checkpoints.items()}
    if config.reasoning and not config.reasoning_tokens:
        config = config.model_copy(update={"reasoning_tokens": _budget(config, checkpoints, prompts)})
    needs = {role: _need(config, checkpoints[role], prompts[role]) for role in checkpoints}
    if stored:
        manifest.refuse_if_different(folder, stored.config, config)
    return Run(config, folder, stored.fingerprint if stored else mark, cells, needs)


def preview(config: Config, *, in_sweep: bool = False) -> Run:
    """A run to show, not to play. Its size is worth seeing before one has access to its models."""
    try:
        return prepare(config, in_sweep=in_sweep)
    except hub.UnavailableError as error:
        log.warning("%s\nUntil then, tokens and memory are not counted and the prompts are not checked.", error)
    mark = fingerprint(_with_models(config, {role: hashed(model) for role, model in config.roles.items()}))
    folder = _folder(config, mark, in_sweep)
    stored = _stored(folder)
    return Run(config, folder, stored.fingerprint if stored else mark, design.cells(config), {})


def _folder(config: Config, mark: str, in_sweep: bool) -> Path:
    out = Path(config.out or "runs").absolute()
    return out / _folder_name(config, mark) if in_sweep or not config.out else out


def _with_models(config: Config, models: Mapping[str, Model]) -> Config:
    return config.model_copy(update=models)


def hashed(model: Model) -> Model:
    """A local model with its revision filled in."""
    if not model.is_local:
        return model
    found = hub.content_hash(Path(model.id))
    if model.revision and model.revision != found:
        raise UserError(f"{model.id} does not hold revision {model.revision}. A folder's revision is its content.")
    return model.model_copy(update={"revision": found})


def _folder_name(config: Config, mark: str) -> str:
    models = dict.fromkeys(model.name.rpartition("/")[2] for model in config.roles.values())
    words = [f"study{config.study}" if config.study.isdigit() else config.study, "-vs-".join(models)]
    # ASCII, so that the name is the same in every locale.
    return f"{re.sub(r'[^a-z0-9._]+', '-', '-'.join(words).lower()).strip('-.')[:150]}-{mark}"


def _stored(folder: Path) -> Manifest | None:
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{blocker} is a file, not a folder. Choose another out=.")
    # Listed first: another shard may be creating the run right now, and run.json is the first thing that it writes.
    others = [path for path in folder.glob("[!.]*") if path.name not in _HARMLESS]
    if manifest.exists(folder):
        stored = manifest.read(folder)
        if isinstance(stored, Imported):
            raise UserError(f"{folder} holds imported games. Choose another out=.")
        if edit := manifest.edit(folder, stored.config):
            raise UserError(
                f"{folder / manifest.NAME} was edited, and differs from requests/: {edit}. "
                "Undo that, and play another experiment in another out=."
            )
        return stored
    if others:
        raise UserError(f"{folder} holds {others[0].name} but is not a run folder. Choose a new or empty out=.")
    return None


def _adopt(config: Config, stored: Manifest, same_command: bool) -> Config:
    """A resume keeps what the first start resolved, even if the Hub or the room in the context has moved on."""
    revisions = {
        role: model.model_copy(update={"revision": stored.config.roles[role].revision})
        for role, model in config.roles.items()
        if same_command or not model.revision
    }
    budget = {"reasoning_tokens": stored.config.reasoning_tokens} if same_command else {}
    return _with_models(config, revisions).model_copy(update=budget)


def _checkpoints(config: Config) -> dict[str, Checkpoint]:
    found = {} if config.model.strategy else {"model": open_checkpoint(config.model)}
    if not config.opponent.strategy:
        found["opponent"] = found["model"] if config.opponent == config.model else open_checkpoint(config.opponent)
    return found


def _budget(config: Config, checkpoints: Mapping[str, Checkpoint], prompts: Mapping[str, int]) -> int:
    room = [preflight.largest_budget(prompts[role], config.game.rounds, checkpoints[role].context) for role in prompts]
    return max(min([preflight.DEFAULT_BUDGET, *room]), preflight.MIN_BUDGET)


def _need(config: Config, checkpoint: Checkpoint, prompt: int) -> Need:
    needed = preflight.context_needed(prompt, config.game.rounds, config.reasoning_tokens)
    if needed > checkpoint.context:
        room = preflight.largest_budget(prompt, config.game.rounds, checkpoint.context)
        fix = f"Set reasoning_tokens={room} or lower" if config.reasoning and room > 0 else "Lower"
        raise UserError(
            f"a game can take {needed:,} tokens, and the context of {checkpoint.model.id} holds "
            f"{checkpoint.context:,}. {fix} game.rounds."
        )
    return Need(checkpoint, needed)


def describe(run: Run) -> list[str]:
    """What a user should know before the games start."""
    config, game = run.config, run.config.game
    games = sum(run.cells.values())
    found = [
        f"Study {config.study}: {len(run.cells):,} cells, {games:,} games, "
        f"{games * game.rounds * game.players:,} decisions."
    ]
    others = "Seat 1" if game.players == 2 else f"Seats 1 to {game.players - 1}"
    seats = (
        {"Every seat": config.model}
        if config.model == config.opponent
        else {"Seat 0": config.model, others: config.opponent}
    )
    found += [
        f'{where}: {model.id}, which the name condition calls "{model.display_name}".' for where, model in seats.items()
    ]
    if config.study in ("1", "2") and config.model.id == config.opponent.id:
        found.append("Both seats hold one model, so the name is true. In the paper it is false: add opponent=MODEL.")
    if config.reasoning and run.needs:
        found.append(f"Reasoning may take {config.reasoning_tokens} tokens a decision.")
    if not 1 < game.multiplier < game.players:
        found.append(f"A multiplier of {game.multiplier:g} among {game.players} players is not a social dilemma.")
    for name in {need.checkpoint.chat.name for need in run.needs.values() if need.checkpoint.chat.folds_system}:
        found.append(f"{name} has no system role, so the system prompt opens its first user turn.")
    return found
