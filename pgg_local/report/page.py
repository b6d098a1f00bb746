"""The HTML page and its figures. The page is one file, which loads nothing from anywhere."""

import base64
import hashlib
import io
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import pandas as pd

from pgg_local.report import exports, style
from pgg_local.report.blocks import Figure, Section
from pgg_local.report.data import Report
from pgg_local.version import __version__

_NUMBER = re.compile(r"[-+<\N{MINUS SIGN}\N{EN DASH}]?[\d.,]*( to .*| \([\d,]+\)|, \d+)?")


def render(report: Report, sections: Sequence[Section], warnings: Sequence[str]) -> dict[str, bytes]:
    """The content of the page and of each figure, by file name."""
    gallery = _Gallery()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(kind=lambda block: type(block).__name__, saved=gallery.save, columns=_columns)
    script = _asset("viewer.js")
    html = environment.from_string(_asset("page.html")).render(
        title=_title(report),
        games=sum(one.finished_games for one in report.experiments),
        decisions=sum(len(one.decisions) for one in report.experiments),
        runs=[run.name for run in report.runs],
        sections=[section for section in sections if section.blocks],
        warnings=warnings,
        css=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode("utf-8")).digest()).decode("ascii"),
        version=__version__,
    )
    return gallery.files | {"report.html": html.encode()}


def _asset(name: str) -> str:
    return (resources.files("pgg_local.report") / name).read_text(encoding="utf-8")


def _title(report: Report) -> str:
    if len(report.runs) > 1:
        return f"{len(report.runs)} runs, side by side"
    if not report.runs[0].played:
        return "The games of Long and Teplica"
    return report.title(report.experiments[0]) if report.experiments else report.runs[0].name


def _columns(frame: pd.DataFrame) -> list[dict[str, Any]]:
    columns = []
    for name, values in frame.items():
        texts = [_text(value) for value in values.astype(object)]
        columns.append({"name": name, "texts": texts, "number": all(map(_NUMBER.fullmatch, texts))})
    return columns


def _text(value: Any) -> str:
    if pd.isna(value):
        return exports.MISSING
    if isinstance(value, float):
        return f"{value:.2f}".replace("-", "\N{MINUS SIGN}")
    return f"{value:,}" if type(value) is int else str(value)


class _Gallery:
    """Draws figures as PNG and PDF, under distinct names."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def save(self, block: Figure) -> dict[str, Any]:
        name = stem = re.sub(r"[^a-z0-9.]+", "-", block.name.lower()).strip("-.")[:120]
        count = 1
        while f"figures/{name}.png" in self.files:
            count += 1
            name = f"{stem}-{count}"
        block.figure.savefig(png := io.BytesIO(), format="png", dpi=style.DPI)
        block.figure.set_layout_engine("none")  # The layout is settled, and takes most of the time.
        block.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        self.files |= {f"figures/{name}.png": png.getvalue(), f"figures/{name}.pdf": pdf.getvalue()}
        width, height = (round(100 * inches) for inches in block.figure.get_size_inches())
        return {"name": name, "png": base64.b64encode(png.getvalue()).decode("ascii"), "width": width, "height": height}
