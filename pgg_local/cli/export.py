"""Write the decisions of runs as one flat table, with ids for each game, pair and player.

examples:
  pgg-local export runs/my-run --out decisions.csv
  pgg-local export runs/* --out decisions.dta
"""

import argparse

from pgg_local.cli.arguments import Parser, home_path


def add_arguments(parser: Parser) -> None:
    parser.add_argument("dirs", metavar="DIR", type=home_path, nargs="+", help="run folders")
    parser.add_argument("--out", metavar="FILE", type=home_path, required=True, help="a .csv or .dta file")


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.export import export

    print(f"{export(args.dirs, args.out):,} decisions are in {args.out}")
