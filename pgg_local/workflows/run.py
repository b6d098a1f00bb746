"""Play a plan: connect its engines, its games and its journal."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from pgg_local.config.compose import Job
from pgg_local.config.hydra_config import launch
from pgg_local.config.identity import treatment
from pgg_local.config.schema import Config
from pgg_local.engines.base import Engine
from pgg_local.engines.files import hub, weights
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.running import RunningEngines
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import UserError
from pgg_local.play.design import decisions_a_round
from pgg_local.play.game import Game, game_length
from pgg_local.play.loop import Cache, play_games
from pgg_local.play.players import seat_players
from pgg_local.store import derived, manifest
from pgg_local.store.folder import RunFolder
from pgg_local.store.journal import Header, Journal, JournalWriter
from pgg_local.terminal import progress, showing_messages
from pgg_local.workflows import report, trust
from pgg_local.workflows.describe import announce, caveats_at_start, first_move_noise
from pgg_local.workflows.doctor.checks import require_launchable
from pgg_local.workflows.plan import Plan, make_plan, make_plans
from pgg_local.workflows.precision import ShardGames, with_due_games

log = logging.getLogger(__name__)

_SCRIPTED = {"engine": "scripted", "device": "cpu", "dtype": None}
#: More seats in flight keep no engine busier, and only hold more memory and more work to lose.
MOST_SEATS = 2048


def run_sweep(jobs: Sequence[Job]) -> Iterator[Plan]:
    """Check every job, and then play them: in this process, or through the launcher that the sweep names.

    A plan is yielded for each report, once that is written. For the games of `each_game` it is that of the last.
    """
    launched = [job.for_launcher for job in jobs if job.for_launcher]
    plans = make_plans(jobs, partial(make_plan, here=not launched))
    if launched:
        require_launchable(jobs)
    with undoing_false_starts(plans):
        yield from _launch_all(plans, launched) if launched else _run_all(plans)


@contextmanager
def undoing_false_starts(plans: Sequence[Plan]) -> Iterator[None]:
    """Where bad input stops a new run before its first round ends, leave its folder free for the corrected keys.

    The folder of a shard stays, since the others may be about to write there.
    """
    new = [plan for plan in plans if plan.config.shards == 1 and not manifest.exists(plan.folder)]
    try:
        yield
    except UserError:
        for plan in new:
            if not any(Journal(plan.folder, plan.fingerprint)):
                manifest.withdraw(plan.folder, plan.config)
        raise


def _launch_all(plans: Sequence[Plan], launched: Sequence[DictConfig]) -> Iterator[Plan]:
    # The folders are made here, so that each job plays exactly what was checked.
    configs = [register(plan).config.model_copy(update={"out": str(plan.folder)}) for plan in plans]
    folders = [plan.folder for plan in plans]
    errors = launch(launched, folders, partial(_run_job, configs, [plan.parent for plan in plans]))
    for plan, error in zip(plans, errors, strict=True):
        if error:
            log.warning("%s failed: %s", plan.folder, error)
        elif _is_last_of_its_report(plan, plans):
            if plan.parent or folders.count(plan.folder) > 1:  # Its job may have ended before another of its report.
                finish(plan)
            yield plan
    if any(errors):
        raise next(filter(None, errors))


def _run_job(configs: Sequence[Config], parents: Sequence[Path | None], number: int) -> None:
    """Play one job of a sweep, in a process that a launcher started, or in the caller's own."""
    with showing_messages():
        plan = register(make_plan(configs[number], here=True))
        play(plan)
        if not parents[number]:
            finish(plan)


def _run_all(plans: Sequence[Plan]) -> Iterator[Plan]:
    """Play each plan, and yield it when its files are written. Those of one lineup go together, so it loads once."""
    by_lineup: dict[object, list[Plan]] = {}
    for plan in plans:
        lineup = tuple(dict.fromkeys((model.id, model.dtype) for model in plan.seats))
        by_lineup.setdefault(lineup, []).append(plan)
    ordered = [plan for peers in by_lineup.values() for plan in peers]
    with RunningEngines([spec for plan in plans for spec in plan.specs.values()]) as engines:
        for plan in ordered:
            play_missing(register(plan), engines)
            if plan is ordered[-1]:
                engines.close()
            if _is_last_of_its_report(plan, ordered):
                finish(plan)
                yield plan


def _is_last_of_its_report(plan: Plan, plans: Sequence[Plan]) -> bool:
    return not plan.parent or plan is [peer for peer in plans if peer.parent == plan.parent][-1]


