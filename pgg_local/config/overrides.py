"""Read `key=value` arguments.

Hydra's grammar reads numbers, lists, dicts and ranges. Text is taken as typed, because that grammar rejects or
rewrites paths and names with spaces, accents, `~`, `%` or `$`.
"""

import itertools
import re
import types
import typing
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from pgg_local.config.schema import Config, Section, Text
from pgg_local.errors import UserError, suggest

GROUPS = ("study", "model", "opponent", "engine", "slurm")
NAME_LISTS = ("conditions", "pairings", "wordings")
OPEN_ENDED = ("labels.", "model.engine_args.", "opponent.engine_args.")
_MAX_SWEEP = 1000


def _fields(section: type[Section], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field.annotation
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found |= _fields(field.annotation, f"{prefix}{name}.")
    return found


KEYS = {key: kind for key, kind in _fields(Config).items() if key != "templates"}


def unknown_key(key: str) -> str:
    """Say that `key` is unknown, and offer the near miss, which may be in another section."""
    leaves = {known.rpartition(".")[2]: known for known in sorted(KEYS, key=len, reverse=True)}
    for word, known in ((key.rpartition(".")[2], leaves), (key, {known: known for known in KEYS})):
        if near := re.fullmatch(r"Did you mean (.+)\?", suggest(word, known)):
            meant = known[near[1]]
            if key.startswith("opponent."):
                meant = meant.replace("model.", "opponent.", 1)
            return f"unknown key {key}. Did you mean {meant}?"
    return f"unknown key {key}. --help lists the main keys, and docs/reference.md all of them."


def _is_text(key: str) -> bool:
    kind = KEYS.get(key)
    options = typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)
    return key in GROUPS or key.startswith("labels.") or str in options or Text in options


def _unquote(text: str) -> str:
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if quoted else text


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quoted items."""
    parts, depth, quote, start = [], 0, "", 0
    for at, char in enumerate(text):
        if quote:
            quote = "" if char == quote else quote
        elif char in "'\"" and text[:at].rstrip()[-1:] in ("", ",", "[", ":"):
            quote = char
        elif char in "[({":
            depth += 1
        elif char in "])}":
            depth -= 1
        elif char == "," and depth == 0:
            parts.append(text[start:at])
            start = at + 1
    return [*parts, text[start:]]


def name_list(text: str) -> list[str]:
    """`[a, b]` and `a,b` alike."""
    text = text.strip()
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [_unquote(part) for part in _split(inner) if part.strip()]


def _hydra(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(f"value={text}")
    except HydraException:
        raise UserError(f"cannot read {key}={text}. Check its brackets and quotes.") from None


def _value(key: str, text: str) -> Any:
    if key in NAME_LISTS:
        return name_list(text)
    if KEYS.get(key) == list[str]:
        # Lines of shell, in which a comma is just a comma.
        return name_list(text) if re.fullmatch(r"\[(?! ).*\]", text, re.DOTALL) else [_unquote(text)]
    if _is_text(key):
        return None if text == "null" else _unquote(text)
    if KEYS.get(key) is int and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise UserError(f"{key}={text} could mean {text[:-4]} or {text[:-4]}000. Write it with no point.")
    parsed = _hydra(key, text)
    if parsed.is_sweep_override():
        if key == "contrasts" or key.endswith(".gpus"):
            example = f"[[{text}]]" if key == "contrasts" and "[" not in text else f"[{text}]"
            raise UserError(f"{key}={text} needs brackets, as in {key}={example}. Or add -m to sweep.")
        hint = "Write decimals with a point and thousands with no comma, or add" if text[0].isdigit() else "Add"
        raise UserError(f"{key}={text} gives several values. {hint} -m to sweep over them.")
    return parsed.value()


def _pair(argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    key = key.strip().lstrip("+")
    if not equals or not key:
        raise UserError(f"cannot read {argument!r}. Write settings as key=value, and quote values that hold spaces.")
    if key not in KEYS and not key.startswith(OPEN_ENDED):
        raise UserError(unknown_key(key))
    if not text.strip():
        raise UserError(f"{key}= has no value. Give one, or leave the key out.")
    try:
        argument.encode("utf-8")
    except UnicodeEncodeError:
        if key not in (*GROUPS, "out"):
            raise UserError(f"the value of {key} is not UTF-8. Set the terminal to a UTF-8 locale.") from None
    return key, text


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Dotted keys and their values. As in Hydra, the last value of a repeated key wins."""
    return {key: _value(key, text) for key, text in map(_pair, arguments)}


def expand(arguments: Sequence[str]) -> list[list[str]]:
    """The arguments of each run of a sweep."""
    choices = []
    for key, text in dict(map(_pair, arguments)).items():
        if key == "out" or key.startswith("slurm."):
            values = [text]
        elif re.match(r"(range|choice|sort|shuffle)\(", text):
            try:
                values = list(itertools.islice(_hydra(key, text).sweep_string_iterator(), _MAX_SWEEP + 1))
            except (HydraException, ValueError, ArithmeticError):
                raise UserError(f"cannot sweep over {key}={text}. Write it like 1,2,3 or range(1,4).") from None
        else:
            values = _split(text)
        choices.append([f"{key}={value}" for value in values])
    runs = [list(run) for run in itertools.islice(itertools.product(*choices), _MAX_SWEEP + 1)]
    if not 0 < len(runs) <= _MAX_SWEEP:
        raise UserError(f"a sweep must have 1 to {_MAX_SWEEP} runs. Change its ranges.")
    return runs
