"""What `study=`, `game=`, `model=` and other such keys name: a built-in file, the user's own, or a Hub id."""

import logging
import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config import gguf_header, hydra_config, overrides
from pgg_local.config.files import builtin_names, bundled, naming, own_files, read_yaml, user_path
from pgg_local.config.overrides import FOLDERS, GROUPS, LAUNCHER, Keys, Sweep, Tree
from pgg_local.config.schema import ANALYSIS_KEYS, SEAT_KEYS, Slurm
from pgg_local.errors import UserError, suggest

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
HUB_GGUF = re.compile(rf"({HUB_ID.pattern}):([\w-]+)", re.ASCII)
_YAML = (".yaml", ".yml")
_WEIGHT_FILES = (".ggml", ".safetensors", ".bin", ".pt", ".pth", ".onnx", ".llamafile")
#: Built-in names that an earlier release left free. A command of that time keeps its meaning: a user's file or folder
#: of such a name comes first, and a model's id does not choose such a preset. Any other clash of names is refused.
_NOT_RESERVED = {
    "study": ("beliefs", "first", "games", "motives", "screen", "similarity", "strangers"),
    "model": ("olmo2-1b",),
}


def match(name: str, known: Sequence[str]) -> str | None:
    """The one of `known` that `name` spells, give or take case, spaces, hyphens and underscores."""
    bare = re.sub(r"[\s_-]", "", name).lower()
    alike = [name] if name in known else [choice for choice in known if re.sub(r"[\s_-]", "", choice).lower() == bare]
    return alike[0] if len(alike) == 1 else None


def _builtin(group: str, name: str) -> Path | None:
    stem = match(name, builtin_names(group))
    return bundled("conf") / group / f"{stem}.yaml" if stem else None


def _reserved(group: str, name: str) -> Path | None:
    builtin = _builtin(group, name)
    return builtin if builtin and builtin.stem not in _NOT_RESERVED.get(group, ()) else None


def is_builtin(path: Path) -> bool:
    return path.parent.parent == bundled("conf")


def find(group: str, name: str, config_dir: Path | None) -> Path | None:
    """The YAML file that `name` stands for, if it stands for one."""
    builtin = _builtin(group, name)
    if _reserved(group, name):
        return builtin
    own = _own_file(group, name, config_dir)
    if own and builtin:
        if _group_of(own) != group:
            return builtin
        log.warning("%s is your file %s. Rename it to use the built-in %s of that name.", name, own, group)
    return own or builtin


def _own_file(group: str, name: str, config_dir: Path | None) -> Path | None:
    files = own_files(group, config_dir)
    named = files.get(match(name, list(files)) or "")
    if named or name.lower().endswith(_YAML):
        return named or user_path(name)
    return next(filter(Path.is_file, (user_path(name + suffix) for suffix in ("", *_YAML))), None)


def require(group: str, name: str, config_dir: Path | None) -> Path:
    if path := find(group, name, config_dir):
        return path
    if "," in name:
        raise UserError(f"{group}={name} gives several values. Add -m to sweep over them.")
    raise UserError(f"unknown {group} {name}. {suggest(name, builtin_names(group))}")


def refuse_hidden_files(sweep: Sweep, config_dir: Path | None) -> None:
    """Refuse a user's file that is named like a built-in one, and would silently be passed over."""
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder. Check the path.")
    for key, group in FOLDERS.items():
        for name, path in own_files(group, config_dir).items():
            builtin = _reserved(group, name)
            if builtin:
                # A study's name is part of its fingerprint, so a new one would start its runs afresh.
                fix = "Rename it, or to keep its runs, move it elsewhere and give its path."
                raise UserError(f"{path} is named like the built-in {group} {builtin.stem}. {fix}")
        for value in sweep.get(key, ()):
            for name in value if isinstance(value, list) else [value]:
                refuse_clash(key, str(name), Path.cwd())


