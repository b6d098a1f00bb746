"""A game's definition once it is checked, with all that is known before a move is made."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeVar

from pgg_local.game.definition import GameDefinition, OutcomeRule, formulas, names_read
from pgg_local.game.formula import (
    Formula,
    FormulaError,
    MissingValueError,
    Number,
    Scope,
    exact,
    number,
    storable,
    truth,
)
from pgg_local.game.names import GIVEN, POINTS, GameError, NameCheck, names_read_by

T = TypeVar("T")


class Outcome(NamedTuple):
    """What the analysis needs to know of a number that a game measures for a seat in a round."""

    name: str
    #: What figures and sentences call it.
    about: str
    #: The bounds of one round's value.
    low: float
    high: float
    #: The seats that can have a value. Even those may have none in some rounds.
    seats: tuple[int, ...]
    over_rounds: Literal["mean", "sum"] = "mean"
    #: The ends of the scale that games share, for the mean or sum over a game.
    selfish: float | None = None
    cooperative: float | None = None
    #: Whether it rests on the game's first answer alone, before which a seat has seen no move and no lot.
    opens_game: bool = False


class Rules:
    """The rules of one run. `file` is what its errors call the game."""

    def __init__(self, game: GameDefinition, file: str, stop_after: int | None = None) -> None:
        self.definition, self.file, self.players = game, file, game.players
        #: The most rounds that are played. Formulas and players see those of the `definition`.
        self.rounds = stop_after or game.rounds
        self._check = NameCheck(game, file)
        #: The names that a value can have in a round of this run.
        self.names = self._check.run()
        #: The stages that are played, in order, and what seats are asked in them, by the name of the field.
        self.stages = {name: game.stages[name] for name in game.played}
        self.questions = {name: question for stage in self.stages.values() for name, question in stage.ask.items()}
        #: The field that a scripted player's `rule` answers.
        self.main_field = "contribution" if "contribution" in self.questions else next(iter(self.questions))
        #: How many games it takes until every word has stood in every place of its list equally often.
        self.word_orders = math.lcm(*(len(field.options) for field in self.questions.values() if field.options))
        #: The values that no move can change: those of `GIVEN`, and the parameters.
        self.constant_names = set(GIVEN)
        self._before_play = self._read_parameters()
        #: For `GameState`: the values of formulas that read only constants, by key, round and number of seats.
        self.worked_out: dict[tuple[str, int, int], list[Any]] = {}
        self._visible: dict[tuple[str, bool], frozenset[str]] = {}
        visible = frozenset(POINTS)
        for name, stage in self.stages.items():
            key, reads = f"stages.{name}.who", stage.who.names
            if reads and reads <= {"seat", "role", "players"} and not self.seats_where(key, stage.who):
                raise GameError(file, key, f"it is true for no seat. They count from 0 to {self.players - 1}")
            visible = self._visible[name, False] = visible.union(stage.show)
            visible = self._visible[name, True] = visible.union(stage.ask, stage.tell)
        #: The rules of the outcomes that the played stages give values to.
        self.outcome_rules = {name: rule for name, rule in game.outcomes.items() if names_read_by(rule) <= self.names}
        if not self.outcome_rules:
            raise GameError(file, "outcomes", f"none has a value when only {', '.join(game.round)} is played")
        self.outcomes = {name: self._describe(name, rule) for name, rule in self.outcome_rules.items()}

    def constants(self, round: int) -> list[dict[str, Any]]:
        """By seat, the values of `constant_names` in a round."""
        return [scope.values for scope in self._before_play[round - 1]]

    def visible(self, stage: str, settled: bool) -> frozenset[str]:
        """The values that a seat may know in a stage, before it answers or once the stage is `settled`."""
        return self._visible[stage, settled]

    @cached_property
    def varying_by_seat(self) -> list[str]:
        """`seat`, `role`, and the parameters in which two seats differ in some round."""
        return _varying([self.constants(round + 1) for round in range(self.definition.rounds)])

    @property
    def has_parameters_by_seat(self) -> bool:
        """Whether two seats differ in some parameter."""
        return bool(set(self.varying_by_seat) - {"seat", "role"})

    @cached_property
    def varying_by_round(self) -> list[str]:
        """The parameters that change during a game, if only in rounds that `game.stop_after` leaves unplayed."""
        by_seat = zip(*(self.constants(round + 1) for round in range(self.definition.rounds)), strict=True)
        return [name for name in _varying(list(by_seat)) if name != "round"]

    def shared_parameter(self, name: str) -> Any:
        """A parameter's value, if the game has it and it is the same for every seat and round."""
        return None if name in self.varying_by_seat + self.varying_by_round else self.constants(1)[0].get(name)

    @cached_property
    def has_roles(self) -> bool:
        """Whether the rules tell seats apart: by their number, by a parameter, or by an index, as in `all.sent[0]`."""
        game = self.definition
        played = [formula for _, formula in formulas([self.stages, self.outcome_rules, game.state, game.ends])]
        reads_place = any(formula.has_index or formula.names & {"seat", "role"} for formula in played)
        return reads_place or self.has_parameters_by_seat

    @cached_property
    def group_state(self) -> list[str]:
        """The `state` that all seats of a group are sure to have in common, as they do a stock."""
        state, stages = self.definition.state, self.stages.values()
        assigned = [*state.items(), *(pair for stage in stages for pair in stage.let.items())]
        personal = {*self.varying_by_seat, *POINTS, *(name for stage in stages for name in stage.draw | stage.ask)}
        for _ in assigned:  # A value may be personal through one that is set after it.
            for name, formula in assigned:
                if formula.own_names & personal or any(group != "all" for group, _ in formula.group_reads):
                    personal.add(name)
        return [name for name in state if name not in personal]

    def seats_where(self, key: str, condition: Formula) -> set[int]:
        """The seats for which a condition may hold in some round that is played."""
        return {scope.seat for scope in self._where(key, condition, self.rounds)}

    def may_hold(self, key: str, condition: Formula) -> bool:
        """Whether a condition may hold in the game as the players know it, even if play stops before then."""
        return bool(self._where(key, condition, self.definition.rounds))

    def outcome_by_answer(
        self, name: str, round: int, seat: int, field: str, legal: Sequence[Any]
    ) -> list[Number] | None:
        """An outcome's value for each legal answer to a field, if only that answer and the parameters decide it."""
        rule, constants = self.outcome_rules[name], self.constants(round)[seat]
        if self._rests_on(rule, field):
            with suppress(FormulaError):  # For an answer that was not given, or play would have stopped.
                return [number(rule.value(Scope(seat, constants | {field: answer}))) for answer in legal]
        return None

    def work_out(self, key: str, formula: Formula, scope: Scope, kind: Callable[[Any], T] = storable) -> T:
        """The value of the formula at `key` for one seat. `kind` checks it, as `number` and `whole` do."""
        try:
            return kind(formula(scope))
        except FormulaError as error:
            raise self.error(key, scope, error) from None

    def error(self, key: str, scope: Scope, cause: object) -> GameError:
        """A mistake that shows for one seat in one round, with the answers that led to it."""
        answers = [
            f"{name} is {[member.values[name] for member in scope.group if name in member.values]}"
            for name, question in self.questions.items()
            if not question.text and any(name in member.values for member in scope.group)
        ]
        given = f", where {' and '.join(answers)}" if answers else ""
        if isinstance(cause, MissingValueError):
            for name, stage in self.definition.stages.items():
                if name not in self.stages and self.questions.keys() & (stage.draw | stage.ask):
                    cause = f"{cause}. Add the stage {name} to game.stages"
        return GameError(self.file, key, f"for seat {scope.seat} in round {scope.values['round']}{given}, {cause}")

    def _read_parameters(self) -> list[list[Scope]]:
        """The constants, by round and then by seat."""
        game, seats = self.definition, range(self.players)
        shared = {"rounds": game.rounds, "players": game.players, "stages": list(self.stages)}
        rounds = [
            seated([{"round": round + 1, **shared, "seat": seat, "role": seat} for seat in seats], before_play=True)
            for round in range(game.rounds)
        ]
        for name, given in game.flat_parameters().items():
            key = f"parameters.{name}"
            by_seat = given if isinstance(given, list) else [given] * self.players
            if len(by_seat) != self.players:
                cause = f"it lists {len(by_seat)} values, and needs one for each of the {self.players} players"
                raise GameError(self.file, key, cause)
            for seat, entry in enumerate(by_seat):
                value = self._read_parameter(key, entry)
                for scope in (group[seat] for group in rounds):
                    scope.values[name] = self.work_out(key, value, scope) if isinstance(value, Formula) else value
            self.constant_names.add(name)
        return rounds

    def _read_parameter(self, key: str, value: Any) -> Any:
        """A parameter's text is a formula, unless it is a single word that names no other parameter."""
        if not isinstance(value, str | int | float):
            raise GameError(self.file, key, "it must be a number, true or false, a word or a formula")
        if isinstance(value, str) and value.isidentifier() and value not in (*GIVEN, *self.definition.parameters):
            return value
        try:
            parameter = Formula(value) if isinstance(value, str) else exact(value)
        except FormulaError as error:
            raise GameError(self.file, key, error) from None
        self._check.check(key, parameter, self.constant_names)
        return parameter

    def _where(self, key: str, condition: Formula, rounds: int) -> list[Scope]:
        """Each seat in each of the first `rounds`, unless the parameters show that a condition fails for it."""

        def is_possible(scope: Scope) -> bool:
            try:
                return bool(truth(condition(scope)))
            except MissingValueError:  # It depends on what is played.
                return True
            except FormulaError as error:
                raise self.error(key, scope, error) from None

        return [scope for group in self._before_play[:rounds] for scope in group if is_possible(scope)]

    def _describe(self, name: str, rule: OutcomeRule) -> Outcome:
        """An outcome over all the seats and rounds that it covers, where its bounds may differ."""
        key = f"outcomes.{name}"
        scopes = self._where(f"{key}.who", rule.who, self.definition.rounds)
        if not scopes:
            raise GameError(self.file, f"{key}.who", "it is true for no seat")

        def values(part: str, formula: Formula) -> list[Number]:
            return [self.work_out(f"{key}.{part}", formula, scope, number) for scope in scopes]

        low, high = min(values("range", rule.range[0])), max(values("range", rule.range[1]))
        if low >= high:
            raise GameError(self.file, f"{key}.range", f"it runs from {shown(low)} to {shown(high)}, and must rise")
        played = self.seats_where(f"{key}.who", rule.who)
        about, seats = rule.about or name.replace("_", " "), tuple(sorted(played or {scope.seat for scope in scopes}))
        over_rounds = rule.over_rounds if played else "mean"  # If play stops before it is measured, it is not 0.
        opens_game = bool(played) and self._opens_game(rule, seats)
        outcome = Outcome(name, about, float(low), float(high), seats, over_rounds, opens_game=opens_game)
        is_partial_sum = rule.over_rounds == "sum" and self.rounds < self.definition.rounds
        if rule.selfish is None or rule.cooperative is None or is_partial_sum:
            return outcome
        selfish, cooperative = fmean(values("selfish", rule.selfish)), fmean(values("cooperative", rule.cooperative))
        if selfish != cooperative:
            return outcome._replace(selfish=selfish, cooperative=cooperative)
        if rule.selfish.names == rule.cooperative.names:
            raise GameError(self.file, key, f"`selfish` and `cooperative` are both {selfish:g}, and must differ")
        return outcome  # At these parameters there is no dilemma, as in a commons of one round, and so no scale.

    def _rests_on(self, rule: OutcomeRule, field: str) -> bool:
        """Whether a seat's own answer to a field decides an outcome, together with the parameters."""
        is_own = not rule.value.group_reads and rule.who.names <= self.constant_names
        return is_own and rule.value.names - self.constant_names == {field}

    def _opens_game(self, rule: OutcomeRule, seats: Sequence[int]) -> bool:
        """Whether the game's first answer alone decides an outcome, and no lot can have reached a seat by then."""
        by_chance: set[str] = set()
        for stage in self.stages.values():
            by_chance |= stage.draw.keys()
            if stage.ask or stage.show or stage.tell or stage.reveal or stage.pay:
                break
            by_chance |= stage.let.keys()
        # The order in which a question lists its targets is sampled, and so is a text.
        if not stage.ask or any(question.for_each_other for question in stage.ask.values()):
            return False
        name, first = next(iter(stage.ask.items()))
        for key, other in self.stages.items():  # Another stage may set that field for seats that follow, or by lot.
            sets_it_too = other is not stage and name in other.draw | other.ask
            if sets_it_too and self.seats_where(f"stages.{key}.who", other.who).intersection(seats):
                return False
        # A lot can reach a seat through what it is shown, through who is asked, or through its legal answers.
        read = names_read([stage.who, first]).union(stage.show)
        return self._rests_on(rule, name) and not first.text and not read & by_chance


