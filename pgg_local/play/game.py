"""A game in progress. A seat's conversation follows from its own moves and the pools, and from nothing else."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

from pgg_local.engines.messages import Message
from pgg_local.game.rules import Outcome, Rules, shown
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Script, Scripts
from pgg_local.play.replies import Move, reply


class Seat:
    def __init__(self, rules: Rules, script: Script) -> None:
        self.script = script
        self.seen: list[Outcome] = []
        self._rules = rules
        self._history = [Message("system", script.system)]
        self._turn = script.question(1)

    @property
    def round(self) -> int:
        """The round to be played next."""
        return len(self.seen) + 1

    def messages(self) -> tuple[Message, ...]:
        # The reminder ends the last turn, since some templates refuse two user turns in a row. It is not kept.
        reminder = f"\n\n{self.script.reminder(self.round)}" if self.script.reminder else ""
        return (*self._history, Message("user", self._turn + reminder))

    def observe(self, contribution: int, pool: int, reasoning: str | None = None) -> None:
        played = self.round
        gain = self._rules.gain(contribution, pool)
        total = gain + (self.seen[-1].total if self.seen else Fraction(0))
        self.seen.append(Outcome(contribution, pool, gain, total))
        self._history += [Message("user", self._turn), Message("assistant", reply(contribution, reasoning))]
        result = self.script.result(played, contribution, pool, shown(gain), shown(total))
        self._turn = f"{result}\n{self.script.question(played + 1)}"


class Table:
    def __init__(self, scripts: Scripts, key: GameKey, rounds: Iterable[Sequence[Move]] = ()) -> None:
        self.key = key
        self.seats = [Seat(scripts.rules, scripts.of(key.cell, seat)) for seat in range(scripts.rules.players)]
        self._rounds = scripts.rules.rounds
        for moves in rounds:
            self.advance(moves)

    @property
    def round(self) -> int:
        return self.seats[0].round

    @property
    def finished(self) -> bool:
        return self.round > self._rounds

    def advance(self, moves: Sequence[Move]) -> None:
        pool = sum(move.contribution for move in moves)
        for seat, move in zip(self.seats, moves, strict=True):
            seat.observe(move.contribution, pool, move.reasoning)
