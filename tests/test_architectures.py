"""The packed forward pass against each architecture's own, on small models with random weights."""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from pgg_local.engines import hardware
from pgg_local.engines.base import SamplingRequest
from pgg_local.engines.hardware import Placement
from pgg_local.engines.running import RunningEngines
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import RunError, UserError
from tests import real
from tests.fakes import small_tokenizer, write_model

pytestmark = pytest.mark.slow

SHAPES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES |= {"head_dim": 8, "intermediate_size": 48, "initializer_range": 0.3, "max_position_embeddings": 2048}
SHAPES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}


def random_model(folder, kind, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{"vocab_size": small_tokenizer().get_vocab_size()} | SHAPES | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(write_model(folder))
    return model


def start(engines, folder, *keys):
    model = [f"model={folder}", "model.display_name=X", "model.dtype=float32", "engine=transformers"]
    return real.start(engines, *model, "game.rounds=3", *keys)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("phi3", {}),
        ("mistral", {"sliding_window": 20}),
        ("gemma2", {"sliding_window": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
        ("gemma3_text", {"sliding_window": 20}),
        ("gpt_oss", {"sliding_window": 20, "num_local_experts": 4, "num_experts_per_tok": 2}),
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.1}),
    ],
)
def test_reading_and_writing_equal_the_models_own_pass(tmp_path, kind, settings):
    import torch

    model, random = random_model(tmp_path, kind, **settings), np.random.default_rng(0)
    prompts = [random.integers(2, 500, 150).tolist()] * 4
    prefixes, ids = [(), (7,), (8,), (7, 9)], [3, 7, 400]
    with RunningEngines() as engines, torch.no_grad():
        # A cache for little more than one conversation, so that they push each other out.
        engine = start(engines, tmp_path, "model.engine_args.cache_gb=0.000001")
        for _ in range(3):
            prompts = [each[:-5] + random.integers(2, 500, random.integers(1, 60)).tolist() for each in prompts]
            expected = [
                [model(torch.tensor([[*prompt, *prefix]])).logits[0, -1].log_softmax(0)[ids] for prefix in prefixes]
                for prompt in prompts
            ]
            assert engine.read(prompts, prefixes, ids) == pytest.approx(np.array(expected), abs=1e-3)
        written = run_async(engine.write_async([SamplingRequest(prompt, 0, 5) for prompt in prompts], 0.0, None))
        for prompt, completion in zip(prompts, written, strict=True):
            tokens = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0, len(prompt) :]
            assert completion.text == engine.chat.decode([token for token in tokens.tolist() if token != 1])


def test_the_cache_is_sized_by_what_latent_attention_really_stores(tmp_path):
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    random_model(tmp_path, "glm4_moe_lite", num_key_value_heads=4, **latent, **experts)
    with RunningEngines() as engines:
        engine = start(engines, tmp_path, "model.engine_args.cache_gb=0.125")
        engine.read([[5, 6, 7]], [()], [3])
        assert sum(layer.nbytes for layer in engine._model.storage.values()) == 2**27


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
def test_on_a_shared_gpu_the_cache_leaves_room_for_the_fp32_head(tmp_path, monkeypatch, dtype, size, tied):
    import torch

    from pgg_local.engines.transformers import engine, loading

    model = random_model(tmp_path, "llama", tie_word_embeddings=tied)
    head = 0 if tied and dtype == "float32" else 4 * model.lm_head.weight.numel()
    weights = size * model.model.num_parameters() + head + sum(buffer.nbytes for buffer in model.buffers())
    checkpoint = SimpleNamespace(model=SimpleNamespace(id="X", dtype=dtype), runs_own_code=False)
    loaded = loading.load(checkpoint, tmp_path, torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**6, 10**6))
    cache = engine._default_cache_bytes(Placement("transformers", (0,), 0.5), loaded)
    assert cache == pytest.approx(0.7 * (0.9 * 0.5 * 10**6 - weights))


def test_a_model_on_the_second_gpu_loads_and_computes_with_that_one_current_and_without_deepgemm(tmp_path, monkeypatch):
    import torch

    from pgg_local.engines.transformers import engine, loading

    current, seen = [0], set()

    @contextmanager
    def select(gpu):
        current.append(gpu)
        yield
        current.pop()

    def note(*_):
        seen.add((current[-1], os.environ.get("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR")))

    def load_on_the_cpu(checkpoint, weights, _device):
        model = loading.load(checkpoint, weights, torch.device("cpu"))
        model.register_forward_pre_hook(note)
        note()
        return model

    random_model(tmp_path, "llama")
    monkeypatch.delenv("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", raising=False)
    monkeypatch.setattr(hardware, "place", lambda *_: [Placement("transformers", (1,))])
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(engine, "load", load_on_the_cpu)
    with RunningEngines() as engines:
        start(engines, tmp_path, "model.engine_args.cache_gb=0.001").read([[5, 6, 7]], [()], [3])
    assert seen == {(1, "1")}


def test_a_config_that_leaves_its_heads_to_the_defaults_plays(tmp_path):
    """Gemma 3 4B's does."""
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    random_model(tmp_path, "gemma3_text", **defaults)
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - defaults.keys()}))
    with RunningEngines() as engines:
        engine = start(engines, tmp_path, "model.engine_args.cache_gb=1", "model.engine_args.concurrency=2")
        assert engine.capacity == 2**30 // (2 * 2 * 4 * 256 * 4)
        assert [caveat.kind for caveat in engine.caveats] == ["Unused setting"]


def test_weights_that_transformers_widens_are_a_caveat(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda: False)
    random_model(tmp_path, "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with RunningEngines() as engines:
        assert [caveat.kind for caveat in start(engines, tmp_path).caveats] == ["Dequantised weights"]


def test_a_model_whose_layers_carry_state_is_refused(tmp_path):
    random_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    with RunningEngines() as engines, pytest.raises(UserError, match="Use engine=vllm"):
        start(engines, tmp_path)


def test_missing_weights_are_never_filled_with_random_numbers(tmp_path):
    from safetensors.torch import load_file, save_file

    random_model(tmp_path, "llama")
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with RunningEngines() as engines, pytest.raises(UserError, match="has no weights for"):
        start(engines, tmp_path)


def test_a_fault_leaves_nothing_half_computed_in_the_cache(tmp_path, monkeypatch):
    import torch

    random_model(tmp_path, "llama")
    request = ([list(range(5, 60))], [()], [3, 4])
    with RunningEngines() as engines:
        expected = start(engines, tmp_path).read(*request)
    with RunningEngines() as engines:
        engine = start(engines, tmp_path)

        def fail(*_):
            raise torch.OutOfMemoryError

        with monkeypatch.context() as patch, pytest.raises(RunError, match="out of memory"):
            patch.setattr(torch.nn.Embedding, "forward", fail)
            engine.read(*request)
        assert engine.read(*request) == pytest.approx(expected)
