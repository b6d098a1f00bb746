"""`probes.parquet`: a row for each question that a probe asked, with its answer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.errors import UserError
from pgg_local.store.folder import run_name
from pgg_local.store.tables import schema, write_table

if TYPE_CHECKING:
    import pandas as pd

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


def write_probes(folder: Path, rows: list[dict[str, Any]], finished: int) -> None:
    """`finished` is the run's number of finished games, by which a report knows that it has grown since."""
    described = _SCHEMA.with_metadata({"finished_games": str(finished)})
    write_table(folder / NAME, described, [pa.Table.from_pylist(rows, described)])


def read_probes(folder: Path) -> tuple["pd.DataFrame", int]:
    """The table without its distributions, and the number of games that were finished when it was written."""
    try:
        with (folder / NAME).open("rb") as file:
            table = pq.read_table(file)
        names = [name for name in _SCHEMA.names if name != "probabilities"]
        return table.select(names).to_pandas(), int(table.schema.metadata[b"finished_games"])
    except (OSError, pa.ArrowException, KeyError, TypeError):
        raise UserError(f"{NAME} of {run_name(folder)} cannot be read. Run probe again.") from None
