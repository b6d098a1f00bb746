"""HTTP to one server: a bounded number of requests at once, each with a timeout and a bounded number of retries."""

import logging
import os
import queue
import random
import ssl
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import httpx

from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

KEY_VARIABLE = "VLLM_API_KEY"
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_CONNECT_SECONDS = 10.0


class RefusedError(RunError):
    """The server understood a request and will not answer it, so asking again is no use."""


class _Task(NamedTuple):
    number: int
    path: str
    body: dict[str, Any]
    results: "queue.SimpleQueue[tuple[int, Any]]"
    abandoned: threading.Event


class Connection:
    def __init__(self, url: str, concurrency: int, timeout: float, retries: int) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._concurrency, self._timeout, self._retries = concurrency, timeout, retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that HTTP cannot send. Set it to the server's key.")
        self._tls = ssl.create_default_context()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._workers = 0
        self._closed = threading.Event()
        self._warned: set[str] = set()

    def _client(self) -> httpx.Client:
        # A cluster's proxy variables are for the internet. They must not see the key, and cannot reach a node.
        return httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
            trust_env=False,
            verify=self._tls,
        )

    def ask(self, path: str, body: dict[str, Any] | None = None, retries: int = 1) -> httpx.Response:
        """One request, for setting up. With no body it is a GET."""
        with self._client() as client:
            return self._send(client, path, body, min(retries, self._retries), self._closed)

    def post_all(self, path: str, bodies: Sequence[dict[str, Any]]) -> list[Any]:
        """The JSON reply to each body, in order. The first failure gives up the rest."""
        results: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        replies: dict[int, Any] = {}
        abandoned = threading.Event()
        try:
            for number, body in enumerate(bodies):
                self._tasks.put(_Task(number, path, body, results, abandoned))
            while self._workers < min(self._concurrency, len(bodies)):
                # Daemons, unlike an executor's threads, so that a signal need not wait for a stalled server.
                threading.Thread(target=self._work, daemon=True).start()
                self._workers += 1
            while len(replies) < len(bodies):
                try:
                    number, reply = results.get(timeout=0.2)
                except queue.Empty:
                    if self._closed.is_set():
                        raise RunError(f"the connection to {self.url} was closed") from None
                    continue
                if isinstance(reply, Exception):
                    raise reply
                replies[number] = reply
        finally:
            abandoned.set()
        return [replies[number] for number in range(len(bodies))]

    def _work(self) -> None:
        # A client each: the time that httpx takes to pick a connection grows with the size of its pool.
        with self._client() as client:
            while (task := self._tasks.get()) and not self._closed.is_set():
                if task.abandoned.is_set():
                    continue
                try:
                    reply = self.json(self._send(client, task.path, task.body, self._retries, task.abandoned))
                except Exception as error:
                    reply = error
                task.results.put((task.number, reply))

    def _send(
        self, client: httpx.Client, path: str, body: dict[str, Any] | None, retries: int, abandoned: threading.Event
    ) -> httpx.Response:
        for attempt in range(retries + 1):
            pause = _FIRST_PAUSE * 2 ** min(attempt, 10) * random.uniform(1, 1.5)
            try:
                response = client.request("GET" if body is None else "POST", self.url + path, json=body)
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                problem = f"gave no answer in {self._timeout:g} s (engine_args.timeout)"
            except httpx.RequestError as error:
                problem = f"cannot be reached ({self._quote(str(error)) or type(error).__name__})"
            else:
                if response.status_code not in _TRANSIENT:
                    return self._accepted(response)
                problem = f"answered {self._describe(response)}"
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, int(asked))
            if attempt == retries:
                break
            if problem not in self._warned:
                self._warned.add(problem)
                log.warning("the server at %s %s. Trying again.", self.url, problem)
            if abandoned.wait(min(pause, _LONGEST_PAUSE)):
                break
        tries = f", after {retries + 1} tries" if retries else ""
        raise RunError(f"the server at {self.url} {problem}{tries}. Check its address and its log")

    def _accepted(self, response: httpx.Response) -> httpx.Response:
        if response.status_code in (401, 403):
            problem = "refuses the key" if self._key else "needs a key"
            raise UserError(f"the server at {self.url} {problem}. Set {KEY_VARIABLE} to the one it was started with.")
        if not response.is_success:
            raise RefusedError(f"the server at {self.url} answered {self._describe(response)}")
        return response

    def json(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise RunError(f"the server at {self.url} did not answer in JSON. Check that it is `vllm serve`") from None

    def _describe(self, response: httpx.Response) -> str:
        try:
            message = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = response.reason_phrase
        return f"{response.status_code} ({self._quote(message)})"

    def _quote(self, text: str) -> str:
        """Another program's text, fit for one line of a log."""
        text = text.replace(self._key, "***") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())))[:200].rstrip(".")

    def close(self) -> None:
        self._closed.set()
        for _ in range(self._workers):
            self._tasks.put(None)
