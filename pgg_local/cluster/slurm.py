"""SLURM's own commands."""

import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pgg_local.errors import RunError, UserError

# sbatch's variables are named as their options are, but for these.
_VARIABLES = {"time": "timelimit", "mem": "mem-per-node"}
# How to reach the cluster, as opposed to what an allocation was given.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class NodeOffer(NamedTuple):
    """What one node of a partition has."""

    partition: str
    gpus: int
    memory_gb: float


def _call(*words: str, without: Collection[str] = (), timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    kept = {name: value for name, value in os.environ.items() if name not in without}
    return subprocess.run(
        words, input="", capture_output=True, encoding="utf-8", errors="replace", env=kept, timeout=timeout
    )


def installed() -> bool:
    return bool(shutil.which("sbatch"))


def require() -> None:
    if not installed():
        raise UserError("there is no sbatch on this machine. Submit from a login node, or add --dry-run.")


def sbatch(script: Path, arguments: Sequence[str] = (), after: Sequence[str] = ()) -> str:
    """The new job's id. It starts when the jobs of `after` end, however they end: `afterok` could wait for ever."""
    dependency = [f"--dependency=afterany:{':'.join(after)}"] if after else []
    # A variable, such as a profile's SBATCH_ACCOUNT, would silently replace an option of the script.
    options = re.findall(r"^#SBATCH --([a-z-]+)", os.fsdecode(script.read_bytes()), re.MULTILINE)
    overruling = {f"SBATCH_{_VARIABLES.get(option, option).upper().replace('-', '_')}" for option in options}
    # The new job's `srun` would obey the variables of an allocation that we are inside, as under `salloc`.
    inherited = {name for name in os.environ if name.startswith(("SLURM_", "SRUN_")) and name not in _CONNECTION}
    done = _call("sbatch", "--parsable", *dependency, str(script), *arguments, without=overruling | inherited)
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


def offers(partition: str | None) -> list[NodeOffer] | None:
    """The nodes of the partitions named, or else of the default one. None if SLURM does not answer."""
    try:
        done = _call("sinfo", "--noheader", "--all", "--Node", "--format=%P %m %G", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    rows = re.findall(r"^([^\s*]+)(\*?) (\d+)\+? (.*)$", done.stdout, re.MULTILINE)
    if done.returncode or not rows:
        return None
    return [
        NodeOffer(name, sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)", gres))), int(memory) / 1024)
        for name, default, memory, gres in rows
        if (name in partition.split(",") if partition else default)
    ]


def address(node: str) -> str:
    """The name or address by which SLURM itself reaches a node."""
    match = re.search(r"\bNodeAddr=(\S+)", _call("scontrol", "show", "node", node).stdout)
    if not match:
        raise RunError(f"scontrol does not give the address of {node}")
    return match[1]
