"""Print the messages that one seat was sent for one round.

example:
  pgg-local transcript runs/my-run --condition name --pairing NNNN --game 0 --seat 2 --round 5
"""

import argparse
import json

from pgg_local.cli.arguments import Parser
from pgg_local.terminal import transcript_text


def add_arguments(parser: Parser) -> None:
    parser.add_folder()
    parser.add_argument("--condition", help="needed where the run has several")
    parser.add_argument("--pairing", help="needed where the run has several")
    parser.add_argument("--wording", help="needed where the run has several")
    parser.add_argument("--game", type=int, default=0, help="from 0 (default: 0)")
    parser.add_argument("--seat", type=int, default=0, help="from 0 (default: 0)")
    parser.add_argument("--round", type=int, help="from 1 (default: the last played)")
    parser.add_argument("--stage", help="such as punish (default: the last of the round)")
    parser.add_argument("--json", action="store_true", help="print a list of {role, content}")


def main(args: argparse.Namespace) -> None:
    from pgg_local.store.folder import RunFolder
    from pgg_local.workflows.transcript import choose_game, transcript

    run = RunFolder.open(args.dir)
    key = choose_game(run, args.game, condition=args.condition, pairing=args.pairing, wording=args.wording)
    messages = transcript(run, key, args.seat, args.round, args.stage)
    print(json.dumps([each._asdict() for each in messages], indent=2) if args.json else transcript_text(messages))
