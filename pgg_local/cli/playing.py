"""The commands that prepare a run, play it, and follow its progress."""

import shlex
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pgg_local.cli import results
from pgg_local.cli.arguments import EXPERIMENT, RUN_FOLDER, Args, Argument, Subcommand, command, keys, lone_folder
from pgg_local.config.files import user_path
from pgg_local.errors import UserError
from pgg_local.terminal import columns

if TYPE_CHECKING:
    from pgg_local.config.compose import Job
    from pgg_local.workflows.doctor.diagnosis import Diagnosis
    from pgg_local.workflows.plan import Plan

_DRY_RUN = Argument("--dry-run", "print the scripts, and write and submit nothing")
# The commands that `submit` can run as a job.
_JOBS = {"judge": results.judge, "probe": results.probe, "trace": results.trace}


def _jobs(args: Args) -> list["Job"]:
    from pgg_local.config.compose import compose_jobs

    return compose_jobs(args.keys, args.config_dir, args.multirun)


@command(
    *EXPERIMENT,
    Argument("-c --cfg {job,hydra,all}", "print the composed config, and stop"),
    Argument("--resolve", "with --cfg: resolve the interpolations"),
    Argument("-p --package KEY", "with --cfg: print only this block"),
)
def play(args: Args) -> None:
    """Play an experiment, or resume it."""
    from pgg_local.config import compose, overrides
    from pgg_local.workflows.run import run_sweep

    if args.cfg:
        sweep = overrides.from_arguments(args.keys, args.config_dir, args.multirun)
        print(compose.show(sweep, args.config_dir, args.cfg, args.package, args.resolve), end="")
    elif args.resolve or args.package:
        raise UserError("--resolve and --package change what --cfg prints. Add --cfg job.")
    else:
        for played in run_sweep(_jobs(args)):
            _print_results(played)


def _print_results(played: "Plan") -> None:
    from pgg_local.store import manifest
    from pgg_local.workflows.report import mean_outcomes

    folder, shard, shards = played.report_folder, played.config.shard, played.config.shards
    if shards > 1:
        print(f"Shard {shard} of {shards} is done. When all are, run: python -m pgg_local report {folder}")
    elif not manifest.exists(folder):
        print(f"\nreport.html, its CSV files and a folder for each game's run are in {folder}")
    else:
        title, rows = mean_outcomes(folder)
        print(f"\n{title}\n{columns(rows)}\n\nreport.html, effects.csv and decisions.parquet are in {folder}")


@command(
    *EXPERIMENT,
    Argument("--rendered", "show the sample prompt exactly as the model reads it"),
    Argument("--precision POINTS", "with a pilot's DIR: the half-width wanted of a 95%% interval"),
)
def plan(args: Args) -> None:
    """Show what a run would take, and a sample prompt. It loads no weights and writes nothing.

    examples:
      pgg-local plan +study=3 model=llama4
      pgg-local plan runs/pilot --precision 0.25      how many games each cell needs
    """
    from pgg_local.store.load import runs_in
    from pgg_local.workflows.forecast import forecast, games_for_precision
    from pgg_local.workflows.plan import make_plans, preview
    from pgg_local.workflows.resume import plan_resume

    folder = lone_folder(args)
    if args.precision is not None:
        if not folder:
            raise UserError("--precision works from a pilot run. Play one with games=20, and give its folder.")
        print(games_for_precision(folder, args.precision))
        return
    if folder:
        plans = [plan_resume(run, quick=True) for run in runs_in(folder)]
    else:
        plans = make_plans(_jobs(args), partial(preview, quick=not args.rendered))
    print("\n\n".join("\n".join(forecast(plan, args.rendered)) for plan in plans))


