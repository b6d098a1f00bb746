"""The parts of a wording: the Jinja templates of one way to put the game."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, Self

import jinja2
from pydantic import ConfigDict, model_validator

from pgg_local.config.fields import Settings, Text, optional
from pgg_local.game.definition import flattened

#: The parts that every wording has, or may have in the paper's game. A run can gain any other part later.
BASIC_PARTS = ("system", "dispositions", "result", "question", "reminder")
_ENVIRONMENT = jinja2.Environment()


@lru_cache(maxsize=512)
def code_in(template: str) -> str:
    """A template without its plain text and comments. Of an unsound one, which is refused later, it is the start."""
    tokens = []
    with suppress(jinja2.TemplateSyntaxError):
        for _, kind, text in _ENVIRONMENT.lex(template):
            if kind not in ("data", "comment"):
                tokens.append(text)
    return "".join(tokens)


def reads(template: str, name: str) -> bool:
    """Whether a template has the variable `name`, which may be a pattern."""
    return bool(re.search(rf"(?<![\w.]){name}\b", code_in(template)))


class Dispositions(Settings):
    """The sentence that makes a player collective, neutral or selfish. Any other capital letter adds a persona."""

    model_config = ConfigDict(extra="allow")

    C: Text
    N: str = ""
    S: Text

    @model_validator(mode="after")
    def _letters(self) -> Self:
        for letter, sentence in (self.model_extra or {}).items():
            if not re.fullmatch("[A-Z]", letter):
                raise ValueError(f"{letter} is not one capital letter from A to Z")
            if not isinstance(sentence, str) or not sentence.strip():
                raise ValueError(f"{letter} needs a sentence")
        return self


class VariantParts(Settings):
    """What replaces `system` and `question` in any game but the paper's."""

    system: Text
    question: Text | None = None


class FeedbackText(Settings):
    """The rule that contributions are shown, and the line that shows them."""

    rules: Text
    result: Text


class StageText(FeedbackText):
    """A stage's paragraph in the system prompt, its question, and what a player is told after it."""

    question: Text


class StrangersText(Settings):
    """The rule that groups are drawn anew in each round, and what then stands in place of `numbering`."""

    rules: Text
    numbering: Text


class StageParts(Settings):
    """The same for a stage of any game. A stage that asks nobody has no question, and any may have no result."""

    rules: Text | None = optional()
    question: Text | None = optional()
    result: Text | None = optional()


class Wording(Settings):
    """A wording file. A run stores only the parts that its game uses."""

    system: Text
    dispositions: Dispositions
    #: The result and the question of the stage `contribute`.
    result: Text | None = None
    question: Text | None = None
    reminder: Text | None = None
    #: Labels in the wording's own language, by condition.
    labels: dict[str, Text] = optional({})
    #: What stands for the label where the other players' labels differ.
    roster: Text | None = optional()
    variant: VariantParts | None = optional()
    length: Text | None = optional()
    numbering: Text | None = optional()
    strangers: StrangersText | None = optional()
    feedback: FeedbackText | None = optional()
    talk: StageText | None = optional()
    punish: StageText | None = optional()
    reward: StageText | None = optional()
    #: The line that opens a round in which a label has changed.
    label_change: Text | None = optional()
    #: The texts of any stage, by its name. They come before the parts above that are for one stage.
    stages: dict[str, StageParts] = optional({})

    def texts(self) -> dict[str, str]:
        """Every template, by its dotted key."""
        return {key: text for key, text in flattened(self.model_dump()) if text is not None}

    def reads(self, name: str, *parts: str) -> bool:
        """Whether a template has the variable `name`. With `parts`, only templates whose keys end in one count."""
        return any(reads(text, name) for key, text in self.texts().items() if key.endswith(parts or ""))

    def stage_part(self, stage: str, part: Literal["rules", "question", "result"]) -> str:
        """The dotted key at which a stage has its rules, its question or its result, if it has them."""
        if getattr(self.stages.get(stage), part, None) or stage not in ("contribute", "talk", "punish", "reward"):
            return f"stages.{stage}.{part}"
        if stage == "contribute":
            return "feedback.rules" if part == "rules" else part
        return f"{stage}.{part}"

    def parts(self) -> dict[str, Any]:
        """The basic parts together, under "", and each other one by its dotted name."""
        others = self.model_dump()
        basic = {name: others.pop(name) for name in BASIC_PARTS}
        personas = {
            f"dispositions.{letter}": basic["dispositions"].pop(letter)
            for letter in self.dispositions.model_extra or {}
        }
        labels = {f"labels.{name}": text for name, text in others.pop("labels", {}).items()}
        return {"": basic, **personas, **labels, **others}

    def completed_by(self, other: "Wording") -> "Wording":
        """This wording, with the parts that only `other` has."""
        own, more = self.model_dump(), other.model_dump()
        blocks = {name: more.get(name, {}) | own.get(name, {}) for name in ("dispositions", "labels")}
        return Wording.model_validate(more | own | blocks)
