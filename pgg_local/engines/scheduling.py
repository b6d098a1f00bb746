"""When requests go to an engine, in batches that no timing changes or as they come, and on which thread it computes.

The event loop has a thread of its own, so that it also works in a notebook, where a loop is already running. Engines
in this process compute on the caller's thread, so that Ctrl-C or a signal stops a long batch at once.
"""

import asyncio
import gc
import itertools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from pgg_local.errors import RunError

# Passes of the event loop with no new request, after which no task has anything to add. A reply takes up to eight
# passes to become the requests of a next game.
_IDLE_PASSES = 16
# Scores that are streamed together. Their arithmetic is cheaper in bulk, and each waits for the slowest of its group.
_GROUP = 32

P = ParamSpec("P")
T = TypeVar("T")
_CALLS: ContextVar[SimpleQueue[Callable[[], None] | None]] = ContextVar("calls for the caller's thread")


class Kind(NamedTuple):
    """What the requests of one batch have in common: `answer(items, *shared)` gives a reply for each item."""

    answer: Callable[..., Awaitable[list[Any]]]
    shared: tuple[Hashable, ...]
    #: Whether the replies are free text, which takes many steps, and a different number for each.
    writes: bool = False


class _Request(NamedTuple):
    item: Any
    reply: asyncio.Future[Any]
    place: int = 0


async def _send(kind: Kind, batch: list[_Request]) -> None:
    try:
        replies = await kind.answer([request.item for request in batch], *kind.shared)
        if len(replies) != len(batch):
            raise RunError(f"the engine gave {len(replies)} replies to {len(batch)} requests")
        for request, reply in zip(batch, replies, strict=True):
            if not request.reply.done():
                request.reply.set_result(reply)
    except Exception as error:
        for request in batch:
            if not request.reply.done():
                request.reply.set_exception(error)


class Batches:
    """Sends one batch at a time, when no task has anything to add, and never after a set time.

    A model's arithmetic varies with the batch, so this is what makes one command always give the same games. All the
    engines in this process share one, since a reply from one leads to requests for the others.
    """

    def __init__(self) -> None:
        self._waiting: dict[Kind, list[_Request]] = {}
        self._sender: asyncio.Task[None] | None = None
        # A task keeps the place of its first request, however many more it needs than the others.
        self._places: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._counter, self._idle_passes = itertools.count(), 0

    def add(self, kind: Kind, item: Any) -> asyncio.Future[Any]:
        place = self._places.setdefault(asyncio.current_task(), next(self._counter))
        request = _Request(item, asyncio.get_running_loop().create_future(), place)
        self._waiting.setdefault(kind, []).append(request)
        self.touch()
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return request.reply

    def touch(self) -> None:
        """Note that a task is still moving. Even if its request needs no engine, it may soon have one that does."""
        self._idle_passes = -1  # This pass is not idle, and its end adds 1.

    async def _send_all(self) -> None:
        while self._waiting:
            self._idle_passes = 0
            while self._idle_passes < _IDLE_PASSES:
                await asyncio.sleep(0)
                self._idle_passes += 1
            # Text goes first, since each text is followed by an answer, and those can then share a batch.
            kind = min(self._waiting, key=lambda kind: not kind.writes)
            await _send(kind, sorted(self._waiting.pop(kind), key=lambda request: request.place))


class Stream:
    """Sends each request at once, to an engine that batches by itself. No request waits for another's text."""

    def __init__(self) -> None:
        self._waiting: dict[Kind, list[_Request]] = {}
        self._sent: set[asyncio.Task[None]] = set()

    def add(self, kind: Kind, item: Any) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        request, group = _Request(item, loop.create_future()), self._waiting.setdefault(kind, [])
        group.append(request)
        if kind.writes or len(group) == _GROUP:
            self._flush(kind)
        elif len(group) == 1:
            loop.call_soon(self._flush, kind)
        return request.reply

    def touch(self) -> None:
        pass

    def _flush(self, kind: Kind) -> None:
        if kind in self._waiting:
            task = asyncio.create_task(_send(kind, self._waiting.pop(kind)))
            self._sent.add(task)
            task.add_done_callback(self._sent.discard)


Scheduler = Batches | Stream


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, and return its result. An interrupt cancels it, and waits until it has stopped."""
    calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
    loop, context = asyncio.new_event_loop(), copy_context()
    context.run(_CALLS.set, calls)
    task = loop.create_task(work, context=context)

    def run_loop() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            calls.put(None)

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    # Thousands of waiting tasks make the collector's frequent passes a fifth of our own time.
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))
    try:
        for call in iter(calls.get, None):
            call()
    finally:
        gc.set_threshold(*thresholds)
        with suppress(RuntimeError):  # The loop has already closed.
            loop.call_soon_threadsafe(task.cancel)
        thread.join()
    return task.result()


def on_caller_thread(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make a coroutine of a function, which the thread that called `run_async` runs. Such calls run one at a time."""

    async def coroutine(*arguments: P.args, **options: P.kwargs) -> T:
        future: Future[T] = Future()
        _CALLS.get().put(partial(_call, partial(function, *arguments, **options), future))
        return await asyncio.wrap_future(future)

    return coroutine


def _call(function: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
