"""The messages of one seat."""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from pgg_local.engines.messages import Message
from pgg_local.game.stages import Action
from pgg_local.play.prompts import SeatPrompts
from pgg_local.play.replies import reply


class Exchange(NamedTuple):
    """A stage as one seat saw it: what it answered, and what it was then told."""

    stage: str
    round: int
    action: Action
    reasoning: str | None
    feedback: Mapping[str, int | Fraction]


class Conversation:
    """A seat's history. It is rendered only when a prompt is needed, so that reading a stored game is cheap."""

    def __init__(self, prompts: SeatPrompts) -> None:
        self.prompts = prompts
        self._history: list[Message] = []
        self._unrendered: list[Exchange] = []
        self._last_result = ""

    def add(self, exchange: Exchange) -> None:
        self._unrendered.append(exchange)

    def messages(self, stage: str, round: int) -> tuple[Message, ...]:
        """The history, and then the question of this stage."""
        for past in self._unrendered:
            asked = Message("user", self._last_result + self.prompts.question(past.stage, past.round))
            self._history += [asked, Message("assistant", reply(past.action, past.reasoning))]
            self._last_result = self.prompts.result(past.stage, past.round, past.feedback) + "\n"
        self._unrendered.clear()
        text = self._last_result + self.prompts.question(stage, round)
        # The reminder ends the last turn, since some templates refuse two user turns in a row. It is not kept.
        if (reminder := self.prompts.reminder(round)) is not None:
            text += f"\n\n{reminder}"
        return (Message("system", self.prompts.system), *self._history, Message("user", text))
