"""Calls to vLLM's worker, many at a time, whose results come back in any order."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pgg_local.engines.vllm.supervisor import Supervised
from pgg_local.errors import RunError, UserError


class Calls:
    """Numbers the calls to a worker, and matches its results to them. Its failure fails every call from then on."""

    def __init__(self, process: Supervised) -> None:
        self._process, self._numbers, self._lock = process, itertools.count(), threading.Lock()
        self._open: dict[int, tuple[Future[Any], Callable[[Any], Any]]] = {}
        self._failure: Exception | None = None
        threading.Thread(target=self._receive, daemon=True).start()

    def make(self, method: str, *values: Any, read: Callable[[Any], Any] = lambda result: result) -> Future[Any]:
        """Call a method of the worker. The future has `read` of its result."""
        future, number = Future[Any](), next(self._numbers)
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._failure:
                future.set_exception(self._failure)
                return future
            self._open[number] = future, read
        self._process.send((method, (number, *values)))
        return future

    def _receive(self) -> None:
        try:
            while not (message := self._process.receive())[0]:
                for number, result in message[1].items():
                    future, read = self._open[number]
                    future.set_result(read(result))
                    del self._open[number]
            failure = _explained(*message)
        except EOFError as ended:
            failure = _explained(f"{ended}, as it does when memory runs out", False)
        except Exception as error:  # Without this thread, every call would wait for ever.
            failure = error
        with self._lock:
            self._failure = failure
        for future, _ in self._open.values():
            future.set_exception(failure)

    def close(self) -> None:
        self._process.close()


def _explained(error: str, loading: bool) -> Exception:
    if loading and "memory" not in error.lower():
        return UserError(f"vLLM cannot load these weights: {error.rstrip('.')}. Check them against config.json.")
    hint = ". Lower model.engine_args.gpu_memory_utilization or max_num_seqs, or raise model.gpus"
    return RunError(f"vLLM failed: {error.rstrip('.')}{hint if 'memory' in error.lower() else ''}")
