"""The arithmetic behind the benchmark's figures. Nothing here is timed."""

import numpy as np
import pytest

from pgg_local.config.compose import compose
from pgg_local.engines.files.checkpoint import open_checkpoint
from scripts import benchmark, overhead

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.slow
def test_the_least_work_is_the_tree_of_distinct_prefixes(cli, plant, small_model, tmp_path):
    started = plant()
    cli(*small_model, "games=2", "game.rounds=3", "pairings=CNSN", "out=run")
    chat = open_checkpoint(compose(small_model).seats[0]).chat
    prompts = [tuple(chat.encode_afresh(text)) for batch in started[0].batches for text in batch]
    tree = {prompt[: end + 1] for prompt in prompts for end in range(len(prompt))}
    # Two layers of width 32: queries and outputs, keys and values of half that width, and three matrices of 64.
    weights = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64)
    flops = sum(2 * weights + 4 * 2 * 32 * len(prefix) for prefix in tree) + len(prompts) * 2 * 32 * 900
    assert benchmark.least_work(tmp_path / "run") == {"minimum": len(tree), "flops": flops}


@pytest.mark.slow
@pytest.mark.parametrize(("decoding", "low", "high"), [("exact", 5, 100), ("sample", 0.7, 1.4)])
def test_only_common_random_numbers_show_a_gain(cli, plant, small_model, tmp_path, decoding, low, high):
    plant(behaviour=lambda text: np.linspace(1, 2 if "Tiny" in text else 1, 11))
    cli("-m", *small_model, "games=20", "game.rounds=1", f"decoding={decoding}", "seed=1,2", "out=runs")
    found = benchmark.conclusion(benchmark.as_one_run(list((tmp_path / "runs").iterdir())))
    assert found["pairs"] == 120
    assert low < found["pairing_gain"] < high
    assert found["pairing_gain_interval"][0] < found["pairing_gain"] < found["pairing_gain_interval"][1]


def test_the_instant_engine_checks_every_prompt(small_model, monkeypatch):
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    found = overhead.measure([*small_model, "game.rounds=3"], games=1, verify=True)
    assert found["verified"] == found["decisions"] == 18 * 3 * 2


def test_reasoning_is_compared_by_the_tokens_written():
    runs = {"vllm_reasoning": (10, 600), "stock_reasoning": (20, 400)}
    found = benchmark.ratios({name: [{"decisions": n, "written": w, "seconds": 2}] for name, (n, w) in runs.items()})
    assert (found["reasoning_vs_stock"], found["vllm_vs_stock"]) == (1.5, None)


def test_every_contender_has_one_heat_and_meets_its_rival_there():
    in_heats = [name for heat in benchmark.HEATS for name in heat]
    assert sorted(in_heats) == sorted([*benchmark.NAMES, "limit", "screen"])
    for ours, theirs, _ in benchmark.RATIOS.values():
        assert any({ours, theirs} <= set(heat) for heat in benchmark.HEATS)
