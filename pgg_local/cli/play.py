"""Play an experiment, or resume it."""

import argparse
from pathlib import Path

from pgg_local.cli.arguments import Parser
from pgg_local.errors import UserError
from pgg_local.terminal import columns


def add_arguments(parser: Parser) -> None:
    parser.add_experiment()
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the composed config, and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve the interpolations")
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg: print only this block")


def main(args: argparse.Namespace) -> None:
    from pgg_local.config.compose import compose_jobs, show
    from pgg_local.workflows.run import run_sweep

    if args.cfg:
        print(show(args.keys, args.config_dir, args.multirun, args.cfg, args.package, args.resolve), end="")
    elif args.resolve or args.package:
        raise UserError("--resolve and --package change what --cfg prints. Add --cfg job.")
    else:
        for plan in run_sweep(compose_jobs(args.keys, args.config_dir, args.multirun)):
            print_results(plan.folder, plan.config.shard, plan.config.shards)


def print_results(folder: Path, shard: int, shards: int) -> None:
    from pgg_local.workflows.report import mean_contributions

    if shards > 1:
        print(f"Shard {shard} of {shards} is done. When all are, run: python -m pgg_local report {folder}")
    else:
        print(f"\nMean contribution\n{columns(mean_contributions(folder))}\n")
        print(f"report.html, effects.csv and decisions.parquet are in {folder}")
