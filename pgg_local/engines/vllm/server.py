"""A model behind `vllm serve`. We render and tokenise the prompts, so it is asked exactly what `engine=vllm` is."""

import asyncio
import json
import logging
import math
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgg_local.caveats import Caveat
from pgg_local.config.choices import HUB_ID
from pgg_local.config.identity import SPEED_ARGS
from pgg_local.config.model import Model, is_path
from pgg_local.engines.answers import Answers, Floats, Prefix, Readings, Tokens, Wanted
from pgg_local.engines.base import SamplingRequest, Variant, adapters_in
from pgg_local.engines.connection import Connection, RefusedError, settings
from pgg_local.engines.files import hub
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.hardware import SERVER
from pgg_local.engines.messages import Completion, Message, Prompt
from pgg_local.engines.running import EngineSpec
from pgg_local.engines.scheduling import run_async
from pgg_local.engines.vllm.engine import uses_deep_gemm, with_fp32_head
from pgg_local.engines.vllm.requests import Reply, Request, RequestEngine, reading_plan
from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

KEY_VARIABLE = "VLLM_API_KEY"
_SUPPORTED = "The only server that is supported is `vllm serve`, version 0.32 or later."
# What `vllm serve` writes for minus infinity.
_FLOOR = -9999.0
# The likeliest of a million tokens has at least this log-probability.
_LEAST_TOP = -14.0
# A server that does not tell the size of its cache is taken to hold this much for each request at once.
_USUAL_TOKENS = 2048
_ALWAYS = {"return_token_ids": True, "return_tokens_as_token_ids": True, "watermarking": False}
_QUESTIONS = ("Pick a number from 0 to 10.", "What is 3 + 4?", "Rate the caf\u00e9, 10 being best.")
_SAMPLE = " ".join(_QUESTIONS)
# No model writes this unless it is made to.
_FORCED_TEXT = "q7x3z"
#: An entry of `/v1/models`. Those with a `parent` are LoRA adapters.
Card = dict[str, Any]


class Served(NamedTuple):
    """A model as a server lists it."""

    #: What requests must call it.
    name: str
    context: int | None
    #: Whether the server showed that it loaded our very revision.
    verified: bool


def _source(card: Card) -> tuple[str | None, str | None]:
    """The Hub id and the commit that the server loaded, as far as it tells."""
    root = str(card.get("root") or "")
    return hub.snapshot_of(root) or (root if HUB_ID.fullmatch(root) else None, None)


def _visible(card: Card, config: str = "config.json") -> Path | None:
    """The folder that the server loaded, where this machine sees it too."""
    root = Path(str(card.get("root") or ""))
    return root if root.is_absolute() and os.access(root / config, os.F_OK) else None


def _known_as(card: Card) -> str:
    """An alias can say anything, so what was loaded comes first."""
    return _source(card)[0] or str(card["id"])


def identify(cards: list[Card], model: Model, url: str) -> Served:
    """The entry that is `model`."""
    bases = [card for card in cards if not card.get("parent")]
    if model.is_local:
        fitting = [card for card in bases if _visible(card) or card["id"] in (model.id, model.display_name)]
    else:
        fitting = [card for card in bases if _known_as(card).lower() == model.id.lower()]
    if not fitting and not any("root" in card for card in cards):
        raise UserError(f"the server at {url} does not list {model.id}, and does not look like vLLM. {_SUPPORTED}")
    if not fitting:
        held = ", ".join(dict.fromkeys(map(_known_as, bases))) or "no model"
        raise UserError(
            f"the server at {url} holds {held:.200}, not {model.id}. Check the url. "
            f"If it loaded a copy from a folder, give it the full path and --served-model-name {model.id}."
        )
    card = fitting[0]
    folder, revision = _visible(card), _source(card)[1]
    if model.is_local:
        revision = hub.content_hash(folder) if folder else None
    if revision and revision != model.revision:
        fix = f"Serve {model.id}" + ("" if model.is_local else f" with --revision {model.revision}")
        raise UserError(f"the server at {url} holds revision {revision} and this run needs {model.revision}. {fix}.")
    return Served(str(card["id"]), card.get("max_model_len"), bool(revision))


def _is_adapter(card: Card, adapter: Adapter) -> bool | None:
    """Whether an entry holds our very adapter, or None where it does not show what it holds."""
    folder = _visible(card, hub.ADAPTER_CONFIG)
    source, commit = _source(card)
    if is_path(adapter.id):
        return hub.adapter_hash(folder) == adapter.revision if folder else None
    if commit:
        return commit == adapter.revision
    if folder:
        return hub.adapter_hash(folder) == hub.adapter_hash(adapter.folder())
    return False if source and source.lower() != adapter.id.lower() else None


