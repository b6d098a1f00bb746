"""What a folder is to hold. It can grow by more games, pairings, conditions or wordings.

`run.json` has the sum of all that was asked. `requests/` has each config in a file of its own, so that two processes
which extend a run at once lose nothing, and a queued job can read the config that it was given. Either stands in for
the other if that is damaged. `steering/` has a copy of each steering vector, which a config that is read here uses.
"""

import hashlib
import itertools
import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from pgg_local.config.identity import conflicts, differences, fingerprint, identity, is_named_text, treatment
from pgg_local.config.model import Model, Steering, file_revision
from pgg_local.config.schema import ANALYSIS_KEYS, Config
from pgg_local.errors import MixedError, UserError
from pgg_local.play import design
from pgg_local.play.design import Cell
from pgg_local.store import files, formats, log
from pgg_local.store.journal import read_headers

NAME = "run.json"
# What SLURM and Windows leave in a folder that is otherwise new.
_HARMLESS = ("logs", "desktop.ini", "Thumbs.db")


class StoredRequest(NamedTuple):
    """A stored config. From format 2, its `record` has the run's fingerprint and analysis settings at that time."""

    config: Config
    format: int
    record: dict[str, Any]


@dataclass
class Manifest:
    """A played run. The lists in `config` cover every request, and `cells` has the games planned in each."""

    config: Config
    cells: dict[Cell, int]
    fingerprint: str
    created: str
    format: int
    #: A sentence for each file that could not be read, and that the others stand in for.
    damage: Sequence[str] = ()
    requests: Sequence[StoredRequest] = ()

    def text(self) -> str:
        head = {"format": self.format, "kind": "played", "created": self.created, "fingerprint": self.fingerprint}
        cells = [cell._asdict() | {"games": games} for cell, games in self.cells.items()]
        return files.json_text(head | {"config": formats.dump_config(self.config, self.format), "cells": cells})

    def add(self, asked: Config, settings: Config) -> None:
        """Add the cells of `asked`. What is neither identity nor design, such as the engine, comes from `settings`."""
        stored = self.config
        self.cells |= {cell: max(games, self.cells.get(cell, 0)) for cell, games in design.cells(asked).items()}
        completed = {name: old.completed_by(asked.templates.get(name, old)) for name, old in stored.templates.items()}
        grown = {
            "games": max(self.cells.values()),
            "labels": asked.labels | stored.labels,
            "templates": asked.templates | completed,
            "wording_files": stored.wording_files | asked.wording_files,
            "sampler": stored.sampler,
        }
        for key in ("conditions", "pairings", "wordings"):
            grown[key] = list(dict.fromkeys(getattr(stored, key) + getattr(asked, key)))
        self.config = settings.model_copy(update=grown)


def asked_for(manifest: Manifest) -> list[Config]:
    """The configs whose games the folder is to hold. `run.json` stands in for requests that are lost."""
    configs = [request.config for request in manifest.requests]
    return [*configs, manifest.config] if manifest.damage or not configs else configs


def grew_by_hand(requests: Sequence[StoredRequest], sizes: Mapping[Cell, int]) -> int | None:
    """The number of games to which a request with no precision raised a cell, if that is one of `sizes` now."""
    in_order = sorted(requests, key=lambda request: str(request.record.get("first")))
    for before, after in itertools.combinations([request.config for request in in_order], 2):
        raised = not after.precision and (after.games > before.games or before.precision)
        shared = design.cells(before).keys() & design.cells(after)
        if raised and any(sizes.get(cell) == after.games for cell in shared):
            return after.games
    return None


def now(timespec: str = "seconds") -> str:
    return datetime.now(UTC).isoformat(timespec=timespec)


def _as_stored(config: Config) -> Config:
    """`config` without what belongs to one start, and without the labels that it does not play."""
    used = {name: config.labels[name] for name in config.conditions}
    return config.model_copy(update={"out": None, "shard": 0, "shards": 1, "labels": used})


def _vector_copy(folder: Path, steering: Steering) -> Path:
    return folder.absolute() / "steering" / steering.short_hash / PureWindowsPath(steering.vector).name


def _load_config(folder: Path, stored: dict[str, Any], format: int) -> Config:
    """A stored config, with the folder's own copies of its steering vectors, since the originals may be gone."""

    def with_copy(model: Model) -> Model:
        if not model.steering or not (copy := _vector_copy(folder, model.steering)).is_file():
            return model
        return model.model_copy(update={"steering": model.steering.model_copy(update={"vector": str(copy)})})

    config = formats.load_config(stored, format)
    return config.with_seats(list(map(with_copy, config.seats)))


