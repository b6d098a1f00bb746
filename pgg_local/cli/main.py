"""Arguments in, messages out."""

import argparse
import errno
import importlib
import io
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

import pgg_local
from pgg_local.config.files import builtin_names
from pgg_local.errors import RunError, Stopped, UserError, suggest

COMMANDS = {
    "plan": "KEYS        what a run would take, and a sample prompt",
    "download": "KEYS|DIR    fetch the models, for use with no internet",
    "submit": "KEYS        play as a SLURM array, then report",
    "resume": "DIR         play what is missing, from the stored config",
    "status": "DIR         games done and missing",
    "transcript": "DIR         what one seat was sent",
    "report": "DIR...      effects, figures and the HTML page",
    "replay": "DIR         check every prompt and move, with no model",
    "rerun": "DIR         play again and compare",
    "judge": "DIR KEYS    have a model score the reasoning",
    "probe": "DIR         ask the stored games counterfactual questions",
    "import-paper": "SRC         read the paper's own logs",
}
_AGAIN = "Finished work is kept: run the same command to go on."


def _help() -> str:
    def listing(title: str, group: str, others: str) -> str:
        names = ", ".join([*builtin_names(group), others])
        return textwrap.fill(
            names, 80, initial_indent=f"{title:10}", subsequent_indent=" " * 10, break_on_hyphens=False
        )

    commands = "\n".join(f"  {name:13}{summary}" for name, summary in COMMANDS.items())
    return f"""\
usage: pgg-local [-m] [KEY=VALUE ...]    play the public goods game, or resume
       pgg-local COMMAND [--help]        (python -m pgg_local is the same)

examples:
  pgg-local                                   a small Study 3, on any CPU
  pgg-local +study=3 model=llama4             the paper's size, on 8 GPUs
  pgg-local -m +study=2,3 model=smollm2,phi4  a sweep
  pgg-local submit +study=1 model=llama4 opponent=qwen3

{listing("study=", "study", "or your own file")}
{listing("model=", "model", "a Hugging Face id, or a folder. So too opponent=")}
also      games seed temperature game.rounds game.multiplier conditions
          pairings wordings engine decoding out (all: docs/reference.md)

commands:
{commands}

options: -m (sweep), --config-dir DIR, --version, --help"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _flags_as_keys(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """Where a command takes keys, `--study 3` and `--study=3` mean `study=3`."""
    if not any(action.dest == "keys" for action in parser._actions):
        return words
    own = {flag for action in parser._actions for flag in action.option_strings}
    found, rest = [], iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in own:
            value = value if equals else next(rest, "")
            if not equals and value.startswith("--"):
                raise UserError(f"{flag} needs a value, and is followed by {value}. Write {flag[2:]}=VALUE.")
            word = f"{flag[2:].replace('-', '_')}={value}"
        found.append(word)
    return found


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if words[:1] in (["-m"], ["--multirun"]) and words[1:] and words[1] in COMMANDS:
        words[:2] = words[1], words[0]
    name = words.pop(0) if words and words[0] in COMMANDS else None
    if not name and {"-h", "--help"} & set(words):
        print(_help())
        return 0
    if "--version" in words:
        print(f"pgg-local {pgg_local.__version__}")
        return 0
    if not name and words[:1] in (["run"], ["play"]):
        raise UserError(f"there is no command {words[0]}. To play, give only the settings, as in pgg-local study=3.")
    if not name and words and "=" not in words[0] and not words[0].startswith("-"):
        raise UserError(f"unknown command {words[0]}. {suggest(words[0], COMMANDS)} Settings are written key=value.")
    from pgg_local.terminal import show_messages

    show_messages()
    command = importlib.import_module(f"pgg_local.cli.{(name or 'play').replace('-', '_')}")
    parser = _Parser(
        prog=f"pgg-local {name or ''}".strip(),
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    return int(command.main(parser.parse_intermixed_args(_flags_as_keys(parser, words))))


def _stop(number: int, _: FrameType | None) -> NoReturn:
    # SLURM and the job's script may both send it, and the second would cut the clean-up short.
    signal.signal(number, lambda *_: None)
    raise Stopped(number)


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0, 1 for a fault, 2 for bad input, or 128 plus the number of the signal that stopped us."""
    if arguments is None and sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        # Python could neither read an accent in an argument nor open a file that has one.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    before = {number: signal.signal(number, _stop) for number in stops}
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except RunError as error:
        return _fail(f"error: {str(error).rstrip('.')}. {_AGAIN}", 1)
    except KeyboardInterrupt:
        return _fail(f"Interrupted. {_AGAIN}", 130)
    except Stopped as stop:
        return _fail(f"Stopped by {signal.Signals(stop.signal).name}. {_AGAIN}", 128 + stop.signal)
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        if error.errno in (errno.EACCES, errno.EROFS, errno.EPERM, errno.ENAMETOOLONG):
            return _fail(f"error: {where}{error.strerror}. Choose a folder that you can write to.", 2)
        fix = " Free some space." if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else ""
        return _fail(f"error: {where}{error.strerror or error}.{fix} {_AGAIN}", 1)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
