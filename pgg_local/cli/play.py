"""Play an experiment, or resume it."""

import argparse
from pathlib import Path

from pgg_local.cli import arguments as keys
from pgg_local.terminal import columns
from pgg_local.workflows.run import run_all

add_arguments = keys.add_experiment


def main(args: argparse.Namespace) -> int:
    for run in run_all(keys.configs(args), sweep=args.multirun):
        print_results(run.folder, run.config.shard, run.config.shards)
    return 0


def print_results(folder: Path, shard: int = 0, shards: int = 1) -> None:
    if shards > 1:
        print(f"Shard {shard} of {shards} is done. When all are, run: python -m pgg_local report {folder}")
    else:
        print(
            f"\nMean contribution\n{_means(folder)}\n\nreport.html, effects.csv and decisions.parquet are in {folder}"
        )


def _means(folder: Path) -> str:
    """A row for each wording, pairing and model, and a column for each condition. Finished games only."""
    import pandas as pd

    from pgg_local.analysis.games import in_order

    cell = ["wording", "pairing", "model"]
    with (folder / "decisions.parquet").open("rb") as file:
        frame = pd.read_parquet(file, columns=[*cell, "condition", "game", "round", "rounds", "contribution"])
    finished = frame[frame.groupby([*cell, "condition", "game"])["round"].transform("max") == frame["rounds"]]
    means = finished.groupby([*cell, "condition"])["contribution"].mean().map("{:.2f}".format).unstack(fill_value="")
    table = means[in_order(means.columns)].reset_index()
    return columns([list(table.columns), *table.to_numpy().tolist()])
