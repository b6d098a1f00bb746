"""`doctor --gpu`, with all but the device: `model.gpus=0` plays it on the CPU."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pgg_local.engines import hardware, running, steering
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt

SMALL = ["doctor", "--gpu", "model.gpus=0", "games=1", "game.rounds=4"]
ROOT = Path(__file__).parent.parent
# torch and the packages that it needs, which is all that a PyTorch image is sure to hold.
IMAGE = ["torch", "filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy", "typing-extensions"]


def gaps(text):
    lines = re.findall(r"^\w+ +(\w+) .* decisions/s.* pass is (\S+),", text, re.M)
    return [name for name, _ in lines], max(float(gap) for _, gap in lines)


def stock_image(folder):
    """The import path of a PyTorch image with Transformers 5.17, after the pip line of the docs.

    torch is linked from this environment, since a second copy would take minutes to fetch.
    """
    manual = (ROOT / "docs/cluster.md").read_text(encoding="utf-8")
    (pip_line,) = re.findall(r"^\$ pip install (.*)\n\$ python -m pgg_local doctor --gpu$", manual, re.M)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable, "--target", folder]
    subprocess.run([*install, *shlex.split(pip_line), "transformers==5.17.0"], check=True)
    for package in map(importlib.metadata.distribution, IMAGE):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(package.locate_file(name))
    return folder


@pytest.mark.slow
def test_the_pip_line_of_the_docs_is_enough_on_a_stock_image_with_no_network(tmp_path):
    image = stock_image(tmp_path / "image")
    installed = {package.name: package.version for package in importlib.metadata.distributions(path=[str(image)])}
    assert installed["huggingface_hub"].startswith("1.")
    assert not installed.keys() & {"httpx2", "pandas", "scipy", "matplotlib", "outlines", "accelerate"}
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment = os.environ | offline | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(image)])}
    # -S hides this environment's own packages.
    command = [sys.executable, "-S", "-m", "pgg_local", *SMALL, "model.dtype=float32"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "96 decisions on cpu" in done.stdout
    checks, largest = gaps(done.stdout)
    assert checks == ["transformers", "steering"]
    assert largest < 1e-5


@pytest.mark.slow
def test_an_engine_that_loses_one_turn_of_a_prompt_fails_even_in_16_bits(cli, monkeypatch):
    keys, tokens = [*SMALL, "engine=transformers", "model.dtype=bfloat16"], Chat.tokens
    cli.ok(*keys)

    def forgetful(self, prompt: Prompt, answers=None):
        if len(prompt.messages) > 6:
            prompt = prompt._replace(messages=prompt.messages[:2] + prompt.messages[4:])
        return tokens(self, prompt, answers)

    def start(*arguments, start=running.start):
        monkeypatch.setattr(Chat, "tokens", forgetful)
        return start(*arguments)

    monkeypatch.setattr(running, "start", start)
    result = cli(*keys)
    print(result.out)
    assert result.status == 2
    assert "Do not trust this engine" in result.out


@pytest.mark.slow
def test_an_engine_that_adds_half_a_steering_vector_fails_even_in_16_bits(cli, monkeypatch):
    shift = steering.shift
    monkeypatch.setattr(steering, "shift", lambda vector: shift(vector) / 2)
    result = cli(*SMALL, "engine=transformers", "model.dtype=bfloat16")
    assert result.status == 2
    assert re.search(r"^ok +transformers +96", result.out, re.M)
    assert re.search(r"^failed +steering .* Do not trust", result.out, re.M)


@pytest.mark.slow
def test_an_engine_that_crashes_is_a_finding(cli, monkeypatch):
    def start(*_):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(running, "start", start)
    result = cli(*SMALL, "engine=transformers")
    assert result.status == 2
    assert "failed   transformers  RuntimeError: CUDA error" in result.out


def test_it_never_passes_on_the_cpu_unasked_and_plays_only_its_own_model(cli, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_count", lambda: 0)
    result = cli("doctor", "--gpu")
    assert result.status == 2
    assert "sees no GPU" in result.out
    result = cli("doctor", "--gpu", "model=phi4")
    assert "takes no model." in result.err


@pytest.mark.vllm
@pytest.mark.skipif(not hardware.installed("vllm"), reason="vLLM is not installed")
def test_it_plays_on_each_installed_engine(cli, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    result = cli(*SMALL, "model.dtype=float32")
    assert result.status == 0, result.out
    checks, largest = gaps(result.out)
    assert checks == ["transformers", "steering", "vllm", "steering"], result.out
    assert largest < 1e-4
