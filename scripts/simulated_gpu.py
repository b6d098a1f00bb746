"""Our real scheduler against a SIMULATED GPU, beside waves in lock step. No GPU has confirmed its costs.

Time is virtual. A step takes 10 + 17 (1 - exp(-B / 128)) + 0.03 B ms for B decoding sequences, and 1/60 ms more for
each token of prefill. The cache holds 1,000,000 tokens in blocks of 16, and drops the least recently used, as vLLM's
does. Reasoning has log-normal lengths, with a median of 47 tokens and a sigma of 0.37. Prompts and tokens
are real. Our own CPU time is not charged, since it runs beside the GPU's; overhead.py measures that.
"""

import argparse
import asyncio
import json
import math
import tempfile
from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pgg_local.config.compose import compose
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.running import EngineSpec
from pgg_local.engines.scheduling import Batches, Stream, run_async
from pgg_local.engines.vllm.requests import Reply, Request, RequestEngine
from pgg_local.play.game import Decision, Game, Turn
from pgg_local.play.loop import play_games
from pgg_local.play.players import seat_players
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.run import MOST_SEATS, caches

CAPACITY = 1_000_000
_BLOCK = 16
# vLLM's limits for one step on an H100.
_STEP_TOKENS, _STEP_SEQUENCES = 16_384, 1024
_WORDS = (" the", " pool", " points", " round", " group", " each", " share", " players", " total", " and")
# Enough passes of the event loop for every reply to become its next request.
_PASSES = 40


def step_seconds(decoding: int, prefill: int) -> float:
    return (10 + 17 * (1 - math.exp(-decoding / 128)) + 0.03 * decoding) / 1000 + prefill / 60_000


@dataclass
class _Sequence:
    request: Request
    reply: Reply
    done: asyncio.Future[Reply]
    blocks: list[int] = field(default_factory=list)
    to_prefill: int = 0
    written: int = 0


