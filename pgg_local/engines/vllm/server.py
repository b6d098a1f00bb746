"""A model behind `vllm serve`. We render and tokenise the prompts, so it is asked exactly what `engine=vllm` is."""

import asyncio
import json
import logging
import math
import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from pgg_local.config.identity import SPEED_ARGS
from pgg_local.config.schema import Model
from pgg_local.engines.answers import Answers, Floats, Prefix, Tokens
from pgg_local.engines.base import Writing
from pgg_local.engines.files import hub
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.threads import in_new_thread
from pgg_local.engines.vllm import server_checks
from pgg_local.engines.vllm.connection import Connection, ForeignReplyError, RefusedError
from pgg_local.engines.vllm.engine import uses_deep_gemm, with_fp32_head
from pgg_local.engines.vllm.requests import Reply, Request, RequestEngine, reading
from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

# A server that does not tell the size of its cache is taken to hold this much for each request at once.
_USUAL_TOKENS = 2048
_DEFAULTS = {"concurrency": 256, "timeout": 600, "retries": 6}
_ALWAYS = {"return_token_ids": True, "return_tokens_as_token_ids": True, "watermarking": False}
_QUESTIONS = ("Pick a number from 0 to 10.", "What is 3 + 4?", "Rate the caf\u00e9, 10 being best.")
# No model writes this unless it is made to.
_FORCED_TEXT = "q7x3z"


def settings(model: Model) -> tuple[int, float, int]:
    """The concurrency, timeout and retries that `model` is asked with."""
    concurrency, timeout, retries = (model.engine_args.get(name, value) for name, value in _DEFAULTS.items())
    if type(concurrency) is not int or not 1 <= concurrency <= 1000:
        raise UserError("engine_args.concurrency must be a whole number from 1 to 1000. Change it.")
    if type(timeout) not in (int, float) or not 0 < timeout <= 86_400:
        raise UserError("engine_args.timeout must be a number of seconds, over 0 and up to 86400. Change it.")
    if type(retries) is not int or not 0 <= retries <= 100:
        raise UserError("engine_args.retries must be a whole number from 0 to 100. Change it.")
    return concurrency, timeout, retries


