"""The text that a seat is sent, from the templates of a wording."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pgg_local.config.schema import Config, Model
from pgg_local.errors import UserError, suggest
from pgg_local.game.rules import shown
from pgg_local.game.stages import Contribute
from pgg_local.play.design import Cell
from pgg_local.play.replies import answer_format

#: For each stage, the templates of a wording that ask for the answer and that tell the result.
STAGE_TEMPLATES = {Contribute.name: ("question", "result")}
_ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
_TRAILING_SPACE = re.compile(r"[ \t]+$", re.MULTILINE)


@lru_cache(maxsize=256)
def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    template = _ENVIRONMENT.from_string(source)
    template.globals = dict(template.globals)  # Jinja copies them at each call, which is slow from its own ChainMap.
    return template, jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(source))


def render(where: str, source: str, values: dict[str, Any]) -> str:
    """Fill a user's template. `where` names it in an error."""
    try:
        template, used = _compile(source)
        if not used <= values.keys():
            name = min(used - values.keys())
            raise UserError(f"{where} uses the unknown variable {name}. {suggest(name, values)}")
        text = template.render(values)
    except UserError:
        raise
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"{where} is not a valid template: {str(error).rstrip('.')}. "
            "Put literal {{, {% or {# between {% raw %} and {% endraw %}."
        ) from None
    # A neutral player's missing sentence must leave no trace.
    return _TRAILING_SPACE.sub("", text).strip() if "\n" in text else text.strip()


class SeatPrompts:
    """The texts for one seat of one cell. The condition enters only through the label."""

    def __init__(self, config: Config, cell: Cell, model: Model, disposition: str) -> None:
        self._wording, self._where = config.templates[cell.wording], f"wording {cell.wording}"
        self._reminds, game = config.reminder, config.game
        self._values: dict[str, Any] = {
            "rounds": game.rounds,
            "players": game.players,
            "others": game.players - 1,
            "endowment": game.endowment,
            "multiplier": Decimal(str(game.multiplier).removesuffix(".0")),
        }
        naming = self._values | {"name": model.display_name, "model": model.name}
        self.label = render(f"labels.{cell.condition}", config.labels[cell.condition], naming)
        self._values |= {
            "label": self.label,
            "reasoning": config.reasoning,
            "answer_format": answer_format(config.reasoning),
        }
        sentence = getattr(self._wording.dispositions, disposition)
        self._values["disposition"] = render(f"{self._where}: dispositions.{disposition}", sentence, self._values)
        self.system = self._render("system")
        self._render_cached = cache(self._render)

    def _render(self, part: str, **values: Any) -> str:
        return render(f"{self._where}: {part}", getattr(self._wording, part), self._values | values)

    def question(self, stage: str, round: int) -> str:
        return self._render_cached(STAGE_TEMPLATES[stage][0], round=round)

    def result(self, stage: str, round: int, feedback: Mapping[str, int | Fraction]) -> str:
        values = {name: value if isinstance(value, int) else shown(value) for name, value in feedback.items()}
        return self._render(STAGE_TEMPLATES[stage][1], round=round, **values)

    def reminder(self, round: int) -> str | None:
        return self._render_cached("reminder", round=round) if self._reminds else None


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
