"""Tables for other programs and for readers: CSV, LaTeX, and the effects in short."""

import math
import re
from collections.abc import Sequence

import pandas as pd

from pgg_local.report.data import Experiment

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$", "\N{EN DASH}": "--"}
)
MISSING = "\N{EN DASH}"


def csv(frame: pd.DataFrame) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = frame.select_dtypes(exclude=["number", "bool"])
    return frame.assign(**{name: texts[name].map(_inert) for name in texts.columns}).to_csv(
        index=False, lineterminator="\n"
    )


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def pairing(letters: str) -> str:
    """A long pairing with its runs of one letter counted."""
    if len(letters) <= 8:
        return letters
    return re.sub(r"(.)\1{3,}", lambda run: f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0])}", letters)


def signed(value: float) -> str:
    if math.isnan(value):
        return MISSING
    return f"{value:+.2f}".replace("-", "\N{MINUS SIGN}") if value else "0"


def readable(experiment: Experiment, outcome: str) -> pd.DataFrame:
    """The effects as a reader wants them, without the columns that would not vary."""
    table = experiment.effects[outcome]
    sizes = zip(table["n"], table["n_baseline"], strict=True)
    limits = zip(table["ci_low"].map(signed), table["ci_high"].map(signed), table["floored"], strict=True)
    columns = {
        "Contrast": table["condition"] + " \N{MINUS SIGN} " + table["baseline"],
        "Model": table["model"].map({model: experiment.short(model) for model in experiment.models}),
        "Pairing": table["pairing"].map(pairing),
        "Seat": table["seat"],
        "Wording": table["wording"],
        "Games": [str(n) if n == other else f"{n}, {other}" for n, other in sizes],
        "Differing": table["n_differing"],
        "Mean": table["mean"],
        "Baseline": table["mean_baseline"],
        "Difference": table["diff"].map(signed),
        "95% interval": [f"{low} to {high}{' (floor)' if floored else ''}" for low, high, floored in limits],
        "p": table["p"].map(_p),
        "p (Holm)": table["p_holm"].map(_p),
    }
    idle = [
        name for name, key in (("Model", "model"), ("Seat", "seat"), ("Wording", "wording")) if table[key].nunique() < 2
    ]
    return pd.DataFrame(columns).drop(columns=idle if table["paired"].any() else [*idle, "Differing"])


def _p(value: float) -> str:
    return MISSING if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def latex(tables: Sequence[tuple[str, pd.DataFrame]]) -> str:
    """A longtable for each title and `readable` table, with a block of rows for each contrast."""
    lines = [r"% Needs \usepackage{booktabs,longtable}."]
    for title, table in tables:
        caption = f"{title}: effects on the mean contribution, with the game as the unit.".translate(_LATEX)
        names = [name for name in table.columns if name not in ("Contrast", "Differing", "Mean", "Baseline", "p")]
        left = names.index("Games")
        lines += [
            r"{\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\begin{{longtable}}{{{'l' * left}{'r' * (len(names) - left)}}}",
            rf"\caption{{{caption}}} \\",
            rf"\toprule {_latex_row(names)} \endfirsthead",
            rf"\toprule {_latex_row(names)} \midrule \endhead",
            r"\bottomrule \endfoot",
        ]
        for contrast, rows in table.groupby("Contrast", sort=False):
            lines.append(
                rf"\midrule \multicolumn{{{len(names)}}}{{l}}{{\emph{{{str(contrast).translate(_LATEX)}}}}} \\*"
            )
            lines += map(_latex_row, rows[names].itertuples(index=False))
        lines.append(r"\end{longtable}}")
    return "\n".join(lines) + "\n"


def _latex_row(cells: Sequence[object]) -> str:
    return " & ".join(str(cell).translate(_LATEX) for cell in cells) + r" \\"
