"""Play on a SLURM cluster: an array with a task for each shard, and a report job after it.

Submit again to play only what is missing. docs/cluster.md has the slurm.* keys.

examples:
  pgg-local submit +study=3 model=qwen3-8b shards=8 slurm.partition=gpu slurm.account=lab
  pgg-local submit +study=1 model=llama4 opponent=qwen3 --dry-run
  pgg-local submit judge runs/my-run model=phi4
  pgg-local submit probe runs/my-run
"""

import argparse
import logging
from collections.abc import Sequence

from pgg_local.cli import arguments as keys
from pgg_local.cluster import jobs, slurm
from pgg_local.cluster.jobs import Draft
from pgg_local.config.compose import amend, compose
from pgg_local.config.schema import Config, Slurm
from pgg_local.errors import UserError
from pgg_local.store import manifest
from pgg_local.workflows.plan import describe, prepare, preview

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    keys.add_experiment(parser)
    parser.set_defaults(parser=parser)
    parser.add_argument("--dry-run", action="store_true", help="print the scripts, and write and submit nothing")


def main(args: argparse.Namespace) -> int:
    if not args.dry_run:
        slurm.require()
    # Every run of a sweep is checked before the first is queued.
    drafts = [_command(args)] if args.keys[:1] in (["judge"], ["probe"]) else _runs(args)
    for draft in drafts:
        if args.dry_run:
            _show(draft)
        else:
            for step in jobs.submit(draft):
                print(step, flush=True)
    return 0


def _show(draft: Draft) -> None:
    if not draft.script:
        print(f"Nothing is left to play in {draft.folder}.")
        return
    print(*filter(None, [draft.script, draft.report]), sep="\n")
    if calls := [" ".join(call) for call in draft.calls if call]:
        log.info("The first script is submitted once for each of: %s.", ", ".join(calls))


def _is_for_slurm(word: str) -> bool:
    return word.lstrip("+").startswith(("slurm=", "slurm."))


def _runs(args: argparse.Namespace) -> list[Draft]:
    options = ["-m"] * args.multirun + (["--config-dir", str(args.config_dir)] if args.config_dir else [])
    download = [*options, *(word for word in args.keys if not _is_for_slurm(word))]
    drafts = []
    for config in keys.configs(args):
        run = (preview if args.dry_run else prepare)(config, in_sweep=args.multirun)
        drafts.append(jobs.draft_run(run))
        if drafts[-1].script and not args.dry_run:
            jobs.check_ready(list(run.config.roles.values()), config.engine, download)
        for line in describe(run):
            log.info("%s", line)
    return drafts


def _command(args: argparse.Namespace) -> Draft:
    from pgg_local.cli import judge, probe

    kind, *words = args.keys
    if args.multirun or args.config_dir:
        raise UserError(f"submit {kind} takes neither -m nor --config-dir. Leave it out.")
    if not words:
        raise UserError(f"submit {kind} needs a run folder. Write: submit {kind} DIR [KEYS]")
    folder, own = keys.folder(words[0]), [word for word in words[1:] if not _is_for_slurm(word)]
    # Of the command line's own class, so that a mistake gives its short message.
    parser = type(args.parser)(prog=f"pgg-local {kind}")
    (judge if kind == "judge" else probe).add_arguments(parser)
    # The command line has turned `--games 5` into `games=5`.
    flags = {flag for action in parser._actions for flag in action.option_strings}
    own = [f"--{word}" if f"--{word.partition('=')[0]}" in flags else word for word in own]
    asked = parser.parse_intermixed_args([str(folder), *own]).keys
    if kind == "judge":
        config = judge.configure(folder, asked)
        models, download = [config.model], [word for word in asked if word.lstrip("+").startswith("model")]
    else:
        config = probe.configure(manifest.read_played(folder).config, asked)
        models, download = list(config.roles.values()), []
    if config.engine == "server" and any(not (model.url or model.strategy) for model in models):
        # The job that played started its own servers. One model at a time needs none.
        config, own = config.model_copy(update={"engine": "vllm"}), [*own, "engine=vllm"]
    run = manifest.read(folder)
    settings = _settings(run.config if isinstance(run, manifest.Manifest) else None, args.keys[2:])
    draft = jobs.draft_command(kind, folder, own, models, settings)
    if not args.dry_run:
        jobs.check_ready(models, config.engine, download or [str(folder)])
    return draft


def _settings(played: Config | None, words: Sequence[str]) -> Slurm:
    """The run's own partition, account and set-up, but not the resources that were chosen for its games."""
    typed = [word for word in words if _is_for_slurm(word)]
    if not played or any(word.lstrip("+").startswith("slurm=") for word in typed):
        return compose(typed).slurm
    kept = played.slurm.model_copy(update=dict.fromkeys(("gpus", "cpus", "memory_gb")))
    return amend(compose([]).model_copy(update={"slurm": kept}), typed).slurm
