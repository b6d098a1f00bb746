"""Play a run's stored config again, at its stored revisions, and say how closely the two agree.

examples:
  pgg-local rerun runs/my-run --out runs/again
  pgg-local rerun runs/my-run --out runs/on-vllm engine=vllm games=5
"""

import argparse

from pgg_local.cli.arguments import Parser
from pgg_local.config.files import user_path


def add_arguments(parser: Parser) -> None:
    parser.add_folder()
    parser.add_argument("--out", type=user_path, metavar="DIR", required=True, help="the folder of the new run")
    parser.add_keys("what to change, as in engine=vllm games=5")


def main(args: argparse.Namespace) -> None:
    from pgg_local.workflows.rerun import rerun

    found = rerun(args.dir, args.out, args.keys)
    if not found.moves:
        print("The two runs have no round in common.")
    else:
        if found.models_only:
            print("Scripted seats are left out.")
        print(f"Moves that agree: {_share(found.same_moves, found.moves)}.")
        print(f"Games that agree in every move: {_share(found.same_games, found.games)}.")
        if found.reasonings:
            print(f"Reasoning that agrees, after the same history: {_share(found.same_reasonings, found.reasonings)}.")
        print(
            f"Distributions after the same history: {found.distributions:,}. The largest gap in a probability is "
            f"{found.largest_gap:.2g}, and the mean total variation {found.total_distance / found.distributions:.2g}."
            if found.distributions
            else "Distributions: no decision has one in both runs after the same history."
        )
    print(f"The new run is in {args.out}")


def _share(same: int, of: int) -> str:
    # Rounded down, so that 100% means all.
    return f"{same:,} of {of:,} ({1000 * same // of / 10:g}%)"
