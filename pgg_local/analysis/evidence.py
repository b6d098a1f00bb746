"""What one model's effects show and rule out, cell by cell. A cell is a pairing and a seat."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pgg_local.analysis.contrasts import BASELINE, NAME, is_control
from pgg_local.analysis.distributions import PLAIN
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, MEAN, groups, in_order
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.names import among_names

CELL = ["pairing", "seat"]


def significant(p: pd.Series) -> pd.Series:
    """Which cells are significant under Bonferroni's correction, since any one of them can decide a reading."""
    return p * len(p) < ALPHA


def unseen(rows: pd.DataFrame) -> pd.Series:
    """The effect that could hide in games which were not seen, where no distribution tells of them.

    An event that n games do not show may still have a rate of 3 / n, and move a game by the whole endowment.
    """
    return (3 * rows["endowment"] / rows["n"]).clip(upper=rows["endowment"]).where(rows["estimator"] == PLAIN, 0)


def bound(contrasts: Sequence[pd.DataFrame]) -> float:
    """The largest effect that is not ruled out. A cell that lacks a contrast, or repeats one game, rules out none."""
    rows = pd.concat(contrasts, ignore_index=True)
    limits = rows["equivalence_bound"].clip(lower=unseen(rows))
    return float(limits.where(rows["p"].notna(), rows["endowment"].max()).max())


class Evidence:
    """One model's effects. Each contrast is a table with a row for each cell."""

    def __init__(self, rows: pd.DataFrame, smallest: float | None) -> None:
        self.rows, self.smallest = rows, smallest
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
        #: The own name's place among many, if there are enough in every cell.
        among = among_names(rows).set_index(CELL)
        self.among = among.reindex(self.name.index) if len(among) == len(self.name) else among.iloc[:0]

    def rules_out(self, limit: float) -> bool:
        """Whether an effect of at most `limit` is too small to matter."""
        return self.smallest is not None and limit < self.smallest

    def p(self, contrast: pd.DataFrame) -> pd.Series:
        """Each cell's p, or 1 for a trivial shift: one within the wordings' spread or the margin."""
        small = contrast["equivalence_bound"] < (self.smallest or 0)
        return contrast["p"].mask(small | (contrast["diff"].abs() <= contrast["spread"]), 1.0).fillna(1.0)

    def all_shift(self, contrasts: Sequence[pd.DataFrame]) -> pd.Series:
        """The cells in which all of `contrasts` shift the same way. The worst of their p values decides."""
        sign = np.sign(contrasts[0]["diff"])
        tests = [self.p(one).where(np.sign(one["diff"]) == sign, 1.0) for one in contrasts]
        return significant(pd.concat(tests, axis=1).max(axis=1))

    def any_shifts(self, contrasts: Sequence[pd.DataFrame]) -> bool:
        return bool(significant(pd.concat([self.p(one) for one in contrasts])).any())

    def stands_out(self) -> pd.Series:
        """The cells in which the own name is beyond every other name, and beyond the range that they predict."""
        among = self.among
        extreme = (among["rank"] == 1) | (among["rank"] == among["names"] + 1)
        steady = ~among.index.isin(self.unsteady().index)
        return significant(among["p"]) & extreme & steady & (among["gap_bound"] >= (self.smallest or 0))

    def unsteady(self) -> pd.DataFrame:
        """The single wordings' rows in the cells where they disagree and no common shift stands out."""
        cells = self.name[significant(self.name["p_spread"]) & ~significant(self.p(self.name))]
        rows = self.rows[(self.rows["condition"] == NAME) & (self.rows["baseline"] == BASELINE)]
        rows = rows[~rows["wording"].isin([ALL, MEAN])].dropna(subset="diff").set_index(CELL)
        largest = rows["diff"].abs().groupby(CELL).transform("max")
        return rows[rows.index.isin(cells.index) & (largest >= (self.smallest or 0)).to_numpy()]
