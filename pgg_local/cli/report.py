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
    parser.add_argument("--drop-all-zero", action="store_true", help="leave out games in which nobody ever contributes")
    parser.add_argument("--estimator", choices=["adjusted", "plain"], help="(default: each run's own)")
    parser.add_argument("--baseline", metavar="DIR", type=home_path, help="test each run against this one")


def main(args: argparse.Namespace) -> None:
    from pgg_local.store.folder import run_name
    from pgg_local.workflows.report import write_report

    dirs = args.dirs
    options = {
        name: getattr(args, name)
        for name in ("drop_failed", "drop_all_zero", "smallest_effect", "estimator", "keywords")
    }
    if args.baseline:
        same = [each for each in dirs if each.resolve() == args.baseline.resolve()]
        dirs, options["baseline"] = dirs if same else [args.baseline, *dirs], run_name((same or [args.baseline])[0])
    out = args.out or (dirs[0] if len(dirs) == 1 and not args.baseline else Path("comparison"))
    print(*write_report(dirs, out, **options), out / "report.html", sep="\n")
