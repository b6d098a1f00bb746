"""Tables for other programs and for readers: CSV, and the effects in short."""

import math
import re

import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.games import ALL, MEAN
from pgg_local.reporting.data import Experiment
from pgg_local.reporting.pattern import with_cells

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
MISSING = "\N{EN DASH}"
#: What a reader is told of the rows that pool the wordings.
POOLED = {MEAN: "mean of these", ALL: "all (extrapolated)"}


def csv(frame: pd.DataFrame) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = frame.select_dtypes(exclude=["number", "bool"])
    inert = frame.assign(**{name: texts[name].map(_inert) for name in texts.columns})
    # Python quotes a lone carriage return only if its lines end with one.
    has_return = any(isinstance(value, str) and "\r" in value for value in texts.to_numpy().flat)
    return inert.to_csv(index=False, lineterminator="\r\n" if has_return else "\n")


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\\0")  # R cuts a line at a NUL.
    return f"'{text}" if _FORMULA.match(text) else text


def pairing(letters: str) -> str:
    """A long pairing with its runs of one letter counted."""
    if len(letters) <= 8:
        return letters
    return re.sub(r"(.)\1{3,}", lambda run: f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0])}", letters)


def contrasts(table: pd.DataFrame) -> list[str]:
    return [words.contrast(*pair) for pair in zip(table["condition"], table["baseline"], strict=True)]


def signed(value: float) -> str:
    if math.isnan(value):
        return MISSING
    return f"{value:+.2f}".replace("-", "\N{MINUS SIGN}") if value else "0"


def readable(experiment: Experiment, outcome: str) -> pd.DataFrame:
    """The effects as a reader wants them, without the columns that would not vary."""
    table = with_cells(experiment.effects[outcome])
    sizes = zip(table["n"], table["n_baseline"], strict=True)
    columns = {
        "Contrast": contrasts(table),
        "Model": table["model"].map({model: experiment.short(model) for model in experiment.models}),
        "Players": table["cell"],
        "Wording": table["wording"].replace(POOLED),
        "Games": [str(n) if n == other else f"{n}, {other}" for n, other in sizes],
        "Differing": table["n_differing"],
        "Mean": table["mean"],
        "Baseline": table["mean_baseline"],
        "Difference": table["diff"].map(signed),
        "95% interval": interval(table),
        "p": table["p"].map(p_value),
        "p (Holm)": table["p_holm"].map(p_value),
    }
    idle = [name for name, key in (("Model", "model"), ("Wording", "wording")) if table[key].nunique() < 2]
    return pd.DataFrame(columns).drop(columns=idle if table["paired"].any() else [*idle, "Differing"])


def interval(table: pd.DataFrame) -> list[str]:
    """Each row's 95% interval as text."""
    return [
        "exact"
        if row.get("exact")
        else f"{signed(row['ci_low'])} to {signed(row['ci_high'])}{' (widened)' if row.get('floored') else ''}"
        for row in table.to_dict("records")
    ]


def p_value(value: float) -> str:
    return MISSING if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"
