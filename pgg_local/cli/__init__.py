"""Choose the command, run it, and turn its errors into messages and exit statuses.

A command imports its workflow only when it runs, so that `--help` answers at once.
"""

import atexit
import errno
import gc
import io
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from pgg_local.cli import playing, results
from pgg_local.cli.arguments import is_key
from pgg_local.config.files import builtin_names
from pgg_local.errors import NO_SPACE, RunError, Stopped, UserError, suggest
from pgg_local.terminal import show_messages
from pgg_local.version import __version__

COMMANDS = {
    "plan": (playing.plan, "KEYS        what a run would take, and a sample prompt"),
    "doctor": (playing.doctor, "KEYS        whether this machine can play it, and what to mend"),
    "download": (playing.download, "KEYS|DIR    fetch the models, for use with no internet"),
    "submit": (playing.submit, "KEYS        play as a SLURM array, then report"),
    "resume": (playing.resume, "DIR         play what is missing, from the stored config"),
    "status": (playing.status, "DIR         games done and missing"),
    "transcript": (results.transcript, "DIR         what one seat was sent"),
    "report": (results.report, "DIR...      effects, figures and the HTML page"),
    "export": (results.export, "DIR...      one flat table for R or Stata"),
    "replay": (results.replay, "DIR         check every prompt and move, with no model"),
    "rerun": (results.rerun, "DIR         play again and compare"),
    "judge": (results.judge, "DIR KEYS    have a model score the reasoning"),
    "probe": (results.probe, "DIR         ask the stored games counterfactual questions"),
    "trace": (results.trace, "DIR         find where in the model its own name acts"),
    "import-paper": (results.import_paper, "SRC         read the paper's own logs"),
    "import-humans": (results.import_humans, "FILE        read games that people played"),
}
_AGAIN = "Finished work is kept: run the same command to go on."


def _help() -> str:
    def listing(group: str, others: str) -> str:
        text = f"{group + '=':10}{', '.join([*builtin_names(group), others])}"
        return textwrap.fill(text, 80, subsequent_indent=" " * 10, break_on_hyphens=False)

    commands = "\n".join(f"  {name:14}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"""\
usage: pgg-local [-m] [KEY=VALUE ...]    play an experiment, or resume it
       pgg-local COMMAND [--help]        (python -m pgg_local is the same)
       options: -m (sweep), --config-dir DIR, --cfg job, --version

  pgg-local                                   a small Study 3, on any CPU
  pgg-local +study=3 model=llama4             the paper's size, on 8 GPUs
  pgg-local -m +study=2,3 model=smollm2,phi4  a sweep
  pgg-local game=trust game.multiplier=2      another game, or your own file

{listing("study", "or a file")}
{listing("game", "or a file (docs/games.md)")}
{listing("model", "a Hugging Face id, or a folder. So too opponent=")}
seats=    a model for each seat, as in seats=[smollm2,phi4,matcher,matcher]
also      games, seed, conditions, game.rounds, out and more: docs/reference.md

{commands}"""


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if len(words) > 1 and words[0] in ("-m", "--multirun") and words[1] in COMMANDS:
        words[:2] = words[1], words[0]
    name = words.pop(0) if words and words[0] in COMMANDS else ""
    if "--version" in words or (not name and {"-h", "--help"} & set(words)):
        print(f"pgg-local {__version__}" if "--version" in words else _help())
        return 0
    if not name and words and words[0] in ("run", "play"):
        raise UserError(f"there is no command {words[0]}. To play, give only the settings, as in pgg-local study=3.")
    if not name and words and not is_key(words[0]) and not words[0].startswith("-"):
        raise UserError(f"unknown command {words[0]}. {suggest(words[0], COMMANDS)} Settings are written key=value.")
    command = COMMANDS[name][0] if name else playing.play
    if name == "submit":
        command, words = playing.as_job(words) or (command, words)
    show_messages()
    return command.run(command.read(name, words)) or 0


def _stop(number: int, _: FrameType | None) -> NoReturn:
    # SLURM and the job's script may both send it, and the second would cut the clean-up short.
    signal.signal(number, lambda *_: None)
    raise Stopped(number)


def _failure(error: BaseException) -> tuple[str, int]:
    """The message and the exit status."""
    if isinstance(error, UserError):
        return f"error: {error}", 2
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {_AGAIN}", 130
    if isinstance(error, Stopped):
        return f"Stopped by {signal.Signals(error.signal).name}. {_AGAIN}", 128 + error.signal
    if not isinstance(error, OSError):
        return f"error: {str(error).rstrip('.')}. {_AGAIN}", 1
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
    if error.errno in (errno.EACCES, errno.EROFS, errno.EPERM, errno.ENAMETOOLONG):
        return f"error: {cause}. Choose a folder that you can write to.", 2
    return f"error: {cause}.{' Free some space.' if error.errno in NO_SPACE else ''} {_AGAIN}", 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0, 1 for a fault, 2 for bad input, or 128 plus the number of the signal that stopped us."""
    if arguments is None:
        # The process is ours. Collecting garbage among the libraries' objects would take a sixth of a short run.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    before = {number: signal.signal(number, _stop) for number in stops}
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, RunError, OSError, KeyboardInterrupt, Stopped) as error:
        message, status = _failure(error)
        print(message, file=sys.stderr)
        return status
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
