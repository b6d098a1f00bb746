"""Translate the arguments that users type into overrides in Hydra's grammar."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString, ValueType

from pgg_local.config import options, overrides
from pgg_local.config.choices import refuse_clash
from pgg_local.config.interpolation import escape
from pgg_local.config.schema import SEAT_KEYS
from pgg_local.errors import UserError

_PLAIN_KEY = re.compile(r"[A-Za-z_][\w-]*(\.[A-Za-z_][\w-]*)*", re.ASCII)
_PLAIN_TEXT = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z][\w.-]*", re.ASCII | re.IGNORECASE)
# Set in conf/config.yaml, so Hydra takes them with no prefix.
_ALWAYS_SET = re.compile(r"(?!labels|game$)\w+|game\.(rounds|players|endowment|multiplier)")


def translate(typed: Mapping[str, str], config_dir: Path | None, multirun: bool) -> list[str]:
    """Hydra's overrides for `typed`, which maps each key to the text of its value."""
    values = {
        key: overrides.swept_values(key, text, config_dir) if multirun else [overrides.value(key, text)]
        for key, text in typed.items()
        if not key.startswith("~")
    }
    if not 0 < math.prod(map(len, values.values())) <= overrides.MAX_SWEEP:
        raise UserError(f"a sweep must have 1 to {overrides.MAX_SWEEP} runs. Change its ranges.")
    for key in values.keys() & {*overrides.GROUPS, "wordings"}:
        for name in itertools.chain(*values[key]) if key == "wordings" else filter(None, values[key]):
            refuse_clash(key, name, Path.cwd())
    chosen = {key: typed[key] for key in (*overrides.GROUPS, "hydra/launcher") if any(values.get(key, ()))}
    # The name is the treatment, so another model's is never kept.
    unnamed = {f"{key}.display_name": [None] for key in SEAT_KEYS if f"{key}.id" in typed}
    found = [_override(key, each, config_dir, chosen) for key, each in (unnamed | values).items()]
    found += [f"{key}={text}".rstrip("=") for key, text in typed.items() if key.startswith("~")]
    if config_dir and (config_dir / "hydra").is_dir():
        found.append(f"hydra.searchpath={element([f'file://{config_dir}'])}")
    return found


def _override(key: str, values: list[Any], config_dir: Path | None, chosen: dict[str, str]) -> str:
    if key in options.HYDRA_GROUPS:
        left, values = options.HYDRA_GROUPS[key], [n and options.option(key, n, config_dir, chosen) for n in values]
    elif key == "hydra/launcher":
        left = key
    elif _PLAIN_KEY.fullmatch(key) and overrides.key_parts(key) == key.split("."):
        left, values = key if _ALWAYS_SET.fullmatch(key) else f"++{key}", escape(values, key)
    else:  # Hydra's grammar cannot spell a key such as labels.β, so the key becomes a group, and each value an option.
        group = f"key_{key.encode().hex()}"
        settings = [escape(overrides.set_keys({}, {key: each})) for each in values]
        left, values = f"+{group}", [options.register(group, "value", each, "_global_") for each in settings]
    return f"{left}={','.join(map(element, values))}"


def element(value: Any) -> str:
    """A value in Hydra's grammar."""
    quoted = overrides.map_text(value, lambda _, text: text if _PLAIN_TEXT.fullmatch(text) else _quoted(text))
    return Override(OverrideType.CHANGE, "", ValueType.ELEMENT, quoted).get_value_element_as_str()


def _quoted(text: str) -> QuotedString:
    # OmegaConf also parses the override itself, and takes no escaped quote inside an interpolation.
    return QuotedString(text, Quote.double if "'" in text else Quote.single)
