"""The section on how each effect develops over the rounds."""

import matplotlib.figure
import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.effects import effects_by_round, headline
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.pattern import with_cells

_CAPTION = "Bands are 95% intervals of the plain estimator for each round alone, with no correction for their number."
_MOST_ROUNDS = 50


def section(report: Report) -> Section:
    blocks: list[Block] = []
    tables = []
    for one in report.experiments:
        contrasts = {one.run.name: one.contrasts} if one.contrasts else {}
        if (table := effects_by_round(one.decisions, contrasts)).empty:
            continue
        tables.append(table)
        rows = with_cells(headline(table).dropna(subset="diff"))
        rows = rows[rows["model"].isin(one.subjects) & ~rows["condition"].isin(many_names(rows["condition"]))]
        if one.keys["rounds"] > 1 and len(rows):
            rows = rows[rows["baseline"] == rows["baseline"].iloc[0]]
            blocks += [
                *report.heading(one),
                Figure(report.figure_name("effects by round", one), _lines(one, rows), _CAPTION),
            ]
            blocks.append(Folded("Table: effects by round", [_table(one, rows[rows["round"] <= _MOST_ROUNDS])]))
    return Section(
        "Effects by round", blocks, files={"effects_by_round.csv": exports.csv(pd.concat(tables))} if tables else {}
    )


def _titles(one: Experiment, rows: pd.DataFrame) -> pd.Series:
    return (rows["model"].map(one.short) + "\n" if len(one.subjects) > 1 else "") + rows["cell"].astype("str")


def _table(one: Experiment, rows: pd.DataFrame) -> Table:
    names = _titles(one, rows) + "\n" + rows["condition"].map(words.condition)
    wide = rows.assign(name=names, Round=rows["round"]).pivot_table("diff", "Round", "name", sort=False)
    caption = f"Against play {words.when(rows['baseline'].iloc[0])}, in points. effects_by_round.csv has the intervals."
    return Table(wide.reset_index(), caption)


def _lines(one: Experiment, rows: pd.DataFrame) -> matplotlib.figure.Figure:
    rows = rows.assign(first=rows["model"].map(one.models.index), title=_titles(one, rows))
    cells, looks = rows.groupby(["first", "place"]), style.condition_looks(rows["condition"].unique())
    figure, axes = style.titled_panels(list(cells["title"].first()))
    for ax, (_, own) in zip(axes, cells, strict=True):
        ax.axhline(0, color=style.GREY, linewidth=0.8)
        for condition, (colour, marker) in looks.items():
            line = own.loc[own["condition"] == condition, ["round", "diff", "ci_low", "ci_high"]]
            x, diff, low, high = line.to_numpy(float).T
            ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            ax.plot(x, diff, color=colour, marker=marker, markersize=1.8)
    axes[0].xaxis.set_major_locator(style.whole_numbers())
    figure.supxlabel("Round")
    figure.supylabel(style.wrapped(f"Change in contribution from that {words.when(rows['baseline'].iloc[0])}", 32))
    style.legend(figure, looks)
    return figure
