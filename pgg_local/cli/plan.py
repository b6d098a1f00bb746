"""Show what a run would take, and a sample prompt. It loads no weights and writes nothing.

examples:
  pgg-local plan +study=3 model=llama4
  pgg-local plan runs/pilot --precision 0.25      how many games each cell needs
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from pgg_local.cli import arguments as keys
from pgg_local.errors import UserError
from pgg_local.play.game import Seat
from pgg_local.play.prompts import Scripts
from pgg_local.store.manifest import read_played
from pgg_local.terminal import columns, transcript_text
from pgg_local.workflows.plan import Run, describe, prepare, preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    keys.add_experiment(parser)
    parser.add_argument(
        "--precision", type=float, metavar="POINTS", help="with a pilot's DIR: the half-width wanted of a 95%% interval"
    )


def main(args: argparse.Namespace) -> int:
    folder = keys.lone_folder(args)
    if args.precision is not None:
        if not folder:
            raise UserError("--precision works from a pilot run. Play one with games=20, and give its folder.")
        print(_games_needed(folder, args.precision))
    elif folder:
        stored = read_played(folder)
        print(*_plan(prepare(stored.config.model_copy(update={"out": str(folder)}), cells=stored.cells)), sep="\n")
    else:
        runs = [preview(config, in_sweep=args.multirun) for config in keys.configs(args)]
        print("\n\n".join("\n".join(_plan(run)) for run in runs))
    return 0


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GB" if count >= 2**30 else f"{count / 2**20:,.0f} MB"


def _plan(run: Run) -> Iterator[str]:
    config, scripts = run.config, Scripts(run.config)
    yield from describe(run)
    for key in ("conditions", "pairings", "wordings"):
        yield f"  {key}: {', '.join(getattr(config, key))}"
    yield f"  folder: {run.folder}"
    players = config.game.players
    seats = {"model": players} if config.model == config.opponent else {"model": 1, "opponent": players - 1}
    for role, count in seats.items():
        model = config.roles[role]
        yield f"\n{model.id}\n  hardware: {model.hardware or f'{model.gpu_count} GPU, or the CPU'}"
        if need := run.needs.get(role):
            tokens = need.context * count
            yield f"  tokens: at most {need.context:,} in a conversation, {tokens * sum(run.cells.values()):,} in all"
            if per_token := need.checkpoint.cache_bytes_per_token():
                yield f"  cache: at most {_size(per_token * tokens)} for each game in flight, at 16 bits"
            if weights := need.checkpoint.weight_bytes():
                yield f"  weights: {_size(weights)}"
    cell = next(iter(run.cells))
    seat = Seat(scripts.rules, scripts.of(cell, 0))
    if config.game.rounds > 1:
        half = config.game.endowment // 2
        seat.observe(half, half * players, "..." if config.reasoning else None)
    yield f"\nA sample prompt: seat 0 of {'/'.join(cell)} in round {seat.round}.\n\n{transcript_text(seat.messages())}"


def _games_needed(folder: Path, precision: float) -> str:
    from pgg_local.analysis.precision import games_needed
    from pgg_local.store.tables import load_decisions

    table = games_needed(load_decisions([folder]), precision)
    if table.empty:
        raise UserError(f"{folder} has no contrast to plan for. Play a pilot with at least two conditions.")
    shown = ["study", "wording", "pairing", "model", "seat", "condition", "baseline"]
    shown = [name for name in shown if name in shown[-2:] or table[name].nunique() > 1]
    rows = table.assign(
        half_width=table.half_width.map("{:.2f}".format).where(table.n > 1),
        games_needed=table.games_needed.astype("string"),
    )
    rows = rows[[*shown, "n", "half_width", "games_needed", "limited_by"]].fillna("-")
    notes = []
    if table.games_needed.notna().any():
        notes.append(f"For ±{precision:g} points wherever more games can give it: games={table.games_needed.max()}")
    if (table.limited_by == "wordings").any():
        notes.append("Where the limit is `wordings`, they disagree too much for more games to help. Add wordings.")
    if table.n.min() < 20:
        notes.append(f"The pilot's smallest cell has {table.n.min()} of the 20 games that a fair guess needs.")
    return "\n".join([columns([list(rows.columns), *rows.to_numpy().tolist()]), "", *notes])
