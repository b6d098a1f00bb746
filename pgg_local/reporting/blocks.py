"""What a section of the page is made of. A plain string is a paragraph, and all text is escaped on the way out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import matplotlib.figure
import pandas as pd

from pgg_local.caveats import Caveat
from pgg_local.reporting import words
from pgg_local.reporting.exports import csv
from pgg_local.reporting.gather import Experiment, Report

_HEADINGS = {"cell": "Players", "n": "Games", "diff": "Difference", "interval": "95% interval"}
_HEADINGS |= {"p": "p", "p_holm": "p (Holm)", "mean_baseline": "Baseline"}
_HEADINGS |= {"n_undefined": "Undefined", "n_differing": "Differing"}


class Priority(IntEnum):
    """The page opens with the findings of the highest priority, and with the first figure of the highest."""

    NONE = 0
    PLAY = auto()
    PEOPLE = auto()
    EFFECTS = auto()
    NAMES = auto()
    SCREEN = auto()
    SIDE_BY_SIDE = auto()
    LABEL_TREND = auto()
    PREDICTIONS = auto()
    OWN_NAME = auto()
    ACROSS_GAMES = auto()
    MOTIVES = auto()
    BASELINE = auto()
    TREND = auto()


@dataclass(frozen=True)
class Heading:
    """A heading within a section."""

    text: str


@dataclass(frozen=True)
class Command:
    """Lines for the reader to copy into a shell."""

    text: str


@dataclass(frozen=True)
class Finding:
    """A paragraph that opens with its `subject` in bold, and then an optional `badge`. It goes to the top."""

    subject: str
    text: str
    badge: str = ""
    priority: Priority = Priority.NONE


@dataclass(frozen=True)
class Table:
    """A table in the page. Floats are shown to two decimals, and nulls as a dash."""

    frame: pd.DataFrame
    caption: str = ""


@dataclass(frozen=True)
class Figure:
    """A figure in the page. It is also saved under figures/ as PDF and PNG, named by its `name` and `suffix`."""

    name: str
    figure: matplotlib.figure.Figure
    caption: str
    priority: Priority = Priority.NONE
    suffix: str = ""


@dataclass(frozen=True)
class Lead:
    """The findings that the page opens with, and the one figure, if any, that shows them."""

    findings: Sequence[Finding]
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Folded:
    """Blocks that stay hidden until the reader opens their `summary`."""

    summary: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Viewer:
    """The games that viewer.js draws."""

    samples: Sequence[Mapping[str, Any]]


Block = str | Heading | Command | Finding | Table | Figure | Lead | Folded | Viewer


@dataclass(frozen=True)
class Section:
    """A titled part of the page, which is left out if it has no blocks.

    In a report on several experiments, `folds` and `caveats` have those of each under its heading, and any other
    caveats under "". Caveats join the checks. `files` are written beside the page.
    """

    title: str
    blocks: Sequence[Block]
    folds: Mapping[str, Sequence[Block]] = field(default_factory=dict)
    caveats: Mapping[str, Sequence[Caveat]] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)


class Csv(NamedTuple):
    """Rows of a file beside the page. In `for_each_experiment`, they get columns with the experiment's `keys`."""

    name: str
    rows: pd.DataFrame
    keys: Sequence[str] = ()


Content = Block | Caveat | Csv
Writer = Callable[[Report], Section]


def collected(title: str, content: Mapping[str, Iterable[Content]]) -> Section:
    """A section from its content, which is given under the heading of the experiment that it is about, or under ""."""
    blocks: dict[str, list[Block]] = {}
    caveats: dict[str, list[Caveat]] = {}
    tables: dict[str, list[pd.DataFrame]] = {}
    for heading, items in content.items():
        for item in items:
            if isinstance(item, Caveat):
                caveats.setdefault(heading, []).append(item)
            elif isinstance(item, Csv):
                tables.setdefault(item.name, []).append(item.rows)
            else:
                blocks.setdefault(heading, []).append(item)
    files = {name: csv(pd.concat(parts)) for name, parts in tables.items()}
    return Section(title, blocks.pop("", []), blocks, caveats, files)


def for_the_report(title: str) -> Callable[[Callable[[Report], Iterable[Content]]], Writer]:
    """Make a section of a function that yields its content."""
    return lambda content: lambda report: collected(title, {"": content(report)})


def for_each_experiment(title: str) -> Callable[[Callable[[Report, Experiment], Iterable[Content]]], Writer]:
    """Make a section of a function that yields one experiment's content. Its figures get that experiment's name."""

    def section(content: Callable[[Report, Experiment], Iterable[Content]], report: Report) -> Section:
        by_heading: dict[str, list[Content]] = {}
        for experiment in report.experiments:
            for item in content(report, experiment):
                if isinstance(item, Figure):
                    item = replace(item, name=f"{report.figure_name(item.name, experiment)} {item.suffix}".rstrip())
                elif isinstance(item, Csv):
                    rows = item.rows.assign(**{key: experiment.keys[key] for key in item.keys})
                    item = Csv(item.name, rows[[*item.keys, *item.rows.columns]])
                by_heading.setdefault(report.heading(experiment), []).append(item)
        return collected(title, by_heading)

    return lambda content: partial(section, content)


def tabulated(
    experiment: Experiment,
    rows: pd.DataFrame,
    columns: Sequence[str],
    caption: str = "",
    *,
    terms: words.Terms = words.POINTS,
    signed: Collection[str] = ("diff",),
    if_varied: Collection[str] = (),
    **headings: str,
) -> Table:
    """Some `columns` of `rows` in words, with as many decimals as the `terms` take.

    A column is headed by its name, unless it has one of the `headings`. `contrast`, `cell` and `interval` are worked
    out if the rows lack them. The columns `if_varied` are left out where they say the same in every row.
    """
    derived: dict[str, Callable[[pd.DataFrame], Any]] = {
        "contrast": words.contrasts,
        "cell": lambda rows: words.with_cells(rows)["cell"],
        "interval": terms.intervals,
    }
    forms: dict[str, Callable[[Any], str]] = {
        "model": experiment.short,
        "condition": words.condition,
        "pairing": words.pairing,
        "wording": lambda name: words.COMBINED.get(name, name),
        **dict.fromkeys(["p", "p_holm", "p_rank"], words.p_value),
        **dict.fromkeys(signed, terms.signed),
    }
    rows = rows.assign(**{name: derived[name] for name in columns if name not in rows})
    shown = {}
    for name in columns:
        if name not in if_varied or rows[name].nunique() > 1:
            values = rows[name].map(forms[name]) if name in forms else terms.column(rows[name])
            shown[(_HEADINGS | headings).get(name, words.capital(name.replace("_", " ")))] = values
    return Table(pd.DataFrame(shown), caption)
