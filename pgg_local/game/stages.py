"""The stages of a round. In each, every seat answers at the same time, and then the answers are settled."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

from pgg_local.game.rules import Rules

#: A seat's answers in one stage, by the name of each field.
Action = Mapping[str, int]


class Number(NamedTuple):
    """A field that a seat must answer with one of `values`."""

    name: str
    values: range


class Settlement(NamedTuple):
    """The result of a stage, by seat: the points gained, and the facts that the seat may be told."""

    gains: Sequence[Fraction]
    feedback: Sequence[Mapping[str, int]]


class Stage(Protocol):
    """One step of a round."""

    name: str

    def fields(self, seat: int) -> Sequence[Number]:
        """What this seat must answer."""

    def settle(self, actions: Sequence[Action]) -> Settlement:
        """The result of an action by each seat."""


class Contribute:
    """Each player pays into the pool, and learns only the pool's size."""

    name = "contribute"

    def __init__(self, rules: Rules) -> None:
        self._rules, self._fields = rules, (Number("contribution", rules.contributions),)

    def fields(self, seat: int) -> Sequence[Number]:
        return self._fields

    def settle(self, actions: Sequence[Action]) -> Settlement:
        contributions = [action["contribution"] for action in actions]
        pool = sum(contributions)
        gains = [self._rules.gain(own, pool) for own in contributions]
        return Settlement(gains, [{"contribution": own, "pool": pool} for own in contributions])


def stages(rules: Rules) -> list[Stage]:
    """The stages of every round, in order."""
    return [Contribute(rules)]
