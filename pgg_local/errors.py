"""The ways to stop with a message and no traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix. Exit status 2."""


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
