"""The files that are built from the journal: what each was built from, and when one may be replaced.

The table records its source in its Parquet metadata. The report records it in `report.json`, with a hash of each file.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.columns import GAME_COLUMNS
from pgg_local.errors import UserError
from pgg_local.play.design import GameKey
from pgg_local.store import files, manifest, tables
from pgg_local.store.folder import Folder, RunFolder

TABLE, RECORD = tables.DECISIONS_FILE, "report.json"
_SOURCE = b"pgg_local"
_REPORT_FILES = ("effects.csv", "effects.tex", "report.html")
# The list of the files that the last report wrote.
_WRITTEN = "figures/.written"
# The CSV files that a report or an import may come to write.
_CSV_FILES = re.compile(
    r"(effects(_by_round|_punishment_sent|_reward_sent)?|comparison(_effects)?|predictions(_own_name)?|names|own_name"
    r"|trend(_slopes)?|name_moved|trace|steering|screen|word_order|across_games|motives"
    r"|people(_punishment|_strangers|_types)?|label_swap(_rewritten)?|player_types|keywords|correlations"
    r"|source_files|participants|beliefs|mediation|follow|copies|questions)\.csv"
)


class JournalBehindTableError(UserError):
    """The table holds rounds that the journal, as it was read, does not."""


def loss_notice(folder: Folder) -> str | None:
    """What to say if the table holds decisions that the journal lacks."""
    if not isinstance(folder, RunFolder):
        return None
    try:
        rows = tables.read_parquet(folder.path / TABLE, [*GAME_COLUMNS, "round"])
        games = rows.drop_null().group_by(GAME_COLUMNS).aggregate([("round", "max")]).to_pylist()
    except (OSError, KeyError, pa.ArrowException):
        return None
    lost = sum(max(game.pop("round_max") - folder.journal.length(GameKey(**game)), 0) for game in games)
    held = f"{folder.path / TABLE} holds {lost * folder.config.game.seat_count:,} decisions that the journal lacks"
    return f"{held}. Restore journal/, or play them again with `resume`." if lost else None


def refuse_lost_decisions(folder: Folder) -> None:
    """Refuse to build on a journal that lacks rounds of the table, which may then be their only copy."""
    notice = loss_notice(folder)
    if notice:
        raise JournalBehindTableError(f"{notice} It and the report are kept. To report on the rest, give --out DIR.")


def write_decisions(folder: Folder) -> None:
    """Write a folder's tables. That of decisions goes last, since it alone tells whether they are up to date."""

    def parts() -> Iterator[pa.Table]:
        yield from folder.decision_batches()
        refuse_lost_decisions(folder)  # At the last moment, since another process may have written a fuller one.

    source = folder.built_from()
    metadata = {_SOURCE: json.dumps(source)} if source else {}
    if folder.has_actions:
        refuse_lost_decisions(folder)
        schema = folder.action_schema.with_metadata(metadata)
        tables.write_table(folder.path / tables.ACTIONS_FILE, schema, folder.action_batches())
    tables.write_table(folder.path / TABLE, folder.decision_schema.with_metadata(metadata), parts())


def write_report(out: Path, content: Mapping[str, bytes], folders: Sequence[Folder], options: dict[str, Any]) -> None:
    """Write the files of a report on `folders`, and remove those of an earlier report that this one lacks."""
    if out.resolve() == folders[0].path.resolve():
        refuse_lost_decisions(folders[0])
    for name, data in content.items():
        with files.replacing(out / name) as draft:
            draft.write_bytes(data)
    written = dict.fromkeys(Path(name).stem if name.startswith("figures/") else name for name in content)
    old = _written(out) - written.keys()
    files.write_text(out / _WRITTEN, "\n".join(written))
    for path in [*out.glob("*.csv"), *out.glob("figures/*.png"), *out.glob("figures/*.pdf")]:
        if (path.name if path.suffix == ".csv" else path.stem) in old:
            path.unlink(missing_ok=True)
    hashes = {name: hashlib.sha256(content[name]).hexdigest() for name in _REPORT_FILES if name in content}
    files.write_text(out / RECORD, files.json_text({"options": options, "sources": sources(folders), "files": hashes}))


def sources(folders: Sequence[Folder]) -> dict[str, Any]:
    """What a report on `folders` records of those that can change."""
    by_name = {folder.name: folder.built_from() for folder in folders}
    return {name: source for name, source in by_name.items() if source}


def _written(out: Path) -> set[str]:
    return set((out / _WRITTEN).read_text(encoding="utf-8").split()) if (out / _WRITTEN).exists() else set()


def is_reserved(path: Path) -> bool:
    """Whether `path` is, or may become, a file of a run folder or a report. Some file systems ignore case."""
    folder, name = path.parent.resolve(), path.name.lower()
    is_ours = manifest.exists(folder) or (folder / _WRITTEN).exists()
    return is_ours and (name in _written(folder) or bool(_CSV_FILES.fullmatch(name)))


def recorded(folder: Path, part: str) -> dict[str, Any]:
    """The `options`, `sources` or `files` of the report in a folder."""
    content = files.read_json(folder / RECORD).get(part)
    return content if isinstance(content, dict) else {}


def report_options(folder: Path) -> dict[str, Any]:
    """The options that `report` was last given for a run's own folder."""
    known = ("drop_failed", "drop_all_zero", "smallest_effect", "estimator", "keywords")
    return {name: value for name, value in recorded(folder, "options").items() if name in known}


def forget_option(folder: Path, name: str) -> None:
    """Drop an option from the record, so that the next report follows the run's own key. This one is then stale."""
    options = report_options(folder)
    if options.pop(name, None):
        files.write_text(folder / RECORD, files.json_text({"options": options}))


def table_is_behind(run: RunFolder) -> bool:
    """Whether the table is damaged, or was built from something other than what the run now holds."""
    try:
        with tables.open_native(run.path / TABLE) as file:
            stored = pq.read_metadata(file)
        metadata = stored.metadata or {}
        source = json.loads(metadata.get(_SOURCE, "null"))
    except FileNotFoundError:
        return False
    except (OSError, ValueError):  # Arrow raises either, by where the damage is.
        return True
    if source is not None:
        return bool(source != run.built_from())
    # The first release's table does not record its source, so its size must tell. One from pandas is not ours.
    return b"pandas" not in metadata and stored.num_rows != run.built_from()["decisions"]


def stale(run: Folder) -> list[str]:
    """The derived files of a played run that are out of date, or have been changed since they were built."""
    if not isinstance(run, RunFolder):
        return []
    table = [TABLE] if table_is_behind(run) else []
    report = {name: (run.path / name).read_bytes() for name in _REPORT_FILES if (run.path / name).exists()}
    if run.stored and run.stored.format == 1 and (run.path / TABLE).exists() and not files.read_json(run.path / RECORD):
        return [*table, *report] if table else []  # The first release built its report with its table, and no record.
    is_current = list(recorded(run.path, "sources").values()) == [run.built_from()]
    hashes = recorded(run.path, "files") if is_current else {}
    return table + [name for name, content in report.items() if hashes.get(name) != hashlib.sha256(content).hexdigest()]


def stale_notice(run: RunFolder) -> str | None:
    names = stale(run)
    outdated = f"Out of date: {', '.join(names)}. `report` rebuilds {'them' if len(names) > 1 else 'it'}."
    return loss_notice(run) or (outdated if names else None)
