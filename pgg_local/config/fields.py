"""The types of values that keys take, and the base of every block of keys."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

#: A number such as 1.000, which is one in some countries and a thousand in others.
THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}\.000")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be a finite number")
    if isinstance(value, str) and re.fullmatch(r"\d+,\d+", value):
        raise ValueError("write numbers without a comma, with a point for decimals")
    return value


def _whole(value: Any) -> Any:
    if isinstance(value, str) and THOUSANDS.fullmatch(value):
        raise ValueError(f"that could mean {value[:-4]} or {value[:-4]}000. Write it with no point")
    return _number(value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_whole)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Text = Annotated[str, Field(pattern=r"\S")]
Lines = Annotated[list[str], BeforeValidator(_as_list)]


def optional(default: Any = None, **limits: Any) -> Any:
    """A key that is stored only where it differs from `default`, so that other configs keep their names and bytes."""
    return Field(default=default, exclude_if=lambda value: value == default, **limits)


class Settings(BaseModel):
    """A block of keys, which is immutable and refuses unknown ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)
