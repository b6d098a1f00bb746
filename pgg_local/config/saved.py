"""Read a study, model or SLURM file as the command line that it stands for: dotted keys, each with one value."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pgg_local.config import overrides
from pgg_local.config.files import Unquoted, read_yaml
from pgg_local.errors import UserError

_WORD = re.compile(r"[\w.+-]+", re.ASCII)


def read_keys(path: Path, block: str = "") -> dict[str, Any]:
    """The dotted keys that a file sets, with their values. `block` is the key under which the whole file stands."""
    found: dict[str, Any] = {}
    for key, value in _leaves(block, read_yaml(path)):
        if key in found:
            raise UserError(f"{path}: {key} is set twice, as a dotted key and in a block. Remove one.")
        try:
            found[key] = _typed(key, value)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    return found


def read_block(path: Path, block: str) -> dict[str, Any]:
    """The nested settings of a file that holds one block, such as a model."""
    return dict(overrides.set_keys({}, read_keys(path, block)).get(block, {}))


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and (not key or overrides.is_block(key)):
        for name, each in value.items():
            yield from _leaves(f"{key}.{name}" if key else name.replace("model@opponent", "opponent"), each)
    else:
        yield key, value


def _typed(key: str, value: Any) -> Any:
    if isinstance(value, dict) and key == "seats":  # A seat that is written out, as a model file would be.
        keys = {name: _typed(name, each) for name, each in _leaves("model", value)}
        return overrides.set_keys({}, keys).get("model", {})
    if isinstance(value, dict):
        return {name: _typed(key, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_typed(key, each) for each in value]
    if not isinstance(value, Unquoted):
        return value
    if key == "defaults" or overrides.is_text(key) or overrides.is_text_list(key) or not _WORD.fullmatch(value):
        return str(value)
    return overrides.value(key, str(value))
