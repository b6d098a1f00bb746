"""`probes.parquet`: a row for each question, with its answer."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.store.columns import lineup, seat_models
from pgg_local.store.results import Answer, write_table
from pgg_local.store.tables import run_name
from pgg_local.workflows.probe.question import FORMAT, Question

NAME = "probes.parquet"
_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("run", "study", "lineup", "probe", "model", "condition")),
        *((name, pa.string()) for name in ("played_condition", "pairing", "wording", "disposition")),
        *((name, pa.int64()) for name in ("game", "round", "seat", "others")),
        ("probabilities", pa.list_(pa.float64())),
        *((name, pa.float64()) for name in ("expected", "legal_mass", "whole_mass")),
        ("text", pa.string()),
        ("truncated", pa.bool_()),
        ("stated", pa.int64()),
        *((name, pa.string()) for name in ("item", "question")),
        *((name, pa.int64()) for name in ("correct", "likeliest")),
        *((name, pa.float64()) for name in ("p_correct", "chance")),
        *((name, pa.string()) for name in ("engine", "dtype")),
    ]
)
_STATED = re.compile(r'"contribution"\s*:\s*([^\s,}]*)\s*[,}]')


def stated(reply: str, values: range) -> int | None:
    """The contribution in a free reply, if it gives a legal one in the JSON that was asked for."""
    found = _STATED.search(reply)
    return int(found[1]) if found and found[1] in map(str, values) else None


def _row(question: Question, answer: Answer) -> dict[str, Any]:
    chances = dict(zip(question.values, answer["probabilities"], strict=True))
    row = question.row | answer | {"expected": sum(value * chance for value, chance in chances.items())}
    if row["probe"] == FORMAT:
        row["stated"] = stated(answer["text"], question.values)
    if "correct" in row:
        likeliest = max(chances, key=chances.__getitem__)
        row |= {"p_correct": chances[row["correct"]], "chance": 1 / len(chances), "likeliest": likeliest}
    return row


def write_probes(folder: Path, config: Config, answered: Iterable[tuple[Question, Answer]], finished: int) -> None:
    """`finished` is the run's number of finished games, by which a report knows that it has grown since."""
    run = {"run": run_name(folder), "study": config.study, "lineup": lineup(seat_models(config))}
    table = pa.Table.from_pylist([run | _row(*each) for each in answered], _SCHEMA)
    write_table(folder / NAME, table.replace_schema_metadata({"finished_games": str(finished)}))


def read_probes(folder: Path) -> tuple[pd.DataFrame, int]:
    """The table without its distributions, and the number of games that were finished when it was written."""
    try:
        with (folder / NAME).open("rb") as file:
            table = pq.read_table(file)
        names = [name for name in _SCHEMA.names if name != "probabilities"]
        return table.select(names).to_pandas(), int(table.schema.metadata[b"finished_games"])
    except (OSError, pa.ArrowException, KeyError, TypeError):
        raise UserError(f"{NAME} of {run_name(folder)} cannot be read. Run probe again.") from None
