"""Play a run's stored config again, at its stored revisions, and say how closely the two agree.

examples:
  pgg-local rerun runs/my-run --out runs/again
  pgg-local rerun runs/my-run --out runs/on-vllm engine=vllm games=5
"""

import argparse
import math

from pgg_local.cli import arguments as keys
from pgg_local.workflows import resume as stored
from pgg_local.workflows.rerun import Agreement, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=keys.folder, metavar="DIR", help="a run folder")
    parser.add_argument("--out", type=keys.folder, metavar="DIR", required=True, help="the folder of the new run")
    keys.add_keys(parser, "what to change, as in engine=vllm games=5")


def _share(same: int, of: int) -> str:
    # Rounded down, so that 100% means all.
    return f"{same:,} of {of:,} ({math.floor(1000 * same / of) / 10:g}%)"


def _describe(found: Agreement) -> list[str]:
    if not found.moves:
        return ["The two runs have no round in common."]
    lines = [
        *["Scripted seats are left out."] * found.models_only,
        f"Moves that agree: {_share(found.same_moves, found.moves)}.",
        f"Games that agree in every move: {_share(found.same_games, found.games)}.",
    ]
    if found.reasonings:
        lines.append(
            f"Reasoning that agrees, after the same history: {_share(found.same_reasonings, found.reasonings)}."
        )
    if not found.distributions:
        return [*lines, "Distributions: no decision has one in both runs after the same history."]
    return [
        *lines,
        f"Distributions after the same history: {found.distributions:,}. The largest gap in a probability is "
        f"{found.largest_gap:.2g}, and the mean total variation {found.total_distance / found.distributions:.2g}.",
    ]


def main(args: argparse.Namespace) -> int:
    run = stored.to_rerun(args.dir, args.out, args.keys)
    stored.play(run)
    stored.finish(run)
    print(*_describe(compare(args.dir, run.folder)), f"The new run is in {run.folder}", sep="\n")
    return 0
