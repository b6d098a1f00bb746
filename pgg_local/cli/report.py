"""Rebuild the tables, figures and HTML page of one run, or compare several."""

import argparse
from pathlib import Path

from pgg_local.cli.arguments import Parser, home_path


def add_arguments(parser: Parser) -> None:
    parser.add_argument("dirs", metavar="DIR", type=home_path, nargs="+", help="run folders")
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=home_path,
        help="where to write (default: the run's folder; for several, ./comparison)",
    )
    parser.add_argument("--drop-failed", action="store_true", help="leave out imported games that hold a failed reply")
    parser.add_argument(
        "--smallest-effect",
        metavar="POINTS",
        type=float,
        help="the smallest effect of interest, to test for no effect (default: the run's smallest_effect)",
    )
    parser.add_argument("--keywords", metavar="WORD", nargs="+", help="what to count in the reasoning")


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.report import write_report

    out = args.out or (args.dirs[0] if len(args.dirs) == 1 else Path("comparison"))
    options = {name: getattr(args, name) for name in ("drop_failed", "smallest_effect", "keywords")}
    print(*write_report(args.dirs, out, **options), out / "report.html", sep="\n")
