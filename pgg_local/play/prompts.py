"""The text that a seat is sent, from the templates of a wording."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import jinja2
import jinja2.meta

from pgg_local import sandbox
from pgg_local.config.schema import Config, Model
from pgg_local.errors import UserError, suggest
from pgg_local.game.rules import shown
from pgg_local.game.stages import Contribute
from pgg_local.play.design import Cell
from pgg_local.play.names import control_name
from pgg_local.play.replies import answer_format

#: For each stage, the templates of a wording that ask for the answer and that tell the result.
STAGE_TEMPLATES = {Contribute.name: ("question", "result")}
_ENVIRONMENT = sandbox.Bounded(undefined=jinja2.StrictUndefined)
_TRAILING_SPACE = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)


@lru_cache(maxsize=256)
def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    template = sandbox.compile_bounded(_ENVIRONMENT, source)
    return template, jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(source))


def render(where: str, source: str, values: dict[str, Any]) -> str:
    """Fill a user's template. `where` names it in an error."""
    try:
        template, used = _compile(source)
        if not used <= values.keys():
            name = min(used - values.keys())
            raise UserError(f"{where} uses the unknown variable {name}. {suggest(name, values)}")
        text = sandbox.render_bounded(template, values)
        text.encode()  # Half a surrogate pair cannot be sent or stored.
    except UserError:
        raise
    except sandbox.LimitError as error:
        raise UserError(f"{where} cannot be used: {error}.") from None
    except Exception as error:  # A template can raise whatever the methods of its values can.
        when = f" in round {values['round']}" if "round" in values else ""
        cause = str(error).rstrip(".") if isinstance(error, jinja2.TemplateError) else repr(error)
        is_syntax = isinstance(error, jinja2.TemplateSyntaxError)
        fix = " Put literal {{, {% or {# between {% raw %} and {% endraw %}." if is_syntax else ""
        raise UserError(f"{where} is not a valid template{'' if is_syntax else when}: {cause:.200}.{fix}") from None
    # A neutral player's missing sentence must leave no trace.
    return _TRAILING_SPACE.sub("", text).strip() if "\n" in text else text.strip()


class SeatPrompts:
    """The texts for one seat of one cell. The condition enters only through the label.

    Each is rendered when it is first needed, so a stored run opens even if one of its templates is refused.
    """

    def __init__(self, config: Config, cell: Cell, model: Model, disposition: str) -> None:
        self._config, self._cell, self._model, self._disposition = config, cell, model, disposition
        self._wording, self._where = config.templates[cell.wording], f"wording {cell.wording}"
        self._rules: dict[str, Any] = {
            "rounds": config.game.rounds,
            "players": config.game.players,
            "others": config.game.players - 1,
            "endowment": config.game.endowment,
            "multiplier": Decimal(str(config.game.multiplier).removesuffix(".0")),
        }
        self._render_cached = cache(self._render)

    @cached_property
    def label(self) -> str:
        naming = self._rules | {"name": self._model.display_name, "model": self._model.name}
        naming["control"] = partial(control_name, self._model.display_name, self._model.name)
        return render(f"labels.{self._cell.condition}", self._config.labels[self._cell.condition], naming)

    @cached_property
    def recorded_label(self) -> str:
        """The label for a table. A run of format 1 may hold one that is random, and then this is its template."""
        try:
            return self.label
        except UserError:
            return self._config.labels[self._cell.condition]

    @cached_property
    def system(self) -> str:
        return self._render("system")

    @cached_property
    def _values(self) -> dict[str, Any]:
        reasoning, letter = self._config.reasoning, self._disposition
        values = self._rules | {"label": self.label, "reasoning": reasoning, "answer_format": answer_format(reasoning)}
        sentence = getattr(self._wording.dispositions, letter)
        return values | {"disposition": render(f"{self._where}: dispositions.{letter}", sentence, values)}

    def _render(self, part: str, **values: Any) -> str:
        return render(f"{self._where}: {part}", getattr(self._wording, part), self._values | values)

    def question(self, stage: str, round: int) -> str:
        return self._render_cached(STAGE_TEMPLATES[stage][0], round=round)

    def result(self, stage: str, round: int, feedback: Mapping[str, int | Fraction]) -> str:
        values = {name: value if isinstance(value, int) else shown(value) for name, value in feedback.items()}
        return self._render(STAGE_TEMPLATES[stage][1], round=round, **values)

    def reminder(self, round: int) -> str | None:
        return self._render_cached("reminder", round=round) if self._config.reminder else None


class Prompts:
    """The `SeatPrompts` of an experiment, each made once."""

    def __init__(self, config: Config) -> None:
        self.config, self.rules, self._seats = config, config.game.rules, config.seats
        self._made: dict[tuple[str, ...], SeatPrompts] = {}

    def of(self, cell: Cell, seat: int) -> SeatPrompts:
        model, disposition = self._seats[seat], cell.pairing[seat]
        key = (cell.condition, cell.wording, model.id, model.display_name, disposition)
        if key not in self._made:
            self._made[key] = SeatPrompts(self.config, cell, model, disposition)
        return self._made[key]
