"""The look that all figures share, and the curves and dots that several sections draw."""

import logging
import math
import textwrap
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from fontTools import subset
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.games import CONDITIONS, in_order
from pgg_local.analysis.intervals import Values
from pgg_local.reporting import words

log = logging.getLogger(__name__)


class Look(NamedTuple):
    """How one series is drawn."""

    colour: str
    marker: str


class Style(NamedTuple):
    """How `draw` shows its series. Their `intervals` are a "band", "bars" or nothing, and are spread over `room`."""

    intervals: str
    marker_size: float
    line_width: float = 1
    room: float = 0


BAND, BOLD, LINES = Style("band", 1.8), Style("band", 3.5, 1.4), Style("", 3)
BARS, POINTS = Style("bars", 2.2, room=0.3), Style("bars", 4.5, line_width=0, room=0.6)
INK, GREY = "#1c2430", "#8a93a0"
# Okabe and Ito's colours, which stay distinct under colour blindness. Markers tell series apart too.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
DPI = 300
#: In inches: a journal's column (86 mm), its page (178 by 235 mm), and about the width of a letter.
COLUMN, PAGE, PAGE_HEIGHT, LETTER = 3.4, 7.0, 9.25, 0.057
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "PingFang SC", "Microsoft YaHei")
# The conditions of the whole report that is being drawn.
_CONDITIONS: ContextVar[Collection[str]] = ContextVar("conditions", default=())
_LEGEND_ROW = 0.15  # In inches.
_STYLE = {
    "text.parse_math": False,  # Names come from users, and may hold a $.
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titley": 1.0,  # Otherwise each drawing measures all ticks again to place the title.
    "figure.labelsize": 7.5,
    "figure.titlesize": 8,
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.6,
    "lines.linewidth": 1,
    "patch.linewidth": 0.8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
}


def _outlines_only(load_font: Any, *arguments: Any, **options: Any) -> Any:
    """A font without its layout tables. A PDF's glyphs are already placed, and cutting those down takes long."""
    font = load_font(*arguments, **options)
    for table in {"GSUB", "GPOS", "GDEF", "MATH", "kern"}.intersection(font.keys()):
        del font[table]
    return font


@contextmanager
def drawing(conditions: Collection[str] = ()) -> Iterator[None]:
    """Our style whatever the user's matplotlibrc, and one message for all the glyphs that no font has.

    Each of the `conditions` keeps one look, whichever of the others share a figure with it.
    """
    _CONDITIONS.set(conditions)
    installed = set(fontManager.get_font_names())
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    style = matplotlib.style.context(["default", _STYLE | {"font.family": fonts}])
    with style, warnings.catch_warnings(record=True) as caught, ExitStack() as restore:
        restore.callback(setattr, subset, "load_font", subset.load_font)
        subset.load_font = partial(_outlines_only, subset.load_font)  # Matplotlib has no setting for this.
        warnings.filterwarnings("always", "Glyph")
        yield
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph")]
    if len(others) < len(caught):
        log.warning("No font here has some characters of the figures' labels. For Chinese, install Noto Sans CJK.")
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def looks(names: Iterable[str]) -> dict[str, Look]:
    """A colour and a marker for each name."""
    return dict(zip(names, map(Look, cycle(PALETTE), cycle(MARKERS)), strict=False))


def condition_looks(conditions: Iterable[str]) -> dict[str, Look]:
    """A colour and a marker for each condition. The usual conditions look the same in every report."""
    drawn, usual = in_order(conditions), looks(CONDITIONS)
    present = in_order([*drawn, *_CONDITIONS.get()])
    colours = cycle([*(usual[name].colour for name in CONDITIONS if name not in present), *PALETTE])
    markers = cycle(reversed(MARKERS))
    every_look = {name: usual.get(name) or Look(next(colours), next(markers)) for name in present}
    return {name: every_look[name] for name in drawn}


