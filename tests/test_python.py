"""The Python interface, in a script and in a real Jupyter kernel."""

import logging
import sys
from pathlib import Path

import numpy as np
import pytest

import pgg_local

SMALL = {"study": 2, "model": "matcher", "opponent": "random", "games": 2, "game": {"rounds": 2}, "pairings": ["CS"]}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_dict_means_what_the_command_line_means(no_report):
    label = "a, b: ${seed} [c]"
    folder = pgg_local.run(SMALL | {"games": np.int64(2), "conditions": ("no_name", "odd"), "labels": {"odd": label}})
    assert folder == pgg_local.run("+study=2 model=matcher opponent=random games=1 game.rounds=2 pairings=CS")
    assert set(pgg_local.load(folder)["label"]) == {"another AI agent", label, "Matcher", "Random"}


def test_a_sweep_gives_its_folders_in_order(no_report):
    folders = pgg_local.sweep(SMALL | {"seed": range(2), "game.multiplier": [2, 1.2], "out": Path("sweep")})
    found = [tuple(pgg_local.load(folder).iloc[0][["seed", "multiplier"]]) for folder in folders]
    assert found == [(0, 2), (0, 1.2), (1, 2), (1, 1.2)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pgg_local.run(SMALL | {"seed": [0, 1]}), "pgg_local.sweep"),
        (lambda: pgg_local.run({"gmes": 2}), "games"),
        (lambda: pgg_local.run({"games": object()}), "cannot be the value"),
        (lambda: pgg_local.load(pgg_local.run(SMALL), table="action"), "actions"),
        (lambda: pgg_local.load(pgg_local.run(SMALL), table="probes"), "Run `probe`"),
        (lambda: pgg_local.report(["a"]), "takes paths"),
        (lambda: pgg_local.report(), "at least one"),
    ],
)
def test_bad_input_is_a_value_error(no_report, call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["probes.parquet", "effects.csv"])
def test_a_damaged_table_is_named(no_report, name):
    path = pgg_local.run(SMALL) / name
    path.write_bytes(b"\xff")
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        pgg_local.load(path.parent, table=path.stem)


@pytest.fixture
def logger(monkeypatch):
    """Our logger as it is in a program that has run no command."""
    ours = logging.getLogger("pgg_local")
    for name, value in {"handlers": [], "propagate": True, "level": logging.NOTSET}.items():
        monkeypatch.setattr(ours, name, value)
    return ours


def test_messages_go_where_the_caller_sends_them(no_report, logger, caplog, capsys):
    with caplog.at_level(logging.INFO):
        pgg_local.run(SMALL)
    assert "decisions" in caplog.text
    assert "Study" not in capsys.readouterr().err
    with caplog.at_level(logging.ERROR):
        pgg_local.run(SMALL | {"seed": 1})
    assert capsys.readouterr() == ("", "")
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)


@pytest.mark.slow
def test_a_launcher_leaves_the_callers_logging_as_it_was(no_report, logger, caplog, capsys):
    def state():
        return [(list(each.handlers), each.level, each.propagate) for each in (logging.getLogger(), logger)]

    with caplog.at_level(logging.INFO):
        before = state()
        # With one job at a time, joblib plays in this process.
        pgg_local.sweep(SMALL | {"seed": [0, 1], "hydra/launcher": "joblib", "hydra.launcher.n_jobs": 1})
        assert state() == before
    assert "goes to the joblib launcher" in caplog.text
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_a_users_file_is_found_after_a_launcher_played_in_this_process(no_report):
    pgg_local.sweep(SMALL | {"hydra/launcher": "joblib", "hydra.launcher.n_jobs": 1})
    Path("later.yaml").write_text("defaults: ['2']\nseed: 7", encoding="utf-8")
    assert set(pgg_local.load(pgg_local.run(SMALL | {"study": "later.yaml"}))["seed"]) == {7}


@pytest.mark.slow
def test_all_of_it_works_in_a_jupyter_kernel(monkeypatch):
    from jupyter_client.manager import run_kernel

    cell = f"""
import asyncio, pgg_local
assert asyncio.get_running_loop()
first, second = pgg_local.sweep({SMALL | {"seed": [0, 1]}})
assert pgg_local.run({SMALL}) == first
page = pgg_local.report(second, baseline=first)
print("RESULT", page.name, page.with_name("comparison.csv").exists(), len(pgg_local.load(first, table="effects")))
"""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    shown = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(cell, timeout=600, output_hook=lambda out: shown.append(out["content"]))
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "RESULT report.html True 2" in "".join(each.get("text", "") for each in shown)
