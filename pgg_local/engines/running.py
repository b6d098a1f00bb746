"""The engines that are running. A sweep keeps those that its next run needs, and frees the rest first."""

import logging
import pkgutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.caveats import Caveat
from pgg_local.config.schema import Model, Sampler
from pgg_local.engines import hardware
from pgg_local.engines.base import Engine, Variant, adapters_in, steerings_in
from pgg_local.engines.files import hub, lora, weights
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.hardware import Placement, same_weights
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.scheduling import Batches, Stream

log = logging.getLogger(__name__)

# Above this context, vLLM switches on Llama 4's scaling of attention by position.
_LLAMA4_THRESHOLD = 32_768
_PHI3_THRESHOLD = 4096
_STILL_SECONDS = 60.0


class EngineSpec(NamedTuple):
    """A model, and the longest sequence that it will be given."""

    checkpoint: Checkpoint
    context: int

    @property
    def is_long(self) -> bool:
        """Whether an engine with this context would also compute short prompts differently, or refuse to start.

        A run never shares an engine with one that differs in this, so that its numbers do not depend on its sweep.
        """
        architecture = self.checkpoint.architecture
        rope, threshold = _rope_settings(architecture), _long_rope_threshold(architecture)
        if rope.get("rope_type", rope.get("type")) == "dynamic":
            threshold = architecture.get("max_position_embeddings", 0)
        elif architecture.get("model_type") in ("llama4", "llama4_text"):
            threshold = _LLAMA4_THRESHOLD
        return threshold is not None and self.context > threshold


def _rope_settings(architecture: dict[str, Any]) -> dict[str, Any]:
    return (architecture.get("rope_parameters") or {}) | (architecture.get("rope_scaling") or {})


def _long_rope_threshold(architecture: dict[str, Any]) -> int | None:
    """The context above which a model with LongRoPE takes its long factors. None for any other model."""
    rope = _rope_settings(architecture)
    if "long_factor" not in rope:  # The type has had three names: longrope, su and yarn.
        return None
    # A value beside the RoPE settings overrides the one in them, and Phi-3's config class always has one.
    name = "original_max_position_embeddings"
    default = _PHI3_THRESHOLD if architecture.get("model_type") == "phi3" else rope.get(name)
    return architecture.get(name) or default or architecture.get("max_position_embeddings")


def _long_rope_caveats(checkpoint: Checkpoint, context: int | None) -> Iterator[Caveat]:
    """A warning if an engine that was started with `context` takes the long factors. A server may not tell it."""
    threshold = _long_rope_threshold(checkpoint.architecture)
    if threshold and (context is None or context > threshold):
        size = f"of {context:,} tokens" if context else "that its server does not tell"
        yield Caveat(
            "LongRoPE",
            f"{checkpoint.model.id} was started with a context {size}. Where that is over {threshold:,}, positions "
            "are encoded with the model's long factors, even in short prompts. Its answers then differ from those "
            f"under a shorter context. To avoid that, keep the games and any max_model_len within {threshold:,}.",
        )


def _specs_of(model: Model, specs: Iterable[EngineSpec]) -> list[EngineSpec]:
    return [spec for spec in specs if same_weights(spec.checkpoint.model) == same_weights(model)]


def largest(model: Model, specs: Iterable[EngineSpec]) -> EngineSpec:
    """The spec with the longest context among those for the weights of `model`."""
    return max(_specs_of(model, specs), key=lambda spec: spec.context)


def variants_of(model: Model, specs: Iterable[EngineSpec]) -> list[Variant]:
    """What `specs` put on the weights of `model`, each once."""
    return list(dict.fromkeys(Variant.of(spec.checkpoint.model) for spec in _specs_of(model, specs)))


def long_models(specs: Iterable[EngineSpec]) -> list[Model]:
    """The models whose context is so long that their engines cannot serve a run with a shorter one."""
    return hardware.distinct([spec.checkpoint.model for spec in specs if spec.is_long])


def checked_weights(checkpoint: Checkpoint, variants: Sequence[Variant]) -> Path:
    """The folder of a model's weights, once they and the adapters' are downloaded and shown to fit."""
    folder = hub.weights_folder(checkpoint.model)
    weights.check(folder, checkpoint.architecture)
    for adapter in adapters_in(variants):
        lora.check_fit(adapter.folder(), checkpoint.model.id, folder, checkpoint.architecture)
    return folder


