"""Where a model's own name falls among many other names, with the name as the unit."""

import math
from typing import Any

import pandas as pd

from pgg_local.analysis.contrasts import BASELINE, ENOUGH_NAMES, KEYS, NAME, is_control
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import MEAN, groups
from pgg_local.analysis.intervals import ALPHA, StandardError

_CELL = [key for key in KEYS if key not in ("wording", "condition", "baseline")]
_FIGURES = ["names", "own", "others", "sd_others", "predicted_low", "predicted_high", "rank", "p", "p_others"]
COLUMNS = [*_CELL, *_FIGURES, "others_bound", "gap_bound"]


def name_effects(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of an effects table for each name against `no_name`, averaged over the wordings."""
    rows = headline(table, MEAN).dropna(subset="diff")
    named = rows["condition"].map(lambda condition: condition == NAME or is_control(condition)).astype(bool)
    return rows[named & (rows["baseline"] == BASELINE)]


def among_names(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each pairing and seat of an effects table that has the own name and enough others.

    `p` is that of the own name's effect as one more draw from the others', and `p_others` that of their mean effect.
    The two bounds are limits of 90% intervals: of that mean, and of the own name's gap from it.
    """
    found = []
    for keys, rows in groups(name_effects(table), _CELL):
        own, others = rows[rows["condition"] == NAME], rows[rows["condition"] != NAME]
        if len(own) and len(others) >= ENOUGH_NAMES:
            found.append(keys | _place(own.iloc[0], others))
    return pd.DataFrame(found, columns=COLUMNS)


def _place(own: pd.Series, others: pd.DataFrame) -> dict[str, Any]:
    count, mean, sd = len(others), float(others["diff"].mean()), float(others["diff"].std())
    # The games' own error, with its guards. All names share a baseline, so it does not average out over them.
    noise = float(own["ci_high"] - own["ci_low"]) / 4
    shared = float((others["ci_high"] - others["ci_low"]).mean()) / 4
    prediction = StandardError(max(sd * math.sqrt(1 + 1 / count), noise), count - 1)
    of_mean, of_gap = (StandardError(math.hypot(sd / math.sqrt(count), each), count - 1) for each in (shared, noise))
    gap, tested = float(own["diff"]) - mean, pd.notna(own["p"])
    return {
        "names": count,
        "own": own["diff"],
        "others": mean,
        "sd_others": sd,
        "predicted_low": mean - prediction.half_width(),
        "predicted_high": mean + prediction.half_width(),
        "rank": 1 + int((others["diff"] > own["diff"]).sum()),
        "p": prediction.p(gap) if tested else math.nan,
        "p_others": of_mean.p(mean) if tested else math.nan,
        "others_bound": abs(mean) + of_mean.half_width(1 - 2 * ALPHA),
        "gap_bound": abs(gap) + of_gap.half_width(1 - 2 * ALPHA),
    }
