"""What a model writes before it answers."""

from typing import NamedTuple, Protocol

from pgg_local.config.schema import Config
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.play import draws, replies

#: Tokens by which reasoning may pass its budget once it is quoted and escaped.
REASONING_SLACK = 8


class Reasoning(NamedTuple):
    """The text that opens a reply and stays in the history, and whether its budget cut it short."""

    text: str | None = None
    truncated: bool = False


class Reasoner(Protocol):
    """A way to have a model prepare its answer."""

    async def reason(self, model: LanguageModel, messages: tuple[Message, ...], seed: int) -> Reasoning: ...


class NoReasoning:
    """The model answers at once."""

    async def reason(self, model: LanguageModel, messages: tuple[Message, ...], seed: int) -> Reasoning:
        return Reasoning()


class JsonReasoning:
    """The model first writes the `reasoning` string of its JSON reply."""

    def __init__(self, budget: int, temperature: float) -> None:
        self._budget, self._temperature = budget, temperature

    async def reason(self, model: LanguageModel, messages: tuple[Message, ...], seed: int) -> Reasoning:
        """Have the model write freely up to a quote. If that quote was escaped, the string is open, so it writes on."""
        written, left = "", self._budget
        while True:
            prompt = Prompt(messages, replies.REASONING_OPENING + written)
            completion = await model.generate(prompt, left, self._temperature, draws.derive(seed, left), stop='"')
            written, left = written + completion.text, left - max(completion.tokens, 1)
            text, closed = replies.read_string(written)
            ended = closed or completion.finish == "eos"
            if ended or completion.finish == "length" or left <= 0:
                kept = self._within_budget(model, text)
                return Reasoning(kept, truncated=not ended or kept != text)

    def _within_budget(self, model: LanguageModel, text: str) -> str:
        """The start of `text` that fits the budget. Escaping can make a text longer than it was written."""
        while (excess := len(model.chat.encode_afresh(replies.quoted(text))) - self._budget - REASONING_SLACK) > 0:
            text = text[: -max(excess // 6, 1)]
        return text


def reasoner(config: Config) -> Reasoner:
    """The reasoner of a resolved config, which has a budget exactly when it has reasoning."""
    return JsonReasoning(config.reasoning_tokens, config.temperature) if config.reasoning_tokens else NoReasoning()
