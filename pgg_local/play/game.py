"""One game: the only place where the rules are applied, and where prompts are rendered."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

from pgg_local.config.schema import Config
from pgg_local.engines.messages import Message, digest
from pgg_local.game.rules import Outcome
from pgg_local.game.stages import Contribute, Field, Settlement, Stage, stages
from pgg_local.play import draws
from pgg_local.play.conversation import Conversation, Exchange
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Prompts, SeatPrompts

_NOTHING = Fraction(0)


class Turn(NamedTuple):
    """What one seat is asked in one stage, and all that it knows."""

    key: GameKey
    round: int
    seat: int
    stage: str
    fields: Sequence[Field]
    messages: tuple[Message, ...]
    #: Its finished rounds, and what it has been told in this one.
    outcomes: Sequence[Outcome]
    told: Mapping[str, Any]
    prompts: SeatPrompts

    @property
    def digest(self) -> str:
        """The hash of the messages, which the journal keeps in their place."""
        return digest(self.messages)


class Choice(NamedTuple):
    """The answer to one field: a number, with the distribution that it was drawn from where that is known, or text."""

    value: Any
    probabilities: tuple[float, ...] | None = None
    legal_mass: float | None = None
    target: int | None = None
    #: Whether the budget cut the text short.
    truncated: bool = False


class Decision(NamedTuple):
    """A seat's response to a turn: a choice for each field, the turn's digest, and what the model wrote first."""

    choices: tuple[Choice, ...]
    prompt: str = ""
    reasoning: str | None = None
    truncated: bool = False
    thinking: str | None = None
    #: Whether we closed the thought, and not the model.
    forced_close: bool = False


#: The decisions of one round, by stage and then by seat.
Round = Mapping[str, Sequence[Decision]]


def game_length(config: Config, key: GameKey) -> int:
    """The number of rounds that a game has once it is finished. Players may be told less."""
    return draws.game_length(config.seed, key, config.game.rounds, config.game.end_chance)


class Game:
    """A game in progress. Its state follows from the config and the decisions so far, and from nothing else."""

    def __init__(self, prompts: Prompts, key: GameKey) -> None:
        self.key, self.rules, self.stages = key, prompts.rules, stages(prompts.rules)
        self.length, self._seed = game_length(prompts.config, key), prompts.config.seed
        seats = range(self.rules.players)
        self.conversations = [Conversation(prompts.of(key.cell, seat, key.game)) for seat in seats]
        #: The round being played, from 1, and the decisions of the one before.
        self.round = 1
        self.last_round: Round = {}
        #: For each seat, what it learnt from each finished round.
        self.outcomes: list[list[Outcome]] = [[] for _ in seats]
        self._decided: dict[str, Sequence[Decision]] = {}
        # What each seat has been told in this round, with its gain in the round and its total in the game.
        self._told: list[dict[str, Any]] = [{"gain": _NOTHING, "total": _NOTHING} for _ in seats]

    @classmethod
    def after(cls, prompts: Prompts, key: GameKey, rounds: Iterable[Round]) -> Self:
        """The game as `rounds` leave it."""
        game = cls(prompts, key)
        for _ in game.replay(rounds):
            pass
        return game

    @classmethod
    def at(cls, prompts: Prompts, key: GameKey, rounds: Sequence[Round], stage: str = Contribute.name) -> Self:
        """The game as it stood before `stage` in the last of `rounds`."""
        game = cls.after(prompts, key, rounds[:-1])
        while game.stage.name != stage:
            game.apply(rounds[-1][game.stage.name])
        return game

    @property
    def stage(self) -> Stage:
        """The stage being played."""
        return self.stages[len(self._decided)]

    @property
    def finished(self) -> bool:
        return self.round > self.length

    def fields(self, seat: int) -> Sequence[Field]:
        """What a seat must answer in this stage. Its targets come in an order that is drawn from the seed."""
        if len(fields := self.stage.fields(seat)) == 1:
            return fields
        turn = (self._seed, self.key, self.round, seat, self.stage.name)
        return sorted(fields, key=lambda field: draws.target_rank(*turn, field.target or 0))

    def turns(self) -> list[Turn]:
        """The turn of each seat in this stage."""
        return list(map(self.turn, range(self.rules.players)))

    def turn(self, seat: int) -> Turn:
        stage, fields, conversation = self.stage.name, self.fields(seat), self.conversations[seat]
        messages, known = conversation.messages(stage, self.round, fields), tuple(self.outcomes[seat])
        return Turn(self.key, self.round, seat, stage, fields, messages, known, self._told[seat], conversation.prompts)

    def apply(self, decisions: Sequence[Decision]) -> Settlement:
        """Settle this stage with a decision for each seat, and move on to the next."""
        stage, asked, actions = self.stage, list(map(self.fields, range(self.rules.players))), []
        for fields, decision in zip(asked, decisions, strict=True):
            values = {choice.target: choice.value for choice in decision.choices}
            actions.append({field.name: values[field.target] for field in fields})
        settlement = stage.settle(actions, [told["gain"] for told in self._told])
        for seat, (gain, feedback) in enumerate(zip(*settlement, strict=True)):
            told = self._told[seat]
            points = {"gain": told["gain"] + gain if self._decided else gain, "total": told["total"] + gain}
            told = self._told[seat] = {**told, **feedback, **points}
            self.conversations[seat].add(
                Exchange(stage.name, self.round, asked[seat], actions[seat], decisions[seat].reasoning, told)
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
            outcomes.append(Outcome(*[told.get(name, 0) for name in Outcome._fields]))
        self.round, self.last_round = self.round + 1, self._decided
        self._decided, self._told = {}, [{"gain": _NOTHING, "total": told["total"]} for told in self._told]
