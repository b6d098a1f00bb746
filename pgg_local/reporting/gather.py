"""Read run folders, and summarise them once for all sections of a report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from pgg_local.analysis.distributions import ADJUSTED, PLAIN, Distributions
from pgg_local.analysis.effects import unit_effects
from pgg_local.analysis.games import OUTCOMES, SANCTIONS, game_ids, groups, per_seat, per_unit
from pgg_local.analysis.keywords import KEYWORDS
from pgg_local.analysis.verdicts import check_smallest_effect
from pgg_local.columns import RUN_COLUMNS
from pgg_local.reporting.data import Experiment, Report, ReportedRun
from pgg_local.store.folder import Folder, RunFolder, run_name
from pgg_local.store.tables import DECISIONS, batches

#: The flags that a game can have, in the words that follow "games".
FAILED, ALL_ZERO = "that hold a failed reply", "in which nobody ever contributes"

_LONG = ["probabilities", "reasoning", "thinking"]


def gather(
    folders: Sequence[Folder],
    drop_failed: bool = False,
    smallest_effect: float | None = None,
    keywords: Sequence[str] | None = None,
    *,
    drop_all_zero: bool = False,
    estimator: str | None = None,
    baseline: str | None = None,
) -> Report:
    check_smallest_effect(smallest_effect)
    report = Report([], [], keywords or KEYWORDS, estimator, baseline)
    for folder in folders:
        frame, dropped = _decisions(folder), {}
        for flag in [flag for flag, drop in ((FAILED, drop_failed), (ALL_ZERO, drop_all_zero)) if drop]:
            if (marked := _flagged(frame, flag)[game_ids(frame)]).any():
                frame, dropped[flag] = frame[~marked], _count(frame[marked])
        own = folder.config.smallest_effect if isinstance(folder, RunFolder) else None
        report.runs.append(run := ReportedRun(folder, smallest_effect or own, dropped))
        # The adjusted estimator needs games that were not chosen by how they went.
        report.experiments.extend(_experiments(run, frame, PLAIN if dropped else estimator))
    return report


def _flagged(frame: pd.DataFrame, flag: str) -> NDArray[np.bool_]:
    """For each game, by its number in `game_ids`, whether it has the flag."""
    ids = game_ids(frame)

    def has(marked: pd.Series) -> NDArray[np.bool_]:
        return np.bincount(ids, marked.to_numpy(dtype=bool, na_value=False)) > 0

    return has(frame["failed"]) if flag == FAILED else has(frame["finished"]) & ~has(frame["contribution"] > 0)


def _count(decisions: pd.DataFrame) -> int:
    return len(np.unique(game_ids(decisions)))


def _experiments(run: ReportedRun, frame: pd.DataFrame, estimator: str | None) -> list[Experiment]:
    pairs = run.played.config.contrasts if run.played else None
    contrasts, seats = {run_name(run.folder.path): pairs} if pairs else {}, per_seat(frame)
    units, stored = per_unit(seats), Distributions(frame, estimator)
    outcomes = [name for name in (*OUTCOMES, *SANCTIONS) if name in units]
    tables = {outcome: unit_effects(units, outcome, contrasts, stored) for outcome in outcomes}
    first_round, without = tables["first_round"], {}
    if run.played and not stored.is_asked(run.name):
        first_round = unit_effects(units, "first_round", contrasts, Distributions(frame, ADJUSTED))
    if not (run.played or run.of_people):  # Only in the paper's logs can a 0 stand for a failure.
        for flag in (FAILED, ALL_ZERO):
            if (marked := _flagged(frame, flag)[game_ids(seats)]).any():
                without[flag] = (seats[marked], unit_effects(per_unit(seats[~marked]), "contribution", contrasts))
    if not seats["finished"].all():
        frame = frame[frame["finished"].to_numpy(dtype=bool)]
    return [
        Experiment(
            *(run, keys, _part(frame, keys), own),
            {outcome: _part(table, keys) for outcome, table in tables.items()},
            _part(first_round, keys),
            {flag: (_count(_part(games, keys)), _part(table, keys)) for flag, (games, table) in without.items()},
        )
        for keys, own in groups(seats, RUN_COLUMNS)
    ]


def _decisions(folder: Folder) -> pd.DataFrame:
    """The table with repeated text as categories, encoded a batch at a time, which takes a fraction of the memory."""
    repeated = [field.name for field in DECISIONS if field.type == pa.string() and field.name not in _LONG]
    chunks: dict[str, list[pa.Array]] = {name: [] for name in DECISIONS.names}
    for batch in batches(folder):
        for name, own in chunks.items():
            column = batch[name].combine_chunks()
            own.append(column.dictionary_encode() if name in repeated else column)
    columns = {}
    for name in DECISIONS.names:
        column = pa.chunked_array(chunks.pop(name))
        if name in _LONG:
            columns[name] = pd.Series(pd.arrays.ArrowExtensionArray(column))
        elif name in repeated:
            values = column.to_pandas()
            columns[name] = values.cat.reorder_categories(sorted(values.cat.categories))
        else:
            nullable = {pa.bool_(): pd.BooleanDtype()} | ({pa.int64(): pd.Int64Dtype()} if name == "seed" else {})
            columns[name] = column.to_pandas(types_mapper=nullable.get)
        pa.default_memory_pool().release_unused()
    return pd.DataFrame(columns, copy=False)


def _part(frame: pd.DataFrame, keys: dict[str, Any]) -> pd.DataFrame:
    """One experiment's rows. They usually lie together, and a slice copies nothing."""
    rows = np.flatnonzero((frame["study"] == keys["study"]) & (frame["lineup"] == keys["lineup"]))
    together = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return frame.iloc[rows[0] : rows[-1] + 1] if together else frame.iloc[rows]