def wrapped(text: str, width: int = 30) -> str:
    return "\n".join(textwrap.fill(line, max(width, 8), max_lines=4, placeholder="…") for line in text.split("\n"))


def whole_numbers() -> MaxNLocator:
    return MaxNLocator(nbins=5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def panels(
    count: int, columns: int, width: float, height: float, margin: float = 0.8, share: str = "xy"
) -> tuple[Figure, list[Axes]]:
    """`count` panels of about `width` by `height` inches, with `margin` for the labels on the left.

    The figure is as wide as a journal's column if they about fit that, and else as its page.
    """
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    size = COLUMN if columns * width + margin < COLUMN + 0.5 else PAGE, rows * height + 0.6
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, sharex="x" in share, sharey="y" in share, squeeze=False).flat)
    for index in range(count, len(axes)):
        axes[index].remove()
        axes[index - columns].tick_params(labelbottom=True)
    return figure, axes[:count]


def titled_panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A panel for curves under each title, in as many columns as suit their number."""
    count = len(titles)
    columns = count if count <= 4 else min(6, math.ceil(math.sqrt(count)))
    width = ((COLUMN if count == 1 else PAGE) - 0.6) / columns
    titles = [wrapped(title, int(width / LETTER)) for title in titles]
    height = (1.5 if count <= 3 else 1.0) + 0.12 * max(title.count("\n") + 1 for title in titles)
    figure, axes = panels(count, columns, width, height, 0.6)
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title)
    return figure, axes


def legend(figure: Figure, series: Mapping[str, Look]) -> None:
    """A legend above the panels, in which the usual conditions are given in words."""
    if not series:
        return
    names = list(map(words.condition, series))
    handles = [Line2D([], [], color=colour, marker=marker, markersize=3.5) for colour, marker in series.values()]
    columns = max(1, min(len(names), int(figure.get_figwidth() / (0.5 + LETTER * max(map(len, names))))))
    figure.legend(handles, names, loc="outside upper center", ncols=columns)
    rows = math.ceil(len(names) / columns)
    if rows > 1:  # They would squeeze low panels to nothing.
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW * rows)


def scale(ax: Axes, low: float, high: float) -> None:
    """Show an outcome's whole range on the y axis."""
    ax.set_ylim(low - 0.03 * (high - low), high + 0.03 * (high - low))
    if high - low >= 10:
        ax.yaxis.set_major_locator(whole_numbers())


def name_lines(ax: Axes, labels: Sequence[str]) -> None:
    """Make the y axis a striped list, in which line `n` from the top is at height `n`."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.grid(axis="x")
    for y in range(1, len(labels), 2):
        ax.axhspan(y - 0.5, y + 0.5, color="#f4f6f8", linewidth=0, zorder=0)


def zero_line(ax: Axes, threshold: float) -> None:
    """Mark no effect on the x axis, which reaches the `threshold` either way so that noise does not fill it."""
    ax.update_datalim([(-threshold, 0), (threshold, 0)], updatey=False)
    ax.axvline(0, color=GREY, linewidth=0.7)


def _estimates(rows: pd.DataFrame, column: str) -> tuple[Values, Values, Values]:
    """A column, with the ends of its intervals: from the rows' `half` width, or else their `ci_low` and `ci_high`."""
    values, half, low, high = rows.reindex(columns=[column, "half", "ci_low", "ci_high"]).to_numpy(float).T
    return (values, values - half, values + half) if "half" in rows else (values, low, high)


def _shifts(series: Collection[str], room: float) -> dict[str, float]:
    """Places side by side within `room`, so that intervals do not hide each other."""
    return {name: room * ((place + 0.5) / len(series) - 0.5) for place, name in enumerate(series)}