def _varying(groups: Sequence[Sequence[Mapping[str, Any]]]) -> list[str]:
    """The names whose values differ within some group."""
    return [name for name in groups[0][0] if any(row[name] != rows[0][name] for rows in groups for row in rows)]


def seated(values: list[dict[str, Any]], before_play: bool = False) -> list[Scope]:
    """A group of seats that see one another's values."""
    group: list[Scope] = []
    group += [Scope(seat, of_seat, group, before_play=before_play) for seat, of_seat in enumerate(values)]
    return group


def player_number(seat: int) -> int:
    """The number by which the players know a seat."""
    return seat + 1


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values with each dotted name put back into its block, which is how templates read them."""
    blocks: dict[str, Any] = {}
    for name, value in values.items():
        *path, last = name.split(".")
        block = blocks
        for part in path:
            block = block.setdefault(part, {})
        block[last] = value
    return blocks


def shown(points: Number) -> Decimal:
    """Points as a prompt shows them: `13`, `-73.8`, or rounded to four decimals where they do not end."""
    return _shown(points.numerator, points.denominator)


@lru_cache(maxsize=8192)  # By whole numbers, since a fraction is slow to hash.
def _shown(numerator: int, denominator: int) -> Decimal:
    rounded = Decimal(f"{round(Fraction(numerator * 10_000, denominator))}e-4")
    return Decimal(f"{rounded:f}".rstrip("0").rstrip("."))
