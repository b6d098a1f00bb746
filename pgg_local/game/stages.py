"""The stages of a round. In each, every seat answers at the same time, and then the answers are settled."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from pgg_local.game.rules import Rules, Sanction

#: A seat's answers in one stage, by the name of each field.
Action = Mapping[str, Any]


class Number(NamedTuple):
    """A field that a seat must answer with one of `values`. It may be aimed at the seat `target`."""

    name: str
    values: range
    target: int | None = None


class Text(NamedTuple):
    """A field that a seat writes freely, in at most `tokens` tokens."""

    name: str
    tokens: int
    target: None = None


Field = Number | Text


class Settlement(NamedTuple):
    """The result of a stage, by seat: the points gained, and the facts that the seat may be told."""

    gains: Sequence[Fraction]
    feedback: Sequence[Mapping[str, Any]]


class Stage(Protocol):
    """One step of a round."""

    name: str

    def fields(self, seat: int) -> Sequence[Field]:
        """What this seat must answer."""

    def settle(self, actions: Sequence[Action], gained: Sequence[Fraction]) -> Settlement:
        """The result of an action by each seat. `gained` is what each has gained in the round's earlier stages."""


def player_number(seat: int) -> int:
    """The number by which the players know a seat."""
    return seat + 1


def _of_others(values: Sequence[Any], seat: int) -> dict[int, Any]:
    return {other: value for other, value in enumerate(values) if other != seat}


class Talk:
    """Each player writes a message, and then reads those of the others."""

    name = "talk"

    def __init__(self, rules: Rules) -> None:
        self._fields = (Text("message", rules.message_tokens),)

    def fields(self, seat: int) -> Sequence[Field]:
        return self._fields

    def settle(self, actions: Sequence[Action], gained: Sequence[Fraction]) -> Settlement:
        messages, seats = [action["message"] for action in actions], range(len(actions))
        return Settlement([Fraction(0) for _ in seats], [{"messages": _of_others(messages, seat)} for seat in seats])


class Contribute:
    """Each player pays into the pool. It learns the pool's size and, with individual feedback, what each other gave."""

    name = "contribute"

    def __init__(self, rules: Rules) -> None:
        self._rules, self._fields = rules, (Number("contribution", rules.contributions),)

    def fields(self, seat: int) -> Sequence[Field]:
        return self._fields

    def settle(self, actions: Sequence[Action], gained: Sequence[Fraction]) -> Settlement:
        contributions = [action["contribution"] for action in actions]
        pool = sum(contributions)
        feedback = [{"contribution": own, "pool": pool} for own in contributions]
        for seat, told in enumerate(feedback if self._rules.individual_feedback else ()):
            told["contributions"] = _of_others(contributions, seat)
        return Settlement([self._rules.gain(own, pool) for own in contributions], feedback)


class _Sanctioning:
    """Each player pays to put points on the others. A target learns the sum that it received, and not from whom."""

    noun: str

    def __init__(self, players: int, terms: Sanction) -> None:
        self._terms = terms
        self._fields = [Number(f"player_{player_number(seat)}", range(terms.most + 1), seat) for seat in range(players)]

    def fields(self, seat: int) -> Sequence[Field]:
        return [field for field in self._fields if field.target != seat]

    def _effect(self, received: int, gained: Fraction) -> Fraction:
        """What the points that a player received do to its gain."""
        raise NotImplementedError

    def settle(self, actions: Sequence[Action], gained: Sequence[Fraction]) -> Settlement:
        if illegal := {points for action in actions for points in action.values()} - {*self._fields[0].values}:
            raise ValueError(f"a {self.noun} of {illegal.pop()} is outside 0 to {self._terms.most}")
        gains, feedback = [], []
        for own, action, before in zip(self._fields, actions, gained, strict=True):
            sent, received = sum(action.values()), sum(other.get(own.name, 0) for other in actions)
            spent, effect = sent * self._terms.cost, self._effect(received, before)
            gains.append(effect - spent)
            told = {"sent": sent, "spent": spent, "received": received, "change": abs(effect)}
            feedback.append(told | {f"{self.noun}_received": received})
        return Settlement(gains, feedback)


class Punish(_Sanctioning):
    """Each point takes from its target."""

    name, noun = "punish", "punishment"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules.players, rules.punishment)

    def _effect(self, received: int, gained: Fraction) -> Fraction:
        loss = received * self._terms.impact
        return -min(loss, max(gained, Fraction(0))) if self._terms.capped else -loss


class Reward(_Sanctioning):
    """Each point gives to its target."""

    name, noun = "reward", "reward"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules.players, rules.reward)

    def _effect(self, received: int, gained: Fraction) -> Fraction:
        return received * self._terms.impact


STAGES: dict[str, Callable[[Rules], Stage]] = {
    "talk": Talk,
    "contribute": Contribute,
    "punish": Punish,
    "reward": Reward,
}


def stages(rules: Rules) -> list[Stage]:
    """The stages of every round, in order."""
    return [STAGES[name](rules) for name in rules.stages]
