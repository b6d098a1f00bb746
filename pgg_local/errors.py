"""The ways to stop with a message and no traceback."""

import difflib
import errno
from collections.abc import Iterable

#: The ways in which the system says that a disk or a quota is full.
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """Bad input. The message names the cause and the fix. Exit status 2."""


class MixedError(UserError):
    """A run folder whose files are not all of one experiment."""


class RunError(RuntimeError):
    """A fault during play, after which the same command resumes. Exit status 1."""


class Stopped(BaseException):
    """A signal asked us to stop. Like `KeyboardInterrupt`, it passes through every `except Exception`."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the near miss of `word`, or else all the choices."""
    choices = sorted(known)
    near = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our messages."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300].rstrip(".")
