"""The keys that there are, and their values as given on a command line, in a file or from Python.

Hydra's grammar reads numbers, lists, dicts and sweeps. Text is taken as typed, because that grammar rejects or
rewrites paths and names with spaces, accents, `~`, `%` or `$` unless they are quoted.
"""

import copy
import difflib
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from pgg_local.config.fields import THOUSANDS, Settings, Text
from pgg_local.config.files import Unquoted, builtin_names, naming, own_files, read_yaml
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.model import Steering
from pgg_local.config.schema import SEAT_KEYS, Config, Model
from pgg_local.errors import UserError

#: Nested settings.
Tree = dict[str, Any]
#: Dotted keys with their values. A key that is to be removed starts with `~`.
Keys = dict[str, Any]
#: Dotted keys, each with the values to sweep over. In a single run each has one.
Sweep = dict[str, list[Any]]

LAUNCHER = "hydra/launcher"
#: The keys that choose a file of settings, which Hydra calls config groups.
GROUPS = ("study", "model", "opponent", "engine", "slurm", LAUNCHER)
#: Every key that names files, with their folder in conf/.
FOLDERS = {key: key for key in ("study", "model", "engine", "slurm", "game")}
FOLDERS |= {"opponent": "model", "wordings": "wording", "each_game": "game", "game.name": "game"}
NAME_LISTS = ("conditions", "pairings", "wordings", "seats", "game.stages", "each_game")
#: The block that holds the keys `seats.N.KEY`, since `seats` itself is a list.
SEAT_SETTINGS = "seat_settings"
HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
MAX_SWEEP = 1000
YES_OR_NO = {"yes": True, "on": True, "no": False, "off": False}
# The starts of the keys whose last part the user chooses.
_OPEN_ENDED = ["labels.", "game.", "hydra.launcher.", "hydra.job.config.override_dirname."]
_OPEN_ENDED += [f"{seat}.{block}." for seat in SEAT_KEYS for block in ("engine_args", "template_args", "rules")]
_OF_ANY_GAME = re.compile(
    r"game\.(name|rounds|stop_after|players|population|stages|end_chance|tell_rounds|variant_wording)"
)
_NO_KEY = re.compile(r"game\.(definition|file|untold_rules|base_parameters)(\..*)?|seats\.(\d+|all)")
_WORD = re.compile(r"[\w.+-]+", re.ASCII)


def _key_types(key: str, kind: Any) -> dict[str, Any]:
    """`key` with its type, and if it is a block, all keys below it with theirs."""
    kinds = {key: kind}
    block = Steering if kind == Steering | None else kind
    if isinstance(block, type) and issubclass(block, Settings):
        for name, field in block.model_fields.items():
            kinds |= _key_types(f"{key}.{name}", field.annotation)
    return kinds


KEYS = _key_types("model", Model) | _key_types("opponent", Model)
for _name, _field in Config.model_fields.items():
    if _name not in ("templates", "wording_files", "sampler"):
        KEYS |= _key_types(_name, _field.annotation)
KEYS |= _key_types("game", PublicGoodsSettings) | {"game.name": str, "each_game": list[str]}
_TEXT_KEYS = {*GROUPS, *HYDRA_FOLDERS} | {key for key in KEYS if KEYS[key] in (str, str | None, Text | None)}


def as_model_key(key: str) -> str:
    """`model.dtype` for `seats.2.dtype`, and any other key as it is."""
    return re.sub(r"^seats\.(\d+|all)(?=\.|$)", "model", key)


def is_known(key: str) -> bool:
    if _NO_KEY.fullmatch(key):
        return False
    key = as_model_key(key)
    return key in KEYS or key in _TEXT_KEYS or key.startswith(("hydra.job.name", *_OPEN_ENDED))


def is_text(key: str) -> bool:
    key = as_model_key(key)
    return key in _TEXT_KEYS or key.startswith(("labels.", "model.rules.", "opponent.rules."))


def _is_parameter(key: str) -> bool:
    """Whether `key` is one that a game's file defines, so that only that file can tell whether it exists."""
    return key.startswith("game.") and not _OF_ANY_GAME.fullmatch(key)


def _is_text_list(key: str) -> bool:
    return key in (*NAME_LISTS, "contrasts") or KEYS.get(key) == list[str]


