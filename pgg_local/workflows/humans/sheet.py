"""A table in a text file, however a spreadsheet saved it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pgg_local.errors import UserError

_MOST_TITLE_ROWS = 20
_WHOLE = re.compile(r"(\d{1,9})(?:[.,]0{1,2}|\.0+)?", re.ASCII)
# How spreadsheets, Stata, R and pandas write a cell that has no value.
_EMPTY = ("", ".", "NA", "#N/A", "NaN", "nan")
_ROWS_IN_A_CELL = re.compile(r"[\r\n][^\s,;]+([,;\t])[^\s,;]+\1[^\s,;]+\1")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Row(NamedTuple):
    """A row, with the number that a spreadsheet shows beside it, and its cells by the name of their column."""

    number: int
    cells: dict[str, str]

    def has(self, column: str) -> bool:
        return self.cells.get(column, "") not in _EMPTY

    def text(self, column: str) -> str:
        if not (text := self.cells.get(column, "")):
            raise ValueError(f"row {self.number} has no {column}")
        if "\ufffd" in text:  # Legacy encodings cannot be told apart, and a wrong guess would change a name.
            raise ValueError(f"row {self.number} has a {column} with letters that need the sheet saved as CSV UTF-8")
        return text

    def name(self, column: str) -> str:
        """The id in a cell. A column of whole numbers that has gaps is often saved as 3.0 for 3."""
        if (text := self.text(column)) in _EMPTY:
            raise ValueError(f"row {self.number} has {column} {text}, which stands for a missing value")
        return re.sub(r"^(\d+)[.,]0$", r"\1", text)

    def whole(self, column: str, least: int, most: int, flag: str = "") -> int:
        """The whole number in a cell. `flag` is the option that sets `most`."""
        found = _WHOLE.fullmatch(text := self.text(column))
        if not found or not least <= int(found[1]) <= most:
            limit = f" (see {flag})" if flag and found else ""
            raise ValueError(
                f"row {self.number} has {column} {text!r:.40}, not a whole number from {least} to {most}{limit}"
            )
        return int(found[1])


def read_sheet(path: Path, layouts: Sequence[Collection[str]]) -> tuple[list[str], list[Row]]:
    """The header, in lower case, and the rows that are not blank. The header must hold all columns of one layout."""
    text, nearest = _decode(path), list[str]()
    try:
        for delimiter in ",;\t":
            records = enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), 1)
            for place, record in itertools.islice(records, _MOST_TITLE_ROWS):
                header = [cell.strip().lower() for cell in record]
                if any(set(layout) <= set(header) for layout in layouts):
                    # Strictly, or a quote that is never closed would take in all later rows.
                    rows = enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True), 1)
                    filled = [
                        (number, cells) for number, cells in rows if number > place and any(map(str.strip, cells))
                    ]
                    return header, [_row(path, header, *each) for each in filled]
                nearest = max(nearest, header, key=lambda names: _matches(names, layouts))
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}. Look for a quote that is never closed.") from None
    layout = max(layouts, key=lambda each: _matches(nearest, [each]))
    missing = ", ".join(name for name in layout if name not in nearest)
    raise UserError(f"{path} has no column called {missing}. Its header must name: {', '.join(layout)}.")


def _matches(header: Sequence[str], layouts: Sequence[Collection[str]]) -> int:
    return max(len(set(layout) & set(header)) for layout in layouts)


def _row(path: Path, header: Sequence[str], number: int, record: Sequence[str]) -> Row:
    cells = [cell.strip() for cell in record]
    if any(cells[len(header) :]):
        raise UserError(f"row {number} of {path} has more cells than the header. Look for a stray separator.")
    if any(_ROWS_IN_A_CELL.search(cell) for cell in cells):
        raise UserError(f"row {number} of {path} has other rows inside a cell. Look for a stray quote.")
    return Row(number, dict(zip(header, cells, strict=False)))


def _decode(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Give the path of a CSV file.") from None
    if content.startswith(_WORKBOOKS):
        raise UserError(f"{path} is a workbook or a zip archive. Unpack it, or save its sheet as CSV.")
    return content.decode(json.detect_encoding(content), "replace")
