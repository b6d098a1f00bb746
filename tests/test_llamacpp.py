"""GGUF models on the real llama-server: SmolLM2's weights, and a small random model where those make no difference."""

import os
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.engines import llamacpp
from pgg_local.engines.base import BARE, SamplingRequest
from pgg_local.engines.chat import Chat
from pgg_local.engines.files import hub
from pgg_local.engines.hardware import LLAMACPP, Placement
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.running import RunningEngines
from pgg_local.errors import RunError, UserError
from pgg_local.store.journal import JournalWriter, read_headers
from tests import lora, real, thinkers
from tests.gguf_files import add_sentencepiece_vocabulary, quantised, write_gguf
from tests.tokenizer_families import INSTRUCTIONS

pytestmark = [
    pytest.mark.llamacpp,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the path"),
]
SHORT = ["games=1", "pairings=NNNN", "game.rounds=3"]


@pytest.fixture(scope="module")
def lineup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    base = lora.write_base(folder / "base")
    return lora.Lineup(folder, [f"model={write_gguf(folder / 'base', folder / 'Tiny.gguf', 'Tiny')}"], [base] * 4)


@pytest.fixture(scope="module")
def path(lineup):
    return lineup.folder / "Tiny.gguf"


@pytest.fixture(scope="module")
def tiny(path):
    with RunningEngines() as engines:
        yield real.start(engines, f"model={path}", "model.engine_args.concurrency=4")


@pytest.fixture(scope="module")
def on_transformers(lineup):
    with RunningEngines() as engines:
        yield real.start(engines, f"model={lineup.folder / 'base'}", "model.display_name=Tiny", "model.dtype=float32")


@contextmanager
def served(path, monkeypatch, context=2048):
    """A server that the user has started, with llama.cpp's own defaults."""
    command = ["llama-server", "--model", str(path), "--parallel", "2", "--ctx-size", str(2 * context)]
    with closing(llamacpp.LlamaServer(command, Placement(LLAMACPP))) as server:
        monkeypatch.setenv(llamacpp.KEY_VARIABLE, server.key)
        server.wait_until_ready()
        yield f"model.url={server.url}"


def server_processes(path):
    listed = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True, check=True).stdout
    lines = [line.split(maxsplit=1) for line in listed.splitlines()]
    return [int(pid) for pid, command in lines if command.startswith(f"llama-server --model {path} ")]


@pytest.mark.weights
def test_an_f32_file_of_smollm2_passes_the_checks_of_every_engine(tmp_path):
    path = write_gguf(hub.weights_folder(compose([]).seats[0]), tmp_path / "SmolLM2-135M-Instruct-F32.gguf", None)
    with RunningEngines() as engines:
        model = real.start(engines, f"model={path}")
        assert real.largest_error(model, temperature=0.7, rounds=3) < 1e-3
        real.check_greedy_sampling_gives_the_exact_answer(model)
        real.check_generation(model)
    path.unlink()


def test_sampling_follows_the_exact_distribution(tiny):
    real.check_sampling_follows_the_exact_distribution(tiny, 600)


@pytest.mark.parametrize(
    "values", [range(11), range(-5, 131), ("stay", "stay out", "caf\u00e9", "\u00e9t\u00e9")], ids=str
)
def test_any_answers_equal_those_of_the_transformers_engine(tiny, on_transformers, values):
    """Most of a random model's legal tokens are too unlikely for the server to list, and some are parts of a letter."""
    (ours,), (theirs,) = (model.score([real.SHORT], values, 5.0) for model in (tiny, on_transformers))
    assert ours.probabilities == pytest.approx(theirs.probabilities, rel=1e-3)
    assert ours.legal_mass == pytest.approx(theirs.legal_mass, rel=1e-3)
    masses = [model.whole_mass([real.SHORT], values)[0] for model in (tiny, on_transformers)]
    assert masses[0] == pytest.approx(masses[1], rel=1e-3)


