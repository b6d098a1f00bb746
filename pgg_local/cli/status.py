"""Show the games that are done and missing. The exit status is 0 only when all are done."""

import argparse
import shlex

from pgg_local.cli import arguments as keys
from pgg_local.play.design import Cell
from pgg_local.store import manifest, progress
from pgg_local.store.journal import Journal
from pgg_local.terminal import columns

_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=keys.folder, metavar="DIR", help="a run folder")


def main(args: argparse.Namespace) -> int:
    run = manifest.read_played(args.dir)
    journal = Journal(args.dir, run.fingerprint)
    cells = progress.by_cell(journal, run.cells, run.config.game.rounds)
    rows = [[*cell, games.done, games.begun + games.waiting, games.begun] for cell, games in cells.items()]
    print(columns([[*Cell._fields, "done", "missing", "of which begun"], *rows]), end="\n\n")
    for message in journal.damage[:_SHOWN]:
        print(f"{message}.")
    if len(journal.damage) > _SHOWN:
        print(f"{len(journal.damage) - _SHOWN:,} more lines are damaged.")
    if journal.ignored:
        print(f"Journal lines that are ignored, because they were played twice or follow damage: {journal.ignored:,}.")
    done, planned = sum(games.done for games in cells.values()), sum(run.cells.values())
    if done == planned:
        print(f"Complete: {done:,} of {planned:,} games are done.")
        return 0
    print(
        f"Incomplete: {done:,} of {planned:,} games are done, and {planned - done:,} are missing.\n"
        f"If no job is playing them, submit again, or run: python -m pgg_local resume {shlex.quote(str(args.dir))}"
    )
    return 1
