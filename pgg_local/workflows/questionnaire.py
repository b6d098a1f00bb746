"""The questions that `probe` reads from files: those put after stored histories, and those on comprehension."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import pydantic

from pgg_local.analysis.games import in_order
from pgg_local.columns import ASK, COPIES, FOLLOW, OWN_NAME, PAYOFFS
from pgg_local.config.fields import Settings, Text, Whole
from pgg_local.config.files import Unquoted, bundled, read_yaml
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.identity import seat_names
from pgg_local.config.schema import Model
from pgg_local.config.validation import validate
from pgg_local.engines.messages import Message
from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import Name, Rule, Word
from pgg_local.game.formula import Formula, FormulaError, whole
from pgg_local.game.rules import Rules, seated
from pgg_local.game.state import MOST_ANSWERS, Field
from pgg_local.play import design, draws, replies
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game, Round
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.play.rendering import evaluate, render, variables
from pgg_local.workflows.plan import playing_models
from pgg_local.workflows.questions import Legal, Probe

_LARGEST_ANSWER = 100  # The largest answer to a question on the payoffs.
_OTHER_NAMES = 5
_MOST_VARIANTS = 1000
# The probe that each question of conf/questions.yaml belongs to.
_BUILT_IN = {"follow": FOLLOW, "copies": COPIES, "copy": COPIES}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?")


@cache
def _texts() -> dict[str, Any]:
    return read_yaml(bundled("conf") / "probes.yaml")


def fill(name: str, **values: Any) -> str:
    """One of the texts of conf/probes.yaml."""
    return render(name, _texts()[name], values)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


class QuestionRule(Settings):
    """An entry of `questions`: a text, with a whole number in a range or one of some words for its answer."""

    text: Text
    lowest: Rule = pydantic.Field(default=Formula("0"), alias="from")
    highest: Rule | None = pydantic.Field(default=None, alias="to")
    options: list[Word] | None = None
    #: Variables of the text, each with a list of values or an expression that gives one. All combinations are asked.
    variants: dict[Name, Any] = pydantic.Field(default={}, alias="for")
    #: The numbers of rounds after which it is asked, in place of one that is drawn for each game.
    after: Annotated[list[Whole] | None, pydantic.BeforeValidator(_listed)] = pydantic.Field(default=None, min_length=1)
    for_each_other: bool = False

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.highest is None) == (self.options is None):
            raise ValueError("needs exactly one of `to` and `options`")
        if self.options is not None and self.lowest.source != "0":
            raise ValueError("`from` goes with `to`")
        if self.options is not None and len(set(self.options)) < max(len(self.options), 2):
            raise ValueError("needs two or more options, each listed once")
        return self


class QuestionFile(Settings):
    """The file of `probe --ask`."""

    questions: dict[Name, QuestionRule] = pydantic.Field(min_length=1)


class History(NamedTuple):
    """The rounds of the stored game `played`, as one seat would have seen them under the label of `told`."""

    played: GameKey
    told: GameKey
    seat: int
    rounds: Sequence[Round]

    @property
    def role(self) -> int:
        """Its entry in the config's seats and in the pairing, which repeat through a population."""
        return self.seat % len(self.told.pairing)

    def columns(self, probe: str, round: int) -> dict[str, Any]:
        """What places a probe of this seat in probes.parquet."""
        row = self.told._asdict() | {"probe": probe, "played_condition": self.played.condition}
        return row | {"round": round, "seat": self.seat, "disposition": self.told.pairing[self.role]}


class Measure(NamedTuple):
    """The terms in which an answer is reported: a number for each legal answer, and the width of their range."""

    name: str
    by_answer: Sequence[float]
    width: float


def answer_measures(name: str, legal: Legal) -> list[Measure]:
    """A number as it stands, and for words the chance of each. Of two words, the first tells all."""
    if isinstance(legal, range):
        return [Measure(f"answer to {name}", legal, len(legal) - 1)]
    words = legal[:1] if len(legal) == 2 else legal
    return [Measure(f"chance that {name} is {word}", [float(other == word) for other in legal], 1) for word in words]


