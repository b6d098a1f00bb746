"""Real vLLM: in a process of ours, behind `vllm serve`, and in the jobs that start it.

A start takes most of a minute, so the tests share them. SmolLM2 plays wherever the weights matter.
"""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest

import pgg_local
from pgg_local.cluster import vllm_serve
from pgg_local.cluster.servers import served_together
from pgg_local.config.compose import compose
from pgg_local.engines.hardware import Placement, installed
from pgg_local.engines.running import RunningEngines
from pgg_local.engines.vllm import engine as vllm
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.rerun import compare
from tests import lora, real
from tests.cluster import drained, job, local_cluster, logs, submitted, until
from tests.test_offline import without_network

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not installed("vllm"), reason="vLLM is not installed")]

SMALL = ["games=1", "game.players=2", "pairings=[CS]", "game.rounds=3"]
FLOAT32 = [*SMALL, "model.dtype=float32"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A small model with random weights. As in SmolLM2, its output layer is its embedding."""
    folder = tmp_path_factory.mktemp("small")
    lora.write_base(folder, tie_word_embeddings=True)
    return folder


def choose(folder, seat="model"):
    return [f"{seat}={folder}", f"{seat}.display_name=Small"]


@contextmanager
def embedded(*keys):
    """An engine whose process has no network, on a machine that lets us take it away."""
    with RunningEngines() as engines:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vllm, "Supervised", partial(vllm.Supervised, launcher=without_network()))
            started = real.start(engines, "engine=vllm", *keys)
        yield started


@pytest.fixture(scope="module")
def engine():
    with embedded("model.dtype=float32") as started:
        yield started


@pytest.fixture(scope="module")
def small_engine(small):
    with embedded(*choose(small), "model.dtype=bfloat16") as started:
        yield started


@pytest.fixture
def play_on(cli, no_report):
    """Runs a command on engines that have already started, and leaves them running."""

    def play(running, *keys):
        by_dtype = {each.details["dtype"]: each.model.engine for each in running}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vllm.VllmEngine, "close", lambda engine: None)
            patch.setattr("pgg_local.engines.running.start", lambda spec, *_: by_dtype[spec.checkpoint.model.dtype])
            cli.ok(*keys, "engine=vllm")

    return play


def engines(folder):
    header = next(Path(folder).glob("journal/*")).read_text(encoding="utf-8").partition("\n")[0]
    return json.loads(header)["engines"]


def listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) == 0


def test_exact_scoring_equals_a_plain_forward_pass_and_hits_the_cache(engine):
    assert real.largest_error(engine, temperature=0.7) < 1e-4
    assert engine.computed < 2 * 2 * len(engine.chat.tokens(real.game()[-1]))


def test_it_equals_transformers_where_answers_branch_further(engine):
    with RunningEngines() as engines:
        both = [engine, real.start(engines, "engine=transformers", "model.dtype=float32")]
        scores = [each.score(real.game()[:2], range(31), 1.0) for each in both]
        masses = [each.whole_mass(real.game()[:1], real.VALUES) for each in both]
    ours, theirs = (np.array([[*score.probabilities, score.legal_mass] for score in each]) for each in scores)
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert masses[0] == pytest.approx(masses[1], abs=1e-4)


def test_outlines_samples_from_the_exact_distribution(engine, small_engine):
    real.check_greedy_sampling_gives_the_exact_answer(engine)
    real.check_sampling_follows_the_exact_distribution(small_engine, 700)


def test_generation(engine):
    real.check_generation(engine)


def test_study_1_with_two_models(play_on, engine, small_engine, small):
    keys = ["+study=1", "games=1", "pairings=CS", "game.rounds=2", "reasoning_tokens=10", "model.dtype=float32"]
    play_on([engine, small_engine], *keys, *choose(small, "opponent"), "opponent.dtype=bfloat16", "out=run")
    frame = pgg_local.load("run")
    assert frame.groupby("seat").model.unique().map(list).tolist() == [[real.SMOLLM2], ["Small"]]
    assert len(frame) == 8
    assert frame.query("seat == 0").reasoning.str.len().max() > 10
    # The random model puts little weight on a number, which shows that each seat asked its own engine.
    assert (frame.legal_mass > 0.9).equals(frame.seat == 0)
    assert np.stack(frame.probabilities).sum(axis=1) == pytest.approx(1)
    started = [(each["engine"], each["dtype"], each["rounded_logits"]) for each in engines("run")]
    assert started == [("vllm", "float32", False), ("vllm", "bfloat16", False)]


def test_the_fp32_head_reaches_the_language_model_inside_llama_4(tmp_path):
    import torch
    from transformers import Llama4Config
    from vllm.config import ModelConfig, VllmConfig

    # The config has its vision part, but names a class that loads without torchvision.
    Llama4Config(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)

    def head(overrides):
        model = ModelConfig(str(tmp_path), skip_tokenizer_init=True, max_model_len=64, hf_overrides=overrides)
        # As vLLM's Llama 4 builds its language model.
        inner = VllmConfig(model_config=model).with_hf_config(model.hf_config.text_config, ["LlamaForCausalLM"])
        return inner.model_config.head_dtype

    assert head({"head_dtype": "float32"}) == torch.bfloat16, "vLLM now passes it down, so ours need not"
    assert head(vllm.with_fp32_head({}, tmp_path)) == torch.float32


class TestAServerOfOurs:
    @pytest.fixture(scope="class")
    @staticmethod
    def url(tmp_path_factory):
        config = compose([*FLOAT32, "game.rounds=6", f"out={tmp_path_factory.mktemp('served')}"])
        with served_together([make_plan(config)]) as (plan,):
            url = plan.specs[0].checkpoint.model.url
            yield url
        assert not listening(url)

    def test_it_gives_the_distributions_of_the_embedded_vllm(self, cli, play_on, engine, url):
        result = cli.ok(*FLOAT32, "engine=server", f"model.url={url}", "out=served")
        assert "warning" not in result.err
        assert engines("served")[0]["revision_verified"]
        assert not engines("served")[0]["rounded_logits"]
        play_on([engine], *FLOAT32, "out=embedded")
        found = compare(Path("served"), Path("embedded"))
        print(f"largest gap {found.largest_gap:.2g} over {found.distributions} distributions")
        assert found.distributions == found.same_moves == 12
        assert found.largest_gap < 1e-4
        stored = b"".join(path.read_bytes() for path in Path("served").rglob("*") if path.is_file())
        assert os.environ["VLLM_API_KEY"].encode() not in stored

    def test_it_samples_and_reasons(self, cli, no_report, url):
        keys = ["decoding=sample", "reasoning=true", "reasoning_tokens=8"]
        cli.ok(*FLOAT32, *keys, f"model.url={url}", "out=run")
        frame = pgg_local.load("run")
        assert len(frame) == 12
        assert frame["contribution"].nunique() > 1
        assert frame["reasoning"].nunique() > 1

    def test_it_tells_the_size_of_its_cache(self, url):
        with RunningEngines() as engines:
            capacity = real.start(engines, *FLOAT32, f"model.url={url}").capacity
        # 1 GB, at 30 layers of three keys and values of 64 floats, less what is lost to whole blocks.
        assert 0.9 < capacity / (2**30 / (30 * 3 * 2 * 64 * 4)) <= 1

    def test_it_needs_its_key(self, cli, url, monkeypatch):
        monkeypatch.setenv("VLLM_API_KEY", "another")
        result = cli(*FLOAT32, f"model.url={url}")
        assert result.status == 2
        assert "refuses the key" in result.err

    @pytest.mark.parametrize(
        ("key", "message"),
        [("model=smollm2-360m", "holds HuggingFaceTB/SmolLM2-135M-Instruct"), ("game.rounds=40", "--max-model-len")],
    )
    def test_it_is_refused_for_another_model_or_a_longer_game(self, cli, url, key, message):
        result = cli(*FLOAT32, key, f"model.url={url}")
        assert result.status == 2
        assert message in result.err


@contextmanager
def by_hand(weights, *flags):
    """Gives a function that waits for the server and returns its address, so that several can start at once."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*vllm_serve.SERVE, str(weights), "--host=127.0.0.1", f"--port={port}", "--max-model-len=2048"]
    environment = vllm.environment(Placement("vllm"))
    with subprocess.Popen([*command, "--enforce-eager", *flags], env=environment) as server:
        try:
            yield lambda: until(lambda: server.poll() is not None or listening(url)) and url
        finally:
            server.terminate()


class TestServersStartedByHand:
    @pytest.fixture(scope="class")
    @staticmethod
    def urls(small):
        with (
            by_hand(small, "--dtype=bfloat16") as plain,
            by_hand(small, "--dtype=float32", "--logprobs-mode=processed_logprobs") as processed,
        ):
            yield {"plain": plain(), "processed": processed()}

    def test_one_without_the_float32_head_is_told_of(self, cli, no_report, small, urls):
        result = cli.ok(
            *SMALL, *choose(small), "game.rounds=1", "conditions=name", f"model.url={urls['plain']}", "out=run"
        )
        assert "biases the effect" in result.err
        assert engines("run")[0]["rounded_logits"]

    def test_one_whose_log_probabilities_are_not_raw_can_only_sample(self, cli, no_report, small, urls):
        exact, sampled = (
            cli(*SMALL, *choose(small), f"model.url={urls['processed']}", f"decoding={way}")
            for way in ("exact", "sample")
        )
        assert exact.status == 2
        assert "raw_logprobs" in exact.err
        assert "decoding=sample" in exact.err
        assert sampled.status == 0


@pytest.mark.slurm
def test_a_job_starts_a_server_on_each_node_plays_and_stops_them(cli, small):
    lora.write_base(Path("other"), seed=1)
    keys = ["+study=1", *choose(small), "opponent=./other", "opponent.display_name=Other", *SMALL]
    keys += ["game.rounds=2", "reasoning_tokens=8"]
    keys += ["model.dtype=bfloat16", "opponent.dtype=float32", "conditions=name"]
    # The second node has less than the first, as in the paper's lineup.
    keys += ["model.memory_gb=16", "opponent.memory_gb=8"]
    with local_cluster():
        games, report = submitted(cli("submit", *keys, "slurm.gpus_per_node=1", "slurm.extra=--exclusive", "out=run"))
        drained()
        log = logs(Path("run"))
        assert job(report)["JobState"] == "COMPLETED", log
        assert {job(f"{games}+{part}")["NodeList"] for part in (0, 1)} == {"node1", "node2"}
    urls = set(re.findall(r"Using \S+ at (http://127.0.0.1:\d+)", log))
    assert len(urls) == 2
    assert not any(map(listening, urls))
    assert [(one["engine"], one["rounded_logits"]) for one in engines("run")] == [("server", False)] * 2
    assert pgg_local.load("run")["model"].nunique() == 2
    cli.ok("replay", "run")
    assert "http" not in Path("run/run.json").read_text(encoding="utf-8")
