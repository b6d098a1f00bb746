"""What `judge` and `probe` share: their keys, and the loop that asks an engine and records its answers."""

import argparse
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pgg_local.config import overrides
from pgg_local.engines.base import Engine
from pgg_local.errors import UserError
from pgg_local.store.results import Answer, Results
from pgg_local.terminal import progress

log = logging.getLogger(__name__)

Q = TypeVar("Q")
# A kill loses one batch, which should take seconds on a CPU and still keep a GPU busy.
_CPU_BATCH, _BATCH = 64, 1024


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(text)


def check_keys(command: str, keys: Sequence[str], groups: Sequence[str]) -> set[str]:
    """The keys that were given. One outside `groups` would do nothing, so it is refused."""
    given = set(overrides.parse(keys))
    for key in sorted(given):
        if key.partition(".")[0] not in groups:
            fix = "Use --games N." if key == "games" else f"It takes only the keys of: {', '.join(groups)}."
            raise UserError(f"{key}= has no effect on {command}. {fix}")
    return given


def ask(
    engine: Engine,
    pending: Mapping[str, Q],
    answer: Callable[[Engine, Sequence[Q]], list[Answer]],
    results: Results,
    unit: str,
) -> None:
    keys, size = list(pending), _CPU_BATCH if engine.details["device"] == "cpu" else _BATCH
    with progress(len(keys), 0, unit) as bar:
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            results.add(zip(batch, answer(engine, [pending[key] for key in batch]), strict=True))
            bar.update(len(batch))


def finish(folder: Path, table: str) -> int:
    from pgg_local.report.build import build_report

    build_report([folder], folder)
    print(f"{table} and report.html are in {folder}")
    return 0
