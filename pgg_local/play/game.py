"""One game: its values, each seat's conversation, and the decisions that move it on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from pgg_local.config.identity import model_identity
from pgg_local.config.schema import Config
from pgg_local.engines.messages import Message, digest
from pgg_local.game.state import Field, GameState, Lot, Matching, SeatRound, View, has_choice
from pgg_local.play import draws
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.play.replies import Answers, reply


class Exchange(NamedTuple):
    """A stage as one seat saw it: what it was asked, what it answered, and what it knew before and after."""

    stage: str
    round: int
    fields: Sequence[Field]
    answers: Answers
    reasoning: str | None
    before: View
    after: View


class Conversation:
    """A seat's history, which never holds a thought. It is rendered only when needed, so that reading is cheap."""

    def __init__(self, prompts: SeatPrompts) -> None:
        self.prompts = prompts
        self.unrendered: list[Exchange] = []
        self._history: list[Message] = []
        self._round = 1
        # What the seat has learnt since its last reply. It opens the next question, since some chat templates refuse
        # two user turns in a row.
        self._news = ""

    def messages(self, stage: str, round: int, fields: Sequence[Field], view: View) -> tuple[Message, ...]:
        """The history, and then the question of this stage."""
        self._catch_up()  # Of two faulty templates, the one that is sent first is reported.
        return self.aside(self.prompts.question(stage, round, fields, view), round)

    def aside(self, question: str, round: int) -> tuple[Message, ...]:
        """The history, and then any question in `round`, with its reminder. The conversation keeps neither."""
        self._catch_up()
        self._enter(round)
        last = Message("user", self._news + question + self.prompts.reminder(round))
        return (Message("system", self.prompts.system), *self._history, last)

    def _catch_up(self) -> None:
        for past in self.unrendered:
            self._enter(past.round)
            if has_choice(past.fields):
                question = self._news + self.prompts.question(past.stage, past.round, past.fields, past.before)
                self._history += [Message("user", question), Message("assistant", reply(past.answers, past.reasoning))]
                self._news = ""
            self._news += self.prompts.result(past.stage, past.round, past.after)
        self.unrendered = []

    def _enter(self, round: int) -> None:
        if round > self._round:
            self._round = round
            self._news += self.prompts.label_change(round)


class Turn(NamedTuple):
    """What one seat is asked in one stage, and all that it knows."""

    key: GameKey
    round: int
    seat: int
    stage: str
    fields: Sequence[Field]
    messages: tuple[Message, ...]
    #: Its finished rounds, and what it has learnt in this one.
    history: Sequence[SeatRound]
    view: View
    prompts: SeatPrompts
    #: The seats of its group, by their places. In a fixed group, each seat has the place of its own number.
    members: Sequence[int]

    @property
    def role(self) -> int:
        """Its entry in the config's seats and in the pairing, which repeat through a population."""
        return self.seat % len(self.members)

    @property
    def digest(self) -> str:
        """The hash of the messages, which the journal keeps in their place."""
        return digest(self.messages)


class Choice(NamedTuple):
    """The answer to one field: a number or a word, with its distribution where that is known, or a text."""

    value: Any
    probabilities: tuple[float, ...] | None = None
    legal_mass: float | None = None
    target: int | None = None
    #: Whether the budget cut the text short.
    truncated: bool = False
    #: The field's name, where its stage asks for more than one.
    field: str | None = None


class Decision(NamedTuple):
    """A seat's response to a turn: a choice for each field, the turn's digest, and what the model wrote first."""

    choices: tuple[Choice, ...]
    prompt: str = ""
    reasoning: str | None = None
    truncated: bool = False
    thinking: str | None = None
    #: Whether we closed the thought, and not the model.
    forced_close: bool = False

    def choice(self, field: Field) -> Choice:
        """The answer to a field. Where a seat was not asked for want of a choice, it is the one legal answer."""
        for choice in self.choices:
            if choice.target == field.target and choice.field in (None, field.name):
                return choice
        if field.is_forced:
            return Choice(field.values[0], (1.0,), target=field.target)
        raise ValueError(f"there is no answer to {field.key}")


#: What stands for a seat that has no turn in a stage.
NOT_ASKED = Decision(())
#: The decisions of one round, by stage and then by seat.
Round = Mapping[str, Sequence[Decision]]


