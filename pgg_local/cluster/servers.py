"""Start a `vllm serve` for each model of a lineup, wait for them, and stop them."""

import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pgg_local.cluster import resources, slurm, vllm_serve
from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.base import adapters_in
from pgg_local.engines.connection import Connection
from pgg_local.engines.running import EngineSpec, checked_weights, largest, long_models, still, variants_of
from pgg_local.engines.supervisor import Supervised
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


class _Server:
    """A `vllm serve` for `model`, which is one of the `models` of a node."""

    def __init__(self, node: int, models: Sequence[Model], model: Model, specs: Sequence[EngineSpec], key: str) -> None:
        log.info("Starting a server for %s.", model.id)
        self.model, self.url, self.shares_gpu = model, "", False
        self._host, launcher = _remote(node) if node else ("127.0.0.1", [])
        variables = {name: value for name, value in os.environ.items() if not (node and _NOT_FOR_SRUN.fullmatch(name))}
        self.process = Supervised(vllm_serve.__name__, variables, launcher)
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