@command(*EXPERIMENT, Argument("--gpu", "play on the GPU, and compare with a plain fp32 pass"))
def doctor(args: Args) -> int:
    """Check whether this machine can play a config, and say how to mend it if not. The exit status is 0 if it can.

    examples:
      pgg-local doctor +study=3 model=llama4
      pgg-local doctor --gpu                  play a small random model on each engine, with no download
      pgg-local doctor --gpu model.gpus=2     the same over two GPUs
    """
    from pgg_local.workflows.doctor.diagnosis import with_skips

    shown: list[Diagnosis] = []
    for diagnosis in _diagnoses(args):
        (finding,) = with_skips([diagnosis])
        if finding not in shown:
            shown.append(finding)
            print(f"{finding.status:9}{finding.check:14}{finding.text}", flush=True)
    failed = dict.fromkeys(finding.check for finding in shown if finding.status == "failed")
    if failed:
        print(f"\nThis machine cannot play it. Mend: {', '.join(failed)}.")
        return 2
    print("\nEach engine tried plays correctly here." if args.gpu else "\nThis machine can play it.")
    return 0


def _diagnoses(args: Args) -> Iterator["Diagnosis"]:
    from pgg_local.workflows.doctor import checks, command

    if args.gpu:
        if args.multirun or args.config_dir:
            raise UserError("doctor --gpu takes neither -m nor --config-dir. Leave it out.")
        yield from command.trial(args.keys)
        return
    from pgg_local.cluster.resources import examine_cluster
    from pgg_local.cluster.submit import download_command

    jobs, download = _jobs(args), download_command(args.keys, args.config_dir, args.multirun)
    yield from checks.examine_launch(jobs)
    for job in jobs:
        yield from command.examine_job(job, download)
        yield from examine_cluster(job.config, download)


@command(*EXPERIMENT)
def download(args: Args) -> None:
    """Fetch all that a run needs into the Hugging Face cache, so that it can play with no internet and no key.

    examples:
      pgg-local download +study=1 model=llama4 opponent=qwen3
      pgg-local download runs/my-run          at the revisions that the run stored
    """
    from pgg_local.store import load, manifest
    from pgg_local.workflows import download, plan

    folder = lone_folder(args)
    runs = map(manifest.read_played, load.runs_in(folder)) if folder else plan.make_plans(_jobs(args))
    for line in download.download([run.config for run in runs]):
        print(line)


@command(*EXPERIMENT, _DRY_RUN)
def submit(args: Args) -> None:
    """Play on a SLURM cluster: an array with a task for each shard, and a report job after it.

    The runs of a sweep that load the same models share one array, and one load.
    Submit again to play only what is missing. conf/slurm/default.yaml explains the slurm.* keys.

    examples:
      pgg-local submit +study=3 model=qwen3-8b shards=8 slurm.partition=gpu slurm.account=lab
      pgg-local submit +study=1 model=llama4 opponent=qwen3 --dry-run
      pgg-local submit judge runs/my-run model=phi4
      pgg-local submit probe runs/my-run
      pgg-local submit trace runs/my-screen
    """
    from pgg_local.cluster import slurm, submit

    if not args.dry_run:
        slurm.require()
    runs = submit.draft_sweep(args.keys, args.config_dir, args.multirun, args.dry_run)
    for text in submit.show_scripts(runs) if args.dry_run else submit.queue_runs(runs):
        print(text, flush=True)


def as_job(words: list[str]) -> tuple[Subcommand, list[str]] | None:
    """The command that queues `judge`, `probe` or `trace`, and its words, if those of `submit` ask for one of them."""
    name = next((word for word in words if word != "--dry-run"), "")
    if name not in _JOBS:
        return None
    if {"-m", "--multirun", "--config-dir"} & {word.partition("=")[0] for word in words}:
        raise UserError(f"submit {name} takes neither -m nor --config-dir. Leave it out.")
    arguments = [argument for argument in _JOBS[name].arguments if argument.names != _DRY_RUN.names]
    defaults = {option.names[0]: option.options.get("default") for option in arguments if option.names[0][0] == "-"}
    words.remove(name)
    # Here an option may also be written like a key, as in games=5.
    words = [f"--{word}" if "=" in word and f"--{word.partition('=')[0]}" in defaults else word for word in words]
    return Subcommand(partial(_submit_job, name, defaults), submit.help, (*arguments, _DRY_RUN)), words


