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
from pgg_local.config.compose import compose, compose_jobs
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.vllm import engine as vllm
from pgg_local.errors import UserError
from pgg_local.workflows import download
from pgg_local.workflows.doctor import checks, software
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
CPU_TORCH = software.TorchBuild("2.13.0+cpu", None, True)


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
    monkeypatch.setattr(hardware, "DRIVER", driver)
    monkeypatch.setattr(hardware, "gpu_count", lambda: int(os.environ["MOCK_GPUS"]))
    monkeypatch.setattr(hardware, "installed", lambda package: True)
    monkeypatch.setattr(slurm, "installed", lambda: False)
    monkeypatch.setattr(software, "torch_build", lambda: software.TorchBuild("2.14.0", "13.0", False))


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
    assert result.status == 0
    assert rows == [["ok", name] for name in names]
    assert not list(Path().iterdir())
    assert "with vllm on GPU 0" in result.out
    assert "(Mock 0) has 80.0 GB" in result.out


def test_scripted_and_served_models_need_nothing(monkeypatch, keys):
    monkeypatch.setattr(hardware, "installed", lambda package: False)
    assert examine("model=matcher") == examine(*keys, "model.url=http://127.0.0.1:1") == {}
    assert "torch is not installed" in examine(*keys)["torch"].text


@pytest.mark.parametrize(
    ("source", "build"),
    [
        ("__version__ = '2.13.0+cpu'\ncuda: Optional[str] = None\nhip: Optional[str] = None", CPU_TORCH),
        ("__version__ = '2.14.0'\ncuda: Optional[str] = '13.0'\nhip = None", ("2.14.0", "13.0", False)),
        ("__version__ = '2.14.0+rocm'\ncuda = None\nhip: Optional[str] = '7.1'", ("2.14.0+rocm", None, False)),
        ("from elsewhere import *", None),
    ],
)
def test_torchs_build_is_read_from_its_source(monkeypatch, tmp_path, source, build):
    monkeypatch.undo()
    (tmp_path / "version.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: ModuleSpec(name, None, origin=str(tmp_path / "a.py")))
    assert software.torch_build() == build


@pytest.mark.slow
def test_the_real_torch_agrees(monkeypatch):
    import torch

    monkeypatch.undo()
    build = software.torch_build()
    assert build.version == torch.__version__
    assert bool(build.cuda) == bool(torch.version.cuda)


def test_a_torch_for_the_cpu_stops_only_a_model_that_needs_the_gpu(monkeypatch, keys):
    monkeypatch.setattr(software, "torch_build", lambda: CPU_TORCH)
    monkeypatch.setattr(hardware, "gpu_count", lambda: 0)
    assert examine(*keys)["torch"].status == "warning"
    assert examine(*keys, "model.gpus=0")["torch"].status == "ok"
    require(*keys)
    with pytest.raises(UserError, match=r"can use only the CPU.*PGG_INSTALL=gpu"):
        require("model=llama4")
    monkeypatch.setenv("MOCK_GPUS", "0")
    with pytest.raises(UserError, match="has no GPU"):
        require("model=llama4")


@pytest.mark.parametrize(
    ("driver_cuda", "torch_cuda", "status"),
    [(12080, "13.0", "failed"), (13000, "13.2", "ok"), (13000, "12.8", "ok"), (12080, None, "unknown")],
)
def test_the_driver_must_have_torchs_major_version(monkeypatch, keys, driver_cuda, torch_cuda, status):
    monkeypatch.setenv("MOCK_CUDA", str(driver_cuda))
    monkeypatch.setattr(software, "torch_build", lambda: software.TorchBuild("2.14.0", torch_cuda, False))
    assert examine(*keys)["driver"].status == status
    assert "driver" not in examine(*keys, "model.gpus=0")


@pytest.mark.slow
def test_an_old_driver_stops_doctor_and_resume_unless_it_is_waived(cli, monkeypatch, keys, plant):
    started = plant()
    cli.ok(*keys, "games=1", "shards=2", "out=run")
    monkeypatch.setattr(hardware, "gpu_count", lambda: 2)
    monkeypatch.setenv("MOCK_CUDA", "12080")
    doctor, resume = cli("doctor", *keys), cli("resume", "run", "--no-report")
    assert doctor.status == resume.status == 2
    assert "Mend: driver." in doctor.out
    assert len(started) == 1
    assert "supports CUDA 12.8" in resume.err
    assert "driver 580" in resume.err
    result = cli("resume", "run", "--no-report", "shards=2")
    assert result.status == 0, "a finished shard needs no machine"
    monkeypatch.setenv("PGG_SKIP_CHECKS", "torch,driver")
    cli.ok("resume", "run", "--no-report")
    result = cli("doctor", *keys)
    assert "skipped  driver" in result.out


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["a stub", "no library"])
def test_a_driver_that_does_not_answer_blocks_nothing(monkeypatch, keys, tmp_path, fault):
    monkeypatch.setenv("MOCK_CUDA", "11000")
    monkeypatch.setenv("MOCK_ERROR", "34")
    if fault == "no library":
        monkeypatch.setattr(hardware, "DRIVER", str(tmp_path / "absent.so"))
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
    assert "Rust" in examine(*keys, "engine=vllm")["glibc"].text
    assert "glibc" not in examine(*keys)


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
def sized(tmp_path):
    """`sized(28, 15)` gives the keys of models whose weights have those GB. Their files are sparse."""

    def write(*sizes):
        keys = []
        for seat, size in enumerate(sizes):
            count = size * 2**29
            header = json.dumps({"weight": {"dtype": "BF16", "shape": [count], "data_offsets": [0, 2 * count]}})
            with (write_model(tmp_path / str(seat)) / "model.safetensors").open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header.encode())
                file.truncate(8 + len(header) + 2 * count)
            keys.append(f"seats.{seat}.display_name=M{seat}")
        folders = ",".join(str(tmp_path / str(seat)) for seat in range(len(sizes)))
        return [f"seats=[{folders}]", f"game.players={len(sizes)}", *keys]

    return write


