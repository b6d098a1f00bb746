"""Steering: its arithmetic, its files, its place in a run, and the check at each start."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import matplotlib.figure
import numpy as np
import pytest
import safetensors.numpy

import pgg_local
from pgg_local.cluster import slurm
from pgg_local.config.complete import amend
from pgg_local.config.compose import compose
from pgg_local.config.identity import fingerprint
from pgg_local.engines import running, steering
from pgg_local.engines.files import weights
from pgg_local.engines.vllm import steering as in_vllm
from pgg_local.errors import UserError
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game
from pgg_local.play.prompts import Prompts
from pgg_local.reporting import blocks, page
from pgg_local.store import manifest
from tests import lora, steered

pytestmark = pytest.mark.usefixtures("no_report")
SMALL = ["games=1", "pairings=NNNN", "conditions=no_name", "game.rounds=2"]
ROWS = steered.directions(32)


@pytest.fixture(scope="module")
def lineup(tmp_path_factory):
    return steered.write_lineup(lora.write_lineup(tmp_path_factory.mktemp("lineup")))


@pytest.fixture
def vector(tmp_path):
    return steered.write_vector(tmp_path / "vector.safetensors", ROWS)


def keys_for(vector, layer=1):
    return [f"model.steering.vector={vector}", f"model.steering.layer={layer}"]


def write_control_vector(path, rows):
    import gguf

    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_tensor("direction.1", rows[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.slow
def test_each_seat_equals_a_plain_hook_in_every_round(lineup):
    with running.RunningEngines() as engines:
        steered.check_each_seat_equals_a_plain_hook(steered.plan(lineup, "transformers"), engines, lineup)


@pytest.mark.slow
def test_a_sweep_of_strengths_loads_once_and_its_zero_is_the_bare_model(cli, lineup):
    result = cli.ok("-m", *lineup.keys[:5], "model.steering.strength=-1,0,1", *SMALL, "out=sweep")
    assert result.err.count("Loading") == 1, result.err
    cli.ok(*lineup.keys[:3], *SMALL, "out=bare")
    frame = pgg_local.load(*Path("sweep").iterdir())
    by_name = {name.partition(" at ")[0]: np.stack(rows.probabilities) for name, rows in frame.groupby("model")}
    assert by_name.keys() == {"X steered by -1", "X", "X steered by 1"}
    assert len(list(Path("sweep").glob("*-steered-by-minus-1-at-block-0-*"))) == 1
    assert np.array_equal(by_name["X"], np.stack(pgg_local.load("bare").probabilities))
    assert np.abs(by_name["X steered by 1"] - by_name["X"]).max() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("no hook", "leaves a reading unchanged"), ("one cache", "bare requests"), ("no switch", "bare requests")],
)
def test_an_engine_that_steers_wrongly_is_stopped_at_its_start(cli, lineup, monkeypatch, fault, message):
    from pgg_local.engines.transformers import loading, prefix_cache

    if fault == "no hook":
        monkeypatch.setattr(loading, "shifted", lambda output, shift: output)
    elif fault == "one cache":
        monkeypatch.setattr(prefix_cache.PrefixCache, "_key", lambda _, tokens: prefix_cache.packed([0, *tokens]))
    else:
        steer = loading.Additions._steer

        def stays_on(self, vector, shift, block, inputs, output):
            self.is_on = getattr(self, "is_on", False) or self.active.steering
            return output + shift if self.is_on else steer(self, vector, shift, block, inputs, output)

        monkeypatch.setattr(loading.Additions, "_steer", stays_on)
    result = cli(*lineup.keys[:5], *SMALL, "out=run")
    assert result.status == 2
    assert message in result.err
    assert not any(Path("run").iterdir())


def test_the_hook_finds_each_requests_rows_under_the_runner_that_gpus_use():
    """That runner needs a GPU, so this one is made up. test_vllm_release.py checks its fields against vLLM's source."""
    import torch

    class Block(torch.nn.Module):
        def forward(self, hidden):
            return hidden, torch.ones_like(hidden)

    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([Block(), Block()])})
    runner = SimpleNamespace(prepare_inputs=lambda ids, starts: SimpleNamespace(req_ids=ids, query_start_loc_np=starts))
    config = SimpleNamespace(get_total_num_hidden_layers=lambda: 2)
    worker = SimpleNamespace(model_runner=runner, get_model=lambda: model, model_config=config, device="cpu")
    in_vllm.install(worker, [(1, ROWS[0]), (0, ROWS[0]), (1, ROWS[1])])
    ids = [f"{in_vllm.request_id(7, position, number)}-0a1b2c3d" for position, number in enumerate([3, 0, 2, 1])]
    runner.prepare_inputs(ids, np.array([0, 2, 3, 4, 5, 5, 5]))
    stream = sum(model["layers"][1](torch.zeros(5, 32)))
    assert stream.numpy() == pytest.approx(1 + np.stack([ROWS[1], ROWS[1], 0 * ROWS[0], 0 * ROWS[0], ROWS[0]]))


