"""The engines that are running. A sweep keeps those that its next run needs, and frees the rest first."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pgg_local.config.schema import Model, Sampler
from pgg_local.engines import hardware
from pgg_local.engines.base import Engine
from pgg_local.engines.files import hub, lora, weights
from pgg_local.engines.files.adapters import Adapter, among
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.hardware import Placement
from pgg_local.engines.model import LanguageModel, settings
from pgg_local.engines.scheduling import Batches, Stream
from pgg_local.engines.starting import still

log = logging.getLogger(__name__)


class EngineSpec(NamedTuple):
    """A model, and the longest sequence that it will be given."""

    checkpoint: Checkpoint
    context: int


class _Running(NamedTuple):
    model: Model
    placement: Placement
    engine: Engine
    adapters: Sequence[Adapter]

    def serves(self, specs: Sequence[EngineSpec]) -> bool:
        """Whether it has the context and the adapters that its seats among `specs` need."""
        has_adapters = set(adapters_of(self.model, specs)) <= set(self.adapters)
        return has_adapters and self.engine.context >= largest(self.model, specs).context


def start(spec: EngineSpec, placement: Placement, adapters: Sequence[Adapter] = ()) -> Engine:
    """Each engine's module is imported here, so that torch and vLLM load only when one starts."""
    checkpoint, context = spec
    if placement.engine == "server":
        from pgg_local.engines.vllm.server import ServerEngine

        return ServerEngine(checkpoint, context, adapters)
    folder = checked_weights(checkpoint, adapters)
    where = f"GPU {', '.join(map(str, placement.gpus))}" if placement.gpus else "the CPU"
    log.info("Loading %s with %s on %s.", checkpoint.model.id, placement.engine, where)
    with still(f"loading {checkpoint.model.id}"):
        if placement.engine == "vllm":
            from pgg_local.engines.vllm.engine import VllmEngine

            return VllmEngine(checkpoint, folder, context, placement, adapters)
        from pgg_local.engines.transformers.engine import TransformersEngine

        return TransformersEngine(checkpoint, folder, context, placement, adapters)


def checked_weights(checkpoint: Checkpoint, adapters: Sequence[Adapter]) -> Path:
    """The folder of a model's weights, once they and the adapters' are downloaded and shown to fit."""
    weights.check(folder := hub.weights_folder(checkpoint.model), checkpoint.architecture)
    for adapter in adapters:
        lora.check_fit(adapter.folder(), checkpoint.model.id, folder, checkpoint.architecture)
    return folder


class EnginePool:
    """Starts engines when they are needed, and keeps them between runs."""

    def __init__(self, upcoming: Sequence[EngineSpec] = ()) -> None:
        """A model starts with the longest context and all adapters of its `upcoming` specs, so that it loads once."""
        self._upcoming = list(upcoming)
        self._running: list[_Running] = []

    def acquire(self, specs: Sequence[EngineSpec], engine: str, sampler: Sampler = "gumbel") -> list[Engine]:
        """An engine for each spec. Specs with the same weights get the same one."""
        models = hardware.distinct([spec.checkpoint.model for spec in specs])
        wanted = list(zip(map(hardware.same_weights, models), hardware.place(models, engine), strict=True))
        for running in list(self._running):
            if running[:2] not in wanted or not running.serves(specs):
                self._running.remove(running)
                running.engine.close()
        for model, placement in wanted:
            if all(running.model != model for running in self._running):
                needs = [*specs, *self._upcoming]
                started = start(largest(model, needs), placement, own := adapters_of(model, needs))
                self._running.append(_Running(model, placement, started, own))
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


def _own(model: Model, specs: Iterable[EngineSpec]) -> list[EngineSpec]:
    return [spec for spec in specs if hardware.same_weights(spec.checkpoint.model) == hardware.same_weights(model)]


def largest(model: Model, specs: Iterable[EngineSpec]) -> EngineSpec:
    """The spec with the longest context among those for the weights of `model`."""
    return max(_own(model, specs), key=lambda spec: spec.context)


def adapters_of(model: Model, specs: Iterable[EngineSpec]) -> list[Adapter]:
    """The adapters that `specs` put on the weights of `model`."""
    return among(spec.checkpoint.model for spec in _own(model, specs))
