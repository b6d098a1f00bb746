"""Forest plots of effects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL
from pgg_local.analysis.intervals import ALPHA
from pgg_local.report import style
from pgg_local.report.exports import POOLED


class Panel(NamedTuple):
    """Rows of an effects table, each with the label of its `line` in the plot."""

    title: str
    rows: pd.DataFrame
    smallest_effect: float | None = None


def forest(panels: Sequence[Panel], lines: Sequence[str], columns: int, axis: str, reach: float) -> Figure:
    """Panels side by side on one scale, out to ±`reach`. Under a pooled effect, each wording has a thin line."""
    rows = pd.concat([panel.rows for panel in panels])
    wordings = style.looks(sorted(rows.drop(headline(rows).index)["wording"].unique()))
    step = 0.25 + 0.05 * len(wordings) + 0.14 * max(line.count("\n") for line in lines)
    title = 0.3 + 0.16 * max(panel.title.count("\n") for panel in panels)
    margin = 0.3 + 0.075 * max(len(part) for line in lines for part in line.splitlines())
    width = min(6.0, (11.5 - margin) / min(columns, len(panels)))
    figure, axes = style.panels(len(panels), columns, width, step * len(lines) + title, margin)
    for ax, panel in zip(axes, panels, strict=True):
        _draw(ax, panel, lines, wordings)
    axes[0].set_yticks(range(len(lines)), lines)
    axes[0].set(ylim=(len(lines) - 0.5, -0.5), xlim=(-reach, reach))
    figure.supxlabel(axis)
    if wordings:
        style.legend(
            figure,
            {"extrapolated": (style.INK, "o")} | {POOLED.get(name, name): look for name, look in wordings.items()},
        )
    return figure


def reach(rows: pd.DataFrame) -> float:
    """How far the axis must go. Exact effects of 0 have no width to go by."""
    return 1.08 * float(rows[["ci_low", "ci_high"]].abs().max().max()) or 1.0


def _draw(ax: Axes, panel: Panel, lines: Sequence[str], wordings: dict[str, tuple[str, str]]) -> None:
    ax.set_title(panel.title)
    ax.axvline(0, color=style.GREY, linewidth=0.9)
    ax.grid(axis="x")
    ax.locator_params(axis="x", nbins=6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    style.stripes(ax, len(lines))
    if panel.smallest_effect:
        ax.axvspan(-panel.smallest_effect, panel.smallest_effect, color="#F0E442", alpha=0.25, linewidth=0)
    rows = panel.rows.assign(y=panel.rows["line"].map(lines.index))
    main = headline(rows)
    single = rows.drop(main.index)
    for offset, (wording, (colour, marker)) in zip(
        np.linspace(-0.08, 0.38, len(wordings)), wordings.items(), strict=True
    ):
        own = single[single["wording"] == wording]
        ax.hlines(own["y"] + offset, own["ci_low"], own["ci_high"], color=colour, linewidth=0.7)
        ax.scatter(own["diff"], own["y"] + offset, s=7, color=colour, marker=marker, zorder=3)
    heights = main["y"] - 0.28 * (main["wording"] == ALL)
    fills = np.where(main["p_holm"] < ALPHA, style.INK, "white")
    ax.hlines(heights, main["ci_low"], main["ci_high"], color=style.INK, linewidth=1.5)
    ax.scatter(main["diff"], heights, s=28, facecolors=list(fills), edgecolors=style.INK, zorder=4)
