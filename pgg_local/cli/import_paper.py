"""Read a clone of the paper's repository into a run folder, and report on it."""

import argparse

from pgg_local.cli.arguments import Parser, home_path


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "src", metavar="SRC", type=home_path, help="a clone of github.com/long-olivia/collective-defective"
    )
    parser.add_argument("--out", metavar="DIR", type=home_path, required=True, help="the run folder to write")
    parser.add_argument("--skip-damaged", action="store_true", help="name damaged files and import the rest")


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.paper import import_paper
    from pgg_local.workflows.report import write_report

    record = import_paper(args.src, args.out, args.skip_damaged)
    write_report([args.out], args.out)
    print("Imported {games:,} games: {decisions:,} decisions, {failed:,} of them visibly failed.".format(**record))
    print(args.out / "report.html")
