"""The text that a seat is sent, from the templates of a wording."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import jinja2

from pgg_local.columns import join_labels
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.schema import Config
from pgg_local.config.wording import reads
from pgg_local.errors import UserError
from pgg_local.game.formula import exact
from pgg_local.game.rules import nested, player_number, shown
from pgg_local.game.state import Field, FreeText, View
from pgg_local.play.design import Cell
from pgg_local.play.rendering import render, variables
from pgg_local.play.replies import answer_format, quoted_message

# A label that may differ from one seat, player or game to the next.
_PERSONAL = re.compile(r"\{[{%].*\b(seat|role|number|their_\w+|game)\b", re.DOTALL)
# The variables that may differ between two seats that have one model, disposition and label.
_BY_SEAT = "(seat|role|number|other_players|partner)"
_UNTOLD = jinja2.StrictUndefined(hint="it tells the players {{ rounds }}, and game.tell_rounds is false")
_NO_ONE_FORMAT = jinja2.StrictUndefined(hint="the stages ask for different things. Put answer_format in each question")


class _Word(str):
    """A word of the game in a template, where `{% if word %}` would take even "no" for true."""

    def __bool__(self) -> bool:
        raise jinja2.TemplateError(f"it has the word {self!r} where true or false is needed. Compare it with ==")


class _OtherPlayer(dict[str, Any]):
    """What a template knows of another player."""

    def __missing__(self, name: str) -> jinja2.Undefined:
        return _lacking(f"Player {self['number']} has no {name} that this player has learnt")


def _lacking(cause: str) -> jinja2.Undefined:
    advice = "Put it inside an {% if %}. For another seat's value, list it under `reveal`"
    return jinja2.StrictUndefined(hint=f"{cause}. {advice}")


def _written(value: Any) -> Any:
    """A value of the game as a template gets it: points in decimals, and a player's text as one quoted line."""
    if type(value) is Fraction:
        return shown(value)
    if isinstance(value, str):
        return quoted_message(value) if isinstance(value, FreeText) else _Word(value)
    return list(map(_written, value)) if isinstance(value, list) else value


def _written_parameter(value: Any) -> Any:
    """A parameter keeps all the decimals that it was given with."""
    if type(value) is Fraction and exact(float(value)) == value:
        return Decimal(str(float(value)).removesuffix(".0"))
    return _written(value)


def _control_name(display_name: str, model: str, name: str, spare: str = "", *relatives: str) -> str:
    """A name like a model's own, and not of its family.

    It is `name`, or else `spare` if the model is of that family, or of one of `relatives` by the same maker.
    Its words are joined by hyphens if those of the model's `display_name` are.
    """
    families = [re.split(r"[^A-Za-z]", name)[0], *relatives]
    related = spare and any(family.lower() in f"{display_name} {model}".lower() for family in families)
    chosen = spare if related else name
    return chosen.replace(" ", "-") if "-" in display_name and " " not in display_name else chosen


