"""Ask the stored games what no sampled log can answer: label swap, response curve, format and comprehension.

Run it again to resume, or after the run has grown. The answers go to probes.parquet and into the report.
On imported human games, it scores the model that model= names at every decision that a person faced.
"""

import argparse

from pgg_local.cli.arguments import Parser, positive
from pgg_local.errors import UserError

_GAMES, _LEVELS, _SAMPLE = 20, 11, 100


def add_arguments(parser: Parser) -> None:
    parser.add_folder("a played run, or imported human games")
    parser.add_keys("where and how the run's models run, as in engine=vllm or model.url=URL")
    parser.add_argument(
        "--games",
        metavar="N",
        type=positive,
        help=f"use the first N games of each cell (default: {_GAMES}), or N human games of each kind (default: all)",
    )
    for flag, default, meaning in (
        ("--levels", _LEVELS, "points on the response curve"),
        ("--sample", _SAMPLE, "decisions of each model for the format probe"),
    ):
        parser.add_argument(flag, metavar="N", type=positive, default=default, help=f"{meaning} (default: {default})")


def main(args: argparse.Namespace) -> None:
    from pgg_local.store.folder import open_human_games
    from pgg_local.workflows.humans.seats import probe_humans
    from pgg_local.workflows.probe.run import probe_run
    from pgg_local.workflows.report import refresh_report

    if not (people := open_human_games(args.dir)):
        probe_run(args.dir, args.keys, args.games or _GAMES, args.levels, args.sample)
    elif (args.levels, args.sample) != (_LEVELS, _SAMPLE):
        raise UserError("--levels and --sample have no effect on human games. Use --games N to ask less.")
    else:
        probe_humans(people, args.keys, args.games)
    refresh_report(args.dir)
    print(f"probes.parquet and report.html are in {args.dir}")
