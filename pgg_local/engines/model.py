"""A language model as its callers see it: one request at a time. The requests are batched for its engine."""

import asyncio
import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pgg_local.engines.base import Engine
from pgg_local.engines.messages import Completion, Distribution, Prompt
from pgg_local.engines.threads import in_caller_thread, in_new_thread


class _Kind(NamedTuple):
    """What the requests of one batch have in common: the engine's method, and the arguments that they share."""

    method: Callable[..., list[Any]]
    shared: tuple[tuple[str, Hashable], ...]
    answers: Hashable


class _Request(NamedTuple):
    place: int
    #: The request's own item of each argument that is a list.
    items: dict[str, Any]
    reply: asyncio.Future[Any]


class LanguageModel:
    """Gathers the requests of many tasks, and sends them to an engine in batches.

    A batch goes when no task has anything to add, and never after a set time. A model's arithmetic varies with the
    batch, so this is what makes one command always give the same games.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.chat = engine, engine.chat
        self._waiting: dict[_Kind, list[_Request]] = {}
        self._sender: asyncio.Task[None] | None = None
        # A task keeps the place of its first request, however many more it needs than the others.
        self._places: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._counter = itertools.count()

    def score(self, prompt: Prompt, values: range, temperature: float) -> asyncio.Future[Distribution]:
        """The exact distribution of the answer over `values`."""
        return self._ask(self.engine.score, prompt, {"values": values, "temperature": temperature})

    def whole_mass(self, prompt: Prompt, values: range) -> asyncio.Future[float]:
        """The unconstrained probability of a whole legal answer."""
        return self._ask(self.engine.whole_mass, prompt, {"values": values})

    def sample(self, prompt: Prompt, values: range, temperature: float, seed: int) -> asyncio.Future[int]:
        """One of `values`, sampled token by token."""
        return self._ask(self.engine.sample, prompt, {"values": values, "temperature": temperature}, seeds=seed)

    def generate(
        self, prompt: Prompt, budget: int, temperature: float, seed: int, stop: str | None, top_p: float = 1.0
    ) -> asyncio.Future[Completion]:
        """Free text, of at most `budget` tokens."""
        shared = {"temperature": temperature, "stop": stop}
        return self._ask(self.engine.generate, prompt, shared, budgets=budget, seeds=seed)

    def _ask(
        self, method: Callable[..., list[Any]], prompt: Prompt, shared: dict[str, Any], **items: int
    ) -> asyncio.Future[Any]:
        answers = self.chat.answers(prompt.opening, shared["values"], prompt.closing) if "values" in shared else None
        place = self._places.setdefault(asyncio.current_task(), next(self._counter))
        request = _Request(place, {"prompts": prompt, **items}, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(_Kind(method, tuple(shared.items()), answers), []).append(request)
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return request.reply

    async def _send_all(self) -> None:
        while self._waiting:
            count = 0
            while count < (count := sum(map(len, self._waiting.values()))):
                await asyncio.sleep(0)
            # Text goes first, since each text is followed by an answer, and those can then share a batch.
            kind = min(self._waiting, key=lambda kind: kind.answers is not None)
            await self._send(kind, sorted(self._waiting.pop(kind), key=lambda request: request.place))

    async def _send(self, kind: _Kind, batch: list[_Request]) -> None:
        lists = {name: [request.items[name] for request in batch] for name in batch[0].items}
        start = in_new_thread if self.engine.remote else in_caller_thread
        try:
            replies = await asyncio.wrap_future(start(partial(kind.method, **dict(kind.shared), **lists)))
            for request, reply in zip(batch, replies, strict=True):
                if not request.reply.done():
                    request.reply.set_result(reply)
        except Exception as error:
            for request in batch:
                if not request.reply.done():
                    request.reply.set_exception(error)
