"""`doctor --gpu`, with all but the device: `model.gpus=0` plays it on the CPU."""

import os
import re
import subprocess
import sys

import pytest

from pgg_local.engines import hardware, pool
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt

SMALL = ["doctor", "--gpu", "model.gpus=0", "games=1", "game.rounds=4"]
# What a PyTorch image lacks, and docs/cluster.md does not list. Python takes a module that is None to be absent.
ABSENT = ["pandas", "matplotlib", "scipy", "statsmodels", "pyarrow", "outlines", "sentencepiece", "tenacity", "peft"]
BARE = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); from pgg_local.cli import main; sys.exit(main())"


def gaps(text):
    return {name: float(gap) for name, gap in re.findall(r"^\w+ +(\w+) .* decisions/s.* pass is (\S+),", text, re.M)}


@pytest.mark.slow
def test_it_needs_no_download_and_no_package_for_analysis(tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", BARE, *SMALL, "engine=transformers", "model.dtype=float32"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "96 decisions on cpu" in done.stdout and gaps(done.stdout)["transformers"] < 1e-5


@pytest.mark.slow
def test_an_engine_that_loses_one_turn_of_a_prompt_fails_even_in_16_bits(cli, monkeypatch):
    keys, tokens = [*SMALL, "engine=transformers", "model.dtype=bfloat16"], Chat.tokens
    assert cli(*keys).status == 0

    def forgetful(self, prompt: Prompt, answers=None):
        if len(prompt.messages) > 6:
            prompt = prompt._replace(messages=prompt.messages[:2] + prompt.messages[4:])
        return tokens(self, prompt, answers)

    def start(*arguments, start=pool.start):
        monkeypatch.setattr(Chat, "tokens", forgetful)
        return start(*arguments)

    monkeypatch.setattr(pool, "start", start)
    result = cli(*keys)
    print(result.out)
    assert result.status == 2 and "Do not trust this engine" in result.out


@pytest.mark.slow
def test_an_engine_that_crashes_is_a_finding(cli, monkeypatch):
    def start(*_):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(pool, "start", start)
    result = cli(*SMALL, "engine=transformers")
    assert result.status == 2 and "failed   transformers  RuntimeError: CUDA error" in result.out


def test_it_never_passes_on_the_cpu_unasked_and_plays_only_its_own_model(cli, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_count", lambda: 0)
    result = cli("doctor", "--gpu")
    assert result.status == 2 and "sees no GPU" in result.out
    assert "takes no model." in cli("doctor", "--gpu", "model=phi4").err


@pytest.mark.vllm
@pytest.mark.skipif(not hardware.installed("vllm"), reason="vLLM is not installed")
def test_it_plays_on_each_installed_engine(cli, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    result = cli(*SMALL, "model.dtype=float32")
    assert result.status == 0 and gaps(result.out).keys() == {"transformers", "vllm"}, result.out
    assert max(gaps(result.out).values()) < 1e-4
