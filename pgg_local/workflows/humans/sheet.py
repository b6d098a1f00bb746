"""A lab's table, as a spreadsheet, Stata or oTree saved it: which column holds what, and the values in its cells."""

import csv
import io
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pgg_local.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)

#: What a column can hold, and the names that it is found by, the likeliest first. Case and punctuation do not count.
ROLES = {
    "group": ("group", "group_id", "group.id_in_subsession"),
    "round": ("round", "period", "round_number"),
    "player": (
        *("player", "idsubj", "subject", "player_id", "subject_id", "participant", "participant_id"),
        *("participant.id_in_session", "participant.code", "id_in_group"),
    ),
    "contribution": ("contribution",),
    "session": ("session", "session.code", "session_id", "session_number", "lab_session", "idsess"),
    "city": ("city",),
    "belief": ("belief", "guess"),
    "target": ("target",),
    "punishment": ("punishment",),
    "position": ("id_in_group",),
    "endowment": ("endowment",),
    "multiplier": ("multiplier", "efficiency_factor", "multiplication_factor"),
    "mpcr": ("mpcr",),
    "payoff": ("profit", "payoff", "gain", "earnings", "income"),
}
_REQUIRED = ("group", "round", "player", "contribution")
# The columns by which the two published files are known.
_DRYAD = ("groupid", "subjectid", "p", "city", "period", "senderscontribution", "otherscontribution", "punishment")
_FISCHBACHER = ("idsess", "idsubj", "idtyp", "group", "period", "belief", "contribution", "otherscontrib", "b0", "b20")
_DRYAD_ROLES = {"group": "groupid", "round": "period", "player": "subjectid", "contribution": "senderscontribution"}
_TEXT_ROLES = ("group", "player", "session", "city", "target", "p")
# oTree puts the owner of a field before its name. Only these roles may belong to more than one player.
_SHARED_ROLES = ("round", "city", "endowment", "multiplier", "mpcr")
_PLAYER_PREFIXES, _SHARED_PREFIXES = ("", "player."), ("", "player.", "group.", "subsession.", "session.config.")
# The points on one target, as in punish_2, punishment2, player.punish_p2 or z-Tree's Punish[2]. Its role is "target 2".
_TARGET_COLUMN = re.compile(r"(?:player\.?)?punish(?:ment)?[\s._]?(?:p|player|to)?[\s._\[]?(\d+)\]?")
# How spreadsheets, Stata, z-Tree, R and pandas write a cell that has no value.
_EMPTY = ("", ".", "-", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")
_ROWS_IN_A_CELL = re.compile(r"[\r\n][^\s,;]+([,;\t])[^\s,;]+\1[^\s,;]+\1")
_ZIP, _OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MOST_TITLE_ROWS = _MOST_PROBLEMS_SHOWN = 20

#: The cells of each line of a table, after the number that a spreadsheet or Stata shows beside it.
Lines = list[tuple[int, list[str]]]


def refuse(problems: Iterable[str]) -> None:
    """Stop if there are any `problems`. All of one kind are reported at once."""
    problems = list(problems)
    for problem in problems[1:_MOST_PROBLEMS_SHOWN]:
        log.warning("Also: %s.", problem)
    if problems:
        more = f", and {len(problems) - 1:,} more" if problems[1:] else ""
        raise UserError(f"{problems[0]}{more}. Correct the file, or take that group out whole.")


@dataclass
class Sheet:
    """A table's rows that are not blank. Its methods read the column of a role, and refuse bad cells `where` asked."""

    #: Texts, by the row's number and the column's name in lower case.
    cells: pd.DataFrame
    #: The name of the column for each role that the table has.
    columns: dict[str, str]
    #: Sentences on what was assumed or left out, to which each step of the import adds.
    notes: list[str] = field(default_factory=list)

    @property
    def is_dryad(self) -> bool:
        return "otherscontribution" in self.columns

    @property
    def is_fischbacher(self) -> bool:
        return set(_FISCHBACHER) <= set(self.cells)

    @property
    def target_roles(self) -> list[str]:
        """The roles of the columns that hold the points on one target each."""
        return [role for role in self.columns if role.startswith("target ")]

    @property
    def unread(self) -> list[str]:
        """The names of the columns that have no role."""
        return [name for name in self.cells.columns if name and name not in self.columns.values()]

    def __getitem__(self, role: str) -> pd.Series:
        return self.cells[self.columns[role]] if role in self.columns else pd.Series("", self.cells.index, name=role)

    def has(self, role: str) -> pd.Series:
        return ~self[role].isin(_EMPTY)

    def is_nonzero(self, role: str) -> pd.Series:
        return self.has(role) & (self[role].str.strip("0.,") != "")

    def is_zero(self, role: str) -> pd.Series:
        return self.has(role) & ~self.is_nonzero(role)

    def quote(self, role: str, row: int, problem: str = "") -> str:
        """A cell as a message names it, with its `problem` unless it is blank."""
        name, cell = self[role].name, self[role][row]
        return f"row {row} has {name} {cell!r:.40}{problem}" if cell else f"row {row} has no {name}"

    def refuse_cells(self, role: str, where: pd.Series, problem: str) -> None:
        refuse(self.quote(role, row, f", {problem}") for row in where.index[where])

    def texts(self, role: str) -> pd.Series:
        # Legacy encodings cannot be told apart, and a wrong guess would change a name.
        self.refuse_cells(role, self[role].str.contains("\ufffd"), "whose letters need the sheet saved as CSV UTF-8")
        return self[role]

    def ids(self, role: str, where: pd.Series | bool = True) -> pd.Series:
        """Ids, or "" for none. A column of whole numbers that has gaps is often saved as 3.0 for 3."""
        self.refuse_cells(role, ~self.has(role) & where, "which stands for a missing value")
        return self.texts(role).where(self.has(role), "").str.replace(r"^(\d+)[.,]0$", r"\1", regex=True)

    def wholes(self, role: str, most: int, hint: str = "", where: pd.Series | bool = True) -> pd.Series:
        """Whole numbers, or 0 for none."""
        numbers = self[role].str.extract(r"^([0-9]{1,9})(?:[.,]0{1,2}|\.0+)?$")[0].astype(float)
        self.refuse_cells(role, ~(numbers <= most) & where, f"not a whole number from 0 to {most}{hint}")
        return numbers.fillna(0).astype(int)

    def numbers(self, role: str) -> pd.Series:
        """The numbers of the rows that have one. The decimal mark is a point or a comma."""
        is_number = self[role].str.fullmatch(r"[-+]?[0-9]{0,9}[.,]?[0-9]{1,20}(?:[eE][-+]?[0-9]{1,2})?")
        problem = f"which is not a number (to leave it unread, give --column {role}=)"
        self.refuse_cells(role, self.has(role) & ~is_number, problem)
        return self[role][is_number].str.replace(",", ".").astype(float)


class _Header(NamedTuple):
    """A line that may be a table's header."""

    number: int
    names: list[str]
    #: How much it is like one: the required columns that it names and, short of all four, its width.
    fit: tuple[int, int]


def read_sheet(path: Path, chosen: Mapping[str, str], worksheet: str | None = None) -> Sheet:
    """The table in a file. `chosen` has the column that the user named for a role, or "" to leave the role unread."""
    unknown = [role for role in chosen if role not in ROLES]
    if unknown:
        raise UserError(f"--column {unknown[0]}= is nothing that a column can hold. {suggest(unknown[0], ROLES)}")
    chosen = {role: name.strip().lower() for role, name in chosen.items()}
    lines = _read_lines(path, chosen, worksheet)
    # Each line of a z-Tree file starts with the session, the treatment's number and the name of its table.
    if sum(cells[2:4] in (["globals", "Period"], ["subjects", "Period"]) for _, cells in lines) > 1:
        raise UserError(
            "it is z-Tree's data file, which holds several tables. Save the game's rows of the table `subjects` "
            "under one header, without practice periods."
        )
    header = _find_header(lines, chosen)
    columns, rows = _checked_columns(header.names, chosen), {}
    for number, cells in lines:
        if number <= header.number or not any(cells):
            continue
        if any(cells[len(header.names) :]):
            raise UserError(f"row {number} has more cells than the header. Look for a stray separator.")
        if any(map(_ROWS_IN_A_CELL.search, cells)):
            raise UserError(f"row {number} has other rows inside a cell. Look for a stray quote.")
        padded = itertools.zip_longest(header.names, cells[: len(header.names)], fillvalue="")
        rows[number] = {name: unicodedata.normalize("NFC", cell) for name, cell in padded}
    if not rows:
        raise UserError("it has a header and no rows. Give a table with a row for each player and round.")
    return Sheet(pd.DataFrame(list(rows.values()), list(rows)), columns)


def _read_lines(path: Path, chosen: Mapping[str, str], worksheet: str | None) -> Lines:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror}. Give the path of a CSV, .xlsx or .dta file.") from None
    if content.startswith(_ZIP):
        return _workbook_lines(content, chosen, worksheet)
    if content.startswith(_OLD_WORKBOOK):
        raise UserError("it is a workbook in Excel's old format, or has a password. Save it as .xlsx or CSV.")
    if worksheet is not None:
        raise UserError("it is not a workbook. Leave out --sheet.")
    if path.suffix.lower() == ".dta":
        return _stata_lines(path, chosen)
    return _text_lines(content.decode(json.detect_encoding(content), "replace"), chosen)


