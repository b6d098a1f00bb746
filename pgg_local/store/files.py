"""Writes that other processes see whole or not at all, with no locks, since clusters use NFS."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

#: Puts a finished draft at its path.
Place = Callable[[Path, Path], object]


@contextmanager
def replacing(path: Path, place: Place = Path.replace) -> Iterator[Path]:
    """Yield a draft to write, with the same suffix, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield draft
        place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, place: Place = Path.replace) -> Iterator[BinaryIO]:
    """Yield an open draft. It is synced before it takes the place of `path`, or a power cut could leave that empty."""
    with replacing(path, place) as draft, draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _place_if_new(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:  # FAT and some network mounts have no hard links.
        if not path.exists():
            draft.replace(path)


def create(path: Path, text: str) -> None:
    """Write `path` unless it exists. Of several processes that race, the first wins."""
    write_text(path, text, _place_if_new)


def write_text(path: Path, text: str, place: Place = Path.replace) -> None:
    with writing(path, place) as file:
        file.write(text.encode("utf-8", "surrogateescape"))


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
