"""A real SLURM cluster for tests, from scripts/local-slurm.sh."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def slurm(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", check=True).stdout


def until(condition, seconds=240):
    """The limit is only there to end a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, slurm("scontrol", "show", "job") if "SLURM_CONF" in os.environ else ""
        time.sleep(0.1)
    return found


def drained():
    until(lambda: not slurm("squeue", "--noheader").strip(), 600)


def job(number):
    return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", number)))


def submitted(result):
    assert result.status == 0, result.err
    return re.findall(r"Submitted job (\d+)", result.out)


def logs(folder):
    return "".join(path.read_text(encoding="utf-8") for path in sorted((folder / "logs").glob("*.log")))


def _free_ports():
    for port in range(16817, 17000, 3):
        with ExitStack() as stack:
            try:
                for each in range(port, port + 3):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", each))
            except OSError:
                continue
            return port
    pytest.skip("no three ports are free for SLURM")


@contextmanager
def local_cluster():
    if os.geteuid():
        pytest.skip("starting a SLURM cluster needs root")
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed (apt-get install slurmctld slurmd slurm-client munge)")
    script = ROOT / "scripts" / "local-slurm.sh"
    # Not under pytest's folder, which munged finds too private for its socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("PGG_SLURM_PORT", str(_free_ports()))
        patch.setenv("OMP_NUM_THREADS", "1")
        # Its GPUs are pretend, so its jobs play on the CPU, and a torch for the CPU is the right one.
        patch.setenv("PGG_SKIP_CHECKS", "torch")
        try:
            subprocess.run(["bash", script, "up", folder], check=True)
            yield
        finally:
            subprocess.run(["bash", script, "down", folder], check=True)
