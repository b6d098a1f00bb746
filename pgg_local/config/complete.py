"""From composed or stored settings to a validated `Config`, with names spelt one way and wordings read."""

import copy
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pgg_local.config import choices, overrides
from pgg_local.config.files import builtin_names, bundled, read_yaml, user_path
from pgg_local.config.overrides import map_text, set_keys
from pgg_local.config.parts import in_use
from pgg_local.config.schema import SEAT_KEYS, Config
from pgg_local.config.seats import resolve_seats
from pgg_local.config.validation import validate, validate_config
from pgg_local.config.wording import Wording
from pgg_local.errors import UserError, suggest

log = logging.getLogger(__name__)


def complete(tree: dict[str, Any], config_dir: Path | None, typed: dict[str, Any]) -> Config:
    """The config for nested settings. `typed` holds the values that were given on the command line."""
    resolve_seats(tree, config_dir)
    labels = list(tree["labels"]) if isinstance(tree.get("labels"), dict) else []
    for key in tree.keys() & {"conditions", "contrasts"}:
        tree[key] = map_text(tree[key], lambda _, name: choices.match(name, labels) or name)
    tree["pairings"] = map_text(tree.get("pairings", []), lambda _, pairing: pairing.upper())
    if isinstance(tree.get("wordings"), list):
        _read_wordings(tree, config_dir)
    if isinstance(tree.get("out"), str):
        tree["out"] = str(user_path(tree["out"]))
    config = validate_config(tree)
    config = config.model_copy(update={"templates": {name: in_use(config, name) for name in config.wordings}})
    for name in config.conditions:
        if f"labels.{name}" in typed and all(name in wording.labels for wording in config.templates.values()):
            raise UserError(f"labels.{name} has no effect, since the wording has its own. Change it there.")
    for name in sorted(config.labels.keys() - set(config.conditions)):
        if f"labels.{name}" in typed or name in (typed.get("labels") or ()):
            raise UserError(_unused(name, config))
    return config


def warn_of_unused_labels(config: Config) -> None:
    for name, text in config.labels.items():
        if name not in config.conditions and text != _builtin_labels().get(name):
            log.warning("%s", _unused(name, config))


def amend(config: Config, arguments: Sequence[str]) -> Config:
    """A stored config with some keys changed. While both seats hold one model, `model.*` changes both."""
    typed = overrides.parse(arguments)
    for key in {"study", "slurm"} & typed.keys():
        raise UserError(f"{key}= cannot replace part of a stored config. Start a new run for that.")
    tree, together = config.model_dump(), config.model == config.opponent
    for key in (key for key in typed if config.later_seats and key.partition(".")[0] in SEAT_KEYS):
        leaf = key.partition(".")[2] or "id"
        raise UserError(f"this run has a list of seats. Write seats.all.{leaf}, or seats.0.{leaf} for one seat.")
    if "seats" in typed:
        tree["game"]["players"] = len(typed["seats"])
    for seat in SEAT_KEYS:
        if name := typed.pop(seat, None):
            choice = choices.model_choice(seat, name, None)
            tree[seat] = choices.presets()[choice] if isinstance(choice, str) else choice
        set_keys(tree, {key: typed.pop(key) for key in list(typed) if key.startswith(f"{seat}.")})
        if seat == "model" and together:
            tree["opponent"] = copy.deepcopy(tree["model"])
    # A folder keeps only the labels that it has played.
    if "conditions" in typed:
        tree["labels"] = _builtin_labels() | tree["labels"]
    set_keys(tree, typed)
    return complete(tree, None, typed)


@cache
def _builtin_labels() -> dict[str, str]:
    return dict(read_yaml(bundled("conf") / "config.yaml")["labels"])


def _unused(label: str, config: Config) -> str:
    near = suggest(label, config.conditions)
    return f"labels.{label} has no effect, since it is not in conditions. {near} Or add it to conditions."


def _read_wordings(tree: dict[str, Any], config_dir: Path | None) -> None:
    stored, names = tree.get("templates", {}), []
    tree["templates"] = {}
    for entry in builtin_names("wording") if tree["wordings"] == ["all"] else map(str, tree["wordings"]):
        if entry in stored:
            name, wording = entry, _with_later_parts(entry, Wording.model_validate(stored[entry]))
        else:
            path = choices.require("wording", entry, config_dir)
            name, wording = path.stem, validate(Wording, read_yaml(path), path)
            if name in ("all", "all_played"):
                raise UserError(f"{path}: `{name}` is what the tables call the wordings pooled. Rename the file.")
        names.append(name)
        tree["templates"][name] = wording
    tree["wordings"] = names
    # A condition may have its label in the wordings alone.
    for name in tree["conditions"] if isinstance(tree.get("conditions"), list) else ():
        texts = [wording.labels.get(str(name)) for wording in tree["templates"].values()]
        if texts and all(texts) and isinstance(tree.get("labels"), dict):
            tree["labels"].setdefault(name, texts[0])


def _with_later_parts(name: str, stored: Wording) -> Wording:
    """A stored copy of a built-in wording, with the roster that new conditions may need."""
    if name not in builtin_names("wording"):
        return stored
    roster = read_yaml(bundled("conf") / "wording" / f"{name}.yaml")["roster"]
    return stored.model_copy(update={"roster": stored.roster or str(roster)})
