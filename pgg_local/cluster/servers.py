"""Start a `vllm serve` for each model of a lineup, wait for them, and stop them.

Each is started by this module run as a supervised program, on the node where its GPUs are.
"""

import json
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from pgg_local.cluster import resources, slurm
from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.base import adapters_in
from pgg_local.engines.connection import Connection
from pgg_local.engines.files import hub
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.running import EngineSpec, checked_weights, largest, long_models, still, variants_of
from pgg_local.engines.supervisor import Supervised, serve
from pgg_local.engines.vllm import engine as vllm
from pgg_local.engines.vllm.server import KEY_VARIABLE
from pgg_local.errors import RunError, UserError
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.plan import Plan

log = logging.getLogger(__name__)

# What srun would take as its own options. Inside `salloc` they describe that allocation and not this job, and in a job
# of several parts only the first part. The job's own values for each part end in _HET_GROUP_n, and are kept.
_NOT_FOR_SRUN = re.compile(
    r"SRUN_.*|SLURM_(?!.*_HET_GROUP_\d+$)((MEM|CPUS|TRES|GPUS|NTASKS)(_PER_.*)?|(CPU|MEM)_BIND.*|NPROCS|DISTRIBUTION)"
)
_REACH_SECONDS = 20
SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]


class _Server:
    """A `vllm serve` for `model`, which is one of the `models` of a node."""

    def __init__(self, node: int, models: Sequence[Model], model: Model, specs: Sequence[EngineSpec], key: str) -> None:
        log.info("Starting a server for %s.", model.id)
        self.model, self.url, self.shares_gpu = model, "", False
        self._host, launcher = _remote(node) if node else ("127.0.0.1", [])
        variables = {name: value for name, value in os.environ.items() if not (node and _NOT_FOR_SRUN.fullmatch(name))}
        self.process = Supervised(__name__, variables, launcher)
        adapters = adapters_in(variants_of(model, specs))
        # The key goes through a pipe, since every user of a node can read a command line.
        order = (models, model, largest(model, specs).context, adapters, self._host, key, bool(node))
        self._started = self.process.ask(order)

    def has_started(self) -> bool:
        """Whether its address is known."""
        if self.url or not self._started.done() or self._started.exception():
            return bool(self.url)
        reply = self._started.result()
        if isinstance(reply, UserError):
            raise reply
        port, self.shares_gpu, beacon = reply
        try:
            if beacon:  # A firewall would otherwise look like a slow start.
                socket.create_connection((self._host, beacon), _REACH_SECONDS).close()
        except OSError as error:
            raise UserError(
                f"this node cannot connect to {self._host}:{beacon}, where {self.model.id} is to be served ({error}). "
                "Ask for the firewall between compute nodes to be opened, or put all models on one node."
            ) from None
        self.url = f"http://{self._host}:{port}"
        return True

    def is_ready(self) -> bool:
        return Connection(self.url, KEY_VARIABLE, 1, timeout=10, retries=0).is_ready()


def _remote(node: int) -> tuple[str, list[str]]:
    """The address of another node of this job, and the words that run a command there."""
    name = os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{node}")
    if not name:
        raise UserError("these models need several nodes, and this job has one. Use submit, or slurm.gpus_per_node.")
    # srun does not take the number of cores from its job.
    cpus = os.environ.get(f"SLURM_CPUS_PER_TASK_HET_GROUP_{node}")
    srun = ["srun", f"--het-group={node}", "--export=ALL", *([f"--cpus-per-task={cpus}"] if cpus else [])]
    return socket.gethostbyname(slurm.address(name)), srun


def _wait(done: Callable[[], bool], name: str, servers: Sequence[_Server], deadline: float) -> None:
    """Wait until the server of the model `name` is `done()`, while all of `servers` keep running."""
    with still(f"starting the server of {name}"):
        while not done():
            ended = [server.model.id for server in servers if not server.process.running]
            if ended:
                raise RunError(f"the server of {ended[0]} ended before it was ready. Its messages above say why")
            if time.monotonic() > deadline:
                raise RunError(f"the server of {name} was not ready in time. Raise slurm.server_start_minutes")
            time.sleep(0.5)


