"""The messages of one seat."""

from collections.abc import Sequence
from typing import NamedTuple

from pgg_local.engines.messages import Message
from pgg_local.game.state import Field, View, has_choice
from pgg_local.play.prompts import SeatPrompts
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
