"""Each check of `doctor`, on a mock of the machine. The NVIDIA driver is a small library that the test compiles."""

import json
import os
import shutil
import subprocess
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from pgg_local.cluster import slurm
from pgg_local.config.compose import compose
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.errors import UserError
from pgg_local.workflows.doctor import checks, machine
from tests.fakes import write_model

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
static long setting(const char *name) { return atol(getenv(name)); }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_CUDA"); return setting("MOCK_ERROR"); }
int cuInit(unsigned flags) { return setting("MOCK_ERROR"); }
int cuDeviceGetCount(int *count) { *count = setting("MOCK_GPUS"); return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Mock %d", device); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = setting("MOCK_BYTES"); return 0; }
"""
CPU_TORCH = machine.TorchBuild("2.13.0+cpu", None, True)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libmock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=DRIVER.encode(), check=True)
    return str(path)


@pytest.fixture(autouse=True)
def healthy(monkeypatch, driver, tmp_path):
    """A machine with two GPUs of 80 GB, and all that vLLM needs."""
    settings = {"MOCK_CUDA": 13000, "MOCK_ERROR": 0, "MOCK_GPUS": 2, "MOCK_BYTES": 80 * 2**30}
    for name, value in (settings | {"TRITON_CACHE_DIR": tmp_path / "triton", "CC": "", "PGG_SKIP_CHECKS": ""}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(machine, "_DRIVER", driver)
    monkeypatch.setattr(hardware, "gpu_count", lambda: int(os.environ["MOCK_GPUS"]))
    monkeypatch.setattr(hardware, "installed", lambda package: True)
    monkeypatch.setattr(slurm, "installed", lambda: False)
    monkeypatch.setattr(machine, "torch_build", lambda: machine.TorchBuild("2.14.0", (13, 0), False))


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A model whose weights are 2,000 bytes at 16 bits, besides a larger part for images."""
    folder = write_model(tmp_path_factory.mktemp("model"))
    tensors = {"model.norm.weight": np.zeros(1000, np.float32), "vision_model.weight": np.zeros(9000, np.float16)}
    save_file(tensors, folder / "model.safetensors")
    return [f"model={folder}", "model.display_name=Tiny", "game.rounds=2"]


def examine(*keys):
    config = compose(keys)
    return {found.check: found for found in checks.examine(config.seats, config.engine)}


def require(*keys):
    config = compose(keys)
    checks.require_playable(config.seats, config.engine)


def test_a_healthy_machine_passes_every_check_and_nothing_is_written(cli, keys):
    result = cli("doctor", *keys)
    rows = [line.split()[:2] for line in result.out.splitlines()[:-2]]
    names = ["torch", "engine", "driver", "compiler", "glibc", "memory", "weights", "folder", "slurm"]
    assert result.status == 0 and rows == [["ok", name] for name in names] and not list(Path().iterdir())
    assert "with vllm on GPU 0" in result.out and "(Mock 0) has 80.0 GB" in result.out


def test_scripted_and_served_models_need_nothing(monkeypatch, keys):
    monkeypatch.setattr(hardware, "installed", lambda package: False)
    assert examine("model=matcher") == examine(*keys, "model.url=http://127.0.0.1:1") == {}
    assert "torch is not installed" in examine(*keys)["torch"].text


@pytest.mark.parametrize(
    ("source", "build"),
    [
        ("__version__ = '2.13.0+cpu'\ncuda: Optional[str] = None\nhip: Optional[str] = None", CPU_TORCH),
        ("__version__ = '2.14.0'\ncuda: Optional[str] = '13.0'\nhip = None", ("2.14.0", (13, 0), False)),
        ("__version__ = '2.14.0+rocm'\ncuda = None\nhip: Optional[str] = '7.1'", ("2.14.0+rocm", None, False)),
        ("from elsewhere import *", None),
    ],
)
def test_torchs_build_is_read_from_its_source(monkeypatch, tmp_path, source, build):
    monkeypatch.undo()
    (tmp_path / "version.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: ModuleSpec(name, None, origin=str(tmp_path / "a.py")))
    assert machine.torch_build() == build


@pytest.mark.slow
def test_the_real_torch_agrees(monkeypatch):
    import torch

    monkeypatch.undo()
    build = machine.torch_build()
    assert build.version == torch.__version__ and bool(build.cuda) == bool(torch.version.cuda)


def test_a_torch_for_the_cpu_stops_only_a_model_that_needs_the_gpu(monkeypatch, keys):
    monkeypatch.setattr(machine, "torch_build", lambda: CPU_TORCH)
    monkeypatch.setattr(hardware, "gpu_count", lambda: 0)
    assert examine(*keys)["torch"].status == "warning" and examine(*keys, "model.gpus=0")["torch"].status == "ok"
    require(*keys)
    with pytest.raises(UserError, match=r"can use only the CPU.*PGG_INSTALL=gpu"):
        require("model=llama4")
    monkeypatch.setenv("MOCK_GPUS", "0")
    with pytest.raises(UserError, match="has no GPU"):
        require("model=llama4")


@pytest.mark.parametrize(
    ("driver_cuda", "torch_cuda", "status"),
    [(12080, (13, 0), "failed"), (13000, (13, 2), "ok"), (13000, (12, 8), "ok"), (12080, None, "unknown")],
)
def test_the_driver_must_have_torchs_major_version(monkeypatch, keys, driver_cuda, torch_cuda, status):
    monkeypatch.setenv("MOCK_CUDA", str(driver_cuda))
    monkeypatch.setattr(machine, "torch_build", lambda: machine.TorchBuild("2.14.0", torch_cuda, False))
    assert examine(*keys)["driver"].status == status and "driver" not in examine(*keys, "model.gpus=0")


@pytest.mark.slow
def test_an_old_driver_stops_doctor_and_resume_unless_it_is_waived(cli, monkeypatch, keys, plant):
    started = plant()
    assert cli(*keys, "games=1", "shards=2", "out=run").status == 0
    monkeypatch.setattr(hardware, "gpu_count", lambda: 2)
    monkeypatch.setenv("MOCK_CUDA", "12080")
    doctor, resume = cli("doctor", *keys), cli("resume", "run", "--no-report")
    assert doctor.status == resume.status == 2 and "Mend: driver." in doctor.out and len(started) == 1
    assert "supports CUDA 12.8" in resume.err and "driver 580" in resume.err
    assert cli("resume", "run", "--no-report", "shards=2").status == 0, "a finished shard needs no machine"
    monkeypatch.setenv("PGG_SKIP_CHECKS", "torch,driver")
    assert cli("resume", "run", "--no-report").status == 0 and "skipped  driver" in cli("doctor", *keys).out


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["a stub", "no library"])
def test_a_driver_that_does_not_answer_blocks_nothing(monkeypatch, keys, tmp_path, fault):
    monkeypatch.setenv("MOCK_CUDA", "11000")
    monkeypatch.setenv("MOCK_ERROR", "34")
    if fault == "no library":
        monkeypatch.setattr(machine, "_DRIVER", str(tmp_path / "absent.so"))
    assert examine(*keys)["driver"].status == examine(*keys)["memory"].status == "unknown"
    require(*keys)


def test_vllm_on_a_gpu_needs_a_compiler(monkeypatch, keys, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="no C compiler"):
        require(*keys)
    require(*keys, "engine=transformers")
    (tmp_path / "triton/key").mkdir(parents=True)
    (tmp_path / "triton/key/cuda_utils.cpython-311-x86_64-linux-gnu.so").touch()
    assert examine(*keys)["compiler"].status == "warning"


def test_the_compiler_is_asked_for_pythons_headers(monkeypatch, keys, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path / "absent")})
    with pytest.raises(UserError, match=r"no Python\.h.*-devel"):
        require(*keys)
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert examine(*keys)["compiler"].status == "ok"
    monkeypatch.setenv("CC", "false")
    assert examine(*keys)["compiler"].status == "unknown"


