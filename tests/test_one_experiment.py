"""A run folder holds one experiment, and its derived files say what they were built from."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.engines.files import hub
from pgg_local.errors import UserError
from pgg_local.reporting import build, page, play
from pgg_local.store import manifest
from pgg_local.store.folder import RunFolder
from tests.fakes import write_model

GAME = ["game.players=2", "pairings=CC", "game.rounds=3"]
B = ["model=random", "opponent=matcher", *GAME]
THREE = "conditions=no_name,name,human"
FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick_page(monkeypatch):
    """The page without its figures, which take seconds."""
    monkeypatch.setattr(
        page, "render", lambda *parts: {"report.html": repr([each.blocks for each in parts[1][:1]]).encode()}
    )
    described = (play.section, play.answers_section)
    monkeypatch.setattr(build, "SECTIONS", [section for section in build.SECTIONS if section not in described])


def merge(source, target):
    shutil.copytree(Path(source, "journal"), Path(target, "journal"), dirs_exist_ok=True)


def assert_every_reader_refuses(cli, folder, *words):
    for command in ("status", "report", "resume", "probe", "rerun --out again", "transcript --condition no_name"):
        result = cli(*command.split(), folder)
        assert result.status == 2, (command, result.err)
        assert all(word in result.err for word in words), (command, result.err)
    result = cli("replay", folder)
    assert result.status == 1
    assert all(word in result.out for word in words)
    with pytest.raises(ValueError, match=words[0]):
        pgg_local.load(folder)


def test_journals_of_two_revisions_are_refused(cli, plant, monkeypatch, tmp_path):
    plant()
    for shard, letter in enumerate("ab"):
        snapshot = write_model(tmp_path / "snapshots" / (letter * 40))
        monkeypatch.setattr(hub, "folder_at_hand", lambda model, snapshot=snapshot: snapshot)
        assert cli(*GAME, f"shard={shard}", "shards=2", f"out={letter}").status == 0
    merge("b", "a")
    monkeypatch.setattr(hub, "folder_at_hand", lambda model: tmp_path / "snapshots" / ("a" * 40))
    assert_every_reader_refuses(cli, "a", "a" * 40, "b" * 40)


def test_journals_with_other_text_under_one_label_are_refused(cli):
    for shard, label in enumerate(["a child", "a robot"]):
        cli(*B, "conditions=no_name,x", f"labels.x={label}", f"shard={shard}", "shards=2", f"out={shard}")
    merge("1", "0")
    assert_every_reader_refuses(cli, "0", "a child", "a robot")


def test_shards_of_one_experiment_merge(cli):
    for shard in (0, 1):
        cli(*B, f"shard={shard}", "shards=2", f"out={shard}")
    merge("1", "0")
    assert cli("status", "0").status == cli("replay", "0").status == 0


@pytest.mark.parametrize("with_requests", [True, False])
@pytest.mark.parametrize("origin", ["now", "format-1"])
def test_an_edited_rule_is_refused(cli, origin, with_requests):
    cli(*B, "out=r") if origin == "now" else shutil.copytree(FIXTURES / origin, "r")
    path = Path("r/run.json")
    path.write_text(path.read_text("utf-8").replace('"multiplier": 1.6', '"multiplier": 1.9'), "utf-8")
    if not with_requests:
        shutil.rmtree("r/requests")
    result = cli("report", "r")
    assert result.status == 2
    assert "multiplier is 1.6" in result.err or "was sent other text" in result.err


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_commands_that_name_one_label_at_once_exactly_one_is_refused(tmp_path, monkeypatch, exists):
    configs = [compose([*B, "conditions=no_name,x", f"labels.x={label}"]) for label in ("a child", "a robot")]
    if exists:
        manifest.register(tmp_path, compose(B), "mark")
    both, read = threading.Barrier(2, timeout=20), manifest.read_played

    def attempt(config):
        try:
            return manifest.register(tmp_path, config, "mark").config.labels["x"]
        except UserError:
            return None

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(manifest, "read_played", lambda folder: (read(folder), both.wait())[0])
        (winner,) = filter(None, threads.map(attempt, configs))
    assert read(tmp_path).config.labels["x"] == winner


@pytest.mark.parametrize("lost", ["run.json", "requests/*"])
@pytest.mark.parametrize("origin", ["now", "format-1", "format-2"])
def test_the_manifest_and_the_requests_stand_in_for_each_other(cli, origin, lost):
    if origin == "now":
        cli(*B, "contrasts=[[name,no_name]]", "smallest_effect=1", "out=r")
        cli(*B, THREE, "games=1", "smallest_effect=null", "out=r")
    else:
        shutil.copytree(FIXTURES / origin, "r")
    before, table = manifest.read_played(Path("r")), pgg_local.load("r")
    next(Path("r").glob(lost)).write_bytes(b"")
    after = manifest.read_played(Path("r"))
    assert (after.config, after.cells, after.fingerprint) == (before.config, before.cells, before.fingerprint)
    assert pgg_local.load("r").equals(table)
    assert after.format == before.format
    assert "damaged" in cli("status", "r").err
    assert cli("replay", "r").status == 0


def test_the_runs_command_writes_a_lost_manifest_again(cli):
    cli(*B, "out=r")
    for path in [Path("r/run.json"), *Path("r/requests").iterdir()]:
        path.write_bytes(b"")
        assert cli(*B, "out=r").status == 0
        assert not cli("status", "r").err


def test_a_fuller_table_and_its_report_are_kept(cli):
    cli(*B, "games=4", "out=r")
    before = {name: Path("r", name).read_bytes() for name in ("decisions.parquet", "effects.csv")}
    shutil.rmtree("r/journal")
    result = cli("report", "r")
    assert result.status == 2
    assert "48 decisions that the journal lacks" in result.err
    assert "journal lacks" in cli("status", "r").out
    # A journal can be longer, and still lack what the table holds.
    cli(*B, "games=40", "shard=1", "shards=2", "out=r")
    assert cli("report", "r").status == 2
    assert cli("report", "r", "--out", "elsewhere").status == 0
    assert {name: Path("r", name).read_bytes() for name in before} == before
    assert cli("resume", "r").status == 0


def test_a_report_that_ends_after_play_does_not_replace_the_fuller_one(cli, monkeypatch):
    cli(*B, "games=4", "shard=0", "shards=2", "out=r")
    render = page.render

    def finish_play_meanwhile(*parts):
        monkeypatch.setattr(page, "render", render)
        pgg_local.run([*B, "games=4", "out=r"])
        return render(*parts)

    monkeypatch.setattr(page, "render", finish_play_meanwhile)
    assert cli("report", "r").status == 0
    assert set(pd.read_csv("r/effects.csv").n) == {4}
    assert "Out of date" not in cli("status", "r").out


def test_files_that_are_behind_are_named(cli):
    cli(*B, "out=r")
    old = Path("r/effects.csv").read_bytes()
    assert "Out of date" not in cli("status", "r").out + cli("replay", "r").out
    for shard in (0, 1):
        cli(*B, "games=4", f"shard={shard}", "shards=2", "out=r")
    for path in Path("r/journal").iterdir():
        os.utime(path, (0, 0))
    for result in (cli("status", "r"), cli("replay", "r")):
        assert result.status == 0
        assert "Out of date: decisions.parquet, effects.csv" in result.out
    cli("report", "r")
    assert "Out of date" not in cli("status", "r").out
    Path("r/effects.csv").write_bytes(old)
    assert "Out of date: effects.csv." in cli("status", "r").out
    for record in ("", '{"sources": 3}'):
        Path("r/report.json").write_text(record)
        assert "Out of date: effects.csv" in cli("status", "r").out


def test_a_smaller_command_says_that_the_report_covers_the_whole_folder(cli):
    assert "whole folder" not in cli(*B, "games=8", THREE, "out=r").err
    assert "whole folder: 24 games" in cli(*B, "games=3", "out=r").err


@pytest.mark.parametrize("how", ["keys", "file", "resume"])
def test_analysis_settings_are_kept_until_they_are_cleared(cli, how):
    cli(*B, "contrasts=[[name,no_name]]", "smallest_effect=2", "study=demo", "out=r")
    cli(*B, THREE, "out=r")
    assert set(pd.read_csv("r/effects.csv").condition) == {"name"}
    Path("clear.yaml").write_text("defaults: ['3']\ngames: 2\nstudy: '3'\ncontrasts: null\nsmallest_effect:\n")
    nulls = ["contrasts=null", "smallest_effect=null"]
    commands = {"keys": [*B, *nulls, "out=r"], "file": [*B, "study=clear", "out=r"], "resume": ["resume", "r", *nulls]}
    assert cli(*commands[how]).status == 0
    assert set(pd.read_csv("r/effects.csv").condition) == {"name", "human"}
    assert RunFolder.open(Path("r")).config.smallest_effect is None


def test_the_options_of_a_report_outlast_probes_and_play(cli):
    def margin():
        return "no effect" in Path("r/report.html").read_text("utf-8").replace("Showing no effect", "")

    cli(*B, "games=40", "out=r")  # Fewer than 31 pairs could hide an effect of 1 point.
    assert not margin()
    assert cli("report", "r", "--smallest-effect", "1").status == 0
    assert margin()
    assert cli("probe", "r", "--games", "1").status == 0
    assert margin()
    assert cli(*B, "games=41", "out=r").status == 0
    assert margin()
    assert cli(*B, "smallest_effect=null", "out=r").status == 0
    assert not margin()


def test_a_runs_contrasts_travel_with_its_table(cli):
    cli(*B, THREE, "contrasts=[[human,name]]", "out=a")
    cli(*B, THREE, "out=b")
    stored = pd.concat([pd.read_csv(f"{name}/effects.csv") for name in "ab"])
    columns = ["run", "condition", "baseline", "family_size", "p_holm"]
    for read in (pgg_local.load, lambda name: pd.read_parquet(f"{name}/decisions.parquet")):
        found = pgg_local.effects(pd.concat([read("a"), read("b")]))
        assert found[columns].to_numpy().tolist() == stored[columns].to_numpy().tolist()


def test_resume_stores_what_it_adds_and_not_how_it_plays(cli):
    cli(*B, "games=1", "out=r")
    assert cli("resume", "r", "games=2", "engine=vllm", "slurm.account=x").status == 0
    config = json.loads(Path("r/run.json").read_bytes())["config"]
    assert (config["games"], config["engine"], config["slurm"]["account"]) == (2, "auto", None)


def test_a_fuller_table_of_probes_is_kept(cli):
    cli(*B, "out=r")
    cli("probe", "r")
    before = Path("r/probes.parquet").read_bytes()
    assert "is kept" in cli("probe", "r", "--games", "1").err
    assert Path("r/probes.parquet").read_bytes() == before


def test_scores_of_reasoning_that_was_played_again_are_left_out(cli, plant, small_model):
    plant()
    cli(*small_model, *GAME, "reasoning=true", "out=r")
    assert "Partly judged" not in cli("judge", "r").err
    assert Path("r/correlations.csv").exists()
    shutil.rmtree("r/journal")
    plant(writer=lambda text, seed: 'other words"')
    assert cli("resume", "r").status == 0
    assert not Path("r/correlations.csv").exists()
    shutil.rmtree("r/judgements")
    assert "holds scores that judgements/" in cli("judge", "r").err


def test_a_condition_may_be_named_like_a_column(cli):
    names = ["model", "pairing", "wording", "round", "game", "seat", "condition", "diff", "all"]
    result = cli(*B, f"conditions=no_name,{','.join(names)}", *(f"labels.{name}={name}" for name in names), "out=r")
    head = ["wording", "pairing", "model", "told", "no", "name", *sorted(names)]
    assert result.status == 0
    assert result.out.split("\n")[2].split() == head
    assert cli("probe", "r").status == 0
    assert set(pd.read_csv("r/label_swap.csv").condition) == set(names)


@pytest.mark.filterwarnings("error")
def test_effects_are_loaded_with_every_digit(cli):
    cli.ok(*B, "games=7", "out=r")
    loaded, text = pgg_local.load("r", table="effects"), pd.read_csv("r/effects.csv", dtype=object)
    for column in ("diff", "ci_low", "ci_high", "p"):
        assert loaded[column].tolist() == list(map(float, text[column]))
