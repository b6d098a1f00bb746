"""The evidence on whether it is the self or any name: what one model's effects show and rule out, cell by cell.

A cell is a pairing and a seat.
"""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis import claims
from pgg_local.analysis.contrasts import BASELINE, CONTROLS, ENOUGH_NAMES, KEYS, NAME, is_control, many_names
from pgg_local.analysis.effects import by_wording, headline
from pgg_local.analysis.games import MEAN, groups, in_order
from pgg_local.analysis.intervals import ALPHA, NOISE, StandardError
from pgg_local.errors import UserError

CELL = ["pairing", "seat"]
# The test of the invented names stands beside the verdict, whose rank can already be wrong once in 20.
_SIDE_TEST_LEVEL = 0.01
_PLAYER = [key for key in KEYS if key not in ("wording", "condition", "baseline")]
_FIGURES = ["names", "own", "others", "sd_others", "predicted_low", "predicted_high", "rank", "p", "p_others"]
_COLUMNS = [*_PLAYER, *_FIGURES, "others_bound", "gap_bound", "p_rank", "invented_names", "invented", "p_invented"]


class Reading(StrEnum):
    """The possible answers to "is it the self, or any name?"."""

    OWN_NAME = "own name only"
    OWN_NAME_DIFFERS = "own name differs, but other names matter too"
    STANDS_OUT = "own name stands out"
    DIFFERS_FROM_THESE = "differs from these names"
    ANY_NAME = "any name"
    ANY_REAL_NAME = "any real name"
    WEAKENS_DISPOSITION = "any name weakens the disposition"
    DEPENDS_ON_WORDING = "depends on the wording"
    NO_EFFECT = "no effect"
    CANNOT_TELL = "cannot tell"


def check_smallest_effect(smallest_effect: float | None) -> None:
    if smallest_effect is not None and not 0 < smallest_effect < math.inf:
        raise UserError(f"The smallest effect must be a number of points above 0, such as 0.5, not {smallest_effect}.")


def named_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of an effects table that set a name against `no_name`."""
    names = [NAME, *filter(is_control, rows["condition"].unique())]
    return rows[rows["condition"].isin(names) & (rows["baseline"] == BASELINE)]


def name_effects(table: pd.DataFrame) -> pd.DataFrame:
    """`named_rows`, averaged over the wordings."""
    return named_rows(headline(table, MEAN).dropna(subset="diff"))


def among_names(table: pd.DataFrame) -> pd.DataFrame:
    """The own name's place among the real names, for each pairing and seat of an effects table that has many names.

    `p` is that of the own name's effect as one more draw from the real names', and `p_others` that of their mean.
    The two bounds are limits of 90% intervals: of that mean, and of the own name's gap from it. `p_rank` is one test
    for all of a model's cells. `p_invented` is that of the gap between the real names' mean and the invented ones'.
    """
    places = []
    for model, effects in groups(name_effects(table), [key for key in _PLAYER if key not in CELL]):
        if not many_names(effects["condition"]):
            continue
        effects = effects.assign(is_invented=effects["condition"].str.startswith(CONTROLS[1]))
        p_rank = _p_of_rank(effects[~effects["is_invented"]])
        for cell, rows in groups(effects, CELL):
            own_name, controls = rows[rows["condition"] == NAME], rows[rows["condition"] != NAME]
            real, invented = controls[~controls["is_invented"]], controls[controls["is_invented"]]
            if len(own_name) and len(controls) >= ENOUGH_NAMES and len(real) > 1:
                place = _place(own_name.iloc[0], real) | _invented(real, invented)
                if not claims.is_tested(own_name).all():
                    place |= dict.fromkeys(["p", "p_others", "p_invented"], math.nan)
                places.append(model | cell | place | {"p_rank": p_rank})
    return pd.DataFrame(places, columns=_COLUMNS)


def _p_of_rank(effects: pd.DataFrame) -> float:
    """The share of the names whose largest |z| over the cells is at least the own name's.

    All names are treated alike, so this is a p value however their effects are distributed. A gap from a cell's mean
    that is under the threshold counts as none.
    """
    by_cell = effects.groupby(CELL)["diff"]
    gaps = (effects["diff"] - by_cell.transform("mean")).abs()
    names = by_cell.transform("size")
    from_the_rest = gaps * names / (names - 1)
    z = (gaps / by_cell.transform("std")).where(from_the_rest >= claims.thresholds(effects), 0.0)
    largest = z.groupby(effects["condition"]).max()
    return float((largest >= largest.get(NAME, 0) - NOISE).mean())


def _noise(rows: pd.DataFrame | pd.Series) -> float:
    """The games' own standard error, with its guards. All names share their draws, so it does not average out."""
    return float(np.mean(rows["ci_high"] - rows["ci_low"])) / 4


def _place(own_name: pd.Series, others: pd.DataFrame) -> dict[str, Any]:
    count, mean, sd = len(others), float(others["diff"].mean()), float(others["diff"].std())
    prediction = StandardError(max(sd * math.sqrt(1 + 1 / count), _noise(own_name), NOISE), count - 1)
    of_mean, of_gap = (
        StandardError(math.hypot(sd / math.sqrt(count), _noise(rows)), count - 1) for rows in (others, own_name)
    )
    gap = float(own_name["diff"]) - mean
    return {
        "names": count,
        "own": own_name["diff"],
        "others": mean,
        "sd_others": sd,
        "predicted_low": mean - prediction.half_width(),
        "predicted_high": mean + prediction.half_width(),
        "rank": 1 + int((others["diff"] > own_name["diff"]).sum()),
        "p": prediction.p(gap),
        "p_others": of_mean.p(mean),
        "others_bound": abs(mean) + of_mean.half_width(1 - 2 * ALPHA),
        "gap_bound": abs(gap) + of_gap.half_width(1 - 2 * ALPHA),
    }