def request_name(config: Config) -> str:
    return hashlib.sha256(files.json_text(formats.dump_config(_as_stored(config), 1)).encode()).hexdigest()[:12]


def request_paths(folder: Path) -> list[Path]:
    return sorted((folder / "requests").glob("[!.]*.json"))


def read_request(path: Path) -> StoredRequest | None:
    """The request in a file, or None if that is missing or damaged."""
    content, folder = files.read_json(path), path.parent.parent
    format, record = content.pop("format", 1), content.pop("record", {})
    formats.refuse_newer(folder, format)
    try:
        config = _load_config(folder, content | {"wording_files": dict(record).get("wording_files", {})}, format)
        written = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="microseconds")
        return StoredRequest(config, int(format), {"first": written} | record)  # Format 1 has only the file's time.
    except (ValueError, TypeError):
        return None


def exists(folder: Path) -> bool:
    return (folder / NAME).is_file() or bool(request_paths(folder))


def read_import(folder: Path) -> dict[str, Any] | None:
    """The record of where a run folder's games came from, or None if they were played in it."""
    if not exists(folder):
        inside = sorted(folder.glob(f"*/{NAME}"))
        hint = f"Did you mean {inside[0].parent}?" if inside else "Give the folder that a run wrote, under runs/."
        raise UserError(f"{folder} is not a run folder: it has no {NAME}. {hint}")
    content = files.read_json(folder / NAME)
    formats.refuse_newer(folder, content.get("format"))
    return content.get("source") if content.get("kind") == "imported" else None


def read_played(folder: Path) -> Manifest:
    """What a played run holds. If `run.json` or a request is damaged, the others stand in for it."""
    if read_import(folder) is not None:
        raise UserError(f"{folder} holds imported games, which have no config, prompts or journal. Choose another.")
    manifest = _parse(folder)
    by_path = {path: read_request(path) for path in request_paths(folder)}
    requests = sorted(filter(None, by_path.values()), key=lambda request: str(request.record.get("time")))
    manifest = manifest or _recover(folder, requests)
    is_supported = any(not differences(request.config, manifest.config) for request in requests)
    for request in requests:
        # One request may differ in a text alone. It then lost a race to name a label or a wording, and was not played.
        compared = identity if is_supported else treatment
        changes = conflicts(compared(request.config), compared(manifest.config))
        if changes:
            raise MixedError(
                f"requests/ differs from {folder / NAME}: {changes[0]}. Undo the edit, or take out the files of the "
                "other experiment, which needs its own out=."
            )
        if not differences(manifest.config, request.config):
            manifest.add(request.config, manifest.config)
    damage = [f"{path} is damaged, so {NAME} is read instead." for path, request in by_path.items() if not request]
    manifest.damage, manifest.requests = [*manifest.damage, *damage], requests
    return manifest


def _parse(folder: Path) -> Manifest | None:
    content = files.read_json(folder / NAME)
    try:
        cells = {Cell(*(cell[name] for name in Cell._fields)): int(cell["games"]) for cell in content["cells"]}
        config = _load_config(folder, content["config"], content["format"])
        manifest = Manifest(config, cells, content["fingerprint"], content["created"], int(content["format"]))
    except (LookupError, TypeError, ValueError):
        return None
    return manifest if cells.keys() <= design.cells(config).keys() else None


def _recover(folder: Path, requests: Sequence[StoredRequest]) -> Manifest:
    """The manifest as the latest request left it, without the cells of the others."""
    if not requests:
        raise UserError(f"{folder / NAME} is damaged, or was not written by pgg_local. Restore it from a copy.")
    config, format, record = requests[-1]
    settings = {}
    for key in ANALYSIS_KEYS:  # The requests of format 1 do not tell which came last.
        given = filter(None, (getattr(request.config, key) for request in requests))
        settings[key] = record.get(key) if format > 1 else next(given, None)
    if settings["contrasts"]:
        settings["contrasts"] = list(map(tuple, settings["contrasts"]))
    marks = [source["fingerprint"] for source in (record, *read_headers(folder).values()) if "fingerprint" in source]
    damage = f"{folder / NAME} is missing or damaged, so requests/ is read instead. The run's command writes it again."
    mark = marks[0] if marks else fingerprint(config)
    return Manifest(config.model_copy(update=settings), {}, mark, now(), format, [damage])


