"""A GGUF model behind llama.cpp's `llama-server`: one that we start, or the one at its url.

The server has a few slots, each with the cache of one conversation. We send each prompt to the slot that it continues.
"""

import asyncio
import json
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pgg_local.caveats import Caveat
from pgg_local.config.gguf_header import parts, read_header
from pgg_local.config.schema import Model
from pgg_local.engines.answers import Answers, Floats, Prefix, Readings, Tokens, Wanted, checked
from pgg_local.engines.base import Engine, SamplingRequest, Variant
from pgg_local.engines.connection import Connection, RefusedError, settings
from pgg_local.engines.files import hub
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.hardware import LLAMA_SERVER, LLAMACPP, NO_LLAMA_SERVER, Placement, visible_devices
from pgg_local.engines.messages import Completion, Finish
from pgg_local.engines.running import EngineSpec
from pgg_local.engines.scheduling import run_async
from pgg_local.engines.supervisor import Supervised
from pgg_local.engines.template import PROBE
from pgg_local.engines.transformers.prefix_cache import common_length, packed
from pgg_local.engines.vllm.requests import visits
from pgg_local.errors import RunError, UserError

T = TypeVar("T")
#: Asks one slot to go on from some tokens, with some sampling parameters, and gives the server's reply.
Ask = Callable[[Tokens, dict[str, Any]], Awaitable[dict[str, Any]]]

KEY_VARIABLE = "LLAMA_API_KEY"
_SLOTS, _MOST_SLOTS, _CACHE_GB = 16, 256, 2
# The server also takes its flags from the environment. These choose the hardware, and others could change the model.
_HARDWARE_VARIABLE = re.compile(r"LLAMA_ARG_(THREADS|DEVICE|N_GPU_LAYERS|(N_)?CPU_MOE|MLOCK|MMAP)")
# We send token ids, so the server need not understand the file's chat template.
_NO_TEMPLATE = ["--no-jinja", "--chat-template", "chatml"]
# All stated, because a server fills what is left out from its own flags and from the file.
_PLAIN: dict[str, Any] = {"mirostat": 0, "dynatemp_range": 0, "grammar": "", "ignore_eos": False}
_PLAIN |= {"backend_sampling": False, "n_cache_reuse": 0, "n_indent": 0, "t_max_predict_ms": 0, "stop": []}
# The server parses each reply as a chat message, and fails on one that is not UTF-8. This parser reads nothing.
_PLAIN["chat_parser"] = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_FIELDS = ["tokens", "completion_probabilities", "stop_type", "tokens_evaluated", "id_slot", "timings"]
_FINISHES: dict[str, Finish] = {"limit": "length", "word": "stop"}
# The likeliest tokens whose log-probabilities each request returns. A legal token beyond them costs a second request.
_LISTED = 128
# A bias that lifts a token above all that lack it.
_BIAS = 100.0
# A further bias that makes one token certain to be written, and leaves the chances of the others within float32.
_LIFT = 20.0
_ANY_SLOT = -1
# What tokenizers most often differ on.
_SAMPLE = """{"reasoning": "It's 12.5, and I'd get 1,600.", "contribution": 10}\n\nRound 20:  café \u2013 (3 of 4)"""
# A prompt continues a slot's conversation if it starts with this share of it.
_CONTINUED = 0.9


