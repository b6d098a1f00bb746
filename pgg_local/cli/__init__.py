"""The command line. A command's module has `add_arguments(parser)` and `main(args)`. Its docstring is its help."""

from pgg_local.cli.main import main

__all__ = ["main"]
