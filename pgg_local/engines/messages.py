"""What is asked of an engine, and what comes back."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

#: Where generated text ends: with the stop string, at the model's end of turn, or at the budget.
Finish = Literal["stop", "eos", "length"]


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    content: str


class Prompt(NamedTuple):
    """A conversation, and the start of the reply that the model is to continue."""

    messages: tuple[Message, ...]
    opening: str = ""
    #: What follows an answer: a brace after the reply's last field, and a comma after any other.
    closing: str = "}"
    #: For a model that thinks: its thought, which precedes the opening. With None, it is yet to write one.
    thought: str | None = ""


class Distribution(NamedTuple):
    """The probability of each legal answer, and the unconstrained one of a legal first token or a whole legal word."""

    probabilities: tuple[float, ...]
    legal_mass: float | None = None


class Completion(NamedTuple):
    """Generated text, and the number of its tokens."""

    text: str
    tokens: int
    finish: Finish


def digest(messages: Sequence[Message]) -> str:
    """The journal's hash of a prompt."""
    return hashlib.sha256("\0".join(itertools.chain.from_iterable(messages)).encode()).hexdigest()[:16]
