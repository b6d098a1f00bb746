"""Rebuild the tables, figures and HTML page of one run, or compare several."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dirs", metavar="DIR", type=Path, nargs="+", help="run folders")
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="where to write (default: the run's folder; for several, ./comparison)"
    )
    parser.add_argument("--drop-failed", action="store_true", help="leave out imported games that hold a failed reply")
    parser.add_argument(
        "--smallest-effect",
        metavar="POINTS",
        type=float,
        help="the smallest effect of interest, to test for no effect (default: the run's smallest_effect)",
    )
    parser.add_argument("--keywords", metavar="WORD", nargs="+", help="what to count in the reasoning")


def main(args: argparse.Namespace) -> int:
    from pgg_local.report.build import build_report
    from pgg_local.store.tables import write_decisions

    folders = [folder.expanduser() for folder in args.dirs]
    out = args.out.expanduser() if args.out else folders[0] if len(folders) == 1 else Path("comparison")
    findings = build_report(
        folders, out, drop_failed=args.drop_failed, smallest_effect=args.smallest_effect, keywords=args.keywords
    )
    if out.resolve() == folders[0].resolve():
        write_decisions(out)
    print(*findings, out / "report.html", sep="\n")
    return 0
