"""Every key, with its type and its limits."""

import math
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from pgg_local.errors import suggest
from pgg_local.game.rules import Rules
from pgg_local.game.strategies import STRATEGIES

#: The keys that name the model of seat 0, and that of every other seat.
SEAT_KEYS = ("model", "opponent")
#: The keys that change how a run is analysed, and none of its games.
ANALYSIS_KEYS = ("contrasts", "smallest_effect", "estimator")
#: A number such as 1.000, which is one in some countries and a thousand in others.
THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}\.000")

# vLLM arguments that decide what is asked, or of which model. Each has a key of its own or one right value.
_RESERVED_ARGS = {
    "model": "use model=",
    "tokenizer": "the model's own tokenizer is used",
    "revision": "use model.revision",
    "dtype": "use model.dtype",
    "quantization": "use model.quantization",
    "chat_template": "use model.chat_template",
    "tensor_parallel_size": "use model.gpus",
    "device_ids": "use model.gpus=[0,1]",
    "logprobs_mode": "exact scoring needs raw log-probabilities",
    "generation_config": "sampling is set by temperature alone",
    "override_generation_config": "sampling is set by temperature alone",
    "structured_outputs_config": "answers are constrained by Outlines",
    "enable_lora": "LoRA adapters are not supported, so merge the adapter into its base model",
    "hf_token": "keys are never stored, so set HF_TOKEN in the environment",
    "api_key": "keys are never stored, so set VLLM_API_KEY in the environment",
}
_READ_BY_US: dict[str, Any] = {
    "cache_gb": (int, float),
    "max_model_len": int,
    "pipeline_parallel_size": int,
    "hf_overrides": dict,
}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be a finite number")
    if isinstance(value, str) and re.fullmatch(r"\d+,\d+", value):
        raise ValueError("write numbers without a comma, with a point for decimals")
    return value


def _whole(value: Any) -> Any:
    if isinstance(value, str) and THOUSANDS.fullmatch(value):
        raise ValueError(f"that could mean {value[:-4]} or {value[:-4]}000. Write it with no point")
    return _number(value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_whole)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Text = Annotated[str, Field(pattern=r"\S")]
Sampler = Literal["gumbel", "inverse_cdf"]
Lines = Annotated[list[str], BeforeValidator(_as_list)]


def seat_key(seat: int) -> str:
    """The key that a user writes to change the model of a seat."""
    return SEAT_KEYS[min(seat, 1)]


class Settings(BaseModel):
    """A block of keys, which is immutable and refuses unknown ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class GameSettings(Settings):
    """The `game.*` keys."""

    rounds: Whole = Field(ge=1, le=1000)
    players: Whole = Field(ge=2, le=32)
    # vLLM reports at most 128 chosen tokens, and some vocabularies have a token for each number.
    endowment: Whole = Field(ge=1, le=100)
    multiplier: Real = Field(ge=0, le=1000)

    @property
    def rules(self) -> Rules:
        return Rules(self.rounds, self.players, self.endowment, Fraction(str(self.multiplier)))


class Model(Settings):
    """The player of a seat: a language model with its settings, or a scripted strategy."""

    id: Text
    display_name: Text
    strategy: str | None = None
    revision: Text | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Text | None = None
    chat_template: Text | None = None
    # Stored only where it is set, so that other configs keep their names and their bytes.
    template_args: dict[str, Any] = Field(default={}, exclude_if=operator.not_)
    engine_args: dict[str, Any] = {}
    url: str | None = None
    gpus: Whole | list[Whole] = 1
    needs_gpu: bool = False
    gated: bool = False
    hardware: str | None = None
    memory_gb: Whole = Field(default=64, ge=1)
    time: str = "02:00:00"

    @property
    def is_local(self) -> bool:
        return PurePosixPath(self.id).is_absolute() or PureWindowsPath(self.id).is_absolute()

    @property
    def name(self) -> str:
        """What the tables call it. Never a path, which would differ from machine to machine."""
        return self.display_name if self.is_local else self.id

    @property
    def trusts_code(self) -> bool | None:
        """Whether the Python code that comes with the model may run, or None where the user has not said."""
        return self.engine_args.get("trust_remote_code")

    @property
    def gpu_count(self) -> int:
        return self.gpus if isinstance(self.gpus, int) else len(self.gpus)

    @field_validator("dtype", mode="before")
    @classmethod
    def _long_dtype(cls, value: Any) -> Any:
        short = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
        return short.get(value.lower(), value.lower()) if isinstance(value, str) else value

    @field_validator("strategy")
    @classmethod
    def _known_strategy(cls, value: str | None) -> str | None:
        if value is not None and value not in STRATEGIES:
            raise ValueError(f"no such strategy. {suggest(value, STRATEGIES)}")
        return value

    @field_validator("gpus")
    @classmethod
    def _gpus(cls, value: int | list[int]) -> int | list[int]:
        numbers = [value] if isinstance(value, int) else value
        if min(numbers, default=-1) < 0 or len(set(numbers)) < len(numbers):
            raise ValueError("must be a count, such as 4, or a list of different devices, such as [0,1]")
        return value

    @field_validator("engine_args")
    @classmethod
    def _not_reserved(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(value.keys() & _RESERVED_ARGS.keys()):
            raise ValueError(f"{name} cannot be set here: {_RESERVED_ARGS[name]}")
        for name in sorted(value.keys() & _READ_BY_US.keys()):
            kind, setting = _READ_BY_US[name], value[name]
            if not isinstance(setting, kind) or not (isinstance(setting, dict) or 0 < setting < math.inf):
                raise ValueError(f"{name} must be {'a block of settings' if kind is dict else 'a number above 0'}")
        if not isinstance(value.get("trust_remote_code", False), int | None):
            raise ValueError("trust_remote_code must be true or false")
        return value

    @field_validator("template_args")
    @classmethod
    def _not_the_conversation(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(value.keys() & {"messages", "add_generation_prompt"}):
            raise ValueError(f"{name} cannot be set here, since the game sets it")
        return value

    @field_validator("url")
    @classmethod
    def _plain_url(cls, value: str | None) -> str | None:
        if value is not None:
            parts = urlsplit(value)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("must look like http://HOST:PORT")
            if "@" in parts.netloc or parts.query:
                raise ValueError("must hold no key, since it is stored. Set VLLM_API_KEY in the environment")
        return value


class Dispositions(Settings):
    """The sentence that makes a player collective, neutral or selfish."""

    C: Text
    N: str = ""
    S: Text


class Wording(Settings):
    """The Jinja templates of one way to put the game."""

    system: Text
    dispositions: Dispositions
    result: Text
    question: Text
    reminder: Text | None = None


class Slurm(Settings):
    """The `slurm.*` keys."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    setup: Lines = []
    extra: Lines = []
    throttle: Annotated[Whole, Field(ge=1)] | None = None
    gpus: Annotated[Whole, Field(ge=0)] | None = None
    gpu_type: str | None = None
    gpus_per_node: Whole = Field(default=8, ge=1)
    cpus: Annotated[Whole, Field(ge=1)] | None = None
    memory_gb: Annotated[Whole, Field(ge=1)] | None = None
    requeues: Whole = Field(default=10, ge=0)
    warning_seconds: Whole = Field(default=120, ge=1, le=65_535)
    server_start_minutes: Whole = Field(default=60, ge=1)
    report_partition: str | None = None
    report_time: str = "00:30:00"
    report_memory_gb: Whole = Field(default=16, ge=1)