def _with_controls(conditions: pd.Series) -> tuple[dict[str, Look], dict[str, Look]]:
    """The looks of the conditions but for many control names, and the entry in a legend that those share."""
    names = many_names(conditions.unique())
    entry = {f"{len(names)} other names, without bars": Look(GREY, ".")} if names else {}
    return condition_looks(set(conditions.unique()) - names), entry


def draw(
    ax: Axes, rows: pd.DataFrame, x: str, y: str, series: Mapping[str, Look], by: str = "condition", style: Style = BAND
) -> None:
    """Column `y` against `x`, with any intervals, for each value of `by`. One that is not among `series` is faint."""
    ax.grid(visible=True, axis="y")
    shifts = _shifts(series, style.room)
    for name, line in rows.groupby(by, observed=True, sort=False):
        at = line[x].to_numpy(float) + shifts.get(str(name), 0)
        values, low, high = _estimates(line, y)
        if name not in series:
            ax.plot(at, values, color=GREY, alpha=0.6, linewidth=0.5, marker=".", markersize=1, zorder=1.5)
            continue
        colour, marker = series[str(name)]
        if style.intervals == "band" and len(line) > 1:  # That of a single point would have no width.
            ax.fill_between(at, low, high, color=colour, alpha=0.17, linewidth=0)
        elif style.intervals:
            ax.vlines(at, low, high, color=colour, alpha=0.6, linewidth=1)
        ax.plot(at, values, color=colour, marker=marker, markersize=style.marker_size, linewidth=style.line_width)


def curves(
    rows: pd.DataFrame,
    x: str,
    y: str,
    labels: tuple[str, str],
    style: Style = BAND,
    series: Mapping[str, Look] | None = None,
    by: str = "condition",
    zero: bool = False,
) -> Figure:
    """`draw` against whole numbers, in a panel for each title in the column `panel`, with the axes' `labels`.

    The `series` are by default the conditions. One that has no rows is only an entry in the legend.
    """
    series, controls = (dict(series), {}) if series else _with_controls(rows[by])
    parts = dict(list(rows.groupby("panel", observed=True, sort=False)))
    figure, axes = titled_panels(list(map(str, parts)))
    for ax, part in zip(axes, parts.values(), strict=True):
        if zero:
            ax.axhline(0, color=GREY, linewidth=0.8, zorder=1)
        draw(ax, part, x, y, series, by, style)
    axes[0].set_xlim(rows[x].min() - 0.5, rows[x].max() + 0.5)
    axes[0].xaxis.set_major_locator(whole_numbers())
    figure.supxlabel(labels[0])
    figure.supylabel(wrapped(labels[1], 32), ha="left")
    legend(figure, series | controls)
    return figure


def dots(rows: pd.DataFrame, x: str, label: str) -> Figure:
    """Column `x` with its intervals: a panel for each `panel`, a line for each `line`, and a dot for each condition."""
    series, controls = _with_controls(rows["condition"])
    parts, shifts = rows.groupby("panel", observed=True, sort=False), _shifts(series, 0.75)
    lines = [list(part["line"].unique()) for _, part in parts]
    height = 0.3 + max(map(len, lines)) * (0.14 + 0.06 * len(series))
    are_alike = all(others == lines[0] for others in lines)
    figure, axes = panels(len(parts), 3 if are_alike else 2, 2.4, height, 1, "xy" if are_alike else "x")
    for ax, (title, part), names in zip(axes, parts, lines, strict=True):
        for condition, points in part.groupby("condition", observed=True):
            colour, marker = series.get(str(condition), Look(GREY, "."))
            heights = np.add(list(map(names.index, points["line"])), shifts.get(str(condition), 0))
            values, low, high = _estimates(points, x)
            if condition in series:
                ax.hlines(heights, low, high, colour, linewidth=1)
            ax.plot(values, heights, marker, color=colour, markersize=3)
        ax.set_title(wrapped(str(title)))
        name_lines(ax, [wrapped(name, 28) for name in names])
    figure.supxlabel(label)
    legend(figure, series | controls)
    return figure
