"""Turn a schema violation into one short message."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from pgg_local.config.choices import HUB_ID
from pgg_local.config.fields import Settings
from pgg_local.config.overrides import KEYS, as_model_key, unknown_key
from pgg_local.config.schema import Config
from pgg_local.config.wording import StageText, Variant, Wording
from pgg_local.errors import UserError, suggest

MAX_DECISIONS = 100_000_000
S = TypeVar("S", bound=Settings)


def validate(section: type[S], tree: dict[str, Any], source: Path | None = None) -> S:
    try:
        return section.model_validate(tree)
    except ValidationError as failure:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        error = min(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
    path = [str(part) for part in error["loc"]]
    if path[:1] == ["later_seats"] and path[1:]:
        path[:2] = [f"seats.{int(path[1]) + 2}"]
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        known = {"variant": Variant}.get(path[0], StageText).model_fields if path[1:] else Wording.model_fields
        message = unknown_key(key) if section is Config else f"unknown key {key}. {suggest(path[-1], known)}"
    elif error["type"] == "missing" and not path[-1].isdigit():
        message = f"{key} is missing. Add it."
    elif path[:1] == ["contrasts"]:
        message = "contrasts must be a list of pairs, as in contrasts=[[name,no_name]]."
    else:
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if error["type"] in ("string_pattern_mismatch", "too_short"):
            reason = "it must not be empty"
        if as_model_key(".".join(path[:2])) in KEYS and path[1:2] not in (["punish"], ["reward"], ["talk"]):
            key = ".".join(path[:2])
        # These may hold a key that must not reach a log.
        value = (
            ""
            if key.endswith((".url", ".engine_args")) or isinstance(error["input"], dict)
            else f"={error['input']!s:.60}"
        )
        message = f"{key}{value}: {reason}." if key else f"{reason}."
    raise UserError(f"{source}: {message}" if source else message)


def validate_config(tree: dict[str, Any]) -> Config:
    """The schema, and what only a config that is about to be played must meet."""
    config = validate(Config, tree)
    cells = len(config.conditions) * len(config.pairings) * len(config.wordings)
    decisions = cells * config.games * config.game.rounds * config.game.players
    if decisions > MAX_DECISIONS:
        raise UserError(f"that is {decisions:,} decisions, over the limit of {MAX_DECISIONS:,} a run. Lower games.")
    # vLLM would raise it to 0.01, with only a line in its log.
    if 0 < config.temperature < 0.01:
        raise UserError(f"temperature={config.temperature:g} is too near 0 to sample at. Use 0, or 0.01 or more.")
    if config.reasoning_tokens and not config.reasoning:
        raise UserError("reasoning_tokens has no effect without reasoning. Add reasoning=true, or leave it out.")
    if config.precision and len(config.conditions) < 2:
        raise UserError("precision is that of a difference between conditions. Add a second one, or leave it out.")
    for name, wording in config.templates.items():
        if config.reminder and not wording.reminder:
            raise UserError(f"wording {name} has no reminder. Add `reminder:` to it, or set reminder=false.")
    tested = [frozenset(pair) for pair in config.contrasts or []]
    if len(set(tested)) < len(tested):
        twice = " and ".join(sorted(max(tested, key=tested.count)))
        raise UserError(f"contrasts compares {twice} twice, which Holm would count as two tests. List each once.")
    for seat, model in config.distinct_seats.items():
        role = config.seat_key(seat)
        if model.strategy and model.strategy != model.id:
            raise UserError(
                f"the script {model.strategy} would play under the name of {model.id}. "
                f"Write {role}={model.strategy} for the script, or {role}={model.id} for the model."
            )
        if model.rule and (model.is_local or HUB_ID.fullmatch(model.id)):
            raise UserError(f"a rule would play under the name of {model.id}. Give it an id of its own, with no slash.")
        if model.scripted and model.url:
            raise UserError(f"{model.id} is scripted and needs no server. Leave out {role}.url.")
        if any(other.name == model.name and other.id != model.id for other in config.seats[:seat]):
            raise UserError(f"two different models are called {model.name}. Change {role}.display_name.")
    return config
