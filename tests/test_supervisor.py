"""A supervised process, and all that it starts, ends with ours."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pgg_local.engines.vllm.supervisor import Supervised

# Like vLLM, it prints, and has a worker that inherits its pipes.
PROGRAM = """
import os, subprocess
from pgg_local.engines.vllm.supervisor import serve
worker = subprocess.Popen(["sleep", "600"])
serve(lambda message: print("noise") or (os.getpid(), worker.pid, message))
"""
OWNER = """
import os, time
from pgg_local.engines.vllm.supervisor import Supervised
process = Supervised("holder", os.environ)
print(*process.ask(0)[:2], flush=True)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def holder(tmp_path, monkeypatch):
    (tmp_path / "holder.py").write_text(PROGRAM, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def wait_until_gone(*pids):
    for pid in pids:
        deadline = time.monotonic() + 30
        while is_running(pid):
            assert time.monotonic() < deadline, f"{pid} is still running"
            time.sleep(0.05)


def test_lines_from_a_prolog_are_not_taken_for_replies():
    process = Supervised("holder", os.environ, ["sh", "-c", 'echo Welcome; printf "no newline"; exec "$@"', "sh"])
    *pids, echo = process.ask({"text": "é\n"})
    process.close()
    assert echo == {"text": "é\n"}
    wait_until_gone(*pids)


def test_a_killed_process_is_an_error_and_leaves_no_worker():
    process = Supervised("holder", os.environ)
    pid, worker, _ = process.ask(0)
    os.kill(pid, 9)
    with pytest.raises(EOFError, match="ended with status"):
        process.ask(0)
    wait_until_gone(worker)


def test_nothing_outlives_a_killed_player(tmp_path):
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parent.parent}"}
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, env=environment) as owner:
        pids = list(map(int, owner.stdout.readline().split()))
        owner.kill()
    assert len(pids) == 2
    wait_until_gone(*pids)
