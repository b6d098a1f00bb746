"""What a section of the page is made of. A plain string is a paragraph, and all text is escaped on the way out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib.figure
import pandas as pd


@dataclass(frozen=True)
class Heading:
    """A heading within a section. One with a `place` is an experiment's: its blocks are folded, and sorted by that."""

    text: str
    place: int | None = None


@dataclass(frozen=True)
class Finding:
    """A paragraph that opens with its `subject` in bold, and then an optional `badge`. It goes to the top."""

    subject: str
    text: str
    badge: str = ""


@dataclass(frozen=True)
class Table:
    """A table in the page. Floats are shown to two decimals, and nulls as a dash."""

    frame: pd.DataFrame
    caption: str = ""


@dataclass(frozen=True)
class Figure:
    """A figure in the page. It is also saved under figures/ as PDF and PNG, by a file name made from `name`."""

    name: str
    figure: matplotlib.figure.Figure
    caption: str


@dataclass(frozen=True)
class Lead:
    """The findings that the page opens with, and the figure that shows them."""

    findings: Sequence[Finding]
    figure: Figure | None


@dataclass(frozen=True)
class Folded:
    """Blocks that stay hidden until the reader opens their `summary`."""

    summary: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Viewer:
    """The games that viewer.js draws."""

    samples: Sequence[Mapping[str, Any]]


Block = str | Heading | Finding | Table | Figure | Lead | Folded | Viewer


@dataclass(frozen=True)
class Section:
    """A titled part of the page, which is left out if it has no blocks.

    `warnings` join the checks, at the top of the page and in the terminal. `files` are written beside the page.
    """

    title: str
    blocks: Sequence[Block]
    warnings: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
