"""The embedded engine on real weights, and on a small random model where the weights make no difference."""

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.engines.running import RunningEngines
from pgg_local.errors import RunError
from pgg_local.store.journal import JournalWriter
from tests import lora, real

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def fp32():
    with RunningEngines() as engines:
        yield real.start(engines, "engine=transformers", "model.dtype=float32")


@pytest.fixture(scope="module")
def bf16():
    with RunningEngines() as engines:
        yield real.start(engines, "engine=transformers", "model.dtype=bfloat16")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The keys that choose a small model with random weights."""
    folder = tmp_path_factory.mktemp("small")
    lora.write_base(folder)
    return [f"model={folder}", "model.display_name=Small", "model.dtype=float32", "engine=transformers"]


@pytest.fixture
def loaded_once(fp32, monkeypatch):
    """Each run starts the fp32 engine afresh, without the seconds that loading its weights again would take."""

    def start(*_):
        fp32.forget()
        return fp32.model.engine

    monkeypatch.setattr(fp32.model.engine, "close", lambda: None)
    monkeypatch.setattr("pgg_local.engines.running.start", start)


def test_exact_scoring_equals_a_plain_forward_pass_and_computes_each_token_once(fp32):
    assert real.largest_error(fp32, temperature=0.7) < 1e-4
    last = [len(fp32.chat.tokens(real.game(condition)[-1])) for condition in ("name", "no_name")]
    # Each decision also looks one token ahead, past the 1 of a possible 10.
    assert fp32.computed <= sum(last) + 2 * 20


def test_bf16_stays_near_it(bf16):
    # Alone, since a CPU without instructions for bf16 takes eight times as long.
    assert real.largest_error(bf16, beside=()) < 0.1


def test_logits_are_projected_in_fp32(bf16):
    answers = bf16.chat.answers(real.game()[0].opening, real.VALUES)
    logprobs = bf16.read([bf16.chat.tokens(real.game()[0], answers)], [()], answers.ids)[0, 0]
    steps = (logprobs[1:10] - logprobs[0]) * 16  # bf16 logits above 8 are multiples of 1/16.
    assert np.abs(steps - steps.round()).max() > 0.1


def test_outlines_samples_from_the_exact_distribution(fp32, small):
    real.check_greedy_sampling_gives_the_exact_answer(fp32)
    with RunningEngines() as engines:
        real.check_sampling_follows_the_exact_distribution(real.start(engines, *small), 1500)


def test_generation(fp32):
    real.check_generation(fp32)


def test_a_resumed_run_equals_an_uninterrupted_one(cli, no_report, loaded_once, monkeypatch):
    keys = ["study=1", "games=1", "pairings=CS", "game.rounds=3", "reasoning_tokens=8", "model.dtype=float32"]
    keys.append("conditions=name")
    cli.ok(*keys, "out=whole")
    append = JournalWriter.append

    def interrupt(self, *round):
        append(self, *round)
        raise RunError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(JournalWriter, "append", interrupt)
        result = cli(*keys, "out=parts")
        assert result.status == 1
    cli.ok(*keys, "out=parts")
    whole, parts = pgg_local.load("whole"), pgg_local.load("parts")
    columns = ["contribution", "reasoning", "total"]
    pd.testing.assert_frame_equal(parts[columns], whole[columns])
    assert np.stack(parts.probabilities) == pytest.approx(np.stack(whole.probabilities), abs=1e-4)
    assert whole.reasoning.str.len().max() > 10


def test_sharding_changes_no_game_with_reasoning(cli, no_report, small):
    keys = ["+study=1", *small, "opponent=random", "game.rounds=2", "pairings=SC", "reasoning_tokens=16"]
    for more in (["out=whole"], ["out=parts", "shard=0", "shards=2"], ["out=parts"]):
        cli.ok(*keys, "games=2", *more)
    columns = ["contribution", "reasoning"]
    pd.testing.assert_frame_equal(pgg_local.load("parts")[columns], pgg_local.load("whole")[columns])
