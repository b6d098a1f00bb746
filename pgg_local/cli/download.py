"""Fetch all that a run needs into the Hugging Face cache, so that it can play with no internet and no key.

examples:
  pgg-local download +study=1 model=llama4 opponent=qwen3
  pgg-local download runs/my-run          at the revisions that the run stored
"""

import argparse

from pgg_local.cli.arguments import Parser, lone_folder

add_arguments = Parser.add_experiment


def main(args: argparse.Namespace) -> None:
    from pgg_local.config.compose import compose_jobs
    from pgg_local.store.manifest import read_played
    from pgg_local.workflows.download import download
    from pgg_local.workflows.plan import make_plans

    if folder := lone_folder(args):
        configs = [read_played(folder).config]
    else:
        configs = [plan.config for plan in make_plans(compose_jobs(args.keys, args.config_dir, args.multirun))]
    for line in download(configs):
        print(line)
