"""Show the games that are done and missing. The exit status is 0 only when all are done."""

import argparse
import shlex

from pgg_local.cli.arguments import Parser
from pgg_local.terminal import columns

add_arguments = Parser.add_folder
_SHOWN = 10


def main(args: argparse.Namespace) -> int:
    from pgg_local.store.derived import stale_notice
    from pgg_local.store.folder import RunFolder
    from pgg_local.workflows.precision import with_due_games

    run = with_due_games(RunFolder.open(args.dir))
    journal, cells = run.journal, run.progress()
    head = ["condition", "pairing", "wording", "done", "missing", "of which begun"]
    print(columns([head, *([*cell, *games] for cell, games in cells.items())]), end="\n\n")
    for message in journal.damage[:_SHOWN]:
        print(f"{message}.")
    if len(journal.damage) > _SHOWN:
        print(f"{len(journal.damage) - _SHOWN:,} more lines are damaged.")
    if journal.ignored:
        print(f"Journal lines that are ignored, because they were played twice or follow damage: {journal.ignored:,}.")
    if notice := stale_notice(run):
        print(notice)
    done, planned = sum(games.done for games in cells.values()), sum(run.cells.values())
    if done == planned:
        print(f"Complete: {done:,} of {planned:,} games are done.")
        return 0
    print(
        f"Incomplete: {done:,} of {planned:,} games are done, and {planned - done:,} are missing.\n"
        f"If no job is playing them, submit again, or run: python -m pgg_local resume {shlex.quote(str(args.dir))}"
    )
    return 1
