"""What every engine implements: three coroutines over tokens."""

import bisect
import math
import secrets
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pgg_local.caveats import Caveat
from pgg_local.config.model import Model, Steering
from pgg_local.config.schema import Sampler
from pgg_local.engines.answers import Answers, Floats, Prefix, Readings, Tokens, Wanted
from pgg_local.engines.chat import Chat
from pgg_local.engines.files import adapters
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.messages import Completion, Distribution, Finish
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import RunError


class Variant(NamedTuple):
    """What a seat puts on an engine's weights. Two variants never share cached keys."""

    adapter: Adapter | None = None
    steering: Steering | None = None
    #: Sets it apart from an otherwise equal variant.
    salt: str | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        """The variant of a model whose files have been read."""
        return cls(adapters.of(model), model.steering if model.steers else None)

    def cold(self) -> Self:
        """The same with a salt of its own. Its requests find nothing in the cache, and leave nothing for a game."""
        return self._replace(salt=secrets.token_hex(16))


#: The weights as they are.
BARE = Variant()


def adapters_in(variants: Iterable[Variant]) -> list[Adapter]:
    return list(dict.fromkeys(variant.adapter for variant in variants if variant.adapter))


def steerings_in(variants: Iterable[Variant]) -> list[Steering]:
    return list(dict.fromkeys(variant.steering for variant in variants if variant.steering))


class SamplingRequest(NamedTuple):
    """One request to sample tokens."""

    tokens: Tokens
    seed: int
    budget: int
    top_p: float = 1.0
    variant: Variant = BARE


class Engine(ABC):
    """Loaded weights that read, sample and write for a batch of token sequences. A batch has one variant."""

    #: Whether it batches by itself, in another process, and so takes requests as they come.
    streams = False
    #: The most conversations that its cache holds, however short they are.
    slots: float = math.inf
    #: How it draws a token, where that is ours to choose.
    sampler: Sampler = "gumbel"

    def __init__(self, chat: Chat, context: int, capacity: int, details: dict[str, Any]) -> None:
        #: For its tokenizer. Prompts are rendered by each `LanguageModel`, with a template of its own.
        self.chat = chat
        #: The longest sequence that it takes, and the number of tokens that its cache holds.
        self.context, self.capacity = context, capacity
        #: For the journal's header: at least `engine`, `device` and `dtype`. A server adds the `context` that it has.
        self.details = details
        #: What its start gave reason to doubt. Each run that uses it records these.
        self.caveats: list[Caveat] = []
        #: Tokens that went through the model, where the engine can tell.
        self.computed = 0
        #: Recent scores with their prompts' lengths, oldest first. They are here so that they last through a sweep.
        self.scored: OrderedDict[Hashable, tuple[Distribution, int]] = OrderedDict()
        #: The batch noise of each set of prompts for which it was measured.
        self.noise: dict[Hashable, float] = {}

    @abstractmethod
    async def read_async(self, prompts: list[Tokens], wanted: Wanted, variant: Variant) -> Readings:
        """The raw log-probabilities of the tokens that are `wanted`, after each prompt followed by each prefix."""

    @abstractmethod
    async def constrain_async(self, batch: list[SamplingRequest], answers: Answers, temperature: float) -> list[Tokens]:
        """The tokens of one answer to each request, sampled under `answers`."""

    @abstractmethod
    async def write_async(self, batch: list[SamplingRequest], temperature: float, stop: str | None) -> list[Completion]:
        """Unconstrained text for each request, up to and including `stop`."""

    def forget(self) -> None:
        """Drop all that earlier requests left behind, so that the next ones start cold."""
        self.scored.clear()
        self.computed = 0

    def close(self) -> None:  # noqa: B027
        """Free the model, if it is ours."""

    def read(self, prompts: list[Tokens], prefixes: list[Prefix], ids: list[int], variant: Variant = BARE) -> Floats:
        """The table [prompt, prefix, id] of raw log-probabilities, for the checks that run before the games."""
        readings = run_async(self.read_async(prompts, dict.fromkeys(prefixes, ids), variant))
        return np.stack([readings[prefix] for prefix in prefixes], axis=1)

    def read_each(self, requests: Sequence[tuple[Tokens, Variant]], ids: list[int]) -> Floats:
        """The table [prompt, id] for prompts that each have their own variant. vLLM reads them in one batch."""
        return np.stack([self.read([prompt], [()], ids, variant)[0, 0] for prompt, variant in requests])

    def read_cold(
        self, batches: list[list[Tokens]], prefixes: list[Prefix], ids: list[int], variant: Variant
    ) -> Floats | None:
        """`read` of the last of `batches`, which share cached keys only with each other. None if it cannot be done."""
        cold = variant.cold()
        return [self.read(prompts, prefixes, ids, cold) for prompts in batches][-1]

    def write_cold(self, request: SamplingRequest) -> Completion | None:
        """The likeliest text for a request that shares cached keys with no other. None if it cannot be done."""
        return run_async(self.write_async([request._replace(variant=request.variant.cold())], 0.0, None))[0]

    def completion(self, tokens: Tokens, finish: Finish, stop: str | None) -> Completion:
        """Written tokens as text, cut after the first `stop`. `finish` is why the engine says that they end."""
        # Decoded after a letter, because sentencepiece drops a space at the start of a text.
        letter = self.chat.encode_afresh("a")
        start = len(self.chat.decode(letter))

        def text_of(count: int) -> str:
            return self.chat.decode(letter + tokens[:count])[start:]

        text = text_of(len(tokens))
        if finish == "eos" and not (stop and text.endswith(stop)):  # A stop may itself end the turn, and is then kept.
            text = text_of(len(tokens) - 1)
        if stop and stop in text:
            # vLLM writes on past a stop that its own tokenizer garbles.
            count = bisect.bisect_left(range(len(tokens)), True, key=lambda length: stop in text_of(length))
            return Completion(text[: text.index(stop) + len(stop)], count, "stop")
        if finish == "stop":
            raise RunError(f"the engine stopped at {stop!r}, which its tokens do not spell in our tokenizer")
        return Completion(text, len(tokens), finish)
