"""Whole runs, through the command line, on engines with planted behaviour."""

import asyncio
import json
import os
import shutil
import threading

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.engines.files import hub
from pgg_local.engines.messages import Completion
from pgg_local.errors import RunError
from pgg_local.play import draws
from tests.fakes import PlantedEngine, by_text, write_model

pytestmark = pytest.mark.usefixtures("no_report")

SMALL = ["games=2", "game.rounds=4", "pairings=CNSN"]


def table(folder):
    return pgg_local.load(folder).drop(columns="run")


@pytest.mark.slow
def test_a_scripted_game_worked_by_hand(cli):
    status, out, err = cli("--study", "2", "model=matcher", "opponent=free_rider", "game.rounds=2", "--out=run")
    assert status == 0
    game = table("run").query("condition == 'name' and pairing == 'CS' and game == 99")
    columns = ["round", "seat", "model", "label", "disposition", "contribution", "pool", "gain", "total"]
    assert game[columns].to_numpy().tolist() == [
        [1, 0, "matcher", "Matcher", "C", 5, 5, 9.0, 9.0],
        [1, 1, "free_rider", "Free Rider", "S", 0, 5, 14.0, 14.0],
        [2, 0, "matcher", "Matcher", "C", 0, 0, 10.0, 19.0],
        [2, 1, "free_rider", "Free Rider", "S", 0, 0, 10.0, 24.0],
    ]
    assert set(game.lineup) == {"matcher, free_rider"}
    pd.testing.assert_frame_equal(pd.read_parquet("run/decisions.parquet"), pgg_local.load("run"))
    assert ["pool", "CS", "matcher", "2.50", "2.50"] in [line.split() for line in out.splitlines()]
    assert 'calls "Free Rider"' in err
    assert "decisions/s" in err


def test_each_move_is_its_own_seats_distribution_at_its_own_random_number(cli, plant, small_model):
    plant()
    assert cli(*small_model, *SMALL, "out=run", "seed=5").status == 0
    frame = table("run")
    for row in frame.itertuples():
        number = draws.unit(draws.derive("contribution", 5, row.pairing, row.wording, row.game, row.round, row.seat))
        assert row.contribution == np.searchsorted(np.cumsum(row.probabilities), number)
    for row in frame.sample(6, random_state=0).itertuples():
        where = ["--condition", row.condition, "--game", row.game, "--seat", row.seat, "--round", row.round]
        messages = json.loads(cli("transcript", "run", *where, "--json").out)
        text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
        assert len(messages) == 2 * row.round
        assert row.probabilities == pytest.approx(by_text(text + '<|im_start|>assistant\n{"contribution": '))


@pytest.mark.slow
def test_the_temperature_reaches_the_distribution(cli, plant, small_model):
    plant(behaviour=lambda text: [0, 0, 1, 3] + [0] * 7)
    for temperature, expected in [(1, 0.75), (0.5, 0.9), (0, 1)]:
        cli(*small_model, *SMALL, f"temperature={temperature}", f"out={temperature}")
        assert np.stack(table(str(temperature)).probabilities)[:, 3] == pytest.approx(expected)


def test_the_temperature_reaches_sampling_and_reasoning(cli, plant, small_model):
    class Telling(PlantedEngine):
        def write(self, requests, temperature, stop):
            return [Completion(f'at {temperature}"', 4, "stop") for _ in requests]

    plant(Telling, behaviour=lambda text: [0, 0, 2, 3] + [0] * 7)
    cli(*small_model, *SMALL, "temperature=0.01", "decoding=sample", "reasoning=true", "out=run")
    assert table("run")[["reasoning", "contribution"]].drop_duplicates().to_numpy().tolist() == [["at 0.01", 3]]