def budgets(keys):
    """The GB that vLLM is told to take for each model, of a GPU with 80."""
    models = hardware.distinct(compose(keys).seats)
    chosen = [
        vllm.arguments(model, Path(model.id), 100, placement)
        for model, placement in zip(models, hardware.place(models, "vllm"), strict=True)
    ]
    return [80 * arguments["gpu_memory_utilization"] for arguments in chosen]


def test_models_on_one_gpu_get_their_weights_and_equal_parts_of_the_rest(monkeypatch, sized, tmp_path):
    monkeypatch.setenv("MOCK_GPUS", "1")
    keys = sized(27, 15, 15)
    assert budgets(keys) == pytest.approx([32, 20, 20])
    assert examine(*keys)["memory"].status == "ok"
    (tmp_path / "0/model.safetensors").unlink()
    assert budgets(keys) == pytest.approx([24, 24, 24])
    index = {"metadata": {"total_size": 27 * 2**30}, "weight_map": {"weight": "yet-to-fetch.safetensors"}}
    (tmp_path / "0/model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    assert budgets(keys) == pytest.approx([32, 20, 20])


@pytest.mark.parametrize(
    ("sizes", "more", "status"),
    [
        ((27, 27, 20), [], "failed"),
        ((27, 27, 15), [], "warning"),
        ((27, 15, 15), ["seats.0.engine_args.gpu_memory_utilization=0.3"], "failed"),
    ],
)
def test_each_model_on_a_shared_gpu_needs_room_for_a_cache(monkeypatch, sized, sizes, more, status):
    monkeypatch.setenv("MOCK_GPUS", "1")
    finding = examine(*sized(*sizes), *more)["memory"]
    assert finding.status == status
    assert "for its cache" in finding.text


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
COMPRESSED = {"quantization_config": {"config_groups": {"all": {"weights": {"block_structure": [128, 128]}}}}}
# The shapes of Qwen3-235B-A22B.
EXPERTS = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
EXPERTS |= {"num_experts": 128, "moe_intermediate_size": 1536}


@pytest.mark.parametrize(
    ("config", "more", "message"),
    [
        (EXPERTS | FP8, "model.gpus=8", "parts of 192 would cut its FP8 blocks of 128. Set its gpus to 4, or"),
        (EXPERTS | FP8, "model.gpus=4", "allows 4"),
        (EXPERTS | FP8, "model.gpus=8 model.engine_args.enable_expert_parallel=true", "allows 8"),
        (EXPERTS | FP8, "model.gpus=8 model.engine_args.pipeline_parallel_size=2", "allows 8"),
        (EXPERTS, "model.gpus=8", "allows 8"),
        ({"text_config": EXPERTS} | COMPRESSED, "model.gpus=8", "FP8 blocks"),
        ({"intermediate_size": 384} | FP8, "model.gpus=2", "feed-forward layers are 384 wide"),
        ({"num_attention_heads": 28, "num_key_value_heads": 4}, "model.gpus=8", "28 attention heads"),
        ({"num_attention_heads": 40, "num_key_value_heads": 10}, "model.gpus=4", "Set its gpus to 2."),
    ],
)
def test_a_model_must_split_evenly_over_its_gpus(monkeypatch, tmp_path, config, more, message):
    monkeypatch.setenv("MOCK_GPUS", "8")
    finding = examine(f"model={write_model(tmp_path, **config)}", "model.display_name=X", *more.split())["split"]
    assert message in finding.text
    assert finding.status == ("ok" if "allows" in message else "failed")


@pytest.mark.parametrize("command", [[], ["plan"], ["submit"]])
def test_an_uneven_split_is_refused_before_anything_is_written(cli, monkeypatch, keys, command):
    monkeypatch.setenv("MOCK_GPUS", "3")
    monkeypatch.setattr(slurm, "installed", lambda: True)
    result = cli(*command, *keys, "model.gpus=3")
    assert "4 attention heads do not divide by 3" in result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("more", "refused"),
    [
        ("hydra/launcher=joblib", True),
        ("hydra/launcher=joblib model.gpus=[1]", True),
        ("hydra/launcher=submitit_local hydra.launcher.gpus_per_node=2", True),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=1", False),
        ("hydra/launcher=joblib model.gpus=[${hydra:job.num}]", False),
        ("hydra/launcher=joblib model.gpus=0", False),
        ("hydra/launcher=submitit_slurm", False),
    ],
)
def test_a_launcher_may_not_start_two_runs_on_one_gpu(keys, more, refused):
    jobs = compose_jobs([*keys, "seed=1,2", *more.split()], multirun=True)
    assert [finding.check for finding in checks.examine_launch(jobs)] == (["launcher"] if refused else [])


