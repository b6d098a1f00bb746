"""HTTP to one server: a bounded number of requests at once, each with a timeout and a bounded number of retries."""

import logging
import os
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

import httpx
import tenacity

from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
KEY_VARIABLE = "VLLM_API_KEY"
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_CONNECT_SECONDS = 10.0


class RefusedError(RunError):
    """The server understood a request and will not answer it, so asking again is no use."""


class ForeignReplyError(RunError):
    """A reply that `vllm serve` would not give."""


class _TransientError(Exception):
    """A failure that may pass, with the pause that the server asked for."""

    def __init__(self, problem: str, pause: int = 0) -> None:
        super().__init__(problem)
        self.pause = pause


class _Posts(Generic[T]):
    """Requests that are answered together."""

    def __init__(self, path: str, bodies: Sequence[dict[str, Any]], read: Callable[[list[Any]], T]) -> None:
        self.path, self.bodies, self.result = path, bodies, Future[T]()
        self._read, self._replies, self._lock = read, dict[int, Any](), threading.Lock()

    def add(self, number: int, reply: Any) -> None:
        with self._lock:
            self._replies[number] = reply
            if len(self._replies) == len(self.bodies):
                self.result.set_result(self._read([self._replies[each] for each in sorted(self._replies)]))


class Connection:
    """The address and key of one server, and the limits with which it is asked."""

    def __init__(self, url: str, concurrency: int, timeout: float, retries: int) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._concurrency, self._timeout, self._retries = concurrency, timeout, retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that HTTP cannot send. Set it to the server's key.")
        self._tls = ssl.create_default_context()
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._queue: SimpleQueue[tuple[_Posts[Any], int] | None] = SimpleQueue()
        self._workers = self._unanswered = 0
        self._warned: set[str] = set()

    def _client(self) -> httpx.Client:
        # A cluster's proxy variables are for the internet. They must not see the key, and cannot reach a node.
        return httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
            # The server drops an idle connection after 5 s, and a request sent just then would fail.
            limits=httpx.Limits(keepalive_expiry=2),
            trust_env=False,
            verify=self._tls,
        )

    def ask(self, path: str, body: dict[str, Any] | None = None, retries: int = 1) -> httpx.Response:
        """One request, for setting up. With no body it is a GET."""
        with self._client() as client:
            return self._retrying(min(retries, self._retries), threading.Event())(self._send, client, path, body)

    def post_all(self, path: str, bodies: Sequence[dict[str, Any]], read: Callable[[list[Any]], T]) -> Future[T]:
        """`read` of the JSON replies to `bodies`, which queue behind those under way. A failure gives up the rest."""
        posts = _Posts(path, bodies, read)
        with self._lock:
            for number in range(len(bodies)):
                self._queue.put((posts, number))
            self._unanswered += len(bodies)
            while self._workers < min(self._unanswered, self._concurrency):
                self._workers += 1
                # Unlike an executor's threads, these cannot delay our exit when a server stalls.
                threading.Thread(target=self._work, daemon=True).start()
        return posts.result

    def _work(self) -> None:
        retrying = self._retrying(self._retries, self._closed)
        # A client each: the time that httpx takes to pick a connection grows with the size of its pool.
        with self._client() as client:
            while job := self._queue.get():
                posts, number = job
                try:
                    if self._closed.is_set():
                        raise RunError(f"the connection to {self.url} was closed")
                    if not posts.result.done():
                        posts.add(number, self.json(retrying(self._send, client, posts.path, posts.bodies[number])))
                except Exception as error:
                    with suppress(InvalidStateError):
                        posts.result.set_exception(error)
                with self._lock:
                    self._unanswered -= 1

    def _retrying(self, retries: int, abandoned: threading.Event) -> tenacity.Retrying:
        backoff = tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE) + tenacity.wait_random(0, _FIRST_PAUSE)

        def pause(state: Any) -> float:
            return min(max(backoff(state), float(state.outcome.exception().pause)), _LONGEST_PAUSE)

        def warn(state: Any) -> None:
            if (problem := str(state.outcome.exception())) not in self._warned:
                self._warned.add(problem)
                log.warning("the server at %s %s. Trying again.", self.url, problem)

        def give_up(state: Any) -> NoReturn:
            tries = f", after {retries + 1} tries" if retries else ""
            raise RunError(
                f"the server at {self.url} {state.outcome.exception()}{tries}. Check its address and its log"
            )

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            stop=tenacity.stop_after_attempt(retries + 1) | tenacity.stop_when_event_set(abandoned),
            wait=pause,
            before_sleep=warn,
            retry_error_callback=give_up,
        )

    def _send(self, client: httpx.Client, path: str, body: dict[str, Any] | None) -> httpx.Response:
        try:
            response = client.request("GET" if body is None else "POST", self.url + path, json=body)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise _TransientError(f"gave no answer in {self._timeout:g} s (engine_args.timeout)") from None
        except httpx.RequestError as error:
            raise _TransientError(f"cannot be reached ({self._quote(str(error)) or type(error).__name__})") from None
        if response.status_code in _TRANSIENT:
            asked = response.headers.get("Retry-After", "")
            raise _TransientError(f"answered {self._describe(response)}", int(asked) if asked.isdecimal() else 0)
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
            raise ForeignReplyError(f"the server at {self.url} did not answer in JSON") from None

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
            self._queue.put(None)
