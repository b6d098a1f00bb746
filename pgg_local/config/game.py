"""The `game.*` keys: which game is played, and with what size, stages and parameters."""

import json
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, Tag, ValidationInfo, model_validator

from pgg_local.config.fields import Lines, Real, Settings, Text, Whole, optional
from pgg_local.config.files import bundled, read_yaml
from pgg_local.errors import suggest
from pgg_local.game.definition import GameDefinition, flattened
from pgg_local.game.rules import Rules

PUBLIC_GOODS = "public_goods"
MOST_STRANGERS = 1000
_STAGES = ("talk", "believe", "contribute", "punish", "reward")


def _before_the_end(stop_after: int | None, info: ValidationInfo) -> int | None:
    """A stop after the last round is no stop, and so names the same experiment as none."""
    rounds = info.data.get("rounds")
    if stop_after and rounds and stop_after > rounds:
        raise ValueError(f"it must be at most game.rounds, which is {rounds}")
    return None if stop_after == rounds else stop_after


def _in_whole_groups(population: int | None, info: ValidationInfo) -> int | None:
    """A population of one group never changes, and so names the same experiment as none."""
    players = info.data.get("players")
    if population and players and population % players:
        raise ValueError(f"it must be a multiple of game.players, which is {players}")
    return None if population == players else population


Population = Annotated[Annotated[Whole, Field(ge=2, le=MOST_STRANGERS)] | None, AfterValidator(_in_whole_groups)]
Points = Annotated[Real, Field(ge=0, le=1000)]


class _Size(Settings):
    rounds: Whole = Field(ge=1, le=1000)
    players: Whole = Field(ge=2, le=32)
    stop_after: Annotated[Annotated[Whole, Field(ge=1)] | None, AfterValidator(_before_the_end)] = optional()

    @property
    def played_rounds(self) -> int:
        return self.stop_after or self.rounds

    def _rules(self, definition: str, file: str, stages: list[str], parameters: dict[str, Any]) -> Rules:
        played = {"players": self.players, "rounds": self.rounds, "round": stages, "parameters": parameters}
        return _checked_rules(definition, json.dumps(played), file, self.stop_after)


class RewardSettings(Settings):
    """The `game.reward.*` keys."""

    most: Whole = Field(default=10, ge=1, le=100)
    cost: Points = 1.0
    impact: Points = 1.0


class PunishSettings(RewardSettings):
    """The `game.punish.*` keys."""

    impact: Points = 3.0
    capped: bool = True


class TalkSettings(Settings):
    """The `game.talk.*` keys."""

    tokens: Whole = Field(default=60, ge=1, le=10_000)


class BelieveSettings(Settings):
    """The `game.believe.*` keys."""

    pay: Points = 0.0


