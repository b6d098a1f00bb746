"""Resolve a config into a plan that is ready to play. This loads no weights and writes nothing."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgg_local.config.compose import Job
from pgg_local.config.identity import fingerprint
from pgg_local.config.schema import Config, Model, seat_key
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.files.checkpoint import open_checkpoint
from pgg_local.engines.pool import EngineSpec
from pgg_local.errors import UserError
from pgg_local.play import design, preflight
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from pgg_local.store import manifest
from pgg_local.store.folder import RunFolder

log = logging.getLogger(__name__)

# Known only once the model's files have been read.
_RESOLVED_LATER = ("revision", "chat_template", "reasoning_tokens")


@dataclass(frozen=True)
class Plan:
    """A run with everything decided: its config has the revisions, chat templates and reasoning budget filled in."""

    config: Config
    folder: Path
    fingerprint: str
    cells: Mapping[Cell, int]
    #: The engine that each seat needs, by seat. Scripted seats have none.
    specs: Mapping[int, EngineSpec]

    @property
    def seats(self) -> list[Model]:
        return self.config.seats

    def open(self) -> RunFolder:
        """What the folder holds of this plan's games so far. The folder need not exist."""
        return RunFolder(self.folder, self.config, self.cells, self.fingerprint)


def make_plan(
    config: Config, *, cells: Mapping[Cell, int] | None = None, here: bool = False, in_sweep: bool = False
) -> Plan:
    """Resolve `config`, and check all that can be checked without the weights.

    `cells` replaces the product of the config's lists. With `here`, this machine must be able to run the models.
    With `in_sweep`, `out` is the folder that holds the runs.
    """
    cells = cells or design.cells(config)
    preflight.check_prompts(Prompts(config))
    asked, folder, mark = _locate(config, in_sweep)
    seats, budget = asked.seats, config.reasoning_tokens
    if stored := manifest.read_to_extend(folder):
        manifest.refuse_if_different(folder, stored.config, asked, _RESOLVED_LATER)
        # A resume keeps what the first start resolved, even if the Hub or the room in the context has changed.
        same_command = mark == stored.fingerprint
        seats = [
            model.model_copy(update={"revision": played.revision}) if same_command or not model.revision else model
            for model, played in zip(seats, stored.config.seats, strict=True)
        ]
        budget, mark = stored.config.reasoning_tokens if same_command else budget, stored.fingerprint
    if here:
        hardware.place(hardware.distinct(seats), config.engine)
    specs, budget = _engine_specs(config, seats, cells, budget)
    seats = [specs[seat].checkpoint.model if seat in specs else model for seat, model in enumerate(seats)]
    plan = Plan(config.with_seats(seats, reasoning_tokens=budget), folder, mark, cells, specs)
    if stored:
        manifest.refuse_if_different(folder, stored.config, plan.config)
    return plan


def make_plans(jobs: Sequence[Job], plan: Callable[..., Plan] = make_plan) -> list[Plan]:
    """A plan for each job of a sweep, so that all are checked before any starts."""
    return [plan(job.config, in_sweep=job.in_sweep) for job in jobs]


def preview(config: Config, *, in_sweep: bool = False) -> Plan:
    """A plan to show and not to play. A run's size is worth seeing before one has access to its models."""
    try:
        return make_plan(config, in_sweep=in_sweep)
    except hub.UnavailableError as error:
        log.warning("%s\nUntil then, tokens and memory are not counted and the prompts are not checked.", error)
    _, folder, mark = _locate(config, in_sweep)
    stored = manifest.read_to_extend(folder)
    return Plan(config, folder, stored.fingerprint if stored else mark, design.cells(config), {})


def _locate(config: Config, in_sweep: bool) -> tuple[Config, Path, str]:
    """The config with its local models hashed, its folder, and its fingerprint."""
    models = list(config.distinct_seats.values())
    hashed = [hub.with_content_hash(model) for model in models]
    asked = config.with_seats([hashed[models.index(model)] for model in config.seats])
    mark, out = fingerprint(asked), Path(config.out or "runs").absolute()
    if config.out and not in_sweep:
        return asked, out, mark
    study = f"study{config.study}" if config.study.isdigit() else config.study
    names = "-vs-".join(dict.fromkeys(model.name.rpartition("/")[2] for model in models))
    # ASCII, so that the name is the same in every locale.
    name = re.sub(r"[^a-z0-9._]+", "-", f"{study}-{names}".lower()).strip("-.")[:150]
    return asked, out / f"{name}-{mark}", mark


def _engine_specs(
    config: Config, seats: Sequence[Model], cells: Mapping[Cell, int], budget: int | None
) -> tuple[dict[int, EngineSpec], int | None]:
    """The engine of each seat that has a language model, and the reasoning budget: by default, the most that fits."""
    prompts, rounds, measured = Prompts(config), config.game.rounds, []
    for first, model in enumerate(seats):
        if not model.strategy and model not in seats[:first]:
            own, checkpoint = [seat for seat, other in enumerate(seats) if other == model], open_checkpoint(model)
            measured.append((own, checkpoint, preflight.prompt_tokens(prompts, cells, own, checkpoint.chat)))
    rooms = [preflight.largest_budget(prompt, rounds, checkpoint.context) for _, checkpoint, prompt in measured]
    if config.reasoning and not budget:
        budget = max(min([preflight.DEFAULT_BUDGET, *rooms]), preflight.MIN_BUDGET)
    specs: dict[int, EngineSpec] = {}
    for (own, checkpoint, prompt), room in zip(measured, rooms, strict=True):
        if (needed := preflight.context_needed(prompt, rounds, budget)) > checkpoint.context:
            fix = f"Set reasoning_tokens={room} or lower" if config.reasoning and room > 0 else "Lower"
            raise UserError(
                f"a game can take {needed:,} tokens, and the context of {checkpoint.model.id} holds "
                f"{checkpoint.context:,}. {fix} game.rounds."
            )
        specs |= dict.fromkeys(own, EngineSpec(checkpoint, needed))
    return specs, budget


def describe(plan: Plan) -> Iterator[str]:
    """What a user should know before the games start."""
    config, game, games = plan.config, plan.config.game, sum(plan.cells.values())
    decisions = games * game.rounds * game.players
    yield f"Study {config.study}: {len(plan.cells):,} cells, {games:,} games, {decisions:,} decisions."
    for model, group in itertools.groupby(range(game.players), plan.seats.__getitem__):
        first, *rest = group
        where = f"Seats {first} to {rest[-1]}" if rest else f"Seat {first}"
        where = "Every seat" if len(rest) + 1 == game.players else where
        yield f'{where}: {model.id}, which the name condition calls "{model.display_name}".'
    if config.study in ("1", "2") and len({model.id for model in plan.seats}) == 1:
        yield f"Both seats hold one model, so the name is true. In the paper it is false: add {seat_key(1)}=MODEL."
    if config.reasoning and plan.specs:
        yield f"Reasoning may take {config.reasoning_tokens} tokens a decision."
    if not 1 < game.multiplier < game.players:
        yield f"A multiplier of {game.multiplier:g} among {game.players} players is not a social dilemma."
    for name in {spec.checkpoint.chat.name for spec in plan.specs.values() if spec.checkpoint.chat.folds_system}:
        yield f"{name} has no system role, so the system prompt opens its first user turn."
