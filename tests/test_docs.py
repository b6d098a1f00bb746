"""The `bash` and `python` blocks of each page run in order, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pgg_local.cli import COMMANDS
from pgg_local.config.overrides import KEYS
from pgg_local.store.tables import DECISIONS
from tests.manual import PAGES, ROOT, blocks

# The tutorial plays a real model, and looks for a figure.
TUTORIAL_MARKS = [pytest.mark.weights, pytest.mark.figures]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=TUTORIAL_MARKS if page == "docs/tutorial.md" else [])
        for page in PAGES
        if blocks(page, "bash", "python")
    ],
)
def test_the_blocks_run(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in blocks(page, "bash", "python"):
        command = ["bash", "-euo", "pipefail", "-c", code] if language == "bash" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_docs_name_every_key_column_and_command():
    pages = ("reference.md", "stages.md", "models.md", "cluster.md")
    text = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in pages)
    named = set(re.findall(r"`([\w.-]+)", text))
    assert "](../conf/slurm/default.yaml)" in text
    slurm_file = (ROOT / "conf/slurm/default.yaml").read_text(encoding="utf-8")
    named |= {f"slurm.{key}" for key in re.findall(r"^(\w+):", slurm_file, re.MULTILINE)}
    keys = {key for key in KEYS if not key.startswith("opponent.") and not any(k.startswith(f"{key}.") for k in KEYS)}
    assert {*keys, *DECISIONS.names, *COMMANDS} - named == set()