def unknown_key(key: str) -> str:
    """Say that `key` is unknown, and offer the near miss, which may be in another section."""
    if key.startswith(("hydra.", "hydra/")):
        return f"{key} has no effect here. Use {', '.join(HYDRA_FOLDERS)}, hydra/launcher or hydra.launcher.KEY."
    by_last_part = {known.rpartition(".")[2]: known for known in sorted(KEYS, key=len, reverse=True)}
    near = [by_last_part[part] for part in difflib.get_close_matches(key.lower().split(".")[-1], by_last_part, 1, 0.7)]
    near += difflib.get_close_matches(key.lower(), KEYS, 1, 0.7)
    if not near:
        return f"unknown key {key}. --help lists the main keys, and docs/reference.md has the rest."
    meant = near[0].replace("model.", "opponent.", 1) if key.startswith("opponent.") else near[0]
    return f"unknown key {key}. Did you mean {meant}?"


def key_parts(key: str) -> list[str]:
    """The path of a dotted key. A condition's name, as in `labels.gpt-4.1`, may hold dots of its own."""
    if key.startswith("seats."):
        return [SEAT_SETTINGS, *key.split(".")[1:]]
    return key.split(".", 1 if key.startswith("labels.") else -1)


def merged(old: Any, new: Any) -> Any:
    """`old` with a copy of `new` laid over it. Blocks are merged at every depth, and any other value is replaced."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: merged(old.get(name), setting) for name, setting in new.items()}
    return copy.deepcopy(new)


def set_keys(tree: Tree, keys: Keys) -> Tree:
    """Merge the values of dotted keys into nested settings, which are returned."""
    for key, new in keys.items():
        *parents, leaf = key_parts(key)
        block = tree
        for parent in parents:
            block[parent] = {} if block.get(parent) is None else block[parent]
            block = block[parent]
            if not isinstance(block, dict):
                raise UserError(f"cannot set {key}, because {parent} is not a block of settings. Set {parent} whole.")
        old = block.get(leaf)
        if old and isinstance(old, dict) and not isinstance(new, dict | None):
            raise UserError(f"{key} is set both as a value and as a block of settings. Remove one.")
        block[leaf] = merged(old, new)
    return tree


def dotted(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys and values of the nested settings that stand under `key`. `game` is written as `game.name`."""
    start = f"{as_model_key(key)}."
    if isinstance(node, Mapping) and (
        not key or key.startswith("hydra") or any(known.startswith(start) for known in (*KEYS, *_OPEN_ENDED))
    ):
        for name, child in node.items():
            yield from dotted(child, f"{key}.{name}" if key else str(name).replace("model@opponent", "opponent"))
    else:
        yield "game.name" if key == "game" else key, node