class SeatPrompts:
    """The texts for one seat of one cell. The condition enters only through the labels.

    Each is rendered when it is first needed, so a stored run opens even if one of its templates is refused.
    """

    def __init__(self, prompts: "Prompts", cell: Cell, seat: int, game: int) -> None:
        self._config, self._rules = prompts.config, prompts.rules
        self._cell, self._seat, self._game = cell, seat, game
        self._wording, self._texts = self._config.templates[cell.wording], prompts.texts[cell.wording]
        self._is_papers = isinstance(self._config.game, PublicGoodsSettings)
        self._label_source = self._config.label(cell.condition, cell.wording)
        # Whether the labels or the parameters may change during a game.
        self._varies = bool(self._rules.varying_by_round or re.search(r"\bround\b", self._label_source))
        self._labels: dict[int, dict[int, str]] = {}
        self._values: dict[int, dict[str, Any]] = {}
        self._rendered: dict[object, str] = {}
        #: Each field's words, in the order in which this game lists them. They move one place from game to game.
        self.options = {
            name: field.options[game % len(field.options) :] + field.options[: game % len(field.options)]
            for name, field in self._rules.questions.items()
            if field.options
        }

    def labels(self, round: int) -> dict[int, str]:
        """What each other player is called, by its seat."""
        round = round if self._varies else 1
        if round not in self._labels:
            reader, where = self._config.seats[self._seat], f"labels.{self._cell.condition}"
            values = self._parameters(round) | {"round": round, "game": self._game}
            values |= {"name": reader.display_name, "model": reader.name_in_labels}
            values["control"] = partial(_control_name, reader.display_name, reader.name_in_labels)
            self._labels[round] = {
                seat: render(where, self._label_source, values | {"their_seat": seat, "their_name": other.display_name})
                for seat, other in enumerate(self._config.seats)
                if seat != self._seat
            }
        return self._labels[round]

    def every_label(self) -> list[tuple[str, ...]]:
        """The labels of the other players in each round, or in the first if they never change."""
        return [tuple(self.labels(round + 1).values()) for round in range(self._rules.rounds if self._varies else 1)]

    def label(self, round: int) -> str:
        """The label that all the others share, or else the wording's roster of them."""
        first, *others = set(self.labels(round).values())
        return self._render("roster", self._parameters(round) | self._others(round, {})) if others else first

    def recorded_label(self, round: int) -> str:
        """The label for a table: one, or each other player's. A run of format 1 may hold one that is random."""
        try:
            return join_labels(list(self.labels(round).values()))
        except UserError:
            return self._label_source

    def label_change(self, round: int) -> str:
        """The line that opens a round in which a label is new, since the system prompt keeps those of round 1."""
        if not self._varies or self.labels(round) == self.labels(round - 1):
            return ""
        return self._render("label_change", self.shared_values(round) | {"round": round}) + "\n"

    def reminder(self, round: int) -> str:
        """The paragraph that ends the last turn, if the run has reminders."""
        if self._config.reminder and round not in self._rendered:
            self._rendered[round] = "\n\n" + self._render("reminder", self.shared_values(round) | {"round": round})
        return self._rendered.get(round, "")

    @cached_property
    def system(self) -> str:
        """The system prompt. The rules that the stages add follow it, unless it places `stage_rules` itself."""
        numbering = "strangers.numbering" if self._wording.strangers and self._wording.numbering else "numbering"
        stages = [self._wording.stage_part(stage, "rules") for stage in self._rules.stages]
        parts = ["length", "strangers.rules", numbering, *stages]
        values = self.shared_values(1)
        rules = " ".join(filter(None, (self._render(part, values) for part in parts if part in self._texts)))
        text = self._render("system", values | {"stage_rules": rules})
        return f"{text}\n{rules}" if rules and "stage_rules" not in variables(self._texts["system"]) else text

    def question(self, stage: str, round: int, fields: Sequence[Field], view: View) -> str:
        key = (stage, round, *fields)
        if key in self._rendered:
            return self._rendered[key]
        part = self._wording.stage_part(stage, "question")
        form = answer_format(fields, self.options, self._config.reasoning)
        text = self._render(part, self._known(stage, round, view, settled=False) | {"answer_format": form})
        from_play = {*self._rules.visible(stage, settled=False), "other_players", "partner"}
        if not variables(self._texts[part]) & from_play:
            self._rendered[key] = text
        return text

    def result(self, stage: str, round: int, view: View) -> str:
        """The lines that tell the seat how a stage ended, if there are any. Formats 1 and 2 kept an empty one."""
        values = self._known(stage, round, view, settled=True)
        parts = [self._wording.stage_part(stage, "result")]
        if stage == "contribute" and "contribution" in view.revealed:
            parts.insert(0, "feedback.result")
        lines = [self._render(part, values) for part in parts if part in self._texts]
        return "".join(f"{line}\n" for line in lines if line or self._is_papers)

    def _render(self, part: str, values: Mapping[str, Any]) -> str:
        where = f"wording {self._cell.wording}"
        if not self._is_papers:
            where = f"{self._rules.file}: {where}"
        if part not in self._texts:
            cause = f"labels.{self._cell.condition} needs, since it varies by player or by round"
            raise UserError(f"{where} has no `{part}`, which {cause}. Add it, as in conf/wording/pool.yaml.")
        return render(f"{where}: {part}", self._texts[part], values, hidden=self._rules.names)

    def _parameters(self, round: int) -> dict[str, Any]:
        """The values that no move can change. The round is left out, since the system prompt must not show it."""
        constants = self._rules.constants(round)[self._seat]
        values = nested({name: _written_parameter(value) for name, value in constants.items() if name != "round"})
        values["rounds"] = values["rounds"] if self._config.game.tell_rounds else _UNTOLD
        return values | {"others": self._rules.players - 1, "number": player_number(self._seat)}

    def shared_values(self, round: int) -> dict[str, Any]:
        """What every template sees in a round."""
        round = round if self._varies else 1
        if round not in self._values:
            game, rules = self._config.game, self._rules
            values = self._parameters(round) | self._others(round, {})
            values |= {"label": self.label(round), "reasoning": self._config.reasoning, "options": self.options}
            values |= {"tell_rounds": game.tell_rounds, "end_percent": shown(100 * exact(game.end_chance))}
            values |= {"can_end_early": rules.definition.ends is not None, "answer_format": self._usual_format()}
            if game.population:
                values |= {"population": game.population, "has_roles": rules.has_roles}
                values["has_group_state"] = bool(rules.group_state)
            values["disposition"] = self._render(f"dispositions.{self._cell.pairing[self._seat]}", values)
            self._values[round] = values
        return self._values[round]

    def _usual_format(self) -> str | jinja2.Undefined:
        """The reply that the system prompt may ask for: the one with the contribution, or the only one."""
        asked = [stage.ask for stage in self._rules.stages.values() if stage.ask]
        questions, *others = [ask for ask in asked if "contribution" in ask] or asked
        is_one_form = all(list(ask) == list(questions) for ask in others)
        if not is_one_form or any(question.for_each_other for question in questions.values()):
            return _NO_ONE_FORMAT
        fields = [Field(name, name, name, (), tokens=bool(question.text)) for name, question in questions.items()]
        return answer_format(fields, self.options, self._config.reasoning)

    def _known(self, stage: str, round: int, view: View, settled: bool) -> dict[str, Any]:
        """What a stage's templates see. A value that only other seats have at this point is undefined."""
        values = dict(self.shared_values(round))
        for name in self._rules.visible(stage, settled):
            if name in view.values:
                values[name] = _written(view.values[name])
            else:
                values[name] = _lacking(f"seat {self._seat} has no {name} of its own")
        values["round"] = round
        return values | self._others(round, view.revealed) if view.revealed else values

    @cached_property
    def _parameters_of_others(self) -> list[str]:
        """Those that differ by seat, and any other that a text reads after a dot, as in `other.endowment`."""
        texts, parameters = " ".join(self._texts.values()), self._rules.definition.flat_parameters()
        return [*self._rules.varying_by_seat, *(name for name in parameters if f".{name}" in texts)]

    def _others(self, round: int, revealed: Mapping[str, Mapping[int, Any]]) -> dict[str, Any]:
        """`other_players`, each with its parameters and what was revealed of it. The only other is also `partner`."""
        others, constants = [], self._rules.constants(round)
        for seat, label in self.labels(round).items():
            other = {name: _written_parameter(constants[seat][name]) for name in self._parameters_of_others}
            other |= {name: _written(by_seat[seat]) for name, by_seat in revealed.items() if seat in by_seat}
            others.append(_OtherPlayer(nested(other), number=player_number(seat), label=label))
        return {"other_players": others} | ({"partner": others[0]} if len(others) == 1 else {})


