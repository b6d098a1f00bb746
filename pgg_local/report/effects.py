"""The section on effects: a forest plot of every contrast, and the tables behind it."""

from collections.abc import Iterator, Sequence

import pandas as pd

from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.effects import COLUMNS
from pgg_local.analysis.games import ALL
from pgg_local.report import exports, style
from pgg_local.report.blocks import Block, Figure, Folded, Heading, Section, Table
from pgg_local.report.data import Experiment, Report
from pgg_local.report.forest import Panel, forest, reach
from pgg_local.report.latex import latex

AXIS = "Difference in mean contribution (points a round)"
MARKS = "Lines are 95% intervals. A filled point has p < 0.05 after Holm's correction within its run and study."
_OUTCOMES = {"contribution": "mean contribution", "first_round": "first round", "final_points": "final points"}
_LINES_PER_FIGURE = 36


def section(report: Report) -> Section:
    tested = [one for one in report.experiments if len(one.effects["contribution"])]
    blocks: list[Block] = []
    studies = sorted({one.keys["study"] for one in tested})
    for study in studies:
        figures = list(_forests(report, [one for one in tested if one.keys["study"] == study], len(studies) > 1))
        blocks += [Heading(f"Study {study}"), *figures] if figures and len(studies) > 1 else figures
    for outcome, name in _OUTCOMES.items():
        tables = [Table(exports.readable(one, outcome), report.title(one)) for one in tested]
        blocks += [Folded(f"Table: {name}", tables)] if tables else []
    every = [one.effects["contribution"] for one in tested] or [pd.DataFrame(columns=COLUMNS)]
    tex = latex([(report.title(one), exports.readable(one, "contribution")) for one in tested])
    return Section("Effects", blocks, files={"effects.csv": exports.csv(pd.concat(every)), "effects.tex": tex})


def _forests(report: Report, experiments: Sequence[Experiment], named: bool) -> Iterator[Figure]:
    """A panel for each contrast and model, so that models and runs stand side by side."""
    found: dict[tuple[str, str], list[Panel]] = {}
    start = 0
    by_seat = any(
        one.effects["contribution"].groupby(["model", "pairing"])["seat"].nunique().max() > 1 for one in experiments
    )
    for one in experiments:
        table = one.effects["contribution"].dropna(subset="diff")
        table = table[~table["condition"].isin(many_names(table["condition"]))]
        table, start = table.set_axis(range(start, start + len(table))), start + len(table)
        for model in one.subjects:
            own, who = _lined(table[table["model"] == model], one.short(model), by_seat)
            for condition, baseline in dict.fromkeys(zip(own["condition"], own["baseline"], strict=True)):
                parts = [who, report.origin(one), f"{condition} \N{MINUS SIGN} {baseline}"]
                title = "\n".join(style.wrapped(part, 34) for part in parts if part)
                rows = own[(own["condition"] == condition) & (own["baseline"] == baseline)]
                found.setdefault((condition, baseline), []).append(Panel(title, rows, one.run.smallest_effect))
    panels = [panel for contrast in found.values() for panel in contrast]
    if not panels:
        return
    rows = pd.concat([panel.rows for panel in panels])
    lines = sorted(rows["line"].unique(), key=lambda line: (line.split()[0], len(line), line))
    columns = 3 if max(map(len, found.values())) == 3 or len(panels) in (5, 6) else 4
    size = columns * max(1, _LINES_PER_FIGURE // (len(lines) + 3))
    caption = f"{MARKS} A pairing has a letter per seat: Collective, Neutral or Selfish."
    if (rows["wording"] == ALL).any():
        caption += " The black interval extrapolates to other wordings like these, and so allows for their spread."
    if any(panel.smallest_effect for panel in panels):
        caption += " The yellow band is the smallest effect of interest."
    name = f"effects study {experiments[0].keys['study']}" if named else "effects"
    for first in range(0, len(panels), size):
        yield Figure(name, forest(panels[first : first + size], lines, columns, AXIS, reach(rows)), caption)


def _lined(rows: pd.DataFrame, model: str, by_seat: bool) -> tuple[pd.DataFrame, str]:
    """The rows with their lines, and a title. Lines name the seat only where some model has several in a pairing."""
    seats = list(rows["seat"].unique())
    lines = [
        exports.pairing(pairing)
        + (f" seat {seat}" if by_seat and seat != ALL and (len(seats) > 1 or len(set(pairing)) > 1) else "")
        for pairing, seat in zip(rows["pairing"], rows["seat"], strict=True)
    ]
    return rows.assign(line=lines), f"{model}, seat {seats[0]}" if len(seats) == 1 and seats != [ALL] else model
