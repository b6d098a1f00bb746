"""What must hold of the prompts and of the scripted players before any weights are loaded."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pgg_local.caveats import Caveat
from pgg_local.config.choices import is_builtin
from pgg_local.config.game import FileGameSettings, PublicGoodsSettings
from pgg_local.config.parts import in_use
from pgg_local.config.schema import Config
from pgg_local.config.wording import Wording
from pgg_local.engines.messages import Message
from pgg_local.errors import UserError
from pgg_local.game.definition import names_read
from pgg_local.play import trials
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game
from pgg_local.play.players import ScriptedPlayer
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.play.rendering import variables
from pgg_local.play.trials import Trial

# As Python's format strings and Hydra write a variable. To Jinja it is plain text.
_SINGLE_BRACES = re.compile(
    r"(?<!\{)\{ ?(name|label|disposition|players|others|rounds?|endowment|multiplier|answer_format"
    r"|contribution|pool|gain|total) ?\}(?!\})"
)
# A label that depends on the game's number is tried in this many games.
_GAMES_LABELLED = 500


def check_prompts(prompts: Prompts) -> list[Caveat]:
    """Refuse a template that fails, and cells that differ in name only. Returns what is legal but doubtful."""
    config, caveats = prompts.config, list(_unfilled(prompts.config))
    for name in config.templates:
        caveats += [Caveat("Untold rule", f"wording {name} {problem}") for problem in _untold(config, name)]
    _try_other_wordings(config)
    letters = dict.fromkeys("".join(config.pairings))
    for wording in config.wordings:
        cells = [Cell(name, letter * config.game.players, wording) for letter in letters for name in config.conditions]
        if isinstance(config.game, FileGameSettings):
            _try_rules(prompts, cells[0])
        _refuse_twins(prompts, cells)
        if not _shows_payoffs(prompts, cells[0]):
            text = (
                f"wording {wording} never shows the real payoffs: no prompt depends on the multiplier or on a gain. "
                "The tables pay by the game's rules, whatever the wording states. Use {{ multiplier }} or {{ gain }}."
            )
            caveats.append(Caveat("Payoffs never shown", text))
    return caveats


def _unfilled(config: Config) -> Iterator[Caveat]:
    """Legal templates that most likely do not say what their author meant."""
    texts = {f"labels.{name}": config.labels[name] for name in config.conditions}
    texts |= {f"wording {name}": wording.model_dump_json() for name, wording in config.templates.items()}
    for where, text in texts.items():
        if braces := _SINGLE_BRACES.search(text):
            advice = f"For its value, write {{{{ {braces[1]} }}}}."
            yield Caveat("Unfilled variable", f"{where} sends {braces[0]} as it stands. {advice}")


def _untold(config: Config, name: str) -> Iterator[str]:
    """Where a wording may state other rules than those that are played, as the rest of a sentence that names it."""
    game, rules, wording = config.game, config.game.rules, config.templates[name]
    played = rules.definition
    shown = list(filter(wording.reads, played.flat_parameters()))
    deciding: list[object] = [played.state, played.ends]
    for stage in rules.stages.values():
        limits = [(question.lowest, question.highest) for question in (stage.draw | stage.ask).values()]
        deciding += [stage.who, stage.let, stage.pay, limits]
    untold = played.with_sources(names_read(deciding)) - played.with_sources(shown)
    for parameter in sorted(untold.intersection(game.changed_parameters)):
        yield f"has no {{{{ {parameter} }}}}, so the players are not told of game.{parameter}."
    if not isinstance(game, FileGameSettings):
        return
    for parameter in shown:
        if parameter in rules.varying_by_seat and not re.search(rf"\w\.{parameter}\b", str(wording.texts())):
            yield (
                f"shows each player only its own {parameter}, and never says that the others' differ. If it says that "
                f"all have the same, that is false. Use a wording that lists `other.{parameter}` for `other_players`."
            )
        if parameter in rules.varying_by_round and not wording.reads(parameter, "question", "result"):
            yield f"shows only the {parameter} of round 1, and never says that it changes. Show it in the question."
    yield from _untold_changes(game, name, config.wording_files.get(name, wording), wording)


def _untold_changes(game: FileGameSettings, name: str, whole: Wording, played: Wording) -> Iterator[str]:
    """Other stages, players or rules than those for which the system prompt was written."""
    usual = game.definition
    for stage in sorted(set(game.stages) ^ set(usual.round)):
        key = whole.stage_part(stage, "rules")
        # The public goods wordings tell of their stages in a system prompt that was written to hold them.
        if key not in whole.texts() or not (key.startswith("stages.") or played.reads("stage_rules", "system")):
            yield (
                f"was written for a round of {', '.join(usual.round)}, and may state false rules "
                f"{'with' if stage in game.stages else 'without'} the stage {stage}. Check the prompt with `plan`."
            )
    if game.players != usual.players and not played.reads("(players|others|other_players)", "system", "rules"):
        yield f"has no {{{{ players }}}}, and was written for {usual.players} players, not {game.players}."
    if name in game.untold_rules:
        change = f"{game.untold_rules[name]} changes the rules"
        yield f"keeps the text of the game that {game.name} builds on, though {change}. Give it a `system` of its own."


def _sent(prompts: Prompts, key: GameKey, trial: Trial, rounds: int | None = None) -> Iterator[Message]:
    """All that is sent in a trial game. Of seats that are of one kind and answer alike, one stands for all."""
    seats = list(range(prompts.rules.players))
    if trial.first == trial.rest and trial.seed is None:
        seats = list({prompts.kind(key.cell, seat, key.game): seat for seat in seats}.values())
    for game in trial.stages(prompts, key, rounds):
        for seat in filter(game.is_asked, seats):
            messages = game.turn(seat).messages
            yield from (messages[0], messages[-1])


def _differ(first: Iterable[Message], second: Iterable[Message]) -> bool:
    return any(ours != theirs for ours, theirs in itertools.zip_longest(first, second))


def _refuse_twins(prompts: Prompts, cells: list[Cell]) -> None:
    """Refuse two cells that no game and no way to play tells apart. Their effect would be 0 by construction."""
    games = max((trials.tried_games(prompts, cell) for cell in cells), key=len)
    tried = [(game, Trial(0, 1)) for game in games] + [(0, Trial(1, 0))]
    tried += [(0, Trial(tenths / 10, rest)) for tenths in range(11) for rest in {0, tenths / 10}]
    by_prompts: dict[object, list[Cell]] = {}
    for cell in cells:
        sent = [*_sent(prompts, GameKey(*cell, 0), trials.LOWEST), *_sent(prompts, GameKey(*cell, 0), trials.HIGHEST)]
        for game in games[1:]:
            sent += _sent(prompts, GameKey(*cell, game), trials.LOWEST, rounds=2)
        alike = by_prompts.setdefault(tuple(sent), [])
        for twin in alike:
            if not any(
                _differ(_sent(prompts, GameKey(*twin, game), trial), _sent(prompts, GameKey(*cell, game), trial))
                for game, trial in tried
            ):
                raise _identical(twin, cell)
        alike.append(cell)


def _identical(twin: Cell, cell: Cell) -> UserError:
    pair, fix = f"conditions {twin.condition} and {cell.condition}", "labels, and use {{ label }} in the wording"
    if twin.condition == cell.condition:
        pair = f"dispositions {twin.pairing[0]} and {cell.pairing[0]}"
        fix = "sentences, and use {{ disposition }} in the wording. Or play without them, with pairings=N"
    return UserError(f"{pair} give identical prompts in wording {cell.wording}. Give them different {fix}.")


def _shows_payoffs(prompts: Prompts, cell: Cell) -> bool:
    """Whether a player would read anything else if the pool paid more."""
    config, key = prompts.config, GameKey(*cell, 0)
    if not isinstance(config.game, PublicGoodsSettings):
        return True
    game = config.game.model_copy(update={"multiplier": config.game.multiplier + 1})
    richer = Prompts(config.model_copy(update={"game": game}))
    try:
        return _differ(_sent(prompts, key, trials.HIGHEST), _sent(richer, key, trials.HIGHEST))
    except UserError:  # A template that fails on another multiplier does depend on it.
        return True


def _try_rules(prompts: Prompts, cell: Cell) -> None:
    """Play many trial games, in which a game file's formulas and templates show most of their mistakes."""
    scattered = trials.scattered(prompts.rules)
    for trial in (*trials.EXTREMES, *scattered):
        list(trial.stages(prompts, GameKey(*cell, 0)))
    for game, trial in enumerate((*trials.EXTREMES, *scattered[:5])):
        list(_sent(prompts, GameKey(*cell, game), trial))


