"""Games are admitted by the tokens that they really take, and requests stream to an engine that batches by itself."""

import asyncio

import numpy as np
import pandas as pd
import pytest

import pgg_local
from scripts import simulated_gpu
from tests.fakes import CHATML, PlantedEngine

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
KEYS = ["study=1", "games=12", "game.rounds=5", "pairings=CS", "reasoning_tokens=400", "decoding=sample"]


def held(engine):
    """The tokens of each batch's prompts."""
    return [sum(len(engine.chat.encode_afresh(text)) for text in batch) for batch in engine.batches]


def test_short_reasoning_lets_in_more_games_than_the_worst_case_and_they_fit(cli, plant, small_model):
    started = plant(capacity=20_000)
    cli.ok(*small_model, *KEYS)
    (engine,) = started
    at_worst = 20_000 // engine.context
    assert len(engine.batches[0]) <= at_worst < max(map(len, engine.batches)) / 2
    assert 0.6 * 20_000 < max(held(engine)) <= 20_000


def test_reasoning_that_grows_late_overshoots_and_changes_no_game(cli, plant, small_model):
    def writer(text, seed):
        return "1" * (400 if text.count("assistant") > 3 else 1) + '"'

    started = plant(capacity=20_000, writer=writer)
    cli.ok(*small_model, *KEYS, "out=tight")
    assert max(held(started[0])) > 20_000
    plant(writer=writer)
    cli.ok(*small_model, *KEYS, "out=roomy")
    pd.testing.assert_frame_equal(*(pgg_local.load(each).drop(columns="run") for each in ("tight", "roomy")))


def test_games_of_several_stages_and_random_lengths_fit(cli, plant, small_model):
    started = plant(capacity=40_000, behaviour=lambda text: np.ones(11))
    keys = ["game.stages=[talk,contribute,punish]", "game.end_chance=0.3", "game.rounds=6", "games=8", "pairings=CCSS"]
    cli.ok(*small_model, *keys, "decoding=sample")
    assert 0.5 * 40_000 < max(held(started[0])) <= 40_000


def test_batches_do_not_depend_on_how_long_the_engine_takes(cli, plant, small_model):
    class Late(PlantedEngine):
        async def read_async(self, *arguments):
            await asyncio.sleep(0.01)
            return self.read_wanted(*arguments)

    class Instant(PlantedEngine):
        async def read_async(self, *arguments):
            return self.read_wanted(*arguments)

    # At temperature 0 the later games repeat the earlier ones, and so run on from cached scores.
    keys = [*small_model, "games=6", "game.rounds=4", "temperature=0", f"seats.1.chat_template=Hi. {CHATML}"]
    batches = []
    for kind in (Late, Instant):
        started = plant(kind, capacity=8000)
        cli.ok(*keys, f"out={kind.__name__}")
        batches.append(started[0].batches)
    assert batches[0] == batches[1]


def test_on_an_engine_that_streams_no_game_waits_for_the_text_of_another(cli, plant, small_model):
    class Streaming(PlantedEngine):
        streams, texts = True, 0

        async def write_async(self, requests, temperature, stop):
            self.texts += len(requests)
            if self.texts == 1:
                async with asyncio.timeout(20):
                    while self.texts < 3 * 5 * 2 + 2:  # Until the three other games have had all their rounds.
                        await asyncio.sleep(0.001)
            return self.write(requests, temperature, stop)

    keys = [*small_model, *KEYS[2:-1], "study=1", "games=2"]
    plant(Streaming)
    cli.ok(*keys, "out=streamed")
    plant()
    cli.ok(*keys, "out=batched")
    pd.testing.assert_frame_equal(*(pgg_local.load(each).drop(columns="run") for each in ("streamed", "batched")))


def test_the_simulated_gpu_charges_for_each_step_and_for_what_its_cache_has_lost(small_model, monkeypatch):
    charged, cost = [], simulated_gpu.step_seconds
    monkeypatch.setattr(simulated_gpu, "step_seconds", lambda *load: charged.append(load) or cost(*load))
    keys = [*small_model, "games=6", "game.rounds=4", "pairings=CS"]
    found = simulated_gpu.measure(keys, 16_000)
    ours, waves = found["simulation"].values()
    assert (ours["minutes"] + waves["minutes"]) * 60 == pytest.approx(sum(cost(*load) for load in charged))
    assert ours["most_games"] > waves["most_games"]
    assert found["reasoning_vs_lock_step"] > 1
    assert waves["decoding"] < found["decode_occupancy"] < 1
    assert ours["prefilled"] < 1.1 * waves["prefilled"]
    monkeypatch.setattr(simulated_gpu, "caches", lambda *_: [])
    assert simulated_gpu.measure(keys, 4000)["simulation"]["ours"]["prefilled"] > 1.5 * ours["prefilled"]