def _text_lines(text: str, chosen: Mapping[str, str]) -> Lines:
    def split(delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict)
        return enumerate(([cell.strip() for cell in record] for record in records), 1)

    try:
        delimiter = max(",;\t", key=lambda delimiter: _find_header(split(delimiter), chosen).fit)
        return list(split(delimiter, strict=True))  # Or a quote that is never closed would take in all later rows.
    except csv.Error as error:
        raise UserError(f"it is not a table: {error}. Look for a quote that is never closed.") from None


def _workbook_lines(content: bytes, chosen: Mapping[str, str], worksheet: str | None) -> Lines:
    try:
        frames = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:  # A damaged file raises whatever its zip or XML parser does.
        raise UserError(f"it is no .xlsx workbook: {first_line(error)}. Unpack it, or save it as CSV.") from None
    if worksheet is not None and worksheet not in frames:
        raise UserError(f"it has no sheet called {worksheet}. {suggest(worksheet, frames)}")
    sheets = {name: _frame_lines(frame) for name, frame in frames.items() if worksheet in (None, name)}
    fits = {name: _find_header(lines, chosen).fit for name, lines in sheets.items()}
    complete = [name for name, (required, _) in fits.items() if required == len(_REQUIRED)]
    if len(complete) > 1:
        raise UserError(f"it has games in several sheets: {', '.join(complete)}. Choose one with --sheet NAME.")
    return sheets[max(fits, key=fits.__getitem__)]


