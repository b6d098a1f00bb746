"""Read a game file, with any game that it builds on, into its rules and its wordings."""

import copy
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config import choices
from pgg_local.config.fields import THOUSANDS
from pgg_local.config.files import read_yaml
from pgg_local.config.game import PUBLIC_GOODS, FileGameSettings, PublicGoodsSettings
from pgg_local.config.overrides import KEYS, YES_OR_NO, unknown_key
from pgg_local.config.parts import common_texts
from pgg_local.config.validation import validate
from pgg_local.config.wording import StageParts, Wording
from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import GameDefinition, flattened
from pgg_local.game.rules import nested

Block = dict[str, Any]
# A game's rules and its wordings before they are validated, its `untold_rules` and its `base_parameters`.
_Content = tuple[Block, Block, dict[str, str], Block]
# What shows that the value of a key is meant as a formula, and is no mistyped number.
_FORMULA = re.compile(r"[*/(]|\s[+-]\s|\b(rounds?|seat|role|players)\b")
_KEYS = FileGameSettings.model_fields.keys()


class GameFile(NamedTuple):
    """A game as its file gives it. The first wording is the default."""

    definition: GameDefinition
    wordings: dict[str, Wording]
    #: These two are as in `FileGameSettings`.
    untold_rules: dict[str, str]
    base_parameters: Block


def read_game(path: Path, config_dir: Path | None = None) -> GameFile:
    return _read_once(path, None) if choices.is_builtin(path) else _read_game(path, config_dir)


def _read_game(path: Path, config_dir: Path | None) -> GameFile:
    rules, wordings, untold, original = _read(path, config_dir, ())
    definition = _definition(path, rules)
    if not wordings or not all("system" in texts for texts in wordings.values()):
        raise UserError(f"{path} has no text for its players. Add `system`, and a `question` to each stage that asks.")
    checked = {
        name: _wording(_merged(common_texts(), texts), definition, f"{path}: wording {name}")
        for name, texts in wordings.items()
    }
    return GameFile(definition, checked, untold, dict(flattened(original)))


_read_once = cache(_read_game)


def _definition(path: Path, rules: Block) -> GameDefinition:
    rules |= {key: _typed(f"{path}: {key}", rules[key]) for key in rules.keys() & {"players", "rounds", "parameters"}}
    if isinstance(rules.get("stages"), dict):
        rules.setdefault("round", list(rules["stages"]))
    definition = validate(GameDefinition, rules, path)
    taken = definition.parameters.keys() & _KEYS
    if taken:
        raise UserError(f"{path}: parameters.{min(taken)}: the name {min(taken)} is taken. Choose another.")
    return definition


def _wording(texts: Block, game: GameDefinition, where: str) -> Wording:
    wording = validate(Wording, texts, where)
    for stage in wording.stages:
        if stage not in game.stages:
            raise UserError(f"{where}: stages.{stage}: the game has no such stage. {suggest(stage, game.stages)}")
    if (wording.question or wording.result) and "contribute" not in game.stages:
        raise UserError(f"{where}: a question or result belongs to a stage. Write it under stages.{game.round[0]}.")
    return wording


def read_wording(path: Path, game: GameDefinition, first: Wording) -> Wording:
    """A user's wording file for a game, which takes the parts that it lacks from the game's `first` wording."""
    return _wording(_reworded(first.model_dump(), read_yaml(path)), game, str(path))


def keys_of(game: GameDefinition) -> Block:
    """The `game.*` keys that a file gives values to."""
    return copy.deepcopy({"rounds": game.rounds, "players": game.players, "stages": game.round, **game.parameters})


@cache
def public_goods_keys() -> Block:
    """`keys_of` the public goods game, without the time that it takes to read its wordings."""
    path = choices.require("game", PUBLIC_GOODS, None)
    rules = {key: value for key, value in read_yaml(path).items() if key != "wordings"}
    return {"name": PUBLIC_GOODS} | keys_of(_definition(path, rules))


def game_settings(keys: Block, config_dir: Path | None) -> tuple[Block, dict[str, Wording] | None]:
    """What `Config.game` is made from, for composed or stored `game.*` keys. With it, the wordings of a file read."""
    if "definition" in keys:
        return _with_parameters(keys, GameDefinition.model_validate(keys["definition"])), None
    keys = dict(keys)
    path = choices.require("game", str(keys.pop("name", PUBLIC_GOODS)), config_dir)
    if choices.is_builtin(path) and path.stem == PUBLIC_GOODS and _has_released_form(keys):
        return keys, None
    game = read_game(path, config_dir)
    keys = keys_of(game.definition) | keys | {"name": path.stem, "file": str(path), "untold_rules": game.untold_rules}
    return _with_parameters(keys | {"base_parameters": game.base_parameters}, game.definition), game.wordings


