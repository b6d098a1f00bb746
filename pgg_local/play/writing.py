"""What a model writes freely, within a budget: its thought, its reasoning and its messages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pgg_local.config.schema import Config, Model
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.play import draws, replies

#: Tokens by which a text may pass its budget once it is quoted, escaped and tokenised again.
SLACK = 8


class Written(NamedTuple):
    """A model's text, if it was asked for one, and whether we ended it before the model did."""

    text: str | None = None
    cut: bool = False


def within_budget(text: str, budget: int, readers: Sequence[Chat], quote: Callable[[str], str] = str) -> str:
    """The start of `text` that fits the budget for all who read it. Escaping can make a text longer than it was."""
    for chat in readers:
        while (excess := len(chat.encode_afresh(quote(text))) - budget - SLACK) > 0:
            text = text[: -max(excess // 6, 1)]
    return text


async def think(model: LanguageModel, settings: Model, prompt: Prompt, seed: int) -> Written:
    """The thought before a reply, if the model thinks. It ends at its closing marker, or else we close it."""
    if not (settings.thinks and settings.thinking_tokens):
        return Written()
    budget, stop = settings.thinking_tokens, model.chat.template.stop
    completion = await model.generate(
        Prompt(prompt.messages, thought=None),
        budget,
        settings.thinking_temperature,
        draws.derive("thinking", seed),
        stop,
        settings.thinking_top_p,
    )
    whole = text = completion.text.removesuffix(stop)
    while token := model.chat.control_token_in(text):  # With one, the thought would pass for a turn of its own.
        text = text.partition(token)[0]
    text = within_budget(text, budget, [model.chat])
    return Written(text, completion.finish != "stop" or text != whole)


async def write_string(model: LanguageModel, prompt: Prompt, budget: int, temperature: float, seed: int) -> Written:
    """A JSON string whose opening quote ends `prompt`. The model writes up to a quote, and on if that was escaped."""
    written, left = "", budget
    while True:
        so_far = prompt._replace(opening=prompt.opening + written)
        completion = await model.generate(so_far, left, temperature, draws.derive(seed, left), stop='"')
        written, left = written + completion.text, left - max(completion.tokens, 1)
        text, closed = replies.read_string(written)
        ended = closed or completion.finish == "eos"
        if ended or completion.finish == "length" or left <= 0:
            return Written(text, not ended)


async def reason(model: LanguageModel, config: Config, prompt: Prompt, seed: int) -> Written:
    """The `reasoning` string that opens a reply. A resolved config has a budget exactly when it has reasoning."""
    budget = config.reasoning_tokens
    if not budget:
        return Written()
    opened = prompt._replace(opening=replies.REASONING_OPENING)
    text, cut = await write_string(model, opened, budget, config.temperature, seed)
    kept = within_budget(text or "", budget, [model.chat], replies.quoted)
    return Written(kept, cut or kept != text)
