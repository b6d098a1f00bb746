"""Write the decisions of run folders as one file for R, Stata or a spreadsheet."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pgg_local.errors import UserError
from pgg_local.reporting.exports import csv, flat_table
from pgg_local.store import derived, files
from pgg_local.store.load import load_decisions

log = logging.getLogger(__name__)
# Stata stores a longer text once, outside its rows.
_LONGEST_FIXED_TEXT = 200


def export(paths: Sequence[Path], out: Path) -> int:
    """Write `out` as CSV or as a Stata file, by its suffix. Returns the number of rows."""
    if (suffix := out.suffix.lower()) not in (".csv", ".dta") or out.is_dir():
        raise UserError(f"--out {out} must name a file that ends in .csv or .dta.")
    if derived.is_reserved(out):
        raise UserError(f"{out} belongs to that run folder or report. Choose another --out.")
    table = flat_table(load_decisions(paths))
    if unfinished := table.loc[~table["finished"], "game_id"].nunique():
        log.warning("%d games are unfinished. They are in the table, where `finished` is false.", unfinished)
    # True and false become 1 and 0, which R, Stata and spreadsheets all read alike.
    table = table.astype(dict.fromkeys(table.select_dtypes("bool").columns, "int8"))
    with files.replacing(out) as draft:
        if suffix == ".csv":
            draft.write_bytes(csv(table).encode())
        else:
            _write_stata(table, draft)
    return len(table)


def _write_stata(table: pd.DataFrame, path: Path) -> None:
    # Stata has no 64-bit integers, and no text with a NUL or without a value.
    table = table.assign(seed=table["seed"].astype("string")) if (table["seed"] > 2**31 - 28).any() else table
    numbers = table.select_dtypes("number").columns
    texts = {
        name: table[name].fillna("").astype(str).str.replace("\0", "\\0") for name in table.columns.difference(numbers)
    }
    long = [name for name, column in texts.items() if column.str.len().max() > _LONGEST_FIXED_TEXT]
    table.assign(**texts).to_stata(path, write_index=False, version=118, convert_strl=long)
