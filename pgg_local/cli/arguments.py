"""The arguments of the commands that take KEYS."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pgg_local.errors import UserError

if TYPE_CHECKING:
    from pgg_local.config.schema import Config


def folder(text: str) -> Path:
    """The type of an argument that names a folder."""
    from pgg_local.config.files import user_path

    return user_path(text)


def add_keys(parser: argparse.ArgumentParser, help: str = "settings, as in study=3 model=llama4") -> None:
    """`cli` also puts flags such as `--study 3` into `args.keys`."""
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help=help)


def add_experiment(parser: argparse.ArgumentParser) -> None:
    add_keys(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values with commas between them")
    parser.add_argument("--config-dir", type=folder, metavar="DIR", help="your own study/, model/ and wording/ files")


def configs(args: argparse.Namespace) -> list["Config"]:
    """The config, or with -m those of the sweep."""
    from pgg_local.config.compose import compose
    from pgg_local.config.identity import refuse_shared_games
    from pgg_local.config.overrides import expand

    if args.config_dir and not args.config_dir.is_dir():
        raise UserError(f"--config-dir {args.config_dir} is not a folder. Check the path.")
    found = [compose(keys, args.config_dir) for keys in (expand(args.keys) if args.multirun else [args.keys])]
    refuse_shared_games(found)
    return found


def lone_folder(args: argparse.Namespace) -> Path | None:
    """The DIR of a command that takes either KEYS or DIR."""
    folders = [folder(word) for word in args.keys if "=" not in word or folder(word).is_dir()]
    if folders and len(args.keys) > 1:
        raise UserError(f"{folders[0].name} is not key=value. Give either settings or one run folder.")
    return folders[0] if folders else None
