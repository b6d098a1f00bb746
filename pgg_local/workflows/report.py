"""Write the tables and the report of run folders.

The report's modules are imported on demand: pandas and matplotlib take seconds to load, and a shard needs neither.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgg_local.store.folder import open_folder, open_folders
from pgg_local.store.tables import write_decisions

log = logging.getLogger(__name__)


def write_results(path: Path) -> None:
    """Write a run's table and then its report, and log the findings."""
    from pgg_local.report.build import build_report

    write_decisions(folder := open_folder(path))
    for finding in build_report([folder], path):
        log.info("%s", finding)


def write_report(paths: Sequence[Path], out: Path, **options: Any) -> list[str]:
    """Report on runs in `out`, and return the findings. In a run's own folder, its table is rebuilt too."""
    from pgg_local.report.build import build_report

    folders = open_folders(paths)
    findings = build_report(folders, out, **options)
    if out.resolve() == paths[0].resolve():
        write_decisions(folders[0])
    return findings


def mean_contributions(path: Path) -> list[list[str]]:
    """A table of a run's finished games: a row for each wording, pairing and model, and a column for each condition."""
    import pandas as pd

    from pgg_local.analysis.games import in_order

    cell = ["wording", "pairing", "model"]
    with (path / "decisions.parquet").open("rb") as file:
        frame = pd.read_parquet(file, columns=[*cell, "condition", "game", "round", "rounds", "contribution"])
    finished = frame[frame.groupby([*cell, "condition", "game"])["round"].transform("max") == frame["rounds"]]
    means = finished.groupby([*cell, "condition"])["contribution"].mean().map("{:.2f}".format).unstack(fill_value="")
    table = means[in_order(means.columns)].reset_index()
    return [list(table.columns), *table.to_numpy().tolist()]