def refuse_clash(key: str, name: str, folder: Path, named_in: Path | None = None) -> None:
    """Refuse a built-in's name where `folder` holds a different file of that name and kind, other than `named_in`."""
    group = FOLDERS.get(key, key)
    builtin = _reserved(group, name)
    if not builtin:
        return
    for path in [folder / f"{stem}{suffix}" for stem in (name, builtin.stem) for suffix in _YAML]:
        if path.is_file() and path != named_in and _group_of(path) == group and read_yaml(path) != read_yaml(builtin):
            raise UserError(
                f"{name} is both a built-in {group} and the file {path}. "
                f"Write ./{path.name} for your file, or rename it to use the built-in one."
            )


def _group_of(path: Path) -> str:
    """The group that a file belongs to, judged by its keys."""
    content = read_yaml(path)
    adds_stages = "defaults" in content and isinstance(content.get("stages"), dict)
    if adds_stages or content.keys() & {"outcomes", "parameters"}:
        return "game"
    if "system" in content:
        return "wording"
    if "id" in content:
        return "model"
    return "slurm" if content.keys() <= Slurm.model_fields.keys() else "study"


def _relative_to(value: Any, folder: Path, suffixes: tuple[str, ...] = ()) -> Any:
    """`value` as a path from `folder` if it exists there, and otherwise unchanged."""
    may_be_path = isinstance(value, str) and value.strip() and "{" not in value and len(value) < 240
    if may_be_path and any((folder / f"{value}{suffix}").exists() for suffix in ("", *suffixes)):
        return str(folder / value)
    return value


def chosen_in(study: Path, key: str, name: Any) -> str:
    """What a study's file means by `key: name`. A file beside it may be named without its suffix."""
    refuse_clash(key, str(name), study.parent, study)
    if name == "all" or _reserved(FOLDERS.get(key, key), str(name)):
        return str(name)
    are_studies = study.parent.name == "study"  # In a config dir, the files beside a study are other studies.
    return str(_relative_to(name, study.parent, () if are_studies else _YAML))


def presets() -> dict[str, Tree]:
    folder = bundled("conf") / "model"
    return {name: overrides.read_block(folder / f"{name}.yaml", "model") for name in builtin_names("model")}


def is_scripted(model: Tree) -> bool:
    return bool(model.get("strategy")) or model.get("rule") is not None or bool(model.get("rules"))


def names_gguf_file(name: str) -> bool:
    path = user_path(name)
    return gguf_header.is_gguf(path) or (name.lower().endswith(".gguf") and not path.is_dir())


def _beside(model: Tree, folder: Path) -> Tree:
    """A model's settings from a file in `folder`, with its paths taken from there."""
    paths = ("steering.vector",) if is_scripted(model) else ("id", "chat_template", "adapter", "steering.vector")
    return dict(overrides.map_text(model, lambda key, text: _relative_to(text, folder) if key in paths else text))


def model_choice(role: str, name: str, config_dir: Path | None) -> Path | Tree:
    """The preset's file that `role=name` chooses, or the settings of a model that has none."""
    if names_gguf_file(name):
        return {"id": str(user_path(name))}
    if name.lower().endswith(_WEIGHT_FILES) and not user_path(name).is_dir():
        raise UserError(
            f"{name} is a single file of weights, which is not supported. Give a Hugging Face id, a GGUF file, or a "
            "folder in Transformers' format: config.json, a tokenizer and safetensors weights."
        )
    if path := find("model", name, config_dir):
        if is_builtin(path) and user_path(f"{name}/config.json").is_file():
            if not _reserved("model", name):
                return {"id": str(user_path(name))}
            raise UserError(
                f"{name} is both a preset and a model's folder here. Write {role}=./{name} for the folder, "
                f"or {role}={read_yaml(path)['id']} for the preset."
            )
        return path if is_builtin(path) else _beside(overrides.read_block(path, "model"), path.parent)
    if user_path(name).is_dir() or name.startswith((".", "~", "/")):
        return {"id": str(user_path(name))}
    name = name.removesuffix("/")
    if HUB_ID.fullmatch(name) or HUB_GGUF.fullmatch(name) or name.startswith("${"):
        preset = next((stem for stem, model in presets().items() if model["id"].lower() == name.lower()), None)
        return _reserved("model", preset or "") or {"id": name}
    if "," in name:
        raise UserError(f"{role}={name} gives several values. Add -m to sweep over them, or use opponent= or seats=.")
    raise UserError(
        f"unknown {role} {name}. {suggest(name, builtin_names('model'))} "
        "A Hugging Face id (owner/name), an existing folder, a GGUF file or OWNER/REPO:QUANT works too."
    )


