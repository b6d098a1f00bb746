"""`probes.parquet`: a row for each question that a probe asked, with its answer.

In a folder of people's games it holds predictions: what models would have done in their seats. Each model then has a
file of its own under probes/, so that several may be asked at once, and `probes.parquet` joins them.
"""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pgg_local.columns import ASK, CURVE, FORMAT, REWRITTEN, SWAP
from pgg_local.config.game import FileGameSettings
from pgg_local.errors import UserError
from pgg_local.store.folder import ImportedFolder, RunFolder, run_name
from pgg_local.store.tables import read_parquet, schema, write_table

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

NAME = "probes.parquet"
_LISTS = ("probabilities", "options")
_UNREADABLE = (OSError, pa.ArrowException, KeyError, TypeError, AttributeError, ValueError)
_PROBES = pa.unify_schemas(
    [
        schema(run="text", study="text", lineup="text", probe="text", model="text", condition="text"),
        schema(played_condition="text", pairing="text", wording="text", disposition="text", game="int", round="int"),
        schema(seat="int", others="int", probabilities="floats", expected="float", legal_mass="float"),
        schema(whole_mass="float", text="text", truncated="bool", stated="int", item="text", question="text"),
        schema(correct="int", likeliest="int", p_correct="float", chance="float", engine="text", dtype="text"),
    ]
)
# In any other game than the paper's, `expected` and `stated` are in the terms of a `measure`, whose range is `width`.
_PROBES_OF_GAME_FILES = pa.unify_schemas(
    [
        _PROBES.set(_PROBES.get_field_index("stated"), pa.field("stated", pa.float64())),
        schema(stage="text", field="text", target="int", options="texts", measure="text", width="float"),
    ]
)
# The columns that a table has only if some of its probes do. A question's name is in `item`, and its variables are JSON
# in `given`. `lowest` is its measure's least value, `exact` says that nothing was sampled before it, and `role` is set
# where seats are asked apart.
_OF_SOME_PROBES = pa.unify_schemas(
    [
        schema(target="int", options="texts", measure="text", width="float", lowest="float"),
        schema(stage="text", target_has_own_name="bool", given="text", after="int", word_order="int", role="int"),
        schema(exact="bool"),
    ]
)
_PREDICTIONS = pa.unify_schemas(
    [
        schema(predictor="text", model="text", study="text", condition="text", game="int", round="int", seat="int"),
        schema(stage="text", target="int", target_has_own_name="bool", contribution="int", target_contribution="int"),
        schema(value="int", probabilities="floats", expected="float", legal_mass="float", thinking="text"),
        schema(forced_close="bool", engine="text", dtype="text"),
    ]
)


def _is_fuller(name: str | Path, stored: int, asked: int) -> bool:
    """Whether stored rows are more than those that would replace them. They are then kept, with a warning."""
    if stored > asked:
        log.warning("%s has %d rows and is kept. Delete the file to have only the %d asked for.", name, stored, asked)
    return stored > asked


def part_of(row: Mapping[str, Any]) -> str:
    """What a row is replaced with as a whole: a built-in probe, or one of the user's questions."""
    return f"{ASK} {row['item']}" if row["probe"] == ASK else str(row["probe"])


def write_probes(run: RunFolder, rows: list[dict[str, Any]]) -> None:
    """Put `rows` in place of the same probes' earlier ones, unless those of a built-in probe are more.

    Each probe keeps the run's number of finished games and its journal's hash, from when its rows were written.
    """
    try:
        stored = read_parquet(run.path / NAME)
        stored_parts = list(map(part_of, stored.select(["probe", "item"]).to_pylist()))
        sources = dict.fromkeys(stored_parts, _source(stored))
        sources |= json.loads(stored.schema.metadata.get(b"sources", "{}"))
    except _UNREADABLE:
        stored_parts, sources = [], {}
    replaced = {
        part
        for part, count in Counter(map(part_of, rows)).items()
        if part.startswith(ASK) or not _is_fuller(f"{part} in {NAME}", stored_parts.count(part), count)
    }
    if not replaced:
        return
    rows = [row for row in rows if part_of(row) in replaced]
    asked = set().union(*(row for row in rows if row["probe"] not in (SWAP, REWRITTEN, CURVE, FORMAT)))
    usual = _PROBES_OF_GAME_FILES if isinstance(run.config.game, FileGameSettings) else _PROBES
    columns = pa.unify_schemas([usual, pa.schema(field for field in _OF_SOME_PROBES if field.name in asked)])
    table = pa.Table.from_pylist(rows, columns)
    if not replaced.issuperset(stored_parts):
        kept = stored.filter([part not in replaced for part in stored_parts])
        table = pa.concat_tables([kept, table], promote_options="permissive")
    now = sum(map(run.is_finished, run.journal)), run.journal.digest()
    sources |= dict.fromkeys(sorted(replaced), now)
    # The table as a whole is as old as any of its probes.
    games, journal = next((source for source in sources.values() if tuple(source) != now), now)
    metadata = {"finished_games": str(games), "journal": journal, "sources": json.dumps(sources)}
    write_table(run.path / NAME, table.schema.with_metadata(metadata), [table])


def _source(table: pa.Table) -> tuple[int, str]:
    return int(table.schema.metadata[b"finished_games"]), table.schema.metadata.get(b"journal", b"").decode()


def read_probes(folder: Path) -> tuple["pd.DataFrame", int, str]:
    """The table without its distributions, and the number of finished games and the journal's hash at its writing."""
    try:
        table = read_parquet(folder / NAME)
        names = [name for name in dict.fromkeys([*_PROBES.names, *table.column_names]) if name not in _LISTS]
        return table.select(names).to_pandas(), *_source(table)
    except _UNREADABLE:
        raise UserError(f"{NAME} of {run_name(folder)} cannot be read. Run probe again.") from None


def prediction_files(folder: ImportedFolder) -> list[Path]:
    return sorted((folder.path / "probes").glob("[!.]*.parquet"))


def write_predictions(
    folder: ImportedFolder, predictor: str, rows: list[dict[str, Any]], settings: Mapping[str, Any]
) -> None:
    """Write the rows of the model and settings that `predictor` stands for. A fuller table of theirs is kept."""
    path = folder.path / "probes" / f"{predictor}.parquet"
    stored = 0
    parts = []
    with suppress(UserError):
        stored = len(read_predictions(folder, path)[0])
    if not _is_fuller(path, stored, len(rows)):
        described = _PREDICTIONS.with_metadata({"settings": json.dumps(settings), "games": folder.source["sha256"]})
        table = pa.Table.from_pylist([row | {"predictor": predictor} for row in rows], described)
        write_table(path, described, [table])
    for file in prediction_files(folder):
        with suppress(UserError):  # The report names it.
            parts.append(read_predictions(folder, file)[0])
    write_table(folder.path / NAME, _PREDICTIONS, parts)


def read_predictions(folder: ImportedFolder, path: Path) -> tuple[pa.Table, dict[str, Any]]:
    """One model's rows, and the settings under which it was asked."""
    try:
        table = read_parquet(path).select(_PREDICTIONS.names)
        games, settings = table.schema.metadata[b"games"].decode(), json.loads(table.schema.metadata[b"settings"])
    except _UNREADABLE:
        raise UserError(f"{path} cannot be read. Run probe again.") from None
    if games != folder.source["sha256"]:
        raise UserError(f"{path} was made from other games. Take it out, and run probe again.")
    return table, settings
