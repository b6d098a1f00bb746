"""What a user should know of a plan and its models before the games start."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from pgg_local.caveats import Caveat
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.schema import Config, Model
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.model_checks import batch_noise, opening_caveats
from pgg_local.engines.template_checks import template_caveats
from pgg_local.play import design, replies
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Turn, game_length
from pgg_local.play.trials import Trial
from pgg_local.store.folder import RunFolder
from pgg_local.workflows.plan import Plan

log = logging.getLogger(__name__)

T = TypeVar("T")
_Legal = range | tuple[str, ...]
# A prompt is read three times, which costs as much as about 20 decisions. So a small run has only some measured.
_DECISIONS_A_PROMPT, _MOST_PROMPTS = 1000, 64


def announce(plan: Plan) -> None:
    for line in describe(plan):
        log.info("%s", line)
    warn_of_templates(plan)


def describe(plan: Plan) -> Iterator[str]:
    config, game, games = plan.config, plan.config.game, sum(plan.cells.values())
    rounds = games * game.played_rounds
    if game.end_chance:
        rounds = sum(game_length(config, key) for key in design.games(plan.cells))
    decisions = f"{'at most ' if game.rules.definition.ends else ''}{rounds * design.decisions_a_round(config):,}"
    yield f"Study {config.study}: {len(plan.cells):,} cells, {games:,} games, {decisions} decisions."
    if not isinstance(game, PublicGoodsSettings):
        yield from _describe_game(plan)
    if len(game.stages) > 1:
        yield f"Each round has the stages {', '.join(game.stages)}."
    yield from _describe_exactness(config)
    if config.precision and not config.exact_games:
        yield f"That is the cap: a pairing and wording stops once its 95% intervals are within ±{config.precision:g}."
    yield from _describe_seats(plan.seats)
    unused = sorted({field for model in plan.seats for field in model.rules} - game.rules.questions.keys())
    if unused:
        yield f"The rules for {', '.join(unused)} are not used: this game asks for {', '.join(game.rules.questions)}."
    is_paper = isinstance(game, PublicGoodsSettings) and config.study in ("1", "2")
    if is_paper and len({model.id for model in plan.seats}) == 1:
        other = config.seat_key(1)
        yield f"Both seats hold one model, so the name is true. In the paper it is false: add {other}=MODEL."
    if config.reasoning and plan.specs:
        yield f"Reasoning may take {config.reasoning_tokens} tokens a decision."
    if isinstance(game, PublicGoodsSettings) and not 1 < game.multiplier < game.players:
        yield f"A multiplier of {game.multiplier:g} among {game.players} players is not a social dilemma."
    chats = [spec.checkpoint.chat for spec in plan.specs.values()]
    for name in {chat.name for chat in chats if chat.template.folds_system}:
        yield f"{name} has no system role, so the system prompt opens its first user turn."


def _describe_exactness(config: Config) -> Iterator[str]:
    game = config.game
    if game.stop_after:
        yield f"Play stops after round {game.stop_after} of {game.rounds}, and the players are not told that it will."
    if config.exact_games:
        outcome = next(iter(game.rules.outcomes.values()))
        enough = f", and games={config.exact_games} is enough" if config.games > config.exact_games else ""
        yield f"Nothing is sampled before the first answer, so the effects on {outcome.about} are exact{enough}."
    elif game.played_rounds == 1 == config.games:
        yield "This run is not exact, since its outcome depends on what is sampled. One game a cell is too few."


def _describe_game(plan: Plan) -> Iterator[str]:
    game, rules = plan.config.game, plan.config.game.rules
    yield f"The game is {game.name}. {rules.definition.about}".strip()
    yield f"Outcomes: {', '.join(rules.outcomes)}."
    if game.population:
        yield (
            f"A game is a population of {game.population}, which is drawn into new groups of {game.players} in each "
            "round. The seats and the pairing repeat through it."
        )
    idle = [seat for seat in range(game.players) if seat not in design.deciding_seats(rules)]
    if idle:
        yield f"Seats with no move: {', '.join(map(str, idle))}. A model that sits only there is not loaded."
    if not plan.config.exact_games and any(games % rules.word_orders for games in plan.cells.values()):
        yield f"Each order of the words is shown equally often only if games is a multiple of {rules.word_orders}."


def _describe_seats(models: Sequence[Model]) -> Iterator[str]:
    for model, group in itertools.groupby(range(len(models)), models.__getitem__):
        seats = list(group)
        if len(seats) == len(models):
            where = "Every seat"
        else:
            where = f"Seats {seats[0]} to {seats[-1]}" if len(seats) > 1 else f"Seat {seats[0]}"
        adapter = f" with the adapter {model.adapter}" if model.adapter else ""
        yield f'{where}: {model.id}{adapter}, which the name condition calls "{model.display_name}".'
        if model.steering and model.steers:
            yield f"  It is {model.steering}, from {model.steering.vector}."
        if model.thinks and model.thinking_tokens:
            yield f"  It thinks before each reply, for up to {model.thinking_tokens:,} tokens."


def warn_of_templates(plan: Plan) -> None:
    """Print the caveats that are known before any weights load."""
    caveats = list(plan.caveats)
    for spec in plan.specs.values():
        caveats += template_caveats(spec.checkpoint.chat.template, spec.checkpoint.model)
    _warn(caveats)


def caveats_at_start(run: RunFolder, models: Mapping[int, LanguageModel]) -> list[Caveat]:
    """All caveats of the loaded models, for the journal."""
    caveats = []
    for model in dict.fromkeys(models.values()):
        seats = [seat for seat in models if models[seat] is model]
        choices = _first_choices(run, next(iter(run.cells)), seats)
        if choices:
            caveats += caveats_of(model, *choices[0], run.config.seat_key(min(seats)))
    return list(dict.fromkeys(caveats))


def caveats_of(model: LanguageModel, prompt: Prompt, values: _Legal, key: str = "model") -> list[Caveat]:
    """The caveats of a loaded model. Those that come from asking it how it would answer `prompt` are printed."""
    asked = list(opening_caveats(model, prompt, values, key))
    _warn(asked)
    return [*template_caveats(model.chat.template, model.model), *model.engine.caveats, *asked]


def _warn(caveats: Iterable[Caveat]) -> None:
    for caveat in dict.fromkeys(caveats):
        log.warning("%s", caveat)


def _first_choices(run: RunFolder, cell: Cell, seats: Sequence[int]) -> list[tuple[Prompt, _Legal]]:
    """In the first stage where any of `seats` has a choice, the prompt and the legal answers of each one's first."""
    trial = Trial(0.5, 0.5, text="", reasoning="" if run.config.reasoning else None)
    for game in trial.stages(run.prompts, GameKey(*cell, 0)):
        choices = [_first_choice(turn, trial) for turn in game.turns() if turn.seat in seats]
        if any(choices):
            return list(filter(None, choices))
    return []