def model_settings(role: str, name: str, config_dir: Path | None) -> Tree:
    choice = model_choice(role, name, config_dir)
    return overrides.read_block(choice, "model") if isinstance(choice, Path) else choice


class Option(NamedTuple):
    """What one of `GROUPS` chooses."""

    #: What Hydra's keys call it.
    name: str
    #: Its settings, escaped. Those of a study are laid over the ones that it builds on.
    settings: Tree
    #: The keys that each study of the user's own sets, from the first base on.
    stated: Sequence[set[str]] = ()
    #: The built-in studies among a study and its bases, from the first base on.
    builtins: Sequence[str] = ()


def choose(key: str, name: str, config_dir: Path | None) -> Option:
    """The option of any group but `study`."""
    if key == LAUNCHER:
        return Option(name, {})
    choice = model_choice(key, name, config_dir) if key in SEAT_KEYS else require(key, name, config_dir)
    if isinstance(choice, dict):
        settings = hydra_config.escaped(choice, key)
        return Option(hydra_config.hashed_name(Path(name).stem, settings), {key: settings})
    tree = hydra_config.escaped(overrides.set_keys({}, overrides.read_keys(choice, "" if key == "engine" else key)))
    if is_builtin(choice):
        return Option(choice.stem, tree)
    return Option(hydra_config.hashed_name(choice.stem, tree if key == "engine" else tree.get(key, {})), tree)


def choose_study(path: Path, folder: Path | None, chosen: dict[str, Option], builders: Sequence[Path] = ()) -> Option:
    """A study with its bases. What it chooses for a group not yet `chosen` is added. `folder` is the config dir."""
    if path.resolve() in builders:
        raise UserError(f"{path} builds on itself, through {builders[-1].name}. Remove one from `defaults`.")
    if _group_of(path) == "game":
        raise UserError(f"{path} is a game, and not a study. Write game={path.name}.")
    keys = overrides.read_keys(path)
    with naming(path):
        base_names, groups = _pop_choices(path, keys)
        study = _study_settings(path, keys, folder)
        base_paths = [_base(path, name, folder) for name in base_names]
        _refuse_borrowed_name(study, [base.stem for base in base_paths])
        for key in study.keys() & SEAT_KEYS:
            if key in chosen and study[key].keys() & {"id", "display_name", "revision"}:
                raise UserError(f"the {key} that is chosen elsewhere clashes with the `{key}:` block. Remove one.")
            if "id" in study[key] and key in groups:  # As on the command line, another model's name is never kept.
                study[key].setdefault("display_name", None)
        # An id chooses a preset, as `model=ID` would.
        groups |= {key: study[key]["id"] for key in SEAT_KEYS if "id" in study.get(key, ()) and key not in groups}
        options = {key: choose(key, str(name), folder) for key, name in groups.items() if key not in chosen}
    chosen |= options
    # Of two bases that choose a model, the later wins.
    bases = [choose_study(base, folder, chosen, (*builders, path.resolve())) for base in reversed(base_paths)][::-1]
    study = hydra_config.escaped(study if is_builtin(path) else {"study": path.stem} | study)
    settings = reduce(overrides.merged, [*(base.settings for base in bases), study])
    builtins = [name for base in bases for name in base.builtins]
    if is_builtin(path):
        return Option(path.stem, settings, builtins=[*builtins, path.stem])
    stated = {*keys, *study, *groups}
    name = hydra_config.hashed_name(path.stem, _as_released(study, stated, bases, options))
    return Option(name, settings, [*(keys for base in bases for keys in base.stated), stated], builtins)


