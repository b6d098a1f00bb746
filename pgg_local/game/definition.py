"""The keys of a game file that give its rules. Its texts are read as wordings, in `config`."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pgg_local.game.formula import Formula

# The signs and quotes of a formula that was copied from a paper or a word processor.
_TYPESET = str.maketrans("\u2013\u2212\u00d7\u201c\u201d\u2018\u2019", "--*\"\"''")


def _formula(value: Any) -> Formula:
    if isinstance(value, Formula):
        return value
    if not isinstance(value, str | int | float):
        raise ValueError("must be a formula. Put quotes around one that starts with [ or holds a colon")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", str(value).strip()):
        raise ValueError("that could mean a thousand times more. Write it with no point")
    return Formula(str(value).strip().translate(_TYPESET))


def _condition(formula: Formula) -> Formula:
    """Any number but 0 counts as true, so `who: 1` would ask every seat, and `ends: 5` would end round 1."""
    if not formula.names and formula.source.lower() not in ("true", "false"):
        raise ValueError("must be a test, such as `role == 1`, `role in [0, 2]` or `round == 5`")
    return formula


def _matching(pattern: str, problem: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} {problem}")
        return text

    return AfterValidator(check)


def _always(names: Any) -> Any:
    """`reveal: x` and `reveal: [x]` are short for `reveal: {x: true}`."""
    names = [names] if isinstance(names, str) else names
    return dict.fromkeys(map(str, names), True) if isinstance(names, list) else names


Rule = Annotated[Formula, pydantic.PlainValidator(_formula), pydantic.PlainSerializer(lambda formula: formula.source)]
Condition = Annotated[Rule, AfterValidator(_condition)]
Name = Annotated[str, _matching(r"[^\W\d_]\w*", "is not a name. Use letters, digits and _, and start with a letter")]
Names = Annotated[list[Name], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
# A word stands between quotes in a reply, and is spelt by the model, so it must need no escape.
Word = Annotated[str, _matching(r"\w([\w '.+-]*\w)?", "cannot be an answer. Use letters, digits, spaces and hyphens")]


class _Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, serialize_by_alias=True)


class FieldRule(_Block):
    """An entry of `ask` or `draw`: a whole number in a range, one of some words, or free text."""

    lowest: Rule = Field(default=Formula("0"), alias="from")
    highest: Rule | None = Field(default=None, alias="to")
    options: list[Word] | None = Field(default=None, min_length=1)
    #: The most tokens of a text.
    text: Rule | None = None
    for_each_other: bool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.highest, self.options, self.text].count(None) != 2:
            raise ValueError("needs exactly one of `to`, `options` and `text`")
        if self.highest is None and self.lowest.source != "0":
            raise ValueError("`from` goes with `to`")
        if self.options and len(set(self.options)) < len(self.options):
            raise ValueError(f"lists the option {max(self.options, key=self.options.count)} twice")
        return self


class Stage(_Block):
    """One step of a round. Lots are drawn, the seats that are asked answer at the same time, and all are paid."""

    #: Another stage. Where a round has that one, it ends with this one, which need not be listed.
    played_with: Name | None = Field(default=None, exclude_if=lambda name: name is None)
    who: Condition = Formula("True")
    draw: dict[Name, FieldRule] = {}
    show: Names = []
    ask: dict[Name, FieldRule] = {}
    let: dict[Name, Rule] = {}
    pay: Rule | None = None
    tell: Names = []
    #: The values of the other seats that a seat learns, each with the condition under which it does.
    reveal: Annotated[dict[Name, Condition], BeforeValidator(_always)] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(question.text for question in self.draw.values()):
            raise ValueError("a text cannot be drawn by lot")
        names = [*self.draw, *self.ask, *self.let]
        if len(set(names)) < len(names):
            raise ValueError(f"{max(names, key=names.count)} is set twice. Give each value a name of its own")
        return self


class OutcomeRule(_Block):
    """An entry of `outcomes`: a number for a seat in a round, which the analysis compares between conditions."""

    #: What figures and sentences call it, where its name will not do.
    about: str | None = None
    who: Condition = Formula("True")
    value: Rule
    #: The bounds of one round's value.
    range: tuple[Rule, Rule]
    over_rounds: Literal["mean", "sum"] = "mean"
    #: Its mean or sum over a game in which all play for themselves, and over one in which all play for the group.
    selfish: Rule | None = None
    cooperative: Rule | None = None

    @model_validator(mode="after")
    def _both_ends(self) -> Self:
        if (self.selfish is None) != (self.cooperative is None):
            raise ValueError("needs both `selfish` and `cooperative`, or neither")
        return self


class GameDefinition(_Block):
    """A game's rules, with the values that its players, rounds, stages and parameters have in one run."""

    about: str = ""
    players: int = Field(ge=2, le=32)
    rounds: int = Field(default=10, ge=1, le=1000)
    #: Each is a number, true or false, a word, a formula, a list of those by seat, or a block of more parameters.
    parameters: dict[Name, Any] = {}
    state: dict[Name, Rule] = {}
    round: Names = Field(min_length=1)
    stages: dict[Name, Stage] = Field(min_length=1)
    ends: Condition | None = None
    outcomes: dict[Name, OutcomeRule] = Field(min_length=1)

    @property
    def played(self) -> list[str]:
        """The stages of a round, in order: those that are listed, and then those that are played with them."""
        added = [name for name, stage in self.stages.items() if stage.played_with in self.round]
        return list(dict.fromkeys([*self.round, *added]))

    def flat_parameters(self) -> dict[str, Any]:
        """The parameters by the names that formulas use, which are dotted for those in a block."""
        return dict(flattened(self.parameters))

    def with_sources(self, names: Iterable[str]) -> set[str]:
        """`names`, and the parameters from which any of them is worked out. A parameter reads only those before it."""
        reached = set(names)
        for name, value in reversed(self.flat_parameters().items()):
            if name in reached:
                reached.update(re.findall(r"[^\W\d][\w.]*", str(value)))
        return reached


def formulas(part: object, key: str = "") -> Iterator[tuple[str, Formula]]:
    """The formulas in the part of a definition that stands at `key`, each with its own key."""
    if isinstance(part, BaseModel):
        part = {field.alias or name: getattr(part, name) for name, field in type(part).model_fields.items()}
    if isinstance(part, Formula):
        yield key, part
    elif isinstance(part, dict):
        for name, inner in part.items():
            yield from formulas(inner, f"{key}.{name}")
    elif isinstance(part, list | tuple):
        for inner in part:
            yield from formulas(inner, key)


def names_read(part: object) -> set[str]:
    """The names that the formulas in some part of a definition read."""
    return {name for _, formula in formulas(part) for name in formula.names}


def words_compared(part: object, name: str) -> list[str]:
    """The quoted words with which those formulas compare `name`."""
    return sorted({word for _, formula in formulas(part) for other, word in formula.compared if other == name})


def flattened(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested blocks, with its dotted key."""
    for name, value in block.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
