"""Rebuild the tables, figures and HTML page of one run, or compare several."""

import argparse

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
    from pgg_local.workflows.report import report_on

    names = ("drop_failed", "drop_all_zero", "smallest_effect", "estimator", "keywords")
    page, findings = report_on(args.dirs, args.out, args.baseline, **{name: getattr(args, name) for name in names})
    print(*findings, page, sep="\n")
