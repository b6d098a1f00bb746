"""The ways to play Study 3 that `benchmark.py` compares. Each runs here, in a process of its own.

It plays one run for each line of keys on stdin, from a cold cache. Loading and warming up are not timed. All get
their prompts from the same code.
"""

import atexit
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from pgg_local.config.compose import compose
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.pool import EnginePool
from pgg_local.engines.vllm import engine as vllm
from pgg_local.play import design, replies
from pgg_local.play.game import Choice, Decision, Game
from pgg_local.play.prompts import Prompts
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.run import play_missing, register

PATTERN = r'\{"contribution": (10|[0-9])\}'
WARM_UP = [(Message("user", f"Pick a number, attempt {number}. " * 20),) for number in range(8)]
Chats = Sequence[Sequence[Message]]
Result = dict[str, Any]
Contender = Callable[[Plan], Result]


def ours(first: Plan) -> Contender:
    """All that a user's run does between loading the model and writing the report."""
    pool = EnginePool()
    atexit.register(pool.close)
    engine = pool.acquire(list(first.specs.values()), first.config.engine)[0]
    answers = engine.chat.answers(opening := replies.opening(None), range(11))
    engine.read([engine.chat.tokens(Prompt(chat, opening), answers) for chat in WARM_UP], answers.branches, answers.ids)

    def play(plan: Plan) -> Result:
        engine.forget()
        started = time.perf_counter()
        play_missing(register(plan), pool)
        seconds, game = time.perf_counter() - started, plan.config.game
        decisions = sum(plan.cells.values()) * game.rounds * game.players
        return {"decisions": decisions, "seconds": seconds, "tokens": engine.computed}

    return play


def _play(plan: Plan, games: int, seats: int, answer: Callable[[Chats], list[str]]) -> Result:
    """Only the first `seats` of each game are asked. The others copy the last of those."""
    prompts, rules = Prompts(plan.config), plan.config.game
    playing = [Game(prompts, key) for key in list(design.games(plan.cells))[:games]]
    started = time.perf_counter()
    for _ in range(rules.rounds):
        texts = iter(answer([turn.messages for game in playing for turn in game.turns()[:seats]]))
        for game in playing:
            decisions = [Decision((Choice(json.loads(next(texts))["contribution"]),)) for _ in range(seats)]
            game.apply(decisions + decisions[-1:] * (rules.players - seats))
    return {"decisions": games * rules.rounds * seats, "seconds": time.perf_counter() - started}


def loop(first: Plan) -> Contender:
    """Outlines on Transformers, one request at a time. Requests share nothing, so one seat's game gives the rate."""
    import outlines
    import torch
    import transformers

    weights, device = hub.weights_folder(first.config.model), "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=first.config.model.dtype).to(device)
    wrapped = outlines.from_transformers(model, transformers.AutoTokenizer.from_pretrained(weights))
    generator = outlines.Generator(wrapped, outlines.types.Regex(PATTERN))
    sampling = {"max_new_tokens": 32, "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}

    def answer(chats: Chats) -> list[str]:
        return [generator(outlines.inputs.Chat([each._asdict() for each in chat]), **sampling) for chat in chats]

    answer(WARM_UP[:2])
    return lambda plan: _play(plan, 1, 1, answer)


def stock(first: Plan) -> Contender:
    """Batched `LLM.chat` with the prefix cache and an Outlines pattern. It has our settings, less the fp32 head."""
    model = first.config.model
    (placement,) = hardware.place([model], "vllm")
    os.environ |= vllm.environment(placement) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    arguments = vllm.arguments(model, hub.weights_folder(model), first.specs[0].context + 32, placement)
    llm = LLM(**arguments | {"hf_overrides": {}})
    sampling = SamplingParams(max_tokens=32, structured_outputs=StructuredOutputsParams(regex=PATTERN))

    def answer(chats: Chats) -> list[str]:
        outputs = llm.chat([[each._asdict() for each in chat] for chat in chats], sampling, use_tqdm=False)
        return [output.outputs[0].text for output in outputs]

    def play(plan: Plan) -> Result:
        llm.reset_prefix_cache()
        return _play(plan, sum(plan.cells.values()), plan.config.game.players, answer)

    answer(WARM_UP)
    return play


def limit(plan: Plan) -> Result:
    """The best rate of a matrix product on one device, in the model's dtype."""
    import torch

    gpu = torch.cuda.is_available()
    rates = []
    for size in (4096, 8192) if gpu else (1024, 2048):
        matrix = torch.randn(size, size, device="cuda" if gpu else "cpu").to(getattr(torch, plan.config.model.dtype))
        times = []
        for _ in range(31):
            started = time.perf_counter()
            float(torch.nn.functional.linear(matrix, matrix)[0, 0])  # Reading a value waits for the GPU.
            times.append(time.perf_counter() - started)
        rates.append(2 * size**3 / sorted(times)[len(times) // 2])
    return {"flops": max(rates) * (plan.config.model.gpu_count if gpu else 1)}


def main(name: str) -> None:
    starts: dict[str, Callable[[Plan], Contender]] = {"loop": loop, "stock": stock, "limit": lambda _: limit}
    engine, play = [] if name in starts else [f"engine={name}"], None
    for line in sys.stdin:
        plan = make_plan(compose([*json.loads(line), *engine]))
        play = play or starts.get(name, ours)(plan)
        print(f"\nRESULT {json.dumps(play(plan))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
