"""The process that keeps one node's servers.

It reads an order from its input and answers with their ports. It stops them all when its input closes or one ends.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.vllm import engine as vllm
from pgg_local.engines.vllm.connection import KEY_VARIABLE
from pgg_local.errors import UserError

SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
_GRACE_SECONDS = 8


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    host: str
    port: int
    shares_gpu: bool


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


def _stop(servers: list["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for server in servers:
        server.terminate()
    for server in servers:
        with suppress(subprocess.TimeoutExpired):
            server.wait(max(deadline - time.monotonic(), 0))
        # The whole group, which holds the engine and its workers.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _launches(order: dict[str, Any], stack: ExitStack) -> list[Launch]:
    models, launches = [Model.model_validate(model) for model, _ in order["needs"]], []
    for model, (_, context), placement in zip(models, order["needs"], hardware.place(models, "vllm"), strict=True):
        # Bound and never listening, which keeps the port from other jobs while vLLM starts, and lets vLLM have it.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((order["host"], 0))
        host, port = reserved.getsockname()
        listening = {"host": host, "port": port, "disable_uvicorn_access_log": True}
        arguments = vllm.arguments(model, hub.weights_folder(model), context, placement) | listening
        environment = vllm.environment(placement) | {KEY_VARIABLE: order["key"]}
        launches.append(Launch([*SERVE, *flags(arguments)], environment, host, port, placement.share < 1))
    return launches


def _is_up(launch: Launch) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((launch.host, launch.port)) == 0


def start_due(launches: list[Launch], servers: list["subprocess.Popen[bytes]"]) -> None:
    """Those that share a GPU start in turn: vLLM counts all memory that is taken while it starts as its own."""
    for launch in launches[len(servers) :]:
        if launch.shares_gpu and not all(map(_is_up, launches[: len(servers)])):
            return
        servers.append(
            subprocess.Popen(
                launch.command,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                env=launch.environment,
                start_new_session=True,
            )
        )


def main() -> None:
    ended: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: ended.append(number))
    # SLURM may warn every process of a job. The player decides what follows.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    order = json.loads(sys.stdin.buffer.readline())
    servers: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        stack.callback(_stop, servers)
        try:
            launches = _launches(order, stack)
        except UserError as error:
            print(json.dumps({"error": str(error)}), flush=True)
            return
        print(json.dumps({"ports": [launch.port for launch in launches]}), flush=True)
        while not ended and all(server.poll() is None for server in servers):
            start_due(launches, servers)
            if select.select([sys.stdin], [], [], 0.2)[0]:
                return


if __name__ == "__main__":
    main()
