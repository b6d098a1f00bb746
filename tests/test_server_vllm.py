"""The server engine against the real `vllm serve`, and the jobs that start it."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

import pgg_local
from pgg_local.cluster import vllm_serve
from pgg_local.cluster.servers import served
from pgg_local.config.compose import compose
from pgg_local.engines.files import hub
from pgg_local.engines.hardware import Placement, installed
from pgg_local.engines.pool import EnginePool
from pgg_local.engines.vllm import engine as vllm
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.rerun import compare
from tests import real
from tests.cluster import drained, job, local_cluster, logs, submitted, until
from tests.test_offline import offline

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not installed("vllm"), reason="vLLM is not installed")]

SMALL = ["games=1", "game.players=2", "pairings=[CS]", "game.rounds=3"]
FLOAT32 = [*SMALL, "model.dtype=float32"]


@pytest.fixture(scope="module", autouse=True)
def small_footprint():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        yield


def engines(folder):
    header = next(Path(folder).glob("journal/*")).read_text(encoding="utf-8").partition("\n")[0]
    return json.loads(header)["engines"]


def listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) == 0


class TestAServerOfOurs:
    @pytest.fixture(scope="class")
    @staticmethod
    def url(tmp_path_factory):
        config = compose([*FLOAT32, "game.rounds=6", f"out={tmp_path_factory.mktemp('served')}"])
        with served(make_plan(config)) as plan:
            url = plan.specs[0].checkpoint.model.url
            yield url
        assert not listening(url)

    def test_it_gives_the_distributions_of_the_embedded_vllm_which_needs_no_network(self, cli, no_report, url):
        result = cli(*FLOAT32, "engine=server", f"model.url={url}", "out=served")
        assert result.status == 0 and "warning" not in result.err, result.err
        assert engines("served")[0]["revision_verified"] and not engines("served")[0]["rounded_logits"]
        assert offline(*FLOAT32, "engine=vllm", "shards=2", "out=embedded").returncode == 0
        found = compare(Path("served"), Path("embedded"))
        print(f"largest gap {found.largest_gap:.2g} over {found.distributions} distributions")
        assert found.distributions == found.same_moves == 12 and found.largest_gap < 1e-4
        stored = b"".join(path.read_bytes() for path in Path("served").rglob("*") if path.is_file())
        assert os.environ["VLLM_API_KEY"].encode() not in stored

    def test_it_samples_and_reasons(self, cli, no_report, url):
        keys = ["decoding=sample", "reasoning=true", "reasoning_tokens=8"]
        assert cli(*FLOAT32, *keys, f"model.url={url}", "out=run").status == 0
        frame = pgg_local.load("run")
        assert len(frame) == 12 and frame["contribution"].nunique() > 1 and frame["reasoning"].nunique() > 1

    def test_it_tells_the_size_of_its_cache(self, url):
        with EnginePool() as pool:
            capacity = real.start(pool, *FLOAT32, f"model.url={url}").capacity
        # 1 GB, at 30 layers of three keys and values of 64 floats, less what is lost to whole blocks.
        assert 0.9 < capacity / (2**30 / (30 * 3 * 2 * 64 * 4)) <= 1

    def test_it_needs_its_key(self, cli, url, monkeypatch):
        monkeypatch.setenv("VLLM_API_KEY", "another")
        result = cli(*FLOAT32, f"model.url={url}")
        assert result.status == 2 and "refuses the key" in result.err

    @pytest.mark.parametrize(
        ("key", "message"),
        [("model=smollm2-360m", "holds HuggingFaceTB/SmolLM2-135M-Instruct"), ("game.rounds=40", "--max-model-len")],
    )
    def test_it_is_refused_for_another_model_or_a_longer_game(self, cli, url, key, message):
        result = cli(*FLOAT32, key, f"model.url={url}")
        assert result.status == 2 and message in result.err


@contextmanager
def by_hand(*flags):
    """Gives a function that waits for the server and returns its address, so that several can start at once."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    weights, url = hub.weights_folder(compose([]).model), f"http://127.0.0.1:{port}"
    command = [*vllm_serve.SERVE, str(weights), "--host=127.0.0.1", f"--port={port}", "--max-model-len=1024"]
    environment = vllm.environment(Placement("vllm"))
    with subprocess.Popen([*command, "--enforce-eager", *flags], env=environment) as server:
        try:
            yield lambda: until(lambda: server.poll() is not None or listening(url)) and url
        finally:
            server.terminate()


class TestServersStartedByHand:
    @pytest.fixture(scope="class")
    @staticmethod
    def urls():
        with (
            by_hand("--dtype=bfloat16") as plain,
            by_hand("--dtype=float32", "--logprobs-mode=processed_logprobs") as processed,
        ):
            yield {"plain": plain(), "processed": processed()}

    def test_one_without_the_float32_head_is_told_of(self, cli, no_report, urls):
        result = cli(*SMALL, "game.rounds=1", "conditions=name", f"model.url={urls['plain']}", "out=run")
        assert result.status == 0 and "biases the effect" in result.err and engines("run")[0]["rounded_logits"]

    def test_one_whose_log_probabilities_are_not_raw_can_only_sample(self, cli, no_report, urls):
        exact, sampled = (
            cli(*SMALL, f"model.url={urls['processed']}", f"decoding={way}") for way in ("exact", "sample")
        )
        assert exact.status == 2 and "raw_logprobs" in exact.err and "decoding=sample" in exact.err
        assert sampled.status == 0


@pytest.mark.slurm
def test_a_job_starts_a_server_on_each_node_plays_and_stops_them(cli):
    keys = ["+study=1", "model=smollm2", "opponent=smollm2-360m", *SMALL, "game.rounds=2", "reasoning_tokens=8"]
    keys += ["model.dtype=bfloat16", "opponent.dtype=float32", "conditions=name"]
    keys.append("model.memory_gb=16")  # The second node has less than the first, as in the paper's lineup.
    assert cli("download", *keys).status == 0
    with local_cluster():
        games, report = submitted(cli("submit", *keys, "slurm.gpus_per_node=1", "slurm.extra=--exclusive", "out=run"))
        drained()
        log = logs(Path("run"))
        assert job(report)["JobState"] == "COMPLETED", log
        assert {job(f"{games}+{part}")["NodeList"] for part in (0, 1)} == {"node1", "node2"}
    urls = set(re.findall(r"Using \S+ at (http://127.0.0.1:\d+)", log))
    assert len(urls) == 2 and not any(map(listening, urls))
    assert [(one["engine"], one["rounded_logits"]) for one in engines("run")] == [("server", False)] * 2
    assert pgg_local.load("run")["model"].nunique() == 2 and cli("replay", "run").status == 0
    assert "http" not in Path("run/run.json").read_text(encoding="utf-8")
