"""Print the messages that one seat was sent for one round, or the moves of an imported game.

example:
  pgg-local transcript runs/my-run --condition name --pairing NNNN --game 0 --seat 2 --round 5
  pgg-local transcript runs/paper --study 1 --model gpt-4o --condition name --pairing SC --game 3
"""

import argparse
import json
from typing import Any

from pgg_local.cli.arguments import Parser
from pgg_local.errors import UserError
from pgg_local.terminal import transcript_text


def add_arguments(parser: Parser) -> None:
    parser.add_folder()
    parser.add_argument("--study", help="needed where an import has several")
    parser.add_argument("--model", help="one that plays in the game, where an import's study has several lineups")
    parser.add_argument("--condition", help="needed where the run has several")
    parser.add_argument("--pairing", help="needed where the run has several")
    parser.add_argument("--wording", help="needed where the run has several")
    parser.add_argument("--game", type=int, default=0, help="from 0 (default: 0)")
    parser.add_argument("--seat", type=int, default=0, help="from 0 (default: 0)")
    parser.add_argument("--round", type=int, help="from 1 (default: the last played)")
    parser.add_argument("--stage", help="such as punish (default: the last of the round)")
    parser.add_argument("--json", action="store_true", help="print a list of {role, content}, or of the moves")


def main(args: argparse.Namespace) -> None:
    from pgg_local.store.folder import ImportedFolder, open_folder
    from pgg_local.workflows.transcript import choose_game, imported_moves, transcript

    run, cell = open_folder(args.dir), {name: getattr(args, name) for name in ("condition", "pairing", "wording")}
    if isinstance(run, ImportedFolder):
        if args.stage:
            raise UserError("imported games have no prompts, so there is no stage to choose. Leave out --stage.")
        moves = imported_moves(run, args.game, args.seat, args.round, study=args.study, model=args.model, **cell)
        print(json.dumps(moves, indent=2) if args.json else transcript_text(list(map(_described, moves))))
        return
    if args.study or args.model:
        raise UserError("--study and --model choose among imported games, and this run was played. Leave them out.")
    key = choose_game(run, args.game, **cell)
    messages = transcript(run, key, args.seat, args.round, args.stage)
    print(json.dumps([each._asdict() for each in messages], indent=2) if args.json else transcript_text(messages))


def _described(move: dict[str, Any]) -> tuple[str, str]:
    text = f"Gave {move['contribution']}{' (a failed reply)' if move.get('failed') else ''}."
    text += f" By seat: {', '.join(map(str, move['contributions']))}."
    if "punishment_sent" in move:
        text += f" Sent {move['punishment_sent']} punishment points and received {move['punishment_received']}."
    text += f" Gained {move['gain']:g}, for a total of {move['total']:g}."
    return f"round {move['round']}", "\n".join(filter(None, [move.get("reasoning"), text]))
