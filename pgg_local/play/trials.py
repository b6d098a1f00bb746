"""Trial games, which have no players. They show a game's mistakes and its longest prompts before a model loads."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from pgg_local.game.rules import Rules
from pgg_local.game.state import Field
from pgg_local.play import draws
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Choice, Decision, Game
from pgg_local.play.prompts import Prompts

# A label that depends on the game's number is tried within its prompts in this many games.
_GAMES_TRIED = 32


class Trial(NamedTuple):
    """A way to answer every question and draw every lot."""

    #: Where the answers of seat 0 lie among the legal ones, from 0 to 1, and where those of every other seat do.
    first: float = 0
    rest: float = 0
    #: With a seed, answers are scattered instead: half of them at an extreme, and the others anywhere.
    seed: int | None = None
    #: What every text and every reasoning is.
    text: str = "..."
    reasoning: str | None = None

    def answer(self, round: int, seat: int, field: Field) -> Any:
        if field.is_text:
            return self.text
        place = self.rest if seat else self.first
        if self.seed is not None:
            chance = draws.unit(draws.derive("trial", self.seed, round, seat, field.key))
            place = min(max(2 * chance - 0.5, 0), 1)
        return field.values[max(math.ceil(place * len(field.values)) - 1, 0)]

    def decision(self, game: Game, seat: int) -> Decision:
        choices = [
            Choice(self.answer(game.round, seat, field), target=field.target, field=field.name)
            for field in game.fields[seat]
        ]
        return Decision(tuple(choices), reasoning=self.reasoning)

    def stages(self, prompts: Prompts, key: GameKey, rounds: int | None = None) -> Iterator[Game]:
        """Play a game that chance does not end, and yield it before each stage. One group stands for a population."""
        game = Game(prompts, key, lot=self.answer, matching=lambda _: [range(prompts.rules.players)])
        game.length = min(rounds or prompts.rules.rounds, prompts.rules.rounds)
        while not game.finished:
            yield game
            game.apply([self.decision(game, seat) for seat in game.seats])


LOWEST, HIGHEST = Trial(0, 0), Trial(1, 1)
EXTREMES = (HIGHEST, LOWEST, Trial(0, 1), Trial(1, 0), Trial(0.5, 0.5))


def scattered(rules: Rules) -> list[Trial]:
    """Trials with scattered answers, for up to 100 games or 2,000 decisions."""
    return [Trial(seed=seed) for seed in range(min(max(2000 // (rules.rounds * rules.players), 1), 100))]


def tried_games(prompts: Prompts, cell: Cell) -> range:
    """The numbers of the games whose prompts stand for all of a cell's."""
    distinct = _GAMES_TRIED if prompts.is_personal(cell) else prompts.rules.word_orders
    return range(min(prompts.config.games, distinct, _GAMES_TRIED))
