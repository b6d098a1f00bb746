"""Jinja for templates that come from users, models and run folders: the same text every time, and soon.

Jinja's own sandbox keeps a template from reaching Python. It does not stop one from drawing random numbers, looping
for hours or filling the memory.
"""

import functools
import inspect
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from numbers import Number
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.tests import TESTS
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

# Work is counted in characters, and each step of a template costs as much as 100 of them.
_WORK, _STEP = 10_000_000, 100
# The processor time after which a template stops, should its steps be far slower than they are counted.
_SECONDS = 3
_MOST_DIGITS = 4300  # Python's own limit for printing a number.
_SIZED = (str, bytes, list, tuple, dict, range, MappingView)
# The filters and methods whose time or memory can grow with the square of what they are given.
_QUADRATIC = {"batch", "decode", "encode", "fromkeys", "pprint", "round", "striptags", "to_bytes", "translate"}
_QUADRATIC |= {"urlize", "wordwrap"}
# What formats its first argument, if that is text. The three tests use %.
_FORMATS = {"%", "format", "format_map", "divisibleby", "even", "odd"}
_ADDRESS = re.compile(r"[\w<>]+ at 0x[0-9a-f]{6,}", re.IGNORECASE)
# A width that is taken from an argument, as in %*d and {:{}}.
_OPEN_WIDTH = re.compile(r"(%|\))[-+ #.\d]*+\*|\{[^{}:]*+:[^{}]*+\{")


class LimitError(jinja2.TemplateError):
    """A template whose text would vary from one call to the next, or that does too much work."""


@dataclass(slots=True)
class _Budget:
    """What one rendering may take, in multiples of the usual, and what it has taken."""

    scale: int
    spent: int = 0
    deadline: float = 0.0


_BUDGET: ContextVar[_Budget] = ContextVar("the budget of this rendering")


def _refuse_random(*_: object, **__: object) -> NoReturn:
    raise LimitError("it chooses text at random, so a prompt could never be rebuilt")


def _spend(work: float) -> None:
    budget = _BUDGET.get()
    budget.spent += int(min(work, sys.maxsize))
    if budget.spent < _WORK // 100:  # Ordinary templates never reach the clock, so a pause cannot fail them.
        return
    now = time.thread_time()
    budget.deadline = budget.deadline or now + budget.scale * _SECONDS
    if budget.spent > budget.scale * _WORK or now > budget.deadline:
        raise LimitError("it loops too long or builds too much text")


def _checked(value: Any) -> Any:
    """`value`, once its size has been paid for."""
    if isinstance(value, set | frozenset):
        raise LimitError("it builds a set, whose order varies")
    if isinstance(value, Decimal) and abs(value.adjusted()) > _MOST_DIGITS:
        raise LimitError("it builds a number with too many digits")
    _spend(_STEP + (len(str(value)) if isinstance(value, (int, *_SIZED)) else 0))
    return value


def _size(value: Any, printed: bool) -> int:
    """The items or the printed characters of a value, or those that a number may ask for."""
    if isinstance(value, _SIZED):
        return len(str(value) if printed else value)
    return abs(value) if isinstance(value, int) else 0