def test_an_old_glibc_matters_only_until_vllm_is_installed(monkeypatch, keys):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.28"))
    assert examine(*keys)["glibc"].status == "ok"
    monkeypatch.setattr(hardware, "installed", lambda package: package != "vllm")
    assert "Rust" in examine(*keys, "engine=vllm")["glibc"].text and "glibc" not in examine(*keys)


def test_too_few_gpus(keys):
    with pytest.raises(UserError, match="2 of 2 GPUs"):
        require(*keys, "model.gpus=4")


@pytest.mark.parametrize(
    ("memory", "more", "status"),
    [
        (2000, [], "ok"),
        (1999, [], "failed"),
        (1999, ["model.gpus=2"], "ok"),
        (3999, ["model.dtype=float32"], "failed"),
        (3999, ["model.gpus=[0]", "opponent.dtype=float16"], "failed"),
        (10, ["model.quantization=fp8"], "unknown"),
        (10, ["model.engine_args.cpu_offload_gb=8"], "unknown"),
    ],
)
def test_the_weights_must_fit_their_gpus(monkeypatch, keys, memory, more, status):
    monkeypatch.setenv("MOCK_BYTES", str(memory))
    assert examine(*keys, *more)["memory"].status == status


@pytest.fixture
def half_fetched(monkeypatch, tmp_path):
    """The Hub's cache, with 1,000 of a model's 5,000 bytes."""
    snapshot = write_model(tmp_path / "cache/models--a--b/snapshots/abc")
    index = {"metadata": {"total_size": 5000}, "weight_map": {"weight": "model-1.safetensors"}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    (snapshot.parents[1] / "blobs").mkdir()
    (snapshot.parents[1] / "blobs/part.incomplete").write_bytes(bytes(1000))
    monkeypatch.setattr(hub, "description_folder", lambda model: snapshot)
    monkeypatch.setattr(checks, "is_offline_mode", lambda: False)


@pytest.mark.parametrize(("total", "free", "status"), [(9999, 4000, "ok"), (9999, 3999, "failed"), (0, 0, "unknown")])
def test_the_download_must_fit_the_disk(monkeypatch, half_fetched, total, free, status):
    usage = type(shutil.disk_usage("."))(total, 0, free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert examine("model=smollm2")["disk"].status == status


@pytest.mark.slow
def test_missing_weights_fail_only_where_play_cannot_fetch_them(cli, monkeypatch, half_fetched, small_model):
    online = cli("doctor", "model=smollm2", "slurm.account=lab")
    assert online.status == 0 and "python -m pgg_local download model=smollm2\n" in online.out
    assert "Copy the whole model" in cli("doctor", *small_model).out
    monkeypatch.setattr(checks, "is_offline_mode", lambda: True)
    assert cli("doctor", "model=smollm2").status == 2


def test_a_read_only_folder(cli, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)
    result = cli("doctor", "model=matcher")
    assert result.status == 2 and "is read-only" in result.out


@pytest.mark.parametrize(
    ("answer", "line"),
    [
        ("echo 'gpu* 900000 gpu:h100:4(S:0),gpu:a100:4(S:1),mps:400'", "ok       slurm"),
        ("echo 'cpu* 900000 (null)'; echo 'gpu 900000 gpu:8'", "no node in the default partition with 8 GPUs"),
        ("exit 1", "unknown  slurm"),
    ],
)
def test_slurm_is_asked_for_its_nodes(cli, monkeypatch, tmp_path, answer, line):
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\n{answer}\n", encoding="utf-8")
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(slurm, "installed", lambda: True)
    result = cli("doctor", "model=matcher", "slurm.gpus=8")
    assert result.status == 0 and line in result.out
