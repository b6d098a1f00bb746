"""Fetch all that a run needs into the Hugging Face cache, so that it can play with no internet and no key.

examples:
  pgg-local download +study=1 model=llama4 opponent=qwen3
  pgg-local download runs/my-run          at the revisions that the run stored
"""

import argparse

from pgg_local.cli import arguments as keys
from pgg_local.engines.files import hub
from pgg_local.store.manifest import read_played
from pgg_local.workflows.plan import prepare

add_arguments = keys.add_experiment


def main(args: argparse.Namespace) -> int:
    if folder := keys.lone_folder(args):
        configs = [read_played(folder).config]
    else:
        configs = [prepare(config, in_sweep=args.multirun).config for config in keys.configs(args)]
    models = {(model.id, model.revision, not model.url): model for each in configs for model in each.roles.values()}
    for model in models.values():
        if model.strategy:
            print(f"{model.id} is scripted, and needs no files.")
        elif model.url:
            print(f"{model.id} is served, so only its tokenizer is needed: {hub.description_folder(model)}")
        else:
            hub.description_folder(model)
            print(f"{model.id} is ready: {hub.weights_folder(model)}")
    return 0
