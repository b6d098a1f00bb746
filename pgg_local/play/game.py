"""One game: the only place where the rules are applied, and where prompts are rendered."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

from pgg_local.engines.messages import Message, digest
from pgg_local.game.rules import Outcome
from pgg_local.game.stages import Number, Settlement, Stage, stages
from pgg_local.play.conversation import Conversation, Exchange
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Prompts


class Turn(NamedTuple):
    """What one seat is asked in one stage, and all that it knows."""

    key: GameKey
    round: int
    seat: int
    fields: Sequence[Number]
    messages: tuple[Message, ...]
    outcomes: Sequence[Outcome]

    @property
    def digest(self) -> str:
        """The hash of the messages, which the journal keeps in their place."""
        return digest(self.messages)


class Choice(NamedTuple):
    """The answer to one field, with the distribution that it was drawn from where that is known."""

    value: int
    probabilities: tuple[float, ...] | None = None
    legal_mass: float | None = None


class Decision(NamedTuple):
    """A seat's response to a turn: a choice for each field, the turn's digest, and any reasoning."""

    choices: tuple[Choice, ...]
    prompt: str = ""
    reasoning: str | None = None
    truncated: bool = False


#: The decisions of one round, by stage and then by seat.
Round = Mapping[str, Sequence[Decision]]


class Game:
    """A game in progress. Its state follows from the config and the decisions so far, and from nothing else."""

    def __init__(self, prompts: Prompts, key: GameKey) -> None:
        self.key, self.rules, self.stages = key, prompts.rules, stages(prompts.rules)
        seats = range(self.rules.players)
        self.conversations = [Conversation(prompts.of(key.cell, seat)) for seat in seats]
        #: The round being played, from 1, and the decisions of the one before.
        self.round = 1
        self.last_round: Round = {}
        #: For each seat, what it learnt from each finished round.
        self.outcomes: list[list[Outcome]] = [[] for _ in seats]
        self._decided: dict[str, Sequence[Decision]] = {}
        # What each seat has been told in this round, with its gain in the round and its total in the game.
        self._told: list[dict[str, Any]] = [{"total": Fraction(0)} for _ in seats]

    @classmethod
    def after(cls, prompts: Prompts, key: GameKey, rounds: Iterable[Round]) -> Self:
        """The game as `rounds` leave it."""
        game = cls(prompts, key)
        for _ in game.replay(rounds):
            pass
        return game

    @property
    def stage(self) -> Stage:
        """The stage being played."""
        return self.stages[len(self._decided)]

    @property
    def finished(self) -> bool:
        return self.rules.ends_after(self.round - 1)

    def turns(self) -> list[Turn]:
        """The turn of each seat in this stage."""
        stage, round = self.stage, self.round
        return [
            Turn(self.key, round, seat, stage.fields(seat), conversation.messages(stage.name, round), tuple(outcomes))
            for seat, (conversation, outcomes) in enumerate(zip(self.conversations, self.outcomes, strict=True))
        ]

    def apply(self, decisions: Sequence[Decision]) -> Settlement:
        """Settle this stage with a decision for each seat, and move on to the next."""
        stage = self.stage
        actions = [
            {field.name: choice.value for field, choice in zip(stage.fields(seat), decision.choices, strict=True)}
            for seat, decision in zip(range(self.rules.players), decisions, strict=True)
        ]
        settlement = stage.settle(actions)
        for seat, (gain, feedback) in enumerate(zip(*settlement, strict=True)):
            told = self._told[seat]
            points = {"gain": told["gain"] + gain if self._decided else gain, "total": told["total"] + gain}
            told = self._told[seat] = {**told, **feedback, **points}
            self.conversations[seat].add(
                Exchange(stage.name, self.round, actions[seat], decisions[seat].reasoning, told)
            )
        self._decided[stage.name] = decisions
        if len(self._decided) == len(self.stages):
            self._end_round()
        return settlement

    def replay(self, rounds: Iterable[Round]) -> Iterator[Sequence[Decision]]:
        """Apply stored rounds. Each stage's decisions are yielded first, while `turns()` gives what they answered."""
        for played in rounds:
            for stage in self.stages:
                yield played[stage.name]
                self.apply(played[stage.name])

    def _end_round(self) -> None:
        for outcomes, told in zip(self.outcomes, self._told, strict=True):
            outcomes.append(Outcome(**told))
        self.round, self.last_round = self.round + 1, self._decided
        self._decided, self._told = {}, [{"total": told["total"]} for told in self._told]
