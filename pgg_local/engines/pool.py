"""The engines that are running. A sweep keeps those that its next run needs, and frees the rest first."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from pgg_local.config.schema import Model, Sampler
from pgg_local.engines import hardware
from pgg_local.engines.base import Engine
from pgg_local.engines.files import hub, weights
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.hardware import Placement
from pgg_local.engines.model import LanguageModel, settings
from pgg_local.engines.scheduling import Batches, Stream

log = logging.getLogger(__name__)


class EngineSpec(NamedTuple):
    """A model, and the longest sequence that it will be given."""

    checkpoint: Checkpoint
    context: int


class _Running(NamedTuple):
    model: Model
    placement: Placement
    engine: Engine


def start(spec: EngineSpec, placement: Placement) -> Engine:
    """Each engine's module is imported here, so that torch and vLLM load only when one starts."""
    checkpoint, context = spec
    if placement.engine == "server":
        from pgg_local.engines.vllm.server import ServerEngine

        return ServerEngine(checkpoint, context)
    weights.check(folder := hub.weights_folder(checkpoint.model), checkpoint.architecture)
    where = f"GPU {', '.join(map(str, placement.gpus))}" if placement.gpus else "the CPU"
    log.info("Loading %s with %s on %s.", checkpoint.model.id, placement.engine, where)
    if placement.engine == "vllm":
        from pgg_local.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, folder, context, placement)
    from pgg_local.engines.transformers.engine import TransformersEngine

    return TransformersEngine(checkpoint, folder, context, placement)


class EnginePool:
    """Starts engines when they are needed, and keeps them between runs."""

    def __init__(self, upcoming: Sequence[EngineSpec] = ()) -> None:
        """A model is started with the longest context among its `upcoming` specs, so that it loads once."""
        self._upcoming = list(upcoming)
        self._running: list[_Running] = []

    def acquire(self, specs: Sequence[EngineSpec], engine: str, sampler: Sampler = "gumbel") -> list[Engine]:
        """An engine for each spec. Specs with the same weights get the same one."""
        models = hardware.distinct([spec.checkpoint.model for spec in specs])
        wanted = list(zip(map(hardware.same_weights, models), hardware.place(models, engine), strict=True))
        for running in list(self._running):
            if running[:2] not in wanted or running.engine.context < largest(running.model, specs).context:
                self._running.remove(running)
                running.engine.close()
        for model, placement in wanted:
            if all(running.model != model for running in self._running):
                started = start(largest(model, [*specs, *self._upcoming]), placement)
                self._running.append(_Running(model, placement, started))
        for running in self._running:
            running.engine.sampler = sampler
        return [
            running.engine
            for spec in specs
            for running in self._running
            if running.model == hardware.same_weights(spec.checkpoint.model)
        ]

    def models(self, specs: Sequence[EngineSpec], engine: str, sampler: Sampler = "gumbel") -> list[LanguageModel]:
        """A language model for each spec, on engines that are shared where the weights are."""
        batches, made = Batches(), dict[str, LanguageModel]()
        for spec, each in zip(specs, self.acquire(specs, engine, sampler), strict=True):
            if (key := settings(spec.checkpoint)) not in made:
                made[key] = LanguageModel(each, spec.checkpoint, Stream() if each.streams else batches)
        return [made[settings(spec.checkpoint)] for spec in specs]

    def close(self) -> None:
        while self._running:
            self._running.pop().engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def largest(model: Model, specs: Iterable[EngineSpec]) -> EngineSpec:
    """The spec with the longest context among those for the weights of `model`."""
    own = [spec for spec in specs if hardware.same_weights(spec.checkpoint.model) == hardware.same_weights(model)]
    return max(own, key=lambda spec: spec.context)
