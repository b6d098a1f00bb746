"""What a first start on a GPU cluster needs, on mocks, and the measure of batch noise."""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.cluster import servers, vllm_serve
from pgg_local.config.compose import compose
from pgg_local.engines import running
from pgg_local.engines.files import weights
from pgg_local.engines.hardware import Placement
from pgg_local.engines.vllm import engine as vllm
from pgg_local.errors import UserError
from pgg_local.reporting.checks import caveats
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folders
from pgg_local.workflows import run
from pgg_local.workflows.plan import make_plan
from tests import lora, planted
from tests.fakes import PlantedEngine, answered


def test_vllm_spawns_quantises_once_and_finds_ninja(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    found = vllm.environment(Placement("vllm", (0,)))
    assert (found["VLLM_USE_DEEP_GEMM"], found["VLLM_WORKER_MULTIPROC_METHOD"]) == ("0", "spawn")
    assert found["PATH"].split(os.pathsep) == ["/usr/bin", str(Path(sys.executable).parent)]
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    assert vllm.environment(Placement("vllm", (0,)))["VLLM_USE_DEEP_GEMM"] == "1"
    assert vllm.uses_deep_gemm()


@pytest.mark.parametrize(("kind", "strategy"), [("gpfs", "prefetch"), ("ext4", None), ("nfs4", None)])
def test_weights_are_prefetched_from_network_storage_that_vllm_does_not_know(tmp_path, monkeypatch, kind, strategy):
    (tmp_path / "model.safetensors").touch()
    (mounts := tmp_path / "mounts").write_text(f"a / ceph rw\nb {tmp_path} {kind} rw\n", encoding="utf-8")
    monkeypatch.setattr(weights, "_MOUNTS", mounts)
    chosen = vllm.arguments(compose([]).seats[0], tmp_path, 100, Placement("vllm", (0,)))
    assert chosen.get("safetensors_load_strategy") == strategy


@pytest.mark.slow
def test_a_gpu_that_only_emulates_bf16_plays_in_fp32(monkeypatch):
    import torch

    from pgg_local.engines.transformers.loading import _dtype

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert _dtype("auto", torch.device("cuda")) == torch.float32


def test_a_long_start_says_that_it_goes_on(monkeypatch):
    lines, told = [], threading.Event()
    monkeypatch.setattr(running, "_STILL_SECONDS", 0.001)
    monkeypatch.setattr(running.log, "info", lambda text, *values: lines.append(text % values) or told.set())
    with running.still("loading X"):
        assert told.wait(20)
    assert lines[0] == "Still loading X, after 0 min."


@pytest.fixture
def other_node(monkeypatch, small_model):
    """Starts a server on a mock of a second node, which names `port` as its beacon. Gives it and srun's variables."""
    variables = {}

    def start(port):
        class Supervised:
            def __init__(self, module, environment, launcher):
                variables.update(environment)

            def ask(self, order):
                return answered(1, False, port)

        monkeypatch.setattr(servers, "Supervised", Supervised)
        monkeypatch.setattr(servers, "_remote", lambda node: ("127.0.0.1", ["srun"]))
        plan = make_plan(compose([*small_model, "out=/nonexistent/run"]), quick=True)
        server = servers._Server(1, plan.seats[:1], plan.seats[0], list(plan.specs.values()), "key")
        server._started.result()
        return server, variables

    return start


def test_srun_is_not_given_the_resources_of_an_allocation_around_the_job(other_node, monkeypatch):
    dropped = ["SLURM_MEM_PER_CPU", "SLURM_MEM_PER_NODE", "SLURM_NTASKS", "SLURM_CPU_BIND_LIST", "SRUN_CPUS_PER_TASK"]
    kept = ["SLURM_JOB_ID", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_HET_SIZE", "SLURM_MEM_PER_NODE_HET_GROUP_1"]
    for name in dropped + kept:
        monkeypatch.setenv(name, "1")
    server, variables = other_node(vllm_serve._beacon("127.0.0.1"))
    assert server.has_started()
    assert [name for name in dropped + kept if name in variables] == kept


def test_a_node_that_cannot_be_reached_stops_the_job_before_the_weights_have_loaded(other_node):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server, _ = other_node(closed.getsockname()[1])
        with pytest.raises(UserError, match="firewall"):
            server.has_started()


@pytest.mark.slow
def test_batch_noise_is_recorded_and_changes_no_game(cli, no_report, tmp_path, monkeypatch):
    lora.write_base(tmp_path / "base", hidden_size=256)
    keys = ["model=base/", "model.display_name=X", "games=2", "game.rounds=2", "engine=transformers"]
    noise = {}
    for dtype in ("float32", "bfloat16"):
        assert cli(*keys, f"model.dtype={dtype}", f"out={dtype}").status == 0
        header = next(Path(dtype).glob("journal/*")).read_bytes().partition(b"\n")[0]
        noise[dtype] = json.loads(header)["engines"][0]["batch_noise"]
    print(noise)
    assert noise["float32"] < 1e-3
    assert noise["bfloat16"] < 1
    monkeypatch.setattr(run, "first_move_noise", lambda *_: {})
    assert cli(*keys, "model.dtype=bfloat16", "out=without").status == 0
    tables = (pgg_local.load(each).drop(columns="run") for each in ("bfloat16", "without"))
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_batch_noise_is_the_spread_of_the_expected_contribution(cli, no_report, plant, small_model):
    class Noisy(PlantedEngine):
        def read_cold(self, batches, *question):
            self.behaviour = lambda text: np.eye(11)[4] + np.eye(11)[5] * (len(batches[-1]) > 1)
            return self.read(batches[-1], *question)

    plant(Noisy)
    assert cli(*small_model, "games=1", "game.rounds=1", "game.stages=[talk,contribute]", "out=run").status == 0
    header = next(Path("run/journal").iterdir()).read_bytes().partition(b"\n")[0]
    assert json.loads(header)["engines"][0]["batch_noise"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "warned"), [(0.2, True), (0.1, False)])
def test_batch_noise_near_the_effect_is_a_warning(cli, no_report, plant, small_model, monkeypatch, noise, warned):
    plant(behaviour=lambda text: planted.binomial(5 + 0.25 * ("Tiny" in text)))
    monkeypatch.setattr("pgg_local.workflows.describe.batch_noise", lambda *_: noise)
    assert cli(*small_model, "games=1", "game.rounds=1", "pairings=NNNN", "out=run").status == 0
    assert any(caveat.kind == "Batch noise" for caveat in caveats(gather(open_folders([Path("run")])))[""]) == warned
