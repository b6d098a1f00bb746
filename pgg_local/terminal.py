"""Messages and progress, on stderr."""

import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_messages() -> None:
    """Print our log messages, unless the program that calls us has set up logging for them."""
    logger = logging.getLogger("pgg_local")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def progress(total: int, done: int, unit: str) -> "tqdm[NoReturn]":
    return tqdm(
        total=total,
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