def game_length(config: Config, key: GameKey) -> int:
    """The number of rounds that a game has, unless its rules end it early. Players may be told less."""
    return draws.game_length(config.seed, key, config.game.played_rounds, config.game.end_chance)


def _drawn_groups(config: Config, key: GameKey) -> Matching | None:
    """The groups of a game among strangers.

    One role can stand in for another if both have the same model and disposition, and the rules and the wording treat
    all roles alike. So every group is made up as the config says, and all that a seat is told of it is true.
    """
    game, wording = config.game, config.templates[key.wording]
    if not game.population:
        return None
    kinds = list(range(game.players))
    if not (game.rules.has_roles or wording.reads("role") or wording.reads("seat")):
        players = list(zip(map(model_identity, config.seats), key.pairing, strict=True))
        kinds = list(map(players.index, players))
    return partial(draws.groups, config.seed, key, game.population, kinds)


class Game(GameState):
    """A game with its seats' conversations. It follows from the config and the decisions, and from nothing else."""

    def __init__(
        self, prompts: Prompts, key: GameKey, lot: Lot | None = None, matching: Matching | None = None
    ) -> None:
        """Lots and groups are drawn from the seed, unless `lot` and `matching` give them."""
        config = prompts.config
        self.key, self._seed = key, config.seed
        lot = lot or partial(draws.lot, config.seed, key)
        super().__init__(prompts.rules, game_length(config, key), lot, matching or _drawn_groups(config, key))
        self.conversations = [Conversation(prompts.of(key.cell, seat, key.game)) for seat in self.seats]
        #: The decisions of the last finished round.
        self.last_round: Round = {}
        self._decided: dict[str, Sequence[Decision]] = {}

    @classmethod
    def after(cls, prompts: Prompts, key: GameKey, rounds: Iterable[Round]) -> Self:
        """The game as `rounds` leave it."""
        game = cls(prompts, key)
        for _ in game.replay(rounds):
            pass
        return game

    @classmethod
    def at(cls, prompts: Prompts, key: GameKey, rounds: Sequence[Round], stage: str) -> Self:
        """The game as it stood before `stage` in the last of `rounds`."""
        game = cls.after(prompts, key, rounds[:-1])
        while game.stage != stage:
            game.apply(rounds[-1][game.stage])
        return game

    def ordered_fields(self, seat: int) -> Sequence[Field]:
        """A seat's `fields` as it is asked them. Its targets come in an order that is drawn from the seed."""
        fields = self.fields[seat]
        if len(fields) < 2:
            return fields
        names = [field.name for field in fields]
        rank = partial(draws.target_rank, self._seed, self.key, self.round, seat, self.stage)
        return sorted(fields, key=lambda field: (names.index(field.name), rank(field.target or 0)))

    def is_asked(self, seat: int) -> bool:
        """Whether a seat has a turn in this stage. It has none where it has no choice."""
        return has_choice(self.fields[seat])

    def turns(self) -> list[Turn]:
        return [self.turn(seat) for seat in self.seats if self.is_asked(seat)]

    def turn(self, seat: int) -> Turn:
        fields, view, conversation = self.ordered_fields(seat), self.views[seat], self.conversations[seat]
        messages, history = conversation.messages(self.stage, self.round, fields, view), tuple(self.history[seat])
        prompts, members = conversation.prompts, self.members(seat)
        return Turn(self.key, self.round, seat, self.stage, fields, messages, history, view, prompts, members)

    def apply(self, decisions: Sequence[Decision]) -> None:
        """Settle this stage with a decision for each seat, and move on."""
        stage, round, before = self.stage, self.round, self.views
        fields = list(map(self.ordered_fields, self.seats))
        answers = [
            {field.key: decision.choice(field).value for field in own_fields}
            for own_fields, decision in zip(fields, decisions, strict=True)
        ]
        for seat, after in enumerate(self.settle(answers)):
            seen = Exchange(stage, round, fields[seat], answers[seat], decisions[seat].reasoning, before[seat], after)
            self.conversations[seat].unrendered.append(seen)
        self._decided[stage] = decisions
        if self.round > round:
            self.last_round, self._decided = self._decided, {}

    def replay(self, rounds: Iterable[Round]) -> Iterator[Sequence[Decision]]:
        """Apply stored rounds. Each stage's decisions are yielded first, while `turns()` gives what they answered."""
        for played in rounds:
            for stage in self.rules.stages:
                yield played[stage]
                self.apply(played[stage])
