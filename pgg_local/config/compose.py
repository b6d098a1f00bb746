"""Merge `conf/`, the user's files and the command line into the jobs that a command asks for.

The later of these wins: conf/config.yaml, the models, the engine, the cluster, the study, and the typed keys. What
none of them sets of `game` comes from the game's file.
"""

import copy
import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from pgg_local.config import choices, game_file, hydra_config, overrides
from pgg_local.config.complete import complete, default_settings, idle_label
from pgg_local.config.game import PUBLIC_GOODS
from pgg_local.config.identity import differences, fingerprint
from pgg_local.config.overrides import GROUPS, LAUNCHER, Keys, Sweep, Tree
from pgg_local.config.schema import ANALYSIS_KEYS, SEAT_KEYS, Config
from pgg_local.errors import UserError

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """One run that a command asks for."""

    config: Config
    #: Whether `config.out` is the folder that holds the runs of a sweep, and not this run's own.
    in_sweep: bool
    #: Its settings as Hydra holds them, if a launcher is to start the job.
    for_launcher: DictConfig | None
    #: Those of `ANALYSIS_KEYS` that the user set, if only to null. A folder keeps what it has for the others.
    stated: frozenset[str]
    #: If it is one game of `each_game`, a number that it shares with the others. `config.out` is then that of them all.
    group: int | None = None


@dataclass
class _Draft:
    """The merged settings of a job, before they are resolved and checked."""

    tree: Tree
    typed: Keys
    #: The keys that each study of the user's own sets, and last those that were typed.
    layers: list[set[str]]
    #: The built-in studies that it builds on, from the first base on.
    builtins: Sequence[str]
    is_one_of_several: bool = False

    @property
    def stated(self) -> set[str]:
        return set().union(*self.layers)

    def last_to_set(self, *keys: str) -> set[str]:
        """The last of the layers that has any of `keys`. It is empty if none has."""
        return next((layer for layer in reversed(self.layers) if layer.intersection(keys)), set())


def compose(arguments: Sequence[str], config_dir: Path | None = None) -> Config:
    """The config of a single run."""
    return compose_jobs(arguments, config_dir)[0].config


def compose_jobs(arguments: Sequence[str], config_dir: Path | None = None, multirun: bool = False) -> list[Job]:
    """The runs that a command asks for, each validated. Without `multirun` there is one."""
    return compose_sweep(overrides.from_arguments(arguments, config_dir, multirun), config_dir, multirun)


@hydra_config.using_hydra()
def compose_sweep(sweep: Sweep, config_dir: Path | None, multirun: bool) -> list[Job]:
    """`compose_jobs`, from values that are already read."""
    jobs: list[Job] = []
    for number, draft, settings in _runs(sweep, config_dir):
        tree = {key: hydra_config.resolved(settings, key) for key in draft.tree if key != "hydra"}
        tree["out"], in_sweep = _folder(tree.get("out"), settings, draft, multirun)
        config = complete(tree, config_dir, draft.typed)
        if not jobs and "conditions" not in sweep:  # A file may hold more labels than the command line chooses from it.
            for name, text in config.labels.items():
                is_own = f"labels.{name}" in draft.stated and text != default_settings()["labels"].get(name)
                if is_own and name not in config.conditions:
                    log.warning("%s", idle_label(config, name))
        # More games may add nothing to any outcome. A study's `games` is then left to its other games.
        is_exact = config.exact_games and all(outcome.opens_game for outcome in config.game.rules.outcomes.values())
        if draft.is_one_of_several and is_exact and "games" not in draft.typed:
            config = config.model_copy(update={"games": config.exact_games})
        is_launched = multirun and "hydra" in settings and settings.hydra.runtime.choices[LAUNCHER] != "basic"
        stated = frozenset(key.removeprefix("~") for key in draft.stated).intersection(ANALYSIS_KEYS)
        group = number if draft.is_one_of_several else None
        jobs.append(Job(config, in_sweep, settings if is_launched else None, stated, group))
    for key in sweep:
        if key.startswith("hydra.run" if multirun else ("hydra.sweep", "hydra.launcher", LAUNCHER)):
            log.warning("%s has no effect %s -m.", key, "with" if multirun else "without")
    _refuse_shared_games(jobs)
    return jobs