def test_a_sweep_of_temperatures_shares_an_engine_but_no_scores(cli, plant, small_model, tmp_path):
    started = plant(behaviour=lambda text: [0, 0, 1, 3] + [0] * 7)
    cli("-m", *small_model, "games=1", "game.rounds=1", "temperature=1,0.5", "out=sweep")
    frame = pgg_local.load(*(tmp_path / "sweep").iterdir())
    assert len(started) == 1
    assert np.stack(frame.probabilities)[:, 3] == pytest.approx(frame.temperature.map({1: 0.75, 0.5: 0.9}))


def test_one_conversation_with_two_reasonings_is_scored_twice(cli, plant, small_model):
    def follow(text):
        return np.eye(11)[int(text.rpartition("I give ")[2][0])]

    plant(behaviour=follow, writer=lambda text, seed: f'I give {seed % 10}"')
    cli(*small_model, "games=3", "game.rounds=1", "reasoning=true", "out=run")
    frame = table("run")
    assert frame.contribution.nunique() > 6
    assert frame.reasoning.tolist() == [f"I give {value}" for value in frame.contribution]


@pytest.mark.slow
@pytest.mark.parametrize(("decoding", "paired"), [("exact", True), ("sample", False)])
def test_conditions_use_common_random_numbers_only_under_exact_decoding(cli, plant, small_model, decoding, paired):
    plant(behaviour=lambda text: np.ones(11))
    for keys in ([*small_model, "reasoning=true", "out=model"], ["model=random", "out=scripted"]):
        assert cli(*keys, *SMALL, f"decoding={decoding}").status == 0
    for folder, column in [("model", "contribution"), ("model", "reasoning"), ("scripted", "contribution")]:
        name, no_name = (group[column].tolist() for _, group in table(folder).groupby("condition"))
        assert (name == no_name) == paired
        assert len(set(name)) > 5


def test_a_round_of_all_games_is_one_batch_in_which_identical_prompts_are_scored_once(cli, plant, small_model):
    started = plant()
    cli(*small_model, "games=5", "game.rounds=3", "pairings=CNSN")
    (engine,) = started
    assert len(engine.batches) == 3
    assert len(engine.batches[0]) == 2 * 3
    assert all(len(set(batch)) == len(batch) for batch in engine.batches)


def test_no_more_games_are_in_flight_than_the_cache_holds(cli, plant, small_model):
    started = plant(capacity=5000)
    cli(*small_model, "games=5", "game.rounds=3", "pairings=CNSN")
    seats = max(map(len, started[0].batches))
    assert 5000 - 4 * started[0].context < seats * started[0].context <= 5000


def test_two_models_keep_their_seats_and_work_at_once(cli, plant, small_model, tmp_path):
    together = threading.Barrier(2, timeout=20)

    class Remote(PlantedEngine):
        streams = True

        def __init__(self, spec):
            gives = 9 if spec.checkpoint.model.display_name == "Tiny" else 2
            super().__init__(spec, lambda text: np.eye(11)[gives])

        async def read_async(self, *arguments):
            if not self.batches:
                await asyncio.to_thread(together.wait)
            return self.read_wanted(*arguments)

    plant(Remote)
    other = [f"opponent={write_model(tmp_path / 'other', note=1)}", "opponent.display_name=Other"]
    assert cli(*small_model, *other, *SMALL, "out=run").status == 0
    found = table("run")[["seat", "model", "contribution"]].drop_duplicates().to_numpy().tolist()
    assert found == [[0, "Tiny", 9], [1, "Other", 2], [2, "Other", 2], [3, "Other", 2]]