def _first_choice(turn: Turn, trial: Trial) -> tuple[Prompt, _Legal] | None:
    """The first field of a turn that has several legal answers, after the trial's answers to those before it."""
    answered: dict[str, object] = {}
    for field in turn.fields:
        if len(field.values) > 1:
            opening = replies.opening(trial.reasoning, field.key, answered)
            return Prompt(turn.messages, opening, replies.closing(field, turn.fields)), field.values
        answered[field.key] = trial.answer(turn.round, turn.seat, field)
    return None


def first_move_noise(run: RunFolder, models: Mapping[int, LanguageModel], decisions: int) -> dict[LanguageModel, float]:
    """Each model's batch noise, in its first answer's expected value, where its engine can tell."""
    by_model = {}
    most = min(max(decisions // _DECISIONS_A_PROMPT, 1), _MOST_PROMPTS)
    cells = _spread(list(run.cells), _MOST_PROMPTS)
    for model in dict.fromkeys(models.values()):
        seats = [seat for seat in models if models[seat] is model]
        choices = dict(choice for cell in cells for choice in _first_choices(run, cell, seats))
        if not choices:
            continue
        first, legal = next(iter(choices.items()))
        alike = [prompt for prompt in choices if choices[prompt] == legal and prompt[1:] == first[1:]]
        noise = batch_noise(model, _spread(alike, most), legal, run.config.temperature)
        if noise is not None:
            by_model[model] = noise
    return by_model


def _spread(items: list[T], most: int) -> list[T]:
    """At most so many of `items`, from all parts of the list."""
    return items if len(items) <= most else [items[number * len(items) // most] for number in range(most)]
