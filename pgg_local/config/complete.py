"""From merged or stored settings to a `Config` that can be played, with its seats filled and its wordings read."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from pgg_local.config import choices, game_file, overrides, parts, seats
from pgg_local.config.files import builtin_names, bundled, read_yaml, user_path
from pgg_local.config.game import PUBLIC_GOODS, FileGameSettings
from pgg_local.config.model import RULE_KEYS
from pgg_local.config.overrides import Keys, Tree
from pgg_local.config.schema import SEAT_KEYS, Config
from pgg_local.config.validation import validate
from pgg_local.config.wording import Wording, code_in
from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import names_read, words_compared

MAX_DECISIONS = 100_000_000


@cache
def default_settings() -> Tree:
    """conf/config.yaml, which must not be changed in place."""
    return overrides.read_block(bundled("conf") / "config.yaml")


def complete(tree: Tree, config_dir: Path | None, typed: Keys, is_stored: bool = False) -> Config:
    """The config for nested settings. `typed` holds the values that were given on the command line."""
    tree["game"], of_game = game_file.game_settings(tree["game"], config_dir)
    tree["seats"] = seats.pop_seats(tree, config_dir, seats.changed_stored if is_stored else seats.changed)
    labels = list(tree["labels"]) if isinstance(tree.get("labels"), dict) else []
    for key in tree.keys() & {"conditions", "contrasts"}:
        tree[key] = overrides.map_text(tree[key], lambda _, name: choices.match(name, labels) or name)
    if isinstance(tree.get("wordings"), list):
        _read_wordings(tree, of_game, config_dir)
    if labels and isinstance(tree.get("conditions"), list):
        for condition in map(str, tree["conditions"]):  # It needs no entry in `labels` if every wording has one.
            texts = [wording.labels.get(condition) for wording in tree.get("templates", {}).values()]
            if texts and all(texts):
                tree["labels"].setdefault(condition, texts[0])
    # A path need not be UTF-8, and Pydantic takes no other text.
    out = str(user_path(tree.pop("out"))) if isinstance(tree.get("out"), str) else None
    config = validate(Config, tree)
    _check_design(config)
    _check_seats(config)
    templates = {name: parts.in_use(config, name, wording) for name, wording in config.templates.items()}
    orders = config.exact_games or 1  # An exact run plays each order of the words equally often.
    games = orders * math.ceil(config.games / orders)
    config = config.model_copy(update={"templates": templates, "games": games, "out": out})
    for name in config.labels:
        if f"labels.{name}" in typed and (reason := idle_label(config, name)):
            raise UserError(reason)
    if isinstance(config.game, FileGameSettings):
        _refuse_unread_additions(config, config.game)
        _refuse_idle_parameters(config, config.game)
    return config


def _read_wordings(tree: Tree, of_game: dict[str, Wording] | None, config_dir: Path | None) -> None:
    """Replace each entry of `wordings` by its name, and put its text in `templates`.

    `of_game` has the wordings of the game's file, if that was read.
    """
    game, is_file_game = tree["game"].get("name", PUBLIC_GOODS), "definition" in tree["game"]
    files = (of_game or {}) | tree.get("wording_files", {})
    known = files | {name: Wording.model_validate(texts) for name, texts in tree.get("templates", {}).items()}
    entries = list(map(str, tree["wordings"]))
    if entries == ["all"]:
        entries = list(known if is_file_game else builtin_names("wording"))
    tree.update(wordings=[], templates={})
    for entry in entries:
        name = choices.match(entry, list(known)) if is_file_game or entry in known else None
        if name:
            wording = known[name]
        else:
            path = choices.find("wording", entry, config_dir)
            if game != PUBLIC_GOODS and (not path or choices.is_builtin(path)):
                raise UserError(f"the game {game} has no wording {entry}. {suggest(entry, known)}")
            path = choices.require("wording", entry, config_dir)
            name = path.stem
            if game == PUBLIC_GOODS:
                wording = validate(Wording, read_yaml(path), path)
            else:
                wording = game_file.read_wording(path, tree["game"]["definition"], next(iter(known.values())))
            if is_file_game or wording != parts.builtin_wording(name):
                files[name] = wording
        if name in ("all", "all_played"):
            raise UserError(f"`{name}` is what the tables call the mean over wordings. Rename the wording {entry}.")
        tree["wordings"].append(name)
        tree["templates"][name] = wording
    tree["wording_files"] = {name: files[name] for name in files if is_file_game or name in tree["wordings"]}


def _check_design(config: Config) -> None:
    """Check what only a config that is about to be played must meet. A stored one opens without."""
    cells = len(config.conditions) * len(config.pairings) * len(config.wordings)
    decisions = cells * config.games * config.game.played_rounds * config.game.seat_count
    if decisions > MAX_DECISIONS:
        raise UserError(f"that is {decisions:,} decisions, over the limit of {MAX_DECISIONS:,} a run. Lower games.")
    if 0 < config.temperature < 0.01:  # vLLM would raise it to 0.01, with only a line in its log.
        raise UserError(f"temperature={config.temperature:g} is too near 0 to sample at. Use 0, or 0.01 or more.")
    if config.reasoning_tokens and not config.reasoning:
        raise UserError("reasoning_tokens has no effect without reasoning. Add reasoning=true, or leave it out.")
    if config.precision and len(config.conditions) < 2:
        raise UserError("precision is that of a difference between conditions. Add a second one, or leave it out.")
    for name, wording in config.templates.items():
        if config.reminder and not wording.reminder:
            raise UserError(f"wording {name} has no reminder. Add `reminder:` to it, or set reminder=false.")
    tested = [" and ".join(sorted(pair)) for pair in config.contrasts or []]
    for pair in tested:
        if tested.count(pair) > 1:
            raise UserError(f"contrasts compares {pair} twice, which Holm would count as two tests. List each once.")


def _check_seats(config: Config) -> None:
    for seat, model in config.distinct_seats.items():
        role = config.seat_key(seat)
        if model.strategy not in (None, model.id):
            raise UserError(f"a script would play under the name of {model.id}. Write {role}={model.strategy} for it.")
        if (model.rule or model.rules) and (model.is_local or choices.HUB_ID.fullmatch(model.id)):
            raise UserError(f"a rule would play under the name of {model.id}. Give it an id of its own, with no slash.")
        if model.scripted and model.url:
            raise UserError(f"{model.id} is scripted and needs no server. Leave out {role}.url.")
        if any(other.name == model.name and other.id != model.id for other in config.seats[:seat]):
            raise UserError(f"two different models are called {model.name}. Change {role}.display_name.")
    # The engine must play some seat. GGUF models play with llama.cpp, whatever the others play with.
    models = [model for model in config.seats if not model.scripted]
    if models and config.engine == "llamacpp" and not any(model.gguf for model in models):
        raise UserError(f"engine=llamacpp plays GGUF models, and {models[0].id} is none. Give one, or no engine.")
    if models and config.engine in ("vllm", "transformers") and all(model.gguf for model in models):
        raise UserError(f"{models[0].id} is a GGUF model, which engine={config.engine} cannot play. Leave engine out.")


def idle_label(config: Config, name: str) -> str | None:
    """Why `labels.NAME` has no effect, if it has none."""
    if name not in config.conditions:
        near = suggest(name, config.conditions)
        return f"labels.{name} has no effect, since it is not in conditions. {near} Or add it to conditions."
    if all(name in wording.labels for wording in config.templates.values()):
        return f"labels.{name} has no effect, since the wording has its own. Change it there."
    return None


def _code(config: Config, wordings: Iterable[Wording], labels: Iterable[str]) -> str:
    """The code in some wordings and labels, and the rules of the scripted players."""
    texts = [text for wording in wordings for text in wording.texts().values()]
    rules = [model.model_dump_json(include={"rules", *RULE_KEYS.values()}) for model in config.seats if model.scripted]
    return " ".join([*map(code_in, texts), *map(code_in, labels), *rules])


def _refuse_unread_additions(config: Config, game: FileGameSettings) -> None:
    """Refuse a parameter that a file adds to its base, if no stage or text could read it. It is a misspelt one."""
    base, definition = game.base_parameters, game.definition
    if base is None or definition.flat_parameters().keys() <= base.keys():
        return
    code = _code(config, config.wording_files.values(), config.labels.values())
    read = names_read(definition) | set(re.findall(r"[\w.]+", code))
    read.update(name for stage in definition.stages.values() for name in (*stage.show, *stage.tell, *stage.reveal))
    new_names = definition.with_sources(read).difference(base)
    for name in sorted(definition.flat_parameters().keys() - base.keys()):
        # `other.cost` would read a new parameter `cost`, but the base's `punish.cost` would not.
        if not any(f".{name}." in f".{other}." or name.startswith(f"{other}.") for other in new_names):
            cause = f"its base lacks it and nothing reads it. {suggest(name, base)}"
            raise UserError(f"{game.file}: parameters.{name} has no effect, since {cause}")


def _refuse_idle_words(game: FileGameSettings, code: str) -> None:
    """Refuse a new word for a parameter, if the formulas cannot tell it from the usual one and no `code` reads it."""
    definition = game.rules.definition
    given, usual = definition.flat_parameters(), game.definition.flat_parameters() | (game.base_parameters or {})
    code += str(list(given.values()))  # Other parameters may be worked out from it.
    for name, word in given.items():
        is_new_word = isinstance(word, str) and word.isidentifier() and word not in (*given, usual[name])
        words = words_compared(definition, name) if is_new_word and not re.search(rf"\b{name}\b", code) else []
        if words and word not in words and usual[name] not in words:
            near = suggest(word, [str(usual[name]), *words])
            raise UserError(f"game.{name}={word} has no effect, since no formula looks for that word. {near}")


def _refuse_idle_parameters(config: Config, game: FileGameSettings) -> None:
    """Refuse a changed parameter that nothing reads: no formula that is played, no text, and no scripted player."""
    rules = game.rules
    read = names_read([rules.stages, rules.outcome_rules, rules.definition.state, rules.definition.ends])
    read.update(name for stage in rules.stages.values() for name in (*stage.show, *stage.tell, *stage.reveal))
    code = _code(config, config.templates.values(), [config.labels[condition] for condition in config.conditions])
    in_code = {name for name in rules.definition.flat_parameters() if re.search(rf"\b{name}\b", code)}
    idle = set(game.changed_parameters) - rules.definition.with_sources(read | in_code)
    _refuse_idle_words(game, code)
    wordings = [config.wording_files[name] for name in config.wordings if name in config.wording_files]
    if game.variant_wording and wordings and not any(wording.variant for wording in wordings):
        raise UserError("game.variant_wording has no effect, since the wording has no `variant`. Leave it out.")
    if idle:
        raise UserError(
            f"game.{min(idle)} has no effect, since nothing reads it when game.stages is {', '.join(game.stages)}. "
            "Add the stage that uses it, or leave it out."
        )


def amend(config: Config, arguments: Sequence[str]) -> Config:
    """A stored config with some keys changed."""
    typed = overrides.parse(arguments)
    groups = typed.keys() & {"study", "slurm", "game.name", "each_game"}
    if groups:
        key = min(groups).removesuffix(".name")
        raise UserError(f"{key}= cannot replace part of a stored config. Start a new run for that.")
    tree = config.model_dump()
    _amend_roles(tree, config, typed)
    if "seats" in typed:
        tree["game"]["players"] = len(typed["seats"])
    if "conditions" in typed:  # A folder keeps only the labels that it has played.
        tree["labels"] = default_settings()["labels"] | tree["labels"]
    overrides.set_keys(tree, {key: value for key, value in typed.items() if key.partition(".")[0] not in SEAT_KEYS})
    names = [*config.wordings, *config.wording_files]
    whole = {name: wording for name in names if (wording := parts.whole_wording(config, name))}
    tree["templates"] |= whole
    tree["wording_files"] = {name: wording for name, wording in whole.items() if name in config.wording_files}
    # An entry that names a file is read afresh, and so is not among the stored names.
    partial = [name for name in config.wordings if name not in whole and name in (tree["wordings"] or ())]
    changed = complete(tree, None, typed, is_stored="seats" not in typed)
    added = [name for name in changed.conditions if name not in config.conditions and f"labels.{name}" not in typed]
    is_retold = bool(config.game.variations) != bool(changed.game.variations)
    for name in partial:
        if is_retold or (added and config.templates[name].labels):
            raise UserError(
                f"the run keeps only the parts of wording {name} that it played, and these keys may call for others. "
                f"Give its file again, as in wordings=./{name}.yaml."
            )
    return parts.with_released_text(changed, config) if changed.game == config.game else changed


def _amend_roles(tree: Tree, config: Config, typed: Keys) -> None:
    """Apply the keys of `model` and `opponent`. While all seats hold one model, those of `model` change them all."""
    for role in SEAT_KEYS:
        keys = {key.partition(".")[2]: value for key, value in typed.items() if key.partition(".")[0] == role}
        if keys and config.needs_seat_list:
            leaf = next(iter(keys)) or "id"
            raise UserError(f"this run has a list of seats. Write seats.all.{leaf}, or seats.0.{leaf} for one seat.")
        name, changes = keys.pop("", None), overrides.set_keys({}, keys)
        if name:
            tree[role] = seats.changed(choices.model_settings(role, name, None), changes)
        else:
            tree[role] = seats.changed_stored(tree[role], changes)
        if role == "model" and config.seats[0] == config.seats[1]:
            tree["opponent"] = tree["model"]
