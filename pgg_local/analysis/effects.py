"""The table of effects: a row per contrast, pairing, seat and wording."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis import intervals
from pgg_local.analysis.contrasts import KEYS, Comparison, Contrasts, chosen, comparisons, described, measured_runs
from pgg_local.analysis.distributions import ADJUSTED, PLAIN, Distributions, floats
from pgg_local.analysis.games import ALL, MEAN, game_ids, per_seat, roles
from pgg_local.analysis.outcomes import FIRST_ROUND, in_one_round
from pgg_local.columns import RUN_COLUMNS, expected_column

#: The columns of a difference between two means.
MEANS = ["n", "n_baseline", "mean", "mean_baseline", *intervals.ESTIMATE]
_TYPES = {"n": "int64", "n_baseline": "int64", "n_differing": "Int64", "n_unfinished": "int64"}
_TYPES |= dict.fromkeys(["mean", "mean_baseline", *intervals.ESTIMATE, "p_holm"], "float64")
_TYPES |= {"family_size": "int64", "paired": "bool", "floored": "bool"}
_TYPES |= dict.fromkeys(["equivalence_bound", "spread", "p_spread"], "float64")
_TYPES |= {"estimator": "str", "diff_plain": "float64", "exact": "bool", "scripted": "bool", "hidden_bound": "float64"}
_TYPES |= {"n_higher": "Int64", "n_lower": "Int64", "p_sign": "float64", "p_sign_holm": "float64"}
COLUMNS = [*KEYS, *_TYPES]
# What a table adds if it has a run of a game file. `bound` is the largest difference that there can be.
_OF_GAME_FILES = dict.fromkeys(["game_name", "outcome", "about", "over_rounds"], "str")
_OF_GAME_FILES |= {"bound": "float64", "n_undefined": "int64", "plain_floor": "bool"}
_BY_ROUND = [*KEYS, "round", *MEANS, "scripted", *_OF_GAME_FILES]


def effects(
    frame: pd.DataFrame, outcome: str | None = None, contrasts: Contrasts | None = None, estimator: str | None = None
) -> pd.DataFrame:
    """The effects in a table of decisions. Unfinished games are left out and counted, and runs are never combined."""
    seats = per_seat(frame)
    table = unit_effects(seats, outcome, chosen(frame, contrasts), Distributions(frame, estimator))
    return published(table, bool((seats["outcomes"] != "").any()))


def unit_effects(
    seats: pd.DataFrame, outcome: str | None, contrasts: Mapping[str, Contrasts], stored: Distributions | None = None
) -> pd.DataFrame:
    """`effects`, from `per_seat` and with all columns."""
    rows = _rows(comparisons(seats, outcome, contrasts, stored), stored)
    table = with_holm(pd.DataFrame(rows, columns=[*COLUMNS, *_OF_GAME_FILES, "played_rounds"]), ["run", "study"])
    return table.astype({**seats[RUN_COLUMNS].dtypes.to_dict(), **_TYPES, **_OF_GAME_FILES})


def effects_by_round(frame: pd.DataFrame, contrasts: Mapping[str, Contrasts]) -> pd.DataFrame:
    """The plain effect on each round's default outcome, in the finished games that have it then. No p is corrected."""
    if frame.empty:
        return pd.DataFrame(columns=_BY_ROUND)
    seats, rows = per_seat(frame), []
    places = [game_ids(frame), roles(frame).to_numpy(), frame["round"].to_numpy(dtype=np.int64)]
    for run in measured_runs(seats, None):
        # A column for each round, with its rows in the order of `per_seat`.
        values = pd.Series(floats(frame[run.outcome.name])).groupby(places).mean().unstack().reset_index(drop=True)
        run.seats = run.seats.join(values)
        run.outcome = in_one_round(run.outcome)
        units = run.units(list(values.columns))
        for round in map(int, values.columns):
            # A game file's rows count the pairs in which one game had no value, or had ended.
            reached = units if run.of_game_file else units.dropna(subset=[round])
            if reached[round].notna().any():
                compared = run.compared(reached, round, contrasts.get(run.keys["run"]))
                rows += [row | {"round": round} for row in _rows(compared)]
    return pd.DataFrame(rows, columns=_BY_ROUND).astype(seats[RUN_COLUMNS].dtypes.to_dict())


def as_only_round(table: pd.DataFrame) -> pd.DataFrame:
    """`effects_by_round`, from the effects of a run that plays one round."""
    return table.assign(round=1)[_BY_ROUND]


def _rows(compared: Iterable[list[Comparison]], stored: Distributions | None = None) -> Iterator[dict[str, Any]]:
    for wordings in compared:
        estimates = [comparison.estimate() for comparison in wordings]
        for comparison, estimate in zip(wordings, estimates, strict=True):
            yield _row([comparison], estimate)
        if len(wordings) == 1:
            continue
        if stored and stored.is_asked(wordings[0].keys["run"]):
            yield _row(wordings, intervals.averaged(estimates)) | {"wording": MEAN}
        combined = intervals.combined(estimates)
        spread, p_spread = intervals.disagreement(estimates)
        run = wordings[0].run
        may_tie = run.keys["temperature"] == 0 and run.rounds > 1 and run.outcome.name != FIRST_ROUND  # See `is_known`.
        if all(comparison.exact for comparison in wordings) and not may_tie:
            combined, p_spread = replace(combined, has_p=True), float(spread == 0)  # The wordings are the only sample.
        yield _row(wordings, combined) | {"wording": ALL, "exact": False, "spread": spread, "p_spread": p_spread}


