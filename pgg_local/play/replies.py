"""The JSON in which a player answers."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pgg_local.game.state import Field

#: A seat's answers in one stage, by their keys in the reply.
Answers = Mapping[str, Any]
REASONING_OPENING = '{"reasoning": "'
# What control tokens look like, as in <|im_end|>, </s> and [INST].
_CONTROL = re.compile(r"<(?=[^\s<>]+>)|\[(?=/?[A-Za-z_]+\])")
# Whatever may start a control token or a template's switch, and the line breaks that JSON leaves as they are.
_MARKUP = re.compile(r"[<\[◁](?=\S)|/(?=(no_?)?think|system)|[\x85\u2028\u2029]")
_STRING_BODY = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def answer_format(fields: Sequence[Field], options: Mapping[str, Sequence[str]], reasoning: bool) -> str:
    """The reply that a player is asked for, with a placeholder for each value. Words come in the order of `options`."""

    def placeholder(field: Field) -> str:
        if field.name in options:
            return " or ".join(map(quoted_message, options[field.name]))
        return '"<text>"' if field.is_text else "<integer>"

    parts = [f'"{field.key}": {placeholder(field)}' for field in fields]
    return "{" + ", ".join(['"reasoning": "<text>"', *parts] if reasoning else parts) + "}"


def quoted(text: str) -> str:
    """A JSON string in which no tokenizer finds a control token, so that a model's text stays text."""
    return _CONTROL.sub(_escaped, json.dumps(text, ensure_ascii=False))


def quoted_message(text: str) -> str:
    """A JSON string on one line, for another model to read. It is stricter than `quoted`, as that model may differ."""
    return _MARKUP.sub(_escaped, json.dumps(text, ensure_ascii=False))


def _escaped(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"


def _members(answers: Answers, reasoning: str | None) -> list[str]:
    members = [] if reasoning is None else [f'"reasoning": {quoted(reasoning)}']
    for key, answer in answers.items():
        members.append(f'"{key}": {quoted_message(answer) if isinstance(answer, str) else answer}')
    return members


def opening(reasoning: str | None, field: str = "contribution", answered: Answers | None = None) -> str:
    """A reply up to the value of `field`, after the fields that are `answered`."""
    return "{" + ", ".join([*_members(answered or {}, reasoning), f'"{field}": '])


def closing(field: Field, fields: Sequence[Field]) -> str:
    """What follows the value of `field` in a reply that answers `fields`."""
    return "}" if field is fields[-1] else ","


def reply(answers: Answers, reasoning: str | None) -> str:
    """A whole reply, as the seat's history keeps it."""
    return "{" + ", ".join(_members(answers, reasoning)) + "}"


def read_string(written: str) -> tuple[str, bool]:
    """The text of a JSON string whose opening quote came before `written`, and whether it was closed.

    Models break JSON's rules, so a raw newline or an unknown escape is kept as it stands.
    """
    body = _STRING_BODY.match(written)
    assert body
    text = _ESCAPES.sub(lambda escapes: str(json.loads(f'"{escapes[0]}"')), body[0])
    # Half a surrogate pair cannot be stored.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text, written[body.end() :].startswith('"')
