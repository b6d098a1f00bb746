"""The commands of the manual's `console` blocks, which as written take a GPU, a download or many minutes.

They run on the real engines, but with a small random model in place of each one named, and with few, short games.
`submit` only prints its scripts, since test_slurm.py runs such scripts.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pgg_local
from pgg_local.cli import COMMANDS
from pgg_local.config.compose import compose_jobs
from tests import lora
from tests.cluster import until
from tests.gguf_files import write_gguf
from tests.manual import PAGES, ROOT, blocks, console_lines
from tests.reports import write_logs
from tests.steered import write_vector
from tests.test_templates import real_templates

OURS = re.compile(r"(?:python -m pgg_local|pgg-local) (.*)")
LANGUAGE_MODEL = re.compile(r"\b(?:allenai/[\w-]+|smollm2|llama4|qwen3|phi4)[\w-]*")
GGUF_MODEL = re.compile(r"(?<=model=)\S+(?:\.gguf|:Q4_K_M)")
FEWER_GAMES = ["games=2", "game.rounds=2", "pairings=N"]
FEWER_PROMPTS = ["wordings=pool,rules", "conditions=no_name,name,other_name_1,other_name_2"]
#: How each of the other commands starts, and the test that runs it.
RUN_ELSEWHERE = {
    "scripts/play.sh": "test_docs_console.py::test_the_first_command_and_the_two_that_it_names",
    "export VLLM_API_KEY=": "test_docs_console.py::test_a_served_model",
    "VLLM_USE_DEEP_GEMM=0 vllm serve": "test_docs_console.py::test_a_served_model",
    "python -m pgg_local +study=3 model=qwen3-8b model.url=": "test_docs_console.py::test_a_served_model",
    "python scripts/benchmark.py": "test_docs_console.py::test_the_benchmark",
    "pip install": "test_doctor_gpu.py::test_the_pip_line_of_the_docs_is_enough_on_a_stock_image_with_no_network",
    "python -m pgg_local doctor --gpu": "test_doctor_gpu.py::test_it_plays_on_each_installed_engine",
}
#: These start the tests themselves, or fetch from outside.
NOT_RUN = ("scripts/test.sh", "source .venv/bin/activate", "git clone")
#: The commands that make what a page's own commands start from.
EARLIER_COMMANDS = {
    "docs/beliefs.md": "+study=3 model=smollm2 out=runs/my-run",
    "docs/humans.md": "import-humans lab.csv --out runs/lab --endowment 10",
    "docs/judge.md": "+study=1 model=smollm2 reasoning_tokens=4 out=runs/study1",
}
#: Each script that the pages name in their text, with the arguments that make it quick.
SCRIPTS = {
    "calibrate": "--simulations=2",
    "calibrate_adjusted": "run",
    "calibrate_games": "dictator --simulations=2",
    "calibrate_strangers": "--runs=1",
    "calibrate_trends": "--runs=1",
    "overhead": "model=small.yaml game.rounds=1 --games 1",
    "report_scale": "paper --times 2",
    "simulated_gpu": "model=small.yaml games=1 game.rounds=1 pairings=NN",
}


def commands(page):
    """The arguments of each of our commands on a page, other than those that another test runs."""
    matches = [OURS.match(line) for line in console_lines(page) if not line.startswith(tuple(RUN_ELSEWHERE))]
    return [match[1] for match in matches if match]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Every file that the commands name. `model` has the template of Qwen3, so that it can think."""
    folder = tmp_path_factory.mktemp("files")
    base = lora.write_base(folder / "model")
    (folder / "model/chat_template.jinja").write_text(real_templates()["qwen3"], encoding="utf-8")
    preset = {"id": str(folder / "model"), "display_name": "Small", "dtype": "float32"}
    (folder / "small.yaml").write_text(json.dumps(preset), encoding="utf-8")
    write_gguf(folder / "model", folder / "Small.gguf", "Small")
    lora.write_adapter(folder / "training/checkpoint-400", base, r=2, target_modules=["q_proj"])
    write_vector(folder / "direction.safetensors", np.ones((2, 64), np.float32))
    write_logs(folder / "collective-defective")
    (folder / "lab.csv").write_text("group,round,player,contribution\n1,1,A,8\n1,1,B,2\n", encoding="utf-8")
    ((_, questions),) = blocks("docs/beliefs.md", "yaml")
    (folder / "questions.yaml").write_text(re.sub(r"after: \[.*\]", "after: [0, 2]", questions), encoding="utf-8")
    return folder


@pytest.fixture
def in_small(cli, files):
    """From a command as it is written, the arguments that run it quickly in this folder."""
    shutil.copytree(files, ".", dirs_exist_ok=True)

    def arguments(command):
        command = LANGUAGE_MODEL.sub("small.yaml", GGUF_MODEL.sub("Small.gguf", command))
        command = command.replace("small.yaml,small.yaml ", "small.yaml,random ").replace("layer=15", "layer=1")
        words = shlex.split(command)
        if words[0] in COMMANDS:
            return [*words, "--dry-run"] if words[0] == "submit" else words
        fewer = list(FEWER_GAMES)
        if "study=screen" in command:
            fewer += ["games=1", *FEWER_PROMPTS]
        if "study=strangers" in command:
            fewer += ["game.population=4", "game.endowment=4"]
        if "thinking=true" in command:
            fewer += [word.replace("thinking=true", "thinking_tokens=4") for word in words if "thinking=true" in word]
        return [*words, *fewer]

    return arguments