def _row(wordings: Sequence[Comparison], estimate: intervals.Estimate) -> dict[str, Any]:
    first, outcome = wordings[0], wordings[0].run.outcome
    known = [wording for wording in wordings if len(wording.values) and len(wording.baseline)] or wordings
    played = [wording.played or wording for wording in known]
    is_sampled = not all(wording.exact for wording in known)
    row = described(wordings) | estimate.columns()
    if first.paired:
        differences = np.concatenate([wording.differences for wording in played])
        row |= intervals.sign_test(differences, is_sampled and estimate.has_p)
    # Each wording weighs the same, so the one with the fewest games can hide the most.
    seen = len(known) * min(len(side) for wording in known for side in (wording.values, wording.baseline))
    return row | {
        "n": sum(len(wording.values) for wording in known),
        "n_baseline": sum(len(wording.baseline) for wording in known),
        "n_unfinished": sum(wording.unfinished for wording in wordings),
        "n_undefined": sum(wording.undefined for wording in wordings),
        "mean": _mean([wording.values for wording in known]),
        "mean_baseline": _mean([wording.baseline for wording in known]),
        "paired": first.paired,
        "floored": estimate.floored,
        "plain_floor": not any(wording.exact or wording.floor for wording in known),
        "equivalence_bound": estimate.equivalence_bound,
        "hidden_bound": intervals.hidden_bound(estimate.diff, first.bound, seen) if is_sampled else 0.0,
        "estimator": ADJUSTED if any(wording.played for wording in known) else PLAIN,
        "diff_plain": float(np.mean([wording.estimate().diff for wording in played])),
        "game_name": first.run.game_name,
        "outcome": outcome.name,
        "about": outcome.about,
        "over_rounds": outcome.over_rounds,
    }


def _mean(samples: Sequence[intervals.Values]) -> float:
    """The mean over wordings. Each weighs the same, as in the combined effect."""
    return float(np.mean([sample.mean() for sample in samples])) if all(map(len, samples)) else math.nan


def holm(p: pd.Series) -> pd.Series:
    """Holm's adjustment over the tests that could be made."""
    made = p.dropna().sort_values()
    return (made * np.arange(len(made), 0, -1)).cummax().clip(upper=1).reindex(p.index)


def with_holm(table: pd.DataFrame, family: Sequence[str] = ()) -> pd.DataFrame:
    """`table` with `p` and any `p_sign` corrected within each `family`, or over all rows, but for `beside_a_model`."""
    keys: list[Any] = [table[name] for name in family] or [np.zeros(len(table))]

    def tests(column: str) -> Any:
        return table[column].astype("float64").mask(beside_a_model(table)).groupby(keys, dropna=False)

    corrected = table.assign(p_holm=tests("p").transform(holm), family_size=tests("p").transform("count"))
    return corrected.assign(p_sign_holm=tests("p_sign").transform(holm)) if "p_sign" in table else corrected


def beside_a_model(table: pd.DataFrame) -> pd.Series:
    """Which rows are of a scripted seat in a game with a language model. Its effect only echoes the model's."""
    scripted = table["scripted"].astype(bool)
    return scripted & ~scripted.groupby([table[name] for name in ("run", "study")], dropna=False).transform("all")


def published(table: pd.DataFrame, has_game_files: bool) -> pd.DataFrame:
    """A table of effects with the columns that users get."""
    hidden = ["threshold", "played_rounds", *([] if has_game_files else _OF_GAME_FILES)]
    return table.drop(columns=hidden, errors="ignore").astype({"endowment": "Int64"} if has_game_files else {})


def headline(table: pd.DataFrame, combined: str = ALL) -> pd.DataFrame:
    """One row for each contrast, pairing and seat. Of several wordings, that is the row `combined`, or else `ALL`."""
    cell = [table[key] for key in KEYS if key != "wording"]
    rank = (table["wording"] == ALL) + 2 * (table["wording"] == combined)
    return table[rank == rank.groupby(cell, dropna=False).transform("max")]


def by_wording(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of single wordings."""
    return table[~table["wording"].isin([ALL, MEAN])]


def bounds(table: pd.DataFrame) -> pd.Series:
    """For each row of effects on a default outcome, published or not, the largest effect that there can be."""
    return table["bound" if "bound" in table else "endowment"]


def is_known(rows: pd.DataFrame) -> pd.Series:
    """Which rows give an effect with no error. A whole game at temperature 0 does not: one tie-break can decide it."""
    is_one_move = (rows.get("played_rounds", rows.get("rounds")) == 1) | (rows.get("outcome") == FIRST_ROUND)
    return rows["exact"].eq(True) & (rows["temperature"].ne(0) | is_one_move)


def is_exact(seats: pd.DataFrame, table: pd.DataFrame, outcome: str) -> bool:
    """Whether an experiment is known exactly on an outcome: the means in its `seats`, and the effects in `table`."""
    known = seats[seats["finished"]].reindex(columns=[outcome, expected_column(outcome)]).notna().to_numpy()
    return bool(known.any() and (known[:, 0] == known[:, 1]).all() and table[table["wording"] != ALL]["exact"].all())
