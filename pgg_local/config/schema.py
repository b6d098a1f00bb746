"""The keys of an experiment, with their types and limits."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, model_validator

from pgg_local.config.fields import Lines, Real, Settings, Text, Whole, optional
from pgg_local.config.game import GameSettings
from pgg_local.config.model import Model as Model
from pgg_local.config.wording import Wording, reads
from pgg_local.errors import suggest

#: The keys that name the model of seat 0, and that of every other seat.
SEAT_KEYS = ("model", "opponent")
#: The keys that change how a run is analysed, and none of its games.
ANALYSIS_KEYS = ("contrasts", "smallest_effect", "estimator")

Sampler = Literal["gumbel", "inverse_cdf"]


class Slurm(Settings):
    """The `slurm.*` keys."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    setup: Lines = Field(default=[])
    extra: Lines = Field(default=[])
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
    """A whole experiment. Its seats are stored as `model`, `opponent` and, if need be, `later_seats`."""

    study: Text
    games: Whole = Field(ge=1, le=100_000)
    seed: Whole = Field(ge=0, lt=2**63)
    temperature: Real = Field(ge=0, le=100)
    decoding: Literal["exact", "sample"]
    game: GameSettings
    #: The model of each seat. If only two are given, the second takes every seat but the first.
    seats: list[Model] = Field(min_length=2)
    #: How the Transformers engine draws tokens. It is no key: a run of format 1 keeps `inverse_cdf`.
    sampler: Sampler = optional("gumbel")
    reasoning: bool
    reasoning_tokens: Annotated[Whole, Field(ge=1, le=100_000)] | None = None
    reminder: bool
    conditions: list[Text] = Field(min_length=1)
    pairings: list[str] = Field(min_length=1)
    wordings: list[Text] = Field(min_length=1)
    #: The parts of each wording that this game uses.
    templates: dict[str, Wording]
    #: The user's own wordings in whole, for keys that need other parts. It is no key, and only `requests/` stores it.
    wording_files: dict[str, Wording] = Field(default={}, exclude=True)
    labels: dict[str, Text]
    contrasts: list[tuple[str, str]] | None = None
    smallest_effect: Annotated[Real, Field(gt=0)] | None = None
    estimator: Literal["adjusted", "plain"] | None = optional()
    precision: Annotated[Real, Field(gt=0)] | None = optional()
    engine: Literal["auto", "vllm", "transformers", "server", "llamacpp"]
    out: Text | None = None
    shard: Whole = Field(ge=0)
    shards: Whole = Field(ge=1, le=10_000)
    slurm: Slurm

    @property
    def needs_seat_list(self) -> bool:
        """Whether the seats are more varied than `model` and `opponent` can say."""
        return any(model != self.seats[1] for model in self.seats[2:])

    @property
    def is_exact(self) -> bool:
        """Whether nothing is sampled before the default outcome, so that the stored distributions give its mean."""
        rules = self.game.rules
        outcome = next(iter(rules.outcomes.values()))
        models = [self.seats[seat] for seat in outcome.seats if not self.seats[seat].scripted]
        writes = any(self.reasoning or model.thinks for model in models)
        has_distributions = self.decoding == "exact" and self.estimator != "plain" and not writes
        return has_distributions and rules.rounds == 1 and outcome.opens_game

    @property
    def exact_games(self) -> int | None:
        """The games a cell that an exact run needs: one for each order of the words, unless labels vary by game."""
        return self.game.rules.word_orders if self.is_exact and not self.labels_vary_by_game else None

    @property
    def labels_vary_by_game(self) -> bool:
        """Whether the label of some condition depends on the game's number."""
        labels = (self.label(condition, wording) for condition in self.conditions for wording in self.wordings)
        return any(reads(label, "game") for label in labels)

    def seat_key(self, seat: int) -> str:
        """The key that a user writes to change the model of a seat."""
        return f"seats.{seat}" if self.needs_seat_list else SEAT_KEYS[min(seat, 1)]

    def label(self, condition: str, wording: str) -> str:
        """The template of a condition's label: the wording's own, if it has one."""
        return self.templates[wording].labels.get(condition) or self.labels[condition]

    @property
    def distinct_seats(self) -> dict[int, Model]:
        """Each different model, by the first seat that it takes."""
        return {seat: model for seat, model in enumerate(self.seats) if model not in self.seats[:seat]}

    def with_seats(self, seats: Sequence[Model], **changes: Any) -> Self:
        """A copy with these models, and any other keys changed."""
        return self.model_copy(update={"seats": _filled(seats, self.game.players)} | changes)

    @model_validator(mode="before")
    @classmethod
    def _read_stored_seats(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "seats" in stored:
            return stored
        settings = dict(stored)
        later = settings.pop("later_seats", [])
        if not isinstance(later, list):
            raise ValueError("later_seats must be a list")
        settings["seats"] = [settings.pop("model", None), settings.pop("opponent", None), *later]
        return settings

    @pydantic.model_serializer(mode="wrap")
    def _store_seats(self, serialize: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        settings: dict[str, Any] = serialize(self)
        if "seats" not in settings:
            return settings
        first = {"study": settings.pop("study")} if "study" in settings else {}
        first["model"], first["opponent"], *later = settings.pop("seats")
        if self.needs_seat_list:
            first["later_seats"] = later
        return first | settings

    @pydantic.field_validator("seats")
    @classmethod
    def _a_model_for_each_seat(cls, seats: list[Model], info: pydantic.ValidationInfo) -> list[Model]:
        return _filled(seats, info.data["game"].players) if "game" in info.data else seats

    @pydantic.field_validator("pairings")
    @classmethod
    def _a_letter_for_each_seat(cls, pairings: list[str], info: pydantic.ValidationInfo) -> list[str]:
        players = info.data["game"].players if "game" in info.data else 1
        return [pairing.upper() * (players if len(pairing) == 1 else 1) for pairing in pairings]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        players = self.game.players
        for key in ("conditions", "pairings", "wordings"):
            values = getattr(self, key)
            if len(set(values)) < len(values):
                raise ValueError(f"{key} lists {max(values, key=values.count)} twice. List each once")
        if len(self.seats) != players:
            raise ValueError(f"seats lists {len(self.seats)} players, but game.players is {players}. Leave that out")
        for pairing in self.pairings:
            if len(pairing) != players:
                raise ValueError(
                    f"pairing {pairing} has {len(pairing)} letters, but game.players is {players}. "
                    f"Give a letter for each seat, as in pairings=[{'N' * players}]"
                )
        if self.shard >= self.shards:
            raise ValueError(f"shard={self.shard} needs shards={self.shard + 1} or more, since shards count from 0")
        return self

    @model_validator(mode="after")
    def _known_conditions(self) -> Self:
        for condition in self.conditions:
            if condition not in self.labels:
                near = suggest(condition, self.labels)
                raise ValueError(f"condition {condition} has no label. {near} To add it, set labels.{condition}=TEXT")
        for pair in self.contrasts or []:
            if pair[0] == pair[1] or not set(pair) <= set(self.conditions):
                raise ValueError(f"contrast [{', '.join(pair)}] must name two of: {', '.join(self.conditions)}")
        return self


def _filled(seats: Sequence[Model], players: int) -> list[Model]:
    return [seats[0]] + [seats[1]] * (players - 1) if len(seats) == 2 else list(seats)
