"""Writes that other processes see whole or not at all, with no locks, since clusters use NFS."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, with the same suffix, which then takes the place of `path`."""
    with _draft(path) as draft:
        yield draft
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        _write_durably(draft, text)


def json_text(content: Any) -> str:
    # The bytes of a path that is not UTF-8 become JSON's own escapes.
    return json.dumps(content, indent=2, ensure_ascii=False).encode("utf-8", "backslashreplace").decode() + "\n"


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if the file is missing or holds none."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def create(path: Path, text: str) -> None:
    """Write `path` unless it exists. Of several processes that race, the first wins."""
    with _draft(path) as draft:
        _write_durably(draft, text)
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        except OSError:  # FAT and some network mounts have no hard links.
            if not path.exists():
                draft.replace(path)


def _write_durably(path: Path, text: str) -> None:
    with path.open("wb") as file:
        file.write(text.encode("utf-8", "surrogateescape"))
        file.flush()
        os.fsync(file.fileno())