def _has_released_form(keys: Block) -> bool:
    """Whether the keys of a public goods game are those of `PublicGoodsSettings`, whose limits hold in any case."""
    if any(isinstance(value, list) or _FORMULA.search(str(value)) for value in _parameters(keys).values()):
        plain = {"rounds": 1, "players": 2, "endowment": 1, "multiplier": 1, "stages": keys.get("stages", "contribute")}
        validate(PublicGoodsSettings, plain, block="game")
        return False
    if not keys.get("population") and "believe" not in _listed(keys.get("stages")):
        return True
    game = validate(PublicGoodsSettings, keys, block="game")
    return not game.population and "believe" not in game.stages


def _parameters(keys: Block) -> Block:
    """The parameters among `game.*` keys, by their dotted names."""
    return dict(flattened({key: value for key, value in keys.items() if key not in _KEYS}))


def _with_parameters(keys: Block, game: GameDefinition) -> Block:
    """`keys` with the game's definition and every parameter read, and any other key refused."""
    usual, given = game.flat_parameters(), _parameters(keys)
    unknown = min(given.keys() - usual.keys(), default=None)
    if unknown:
        common = ("rounds", "stop_after", "players", "population", "stages", "end_chance", "tell_rounds")
        near = suggest(f"game.{unknown}", [f"game.{known}" for known in (*usual, *common)])
        message = f"unknown key game.{unknown}: the game {keys['name']} has no such parameter. {near}"
        raise UserError(unknown_key(f"game.{unknown}") if unknown in KEYS else message)
    values = usual | {name: _parameter(name, value, usual) for name, value in given.items() if value is not None}
    return {key: keys[key] for key in keys.keys() & _KEYS} | {"definition": game} | nested(values)


def _parameter(name: str, given: Any, usual: Block) -> Any:
    """A key's value. It is no word where the file has a number or a truth value, since any word would count as true."""
    value = _typed(f"game.{name}", given)
    kind = {bool: "true or false", int: "a number", float: "a number"}.get(type(usual[name]))
    if kind == "true or false" and isinstance(value, str):
        value = YES_OR_NO.get(value.lower(), value)
    for entry in value if isinstance(value, list) else [value]:
        is_word = isinstance(entry, str) and entry.isidentifier() and entry not in usual and not _FORMULA.search(entry)
        if kind and (is_word or (isinstance(entry, bool) and kind == "a number")):
            raise UserError(f"game.{name}={entry}: it must be {kind}, a formula, or a list with one for each seat.")
    return value