def map_text(node: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """Nested settings with each string replaced by `change(its dotted key, the string)`."""
    if isinstance(node, dict):
        return {name: map_text(child, change, f"{key}.{name}".lstrip(".")) for name, child in node.items()}
    if isinstance(node, list):
        return [map_text(child, change, key) for child in node]
    return change(key, node) if isinstance(node, str) else node


def from_arguments(arguments: Sequence[str], config_dir: Path | None, multirun: bool) -> Sweep:
    """What the `key=value` arguments of a command line ask for. The last of a repeated key wins."""
    sweep = {}
    for key, text in dict(map(_key_and_text, arguments)).items():
        if key.startswith("~"):
            sweep[key] = [_value(key[1:], text) if text else None]
        else:
            parts = _swept_texts(key, text, config_dir) if multirun else [text]
            sweep[key] = [_value(*_key_and_text(f"{key}={part}")) for part in parts]
    return sweep


def parse(arguments: Sequence[str]) -> Keys:
    """Dotted keys and their values, for a command that starts from a run folder."""
    sweep = from_arguments(arguments, None, multirun=False)
    for key in sweep:
        if key.startswith(("~", "hydra")):
            raise UserError(f"{key} has no effect on a stored run. Leave it out, or write KEY=null to clear a key.")
    return dict(dotted({key: value for key, (value,) in sweep.items()}))


def _known_key(typed: str) -> str:
    """A key without Hydra's `+` or `++`, which make no difference here."""
    key = typed.strip().lstrip("+").replace("model@opponent", "opponent")
    if not is_known(key.removeprefix("~")):
        raise UserError(unknown_key(key.removeprefix("~")))
    return key


def _key_and_text(argument: str) -> tuple[str, str]:
    """An argument's key and the text of its value. A key that is to be removed keeps its `~`, and needs no value."""
    typed, equals, text = argument.partition("=")
    if not typed.strip("+ ") or not (equals or typed.lstrip().startswith("~")):
        raise UserError(f"cannot read {argument!r}. Write settings as key=value, and quote values that hold spaces.")
    key = _known_key(typed)
    if equals and not text.strip():
        raise UserError(f"{key}= has no value. Give one, or leave the key out.")
    if re.search("[\udc80-\udcff]", argument) and key not in (*GROUPS, *HYDRA_FOLDERS, "out", "game"):
        raise UserError(f"the value of {key} is not UTF-8. Set PYTHONUTF8=1, or use a UTF-8 locale.")
    return key, text


def _swept_texts(key: str, text: str, config_dir: Path | None) -> list[str]:
    """The text of each value that `key=text` gives the key in a sweep."""
    is_one_list = key in ("seats", "game.stages", "each_game") and "[" not in text
    if key == "out" or key.startswith(("slurm.", "hydra")) or is_one_list:
        return [text]
    try:
        if text.startswith("glob(") and key in FOLDERS:
            names = [*builtin_names(FOLDERS[key]), *sorted(own_files(FOLDERS[key], config_dir))]
            return list(_parsed_by_hydra(key, text).value().filter(names))
        if re.match(r"(range|choice|sort|shuffle)\(", text):
            return list(itertools.islice(_parsed_by_hydra(key, text).sweep_string_iterator(), MAX_SWEEP + 1))
    except (HydraException, ValueError, TypeError, ArithmeticError):
        raise UserError(f"cannot sweep over {key}={text}. Write it like 1,2,3 or range(1,4) or glob(a*).") from None
    return _split(text)


def _value(key: str, text: str) -> Any:
    """What `key=text` sets the key to."""
    if text.startswith("glob(") and key in FOLDERS:
        raise UserError(f"{key}={text} gives several values. Add -m to sweep over them.")
    if key in NAME_LISTS:
        return name_list(text)
    if KEYS.get(key) == list[str]:  # Lines of shell, in which a comma is just a comma.
        return name_list(text) if re.fullmatch(r"\[(?! ).*\]", text, re.DOTALL) else [_unquote(text)]
    is_game_name = key == "game" and not text.lstrip().startswith("{")
    if is_text(key) or is_game_name or key.endswith(("thinking_open", "thinking_close")):
        return None if text == "null" else _text_value(key, text)
    return _parameter_value(key, text.strip()) if _is_parameter(key) else _other_value(key, text)


def _text_value(key: str, text: str) -> str:
    if key.endswith(("thinking_open", "thinking_close", "answer_open")):  # A line break is hard to type.
        return _unquote(text).replace("\\n", "\n")
    is_expression = key.endswith("rule") or ".rules." in key  # Its quotes are its own.
    return text.strip() if is_expression else _unquote(text)


def _parameter_value(key: str, text: str) -> Any:
    """A parameter of a game, or a list of them by seat. A formula stays text, which Hydra's grammar could not read."""
    if re.fullmatch(r"\[[^][]*\]", text):
        return [_parameter_value(key, part.strip()) for part in _split(text[1:-1]) if part.strip()]
    is_word = text.lower() in YES_OR_NO and key not in KEYS
    is_hydras = text.startswith(("{", "${", "int(", "float(", "bool(", "str("))
    is_formula = not _WORD.fullmatch(text) and len(_split(text)) == 1 and not is_hydras
    return _unquote(text) if is_word or is_formula else _other_value(key, text)


def _other_value(key: str, text: str) -> Any:
    """A number, a truth value, a list or a block."""
    stripped = text.strip()
    if text.lower() in YES_OR_NO:
        return YES_OR_NO[text.lower()]
    if as_model_key(key) in KEYS and THOUSANDS.fullmatch(stripped):
        return stripped  # For the schema, which knows whether the key is a whole number.
    # Hydra would turn a name or a label such as 3.10 into a number.
    is_one_value = len(_split(text)) == 1
    if key == "contrasts" and is_one_value and re.fullmatch(r"\[\s*\[.*\]\s*\]", stripped):
        return [name_list(pair) for pair in _split(stripped[1:-1])]
    if key in ("labels", "game") and is_one_value and re.fullmatch(r"\{.*:.*\}", stripped):
        items = [item.partition(":") for item in _split(stripped[1:-1])]
        return {_unquote(name): _value(f"{key}.{_unquote(name)}", inner.strip()) for name, _, inner in items}
    parsed = _parsed_by_hydra(key, text)
    if not parsed.is_sweep_override():
        return parsed.value()
    if key == "contrasts" or key.endswith(".gpus"):
        example = f"[[{text}]]" if key == "contrasts" and "[" not in text else f"[{text}]"
        raise UserError(f"{key}={text} needs brackets, as in {key}={example}. Or add -m to sweep.")
    hint = "Write decimals with a point and thousands with no comma, or add" if text[0].isdigit() else "Add"
    raise UserError(f"{key}={text} gives several values. {hint} -m to sweep over them.")


@lru_cache(maxsize=1024)
def _parsed_by_hydra(key: str, text: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"value={text}")
    except HydraException:
        raise UserError(f"cannot read {key}={text}. Check its brackets and quotes.") from None


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if re.fullmatch("'[^']*'|\"[^\"]*\"", text) else text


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


def read_keys(path: Path, block: str = "") -> Keys:
    """The dotted keys that a file sets, with their values. `block` is the key under which the whole file stands."""
    keys: Keys = {}
    for key, saved in dotted(read_yaml(path), block):
        if key in keys:
            raise UserError(f"{path}: {key} is set twice, as a dotted key and in a block. Remove one.")
        with naming(path):
            keys[key] = _saved_value(key, saved)
    return keys


def read_block(path: Path, block: str = "") -> Tree:
    """The nested settings of a file, which may hold only one `block`, such as a model."""
    tree = set_keys({}, read_keys(path, block))
    return tree.get(block, {}) if block else tree


def _saved_value(key: str, saved: Any) -> Any:
    """A value from a file, in which a word without quotes means what it would on the command line."""
    if isinstance(saved, dict) and key == "seats":  # A seat that is written out, as a model file would be.
        keys = {name: _saved_value(name, child) for name, child in dotted(saved, "model")}
        return set_keys({}, keys).get("model", {})
    if isinstance(saved, dict):
        return {name: _saved_value(key, child) for name, child in saved.items()}
    if isinstance(saved, list):
        return [_saved_value(key, child) for child in saved]
    if not isinstance(saved, Unquoted):
        return saved
    if key == "defaults" or is_text(key) or _is_text_list(key) or not _WORD.fullmatch(saved):
        return str(saved)
    return _value(key, str(saved))


def from_python(given: object, multirun: bool) -> Sweep:
    """What a Python caller asks for, with the words of a command line or with a dict."""
    if isinstance(given, Mapping):
        keys = {_known_key(key): _plain(value) for key, value in dotted(given)}
        return {key: _python_values(key, value, multirun) for key, value in keys.items()}
    if isinstance(given, str):
        given = shlex.split(given)
    words = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(word, str) for word in words):
        raise UserError(f"run takes a dict or a list of keys, as in ['study=3', 'games=5'], not {given!r:.80}.")
    return from_arguments(list(map(str, words)), None, multirun)


def _plain(value: Any) -> Any:
    """A value in the types that a file could hold, from a path, a tuple, a range or one of NumPy's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(child) for name, child in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if not isinstance(value, str | int | float | os.PathLike | None):
        raise UserError(f"{value!r:.60} cannot be the value of a key. Give text, a number, a list or a dict.")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else value


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _python_values(key: str, given: Any, multirun: bool) -> list[Any]:
    """The values of a key in a dict. A list that is nested deeper than the key's own type is a sweep."""
    usual_depth = 2 if key == "contrasts" else int(_is_text_list(key) or key.endswith(".gpus"))
    # Outside a sweep, a list for a game's parameter has a value for each seat.
    is_swept = _depth(given) > usual_depth and (multirun or (as_model_key(key) in KEYS and not _is_parameter(key)))
    if is_swept and not multirun:
        raise UserError(f"{key} has several values. Use pgg_local.sweep to play each.")
    values = given if is_swept else [given]
    if is_text(key):
        return [None if value is None else str(value) for value in values]
    return [_value(key, value) if isinstance(value, str) else value for value in values]
