"""What makes two configs the same experiment: all that can change a move, and nothing else."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from pydantic import Field

from pgg_local.config.game import PUBLIC_GOODS, FileGameSettings, GameSettings
from pgg_local.config.model import is_path
from pgg_local.config.schema import ANALYSIS_KEYS, Config, Model
from pgg_local.game.definition import flattened

# A local folder is known by its revision, which is a hash of its content.
_FOLDER = "a local folder"

# Any other engine argument is taken to change the arithmetic, and so the experiment.
SPEED_ARGS = frozenset(
    {
        "async_scheduling",
        "block_size",
        "cache_gb",
        "compilation_config",
        "concurrency",
        "cpu_offload_gb",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "language_model_only",
        "max_model_len",
        "max_num_batched_tokens",
        "max_num_seqs",
        "retries",
        "safetensors_load_strategy",
        "timeout",
        "trust_remote_code",
    }
)


# A key that is in none of these sets counts unless it is at its default. So a new key cannot be left out by mistake,
# and renames no run that does not use it.
_MODEL_ALWAYS = {"display_name", "revision", "dtype", "quantization", "chat_template"}
_MODEL_APART = {"id", "strategy", "engine_args", "template_args", "steering"}
_MODEL_HARMLESS = {"url", "gpus", "needs_gpu", "gated", "hardware", "memory_gb", "time"}
_CONFIG_ALWAYS = {"study", "seed", "temperature", "decoding", "reasoning", "reasoning_tokens", "reminder"}
_CONFIG_APART = {"seats", "game"}
# How a run is carried out or analysed, and what it may gain more of. `treatment` covers the labels and wordings.
_CONFIG_HARMLESS = {
    *("engine", "sampler", "out", "shard", "shards", "slurm", *ANALYSIS_KEYS),
    *("games", "precision", "conditions", "pairings", "wordings", "templates", "labels"),
}


def model_identity(model: Model) -> dict[str, Any]:
    """The settings of a model that can change a move."""
    added = model.model_dump(exclude=_MODEL_ALWAYS | _MODEL_APART | _MODEL_HARMLESS, exclude_defaults=True)
    if model.scripted:
        return {"id": model.id, "strategy": model.strategy, "display_name": model.display_name, **added}
    if model.adapter and is_path(model.adapter):
        added["adapter"] = _FOLDER
    if model.steering:  # Its revision stands for its file.
        added |= {f"steering.{key}": value for key, value in model.steering if key != "vector"}
    return {
        "id": _FOLDER if model.is_local else model.id,
        **model.model_dump(include=_MODEL_ALWAYS),
        **{f"engine_args.{name}": value for name, value in model.engine_args.items() if name not in SPEED_ARGS},
        **{f"template_args.{name}": value for name, value in model.template_args.items()},
        **added,
    }


def seat_names(config: Config) -> list[str]:
    """The `model` column, by seat. Two versions of one model get two names, or their seats would be averaged."""
    seats = [(model.name, model_identity(model)) for model in config.seats]
    names = []
    for name, settings in seats:
        first = seats.index((name, settings))
        if any(other == name for other, _ in seats[:first]):
            name += " (opponent)" if all(seat == seats[1] for seat in seats[2:]) else f" (seat {first})"
        names.append(name)
    return names


class _QualifiedModel(Model):
    """A model whose name says which of several adapters it has."""

    qualifier: str = Field(exclude=True)

    @property
    def name(self) -> str:
        return f"{super().name} ({self.qualifier})"


def with_adapters_named_apart(configs: Sequence[Config]) -> list[Config]:
    """The configs of runs that share a table, in which different adapters must not have one name."""
    namesakes: dict[str, list[Model]] = defaultdict(list)
    for config in configs:
        for name, model in zip(seat_names(config), config.seats, strict=True):
            namesakes[name].append(model)
    ambiguous = {models[0].name for models in namesakes.values() if len(set(map(_adapter_content, models))) > 1}
    everyone = [model for config in configs for model in config.seats]

    def named(model: Model) -> Model:
        if model.name not in ambiguous:
            return model
        peers = [peer for peer in everyone if peer.name == model.name]
        return _QualifiedModel.model_construct(**dict(model), qualifier=_qualifier(model, peers))

    return [config.with_seats(list(map(named, config.seats))) for config in configs]


def _adapter_content(model: Model) -> str:
    """A short hash that differs where two adapters do."""
    revision = (model.adapter_revision or "").removeprefix("sha256:")[:12]
    tokenizer = (model.adapter_tokenizer_revision or "").removeprefix("sha256:")[:12]
    return f"{revision}, tokenizer {tokenizer}" if tokenizer else revision


def _qualifier(model: Model, peers: Sequence[Model]) -> str:
    """The nearest parent folder, or the owner on the Hub, that tells all of `peers` apart. Else the content's hash."""
    # PureWindowsPath splits at either kind of slash.
    parents = {_adapter_content(peer): PureWindowsPath(peer.adapter or "").parents for peer in peers}
    for level in range(min(map(len, parents.values()))):
        names = {content: folders[level].name for content, folders in parents.items()}
        if len(set(names.values()) - {""}) == len(names):
            return names[_adapter_content(model)]
    return _adapter_content(model)


