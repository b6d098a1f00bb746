"""What makes two configs the same experiment: all that can change a move, and nothing else."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pgg_local.config.schema import Config, Model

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


def model_identity(model: Model) -> dict[str, Any]:
    """The settings of a model that can change a move."""
    if model.strategy:
        return {"id": model.id, "strategy": model.strategy, "display_name": model.display_name}
    return {
        # A local folder is known by its revision, which is a hash of its content.
        "id": "a local folder" if model.is_local else model.id,
        **model.model_dump(include={"display_name", "revision", "dtype", "quantization", "chat_template"}),
        **{f"engine_args.{name}": value for name, value in model.engine_args.items() if name not in SPEED_ARGS},
    }


def seat_names(config: Config) -> list[str]:
    """The `model` column, by seat. Two versions of one model get two names, or their seats would be averaged."""
    first = config.model
    return [
        f"{model.name} (opponent)"
        if model.name == first.name and model_identity(model) != model_identity(first)
        else model.name
        for model in config.seats
    ]


def identity(config: Config) -> dict[str, Any]:
    """Dotted keys and their values. A change here renames every default run folder."""
    keys = {"study", "seed", "temperature", "decoding", "reasoning", "reasoning_tokens", "reminder"}
    return {
        **{f"model.{key}": value for key, value in model_identity(config.model).items()},
        **{f"opponent.{key}": value for key, value in model_identity(config.opponent).items()},
        **config.model_dump(include=keys),
        **{f"game.{key}": value for key, value in config.game.model_dump().items()},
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


def differences(stored: Config, asked: Config, ignoring: tuple[str, ...] = ()) -> list[str]:
    """Why `asked` may not add to a folder that holds `stored`. Keys that end in one of `ignoring` are passed over."""
    old, new = identity(stored), identity(asked)
    changed = [key for key in old | new if old.get(key) != new.get(key) and not key.endswith(ignoring)]
    if stored.model == stored.opponent and asked.model == asked.opponent:
        changed = [key for key in changed if not key.startswith("opponent.")]
    changed = [key for key in changed if key.endswith(".id") or key.partition(".")[0] + ".id" not in changed]
    found = [
        f"{key} has other text"
        if key.endswith("chat_template")
        else f"{key} is {old.get(key)} there and {new.get(key)} here"
        for key in changed
    ]
    for name in stored.conditions:
        if name in asked.conditions and stored.labels[name] != asked.labels[name]:
            found.append(f"labels.{name} is {stored.labels[name]!r} there and {asked.labels[name]!r} here")
    for name in stored.wordings:
        if name in asked.wordings and stored.templates[name] != asked.templates[name]:
            found.append(f"wording {name} has other text")
    return found
