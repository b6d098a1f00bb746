"""Play many games at once. Each moves on as soon as its own players have answered."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from pgg_local.play.game import Game
from pgg_local.play.players import Player


async def play_game(game: Game, players: Sequence[Player], record: Callable[[Game], None]) -> None:
    """Play a game to its end, with a player for each seat. `record` is called after every round."""
    while not game.finished:
        for _ in game.stages:
            turns = zip(players, game.turns(), strict=True)
            game.apply(await asyncio.gather(*(player.decide(turn) for player, turn in turns)))
        record(game)


async def play_games(
    games: Iterator[Game], players: Sequence[Player], record: Callable[[Game], None], in_flight: int
) -> None:
    """Play `games` in order, `in_flight` of them at a time. The first fault stops them all."""

    async def play_in_turn() -> None:
        for game in games:
            await play_game(game, players, record)
            await asyncio.sleep(0)  # The games under way ask first, so that the engine's cache keeps their prompts.

    await asyncio.gather(*(play_in_turn() for _ in range(in_flight)))
