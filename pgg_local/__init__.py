"""The iterated public goods game, played by open-weight language models.

`run`, `sweep`, `report`, `load` and `effects` are the whole Python interface. Every submodule is internal and may
change. Bad input raises `ValueError`, and a fault during play raises `RuntimeError`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgg_local.errors import UserError as _UserError
from pgg_local.version import __version__ as __version__

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["effects", "load", "report", "run", "sweep"]

# The imports below are inside the functions so that `--help` answers at once.


def run(overrides: Sequence[str] | str | Mapping[str, Any] = ()) -> Path:
    """Play or resume an experiment, and return its folder. Give keys as on the command line, or as a dict.

    A study of several games gives the folder that holds their runs and their one report.
    """
    (folder,) = _play(overrides, multirun=False)
    return folder


def sweep(overrides: Sequence[str] | str | Mapping[str, Any] = ()) -> list[Path]:
    """Play every run of a sweep, as `-m` does, and return their folders in the sweep's order.

    In a dict, a list gives the values to sweep over. For a key that is itself a list, give a list of lists.
    """
    return _play(overrides, multirun=True)


def report(
    *dirs: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    smallest_effect: float | None = None,
    estimator: str | None = None,
    keywords: Sequence[str] | None = None,
    drop_failed: bool = False,
    drop_all_zero: bool = False,
    trend: str | None = None,
) -> Path:
    """Write the report on one or more run folders, and return the page's path. The options are `report`'s flags."""
    from pgg_local.terminal import showing_messages
    from pgg_local.workflows.report import report_on

    out_path, baseline_path = (None if path is None else _paths("report", [path])[0] for path in (out, baseline))
    with showing_messages():
        page, _ = report_on(
            _paths("report", dirs),
            out_path,
            baseline_path,
            drop_failed=drop_failed,
            drop_all_zero=drop_all_zero,
            smallest_effect=smallest_effect,
            estimator=estimator,
            trend=trend,
            keywords=[keywords] if isinstance(keywords, str) else keywords and list(keywords),
        )
    return page.absolute()


def load(*dirs: str | os.PathLike[str], table: str = "decisions") -> pd.DataFrame:
    """A table of one or more run folders: `decisions`, `actions`, `effects`, `probes` or `judgements`."""
    from pgg_local.store.load import load_table

    return load_table(_paths("load", dirs), table)


def effects(
    frame: pd.DataFrame,
    outcome: str | None = None,
    contrasts: Sequence[Sequence[str]] | None = None,
    estimator: str | None = None,
) -> pd.DataFrame:
    """A row per contrast between conditions, with the game as the unit.

    `outcome` is one of the game's outcomes, and defaults to its first: in the public goods game `contribution`, then
    `punishment_sent` or `reward_sent`. Every game also has `first_round`, of its first outcome, and `final_points`.
    `contrasts` lists (condition, baseline) pairs, and defaults to those of the run.
    `estimator` is `adjusted` or `plain`, and defaults to the run's too.
    """
    from pgg_local.analysis.effects import effects as compute

    return compute(frame, outcome, contrasts, estimator)


def _play(keys: Sequence[str] | str | Mapping[str, Any], multirun: bool) -> list[Path]:
    from pgg_local.config import compose, overrides
    from pgg_local.terminal import showing_messages
    from pgg_local.workflows.run import run_sweep

    with showing_messages():
        jobs = compose.compose_sweep(overrides.from_python(keys, multirun), None, multirun)
        return [plan.report_folder for plan in sorted(run_sweep(jobs), key=lambda plan: plan.number)]


def _paths(name: str, dirs: Sequence[Any]) -> list[Path]:
    from pgg_local.config.files import user_path

    for path in dirs:
        if not isinstance(path, str | os.PathLike):
            raise _UserError(f"{name} takes paths, as in {name}(a, b) or {name}(*folders), not {path!r:.80}.")
    return [user_path(os.fsdecode(path)) for path in dirs]