class Prompts:
    """The `SeatPrompts` of an experiment. The games in which a seat is sent the same texts share one."""

    def __init__(self, config: Config) -> None:
        self.config, self.rules = config, config.game.rules
        #: The templates of each wording, by their dotted keys.
        self.texts = {name: wording.texts() for name, wording in config.templates.items()}
        texts = [text for wording in self.texts.values() for part, text in wording.items() if part != "roster"]
        by_seat = config.game.variations or any(reads(text, _BY_SEAT) for text in texts)
        self._alike = [seat if by_seat else config.seats.index(model) for seat, model in enumerate(config.seats)]
        self._made: dict[tuple[Any, ...], SeatPrompts] = {}

    def is_personal(self, cell: Cell) -> bool:
        """Whether the cell's label may depend on the seat, on the other player or on the game's number."""
        return bool(_PERSONAL.search(self.config.label(cell.condition, cell.wording)))

    def tells_seats_apart(self) -> bool:
        """Whether some condition gives two seats with one model different labels, their order aside."""
        config, seats = self.config, self.config.seats
        cells = [Cell(name, config.pairings[0], wording) for name in config.conditions for wording in config.wordings]
        for cell in filter(self.is_personal, cells):
            told = [list(map(sorted, self.of(cell, seat).every_label())) for seat in range(len(seats))]
            if told != [told[seats.index(model)] for model in seats]:
                return True
        return False

    def of(self, cell: Cell, seat: int, game: int = 0) -> SeatPrompts:
        """The texts of a seat. Among strangers, they are those of its role."""
        seat %= self.rules.players
        key = (seat, *self.kind(cell, seat, game))
        if key not in self._made:
            self._made[key] = SeatPrompts(self, cell, seat, game)
        return self._made[key]

    def kind(self, cell: Cell, seat: int, game: int) -> tuple[Any, ...]:
        """What is equal for the seats and games to which the wording says the same. A trial needs one of each kind."""
        kind = (cell.condition, cell.wording, cell.pairing[seat], game % self.rules.word_orders)
        if self.is_personal(cell):
            return (*kind, seat, *SeatPrompts(self, cell, seat, game).every_label())
        return (*kind, self._alike[seat])
