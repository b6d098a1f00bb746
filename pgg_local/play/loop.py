"""Play many games at once: as many as the engines' caches will hold, by the lengths seen so far.

Each moves on as soon as its own players have answered. A game that does not fit costs recomputation, and never a
failure. Nothing here depends on time, so an engine whose batches do not depend on it always gives the same games.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context

from pgg_local.engines.model import TOKEN_COUNT, TokenCount
from pgg_local.play.game import NOT_ASKED, Game
from pgg_local.play.players import Player

# The part of a cache that forecasts may fill. The rest holds what ended games leave behind, until it is the oldest.
_FILL = 0.85
Record = Callable[[Game], None]


class Cache:
    """One engine's cache, and a forecast of what the games in flight will ask of it.

    It serves `seats`, and holds at most `slots` conversations. A game of `rounds` takes at most `worst` tokens of it.
    """

    def __init__(self, capacity: int, seats: Sequence[int], worst: int, rounds: int, slots: float = math.inf) -> None:
        self.capacity, self.seats, self.worst, self.rounds, self.slots = capacity, seats, worst, rounds, slots
        # For each game: its rounds left, the tokens of its last round, and whether those were measured.
        self._held: dict[Game, tuple[int, int, bool]] = {}
        # By the rounds that they have left: how many games there are, and their tokens.
        self._games, self._tokens = Counter[int](), Counter[int]()
        # Totals over the first round that was measured of each game, and over all later rounds.
        self._first, self._later = Counter[str](), Counter[str]()

    def enter(self, game: Game, measured: int | None = None) -> None:
        """Count a game with the tokens that its last round took, or else with those that others took by then."""
        start, round, growth = self._trend()
        tokens = int(start + growth * (game.round - 1 - round)) if measured is None else measured
        left = game.length - game.round + 1
        self._held[game] = left, tokens, measured is not None
        self._games[left] += 1
        self._tokens[left] += tokens

    def leave(self, game: Game) -> None:
        left, tokens, _ = self._held.pop(game)
        self._games[left] -= 1
        self._tokens[left] -= tokens

    def end_round(self, game: Game, tokens: int) -> None:
        """Learn from a round in which a game took `tokens`."""
        _, before, was_measured = self._held[game]
        if was_measured:
            self._later.update(rounds=1, tokens=tokens - before)
        else:
            self._first.update(games=1, tokens=tokens, round=game.round - 1)
        self.leave(game)
        if not game.finished:
            self.enter(game, tokens)

    def _trend(self) -> tuple[float, float, float]:
        """The mean tokens of a game when it was first measured, the mean round of that, and then its tokens a round."""
        games = max(self._first["games"], 1)
        start, round = self._first["tokens"] / games, self._first["round"] / games
        # The worst case counts as one observation, so it rules until there are others.
        worst = (self.worst - start) / max(self.rounds - round, 1)
        return start, round, max((self._later["tokens"] + worst) / (self._later["rounds"] + 1), 0)

    def has_room(self, game: Game) -> bool:
        """Whether it holds one more as its games grow and end, if they keep one pace. A peak comes just as some end."""
        self.enter(game)
        _, _, growth = self._trend()
        games, tokens, peak = 0, 0, 0.0
        for left in sorted(+self._games, reverse=True):
            games, tokens = games + self._games[left], tokens + self._tokens[left]
            peak = max(peak, tokens + games * growth * left)
        self.leave(game)
        has_slots = games * len(self.seats) <= self.slots
        return has_slots and (games * self.worst <= self.capacity or peak <= _FILL * self.capacity)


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
