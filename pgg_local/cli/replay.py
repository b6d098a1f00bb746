"""Derive every prompt, payoff and move again from the journal, with no model. The exit status is 1 on a mismatch."""

import argparse

from pgg_local.cli import arguments as keys
from pgg_local.workflows.replay import replay

_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=keys.folder, metavar="DIR", help="a run folder")


def main(args: argparse.Namespace) -> int:
    found = replay(args.dir)
    for note in found.notes[:_SHOWN]:
        print(f"note: {note}")
    for mismatch in found.mismatches[:_SHOWN]:
        print(f"mismatch: {mismatch}.")
    count = len(found.mismatches)
    verdict = f"{count:,} mismatch{'es' * (count > 1)}" if count else "no mismatch"
    print(f"Replayed {found.decisions:,} decisions in {found.games:,} games: {verdict}.")
    return 1 if count else 0