def test_conversations_keep_their_caches_when_they_outnumber_the_slots(tiny, on_transformers):
    def turn(seat, round):
        earlier = [Message("user", f"{seat} " * 30), Message("assistant", "Go on.")] * round
        return Prompt((Message("system", f"{seat} " * 99), *earlier, Message("user", "Go.")), real.SHORT.opening)

    tiny.forget()
    for round in range(5):
        prompts = [turn(seat, round) for seat in range(7)]
        scores = tiny.score(prompts, real.VALUES, 1.0)
    assert tiny.slots == 4
    assert tiny.computed < 1.2 * sum(len(tiny.chat.tokens(prompt)) for prompt in prompts)
    for ours, theirs in zip(scores, on_transformers.score(prompts, real.VALUES, 1.0), strict=True):
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-4)


def test_every_stage_plays_with_thinking_and_reasoning(lineup):
    with RunningEngines() as engines:
        thinkers.check_each_answer_is_exact_given_its_thought(thinkers.plan(lineup, LLAMACPP), engines, lineup)


def test_a_lineup_of_two_engines_plays_the_games_of_one(cli, no_report, lineup, path):
    folder = lineup.folder / "base"
    cli.ok(f"model={folder}", "model.display_name=Tiny", "model.dtype=float32", *SHORT, "out=one")
    opponent = [f"opponent={folder}", "opponent.display_name=Tiny", "opponent.dtype=float32"]
    cli.ok(f"model={path}", *opponent, "engine=transformers", *SHORT, "out=two")
    one, two = pgg_local.load("one"), pgg_local.load("two")
    assert list(two["model"].unique()) == ["Tiny F32", "Tiny"]
    assert np.stack(two["probabilities"]) == pytest.approx(np.stack(one["probabilities"]), abs=1e-3)


def test_a_quantised_file_is_another_model_for_every_command(cli, path):
    small = quantised(path, "Q8_0")
    keys = [f"model={small}", *SHORT, "reasoning=true", "reasoning_tokens=4"]
    assert 'calls "Tiny"' in cli.ok(*keys, "out=run").err
    assert set(pgg_local.load("run")["model"]) == {"Tiny Q8_0"}
    assert "Quantised weights" in Path("run/report.html").read_text(encoding="utf-8")
    (header,) = read_headers(Path("run")).values()
    assert header["engines"][0]["batch_noise"] >= 0
    assert "another experiment" in cli(f"model={path}", *keys[1:], "out=run").err
    cli.ok("probe", "run", "--levels", 3, "--sample", 2)
    cli.ok("judge", "run", f"model={small}")
    assert len(pgg_local.load("run", table="probes"))
    assert "to rule it out, play an F32 file" in Path("run/report.html").read_text(encoding="utf-8")
    assert set(pgg_local.load("run", table="judgements")["judge"]) == {"Tiny Q8_0"}
    assert "--gres" not in cli.ok("submit", *keys, "model.gpus=0", "--dry-run").out
    assert not server_processes(small)


def test_a_split_model_is_fetched_from_the_hub_and_reruns_offline(cli, no_report, path, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--owner--Tiny-Instruct-GGUF", "c" * 40
    (remote := tmp_path / "remote" / "F32").mkdir(parents=True)
    command = ["llama-gguf-split", "--split-max-tensors", "12", path, remote / "tiny-f32"]
    subprocess.run(command, check=True, capture_output=True)
    names = [f"F32/{part.name}" for part in sorted(remote.iterdir())]

    def snapshot_download(name, revision, allow_patterns):
        assert (name, allow_patterns) == ("owner/Tiny-Instruct-GGUF", names)
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit, encoding="ascii")
        return shutil.copytree(remote.parent, repository / "snapshots" / commit)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["mmproj-F32.gguf", "t-Q8_0.gguf", *names])
    model = "model=owner/Tiny-Instruct-GGUF:f32"
    assert "t-Q8_0.gguf" in cli("download", model.replace("f32", "Q4_0")).err
    assert "not downloaded" in cli("doctor", model).out
    assert "not downloaded" in cli.ok("plan", model).err
    assert not repository.exists()
    cli.ok("download", model)
    monkeypatch.delattr(huggingface_hub, "list_repo_files")
    cli.ok(model, *SHORT, "out=run")
    assert len(names) == 2
    assert commit in Path("run/run.json").read_text(encoding="utf-8")
    assert "Moves that agree: 24 of 24" in cli.ok("rerun", "run", "--out", "again").out


