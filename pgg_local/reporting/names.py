"""The section that draws where a model's own name falls among many other names."""

import matplotlib.figure
import numpy as np
import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.contrasts import NAME
from pgg_local.analysis.names import among_names, name_effects
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.forest import AXIS

_LOOKS = {
    "its own name": (style.PALETTE[1], "D"),
    "real names": (style.PALETTE[0], "o"),
    "invented names": (style.GREY, "s"),
}
_CAPTION = (
    "Each point is one name's effect against no name. The band is where the other names predict that one more name "
    "falls at least 95 times in 100, allowing for the error of the games."
)


def section(report: Report) -> Section:
    blocks: list[Block] = []
    tables = []
    for one in report.experiments:
        among = among_names(one.effects["contribution"])
        if len(among := among[among["model"].isin(one.subjects)]):
            tables.append(among)
            blocks += [*report.heading(one), Figure(report.figure_name("names", one), _strips(one, among), _CAPTION)]
            blocks.append(_table(one, among))
    return Section(
        "Its own name among others", blocks, files={"names.csv": exports.csv(pd.concat(tables))} if tables else {}
    )


def _lines(one: Experiment, among: pd.DataFrame) -> list[str]:
    cells = list(map(words.cell, among["pairing"], among["seat"]))
    return (
        [f"{one.short(model)}, {cell}" for model, cell in zip(among["model"], cells, strict=True)]
        if len(one.subjects) > 1
        else cells
    )


def _table(one: Experiment, among: pd.DataFrame) -> Table:
    columns = {
        "Players": _lines(one, among),
        "Own name": among["own"].map(exports.signed),
        "Other names, mean": among["others"].map(exports.signed),
        "Predicted range": exports.interval(
            among.rename(columns={"predicted_low": "ci_low", "predicted_high": "ci_high"})
        ),
        "Rank from the top": among["rank"].astype(str) + " of " + (among["names"] + 1).astype(str),
        "p": among["p"].map(exports.p_value),
    }
    return Table(pd.DataFrame(columns), "Effects in points a round. The name is the unit of each test.")


def _strips(one: Experiment, among: pd.DataFrame) -> matplotlib.figure.Figure:
    effects = name_effects(one.effects["contribution"])
    figure, (ax,) = style.panels(1, 1, 5.5, 0.3 + 0.45 * len(among), margin=1.5)
    for y, cell in enumerate(among.to_dict("records")):
        rows = effects[(effects["pairing"] == cell["pairing"]) & (effects["seat"] == cell["seat"])]
        ax.fill_betweenx(
            [y - 0.36, y + 0.36], cell["predicted_low"], cell["predicted_high"], color="#e8ebef", linewidth=0
        )
        kinds = (rows["condition"] == NAME, *(rows["condition"].str.startswith(start) for start in ("other_", "fake_")))
        for chosen, (colour, marker) in zip(kinds, _LOOKS.values(), strict=True):
            x = rows.loc[chosen, "diff"]
            # Spread out, so that equal effects do not hide each other.
            heights, size = (y, 40) if len(x) == 1 else (y + np.linspace(-0.27, 0.27, len(x)), 9)
            ax.scatter(x, heights, s=size, color=colour, marker=marker, zorder=size)
    ax.axvline(0, color=style.GREY, linewidth=0.9)
    ax.set_yticks(range(len(among)), _lines(one, among))
    ax.set(ylim=(len(among) - 0.5, -0.5), xlabel=AXIS)
    style.legend(figure, _LOOKS)
    return figure
