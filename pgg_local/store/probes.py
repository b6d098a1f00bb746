"""`probes.parquet`: a row for each question that a probe asked, with its answer."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.errors import UserError
from pgg_local.store.folder import RunFolder, run_name
from pgg_local.store.tables import schema, write_table

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

NAME = "probes.parquet"
_SCHEMA = pa.unify_schemas(
    [
        schema(run="text", study="text", lineup="text", probe="text", model="text", condition="text"),
        schema(played_condition="text", pairing="text", wording="text", disposition="text", game="int", round="int"),
        schema(seat="int", others="int", probabilities="floats", expected="float", legal_mass="float"),
        schema(whole_mass="float", text="text", truncated="bool", stated="int", item="text", question="text"),
        schema(correct="int", likeliest="int", p_correct="float", chance="float", engine="text", dtype="text"),
    ]
)


def write_probes(run: RunFolder, rows: list[dict[str, Any]], finished: int) -> None:
    """Write the table, with the run's number of `finished` games and its journal's hash. A fuller table is kept."""
    with suppress(UserError):
        if len(rows) < (before := len(read_probes(run.path)[0])):
            log.warning("%s has %d rows and is kept. Delete it to have only the %d asked for.", NAME, before, len(rows))
            return
    described = _SCHEMA.with_metadata({"finished_games": str(finished), "journal": run.journal.digest()})
    write_table(run.path / NAME, described, [pa.Table.from_pylist(rows, described)])


def read_probes(folder: Path) -> tuple["pd.DataFrame", int, str]:
    """The table without its distributions, and the number of finished games and the journal's hash at its writing."""
    try:
        with (folder / NAME).open("rb") as file:
            table = pq.read_table(file)
        names = [name for name in _SCHEMA.names if name != "probabilities"]
        source = table.schema.metadata
        return table.select(names).to_pandas(), int(source[b"finished_games"]), source.get(b"journal", b"").decode()
    except (OSError, pa.ArrowException, KeyError, TypeError):
        raise UserError(f"{NAME} of {run_name(folder)} cannot be read. Run probe again.") from None