@hydra_config.using_hydra()
def show(sweep: Sweep, config_dir: Path | None, part: str, package: str | None, resolve: bool) -> str:
    """What `--cfg` prints: for each run, the `job`, `hydra` or `all` part of its settings, as a study file has them."""
    texts = []
    for _, draft, settings in _runs(sweep, config_dir, with_hydra=part != "job", split_games=False):
        job = [key for key in draft.tree if key != "hydra" and not (draft.tree.get("seats") and key in SEAT_KEYS)]
        keys = {"job": job, "hydra": ["hydra"], "all": ["hydra", *job]}[part]
        if package:
            node = OmegaConf.select(settings, package) if re.split(r"[.[]", package)[0] in keys else None
            if node is None:
                raise UserError(f"--cfg {part} has no {package}. Leave out --package to see what it has.")
            shown = OmegaConf.to_container(node, resolve=resolve) if OmegaConf.is_config(node) else node
        else:
            as_written: Any = OmegaConf.to_container(settings)
            shown = {key: hydra_config.resolved(settings, key) if resolve else as_written[key] for key in keys}
            shown |= {f"seats.{seat}": block for seat, block in shown.pop(overrides.SEAT_SETTINGS, {}).items()}
        texts.append(hydra_config.as_yaml(shown))
    return "---\n".join(texts)


def _runs(
    sweep: Sweep, config_dir: Path | None, with_hydra: bool = False, split_games: bool = True
) -> Iterator[tuple[int, _Draft, DictConfig]]:
    """For each run: its number in the sweep, its draft, and the settings in which interpolations can be resolved.

    Without `split_games`, the games of `each_game` stay together, as one study.
    """
    if not 0 < math.prod(map(len, sweep.values())) <= overrides.MAX_SWEEP:
        raise UserError(f"a sweep must have 1 to {overrides.MAX_SWEEP} runs. Change its ranges.")
    choices.refuse_hidden_files(sweep, config_dir)
    # The name is the treatment, so another model's is never kept.
    unnamed = {f"{key}.display_name": None for key in SEAT_KEYS if f"{key}.id" in sweep}
    axes = [values if key in GROUPS else hydra_config.escaped(values, key) for key, values in sweep.items()]
    options_for, settings = cache(partial(_options, config_dir)), OmegaConf.create()
    for number, values in enumerate(itertools.product(*axes)):
        as_typed = unnamed | dict(zip(sweep, values, strict=True))
        typed = dict(overrides.dotted(as_typed))
        options = options_for(**{key: typed[key] for key in GROUPS if typed.get(key)})
        names = {key: option.name for key, option in options.items()}
        study = options["study"]
        merged = _Draft(_merge(options, typed), typed, [*study.stated, set(typed)], study.builtins)
        _choose_games(merged)
        is_one_study = bool(merged.tree.get("each_game")) and not split_games
        for draft in [_as_one_study(merged)] if is_one_study else _each_game(merged, config_dir):
            previous, settings = settings, OmegaConf.create(draft.tree)
            OmegaConf.copy_cache(previous, settings)  # So that ${now:...} is one time in all runs.
            # Hydra's own keys take a while to load, so they are added only if they are used.
            if with_hydra or LAUNCHER in names or "hydra" in str(draft.tree):
                hydra_config.add_hydra_node(settings, as_typed, names, number, config_dir)
            if not is_one_study:
                _fit_players(draft, settings)
            yield number, draft, settings


def _options(config_dir: Path | None, **names: str) -> dict[str, choices.Option]:
    """The option of each group, in the order of merging: the one that is named, else the study's, else the default."""
    entries = [entry for entry in default_settings()["defaults"] if isinstance(entry, dict)]
    defaults = {key: name for entry in entries for key, name in entry.items() if key in GROUPS}
    path = choices.require("study", names.pop("study", defaults.pop("study")), config_dir)
    chosen = {key: choices.choose(key, name, config_dir) for key, name in names.items()}
    study = choices.choose_study(path, config_dir, chosen)
    chosen |= {key: choices.choose(key, name, config_dir) for key, name in defaults.items() if key not in chosen}
    return {key: chosen[key] for key in GROUPS if key in chosen} | {"study": study}


