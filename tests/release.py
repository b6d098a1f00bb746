"""Run command lines on a released commit, which is taken from this repository's history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
#: The commit that first wrote each format of the run folder.
FORMATS = {1: "ad51c2a"}

_PROGRAM = """
import contextlib, io, json, sys
import pgg_local
from pgg_local.cli import main

assert pgg_local.__file__.startswith(sys.argv[1])
results = []
for words in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        results.append([main(words), out.getvalue(), err.getvalue()])
print(json.dumps(results))
"""


def _git(*words):
    return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, check=True).stdout


class Release:
    def __init__(self, commit, folder):
        try:
            archive = _git("archive", commit, "pgg_local", "conf", "slurm")
        except subprocess.CalledProcessError:
            if _git("rev-parse", "--is-shallow-repository").strip() == b"true":
                pytest.skip(f"a shallow clone lacks {commit}")
            raise
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        self._folder = str(folder)

    def __call__(self, *commands):
        """The exit status, stdout and stderr of each command. All run in one process, in the working directory."""
        done = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM, self._folder],
            input=json.dumps([list(map(str, words)) for words in commands]),
            env=os.environ | {"PYTHONPATH": self._folder, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)
