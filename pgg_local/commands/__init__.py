"""A module for each subcommand, with `add_arguments(parser)` and `main(args)`. Its docstring is its help."""
