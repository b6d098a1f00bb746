"""The table of decisions, which is derived from the journal, and how tables are written."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.columns import RUN_COLUMNS, lineup
from pgg_local.config.identity import seat_names
from pgg_local.errors import UserError
from pgg_local.game.stages import Contribute, Punish, Reward
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game, Round
from pgg_local.store import files
from pgg_local.store.folder import Folder, ImportedFolder, RunFolder, run_name

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

IMPORTED = "imported.parquet"
_BATCH_ROWS = 20_000
_TYPES = {"text": pa.string(), "int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}
_TYPES["floats"] = pa.list_(pa.float64())


def schema(**columns: str) -> pa.Schema:
    """A table's schema, from the name of each column's type."""
    return pa.schema((name, _TYPES[kind]) for name, kind in columns.items())


DECISIONS = pa.unify_schemas(
    [
        schema(run="text", study="text", lineup="text", temperature="float", multiplier="float", endowment="int"),
        schema(rounds="int", players="int", seed="int", decoding="text"),
        schema(condition="text", label="text", pairing="text", wording="text", game="int", round="int", seat="int"),
        schema(model="text", disposition="text", contribution="int", pool="int", gain="float", total="float"),
        schema(probabilities="floats", legal_mass="float", reasoning="text", truncated="bool", failed="bool"),
        schema(finished="bool", scripted="bool", length="int", thinking="text", forced_close="bool"),
        schema(punishment_sent="int", punishment_received="int", reward_sent="int", reward_received="int"),
        schema(variations="text", contrasts="text", smallest_effect="float", estimator="text", city="text"),
    ]
)
# What the columns that format 1 lacks hold for imported games, where they are not empty.
_OF_IMPORTS = {"finished": True, "scripted": False, "forced_close": False, "estimator": "plain"}
FORMAT_1_COLUMNS = DECISIONS.names[: DECISIONS.names.index("finished")]


def _rows(run: RunFolder, key: GameKey, models: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """A game's rows, with the columns after `RUN_COLUMNS`."""
    (condition, pairing, wording, number), rounds = key, run.journal.rounds(key)
    game = Game.after(run.prompts, key, rounds)
    scripted = [model.scripted for model in run.config.seats]
    labels = [conversation.prompts.recorded_label for conversation in game.conversations]
    for index, played in enumerate(rounds):
        for seat, decision in enumerate(played[Contribute.name]):
            outcome, (choice,) = game.outcomes[seat][index], decision.choices
            yield (
                *(condition, labels[seat], pairing, wording, number, index + 1, seat),
                *(models[seat], pairing[seat], choice.value, outcome.pool, float(outcome.gain), float(outcome.total)),
                *(choice.probabilities, choice.legal_mass, decision.reasoning, decision.truncated, False),
                *(game.finished, scripted[seat], game.length, decision.thinking, decision.forced_close),
                *sanctions(played, Punish.name, seat, outcome.punishment_received),
                *sanctions(played, Reward.name, seat, outcome.reward_received),
            )


def sanctions(played: Round, stage: str, seat: int, received: int) -> tuple[int | None, int | None]:
    """The points that a seat sent and received in a stage, if the game has it."""
    return (sum(choice.value for choice in played[stage][seat].choices), received) if stage in played else (None, None)


def run_columns(run: RunFolder) -> dict[str, Any]:
    """The value of each of `RUN_COLUMNS`."""
    config, game = run.config, run.config.game
    values = (run_name(run.path), config.study, lineup(seat_names(config)), config.temperature, game.multiplier)
    return dict(
        zip(
            RUN_COLUMNS, (*values, game.endowment, game.rounds, game.players, config.seed, config.decoding), strict=True
        )
    )


def _played(run: RunFolder, games: Iterable[GameKey]) -> Iterator[pa.Table]:
    config, game, models = run.config, run.config.game, seat_names(run.config)
    for message in run.journal.damage[:3]:
        log.warning("%s: %s, and is left out.", run.path, message)
    if unplanned := next((key for key in run.journal if not run.is_planned(key)), None):
        raise UserError(f"the journal of {run.path} holds {unplanned}, which run.json does not plan. Restore run.json.")
    constants = run_columns(run).values()
    contrasts = json.dumps(config.contrasts, ensure_ascii=False) if config.contrasts else None
    settings = (
        json.dumps(game.variations) if game.variations else None,
        contrasts,
        config.smallest_effect,
        config.estimator or "adjusted",
        None,  # Only people have a city.
    )

    def batch(rows: list[tuple[Any, ...]]) -> pa.Table:
        before, after = ([[value] * len(rows) for value in values] for values in (constants, settings))
        columns = [*before, *zip(*rows, strict=True), *after]
        return pa.table(dict(zip(DECISIONS.names, columns, strict=True)), schema=DECISIONS)

    rows: list[tuple[Any, ...]] = []
    for key in sorted(games):
        rows += _rows(run, key, models)
        if len(rows) >= _BATCH_ROWS:
            yield batch(rows)
            rows = []
    yield batch(rows) if rows else DECISIONS.empty_table()


def imported_batches(folder: ImportedFolder, name: str, schema: pa.Schema) -> Iterator[pa.Table]:
    """A table that an import wrote, under the name that its folder has now."""
    path = folder.path / name
    try:
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches():
                table = pa.Table.from_batches(
                    [batch.set_column(0, "run", pa.repeat(run_name(folder.path), len(batch)))]
                )
                yield (table if folder.of_humans else _completed(table)).select(schema.names).cast(schema)
    except (FileNotFoundError, KeyError, ValueError):
        command = "import-humans" if folder.of_humans else "import-paper"
        raise UserError(f"{path} is missing or damaged. Run {command} again.") from None


def _completed(table: pa.Table) -> pa.Table:
    """The paper's games, with the columns that format 1 lacks."""
    table = table.select(FORMAT_1_COLUMNS)
    for name in DECISIONS.names[len(FORMAT_1_COLUMNS) :]:
        column = table["rounds"] if name == "length" else pa.repeat(_OF_IMPORTS.get(name), len(table))
        table = table.append_column(name, column)
    return table


def batches(folder: Folder) -> Iterator[pa.Table]:
    """The decisions of a folder, a part at a time."""
    if isinstance(folder, RunFolder):
        return _played(folder, folder.journal)
    return imported_batches(folder, IMPORTED, DECISIONS)


def read_table(folder: Folder) -> pa.Table:
    return pa.concat_tables(batches(folder))


def read_games(run: RunFolder, games: Iterable[GameKey]) -> pa.Table:
    return pa.concat_tables(_played(run, games))


def write_table(path: Path, schema: pa.Schema, parts: Iterable[pa.Table]) -> None:
    """Write a Parquet file, which appears whole or not at all."""
    with (
        files.replacing(path) as draft,
        draft.open("wb") as file,
        pq.ParquetWriter(file, schema, compression="zstd") as writer,
    ):
        for part in parts:
            writer.write_table(part)


def to_frame(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and a shard does not need it.

    frame: pd.DataFrame = table.to_pandas()
    if table["seed"].null_count:  # An import has no seed, and a float would round those of the other runs.
        frame["seed"] = table["seed"].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return frame
