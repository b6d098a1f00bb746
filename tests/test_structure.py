"""The source has the shape that docs/architecture.md describes."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "pgg_local").rglob("*.py")}


def test_the_page_draws_the_layers_that_import_linter_holds():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"]
    drawing = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("```")[1]
    assert re.findall(r"^ (\w+(?: \| \w+)*)", drawing, re.MULTILINE) == contracts["contracts"][0]["layers"]
    assert not any("ignore_imports" in contract for contract in contracts["contracts"])


def test_every_public_class_has_a_docstring_and_a_name_of_its_own():
    nodes = [node for text in SOURCES.values() for node in ast.parse(text).body]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_")]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    assert [name for name, count in Counter(node.name for node in classes).items() if count > 1] == []


def test_only_the_config_and_the_help_know_of_an_opponent():
    knowing = {path.parent.name for path, text in SOURCES.items() if re.search(r"\bopponent\b", text)}
    assert knowing == {"config", "cli"}