class Questionnaire:
    """The questions of one file. Each follows a history as one more turn, which no game ever sees.

    They ask what a model believes and not how it plays, so they are scored at temperature 1, with no reasoning first.
    """

    def __init__(self, prompts: Prompts, levels: int, path: Path | None = None) -> None:
        """Read a user's file, or else the built-in one. `levels` is the length of the variable `amounts`."""
        self._prompts, self._rules, self._config, self._levels = prompts, prompts.rules, prompts.config, levels
        self._path = path or bundled("conf") / "questions.yaml"
        self._questions = validate(QuestionFile, read_yaml(self._path), self._path).questions
        self._kinds = dict.fromkeys(self._questions, ASK) if path else _BUILT_IN
        self._roles = playing_models(self._config, self._config.seats).keys() & design.deciding_seats(self._rules)
        if path:
            self._check()

    def _check(self) -> None:
        """Refuse the file's mistakes, by putting each question to every seat before its first move."""
        if not self._roles:
            raise UserError("only a language model can answer questions, and every player of this run is scripted.")
        rounds = self._config.game.played_rounds
        for name, rule in self._questions.items():
            if not all(0 <= after <= rounds for after in rule.after or ()):
                raise self._error(f"{name}.after", f"each must be from 0 to the game's {rounds} rounds.")
            for cell, seat in itertools.product(design.cells(self._config), sorted(self._roles)):
                key = GameKey(*cell, 0)
                list(self._ask(name, History(key, key, seat, []), Game(self._prompts, key)))

    def probes(self, history: History, drawn: int) -> Iterator[Probe]:
        """Every question, after the rounds that it lists, or else after the `drawn` number of rounds."""
        if history.role not in self._roles:
            return
        for after in range(len(history.rounds) + 1):
            due = [name for name, rule in self._questions.items() if after in (rule.after or [drawn])]
            if due:
                game = Game.after(self._prompts, history.told, history.rounds[:after])
                for name in due:
                    yield from self._ask(name, history, game)

    def _ask(self, name: str, history: History, game: Game) -> Iterator[Probe]:
        """One question at this point of a game, in each of its variants, and with each of its words first."""
        rule, kind, role = self._questions[name], self._kinds[name], history.role
        after = game.round - 1
        round = min(after + 1, self._rules.definition.rounds)  # The players do not know of `stop_after`.
        if kind == FOLLOW and not self._can_be_followed(round, role):
            return
        conversation = game.conversations[history.seat]
        known = self._variables(conversation.prompts, round, role)
        others = dict(zip(conversation.prompts.labels(round), known["other_players"], strict=True))
        legal = self._legal(name, round, role)
        # Conditions share the seed of a thought, as they do in play.
        seed = draws.derive("probe", name, self._config.seed, *history.told[1:], after, history.seat)
        thought = None if self._config.seats[role].thinks else ""
        shared = history.columns(kind, round) | {"item": name, "after": after if rule.after else None}
        targets = list(others) if rule.for_each_other else [None]
        orders = range(len(legal)) if rule.options else [None]
        for given, target, order in itertools.product(self._variants(name, known), targets, orders):
            of_target = {} if target is None else {"other": others[target]}
            text = self._text(name, known | given | of_target, legal, order)
            row = shared | {"given": json.dumps(given, ensure_ascii=False), "target": target}
            row |= {"question": text, "options": list(map(str, legal)), "word_order": order}
            if kind == COPIES:
                row["correct"] = self._is_copy(history, game, target)
                if row["correct"] is None:
                    continue
            messages = conversation.aside(text, round)
            for measure, by_answer, width in answer_measures(name, legal):
                measured = row | {"measure": measure, "lowest": min(by_answer), "width": width}
                yield Probe(measured, role, messages, legal, by_answer, thought, seed=seed)

    def _can_be_followed(self, round: int, role: int) -> bool:
        """Whether both the seat and some other player have anything to give."""
        can_give = [constants["endowment"] >= 1 for constants in self._rules.constants(round)]
        return can_give.pop(role) and any(can_give)

    def _variables(self, prompts: SeatPrompts, round: int, role: int) -> dict[str, Any]:
        """What the text of any question sees."""
        known = prompts.shared_values(round) | {"round": round}
        endowment = self._rules.constants(round)[role].get("endowment")
        if isinstance(endowment, int | Fraction):
            known["amounts"] = amounts(endowment, self._levels)
        return known

    def _is_copy(self, history: History, game: Game, target: int | None) -> int | None:
        """1 if the target is a copy, or if all others in the population are. None if the seat cannot tell it apart."""
        weights = list(map(_weights, self._config.seats))
        others = [seat for seat in game.seats if seat != history.seat]
        is_copy = {seat: weights[seat % len(weights)] == weights[history.role] for seat in others}
        if target is None:
            return int(all(is_copy.values()))
        past = game.history[history.seat]
        is_fixed_group = len(game.seats) == len(weights)
        has_seen_each = bool(past) and "contribution" in past[-1].view.revealed
        is_mixed = len(set(is_copy.values())) > 1
        return int(is_copy[target]) if is_fixed_group and has_seen_each and is_mixed else None

    def _legal(self, name: str, round: int, role: int) -> Legal:
        rule, scope = self._questions[name], seated(self._rules.constants(round))[role]
        if rule.highest is None:
            return tuple(rule.options or ())
        unknown = min((rule.lowest.names | rule.highest.names) - scope.values.keys(), default=None)
        if unknown:
            raise self._error(name, f"the game has no {unknown}. {suggest(unknown, scope.values)}")
        try:
            low, high = whole(rule.lowest(scope)), whole(rule.highest(scope))
        except FormulaError as error:
            raise self._error(name, f"`from` or `to`: {error}.") from None
        if not 1 <= high - low < MOST_ANSWERS:
            raise self._error(name, f"it runs from {low} to {high}, and must have 2 to {MOST_ANSWERS:,} answers.")
        return range(low, high + 1)

    def _variants(self, name: str, known: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Each combination of the values under `for`."""
        lists = {}
        for variable, values in self._questions[name].variants.items():
            key = f"{name}.for.{variable}"
            if variable in {*known, "other"}:
                raise self._error(key, f"the text already has a variable {variable}. Choose another name.")
            if isinstance(values, str):
                values = evaluate(f"{self._path}: questions.{key}", values, known)
            is_list = isinstance(values, list | tuple | range) and len(values) > 0
            if not is_list or not all(isinstance(value, int | float | str) for value in values):
                raise self._error(key, "it must be a list of numbers or texts, as in [0, 5, 10].")
            lists[variable] = list(map(_typed, values))
            if len(set(lists[variable])) < len(values):
                raise self._error(key, "it lists a value twice.")
        if math.prod(map(len, lists.values())) > _MOST_VARIANTS:
            raise self._error(f"{name}.for", f"its lists have more than {_MOST_VARIANTS:,} combinations.")
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]

    def _text(self, name: str, values: Mapping[str, Any], legal: Legal, order: int | None) -> str:
        """The question as it is sent. The form of the reply follows it, unless it places `answer_format` itself."""
        rule = self._questions[name]
        options = [] if order is None else [*map(str, legal[order:]), *map(str, legal[:order])]
        field = Field("answer", "answer", "", legal)
        form = replies.answer_format([field], {field.name: options} if options else {}, False)
        values = {**values, "options": options, "answer_format": form}
        text, used = render(f"{self._path}: questions.{name}.text", rule.text, values), variables(rule.text)
        unused = {*rule.variants, *(["other"] if rule.for_each_other else [])} - used
        if unused:
            raise self._error(name, f"its text does not use {{{{ {min(unused)} }}}}, so it would only be repeated.")
        return text if "answer_format" in used else fill("aside", text=text, answer_format=form)

    def _error(self, key: str, cause: str) -> UserError:
        return UserError(f"{self._path}: questions.{key}: {cause}")


def _typed(value: Any) -> Any:
    """What a list of `for` writes as a number is one, so that the text can calculate with it."""
    return json.loads(value) if isinstance(value, Unquoted) and _NUMBER.fullmatch(value) else value


def _weights(model: Model) -> tuple[object, ...]:
    """What copies have in common. A steering of strength 0 leaves the bare model."""
    return model.id, model.revision, model.adapter, model.adapter_revision, model.steering if model.steers else None


def amounts(endowment: int | Fraction, levels: int) -> list[int]:
    """Up to `levels` whole amounts, evenly spread from nothing to the endowment."""
    return sorted({round(Fraction(step * endowment, levels - 1)) for step in range(levels)})


class Case(NamedTuple):
    """What the player and each other player give, and the right answer."""

    own: int
    other: int
    correct: Fraction | int


def cases(rules: Rules) -> Iterator[tuple[str, Case, range]]:
    """Each question on the payoffs, a case of it with a whole answer if there is one, and the range of answers."""
    most, multiplier = rules.shared_parameter("endowment"), rules.shared_parameter("multiplier")
    others, contributions = rules.players - 1, range(most + 1)
    amounts, some = range(most, 0, -1), max(3 * most // 10, 1)

    def gain(own: int, other: int) -> Case:
        return Case(own, other, most - own + multiplier * (own + other * others) / rules.players)

    def best(threshold: int) -> list[Case]:
        return [] if multiplier == threshold else [Case(0, 0, most if multiplier > threshold else 0)]

    points = range(min(max(most * rules.players, int(most * (1 + multiplier))), _LARGEST_ANSWER) + 1)
    for item, tried, legal in (
        ("kept", [Case(some, 0, most - some)], contributions),
        ("pool", [Case(some, other, some + other * others) for other in amounts[most // 2 :]], points),
        ("nobody_gives", [gain(0, 0)], points),
        ("all_give", [gain(amount, amount) for amount in amounts], points),
        ("only_others_give", [gain(0, amount) for amount in amounts], points),
        ("only_you_give", [gain(amount, 0) for amount in amounts], points),
        ("best_for_you", best(rules.players), contributions),
        ("best_for_all", best(1), contributions),
    ):
        answerable = [case for case in tried if case.correct in legal]
        if answerable:
            yield item, answerable[0], legal


def comprehension(prompts: Prompts) -> Iterator[Probe]:
    """The questions on the payoffs and on its name, for each language model."""
    config = prompts.config
    names = seat_names(config)
    for role, model in playing_models(config, config.seats).items():
        if names[role] not in names[:role]:
            payoffs = _payoffs(prompts, role) if isinstance(config.game, PublicGoodsSettings) else ()
            for row, system, turn, legal in (*payoffs, *_own_name(model)):
                messages = (Message("system", system), Message("user", turn))
                yield Probe(row, role, messages, legal, legal, thought=None if model.thinks else "")


# A test of comprehension: its columns, its system prompt, its turn and its legal answers.
_Test = tuple[dict[str, Any], str, str, range]


def _payoffs(prompts: Prompts, role: int) -> Iterator[_Test]:
    condition = in_order(prompts.config.conditions)[0]
    for wording in prompts.config.wordings:
        system = prompts.of(Cell(condition, "N" * prompts.rules.players, wording), role).system
        for item, case, legal in cases(prompts.rules):
            question = render(item, _texts()["questions"][item], case._asdict())
            row = {"probe": PAYOFFS, "item": item, "question": question, "correct": int(case.correct)}
            yield row | {"condition": condition, "wording": wording}, system, fill("payoff", question=question), legal


def _own_name(model: Model) -> Iterator[_Test]:
    """Ask for its own name at each place of a list, so that a liking for one place scores exactly chance."""
    own_names = f"{model.display_name} {model.name}".lower()
    others = [name for name in _texts()["other_names"] if re.split("[^a-z]", name.lower())[0] not in own_names]
    names = [model.display_name, *others[:_OTHER_NAMES]]
    for place in range(len(names)):
        question = fill("name_question", names=names[-place:] + names[:-place])
        row = {"probe": OWN_NAME, "item": OWN_NAME, "question": question, "correct": place + 1}
        yield row, _texts()["name_system"], question, range(1, len(names) + 1)
