"""What makes two configs the same experiment: all that can change a move, and nothing else."""

import hashlib
import json
from collections.abc import Mapping, Sequence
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
        **{f"template_args.{name}": value for name, value in model.template_args.items()},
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


def treatment(config: Config) -> dict[str, Any]:
    """All that the games of `config` rest on: its identity, and the text of each label and wording that it plays."""
    labels = {f"labels.{name}": config.labels[name] for name in config.conditions}
    wordings = {f"wording {name}": config.templates[name].model_dump() for name in config.wordings}
    return identity(config) | labels | wordings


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
    changed = [key for key in changed if key.endswith(".id") or key.partition(".")[0] + ".id" not in changed]
    changed += [key for key in there if is_named_text(key) and here.get(key, there[key]) != there[key]]
    return [_conflict(key, there.get(key), here.get(key)) for key in changed]


def _conflict(key: str, there: Any, here: Any) -> str:
    if key.startswith("labels."):
        return f"{key} is {there!r} there and {here!r} here"
    if key.startswith("wording ") or key.endswith("chat_template"):
        return f"{key} has other text"
    return f"{key} is {there} there and {here} here"
