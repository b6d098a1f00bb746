"""What models would have done in people's seats: a row for each number that a person chose, and each condition.

Each model has a file of its own under probes/, so that several may be asked at once. probes.parquet joins them.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.errors import UserError
from pgg_local.store import probes
from pgg_local.store.folder import ImportedFolder
from pgg_local.store.tables import schema, write_table

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_SCHEMA = pa.unify_schemas(
    [
        schema(predictor="text", model="text", study="text", condition="text", game="int", round="int", seat="int"),
        schema(stage="text", target="int", target_has_own_name="bool", contribution="int", target_contribution="int"),
        schema(value="int", probabilities="floats", expected="float", legal_mass="float", thinking="text"),
        schema(forced_close="bool", engine="text", dtype="text"),
    ]
)


class Predictions(NamedTuple):
    """One model's rows, and the settings under which it was asked."""

    rows: "pd.DataFrame"
    settings: dict[str, Any]


def prediction_files(folder: ImportedFolder) -> list[Path]:
    return sorted((folder.path / "probes").glob("[!.]*.parquet"))


def write_predictions(
    folder: ImportedFolder, predictor: str, rows: list[dict[str, Any]], settings: Mapping[str, Any]
) -> None:
    """Write the rows of the model and settings that `predictor` stands for. A fuller table of theirs is kept."""
    path, before = folder.path / "probes" / f"{predictor}.parquet", 0
    with suppress(UserError):
        before = len(_read(folder, path))
    if len(rows) < before:
        log.warning("%s has %d rows and is kept. Delete it to have only the %d asked for.", path, before, len(rows))
    else:
        described = _SCHEMA.with_metadata({"settings": json.dumps(settings), "games": folder.source["sha256"]})
        write_table(
            path, described, [pa.Table.from_pylist([row | {"predictor": predictor} for row in rows], described)]
        )
    parts = []
    for each in prediction_files(folder):
        with suppress(UserError):  # The report names it.
            parts.append(_read(folder, each))
    write_table(folder.path / probes.NAME, _SCHEMA, parts)


def read_predictions(folder: ImportedFolder, path: Path) -> Predictions:
    table = _read(folder, path)
    return Predictions(table.to_pandas(), json.loads(table.schema.metadata[b"settings"]))


def _read(folder: ImportedFolder, path: Path) -> pa.Table:
    try:
        with path.open("rb") as file:
            table = pq.read_table(file).select(_SCHEMA.names)
        games = table.schema.metadata[b"games"].decode()
    except (OSError, pa.ArrowException, KeyError, TypeError):
        raise UserError(f"{path} cannot be read. Run probe again.") from None
    if games != folder.source["sha256"]:
        raise UserError(f"{path} was made from other games. Take it out, and run probe again.")
    return table
