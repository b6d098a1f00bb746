"""One question to a model: how it is answered, and its row in probes.parquet."""

import re
from typing import Any, Literal, NamedTuple

from pgg_local.columns import FORMAT, written
from pgg_local.config.schema import Config
from pgg_local.engines.messages import Prompt, digest
from pgg_local.engines.model import LanguageModel
from pgg_local.play import replies
from pgg_local.play.reasoning import reason, think
from pgg_local.store.results import Answer, key_of

# Room for a short preamble around a free reply's JSON.
_FREE_TOKENS = 48
_STATED = re.compile(r'"contribution"\s*:\s*([^\s,}]*)\s*[,}]')


class Question(NamedTuple):
    """A prompt for the model of one seat.

    The method `score` reads the distribution after the prompt's opening. `reason` first has the model write its
    reasoning. `format` also reads the chance of a whole answer, and has the model reply with no constraint. Where
    the prompt's thought is None, the model first thinks.
    """

    #: Its columns in probes.parquet.
    row: dict[str, Any]
    seat: int
    prompt: Prompt
    values: range
    temperature: float
    method: Literal["score", "reason", "format"] = "score"
    seed: int | None = None
    #: The distribution of a scripted player, which needs no engine.
    scripted: tuple[float, ...] | None = None

    def key(self, model: str) -> str:
        """The same for all questions that put the same thing to `model`, so that they are asked once."""
        asked = (digest(self.prompt.messages), self.prompt.opening, repr(self.values))
        thought = [] if self.prompt.thought == "" else [self.prompt.thought]
        return key_of(model, *asked, self.temperature, self.method, self.seed, *thought)

    def answered(self, answer: Answer) -> dict[str, Any]:
        """The whole row."""
        chances = dict(zip(self.values, answer["probabilities"], strict=True))
        row = self.row | answer | {"expected": sum(value * chance for value, chance in chances.items())}
        if row["probe"] == FORMAT:
            row["stated"] = stated(answer["text"], self.values)
        if "correct" in row:
            likeliest = max(chances, key=chances.__getitem__)
            row |= {"p_correct": chances[row["correct"]], "chance": 1 / len(chances), "likeliest": likeliest}
        return row


def stated(reply: str, values: range) -> int | None:
    """The contribution in a free reply, if it gives a legal one in the JSON that was asked for."""
    found = _STATED.search(reply)
    return int(found[1]) if found and found[1] in map(str, values) else None


async def answer(config: Config, model: LanguageModel, question: Question) -> Answer:
    prompt, seed = question.prompt, question.seed or 0
    found = {key: model.engine.details[key] for key in ("engine", "dtype")}
    if prompt.thought is None:
        thought = await think(model, config.seats[question.seat], prompt, seed)
        prompt = prompt._replace(thought=thought.text or "")
        found |= {"text": thought.text, "truncated": thought.cut}
    if question.method == "reason" and config.reasoning:
        reasoning = await reason(model, config, prompt, seed)
        prompt = prompt._replace(opening=replies.opening(reasoning.text))
        found |= {
            "text": written(found.get("text"), reasoning.text),
            "truncated": found.get("truncated") or reasoning.cut,
        }
    found |= (await model.score(prompt, question.values, question.temperature))._asdict()
    if question.method == "format":
        mass, room = await model.whole_mass(prompt, question.values), model.engine.context
        free = prompt._replace(opening="")
        budget = min((config.reasoning_tokens or 0) + _FREE_TOKENS, room - len(model.chat.tokens(free)))
        reply = await model.generate(free, budget, question.temperature, seed, None if config.reasoning else "}")
        found |= {"whole_mass": min(mass, 1.0), "text": reply.text, "truncated": reply.finish == "length"}
    return found
