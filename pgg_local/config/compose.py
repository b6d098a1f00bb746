"""Compose a `Config` from `conf/`, the user's files and the command line, in rising priority."""

import copy
import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgg_local.config import choices, overrides
from pgg_local.config.files import builtin_names, bundled, read_text, read_yaml, user_path
from pgg_local.config.schema import Config, Wording
from pgg_local.config.validation import validate, validate_config
from pgg_local.errors import UserError, suggest

log = logging.getLogger(__name__)

Tree = dict[str, Any]
_ROLES = ("model", "opponent")
_GROUP_OF = {"model": "model", "model@opponent": "opponent", "engine": "engine", "slurm": "slurm"}
# OmegaConf would read ${...} as an interpolation and ??? as a value to pass over, so it never sees either.
_MASK = "\ue000"


def compose(arguments: Sequence[str], config_dir: Path | None = None) -> Config:
    typed = overrides.parse(arguments)
    groups = {key: value for key in overrides.GROUPS if (value := typed.pop(key, None)) is not None}
    choices.refuse_shadows(config_dir)
    tree = _compose_groups(groups, config_dir)
    if "game.players" in typed and "pairings" not in typed:
        _resize_pairings(tree, typed["game.players"])
    tree.setdefault("opponent", {})
    for role in _ROLES:
        if f"{role}.id" in typed:
            tree[role]["display_name"] = None  # The name is the treatment: never keep another model's.
    _apply(tree, {key: value for key, value in typed.items() if not key.startswith("opponent.")})
    # The opponent is the model with all its overrides, unless it is a model of its own.
    if "id" not in tree["opponent"] and "opponent.id" not in typed:
        tree["opponent"] = copy.deepcopy(tree["model"]) | tree["opponent"]
    _apply(tree, {key: value for key, value in typed.items() if key.startswith("opponent.")})
    config = _finish(tree, config_dir, typed)
    # A file may hold more labels than the command line chooses from it.
    if "conditions" not in typed:
        for name, text in config.labels.items():
            if name not in config.conditions and text != _builtin_labels().get(name):
                log.warning("%s", _unused(name, config))
    return config


def amend(config: Config, arguments: Sequence[str]) -> Config:
    """A stored config with some keys changed. While both roles hold one model, `model.*` changes both."""
    typed = overrides.parse(arguments)
    for key in {"study", "slurm"} & typed.keys():
        raise UserError(f"{key}= cannot replace part of a stored config. Start a new run for that.")
    tree, together = config.model_dump(), config.model == config.opponent
    for role in _ROLES:
        if name := typed.pop(role, None):
            choice = choices.model_choice(role, name, None)
            tree[role] = choices.presets()[choice] if isinstance(choice, str) else choice
        _apply(tree, {key: typed.pop(key) for key in list(typed) if key.startswith(f"{role}.")})
        if role == "model" and together:
            tree["opponent"] = copy.deepcopy(tree["model"])
    # A folder keeps only the labels that it has played.
    if "conditions" in typed:
        tree["labels"] = _builtin_labels() | tree["labels"]
    _apply(tree, typed)
    return _finish(tree, None, typed)


def _builtin_labels() -> dict[str, str]:
    return dict(read_yaml(bundled("conf") / "config.yaml")["labels"])


def _unused(label: str, config: Config) -> str:
    near = suggest(label, config.conditions)
    return f"labels.{label} has no effect, since it is not in conditions. {near} Or add it to conditions."


def _compose_groups(groups: dict[str, str], config_dir: Path | None) -> Tree:
    path = choices.require("study", groups.get("study", "demo"), config_dir)
    selected = {"study": path.stem}
    if not choices.is_builtin(path):
        study, defaults = _own_study(path, groups)
        selected["study"] = _register("study", study, "_global_")
        groups = defaults | groups
    for role, group in zip(_ROLES, ("model", "model@opponent"), strict=True):
        if role in groups:
            choice = choices.model_choice(role, groups[role], config_dir)
            selected[group] = choice if isinstance(choice, str) else _register("model", choice)
    for group in {"engine", "slurm"} & groups.keys():
        path = choices.require(group, groups[group], config_dir)
        package = "_global_" if group == "engine" else None
        selected[group] = path.stem if choices.is_builtin(path) else _register(group, read_yaml(path), package)
    return copy.deepcopy(_hydra(*(f"{group}='{name}'" for group, name in selected.items())))


