"""Steering vectors: their files, the blocks that they are added to, and the check that an engine adds them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from pgg_local.config.gguf_header import is_gguf
from pgg_local.config.model import Steering
from pgg_local.engines.answers import Floats
from pgg_local.engines.base import BARE, Engine, Variant
from pgg_local.engines.files.weights import NOT_FOR_TEXT
from pgg_local.errors import UserError, first_line

Vector = NDArray[np.float32]

_DIRECTION = re.compile(r"direction\.(0|[1-9][0-9]*)")
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}
# Each is longer than a block of vLLM's cache. They start differently, so that they share no cached keys.
_CHECK_PROMPTS = [list(range(40, 75)), list(range(50, 91)), list(range(60, 98))]
_CHECK_IDS = list(range(40, 72))
# A vector must move its own readings this many times as far as any bare reading moves.
_LEAST_CONTRAST = 4


def _floats(dtype: str, data: Any) -> Vector:
    if dtype == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype not in _NUMPY_TYPES:
        raise ValueError(f"a direction has the type {dtype}, and only floats of 16 bits or more are read")
    return np.frombuffer(data, _NUMPY_TYPES[dtype]).astype(np.float32)


def _tensors(path: Path) -> list[tuple[str, str, Sequence[int], Any]]:
    """The name, type, shape and bytes of each tensor in a safetensors or GGUF file."""
    if not is_gguf(path):
        stored = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        return [(name, part["dtype"], part["shape"], part["data"]) for name, part in stored]
    from gguf import GGUFReader

    tensors = GGUFReader(path).tensors
    return [(part.name, part.tensor_type.name, part.shape[::-1].tolist(), part.data.tobytes()) for part in tensors]


def directions(path: Path) -> dict[int, Vector]:
    """The tensors `direction.N` of a safetensors file or a GGUF control vector, by block."""
    if path.stat().st_size > 2**30:
        raise UserError(f"{path} is over 1 GB, so it is no steering vector. Give the model itself as model=.")
    try:
        return {
            int(match[1]): _floats(dtype, data).reshape(shape).squeeze()
            for name, dtype, shape, data in _tensors(path)
            if (match := _DIRECTION.fullmatch(name))
        }
    except Exception as error:  # A damaged file can raise anything.
        problem = f"{path} cannot be read as a safetensors file or a GGUF control vector"
        raise UserError(f"{problem}: {first_line(error)}. Save or copy it again.") from None


def shift(steering: Steering) -> Vector:
    """What `steering` adds to the output of its block: its strength times its direction."""
    path, name = steering.checked_path(), f"direction.{steering.layer}"
    by_block = directions(path)
    if steering.layer not in by_block:
        held = ", ".join(map(str, sorted(by_block)))
        fix = f"Set steering.layer to one of: {held}" if held else "Name each tensor direction.N, for block N from 0"
        raise UserError(f"{path} has no tensor {name}. {fix}.")
    direction = by_block[steering.layer]
    if not np.isfinite(direction).all():
        raise UserError(f"{name} in {path} holds a NaN or an infinity. Compute it again, in float32.")
    if steering.strength and not direction.any():
        raise UserError(f"{name} in {path} is all zeros, and would change nothing. Choose another steering.layer.")
    scaled = steering.strength * direction.astype(np.float64)
    if (np.abs(scaled) > np.finfo(np.float32).max).any():
        raise UserError(f"{steering.strength:g} times {name} is too large for float32. Lower steering.strength.")
    return scaled.astype(np.float32)


def block_shape(model: str, architecture: Mapping[str, Any]) -> tuple[int, int]:
    """How many blocks a model has, and the width of their outputs."""
    count = architecture.get("num_hidden_layers") or architecture.get("n_layer") or architecture.get("n_layers")
    width = architecture.get("hidden_size") or architecture.get("n_embd") or architecture.get("d_model")
    if not count or not width:
        raise UserError(f"to steer {model}, its config.json must give num_hidden_layers and hidden_size. Add them.")
    return count, width


def check_fit(steering: Steering, model: str, architecture: Mapping[str, Any]) -> None:
    """Refuse a vector that cannot be read, or that is for a block or a width which the model lacks."""
    count, width = block_shape(model, architecture)
    if steering.layer >= count:
        raise UserError(f"{model} has no block {steering.layer}. Choose a steering.layer from 0 to {count - 1}.")
    shape = shift(steering).shape
    if shape != (width,):
        raise UserError(
            f"direction.{steering.layer} in {steering.vector} has the shape {list(shape)}, and the blocks of {model} "
            f"have the width {width}. Choose a vector that was made for this model."
        )


def blocks(model: Any, count: int) -> Any:
    """The list of the `count` blocks that text passes through, in a model of Transformers or of vLLM."""
    lists = [
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in ("layers", "h", "blocks") and not NOT_FOR_TEXT.search(name)
    ]
    fitting = [module for module in lists if hasattr(module, "__len__") and len(module) == count]
    if len(fitting) != 1:
        raise UserError(f"the {count} blocks of {type(model).__name__} cannot be found. Choose another model.")
    return fitting[0]


def check_engine(engine: Engine, steerings: Sequence[Steering]) -> None:
    """Refuse an engine on which a vector changes nothing, or reaches a bare request through a batch or a cache.

    Each prompt is read bare, and then both steered and bare, beside prompts of the other kind. On a sound engine all
    these batches have one shape and hit no cache, so that rounding cannot pass for steering or hide a leak.
    """
    if not steerings:
        return

    def read_under(batch: Sequence[Variant]) -> Floats:
        return engine.read_each(list(zip(_CHECK_PROMPTS, batch, strict=True)), _CHECK_IDS)

    bare = read_under([BARE, BARE, BARE])
    for steering in steerings:
        engine.forget()
        steered = Variant(steering=steering)
        mixed, swapped = [BARE, steered, BARE], [steered, BARE, steered]
        moved = np.concatenate([np.abs(read_under(batch) - bare) for batch in (mixed, swapped)])
        is_steered = np.array([variant == steered for variant in mixed + swapped])
        effect, leak = moved[is_steered].max(axis=1).min(), moved[~is_steered].max()
        vector = f"the steering vector at strength {steering.strength:g}"
        if not np.isfinite(moved[is_steered]).all():
            raise UserError(f"the model gives NaN with {vector}. Lower the strength, or use another dtype.")
        if not effect > _LEAST_CONTRAST * leak:
            finding = f"moves log-probabilities by {effect:.2g}, and those of bare requests moved by {leak:.2g}"
            raise UserError(
                f"{vector} {finding if effect else 'leaves a reading unchanged'}. It is too weak to count, or this "
                "engine does not add it to just its own requests. Raise the strength, or use another engine."
            )
    engine.forget()
