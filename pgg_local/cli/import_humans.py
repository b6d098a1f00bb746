"""Read games that people played into a run folder, and report on them.

FILE is HerrmannThoeniGaechterDATA.csv from doi:10.5061/dryad.87301, or a table of your own with the columns group,
round, player and contribution, and optionally target, punishment and city. The options give the rules of your own.
"""

import argparse

from pgg_local.cli.arguments import Parser, home_path, positive

_RULES = (
    ("endowment", positive, "points a round (default: 20)"),
    ("multiplier", float, "what the pool is multiplied by (default: 1.6)"),
    ("punish.most", positive, "the most punishment points on one target (default: 10)"),
    ("punish.cost", float, "what a point costs its sender (default: 1)"),
    ("punish.impact", float, "what a point takes from its target (default: 3)"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", type=home_path, help="a table, as CSV or separated by tabs")
    parser.add_argument("--out", metavar="DIR", type=home_path, required=True, help="the run folder to write")
    for key, kind, meaning in _RULES:
        parser.add_argument(f"--{key.removeprefix('punish.')}", dest=key, metavar="N", type=kind, help=meaning)
    parser.add_argument(
        "--uncapped",
        dest="punish.capped",
        action="store_const",
        const=False,
        help="punishment could take more than its target gained in the round",
    )
    parser.add_argument(
        "--feedback",
        choices=("individual", "pool"),
        help="what players saw in games without punishment (default: individual)",
    )


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.humans.importer import import_humans
    from pgg_local.workflows.report import refresh_report

    stated = {key: value for key, value in vars(args).items() if key not in ("file", "out") and value is not None}
    source = import_humans(args.file, args.out, stated)
    refresh_report(args.out)
    kinds = " and ".join(f"{each['games']:,} {study.replace('_', ' ')}" for study, each in source["studies"].items())
    print(f"Imported {source['decisions']:,} contributions. Games: {kinds}.")
    print(args.out / "report.html")