def _game_identity(game: GameSettings) -> dict[str, Any]:
    """A game's keys, and the rules of a game file as they are played. Those are under `rules.`, by the file's keys."""
    if not isinstance(game, FileGameSettings):
        return game.model_dump()
    rules = game.definition.model_dump(include={"state", "stages", "ends", "outcomes"})
    rules["stages"] = {name: rules["stages"][name] for name in game.rules.stages}
    for stage in rules["stages"].values():
        stage |= {part: sorted(stage[part]) for part in ("show", "tell")}
        stage["order"] = [*stage["draw"], *stage["ask"], *stage["let"]]
    for outcome in rules["outcomes"].values():
        del outcome["about"]
        outcome["range"] = list(outcome["range"])
    rules["order of outcomes"] = list(rules["outcomes"])
    keys = game.model_dump(exclude={"definition", "untold_rules", *game.parameters})
    return keys | dict(flattened(game.parameters)) | {key: value for key, value in flattened(rules, "rules.") if value}


def identity(config: Config) -> dict[str, Any]:
    """Dotted keys and their values. A change here renames every default run folder."""
    seats = list(map(model_identity, config.seats))
    roles = {"model": seats[0], "opponent": seats[1]}
    roles |= {f"seats.{seat}": model for seat, model in enumerate(seats) if seat > 1 and model != seats[1]}
    game = _game_identity(config.game)
    return {
        **{f"{role}.{key}": value for role, model in roles.items() for key, value in model.items()},
        **config.model_dump(include=_CONFIG_ALWAYS),
        **config.model_dump(exclude=_CONFIG_ALWAYS | _CONFIG_APART | _CONFIG_HARMLESS, exclude_defaults=True),
        **{f"game.{key}": value for key, value in game.items()},
    }


def typed_keys(config: Config) -> dict[str, Any]:
    """Every key that has a value, as it is typed, whether or not it can change a move."""
    keys = config.model_dump(exclude={"templates": True, "slurm": True, "game": {"definition"}})
    return {key: value for key, value in flattened(keys) if value is not None and key != "later_seats"}


def fingerprint(config: Config) -> str:
    return hashlib.sha256(json.dumps(identity(config), sort_keys=True).encode()).hexdigest()[:12]