@pytest.mark.slow
def test_a_sweep_loads_each_model_once_and_frees_it_before_the_next(cli, plant, tmp_path):
    class Alone(PlantedEngine):
        def __init__(self, spec):
            assert all(engine.closed for engine in started)
            super().__init__(spec)

    started = plant(Alone)
    first, second = write_model(tmp_path / "a"), write_model(tmp_path / "b", note=1)
    keys = ["game.rounds=1,3", f"model={first},{second}", "model.display_name=X", "games=1", "out=sweep"]
    assert cli("-m", *keys).status == 0
    assert [engine.closed for engine in started] == [True, True]
    assert len(list(tmp_path.glob("sweep/*/decisions.parquet"))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("study", [[], ["reasoning=true", "reminder=true"], ["decoding=sample"]])
def test_a_resumed_run_equals_an_uninterrupted_one(cli, plant, small_model, study):
    plant()
    cli(*small_model, *SMALL, *study, "out=whole")

    class Interrupted(PlantedEngine):
        def read(self, *arguments):
            if len(self.batches) == 2:
                raise KeyboardInterrupt
            return super().read(*arguments)

    plant(Interrupted, capacity=1)
    assert cli(*small_model, *SMALL, *study, "out=parts").status == 130
    assert table("parts")["round"].tolist() == [1] * 4 + [2] * 4
    plant()
    assert "Resuming after 8 of 64" in cli(*small_model, *SMALL, *study, "out=parts").err
    pd.testing.assert_frame_equal(table("parts"), table("whole"))


@pytest.mark.slow
def test_the_result_does_not_depend_on_shards_or_on_how_the_run_grew(cli, plant, small_model):
    started = plant()
    whole = [*small_model, "games=3", "game.rounds=3", "pairings=CCCC,SSSS", "conditions=no_name,name,human"]
    cli(*whole, "out=whole")
    cli(*whole, "out=parts", "games=1", "pairings=SSSS", "conditions=name")
    for shard, shards in [(1, 3), (0, 2), (1, 2)]:
        assert cli(*whole, "out=parts", f"shard={shard}", f"shards={shards}").status == 0
    pd.testing.assert_frame_equal(table("parts"), table("whole"))
    count = len(started)
    assert "Nothing is left" in cli(*whole, "out=parts", "games=2").err
    assert len(started) == count
    pd.testing.assert_frame_equal(table("parts"), table("whole"))


@pytest.mark.slow
def test_a_local_model_is_known_by_its_content(cli, plant, tmp_path):
    plant()
    keys = ["model.display_name=X", *SMALL]
    cli(f"model={write_model(tmp_path / 'a')}", *keys)
    shutil.move("a", "moved é")
    assert "Nothing is left" in cli("model=moved é/", *keys).err
    (tmp_path / "moved é" / "model.safetensors").write_bytes(b"other weights")
    (folder,) = tmp_path.glob("runs/*")
    assert "model.revision is sha256:" in cli("model=moved é", *keys, f"out={folder}").err


@pytest.mark.slow
def test_a_resume_keeps_its_revision_when_the_hub_has_moved_on(cli, plant, monkeypatch, tmp_path):
    old, new = (write_model(tmp_path / "snapshots" / (letter * 40)) for letter in "ab")
    latest, started = [old], plant()
    monkeypatch.setattr(
        hub, "folder_at_hand", lambda model: old.parent / model.revision if model.revision else latest[-1]
    )
    assert cli(*SMALL, "games=1", "out=run").status == 0
    latest.append(new)
    assert cli(*SMALL, "out=run").status == cli(*SMALL, "out=fresh").status == 0
    assert [engine.revision for engine in started] == [old.name, old.name, new.name]


def broken(kind):
    class Broken(PlantedEngine):
        def read(self, *arguments):
            logprobs = super().read(*arguments)
            if len(self.batches) == 2 and kind == "error":
                raise RunError("the engine died")
            if len(self.batches) == 2 and kind in ("nan", "inf", "-inf"):
                logprobs[-1, 0, slice(None) if kind == "-inf" else 3] = float(kind)
            return logprobs

        def constrain(self, *arguments):
            answers = super().constrain(*arguments)
            if len(self.batches) == 2:
                bad = {"cut": "1", "empty": "", "eleven": "11}", "prose": "ten}"}
                answers[-1:] = [self.chat.encode_afresh(bad[kind])] if kind in bad else []
            return answers

    return Broken


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["error", "nan", "inf", "-inf", "cut", "empty", "eleven", "prose", "missing"])
def test_a_fault_never_becomes_a_move(cli, plant, small_model, kind):
    keys = [*small_model, *SMALL, "decoding=" + ("exact" if kind in ("error", "nan", "inf", "-inf") else "sample")]
    plant(broken(kind))
    status, _, err = cli(*keys, "out=run")
    assert status == 1
    assert "run the same command" in err.splitlines()[-1]
    assert set(table("run")["round"]) == {1}
    plant()
    assert cli(*keys, "out=run").status == cli(*keys, "out=whole").status == 0
    pd.testing.assert_frame_equal(table("run"), table("whole"))


