"""Play many games at once. Each moves on as soon as its own players have answered."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context

from pgg_local.engines.model import TOKEN_COUNT, TokenCount
from pgg_local.play.admission import Cache
from pgg_local.play.game import NOT_ASKED, Game
from pgg_local.play.players import Player

Record = Callable[[Game], None]


async def play_game(game: Game, players: Sequence[Player], record: Record, caches: Sequence[Cache] = ()) -> None:
    """Play a game to its end, with a player for each role. After every round, `record` and `caches` are told of it."""
    counts, contexts = [TokenCount() for _ in game.seats], [copy_context() for _ in game.seats]
    for context, count in zip(contexts, counts, strict=True):
        context.run(TOKEN_COUNT.set, count)
    while not game.finished:
        for _ in game.rules.stages:
            asked = {
                turn.seat: asyncio.create_task(players[turn.role].decide(turn), context=contexts[turn.seat])
                for turn in game.turns()
            }
            decided = dict(zip(asked, await asyncio.gather(*asked.values()), strict=True))
            game.apply([decided.get(seat, NOT_ASKED) for seat in game.seats])
        record(game)
        for cache in caches:
            cache.end_round(game, sum(counts[seat].reset() for seat in cache.seats))


async def play_games(
    games: Iterator[Game], players: Sequence[Player], record: Record, in_flight: int, caches: Sequence[Cache] = ()
) -> None:
    """Play `games` in order: as many at a time as fit `caches`, up to `in_flight`. The first fault stops them all."""
    flying = _InFlight()
    tasks = flying.tasks

    def end_round(game: Game) -> None:
        record(game)
        flying.changed.set()

    try:
        for game in games:
            while tasks and (len(tasks) == in_flight or not all(cache.has_room(game) for cache in caches)):
                await flying.change()
            for cache in caches:
                cache.enter(game)
            task = asyncio.create_task(play_game(game, players, end_round, caches))
            tasks.add(task)
            task.add_done_callback(flying.end_game)
        while tasks:
            await flying.change()
    finally:
        for task in tasks:
            task.cancel()


class _InFlight:
    """The games in flight, each a task of its own."""

    def __init__(self) -> None:
        self.tasks, self.changed = set[asyncio.Task[None]](), asyncio.Event()
        self._fault: BaseException | None = None

    def end_game(self, task: asyncio.Task[None]) -> None:
        self.tasks.remove(task)
        fault = None if task.cancelled() else task.exception()
        self._fault = self._fault or fault
        self.changed.set()

    async def change(self) -> None:
        """Wait until a round or a game ends, and raise the first fault of any game."""
        # This wakes after the games under way have asked, so that the engine's cache keeps their prompts.
        self.changed.clear()
        await self.changed.wait()
        if self._fault:
            raise self._fault
