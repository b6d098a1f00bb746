"""The ways to play a study that `benchmark.py` compares. Each runs here, in a process of its own.

It plays one run for each line of keys on stdin, from a cold cache. Loading and warming up are not timed. All get
their prompts from the same code.
"""

import atexit
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from pgg_local.config.compose import compose
from pgg_local.engines import hardware, llamacpp
from pgg_local.engines.base import SamplingRequest, Variant
from pgg_local.engines.files import hub
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.running import RunningEngines
from pgg_local.engines.scheduling import run_async
from pgg_local.engines.vllm import engine as vllm
from pgg_local.play import design, replies
from pgg_local.play.game import Choice, Decision, Game
from pgg_local.play.prompts import Prompts
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.run import play_missing, register

PATTERN = r'\{"contribution": (10|[0-9])\}'
REASONED = r'\{"reasoning": "([^"\\\x00-\x1f]|\\["\\/bfnrt])*", "contribution": (10|[0-9])\}'
ENDING = r" (10|[0-9])\}"
SCHEMA = {
    "type": "object",
    "properties": {"contribution": {"type": "integer", "minimum": 0, "maximum": 10}},
    "required": ["contribution"],
    "additionalProperties": False,
}
# The tokens of a reply beside its reasoning.
JSON_TOKENS = 12
WARM_UP = [(Message("user", f"Pick a number, attempt {number}. " * 20),) for number in range(8)]
Chats = Sequence[Sequence[Message]]
Result = dict[str, Any]
Contender = Callable[[Plan], Result]


def ours(first: Plan) -> Contender:
    """All that a user's run does between loading the model and writing the report."""
    engines = RunningEngines()
    atexit.register(engines.close)
    engine = engines.acquire(list(first.specs.values()), first.config.engine)[0]
    opening = replies.opening(None)
    answers = engine.chat.answers(opening, range(11))
    prompts = [engine.chat.tokens(Prompt(chat, opening), answers) for chat in WARM_UP]
    run_async(engine.read_async(prompts, answers.branching, Variant.of(first.config.seats[0])))
    run_async(
        engine.write_async([SamplingRequest(engine.chat.tokens(Prompt(chat)), 0, 8) for chat in WARM_UP], 1.0, None)
    )

    def play(plan: Plan) -> Result:
        engine.forget()
        started = time.perf_counter()
        play_missing(register(plan), engines)
        seconds, game = time.perf_counter() - started, plan.config.game
        decisions = sum(plan.cells.values()) * game.played_rounds * game.players
        if not plan.config.reasoning:
            return {"decisions": decisions, "seconds": seconds, "tokens": engine.computed}
        run = plan.open()
        rounds = [played for key in run.journal for played in run.journal.rounds(key)]
        made = [decision for played in rounds for stage in played.values() for decision in stage]
        return {"decisions": decisions, "seconds": seconds, "written": _written(plan, made)}

    return play


def _written(plan: Plan, decisions: Sequence[Decision]) -> int:
    """The tokens of reasoning, counted alike for all contenders."""
    return sum(len(plan.specs[0].checkpoint.chat.encode_afresh(decision.reasoning or "")) for decision in decisions)


def _play(plan: Plan, games: int, seats: int, answer: Callable[[Chats], list[str]], first: int = 0) -> Result:
    """Only the first `seats` of each game are asked. The others copy the last of those."""
    prompts, rules = Prompts(plan.config), plan.config.game
    playing = [Game(prompts, key) for key in list(design.games(plan.cells))[first : first + games]]
    made, started = [], time.perf_counter()
    for _ in range(rules.rounds):
        answers = map(json.loads, answer([turn.messages for game in playing for turn in game.turns()[:seats]]))
        for game in playing:
            decisions = [
                Decision((Choice(reply["contribution"]),), reasoning=reply.get("reasoning"))
                for reply in itertools.islice(answers, seats)
            ]
            game.apply(decisions + decisions[-1:] * (rules.players - seats))
            made += decisions
    return {"decisions": len(made), "seconds": time.perf_counter() - started, "written": _written(plan, made)}


