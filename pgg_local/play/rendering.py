"""Fill in a user's Jinja template, or work out a user's Jinja expression."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import jinja2.meta
import jinja2.parser

from pgg_local import sandbox
from pgg_local.errors import UserError, suggest

_ENVIRONMENT = sandbox.Bounded(undefined=jinja2.StrictUndefined)
_SYNTAX_FIXES = {
    "template": "Put literal {{, {% or {# between {% raw %} and {% endraw %}.",
    "expression": "Write one Jinja expression, with no braces around it.",
}
_TRAILING_SPACE = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)


@lru_cache(maxsize=512)
def _compile(source: str, kind: str) -> tuple[jinja2.Template, set[str]]:
    if kind == "expression":
        parser = jinja2.parser.Parser(_ENVIRONMENT, source, state="variable")
        parser.parse_expression()
        if not parser.stream.eos:
            parser.fail("there is more after its end")
        source = f"{{{{ _give({source}) }}}}"
    template = sandbox.compile_bounded(_ENVIRONMENT, source)
    return template, jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(source))


def variables(source: str) -> set[str]:
    """The variables that a sound template reads."""
    return _compile(source, "template")[1]


def _filled(where: str, kind: str, source: str, values: Mapping[str, Any], hidden: Collection[str] = ()) -> str:
    try:
        template, used = _compile(source, kind)
        if used <= values.keys():
            text = sandbox.render_bounded(template, values)
            text.encode()  # Half a surrogate pair cannot be sent or stored.
            return text
    except sandbox.LimitError as error:
        raise UserError(f"{where} cannot be used: {error}.") from None
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"{where} is not a valid {kind}: {str(error.message).rstrip('.'):.200}. {_SYNTAX_FIXES[kind]}"
        ) from None
    except Exception as error:  # A template can raise whatever the methods of its values can.
        when = f" in round {values['round']}" if "round" in values else ""
        cause = str(error).rstrip(".") if isinstance(error, jinja2.TemplateError) else repr(error)
        raise UserError(f"{where} is not a valid {kind}{when}: {cause:.200}.") from None
    name = min(used - values.keys())
    if name in hidden and name != "round":
        seen = "A question sees what its stage lists under `show`, and a result also what it lists under `tell`."
        raise UserError(f"{where} uses {name}, which is hidden from the player at that point. {seen}")
    raise UserError(f"{where} uses the unknown variable {name}. {suggest(name, values.keys() - {'_give'})}")


def render(where: str, source: str, values: Mapping[str, Any], hidden: Collection[str] = ()) -> str:
    """Fill a user's template. `where` names it in an error, and `hidden` has the game's values that it may not see."""
    text = _filled(where, "template", source, values, hidden)
    # A neutral player's missing sentence must leave no trace.
    return _TRAILING_SPACE.sub("", text).strip() if "\n" in text else text.strip()


def evaluate(where: str, expression: str, values: Mapping[str, Any]) -> Any:
    """The value of a user's expression, within the limits of a template."""
    given: list[Any] = []

    def give(value: Any) -> None:
        str(value)  # An undefined value raises here, with its cause.
        given.append(list(value) if isinstance(value, Iterator) else value)

    _filled(where, "expression", expression, {**values, "_give": give})
    return given[0]
