"""Have a model score each reasoning text from 0 (defecting) to 1 (cooperative), with all names masked.

Run it again to resume. The scores go to judgements.parquet, beside those of other judges, and into the report.
"""

import argparse

from pgg_local.cli.arguments import Parser, positive
from pgg_local.config.files import user_path


def add_arguments(parser: Parser) -> None:
    parser.add_folder("a run with reasoning, or an import")
    parser.add_keys("the judge, as in model=phi4 engine=vllm (default: the run's own model)")
    parser.add_argument("--games", metavar="N", type=positive, help="only the first N games of each cell")
    parser.add_argument("--prompt", metavar="FILE", type=user_path, help="your own prompt, like conf/judge.yaml")


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.judge.run import judge_run
    from pgg_local.workflows.report import refresh_report

    judge_run(args.dir, args.keys, args.games, args.prompt)
    refresh_report(args.dir)
    print(f"judgements.parquet and report.html are in {args.dir}")
