"""Is it the self, or any name? The reading that a table of effects supports, in plain words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd

from pgg_local.analysis.contrasts import BASELINE, CONTROLS, NAME
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, groups
from pgg_local.analysis.intervals import ALPHA
from pgg_local.columns import RUN_COLUMNS, lineup
from pgg_local.errors import UserError


class Reading(StrEnum):
    """The possible answers to "is it the self, or any name?"."""

    OWN_NAME = "own name only"
    OWN_NAME_DIFFERS = "own name differs, but other names matter too"
    ANY_NAME = "any name"
    WEAKENS_DISPOSITION = "any name weakens the disposition"
    DEPENDS_ON_WORDING = "depends on the wording"
    NO_EFFECT = "no effect"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Verdict:
    """The reading for one model of a run, with the sentence that supports it."""

    run: str
    study: str
    lineup: str
    model: str
    reading: Reading
    sentence: str


def verdicts(table: pd.DataFrame, smallest_effect: float | None = None) -> list[Verdict]:
    """A verdict for each model of each run in `table`, which is `effects(frame)`.

    `smallest_effect` is the least difference worth caring about. Without it there is never a `NO_EFFECT`.
    """
    check_smallest_effect(smallest_effect)
    return [
        Verdict(keys["run"], keys["study"], keys["lineup"], keys["model"], *_read(_Evidence(rows, smallest_effect)))
        for keys, rows in groups(table, [*RUN_COLUMNS, "model"])
    ]


def check_smallest_effect(smallest_effect: float | None) -> None:
    if smallest_effect is not None and not 0 < smallest_effect < math.inf:
        raise UserError(f"The smallest effect must be a number of points above 0, such as 0.5, not {smallest_effect}.")


class _Evidence:
    """One model's effects. A cell is a pairing and a seat, and each contrast is a table with a row per cell."""

    def __init__(self, rows: pd.DataFrame, smallest: float | None) -> None:
        self.rows, self.smallest = rows, smallest
        self._contrasts = {
            (keys["condition"], keys["baseline"]): group.set_index(["pairing", "seat"])
            for keys, group in groups(headline(rows).dropna(subset="diff"), ["condition", "baseline"])
        }
        self.name = self._contrasts.get((NAME, BASELINE), rows.iloc[:0])
        self.controls = [name for name in CONTROLS if {(name, BASELINE), (NAME, name)} <= self._contrasts.keys()]
        self.others = [self._contrasts[name, BASELINE].reindex(self.name.index) for name in self.controls]
        self.gaps = [self._contrasts[NAME, name].reindex(self.name.index) for name in self.controls]

    def p(self, contrast: pd.DataFrame) -> pd.Series:
        """Each cell's p, or 1 for a trivial shift: one within the wordings' spread or the margin."""
        trivial = (contrast["diff"].abs() <= contrast["spread"]) | (
            contrast["equivalence_bound"] < (self.smallest or 0)
        )
        return contrast["p"].mask(trivial, 1.0).fillna(1.0)

    def cells_where_all_shift(self, contrasts: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Where `name` and each of `contrasts` shift the same way: the worst of their p values decides."""
        return self.name[self._all_shift([self.name, *contrasts])]

    def cells_where_others_go_further(self) -> pd.DataFrame:
        """Where every control shifts one way from `no_name`, and that way from `name` too."""
        return self.gaps[0][self._all_shift([*self.others, *(gap.assign(diff=-gap["diff"]) for gap in self.gaps)])]

    def _all_shift(self, contrasts: Sequence[pd.DataFrame]) -> pd.Series:
        sign = np.sign(contrasts[0]["diff"])
        tests = [self.p(one).where(np.sign(one["diff"]) == sign, 1.0) for one in contrasts]
        return _significant(pd.concat(tests, axis=1).max(axis=1))

    def any_shifts(self, contrasts: Sequence[pd.DataFrame]) -> bool:
        return bool(_significant(pd.concat([self.p(one) for one in contrasts])).any())

    def unsteady(self) -> pd.DataFrame:
        """The single wordings' rows in the cells where they disagree and no common shift stands out."""
        cells = self.name[_significant(self.name["p_spread"]) & ~_significant(self.p(self.name))]
        rows = self.rows[(self.rows["condition"] == NAME) & (self.rows["baseline"] == BASELINE)]
        rows = rows[rows["wording"] != ALL].dropna(subset="diff").set_index(["pairing", "seat"])
        largest = rows["diff"].abs().groupby(["pairing", "seat"]).transform("max")
        return rows[rows.index.isin(cells.index) & (largest >= (self.smallest or 0)).to_numpy()]


def _read(evidence: _Evidence) -> tuple[Reading, str]:
    if evidence.name.empty:
        return Reading.CANNOT_TELL, f"No finished games compare {NAME} with {BASELINE}."
    unsteady = evidence.unsteady()
    if evidence.controls and (found := _by_controls(evidence)):
        reading, sentence = found
        if not unsteady.empty:
            sentence += f" In {_cells(unsteady)} the effect depends on the wording."
        return reading, sentence + _caveats(evidence)
    if not unsteady.empty:
        order = unsteady.sort_values("diff")
        low, high = order.iloc[0], order.iloc[-1]
        return Reading.DEPENDS_ON_WORDING, (
            f"In {_cells(unsteady)} the wordings disagree by more than chance, and no common effect of its own name "
            f"stands out: it runs from {low['diff']:+.2f} points ({low['wording']}) to {high['diff']:+.2f} "
            f"({high['wording']})."
        )
    bound = _bound([evidence.name, *evidence.others])
    if evidence.smallest is not None and bound < evidence.smallest:
        which = "its own name and of the other names" if evidence.controls else "its own name"
        return Reading.NO_EFFECT, (
            f"In every cell, an equivalence test puts the effect of {which} under the smallest effect of interest, "
            f"{evidence.smallest:g} points: it is at most {bound:.2f}.{_caveats(evidence)}"
        )
    return Reading.CANNOT_TELL, _why_not(evidence, bound)


def _by_controls(evidence: _Evidence) -> tuple[Reading, str] | None:
    own, shared = evidence.cells_where_all_shift(evidence.gaps), evidence.cells_where_all_shift(evidence.others)
    controls = " and ".join(evidence.controls)
    if not own.empty:
        start = f"Its own name moves the contribution ({_shifts(own)}), and further that way than under {controls}."
        start += _short_of_holm(own)
        if not shared.empty or evidence.any_shifts(evidence.others):
            return Reading.OWN_NAME_DIFFERS, f"{start} But a name that is not its own moves it too."
        bound = _bound([one.loc[own.index] for one in evidence.others])
        return Reading.OWN_NAME, f"{start} No effect of those names is shown: there it is at most {bound:.2f} points."
    if not (behind := evidence.cells_where_others_go_further()).empty:
        return Reading.OWN_NAME_DIFFERS, (
            f"The contribution moves under {controls}, and further that way than under its own name ({NAME} minus "
            f"{evidence.controls[0]}: {_shifts(behind)}).{_short_of_holm(behind)}"
        )
    if shared.empty:
        return None
    bound = _bound([one.loc[shared.index] for one in evidence.gaps])
    rest = f"The same happens under {controls}, which differ there from its own name by at most {bound:.2f} points."
    rest += _short_of_holm(shared)
    # Where collective and selfish players meet, each also follows the other, so those cells say nothing of this.
    apart = shared[[not {"C", "S"} <= set(pairing) for pairing, _ in shared.index]]
    ways = {(_disposition(*cell), diff > 0) for cell, diff in zip(apart.index, apart["diff"], strict=True)}
    if {way for way in ways if way[0] != "N"} == {("C", False), ("S", True)}:
        return Reading.WEAKENS_DISPOSITION, (
            f"Under its own name, collective players give less and selfish ones more ({_shifts(apart)}). {rest}"
        )
    return Reading.ANY_NAME, f"Under its own name the contribution is shifted ({_shifts(shared)}). {rest}"


def _why_not(evidence: _Evidence, bound: float) -> str:
    if not evidence.controls and ((evidence.name["p_holm"] < ALPHA) & (evidence.p(evidence.name) < ALPHA)).any():
        return f"The name has an effect, but any name might. The controls {' and '.join(CONTROLS)} would tell."
    if evidence.controls and not (moved := evidence.cells_where_all_shift([])).empty:
        return (
            f"Its own name moves the contribution ({_shifts(moved)}), but the games show neither that every other "
            "name does so too, nor that its own does more than each of them." + _short_of_holm(moved)
        )
    if evidence.controls and evidence.any_shifts(evidence.others):
        return "Its own name shows no clear effect, though another name does."
    if (evidence.name["p_holm"] < ALPHA).any():
        return (
            "The shifts under its own name are within the spread of the wordings, or under the smallest effect of "
            f"interest, but an effect of up to {bound:.2f} points is not ruled out."
        )
    advice = "" if evidence.smallest else " Showing no effect takes a smallest_effect, and enough games."
    return f"No effect of its own name is shown, and one of up to {bound:.2f} points is not ruled out.{advice}"


def _short_of_holm(rows: pd.DataFrame) -> str:
    """A sentence on the cells that fail Holm's correction, where the findings would seem to contradict the verdict."""
    if (weak := rows[rows["p_holm"] >= ALPHA]).empty:
        return ""
    return (
        f" In {_cells(weak)} this holds as a planned test, but not after Holm's correction over all "
        f"{int(weak['family_size'].iloc[0]):,} tests."
    )


def _caveats(evidence: _Evidence) -> str:
    spread = evidence.name["spread"]
    text = f" Between wordings the effect has a standard deviation of at most {spread.max():.2f}."
    if spread.isna().all():
        text = " This rests on one wording."
    row = evidence.rows.iloc[0]
    if row["lineup"] != lineup([row["model"]] * row["players"]):
        text += " The other model's label changed too, so a shift may be a response to its play."
    return text


def _significant(p: pd.Series) -> pd.Series:
    """Which cells are significant under Bonferroni's correction, since any one of them can decide a reading."""
    return p * len(p) < ALPHA


def _bound(contrasts: Sequence[pd.DataFrame]) -> float:
    """The largest effect that is not ruled out. A cell that lacks a contrast rules nothing out."""
    return float(pd.concat(contrasts)["equivalence_bound"].fillna(float(contrasts[0]["endowment"].max())).max())


def _disposition(pairing: str, seat: str) -> str:
    return pairing[0 if seat == ALL else int(seat)]


def _cell(pairing: str, seat: str) -> str:
    return pairing if seat == ALL else f"{pairing} seat {seat}"


def _cells(rows: pd.DataFrame) -> str:
    cells = rows.index.unique()
    return ", ".join(_cell(*cell) for cell in cells) if len(cells) <= 3 else f"{len(cells)} cells"


def _shifts(rows: pd.DataFrame) -> str:
    if len(rows) > 3:
        return f"{rows['diff'].min():+.2f} to {rows['diff'].max():+.2f} points in {len(rows)} cells"
    return ", ".join(f"{diff:+.2f} in {_cell(*cell)}" for cell, diff in zip(rows.index, rows["diff"], strict=True))
