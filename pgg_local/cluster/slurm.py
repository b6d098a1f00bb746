"""SLURM's own commands."""

import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from pgg_local.errors import RunError, UserError

# sbatch ranks its variables above a script's options. Most are named as their option is.
_VARIABLES = {"time": "timelimit", "mem": "mem-per-node"}


def _call(*command: str, without: Collection[str] = ()) -> subprocess.CompletedProcess[str]:
    kept = {name: value for name, value in os.environ.items() if name not in without}
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=kept,
        check=False,
    )


def _overruling(script: Path) -> set[str]:
    """The variables, such as a profile's SBATCH_ACCOUNT, that would silently replace an option of `script`."""
    options = re.findall(r"^#SBATCH --([a-z-]+)", os.fsdecode(script.read_bytes()), re.MULTILINE)
    return {f"SBATCH_{_VARIABLES.get(option, option).upper().replace('-', '_')}" for option in options}


def require() -> None:
    if not shutil.which("sbatch"):
        raise UserError("there is no sbatch on this machine. Submit from a login node, or add --dry-run.")


def sbatch(script: Path, arguments: Sequence[str] = (), after: Sequence[str] = ()) -> str:
    """The new job's id. It starts when the jobs of `after` end, however they end: `afterok` could wait for ever."""
    dependency = [f"--dependency=afterany:{':'.join(after)}"] if after else []
    done = _call("sbatch", "--parsable", *dependency, str(script), *arguments, without=_overruling(script))
    # Some sites print a greeting first.
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;.*)?$", done.stdout, re.MULTILINE)
    if done.returncode or not ids:
        reason = " ".join((done.stderr or done.stdout).replace("sbatch: error:", "").split())[:400].rstrip(".")
        raise UserError(f"sbatch refused {script}: {reason}. Change the slurm.* keys to suit the cluster.")
    return str(ids[-1])


def queued(name: str) -> list[str]:
    """Our jobs of that name that are waiting or running."""
    if not shutil.which("squeue"):
        return []
    done = _call("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", f"--name={name}", "--format=%F")
    return sorted(set(re.findall(r"^\d+$", done.stdout, re.MULTILINE)))


def address(node: str) -> str:
    """The name or address by which SLURM itself reaches a node."""
    if found := re.search(r"\bNodeAddr=(\S+)", _call("scontrol", "show", "node", node).stdout):
        return found[1]
    raise RunError(f"scontrol does not give the address of {node}")
