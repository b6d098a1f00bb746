"""Play on a SLURM cluster: an array with a task for each shard, and a report job after it.

The runs of a sweep that load the same models share one array, and one load.
Submit again to play only what is missing. docs/cluster.md has the slurm.* keys.

examples:
  pgg-local submit +study=3 model=qwen3-8b shards=8 slurm.partition=gpu slurm.account=lab
  pgg-local submit +study=1 model=llama4 opponent=qwen3 --dry-run
  pgg-local submit judge runs/my-run model=phi4
  pgg-local submit probe runs/my-run
"""

import argparse

from pgg_local.cli import judge, probe
from pgg_local.cli.arguments import Parser
from pgg_local.errors import UserError

_JOBS = {"judge": judge, "probe": probe}


def read(parser: Parser, words: list[str]) -> argparse.Namespace:
    """The arguments of `submit KEYS`, or else those of `judge` or `probe`, whose name is then in `job`."""
    parser.add_argument("--dry-run", action="store_true", help="print the scripts, and write and submit nothing")
    job = next((word for word in words if word != "--dry-run"), "")
    if job not in _JOBS:
        parser.add_experiment()
        parser.set_defaults(job=None)
        return parser.read(words)
    if {"-m", "--multirun", "--config-dir"} & {word.partition("=")[0] for word in words}:
        raise UserError(f"submit {job} takes neither -m nor --config-dir. Leave it out.")
    _JOBS[job].add_arguments(parser)
    words.remove(job)
    # Here an option may also be written like a key, as in games=5.
    options = set(vars(parser.parse_args(["DIR"]))) - {"dir", "keys", "dry_run"}
    args = parser.read([f"--{word}" if "=" in word and word.partition("=")[0] in options else word for word in words])
    given = [
        f"--{name}={value}" for name in sorted(options) if (value := getattr(args, name)) != parser.get_default(name)
    ]
    return argparse.Namespace(job=job, options=given, **vars(args))


def main(args: argparse.Namespace) -> int:
    from pgg_local.cluster import queue, slurm, submit

    if not args.dry_run:
        slurm.require()
    if args.job:
        job = submit.draft_job(args.job, args.dir, args.keys, args.options, args.dry_run)
        texts = iter([job.script]) if args.dry_run else queue.submit_command(job)
    else:
        runs = submit.draft_sweep(args.keys, args.config_dir, args.multirun, args.dry_run)
        texts = queue.show(runs) if args.dry_run else queue.submit(runs)
    for text in texts:
        print(text, flush=True)
    return 0
