"""LoRA adapters: on the Transformers engine, on a stand-in server, and those that must be refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.config.identity import with_adapters_named_apart
from pgg_local.engines import hardware, running
from pgg_local.engines.base import Variant, adapters_in
from pgg_local.engines.files import adapters, hub
from pgg_local.engines.files.checkpoint import open_checkpoint
from pgg_local.engines.hardware import Placement
from pgg_local.engines.vllm import engine as vllm
from pgg_local.engines.vllm.requests import Reply, RequestEngine
from pgg_local.errors import UserError
from pgg_local.workflows.plan import make_plan
from scripts.stand_in import StandIn
from tests import lora, real, thinkers
from tests.fakes import CHATML

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
SMALL = ["games=1", "pairings=NNNN", "conditions=no_name"]
OTHER = CHATML.replace("<|im_start|>", "## ")


@pytest.fixture(scope="module")
def lineup(tmp_path_factory):
    return lora.write_lineup(tmp_path_factory.mktemp("lineup"))


@pytest.fixture
def refusal(cli, lineup, monkeypatch):
    """The message with which an adapter is refused, before any weights load."""
    monkeypatch.setattr(running, "start", lambda *_: pytest.fail("the weights were loaded"))

    def run(adapter, base=lineup.folder / "base"):
        result = cli(f"model={base}", "model.display_name=X", f"model.adapter={adapter}", "game.rounds=3", *SMALL)
        assert result.status == 2
        return result.err

    return run


def edited(source, folder, **changes):
    config = shutil.copytree(source, folder) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | changes), encoding="utf-8")
    return folder


def beside(lineup, folder, files):
    """A copy of the first adapter with more files, which are given as text or as JSON."""
    shutil.copytree(lineup.folder / "first", folder)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def keys_for(lineup, adapter):
    return [*lineup.keys[:3], f"model.adapter={adapter}", "game.rounds=1", *SMALL]


def opened(lineup, adapter, *keys):
    return open_checkpoint(hub.with_content_hash(compose([*keys_for(lineup, adapter), *keys]).seats[0]))


def kinds(checkpoint):
    return [caveat.kind for caveat in checkpoint.caveats]


def base_tokenizer(lineup):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(lineup.folder / "base")


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": OTHER},
        {"tokenizer_config.json": {"chat_template": OTHER}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": OTHER}]}},
        {"chat_template.json": {"chat_template": OTHER}},
        {"processor_config.json": {"chat_template": OTHER}},
    ],
)
def test_a_template_beside_an_adapter_is_used(lineup, tmp_path, files):
    checkpoint = opened(lineup, beside(lineup, tmp_path / "adapter", files))
    assert checkpoint.chat.render(lora.PROMPT.messages).startswith("## system")
    assert not checkpoint.caveats


def test_a_folder_that_played_the_base_template_opens_and_gains_no_other_prompts(cli, lineup, tmp_path):
    adapter = beside(lineup, tmp_path / "adapter", {})
    cli.ok(*keys_for(lineup, adapter))
    (folder,) = Path("runs").iterdir()
    (adapter / "chat_template.jinja").write_text(OTHER, encoding="utf-8")
    result = cli(*keys_for(lineup, adapter), "games=2")
    assert "the files beside the adapter count" in result.err
    assert len(pgg_local.load(folder)) == 4
    (tmp_path / "base.jinja").write_text(CHATML, encoding="utf-8")
    assert kinds(opened(lineup, adapter, f"model.chat_template={tmp_path / 'base.jinja'}")) == ["Other template"]
    next(folder.glob("journal/*")).unlink()
    resumed = cli("resume", folder)
    assert resumed.status == 0
    assert "Other template" in resumed.err


def test_a_tokenizer_that_only_gained_padding_changes_nothing(lineup, tmp_path):
    tokenizer = base_tokenizer(lineup)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(beside(lineup, tmp_path / "adapter", {}))
    checkpoint = opened(lineup, tmp_path / "adapter")
    assert checkpoint.model.adapter_tokenizer_revision is None
    assert not checkpoint.caveats


def test_a_tokenizer_and_ends_beside_an_adapter_are_used_on_an_engine_of_their_own(lineup, tmp_path):
    tokenizer = base_tokenizer(lineup)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = CHATML.replace("<|im_start|>", "<|turn|>")
    tokenizer.save_pretrained(beside(lineup, tmp_path / "tokens", {}))
    new_token = opened(lineup, tmp_path / "tokens")
    assert new_token.chat.tokens(lora.PROMPT)[0] == tokenizer.convert_tokens_to_ids("<|turn|>")
    new_end = opened(lineup, beside(lineup, tmp_path / "ends", {"generation_config.json": {"eos_token_id": [1, 7]}}))
    assert new_end.chat.eos == [1, 7]
    plain = opened(lineup, lineup.folder / "first")
    assert len(hardware.distinct([new_token.model, new_end.model, plain.model])) == 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"added_tokens.json": {"<|turn|>": 899}}, "list the token '<|turn|>'"),
        ({"tokenizer_config.json": {"eos_token": "<|done|>"}}, "list the token '<|done|>'"),
        ({"tokenizer_config.json": {"chat_template": [{"name": "tools", "template": OTHER}]}}, "no default"),
        ({"non_lora_trainables.bin": ""}, "trained weights that are not LoRA"),
    ],
)
def test_what_lies_beside_an_adapter_and_cannot_be_used_is_refused(refusal, lineup, tmp_path, files, message):
    assert message in refusal(beside(lineup, tmp_path / "adapter", files))


def test_the_tokenizer_of_another_model_is_refused(refusal, lineup, tmp_path):
    stored = json.loads((lineup.folder / "base" / "tokenizer.json").read_bytes())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    files = {"tokenizer.json": stored, "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}}
    assert "gives other ids" in refusal(beside(lineup, tmp_path / "adapter", files))


@pytest.mark.parametrize("named", ["/gone/pretrained", "some-lab/pretrained", "", None])
def test_a_base_that_cannot_be_checked_gets_a_warning_with_both_names(lineup, tmp_path, named):
    adapter = edited(lineup.folder / "first", tmp_path / "adapter", base_model_name_or_path=named)
    (caveat,) = opened(lineup, adapter).caveats
    assert f"trained on {named or 'a model that it does not name'}, and plays on {lineup.folder}" in caveat.text


def test_an_untrained_adapter_and_unused_files_are_warned_of_in_the_report(cli, lineup, tmp_path):
    from safetensors.torch import load_file, save_file

    files = {"config.json": {"max_position_embeddings": 99, "use_cache": False}, "mine.jinja": OTHER}
    file = beside(lineup, tmp_path / "adapter", files) / hub.ADAPTER_WEIGHTS
    save_file({name: tensor * ("lora_B" not in name) for name, tensor in load_file(file).items()}, file)
    result = cli(*keys_for(lineup, file.parent), "out=run")
    assert "Untrained adapter" in result.err
    cli.ok("report", "run")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "Untrained adapter" in page
    assert "mine.jinja, a config.json with another max_position_embeddings" in page


def test_a_pickled_adapter_runs_no_code(refusal, lineup, tmp_path):
    import torch

    class Creating:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    adapter = shutil.copytree(lineup.folder / "second", tmp_path / "adapter")
    torch.save({"weight": Creating()}, adapter / "adapter_model.bin")
    assert "not a whole file of plain tensors" in refusal(adapter)
    assert not (tmp_path / "ran").exists()


def test_two_adapters_of_one_name_get_two_names_only_together(cli, lineup, tmp_path):
    for parent, source in [("a", "first"), ("b", "second")]:
        adapter = shutil.copytree(lineup.folder / source, tmp_path / parent / "out" / "checkpoint-4")
        cli.ok(*keys_for(lineup, adapter), f"out=run-{parent}")
    names = {"X + checkpoint-4 (a)", "X + checkpoint-4 (b)"}
    assert set(pgg_local.load("run-a").model) == {"X + checkpoint-4"}
    assert set(pgg_local.load("run-a", "run-b").model) == names
    cli.ok("export", "run-a", "run-b", "--out", "all.csv")
    cli.ok("report", "run-a", "run-b")
    for path in ("all.csv", "comparison/report.html"):
        text = Path(path).read_text(encoding="utf-8")
        assert all(name in text for name in names)


def test_adapters_with_one_address_are_named_by_their_revisions():
    configs = [compose(["model.adapter=org/lora", f"model.adapter_revision={letter * 40}"]) for letter in "abb"]
    names = [config.seats[0].name.rpartition(" + ")[2] for config in with_adapters_named_apart(configs)]
    assert names == [f"lora ({letter * 12})" for letter in "abb"]
    assert with_adapters_named_apart(configs[1:]) == configs[1:]


def test_each_seat_equals_its_merged_weights_on_one_engine(lineup):
    with running.RunningEngines() as engines:
        lora.check_each_seat_equals_its_merged_weights(real.seats(engines, *lineup.keys, "engine=transformers"), lineup)


def test_a_game_keeps_the_seats_apart_and_knows_an_adapter_by_its_content(cli, lineup, tmp_path):
    result = cli.ok(*lineup.keys, *SMALL, "out=run")
    assert result.err.count("Loading") == 1, result.err
    first = pgg_local.load("run").query("round == 1")
    assert first.model.tolist() == ["X + first", "X", "X + second", "X + first"]
    assert len(np.unique(np.stack(first.probabilities), axis=0)) == 3
    moved = shutil.copytree(lineup.folder / "second", tmp_path / "elsewhere" / "second")
    keys = [*lineup.keys[:-2], f"seats.2.adapter={moved}", lineup.keys[-1], *SMALL, "out=run"]
    result = cli(*keys)
    assert "Nothing is left" in result.err
    shutil.copytree(lineup.folder / "first", moved, dirs_exist_ok=True)
    result = cli(*keys)
    assert "adapter_revision is sha256:" in result.err


def test_a_sweep_of_adapters_loads_the_base_once(cli, lineup):
    swept = f"model.adapter={lineup.folder / 'first'},{lineup.folder / 'second'}"
    result = cli.ok("-m", *lineup.keys[:4], swept, *SMALL, "out=sweep")
    assert result.err.count("Loading") == 1, result.err
    frame = pgg_local.load(*Path("sweep").iterdir()).query("round == 1 and seat == 0")
    assert len(np.unique(np.stack(frame.probabilities), axis=0)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["norm"]}, "modules_to_save="),
        ({"bias": "all"}, "bias=all"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices="),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "holds base_model.model.model.embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds base_model.model.lm_head"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_not_plain_lora_is_refused(refusal, lineup, tmp_path, settings, message):
    lora.write_adapter(tmp_path / "adapter", lineup.merged[1], **settings)
    assert message in (found := refusal(tmp_path / "adapter"))
    assert "merge_and_unload" in found


@pytest.mark.parametrize("start", [True, False, "true", "False", "GAUSSIAN", "eva"])
def test_a_plain_start_of_training_is_taken_in_any_spelling(tmp_path, start):
    stored = {"peft_type": "LORA", "init_lora_weights": start}
    (tmp_path / hub.ADAPTER_CONFIG).write_text(json.dumps(stored), encoding="utf-8")
    assert adapters.lora.settings(tmp_path) == stored


def test_an_adapter_for_another_base_is_refused(refusal, lineup, tmp_path):
    unnamed = edited(lineup.folder / "first", tmp_path / "unnamed", base_model_name_or_path=None)
    lora.write_base(tmp_path / "twin", seed=1)
    assert "was trained on" in refusal(lineup.folder / "first", tmp_path / "twin")
    lora.write_base(tmp_path / "narrow", intermediate_size=80)
    assert "has the shape [64, 96] for layers.0.mlp.down_proj" in refusal(unnamed, tmp_path / "narrow")
    lora.write_base(tmp_path / "shallow", num_hidden_layers=1)
    assert "which that model lacks" in refusal(unnamed, tmp_path / "shallow")
    lora.write_base(tmp_path / "wide", hidden_size=128)
    (tmp_path / "wide" / "model.safetensors").unlink()
    assert "has the shape" in refusal(unnamed, tmp_path / "wide")


def test_a_broken_adapter_is_refused(refusal, lineup, tmp_path):
    first = lineup.folder / "first"
    assert "rank and alpha" in refusal(edited(first, tmp_path / "rank", r=16))
    assert "a_later_feature=True" in refusal(edited(first, tmp_path / "new", a_later_feature=True))
    assert "peft_type=IA3" in refusal(edited(first, tmp_path / "kind", peft_type="IA3"))
    (weights := edited(first, tmp_path / "cut") / hub.ADAPTER_WEIGHTS).write_bytes(weights.read_bytes()[:-9])
    assert "not a whole safetensors file" in refusal(weights.parent)
    weights.unlink()
    assert "has no adapter_model.safetensors" in refusal(weights.parent)


def test_an_adapter_of_the_hub_is_pinned_checked_by_name_and_downloaded(cli, lineup, tmp_path, monkeypatch):
    import huggingface_hub

    cache, commit = tmp_path / "cache", "c" * 40
    base = shutil.copytree(lineup.folder / "base", cache / "models--org--Base-Instruct" / "snapshots" / ("b" * 40))
    published = {
        "org/right": edited(
            lineup.folder / "first", tmp_path / "a", base_model_name_or_path="x/base-instruct-bnb-4bit"
        ),
        "org/wrong": edited(lineup.folder / "first", tmp_path / "b", base_model_name_or_path="org/Base"),
    }

    (published["org/right"] / "tokenizer_config.json").write_text(json.dumps({"chat_template": OTHER}), "utf-8")

    def download(repository, revision, allow_patterns, **_):
        root = cache / f"models--{repository.replace('/', '--')}"
        for folder in (root / "refs", snapshot := root / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(commit, encoding="ascii")
        for path in published[repository].iterdir():
            if path.name in allow_patterns:
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    keys = [f"model={base}", "model.display_name=X", "game.rounds=1", *SMALL]
    result = cli(*keys, "model.adapter=org/wrong")
    assert "was trained on org/Base, not" in result.err
    keys.append("model.adapter=org/right")
    cli.ok("plan", *keys)
    assert not adapters.is_downloaded(compose(keys).seats[0])
    result = cli("download", *keys)
    assert "The adapter org/right is ready" in result.out
    assert adapters.is_downloaded(compose(keys).seats[0])
    cli.ok(*keys, "out=run")
    assert commit in Path("run/run.json").read_text(encoding="utf-8")
    # PEFT caches only the config and the weights.
    snapshot = cache / "models--org--right" / "snapshots" / commit
    for name in ("README.md", "tokenizer_config.json"):
        (snapshot / name).unlink()
    model = hub.with_content_hash(compose(keys).seats[0])
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
        assert kinds(open_checkpoint(model)) == ["Unchecked adapter"]
    assert open_checkpoint(model).model.chat_template == OTHER
    # A cached model card alone is no sign that the template was fetched.
    for name in (hub.ADAPTER_CONFIG, "tokenizer_config.json"):
        (snapshot / name).unlink()
    assert open_checkpoint(model).model.chat_template == OTHER


def test_a_server_must_hold_the_very_adapter_and_apply_it(cli, lineup):
    with StandIn(lineup.folder / "base") as server:
        keys = [*lineup.keys[:5], f"model.url={server.url}", *SMALL]
        result = cli(*keys)
        assert "--enable-lora --lora-modules" in result.err
        server.adapters = [{"id": "first", "root": str(lineup.folder / "second"), "parent": "stand-in"}]
        result = cli(*keys)
        assert "does not hold the adapter" in result.err
        server.adapters = [{"id": "first", "root": "/only/on/its/node", "parent": "stand-in"}]
        result = cli.ok(*keys, "out=trusted")
        assert "on trust" in result.err
        server.adapters = [{"id": "alias", "root": str(lineup.folder / "first"), "parent": "stand-in"}]
        result = cli.ok(*keys, "out=run")
        assert "on trust" not in result.err
        first = np.stack(pgg_local.load("run").query("round == 1").probabilities)
        assert (first[0] != first[1]).all()
        assert (first[1] == first[2]).all()
        server.fault = lambda body: server.complete(body | {"model": "stand-in"})
        result = cli(*keys)
        assert "vLLM ignores the adapter" in result.err


def test_vllm_is_started_for_the_largest_rank_and_not_in_fp32_on_a_gpu(lineup):
    seats = [hub.with_content_hash(model) for model in compose(lineup.keys).seats]
    chosen = vllm.arguments(
        seats[0], lineup.folder / "base", 100, Placement("vllm"), adapters_in(map(Variant.of, seats))
    )
    assert (chosen["enable_lora"], chosen["max_lora_rank"], chosen["max_loras"]) == (True, 16, 3)
    with pytest.raises(UserError, match="16 bits only"):
        vllm.arguments(
            seats[0], lineup.folder / "base", 100, Placement("vllm", (0,)), adapters_in(map(Variant.of, seats))
        )


def test_thinking_and_stages_equal_the_merged_weights(lineup):
    with running.RunningEngines() as engines:
        thinkers.check_each_answer_is_exact_given_its_thought(thinkers.plan(lineup, "transformers"), engines, lineup)


def test_an_engine_that_puts_an_adapter_on_bare_requests_is_refused(lineup):
    class Leaking(RequestEngine):
        async def submit(self, requests):
            shift = float(any(request.variant.adapter for request in requests))
            rows = [{token: -1 - shift * token for token in each.sampling["logprob_token_ids"]} for each in requests]
            return [Reply([0], [row], "length", None) for row in rows]

    checkpoint = make_plan(compose([*lineup.keys, "out=/nonexistent/run"])).specs[0].checkpoint
    with pytest.raises(UserError, match="on other requests in its batch"):
        Leaking(checkpoint.chat, 100, 100, {}).check_adapters([adapters.of(checkpoint.model)])