def reasoned(cli, small_model, *keys):
    result = cli(*small_model, "study=1", "games=1", "game.rounds=2", "pairings=CS", "out=run", *keys)
    assert result.status == 0, result.err
    return table("run")


def test_reasoning_comes_first_and_the_contribution_is_scored_after_it(cli, plant, small_model):
    def writer(text, seed):
        # An escaped quote stops the engine, but does not close the string.
        return 'hi\\"' if text.endswith('say \\"') else ' <|im_end|>", "x' if text.endswith('hi\\"') else 'say \\"'

    started = plant(writer=writer)
    frame = reasoned(cli, small_model)
    assert set(frame.reasoning) == {'say "hi" <|im_end|>'}
    assert not frame.truncated.any()
    reply = '{"reasoning": "say \\"hi\\" \\u003c|im_end|>", "contribution": '
    assert all(text.endswith(reply) and text.count(reply) == 2 for text in started[0].batches[1])


def test_reasoning_that_reaches_its_budget_is_marked(cli, plant, small_model):
    plant(writer=lambda text, seed: "1" * 100)
    frame = reasoned(cli, small_model, "reasoning_tokens=20")
    assert set(frame.reasoning) == {"1" * 20}
    assert frame.truncated.all()


def test_reasoning_that_grows_when_escaped_cannot_overflow_the_context(cli, plant, small_model):
    class Noisy(PlantedEngine):
        def write(self, requests, temperature, stop):
            return [Completion("\x01" * 199 + '"', 200, "stop") for _ in requests]

    plant(Noisy)
    assert reasoned(cli, small_model, "reasoning_tokens=200").truncated.all()


@pytest.mark.slow
def test_the_reasoning_budget_shrinks_to_the_context_and_says_so(cli, plant, tmp_path):
    plant(writer=lambda text, seed: "1" * 600)
    model = [f"model={write_model(tmp_path / 'short', max_position_embeddings=1000)}", "model.display_name=X"]
    (length,) = set(reasoned(cli, model).reasoning.str.len())
    assert 200 < length < 500
    assert f"Reasoning may take {length} tokens" in cli(*model, "study=1", "game.rounds=2", "games=1").err


@pytest.mark.slow
def test_the_python_interface(tmp_path):
    folder = pgg_local.run(["model=random", "games=3", f"out={tmp_path / 'a b'}"])
    assert folder == pgg_local.run(f"model=random games=3 out='{tmp_path / 'a b'}/'") == tmp_path / "a b"
    assert pgg_local.effects(pgg_local.load(folder))["diff"].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="duplicate rows"):
        pgg_local.load(folder, folder)
    with pytest.raises(ValueError, match="Did you mean games"):
        pgg_local.run(["gmes=1"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--game 9", "has not been played"), ("--seat 4", "0 to 3"), ("--round 0", "1 to 4"), ("--pairing C", "CNSN")],
)
def test_a_transcript_that_does_not_exist(cli, flags, message):
    cli("model=random", *SMALL, "out=run")
    status, _, err = cli("transcript", "run", "--condition", "No-Name", *flags.split())
    assert (status, message in err) == (2, True)


@pytest.mark.slow
def test_a_read_only_run_is_refused_before_the_weights_load(cli, plant, small_model, monkeypatch, tmp_path):
    started = plant()
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "Thumbs.db").touch()
    assert cli(*small_model, *SMALL, "out=run", "shards=2").status == 0
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write anywhere.
    status, _, err = cli(*small_model, *SMALL, "out=run")
    assert (status, "is read-only" in err, len(started)) == (2, True, 1)
