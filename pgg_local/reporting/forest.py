"""Forest plots: effects with their intervals, a line for each, in panels that share one scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pgg_local.analysis.games import ALL, MEAN, PILOT, marked
from pgg_local.analysis.intervals import ALPHA
from pgg_local.reporting import figures, words
from pgg_local.reporting.figures import COLUMN, GREY, INK, LETTER, PAGE, PAGE_HEIGHT, Look

_BLACK, _IMPORTED = Look(INK, "o"), Look(GREY, "D")
_EDGE = 0.96  # Of the axis: where an interval is cut.


class Panel(NamedTuple):
    """Rows of an effects table, each with the label of its `line` in the plot.

    A row may be marked `thin`, as one wording under the combined effect, or `imported`. A column `filled` says which
    points are, in place of the rule that `Forest.marks` gives.
    """

    title: str
    rows: pd.DataFrame
    smallest_effect: float | None = None


class Forest:
    """Panels of effects on one scale, which reaches from minus `limit` to `limit`."""

    def __init__(self, plots: Sequence[Panel]) -> None:
        self.plots, self.rows = plots, pd.concat([panel.rows for panel in plots], ignore_index=True)
        self.lines: list[str] = list(self.rows["line"].unique())
        self.columns = 4 if len(plots) in (4, 7, 8) else min(3, len(plots))
        thin = set(self.rows["wording"][marked(self.rows, "thin")])
        # Their mean takes no colour, so that each wording has the look that the screen's figure gives it.
        self.wordings = ({MEAN: Look(GREY, "o")} if MEAN in thin else {}) | figures.looks(sorted(thin - {MEAN}))
        #: Whether imported games stand beside games that were played here, and so need a look of their own.
        self.is_mixed = marked(self.rows, "imported").nunique() > 1
        self.band = max(panel.smallest_effect or 0 for panel in plots)
        # A pilot's interval may be so wide that it would squash the rest.
        widths = self.rows["ci_high"] - self.rows["ci_low"]
        narrow = widths[widths > 0].quantile(0.25, interpolation="lower")
        kept = self.rows[(self.rows["n"] >= PILOT) | ~(widths > 3 * narrow)]
        ends = pd.concat([kept["ci_low"], kept["ci_high"], self.rows["diff"]])
        self.limit = 1.1 * max(float(ends.abs().max()), self.band) or 1.0  # Exact effects of 0 give no scale.

    def marks(self, family: str = "within its run and study") -> str:
        """The caption's sentences on how to read the marks."""
        exact = marked(self.rows, "exact")
        text = f"Lines are 95% intervals. A filled point has p < 0.05 after Holm's correction {family}"
        text += ", or is exact." if exact.any() else "."
        if exact.all():
            text = "Each point is exact."
        elif (self.rows[["ci_low", "ci_high"]].abs() > _EDGE * self.limit).any(axis=None):
            text += " An arrow means that a pilot's interval runs off the scale."
        if self.wordings and (self.rows["wording"] == ALL).any():
            text += " The black interval extrapolates to other wordings like these, and so allows for their spread."
        return f"{text} The yellow band is the smallest effect of interest." if self.band else text

    @property
    def _line_height(self) -> float:
        return (0.26 if len(self.lines) < 6 else 0.17) + 0.035 * len(self.wordings)

    def pages(self) -> list[Figure]:
        """The panels, in as many figures as it takes for each to fit a page."""
        count = self.columns * max(1, int((PAGE_HEIGHT - 1) / (0.6 + len(self.lines) * self._line_height)))
        return [self.figure(plots=self.plots[first : first + count]) for first in range(0, len(self.plots), count)]

    def figure(self, axis: str = "", plots: Sequence[Panel] = ()) -> Figure:
        """By default it has all the panels, and its `axis` is the change in their outcome."""
        plots = plots or self.plots
        columns = min(self.columns, len(plots))
        labels = [figures.wrapped(line, 22 if columns == 1 else 46) for line in self.lines]
        margin = 0.15 + LETTER * max(len(part) for text in labels for part in text.splitlines())
        width = ((COLUMN if columns == 1 else PAGE) - margin) / columns
        titles = [figures.wrapped(panel.title, int(width / LETTER)) for panel in plots]
        step = self._line_height + 0.12 * max(text.count("\n") for text in labels)
        height = step * len(labels) + 0.12 * (1 + max(title.count("\n") for title in titles))
        figure, axes = figures.panels(len(plots), columns, width, height, margin)
        for ax, panel, title in zip(axes, plots, titles, strict=True):
            ax.set(title=title, xlim=(-self.limit, self.limit))
            ax.axvline(0, color=GREY, linewidth=0.7)
            ax.spines["left"].set_visible(False)
            figures.name_lines(ax, labels)
            if panel.smallest_effect:
                ax.axvspan(-panel.smallest_effect, panel.smallest_effect, color="#F0E442", alpha=0.25, linewidth=0)
            self._draw(ax, panel.rows.assign(y=panel.rows["line"].map(self.lines.index)))
        figure.supxlabel(axis or figures.wrapped(words.terms(self.rows).axis, int(figure.get_figwidth() / LETTER)))
        figures.legend(figure, self._series())
        return figure

    def _series(self) -> dict[str, Look]:
        imported = {"imported games": _IMPORTED} if self.is_mixed else {}
        if self.wordings:
            named = {words.COMBINED.get(name, name): look for name, look in self.wordings.items()}
            return imported | {"extrapolated": _BLACK} | named
        return imported | {"played here": _BLACK} if imported else {}

    def _draw(self, ax: Axes, rows: pd.DataFrame) -> None:
        thin, imported = marked(rows, "thin"), marked(rows, "imported") & self.is_mixed
        offsets = np.linspace(-0.08, 0.38, len(self.wordings))
        for offset, (wording, look) in zip(offsets, self.wordings.items(), strict=True):
            self._intervals(ax, rows[thin & (rows["wording"] == wording)].assign(filled=True), offset, look, 0.5)
        bold = [(rows[~thin & ~imported], _BLACK), (rows[~thin & imported], _IMPORTED)]
        if "condition" in rows and not (self.wordings or self.is_mixed):  # Colour is then free to show the condition.
            series = figures.condition_looks(rows["condition"])
            bold = [(rows[rows["condition"] == name], look) for name, look in series.items()]
        for part, look in bold:
            self._intervals(ax, part, -0.28 * ((part["wording"] == ALL) & bool(self.wordings)), look, 1.1)

    def _intervals(self, ax: Axes, rows: pd.DataFrame, offset: float | pd.Series, look: Look, width: float) -> None:
        if rows.empty:
            return
        colour, marker = look
        edge, heights = _EDGE * self.limit, rows["y"] + offset
        ax.hlines(heights, rows["ci_low"].clip(lower=-edge), rows["ci_high"].clip(upper=edge), colour, linewidth=width)
        for end, arrow, cut in ((-edge, "<", rows["ci_low"] < -edge), (edge, ">", rows["ci_high"] > edge)):
            if cut.any():
                ax.scatter([end] * cut.sum(), heights[cut], 9 * width, colour, marker=arrow, linewidths=0)
        filled = rows["filled"] if "filled" in rows else (rows["p_holm"] < ALPHA) | marked(rows, "exact")
        fills = list(np.where(filled, colour, "white"))
        ax.scatter(rows["diff"], heights, 12 * width**2, marker=marker, facecolors=fills, edgecolors=colour, zorder=3)
