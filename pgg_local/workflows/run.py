"""Wire a prepared run to its engines, the loop of play and the journal."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pgg_local.config.schema import Config
from pgg_local.engines.pool import EnginePool
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play import loop as play
from pgg_local.play.game import Table
from pgg_local.play.players import ModelPlayer, Player, ScriptedPlayer
from pgg_local.play.prompts import Scripts
from pgg_local.store import manifest
from pgg_local.store.journal import Journal
from pgg_local.store.writer import JournalWriter
from pgg_local.terminal import progress
from pgg_local.workflows.plan import Run, describe, prepare

log = logging.getLogger(__name__)

_SCRIPTED = {"engine": "scripted", "device": "cpu", "dtype": None}


def run_all(configs: Sequence[Config], sweep: bool = False) -> Iterator[Run]:
    """Check every config, then play each, yielding it when its files are written."""
    runs = [prepare(config, here=True, in_sweep=sweep) for config in configs]
    # Runs of one lineup follow each other, so that it loads once.
    lineups = [(run.config.model.id, run.config.opponent.id, run.config.model.dtype) for run in runs]
    order = sorted(range(len(runs)), key=lambda number: lineups.index(lineups[number]))
    with EnginePool([need for run in runs for need in run.needs.values()]) as pool:
        for run in (runs[number] for number in order):
            play_missing(run, pool)
            if run is runs[order[-1]]:
                pool.close()
            if run.config.shards == 1:
                write_results(run.folder)
            yield run


def seat_players(run: Run, pool: EnginePool) -> list[Player]:
    """A player for each seat. Seats that share an engine share a player, and so a batch."""
    config = run.config
    engines = dict(zip(run.needs, pool.acquire(list(run.needs.values()), config.engine), strict=True))
    shared = {engine: ModelPlayer(config, engine) for engine in engines.values()}
    first, others = (
        ScriptedPlayer(config, model.strategy) if model.strategy else shared[engines[role]]
        for role, model in config.roles.items()
    )
    return [first, *[others] * (config.game.players - 1)]


def play_missing(run: Run, pool: EnginePool, register: bool = True) -> None:
    """Play the rounds of this shard that the journal lacks."""
    config, rounds = run.config, run.config.game.rounds
    for line in describe(run):
        log.info("%s", line)
    fingerprint = manifest.register(run.folder, config, run.fingerprint)[0].fingerprint if register else run.fingerprint
    journal = Journal(run.folder, fingerprint)
    for message in journal.damage[:3]:
        log.warning("%s. What it held is played again.", message)
    total = done = 0
    for key in design.games(run.cells, config.shard, config.shards):
        total, done = total + rounds * config.game.players, done + journal.length(key) * config.game.players
    if done == total:
        log.info("Nothing is left to play.")
        return
    if not os.access(run.folder, os.W_OK):  # Known before the weights load, which can take an hour.
        raise UserError(f"{run.folder} is read-only, and has games left to play. Copy it to a folder of your own.")
    if done:
        log.info("Resuming after %s of %s decisions.", f"{done:,}", f"{total:,}")
    players, scripts = seat_players(run, pool), Scripts(config)
    waiting = (
        Table(scripts, key, journal.rounds(key))
        for key in design.games(run.cells, config.shard, config.shards)
        if journal.length(key) < rounds
    )
    in_flight = play.width(players, max((need.context for need in run.needs.values()), default=1))
    engines = {
        player: {"model": model.name, **(player.engine.details if player.engine else _SCRIPTED)}
        for player, model in zip(players, config.seats, strict=True)
    }
    header = {"shard": config.shard, "shards": config.shards, "engines": list(engines.values())}
    with JournalWriter(run.folder, fingerprint, journal, header) as writer, progress(total, done, "decisions") as bar:
        for wave in play.play(waiting, players, in_flight):
            writer.append((table.key, table.round, moves) for table, moves in wave)
            bar.update(len(wave) * len(players))


def write_results(folder: Path) -> None:
    # Imported here: pandas and matplotlib take seconds to load, and a shard needs neither.
    from pgg_local.report.build import build_report
    from pgg_local.store.tables import write_decisions

    write_decisions(folder)
    for finding in build_report([folder], folder):
        log.info("%s", finding)