def _merge(options: dict[str, choices.Option], typed: Keys) -> Tree:
    tree = {key: copy.deepcopy(value) for key, value in default_settings().items() if key not in ("defaults", "hydra")}
    tree["game"] = _without_nulls(tree["game"])
    for option in options.values():
        tree = overrides.merged(tree, option.settings)
    for key, value in typed.items():
        if key not in GROUPS and key[0] != "~":
            tree = overrides.merged(tree, overrides.set_keys({}, {key: value}))
    for key in [key[1:] for key in typed if key[0] == "~"]:
        *parents, leaf = overrides.key_parts(key)
        block = tree
        for parent in parents:
            block = block[parent] if isinstance(block.get(parent), dict) else {}
        removed = block.pop(leaf, None)
        if removed is None and key.startswith("game.") and key in overrides.KEYS:
            continue  # It has its value from the game's file, with or without the removal.
        if removed is None or typed[f"~{key}"] not in (None, removed):
            raise UserError(f"cannot remove {key}, which is {'not set' if removed is None else removed}.")
    return tree


def _choose_games(draft: _Draft) -> None:
    """Of one game and `each_game`, keep what was set last."""
    keys = draft.last_to_set("game.name", "each_game")
    if "game.name" not in keys:
        return
    if "each_game" in keys and draft.tree.get("each_game"):
        raise UserError("game and each_game both say what to play. Leave out one of them.")
    draft.tree["each_game"] = None


def _each_game(draft: _Draft, config_dir: Path | None) -> Iterator[_Draft]:
    """A draft for each game of `each_game`, with only its own parameters. One that no game has stays, to be refused."""
    names = list(map(str, draft.tree.pop("each_game", None) or ()))
    if not names:
        yield _filled(draft, config_dir)
        return
    games = [game_file.read_game(choices.require("game", name, config_dir), config_dir) for name in names]
    parameters = {parameter for game in games for parameter in game.definition.parameters}
    for name, game in zip(names, games, strict=True):
        choices.refuse_clash("game", name, Path.cwd())
        of_others = parameters - game.definition.parameters.keys()
        block = {key: value for key, value in draft.tree["game"].items() if key not in of_others}
        tree = draft.tree | {"game": block | {"name": name}}
        yield _filled(replace(draft, tree=tree, is_one_of_several=True), config_dir)


def _as_one_study(draft: _Draft) -> _Draft:
    """A draft of several games, as a study file. What each game reads in its own way is left to the built-in bases."""
    left_out = {"game.name"} | ({"game.players", "wordings", "pairings"} - draft.stated)
    tree = {key: value for key, value in draft.tree.items() if key not in left_out}
    tree["game"] = {key: value for key, value in tree.get("game", {}).items() if f"game.{key}" not in left_out}
    return replace(draft, tree={"defaults": list(draft.builtins)} | tree)


def _filled(draft: _Draft, config_dir: Path | None) -> _Draft:
    """A draft of one game, with what follows from its file. The opponent is the model, unless it has an id."""
    _fill_game(draft, config_dir)
    if "id" not in draft.tree.get("opponent", {}):
        draft.tree["opponent"] = overrides.merged(draft.tree.get("model", {}), draft.tree.get("opponent", {}))
    return draft


def _fill_game(draft: _Draft, config_dir: Path | None) -> None:
    """Give the keys of `game` that nobody has set their values from its file."""
    tree, stated, given = draft.tree, draft.stated, _without_nulls(draft.tree.get("game", {}))
    name = str(given.get("name", PUBLIC_GOODS))
    if "${" in name:  # It is needed before the settings are whole.
        name = str(OmegaConf.create(tree).game.name)
    if choices.match(name, [PUBLIC_GOODS]):
        tree["game"] = overrides.merged(game_file.public_goods_keys(), given | {"name": PUBLIC_GOODS})
        return
    game = game_file.read_game(choices.require("game", name, config_dir), config_dir)
    # The built-in studies and conf/config.yaml have the players and the wordings of the public goods game.
    if "game.players" not in stated:
        given.pop("players", None)
    if "wordings" not in stated and "wordings" in tree:
        tree["wordings"] = list(game.wordings)[: 1 if len(tree["wordings"]) == 1 else None]
    if "pairings" not in stated and not any(wording.reads("disposition") for wording in game.wordings.values()):
        tree["pairings"] = ["N"]
    if "demo" in draft.builtins and tree.get("study") == "3":
        tree["study"] = "demo"  # It is no small Study 3.
    tree["game"] = overrides.merged(game_file.keys_of(game.definition), given)