def _typed(where: str, value: Any) -> Any:
    """A parameter as it was typed, with its numbers and truth values read. Any other text is a word or a formula."""
    if isinstance(value, dict):
        return {name: _typed(f"{where}.{name}", inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_typed(where, inner) for inner in value]
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    text = value.strip()
    if THOUSANDS.fullmatch(text) or re.fullmatch(r"-?\d+,\d+", text):
        raise UserError(f"{where} is {text}, which is ambiguous. Write thousands as in 1000, and decimals as in 1.5.")
    if re.fullmatch(r"[+-]?(\d{1,30}|\d{0,30}\.\d+)", text):
        return _typed(where, float(text)) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _read(path: Path, config_dir: Path | None, heirs: tuple[Path, ...]) -> _Content:
    """A file's content, with that of its base. `heirs` are the files that build on it."""

    def beside(group: str, name: str) -> Path:
        return choices.require(group, choices.chosen_in(path, group, name), config_dir)

    if path.resolve() in heirs:
        raise UserError(f"{path} builds on itself, through `defaults`. Remove that.")
    content = read_yaml(path)
    bases = [name for name in _listed(content.pop("defaults", None)) if name != "_self_"]
    if len(bases) > 1 or not all(isinstance(name, str) for name in bases):
        raise UserError(f"{path}: defaults must name one game, as in `defaults: [public_goods]`.")
    own = content.pop("wordings", None) or {}
    if isinstance(own, list):
        own = {name: read_yaml(beside("wording", name)) for name in map(str, own)}
    if not isinstance(own, dict) or not all(isinstance(texts, dict) for texts in own.values()):
        raise UserError(f"{path}: wordings must have a block of texts under each name, as in conf/game/trust.yaml.")
    texts = _take_texts(content)
    own = {Path(name).stem: own[name] for name in own}
    if "system" in texts:  # The wording at the file's top level.
        own = {"default": {}} | own
    if not bases:
        return _built_on(({}, {}, {}, content.get("parameters") or {}), path, content, texts, own)
    base = _read(beside("game", bases[0]), config_dir, (*heirs, path.resolve()))
    _refuse_idle_nulls(path, base[0], content)
    return _built_on(base, path, content, texts, own)


def _built_on(base: _Content, path: Path, content: Block, texts: Block, own: Block) -> _Content:
    """A file's rules, texts and `own` wordings, laid over those of the game that it builds on."""
    rules, inherited, untold, original = base
    added = texts.get("stages", {}).keys() - set(rules.get("stages") or ())
    if added and "round" in rules and "round" not in content:
        raise UserError(f"{path} adds the stage {min(added)}. Say where it is played, with a list under `round`.")
    # A file with wordings of its own keeps no others of its base, which would tell other rules.
    first: Block = next(iter(inherited.values()), {})
    wordings = {
        name: _reworded(inherited.get(name, first), _merged(texts, own.get(name, {}))) for name in own or inherited
    }
    changed = _changed_rule(rules, content, texts)
    if changed:
        untold = dict.fromkeys(inherited, changed)
    for wording in wordings.values():
        if changed and any(wording.get("reminder") == base.get("reminder") for base in inherited.values()):
            wording.pop("reminder", None)  # It repeats the base's rules.
    told_by = {str(inherited[name].get("system")): key for name, key in untold.items()}
    systems = {name: str(wording.get("system")) for name, wording in wordings.items()}
    untold = {name: told_by[text] for name, text in systems.items() if text in told_by}
    return _merged(rules, content), wordings, untold, original


def _refuse_idle_nulls(path: Path, base: Block, changes: Block) -> None:
    """Refuse a null that removes nothing, since it is a misspelt key of `base`."""
    known = [key for key, _ in flattened(base)]
    for key, value in flattened(changes):
        if value is None and not any(f"{old}.".startswith(f"{key}.") for old in known):
            raise UserError(f"{path}: {key} is null, and its base has no such key to remove. {suggest(key, known)}")


def _take_texts(content: Block) -> Block:
    """Move the templates out of a game file's content, which is left with the rules."""
    texts = {key: content.pop(key) for key in ("system", "labels", *common_texts()) if key in content}
    stages = content.get("stages")
    for name, stage in stages.items() if isinstance(stages, dict) else ():
        if isinstance(stage, dict):
            texts.setdefault("stages", {})[name] = {
                key: stage.pop(key) for key in StageParts.model_fields if key in stage
            }
    return texts


def _changed_rule(base: Block, changes: Block, texts: Block) -> str | None:
    """The first key at which a file changes the rules of its base, outside a stage that brings its own `rules` text."""
    if "round" in changes and any(stage not in _listed(changes["round"]) for stage in _listed(base.get("round"))):
        return "round"
    before = dict(flattened(base))
    told = tuple(f"stages.{name}." for name, parts in texts.get("stages", {}).items() if parts.get("rules"))
    for key, value in flattened({part: changes[part] for part in changes if part in ("stages", "state", "ends")}):
        is_rule = key in before or key == "ends" or key.endswith((".who", ".pay"))
        if is_rule and before.get(key) != value and not key.startswith(told):
            return key
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _reworded(base: Block, changes: Block) -> Any:
    """A wording with other parts. A new `system` drops the `variant` that would stand in its place."""
    return _merged(base | {"variant": None} if "system" in changes else base, changes)


def _merged(base: Any, changes: Any) -> Any:
    """`base` with `changes`, in which null removes a key. A new key goes before the old one that follows it there."""
    if not isinstance(changes, dict):
        return changes
    base = base if isinstance(base, dict) else {}
    order, new = list(base), list[str]()
    for key in changes:
        if key in base:
            order[order.index(key) : order.index(key)] = new
            new = []
        else:
            new.append(key)
    values = base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return {key: values[key] for key in (*order, *new) if values[key] is not None}
