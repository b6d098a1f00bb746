"""Play what a run folder lacks, from the config that it holds.

Keys may change how it is played (engine, model.url, shard, shards) or add to it (games), but not the experiment.

examples:
  pgg-local resume runs/my-run
  pgg-local resume runs/my-run engine=vllm shard=0 shards=2
"""

import argparse
from contextlib import nullcontext

from pgg_local.cli.arguments import Parser
from pgg_local.cli.play import print_results


def add_arguments(parser: Parser) -> None:
    parser.add_folder()
    parser.add_keys("settings for this start, as in engine=vllm")
    parser.add_argument("--request", metavar="NAME", help="play only what requests/NAME.json asks for, as a job does")
    parser.add_argument("--serve", action="store_true", help="start `vllm serve` for each model, and stop it after")
    parser.add_argument("--no-report", action="store_true", help="leave the tables and the report to `report`")


def main(args: argparse.Namespace) -> None:
    from pgg_local.cluster.servers import served
    from pgg_local.workflows.resume import plan_resume
    from pgg_local.workflows.run import finish, play

    plan = plan_resume(args.dir, args.keys, args.request)
    with served(plan) if args.serve else nullcontext(plan) as playable:
        play(playable)
    if not args.no_report:
        finish(plan)
        print_results(plan.folder, plan.config.shard, plan.config.shards)