def _try_other_wordings(config: Config) -> None:
    """Render the wordings of a user's game that are not played, so that a mistake in them does not wait for its day."""
    game = config.game
    if not isinstance(game, FileGameSettings) or not game.file or is_builtin(Path(game.file)):
        return
    plain = game.model_copy(update={"tell_rounds": True})
    pairing = "N" * game.players
    keys = {"game": plain, "conditions": ["no_name"], "labels": {"no_name": "another"}, "pairings": [pairing]}
    other = config.model_copy(update=keys)
    for name in sorted(config.wording_files.keys() - set(config.wordings)):
        templates = {name: in_use(other, name, config.wording_files[name])}
        prompts = Prompts(other.model_copy(update={"wordings": [name], "templates": templates}))
        for trial in (trials.LOWEST, trials.HIGHEST):
            list(_sent(prompts, GameKey("no_name", pairing, name, 0), trial))


def check_labels(prompts: Prompts, cells: Mapping[Cell, int]) -> None:
    """Refuse a label that leaves a player unnamed. `cells` has the number of games in each."""
    config = prompts.config
    # Cells that differ only in their pairing have the same labels.
    for cell in {(cell.condition, cell.wording): cell for cell in sorted(cells, key=cells.__getitem__)}.values():
        by_game = "game" in variables(config.label(cell.condition, cell.wording))
        games = range(min(cells[cell], _GAMES_LABELLED) if by_game else 1)
        for game, seat in itertools.product(games, range(config.game.players)):
            for label in itertools.chain.from_iterable(SeatPrompts(prompts, cell, seat, game).every_label()):
                if not any(char.isprintable() and not char.isspace() for char in label):
                    raise UserError(
                        f"labels.{cell.condition} is empty for seat {seat} in game {game}, so the prompt would name "
                        "nobody. Give it text in every case."
                    )


def check_scripts(prompts: Prompts, cells: Iterable[Cell]) -> None:
    """Refuse a rule that fails in a first round, as one with a mistake of syntax or spelling does."""
    config = prompts.config
    players = {seat: ScriptedPlayer(config, seat) for seat, model in enumerate(config.seats) if model.scripted}
    if not players:
        return
    for cell in cells:
        game = Game(prompts, GameKey(*cell, 0))
        for _ in prompts.rules.stages:
            # The scripts' own moves are played, since a later stage's rule may hold only for those.
            decisions = [Trial(0.1, 0.1).decision(game, seat) for seat in game.seats]
            for turn in game.turns():
                if turn.role in players:
                    decisions[turn.seat] = players[turn.role].decision(turn)
            game.apply(decisions)