@pytest.mark.parametrize("kind", ["gguf", "float16", "bfloat16", "float64", "a row"])
def test_each_kind_of_file_gives_the_same_vector(tmp_path, kind):
    import safetensors.torch
    import torch

    rows, path = np.round(ROWS * 8) / 8, tmp_path / "vector"  # Which every type holds exactly.
    if kind == "gguf":
        write_control_vector(path, rows)
    else:
        direction = torch.from_numpy(rows[1:] if kind == "a row" else rows[1]).to(getattr(torch, kind, torch.float32))
        safetensors.torch.save_file({"direction.1": direction, "counts": torch.arange(3)}, path)
    config = compose([*keys_for(path), "model.steering.strength=-2"])
    assert np.array_equal(steering.shift(config.seats[0].steering), -2 * rows[1])


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (ROWS[:, :31], [], "have the width 32"),
        (np.stack([ROWS, ROWS]), [], "has the shape [2, 32]"),
        (ROWS[:1], [], "has no tensor direction.1. Set steering.layer to one of: 0."),
        (np.concatenate([ROWS, ROWS]), ["model.steering.layer=2"], "from 0 to 1"),
        (ROWS * [[1], [np.nan]], [], "holds a NaN"),
        (ROWS * [[1], [np.nan]], ["model.steering.strength=0"], "holds a NaN"),
        (ROWS * 0, [], "is all zeros"),
        (ROWS.astype(np.int8), [], "has the type I8"),
        (ROWS, ["model.steering.strength=1e39"], "too large for float32"),
        (ROWS, ["model.steering.strength=nan"], "model.steering.strength=nan: must be a finite"),
        (ROWS, ["model.steering.layer=-1"], "model.steering.layer=-1"),
        (ROWS, ["model.steering.strenght=2"], "Did you mean model.steering.strength?"),
        (ROWS, ["model.steering.vector=other.gguf"], "other.gguf, which is not a file"),
        (ROWS, ["model.steering.revision=abc"], "model.steering.revision"),
        (ROWS, ["model.url=http://127.0.0.1:1"], "a server cannot steer"),
        (ROWS, ["opponent=matcher", "opponent.steering.vector=vector", "opponent.steering.layer=1"], "is scripted"),
        (b"direction.1 = [0.1, 0.2]", [], "cannot be read as a safetensors file or a GGUF"),
        (b"GGUF\x03\x00", [], "cannot be read as a safetensors file or a GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_weights_load(cli, small_model, plant, rows, keys, message):
    started = plant()
    if isinstance(rows, bytes):
        Path("vector").write_bytes(rows)
    else:
        steered.write_vector("vector", np.ascontiguousarray(rows))
    result = cli(*small_model, *keys_for("vector"), *keys, *SMALL)
    assert result.status == 2
    assert message in result.err
    assert not started
    assert not Path("runs").exists()


def test_a_models_weights_are_not_read_as_a_vector(vector):
    os.truncate(vector, 2**31)
    with pytest.raises(UserError, match="is over 1 GB"):
        steering.directions(vector)


def test_a_vector_and_its_layer_are_given_together(vector):
    with pytest.raises(UserError, match=r"model\.steering\.layer is missing"):
        compose(keys_for(vector)[:1])
    with pytest.raises(UserError, match=r"model\.steering has no vector"):
        compose(["model.steering.strength=2"])


def test_a_job_that_would_start_servers_is_refused(cli, small_model, vector):
    result = cli("submit", "--dry-run", *small_model, *keys_for(vector), "engine=server", *SMALL)
    assert result.status == 2
    assert "is steered, which engine=server cannot do" in result.err


def test_the_fingerprint_follows_the_content_and_not_the_path(vector, tmp_path):
    same = shutil.copy(vector, tmp_path / "same.safetensors")
    other = steered.write_vector(tmp_path / "other.safetensors", -ROWS)
    assert fingerprint(compose(keys_for(same))) == fingerprint(compose(keys_for(vector)))
    runs = [
        [],
        keys_for(vector),
        keys_for(other),
        keys_for(vector, 0),
        [*keys_for(vector), "model.steering.strength=2"],
    ]
    assert len({fingerprint(compose(keys)) for keys in runs}) == len(runs)


@pytest.mark.parametrize("key", ["opponent.steering", "opponent.steering.vector"])
def test_the_opponent_is_steered_too_unless_that_is_cleared(vector, key):
    assert all(model.steers for model in compose(keys_for(vector)).seats)
    assert [model.steers for model in compose([*keys_for(vector), f"{key}=null"]).seats] == [True, False, False, False]


@pytest.mark.parametrize("block", ["model", "seats.all"])
def test_another_vector_for_a_stored_run_is_hashed_afresh(vector, tmp_path, block):
    other = steered.write_vector(tmp_path / "other.safetensors", -ROWS)
    changed = amend(compose(keys_for(vector)), [f"{block}.steering.vector={other}"])
    assert changed.seats == compose(keys_for(other)).seats


def test_a_model_file_names_a_vector_beside_it(vector):
    model_file = vector.with_name("tuned.yaml")
    model_file.write_text(f"id: org/model\nsteering:\n  vector: {vector.name}\n  layer: 1\n", encoding="utf-8")
    assert compose([f"model={model_file}"]).seats[0].steering == compose(keys_for(vector)).seats[0].steering


@pytest.mark.figures
def test_a_figures_file_name_keeps_the_sign_of_the_strength():
    figure = blocks.Figure("rounds Phi-4 steered by -2", matplotlib.figure.Figure(figsize=(1, 1)), "")
    assert page._Gallery().save(figure)["name"] == "rounds-phi-4-steered-by-minus-2"


def test_no_prompt_tells_of_the_steering(vector):
    def first_prompt(*keys):
        config = compose(["conditions=told", "labels.told=The others are {{ model }}.", *keys])
        return Game(Prompts(config), GameKey("told", "NNNN", config.wordings[0], 0)).turns()[0].messages

    assert first_prompt(*keys_for(vector)) == first_prompt()


def test_a_folder_plays_from_its_own_copy_wherever_it_moves(cli, small_model, plant, vector):
    plant()
    cli.ok(*small_model, *keys_for(vector), *SMALL, "out=first")
    content = vector.read_bytes()
    vector.unlink()
    shutil.move("first", "moved")
    cli.ok("resume", "moved", "games=2")
    cli.ok("rerun", "moved", "--out", "again", "model.steering.strength=2")
    for folder in map(Path, ("moved", "again")):
        configs = [manifest.read_request(path).config for path in manifest.request_paths(folder)]
        (copy,) = {config.seats[0].steering.vector for config in [*configs, manifest.read_played(folder).config]}
        assert Path(copy).is_relative_to(folder.absolute())
        assert Path(copy).read_bytes() == content
    (copy,) = Path("moved").glob("steering/*/*")
    steered.write_vector(copy, -ROWS)
    result = cli("rerun", "moved", "--out", "third")
    assert result.status == 2
    assert "no longer holds the steering vector" in result.err
    assert len(pgg_local.load("moved")) == 2 * 2 * 4


def test_a_queued_job_plays_from_the_copy(cli, small_model, plant, vector, monkeypatch):
    plant()
    monkeypatch.setenv("PGG_SKIP_CHECKS", "torch")
    monkeypatch.setattr(weights, "are_present", lambda folder: True)
    monkeypatch.setattr(weights, "check", lambda *_: None)
    monkeypatch.setattr(slurm, "require", lambda: None)
    monkeypatch.setattr(slurm, "queued", lambda name: [])
    monkeypatch.setattr(slurm, "sbatch", lambda *_, **__: "1")
    cli.ok("submit", *small_model, *keys_for(vector), *SMALL, "out=run")
    steered.write_vector(vector, -ROWS)
    (request,) = manifest.request_paths(Path("run"))
    cli.ok("resume", "run", "--request", request.stem)
    assert len(pgg_local.load("run")) == 2 * 4


def test_a_vector_that_was_overwritten_cannot_add_to_its_run(cli, small_model, plant, vector):
    plant()
    keys = [*small_model, *keys_for(vector), *SMALL, "out=run"]
    cli.ok(*keys)
    safetensors.numpy.save_file({"direction.1": ROWS[0]}, vector)
    result = cli(*keys, "games=2")
    assert result.status == 2
    assert "model.steering.revision is sha256:" in result.err
