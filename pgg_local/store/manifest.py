"""`run.json`, which says what a folder holds, and `requests/`, which says what has been asked of it.

A folder can grow by more games, pairings, conditions or wordings. Each request is a file of its own, so that two
processes which extend a run at once lose nothing, and a queued job can read the config that it was given.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pgg_local.config.identity import differences
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play.design import Cell
from pgg_local.store import files

FORMAT = 1
NAME = "run.json"
# What SLURM and Windows leave in a folder that is otherwise new.
_HARMLESS = ("logs", "desktop.ini", "Thumbs.db")


@dataclass(frozen=True)
class Manifest:
    """A played run. The lists in `config` cover every request, and `cells` has the games planned in each."""

    config: Config
    cells: dict[Cell, int]
    fingerprint: str
    created: str


@dataclass(frozen=True)
class Imported:
    """Imported games, with the record of where they came from."""

    source: dict[str, Any]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _dumps(content: dict[str, Any]) -> str:
    # The bytes of a path that is not UTF-8 become JSON's own escapes.
    return json.dumps(content, indent=2, ensure_ascii=False).encode("utf-8", "backslashreplace").decode() + "\n"


def _loads(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged: it is not JSON. Restore it from a copy.") from None


def _text(manifest: Manifest) -> str:
    return _dumps(
        {
            "format": FORMAT,
            "kind": "played",
            "created": manifest.created,
            "fingerprint": manifest.fingerprint,
            "config": manifest.config.model_dump(),
            "cells": [cell._asdict() | {"games": games} for cell, games in manifest.cells.items()],
        }
    )


def _merge(manifest: Manifest, asked: Config, settings: Config) -> Manifest:
    """Add the cells of `asked`. What is neither identity nor design, such as the engine, comes from `settings`."""
    stored, cells = manifest.config, dict(manifest.cells)
    for cell, games in design.cells(asked).items():
        cells[cell] = max(games, cells.get(cell, 0))
    lists = {
        key: list(dict.fromkeys(getattr(stored, key) + getattr(asked, key)))
        for key in ("conditions", "pairings", "wordings")
    }
    grown = {
        "games": max(cells.values()),
        "labels": asked.labels | stored.labels,
        "templates": asked.templates | stored.templates,
    }
    return replace(manifest, config=settings.model_copy(update=lists | grown), cells=cells)


def exists(folder: Path) -> bool:
    return (folder / NAME).is_file()


def read(folder: Path) -> Manifest | Imported:
    path = folder / NAME
    if not exists(folder):
        inside = sorted(folder.glob(f"*/{NAME}"))
        hint = f"Did you mean {inside[0].parent}?" if inside else "Give the folder that a run wrote, under runs/."
        raise UserError(f"{folder} is not a run folder: it has no {NAME}. {hint}")
    content = _loads(path)
    try:
        if content["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {content['format']}, and this pgg_local reads up to format {FORMAT}. "
                "Upgrade pgg_local."
            )
        if content["kind"] == "imported":
            return Imported(content["source"])
        cells = {Cell(*(cell[name] for name in Cell._fields)): int(cell["games"]) for cell in content["cells"]}
        config = Config.model_validate(content["config"])
        manifest = Manifest(config, cells, content["fingerprint"], content["created"])
    except (LookupError, TypeError, ValidationError):
        raise UserError(f"{path} is damaged, or was not written by pgg_local. Restore it from a copy.") from None
    for asked in read_requests(folder):
        if not differences(manifest.config, asked):
            manifest = _merge(manifest, asked, manifest.config)
    return manifest


def read_played(folder: Path) -> Manifest:
    manifest = read(folder)
    if isinstance(manifest, Imported):
        raise UserError(f"{folder} holds imported games, which have no config, prompts or journal. Give a played run.")
    return manifest


def read_to_extend(folder: Path) -> Manifest | None:
    """The manifest of a folder that is about to be played in, or None for a new folder. Any other is refused."""
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{blocker} is a file, not a folder. Choose another out=.")
    # Listed first: another shard may be creating the run right now, and run.json is the first thing that it writes.
    others = [path for path in folder.glob("[!.]*") if path.name not in _HARMLESS]
    if not exists(folder):
        if others:
            raise UserError(f"{folder} holds {others[0].name} but is not a run folder. Choose a new or empty out=.")
        return None
    if isinstance(stored := read(folder), Imported):
        raise UserError(f"{folder} holds imported games. Choose another out=.")
    if change := edit(folder, stored.config):
        raise UserError(
            f"{folder / NAME} was edited, and differs from requests/: {change}. "
            "Undo that, and play another experiment in another out=."
        )
    return stored


def read_request(folder: Path, name: str) -> Config:
    path = folder / "requests" / f"{name}.json"
    try:
        return Config.model_validate(_loads(path))
    except (FileNotFoundError, ValidationError):
        raise UserError(f"{path} is missing or damaged. Restore it from a copy.") from None


def read_requests(folder: Path) -> list[Config]:
    return [read_request(folder, path.stem) for path in sorted((folder / "requests").glob("[!.]*.json"))]


def edit(folder: Path, config: Config) -> str | None:
    """How `config`, from `run.json`, differs from every request, as it does once it has been edited."""
    changes = [differences(asked, config) for asked in read_requests(folder)]
    return changes[0][0] if changes and all(changes) else None


def refuse_if_different(folder: Path, stored: Config, asked: Config, ignoring: tuple[str, ...] = ()) -> None:
    if found := differences(stored, asked, ignoring):
        more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
        raise UserError(f"{folder} holds another experiment: {'; '.join(found[:3])}{more}. Choose another out=.")


def _as_stored(config: Config) -> Config:
    used = {name: config.labels[name] for name in config.conditions}
    return config.model_copy(update={"out": None, "shard": 0, "shards": 1, "labels": used})


def request_name(config: Config) -> str:
    return hashlib.sha256(_dumps(_as_stored(config).model_dump()).encode()).hexdigest()[:12]


def register(folder: Path, config: Config, fingerprint: str) -> Manifest:
    """Create the run, or add `config` to it."""
    config = _as_stored(config)
    if not exists(folder):
        files.create(folder / NAME, _text(Manifest(config, design.cells(config), fingerprint, _now())))
    # Another process may have won the race, with this experiment or with another.
    refuse_if_different(folder, read_played(folder).config, config)
    text = _dumps(config.model_dump())
    request = folder / "requests" / f"{request_name(config)}.json"
    if not request.exists():
        files.create(request, text)
    stored = read_played(folder)
    refuse_if_different(folder, stored.config, config)
    # A later command that says nothing of the analysis keeps what an earlier one said.
    kept = {key: getattr(config, key) or getattr(stored.config, key) for key in ("contrasts", "smallest_effect")}
    manifest = _merge(stored, config, config.model_copy(update=kept))
    if _loads(folder / NAME) != json.loads(_text(manifest)):
        files.write_text(folder / NAME, _text(manifest))
    return manifest


def create_imported(folder: Path, source: dict[str, Any]) -> None:
    files.write_text(folder / NAME, _dumps({"format": FORMAT, "kind": "imported", "created": _now(), "source": source}))
