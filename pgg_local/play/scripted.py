"""What a scripted player answers: by a built-in strategy, or by a rule of the user's own."""

import math
from collections.abc import Sequence
from typing import Any

from pgg_local.config.model import RULE_KEYS
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.game.rules import Outcome, Rules
from pgg_local.game.stages import Contribute, Field, Number
from pgg_local.game.strategies import STRATEGIES
from pgg_local.play.game import Turn
from pgg_local.play.rendering import evaluate


class Script:
    """The rules of the scripted player in one seat. With no rule for a stage, it gives no points and says nothing."""

    def __init__(self, config: Config, seat: int) -> None:
        self._config, self._rules, self._model = config, config.game.rules, config.seats[seat]

    def distribution(self, turn: Turn, field: Number) -> tuple[float, ...]:
        """The probability of each legal answer."""
        if turn.stage == Contribute.name and self._model.strategy:
            return STRATEGIES[self._model.strategy](self._rules, turn.outcomes)
        answer = self._answer(turn, field, default=0)
        if _is_number(answer) and answer in field.values:
            return tuple(float(value == answer) for value in field.values)
        if _are_weights(answer, len(field.values)):
            return tuple(weight / math.fsum(answer) for weight in answer)
        raise self.illegal(
            turn,
            f"{answer!r:.60}. It must give a whole number from 0 to {field.values[-1]}, or a list of "
            f"{len(field.values)} weights that are not negative and not all 0",
        )

    def message(self, turn: Turn, field: Field) -> str:
        answer = self._answer(turn, field, default="")
        if not isinstance(answer, str) or any("\ud800" <= char <= "\udfff" for char in answer):
            raise self.illegal(turn, f"{answer!r:.60}, which is not text")
        return str(answer)

    def illegal(self, turn: Turn, problem: str) -> UserError:
        return UserError(f"in round {turn.round} of {turn.key}, {self._where(turn)} gave {problem}. Correct the rule.")

    def _where(self, turn: Turn) -> str:
        return f"the {RULE_KEYS[turn.stage]} of {self._model.id}"

    def _answer(self, turn: Turn, field: Field, default: Any) -> Any:
        if not (rule := getattr(self._model, RULE_KEYS[turn.stage])):
            return default
        game = self._config.game
        values: dict[str, Any] = {
            "round": turn.round,
            "rounds": game.rounds if game.tell_rounds else None,
            "players": game.players,
            "endowment": game.endowment,
            "multiplier": game.multiplier,
            "seat": turn.seat,
            "name": self._model.display_name,
            "disposition": turn.key.pairing[turn.seat],
            "label": turn.prompts.label,
            "history": _history(self._rules, turn.outcomes),
        }
        if field.target is not None:
            values |= {"own": turn.told["contribution"], "theirs": turn.told["contributions"][field.target]}
            values["label"] = turn.prompts.labels[field.target]
        return evaluate(self._where(turn), rule, values)


def _history(rules: Rules, outcomes: Sequence[Outcome]) -> list[dict[str, float]]:
    return [
        outcome._asdict()
        | {"gain": float(outcome.gain), "total": float(outcome.total)}
        | {"others_mean": (outcome.pool - outcome.contribution) / (rules.players - 1)}
        for outcome in outcomes
    ]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _are_weights(value: Any, count: int) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) == count and all(map(_is_number, value))
    return is_list and min(value) >= 0 and max(value) > 0