def identify_adapter(cards: list[Card], adapter: Adapter, url: str) -> Served:
    """The entry that is `adapter`. A name counts only where the files cannot be seen."""
    loaded = [(card, _is_adapter(card, adapter)) for card in cards if card.get("parent")]
    names = {adapter.name, adapter.id, Path(adapter.id).name}
    shown = [card for card, same in loaded if same]
    named = [card for card, same in loaded if same is None and names & {card["id"], card.get("root")}]
    if not shown and not named:
        held = ", ".join(f"{card['id']} from {card.get('root')}" for card, _ in loaded) or "no adapter"
        raise UserError(
            f"the server at {url} does not hold the adapter {adapter.id} at this run's revision. It has {held:.300}. "
            f"Start it with --enable-lora --lora-modules {shlex.quote(f'{adapter.name}={adapter.id}')}."
        )
    return Served(str((shown or named)[0]["id"]), None, bool(shown))


class ServerEngine(RequestEngine):
    """Checks a server, and then sends it our requests."""

    def __init__(self, spec: EngineSpec, variants: Sequence[Variant]) -> None:
        model, adapters = spec.checkpoint.model, adapters_in(variants)
        concurrency, timeout, retries = settings(model)
        self._server = Connection(str(model.url), KEY_VARIABLE, concurrency, timeout, retries)
        capacity = concurrency * min(spec.context, _USUAL_TOKENS)
        super().__init__(spec.checkpoint.chat, spec.context, capacity, {"engine": SERVER, "device": "a server"})
        conversations = [(Message("system", "Hi."), Message("user", question)) for question in _QUESTIONS]
        self._probes = [self.chat.tokens(Prompt(messages)) for messages in conversations]
        self._constraint_check: asyncio.Task[None] | None = None
        try:
            self._identify(model, adapters)
            run_async(self._ask_for_extras(model))
            # Kept until a score is asked for, since such a server can still sample.
            self._cannot_score = run_async(self._check_scoring())
            if self._cannot_score:
                run_async(self._check_constraint())
            else:
                overrides = json.dumps(with_fp32_head({}, hub.description_folder(model)))
                self.check_logits(self._probes, str(self._server), f" Start it with --hf-overrides '{overrides}'.")
                self.check_adapters(adapters)
        except RefusedError as error:
            raise UserError(f"{error}. {_SUPPORTED}") from None
        if uses_deep_gemm():  # A job's servers have this environment too.
            self.details["deep_gemm"] = True

    def _identify(self, model: Model, adapters: Sequence[Adapter]) -> None:
        """Find the base and each adapter in the server's list."""
        url = self._server.url
        try:
            cards = run_async(self._server.ask("/v1/models", retries=2))["data"]
            base = identify(cards, model, url)
            self._served = {None: base} | {adapter: identify_adapter(cards, adapter, url) for adapter in adapters}
        except (RefusedError, LookupError, TypeError, AttributeError):
            raise UserError(f"{url}/v1/models lists no models. {_SUPPORTED}") from None
        if base.context and base.context < self.context:
            raise UserError(
                f"a game can take {self.context:,} tokens, and {self._server} takes {base.context:,}. "
                f"Start it with --max-model-len {self.context}."
            )
        unverified = [adapter for adapter, entry in self._served.items() if not entry.verified]
        for adapter in unverified:
            claim = f"its adapter is {adapter.id}" if adapter else f"its revision is {model.revision}"
            text = f"the server of {model.id} does not show that {claim}. The run takes it on trust."
            self.caveats.append(Caveat("Unverified weights", text))
        self.details |= {"dtype": None, "context": base.context, "vllm": None, "revision_verified": not unverified}
        log.info("Using %s at %s.", model.id, url)
        if model.dtype != "auto" or model.quantization or model.engine_args.keys() - SPEED_ARGS:
            log.info("The server's own flags set its dtype and quantisation, and it does not report them.")

    async def _ask_for_extras(self, model: Model) -> None:
        """Learn its version and the size of its cache, and check its vocabulary, as far as a gateway lets us."""
        unavailable = suppress(RunError, UserError, LookupError, TypeError)
        with unavailable:
            self.details["vllm"] = (await self._server.ask("/version", retries=0))["version"]
        with unavailable:
            metrics = (await self._server.request("/metrics", retries=0)).text
            sizes = re.findall(r'^vllm:cache_config_info\{.*\bkv_cache_size_tokens="(\d+)"', metrics, re.MULTILINE)
            self.capacity = int(sizes[0]) or self.capacity
        theirs = _SAMPLE
        with unavailable:
            body = {"model": self._served[None].name, "prompt": _SAMPLE, "add_special_tokens": False}
            theirs = self.chat.decode((await self._server.ask("/tokenize", body, retries=0))["tokens"])
        # Only letters count: Transformers builds some tokenizers to lose spaces, which the ids that we send do not.
        if re.findall("[A-Za-z0-9]", theirs) != re.findall("[A-Za-z0-9]", _SAMPLE):
            raise UserError(f"{self._server} has another vocabulary than {model.id}. Check which model it loaded.")

    async def _check_scoring(self) -> str | None:
        """Why the server cannot score exactly, if it cannot."""
        ids = sorted({self.chat.encode_afresh(char)[-1] for char in "0123456789AITY}"})
        ((_, sampling),) = reading_plan({(): ids})

        async def read_allowing(allowed: Tokens | None) -> list[Reply]:
            rule = {"allowed_token_ids": allowed}
            return await self.complete([Request(prompt, sampling | rule) for prompt in self._probes])

        try:
            free, forced = await read_allowing(None), await read_allowing(ids[:1])
        except RefusedError as error:
            return f"{error} when asked for log-probabilities. Use vLLM 0.32 or later"
        if not all(reply.logprobs and reply.logprobs[0].keys() >= set(ids) for reply in free + forced):
            return f"{self._server} leaves out log-probabilities that exact scoring needs. Use vLLM 0.32 or later"
        if any(reply.tokens != ids[:1] for reply in forced):
            return f"{self._server} ignores allowed_token_ids, which exact scoring needs. Use vLLM 0.32 or later"
        # A free row has the likeliest token, which tells log-probabilities from logits. Forcing must not show in a row.
        rows = [np.array(list(reply.logprobs[0].values())) for reply in free]
        is_normalised = all(row.max() >= _LEAST_TOP and np.logaddexp.reduce(row) <= 1e-3 for row in rows)
        if not is_normalised or not all(min(reply.logprobs[0].values()) > _FLOOR for reply in forced):
            return f"{self._server} does not give raw log-probabilities. Start it with --logprobs-mode raw_logprobs"
        return None

    async def _check_constraint(self) -> None:
        """Refuse a server that drops constraints, by forcing text that no model would write unaided."""
        prompt, token = self._probes[0], self.chat.encode_afresh(_FORCED_TEXT)[-1]
        pattern = {"structured_outputs": {"regex": _FORCED_TEXT}, "max_tokens": 2 * len(_FORCED_TEXT)}
        only = {"allowed_token_ids": [token], "max_tokens": 2}
        spelt, narrowed = await self.complete(
            [Request(prompt, {"temperature": 0.0} | rule) for rule in (pattern, only)]
        )
        text = self.chat.decode([written for written in spelt.tokens if written not in self.chat.eos])
        if text.strip() != _FORCED_TEXT or narrowed.tokens != [token, token]:
            raise UserError(f"{self._server} ignores the constraint on its answers. Use vLLM 0.32 or later.")

    async def read_async(self, prompts: list[Tokens], wanted: Wanted, variant: Variant) -> Readings:
        if self._cannot_score:
            raise UserError(f"{self._cannot_score}, or use decoding=sample.")
        return await super().read_async(prompts, wanted, variant)

    async def constrain_async(self, batch: list[SamplingRequest], answers: Answers, temperature: float) -> list[Tokens]:
        if not self._constraint_check or self._constraint_check.cancelled():
            self._constraint_check = asyncio.create_task(self._check_constraint())
        await self._constraint_check
        return await super().constrain_async(batch, answers, temperature)

    def read_cold(
        self, batches: list[list[Tokens]], prefixes: list[Prefix], ids: list[int], variant: Variant
    ) -> Floats | None:
        with suppress(RefusedError):  # A gateway may refuse a request with a salt.
            return None if self._cannot_score else super().read_cold(batches, prefixes, ids, variant)
        return None

    def write_cold(self, request: SamplingRequest) -> Completion | None:
        with suppress(RefusedError):
            return super().write_cold(request)
        return None

    async def submit(self, requests: list[Request]) -> list[Reply]:
        return await asyncio.gather(*map(self._post, requests))

    async def _post(self, request: Request) -> Reply:
        tokens, sampling, variant = request
        body = {"model": self._served[variant.adapter].name, "prompt": tokens, **sampling, **_ALWAYS}
        if variant.salt:
            body["cache_salt"] = variant.salt
        answer = await self._server.ask("/v1/completions", body)
        try:
            (choice,) = answer["choices"]
            logprobs = list(map(_by_token, (choice.get("logprobs") or {}).get("top_logprobs") or []))
            reply = Reply(list(choice["token_ids"]), logprobs, choice["finish_reason"], choice.get("stop_reason"))
            read = answer["usage"]["prompt_tokens"]
        except (LookupError, TypeError, ValueError, AttributeError):
            raise RefusedError(f"{self._server} does not answer as `vllm serve` 0.32 or later does") from None
        if read != len(tokens):
            raise RunError(f"{self._server} read {read} tokens of a prompt of {len(tokens)}")
        if reply.finish_reason == "length" and len(reply.tokens) < sampling["max_tokens"]:
            raise RunError(f"{self._server} cut a reply short of its budget. Start it with --generation-config vllm")
        return reply


def _by_token(row: dict[str, float]) -> dict[int, float]:
    """One position's log-probabilities, with the server's floor undone. A NaN stays one, to be refused later."""
    return {
        int(token.removeprefix("token_id:")): -math.inf if value <= _FLOOR else value
        for token, value in row.items()
        if token.startswith("token_id:")
    }
