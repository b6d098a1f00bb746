"""Help, `plan` and `download`."""

import re
import subprocess
import sys

import huggingface_hub
import pytest

import pgg_local
from pgg_local.cli import COMMANDS
from pgg_local.config.files import builtin_names


def test_help_fits_a_screen_and_lists_what_there_is(cli):
    lines = cli("--help").out.splitlines()
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 80
    words = set(re.findall(r"[\w.-]*\w", "\n".join(lines)))
    assert {*builtin_names("study"), *builtin_names("model"), *COMMANDS} <= words
    assert cli("--version").out == f"pgg-local {pgg_local.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(cli, capsys, command):
    with pytest.raises(SystemExit) as stop:
        cli(command, "--help")
    assert stop.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: pgg-local {command}")


@pytest.mark.slow
def test_help_plan_and_scripted_runs_import_neither_torch_nor_vllm(small_model, tmp_path):
    commands = [["--help"], ["plan", *small_model], ["model=random", "out=run"], ["report", "run"], ["replay", "run"]]
    program = (
        f"import sys; from pgg_local.cli import main; assert not any(main(each) for each in {commands!r}); "
        "assert not {'torch', 'vllm', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_plan_counts_without_playing(cli, small_model, tmp_path):
    status, out, _ = cli("plan", "+study=3", *small_model)
    assert status == 0
    assert "6 cells, 300 games, 24,000 decisions" in out
    each, total = (
        int(count.replace(",", "")) for count in re.search(r"most (\S+) in a conv.*, (\S+) in", out).groups()
    )
    assert total == each * 1200
    # Keys and values, 2 layers, 2 heads of width 8, 2 bytes, 4 seats.
    assert f"cache: at most {2 * 2 * 2 * 8 * 2 * 4 * each / 2**20:.0f} MB" in out
    assert "The pool came to 20. You gained 13 and now have 13." in out
    assert not list(tmp_path.iterdir())


def test_plan_says_what_it_can_of_a_gated_model(cli, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    status, out, err = cli("plan", "+study=3", "model=llama4")
    assert (status, "8 x H100" in out, "HF_TOKEN" in err) == (0, True, True)


def test_the_games_that_plan_asks_for_give_the_precision(cli, plant, small_model, no_report):
    plant()
    keys = [*small_model, "study=2", "pairings=NN", "game.rounds=2", "out=run"]
    cli(*keys, "games=40")
    games = cli("plan", "run", "--precision", "0.3").out.rpartition("games=")[2].strip()
    assert int(games) > 80
    cli(*keys, f"games={games}")
    (row,) = pgg_local.effects(pgg_local.load("run")).itertuples()
    assert (row.ci_high - row.ci_low) / 2 == pytest.approx(0.3, rel=0.2)
    assert cli("plan", "--precision", "0.3").status == cli("plan", "run", "--precision", "-1").status == 2


@pytest.mark.weights
def test_download_takes_keys_or_a_run(cli):
    assert "SmolLM2-135M-Instruct is ready" in cli("download", "opponent=matcher").out
    assert cli("download", "nowhere").status == 2
