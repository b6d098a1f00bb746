"""A supervised process, and all that it starts, ends with ours."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from pgg_local.engines.scheduling import run_async
from pgg_local.engines.supervisor import Supervised
from pgg_local.engines.vllm.engine import VllmEngine
from pgg_local.errors import RunError

# Like vLLM, it prints, and has a worker that inherits its pipes.
PROGRAM = """
import os, subprocess
from pgg_local.engines.supervisor import serve
worker = subprocess.Popen(["sleep", "600"])
serve(lambda message: print("noise") or (os.getpid(), worker.pid, message))
"""
SHARER = """
import os, signal, time
from multiprocessing.shared_memory import SharedMemory
from pgg_local.engines.supervisor import serve
block = SharedMemory(create=True, size=64)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    time.sleep(600)
serve(lambda message: block.name)
"""
UNORDERED = """
from pgg_local.engines.supervisor import channel
questions, send = channel()
for number, word in [questions.get() for _ in range(3)][1::-1]:
    send({number: word})
"""
OWNER = """
import os, time
from pgg_local.engines.supervisor import Supervised
process = Supervised("holder", os.environ)
print(*process.ask(0).result(30)[:2], flush=True)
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
    *pids, echo = process.ask({"text": "é\n"}).result(30)
    process.close()
    assert echo == {"text": "é\n"}
    wait_until_gone(*pids)


def test_a_killed_process_is_an_error_and_leaves_no_worker():
    process = Supervised("holder", os.environ)
    pid, worker, _ = process.ask(0).result(30)
    os.kill(pid, 9)
    with pytest.raises(EOFError, match="ended with status"):
        process.ask(0).result(30)
    wait_until_gone(worker)


def test_nothing_outlives_a_killed_player(tmp_path):
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parent.parent}"}
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, env=environment) as owner:
        pids = list(map(int, owner.stdout.readline().split()))
        owner.kill()
    assert len(pids) == 2
    wait_until_gone(*pids)


def test_shared_memory_is_freed_even_if_a_worker_must_be_killed(tmp_path):
    (tmp_path / "sharer.py").write_text(SHARER, encoding="utf-8")
    process = Supervised("sharer", os.environ)
    block = Path("/dev/shm") / process.ask(0).result(30)
    assert block.exists()
    process.close()
    assert not block.exists()


def test_a_worker_answers_in_any_order_and_its_death_fails_every_open_call(tmp_path):
    (tmp_path / "unordered.py").write_text(UNORDERED, encoding="utf-8")
    process = Supervised("unordered", os.environ)
    first, second, unanswered = map(process.ask, "abc")
    assert (first.result(30), second.result(30)) == ("a", "b")
    for call in (unanswered, process.ask("later")):
        with pytest.raises(EOFError, match="ended with status"):
            call.result(30)


def test_a_question_that_cannot_be_read_ends_the_process():
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(EOFError, match="ended with status"):
        Supervised("holder", os.environ).ask(Unreadable()).result(30)


def test_the_death_of_vllms_worker_is_a_fault_of_the_run(tmp_path):
    (tmp_path / "dying.py").write_text("raise SystemExit(3)", encoding="utf-8")
    engine = SimpleNamespace(_worker=Supervised("dying", os.environ))
    with pytest.raises(RunError, match="ended with status 3, as it does when memory runs out"):
        run_async(VllmEngine._call(engine, "forget"))
