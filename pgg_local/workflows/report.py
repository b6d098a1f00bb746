"""Write the tables and the report of run folders.

The report's modules are imported on demand: pandas and matplotlib take seconds to load, and a shard needs neither.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgg_local.columns import expected_column
from pgg_local.errors import UserError
from pgg_local.store import derived, manifest
from pgg_local.store.folder import Folder, RunFolder, open_folder, run_name
from pgg_local.store.load import open_together
from pgg_local.store.tables import decision_schema, open_native
from pgg_local.workflows.precision import with_due_games

log = logging.getLogger(__name__)


def write_results(path: Path) -> None:
    """Rebuild the tables and the report of a run, or of a folder of runs, after play. The findings are logged."""
    for finding in refresh_report(path):
        log.info("%s", finding)


def refresh_report(path: Path) -> list[str]:
    """Rebuild a run's table and report, with the options that `report` was last given. Returns the findings."""
    return write_report([path], path, **derived.report_options(path))


def report_on(paths: Sequence[Path], out: Path | None, baseline: Path | None, **options: Any) -> tuple[Path, list[str]]:
    """The page and the findings of a report. By default that on one folder goes in it, any other in ./comparison."""
    if baseline:
        same = [path for path in paths if path.resolve() == baseline.resolve()]
        options["baseline"] = run_name(same[0] if same else baseline)
        paths = paths if same else [baseline, *paths]
    if not paths:
        raise UserError("report needs at least one run folder.")
    out = out or (paths[0] if len(paths) == 1 and not baseline else Path("comparison"))
    return out / "report.html", write_report(paths, out, **options)


def write_report(paths: Sequence[Path], out: Path, **options: Any) -> list[str]:
    """Report on runs in `out`, and return the findings. The tables of the runs that are in `out` are rebuilt first."""
    from pgg_local.reporting import build

    folders = list(map(with_due_games, open_together(paths)))
    build.prepare(out, paths)
    rebuilt = [folder for folder in folders if _gets_new_table(folder, out)]
    try:
        for folder in rebuilt:
            derived.write_decisions(open_folder(folder.path) if len(folders) > 1 else folder)
        return build.build_report(folders, out, **options)
    except derived.JournalBehindTableError:
        for folder in rebuilt:
            derived.refuse_lost_decisions(open_folder(folder.path))
    log.info("More games were played while the report was built, so it is built again.")
    return write_report(paths, out, **options)


def _gets_new_table(folder: Folder, out: Path) -> bool:
    """Whether `out` is the run's own folder, or else holds the run, and its table is missing or out of date."""
    if out.resolve() == folder.path.resolve():
        return True
    if out.resolve() != folder.path.resolve().parent or not isinstance(folder, RunFolder):
        return False
    return not (folder.path / derived.TABLE).exists() or derived.table_is_behind(folder)


def mean_outcomes(path: Path) -> tuple[str, list[list[str]]]:
    """The title and the rows of a table of a run's default outcome in its finished games.

    It has a row for each wording, pairing and model, and a column for each condition. Seats that are told different
    things get a row each. In an exact run each order of the words weighs the same, as it does in the report.
    """
    import pandas as pd

    from pgg_local.analysis.contrasts import many_names
    from pgg_local.analysis.games import GAME, in_order, roles, told_apart
    from pgg_local.reporting import gather, words

    config = manifest.read_played(path).config
    outcome = next(iter(config.game.rules.outcomes.values()))
    columns = [*GAME, "model", "seat", "label", "round", "finished", "probabilities", outcome.name]
    columns += {expected_column(outcome.name)}.intersection(decision_schema(config).names)
    with open_native(path / derived.TABLE) as file:
        frame = pd.read_parquet(file, columns=columns, dtype_backend="pyarrow").query("finished")
    cell = ["wording", "pairing", "model"]
    if told_apart(frame[frame["round"] == 1]).any():
        frame, cell = frame.assign(role=roles(frame).map(words.ordinal)), [*cell, "role"]
    games, names = gather.expected_by_game(frame, outcome, cell).reset_index(), many_names(frame["condition"].unique())
    condition = games["condition"].mask(games["condition"].isin(names), f"{len(names)} other names")
    order = games["game"].astype("int64") % (config.game.rules.word_orders if config.is_exact else 1)
    by_order = games.groupby([*cell, condition, order])["value"].mean()
    means = by_order.groupby([*cell, "condition"]).mean().map("{:.2f}".format).unstack(fill_value="")
    conditions = in_order(means.columns)
    has_means = frame.get(expected_column(outcome.name), frame["probabilities"]).notna().any()
    source = ", from the stored distribution of each decision" if has_means else ""
    return f"Mean {outcome.about}{source}", [
        [*("seat" if name == "role" else name for name in cell), *map(words.condition, conditions)],
        *([*keys, *row] for keys, *row in means[conditions].itertuples()),
    ]