def server_command(checkpoint: Checkpoint, path: Path, context: int, on_cpu: bool) -> list[str]:
    """How we start a server, but for its address. It has as many slots as fit `cache_gb`."""
    model = checkpoint.model
    # On a CPU, flash attention and a cache of 16 bits can each be several times slower for the few tokens of a turn.
    is_f32 = on_cpu or model.gguf == "F32"
    cache_bytes = model.engine_args.get("cache_gb", _CACHE_GB) * 2**30
    slot_bytes = context * (checkpoint.cache_bytes_per_token(4 if is_f32 else 2) or 1)
    slots = model.engine_args.get("concurrency") or min(max(int(cache_bytes // slot_bytes), 1), _SLOTS)
    slots = min(slots, _MOST_SLOTS)
    command = [LLAMA_SERVER, "--model", str(path), "--parallel", str(slots), "--ctx-size", str(slots * context)]
    # A conversation that has no slot waits in memory. The server saves it only if it does not pick slots by likeness.
    command += ["--cache-ram", str(math.ceil(cache_bytes / 2**20)), "--slot-prompt-similarity", "0", "--swa-full"]
    command += ["--no-webui", "--offline", "--verbosity", "1"]
    if is_f32:
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    return command + ([] if model.gpu_count else ["--device", "none", "--n-gpu-layers", "0"])


def _environment(placement: Placement) -> dict[str, str]:
    import torch

    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("LLAMA_ARG_") or _HARDWARE_VARIABLE.fullmatch(name)
    }
    # Left to itself, the server would take every core of a node, whatever its job was given.
    return {"LLAMA_ARG_THREADS": str(torch.get_num_threads())} | inherited | visible_devices(placement)


class LlamaServer:
    """A server of our own, on loopback and with a random key."""

    def __init__(self, command: Sequence[str], placement: Placement, timeout: float = 600) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        self.url, self.key = f"http://{host}:{port}", secrets.token_urlsafe(32)
        self.connection = Connection(self.url, KEY_VARIABLE, _MOST_SLOTS, timeout, 1, self.key)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = _environment(placement) | {KEY_VARIABLE: self.key}
        self._process = Supervised([*command, "--host", host, "--port", str(port)], environment, errors=self._log)

    def wait_until_ready(self) -> None:
        while not self.connection.is_ready():
            if self.last_words():
                raise UserError(f"{LLAMA_SERVER} cannot load this model: {self.last_words()}. A newer llama.cpp may.")
            time.sleep(0.1)

    def last_words(self) -> str | None:
        """The end of its log, if it has ended."""
        if self._process.running:
            return None
        self._log.seek(0)
        return " ".join(self._log.read().decode(errors="replace").split())[-600:].rstrip(".") or "it logged no error"

    def close(self) -> None:
        self._process.close()
        self._log.close()


def device(model: Model, placement: Placement) -> str:
    """The accelerators that the server's build finds. It lists a BLAS library as one with no memory."""
    if not shutil.which(LLAMA_SERVER):
        raise UserError(NO_LLAMA_SERVER)
    if not model.gpu_count:
        return "cpu"
    command = [LLAMA_SERVER, "--list-devices"]
    listed = subprocess.run(command, capture_output=True, text=True, env=_environment(placement)).stdout
    return ", ".join(re.findall(r"^ +\w+: (.+) \([1-9]\d* MiB", listed, re.MULTILINE)) or "cpu"


class LlamaCppEngine(Engine):
    """Starts or finds a server, checks it, and sends it our requests."""

    def __init__(self, spec: EngineSpec, path: Path, placement: Placement, variants: Sequence[Variant]) -> None:
        checkpoint, context = spec
        model = checkpoint.model
        _, timeout, retries = settings(model)
        hardware = "a server" if model.url else device(model, placement)
        super().__init__(checkpoint.chat, context, 0, {"engine": LLAMACPP, "device": hardware, "dtype": model.gguf})
        self._server = None
        if model.url:
            self._connection = Connection(model.url, KEY_VARIABLE, _MOST_SLOTS, timeout, retries)
        else:
            command = [*server_command(checkpoint, path, context, hardware == "cpu"), *_NO_TEMPLATE]
            self._server = LlamaServer(command, placement, timeout)
            self._connection = self._server.connection
        try:
            if self._server:
                self._server.wait_until_ready()
            run_async(self._check_server(model, path))
        except BaseException as error:
            self.close()
            if isinstance(error, RefusedError | LookupError | TypeError):
                problem = f"{self._connection} does not answer as that does: {error}"
                raise UserError(f"a GGUF model needs llama.cpp's {LLAMA_SERVER}, and {problem}.") from None
            raise

    async def _get(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return await self._connection.ask(path, body, retries=2)

    async def _check_server(self, model: Model, path: Path) -> None:
        """Learn the server's slots, and refuse one with too short a context, other weights or other tokens."""
        properties = await self._get("/props")
        self.slots, context = properties["total_slots"], properties["default_generation_settings"]["n_ctx"]
        self.capacity = self.slots * self.context
        self._empty_slots(salt=None)
        self.details |= {"context": context, "llama.cpp": properties["build_info"]}
        if context < self.context:
            raise UserError(
                f"a game can take {self.context:,} tokens, and a slot of {self._connection} holds {context:,}. "
                f"Start it with --parallel {self.slots} --ctx-size {self.capacity}."
            )
        if model.url:
            await self._check_weights(model, path, Path(properties["model_path"]))
        await self._check_tokens(self.chat.render(PROBE) + _SAMPLE)

    async def _check_weights(self, model: Model, ours: Path, theirs: Path) -> None:
        """Compare the server's file with ours: by content where this machine sees it, and else by size."""
        tensor_bytes = (await self._get("/v1/models"))["data"][0]["meta"]["size"]
        self.details["revision_verified"] = is_visible = theirs.is_absolute() and os.access(theirs, os.R_OK)
        differs = is_visible and hub.content_hash(theirs) != hub.content_hash(ours)
        if differs or tensor_bytes != sum(read_header(part).tensor_bytes for part in parts(ours)):
            raise UserError(f"{self._connection} holds {theirs.name!r}, which is not {model.id}. Check the url.")
        if any(adapter["scale"] for adapter in await self._get("/lora-adapters")):
            raise UserError(f"{self._connection} puts an adapter on {model.id}. Start it without --lora.")
        if not is_visible:
            text = f"the server of {model.name} has a file of the right size. The run takes its content on trust."
            self.caveats.append(Caveat("Unverified weights", text))

    async def _check_tokens(self, text: str) -> None:
        ours, body = self.chat.encode(text), {"content": text, "add_special": False, "parse_special": True}
        theirs = (await self._get("/tokenize", body))["tokens"]
        if ours != theirs:
            differing = self.chat.decode(ours[common_length(packed(ours), packed(theirs)) :][:8])
            raise UserError(
                f"our tokens for {self.chat.name} differ from llama.cpp's, at {differing!r}. A newer Transformers "
                "may read its tokenizer rightly. Otherwise use the model's safetensors version."
            )

    def _empty_slots(self, salt: str | None) -> None:
        #: The conversation in each slot, and the salt that they all have. An empty slot is asked to ignore its cache.
        self._held, self._salt = dict.fromkeys(range(int(self.slots)), b""), salt

    def forget(self) -> None:
        super().forget()
        self._empty_slots(salt=None)

    def _hold(self, slot: int, prompt: Tokens) -> None:
        """Note a slot's prompt up to its last end of a turn, since the next may leave out a thought after that."""
        ends = (len(prompt) - back for back, token in enumerate(reversed(prompt)) if token in self.chat.eos)
        self._held[slot] = packed(prompt[: next(ends, len(prompt))])

    def _slot_for(self, prompt: Tokens, taken: Collection[int]) -> int | None:
        """The slot whose conversation `prompt` continues, or else an empty one. It is none of those `taken`."""
        content = packed(prompt)
        common = {slot: common_length(held, content) for slot, held in self._held.items() if slot not in taken}
        fitting = [slot for slot, tokens in common.items() if 4 * tokens >= _CONTINUED * len(self._held[slot])]
        return max(fitting, key=common.__getitem__, default=None)

    async def _on_slots(
        self, prompts: list[Tokens], salt: str | None, work: Callable[[int, Ask], Awaitable[T]], writes: bool = False
    ) -> list[T]:
        """`work` for each prompt's number, with the means to ask its slot. Only readings queue for one slot."""
        if salt != self._salt:
            self._empty_slots(salt)
        empty = {slot for slot, held in self._held.items() if not held}
        queues: dict[int, list[int]] = {}
        without_slot, results = [], {}
        for number, prompt in enumerate(prompts):
            slot = self._slot_for(prompt, queues if writes else ())
            if salt:
                await self._check_tokens(self.chat.decode(prompt))  # Cold prompts are a run's first.
                # With no slot of its own, it could be given a conversation from the server's memory.
                slot = number % len(self._held) if slot is None else slot
            if slot is None:
                without_slot.append(number)
            else:
                queues.setdefault(slot, []).append(number)
                self._hold(slot, prompt)

        async def in_turn(slot: int, numbers: list[int]) -> None:
            async def ask(tokens: Tokens, sampling: dict[str, Any]) -> dict[str, Any]:
                nonlocal slot
                reply = await self._complete(tokens, sampling | {"id_slot": slot, "cache_prompt": slot not in empty})
                slot = reply["id_slot"]
                empty.discard(slot)
                return reply

            for number in numbers:
                results[number] = await work(number, ask)
                if slot != _ANY_SLOT:
                    self._hold(slot, prompts[number])

        await asyncio.gather(*(in_turn(slot, numbers) for slot, numbers in queues.items()))
        # The server gives the rest its least recently used slots, and moves conversations between those and its memory.
        for start in range(0, len(without_slot), len(self._held)):
            together = without_slot[start : start + len(self._held)]
            await asyncio.gather(*(in_turn(_ANY_SLOT, [number]) for number in together))
        return [results[number] for number in range(len(prompts))]

    async def _complete(self, tokens: Tokens, sampling: dict[str, Any]) -> dict[str, Any]:
        body = _PLAIN | sampling | {"prompt": tokens, "return_tokens": True, "response_fields": _FIELDS}
        try:
            reply: dict[str, Any] = await self._connection.ask("/completion", body)
        except RunError:
            await asyncio.sleep(1)  # For a supervisor to notice that its server has ended.
            last_words = self._server and self._server.last_words()
            if last_words:
                raise RunError(f"{LLAMA_SERVER} ended, as it does when memory runs out: {last_words}") from None
            raise
        is_cut = reply["stop_type"] == "limit" and len(reply["tokens"]) < sampling["n_predict"]
        if is_cut or reply["tokens_evaluated"] != len(tokens):
            raise RunError(f"{LLAMA_SERVER} cut a prompt or a reply short. Check its --ctx-size and --n-predict")
        self.computed += reply["timings"]["prompt_n"] + len(reply["tokens"]) - 1
        return reply

    def _is_ascii(self, token: int) -> bool:
        """Whether a token can be forced. One that is a part of a character comes with no probabilities."""
        text = self.chat.decode([token])
        return text.isascii() and text not in self.chat.control_tokens and token not in self.chat.eos

    async def _read_prompt(self, ask: Ask, prompt: Tokens, wanted: Wanted) -> dict[Prefix, Floats]:
        """The raw log-probabilities of the tokens that are `wanted` after each prefix.

        A request reports those of the likeliest tokens, and that of one which it is forced to write. It also reads
        the position after that token.
        """
        rows: dict[Prefix, Floats] = {}
        for visit in visits(wanted, self._is_ascii):
            candidates = [*visit[-1][len(visit[0]) :], *wanted[visit[0]], self.chat.encode_afresh("0")[-1]]
            forced = next(filter(self._is_ascii, candidates))
            sampling = {"samplers": ["top_k"], "top_k": 1, "logit_bias": [[forced, _BIAS]], "n_probs": _LISTED}
            reply = await ask([*prompt, *visit[0]], sampling | {"n_predict": len(visit), "post_sampling_probs": False})
            positions = reply.get("completion_probabilities", [])
            if [position["id"] for position in positions if position["top_logprobs"]] != [forced] * len(visit):
                raise RunError(f"{LLAMA_SERVER} ignored the token that it was told to write, or gave no probabilities")
            # The last first, since the slot then only has to drop tokens.
            for prefix, position in reversed(list(zip(visit, positions, strict=True))):
                known = {entry["id"]: _number(entry["logprob"]) for entry in [position, *position["top_logprobs"]]}
                missing = [token for token in wanted[prefix] if token not in known]
                if missing:
                    anchor = max(filter(self._is_ascii, known), key=known.__getitem__)
                    odds = await _odds(ask, [*prompt, *prefix], missing, anchor)
                    known |= zip(missing, known[anchor] + odds, strict=True)
                rows[prefix] = np.array([known[token] for token in wanted[prefix]])
        return rows

    async def read_async(self, prompts: list[Tokens], wanted: Wanted, variant: Variant) -> Readings:
        rows = await self._on_slots(prompts, variant.salt, lambda at, ask: self._read_prompt(ask, prompts[at], wanted))
        return {prefix: np.stack([row[prefix] for row in rows]) for prefix in wanted}

    async def constrain_async(self, batch: list[SamplingRequest], answers: Answers, temperature: float) -> list[Tokens]:
        async def sample(number: int, ask: Ask) -> Tokens:
            random, prefix = np.random.default_rng(batch[number].seed), Prefix()
            while not answers.is_whole(prefix):
                allowed, logprobs = answers.tree[prefix], np.zeros(1)
                if len(allowed) > 1:
                    logprobs = (await self._read_prompt(ask, batch[number].tokens, {prefix: allowed}))[prefix]
                gumbel_max = checked(logprobs[None])[0] + temperature * random.gumbel(size=len(allowed))
                prefix += (allowed[gumbel_max.argmax()],)
            return list(prefix)

        return await self._on_slots([request.tokens for request in batch], batch[0].variant.salt, sample)

    async def write_async(self, batch: list[SamplingRequest], temperature: float, stop: str | None) -> list[Completion]:
        async def write(number: int, ask: Ask) -> Completion:
            request = batch[number]
            sampling = {"samplers": ["temperature", "top_p"], "temperature": temperature, "top_p": request.top_p}
            # The largest seed stands for a random one.
            sampling |= {"seed": request.seed % (2**32 - 1), "n_predict": request.budget, "logit_bias": []}
            # The server would not see a stop in control tokens that it is not told to keep.
            sampling |= {"stop": [stop] if stop else [], "preserved_tokens": self.chat.control_tokens if stop else []}
            reply = await ask(request.tokens, sampling)
            return self.completion(reply["tokens"], _FINISHES.get(reply["stop_type"], "eos"), stop)

        return await self._on_slots([request.tokens for request in batch], batch[0].variant.salt, write, writes=True)

    def close(self) -> None:
        if self._server:
            self._server.close()


def _number(value: float | None) -> float:
    """JSON has no NaN, so the server writes null for it."""
    return math.nan if value is None else value


async def _odds(ask: Ask, tokens: Tokens, unlikely: Tokens, anchor: int) -> Floats:
    """The log-odds of `unlikely` tokens against a likelier one, read once a bias has left no others."""
    biases = [[anchor, _BIAS + _LIFT], *([token, _BIAS] for token in unlikely)]
    sampling = {"samplers": ["top_k"], "top_k": len(biases), "logit_bias": biases, "n_probs": len(biases)}
    reply = await ask(tokens, sampling | {"n_predict": 1, "post_sampling_probs": True, "seed": 0})
    chances = {entry["id"]: _number(entry["prob"]) for entry in reply["completion_probabilities"][0]["top_probs"]}
    with np.errstate(divide="ignore"):
        odds: Floats = np.log([chances.get(token, 0.0) / chances[anchor] for token in unlikely])
    return _LIFT + odds
