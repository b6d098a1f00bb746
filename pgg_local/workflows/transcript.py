"""What a seat was sent, rebuilt from the journal."""

from pgg_local.config.choices import match
from pgg_local.engines.messages import Message
from pgg_local.errors import RunError, UserError, suggest
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game
from pgg_local.store.folder import RunFolder


def choose_game(run: RunFolder, game: int, **asked: str | None) -> GameKey:
    """The game that a user means. A condition, pairing or wording may be left out where the run has only one."""
    cell = []
    for kind in Cell._fields:
        name, known = asked[kind], getattr(run.config, f"{kind}s")
        if name is None and len(known) > 1:
            raise UserError(f"this run has several {kind}s. Add --{kind} with one of: {', '.join(known)}.")
        if not (found := known[0] if name is None else match(name, known)):
            raise UserError(f"this run has no {kind} {name}. {suggest(str(name), known)}")
        cell.append(found)
    return GameKey(*Cell(*cell), game)


def transcript(
    run: RunFolder, key: GameKey, seat: int, round: int | None = None, stage: str | None = None
) -> tuple[Message, ...]:
    """The messages for a stage of a round, by default the last of each. They are checked against the stored hash."""
    rounds, players = run.journal.rounds(key), run.config.game.players
    if not rounds:
        raise UserError(f"{key} has not been played. Games count from 0, and `status` shows which are done.")
    if not 0 <= seat < players:
        raise UserError(f"there is no seat {seat}. Choose from 0 to {players - 1}.")
    round = len(rounds) if round is None else round
    if not 1 <= round <= len(rounds):
        raise UserError(f"{key} has no round {round}. Choose from 1 to {len(rounds)}.")
    if (stage := stage or run.config.game.stages[-1]) not in run.config.game.stages:
        raise UserError(f"this run has no stage {stage}. {suggest(stage, run.config.game.stages)}")
    turn = Game.at(run.prompts, key, rounds[:round], stage).turn(seat)
    if turn.digest != rounds[round - 1][stage][seat].prompt:
        raise RunError(f"the templates in run.json do not give the prompt that was sent in round {round} of {key}")
    return turn.messages
