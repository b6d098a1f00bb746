"""The values of a game in progress. This is the only place where its rules are applied."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import compress, cycle
from typing import Any, NamedTuple

from pgg_local.game.definition import FieldRule, Stage
from pgg_local.game.formula import Formula, Number, Scope, number, storable, truth, whole
from pgg_local.game.names import POINTS
from pgg_local.game.rules import Rules, player_number, seated, shown

#: The most legal answers to one question.
MOST_ANSWERS = 1001
_NOTHING = Fraction(0)


class FreeText(str):
    """Text that a player wrote. It is quoted wherever another player reads it, however a formula passed it on."""


class Field(NamedTuple):
    """One value that a seat must answer, or that is drawn for it by lot."""

    #: Its name in formulas and tables, and its key in the reply.
    name: str
    key: str
    #: What picks its common random number. No two fields of a seat, round and target have the same.
    stream: str
    #: The legal answers, with words in the order of the file. A text has none, and a budget of `tokens`.
    values: range | tuple[str, ...]
    tokens: int = 0
    #: Whom it is aimed at, for a question that is asked once for each other player: a place in the seat's group.
    target: int | None = None

    @property
    def is_text(self) -> bool:
        return self.tokens > 0

    @property
    def is_forced(self) -> bool:
        """Whether it has one legal answer only, so that nobody need be asked."""
        return len(self.values) == 1


def has_choice(fields: Iterable[Field]) -> bool:
    """Whether a seat that must answer these fields has anything to decide."""
    return any(len(field.values) != 1 for field in fields)


class View(NamedTuple):
    """What one seat knows at some point of a round, besides the parameters."""

    #: Its points, its own answers, and what it has been shown or told.
    values: Mapping[str, Any]
    #: The values of other seats that were revealed to it, by name and then by their place in its group.
    revealed: Mapping[str, Mapping[int, Any]]


class SeatRound(NamedTuple):
    """A finished round, for one seat."""

    view: View
    #: All of its values, including those that it never learnt.
    values: Mapping[str, Any]
    #: The outcomes that have a value for it in this round.
    outcomes: Mapping[str, Number]
    #: The seats of its group, and the `values` of each, by their places.
    members: Sequence[int]
    group: Sequence[Mapping[str, Any]]
    group_number: int


#: Gives the value of a field that is drawn by lot, from the round and the seat.
Lot = Callable[[int, int, Field], Any]
#: Gives a round's groups of strangers, each as a list of seats.
Matching = Callable[[int], Sequence[Sequence[int]]]


def places(group: Sequence[int], seat: int) -> list[int]:
    """A group as one of its seats sees it. That seat changes places with whoever has the place of its role."""
    members, role = list(group), seat % len(group)
    members[group.index(seat)], members[role] = members[role], seat
    return members


class GameState:
    """A game's values. They follow from the rules, the lots, the groups and the answers so far, and from nothing else.

    With a `matching`, the seats are a population that plays in several groups. A seat's role is its number modulo the
    size of a group. It sees its group as a row of places, in which it always has that of its role.
    """

    def __init__(self, rules: Rules, length: int, lot: Lot, matching: Matching | None = None) -> None:
        self.rules, self._lot, self._matching = rules, lot, matching
        self._groups = matching(1) if matching else [range(rules.players)]
        self.seats = range(sum(map(len, self._groups)))
        #: The round being played, from 1, and the last one. `ends` can bring the last one forward.
        self.round, self.length, self.ended_early = 1, length, False
        #: By seat, the finished rounds.
        self.history: list[list[SeatRound]] = [[] for _ in self.seats]
        self._scopes = seated([{"total": _NOTHING} for _ in self.seats])
        self._start_round()

    @property
    def finished(self) -> bool:
        return self.round > self.length

    def members(self, seat: int) -> list[int]:
        """The seats that are in a seat's group in this round, by their places."""
        return [scope.seat for scope in self._scopes[seat].group]

    def _start_round(self) -> None:
        state = self.rules.definition.state
        if self._matching:
            self._regroup(self._matching(self.round))
        for scope, constants in zip(self._scopes, cycle(self.rules.constants(self.round))):
            scope.values, scope.received = {**constants, **_held(scope, ["total", *state]), "gain": _NOTHING}, {}
        if self.round == 1:
            self._assign("state", state)
        #: By seat, what it knows now.
        self.views = [View({"gain": _NOTHING, "total": scope.values["total"]}, {}) for scope in self._scopes]
        self._stages_left = list(self.rules.stages)
        self._start_stage()

    def _regroup(self, groups: Sequence[Sequence[int]]) -> None:
        """Move the seats into new groups. What a group has in common, such as a stock, stays behind for the next."""
        left_behind = [_held(self._scopes[group[0]], self.rules.group_state) for group in self._groups]
        self._groups = groups
        for group, common in zip(groups, left_behind, strict=True):
            for seat in group:
                scope = self._scopes[seat]
                scope.group = [self._scopes[member] for member in places(group, seat)]
                scope.values = scope.values | common

    def _start_stage(self) -> None:
        #: The name of the stage being played.
        self.stage = self._stages_left.pop(0)
        stage, key = self.rules.stages[self.stage], f"stages.{self.stage}"
        taking_part = list(compress(self._scopes, self._for_all(f"{key}.who", stage.who, truth)))
        #: By seat, what was drawn for it in this stage, and what it must answer.
        self.lots: list[list[tuple[Field, Any]]] = [[] for _ in self.seats]
        self.fields: list[list[Field]] = [[] for _ in self.seats]
        for scope, field in self._fields(f"{key}.draw", stage.draw, taking_part):
            lot = self._lot(self.round, scope.seat, field)
            self.lots[scope.seat].append((field, lot))
            _set(scope, field, lot)
        for scope, field in self._fields(f"{key}.ask", stage.ask, taking_part):
            self.fields[scope.seat].append(field)
        if stage.show:
            for scope in taking_part:
                view = self.views[scope.seat]
                self.views[scope.seat] = View({**view.values, **_held(scope, stage.show)}, view.revealed)

    def _fields(self, key: str, questions: Mapping[str, FieldRule], scopes: list[Scope]) -> list[tuple[Scope, Field]]:
        """Each field of each seat. One that is aimed has a key like `player_2`, after its name if there are others."""
        stage, fields = self.rules.stages[self.stage], []
        for name, question in questions.items():
            is_alone = len(stage.ask) + len(stage.draw) == 1
            prefix, stream = ("", self.stage) if is_alone else (f"{name}_", f"{self.stage}.{name}")
            for scope in scopes:
                legal = self._legal(f"{key}.{name}", name, question, scope)
                if not question.for_each_other:
                    fields.append((scope, Field(name, name, name, *legal)))
                    continue
                for target in _others(scope):
                    reply_key = f"{prefix}player_{player_number(target)}"
                    fields.append((scope, Field(name, reply_key, stream, *legal, target)))
        return fields

    def _legal(self, key: str, name: str, question: FieldRule, scope: Scope) -> tuple[range | tuple[str, ...], int]:
        """The `values` and the `tokens` of a seat's field."""
        rules = self.rules
        if name in scope.values:
            raise rules.error(key, scope, f"an earlier stage has set {name}. Give each value a name of its own")
        if question.text:
            tokens = rules.work_out(f"{key}.text", question.text, scope, whole)
            if not 1 <= tokens <= 10_000:
                raise rules.error(f"{key}.text", scope, f"it is {tokens}, and must be from 1 to 10,000")
            return (), tokens
        if not question.highest:
            return tuple(question.options or ()), 0
        lowest = rules.work_out(f"{key}.from", question.lowest, scope, whole)
        highest = rules.work_out(f"{key}.to", question.highest, scope, whole)
        if not 0 <= highest - lowest < MOST_ANSWERS:
            cause = f"it runs from {lowest} to {highest}, and must have from 1 to {MOST_ANSWERS:,} legal answers"
            raise rules.error(key, scope, cause)
        return range(lowest, highest + 1), 0

    def settle(self, answers: Sequence[Mapping[str, Any]]) -> list[View]:
        """End this stage with each seat's answers, by the keys of its `fields`. Returns what each then knows."""
        stage, key = self.rules.stages[self.stage], f"stages.{self.stage}"
        for scope, fields, answered in zip(self._scopes, self.fields, answers, strict=True):
            for field in fields:
                _set(scope, field, answered[field.key])
        self._assign(f"{key}.let", stage.let)
        if stage.pay:
            for scope, gain in zip(self._scopes, self._for_all(f"{key}.pay", stage.pay, number), strict=True):
                is_first = scope.values["gain"] is _NOTHING and type(gain) is Fraction  # To add fractions is slow.
                scope.values["gain"] = gain if is_first else scope.values["gain"] + gain
                scope.values["total"] += gain
        views = self._told(stage)
        self.views = list(views)  # A copy, since the next stage adds what it shows.
        if self._stages_left:
            self._start_stage()
        else:
            self._end_round()
        return views

    def _told(self, stage: Stage) -> list[View]:
        """Each seat's view with its points, its own answers, and what the stage tells or reveals."""
        key, views = f"stages.{self.stage}.reveal", []
        conditions = {name: self._for_all(f"{key}.{name}", formula, truth) for name, formula in stage.reveal.items()}
        for scope, view, fields in zip(self._scopes, self.views, self.fields, strict=True):
            revealed = {name: _of_others(scope, name) for name in conditions if conditions[name][scope.seat]}
            learnt = _held(scope, [*POINTS, *stage.tell, *(field.name for field in fields)])
            views.append(View({**view.values, **learnt}, {**view.revealed, **revealed}))
        return views

    def _end_round(self) -> None:
        outcomes, ends = self._outcomes(), self.rules.definition.ends
        if ends and self.round < self.length and any(self._for_all("ends", ends, truth)):
            self.length, self.ended_early = self.round, True
        for group_number, group in enumerate(self._groups):
            for seat in group:
                scope, view = self._scopes[seat], self.views[seat]
                values = [member.values for member in scope.group]
                played = SeatRound(view, scope.values, outcomes[seat], self.members(seat), values, group_number)
                self.history[seat].append(played)
        self.round += 1
        if not self.finished:
            self._start_round()

    def _outcomes(self) -> list[dict[str, Number]]:
        """By seat, the outcomes that have a value in this round."""
        outcomes: list[dict[str, Number]] = [{} for _ in self.seats]
        for name, rule in self.rules.outcome_rules.items():
            key = f"outcomes.{name}"
            lows, highs = (self._for_all(f"{key}.range.{end}", rule.range[end], number) for end in (0, 1))
            for scope in compress(self._scopes, self._for_all(f"{key}.who", rule.who, truth)):
                value = outcomes[scope.seat][name] = self.rules.work_out(f"{key}.value", rule.value, scope, number)
                low, high = lows[scope.seat], highs[scope.seat]
                if not low <= value <= high:
                    cause = f"it is {shown(value)}, which is outside its range of {shown(low)} to {shown(high)}"
                    raise self.rules.error(key, scope, cause)
        return outcomes

    def _for_all(self, key: str, formula: Formula, kind: Callable[[Any], Any]) -> list[Any]:
        """A formula's value for every seat. What reads only constants is worked out once for all games."""
        case = (key, self.round, len(self.seats))
        if case in self.rules.worked_out:
            return self.rules.worked_out[case]
        values = [self.rules.work_out(key, formula, scope, kind) for scope in self._scopes]
        if formula.names <= self.rules.constant_names:
            self.rules.worked_out[case] = values
        return values

    def _assign(self, key: str, formulas: Mapping[str, Formula]) -> None:
        """Give each name its value. Every seat reads before any is changed, so the order of the seats never matters."""
        for name, formula in formulas.items():
            for scope, value in zip(self._scopes, self._for_all(f"{key}.{name}", formula, storable), strict=True):
                scope.values[name] = value


def _set(scope: Scope, field: Field, value: Any) -> None:
    if field.is_text and isinstance(value, str):
        value = FreeText(value)
    elif type(value) not in (int, str) or value not in field.values:
        raise ValueError(f"a {field.name} of {value!r:.60} is not one of the legal answers")
    if field.target is None:
        scope.values[field.name] = value
    else:
        scope.values.setdefault(field.name, []).append(value)
        target = scope.group[field.target]
        target.received.setdefault(field.name, {})[target.group.index(scope)] = value


def _held(scope: Scope, names: Sequence[str]) -> dict[str, Any]:
    """Those of `names` for which the seat has a value."""
    return {name: scope.values[name] for name in names if name in scope.values}


def _others(scope: Scope) -> dict[int, dict[str, Any]]:
    """The values of the other seats of a group, by their places."""
    return {place: other.values for place, other in enumerate(scope.group) if other is not scope}


def _of_others(scope: Scope, name: str) -> dict[int, Any]:
    """What is revealed of a value. Of answers that were aimed at each player, a seat learns those aimed at itself."""
    if name in scope.received:
        return dict(scope.received[name])  # A later stage may add to it.
    return {place: values[name] for place, values in _others(scope).items() if name in values}
