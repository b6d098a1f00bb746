"""The keys of a seat's player."""

import hashlib
import math
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pgg_local.config.fields import Real, Settings, Text, Whole, optional
from pgg_local.config.gguf_header import FLOAT_TYPES
from pgg_local.errors import UserError, suggest
from pgg_local.game.strategies import STRATEGIES

#: The key of a scripted player's rule in each stage.
RULE_KEYS = {"talk": "talk_rule", "contribute": "rule", "punish": "punish_rule", "reward": "reward_rule"}
#: The keys that are filled in once it is known whether a model thinks.
THINKING_KEYS = ("thinking", "thinking_tokens", "thinking_open", "thinking_close")
# vLLM arguments that decide what is asked, or of which model. Each has a key of its own or one right value.
_RESERVED_ARGS = {
    **{name: f"use model.{name}" for name in ("revision", "dtype", "quantization", "chat_template")},
    "model": "use model=",
    "tokenizer": "the model's own tokenizer is used",
    "tensor_parallel_size": "use model.gpus",
    "device_ids": "use model.gpus=[0,1]",
    "logprobs_mode": "exact scoring needs raw log-probabilities",
    "generation_config": "sampling is set by temperature alone",
    "override_generation_config": "sampling is set by temperature alone",
    "structured_outputs_config": "answers are constrained by Outlines",
    "enable_lora": "a LoRA adapter is given with model.adapter",
    "hf_token": "keys are never stored, so set HF_TOKEN in the environment",
    "api_key": "keys are never stored, so set VLLM_API_KEY in the environment",
}
# The numbers among them that this package reads too, with their types.
_SIZES: dict[str, Any] = {"cache_gb": int | float, "max_model_len": int, "pipeline_parallel_size": int}
_GGUF_ARGS = {"cache_gb", "concurrency", "max_model_len", "retries", "timeout"}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def is_path(text: str) -> bool:
    """Whether a model's or an adapter's address is a folder. A checked config holds those as absolute paths."""
    return PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()