@pytest.mark.slow
def test_what_transformers_makes_of_quantised_weights_is_said_before_they_are_fetched(monkeypatch, tmp_path):
    shapes = {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24, "num_local_experts": 32}
    shapes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 201_088}  # Those of gpt-oss-20b.
    folder = write_model(tmp_path, model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"}, **shapes)
    keys = [f"model={folder}", "model.display_name=X", "engine=transformers"]
    quantizer = "transformers.quantizers.quantizer_mxfp4"
    monkeypatch.setattr(f"{quantizer}.is_kernels_available", lambda: False)
    monkeypatch.setattr(f"{quantizer}.is_accelerate_available", lambda: True)
    assert "39.0 GB at 16 bits" in examine(*keys)["quantisation"].text
    monkeypatch.setattr(f"{quantizer}.is_accelerate_available", lambda: False)
    with pytest.raises(UserError, match="pip install accelerate"):
        require(*keys)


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
    monkeypatch.setattr(download, "is_offline_mode", lambda: False)


@pytest.mark.parametrize(("total", "free", "status"), [(9999, 4000, "ok"), (9999, 3999, "failed"), (0, 0, "unknown")])
def test_the_download_must_fit_the_disk(monkeypatch, half_fetched, total, free, status):
    usage = type(shutil.disk_usage("."))(total, 0, free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert examine("model=smollm2")["disk"].status == status


@pytest.mark.slow
def test_missing_weights_fail_only_where_play_cannot_fetch_them(cli, monkeypatch, half_fetched, small_model):
    online = cli("doctor", "model=smollm2", "slurm.account=lab")
    assert online.status == 0
    assert "python -m pgg_local download model=smollm2\n" in online.out
    result = cli("doctor", *small_model)
    assert "Copy the whole model" in result.out
    monkeypatch.setattr(download, "is_offline_mode", lambda: True)
    result = cli("doctor", "model=smollm2")
    assert result.status == 2


def test_a_read_only_folder(cli, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)
    result = cli("doctor", "model=matcher")
    assert result.status == 2
    assert "is read-only" in result.out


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
    result = cli.ok("doctor", "model=matcher", "slurm.gpus=8")
    assert line in result.out


def test_a_broken_config_is_reported_once(cli, tmp_path):
    folder = write_model(tmp_path / "broken")
    (folder / "config.json").write_text("{", encoding="utf-8")
    result = cli("doctor", f"model={folder}", "model.display_name=Tiny", "engine=transformers")
    assert result.status == 2
    assert (result.out + result.err).count("config.json is not valid JSON") == 1
    assert "Mend: files." in result.out
