"""The program that starts one `vllm serve`, on the node where its GPUs are. `servers.py` runs it under a supervisor."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.supervisor import serve
from pgg_local.engines.vllm import engine as vllm
from pgg_local.engines.vllm.server import KEY_VARIABLE
from pgg_local.errors import UserError
from pgg_local.workflows.doctor.checks import require_playable

SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]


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
