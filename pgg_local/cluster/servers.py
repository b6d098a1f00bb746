"""Start a server for each model, wait for them, and stop them. Each node has a keeper process for its own."""

import json
import logging
import os
import secrets
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from pgg_local.cluster import resources, slurm
from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.pool import Need
from pgg_local.engines.vllm.connection import KEY_VARIABLE, Connection
from pgg_local.errors import RunError, UserError
from pgg_local.workflows.plan import Run

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


class _Keeper:
    """Our end of `keeper.py`. Its servers end when its input closes, so they cannot outlive this process."""

    def __init__(self, node: int, needs: Sequence[tuple[Model, int]], key: str) -> None:
        self.models = [model for model, _ in needs]
        self.host, launcher = (_LOOPBACK, []) if node == 0 else _remote(node)
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "pgg_local.cluster.keeper"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdin
        # Through a pipe, since every user of a node can read a command line.
        order = {"host": self.host, "key": key, "needs": [[model.model_dump(), context] for model, context in needs]}
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()

    def urls(self, deadline: float) -> list[str]:
        assert self._process.stdout
        while not select.select([self._process.stdout], [], [], 1)[0]:
            self.check(deadline)
        if not (line := self._process.stdout.readline()):
            self._process.wait()
            self.check(deadline)
        reply = json.loads(line)
        if "error" in reply:
            raise UserError(reply["error"])
        return [f"http://{self.host}:{port}" for port in reply["ports"]]

    def check(self, deadline: float) -> None:
        names = " and ".join(model.id for model in self.models)
        if self._process.poll() is not None:
            raise RunError(f"the server of {names} ended before it was ready. Its own messages above say why")
        if time.monotonic() > deadline:
            raise RunError(f"the server of {names} was not ready in time. Raise slurm.server_start_minutes")

    def stop(self) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout=20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()


def _remote(node: int) -> tuple[str, list[str]]:
    """The address of another node of this job, and the words that run a command there."""
    name = os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{node}")
    if not name:
        raise UserError(
            "these models need a node each, and this is not such a job. Use submit, or slurm.gpus_per_node."
        )
    # srun does not take the number of cores from its job.
    cpus = os.environ.get(f"SLURM_CPUS_PER_TASK_HET_GROUP_{node}")
    srun = ["srun", f"--het-group={node}", "--export=ALL", *[f"--cpus-per-task={cpus}"] * bool(cpus)]
    return socket.gethostbyname(slurm.address(name)), srun


@contextmanager
def _job_key() -> Iterator[str]:
    """A key that lives only in memory, for as long as the servers do."""
    before = os.environ.get(KEY_VARIABLE)
    os.environ[KEY_VARIABLE] = key = secrets.token_urlsafe(32)
    try:
        yield key
    finally:
        del os.environ[KEY_VARIABLE]
        os.environ.update({} if before is None else {KEY_VARIABLE: before})


def _wait(url: str, keepers: Sequence[_Keeper], deadline: float) -> None:
    connection = Connection(url, concurrency=1, timeout=10, retries=0)
    while True:
        for keeper in keepers:
            keeper.check(deadline)
        with suppress(RunError):
            connection.ask("/health")
            return
        time.sleep(0.5)


@contextmanager
def served(run: Run) -> Iterator[Run]:
    """`run` with the address of a new server for each of its language models."""
    config = run.config
    if any(model.url for model in config.seats):
        raise UserError(
            "--serve starts a server for every model, and one already has a url. Leave out one or the other."
        )
    contexts: list[tuple[Model, int]] = [
        (hardware.same_weights(need.checkpoint.model), need.context) for need in run.needs.values()
    ]
    for model, _ in contexts:
        hub.weights_folder(model)
    deadline = time.monotonic() + 60 * config.slurm.server_start_minutes
    with ExitStack() as stack:
        key, keepers = stack.enter_context(_job_key()), []
        for node, models in enumerate(filter(None, resources.by_node(config.seats, config.slurm))):
            needs = [(model, max(context for other, context in contexts if other == model)) for model in models]
            log.info("Starting a server for %s.", " and for ".join(model.id for model in models))
            keepers.append(_Keeper(node, needs, key))
            stack.callback(keepers[-1].stop)
        urls = [pair for keeper in keepers for pair in zip(keeper.models, keeper.urls(deadline), strict=True)]
        for _, url in urls:
            _wait(url, keepers, deadline)
        yield _at(run, urls)


def _at(run: Run, urls: Sequence[tuple[Model, str]]) -> Run:
    needs = {}
    for role, (checkpoint, context) in run.needs.items():
        url = next(url for model, url in urls if model == hardware.same_weights(checkpoint.model))
        needs[role] = Need(replace(checkpoint, model=checkpoint.model.model_copy(update={"url": url})), context)
    return replace(run, needs=needs)
