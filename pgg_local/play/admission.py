"""How many games may be in flight: as many as the engines' caches will hold, by the lengths seen so far.

A game that does not fit costs recomputation, and never a failure. Nothing here depends on time, so an engine whose
batches do not depend on it either always gives the same games.
"""

import math
from collections import Counter
from collections.abc import Sequence

from pgg_local.play.game import Game

# The part of a cache that forecasts may fill. The rest holds what ended games leave behind, until it is the oldest.
_FILL = 0.85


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
        games, tokens, growth, peak = 0, 0, self._trend()[2], 0.0
        for left in sorted(+self._games, reverse=True):
            games, tokens = games + self._games[left], tokens + self._tokens[left]
            peak = max(peak, tokens + games * growth * left)
        self.leave(game)
        has_slots = games * len(self.seats) <= self.slots
        return has_slots and (games * self.worst <= self.capacity or peak <= _FILL * self.capacity)