class SimulatedGpu(RequestEngine):
    """Batches continuously, with a prefix cache, and keeps a virtual clock."""

    def __init__(self, spec: EngineSpec, capacity: int) -> None:
        super().__init__(spec.checkpoint.chat, spec.context, capacity, {"engine": "simulated"})
        self._words = [tokens[0] for tokens in map(self.chat.encode_afresh, _WORDS) if len(tokens) == 1]
        self._waiting, self._running = deque[_Sequence](), list[_Sequence]()
        # The blocks in use, with their numbers of users, and the cached ones that are not, oldest first.
        self._users, self._idle = dict[int, int](), OrderedDict[int, None]()
        self._stepper: asyncio.Task[None] | None = None
        #: Seats in flight, as the caller counts them.
        self.seats = self.most_seats = self.steps = 0
        #: The clock, and its integrals of the seats in flight, of those decoding, and of those writing text.
        self.seconds = self.in_flight = self.decoding = self.writing = 0.0

    def _reply(self, request: Request) -> Reply:
        """It depends on the request alone, so both schedulers play the same games."""
        sampling = request.sampling
        random = np.random.default_rng([sampling.get("seed", 0), len(request.tokens), sum(request.tokens)])
        if "stop" in sampling:
            length = min(max(round(random.lognormal(math.log(47), 0.37)), 2), sampling["max_tokens"])
            tokens = random.choice(self._words, length).tolist()
            tokens[-1:] = self.chat.encode_afresh(sampling["stop"][0])
            return Reply(tokens, [], "stop", sampling["stop"][0])
        ids, count = sampling["logprob_token_ids"], sampling["max_tokens"]
        rows = [dict(zip(ids, row, strict=True)) for row in np.log(random.dirichlet(np.ones(len(ids)), count)).tolist()]
        return Reply(sampling["allowed_token_ids"][:1] * count, rows, "length", None)

    async def submit(self, requests: list[Request]) -> list[Reply]:
        loop = asyncio.get_running_loop()
        sequences = [_Sequence(request, self._reply(request), loop.create_future()) for request in requests]
        self._waiting += sequences
        if not self._stepper or self._stepper.done():
            self._stepper = loop.create_task(self._run())
        return [await sequence.done for sequence in sequences]

    async def _run(self) -> None:
        while self._running or self._waiting:
            # A busy engine begins its next step before the replies to its last can lead to requests.
            arrived = len(self._waiting) if self._running else None
            for _ in range(_PASSES):
                await asyncio.sleep(0)
            self._step(len(self._waiting) if arrived is None else arrived)

    def _start(self, sequence: _Sequence) -> bool:
        """Give a sequence the blocks for its whole length, if they can be had."""
        prompt, blocks, block = sequence.request.tokens, [], 0
        whole = array("i", prompt + sequence.reply.tokens).tobytes()
        for start in range(0, len(whole), 4 * _BLOCK):
            block = hash((block, whole[start : start + 4 * _BLOCK]))
            blocks.append(block)
        if len(self._users) + sum(block not in self._users for block in blocks) > self.capacity // _BLOCK:
            return False
        whole_blocks = blocks[: (len(prompt) - 1) // _BLOCK]
        misses = (at for at, block in enumerate(whole_blocks) if block not in self._users and block not in self._idle)
        sequence.blocks, sequence.to_prefill = blocks, len(prompt) - _BLOCK * next(misses, len(whole_blocks))
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        while len(self._users) + len(self._idle) > self.capacity // _BLOCK:
            self._idle.popitem(last=False)
        return True

    def _end(self, sequence: _Sequence) -> None:
        for block in reversed(sequence.blocks):
            users = self._users.pop(block) - 1
            if users:
                self._users[block] = users
            else:
                self._idle[block] = None
        sequence.done.set_result(sequence.reply)

    def _step(self, arrived: int) -> None:
        decoding = sum(not sequence.to_prefill for sequence in self._running)
        room = budget = _STEP_TOKENS - decoding
        wanted = sum(sequence.to_prefill for sequence in self._running)
        for _ in range(arrived):
            if wanted >= budget or len(self._running) == _STEP_SEQUENCES or not self._start(self._waiting[0]):
                break
            self._running.append(self._waiting.popleft())
            wanted += self._running[-1].to_prefill
        for sequence in self._running:
            taken = min(sequence.to_prefill, room)
            room, sequence.to_prefill = room - taken, sequence.to_prefill - taken
            sequence.written += not sequence.to_prefill
        producing = [sequence for sequence in self._running if not sequence.to_prefill]
        seconds = step_seconds(decoding, budget - room)
        self.steps, self.seconds, self.computed = self.steps + 1, self.seconds + seconds, self.computed + budget - room
        self.in_flight, self.most_seats = self.in_flight + seconds * self.seats, max(self.most_seats, self.seats)
        self.decoding += seconds * len(producing)
        self.writing += seconds * sum(not sequence.reply.logprobs for sequence in producing)
        self._running = [sequence for sequence in self._running if sequence.written < len(sequence.reply.tokens)]
        for sequence in producing:
            if sequence.written == len(sequence.reply.tokens):
                self._end(sequence)


def play(plan: Plan, lock_step: bool, capacity: int) -> dict[str, float]:
    """Play all games. In `lock_step`, each wave waits for its longest text, and games are sized for the worst case."""
    spec, players = plan.specs[0], plan.config.game.players
    gpu = SimulatedGpu(spec, capacity)
    models = dict.fromkeys(range(players), LanguageModel(gpu, spec.checkpoint, Batches() if lock_step else Stream()))
    run, seated = plan.open(), seat_players(plan.config, models)

    class Counted:
        """A game's first seat, through which we see the game begin."""

        async def decide(self, turn: Turn) -> Decision:
            gpu.seats += players * (turn.round == 1 and turn.stage == plan.config.game.stages[0])
            return await seated[0].decide(turn)

    def record(game: Game) -> None:
        gpu.seats -= players * game.finished

    most = max(min(MOST_SEATS, capacity // spec.context if lock_step else MOST_SEATS) // players, 1)
    games = map(run.game, run.unfinished())
    run_async(play_games(games, [Counted(), *seated[1:]], record, most, [] if lock_step else caches(plan, models)))
    return {
        "minutes": gpu.seconds / 60,
        "steps": gpu.steps,
        "prefilled": gpu.computed,
        "most_games": gpu.most_seats // players,
        "decoding": gpu.decoding / gpu.in_flight,
        "writing": gpu.writing / gpu.in_flight,
    }


def measure(keys: Sequence[str] = (), capacity: int = CAPACITY) -> dict[str, Any]:
    """Study 1, with one model in both seats and a context that has room for the whole reasoning budget."""
    with tempfile.TemporaryDirectory() as folder:
        roomy = "model.engine_args.hf_overrides.max_position_embeddings=131072"
        plan = make_plan(compose(["study=1", roomy, *keys, f"out={folder}"]))
        ours, waves = (play(plan, lock_step, capacity) for lock_step in (False, True))
    return {
        "reasoning_vs_lock_step": waves["minutes"] / ours["minutes"],
        # A seat is decoding in a step that gives it a token: of its reasoning, or of the two that score its answer.
        "decode_occupancy": ours["decoding"],
        "simulated": ["reasoning_vs_lock_step", "decode_occupancy"],
        "simulation": {"ours": ours, "lock_step": waves},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="such as games=20")
    parser.add_argument("--capacity", type=int, default=CAPACITY, help="of the cache, in tokens")
    args = parser.parse_args()
    print(json.dumps(measure(args.keys, args.capacity)))
