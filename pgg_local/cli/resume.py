"""Play what a run folder lacks, from the config that it holds.

Keys may change how it is played (engine, model.url, shard, shards) or add to it (games), but not the experiment.

examples:
  pgg-local resume runs/my-run
  pgg-local resume runs/my-run engine=vllm shard=0 shards=2
"""

import argparse
from contextlib import nullcontext

from pgg_local.cli import arguments as keys
from pgg_local.cli.play import print_results
from pgg_local.cluster.servers import served
from pgg_local.workflows import resume as stored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=keys.folder, metavar="DIR", help="a run folder")
    keys.add_keys(parser, "settings for this start, as in engine=vllm")
    parser.add_argument("--request", metavar="NAME", help="play only what requests/NAME.json asks for, as a job does")
    parser.add_argument("--serve", action="store_true", help="start `vllm serve` for each model, and stop it after")
    parser.add_argument("--no-report", action="store_true", help="leave the tables and the report to `report`")


def main(args: argparse.Namespace) -> int:
    run = stored.to_resume(args.dir, args.keys, args.request)
    serve = args.serve and run.config.shard in stored.unfinished_shards(run)
    with served(run) if serve else nullcontext(run) as playable:
        stored.play(playable)
    if not args.no_report:
        stored.finish(run)
        print_results(run.folder, run.config.shard, run.config.shards)
    return 0
