"""Show what a run would take, and a sample prompt. It loads no weights and writes nothing.

examples:
  pgg-local plan +study=3 model=llama4
  pgg-local plan runs/pilot --precision 0.25      how many games each cell needs
"""

import argparse
from functools import partial

from pgg_local.cli.arguments import Parser, lone_folder
from pgg_local.errors import UserError


def add_arguments(parser: Parser) -> None:
    parser.add_experiment()
    parser.add_argument("--rendered", action="store_true", help="show the sample prompt exactly as the model reads it")
    parser.add_argument(
        "--precision", type=float, metavar="POINTS", help="with a pilot's DIR: the half-width wanted of a 95%% interval"
    )


def main(args: argparse.Namespace) -> None:
    from pgg_local.config.compose import compose_jobs
    from pgg_local.workflows.forecast import forecast, games_for_precision
    from pgg_local.workflows.plan import make_plans, preview
    from pgg_local.workflows.resume import plan_resume

    folder = lone_folder(args)
    if args.precision is not None:
        if not folder:
            raise UserError("--precision works from a pilot run. Play one with games=20, and give its folder.")
        print(games_for_precision(folder, args.precision))
        return
    if folder:
        plans = [plan_resume(folder, quick=True)]
    else:
        jobs = compose_jobs(args.keys, args.config_dir, args.multirun)
        plans = make_plans(jobs, partial(preview, quick=not args.rendered))
    print("\n\n".join("\n".join(forecast(plan, args.rendered)) for plan in plans))
