"""The table of effects: a row per contrast, pairing, seat and wording."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.stats.multitest import multipletests

from pgg_local.analysis import intervals
from pgg_local.analysis.contrasts import KEYS, Comparison, Contrasts, chosen, comparisons
from pgg_local.analysis.games import ALL, per_seat, per_unit
from pgg_local.analysis.intervals import Estimate, Values
from pgg_local.columns import RUN_COLUMNS

_TYPES = {
    **dict.fromkeys(["n", "n_baseline"], "int64"),
    "n_differing": "Int64",
    "n_unfinished": "int64",
    **dict.fromkeys(["mean", "mean_baseline", "diff", "se", "ci_low", "ci_high", "p", "p_holm"], "float64"),
    "family_size": "int64",
    **dict.fromkeys(["paired", "floored"], "bool"),
    **dict.fromkeys(["equivalence_bound", "spread", "p_spread"], "float64"),
}
COLUMNS = [*KEYS, *_TYPES]


def effects(frame: pd.DataFrame, outcome: str = "contribution", contrasts: Contrasts | None = None) -> pd.DataFrame:
    """The effects in a table of decisions. Unfinished games are left out and counted, and runs are never pooled."""
    units = per_unit(per_seat(frame))
    return unit_effects(units, outcome, chosen(frame, contrasts))


def unit_effects(units: pd.DataFrame, outcome: str, contrasts: Mapping[str, Contrasts]) -> pd.DataFrame:
    """`effects`, from games that are already summarised."""
    rows = []
    for wordings in comparisons(units, outcome, contrasts):
        estimates = [comparison.estimate() for comparison in wordings]
        rows += [_row([comparison], estimate) for comparison, estimate in zip(wordings, estimates, strict=True)]
        if len(wordings) > 1:
            spread, p_spread = intervals.disagreement(estimates)
            extra = {"wording": ALL, "spread": spread, "p_spread": p_spread}
            rows.append(_row(wordings, intervals.pooled(estimates)) | extra)
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"p": "float64"})
    family = table.groupby(["run", "study"], dropna=False)["p"]
    table["p_holm"] = family.transform(_holm)
    table["family_size"] = family.transform("count")
    return table.astype({**units[RUN_COLUMNS].dtypes.to_dict(), **_TYPES})


def headline(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each contrast, pairing and seat: the pooled one where there are several wordings."""
    wordings = table.groupby([key for key in KEYS if key != "wording"], dropna=False)["wording"].transform("size")
    return table[(wordings == 1) | (table["wording"] == ALL)]


def _holm(p: pd.Series) -> pd.Series:
    """Holm's adjustment over the tests that could be made."""
    adjusted = p.astype("float64")
    if (made := adjusted.notna()).sum() > 1:
        adjusted[made] = multipletests(adjusted[made], method="holm")[1]
    return adjusted


def _row(wordings: Sequence[Comparison], estimate: Estimate) -> dict[str, Any]:
    first = wordings[0]
    known = [one for one in wordings if len(one.values) and len(one.baseline)] or wordings
    low, high = estimate.interval()
    return first.keys | {
        "n": sum(len(one.values) for one in known),
        "n_baseline": sum(len(one.baseline) for one in known),
        "n_differing": sum(int(np.count_nonzero(one.differences)) for one in known) if first.paired else None,
        "n_unfinished": sum(one.unfinished for one in wordings),
        "mean": _mean([one.values for one in known]),
        "mean_baseline": _mean([one.baseline for one in known]),
        "diff": estimate.diff,
        "se": estimate.se,
        "ci_low": low,
        "ci_high": high,
        "p": estimate.p,
        "paired": first.paired,
        "floored": estimate.floored,
        "equivalence_bound": estimate.equivalence_bound,
    }


def _mean(samples: Sequence[Values]) -> float:
    """The mean over wordings. Each weighs the same, as in the pooled effect."""
    return float(np.mean([sample.mean() for sample in samples])) if all(map(len, samples)) else math.nan
