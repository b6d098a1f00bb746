"""Where models go on machines with a given number of GPUs."""

from typing import get_args

import pytest

from pgg_local.config.compose import compose
from pgg_local.config.files import bundled
from pgg_local.config.schema import Config
from pgg_local.engines import hardware
from pgg_local.engines.hardware import Placement
from pgg_local.engines.vllm import engine as vllm
from pgg_local.errors import UserError

FOUR = "smollm2,smollm2-360m,smollm2-1.7b,qwen3-8b"


@pytest.fixture
def place(monkeypatch):
    def on(gpus, keys, has_vllm=True):
        monkeypatch.setattr(hardware, "gpu_count", lambda: gpus)
        monkeypatch.setattr(hardware, "cards", list)
        monkeypatch.setattr(hardware, "installed", lambda package: has_vllm)
        config = compose(keys.split())
        return hardware.place(hardware.distinct(config.seats), config.engine)

    return on


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "keys", "expected"),
    [
        (0, "", [("transformers", (), 1)]),
        (1, "", [("vllm", (0,), 1)]),
        (1, "model.gpus=0", [("transformers", (), 1)]),
        (1, "opponent.display_name=Twin", [("vllm", (0,), 1)]),
        (1, "opponent=smollm2-360m", [("vllm", (0,), 0.5)] * 2),
        (2, "opponent=smollm2-360m", [("vllm", (0,), 1), ("vllm", (1,), 1)]),
        (2, "opponent=smollm2-360m opponent.gpus=[0]", [("vllm", (1,), 1), ("vllm", (0,), 1)]),
        (1, "seats.1.template_args.tone=dry seats.2.memory_gb=9", [("vllm", (0,), 1)]),
        (2, f"seats=[{FOUR}]", [("vllm", (0,), 0.5), ("vllm", (1,), 0.5)] * 2),
        (5, "seats=[smollm2,smollm2-360m,qwen3,matcher]", [("vllm", (4,), 0.5)] * 2 + [("vllm", (0, 1, 2, 3), 1)]),
        (1, "opponent=smollm2-360m opponent.gpus=[0]", [("vllm", (0,), 0.5)] * 2),
        (8, "model=llama4-scout opponent=qwen3", [("vllm", (0, 1, 2, 3), 1), ("vllm", (4, 5, 6, 7), 1)]),
        (0, "model=llama4 model.url=http://127.0.0.1:1 opponent=matcher", [("server", (), 1)]),
    ],
)
def test_placements(place, gpus, keys, expected):
    assert place(gpus, keys) == expected


@pytest.mark.parametrize(
    ("gpus", "keys", "has_vllm", "message"),
    [
        (8, "model=llama4 opponent=qwen3", True, "needs 4 x H100 80 GB, and this machine has 0 of 8"),
        (
            4,
            "seats=[smollm2,qwen3,matcher,matcher]",
            True,
            "SmolLM2-135M-Instruct needs gpus=1, and this machine has 0",
        ),
        (4, "model=llama4", True, "needs 8 x H100"),
        (8, "model=llama4", False, "which only vLLM can"),
        (1, "model.gpus=[3]", True, "no GPU 3"),
        (1, "engine=transformers model.quantization=fp8", True, "quantization"),
        (1, "engine=vllm", False, "vLLM is not installed"),
    ],
)
def test_what_does_not_fit_is_refused(place, gpus, keys, has_vllm, message):
    with pytest.raises(UserError, match=message):
        place(gpus, keys, has_vllm)


@pytest.mark.parametrize(("short", "long"), [("02:00:00", "600"), ("1-0", "48:00:00"), ("9:00:00", "0"), ("2h", "5")])
def test_an_engine_asks_for_the_longest_time_of_its_seats(short, long):
    seat = compose([]).seats[0]
    (engine,) = hardware.distinct([seat.model_copy(update={"time": time}) for time in (short, long)])
    assert engine.time == long


def test_a_folder_with_a_packages_name_is_no_install(monkeypatch, tmp_path):
    (tmp_path / "cloned").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not hardware.installed("cloned")
    assert hardware.installed("numpy")


def test_gpus_count_within_those_that_the_job_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert vllm.environment(Placement("vllm", (2, 3)))["CUDA_VISIBLE_DEVICES"] == "6,7"


@pytest.mark.parametrize(("native", "auto"), [(True, "auto"), (False, "float32")])
def test_a_cpu_that_only_emulates_bf16_plays_in_fp32_unless_told(monkeypatch, native, auto):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: native)
    assert (hardware.cpu_dtype("auto"), hardware.cpu_dtype("bfloat16")) == (auto, "bfloat16")


def test_the_table_of_engines_has_every_value_of_the_key():
    names = {hardware.AUTO, *hardware.ENGINES}
    assert set(get_args(Config.model_fields["engine"].annotation)) == names
    assert {path.stem for path in (bundled("conf") / "engine").iterdir()} == names
