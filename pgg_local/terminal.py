"""Messages and progress, on stderr."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

_LOGGER = logging.getLogger("pgg_local")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_messages() -> None:
    """Print our log messages from now on, as a command does."""
    if not _LOGGER.handlers:
        _LOGGER.addHandler(_Handler())
        _LOGGER.setLevel(logging.INFO)
        _LOGGER.propagate = False


@contextmanager
def showing_messages() -> Iterator[None]:
    """Print our log messages during a call from Python, unless the caller has set up logging. Nothing stays changed."""
    handler, level = _Handler(), _LOGGER.level
    if not _LOGGER.hasHandlers():
        _LOGGER.addHandler(handler)
        _LOGGER.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)


def progress(total: int, done: int, unit: str) -> "tqdm[NoReturn]":
    return tqdm(
        total=total,
        disable=not _LOGGER.isEnabledFor(logging.INFO),
        initial=done,
        unit=f" {unit}",
        bar_format="{percentage:3.0f}%|{bar}| {n:,}/{total:,}, {rate_noinv_fmt}, {remaining} left",
        # Later rounds are slower than early ones, so the mean predicts better than the latest rate.
        smoothing=0,
        miniters=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,
    )


def columns(rows: Sequence[Sequence[object]]) -> str:
    """A plain table. The first row is its head."""
    texts = [[str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)


def transcript_text(messages: Sequence[tuple[str, str]]) -> str:
    return "\n\n".join(f"[{role}]\n{content}" for role, content in messages)
