"""The keys that a Python caller gives: the words of a command line, or a dict of values."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pgg_local.config import overrides
from pgg_local.errors import UserError


def typed_keys(given: object, multirun: bool) -> dict[str, str]:
    """Each key with the text of its value. A dict's values are kept as they are, and never read from text."""
    if isinstance(given, Mapping):
        return {key: _given(key, value, multirun) for key, value in _leaves("", given)}
    words = shlex.split(given) if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(word, str) for word in words):
        raise UserError(f"run takes a dict or a list of keys, as in ['study=3', 'games=5'], not {given!r:.80}.")
    return dict(overrides.pair(str(word)) for word in words)


def _leaves(block: str, settings: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{block}{name}"
        if isinstance(value, Mapping) and overrides.is_block(key):
            yield from _leaves(f"{key}.", value)
        else:
            yield overrides.pair(f"{key}=-")[0], _plain(value)


def _plain(value: Any) -> Any:
    """A value in the types that Hydra takes, from a path, a tuple, a range or one of NumPy's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise UserError(f"{value!r:.60} cannot be the value of a key. Give text, a number, a list or a dict.")


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _given(key: str, value: Any, multirun: bool) -> overrides.Given:
    own_depth = 2 if key == "contrasts" else int(overrides.is_text_list(key) or key.endswith(".gpus"))
    is_swept = _depth(value) > own_depth and (multirun or overrides.as_model_key(key) in overrides.KEYS)
    if is_swept and not multirun:
        raise UserError(f"{key} has several values. Use pgg_local.sweep to play each.")
    return overrides.Given([_value(key, each) for each in (value if is_swept else [value])])


def _value(key: str, value: Any) -> Any:
    if overrides.is_text(key):
        return None if value is None else str(value)
    return overrides.value(key, value) if isinstance(value, str) else value
