"""SLURM's own commands."""

import getpass
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pgg_local.errors import RunError, UserError


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", check=False
    )


def require() -> None:
    if not shutil.which("sbatch"):
        raise UserError("there is no sbatch on this machine. Submit from a login node, or add --dry-run.")


def sbatch(script: Path, arguments: Sequence[str] = (), after: Sequence[str] = ()) -> str:
    """The new job's id. It starts when the jobs of `after` end, however they end: `afterok` could wait for ever."""
    dependency = [f"--dependency=afterany:{':'.join(after)}"] if after else []
    done = _call("sbatch", "--parsable", *dependency, str(script), *arguments)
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
