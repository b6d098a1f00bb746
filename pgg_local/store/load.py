"""The tables of run folders, as DataFrames."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from pgg_local.store.actions import action_batches
from pgg_local.store.derived import TABLE, lost_decisions
from pgg_local.store.folder import RunFolder, open_folders, run_name
from pgg_local.store.tables import read_table, to_frame

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


def load_decisions(paths: Sequence[Path]) -> "pd.DataFrame":
    """The decisions of several folders in one frame, whose `attrs` hold the contrasts that each run chose."""
    folders = open_folders(paths)
    frame = to_frame(pa.concat_tables(map(read_table, folders)))
    for folder in folders:
        if lost := lost_decisions(folder):
            log.warning("the journal of %s lacks %d decisions that its %s holds.", folder.path, lost, TABLE)
        if isinstance(folder, RunFolder) and (pairs := folder.config.contrasts):
            frame.attrs.setdefault("contrasts", {})[run_name(folder.path)] = [list(pair) for pair in pairs]
    return frame


def load_actions(paths: Sequence[Path]) -> "pd.DataFrame":
    """The actions of several folders in one frame."""
    return to_frame(pa.concat_tables(batch for folder in open_folders(paths) for batch in action_batches(folder)))
