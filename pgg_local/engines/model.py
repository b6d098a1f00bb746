"""A language model as its callers see it: a chat template and a variant on an engine, one request at a time."""

import asyncio
from collections.abc import Hashable
from contextvars import ContextVar
from functools import partial

from pgg_local.engines.answers import Answers, Tokens, Values
from pgg_local.engines.base import Engine, SamplingRequest, Variant
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.messages import Completion, Distribution, Prompt, digest
from pgg_local.engines.scheduling import Kind, Scheduler
from pgg_local.errors import RunError

_REMEMBERED = 20_000


class TokenCount:
    """The longest sequence that a task has asked about since the last reset."""

    tokens = 0

    def reset(self) -> int:
        tokens, self.tokens = self.tokens, 0
        return tokens


#: The count of the current task.
TOKEN_COUNT: ContextVar[TokenCount | None] = ContextVar("token count", default=None)


def _measure(tokens: int) -> None:
    count = TOKEN_COUNT.get()
    if count:
        count.tokens = max(count.tokens, tokens)


class LanguageModel:
    """Turns conversations into tokens and replies into answers. Equal prompts are scored once."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint, scheduler: Scheduler) -> None:
        self.engine, self.chat, self.model = engine, checkpoint.chat, checkpoint.model
        self.variant, self._scheduler = Variant.of(self.model), scheduler
        #: All that tells it from the others on its engine. Seats that agree on this share batches and scores.
        self.settings = self.model.model_dump_json(exclude={"display_name"})
        # The scores under way, with the lengths of their prompts.
        self._scoring: dict[Hashable, tuple[asyncio.Future[Distribution], int]] = {}

    def score(self, prompt: Prompt, values: Values, temperature: float) -> asyncio.Future[Distribution]:
        """The exact distribution of the answer, in the order of `values`."""
        key = (self.settings, digest(prompt.messages), *prompt[1:], values, temperature)
        if key in self.engine.scored:
            self.engine.scored.move_to_end(key)
            distribution, length = self.engine.scored[key]
            scoring = asyncio.get_running_loop().create_future()
            scoring.set_result(distribution)
        elif key in self._scoring:
            scoring, length = self._scoring[key]
        else:
            answers, tokens = self._question(prompt, values)
            scoring = self._scheduler.add(Kind(self._distributions, (answers, temperature)), tokens)
            scoring.add_done_callback(partial(self._remember, key))
            length = len(tokens)
            self._scoring[key] = scoring, length
        self._scheduler.touch()
        _measure(length)
        return asyncio.shield(scoring)  # One who stops waiting must not cancel it for the others.

    def whole_mass(self, prompt: Prompt, values: Values) -> asyncio.Future[float]:
        """The unconstrained probability of a whole legal answer."""
        answers, tokens = self._question(prompt, values)
        return self._scheduler.add(Kind(self._whole_masses, (answers,)), tokens)

    def sample(self, prompt: Prompt, values: Values, temperature: float, seed: int) -> asyncio.Future[int | str]:
        """One of `values`, sampled token by token."""
        answers, tokens = self._question(prompt, values)
        request = SamplingRequest(tokens, seed, answers.longest + 1, variant=self.variant)
        return self._scheduler.add(Kind(self._values, (answers, temperature)), request)

    def generate(
        self, prompt: Prompt, budget: int, temperature: float, seed: int, stop: str | None, top_p: float = 1.0
    ) -> asyncio.Future[Completion]:
        """Free text, of at most `budget` tokens. It is never shared between prompts."""
        request = SamplingRequest(self._fitting(self.chat.tokens(prompt), budget), seed, budget, top_p, self.variant)
        return self._scheduler.add(Kind(self._texts, (temperature, stop), writes=True), request)

    def _question(self, prompt: Prompt, values: Values) -> tuple[Answers, Tokens]:
        answers = self.chat.answers(prompt.opening, values, prompt.closing)
        return answers, self._fitting(self.chat.tokens(prompt, answers), answers.longest + 1)

    def _fitting(self, tokens: Tokens, reply: int) -> Tokens:
        length, context = len(tokens), self.engine.context
        if length + reply > context:
            raise RunError(f"a prompt of {length} tokens and a reply of {reply} do not fit the context of {context}")
        _measure(length)
        return tokens

    def _remember(self, key: Hashable, scoring: asyncio.Future[Distribution]) -> None:
        _, length = self._scoring.pop(key)
        if not scoring.exception():
            self.engine.scored[key] = scoring.result(), length
        if len(self.engine.scored) > _REMEMBERED:
            self.engine.scored.popitem(last=False)

    async def _distributions(self, prompts: list[Tokens], answers: Answers, temperature: float) -> list[Distribution]:
        readings = await self.engine.read_async(prompts, answers.branching, self.variant)
        probabilities, masses = answers.score(readings, temperature)
        return list(map(Distribution, map(tuple, probabilities.tolist()), masses.tolist()))

    async def _whole_masses(self, prompts: list[Tokens], answers: Answers) -> list[float]:
        return list(answers.whole_mass(await self.engine.read_async(prompts, answers.tree, self.variant)).tolist())

    async def _values(self, batch: list[SamplingRequest], answers: Answers, temperature: float) -> list[int | str]:
        return list(map(answers.value_of, await self.engine.constrain_async(batch, answers, temperature)))

    async def _texts(self, batch: list[SamplingRequest], temperature: float, stop: str | None) -> list[Completion]:
        """A method of ours, so that each variant's requests are a kind of their own."""
        return await self.engine.write_async(batch, temperature, stop)