def _invented(real: pd.DataFrame, invented: pd.DataFrame) -> dict[str, Any]:
    """The invented names' mean effect, and its test against the real names', with the name as the unit."""
    columns = {"invented_names": len(invented), "invented": invented["diff"].mean()}
    if len(invented) < 2:
        return columns
    error = math.hypot(real["diff"].sem(), invented["diff"].sem(), _noise(real))  # type: ignore[arg-type]
    gap = real["diff"].mean() - invented["diff"].mean()
    return columns | {"p_invented": StandardError(error, min(len(real), len(invented)) - 1).p(gap)}


def significant(p: pd.Series, level: float = ALPHA) -> pd.Series:
    """Which cells are significant under Bonferroni's correction, since any one of them can decide a reading."""
    return p * len(p) < level


def bound(contrasts: Sequence[pd.DataFrame]) -> float:
    """The largest effect that is not ruled out. A cell that lacks a contrast, or repeats one game, rules out none."""
    return float(claims.largest_possible(pd.concat(contrasts, ignore_index=True)).max())


class Evidence:
    """One model's effects. Each contrast is a table with a row for each cell."""

    def __init__(self, rows: pd.DataFrame, smallest: float | None) -> None:
        rows = claims.with_threshold(rows, smallest)
        self.rows, self.threshold = rows, float(rows["threshold"].max())
        contrasts = {
            (keys["condition"], keys["baseline"]): group.set_index(CELL)
            for keys, group in groups(headline(rows).dropna(subset="diff"), ["condition", "baseline"])
        }
        self.name = contrasts.get((NAME, BASELINE), rows.iloc[:0])
        names = in_order(name for name, against in contrasts if against == BASELINE and is_control(name))
        self.others = [contrasts[name, BASELINE].reindex(self.name.index) for name in names]
        #: The control names, if each is compared with `name` directly, and those comparisons.
        self.controls = names if all((NAME, name) in contrasts for name in names) else []
        self.gaps = [contrasts[NAME, name].reindex(self.name.index) for name in self.controls]
        #: The own name's place among the real ones, if there are many names in every cell.
        among = among_names(rows).set_index(CELL)
        self.among = among.reindex(self.name.index) if len(among) == len(self.name) else among.iloc[:0]

    def rules_out(self, limit: float) -> bool:
        """Whether an effect of at most `limit` is too small to matter."""
        return limit < self.threshold

    def p(self, contrast: pd.DataFrame) -> pd.Series:
        """Each cell's p, or 1 for a trivial shift: one within the wordings' spread or under the threshold."""
        return claims.p_of_shift(contrast, "p").mask(contrast["diff"].abs() <= contrast["spread"], 1.0)

    def all_shift(self, contrasts: Sequence[pd.DataFrame]) -> pd.Series:
        """The cells in which all of `contrasts` shift the same way. The worst of their p values decides."""
        sign = np.sign(contrasts[0]["diff"])
        tests = [self.p(rows).where(np.sign(rows["diff"]) == sign, 1.0) for rows in contrasts]
        return significant(pd.concat(tests, axis=1).max(axis=1))

    def any_shifts(self, contrasts: Sequence[pd.DataFrame]) -> bool:
        return bool(significant(pd.concat([self.p(rows) for rows in contrasts])).any())

    def beyond_the_rest(self) -> pd.Series:
        """The cells in which the own name is beyond every real name and their predicted range, if it is the oddest."""
        among = self.among
        is_extreme = (among["rank"] == 1) | (among["rank"] == among["names"] + 1)
        # `p_rank` is a share of all the names, of which a cell may lack some.
        is_oddest = among["p_rank"] * (int(among["names"].max()) + 1) < 1.5
        is_large = (among["own"] - among["others"]).abs() >= self.threshold
        return significant(among["p"]) & is_extreme & is_oddest & is_large & ~among.index.isin(self.unsteady().index)

    def real_names_shift(self) -> pd.Series:
        """The cells in which the real names have an effect on average."""
        return significant(self.among["p_others"]) & (self.among["others"].abs() >= self.threshold)

    def invented_names_differ(self) -> pd.Series:
        """The cells in which the invented names' mean effect is not that of the real ones."""
        gap = self.among["others"] - self.among["invented"]
        return significant(self.among["p_invented"], _SIDE_TEST_LEVEL) & (gap.abs() >= self.threshold)

    def unsteady(self) -> pd.DataFrame:
        """The single wordings' rows in the cells where they disagree and no common shift stands out."""
        cells = self.name[significant(self.name["p_spread"]) & ~significant(self.p(self.name))]
        rows = self.rows[(self.rows["condition"] == NAME) & (self.rows["baseline"] == BASELINE)]
        rows = by_wording(rows).dropna(subset="diff").set_index(CELL)
        by_cell = rows["diff"].groupby(CELL)
        low, high = by_cell.transform("min").to_numpy(), by_cell.transform("max").to_numpy()
        matters = (high - low >= self.threshold) & (np.maximum(high, -low) >= self.threshold)
        return rows[rows.index.isin(cells.index) & matters]
