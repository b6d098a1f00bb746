"""Every release must open the run of each format in fixtures/, which is never written again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pgg_local
from pgg_local.config.identity import fingerprint
from pgg_local.store import manifest
from pgg_local.store.formats import FORMAT

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"


@pytest.fixture(params=["format-1", "format-2"])
def run(request, tmp_path):
    return shutil.copytree(FIXTURE.with_name(request.param), tmp_path / request.param)


def test_every_format_has_a_run():
    assert all(FIXTURE.with_name(f"format-{number}").is_dir() for number in range(1, FORMAT + 1))


def test_it_loads_as_the_table_that_it_was_stored_with(run):
    frame, then = pgg_local.load(run), pd.read_parquet(run / "decisions.parquet")
    pd.testing.assert_frame_equal(frame[then.columns], then)
    assert len(frame) == 24
    assert frame["reasoning"].nunique() > 12
    assert frame["model"].nunique() == 2


def test_it_replays_and_is_complete(cli, run):
    result = cli("replay", run)
    assert result.out == "Replayed 24 decisions in 4 games: no mismatch.\n"
    cli.ok("status", run)


def test_its_transcript_holds_the_models_own_words(cli, run):
    messages = json.loads(cli("transcript", run, "--condition", "name", "--game", 1, "--seat", 1, "--json").out)
    said = [json.loads(message["content"]) for message in messages if message["role"] == "assistant"]
    rows = pgg_local.load(run).query("condition == 'name' and game == 1 and seat == 1 and round < 3")
    assert said == rows[["reasoning", "contribution"]].to_dict("records")
    assert len(said) == 2


@pytest.mark.slow
def test_it_reports(cli, run):
    cli.ok("report", run)
    assert pd.read_csv(run / "effects.csv")["n"].tolist() == [2, 2]
    assert "SmolLM2-360M" in (run / "report.html").read_text(encoding="utf-8")


def test_the_half_played_run_opens_and_says_what_is_missing(cli):
    folder = FIXTURE.with_name("half-played")
    assert len(pgg_local.load(folder)) == 24
    result = cli("status", folder)
    assert "3 of 8 games are done" in result.out
    cli.ok("replay", folder)


def test_a_run_with_every_stage_a_rule_and_a_thought_keeps_opening(cli):
    folder = FIXTURE.with_name("format-2-stages")
    for table in ("decisions", "actions"):
        frame, then = pgg_local.load(folder, table=table), pd.read_parquet(folder / f"{table}.parquet")
        pd.testing.assert_frame_equal(frame[then.columns], then)
    assert set(frame["stage"]) == {"talk", "punish", "reward"}
    assert frame["thinking"].nunique() > 3
    cli.ok("replay", folder)
    cli.ok("status", folder)


@pytest.mark.slow
def test_the_run_of_a_game_file_keeps_opening_without_that_file(cli, tmp_path):
    """It has roles, words, a lot, a state, and parameters by seat and by round. SmolLM2 played seat 0."""
    folder = shutil.copytree(FIXTURE.with_name("format-3"), tmp_path / "format-3")
    for table in ("decisions", "actions"):
        frame, then = pgg_local.load(folder, table=table), pd.read_parquet(folder / f"{table}.parquet")
        pd.testing.assert_frame_equal(frame[then.columns], then)
    assert set(frame["field"]) == {"rain", "gate", "buckets"}
    assert cli.ok("replay", folder).out.endswith("in 4 games: no mismatch.\n")
    stored = manifest.read_played(folder)
    # The fingerprint is that of the command, before the model's files filled in these settings.
    typed = stored.config.seats[0].model_copy(update={"revision": None, "chat_template": None})
    assert fingerprint(stored.config.with_seats([typed, stored.config.seats[1]])) == stored.fingerprint
    cli.ok("status", folder)
    cli.ok("report", folder)
    assert pd.read_csv(folder / "effects.csv")["mean"].tolist() == [0.5]
