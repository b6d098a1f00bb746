"""Our requests in vLLM's terms. Its engine and `vllm serve` take the same sampling parameters."""

import asyncio
import itertools
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgg_local.engines.answers import Answers, Floats, Prefix, Readings, Tokens, Wanted
from pgg_local.engines.base import BARE, Engine, SamplingRequest, Variant
from pgg_local.engines.files import lora
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.messages import Completion, Finish
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

#: vLLM gives the log-probabilities of at most this many chosen tokens in one request.
MOST_IDS = 128
# All stated, because a server fills what is left out from the model's generation_config.json.
_PLAIN: dict[str, Any] = {"n": 1, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
_PLAIN |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
# Logits of 1 or more in bfloat16 or float16 are multiples of this.
_GRID = 2.0**-10


class Request(NamedTuple):
    """A prompt's token ids, with vLLM's sampling parameters."""

    tokens: Tokens
    sampling: dict[str, Any]
    variant: Variant = BARE


class Reply(NamedTuple):
    """What vLLM generated for one request. Its text is left out, since Transformers builds some tokenizers wrongly."""

    tokens: Tokens
    #: Token id to raw log-probability, for each generated position.
    logprobs: list[dict[int, float]]
    finish_reason: str | None
    stop_reason: str | int | None

    @property
    def finish(self) -> Finish:
        if self.finish_reason == "length":
            return "length"
        return "stop" if isinstance(self.stop_reason, str) else "eos"


def visits(wanted: Wanted, can_force: Callable[[int], bool] = lambda _: True) -> Iterator[list[Prefix]]:
    """Group prefixes into requests. One that is made to emit a token also reads the position after that token."""
    left = list(wanted)
    while left:
        visit = [left.pop(0)]
        child = next((prefix for prefix in left if prefix[:-1] == visit[0] and can_force(prefix[-1])), None)
        if child:
            left.remove(child)
            visit.append(child)
        yield visit


def reading_plan(wanted: Wanted) -> Iterator[tuple[list[Prefix], dict[str, Any]]]:
    """The prefixes that each of a prompt's requests reads, with its sampling parameters.

    Raw log-probabilities are taken before `allowed_token_ids` applies, so forcing a token changes none.
    """
    for visit in visits(wanted):
        ids = sorted({token for prefix in visit for token in wanted[prefix]})
        for first in range(0, len(ids), MOST_IDS):
            part = ids[first : first + MOST_IDS]
            sampling = _PLAIN | {"temperature": 0.0, "logprobs": 0, "ignore_eos": True, "max_tokens": len(visit)}
            yield visit, sampling | {"logprob_token_ids": part, "allowed_token_ids": list(visit[-1][-1:]) or part}


def _sampled(request: SamplingRequest, temperature: float, rules: dict[str, Any]) -> Request:
    sampling = {"temperature": temperature, "top_p": request.top_p, "seed": request.seed, "max_tokens": request.budget}
    return Request(request.tokens, _PLAIN | sampling | rules, request.variant)


class RequestEngine(Engine):
    """An engine that is vLLM behind some transport."""

    streams = True

    @abstractmethod
    async def submit(self, requests: list[Request]) -> list[Reply]:
        """Send requests, beside any that are under way. The result has a reply to each, in order."""

    async def complete(self, requests: list[Request]) -> list[Reply]:
        replies = await self.submit(requests)
        for reply in replies:
            # A failed grammar comes back as empty text with the reason "error", and no exception.
            if reply.finish_reason not in ("stop", "length"):
                raise RunError(f"the engine ended a request with {reply.finish_reason!r} instead of an answer")
        return replies

    async def read_async(self, prompts: list[Tokens], wanted: Wanted, variant: Variant) -> Readings:
        return await self._read([(prompt, variant) for prompt in prompts], wanted)

    def read_each(self, requests: Sequence[tuple[Tokens, Variant]], ids: list[int]) -> Floats:
        return run_async(self._read(requests, {(): ids}))[()]

    async def _read(self, prompts: Sequence[tuple[Tokens, Variant]], wanted: Wanted) -> Readings:
        plan = list(reading_plan(wanted))
        requests = [
            Request([*prompt, *visit[0]], sampling, variant) for prompt, variant in prompts for visit, sampling in plan
        ]
        asked = itertools.product(range(len(prompts)), plan)
        rows: dict[Prefix, list[dict[int, float]]] = {prefix: [{} for _ in prompts] for prefix in wanted}
        for (number, (visit, _)), reply in zip(asked, await self.complete(requests), strict=True):
            forced = list(visit[-1][len(visit[0]) :])
            if reply.finish != "length" or len(reply.tokens) != len(visit) or reply.tokens[:-1] != forced:
                raise RunError("the engine cut a request short, or ignored the token that it was told to emit")
            for prefix, logprobs in zip(visit, reply.logprobs, strict=False):
                rows[prefix][number] |= logprobs  # Many ids come in several replies.
        try:
            return {
                prefix: np.array([[row[token] for token in tokens] for row in rows[prefix]])
                for prefix, tokens in wanted.items()
            }
        except KeyError:
            problem = "the engine left out log-probabilities that exact scoring needs"
            raise RunError(f"{problem}. Use vLLM 0.32 or later, or decoding=sample") from None

    async def constrain_async(self, batch: list[SamplingRequest], answers: Answers, temperature: float) -> list[Tokens]:
        if not answers.pattern:
            return await asyncio.gather(*(self._sample_in_steps(request, answers, temperature) for request in batch))
        # Under Outlines, and from only the tokens that exact scoring counts.
        constraint = {
            "structured_outputs": {"regex": answers.pattern},
            "allowed_token_ids": [*answers.ids, answers.eos],
            "stop_token_ids": [answers.eos],
        }
        replies = await self.complete([_sampled(request, temperature, constraint) for request in batch])
        return [reply.tokens for reply in replies]

    async def _sample_in_steps(self, request: SamplingRequest, answers: Answers, temperature: float) -> Tokens:
        """An answer, by one request for each token that is a choice. A regex would also allow other spellings."""
        tokens: Tokens = []
        while not answers.is_whole(tokens):
            drawn = allowed = answers.tree[tuple(tokens)]
            if len(allowed) > 1:
                # With one seed for all its steps, an answer's draws would share their random numbers.
                seed = int(np.random.SeedSequence([request.seed, len(tokens)]).generate_state(1)[0])
                step = request._replace(tokens=request.tokens + tokens, seed=seed, budget=1)
                (reply,) = await self.complete([_sampled(step, temperature, {"allowed_token_ids": allowed})])
                drawn = reply.tokens
            if len(drawn) != 1 or drawn[0] not in allowed:
                raise RunError("the engine gave no token, or one that ignores the constraint")
            tokens += drawn
        return tokens

    async def write_async(self, batch: list[SamplingRequest], temperature: float, stop: str | None) -> list[Completion]:
        # A stop that is a control token also goes by its id, which no tokenizer can hide.
        control = self.chat.encode_afresh(stop)[-1:] if stop and self.chat.control_token_in(stop) == stop else []
        ending = {
            "stop": [stop] if stop else [],
            "stop_token_ids": [*self.chat.eos, *control],
            "include_stop_str_in_output": False,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        replies = await self.complete([_sampled(request, temperature, ending) for request in batch])
        return [self.completion(reply.tokens, reply.finish, stop) for reply in replies]

    def check_logits(self, prompts: list[Tokens], name: str, advice: str = "") -> None:
        """Note whether the logits come out in 16 bits. This is measured, because a model can ignore `head_dtype`."""
        ids = sorted({self.chat.encode_afresh(digit)[-1] for digit in "0123456789"})
        steps = np.diff(np.sort(self.read(prompts, [()], ids))) / _GRID
        # A difference of float32 log-probabilities lands this near the grid 1 time in 25.
        self.details["rounded_logits"] = bool(np.mean(np.abs(steps - steps.round()) < 0.02) > 0.5)
        if self.details["rounded_logits"]:  # The report words this from the details, so it is no caveat.
            cause = "All games of a cell share their first prompt, so that biases the effect"
            log.warning("%s rounds its logits to 16 bits. %s.%s", name, cause, advice)

    def check_adapters(self, adapters: Sequence[Adapter]) -> None:
        """Refuse an adapter that changes nothing, or that reaches the bare model's requests in its batch."""
        if not adapters:
            return
        # Shorter than a block of the cache, so that each reading is computed alike.
        prompt, ids = self.chat.encode_afresh("1, 2, 3"), list(range(32))
        requests = [(prompt, Variant(adapter)) for adapter in (*adapters, None)]
        *adapted, bare = (self.read_each([request], ids)[0] for request in requests)
        beside = self.read_each(requests, ids)[-1]
        for adapter, alone in zip(adapters, adapted, strict=True):
            # vLLM passes over tensors whose names match none of its layers.
            if np.array_equal(alone, bare) and not lora.is_untrained(adapter.folder()):
                raise UserError(
                    f"vLLM ignores the adapter {adapter.id}, whose layers have other names than its own. "
                    "Merge it into its base, or use engine=transformers."
                )
            if np.abs(beside - alone).max() < np.abs(beside - bare).max() / 10:
                raise UserError(
                    f"vLLM also puts the adapter {adapter.id} on other requests in its batch. Give it more "
                    "max_loras than it has adapters, or use engine=transformers."
                )
