"""HTTP to one server: a bounded number of requests at once, each with a timeout and a bounded number of retries."""

import asyncio
import logging
import os
import ssl
from typing import Any

import httpx
import tenacity

from pgg_local.config.schema import Model
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

_DEFAULTS = {"concurrency": 256, "timeout": 600, "retries": 6}
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_CONNECT_SECONDS = 10.0


def settings(model: Model) -> tuple[int, float, int]:
    """The concurrency, timeout and retries that `model` is asked with."""
    concurrency, timeout, retries = (model.engine_args.get(name, value) for name, value in _DEFAULTS.items())
    if type(concurrency) is not int or not 1 <= concurrency <= 1000:
        raise UserError("engine_args.concurrency must be a whole number from 1 to 1000. Change it.")
    if type(timeout) not in (int, float) or not 0 < timeout <= 86_400:
        raise UserError("engine_args.timeout must be a number of seconds, over 0 and up to 86400. Change it.")
    if type(retries) is not int or not 0 <= retries <= 100:
        raise UserError("engine_args.retries must be a whole number from 0 to 100. Change it.")
    return concurrency, timeout, retries


class RefusedError(RunError):
    """A server refuses a request, or answers as another kind of server would. Asking again is no use."""


class _TransientError(Exception):
    """A failure that may pass, with the pause that the server asked for."""

    def __init__(self, problem: str, pause: int = 0) -> None:
        super().__init__(problem)
        self.pause = pause


def _pause(state: Any) -> float:
    """The seconds until the next try. They double with each failure, unless the server asks for more."""
    backoff = tenacity.wait_exponential(_FIRST_PAUSE) + tenacity.wait_random(0, _FIRST_PAUSE)
    asked: int = state.outcome.exception().pause
    return min(max(backoff(state), asked), _LONGEST_PAUSE)


class Connection:
    """The address and key of one server, and the limits with which it is asked."""

    def __init__(
        self, url: str, key_variable: str, concurrency: int, timeout: float, retries: int, key: str = ""
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._concurrency, self._timeout, self._retries = concurrency, timeout, retries
        self._key_variable, self._key = key_variable, key or os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} holds a character that HTTP cannot send. Set it to the server's key.")
        self._tls = ssl.create_default_context()
        # A client for each request under way: the time that httpx takes to pick among a client's connections grows.
        self._idle_clients: list[httpx.AsyncClient] = []
        self._closer: asyncio.Task[None] | None = None
        self._warned: set[str] = set()

    def __str__(self) -> str:
        return f"the server at {self.url}"

    def is_ready(self) -> bool:
        try:
            return run_async(self.request("/health", retries=0)).is_success
        except RunError:
            return False

    async def ask(self, path: str, body: dict[str, Any] | None = None, retries: int | None = None) -> Any:
        """The JSON reply to a `request`."""
        response = await self.request(path, body, retries)
        try:
            return response.json()
        except ValueError:
            raise RefusedError(f"{self} did not answer in JSON") from None

    async def request(
        self, path: str, body: dict[str, Any] | None = None, retries: int | None = None
    ) -> httpx.Response:
        """A POST, or with no body a GET, which queues behind those under way. `retries` can lower the usual number."""
        if not self._closer or self._closer.done():  # This event loop's first request.
            self._slots = asyncio.Semaphore(self._concurrency)
            self._closer = asyncio.create_task(self._close_with_the_loop())
        retries = self._retries if retries is None else min(retries, self._retries)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            stop=tenacity.stop_after_attempt(retries + 1),
            wait=_pause,
            before_sleep=self._warn_once,
            reraise=True,
        )
        try:
            async with self._slots:
                return await retrying(self._send, path, body)
        except _TransientError as problem:
            tries = f", after {retries + 1} tries" if retries else ""
            raise RunError(f"{self} {problem}{tries}. Check its address and its log") from None

    def _warn_once(self, state: Any) -> None:
        problem = str(state.outcome.exception())
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s %s. Trying again.", self, problem)

    async def _close_with_the_loop(self) -> None:
        """Sockets belong to an event loop, which cancels its tasks when it ends."""
        try:
            await asyncio.Event().wait()
        finally:
            while self._idle_clients:
                await self._idle_clients.pop().aclose()

    def _new_client(self) -> httpx.AsyncClient:
        # A cluster's proxy variables are for the internet. They must not see the key, and cannot reach a node.
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
            # Servers drop an idle connection after 5 s, and a request sent just then would fail.
            limits=httpx.Limits(keepalive_expiry=2),
            trust_env=False,
            verify=self._tls,
        )

    async def _send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        client = self._idle_clients.pop() if self._idle_clients else self._new_client()
        try:
            response = await client.request("GET" if body is None else "POST", self.url + path, json=body)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise _TransientError(f"gave no answer in {self._timeout:g} s (engine_args.timeout)") from None
        except httpx.RequestError as error:
            raise _TransientError(f"cannot be reached ({self._quote(str(error)) or type(error).__name__})") from None
        # After a failure or a cancellation, the client has already closed its socket.
        self._idle_clients.append(client)
        if response.is_success:
            return response
        if response.status_code in (401, 403):
            problem = "refuses the key" if self._key else "needs a key"
            raise UserError(f"{self} {problem}. Set {self._key_variable} to the one it was started with.")
        try:
            message = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = response.reason_phrase
        problem = f"answered {response.status_code} ({self._quote(message)})"
        if response.status_code not in _TRANSIENT:
            raise RefusedError(f"{self} {problem}")
        pause = response.headers.get("Retry-After", "")
        raise _TransientError(problem, int(pause) if pause.isdecimal() else 0)

    def _quote(self, text: str) -> str:
        """Another program's text, fit for one line of a log."""
        text = text.replace(self._key, "***") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())))[:200].rstrip(".")
