"""The messages of one seat."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pgg_local.engines.messages import Message
from pgg_local.game.stages import Action, Field
from pgg_local.play.prompts import SeatPrompts
from pgg_local.play.replies import reply


class Exchange(NamedTuple):
    """A stage as one seat saw it: what it was asked, what it answered, and what it was then told."""

    stage: str
    round: int
    fields: Sequence[Field]
    action: Action
    reasoning: str | None
    feedback: Mapping[str, Any]


class Conversation:
    """A seat's history, which never holds a thought. It is rendered only when needed, so that reading is cheap."""

    def __init__(self, prompts: SeatPrompts) -> None:
        self.prompts = prompts
        self._history: list[Message] = []
        self._unrendered: list[Exchange] = []
        self._last_result = ""

    def add(self, exchange: Exchange) -> None:
        self._unrendered.append(exchange)

    def messages(self, stage: str, round: int, fields: Sequence[Field]) -> tuple[Message, ...]:
        """The history, and then the question of this stage."""
        for past in self._unrendered:
            asked = Message("user", self._last_result + self.prompts.question(past.stage, past.round, past.fields))
            self._history += [asked, Message("assistant", reply(past.action, past.reasoning))]
            self._last_result = self.prompts.result(past.stage, past.round, past.feedback) + "\n"
        self._unrendered.clear()
        text = self._last_result + self.prompts.question(stage, round, fields)
        # The reminder ends the last turn, since some templates refuse two user turns in a row. It is not kept.
        if (reminder := self.prompts.reminder(round)) is not None:
            text += f"\n\n{reminder}"
        return (Message("system", self.prompts.system), *self._history, Message("user", text))