def _own_study(path: Path, chosen: dict[str, str]) -> tuple[Tree, dict[str, str]]:
    """A user's study as Hydra should see it, and the groups that it chooses unless the command line does."""
    study: Tree = {}
    groups, bases = {}, []
    for key, value in read_yaml(path).items():
        if key != "defaults" and key not in overrides.KEYS and not key.startswith(overrides.OPEN_ENDED):
            raise UserError(f"{path}: {overrides.unknown_key(key)}")
        _apply(study, {key: value})  # So that `game.rounds: 5` reads as it does on the command line.
    entries = study.pop("defaults", None) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        key, name = next(iter(entry.items()), ("", "")) if isinstance(entry, dict) else ("study", entry)
        key = key.removeprefix("override").strip(" /")
        if key == "study" and name != "_self_":
            base = str(name).removeprefix("/").removeprefix("study/")
            if base not in builtin_names("study"):
                raise UserError(f"{path} builds on {name}. Choose from: {', '.join(builtin_names('study'))}.")
            bases.append(base)
        elif key in _GROUP_OF:
            groups[_GROUP_OF[key]] = choices.chosen_in(path, _GROUP_OF[key], name)
        elif key != "study":
            raise UserError(f"{path}: defaults names {key}. It may name a study, or: {', '.join(_GROUP_OF)}.")
    _refuse_borrowed_name(path, study, bases)
    for key in overrides.GROUPS[1:]:
        if isinstance(study.get(key), dict) and key in _ROLES:
            study[key] = choices.beside(study[key], path.parent)
            if key in chosen and study[key].keys() & {"id", "display_name", "revision"}:
                raise UserError(f"{key}={chosen[key]} clashes with the `{key}:` block in {path}. Remove one of them.")
            if "id" in study[key]:
                groups[key] = str(study[key]["id"])
        elif key in study and not isinstance(study[key], dict) and (name := study.pop(key)) is not None:
            groups[key] = choices.chosen_in(path, key, name)
    for key in overrides.NAME_LISTS:
        if isinstance(study.get(key), str):
            study[key] = overrides.name_list(study[key])
    if isinstance(study.get("wordings"), list):
        study["wordings"] = [choices.chosen_in(path, "wording", name) for name in study["wordings"]]
    return {"defaults": [*bases, "_self_"], "study": path.stem} | study, groups


def _refuse_borrowed_name(path: Path, study: Tree, bases: list[str]) -> None:
    """In a file `study: 2` is only a name, and would put Study 2's on the default design. A whole copy may keep it."""
    name = str(study.get("study"))
    if name not in builtin_names("study") or name in bases:
        return
    if missing := read_yaml(choices.require("study", name, None)).keys() - study.keys() - {"defaults"}:
        raise UserError(
            f"{path}: `study: {name}` only names the study, and does not set its `{max(missing)}`. "
            f'To build on it, write `defaults: ["{name}"]`. Otherwise choose another name.'
        )


def _map_text(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(value, change) for value in node]
    return change(node) if isinstance(node, str) else node


def _register(group: str, content: Tree, package: str | None = None) -> str:
    name = f"pgg_local_{hashlib.sha256(ascii(content).encode()).hexdigest()}"
    masked = _map_text(content, lambda text: text.replace("${", f"${_MASK}{{").replace("???", f"?{_MASK}??"))
    ConfigStore.instance().store(name, masked, group=group, package=package)
    return name


@cache
def _hydra(*selections: str) -> Tree:
    """Remembered, since the runs of a sweep mostly share their files. A user's file is named by its content."""
    # The caller may be a Hydra application itself.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(bundled("conf")), version_base=None):
            tree = OmegaConf.to_container(hydra.compose("config", list(selections)))
    except (HydraException, OmegaConfBaseException, TypeError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"a file does not fit the built-in config: {cause}. Compare it with conf/.") from None
    finally:
        GlobalHydra.instance().hydra = outer
    return dict(_map_text(tree, lambda text: text.replace(f"${_MASK}{{", "${").replace(f"?{_MASK}??", "???")))


def _apply(tree: Tree, values: Tree) -> None:
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise UserError(f"cannot set {key}, because {parent} is not a block of settings. Set {parent} whole.")
        merge = isinstance(value, dict) and isinstance(node.get(leaf), dict)
        node[leaf] = node[leaf] | value if merge else value


def _resize_pairings(tree: Tree, players: Any) -> None:
    """CCCC means "all collective" for any number of players. CS has no such reading, and is left to be refused."""
    pairings = tree["pairings"]
    uniform = isinstance(pairings, list) and all(len(set(str(each).upper())) == 1 for each in pairings)
    if uniform and isinstance(players, int) and 0 < players < 1000:
        tree["pairings"] = [str(each)[0] * players for each in pairings]


def _finish(tree: Tree, config_dir: Path | None, typed: Tree) -> Config:
    """Bring names to their one spelling, read the files that they stand for, and validate."""
    for role in _ROLES:
        tree[role] = choices.complete_model(role, tree[role])
        template = tree[role].get("chat_template")
        if isinstance(template, str) and "{" not in template:
            tree[role]["chat_template"] = read_text(user_path(template))
    labels = list(tree["labels"]) if isinstance(tree["labels"], dict) else []
    for key in ("conditions", "contrasts"):
        tree[key] = _map_text(tree[key], lambda name: choices.match(name, labels) or name)
    tree["pairings"] = _map_text(tree["pairings"], str.upper)
    if isinstance(tree["wordings"], list):
        _read_wordings(tree, config_dir)
    if isinstance(tree["out"], str):
        tree["out"] = str(user_path(tree["out"]))
    config = validate_config(tree)
    for name in config.labels.keys() - set(config.conditions):
        if f"labels.{name}" in typed or name in typed.get("labels", ()):
            raise UserError(_unused(name, config))
    return config


def _read_wordings(tree: Tree, config_dir: Path | None) -> None:
    stored, names = tree.get("templates", {}), []
    tree["templates"] = {}
    for entry in builtin_names("wording") if tree["wordings"] == ["all"] else map(str, tree["wordings"]):
        if entry in stored:
            name, wording = entry, stored[entry]
        else:
            path = choices.require("wording", entry, config_dir)
            name, wording = path.stem, validate(Wording, read_yaml(path), path)
            if name == "all":
                raise UserError(f"{path}: `all` is what the tables call the wordings pooled. Rename the file.")
        names.append(name)
        tree["templates"][name] = wording
    tree["wordings"] = names