def test_a_killed_server_loses_nothing(cli, no_report, path, tmp_path, monkeypatch):
    blob = shutil.copy(path, tmp_path / f"sha256-{'a' * 64}")
    keys, append = [f"model={blob}", *SHORT], JournalWriter.append
    cli.ok(*keys, "out=whole")

    def kill(self, *round):
        append(self, *round)
        for process in server_processes(blob):
            os.kill(process, signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(JournalWriter, "append", kill)
        killed = cli(*keys, "out=parts")
    assert killed.status == 1
    assert "llama-server ended" in killed.err
    assert "Resuming after" in cli.ok(*keys, "out=parts").err
    pd.testing.assert_series_equal(pgg_local.load("parts")["contribution"], pgg_local.load("whole")["contribution"])


def test_our_server_listens_on_loopback_and_needs_its_key(tiny):
    assert tiny._server.url.startswith("http://127.0.0.1:")
    assert httpx.post(f"{tiny._server.url}/completion", json={"prompt": [1]}, trust_env=False).status_code == 401


def test_a_running_server_is_used_once_it_is_shown_to_hold_the_file(tiny, lineup, path, tmp_path, monkeypatch):
    lora.write_base(tmp_path / "other", seed=1)
    other = write_gguf(tmp_path / "other", tmp_path / "Other.gguf", None)
    with served(path, monkeypatch) as url, RunningEngines() as engines:
        model = real.start(engines, f"model={path}", url)
        (ours,), (theirs,) = (engine.score([real.SHORT], real.VALUES, 1.0) for engine in (tiny, model))
        assert theirs.probabilities == pytest.approx(ours.probabilities, abs=0.01)
        with pytest.raises(UserError, match="which is not"):
            real.start(engines, f"model={other}", url)
        with pytest.raises(UserError, match="--ctx-size"):
            real.start(engines, f"model={path}", url, "game.rounds=40")
        monkeypatch.setenv(llamacpp.KEY_VARIABLE, "wrong")
        with pytest.raises(UserError, match="LLAMA_API_KEY"):
            real.start(engines, f"model={path}", url)


def test_a_full_context_is_an_error_and_never_a_shorter_prompt_or_reply(tiny, monkeypatch):
    room = tiny.details["context"]
    monkeypatch.setattr(tiny.model.engine, "context", 10 * room)
    with pytest.raises(RunError, match="context"):
        tiny.score([Prompt((Message("user", "1" * room),), real.SHORT.opening)], real.VALUES, 1.0)
    with pytest.raises(RunError, match="cut a prompt or a reply short"):
        tiny.generate([Prompt((Message("user", "1" * (room - 20)),))], [40], 0.0, [0])


def test_a_refused_check_is_an_error_and_never_skipped(tiny):
    too_long = [40] * (tiny.details["context"] + 1)
    with pytest.raises(RunError, match="answered 400"):
        tiny.read_cold([[too_long]], [()], [40], BARE)
    with pytest.raises(RunError, match="answered 400"):
        tiny.write_cold(SamplingRequest(too_long, 0, 1))


def test_a_sentencepiece_file_without_a_template_plays_with_one_that_is_given(cli, no_report, tmp_path):
    lora.write_base(tmp_path / "base", vocab_size=32_000)
    write_gguf(tmp_path / "base", tmp_path / "Tiny.gguf", None, add_sentencepiece_vocabulary)
    assert "model.chat_template=FILE" in cli("model=Tiny.gguf").err
    Path("template.jinja").write_text(INSTRUCTIONS, encoding="utf-8")
    cli.ok("model=Tiny.gguf", "model.chat_template=template.jinja", *SHORT, "out=run")
    assert len(pgg_local.load("run")) == 24


def test_other_token_ids_than_the_servers_are_refused(path, monkeypatch):
    encode = Chat.encode
    with RunningEngines() as engines:
        plan = real.make_plan(compose([f"model={path}", "out=/nonexistent/run"]))
        monkeypatch.setattr(Chat, "encode", lambda chat, text: encode(chat, text.replace("  ", " ")))
        with pytest.raises(UserError, match=r"differ from llama\.cpp's"):
            engines.acquire([plan.specs[0]], "auto")
