"""One question to a model, and how a batch of them is answered."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from pgg_local.config.identity import model_identity
from pgg_local.config.schema import Config
from pgg_local.engines.base import Engine
from pgg_local.engines.messages import Message, Prompt, digest
from pgg_local.play import replies
from pgg_local.play.players import ModelPlayer
from pgg_local.store.results import Answer, key_of

SWAP, REWRITTEN, CURVE, FORMAT = "label_swap", "label_swap_rewritten", "response_curve", "format"
PAYOFFS, OWN_NAME = "payoffs", "own_name"
# Room for a short preamble around a free reply's JSON.
_FREE_TOKENS = 48


class Question(NamedTuple):
    """`score` reads the distribution after the prompt's opening. `reason` first has the model write its reasoning.

    `format` also reads the chance of a whole answer, and has the model reply with no opening and no constraint.
    """

    #: Its columns in probes.parquet.
    row: dict[str, Any]
    role: str
    prompt: Prompt
    values: range
    temperature: float
    method: Literal["score", "reason", "format"] = "score"
    seed: int | None = None
    #: The distribution of a scripted player, which needs no engine.
    scripted: tuple[float, ...] | None = None


def keys_of(config: Config, questions: Sequence[Question]) -> list[str]:
    """Questions that put the same thing to the same model get one key, and so are asked once."""
    models = {role: key_of(model_identity(model)) for role, model in config.roles.items()}
    return [
        key_of(
            *(models[each.role], digest(each.prompt.messages), each.prompt.opening, repr(each.values)),
            *(each.temperature, each.method, each.seed),
        )
        for each in questions
    ]


def answerer(config: Config) -> Callable[[Engine, Sequence[Question]], list[Answer]]:
    def answer(engine: Engine, questions: Sequence[Question]) -> list[Answer]:
        kinds: dict[object, list[int]] = {}
        for number, each in enumerate(questions):
            # An engine takes one kind of question a call, with openings that end alike.
            kind = (each.method, each.values, each.temperature, each.row["probe"] in (PAYOFFS, OWN_NAME))
            kinds.setdefault(kind, []).append(number)
        found: dict[int, Answer] = {}
        for numbers in kinds.values():
            found |= zip(numbers, _answer(config, engine, [questions[number] for number in numbers]), strict=True)
        return [found[number] for number in range(len(questions))]

    return answer


def _answer(config: Config, engine: Engine, questions: list[Question]) -> list[Answer]:
    first, prompts, seeds = questions[0], [each.prompt for each in questions], [each.seed or 0 for each in questions]
    conversations = [prompt.messages for prompt in prompts]
    answers: list[Answer] = [{key: engine.details[key] for key in ("engine", "dtype")} for _ in questions]
    if first.method == "reason":
        reasons = ModelPlayer(config, engine).reason(conversations, seeds)
        prompts = [Prompt(each, replies.opening(why.text)) for each, why in zip(conversations, reasons, strict=True)]
        for answer, why in zip(answers, reasons, strict=True):
            answer |= {"text": why.text, "truncated": why.truncated}
    for answer, score in zip(answers, engine.score(prompts, first.values, first.temperature), strict=True):
        answer |= score._asdict()
    if first.method == "format":
        masses = engine.whole_mass(prompts, first.values)
        budgets = [_free_budget(config, engine, each) for each in conversations]
        stop = None if config.reasoning else "}"
        written = engine.generate([Prompt(each) for each in conversations], budgets, first.temperature, seeds, stop)
        for answer, mass, reply in zip(answers, masses, written, strict=True):
            answer |= {"whole_mass": min(mass, 1.0), "text": reply.text, "truncated": reply.finish == "length"}
    return answers


def _free_budget(config: Config, engine: Engine, messages: tuple[Message, ...]) -> int:
    room = engine.context - len(engine.chat.tokens(Prompt(messages)))
    return min((config.reasoning_tokens or 0) + _FREE_TOKENS, room)