@contextmanager
def served_together(plans: Sequence[Plan]) -> Iterator[list[Plan]]:
    """`plans`, with the address of a new server for each model. A server has every adapter and the longest context."""
    first = plans[0]
    specs = [spec for plan in plans for spec in plan.specs.values()]
    nodes = resources.by_node(first.seats, first.config.slurm)
    long = long_models(first.specs.values())
    for plan in plans:
        resources.require_servable(plan.seats)
        if resources.by_node(plan.seats, plan.config.slurm) != nodes or long_models(plan.specs.values()) != long:
            raise UserError(f"{plan.folder} needs other servers than {first.folder}. Resume it by itself.")
    require_playable(nodes[0], hardware.VLLM)
    for model in hardware.distinct(first.seats):
        checked_weights(largest(model, specs).checkpoint, variants_of(model, specs))
    deadline = time.monotonic() + 60 * first.config.slurm.server_start_minutes
    servers: list[_Server] = []
    with ExitStack() as stack:
        # The key lives only in memory, for as long as the servers do.
        if KEY_VARIABLE in os.environ:
            stack.callback(os.environ.update, {KEY_VARIABLE: os.environ[KEY_VARIABLE]})
        stack.callback(os.environ.pop, KEY_VARIABLE)
        os.environ[KEY_VARIABLE] = key = secrets.token_urlsafe(32)
        for node, models in enumerate(nodes):
            for model in models:
                server = _Server(node, models, model, specs, key)
                servers.append(server)
                stack.callback(server.process.close)
                _wait(server.has_started, model.id, servers, deadline)
                if server.shares_gpu:  # vLLM counts all memory that is taken while it starts as its own.
                    _wait(server.is_ready, model.id, servers, deadline)
        for server in servers:
            _wait(server.is_ready, server.model.id, servers, deadline)
        yield [_with_urls(plan, servers) for plan in plans]


def _with_urls(plan: Plan, servers: Sequence[_Server]) -> Plan:
    served = [hardware.same_weights(server.model) for server in servers]
    specs = {}
    for seat, (checkpoint, context) in plan.specs.items():
        url = servers[served.index(hardware.same_weights(checkpoint.model))].url
        specs[seat] = EngineSpec(replace(checkpoint, model=checkpoint.model.model_copy(update={"url": url})), context)
    return replace(plan, specs=specs)


def flags(arguments: dict[str, Any]) -> list[str]:
    """The arguments of `vllm.LLM`, as `vllm serve` takes them."""
    words = [str(arguments["model"])]
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        # These are switches with no --no- form.
        if name == "model" or value is None or (value is False and name == "disable_log_stats"):
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        else:
            words.append(f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def _beacon(host: str) -> int:
    """A port that takes one connection and reads nothing, by which the player tests its way to this node."""
    listener = socket.create_server((host, 0))

    def accept() -> None:
        with listener:
            listener.accept()[0].close()

    port: int = listener.getsockname()[1]
    threading.Thread(target=accept, daemon=True).start()
    return port


def _start_here(
    models: list[Model], model: Model, context: int, adapters: list[Adapter], host: str, key: str, remote: bool
) -> tuple[int, bool, int | None] | UserError:
    """Start the server of `model`, one of this node's `models`.

    Returns its port, whether it shares a GPU, and for a `remote` player the port of a beacon.
    """
    try:
        if remote:  # The player has checked its own node.
            require_playable(models, hardware.VLLM)
        placement = hardware.place(models, hardware.VLLM)[models.index(model)]
        weights = hub.weights_folder(model)
        arguments = vllm.arguments(model, weights, context, placement, adapters)
        # As JSON, since a path may hold a comma.
        modules = [json.dumps({"name": adapter.name, "path": str(adapter.folder())}) for adapter in adapters]
    except UserError as error:
        return error
    # Bound and never listening, which keeps the port from other jobs while vLLM starts, and lets vLLM have it.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((host, 0))
    listening = {"host": host, "port": reserved.getsockname()[1], "disable_uvicorn_access_log": True}
    # Without its statistics, a server does not tell the size of its cache.
    arguments["disable_log_stats"] = False
    command = [*SERVE, *flags(arguments | listening | {"lora_modules": modules or None})]

    def run() -> None:
        with reserved:
            variables = vllm.environment(placement) | {KEY_VARIABLE: key}
            status = subprocess.call(command, stdin=subprocess.DEVNULL, env=variables)
        os._exit(status)  # Which tells the supervisor, and through it the player.

    threading.Thread(target=run).start()
    return listening["port"], placement.share < 1, _beacon(host) if remote else None


if __name__ == "__main__":
    # The supervisor signals the whole group. This process then waits while the server shuts down.
    signal.signal(signal.SIGTERM, lambda *_: None)
    serve(lambda order: _start_here(*order))
