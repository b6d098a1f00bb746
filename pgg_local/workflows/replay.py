"""Check a run folder against itself, with no model: every prompt, every move and every row of its table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.config.schema import Config
from pgg_local.engines.messages import digest
from pgg_local.play import draws
from pgg_local.play.design import GameKey
from pgg_local.play.game import Table
from pgg_local.play.players import ScriptedPlayer, Turn
from pgg_local.play.prompts import Scripts
from pgg_local.play.replies import Move
from pgg_local.store import manifest, progress, tables
from pgg_local.store.columns import DECISIONS, GAME_COLUMNS
from pgg_local.store.journal import Journal

_ROW_KEY = [*GAME_COLUMNS, "round", "seat"]
# A folder may be renamed.
_COMPARED = [name for name in DECISIONS.names if name != "run"]


@dataclass
class Replay:
    games: int = 0
    decisions: int = 0
    mismatches: list[str] = field(default_factory=list)
    #: What a reader should know, though nothing is wrong with the result.
    notes: list[str] = field(default_factory=list)


def replay(folder: Path) -> Replay:
    run, found = manifest.read_played(folder), Replay()
    config, scripts = run.config, Scripts(run.config)
    try:
        journal = Journal(folder, run.fingerprint)
    except (LookupError, TypeError, ValueError, OverflowError):
        return Replay(mismatches=["the journal holds a line with a sound hash that pgg_local did not write"])
    missing = progress.missing_games(journal, run.cells, config.game.rounds)
    damage = [*journal.damage, *[f"{journal.orphans:,} lines follow a line that is missing"] * bool(journal.orphans)]
    if missing:
        found.mismatches += damage
        found.notes.append(f"{missing:,} of {sum(run.cells.values()):,} games are not finished.")
    else:
        found.notes += [f"{message}, but every game is whole without that." for message in damage]
    # What leaves no trace in a prompt, such as the temperature, is still in the requests.
    if edit := manifest.edit(folder, config):
        found.mismatches.append(f"run.json differs from requests/: {edit}")
    for key in sorted(journal):
        found.games += 1
        found.decisions += journal.length(key) * config.game.players
        if key.game >= run.cells.get(key.cell, 0):
            found.mismatches.append(f"the journal holds {key}, which run.json does not plan")
        elif problem := _check_game(scripts, journal, key):
            found.mismatches.append(problem)
    if config.decoding == "sample" and not all(model.strategy for model in config.seats):
        found.notes.append("Under decoding=sample a model's move has no stored distribution to be drawn from again.")
    if not found.mismatches and (folder / "decisions.parquet").exists():
        _check_table(folder, found)
    return found


def _check_game(scripts: Scripts, journal: Journal, key: GameKey) -> str | None:
    """The first thing that is wrong with a game. All that follows it would be wrong too."""
    table = Table(scripts, key)
    try:
        for moves in journal.rounds(key):
            if table.finished or len(moves) != len(table.seats):
                return f"round {table.round} of {key} does not fit the rules"
            for seat, move in enumerate(moves):
                if problem := _check_move(scripts.config, Turn(table, seat), move):
                    return f"round {table.round} of {key}, seat {seat}: {problem}"
            table.advance(moves)
    except TypeError:
        return f"{key} holds a move that pgg_local did not write"
    return None


def _check_move(config: Config, turn: Turn, move: Move) -> str | None:
    choices = config.game.rules.contributions
    if type(move.contribution) is not int or move.contribution not in choices:
        return f"a contribution of {move.contribution!r} is not legal"
    if move.prompt != digest(turn.messages()):
        return "the prompt that was sent does not follow from the config and the rounds before"
    if strategy := config.seats[turn.seat].strategy:
        (due,) = ScriptedPlayer(config, strategy).decide([turn])
        if due.contribution != move.contribution:
            return f"the contribution is {move.contribution}, and {strategy} gives {due.contribution}"
        return None if due == move else f"the record is not that of {strategy}"
    if (move.reasoning is not None) != config.reasoning:
        return f"the move does not fit reasoning={str(config.reasoning).lower()}"
    if config.decoding == "sample":
        return None
    chances = move.probabilities or ()
    if len(chances) != len(choices) or min(chances) < 0 or not math.isclose(sum(chances), 1, abs_tol=1e-6):
        return "the probabilities are not a distribution over the legal contributions"
    drawn = draws.inverse_cdf(chances, turn.uniform(config))
    if drawn != move.contribution:
        return f"the contribution is {move.contribution}, and its distribution and the seed give {drawn}"
    return None


def _rows(table: pa.Table) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    for batch in table.to_batches(10_000):
        for row in batch.to_pylist():
            yield tuple(row[name] for name in _ROW_KEY), row


def _check_table(folder: Path, found: Replay) -> None:
    path, rebuild = folder / "decisions.parquet", "`report` rebuilds it"
    derived = tables.read_table(folder).select(_COMPARED)
    try:
        with path.open("rb") as file:
            stored = pq.ParquetFile(file).read().select(_COMPARED).cast(derived.schema)
    except (pa.ArrowException, KeyError, OSError):
        found.mismatches.append(f"decisions.parquet is damaged or lacks a column; {rebuild}")
        return
    if stored.equals(derived):
        return
    due = {key: at for at, (key, _) in enumerate(_rows(derived.select(_ROW_KEY)))}
    places = [due.pop(key, None) for key, _ in _rows(stored.select(_ROW_KEY))]
    matched = derived.take(pa.array(places, pa.int64()))
    for place, (key, row), (_, truth) in zip(places, _rows(stored), _rows(matched), strict=True):
        if row != truth:
            name = next(name for name in _COMPARED if row[name] != truth[name])
            problem = f"{name} is {row[name]!r:.40}, and the journal gives {truth[name]!r:.40}"
            where = f"decisions.parquet, round {key[4]} of {GameKey(*key[:4])}, seat {key[5]}"
            found.mismatches.append(f"{where}: {'the journal has no such row' if place is None else problem}")
    if due:
        # A table that was written before the last games were played is merely behind.
        behind = path.stat().st_mtime < max(file.stat().st_mtime for file in (folder / "journal").iterdir())
        message = f"decisions.parquet lacks {len(due):,} of the journal's decisions; {rebuild}"
        (found.notes if behind else found.mismatches).append(message + "." * behind)