@contextmanager
def still(doing: str) -> Iterator[None]:
    """Say each minute that we are still `doing` something. A large model can take 20 minutes to start."""
    ended, began = threading.Event(), time.monotonic()

    def tell() -> None:
        while not ended.wait(_STILL_SECONDS):
            log.info("Still %s, after %.0f min.", doing, (time.monotonic() - began) / 60)

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def start(spec: EngineSpec, placement: Placement, variants: Sequence[Variant] = ()) -> Engine:
    """Start the engine that `placement` names. Its module is imported only now."""
    model = spec.checkpoint.model
    if steerings_in(variants):
        hardware.require_steering(model, placement.engine)
    construct: Callable[..., Engine] = pkgutil.resolve_name(hardware.ENGINES[placement.engine])
    if placement.engine == hardware.SERVER:  # The weights are on its machine.
        return construct(spec, variants)
    folder = checked_weights(spec.checkpoint, variants)
    log.info("Loading %s with %s.", model.id, placement)
    with still(f"loading {model.id}"):
        return construct(spec, folder, placement, variants)


class _Running(NamedTuple):
    model: Model
    placement: Placement
    engine: Engine
    variants: Sequence[Variant]
    is_long: bool

    def serves(self, specs: Sequence[EngineSpec]) -> bool:
        """Whether it has the context and the variants that its seats among `specs` need."""
        has_variants = set(variants_of(self.model, specs)) <= set(self.variants)
        needed = largest(self.model, specs)
        return has_variants and self.engine.context >= needed.context and self.is_long == needed.is_long


class RunningEngines(AbstractContextManager["RunningEngines"]):
    """Starts engines when they are needed, and keeps them between runs."""

    def __init__(self, upcoming: Sequence[EngineSpec] = ()) -> None:
        """A model starts with the longest context and all variants of its `upcoming` specs, so that it loads once."""
        self._upcoming = list(upcoming)
        self._running: list[_Running] = []

    def acquire(self, specs: Sequence[EngineSpec], engine: str, sampler: Sampler = "gumbel") -> list[Engine]:
        """An engine for each spec. Specs with the same weights get the same one."""
        models = hardware.distinct([spec.checkpoint.model for spec in specs])
        wanted = list(zip(map(same_weights, models), hardware.place(models, engine), strict=True))
        for running in list(self._running):
            if (running.model, running.placement) not in wanted or not running.serves(specs):
                self._running.remove(running)
                running.engine.close()
        for model, placement in wanted:
            if all(running.model != model for running in self._running):
                self._start(model, placement, specs)
        for running in self._running:
            running.engine.sampler = sampler
        held = [running.model for running in self._running]
        return [self._running[held.index(same_weights(spec.checkpoint.model))].engine for spec in specs]

    def _start(self, model: Model, placement: Placement, specs: Sequence[EngineSpec]) -> None:
        """Start an engine for `specs`, which also serves the upcoming specs that may share it."""
        is_long = largest(model, specs).is_long
        needs = [*specs, *(spec for spec in self._upcoming if is_long or not spec.is_long)]
        spec, variants = largest(model, needs), variants_of(model, needs)
        engine = start(spec, placement, variants)
        self._running.append(_Running(model, placement, engine, variants, is_long))
        engine.caveats += _long_rope_caveats(spec.checkpoint, engine.details.get("context", engine.context))
        for caveat in engine.caveats:
            log.warning("%s", caveat)

    def models(self, specs: Sequence[EngineSpec], engine: str, sampler: Sampler = "gumbel") -> list[LanguageModel]:
        """A language model for each spec. Specs with the same settings get the same one."""
        batches = Batches()
        models = [
            LanguageModel(running, spec.checkpoint, Stream() if running.streams else batches)
            for spec, running in zip(specs, self.acquire(specs, engine, sampler), strict=True)
        ]
        first: dict[str, LanguageModel] = {}
        return [first.setdefault(model.settings, model) for model in models]

    def close(self) -> None:
        while self._running:
            self._running.pop().engine.close()

    def __exit__(self, *_: object) -> None:
        self.close()