def _without_nulls(block: Tree) -> Tree:
    inner = {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in block.items()}
    return {key: value for key, value in inner.items() if value not in (None, {})}


def _fit_players(draft: _Draft, settings: DictConfig) -> None:
    """Have the number of players follow `seats`, and the pairings follow that number."""
    tree, typed, game = draft.tree, draft.typed, settings.game
    if isinstance(tree.get("seats"), list):
        players = hydra_config.resolved(game, "players")
        clashes = sorted(key for key in draft.stated if key.partition(".")[0] in SEAT_KEYS)
        if clashes:
            leaf = clashes[0].partition(".")[2]
            fix = f"Write seats.all.{leaf}, or seats.0.{leaf} for one seat." if leaf else "Leave out one of them."
            raise UserError(f"seats names every player, so it cannot be given with {clashes[0]}. {fix}")
        if "game.players" in (typed if "seats" in typed else draft.stated) and str(players) != str(len(tree["seats"])):
            raise UserError(f"seats lists {len(tree['seats'])} players, but game.players is {players}. Remove one.")
        game.players = len(tree["seats"])
    # Pairings follow the players unless they are typed, or a study sets them for the paper's game and its players.
    sizing = draft.last_to_set("pairings", "game.name", "game.players", "seats")
    are_fixed = not sizing or "pairings" in (sizing if tree["game"]["name"] == PUBLIC_GOODS else typed)
    if (draft.is_one_of_several or not are_fixed) and isinstance(tree.get("pairings"), list):
        # CCCC means "all collective" for any number of players. CS has no such reading, and is left to be refused.
        pairings = [str(pairing).upper() for pairing in hydra_config.resolved(settings, "pairings")]
        count = re.fullmatch(r"(\d{1,3})(\.0)?", str(game.get("players")))
        if count and all(len(set(pairing)) == 1 for pairing in pairings):
            settings.pairings = [pairing[0] * int(count[1]) for pairing in pairings]


def _folder(out: Any, settings: DictConfig, draft: _Draft, multirun: bool) -> tuple[Any, bool]:
    """The value of `out` once Hydra's own keys have had their say, and whether it holds all runs of a sweep."""
    key = "hydra.sweep.dir" if multirun else "hydra.run.dir"
    hydra_dir = OmegaConf.select(settings, key)
    subdir = OmegaConf.select(settings, "hydra.sweep.subdir") if multirun else None
    if out and hydra_dir and out != hydra_dir and ("out" in draft.typed) == (key in draft.typed):
        raise UserError(f"out and {key} both name the folder. Leave out one of them.")
    if hydra_dir and (key in draft.typed or "out" not in draft.typed):
        return str(Path(hydra_dir, subdir or str(settings.hydra.job.num)) if multirun else hydra_dir), False
    if subdir:
        return str(Path(str(out or "runs"), subdir)), False
    return out, multirun and not hydra_config.varies_by_run(draft.tree.get("out"))


def _refuse_shared_games(jobs: Sequence[Job]) -> None:
    """Refuse runs that share a folder, unless they only add cells to it. The first would play for them all."""
    may_differ = {"games", "precision", "conditions", "pairings", "wordings", "templates", "shard", "shards"}
    first_in_folder: dict[tuple[str | None, ...], Config] = {}
    for config, in_sweep, _, _, group in jobs:
        # Local folders are not hashed yet, so their paths tell them apart.
        name = (fingerprint(config), *(f"{model.id} {model.adapter}" for model in config.seats)) if in_sweep else ()
        game = None if group is None else config.game.name
        first = first_in_folder.setdefault((config.out, game, *name), config)
        before, now = first.model_dump(exclude=may_differ), config.model_dump(exclude=may_differ)
        changed = [key for key in before | now if before.get(key) != now.get(key)]
        if changed or differences(first, config):
            raise UserError(
                f"this sweep varies {changed[0] if changed else 'wordings'} in a way that gives two runs one folder, "
                "where only the first would be played. Start each on its own, with its own out=."
            )