class PublicGoodsSettings(_Size):
    """The keys of conf/game/public_goods.yaml in formats 1 and 2, which give such a run its folder name and bytes."""

    name: ClassVar[str] = PUBLIC_GOODS
    # vLLM reports at most 128 chosen tokens, and some vocabularies have a token for each number.
    endowment: Whole = Field(ge=1, le=100)
    multiplier: Points
    stages: Lines = optional(["contribute"])
    feedback: Literal["pool", "individual"] = optional("pool")
    punish: PunishSettings = optional(PunishSettings())
    reward: RewardSettings = optional(RewardSettings())
    talk: TalkSettings = optional(TalkSettings())
    #: These two are only checked here. A run with either is stored as a `FileGameSettings`.
    believe: BelieveSettings = optional(BelieveSettings())
    population: Population = optional()
    end_chance: Real = optional(0.0, ge=0, le=1)
    tell_rounds: bool = optional(True)
    #: Whether even the paper's game is told with the wording's `variant`, as a baseline for a game that always is.
    variant_wording: bool = optional(False)

    @property
    def individual_feedback(self) -> bool:
        return self.feedback == "individual" or bool({"punish", "reward"} & {*self.stages})

    @property
    def changed_parameters(self) -> list[str]:
        """The parameters that differ from the paper's, which a wording may well spell out."""
        usual = json.loads(_public_goods())["parameters"]
        return [name for name in ("endowment", "multiplier") if getattr(self, name) != float(usual[name])]

    @property
    def variations(self) -> dict[str, Any]:
        """The keys in which this game differs in kind from the paper's, with those of each stage that it adds."""
        changed = self.model_dump(exclude={*_Size.model_fields, "endowment", "multiplier"})
        return changed | {name: dict(getattr(self, name)) for name in self.stages if name != "contribute"}

    @property
    def seat_count(self) -> int:
        return self.players

    @property
    def rules(self) -> Rules:
        blocks = {name: dict(getattr(self, name)) for name in ("talk", "believe", "punish", "reward")}
        parameters = {"endowment": self.endowment, "multiplier": self.multiplier, "feedback": self.feedback, **blocks}
        return self._rules(_public_goods(), PUBLIC_GOODS, self.stages, parameters)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.stages:
            if name not in _STAGES:
                raise ValueError(f"there is no stage {name}. {suggest(name, _STAGES)[:-1]}")
        for name in self.model_dump():
            if name in _STAGES and name not in self.stages:
                raise ValueError(f"game.{name} has no effect, since {name} is not in game.stages. Add it there")
        start = [*(name for name in self.stages if name in ("talk", "believe")), "contribute"]
        if self.stages[: len(start)] != start or len(set(self.stages)) < len(self.stages):
            raise ValueError(
                "stages must hold contribute, with any talk or believe before it, and punish or reward after it"
            )
        return self


class FileGameSettings(_Size):
    """Any other game, with its file's rules, so that its run opens without that file. Other keys are parameters."""

    model_config = ConfigDict(extra="allow")

    name: Text
    stages: Lines
    end_chance: Real = optional(0.0, ge=0, le=1)
    tell_rounds: bool = optional(True)
    #: How many seats there are, where they are drawn into new groups of `players` in each round.
    population: Population = optional()
    definition: GameDefinition
    #: Whether the game is told with a wording's `variant`, even if it adds no stage or option that needs it.
    variant_wording: bool = optional(False)
    #: By wording, a key at which the file changes the rules of the game that it builds on, and keeps its text.
    untold_rules: dict[str, str] = optional({})
    #: What an error calls the game. A stored run has only its name.
    file: str | None = Field(default=None, exclude=True)
    #: The parameters of the first file in its chain of `defaults`, by their dotted names. A stored run has none.
    base_parameters: dict[str, Any] | None = Field(default=None, exclude=True)

    @property
    def parameters(self) -> dict[str, Any]:
        return self.definition.parameters | (self.model_extra or {})

    @property
    def changed_parameters(self) -> list[str]:
        """The parameters that differ from those of the file, which a wording may well spell out."""
        usual = self.definition.flat_parameters()
        return [name for name, value in flattened(self.parameters) if value != usual.get(name)]

    @property
    def variations(self) -> dict[str, Any]:
        """All that tells this game from the paper's, besides its size."""
        return self.model_dump(exclude={*_Size.model_fields, "definition", "untold_rules"})

    @property
    def seat_count(self) -> int:
        return self.population or self.players

    @property
    def rules(self) -> Rules:
        return self._rules(self.definition.model_dump_json(), self.file or self.name, self.stages, self.parameters)


def _form(game: Any) -> str:
    has_definition = "definition" in game if isinstance(game, dict) else isinstance(game, FileGameSettings)
    return "file" if has_definition else PUBLIC_GOODS


GameSettings = Annotated[
    Annotated[PublicGoodsSettings, Tag(PUBLIC_GOODS)] | Annotated[FileGameSettings, Tag("file")], Discriminator(_form)
]


@cache
def _public_goods() -> str:
    content = read_yaml(bundled("conf") / "game" / f"{PUBLIC_GOODS}.yaml")
    return json.dumps({key: content[key] for key in content if key in GameDefinition.model_fields})


@lru_cache(maxsize=64)
def _checked_rules(definition: str, played: str, file: str, stop_after: int | None) -> Rules:
    """Rules from JSON, which is a key by which they are checked only once."""
    return Rules(GameDefinition.model_validate(json.loads(definition) | json.loads(played)), file, stop_after)
