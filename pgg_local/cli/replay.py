"""Derive every prompt, payoff and move again from the journal, with no model. The exit status is 1 on a mismatch."""

import argparse

from pgg_local.cli.arguments import Parser

add_arguments = Parser.add_folder
_SHOWN = 10


def main(args: argparse.Namespace) -> int:
    from pgg_local.workflows.replay import replay

    found = replay(args.dir)
    for note in found.notes[:_SHOWN]:
        print(f"note: {note}")
    for mismatch in found.mismatches[:_SHOWN]:
        print(f"mismatch: {mismatch}.")
    count = len(found.mismatches)
    verdict = {0: "no mismatch", 1: "1 mismatch"}.get(count, f"{count:,} mismatches")
    print(f"Replayed {found.decisions:,} decisions in {found.games:,} games: {verdict}.")
    return 1 if count else 0
