"""The iterated public goods game, played by open-weight language models.

`run`, `load` and `effects` are the whole Python interface. Every submodule is internal and may change.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pgg_local.errors import UserError as _UserError
from pgg_local.version import __version__ as __version__

if TYPE_CHECKING:
    from collections.abc import Sequence

    import pandas as pd

__all__ = ["effects", "load", "run"]

# The imports below are inside the functions so that `--help` answers at once.


def run(overrides: Sequence[str] | str = ()) -> Path:
    """Play or resume the experiment that `overrides` describe, as on the command line, and return its folder.

    Bad input raises `ValueError`; a fault during play raises `RuntimeError`.
    """
    import shlex

    from pgg_local.config.compose import compose_jobs
    from pgg_local.terminal import show_messages
    from pgg_local.workflows.run import run_sweep

    given = shlex.split(overrides) if isinstance(overrides, str) else overrides
    words = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(word, str) for word in words):
        raise _UserError(f"run takes a list of keys, as in ['study=3', 'games=5'], not {overrides!r:.80}.")
    show_messages()
    (played,) = run_sweep(compose_jobs(words))
    return played.folder


def load(*dirs: str | os.PathLike[str]) -> pd.DataFrame:
    """The decisions of one or more run folders, a row per seat and round."""
    from pgg_local.config.files import user_path
    from pgg_local.store.load import load_decisions

    for folder in dirs:
        if not isinstance(folder, str | os.PathLike):
            raise _UserError(f"load takes paths, as in load(a, b) or load(*folders), not {folder!r:.80}.")
    return load_decisions([user_path(os.fsdecode(folder)) for folder in dirs])


def effects(
    frame: pd.DataFrame,
    outcome: str = "contribution",
    contrasts: Sequence[Sequence[str]] | None = None,
    estimator: str | None = None,
) -> pd.DataFrame:
    """A row per contrast between conditions, with the game as the unit.

    `outcome` is `contribution` (the mean over a game), `first_round` or `final_points`.
    `contrasts` lists (condition, baseline) pairs, and defaults to those of the run.
    `estimator` is `adjusted` or `plain`, and defaults to the run's too.
    """
    from pgg_local.analysis.effects import effects as compute

    return compute(frame, outcome, contrasts, estimator)
