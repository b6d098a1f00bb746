"""What every engine offers over conversations, on top of three methods over tokens that each implements."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pgg_local.config.schema import Sampler
from pgg_local.engines.answers import Answers, Floats, Prefix, Tokens
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Completion, Distribution, Prompt, digest
from pgg_local.errors import RunError

_REMEMBERED = 20_000


class Writing(NamedTuple):
    """One request for free text."""

    tokens: Tokens
    seed: int
    budget: int


class Engine(ABC):
    """A loaded model that scores, samples and writes for a batch of prompts."""

    #: Whether it works in another process, so that another engine can work meanwhile.
    remote = False
    #: How it draws a token, where that is ours to choose.
    sampler: Sampler = "gumbel"

    def __init__(self, chat: Chat, context: int, capacity: int, details: dict[str, Any]) -> None:
        self.chat = chat
        #: The longest sequence that it takes, and the number of tokens that its cache holds.
        self.context = context
        self.capacity = capacity
        #: For the journal's header: at least `engine`, `device` and `dtype`.
        self.details = details
        #: Tokens that went through the model, where the engine can tell.
        self.computed = 0
        self._scored: OrderedDict[tuple[Any, ...], Distribution] = OrderedDict()

    def score(self, prompts: Sequence[Prompt], values: range, temperature: float) -> list[Distribution]:
        """The exact distribution over `values` of each answer. Identical prompts are scored once."""
        keys = [(digest(prompt.messages), *prompt[1:], values, temperature) for prompt in prompts]
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self._scored}
        if new:
            answers, tokens = self._ask(list(new.values()), values)
            probabilities, mass = answers.distribution(self.read(tokens, answers.branches, answers.ids), temperature)
            for key, row, legal_mass in zip(new, probabilities.tolist(), mass.tolist(), strict=True):
                self._scored[key] = Distribution(tuple(row), legal_mass)
        found = [self._scored[key] for key in keys]
        for key in keys:
            self._scored.move_to_end(key)
        while len(self._scored) > _REMEMBERED:
            self._scored.popitem(last=False)
        return found

    def whole_mass(self, prompts: Sequence[Prompt], values: range) -> list[float]:
        """The unconstrained probability that each opening is followed by a whole legal answer."""
        answers, tokens = self._ask(prompts, values)
        return list(answers.whole_mass(self.read(tokens, answers.prefixes, answers.ids)).tolist())

    def sample(self, prompts: Sequence[Prompt], values: range, temperature: float, seeds: Sequence[int]) -> list[int]:
        """One of `values` for each prompt, sampled token by token under Outlines."""
        answers, tokens = self._ask(prompts, values)
        requests = [Writing(each, seed, answers.longest + 1) for each, seed in zip(tokens, seeds, strict=True)]
        return [answers.value_of(each) for each in _all(self.constrain(requests, answers, temperature), requests)]

    def generate(
        self,
        prompts: Sequence[Prompt],
        budgets: Sequence[int],
        temperature: float,
        seeds: Sequence[int],
        stop: str | None = None,
    ) -> list[Completion]:
        """Free text after each opening. It is never shared between prompts."""
        requests = [
            Writing(self._fitting(self.chat.tokens(prompt), budget), seed, budget)
            for prompt, seed, budget in zip(prompts, seeds, budgets, strict=True)
        ]
        return _all(self.write(requests, temperature, stop), requests)

    def forget(self) -> None:
        """Drop all that earlier requests left behind, so that a benchmark starts cold."""
        self._scored.clear()
        self.computed = 0

    def _ask(self, prompts: Sequence[Prompt], values: range) -> tuple[Answers, list[Tokens]]:
        # One call asks one kind of question, so all its openings end alike.
        answers = self.chat.answers(prompts[0].opening, values, prompts[0].closing)
        return answers, [self._fitting(self.chat.tokens(prompt, answers), answers.longest + 1) for prompt in prompts]

    def _fitting(self, tokens: Tokens, reply: int) -> Tokens:
        if len(tokens) + reply > self.context:
            raise RunError(
                f"a prompt of {len(tokens)} tokens and a reply of {reply} do not fit the context of {self.context}"
            )
        return tokens

    @abstractmethod
    def read(self, prompts: list[Tokens], prefixes: list[Prefix], ids: list[int]) -> Floats:
        """Raw log-probabilities [prompt, prefix, id] of `ids`, after each prompt followed by each prefix."""

    @abstractmethod
    def constrain(self, requests: list[Writing], answers: Answers, temperature: float) -> list[Tokens]:
        """The tokens of one answer to each request, sampled under `answers`."""

    @abstractmethod
    def write(self, requests: list[Writing], temperature: float, stop: str | None) -> list[Completion]:
        """Unconstrained text for each request, up to and including `stop`."""

    @abstractmethod
    def close(self) -> None:
        """Free the model."""


def _all(replies: list[Any], requests: list[Writing]) -> list[Any]:
    if len(replies) != len(requests):
        raise RunError(f"the engine gave {len(replies)} replies to {len(requests)} requests")
    return replies