def _submit_job(name: str, defaults: dict[str, object], args: Args) -> None:
    from pgg_local.cluster import slurm, submit

    if not args.dry_run:
        slurm.require()
    if name == "probe":
        results.probe_options(args)  # So that a bad file is refused now, and not after the wait in the queue.
    values = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in sorted(defaults)}
    given = {flag: value for flag, value in values.items() if value not in (False, defaults[flag])}
    flags = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
    job = submit.draft_job(name, args.dir, args.keys, flags, args.dry_run)
    for text in [job.script] if args.dry_run else submit.queue_command(job):
        print(text, flush=True)


@command(
    RUN_FOLDER,
    keys("settings for this start, as in engine=vllm"),
    Argument("--request NAME", "play only what requests/NAME.json asks for, as a job does"),
    Argument("--then NAME", "play that next, on the same models", nargs=2, metavar=("DIR", "NAME"), action="append"),
    Argument("--serve", "start `vllm serve` for each model, and stop it after"),
    Argument("--no-report", "leave the tables and the report to `report`"),
)
def resume(args: Args) -> None:
    """Play what a run folder lacks, from the config that it holds.

    Keys may change how it is played (engine, model.url, shard, shards) or add to it (games), but not the experiment.

    examples:
      pgg-local resume runs/my-run
      pgg-local resume runs/my-run engine=vllm shard=0 shards=2
    """
    from pgg_local.cluster.servers import served_together
    from pgg_local.store.load import runs_in
    from pgg_local.workflows import resume, run
    from pgg_local.workflows.doctor.checks import require_playable

    inside = runs_in(args.dir)
    runs = [(folder, args.request) for folder in inside]
    runs += [(user_path(folder), request) for folder, request in args.then or ()]
    plans, refusals = resume.plan_resumes(runs, args.keys)
    left = list(filter(resume.has_games_left, plans))
    if not args.serve:
        for plan in left:
            require_playable(plan.seats, plan.config.engine)
    with served_together(left) if args.serve and left else nullcontext(plans) as playable:
        run.play(*playable)
    if inside != [args.dir]:
        plans = [replace(plan, parent=args.dir) for plan in plans]
    if not args.no_report:
        for plan in {plan.report_folder: plan for plan in plans}.values():
            run.finish(plan)
            _print_results(plan)
    if refusals:
        raise refusals[0]


@command(RUN_FOLDER)
def status(args: Args) -> int:
    """Show the games that are done and missing. The exit status is 0 only when all are done."""
    from pgg_local.store.load import runs_in

    statuses: list[int] = []
    for folder in runs_in(args.dir):
        if folder != args.dir:
            print(f"\n{folder}" if statuses else folder)
        statuses.append(_print_status(folder))
    return max(statuses)


def _print_status(folder: Path) -> int:
    from pgg_local.store.derived import stale_notice
    from pgg_local.store.folder import RunFolder
    from pgg_local.workflows.precision import with_due_games

    run = with_due_games(RunFolder.open(folder))
    journal, cells = run.journal, run.progress()
    head = ["condition", "pairing", "wording", "done", "missing", "of which begun"]
    print(columns([head, *([*cell, *games] for cell, games in cells.items())]), end="\n\n")
    for message in journal.damage[: results.MESSAGES_SHOWN]:
        print(f"{message}.")
    if len(journal.damage) > results.MESSAGES_SHOWN:
        print(f"{len(journal.damage) - results.MESSAGES_SHOWN:,} more lines are damaged.")
    if journal.ignored:
        print(f"Journal lines that are ignored, because they were played twice or follow damage: {journal.ignored:,}.")
    if notice := stale_notice(run):
        print(notice)
    done, planned = sum(games.done for games in cells.values()), sum(run.cells.values())
    if done == planned:
        print(f"Complete: {done:,} of {planned:,} games are done.")
        return 0
    print(
        f"Incomplete: {done:,} of {planned:,} games are done, and {planned - done:,} are missing.\n"
        f"If no job is playing them, submit again, or run: python -m pgg_local resume {shlex.quote(str(folder))}"
    )
    return 1