def _stata_lines(path: Path, chosen: Mapping[str, str]) -> Lines:
    """Ids and cities are read by their value labels, as Stata shows them, and all other columns by their numbers."""
    try:
        frame = pd.read_stata(path, convert_categoricals=False, convert_dates=False)
        columns = _match_columns([name.lower() for name in frame.columns], chosen)
        labelled = [name for name in frame.columns if name.lower() in map(columns.get, _TEXT_ROLES)]
        if labelled:
            frame[labelled] = pd.read_stata(path, columns=labelled, convert_dates=False)
    except Exception as error:  # A damaged file raises whatever its first bad byte leads to.
        raise UserError(f"it cannot be read as a Stata file: {first_line(error)}. Export it as CSV.") from None
    return [(0, list(frame.columns)), *_frame_lines(frame)]


def _frame_lines(frame: pd.DataFrame) -> Lines:
    # By column, which keeps each one's type: a float32 of 1.6 would otherwise be written as 1.600000023841858.
    columns = [["" if pd.isna(cell) else str(cell).strip() for cell in frame[name].to_numpy()] for name in frame]
    return list(enumerate(map(list, zip(*columns, strict=True)), 1))


def _find_header(lines: Iterable[tuple[int, list[str]]], chosen: Mapping[str, str]) -> _Header:
    """The line that is most like a header. Titles may stand above it."""
    candidates = []
    for number, cells in itertools.islice(lines, _MOST_TITLE_ROWS):
        names = [cell.lower() for cell in cells]
        required = len(_match_columns(names, chosen).keys() & _REQUIRED)
        candidates.append(_Header(number, names, (required, sum(map(bool, names)) if required < len(_REQUIRED) else 0)))
    return max(candidates, key=lambda header: header.fit, default=_Header(0, [], (0, 0)))


def _match_columns(header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """The name of the column for each role that the header has."""
    if set(_DRYAD) <= set(header):
        return {name: name for name in (*_DRYAD, "recpun") if name in header} | _DRYAD_ROLES
    columns = {role: name for role, name in chosen.items() if name and name in header}
    free = {_letters(name): name for name in header if name not in chosen.values()}
    for role, names in ROLES.items():
        prefixes = _SHARED_PREFIXES if role in _SHARED_ROLES else _PLAYER_PREFIXES
        spellings = [_letters(prefix + name) for name in names for prefix in prefixes]
        candidates = [free[spelling] for spelling in spellings if spelling in free]
        if candidates and role not in chosen:
            columns[role] = role if role in header and role not in chosen.values() else candidates[0]
    by_target = {f"target {int(match[1])}": match[0] for match in map(_TARGET_COLUMN.fullmatch, header) if match}
    if by_target and "target" not in columns and "punishment" not in chosen:
        columns.pop("punishment", None)  # Beside a column for each target, it can only be a total.
        columns |= by_target
    return columns


@cache
def _letters(name: str) -> str:
    return re.sub(r"[\s._-]", "", name)


def _checked_columns(header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    columns = _match_columns(header, chosen)
    if any(re.fullmatch(r"\w+\.\d+\.player\.\w+", name) for name in header):
        raise UserError(
            "it is oTree's wide export, which has all rounds in one row. "
            "On oTree's Data page, download the per-app table of the game instead."
        )
    if "senderscontribution" in header and "contribution" not in columns:
        absent = ", ".join(name for name in _DRYAD if name not in header)
        raise UserError(f"it has no column called {absent}. Give the Dryad file as it was downloaded.")
    missing = [role for role in (*_REQUIRED, *filter(chosen.get, chosen)) if role not in columns]
    if missing:
        names = ", ".join(dict.fromkeys(chosen.get(role) or role for role in missing))
        raise UserError(
            f"it has no column called {names}. If that has another name, give --column {missing[0]}=NAME. "
            f"Its columns are {', '.join(filter(None, header))!r:.600}."
        )
    if ("target" in columns) != ("punishment" in columns) and "otherscontribution" not in columns:
        raise UserError(
            "it has only one of the columns target and punishment. Name the other with --column. "
            "If the game had no punishment, give --column target= --column punishment=."
        )
    repeated = [name for name in columns.values() if header.count(name) > 1]
    if repeated:
        raise UserError(f"it has two columns called {repeated[0]}. Rename or remove one.")
    return columns