def varying(config: Config, peers: Sequence[Config]) -> dict[str, Any]:
    """The settings in which a peer differs from `config`, by short names. One that all seats share is given once."""
    settings = identity(config)
    others = [identity(peer) for peer in peers]
    if any(peer.game.name != config.game.name for peer in peers):  # A game's name stands for its rules and defaults.
        changed = [f"game.{name}" for name in config.game.changed_parameters]
        kept = {key: value for key, value in settings.items() if key in changed or not key.startswith("game.")}
        settings = {"game": config.game.name} | kept
    elif any(type(peer.game) is not type(config.game) for peer in peers):  # Only one kind stores its rules.
        settings = {key: value for key, value in settings.items() if all(key in other for other in others)}
    return {
        key.removeprefix("game.").removeprefix("model."): value
        for key, value in settings.items()
        if any(other.get(key) != value for other in others) and not _repeats_model(key, settings)
    }


def _repeats_model(key: str, settings: Mapping[str, Any]) -> bool:
    """Whether `key` is one of the opponent's, and has the value that it has for the model."""
    return key.startswith("opponent.") and settings.get(key) == settings.get(key.replace("opponent.", "model.", 1))


def treatment(config: Config) -> dict[str, Any]:
    """All that the games of `config` rest on: its identity, and the text of each label and wording that it plays."""
    texts = {f"labels.{name}": config.labels[name] for name in config.conditions}
    for name in config.wordings:
        # Whether a wording has a label of its own must not change either, once that condition has been played in it.
        texts |= {f"wording {name}: labels.{condition}": "" for condition in config.conditions}
    for name in config.wordings:
        for part, text in config.templates[name].parts().items():
            texts[f"wording {name}: {part}" if part else f"wording {name}"] = text
    return identity(config) | texts


def is_named_text(key: str) -> bool:
    """Whether a key of a `treatment` is a label or a wording, of which a run may gain more."""
    return key.startswith(("labels.", "wording "))


def differences(stored: Config, asked: Config, ignoring: tuple[str, ...] = ()) -> list[str]:
    """Why `asked` may not add to a folder that holds `stored`. Keys that end in one of `ignoring` are passed over."""
    return conflicts(treatment(stored), treatment(asked), ignoring)


def conflicts(there: Mapping[str, Any], here: Mapping[str, Any], ignoring: tuple[str, ...] = ()) -> list[str]:
    """A phrase for each way in which two treatments cannot be parts of one experiment."""
    keys = [key for key in {**there, **here} if not is_named_text(key) and not key.endswith(ignoring)]
    changed = [key for key in keys if there.get(key) != here.get(key)]
    # A change is named once: not again for the opponent, and not for each setting of another model or game.
    changed = [key for key in changed if not (_repeats_model(key, there) and _repeats_model(key, here))]
    changed = [key for key in changed if key.endswith(".id") or f"{_role(key)}.id" not in changed]
    if "game.name" in changed:  # Or only one of two public goods games stores its rules, and with them its name.
        there, here = ({"game.name": PUBLIC_GOODS, **side} for side in (there, here))
        of_game = [key for key in changed if key.startswith("game.") and there.get(key) != here.get(key)]
        named = ["game.name"] if "game.name" in of_game else [key for key in of_game if key in there and key in here]
        changed = [key for key in changed if not key.startswith("game.")] + (named or of_game)
    changed += [key for key in there if is_named_text(key) and here.get(key, there[key]) != there[key]]
    return [_conflict(key, there, here) for key in changed]


def _role(key: str) -> str:
    return ".".join(key.split(".")[: 2 if key.startswith("seats.") else 1])


def _conflict(key: str, there: Mapping[str, Any], here: Mapping[str, Any]) -> str:
    shown = repr if key.startswith(("game.rules.", "labels.")) else str
    change = f"is {shown(there.get(key))} there and {shown(here.get(key))} here"
    if key.startswith("wording ") or key.endswith("chat_template"):
        change = "has other text"
    if key.endswith(("chat_template", "tokenizer_revision")) and there.get(f"{_role(key)}.adapter"):
        change += " (the files beside the adapter count, which an earlier release did not read)"
    return key.replace("game.rules.", "the game's ") + f" {change}"
