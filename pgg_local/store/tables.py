"""The table of decisions. It is always derived afresh from the journal, so it is never stale."""

import logging
import os
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Scripts
from pgg_local.store import files, manifest
from pgg_local.store.columns import DECISIONS, lineup, seat_models
from pgg_local.store.journal import Journal
from pgg_local.store.manifest import Imported, Manifest

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_BATCH_ROWS = 20_000


def run_name(folder: Path) -> str:
    return os.fsencode(Path(os.path.normpath(folder.absolute())).name).decode("utf-8", "replace")


def _rows(scripts: Scripts, models: Sequence[str], journal: Journal, key: GameKey) -> Iterator[tuple[Any, ...]]:
    """In the order of the columns after `RUN_COLUMNS`."""
    labels = [scripts.of(key.cell, seat).label for seat in range(len(models))]
    totals = [Fraction(0)] * len(models)
    for round, moves in enumerate(journal.rounds(key), 1):
        pool = sum(move.contribution for move in moves)
        for seat, move in enumerate(moves):
            gain = scripts.rules.gain(move.contribution, pool)
            totals[seat] += gain
            yield (
                *(key.condition, labels[seat], key.pairing, key.wording, key.game, round, seat),
                *(models[seat], key.pairing[seat], move.contribution, pool, float(gain), float(totals[seat])),
                *(move.probabilities, move.legal_mass, move.reasoning, move.truncated, False),
            )


def _played(folder: Path, run: Manifest) -> Iterator[pa.Table]:
    config, game, scripts = run.config, run.config.game, Scripts(run.config)
    journal = Journal(folder, run.fingerprint)
    for message in journal.damage[:3]:
        log.warning("%s: %s, and is left out.", folder, message)
    if unplanned := next((key for key in journal if key.game >= run.cells.get(key.cell, 0)), None):
        raise UserError(f"the journal of {folder} holds {unplanned}, which run.json does not plan. Restore run.json.")
    models = seat_models(config)
    constants = (
        *(run_name(folder), config.study, lineup(models), config.temperature),
        *(game.multiplier, game.endowment, game.rounds, game.players, config.seed, config.decoding),
    )

    def batch(rows: list[tuple[Any, ...]]) -> pa.Table:
        columns = [[value] * len(rows) for value in constants] + list(zip(*rows, strict=True))
        return pa.table(dict(zip(DECISIONS.names, columns, strict=True)), schema=DECISIONS)

    rows: list[tuple[Any, ...]] = []
    for cell in sorted(run.cells):
        for key in design.games({cell: run.cells[cell]}):
            rows += _rows(scripts, models, journal, key)
            if len(rows) >= _BATCH_ROWS:
                yield batch(rows)
                rows = []
    yield batch(rows) if rows else DECISIONS.empty_table()


def _imported(folder: Path) -> Iterator[pa.Table]:
    path = folder / "imported.parquet"
    try:
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches():
                names = pa.repeat(run_name(folder), len(batch))
                yield pa.Table.from_batches([batch.set_column(0, "run", names)]).cast(DECISIONS)
    except (FileNotFoundError, pa.ArrowInvalid):
        raise UserError(f"{path} is missing or damaged. Run import-paper again.") from None


def batches(folder: Path) -> Iterator[pa.Table]:
    run = manifest.read(folder)
    return _imported(folder) if isinstance(run, Imported) else _played(folder, run)


def read_table(folder: Path) -> pa.Table:
    return pa.concat_tables(batches(folder))


def write_decisions(folder: Path) -> None:
    with (
        files.replacing(folder / "decisions.parquet") as draft,
        draft.open("wb") as file,
        pq.ParquetWriter(file, DECISIONS, compression="zstd") as writer,
    ):
        for batch in batches(folder):
            writer.write_table(batch)


def load_decisions(folders: Sequence[Path]) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and a shard does not need it.

    if not folders:
        raise UserError("no run folder was given. Give one or more.")
    names = [run_name(folder) for folder in folders]
    if len(set(names)) < len(names):
        raise UserError(
            f"two of the folders are called {max(names, key=names.count)}, which would give duplicate rows. "
            "Give each run once, and rename one if they differ."
        )
    table = pa.concat_tables([read_table(folder) for folder in folders])
    frame: pd.DataFrame = table.to_pandas()
    if table["seed"].null_count:  # An import has no seed, and a float would round those of the other runs.
        frame["seed"] = table["seed"].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    runs = zip(names, map(manifest.read, folders), strict=True)
    contrasts = {name: run.config.contrasts for name, run in runs if isinstance(run, Manifest) and run.config.contrasts}
    if contrasts:
        frame.attrs["contrasts"] = {name: [list(pair) for pair in pairs] for name, pairs in contrasts.items()}
    return frame