def read_to_extend(folder: Path) -> Manifest | None:
    """The manifest of a folder that is about to be played in, or None for a new folder. Any other is refused."""
    blocker = next((path for path in (folder, *folder.parents) if path.is_file()), None)
    if blocker:
        raise UserError(f"{blocker} is a file, not a folder. Choose another out=.")
    # Listed first: another shard may be creating the run right now, and run.json is the first thing that it writes.
    others = [path for path in folder.glob("[!.]*") if path.name not in _HARMLESS]
    if exists(folder):
        return read_played(folder)
    if others:
        raise UserError(f"{folder} holds {others[0].name} but is not a run folder. Choose a new or empty out=.")
    return None


def refuse_if_different(folder: Path, stored: Config, asked: Config, ignoring: tuple[str, ...] = ()) -> None:
    _refuse(folder, differences(stored, asked, ignoring))


def _refuse(folder: Path, changes: Sequence[str]) -> None:
    if changes:
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        raise UserError(f"{folder} holds another experiment: {'; '.join(changes[:3])}{more}. Choose another out=.")


def register(folder: Path, config: Config, fingerprint: str, stated: Collection[str] = ()) -> Manifest:
    """Create the run, or add `config` to it. An analysis setting that is null is kept as it is, unless `stated`."""
    config = _as_stored(config)
    if not exists(folder):
        format = formats.format_for(config)
        first = config.model_copy(update={"estimator": formats.stored_estimator(config, format)})
        created = Manifest(first, design.cells(config), fingerprint, now(), format)
        files.create(folder / NAME, created.text())
    manifest = read_played(folder)  # Another process may have won the race, with this experiment or with another.
    stored = manifest.config
    _claim(folder, stored, config)
    kept = {key: getattr(stored, key) for key in ANALYSIS_KEYS if not (key in stated or getattr(config, key))}
    kept["estimator"] = formats.stored_estimator(config, manifest.format, stored.estimator, "estimator" in stated)
    manifest.add(config, config.model_copy(update=kept))
    path = folder / "requests" / f"{request_name(config)}.json"
    earlier = read_request(path)
    changed = files.read_json(folder / NAME) != json.loads(manifest.text())
    if changed or not earlier:
        files.write_text(path, _request_text(config, manifest, earlier))
    if changed:
        files.write_text(folder / NAME, manifest.text())
    return manifest


def _claim(folder: Path, stored: Config, asked: Config) -> None:
    """Refuse another experiment. Then reserve the names of new labels and wordings, and copy the steering vectors."""
    refuse_if_different(folder, stored, asked)
    known = treatment(stored)
    for key, text in treatment(asked).items():
        if is_named_text(key) and key not in known:
            # Of two processes that add one name at once, exactly one creates its file, and the other reads that text.
            path = folder / ".claims" / log.short_hash(ascii(key).encode())
            files.create(path, files.json_text({key: text}))
            _refuse(folder, conflicts(files.read_json(path), {key: text}))
    for steering in {model.steering for model in asked.seats if model.steering}:
        copy = _vector_copy(folder, steering)
        if not copy.is_file() or file_revision(copy) != steering.revision:
            with files.writing(copy) as file:
                file.write(steering.checked_path().read_bytes())


def _request_text(config: Config, manifest: Manifest, earlier: StoredRequest | None) -> str:
    """The file for `config`, with the analysis settings that the run has once it is added."""
    content = formats.dump_config(config, manifest.format)
    if manifest.format == 1:
        return files.json_text(content)
    time = now("microseconds")
    record = {
        "first": earlier.record["first"] if earlier else time,
        "time": time,
        "fingerprint": manifest.fingerprint,
        "wording_files": {name: wording.model_dump() for name, wording in config.wording_files.items()},
        "noted": True,  # Tells `trust` that this release wrote it.
        **manifest.config.model_dump(include=set(ANALYSIS_KEYS)),
    }
    return files.json_text({"format": manifest.format, "record": record} | content)


def withdraw(folder: Path, config: Config) -> None:
    """Take back a run that has no request but `config`. Files that are not the run's own stay."""
    if [path.stem for path in request_paths(folder)] == [request_name(config)]:
        (folder / NAME).unlink(missing_ok=True)
        for name in ("requests", "journal", "steering", ".claims"):
            shutil.rmtree(folder / name, ignore_errors=True)
