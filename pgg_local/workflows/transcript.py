"""What a seat was sent, rebuilt from the journal."""

from pgg_local.engines.messages import Message, digest
from pgg_local.errors import RunError, UserError
from pgg_local.play.design import GameKey
from pgg_local.play.game import Table
from pgg_local.play.prompts import Scripts
from pgg_local.store.journal import Journal
from pgg_local.store.manifest import Manifest


def transcript(
    manifest: Manifest, journal: Journal, key: GameKey, seat: int, round: int | None = None
) -> tuple[Message, ...]:
    """The messages for `round`, by default the last that was played. They are checked against the stored hash."""
    rounds, players = journal.rounds(key), manifest.config.game.players
    if not rounds:
        raise UserError(f"{key} has not been played. Games count from 0, and `status` shows which are done.")
    if not 0 <= seat < players:
        raise UserError(f"there is no seat {seat}. Choose from 0 to {players - 1}.")
    round = len(rounds) if round is None else round
    if not 1 <= round <= len(rounds):
        raise UserError(f"{key} has no round {round}. Choose from 1 to {len(rounds)}.")
    messages = Table(Scripts(manifest.config), key, rounds[: round - 1]).seats[seat].messages()
    if digest(messages) != rounds[round - 1][seat].prompt:
        raise RunError(f"the templates in run.json do not give the prompt that was sent in round {round} of {key}")
    return messages
