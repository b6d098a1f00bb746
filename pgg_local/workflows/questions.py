"""How a model is asked outside a game, and how its answers are kept."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from pgg_local.caveats import Caveat
from pgg_local.columns import ASK, written
from pgg_local.config import overrides
from pgg_local.config.schema import Config
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.messages import Message, Prompt, digest
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import UserError
from pgg_local.play import replies
from pgg_local.play.writing import SLACK, Written, reason, think
from pgg_local.store.log import Answer, LogWriter, Results, key_of
from pgg_local.terminal import progress

Q = TypeVar("Q")
Legal = range | tuple[str, ...]
#: The context that an answer takes: the longest one, and a token after it.
REPLY_TOKENS = 8
# Room for a short preamble around a free reply's JSON.
_FREE_TOKENS = 48
# A kill loses one batch, which should take seconds on a CPU and still keep a GPU busy.
_CPU_BATCH, _BATCH = 64, 1024


class Probe(NamedTuple):
    """A question for the model in one seat of the config.

    The method `score` reads the answer's distribution. `reason` first has the model write its reasoning. `format`
    also reads the chance of a whole answer, and has the model reply with no constraint.
    """

    #: Its columns in probes.parquet.
    row: dict[str, Any]
    role: int
    messages: tuple[Message, ...]
    #: The legal answers, and the number that each counts as.
    values: Legal
    by_answer: Sequence[float]
    #: The thought before the reply. With None, a model that thinks is yet to write one.
    thought: str | None = ""
    #: The reply so far: its reasoning, the answers before this one, and this one's key.
    reasoning: str | None = None
    earlier: replies.Answers | None = None
    name: str = "answer"
    closing: str = "}"
    temperature: float = 1.0
    #: The seed of any text that the model writes.
    seed: int | None = None
    method: Literal["score", "reason", "format"] = "score"
    #: The distribution of a scripted player, which needs no engine.
    scripted: tuple[float, ...] | None = None

    @property
    def prompt(self) -> Prompt:
        """The prompt, as a turn in a game would have it."""
        opening = replies.opening(self.reasoning, self.name, self.earlier)
        return Prompt(self.messages, opening, self.closing, self.thought)

    @property
    def writes(self) -> bool:
        """Whether its model samples any text, which takes far longer than a score."""
        return self.method != "score" or self.thought is None

    def with_columns(self, **columns: Any) -> "Probe":
        return self._replace(row=self.row | columns)

    def key(self, model: str) -> str:
        """The same for all probes that put the same thing to `model`, so that they are asked once."""
        asked = (digest(self.messages), self.prompt.opening, repr(self.values))
        # The usual thought and closing are left out, so that the answers that a release stored keep their keys.
        thought = [] if self.thought == "" else [self.thought]
        closing = [] if self.closing == "}" else [{"closing": self.closing}]
        return key_of(model, *asked, self.temperature, self.method, self.seed, *thought, *closing)

    def context(self, checkpoint: Checkpoint, config: Config) -> int:
        """The tokens that it takes with its reply. One that the model cannot be asked is refused."""
        model = checkpoint.model
        chat = checkpoint.chat
        what, fix = f"the probe {self.row['probe']}", "Use --only"
        if self.row["probe"] == ASK:
            what, fix = f"the question {self.row['item']}", "Shorten it, or ask it after fewer rounds"
        token = chat.control_token_in(self.row.get("question", ""))
        if token:
            raise UserError(f"{what} holds {token}, which {model.id} would read as a control token. Take it out.")
        answers = chat.answers(self.prompt.opening, self.values, self.closing)
        tokens = len(chat.tokens(self.prompt)) + max(REPLY_TOKENS, answers.longest + 1)
        if tokens > checkpoint.context:
            raise UserError(f"{what} takes {tokens:,} tokens, and {model.id} holds {checkpoint.context:,}. {fix}.")
        thought = (model.thinking_tokens or 0) + 2 * SLACK if model.thinks else 0
        reasoning = (config.reasoning_tokens or 0) + SLACK if self.method == "reason" else 0
        return min(tokens + thought + reasoning, checkpoint.context)

    def answered(self, answer: Answer) -> dict[str, Any]:
        """The whole row."""
        chances = list(zip(self.by_answer, answer["probabilities"], strict=True))
        row = self.row | answer | {"expected": sum(number * chance for number, chance in chances)}
        if self.method == "format":
            counts_as = dict[Any, float](zip(self.values, self.by_answer, strict=True))
            row["stated"] = counts_as.get(stated(answer["text"], self.values, self.name))
        if "correct" in row:
            right = sum(chance for number, chance in chances if number == row["correct"])
            likeliest, _ = max(chances, key=lambda pair: pair[1])
            row |= {"p_correct": right, "chance": 1 / len(chances), "likeliest": int(likeliest)}
        return row


def stated(reply: str, values: Legal, key: str = "contribution") -> int | str | None:
    """The answer under `key` in a free reply, if it gives a legal one in the JSON that was asked for."""
    match = re.search(rf'"{re.escape(key)}"\s*:\s*("[^"]*"|[^\s,}}]*)\s*[,}}]', reply)
    spellings: dict[str, int | str] = {json.dumps(value, ensure_ascii=False): value for value in values}
    return spellings.get(match[1]) if match else None


async def answer_probe(config: Config, model: LanguageModel, probe: Probe) -> Answer:
    """Let the model think and reason, where the probe leaves that to it. Then read its answer."""
    thought, reasoning, seed = Written(), Written(), probe.seed or 0
    if probe.thought is None:
        thought = await think(model, config.seats[probe.role], probe.prompt, seed)
        probe = probe._replace(thought=thought.text or "")
    if probe.method == "reason":
        reasoning = await reason(model, config, Prompt(probe.messages, thought=probe.thought), seed)
        probe = probe._replace(reasoning=reasoning.text)
    answer = engine_columns(model) | (await model.score(probe.prompt, probe.values, probe.temperature))._asdict()
    if thought.text is not None or reasoning.text is not None:
        answer |= {"text": written(thought.text, reasoning.text), "truncated": thought.cut or reasoning.cut}
    if probe.method == "format":
        mass = await model.whole_mass(probe.prompt, probe.values)
        unopened = probe.prompt._replace(opening="")
        room = model.engine.context - len(model.chat.tokens(unopened))
        budget = min((config.reasoning_tokens or 0) + _FREE_TOKENS, room)
        free = await model.generate(unopened, budget, probe.temperature, seed, None if config.reasoning else "}")
        answer |= {"whole_mass": min(mass, 1.0), "text": free.text, "truncated": free.finish == "length"}
    return answer


def engine_columns(model: LanguageModel) -> Answer:
    return {key: model.engine.details[key] for key in ("engine", "dtype")}


def check_keys(command: str, keys: Sequence[str], groups: Sequence[str]) -> set[str]:
    """The keys that were given. One outside `groups` would do nothing, so it is refused."""
    given = set(overrides.parse(keys))
    for key in sorted(given):
        if key.partition(".")[0] not in groups:
            fix = "Use --games N." if key == "games" else f"It takes only the keys of: {', '.join(groups)}."
            raise UserError(f"{key}= has no effect on {command}. {fix}")
    return given


def ask(
    model: LanguageModel,
    pending: Mapping[str, Q],
    answer: Callable[[LanguageModel, Q], Awaitable[Answer]],
    results: Results,
    unit: str,
    caveats: Sequence[Caveat],
) -> None:
    """Answer the `pending` questions, and add the answers to `results` under the same keys, a batch at a time.

    The model's `caveats` are kept beside them, for the report.
    """
    if caveats:
        kept = Results(results.folder / "caveats")
        with LogWriter(kept.folder) as writer:
            kept.add(writer, ((key_of(caveat), caveat._asdict()) for caveat in caveats))
    keys = list(pending)
    size = _CPU_BATCH if model.engine.details["device"] == "cpu" else _BATCH

    async def ask_all() -> None:
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            answers = await asyncio.gather(*(answer(model, pending[key]) for key in batch))
            results.add(writer, zip(batch, answers, strict=True))
            bar.update(len(batch))

    with LogWriter(results.folder) as writer, progress(len(keys), 0, unit) as bar:
        run_async(ask_all())
