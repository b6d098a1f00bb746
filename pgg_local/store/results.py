"""A model's answers to questions asked after the games, kept as they arrive so that a killed command goes on.

An answer is filed under a hash of all that it depends on, so it is never taken for the answer to another question.
As in the journal, every start appends sealed lines to a file of its own.
"""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.store import files, lines

log = logging.getLogger(__name__)

Answer = dict[str, Any]


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Results:
    def __init__(self, folder: Path) -> None:
        self.answers: dict[str, Answer] = {}
        self._path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}.jsonl"
        for path in sorted(folder.glob("[!.]*.jsonl")):
            self._read(path)

    def _read(self, path: Path) -> None:
        damaged = 0
        with path.open("rb") as file:
            for line in file:
                if content := lines.unseal(line):
                    self.answers.setdefault(content["key"], content["answer"])
                elif line.strip() and line.endswith(b"\n"):  # Otherwise torn, by a kill.
                    damaged += 1
        if damaged:
            log.warning("%s has damaged or edited lines (%d), which count as not yet asked.", path, damaged)

    def add(self, answers: Iterable[tuple[str, Answer]]) -> None:
        new = dict(answers)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.writelines(lines.seal({"key": key, "answer": answer})[0] for key, answer in new.items())
            file.flush()
            os.fsync(file.fileno())
        self.answers |= new


def write_table(path: Path, table: pa.Table) -> None:
    with files.replacing(path) as draft, draft.open("wb") as file:
        pq.write_table(table, file, compression="zstd")