def _base(study: Path, name: str, config_dir: Path | None) -> Path:
    """The study that an entry of `defaults` names. Hydra also spells the study 3 as /3, study/3 and /study/3."""
    name = re.sub(r"^/?study/", "", name)
    refuse_clash("study", name, study.parent, study)
    beside = None if _reserved("study", name.lstrip("/")) else find("study", str(study.parent / name), None)
    base = beside or find("study", name.lstrip("/"), config_dir) or require("study", name, config_dir)
    # A file screen.yaml may build on the built-in screen.
    namesake = _builtin("study", name.lstrip("/"))
    return namesake if namesake and base.resolve() == study.resolve() else base


def _as_released(study: Tree, stated: set[str], bases: list[Option], options: dict[str, Option]) -> Tree:
    """A study in the form whose hash is part of its name, and so of any folder that is named after the overrides."""
    defaults = [{f"override /{hydra_config.group_name(key)}": option.name} for key, option in options.items()]
    notes = {key: True for key in ("pairings", *ANALYSIS_KEYS, *SEAT_KEYS) if key in stated}
    if "game.players" in stated:
        notes["players"] = True
    if stated & {"game.players", "seats"}:
        notes.setdefault("pairings", False)
    return {"defaults": [*(base.name for base in bases), *defaults, "_self_"], **study, "_stated": notes}


def _pop_choices(path: Path, keys: Keys) -> tuple[list[str], dict[str, str]]:
    """Take from a study's keys the studies that it builds on, and what it chooses for each group."""
    named = [(key, keys.pop(key)) for key in (*GROUPS[1:], "game.name") if key in keys]
    entries = keys.pop("defaults", None) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        names = entry if isinstance(entry, dict) else {"study": entry}
        named += overrides.dotted({group.removeprefix("override").strip(" /"): name for group, name in names.items()})
    groups: dict[str, str] = {}
    for key, name in named:
        if key not in (*GROUPS, "game.name"):
            raise UserError(f"defaults names {key}. It may name: {', '.join(GROUPS)}, game.")
        if isinstance(name, list):
            raise UserError(f"it must name one {key.removesuffix('.name')}. Only each_game and seats list several.")
        if key != "study" and name is not None:
            choice = chosen_in(path, key, name)
            if groups.setdefault(key, choice) != choice:
                raise UserError(f"{key} is set twice, to {groups[key]} and to {name}. Remove one.")
    if "game.name" in groups:
        keys["game.name"] = groups.pop("game.name")
    return [str(name) for key, name in named if key == "study" and name != "_self_"], groups


def _study_settings(path: Path, keys: Keys, config_dir: Path | None) -> Tree:
    """A study's keys as nested settings, with the paths in them taken from its folder."""
    for key, value in keys.items():
        if not overrides.is_known(key):
            raise UserError(overrides.unknown_key(key))
        if key == "game.name":
            require("game", value, config_dir)
        if key in overrides.NAME_LISTS and isinstance(value, str):
            keys[key] = overrides.name_list(value)
    study = overrides.set_keys({}, keys)
    for key, group in {"seats": "model", "wordings": "wording", "each_game": "game"}.items():
        if isinstance(study.get(key), list):
            study[key] = [
                _beside(entry, path.parent) if isinstance(entry, dict) else chosen_in(path, group, entry)
                for entry in study[key]
            ]
    return study | {key: _beside(study[key], path.parent) for key in SEAT_KEYS if key in study}


def _refuse_borrowed_name(study: Tree, bases: list[str]) -> None:
    """Refuse a file that takes a built-in study's name, as in `study: 2`, without that study's design."""
    name = str(study.get("study"))
    if name not in builtin_names("study") or not _reserved("study", name) or name in bases:
        return
    missing = read_yaml(require("study", name, None)).keys() - study.keys() - {"defaults"}
    if missing:
        raise UserError(
            f"`study: {name}` only names the study, and does not set its `{max(missing)}`. "
            f'To build on it, write `defaults: ["{name}"]`. Otherwise choose another name.'
        )
