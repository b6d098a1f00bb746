"""status, resume, replay and rerun: the commands that work from a run folder alone."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import pgg_local
from pgg_local.store import derived, log, manifest, tables
from pgg_local.store.folder import open_folder
from tests.fakes import by_text

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
SMALL = ["games=2", "pairings=[CS]", "game.players=2", "game.rounds=3"]
SCRIPTED = ["model=matcher", "opponent=random", *SMALL]

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def run(cli, plant, small_model):
    plant()
    cli.ok(*small_model, *SMALL, "out=run")
    return Path("run")


def table(folder):
    return pgg_local.load(folder).drop(columns="run")


def rewrite(folder, change, reseal=True):
    """Change the rounds of game 0 under `name`, and give every line a sound hash again."""
    (path,) = folder.glob("journal/*")
    header, *rows = path.read_bytes().splitlines(keepends=True)
    hashes, written = {}, [header]
    for row in rows:
        content = json.loads(row)
        old = content.pop("hash")
        if (content["condition"], content["game"]) == ("name", 0) and change(content) == "drop":
            continue
        content["previous"] = hashes.get(content["previous"], content["previous"])
        line, new = log.seal(content)
        hashes[old] = new if reseal else old
        written.append(line.replace(new.encode(), hashes[old].encode()))
    path.write_bytes(b"".join(written))


def at(round, **fields):
    def change(content):
        move = content["moves"][0]
        if content["round"] == round:
            move |= {name: new(move[name]) for name, new in fields.items()}

    return change


def other(contribution):
    return (contribution + 1) % 11


def test_status_and_resume_with_any_number_of_shards(cli):
    cli.ok(*SCRIPTED, "games=5", "shard=1", "shards=3", "out=run")
    status = cli("status", "run")
    assert status.status == 1
    assert "4 of 10 games are done" in status.out
    assert re.search(r"no_name +CS +pool +2 +3 +0", status.out)
    before = Path("run/run.json").read_bytes()
    cli.ok("resume", "run", "shard=0", "shards=2")
    result = cli("status", "run")
    assert result.status == 1
    cli.ok("resume", "run", "engine=transformers")
    cli.ok("status", "run")
    assert Path("run/run.json").read_bytes() == before
    cli(*SCRIPTED, "games=5", "out=alone")
    pd.testing.assert_frame_equal(table("run"), table("alone"))


def test_no_game_is_added_to_a_run_whose_prompts_have_since_changed(cli, run, monkeypatch):
    journal = sorted((run / "journal").iterdir())
    monkeypatch.setattr("pgg_local.play.prompts.answer_format", lambda *_: "a number")
    result = cli("resume", "run", "games=3")
    assert result.status == 2
    assert "was sent other text than this version" in result.err
    assert sorted((run / "journal").iterdir()) == journal


def test_resume_can_add_games_but_not_change_the_experiment(cli, run):
    result = cli("resume", run, "seed=1")
    assert "seed is 0 there and 1 here" in result.err
    result = cli("resume", run, "out=elsewhere")
    assert result.status == 2
    cli.ok("resume", run, "games=3")
    result = cli("status", run)
    assert "6 of 6" in result.out


def test_a_request_plays_its_own_games_whatever_was_asked_later(cli):
    cli(*SCRIPTED, "shard=9", "shards=10", "out=run")
    (request,) = Path("run/requests").iterdir()
    cli(*SCRIPTED, "games=5", "shard=9", "shards=10", "out=run")
    cli.ok("resume", "run", "--request", request.stem)
    result = cli("status", "run")
    assert "4 of 10" in result.out


def test_replay_passes_a_sound_run_under_another_name(cli, run):
    result = cli("replay", run.rename("moved"))
    assert result == (0, "Replayed 24 decisions in 4 games: no mismatch.\n", "")


def test_an_edit_fails_replay_until_the_game_is_played_again(cli, run):
    rewrite(run, at(2, contribution=other), reseal=False)
    result = cli("replay", run)
    assert result.status == 1
    assert "round 2 of game 0 of name/CS/pool" in result.out
    result = cli("status", run)
    assert result.status == 1
    cli.ok("resume", run)
    result = cli.ok("replay", run)
    assert "note: journal/" in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (at(3, contribution=other), "round 3 of game 0 of name/CS/pool, seat 0: the contribution is"),
        (at(1, contribution=lambda _: 11), "11 is not legal"),
        (at(3, probabilities=lambda _: [0.5] * 11), "not a distribution"),
        (at(2, prompt=lambda _: "0" * 16), "round 2 of game 0 of name/CS/pool, seat 0: the prompt"),
        (lambda content: content["moves"].pop(), "does not fit the rules"),
        (lambda content: content.update(game=7), "does not plan"),
        (lambda content: content["moves"][0].clear(), "did not write"),
        (lambda content: content["round"] == 2 and "drop", "follow a line that is missing"),
    ],
)
def test_replay_catches_an_edit_whose_hashes_were_recomputed(cli, run, change, message):
    (run / "decisions.parquet").unlink()
    rewrite(run, change)
    result = cli("replay", run)
    assert result.status == 1
    assert message in result.out


def test_a_move_forged_with_its_distribution_shows_in_the_next_prompt(cli, run):
    def forge(content):
        move = content["moves"][0]
        if content["round"] == 1:
            move["contribution"] = other(move["contribution"])
            move["probabilities"] = [float(value == move["contribution"]) for value in range(11)]

    rewrite(run, forge)
    result = cli("replay", run)
    assert "mismatch: round 2 of game 0 of name/CS/pool, seat 0: the prompt" in result.out


@pytest.mark.slow
def test_a_scripted_move_is_checked_even_when_sampled(cli):
    cli(*SCRIPTED, "decoding=sample", "out=run")
    cli.ok("replay", "run")
    rewrite(Path("run"), at(3, contribution=other))
    result = cli("replay", "run")
    assert "and matcher gives" in result.out


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda frame: frame.assign(contribution=frame["contribution"] + (frame.index == 5)), "contribution is"),
        (lambda frame: frame.assign(total=frame["total"] + 0.1 * (frame.index == 0)), "seat 0: total is"),
        (lambda frame: frame[frame["game"] == 0], "lacks 12"),
        (lambda frame: pd.concat([frame, frame[:1]]), "no such row"),
        (lambda frame: frame.drop(columns="gain"), "lacks a column"),
        (lambda frame: frame[::-1], "no mismatch"),
    ],
)
def test_replay_compares_the_table(cli, run, edit, message):
    edit(pd.read_parquet(run / "decisions.parquet")).to_parquet(run / "decisions.parquet")
    result = cli("replay", run)
    assert message in result.out
    assert result.status == (message != "no mismatch")


def test_a_table_that_is_only_behind_is_noted(cli, run):
    os.utime(run / "decisions.parquet", (0, 0))
    cli("resume", run, "games=3", "--no-report")
    result = cli.ok("replay", run)
    assert "note: decisions.parquet lacks 12" in result.out


def test_a_kill_between_the_two_tables_leaves_them_out_of_date(cli, monkeypatch):
    cli.ok(*SCRIPTED, "game.stages=contribute,punish", "out=run")
    cli.ok("resume", "run", "games=3", "--no-report")
    write_table = tables.write_table

    def write_and_die(*arguments):
        write_table(*arguments)
        raise InterruptedError

    monkeypatch.setattr(tables, "write_table", write_and_die)
    with pytest.raises(InterruptedError):
        derived.write_decisions(open_folder(Path("run")))
    assert "Out of date: decisions.parquet" in cli.ok("status", "run").out


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:100], lambda data: data[:4] + bytes(len(data) - 12) + data[-8:]],
    ids=["cut short", "zeroed"],
)
def test_a_damaged_table_is_out_of_date_and_is_rebuilt(cli, damage):
    cli.ok(*SCRIPTED, "out=run")
    table = Path("run/decisions.parquet")
    table.write_bytes(damage(table.read_bytes()))
    assert "Out of date: decisions.parquet" in cli.ok("status", "run").out
    derived.write_decisions(open_folder(Path("run")))
    assert "Out of date: decisions.parquet" not in cli.ok("status", "run").out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_table_is_read_from_a_path_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9") / "table.parquet"
    with pytest.raises(FileNotFoundError):
        tables.read_parquet(path)
    tables.write_table(path, tables.ACTIONS, [])
    assert tables.read_parquet(path).schema == tables.ACTIONS


def test_a_table_is_whole_on_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "table.parquet", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, path.exists())))
    tables.write_table(path, tables.ACTIONS, [])
    assert synced == [(path.stat().st_size, False)]


@pytest.mark.parametrize(("old", "new"), [('"temperature": 1.0', '"temperature": 0.5'), ('"seed": 0', '"seed": 1')])
def test_replay_catches_an_edited_config(cli, run, old, new):
    (run / "decisions.parquet").unlink()
    (run / "run.json").write_text((run / "run.json").read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    result = cli("replay", run)
    assert result.status == 1


@pytest.mark.slow
def test_no_game_is_played_under_an_edited_config(cli):
    cli(*SCRIPTED, "shard=0", "shards=2", "out=run")
    path = Path("run/run.json")
    path.write_text(path.read_text(encoding="utf-8").replace('"seed": 0', '"seed": 1'), encoding="utf-8")
    for result in (cli("resume", "run"), cli(*SCRIPTED, "seed=1", "out=run")):
        assert result.status == 2
        assert "seed is 0 there and 1 here" in result.err
    assert len(list(Path("run/journal").iterdir())) == 1


def test_plan_gives_no_half_width_for_a_pilot_of_one_game(cli):
    cli(*SCRIPTED, "games=1", "out=run")
    result = cli("plan", "run", "--precision", "0.5")
    assert len(re.findall(r" 1 +- +- +- +pilot", result.out)) == 2


def test_scripted_seats_do_not_pad_a_models_agreement(cli, plant, small_model):
    plant()
    cli(*small_model, "opponent=cooperator", *SMALL, "out=run")
    out = cli("rerun", "run", "--out", "again").out
    assert "Moves that agree: 12 of 12" in out
    assert "same history: 12." in out
    assert "Scripted seats" in out


@pytest.mark.slow
def test_rerun_compares_every_seat_of_a_population(cli, plant, small_model):
    plant()
    cli.ok(*small_model, "opponent=cooperator", *SMALL, "game.population=6", "out=run")
    # 2 conditions, 2 games, 3 rounds, and the model in 3 of the 6 seats.
    assert "Moves that agree: 36 of 36" in cli.ok("rerun", "run", "--out", "again").out


def test_rerun_agrees_with_the_same_model_and_measures_a_change(cli, run, plant):
    same = cli("rerun", run, "--out", "same").out
    assert "Moves that agree: 24 of 24 (100%)" in same
    assert "largest gap in a probability is 0," in same
    plant(behaviour=lambda text: by_text(text)[::-1])
    changed = cli("rerun", run, "--out", "changed", "games=1").out
    old, new = table(run).query("game == 0").reset_index(), table("changed")
    assert f"Moves that agree: {(old['contribution'] == new['contribution']).sum()} of 12" in changed
    # A seat has the same history until its own contribution or the pool has differed.
    differs = (old["contribution"] != new["contribution"]) | (old["pool"] != new["pool"])
    alike = differs.groupby([old["condition"], old["seat"]]).cumsum() == differs
    gap = (old["probabilities"] - new["probabilities"])[alike].map(lambda gaps: abs(gaps).max()).max()
    assert f"same history: {alike.sum()}. The largest gap in a probability is {gap:.2g}," in changed
    result = cli("rerun", run, "--out", run)
    assert result.status == 2


def test_rerun_keeps_the_shape_of_a_folder_that_grew_unevenly(cli):
    cli(*SCRIPTED, "out=run")
    cli(*SCRIPTED, "pairings=[NN]", "games=1", "out=run")
    cli.ok("rerun", "run", "--out", "again")
    assert manifest.read_played(Path("again")).cells == manifest.read_played(Path("run")).cells
    pd.testing.assert_frame_equal(table("run"), table("again"))
    for command in (["resume", "run"], ["rerun", "run", "--out", "third"]):
        result = cli(*command, "smallest_effect=0.5")
        assert "would fill them all" in result.err


@pytest.mark.parametrize("command", ["status", "replay", "resume", "report", "transcript", "rerun --out again"])
def test_a_newer_format_is_refused_by_name(cli, command):
    path = shutil.copytree(FIXTURE, Path("later")) / "run.json"
    path.write_text(path.read_text(encoding="utf-8").replace('"format": 1', '"format": 99'), encoding="utf-8")
    result = cli(*command.split(), "later")
    assert result.status == 2
    assert "later has format 99" in result.err
