"""Append-only logs of JSON lines. Each line ends with a hash of its own bytes, so that any change to it shows.

That `hash` is the first 16 hex digits of the SHA-256 of the line's text up to `,"hash"`.
A log is a folder. Every process that writes to it has a file of its own, so writers need no lock.
"""

import hashlib
import json
import logging
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

log = logging.getLogger(__name__)

_SEAL = b',"hash":"%s"}'
_SEAL_LENGTH = len(_SEAL % (b"0" * 16))
_ANY_SEAL = re.compile(rb'"hash": ?"\w*"}')  # A last line that has one was finished, even if it was edited since.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
# A killed process loses nothing that it wrote. A machine that crashes loses what was not yet synced.
_SYNC_SECONDS = 2.0
Answer = dict[str, Any]


class Line(NamedTuple):
    """A line of a log's file. Its `content` is None if it has changed since it was written."""

    number: int
    offset: int
    text: bytes
    content: dict[str, Any] | None


def short_hash(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]


def seal(content: dict[str, Any]) -> tuple[bytes, str]:
    """The line for `content`, which is ASCII, and its hash."""
    body = _ENCODER.encode(content).encode("ascii")[:-1]
    sealed = short_hash(body)
    return body + _SEAL % sealed.encode() + b"\n", sealed


def unseal(line: bytes) -> dict[str, Any] | None:
    """The content of a line, or None if it has changed since it was written."""
    line = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    return json.loads(line) if line.endswith(_SEAL % short_hash(line[:-_SEAL_LENGTH]).encode()) else None


def log_files(folder: Path) -> list[Path]:
    """The files of a log, oldest first."""
    return sorted(folder.glob("[!.]*.jsonl"))


def read_lines(path: Path) -> Iterator[Line]:
    """The lines of a file, less blank ones and a last one that a kill has torn."""
    offset = 0
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            content, has_end = unseal(text), text.endswith(b"\n")
            is_torn = not has_end and not _ANY_SEAL.search(text)
            if text.strip() and not is_torn:
                yield Line(number, offset, text, content)
            if not has_end:
                return  # Its writer may be at work, and the rest of the line must not be read as another.
            offset += len(text)


class LogWriter:
    """A new file in a log."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}.jsonl"
        self._file = (folder / name).open("xb", buffering=0)
        self._synced = time.monotonic()
        self._failure: OSError | None = None

    def write(self, content: dict[str, Any]) -> str:
        """Append a line, and return its hash."""
        if self._failure:  # A line that followed a torn one would make both unreadable.
            raise self._failure
        line, sealed = seal(content)
        try:
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self.sync()
        except OSError as error:
            error.filename, self._failure = self._file.name, error
            raise
        return sealed

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self.sync()


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Results:
    """A model's answers to questions asked after the games, kept as they arrive so that a killed command goes on.

    An answer is filed under a hash of all that it depends on, so it is never taken for the answer to another question.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.answers: dict[str, Answer] = {}
        for path in log_files(folder):
            contents = [line.content for line in read_lines(path)]
            for content in filter(None, contents):
                self.answers.setdefault(content["key"], content["answer"])
            if None in contents:
                log.warning("%s has damaged lines (%d), which count as not yet asked.", path, contents.count(None))

    def add(self, writer: LogWriter, answers: Iterable[tuple[str, Answer]]) -> None:
        for key, answer in answers:
            writer.write({"key": key, "answer": answer})
            self.answers[key] = answer
        writer.sync()
