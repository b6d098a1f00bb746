"""What a run measures. A game file's run lists its outcomes in a column, and any other has those of public goods."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pandas as pd

from pgg_local.game.rules import Outcome

CONTRIBUTION = "contribution"
#: What every game has besides its own outcomes: the default outcome in round 1, and a seat's points at the end.
FIRST_ROUND, FINAL_POINTS = "first_round", "final_points"
#: The outcomes that only some public goods games have, each with its stage: the points that a seat sends in a round.
SANCTIONS = {"punishment_sent": "punish", "reward_sent": "reward"}
#: A row of the decisions or of `per_seat`, for what it says of its run.
Row = Mapping[Any, Any] | pd.Series


def is_of_game_file(row: Row) -> bool:
    return bool(_text(row, "outcomes"))


def variations_of(row: Row) -> dict[str, Any]:
    return dict(json.loads(_text(row, "variations") or "{}"))


def played_rounds(row: Row) -> int:
    """The most rounds that a game of the row's run has. Its players were told the column `rounds`."""
    return int(variations_of(row).get("stop_after") or row["rounds"])


def outcomes_of(row: Row) -> dict[str, Outcome]:
    """The outcomes of a row's run, by name. The first is the default."""
    if is_of_game_file(row):
        return {outcome.name: outcome for outcome in listed_outcomes(row["outcomes"])}
    seats, endowment, variations = tuple(range(int(row["players"]))), float(row["endowment"]), variations_of(row)
    opens_game = variations.get("stages", ["contribute"])[0] == "contribute"
    outcomes = {
        CONTRIBUTION: Outcome(CONTRIBUTION, CONTRIBUTION, 0, endowment, seats, "mean", 0, endowment, opens_game)
    }
    for name, stage in SANCTIONS.items():
        if stage in variations:
            most = float((len(seats) - 1) * variations[stage]["most"])
            outcomes[name] = Outcome(name, name.replace("_", " "), 0, most, seats)
    return outcomes


def default_outcome(row: Row) -> Outcome:
    return next(iter(outcomes_of(row).values()))


@lru_cache(maxsize=256)
def listed_outcomes(text: str) -> tuple[Outcome, ...]:
    """The outcomes in a value of the `outcomes` column."""
    return tuple(Outcome(**fields | {"seats": tuple(fields["seats"])}) for fields in json.loads(text))


def in_one_round(outcome: Outcome) -> Outcome:
    """An outcome as a single round has it. The `about` of a sum is that of the total, so it gives way to the name."""
    about = outcome.about if outcome.over_rounds == "mean" else outcome.name.replace("_", " ")
    return outcome._replace(about=about, over_rounds="mean", selfish=None, cooperative=None)


def tested_outcomes(row: Row) -> dict[str, Outcome]:
    """`outcomes_of`, with the first round and the final points, which cover every seat that some outcome does."""
    outcomes, default = outcomes_of(row), default_outcome(row)
    first_round = in_one_round(default)._replace(name=FIRST_ROUND)
    seats = tuple(sorted({seat for outcome in outcomes.values() for seat in outcome.seats}))
    final_points = Outcome(FINAL_POINTS, "final points", -float("inf"), float("inf"), seats, "sum")
    return {default.name: default, FIRST_ROUND: first_round, FINAL_POINTS: final_points} | outcomes


def limits(outcome: Outcome, rounds: int) -> tuple[float, float]:
    """The least and the most that a game's value can be. A sum may be over any number of the rounds, even none."""
    # Where the only round's first answer decides it, every seat that it covers has a value.
    if outcome.over_rounds == "mean" or (rounds == 1 and outcome.opens_game):
        return outcome.low, outcome.high
    return min(0.0, rounds * outcome.low), max(0.0, rounds * outcome.high)


def span(outcome: Outcome, rounds: int) -> float:
    """The largest difference that there can be between two games' values."""
    low, high = limits(outcome, rounds)
    return float(high - low)


def _text(row: Row, column: str) -> str:
    value = row.get(column)
    return value if isinstance(value, str) else ""
