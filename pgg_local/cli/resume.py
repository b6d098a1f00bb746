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
from pgg_local.config.files import user_path


def add_arguments(parser: Parser) -> None:
    parser.add_folder()
    parser.add_keys("settings for this start, as in engine=vllm")
    parser.add_argument("--request", metavar="NAME", help="play only what requests/NAME.json asks for, as a job does")
    parser.add_argument(
        "--then",
        nargs=2,
        action="append",
        default=[],
        metavar=("DIR", "NAME"),
        help="then play that request of another folder, with the models still loaded",
    )
    parser.add_argument("--serve", action="store_true", help="start `vllm serve` for each model, and stop it after")
    parser.add_argument("--no-report", action="store_true", help="leave the tables and the report to `report`")


def main(args: argparse.Namespace) -> None:
    from pgg_local.cluster.lineups import served_together
    from pgg_local.workflows.doctor.checks import require_playable
    from pgg_local.workflows.resume import has_games_left, plan_resumes
    from pgg_local.workflows.run import finish, play

    runs = [(args.dir, args.request), *((user_path(folder), request) for folder, request in args.then)]
    plans, refusals = plan_resumes(runs, args.keys)
    left = list(filter(has_games_left, plans))
    for plan in [] if args.serve else left:
        require_playable(plan.seats, plan.config.engine)
    with served_together(left) if args.serve and left else nullcontext(plans) as playable:
        play(*playable)
    for plan in [] if args.no_report else plans:
        finish(plan)
        print_results(plan.folder, plan.config.shard, plan.config.shards)
    if refusals:
        raise refusals[0]