class ServerEngine(RequestEngine):
    """Checks a server, and then sends it our requests."""

    def __init__(self, checkpoint: Checkpoint, context: int, adapters: Sequence[Adapter] = ()) -> None:
        model = checkpoint.model
        assert model.url
        concurrency, timeout, retries = settings(model)
        self._connection = Connection(model.url, concurrency, timeout, retries)
        self._server = f"the server at {self._connection.url}"
        self._constraint_check: Future[None] | None = None
        self._fp32_head = json.dumps(with_fp32_head({}, hub.description_folder(model)))
        try:
            served = self._identify(model, context, adapters)
            self._names = {adapter: each.name for adapter, each in served.items()}
            details = {
                "engine": "server",
                "device": "a server",
                "dtype": None,
                "vllm": self._optional("/version", "version"),
                "revision_verified": all(each.verified for each in served.values()),
            }
            if uses_deep_gemm():  # A job's servers have this environment too.
                details["deep_gemm"] = True
            capacity = self._cache_tokens() or concurrency * min(context, _USUAL_TOKENS)
            super().__init__(checkpoint.chat, context, capacity, details)
            self._check_tokenizer(model)
            # Kept until a score is asked for, since such a server can still sample.
            self._cannot_score = self._check_scoring()
            if self._cannot_score:
                self._check_constraint()
            else:
                self.check_adapters(adapters)
        except BaseException as error:
            self.close()
            if isinstance(error, ForeignReplyError | RefusedError):
                raise UserError(f"{error}. {server_checks.SUPPORTED}") from None
            raise

    def _identify(
        self, model: Model, context: int, adapters: Sequence[Adapter]
    ) -> dict[Adapter | None, server_checks.Served]:
        """The entries of the server's list for the base and for each adapter."""
        url = self._connection.url
        try:
            cards = self._connection.json(self._connection.ask("/v1/models", retries=2))["data"]
            served = server_checks.identify(cards, model, url)
            own = {adapter: server_checks.identify_adapter(cards, served, adapter, url) for adapter in adapters}
        except (RefusedError, LookupError, TypeError, AttributeError):
            raise UserError(f"{url}/v1/models lists no models. {server_checks.SUPPORTED}") from None
        if served.context and served.context < context:
            raise UserError(
                f"a game can take {context:,} tokens, and {self._server} takes {served.context:,}. "
                f"Start it with --max-model-len {context}."
            )
        log.info("Using %s at %s.", model.id, url)
        if not served.verified:
            log.warning("%s does not tell its revision. The run records %s on trust.", self._server, model.revision)
        for adapter in (adapter for adapter in adapters if not own[adapter].verified):
            log.warning("%s does not show that its adapter is %s. The run takes it on trust.", self._server, adapter.id)
        if model.dtype != "auto" or model.quantization or model.engine_args.keys() - SPEED_ARGS:
            log.info("The server's own flags set its dtype and quantisation, and it does not report them.")
        return dict([(None, served), *own.items()])

    def _optional(self, path: str, field: str, body: dict[str, Any] | None = None) -> Any:
        """A field of an endpoint's reply, or None where a gateway does not pass that endpoint on."""
        with suppress(RunError, UserError, LookupError, TypeError):
            return self._connection.json(self._connection.ask(path, body, retries=0))[field]
        return None

    def _cache_tokens(self) -> int | None:
        with suppress(RunError, UserError):
            metrics = self._connection.ask("/metrics", retries=0).text
            if found := re.search(r'^vllm:cache_config_info\{.*\bkv_cache_size_tokens="(\d+)"', metrics, re.MULTILINE):
                return int(found[1])
        return None

    def _check_tokenizer(self, model: Model) -> None:
        text = " ".join(_QUESTIONS)
        theirs = self._optional(
            "/tokenize", "tokens", {"model": self._names[None], "prompt": text, "add_special_tokens": False}
        )
        if theirs is not None and theirs != self.chat.encode_afresh(text):
            raise UserError(f"{self._server} has another vocabulary than {model.id}. Check which model it loaded.")

    def _probes(self) -> list[Tokens]:
        return [self.chat.tokens(Prompt((Message("system", "Hi."), Message("user", text)))) for text in _QUESTIONS]

    def _check_scoring(self) -> str | None:
        """Why the server cannot score exactly, if it cannot."""
        ids = sorted({self.chat.encode_afresh(char)[-1] for char in "0123456789AITY}"})
        plain = reading(self._probes(), [()], ids)
        free = [Request(tokens, sampling | {"allowed_token_ids": None}) for tokens, sampling, *_ in plain]
        forced = [Request(tokens, sampling | {"allowed_token_ids": ids[:1]}) for tokens, sampling, *_ in plain]
        try:
            replies = self.complete(free + forced)
        except RefusedError as error:
            return f"{error} when asked for log-probabilities. Use vLLM 0.32 or later"
        if not all(reply.logprobs and reply.logprobs[0].keys() >= set(ids) for reply in replies):
            return f"{self._server} leaves out log-probabilities that exact scoring needs. Use vLLM 0.32 or later"
        if any(reply.tokens != ids[:1] for reply in replies[len(free) :]):
            return f"{self._server} ignores allowed_token_ids, which exact scoring needs. Use vLLM 0.32 or later"
        rows = [reply.logprobs[0] for reply in replies]
        if not server_checks.are_raw(rows[: len(free)], rows[len(free) :]):
            return f"{self._server} does not give raw log-probabilities. Start it with --logprobs-mode raw_logprobs"
        self.details["rounded_logits"] = server_checks.are_rounded(rows[: len(free)])
        if self.details["rounded_logits"]:
            log.warning(
                "%s rounds its logits to 16 bits. All games of a cell share their first prompt, so that biases "
                "the effect. Start it with --hf-overrides '%s'.",
                self._server,
                self._fp32_head,
            )
        return None

    def _check_constraint(self) -> None:
        """Refuse a server that drops constraints, by forcing text that no model would write unaided."""
        prompt, token = self._probes()[0], self.chat.encode_afresh(_FORCED_TEXT)[-1]
        pattern = {"structured_outputs": {"regex": _FORCED_TEXT}, "max_tokens": 2 * len(_FORCED_TEXT)}
        only = {"allowed_token_ids": [token], "max_tokens": 2}
        spelt, narrowed = self.complete([Request(prompt, {"temperature": 0.0} | each) for each in (pattern, only)])
        if spelt.text.strip() != _FORCED_TEXT or narrowed.tokens != [token, token]:
            raise UserError(f"{self._server} ignores the constraint on its answers. Use vLLM 0.32 or later.")

    async def read_async(
        self, prompts: list[Tokens], prefixes: list[Prefix], ids: list[int], adapter: Adapter | None
    ) -> Floats:
        if self._cannot_score:
            raise UserError(f"{self._cannot_score}, or use decoding=sample.")
        return await super().read_async(prompts, prefixes, ids, adapter)

    async def constrain_async(self, requests: list[Writing], answers: Answers, temperature: float) -> list[Tokens]:
        self._constraint_check = self._constraint_check or in_new_thread(self._check_constraint)
        await asyncio.shield(asyncio.wrap_future(self._constraint_check))
        return await super().constrain_async(requests, answers, temperature)

    def read_cold(
        self, batches: list[list[Tokens]], prefixes: list[Prefix], ids: list[int], adapter: Adapter | None
    ) -> Floats | None:
        with suppress(RefusedError):  # A gateway may refuse a request with a salt.
            return None if self._cannot_score else super().read_cold(batches, prefixes, ids, adapter)
        return None

    def submit(self, requests: list[Request]) -> Future[list[Reply]]:
        bodies = [
            {"model": self._names[adapter], "prompt": tokens, **sampling, **_ALWAYS}
            | ({"cache_salt": salt} if salt else {})
            for tokens, sampling, adapter, salt in requests
        ]
        return self._connection.post_all("/v1/completions", bodies, lambda found: [*map(self._reply, found, requests)])

    def _reply(self, answer: Any, request: Request) -> Reply:
        try:
            (choice,) = answer["choices"]
            logprobs = [
                {
                    int(token.removeprefix("token_id:")): value if value > server_checks.FLOOR else _infinite(value)
                    for token, value in row.items()
                    if token.startswith("token_id:")
                }
                for row in (choice.get("logprobs") or {}).get("top_logprobs") or []
            ]
            tokens, read = list(choice["token_ids"]), answer["usage"]["prompt_tokens"]
            reply = Reply(choice["text"], tokens, logprobs, choice["finish_reason"], choice.get("stop_reason"))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ForeignReplyError(f"{self._server} does not answer as `vllm serve` 0.32 or later does") from None
        if read != len(request.tokens):
            raise RunError(f"{self._server} read {read} tokens of a prompt of {len(request.tokens)}")
        if reply.finish_reason == "length" and len(tokens) < request.sampling["max_tokens"]:
            raise RunError(f"{self._server} cut a reply short of its budget. Start it with --generation-config vllm")
        return reply

    def close(self) -> None:
        self._connection.close()


def _infinite(value: float) -> float:
    """Undo the server's floor. A NaN stays one, to be refused with the others."""
    return value if math.isnan(value) else -math.inf