def _foresee(name: str, arguments: list[Any]) -> None:
    """Refuse a call that could take minutes or fill the memory before it returns, as `center(10**9)` would."""
    subject, *others = arguments
    if name in _FORMATS and not isinstance(subject, Number):
        if _OPEN_WIDTH.search(str(subject)):
            raise LimitError("it takes the width of a format from an argument")
        # Each field may have its full width, and hold all the arguments.
        widths = sum(map(float, re.findall(r"\d+", str(subject))))
        _spend(widths + len(re.findall("[%{]", str(subject))) * len(str(others)))
    elif name in TESTS or name in _FORMATS:
        _spend(sum(_size(other, printed=True) for other in others if isinstance(other, _SIZED)))
    else:
        # A number that is being filtered is no size, and a sum of lists copies them all again at each item.
        sized = others if isinstance(subject, int) and name != "*" else arguments
        if name in _QUADRATIC or (name == "sum" and sum(isinstance(value, list | tuple) for value in sized) > 1):
            _spend(sum(_size(value, printed=True) for value in sized) ** 2 // 100)
        sizes = [_size(value, printed=name in ("*", "tojson")) for value in sized]
        _spend(math.prod(sorted(filter(None, sizes))[-2:]) // 10)


def _each_step(items: Iterable[Any], cost: int) -> Iterator[Any]:
    for item in items:
        _spend(cost)
        yield item


def _with_known_length(name: str, arguments: Iterable[Any]) -> list[Any]:
    """The arguments of a call, with a list for each generator whose length decides its cost."""
    is_repeated = name in ("join", "sum", "groupby", *_QUADRATIC)
    return [list(value) if is_repeated and isinstance(value, GeneratorType) else value for value in arguments]


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test that pays for its work."""

    @functools.wraps(function)
    def call(*given: Any, **options: Any) -> Any:
        arguments = _with_known_length(name, given)
        _foresee(name, [*arguments, *options.values()])
        result = _checked(function(*arguments, **options))
        return (_checked(item) for item in result) if isinstance(result, Iterator) else result

    return call


class _Namespace(Namespace):
    """Jinja's `namespace`, which pays for its text. One that holds another twice over doubles it at each level."""

    def __repr__(self) -> str:
        return str(_checked(super().__repr__()))


class _Metering(NodeTransformer):
    """Routes a template's loops, joins, literals, slices and comparisons through our filters. Jinja has no hook."""

    def __init__(self, cost: int) -> None:
        self._cost = cost

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_each_step", [nodes.Const(self._cost)], [], None, None)
        if isinstance(node, nodes.Operand) and not isinstance(node.expr, nodes.Const):
            node.expr = _paid_for(node.expr)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        built = is_slice or isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        return _paid_for(node) if built and getattr(node, "ctx", "load") == "load" else node


def _paid_for(node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, "_checked", [], [], None, None)


class Deterministic(ImmutableSandboxedEnvironment):
    """Jinja's sandbox without its random text. It has no limits, and so is for templates that passed `Bounded`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters["random"] = self.globals["lipsum"] = _refuse_random

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`loop.first` and `message.role` need no checks, which would take most of the time of a chat template."""
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        if type(obj) is dict and attribute in ("role", "content") and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def compile_template(self, source: str | nodes.Template) -> jinja2.Template:
        template = self.from_string(source)
        template.globals = dict(template.globals)  # Jinja copies them at each call, which is slow from its ChainMap.
        return template


class Bounded(Deterministic):
    """An environment whose templates stop with `LimitError`. Use it through `compile_bounded` and `render_bounded`."""

    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(finalize=_checked, optimized=False, **options)
        self.globals["namespace"] = _Namespace

    def call(self, context: Context, function: Any, /, *given: Any, **options: Any) -> Any:
        name, subject = getattr(function, "__name__", ""), getattr(inspect.unwrap(function), "__self__", None)
        arguments = _with_known_length(name, given)
        _foresee(name, [subject, *arguments, *options.values()])
        return _checked(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _spend(abs(right) * max(_STEP, 10 * len(str(left))))
        elif operator in ("%", "*") and (isinstance(left, _SIZED) or isinstance(right, _SIZED)):
            _foresee(operator, [left, right])
        return _checked(super().call_binop(context, operator, left, right))


def compile_bounded(environment: Bounded, source: str) -> jinja2.Template:
    _BUDGET.set(_Budget(1))  # Jinja works out constants as it compiles.
    if "_checked" not in environment.filters:  # By its first template, its maker has added any filters of its own.
        tables: list[dict[str, Any]] = [environment.filters, environment.tests]
        for table in tables:
            table.update({name: _limited(name, function) for name, function in table.items()})
        environment.filters.update(_each_step=_each_step, _checked=_checked)
    metered = _Metering(_STEP + len(source) // 10).visit(environment.parse(source))
    return environment.compile_template(metered.set_environment(environment))


def render_bounded(template: jinja2.Template, values: Mapping[str, Any], scale: int = 1) -> str:
    """The text of a template that may do `scale` times the usual work."""
    _BUDGET.set(_Budget(scale))
    text = template.render(values)
    address = _ADDRESS.search(text) if "0x" in text.lower() else None
    if address and address[0] not in str(values):
        raise LimitError(f"it prints {address[0]}, which varies. A call may lack its (), or a filter its | list")
    return text
