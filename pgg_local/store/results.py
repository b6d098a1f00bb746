"""A model's answers to questions asked after the games, kept as they arrive so that a killed command goes on.

An answer is filed under a hash of all that it depends on, so it is never taken for the answer to another question.
"""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pgg_local.store.log import LogWriter, log_files, read_lines

log = logging.getLogger(__name__)

Answer = dict[str, Any]


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Results:
    """The answers in a log, by key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.answers: dict[str, Answer] = {}
        for path in log_files(folder):
            contents = [line.content for line in read_lines(path)]
            for content in filter(None, contents):
                self.answers.setdefault(content["key"], content["answer"])
            if damaged := contents.count(None):
                log.warning("%s has damaged or edited lines (%d), which count as not yet asked.", path, damaged)

    def add(self, writer: LogWriter, answers: Iterable[tuple[str, Answer]]) -> None:
        for key, answer in answers:
            writer.write({"key": key, "answer": answer})
            self.answers[key] = answer
        writer.sync()