def loop(first: Plan) -> Contender:
    """Outlines on Transformers, one request at a time. Requests share nothing, so one seat's game gives the rate."""
    import outlines
    import torch
    import transformers

    weights, device = hub.weights_folder(first.config.seats[0]), "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=first.config.seats[0].dtype).to(device)
    wrapped = outlines.from_transformers(model, transformers.AutoTokenizer.from_pretrained(weights))
    generator = outlines.Generator(wrapped, outlines.types.Regex(PATTERN))
    sampling = {"max_new_tokens": 32, "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}

    def answer(chats: Chats) -> list[str]:
        return [generator(outlines.inputs.Chat([message._asdict() for message in chat]), **sampling) for chat in chats]

    answer(WARM_UP[:2])
    return lambda plan: _play(plan, 1, 1, answer)


def stock(first: Plan) -> Contender:
    """Batched `LLM.chat` with the prefix cache and an Outlines pattern. It has our settings, less the fp32 head."""
    model = first.config.seats[0]
    (placement,) = hardware.place([model], hardware.VLLM)
    os.environ |= vllm.environment(placement) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    arguments = vllm.arguments(model, hub.weights_folder(model), first.specs[0].context + 64, placement)
    llm = LLM(**arguments | {"hf_overrides": {}})
    budget = first.config.reasoning_tokens

    def ask(chats: Chats, pattern: str, tokens: int, go_on: bool = False) -> list[Any]:
        sampling = SamplingParams(max_tokens=tokens, structured_outputs=StructuredOutputsParams(regex=pattern))
        messages = [[message._asdict() for message in chat] for chat in chats]
        turn = {"add_generation_prompt": not go_on, "continue_final_message": go_on}
        return [reply.outputs[0] for reply in llm.chat(messages, sampling, use_tqdm=False, **turn)] if chats else []

    def answer(chats: Chats) -> list[str]:
        if not budget:
            return [output.text for output in ask(chats, PATTERN, 32)]
        texts = [output.text for output in ask(chats, REASONED, budget + JSON_TOKENS)]
        # Reasoning that reaches the budget is closed, as ours is, and its contribution is asked for in one more batch.
        cut = {
            number: replies.opening(replies.read_string(text.removeprefix(replies.REASONING_OPENING))[0]).rstrip()
            for number, text in enumerate(texts)
            if not re.fullmatch(REASONED, text)
        }
        again = [[*chats[number], Message("assistant", opening)] for number, opening in cut.items()]
        for (number, opening), output in zip(cut.items(), ask(again, ENDING, 8, go_on=True), strict=True):
            texts[number] = opening + output.text
        return texts

    def play(plan: Plan) -> Result:
        llm.reset_prefix_cache()
        return _play(plan, sum(plan.cells.values()), plan.config.game.players, answer)

    ask(WARM_UP, REASONED if budget else PATTERN, 32)
    ask(WARM_UP, ENDING, 8)
    return play


def client(first: Plan) -> Contender:
    """A client of llama-server's chat API, with a JSON schema and the prompt cache. The server has our settings.

    It plays as many games at once as have slots, and keeps each seat in a slot of its own.
    """
    checkpoint, context = first.specs[0]
    (placement,) = hardware.place([checkpoint.model], hardware.LLAMACPP)
    on_cpu = llamacpp.device(checkpoint.model, placement) == "cpu"
    command = llamacpp.server_command(checkpoint, hub.weights_folder(checkpoint.model), context + 64, on_cpu)
    slots = int(command[command.index("--parallel") + 1])
    server = llamacpp.LlamaServer(command, placement)
    atexit.register(server.close)
    server.wait_until_ready()
    headers = {"Authorization": f"Bearer {server.key}"}
    http = httpx.Client(base_url=server.url, headers=headers, timeout=600, trust_env=False)
    sampling = {"json_schema": SCHEMA, "max_tokens": 64, "samplers": ["temperature"], "temperature": 1.0}

    def ask(slot: int, chat: Sequence[Message]) -> str:
        body = sampling | {"messages": [message._asdict() for message in chat], "id_slot": slot, "cache_prompt": True}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return str(reply["choices"][0]["message"]["content"])

    def answer(chats: Chats) -> list[str]:
        with ThreadPoolExecutor(slots) as threads:
            return list(threads.map(ask, itertools.cycle(range(slots)), chats))

    def play(plan: Plan) -> Result:
        answer([(Message("system", "Go."), Message("user", "Go."))] * slots)  # It displaces the last run's cache.
        players = plan.config.game.players
        at_once = max(slots // players, 1)
        starts = range(0, sum(plan.cells.values()), at_once)
        parts = [_play(plan, at_once, players, answer, start) for start in starts]
        return {key: sum(part[key] for part in parts) for key in ("decisions", "seconds")}

    return play


def limit(plan: Plan) -> Result:
    """The best rate of a matrix product on one device, in the model's dtype."""
    import torch

    gpu = torch.cuda.is_available()
    rates = []
    for size in (4096, 8192) if gpu else (1024, 2048):
        matrix = torch.randn(size, size, device="cuda" if gpu else "cpu").to(getattr(torch, plan.config.seats[0].dtype))
        times = []
        for _ in range(31):
            started = time.perf_counter()
            float(torch.nn.functional.linear(matrix, matrix)[0, 0])  # Reading a value waits for the GPU.
            times.append(time.perf_counter() - started)
        rates.append(2 * size**3 / sorted(times)[len(times) // 2])
    return {"flops": max(rates) * (plan.config.seats[0].gpu_count if gpu else 1)}


def main(name: str) -> None:
    starts: dict[str, Callable[[Plan], Contender]] = {"loop": loop, "stock": stock, "client": client}
    starts["limit"] = lambda _: limit
    name = "transformers" if name == "screen" else name.partition("_")[0]
    engine, play = [] if name in starts else [f"engine={name}"], None
    for line in sys.stdin:
        plan = make_plan(compose([*json.loads(line), *engine]))
        play = play or starts.get(name, ours)(plan)
        print(f"\nRESULT {json.dumps(play(plan))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
