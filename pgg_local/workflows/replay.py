"""Check a run folder against itself, with no model: every prompt, every move and every row of its tables."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from pgg_local.columns import GAME_COLUMNS
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.schema import ANALYSIS_KEYS, Config
from pgg_local.errors import MixedError, UserError
from pgg_local.game.state import Field
from pgg_local.play.design import GameKey, decisions_a_round
from pgg_local.play.game import NOT_ASKED, Choice, Decision, Game, Turn
from pgg_local.play.players import ScriptedPlayer, draw
from pgg_local.store import derived, tables
from pgg_local.store.folder import RunFolder
from pgg_local.workflows.precision import with_due_games

_ROW_KEY = [*GAME_COLUMNS, "round", "seat", "stage", "field", "target"]


@dataclasses.dataclass
class Replay:
    """What a replay covered, and what it found."""

    games: int = 0
    decisions: int = 0
    mismatches: list[str] = dataclasses.field(default_factory=list)
    #: What a reader should know, though nothing is wrong with the result.
    notes: list[str] = dataclasses.field(default_factory=list)


def replay(folder: Path) -> Replay:
    try:
        run = RunFolder.open(folder)
        journal, config = run.journal, run.config
    except MixedError as error:
        return Replay(mismatches=[str(error).rstrip(".")])
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError):
        return Replay(mismatches=["the journal holds a line with a sound hash that pgg_local did not write"])
    games, due = sorted(journal), with_due_games(run)
    result = Replay(len(games), sum(map(journal.length, games)) * decisions_a_round(config))
    result.notes += filter(None, [derived.stale_notice(run)])
    damage = journal.damage + ([f"{journal.orphans:,} lines follow a line that is missing"] if journal.orphans else [])
    unfinished = len(list(due.unfinished()))
    if unfinished:
        result.mismatches += damage
        result.notes.append(f"{unfinished:,} of {sum(due.cells.values()):,} games are not finished.")
    else:  # What the damaged lines held was played again.
        result.notes += [f"{message}, but every game is whole without that." for message in damage]
    result.mismatches += filter(None, (_check_game(run, key) for key in games))
    if config.decoding == "sample" and not all(model.scripted for model in config.seats):
        result.notes.append("Under decoding=sample a model's move has no stored distribution to be drawn from again.")
    if not result.mismatches and (folder / tables.DECISIONS_FILE).exists():
        _check_table(run, tables.DECISIONS_FILE, run.decisions(), result)
        if (folder / tables.ACTIONS_FILE).exists():
            _check_table(run, tables.ACTIONS_FILE, run.actions(), result)
    return result


def _check_game(run: RunFolder, key: GameKey) -> str | None:
    """The first thing that is wrong with a game. All that follows it would be wrong too."""
    if not run.is_planned(key):
        return f"the journal holds {key}, which run.json does not plan"
    game, stages = Game(run.prompts, key), len(run.prompts.rules.stages)
    try:
        rounds = run.journal.rounds(key)
        for decisions in game.replay(rounds):
            if game.finished or len(decisions) != len(game.seats) or len(rounds[game.round - 1]) != stages:
                return f"round {game.round} of {key} does not fit the rules"
            if any(decision != NOT_ASKED and not game.is_asked(seat) for seat, decision in enumerate(decisions)):
                return f"round {game.round} of {key} has an answer by a seat that was not asked"
            for turn in game.turns():
                problem = next(_problems(run.config, turn, decisions[turn.seat]), None)
                if problem:
                    return f"round {game.round} of {key}, seat {turn.seat}: {problem}"
    except (TypeError, LookupError):
        return f"{key} holds a move that pgg_local did not write"
    return None if game.finished == run.is_finished(key) else f"{key} does not end where its rules end it"


def _problems(config: Config, turn: Turn, decision: Decision) -> Iterator[str]:
    """What is wrong with a decision. Only the first problem may be taken, since each check relies on those before."""
    model, is_named = config.seats[turn.role], len({field.name for field in turn.fields}) > 1
    asked = [(field.name if is_named else None, field.target) for field in turn.fields]
    if asked != [(choice.field, choice.target) for choice in decision.choices]:
        yield f"the answers to {turn.stage} are not those that were asked for"
    if decision.prompt != turn.digest:
        yield "the prompt that was sent does not follow from the config and the rounds before"
    script = ScriptedPlayer(config, turn.role).decision(turn) if model.scripted else None
    for place, (field, choice) in enumerate(zip(turn.fields, decision.choices, strict=True)):
        value = choice.value
        if not (type(value) is str if field.is_text else type(value) in (int, str) and value in field.values):
            yield f"a {field.name} of {value!r} is not legal"
        elif script and script.choices[place].value != value:
            yield f"the {field.name} is {value!r}, and {model.id} gives {script.choices[place].value!r}"
        elif not script and not field.is_text and config.decoding == "exact":
            yield from _draw_problems(config, turn, field, choice)
    has_texts = (decision.reasoning is not None, decision.thinking is not None)
    fits = script == decision if script else has_texts == (config.reasoning, model.thinks)
    if not fits:
        yield f"the record, with its reasoning and thinking, is not one that {model.id} gives in this run"


def _draw_problems(config: Config, turn: Turn, field: Field, choice: Choice) -> Iterator[str]:
    chances = choice.probabilities or ()
    if len(chances) != len(field.values) or min(chances) < 0 or not math.isclose(sum(chances), 1, abs_tol=1e-6):
        yield f"the probabilities of the {field.name} are not a distribution over its legal answers"
    drawn = draw(config, turn, field, chances)
    if drawn != choice.value:
        yield f"the {field.name} is {choice.value!r}, and its distribution and the seed give {drawn!r}"


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(10_000) for row in batch.to_pylist())


def _check_table(run: RunFolder, file: str, rebuilt: pa.Table, result: Replay) -> None:
    """Compare a stored table with the journal's, row by row. Their order does not count."""
    # A folder may be renamed, its analysis settings change, and its games end, some of them early.
    changing = ["run", "finished", *ANALYSIS_KEYS]
    is_behind = derived.table_is_behind(run)
    if is_behind and run.config.game.rules.definition.ends:
        changing.append("length")
    is_papers = file == tables.DECISIONS_FILE and isinstance(run.config.game, PublicGoodsSettings)
    try:
        stored = tables.read_parquet(run.path / file)
        too_new = set(tables.NEW_IN_FORMAT_2 if is_papers else ["word_orders"]).difference(stored.column_names)
        compared = [name for name in rebuilt.column_names if name not in (*changing, *too_new)]
        rebuilt = rebuilt.select(compared)
        stored = stored.select(compared).cast(rebuilt.schema)
    except (pa.ArrowException, KeyError, OSError):
        result.mismatches.append(f"{file} is damaged or lacks a column; `report` rebuilds it")
        return
    if stored.equals(rebuilt):
        return
    key = [name for name in _ROW_KEY if name in compared]
    unmatched = {tuple(row.values()): place for place, row in enumerate(_rows(rebuilt.select(key)))}
    places = [unmatched.pop(tuple(row.values()), None) for row in _rows(stored.select(key))]
    for place, row, truth in zip(places, _rows(stored), _rows(rebuilt.take(pa.array(places, pa.int64()))), strict=True):
        if row != truth:
            name = next(name for name in compared if row[name] != truth[name])
            problem = f"{name} is {row[name]!r:.40}, and the journal gives {truth[name]!r:.40}"
            where = f"round {row['round']} of {GameKey(*(row[name] for name in GAME_COLUMNS))}, seat {row['seat']}"
            result.mismatches.append(
                f"{file} in {where}: {'the journal has no such row' if place is None else problem}"
            )
    if unmatched:  # That is no fault if it was written before the last games were played.
        message = f"{file} lacks {len(unmatched):,} of the journal's rows; `report` rebuilds it"
        if is_behind:
            result.notes.append(f"{message}.")
        else:
            result.mismatches.append(message)