def marks(page):
    if not GGUF_MODEL.search(" ".join(commands(page))):
        return []
    return [pytest.mark.llamacpp, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [pytest.param(page, marks=marks(page)) for page in PAGES if commands(page)])
def test_the_commands_run(cli, in_small, page):
    if page in EARLIER_COMMANDS:
        cli.ok(*in_small(EARLIER_COMMANDS[page]))
    for command in commands(page):
        words = in_small(command)
        result = cli.ok(*words)
        if words[0] == "submit":
            assert "#SBATCH" in result.out
        elif words[0] != "download":
            assert list(Path().rglob("report.html"))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_their_keys_are_valid_as_written(page):
    for words in map(shlex.split, commands(page)):
        keys = [word for word in words if "=" in word]
        starts_a_run = words[0] not in COMMANDS or words[0] in ("submit", "download")
        names_a_file = any(re.search(r"=\./|\.safetensors", key) for key in keys)
        if starts_a_run and not names_a_file:
            assert compose_jobs(keys, multirun="-m" in words)


def test_no_other_command_goes_untested():
    others = [line for page in PAGES for line in console_lines(page) if not OURS.match(line)]
    assert [line for line in others if not line.startswith((*RUN_ELSEWHERE, *NOT_RUN))] == []
    for test in RUN_ELSEWHERE.values():
        file, name = test.split("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")


def test_each_script_of_the_measurements_is_run():
    text = PAGES["docs/measurements.md"].read_text(encoding="utf-8")
    named = {path.stem for path in (ROOT / "scripts").glob("*.py") if re.search(rf"[`/.]{path.stem}[`. ]", text)}
    # test_sentences.py and test_names.py run each case of the first two, and the others have tests named after them.
    assert named == {"calibrate_sentences", "calibrate_verdicts", "faults", "benchmark", *SCRIPTS}


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_scripts_run(cli, in_small, no_report, monkeypatch, script):
    """They need only print their figures. With so few simulations, a calibration may well miss its bounds."""
    if SCRIPTS[script] == "run":
        cli.ok(*in_small("+study=3 model=smollm2 out=run"), "games=10")
    if script == "report_scale":
        cli.ok("import-paper", str(write_logs(Path("logs"))), "--out", "paper")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    command = [sys.executable, "-m", f"scripts.{script}", *SCRIPTS[script].split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in ((0, 1) if script.startswith("calibrate") else (0,)), done.stderr
    assert "Traceback" not in done.stderr
    assert re.search(r"\d", done.stdout)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
    path.chmod(0o755)


@pytest.mark.slow
def test_the_first_command_and_the_two_that_it_names(in_small):
    """In a copy of the script, whose Python is this one and adds the keys that choose the small model."""
    write_script(Path("scripts/setup.sh"), "true")
    write_script(Path(".venv/bin/python"), f'exec {sys.executable} "$@" model=small.yaml games=1 wordings=pool')
    shutil.copy(ROOT / "scripts/play.sh", "scripts")
    first = subprocess.run(["scripts/play.sh"], capture_output=True, text=True, check=True)
    next_commands = first.stdout.partition("Next, try:\n")[2].splitlines()
    assert len(next_commands) == 2
    for command in next_commands:
        subprocess.run(["bash", "-c", command], check=True)
    studies = {study for folder in Path("runs").iterdir() for study in pgg_local.load(folder)["study"]}
    assert studies == {"3", "screen", "motives"}


@pytest.mark.vllm
@pytest.mark.skipif(not Path(sys.executable).with_name("vllm").exists(), reason="vLLM is not installed")
def test_a_served_model(cli, in_small, files, monkeypatch):
    export, serve, play = console_lines("docs/cluster.md")[-3:]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    key = subprocess.run(["bash", "-c", f"{export}; echo $VLLM_API_KEY"], capture_output=True, text=True).stdout.strip()
    assert len(key) == 64
    monkeypatch.setenv("VLLM_API_KEY", key)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    serve = serve.replace("Qwen/Qwen3-8B", str(files / "model")).replace("16384", "2048")
    options = ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--dtype=float32"]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["env", *shlex.split(serve), *options]) as server:
        try:
            until(lambda: server.poll() is not None or is_listening())
            result = cli.ok(*in_small(OURS.match(play)[1].replace("gpu-node:8000", f"127.0.0.1:{port}")), "out=run")
        finally:
            server.terminate()
    assert "Rounded logits" not in result.err
    assert len(pgg_local.load("run")) == 2 * 2 * 2 * 4


@pytest.mark.vllm
@pytest.mark.skipif(not Path(sys.executable).with_name("vllm").exists(), reason="vLLM is not installed")
def test_the_benchmark(in_small):
    """One of its ratios. Nothing is asked of the speeds but that they were measured."""
    (line,) = console_lines("docs/measurements.md")
    _, script, *options = shlex.split(line)
    options += ["model=small.yaml", "game.rounds=1", "--repeats=1", "--only", "steered_vs_bare"]
    done = subprocess.run([sys.executable, ROOT / script, *options], stdout=subprocess.PIPE, text=True, check=True)
    summary = json.loads(done.stdout.splitlines()[-1])
    assert set(summary["decisions_per_second"]) == {"transformers", "transformers_steered"}
    assert summary["steered_vs_bare"] > 0
