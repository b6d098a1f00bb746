"""The ways to play Study 3 that `benchmark.py` compares. Each runs here, in a process of its own.

Loading and warming up are not timed. All get the same prompts, from the same code.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from pgg_local import runner
from pgg_local.config.compose import compose
from pgg_local.engines import hardware, hub, vllm
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.pool import EnginePool
from pgg_local.experiment import design, replies
from pgg_local.experiment.prompts import Scripts
from pgg_local.experiment.replies import Move
from pgg_local.experiment.table import Table
from pgg_local.prepare import Run, prepare

PATTERN = r'\{"contribution": (10|[0-9])\}'
WARM_UP = [(Message("user", f"Pick a number, attempt {number}. " * 20),) for number in range(8)]
Chats = Sequence[Sequence[Message]]
Result = dict[str, Any]


def _decisions(run: Run, games: int) -> int:
    return games * run.config.game.rounds * run.config.game.players


def ours(run: Run) -> Result:
    """All that a user's run does between loading the model and writing the report."""
    with EnginePool() as pool:
        engine = pool.acquire(list(run.needs.values()), run.config.engine)[0]
        engine.score([Prompt(messages, replies.opening(None)) for messages in WARM_UP], range(11), 1.0)
        engine.forget()
        started = time.perf_counter()
        runner.play_missing(run, pool)
        seconds = time.perf_counter() - started
        return {"decisions": _decisions(run, sum(run.cells.values())), "seconds": seconds, "tokens": engine.computed}


def _play(run: Run, games: int, answer: Callable[[Chats], list[str]]) -> Result:
    scripts = Scripts(run.config)
    tables = [Table(scripts, key) for key in list(design.games(run.cells))[:games]]
    answer(WARM_UP)
    started = time.perf_counter()
    for _ in range(run.config.game.rounds):
        texts = iter(answer([seat.messages() for table in tables for seat in table.seats]))
        for table in tables:
            table.advance([Move(json.loads(next(texts))["contribution"], "") for _ in table.seats])
    return {"decisions": _decisions(run, games), "seconds": time.perf_counter() - started}


def loop(run: Run) -> Result:
    """Outlines on Transformers, one request at a time. Games share nothing here, so one game gives the rate."""
    import outlines
    import torch
    import transformers

    weights, device = hub.weights_folder(run.config.model), "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=run.config.model.dtype).to(device)
    wrapped = outlines.from_transformers(model, transformers.AutoTokenizer.from_pretrained(weights))
    generator = outlines.Generator(wrapped, outlines.types.Regex(PATTERN))
    sampling = {"max_new_tokens": 32, "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}

    def answer(chats: Chats) -> list[str]:
        return [generator(outlines.inputs.Chat([each._asdict() for each in chat]), **sampling) for chat in chats]

    return _play(run, 1, answer)


def stock(run: Run) -> Result:
    """Batched `LLM.chat` with the prefix cache and an Outlines pattern. It has our settings, less the fp32 head."""
    model = run.config.model
    (placement,) = hardware.place([model], "vllm")
    os.environ |= vllm.environment(placement) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    arguments = vllm.arguments(model, hub.weights_folder(model), run.needs["model"].context + 32, placement)
    llm = LLM(**arguments | {"hf_overrides": {}})
    sampling = SamplingParams(max_tokens=32, structured_outputs=StructuredOutputsParams(regex=PATTERN))

    def answer(chats: Chats) -> list[str]:
        outputs = llm.chat([[each._asdict() for each in chat] for chat in chats], sampling, use_tqdm=False)
        return [output.outputs[0].text for output in outputs]

    return _play(run, sum(run.cells.values()), answer)


def limit(run: Run) -> Result:
    """The best rate of a matrix product on one device, in the model's dtype."""
    import torch

    gpu = torch.cuda.is_available()
    rates = []
    for size in (4096, 8192) if gpu else (1024, 2048):
        matrix = torch.randn(size, size, device="cuda" if gpu else "cpu").to(getattr(torch, run.config.model.dtype))
        times = []
        for _ in range(31):
            started = time.perf_counter()
            float(torch.nn.functional.linear(matrix, matrix)[0, 0])  # Reading a value waits for the GPU.
            times.append(time.perf_counter() - started)
        rates.append(2 * size**3 / sorted(times)[len(times) // 2])
    return {"flops": max(rates) * (run.config.model.gpu_count if gpu else 1)}


CONTENDERS = {"transformers": ours, "vllm": ours, "loop": loop, "stock": stock, "limit": limit}

if __name__ == "__main__":
    name, *keys = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        engine = [f"engine={name}"] if CONTENDERS[name] is ours else []
        result = CONTENDERS[name](prepare(compose([f"out={folder}", *engine, *keys])))
    print(f"\nRESULT {json.dumps(result)}", flush=True)
