"""Play an experiment, or resume it."""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from pgg_local.commands import keys
from pgg_local.runner import run_all
from pgg_local.terminal import columns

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
    import pyarrow.parquet as pq

    cell = ["wording", "pairing", "model", "condition"]
    games: defaultdict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0, False])
    with (folder / "decisions.parquet").open("rb") as file:
        for batch in pq.ParquetFile(file).iter_batches(columns=[*cell, "game", "contribution", "round", "rounds"]):
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                game = games[row[:5]]
                game[:] = game[0] + row[5], game[1] + 1, game[2] or row[6] == row[7]
    sums: Counter[tuple[str, ...]] = Counter()
    counts: Counter[tuple[str, ...]] = Counter()
    for key, (given, decisions, finished) in games.items():
        if finished:
            sums[key[:4]] += given
            counts[key[:4]] += decisions
    conditions = sorted({key[3] for key in counts}, key=lambda name: (name != "no_name", name))
    rows = [
        [*row, *(f"{sums[*row, name] / counts[*row, name]:.2f}" if counts[*row, name] else "" for name in conditions)]
        for row in sorted({key[:3] for key in counts})
    ]
    return columns([[*cell[:3], *conditions], *rows])
