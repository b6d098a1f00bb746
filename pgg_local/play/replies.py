"""The JSON in which a player answers."""

import json
import re

from pgg_local.game.stages import Action

REASONING_OPENING = '{"reasoning": "'
# What control tokens look like, as in <|im_end|>, </s> and [INST].
_CONTROL = re.compile(r"<(?=[^\s<>]+>)|\[(?=/?[A-Za-z_]+\])")
_STRING_BODY = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def answer_format(reasoning: bool) -> str:
    return '{"reasoning": "<text>", "contribution": <integer>}' if reasoning else '{"contribution": <integer>}'


def quoted(text: str) -> str:
    """A JSON string in which no tokenizer finds a control token, so that a model's text stays text."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text, ensure_ascii=False))


def opening(reasoning: str | None, field: str = "contribution") -> str:
    """A reply up to the value of its first field."""
    return f'{{"{field}": ' if reasoning is None else f'{{"reasoning": {quoted(reasoning)}, "{field}": '


def reply(action: Action, reasoning: str | None) -> str:
    """A whole reply, as the seat's history keeps it."""
    (field, value), *more = action.items()
    return opening(reasoning, field) + str(value) + "".join(f', "{name}": {each}' for name, each in more) + "}"


def read_string(written: str) -> tuple[str, bool]:
    """The text of a JSON string whose opening quote came before `written`, and whether it was closed.

    Models break JSON's rules, so a raw newline or an unknown escape is kept as it stands.
    """
    found = _STRING_BODY.match(written)
    assert found
    text = _ESCAPES.sub(lambda escapes: str(json.loads(f'"{escapes[0]}"')), found[0])
    # Half a surrogate pair cannot be stored.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text, written[found.end() :].startswith('"')
