"""The tables of run folders, as DataFrames."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from pgg_local.columns import lineup
from pgg_local.config.game import PUBLIC_GOODS
from pgg_local.config.identity import seat_names, with_adapters_named_apart
from pgg_local.errors import UserError, first_line, suggest
from pgg_local.store import derived, manifest, tables
from pgg_local.store.folder import Folder, RunFolder, open_folders

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
# The tables that are read from a file, with the command that writes each.
_COMMANDS = {"effects": "report", "probes": "probe", "judgements": "judge"}
_TEXTS_OF_EFFECTS = ("run", "study", "lineup", "wording", "pairing", "model", "seat", "condition", "baseline")


def runs_in(path: Path) -> list[Path]:
    """The run folders directly inside `path`, as `each_game` leaves them. Any other path stands for itself."""
    if manifest.exists(path):
        return [path]
    return sorted(filter(manifest.exists, path.glob("*/"))) or [path]


def open_together(paths: Sequence[Path]) -> list[Folder]:
    """Folders that are to share a table. Different adapters of one name, such as checkpoint-4, get a name each."""
    folders = open_folders([run for path in paths for run in runs_in(path)])
    played = [folder for folder in folders if isinstance(folder, RunFolder)]
    configs = with_adapters_named_apart([run.config for run in played])
    renamed = {run.path: replace(run, config=config) for run, config in zip(played, configs, strict=True)}
    return [renamed.get(folder.path, folder) for folder in folders]


def with_model_names(table: "pd.DataFrame", folder: Folder) -> "pd.DataFrame":
    """A table from one of the folder's files, with the names that `open_together` gave its models."""
    if not (isinstance(folder, RunFolder) and folder.stored):
        return table
    stored, shown = seat_names(folder.stored.config), seat_names(folder.config)
    return table.replace({"model": dict(zip(stored, shown, strict=True)), "lineup": {lineup(stored): lineup(shown)}})


def load_decisions(paths: Sequence[Path]) -> "pd.DataFrame":
    """The decisions of several folders in one frame, whose `attrs` hold the contrasts that each run chose."""
    folders = open_together(paths)
    frame = _joined(folder.decisions() for folder in folders)
    for notice in filter(None, map(derived.loss_notice, folders)):
        log.warning("%s", notice)
    for folder in folders:
        if folder.contrasts:
            frame.attrs.setdefault("contrasts", {})[folder.name] = list(map(list, folder.contrasts))
    return frame


def _joined(parts: Iterable[pa.Table]) -> "pd.DataFrame":
    """The rows of several runs. Where some are of a game file, all get its columns, and the name of their game."""
    return tables.to_frame(pa.concat_tables(parts, promote_options="permissive")).fillna({"game_name": PUBLIC_GOODS})


def load_table(paths: Sequence[Path], table: str) -> "pd.DataFrame":
    """A table by its name. The decisions and the actions come from the journal, and any other from its file."""
    import pandas as pd

    if table == "decisions":
        return load_decisions(paths)
    if table == "actions":
        return _joined(folder.actions() for folder in open_together(paths))
    if table not in _COMMANDS:
        raise UserError(f"There is no table {table!r}. {suggest(str(table), ['decisions', 'actions', *_COMMANDS])}")
    return pd.concat([_from_file(folder, table) for folder in open_together(paths)], ignore_index=True)


def _from_file(folder: Folder, table: str) -> "pd.DataFrame":
    path = folder.path / ("effects.csv" if table == "effects" else f"{table}.parquet")
    if path.is_file():
        if path.name in derived.stale(folder):
            log.warning("%s is out of date. `report` rebuilds it.", path)
        return with_model_names(_read(path, table), folder).assign(run=folder.name)
    # The games of `each_game` have no report of their own. That above them counts if it covers what the run now holds.
    above = folder.path.absolute().parent
    is_covered = derived.recorded(above, "sources").get(folder.name) == folder.built_from()
    if table == "effects" and is_covered and (above / path.name).is_file():
        effects = _read(above / path.name, table)
        return effects[effects["run"] == folder.name]
    raise UserError(f"{folder.path} has no {path.name}. Run `{_COMMANDS[table]}` on it first.")


def _read(path: Path, table: str) -> "pd.DataFrame":
    try:
        return _read_effects(path) if table == "effects" else tables.read_parquet(path).to_pandas()
    except (OSError, ValueError) as error:  # Arrow raises either, by where the damage is.
        raise UserError(f"{path} cannot be read: {first_line(error)}. Run `{_COMMANDS[table]}` again.") from None


def _read_effects(path: Path) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.read_csv(path, dtype=dict.fromkeys(_TEXTS_OF_EFFECTS, str), keep_default_na=False, na_values="")
    # Before 3.1, pandas can get the last digit of a float wrong. Python never does.
    floats = pd.read_csv(path, usecols=list(frame.select_dtypes(float)), dtype=object).astype(float)
    return frame.assign(**floats)
