"""Forest plots of effects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pgg_local.analysis.checks import PILOT
from pgg_local.analysis.games import ALL
from pgg_local.analysis.intervals import ALPHA
from pgg_local.reporting import style
from pgg_local.reporting.exports import POOLED

AXIS = "Change in contribution (points a round)"
_OURS, _THEIRS = (style.INK, "o"), (style.PALETTE[1], "D")
_EDGE = 0.96  # Of the axis: where an interval is cut.


class Panel(NamedTuple):
    """Rows of an effects table, each with the label of its `line` in the plot.

    A row may be marked `thin`, as one wording under the pooled effect, or `imported`.
    """

    title: str
    rows: pd.DataFrame
    smallest_effect: float | None = None


def forest(panels: Sequence[Panel], lines: Sequence[str], columns: int, limit: float, axis: str = AXIS) -> Figure:
    """Panels side by side on one scale, out to ±`limit`."""
    rows = pd.concat([panel.rows for panel in panels])
    wordings = style.looks(sorted(rows.loc[_marked(rows, "thin"), "wording"].unique()))
    columns = min(columns, len(panels))
    labels = [style.wrapped(line, 22 if columns == 1 else 46) for line in lines]
    margin = 0.15 + style.LETTER * max(len(part) for label in labels for part in label.splitlines())
    width = ((style.COLUMN if columns == 1 else style.PAGE) - margin) / columns
    titles = [style.wrapped(panel.title, int(width / style.LETTER)) for panel in panels]
    step = line_height(len(lines), len(wordings)) + 0.08 * max(label.count("\n") for label in labels)
    height = step * len(lines) + 0.12 * (1 + max(title.count("\n") for title in titles))
    figure, axes = style.panels(len(panels), columns, width, height, margin)
    mixed = _marked(rows, "imported").nunique() > 1
    for ax, panel, title in zip(axes, panels, titles, strict=True):
        ax.set_title(title)
        _frame(ax, panel, len(lines))
        own = panel.rows.assign(y=panel.rows["line"].map(lines.index))
        _draw(ax, own, wordings, limit, mixed)
    axes[0].set_yticks(range(len(lines)), labels)
    axes[0].set(ylim=(len(lines) - 0.5, -0.5), xlim=(-limit, limit))
    figure.supxlabel(axis)
    if wordings:
        style.legend(
            figure, {"extrapolated": _OURS} | {POOLED.get(name, name): each for name, each in wordings.items()}
        )
    elif mixed:
        style.legend(figure, {"imported games": _THEIRS, "played here": _OURS})
    return figure


def line_height(lines: int, wordings: int) -> float:
    return (0.26 if lines < 6 else 0.17) + 0.035 * wordings


def reach(rows: pd.DataFrame) -> float:
    """How far the axis goes: to every estimate and interval, but for a pilot's interval that would squash the rest."""
    widths = rows["ci_high"] - rows["ci_low"]
    narrow = widths[widths > 0].quantile(0.25, interpolation="lower") if (widths > 0).any() else math.inf
    kept = rows[(rows["n"] >= PILOT) | ~(widths > 3 * narrow)]
    ends = pd.concat([kept["ci_low"], kept["ci_high"], rows["diff"]])
    return 1.1 * float(ends.abs().max()) or 1.0  # Exact effects of 0 have no width to go by.


def marks(rows: pd.DataFrame, limit: float) -> str:
    """The caption's sentences on how to read the marks."""
    text = "Lines are 95% intervals. A filled point has p < 0.05 after Holm's correction within its run and study."
    cut = (rows[["ci_low", "ci_high"]].abs() > _EDGE * limit).any(axis=None)
    return f"{text} An arrow means that a pilot's interval runs off the scale." if cut else text


def _marked(rows: pd.DataFrame, flag: str) -> pd.Series:
    return rows[flag].eq(True) if flag in rows else pd.Series(False, rows.index)


def _frame(ax: Axes, panel: Panel, lines: int) -> None:
    ax.axvline(0, color=style.GREY, linewidth=0.7)
    ax.grid(axis="x")
    ax.locator_params(axis="x", nbins=5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    style.stripes(ax, lines)
    if panel.smallest_effect:
        ax.axvspan(-panel.smallest_effect, panel.smallest_effect, color="#F0E442", alpha=0.25, linewidth=0)


def _draw(ax: Axes, rows: pd.DataFrame, wordings: dict[str, tuple[str, str]], limit: float, mixed: bool) -> None:
    thin, imported = _marked(rows, "thin"), _marked(rows, "imported") & mixed
    for offset, (wording, (colour, marker)) in zip(
        np.linspace(-0.08, 0.38, len(wordings)), wordings.items(), strict=True
    ):
        own = rows[thin & (rows["wording"] == wording)]
        _intervals(ax, own, own["y"] + offset, colour, 0.5, limit)
        ax.scatter(own["diff"], own["y"] + offset, s=3, color=colour, marker=marker, zorder=3)
    for own, (colour, marker) in ((rows[~thin & ~imported], _OURS), (rows[~thin & imported], _THEIRS)):
        if len(own):
            heights = own["y"] - 0.28 * ((own["wording"] == ALL) & bool(wordings))
            fills = list(np.where(own["p_holm"] < ALPHA, colour, "white"))
            _intervals(ax, own, heights, colour, 1.1, limit)
            ax.scatter(own["diff"], heights, 15, marker=marker, facecolors=fills, edgecolors=colour, zorder=4)


def _intervals(ax: Axes, rows: pd.DataFrame, heights: pd.Series, colour: str, width: float, limit: float) -> None:
    edge = _EDGE * limit
    ax.hlines(heights, rows["ci_low"].clip(lower=-edge), rows["ci_high"].clip(upper=edge), colour, linewidth=width)
    for end, marker, cut in ((-edge, "<", rows["ci_low"] < -edge), (edge, ">", rows["ci_high"] > edge)):
        if cut.any():
            ax.scatter([end] * cut.sum(), heights[cut], 9 * width, colour, marker=marker, linewidths=0)
