"""Give Hydra the user's own files, as options of its config groups.

They go through Hydra's config store and not its search path: a file may be anywhere, in any Unicode encoding, and
Hydra's own YAML reader would turn 12:00:00 into 43200.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from pgg_local.config import choices, overrides
from pgg_local.config.files import builtin_names, read_yaml
from pgg_local.config.interpolation import escape
from pgg_local.config.saved import read_block, read_keys
from pgg_local.config.schema import ANALYSIS_KEYS, SEAT_KEYS
from pgg_local.errors import UserError

Tree = dict[str, Any]
#: Hydra's name for each key that chooses an option.
HYDRA_GROUPS = {key: key for key in overrides.GROUPS} | {"opponent": "model@opponent"}
#: The block in which a study notes the keys that it sets, where that matters beyond their values.
STATED = "_stated"
_DEFAULTS = {group: key for key, group in HYDRA_GROUPS.items()} | {key: key for key in ("opponent", "hydra/launcher")}


def register(group: str, name: str, content: Tree, package: str | None = None) -> str:
    """Store `content` as an option of `group`. Its name, which is returned, is `name` with a hash of the content."""
    mark = hashlib.sha256(ascii(content).encode()).hexdigest()[:12]
    option = f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-40:]}_{mark}"
    ConfigStore.instance().store(option, content, group=group, package=package)
    return option


def option(key: str, name: str, config_dir: Path | None, chosen: dict[str, str]) -> str:
    """The option that `key=name` stands for. `chosen` holds the groups that the command line chooses."""
    if key in SEAT_KEYS:
        choice = choices.model_choice(key, name, config_dir)
        return choice if isinstance(choice, str) else register("model", Path(name).stem, escape(choice, key))
    path = choices.require(key, name, config_dir)
    if choices.is_builtin(path):
        return path.stem
    if key == "study":
        return _study(path, config_dir, dict(chosen), ())
    if key == "slurm":
        return register(key, path.stem, escape(read_block(path, key), key), key)
    return register(key, path.stem, escape(overrides.set_keys({}, read_keys(path))), "_global_")


def _study(path: Path, config_dir: Path | None, chosen: dict[str, str], builders: tuple[Path, ...]) -> str:
    """Register a user's study and those that it builds on. The groups that it chooses are added to `chosen`."""
    if path.resolve() in builders:
        raise UserError(f"{path} builds on itself, through {builders[-1].name}. Remove one from `defaults`.")
    study, bases, groups = _read_study(path)
    for key in SEAT_KEYS:
        if isinstance(study.get(key), dict):
            study[key] = choices.beside(study[key], path.parent)
            if key in chosen and study[key].keys() & {"id", "display_name", "revision"}:
                raise UserError(f"{key}={chosen[key]} clashes with the `{key}:` block in {path}. Remove one of them.")
            if "id" in study[key] and key in groups:  # As on the command line, another model's name is never kept.
                study[key].setdefault("display_name", None)
            elif "id" in study[key]:
                groups[key] = str(study[key]["id"])
    groups = {key: name for key, name in groups.items() if key not in chosen}
    chosen |= groups
    defaults: list[Any] = []
    for name in reversed(bases):  # Of two that choose a model, the later wins.
        base = _base(path, name, config_dir)
        builtin = choices.is_builtin(base)
        defaults.insert(0, base.stem if builtin else _study(base, config_dir, chosen, (*builders, path.resolve())))
    for key, name in groups.items():
        choice = option(key, name, config_dir, chosen) if key in HYDRA_GROUPS else name
        defaults.append({f"override /{HYDRA_GROUPS.get(key, key)}": choice})
    content = {"defaults": [*defaults, "_self_"]} | escape({"study": path.stem} | study)
    return register("study", path.stem, content, "_global_")


def _base(study: Path, name: str, config_dir: Path | None) -> Path:
    """The study that an entry of `defaults` names: a built-in one, a file beside `study`, or one in the config dir."""
    name = name.removeprefix("/study/").removeprefix("study/")
    beside = (
        None if name.lstrip("/") in builtin_names("study") else choices.find("study", str(study.parent / name), None)
    )
    choices.refuse_clash("study", name, study.parent, study)
    if base := beside or choices.find("study", name.lstrip("/"), config_dir):
        return base
    raise UserError(f"{study} builds on {name}. Choose from: {', '.join(builtin_names('study'))}, or a file beside it.")


def _read_study(path: Path) -> tuple[Tree, list[str], dict[str, str]]:
    """A study's settings, the studies that it builds on, and what it chooses for each group."""
    keys = read_keys(path)
    entries = keys.pop("defaults", None) or []
    for key in keys:
        if not overrides.is_known(key):
            raise UserError(f"{path}: {overrides.unknown_key(key)}")
    named = [(key, keys.pop(key)) for key in [*overrides.GROUPS[1:], "hydra/launcher"] if key in keys]
    for entry in entries if isinstance(entries, list) else [entries]:
        for group, name in entry.items() if isinstance(entry, dict) else [("study", entry)]:
            if (group := group.removeprefix("override").strip(" /")) not in _DEFAULTS:
                raise UserError(f"{path}: defaults names {group}. It may name: {', '.join(_DEFAULTS)}.")
            named.append((_DEFAULTS[group], name))
    bases = [str(name) for key, name in named if key == "study" and name != "_self_"]
    groups: dict[str, str] = {}
    for key, name in named:
        if key != "study" and name is not None:
            choice = choices.chosen_in(path, key, name)
            if groups.setdefault(key, choice) != choice:
                raise UserError(f"{path}: {key} is set twice, to {groups[key]} and to {name}. Remove one.")
    keys |= {key: overrides.name_list(keys[key]) for key in overrides.NAME_LISTS if isinstance(keys.get(key), str)}
    study = overrides.set_keys({}, keys)
    _refuse_borrowed_name(path, study, bases)
    if isinstance(study.get("seats"), list):
        study["seats"] = [
            choices.beside(seat, path.parent) if isinstance(seat, dict) else choices.chosen_in(path, "model", seat)
            for seat in study["seats"]
        ]
    if isinstance(study.get("wordings"), list):
        study["wordings"] = [choices.chosen_in(path, "wording", name) for name in study["wordings"]]
    study[STATED] = {key: True for key in ("pairings", *ANALYSIS_KEYS) if key in keys}
    study[STATED] |= {key: True for key in SEAT_KEYS if key in study or key in groups}
    study[STATED] |= {"players": True} if "game.players" in keys else {}
    # The pairings of a study that this one builds on then follow the players.
    if keys.keys() & {"game.players", "seats"}:
        study[STATED].setdefault("pairings", False)
    return study, bases, groups


def _refuse_borrowed_name(path: Path, study: Tree, bases: list[str]) -> None:
    """Refuse a file that takes a built-in study's name, as in `study: 2`, without that study's design."""
    name = str(study.get("study"))
    if name not in builtin_names("study") or name in [base.rpartition("/")[2] for base in bases]:
        return
    if missing := read_yaml(choices.require("study", name, None)).keys() - study.keys() - {"defaults"}:
        raise UserError(
            f"{path}: `study: {name}` only names the study, and does not set its `{max(missing)}`. "
            f'To build on it, write `defaults: ["{name}"]`. Otherwise choose another name.'
        )
