"""The formulas of a game file: Jinja's expression syntax, with exact arithmetic and no loops, filters or methods."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.parser import Parser

from pgg_local.errors import suggest

Number = int | Fraction
#: The ways to read other seats' values, as in `all.contribution`.
GROUPS = ("all", "rest", "partner", "received")
_LARGEST = 10**100
_TOO_LONG = "an exact number has grown past 100 digits. Round it with floor()"


class FormulaError(ValueError):
    """A formula that cannot be read, or that has no value. The message gives the cause, and not the place."""


class MissingValueError(FormulaError):
    """A formula read a value that the seat does not have, such as the answer to a question that it was not asked."""


@dataclass(eq=False)
class Scope:
    """All that a formula can read for one seat."""

    seat: int
    values: dict[str, Any]
    #: The seats that play together, this one among them.
    group: Sequence["Scope"] = ()
    #: The answers that each other seat aimed at this one, by field and then by that seat's place in `group`.
    received: dict[str, dict[int, Any]] = field(default_factory=dict)
    #: Whether no move is known yet, so that `all.x` is missing where it would be an empty list.
    before_play: bool = False


class _Parser(Parser):
    """Reads powers as mathematics does. Jinja would take `-x ** 2` for `(-x) ** 2`, and so turn a loss into a gain."""

    def parse_pow(self) -> nodes.Expr:
        if self.stream.skip_if("sub"):
            return nodes.Neg(self.parse_pow())
        base = self.parse_unary()
        return nodes.Pow(base, self.parse_pow()) if self.stream.skip_if("pow") else base


@dataclass(unsafe_hash=True)
class Formula:
    """A parsed formula. Calling it gives its value for one seat."""

    source: str

    def __post_init__(self) -> None:
        #: The names that it reads of its own seat. A parameter in a block is dotted: `punish.cost`.
        self.own_names: set[str] = set()
        #: Those of `GROUPS` that it uses, each with the name that it reads through it.
        self.group_reads: set[tuple[str, str]] = set()
        #: Each name that it compares with a quoted word, with that word.
        self.compared: set[tuple[str, str]] = set()
        #: Whether it takes an item of a list that it does not spell out, as `all.sent[0]` does.
        self.has_index = False
        try:
            parser = _Parser(jinja2.Environment(), self.source, state="variable")
            tree = parser.parse_expression()
            if not parser.stream.eos:
                parser.fail(f"unexpected {parser.stream.current.value!r}")
            self._compiled = self._compile(tree)
        except jinja2.TemplateSyntaxError as error:
            cause = str(error.message).rstrip(".")
            if "{" in self.source:
                cause += ". Write it with no braces"
            elif self.source.count("(") > self.source.count(")"):
                cause += ". Inside [ ], put quotes around a formula that holds a comma"
            raise FormulaError(f"{self.source!r:.80} is not a formula: {cause}") from None
        except RecursionError:
            raise FormulaError("it is nested too deeply. Split it up with `let`") from None
        self.names = self.own_names | {name for _, name in self.group_reads}

    def __call__(self, scope: Scope) -> Any:
        try:
            return self._compiled(scope)
        except KeyError as error:
            raise MissingValueError(f"seat {scope.seat} has no value for {error.args[0]}") from None
        except ZeroDivisionError:
            raise FormulaError("it divides by zero") from None

    def __reduce__(self) -> tuple[type["Formula"], tuple[str]]:
        return Formula, (self.source,)

    def _compile(self, node: nodes.Node) -> Callable[[Scope], Any]:
        match node:
            case nodes.Const(value=value) if value is not None:
                constant = exact(value)
                return lambda scope: constant
            case nodes.Getattr(node=nodes.Name(name=group), attr=name) if group in GROUPS:
                self.group_reads.add((group, name))
                return partial(_read_group, group, name)
            case nodes.Name() | nodes.Getattr():
                name = _dotted(node)
                self.own_names.add(name)
                return lambda scope: scope.values[name]
            case nodes.And() | nodes.Or() | nodes.CondExpr():
                return self._compile_choice(node)
            case nodes.Getitem(node=items) if not isinstance(items, nodes.List):
                self.has_index = True
        function, arguments = _operation(node)
        if function is _count or isinstance(node, nodes.Compare):
            self._note_compared(arguments)
        parts = [self._compile(argument) for argument in arguments]
        if len(parts) == 2:  # The usual case, at twice the speed.
            left, right = parts
            return lambda scope: function(left(scope), right(scope))
        return lambda scope: function(*[part(scope) for part in parts])

    def _compile_choice(self, node: nodes.And | nodes.Or | nodes.CondExpr) -> Callable[[Scope], Any]:
        """The forms that work out only the side that they need, so that `pot > 0 and sent / pot` is safe."""
        if isinstance(node, nodes.CondExpr):
            if node.expr2 is None:
                raise FormulaError("an `if` needs an `else`")
            test, then, otherwise = map(self._compile, (node.test, node.expr1, node.expr2))
            return lambda scope: then(scope) if truth(test(scope)) else otherwise(scope)
        if isinstance(node.left, nodes.Compare) and isinstance(node.right, nodes.Const):
            raise FormulaError("each side of `and` and `or` needs a test of its own, as in `role == 0 or role == 1`")
        left, right = self._compile(node.left), self._compile(node.right)
        if isinstance(node, nodes.And):
            return partial(_both, left, right)
        return lambda scope: truth(left(scope)) or right(scope)

    def _note_compared(self, sides: Sequence[nodes.Node]) -> None:
        """Pair the names and the quoted words on the sides of a comparison. For `all.move` the name is `move`."""
        items = [item for side in sides for item in getattr(side, "items", [side])]
        names = [_dotted(item) for item in items if isinstance(item, nodes.Name | nodes.Getattr)]
        names = [name.partition(".")[2] if name.partition(".")[0] in GROUPS else name for name in names]
        words = [item.value for item in items if isinstance(item, nodes.Const) and isinstance(item.value, str)]
        self.compared.update(itertools.product(names, words))


def _dotted(node: nodes.Node) -> str:
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.Getattr):
        return f"{_dotted(node.node)}.{node.attr}"
    raise FormulaError("a dot may follow only a name, as in all.contribution")


def _both(left: Callable[[Scope], Any], right: Callable[[Scope], Any], scope: Scope) -> Any:
    """`left and right`. Before play, a false `right` settles it even where `left` has no value yet."""
    try:
        first = truth(left(scope))
    except KeyError:
        with suppress(KeyError, ZeroDivisionError, FormulaError):
            if scope.before_play and not truth(right(scope)):
                return False
        raise
    return first and right(scope)


def _read_group(group: str, name: str, scope: Scope) -> Any:
    """`all.name` and its kin. The lists leave out the seats that have no such value."""
    if scope.before_play and name not in scope.values:
        raise KeyError(name)
    if group == "received":
        return [value for _, value in sorted(scope.received.get(name, {}).items())]
    members = scope.group if group == "all" else [member for member in scope.group if member is not scope]
    values = [member.values[name] for member in members if name in member.values]
    if group == "partner" and not values:
        raise MissingValueError(f"the partner of seat {scope.seat} has no value for {name}")
    return values[0] if group == "partner" else values


def _operation(node: nodes.Node) -> tuple[Callable[..., Any], Sequence[nodes.Node]]:
    """The function that a node stands for, and the nodes that give its arguments."""
    match node:
        case nodes.BinExpr():
            return _OPERATORS[node.operator], [node.left, node.right]
        case nodes.UnaryExpr():
            return _UNARY[node.operator], [node.node]
        case nodes.Compare():
            tests = [_OPERATORS[operand.op] for operand in node.ops]
            test = partial(_chain, tests) if len(tests) > 1 else tests[0]
            return test, [node.expr, *(operand.expr for operand in node.ops)]
        case nodes.List() | nodes.Tuple():
            return lambda *items: list(items), node.items
        case nodes.Getitem():
            return _item, [node.node, node.arg]
        case nodes.Call(node=nodes.Name(name=name), kwargs=[], dyn_args=None, dyn_kwargs=None):
            if name not in _FUNCTIONS:
                raise FormulaError(f"there is no function {name}. {suggest(name, _FUNCTIONS)[:-1]}")
            function, takes = _FUNCTIONS[name]
            if not node.args or takes not in (None, len(node.args)):
                raise FormulaError(f"{name}() is given {len(node.args)} arguments, and takes {takes or 'one or more'}")
            return function, node.args
    parts = "numbers, words in quotes, names, lists, arithmetic, comparisons, `if`"
    raise FormulaError(f"a formula holds only {parts} and the functions {', '.join(_FUNCTIONS)}")


def exact(value: Any) -> Any:
    """A number as it was written, so that 1.6 is exactly 8/5. Any other value is returned as it is."""
    if isinstance(value, float) and not math.isfinite(value):
        raise FormulaError(f"{value} is not a finite number")
    return Fraction(str(value)) if isinstance(value, float) else value


def number(value: Any) -> Number:
    """`value`, if it is a number. True and false count as 1 and 0."""
    if isinstance(value, int) or type(value) is Fraction:
        return value
    raise FormulaError(f"it has {_kind(value)} where a number is needed. Use sum(), mean() or a comparison")


def whole(value: Any) -> int:
    """`value`, if it is a whole number."""
    if number(value).denominator != 1:
        raise FormulaError(f"it has {float(value):g} where a whole number is needed. Round it with floor()")
    return int(value)


def truth(value: Any) -> Number:
    """`value`, unless it is a word or a list. Those would count as true, even "no" and a list of zeros."""
    if isinstance(value, str | list):
        raise FormulaError(f"it has {_kind(value)} where true or false is needed. Use ==, `in`, sum() or count()")
    return number(value)


def storable(value: Any, depth: int = 2) -> Any:
    """`value`, if a name may hold it. A list that took itself in, round after round, would grow without bound."""
    if isinstance(value, list) and not depth:
        raise FormulaError("its lists are nested more than 2 deep")
    return [storable(item, depth - 1) for item in value] if isinstance(value, list) else value


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise FormulaError(f"it has {_kind(value)} where a list is needed, such as all.NAME")
    return value


def _kind(value: Any) -> str:
    if isinstance(value, str):
        return f"the word {value!r:.40}"
    return "a list" if isinstance(value, list) else "a number"


def _bounded(result: Number) -> Number:
    if result.denominator >= _LARGEST or abs(result.numerator) >= _LARGEST:
        raise FormulaError(_TOO_LONG)
    return result


def _of_numbers(operation: Callable[[Any, Any], Number]) -> Callable[[Any, Any], Number]:
    return lambda left, right: _bounded(operation(number(left), number(right)))


def _power(base: Number, exponent: Number) -> Number:
    if abs(whole(exponent)) > 400:
        raise FormulaError(_TOO_LONG)
    return base ** whole(exponent) if exponent >= 0 else Fraction(base) ** whole(exponent)


def _equal(left: Any, right: Any) -> bool:
    """Whether two values of one kind are equal. A word never equals a number, so to ask that is a mistake."""
    if isinstance(left, str) != isinstance(right, str) or isinstance(left, list) != isinstance(right, list):
        raise FormulaError(f"it compares {_kind(left)} with {_kind(right)}")
    return bool(left == right)


def _chain(tests: Sequence[Callable[[Any, Any], Any]], *sides: Any) -> bool:
    """A chain of comparisons, such as `0 < sent <= 5`."""
    return all(map(operator.call, tests, sides, sides[1:]))


def _item(items: Any, index: Any) -> Any:
    if not -len(_listed(items)) <= whole(index) < len(items):
        raise FormulaError(f"it takes item {index} of a list of {len(items)}, whose items count from 0")
    return items[whole(index)]


def _count(values: Any, wanted: Any) -> int:
    return sum(_equal(value, wanted) for value in _listed(values))


def _summary(function: Callable[[list[Number]], Number], *arguments: Any) -> Number:
    """A function of a list of numbers, or of several numbers."""
    values = _listed(arguments[0]) if len(arguments) == 1 else arguments
    if not values and function is not sum:
        raise FormulaError("it needs a value from a list that is empty")
    return _bounded(function(list(map(number, values))))


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": _of_numbers(operator.add),
    "-": _of_numbers(operator.sub),
    "*": _of_numbers(operator.mul),
    "/": _of_numbers(Fraction),
    "//": _of_numbers(operator.floordiv),
    "%": _of_numbers(operator.mod),
    "**": _of_numbers(_power),
    "lt": _of_numbers(operator.lt),
    "lteq": _of_numbers(operator.le),
    "gt": _of_numbers(operator.gt),
    "gteq": _of_numbers(operator.ge),
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    "in": lambda value, values: _count(values, value) > 0,
    "notin": lambda value, values: _count(values, value) == 0,
}
_UNARY = {"-": lambda value: -number(value), "+": number, "not": lambda value: not truth(value)}
#: Each function, with the number of its arguments where that is fixed.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "sum": (partial(_summary, sum), 1),
    "mean": (partial(_summary, lambda values: Fraction(sum(values), len(values))), None),
    "min": (partial(_summary, min), None),
    "max": (partial(_summary, max), None),
    "abs": (lambda value: abs(number(value)), 1),
    "floor": (lambda value: math.floor(number(value)), 1),
    "ceil": (lambda value: math.ceil(number(value)), 1),
    "len": (lambda values: len(_listed(values)), 1),
    "count": (_count, 2),
}
