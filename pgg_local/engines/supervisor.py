"""Run an engine in a process that cannot outlive ours, and ask it questions.

Between us and that process stands a supervisor, which is this module run as a program. When our end of its input
closes, or when the process ends, it stops the process's whole group. So no GPU stays taken, even if we are killed.
"""

import base64
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

# Marks our messages, since `srun` may add the output of a site's prolog to them.
_MARK = b"pgg_local:"
_GRACE_SECONDS = 8
#: Questions with their numbers, and then None when no more can come.
Questions = SimpleQueue[tuple[int, Any] | None]
#: Sends answers by the numbers of their questions, in any order. An error fails all questions from then on.
Send = Callable[[dict[int, Any] | Exception], None]


def _write(pipe: IO[bytes], message: object) -> None:
    pipe.write(_MARK + base64.b64encode(pickle.dumps(message)) + b"\n")
    pipe.flush()


def _read(pipe: IO[bytes]) -> Iterator[Any]:
    for line in pipe:
        if _MARK in line and line.endswith(b"\n"):
            yield pickle.loads(base64.b64decode(line.partition(_MARK)[2]))


class Supervised:
    """A command, or one of our modules by its name, run under a supervisor. `launcher` can put both on another node."""

    def __init__(
        self,
        program: str | Sequence[str],
        environment: Mapping[str, str],
        launcher: Sequence[str] = (),
        errors: IO[bytes] | None = None,
    ) -> None:
        # -P and PYTHONPATH, so that it imports what we do and nothing else from the working directory.
        python = [sys.executable, "-P", "-m"]
        command = [*python, program] if isinstance(program, str) else program
        self._process: Any = subprocess.Popen(
            [*launcher, *python, __name__, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._unanswered: dict[int, Future[Any]] = {}
        self._failure: Exception | None = None
        threading.Thread(target=self._receive, daemon=True).start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: object) -> Future[Any]:
        """The answer, or else the process's error. If the process ends, that is an `EOFError`."""
        answer, number = Future[Any](), next(self._numbers)
        answer.set_running_or_notify_cancel()
        with self._lock:
            if self._failure:
                answer.set_exception(self._failure)
                return answer
            self._unanswered[number] = answer
        with suppress(OSError, ValueError):  # If the process has ended, `_receive` says so.
            _write(self._process.stdin, (number, question))
        return answer

    def _receive(self) -> None:
        try:
            with self._process.stdout as output:
                for message in _read(output):
                    if isinstance(message, Exception):
                        raise message
                    for number, result in message.items():
                        self._unanswered.pop(number).set_result(result)
            self.close()
            raise EOFError(f"its process ended with status {self._process.returncode}")
        except Exception as error:
            with self._lock:
                self._failure = error
            for answer in self._unanswered.values():
                answer.set_exception(error)

    def close(self) -> None:
        self._process.terminate()
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(2 * _GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def channel() -> tuple[Questions, Send]:
    """In a supervised process: its questions, and the way to answer. All else that it prints goes to stderr."""
    # Files of their own, since a process that forks or exits takes the locks of the standard ones.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    questions = Questions()

    def receive() -> None:
        try:
            for question in _read(incoming):
                questions.put(question)
        finally:  # A question that cannot be read ends the process, which would otherwise wait for ever.
            questions.put(None)

    # Always reading, so that the player never blocks on a full pipe while this process computes.
    threading.Thread(target=receive, daemon=True).start()
    return questions, partial(_write, outgoing)


def serve(answer: Callable[[Any], object]) -> None:
    """In a supervised process: answer each question in turn."""
    questions, send = channel()
    for number, question in iter(questions.get, None):
        send({number: answer(question)})


def _members(group: int) -> dict[int, bytes]:
    """The command line of each living process of a group. An ended one has none."""
    commands = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getpgid(int(folder.name)) == group:
                commands[int(folder.name)] = (folder / "cmdline").read_bytes()
    return {member: command for member, command in commands.items() if command}


def _kill(group: int) -> None:
    """Kill a group. Python's resource tracker goes last, since it frees what the others leave in /dev/shm."""
    for member, command in _members(group).items():
        if b"resource_tracker" not in command:
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)
    deadline = time.monotonic() + _GRACE_SECONDS / 2
    while _members(group) and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(group, signal.SIGKILL)


def _supervise(command: Sequence[str]) -> int:
    # SLURM may warn every process of a job, and it is the player that decides what follows. The child inherits this.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    child = subprocess.Popen(command, start_new_session=True)
    closing = select.poll()
    closing.register(sys.stdin, select.POLLHUP)
    while not stops and child.poll() is None and not closing.poll(100):
        pass
    status = child.poll() or 0
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        _kill(child.pid)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
