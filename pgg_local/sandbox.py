"""Jinja for templates that come from users, models and run folders: the same text every time, and soon.

Jinja's own sandbox keeps a template from reaching Python. It does not stop one from drawing random numbers, looping
for hours or filling the memory.
"""

import functools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Work is counted in characters, and each step of a template costs as much as 100 of them.
_BUDGET, _STEP = 10_000_000, 100
_LEFT: ContextVar[list[int]] = ContextVar("the budget that is left")
_MEASURED = (str, bytes, int, list, tuple, dict, range)
_ADDRESS = re.compile(r"\w+ at 0x[0-9a-f]{6,}", re.IGNORECASE)
_WIDE_FORMAT = re.compile(r"%(\(\w*\))?[-+ #.\d]*(\d{7}|\*)|\{[^{}]*:[^{}]*\d{7}")


class LimitError(jinja2.TemplateError):
    """A template whose text would vary from one call to the next, or that does too much work."""


def _refuse_random(*_: object, **__: object) -> NoReturn:
    raise LimitError("it chooses text at random, so a prompt could never be rebuilt")


def _spend(work: float) -> None:
    left = _LEFT.get()
    left[0] -= int(min(work, sys.maxsize))
    if left[0] < 0:
        raise LimitError("it loops too long or builds too much text")


def _checked(value: Any) -> Any:
    """`value`, once its size has been paid for."""
    if isinstance(value, set | frozenset):
        raise LimitError("it builds a set, whose order varies")
    _spend(_STEP + (len(str(value)) if isinstance(value, _MEASURED) else 0))
    return value


def _foresee(arguments: Iterable[Any]) -> None:
    """Refuse a call that could fill the memory before it returns, as `center` with a huge width would."""
    sizes = [abs(each) if isinstance(each, int) else len(each) for each in arguments if isinstance(each, _MEASURED)]
    _spend(math.prod(sorted(filter(None, sizes))[-2:]) // 10)


def _foresee_format(text: object) -> None:
    if isinstance(text, str) and _WIDE_FORMAT.search(text):
        _spend(math.inf)


def _each_step(items: Iterable[Any], cost: int) -> Iterator[Any]:
    for item in items:
        _spend(cost)
        yield item


def _limited(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        # A number that is being filtered is no size.
        _foresee([*arguments[isinstance(arguments[0], int) :], *options.values()])
        _foresee_format(arguments[0] if function is jinja2.filters.do_format else None)
        result = _checked(function(*arguments, **options))
        return _each_step(result, _STEP) if isinstance(result, Iterator) else result

    return call


class _Metering(NodeTransformer):
    """Routes a template's loops, joins and literals through our filters, since Jinja has no hook for them."""

    def __init__(self, cost: int) -> None:
        self._cost = cost

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_each_step", [nodes.Const(self._cost)], [], None, None)
        built = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        if built and getattr(node, "ctx", "load") == "load":
            return nodes.Filter(node, "_checked", [], [], None, None)
        return node


class Deterministic(ImmutableSandboxedEnvironment):
    """Jinja's sandbox without its random text. It has no limits, and so is for templates that passed `Bounded`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters["random"] = self.globals["lipsum"] = _refuse_random

    def compile_template(self, source: str | nodes.Template) -> jinja2.Template:
        template = self.from_string(source)
        template.globals = dict(template.globals)  # Jinja copies them at each call, which is slow from its ChainMap.
        return template


class Bounded(Deterministic):
    """An environment whose templates stop with `LimitError`. Use it through `compile_bounded` and `render_bounded`."""

    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(finalize=_checked, optimized=False, **options)
        self.filters = {name: _limited(function) for name, function in self.filters.items()}
        self.filters |= {"_each_step": _each_step, "_checked": _checked}

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _foresee([getattr(function, "__self__", None), *arguments, *options.values()])
        return _checked(super().call(context, function, *arguments, **options))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if format_text := super().wrap_str_format(value):
            _foresee_format(value.__self__)
        return format_text

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _spend(abs(right) * _STEP)
        elif operator in "*%" and any(isinstance(side, str | bytes | list | tuple) for side in (left, right)):
            _foresee_format(left if operator == "%" else None)
            _foresee([left, right] if operator == "*" else [])
        return _checked(super().call_binop(context, operator, left, right))


def compile_bounded(environment: Bounded, source: str) -> jinja2.Template:
    _LEFT.set([_BUDGET])  # Jinja works out constants as it compiles.
    metered = _Metering(_STEP + len(source) // 10).visit(environment.parse(source))
    return environment.compile_template(metered.set_environment(environment))


def render_bounded(template: jinja2.Template, values: Mapping[str, Any], scale: int = 1) -> str:
    """The text of a template that may do `scale` times the usual work."""
    _LEFT.set([scale * _BUDGET])
    text = template.render(values)
    if "0x" in text.lower() and (found := _ADDRESS.search(text)) and found[0] not in str(values):
        raise LimitError(f"it prints {found[0]}, which varies. A call may lack its (), or a filter its | list")
    return text
