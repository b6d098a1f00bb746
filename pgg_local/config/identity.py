"""What makes two configs the same experiment: all that can change a move, and nothing else."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pgg_local.config.model import is_path
from pgg_local.config.schema import Config, Model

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


# The keys that count only where they are set, so that a config without them keeps its fingerprint.
_OPTIONAL_KEYS = {key for key in Model.model_fields if key.startswith(("adapter", "thinking")) or key.endswith("rule")}


def model_identity(model: Model) -> dict[str, Any]:
    """The settings of a model that can change a move."""
    added = model.model_dump(include=_OPTIONAL_KEYS)
    if model.scripted:
        return {"id": model.id, "strategy": model.strategy, "display_name": model.display_name, **added}
    if model.adapter and is_path(model.adapter):
        added["adapter"] = _FOLDER
    return {
        "id": _FOLDER if model.is_local else model.id,
        **model.model_dump(include={"display_name", "revision", "dtype", "quantization", "chat_template"}),
        **{f"engine_args.{name}": value for name, value in model.engine_args.items() if name not in SPEED_ARGS},
        **{f"template_args.{name}": value for name, value in model.template_args.items()},
        **added,
    }


def seat_names(config: Config) -> list[str]:
    """The `model` column, by seat. Two versions of one model get two names, or their seats would be averaged."""
    seats = [(model.name, model_identity(model)) for model in config.seats]
    names = [name for name, _ in seats]

    def unique(seat: int) -> str:
        name, first = names[seat], seats.index(seats[seat])
        if first == names.index(name):
            return name
        return f"{name} (opponent)" if all(each == seats[1] for each in seats[2:]) else f"{name} (seat {first})"

    return list(map(unique, range(len(seats))))


def identity(config: Config) -> dict[str, Any]:
    """Dotted keys and their values. A change here renames every default run folder."""
    keys = {"study", "seed", "temperature", "decoding", "reasoning", "reasoning_tokens", "reminder"}
    seats = list(map(model_identity, config.seats))
    roles = {"model": seats[0], "opponent": seats[1]}
    roles |= {f"seats.{seat}": each for seat, each in enumerate(seats) if seat > 1 and each != seats[1]}
    game = config.game.model_dump()
    return {
        **{f"{role}.{key}": value for role, each in roles.items() for key, value in each.items()},
        **config.model_dump(include=keys),
        **{f"game.{key}": value for key, value in game.items()},
    }


def fingerprint(config: Config) -> str:
    return hashlib.sha256(json.dumps(identity(config), sort_keys=True).encode()).hexdigest()[:12]


def varying(config: Config, peers: Sequence[Config]) -> dict[str, Any]:
    """The settings in which a peer differs from `config`, by short names. One that all seats share is given once."""
    own, others = identity(config), [identity(peer) for peer in peers]
    return {
        key.removeprefix("game.").removeprefix("model."): value
        for key, value in own.items()
        if any(other.get(key) != value for other in others)
        and not (key.startswith("opponent.") and value == own.get(key.replace("opponent.", "model.", 1)))
    }


def treatment(config: Config) -> dict[str, Any]:
    """All that the games of `config` rest on: its identity, and the text of each label and wording that it plays."""
    labels = {f"labels.{name}": config.labels[name] for name in config.conditions}
    wordings = {
        f"wording {name}{part and f': {part}'}": text
        for name in config.wordings
        for part, text in config.templates[name].parts().items()
    }
    # Whether a wording has a label of its own must not change either, once that condition has been played in it.
    unlabelled = {f"wording {name}: labels.{each}": "" for name in config.wordings for each in config.conditions}
    return identity(config) | labels | unlabelled | wordings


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
    # A change is named once: not again for the opponent, and not for each setting of another model.
    for key in [key for key in changed if key.startswith("opponent.")]:
        if all(side.get(key) == side.get(key.replace("opponent.", "model.", 1)) for side in (there, here)):
            changed.remove(key)
    changed = [key for key in changed if key.endswith(".id") or f"{_role(key)}.id" not in changed]
    changed += [key for key in there if is_named_text(key) and here.get(key, there[key]) != there[key]]
    return [_conflict(key, there.get(key), here.get(key)) for key in changed]


def _role(key: str) -> str:
    return ".".join(key.split(".")[: 2 if key.startswith("seats.") else 1])


def _conflict(key: str, there: Any, here: Any) -> str:
    if key.startswith("labels."):
        return f"{key} is {there!r} there and {here!r} here"
    if key.startswith("wording ") or key.endswith("chat_template"):
        return f"{key} has other text"
    return f"{key} is {there} there and {here} here"
