"""Check settings against a schema, and turn a violation into one short message."""

from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from pgg_local.config.overrides import KEYS, Tree, as_model_key, unknown_key
from pgg_local.config.schema import Config, Model
from pgg_local.config.wording import StageParts
from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import GameDefinition, Stage

S = TypeVar("S", bound=BaseModel)
# In place of pydantic's own words for these kinds of error.
_REASONS = {
    "string_pattern_mismatch": "it must not be empty",
    "too_short": "it must not be empty",
    "too_long": "it must list two values. Inside [ ], put quotes around a formula that holds a comma",
    "model_type": "it must hold keys, each with its value",
}
# The texts that a game file has beside its rules.
_TEXTS = {
    GameDefinition: ["system", "dispositions", "reminder", "wordings", "defaults"],
    Stage: StageParts.model_fields,
}


def validate(section: type[S], tree: Tree, source: Path | str | None = None, block: str = "") -> S:
    """The checked settings. A message names the file `source`, and the `block` under which their keys stand."""
    try:
        return section.model_validate(tree)
    except ValidationError as failure:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = [str(part) for part in (block, *error["loc"]) if part not in ("", "[key]")]
    if section is Config and path[:1] == ["game"]:
        del path[1:2]  # Which kind of settings the game has, which is no part of a key.
    if error["type"] == "extra_forbidden":
        message = unknown_key(".".join(path)) if section in (Config, Model) else _unknown(section, path)
    elif error["type"] == "missing" and not path[-1].isdigit():
        message = f"{'.'.join(path)} is missing. Add it."
    elif path[:1] == ["contrasts"]:
        message = "contrasts must be a list of pairs, as in contrasts=[[name,no_name]]."
    else:
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        message = f"{_subject(path, error['input'])}{_REASONS.get(error['type'], reason)}."
    raise UserError(f"{source}: {message}" if source else message)


def _unknown(block: Any, path: list[str]) -> str:
    for part in path[:-1]:
        block = block.model_fields[part].annotation if hasattr(block, "model_fields") else get_args(block)[-1]
        if type(None) in get_args(block):
            block = get_args(block)[0]
    known = [field.alias or name for name, field in block.model_fields.items()]
    return f"unknown key {'.'.join(path)}. {suggest(path[-1], [*known, *_TEXTS.get(block, ())])}"


def _subject(path: list[str], value: Any) -> str:
    """The start of a message, with the key and its value."""
    # Below a key, the path goes on with a place in a list or a member of a union, which the user never wrote.
    is_block = path[1:2] in (["punish"], ["reward"], ["talk"], ["believe"], ["rules"], ["steering"])
    key = ".".join(path[:2] if as_model_key(".".join(path[:2])) in KEYS and not is_block else path)
    if key.endswith((".url", ".engine_args")) or isinstance(value, dict):  # These may hold a secret.
        return f"{key}: " if key else ""
    return f"{key}={value!s:.60}: "
