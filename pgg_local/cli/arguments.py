"""How a command declares its arguments, and reads them."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pgg_local.config.files import user_path
from pgg_local.errors import UserError

Args = argparse.Namespace


def home_path(text: str) -> Path:
    """The type of an argument that is a path, and that is printed as it was typed."""
    return user_path(text) if text.startswith("~") else Path(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(text)


_TYPES = {"DIR": user_path, "FILE": user_path, "N": _positive, "INDEX": int, "POINTS": float, "NUMBER": float}


class Argument:
    """An argument as its help shows it, such as `--out DIR`. The word in capitals gives its usual type."""

    def __init__(self, usage: str, help: str, **options: Any) -> None:
        *self.names, value = usage.split()
        if value.startswith("-"):
            self.names.append(value)
            self.options = {"help": help, "action": "store_true", **options}
        elif value.startswith("{"):
            self.options = {"help": help, "choices": value.strip("{}").split(","), **options}
        else:
            self.options = {"help": help, "metavar": value, "type": _TYPES.get(value), **options}


def keys(help: str) -> Argument:
    return Argument("keys KEY=VALUE", help, nargs="*")


RUN_FOLDER = Argument("dir DIR", "a run folder")
EXPERIMENT = (
    keys("settings, as in study=3 model=llama4"),
    Argument("-m --multirun", "sweep over values with commas between them"),
    Argument("--config-dir DIR", "your own study/, game/, model/ and wording/ files"),
)


class Subcommand(NamedTuple):
    """A function of the parsed arguments, which may return an exit status."""

    run: Callable[[Args], int | None]
    help: str | None
    arguments: tuple[Argument, ...]

    def read(self, name: str, words: list[str]) -> Args:
        """The arguments that `words` give. Where it takes keys, `--study 3` and `--study=3` mean `study=3`."""
        parser = _Parser(f"pgg-local {name}".strip(), formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.description, parser.allow_abbrev = self.help, False
        for argument in self.arguments:
            parser.add_argument(*argument.names, **argument.options)
        known = {"--help", *(name for argument in self.arguments for name in argument.names)}
        spelled, rest = [], iter(words)
        for word in rest:
            flag, equals, value = word.partition("=")
            if "keys" in known and flag.startswith("--") and flag not in known:
                value = value if equals else next(rest, "")
                if value.startswith("--") and not equals:
                    raise UserError(f"{flag} needs a value, and is followed by {value}. Write {flag[2:]}=VALUE.")
                word = f"{flag[2:].replace('-', '_')}={value}"
            spelled.append(word)
        return parser.parse_intermixed_args(spelled)


def command(*arguments: Argument) -> Callable[[Callable[[Args], int | None]], Subcommand]:
    """Make a command of a function, whose docstring is its help."""
    return lambda run: Subcommand(run, inspect.getdoc(run), arguments)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def is_key(word: str) -> bool:
    """Whether `word` looks like `key=value`, or like `~key`, which removes a key."""
    return "/" not in word.partition("=")[0] if word.startswith("~") else "=" in word


def lone_folder(args: Args) -> Path | None:
    """The DIR of a command that takes either KEYS or DIR."""
    folders = [user_path(word) for word in args.keys if not is_key(word) or (word[0] != "~" and Path(word).is_dir())]
    if folders and len(args.keys) > 1:
        raise UserError(f"{folders[0].name} is not key=value. Give either settings or one run folder.")
    return folders[0] if folders else None
