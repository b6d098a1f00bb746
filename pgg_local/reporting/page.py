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
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image, WebPImagePlugin

from pgg_local.reporting import figures, opening, words
from pgg_local.reporting.blocks import Block, Figure, Folded, Heading, Section
from pgg_local.reporting.checks import CaveatGroup
from pgg_local.reporting.gather import Report
from pgg_local.store.folder import ImportedFolder
from pgg_local.version import __version__

_NUMBER = re.compile(r"[-+<\N{MINUS SIGN}\N{EN DASH}]?[\d.,]*( to .*| \([\d,]+\)|, \d+)?")
# Pixels to a figure's inch: on the screen, and in the copy that the page holds.
_SHOWN, _EMBEDDED = 130, 200
_LARGEST_WEBP = 16_383


def render(report: Report, sections: Sequence[Section], caveats: Sequence[CaveatGroup]) -> dict[str, bytes]:
    """The content of the page and of each figure, by file name."""
    gallery = _Gallery()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(kind=lambda block: type(block).__name__, saved=gallery.save, columns=_columns)
    script = _asset("viewer.js")
    html = environment.from_string(_asset("page.html")).render(
        title=_title(report),
        sentence=opening.sentence(report),
        several=len(report.experiments) > 1,
        runs=[run.name for run in report.runs],
        sections=[section for section in (*sections, _details(report, sections)) if section.blocks],
        caveats=caveats,
        css=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode("utf-8")).digest()).decode("ascii"),
        version=__version__,
    )
    return gallery.files | {"report.html": html.encode()}


def _details(report: Report, sections: Sequence[Section]) -> Section:
    """One fold for each experiment, with what every section has on it, in the order for reading."""
    details: dict[str, list[Block]] = {}
    for section in sections:
        for heading, blocks in section.folds.items():
            details.setdefault(heading, []).extend([Heading(section.title), *blocks])
    return Section("In detail", [Folded(heading, blocks) for heading, blocks in report.in_order(details)])


def _asset(name: str) -> str:
    return (resources.files("pgg_local.reporting") / name).read_text(encoding="utf-8")


def _title(report: Report) -> str:
    if len(report.runs) > 1:
        return ": ".join(filter(None, [", ".join(report.shared), f"{len(report.runs)} runs, side by side"]))
    folder = report.runs[0].folder
    if isinstance(folder, ImportedFolder):
        return str(folder.source.get("title", "The games of Long and Teplica"))
    return report.title(report.experiments[0]) if report.experiments else report.runs[0].name


def _columns(frame: pd.DataFrame) -> list[dict[str, Any]]:
    columns = []
    for name, values in frame.items():
        texts = [_text(value) for value in values.astype(object)]
        columns.append({"name": name, "texts": texts, "number": all(map(_NUMBER.fullmatch, texts))})
    return columns


def _text(value: Any) -> str:
    if pd.isna(value):
        return words.MISSING
    if isinstance(value, float):
        return f"{value:.2f}".replace("-", "\N{MINUS SIGN}")
    return f"{value:,}" if type(value) is int else str(value)


class _Gallery:
    """Draws figures as PNG and PDF, under distinct names."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def save(self, block: Figure) -> dict[str, Any]:
        spelled = re.sub(r" -(?=\d)", " minus ", block.name.lower())  # A dash is also what parts the words.
        name = stem = re.sub(r"[^a-z0-9.]+", "-", spelled).strip("-.")[:120]
        count = 1
        while f"figures/{name}.png" in self.files:
            count += 1
            name = f"{stem}-{count}"
        figure = block.figure
        figure.set_dpi(figures.DPI)
        for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) if not axis.get_label_text()):
            axis.set_label_coords(0.5, 0.5)  # Otherwise each drawing measures all ticks again to place an empty label.
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # Once, where savefig would draw twice.
        image = Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba())).convert("RGB")
        png, pdf = io.BytesIO(), io.BytesIO()
        image.save(png, "png", dpi=(figures.DPI, figures.DPI), compress_level=3)
        figure.set_layout_engine(None)  # The layout is settled, and takes most of the time.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        self.files |= {f"figures/{name}.png": png.getvalue(), f"figures/{name}.pdf": pdf.getvalue()}
        width, height = (round(_SHOWN * inches) for inches in figure.get_size_inches())
        del canvas.renderer  # It holds the pixels, and every figure lives until the report is written.
        return {"name": name, "source": _embedded(image), "width": width, "height": height}


def _embedded(image: Image.Image) -> str:
    """A smaller copy as a data address. It keeps the page small."""
    width, height = (size * _EMBEDDED // figures.DPI for size in image.size)
    kind = "webp" if WebPImagePlugin.SUPPORTED and height <= _LARGEST_WEBP else "png"
    data = io.BytesIO()
    image.resize((width, height), Image.Resampling.BOX).save(data, kind, method=0, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode('ascii')}"