def file_revision(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _long_dtype(dtype: Any) -> Any:
    return _SHORT_DTYPES.get(dtype.lower(), dtype.lower()) if isinstance(dtype, str) else dtype


def _known_strategy(name: str | None) -> str | None:
    if name is not None and name not in STRATEGIES:
        raise ValueError(f"no such strategy. {suggest(name, STRATEGIES)}")
    return name


def _count_or_devices(gpus: int | list[int]) -> int | list[int]:
    numbers = [gpus] if isinstance(gpus, int) else gpus
    if min(numbers, default=-1) < 0 or len(set(numbers)) < len(numbers):
        raise ValueError("must be a count, such as 4, or a list of different devices, such as [0,1]")
    return gpus


def _engine_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, value in arguments.items():
        if name in _RESERVED_ARGS:
            raise ValueError(f"{name} cannot be set here: {_RESERVED_ARGS[name]}")
        if name in _SIZES and not (isinstance(value, _SIZES[name]) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a number above 0")
    if not isinstance(arguments.get("hf_overrides", {}), dict):
        raise ValueError("hf_overrides must be a block of settings")
    if not isinstance(arguments.get("trust_remote_code"), int | None):
        raise ValueError("trust_remote_code must be true or false")
    return arguments


def _template_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.keys() & {"add_generation_prompt", "messages"}:
        raise ValueError("add_generation_prompt and messages cannot be set here, since the game sets them")
    return arguments


def _plain_url(url: str | None) -> str | None:
    parts = urlsplit(url or "")
    if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
        raise ValueError("must look like http://HOST:PORT")
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no key, since it is stored. Set VLLM_API_KEY in the environment")
    return url


class Steering(Settings):
    """A vector that is added to the output of one block, at every position."""

    #: A safetensors file or a GGUF control vector, whose tensor `direction.N` belongs to block N.
    vector: Text
    layer: Whole = Field(ge=0)
    strength: Real = 1.0
    #: The hash of that file.
    revision: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")

    @property
    def short_hash(self) -> str:
        return self.revision.removeprefix("sha256:")[:12]

    def checked_path(self) -> Path:
        """The vector's file, which must still hold what was hashed."""
        path = Path(self.vector)
        if not path.is_file() or file_revision(path) != self.revision:
            raise UserError(f"{path} no longer holds the steering vector {self.short_hash}. Restore it from a copy.")
        return path

    def __str__(self) -> str:
        return f"steered by {self.strength:.15g} at block {self.layer} ({self.short_hash[:6]})"


class Model(Settings):
    """The player of a seat: a language model with its settings, or a scripted strategy."""

    id: Text
    display_name: Text
    strategy: Annotated[str | None, AfterValidator(_known_strategy)] = None
    revision: Text | None = None
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_long_dtype)] = "auto"
    quantization: Text | None = None
    #: For a GGUF model, how its weights are stored, such as Q4_K_M. It is filled in from the file or the id.
    gguf: Text | None = optional()
    chat_template: Text | None = None
    template_args: Annotated[dict[str, Any], AfterValidator(_template_arguments)] = optional({})
    adapter: Text | None = optional()
    #: A commit of the Hub, or for a folder the hash of its content.
    adapter_revision: Text | None = optional()
    #: The hash of the tokenizer beside the adapter, where that is not the base's. It is filled in from the files.
    adapter_tokenizer_revision: Text | None = optional()
    steering: Steering | None = optional()
    #: Once the model's files are read, this is true if it thinks, and its budget and markers are filled in.
    thinking: bool | Literal["auto"] = optional("auto")
    thinking_tokens: Annotated[Whole, Field(ge=1, le=1_000_000)] | None = optional()
    thinking_temperature: Real = optional(0.6, ge=0, le=100)
    thinking_top_p: Real = optional(0.95, gt=0, le=1)
    thinking_open: Text | None = optional()
    thinking_close: Text | None = optional()
    #: Text that we write just before each answer, for a model that wraps its answers in a marker.
    answer_open: Text | None = optional()
    rule: Text | None = optional()
    punish_rule: Text | None = optional()
    reward_rule: Text | None = optional()
    talk_rule: Text | None = optional()
    #: A scripted player's rule for each field of any game, by the field's name.
    rules: dict[str, Text] = optional({})
    engine_args: Annotated[dict[str, Any], AfterValidator(_engine_arguments)] = Field(default={})
    url: Annotated[str | None, AfterValidator(_plain_url)] = None
    gpus: Annotated[Whole | list[Whole], AfterValidator(_count_or_devices)] = 1
    needs_gpu: bool = False
    gated: bool = False
    hardware: str | None = None
    memory_gb: Whole = Field(default=64, ge=1)
    time: str = "02:00:00"

    @property
    def is_local(self) -> bool:
        return is_path(self.id)

    @property
    def scripted(self) -> bool:
        return bool(self.strategy or self.rule or self.rules)

    @property
    def thinks(self) -> bool:
        return self.thinking is True

    @property
    def steers(self) -> bool:
        """Whether a vector is added. At strength 0 it is the bare model."""
        return bool(self.steering and self.steering.strength)

    @property
    def name(self) -> str:
        """What the tables call it. Never a path, which would differ from machine to machine."""
        name = self.name_in_labels
        if self.gguf:
            name += f" {self.gguf}" if self.is_local else f":{self.gguf}"
        return f"{name} {self.steering}" if self.steers else name

    @property
    def name_in_labels(self) -> str:
        """What a label may call it. Steering or quantisation must change no prompt, which has an effect of its own."""
        name = self.display_name if self.is_local else self.id.removesuffix(f":{self.gguf}")
        if self.adapter:
            name += f" + {PureWindowsPath(self.adapter).name}"  # This splits at either kind of slash.
        return name

    @property
    def trusts_code(self) -> bool | None:
        """Whether the Python code that comes with the model may run, or None where the user has not said."""
        return self.engine_args.get("trust_remote_code")

    @property
    def gpu_count(self) -> int:
        return self.gpus if isinstance(self.gpus, int) else len(self.gpus)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.strategy and self.rule:
            raise ValueError(f"{self.id} has both a strategy and a rule. Start from a model file of your own")
        if not self.scripted and any(getattr(self, key) for key in RULE_KEYS.values()):
            raise ValueError(f"a stage's rule is for a scripted player, and {self.id} has no rule. Add `rule:`")
        if self.scripted and (self.adapter or self.steering or self.thinks or self.thinking_tokens):
            raise ValueError(f"{self.id} is scripted, so it takes no adapter or steering, and cannot think")
        if self.steers and self.url:
            raise ValueError(f"{self.id} has a url, and a server cannot steer. Leave out the url")
        if self.adapter_revision and not self.adapter:
            raise ValueError("adapter_revision has no effect without an adapter")
        if self.thinking is False and self.thinking_tokens:
            raise ValueError("thinking_tokens has no effect with thinking=false")
        if 0 < self.thinking_temperature < 0.01:
            raise ValueError("thinking_temperature is too near 0 to sample at. Use 0, or 0.01 or more")
        if self.gguf and (keys := self._beyond_gguf(self.gguf)):
            raise ValueError(f"{self.id} is a GGUF model, which takes no {keys[0]}. Leave it out, or use safetensors")
        return self

    def _beyond_gguf(self, file_type: str) -> list[str]:
        keys = [key for key in ("adapter", "steering", "quantization") if getattr(self, key)]
        if self.dtype not in ("auto", FLOAT_TYPES.get(file_type)):
            keys.append(f"dtype={self.dtype}")
        if self.gpu_count > 1:
            keys.append(f"gpus={self.gpus}")
        return keys + [f"engine_args.{name}" for name in sorted(self.engine_args.keys() - _GGUF_ARGS)]