class Config(Settings):
    """A whole experiment. Outside this package, read its players through `seats`."""

    study: Text
    model: Model
    opponent: Model
    games: Whole = Field(ge=1, le=100_000)
    seed: Whole = Field(ge=0, lt=2**63)
    temperature: Real = Field(ge=0, le=100)
    decoding: Literal["exact", "sample"]
    game: GameSettings
    #: How the Transformers engine draws tokens. It is no key: a run of format 1 keeps `inverse_cdf`.
    sampler: Sampler = Field(default="gumbel", exclude_if=lambda name: name == "gumbel")
    reasoning: bool
    reasoning_tokens: Annotated[Whole, Field(ge=1, le=100_000)] | None = None
    reminder: bool
    conditions: list[Text] = Field(min_length=1)
    pairings: list[str] = Field(min_length=1)
    wordings: list[Text] = Field(min_length=1)
    templates: dict[str, Wording]
    labels: dict[str, Text]
    contrasts: list[tuple[str, str]] | None = None
    smallest_effect: Annotated[Real, Field(gt=0)] | None = None
    estimator: Literal["adjusted", "plain"] | None = Field(default=None, exclude_if=operator.not_)
    precision: Annotated[Real, Field(gt=0)] | None = Field(default=None, exclude_if=operator.not_)
    engine: Literal["auto", "vllm", "transformers", "server"]
    out: Text | None = None
    shard: Whole = Field(ge=0)
    shards: Whole = Field(ge=1, le=10_000)
    slurm: Slurm

    @property
    def seats(self) -> list[Model]:
        """The model of each seat."""
        return [self.model] + [self.opponent] * (self.game.players - 1)

    @property
    def distinct_seats(self) -> dict[int, Model]:
        """Each different model, by the first seat that it takes."""
        seats = self.seats
        return {seat: model for seat, model in enumerate(seats) if model not in seats[:seat]}

    def with_seats(self, seats: Sequence[Model], **changes: Any) -> Self:
        """A copy with these models, and any other keys changed."""
        return self.model_copy(update=dict(zip(SEAT_KEYS, seats, strict=False)) | changes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        players = self.game.players
        for key in ("conditions", "pairings", "wordings"):
            values = getattr(self, key)
            if len(set(values)) < len(values):
                raise ValueError(f"{key} lists {max(values, key=values.count)} twice. List each once")
        for pairing in self.pairings:
            if set(pairing) - set("CNS"):
                raise ValueError(f"pairing {pairing} may hold only C (collective), N (neutral) and S (selfish)")
            if len(pairing) != players:
                raise ValueError(
                    f"pairing {pairing} has {len(pairing)} letters, but game.players is {players}. "
                    f"Give a letter for each seat, as in pairings=[{'N' * players}]"
                )
        for condition in self.conditions:
            if condition not in self.labels:
                raise ValueError(
                    f"condition {condition} has no label. {suggest(condition, self.labels)} "
                    f"To add it, set labels.{condition}=TEXT"
                )
        for pair in self.contrasts or []:
            if pair[0] == pair[1] or not set(pair) <= set(self.conditions):
                raise ValueError(f"contrast [{', '.join(pair)}] must name two of: {', '.join(self.conditions)}")
        if self.shard >= self.shards:
            raise ValueError(f"shard={self.shard} needs shards={self.shard + 1} or more, since shards count from 0")
        return self
