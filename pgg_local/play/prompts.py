"""The text that a seat is sent, from the templates of a wording."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pgg_local.config.schema import Config, Model
from pgg_local.errors import UserError, suggest
from pgg_local.play.design import Cell
from pgg_local.play.replies import answer_format

_ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
_TRAILING_SPACE = re.compile(r"[ \t]+$", re.MULTILINE)


@lru_cache(maxsize=256)
def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    return _ENVIRONMENT.from_string(source), jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(source))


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


class Script:
    """All that one seat of one cell can be told. The condition enters only through the label."""

    def __init__(self, config: Config, cell: Cell, model: Model, disposition: str) -> None:
        self._wording, self._where = config.templates[cell.wording], f"wording {cell.wording}"
        game = config.game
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
        self.question = lru_cache(maxsize=None)(self._question)
        self.reminder = lru_cache(maxsize=None)(self._reminder) if config.reminder else None

    def _render(self, part: str, **values: Any) -> str:
        return render(f"{self._where}: {part}", getattr(self._wording, part), self._values | values)

    def _question(self, round: int) -> str:
        return self._render("question", round=round)

    def _reminder(self, round: int) -> str:
        return self._render("reminder", round=round)

    def result(self, round: int, contribution: int, pool: int, gain: Decimal, total: Decimal) -> str:
        return self._render("result", round=round, contribution=contribution, pool=pool, gain=gain, total=total)


class Scripts:
    """The scripts of an experiment, each made once."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rules = config.game.rules
        self._made: dict[tuple[str, str, bool, str], Script] = {}

    def of(self, cell: Cell, seat: int) -> Script:
        key = (cell.condition, cell.wording, seat == 0, cell.pairing[seat])
        if key not in self._made:
            self._made[key] = Script(self.config, cell, self.config.seats[seat], cell.pairing[seat])
        return self._made[key]