def register(plan: Plan, from_folder: Sequence[Config] | None = None) -> Plan:
    """Store the config that the user gave, or else those that came `from_folder`. A folder keeps its fingerprint."""
    for request in [plan.config] if from_folder is None else from_folder:
        stored = manifest.register(plan.folder, request, plan.fingerprint, plan.stated)
        plan = replace(plan, fingerprint=stored.fingerprint)
    if from_folder is None:
        trust.note_as_own(plan.folder, trust.risky(plan.config))
    for key in plan.stated:
        for folder in {plan.folder, plan.report_folder}:
            derived.forget_option(folder, key)
    return plan


def play(*plans: Plan) -> None:
    """Play registered plans in turn on one set of engines, so that a model which they share loads once."""
    with RunningEngines([spec for plan in plans for spec in plan.specs.values()]) as engines:
        for plan in plans:
            if len(plans) > 1:
                log.info("Playing %s.", plan.folder)
            play_missing(plan, engines)


def finish(plan: Plan) -> None:
    """Write the tables and the report. A shard leaves that to whoever sees that all shards are done."""
    if plan.config.shards > 1:
        return
    if not plan.has_precision:
        asked, held = sum(plan.cells.values()), sum(with_due_games(RunFolder.open(plan.folder)).cells.values())
        if held > asked:
            log.warning("%s", f"the report covers the whole folder: {held:,} games, not only this command's {asked:,}.")
    report.write_results(plan.report_folder)


def play_missing(plan: Plan, engines: RunningEngines) -> None:
    """Play the rounds of this shard that the journal lacks."""
    config, shard = plan.config, ShardGames(plan, plan.config.shard, plan.config.shards)
    announce(plan)
    for message in shard.run.journal.damage[:3]:
        log.warning("%s. What it held is played again.", message)
    if not any(shard.unfinished()):
        log.info("Nothing is left to play.")
        return
    if not os.access(plan.folder, os.W_OK):  # Known before the weights load, which can take an hour.
        raise UserError(f"{plan.folder} is read-only, and has games left to play. Copy it to a folder of your own.")
    shard.run.refuse_changed_prompts()
    total, done = shard.decisions()
    if done:
        log.info("Resuming after %s of %s decisions.", f"{done:,}", f"{total:,}")
    models = dict(
        zip(plan.specs, engines.models(list(plan.specs.values()), config.engine, config.sampler), strict=True)
    )
    header, most = _header(plan, shard.run, models, total), MOST_SEATS // config.game.seat_count
    while any(shard.unfinished()):
        # A writer continues the journal as it was indexed, so each look at the intervals starts a new file.
        with JournalWriter(shard.run.journal, header) as journal, progress(*shard.decisions(), "decisions") as bar:
            record = partial(_record, journal, bar.update, config, decisions_a_round(config))
            games = map(shard.run.game, shard.unfinished())
            run_async(play_games(games, seat_players(config, models), record, most, caches(plan, models)))
        if not plan.has_precision:
            return
        shard.refresh()


def _record(journal: JournalWriter, count: Callable[[int], object], config: Config, seats: int, game: Game) -> None:
    journal.append(game.key, game.round - 1, game.last_round, game.ended_early)
    unplayed = game_length(config, game.key) - game.length if game.ended_early else 0
    count((1 + unplayed) * seats)


def caches(plan: Plan, models: Mapping[int, LanguageModel]) -> list[Cache]:
    """The cache of each engine, with the seats that it serves."""
    seated: dict[Engine, list[int]] = {}
    game = plan.config.game
    for role, model in models.items():
        seated.setdefault(model.engine, []).extend(range(role, game.seat_count, game.players))
    worst = {engine: sum(plan.specs[seat % game.players].context for seat in seated[engine]) for engine in seated}
    return [
        Cache(engine.capacity, seated[engine], worst[engine], game.played_rounds, engine.slots) for engine in seated
    ]


def _header(plan: Plan, run: RunFolder, models: Mapping[int, LanguageModel], decisions: int) -> Header:
    """What the journal records of a start. The last of its `engines` stands for all the seats that follow."""
    config, engines, noise = plan.config, [], first_move_noise(run, models, decisions)
    for seat, settings in enumerate(plan.seats):
        model = models.get(seat)
        engines.append({"model": settings.name, **(model.engine.details if model else _SCRIPTED)})
        if model and plan.specs[seat].checkpoint.runs_own_code:
            engines[seat]["own_code"] = True
        if model and model in noise:
            engines[seat]["batch_noise"] = noise[model]
    while len(engines) > 1 and engines[-2] == engines[-1]:
        engines.pop()
    caveats = [*plan.caveats, *caveats_at_start(run, models)]
    header = {"shard": config.shard, "shards": config.shards, "engines": engines, "caveats": caveats}
    header |= {"played": treatment(config), "sampler": config.sampler, "corrected": bool(plan.corrections)}
    if 0 in models and not plan.seats[0].url and (folder := hub.folder_at_hand(plan.seats[0])):
        header["parameters"] = weights.count_parameters(folder, plan.specs[0].checkpoint.architecture)
    return header
