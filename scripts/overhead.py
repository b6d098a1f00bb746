"""What our own code costs: Study 2 against an engine that answers at once.

The wording, chat template, tokenizer and journal are real. The engine's answers are random, so that nearly every
prompt is new and none is saved by being scored before. Each size runs in a fresh process, on one core.
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from pgg_local.config.compose import compose
from pgg_local.engines.answers import Readings, Tokens, Values, Wanted
from pgg_local.engines.base import Engine, Variant
from pgg_local.engines.messages import Distribution, Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.running import EngineSpec, RunningEngines
from pgg_local.engines.scheduling import Stream, on_caller_thread
from pgg_local.errors import RunError
from pgg_local.terminal import columns
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.run import play_missing, register


class InstantEngine(Engine):
    """Answers at random. It is asked as vLLM is, which costs us more than whole batches do."""

    streams = True

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec.checkpoint.chat, spec.context, 10**9, {"engine": "instant"})
        self._random = np.random.default_rng(0)

    @on_caller_thread
    def read_async(self, prompts: list[Tokens], wanted: Wanted, variant: Variant) -> Readings:
        dirichlet = self._random.dirichlet
        return {prefix: np.log(dirichlet(np.ones(len(ids)), len(prompts))) for prefix, ids in wanted.items()}

    def read_cold(self, *_: object, **__: object) -> None:
        """The checks at the start are no part of the cost of play."""

    async def constrain_async(self, *_: object, **__: object) -> NoReturn:
        raise RunError("this measures exact scoring without reasoning")

    write_async, write_cold = constrain_async, read_cold


class Verifying(LanguageModel):
    """Checks every prompt's tokens against those of the whole text."""

    verified = 0

    def score(self, prompt: Prompt, values: Values, temperature: float) -> asyncio.Future[Distribution]:
        answers = self.chat.answers(prompt.opening, values, prompt.closing)
        if self.chat.tokens(prompt, answers) != self.chat.encode_afresh(self.chat.text(prompt, answers)):
            raise RunError(f"tokens differ from those of the whole prompt: {prompt}")
        self.verified += 1
        return super().score(prompt, values, temperature)


class OneModel(RunningEngines):
    """Gives every seat the one model."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self._model = model

    def models(self, specs: Sequence[EngineSpec], engine: str, sampler: str = "") -> list[LanguageModel]:
        return [self._model] * len(specs)


def measure(keys: list[str], games: int, verify: bool) -> dict[str, float]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as folder:
        plan = make_plan(compose(["study=2", *keys, f"games={games}", f"out={folder}"]))
        model = (Verifying if verify else LanguageModel)(
            InstantEngine(plan.specs[0]), plan.specs[0].checkpoint, Stream()
        )
        started = time.perf_counter()
        play_missing(register(plan), OneModel(model))
        seconds = time.perf_counter() - started
    return {
        "decisions": sum(plan.cells.values()) * plan.config.game.rounds * plan.config.game.players,
        "seconds": seconds,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "verified": getattr(model, "verified", 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="such as model=llama4; no weights are needed")
    parser.add_argument("--games", type=int, nargs="+", default=[100, 300, 1000], help="Study 2 has 100")
    parser.add_argument("--one", choices=["time", "verify"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(args.keys, args.games[0], args.one == "verify")))
        return

    def fresh(mode: str, games: int) -> dict[str, float]:
        command = [sys.executable, __file__, *args.keys, "--one", mode, "--games", str(games)]
        return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    rows = [["decisions", "seconds", "decisions/s", "peak MB"]]
    for games in args.games:
        result = fresh("time", games)
        values = (result["decisions"], result["seconds"], result["decisions"] / result["seconds"], result["peak_mb"])
        rows.append([f"{value:,.0f}" for value in values])
    print(columns(rows))
    print(f"Token ids equal those of the whole prompt in all {fresh('verify', 10)['verified']:,} prompts checked.")


if __name__ == "__main__":
    main()
