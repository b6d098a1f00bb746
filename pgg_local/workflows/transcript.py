"""What a seat was sent, rebuilt from the journal, or the moves of an imported game."""

from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from pgg_local.config.choices import match
from pgg_local.engines.messages import Message
from pgg_local.errors import RunError, UserError, suggest
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game
from pgg_local.store.folder import ImportedFolder, RunFolder

_MOVES = ["group", "belief", "contribution", "punishment_sent", "punishment_received", "gain", "total"]


def choose_game(run: RunFolder, game: int, **asked: str | None) -> GameKey:
    """The game that a user means. A condition, pairing or wording may be left out where the run has only one."""
    cell = [_chosen(kind, asked[kind], getattr(run.config, f"{kind}s")) for kind in Cell._fields]
    return GameKey(*Cell(*cell), game)


def _chosen(kind: str, name: str | None, known: Sequence[str]) -> str:
    if name is None and len(known) > 1:
        raise UserError(f"this run has more than one {kind}. Add --{kind} with one of: {', '.join(known)}.")
    chosen = known[0] if name is None else match(name, list(known))
    if not chosen:
        raise UserError(f"this run has no {kind} {name}. {suggest(str(name), known)}")
    return chosen


def _check_number(kind: str, number: int | None, first: int, last: int) -> None:
    if number is not None and not first <= number <= last:
        raise UserError(f"there is no {kind} {number}. Choose from {first} to {last}.")


def imported_moves(
    folder: ImportedFolder, game: int, seat: int, round: int | None = None, **asked: str | None
) -> list[dict[str, Any]]:
    """A seat's decisions in an imported game, up to a round, each with the `contributions` of its group.

    `asked` has the study, a model of the game, the condition, the pairing and the wording, where there are several.
    """
    table = folder.decisions()
    for kind in ("study", "lineup", *Cell._fields):
        known = sorted(pc.unique(table[kind]).to_pylist())
        chosen = _chosen_lineup(known, asked["model"]) if kind == "lineup" else _chosen(kind, asked[kind], known)
        table = table.filter(pc.field(kind) == chosen)
    rows = table.filter(pc.field("game") == game).to_pylist()
    if not rows:
        raise UserError(f"there is no game {game}. Choose from {pc.min(table['game'])} to {pc.max(table['game'])}.")
    _check_number("seat", seat, 0, rows[-1]["seat"])
    _check_number("round", round, 1, rows[-1]["round"])
    moves = []
    for own in [row for row in rows if row["seat"] == seat][:round]:
        group = [row for row in rows if (row["round"], row.get("group")) == (own["round"], own.get("group"))]
        told = {name: own[name] for name in (*_MOVES, "reasoning", "failed") if own.get(name) is not None}
        moves.append({"round": own["round"], "contributions": [row["contribution"] for row in group]} | told)
    return moves


def _chosen_lineup(lineups: Sequence[str], model: str | None) -> str:
    """The lineup in which a model plays. It may be named without its owner, and left out where there is one lineup."""
    if not model and len(lineups) == 1:
        return lineups[0]
    by_model = {name.rpartition("/")[2]: lineup for lineup in lineups for name in lineup.split(", ")}
    return by_model[_chosen("model", model.rpartition("/")[2] if model else None, sorted(by_model))]


def transcript(
    run: RunFolder, key: GameKey, seat: int, round: int | None = None, stage: str | None = None
) -> tuple[Message, ...]:
    """The messages for a stage of a round, by default the last of each. They are checked against the stored hash."""
    rounds, stages = run.journal.rounds(key), run.config.game.stages
    if not rounds:
        raise UserError(f"{key} has not been played. Games count from 0, and `status` shows which are done.")
    _check_number("seat", seat, 0, run.config.game.seat_count - 1)
    _check_number("round", round, 1, len(rounds))
    numbers = [round] if round else range(1, len(rounds) + 1)
    names = [_chosen("stage", stage, stages)] if stage else stages
    asked = [(number, name) for number in numbers for name in names if rounds[number - 1][name][seat].choices]
    if not asked:
        raise UserError(f"seat {seat} was sent nothing in that part of {key}, since it had no choice to make.")
    round, stage = asked[-1]
    turn = Game.at(run.prompts, key, rounds[:round], stage).turn(seat)
    if turn.digest != rounds[round - 1][stage][seat].prompt:
        raise RunError(f"the templates in run.json do not give the prompt that was sent in round {round} of {key}")
    return turn.messages
