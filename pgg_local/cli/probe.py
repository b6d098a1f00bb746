"""Ask the stored games what no sampled log can answer: label swap, response curve, format and comprehension.

Run it again to resume, or after the run has grown. The answers go to probes.parquet and into the report.
"""

import argparse

from pgg_local.cli.arguments import Parser, positive


def add_arguments(parser: Parser) -> None:
    parser.add_folder("a played run")
    parser.add_keys("where and how the run's models run, as in engine=vllm or model.url=URL")
    for flag, default, meaning in (
        ("--games", 20, "use the first N games of each cell"),
        ("--levels", 11, "points on the response curve"),
        ("--sample", 100, "decisions of each model for the format probe"),
    ):
        parser.add_argument(flag, metavar="N", type=positive, default=default, help=f"{meaning} (default: {default})")


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.probe.run import probe_run
    from pgg_local.workflows.report import refresh_report

    probe_run(args.dir, args.keys, args.games, args.levels, args.sample)
    refresh_report(args.dir)
    print(f"probes.parquet and report.html are in {args.dir}")
