"""The engines that are running. A sweep keeps those that its next run needs, and frees the rest first."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

from pgg_local.config.schema import Model
from pgg_local.engines import hardware
from pgg_local.engines.base import Engine
from pgg_local.engines.files import hub
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.hardware import Placement

log = logging.getLogger(__name__)


class Need(NamedTuple):
    """A model, and the longest sequence that it will be given."""

    checkpoint: Checkpoint
    context: int


class _Running(NamedTuple):
    model: Model
    placement: Placement
    engine: Engine


def start(need: Need, placement: Placement) -> Engine:
    """Each engine's module is imported here, so that torch and vLLM load only when one starts."""
    checkpoint, context = need
    if placement.engine == "server":
        from pgg_local.engines.vllm.server import ServerEngine

        return ServerEngine(checkpoint, context)
    weights = hub.weights_folder(checkpoint.model)
    where = f"GPU {', '.join(map(str, placement.gpus))}" if placement.gpus else "the CPU"
    log.info("Loading %s with %s on %s.", checkpoint.model.id, placement.engine, where)
    if placement.engine == "vllm":
        from pgg_local.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, weights, context, placement)
    from pgg_local.engines.transformers.engine import TransformersEngine

    return TransformersEngine(checkpoint, weights, context, placement)


class EnginePool:
    def __init__(self, upcoming: Sequence[Need] = ()) -> None:
        """A model is started with the longest context among its `upcoming` needs, so that it loads once."""
        self._upcoming = list(upcoming)
        self._running: list[_Running] = []

    def acquire(self, needs: Sequence[Need], engine: str) -> list[Engine]:
        """An engine for each need. Needs with the same weights get the same one."""
        models = hardware.distinct([need.checkpoint.model for need in needs])
        wanted = list(zip(models, hardware.place(models, engine), strict=True))
        for running in list(self._running):
            if running[:2] not in wanted or running.engine.context < _largest(running.model, needs).context:
                self._running.remove(running)
                running.engine.close()
        for model, placement in wanted:
            if all(running.model != model for running in self._running):
                started = start(_largest(model, [*needs, *self._upcoming]), placement)
                self._running.append(_Running(model, placement, started))
        return [
            running.engine
            for need in needs
            for running in self._running
            if running.model == hardware.same_weights(need.checkpoint.model)
        ]

    def close(self) -> None:
        while self._running:
            self._running.pop().engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _largest(model: Model, needs: Sequence[Need]) -> Need:
    own = [need for need in needs if hardware.same_weights(need.checkpoint.model) == model]
    return max(own, key=lambda need: need.context)
