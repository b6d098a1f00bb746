"""Print the messages that one seat was sent for one round.

example:
  pgg-local transcript runs/my-run --condition name --pairing NNNN --game 0 --seat 2 --round 5
"""

import argparse
import json

from pgg_local.cli import arguments as keys
from pgg_local.config.choices import match
from pgg_local.errors import UserError, suggest
from pgg_local.play.design import GameKey
from pgg_local.store.journal import Journal
from pgg_local.store.manifest import read_played
from pgg_local.terminal import transcript_text
from pgg_local.workflows.transcript import transcript


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=keys.folder, metavar="DIR", help="a run folder")
    parser.add_argument("--condition", help="needed where the run has several")
    parser.add_argument("--pairing", help="needed where the run has several")
    parser.add_argument("--wording", help="needed where the run has several")
    parser.add_argument("--game", type=int, default=0, help="from 0 (default: 0)")
    parser.add_argument("--seat", type=int, default=0, help="from 0 (default: 0)")
    parser.add_argument("--round", type=int, help="from 1 (default: the last played)")
    parser.add_argument("--json", action="store_true", help="print a list of {role, content}")


def _choose(kind: str, asked: str | None, known: list[str]) -> str:
    if asked is None:
        if len(known) > 1:
            raise UserError(f"this run has several {kind}s. Add --{kind} with one of: {', '.join(known)}.")
        return known[0]
    if found := match(asked, known):
        return found
    raise UserError(f"this run has no {kind} {asked}. {suggest(asked, known)}")


def main(args: argparse.Namespace) -> int:
    run = read_played(args.dir)
    key = GameKey(
        _choose("condition", args.condition, run.config.conditions),
        _choose("pairing", args.pairing, run.config.pairings),
        _choose("wording", args.wording, run.config.wordings),
        args.game,
    )
    messages = transcript(run, Journal(args.dir, run.fingerprint), key, args.seat, args.round)
    if args.json:
        print(json.dumps([message._asdict() for message in messages], indent=2))
    else:
        print(transcript_text(messages))
    return 0
