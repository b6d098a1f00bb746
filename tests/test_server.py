"""The server engine against a stand-in that lies or fails on demand."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tenacity
from tokenizers import pre_tokenizers

import pgg_local
from pgg_local.config.schema import Model
from pgg_local.engines import connection
from pgg_local.engines.vllm.server import identify
from pgg_local.errors import UserError
from pgg_local.reporting.checks import caveats
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folders
from scripts.stand_in import StandIn, write_model

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served") / "model")


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE", 0.001)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with StandIn(model) as running:
        yield running


@pytest.fixture
def play(cli, server, model):
    keys = [f"model={model}", "model.display_name=Tiny", "engine=server", f"model.url={server.url}/v1/"]
    return lambda *more: cli(*keys, "games=1", "game.players=2", "pairings=NN", "game.rounds=2", "out=run", *more)


def altered(server, change):
    def answer(body):
        status, reply = server.complete(body)
        change(reply, reply["choices"][0])
        return status, reply

    return answer


def test_a_key_is_sent_past_any_proxy_and_never_stored(play, server, monkeypatch):
    server.key = "s3cret-key"
    assert "needs a key" in play().err
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    with StandIn(Path(server.card["root"])) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        result = play()
    assert result.status == 0
    assert "warning" not in result.err
    assert not any(b"s3cret" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_key_that_the_server_repeats_is_not_printed(play, server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    server.fault = lambda body: (500, {"error": {"message": "bad\n\x1b[31m s3cret"}})
    result = play()
    assert result.status == 1
    assert "***" in result.err
    assert "s3cret" not in result.err
    assert "\x1b" not in result.err


def test_requests_are_concurrent_and_bounded(play, server):
    together, lock, now, most = threading.Barrier(3), threading.Lock(), [0], [0]

    def answer(body):
        with lock:
            now[0] += 1
            most[0] = max(most[0], now[0])
        if len(server.prompts) <= 3:
            together.wait(timeout=30)
        reply = server.complete(body)
        with lock:
            now[0] -= 1
        return reply

    server.fault = answer
    assert play("model.engine_args.concurrency=3", "games=4").status == 0
    assert most == [3]
    assert not together.broken


@pytest.mark.parametrize(
    ("answer", "message"), [((429, {}), "429"), ((503, "down"), "503"), (None, "cannot be reached")]
)
def test_retries_are_bounded(play, server, answer, message):
    server.fault = lambda body: answer
    result = play("model.engine_args.retries=2", "model.engine_args.concurrency=1")
    assert result.status == 1
    assert message in result.err
    assert "after 3 tries" in result.err
    assert server.prompts.count(server.prompts[0]) == 3


@pytest.mark.parametrize(
    ("failures", "asked", "least", "most"),
    [(1, 0, 0.5, 1), (4, 0, 4, 4.5), (1, 7, 7, 7), (9, 0, 60, 60), (1, 99, 60, 60)],
)
def test_pauses_double_up_to_a_minute_unless_the_server_asks_for_more(failures, asked, least, most):
    outcome = tenacity.Future.construct(failures, connection._TransientError("is busy", asked), has_exception=True)
    assert least <= connection._pause(SimpleNamespace(attempt_number=failures, outcome=outcome)) <= most


def test_a_silent_server_times_out(play, server):
    released = threading.Event()
    server.fault = lambda body: released.wait() and None
    result = play("model.engine_args.timeout=0.2", "model.engine_args.retries=0")
    released.set()
    assert result.status == 1
    assert "no answer in 0.2 s" in result.err


@pytest.mark.parametrize("key", ["concurrency=0", "concurrency=two", "timeout=0", "retries=-1", "retries=1.5"])
def test_bad_settings_are_refused(play, key):
    result = play(f"model.engine_args.{key}")
    assert result.status == 2
    assert f"engine_args.{key.partition('=')[0]} must be" in result.err


def without(*fields):
    return lambda server: lambda body: server.complete({k: v for k, v in body.items() if k not in fields})


def refusing(server):
    return lambda body: (400, {"error": {"message": "no"}}) if "logprobs" in body else server.complete(body)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [without("logprob_token_ids"), without("logprobs"), refusing])
def test_a_server_that_cannot_score_is_sent_to_sampling(play, server, fault):
    server.fault = fault(server)
    result = play()
    assert result.status == 2
    assert "decoding=sample" in result.err
    assert play("decoding=sample", "out=sampled").status == 0


def test_a_gateway_that_refuses_a_salt_still_plays(play, server):
    answer = server.answer
    server.answer = lambda path, body: (400, {}) if "cache_salt" in body else answer(path, body)
    assert play().status == 0
    header = json.loads(next(Path("run/journal").iterdir()).read_bytes().partition(b"\n")[0])
    assert "batch_noise" not in header["engines"][0]


def processed(logits, body):
    kept = np.full_like(logits, -np.inf)
    allowed = body.get("allowed_token_ids") or slice(None)
    kept[allowed] = logits[allowed]
    return np.maximum(kept - np.logaddexp.reduce(kept), -9999)


@pytest.mark.parametrize("report", [lambda logits, _: logits, lambda logits, _: logits - 100, processed])
def test_values_that_are_not_raw_log_probabilities_are_caught(play, server, report):
    server.report = report
    result = play()
    assert result.status == 2
    assert "--logprobs-mode raw_logprobs" in result.err


@pytest.mark.parametrize("step", [2**-4, 2**-7], ids=["bfloat16", "float16"])
def test_rounded_logits_are_told_of_and_recorded(play, server, step):
    plain = server.report
    server.report = lambda logits, body: plain(np.round(logits / step) * step, body).astype(np.float32).tolist()
    result = play()
    assert result.status == 0
    assert "biases the effect" in result.err
    header = json.loads(next(Path("run/journal").iterdir()).read_bytes().partition(b"\n")[0])
    assert header["engines"][0]["rounded_logits"]


@pytest.mark.parametrize("field", ["structured_outputs", "allowed_token_ids"])
def test_an_ignored_constraint_is_caught_even_if_the_answers_are_legal(play, server, field):
    dropping = without(field)(server)
    server.fault = lambda body: server.complete(body) if "seed" in body else dropping(body)
    result = play("decoding=sample")
    assert result.status == 2
    assert "ignores the constraint" in result.err
    assert not any(Path("run").glob("journal/*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda reply, choice: reply["usage"].update(prompt_tokens=3), "read 3 tokens"),
        (lambda reply, choice: choice.update(token_ids=[]), "cut a reply short"),
        (lambda reply, choice: reply.update(choices=[]), "does not answer as"),
    ],
)
def test_a_wrong_reply_stops_the_run(play, server, change, message):
    wrong = altered(server, change)
    # The checks at the start send short prompts, and pass.
    server.fault = lambda body: wrong(body) if len(body["prompt"]) > 200 else server.complete(body)
    result = play()
    assert result.status == 1
    assert message in result.err


def test_other_files_another_vocabulary_and_a_short_context_are_refused(play, server, small_model, model):
    other = Path(small_model[0].removeprefix("model="))
    server.card["max_model_len"] = 100
    assert "--max-model-len" in play().err
    server.card = {"id": "Tiny", "root": str(other)}
    assert "holds revision sha256:" in play().err
    server.card = {"id": "Tiny", "root": "/only/on/its/node"}
    server.tokenizer = type(server.tokenizer).from_file(str(other / "tokenizer.json"))
    result = play()
    assert result.status == 2
    assert "another vocabulary" in result.err


def test_a_server_whose_tokenizer_loses_spaces_has_our_vocabulary_all_the_same(play, server):
    server.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert play().status == 0


def test_stored_reasoning_is_not_the_servers_text(play, server):
    def write(body):
        if "stop" not in body:
            return server.complete(body)
        tokens = server.tokenizer.encode('I am glad"').ids
        choice = {"text": "IĠamĠglad", "token_ids": tokens, "finish_reason": "stop", "stop_reason": '"'}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])}}

    server.fault = write
    assert play("reasoning=true", "reasoning_tokens=20").status == 0
    assert set(pgg_local.load("run")["reasoning"]) == {"I am glad"}


def report_warnings():
    return [str(caveat) for caveat in caveats(gather(open_folders([Path("run")])))[""]]


@pytest.mark.slow
def test_each_warning_about_a_server_reaches_the_report_once(play, server, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    server.card = {"id": "Tiny", "root": "/only/on/its/node"}
    plain = server.report
    server.report = lambda logits, body: plain(np.round(logits * 16) / 16, body).astype(np.float32).tolist()
    assert play().err.count("on trust") == 1
    kinds = [warning.partition(":")[0] for warning in report_warnings()]
    assert [kinds.count(kind) for kind in ("Unverified weights", "Rounded logits", "DeepGEMM")] == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("context", "warned"), [(4096, False), (4097, True), (None, True)])
def test_long_rope_is_judged_by_the_servers_own_context(play, server, tmp_path, context, warned):
    folder = write_model(tmp_path / "phi")
    config = {"model_type": "llama", "max_position_embeddings": 65536, "original_max_position_embeddings": 4096}
    rope = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64}
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": rope}), encoding="utf-8")
    server.card |= {"root": str(folder), "max_model_len": context}
    result = play(f"model.id={folder}")
    assert result.status == 0, result.err
    assert ("LongRoPE" in result.err) == warned
    assert sum(warning.startswith("LongRoPE") for warning in report_warnings()) == warned
    header = json.loads(next(Path("run/journal").iterdir()).read_bytes().partition(b"\n")[0])
    assert header["engines"][0]["context"] == context


OURS = Model(id="org/model", display_name="Model", revision="a" * 40)


@pytest.mark.parametrize(
    ("card", "verified"),
    [
        ({"id": "alias", "root": f"/hub/models--org--model/snapshots/{'a' * 40}"}, True),
        ({"id": "alias", "root": "org/model"}, False),
        ({"id": "org/model", "root": "/copies/of/it"}, False),
    ],
)
def test_the_model_is_known_by_what_was_loaded(card, verified):
    assert identify([card], OURS, "URL") == (card["id"], None, verified)


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ({"id": "org/model", "root": "org/other"}, "holds org/other"),
        ({"id": "org/model", "root": f"/hub/models--org--other/snapshots/{'a' * 40}"}, "holds org/other"),
        ({"id": "org/model", "root": f"/hub/models--org--model/snapshots/{'b' * 40}"}, "holds revision bbb"),
        ({"id": "org/model", "root": "/adapters/a", "parent": "base"}, "holds no model"),
    ],
)
def test_an_alias_cannot_pass_off_another_model(card, message):
    with pytest.raises(UserError, match=message):
        identify([card], OURS, "URL")


@pytest.mark.parametrize("reply", [(200, {"choices": [{"text": "5"}]}), (404, {"error": {"message": "no such path"}})])
def test_a_server_that_is_not_vllm_is_told_what_is_supported(play, server, reply):
    server.fault = lambda body: reply
    result = play()
    assert result.status == 2
    assert "only server that is supported" in result.err
