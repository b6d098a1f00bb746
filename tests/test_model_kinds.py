"""Models that an engine must treat specially: those with LongRoPE, hybrid ones, and those with two sets of weights."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from pgg_local.cluster import servers, submit
from pgg_local.config.compose import compose
from pgg_local.config.schema import Model
from pgg_local.engines.base import SamplingRequest
from pgg_local.engines.files.checkpoint import open_checkpoint
from pgg_local.engines.hardware import Placement
from pgg_local.engines.running import EngineSpec, RunningEngines
from pgg_local.engines.scheduling import run_async
from pgg_local.engines.vllm import engine as vllm
from pgg_local.engines.vllm import worker
from pgg_local.errors import UserError
from pgg_local.workflows.plan import make_plan
from tests.fakes import small_tokenizer, write_model

FACTORS = {"short_factor": [1.0] * 32, "long_factor": [8.0] * 32}
LONG_ROPE = {"original_max_position_embeddings": 512, "rope_scaling": {"type": "longrope", **FACTORS}}
MODEL = Model(id="org/model", display_name="Model")
PROMPT, IDS = np.random.default_rng(0).integers(2, 500, 300).tolist(), list(range(2, 40))


def checkpoint(folder, *keys, quick=True):
    config = compose([f"model={folder}", "model.display_name=X", "model.dtype=float32", *keys])
    return open_checkpoint(config.seats[0], quick)


def write_weights(folder, kind, **settings):
    """Write a small model with random weights. Returns its own log-probabilities of `IDS` after `PROMPT`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shapes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 4096}
    shapes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": small_tokenizer().get_vocab_size()}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(kind, **shapes | tokens | {"initializer_range": 0.1} | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(write_model(folder), max_shard_size="1MB")
    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)[IDS].numpy()


@pytest.mark.parametrize(
    ("config", "threshold", "warned"),
    [
        (LONG_ROPE, 512, True),
        ({"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 600, **FACTORS}}, 600, True),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", **FACTORS}}, 4096, True),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 16_384, False),
        ({"model_type": "llama4"}, 32_768, False),
    ],
)
def test_no_engine_is_shared_across_a_threshold(plant, tmp_path, config, threshold, warned):
    started, opened = plant(), checkpoint(write_model(tmp_path, **config))
    specs = [EngineSpec(opened, threshold + more) for more in (-9, 0, 1, 9, -5)]
    with RunningEngines(specs) as engines:
        for spec in specs:
            engines.acquire([spec], "transformers")
    assert [engine.context for engine in started] == [threshold, threshold + 9, threshold]
    assert [len(engine.caveats) for engine in started] == [0, warned, 0]


def test_no_server_is_shared_across_a_threshold(tmp_path):
    folder = write_model(tmp_path / "phi", **LONG_ROPE | {"original_max_position_embeddings": 1500})
    keys = [f"model={folder}", "model.display_name=X", f"out={tmp_path / 'run'}"]
    plans = [make_plan(compose([*keys, f"game.rounds={rounds}"]), quick=True) for rounds in (1, 40, 2)]
    runs = [SimpleNamespace(name=name, plan=plan, nodes=1) for name, plan in enumerate(plans)]
    assert [[run.name for run in job] for job in submit.by_lineup(runs)] == [[0, 2], [1]]
    with pytest.raises(UserError, match="needs other servers"), servers.served_together(plans):
        pass


@pytest.mark.slow
def test_transformers_plays_a_short_run_with_the_short_factors_and_refuses_a_long_one(tmp_path):
    expected = write_weights(tmp_path, "phi3", **LONG_ROPE)
    short, long = (EngineSpec(checkpoint(tmp_path, quick=False), context) for context in (512, 513))
    with RunningEngines([short, long]) as engines:
        (engine,) = engines.acquire([short], "transformers")
        assert engine.read([PROMPT], [()], IDS)[0, 0] == pytest.approx(expected, abs=1e-3)
        with pytest.raises(UserError, match="position encoding changes"):
            engines.acquire([long], "transformers")


@pytest.mark.vllm
def test_vllm_plays_a_short_run_with_the_short_factors_and_the_checked_weights(tmp_path):
    expected = write_weights(tmp_path, "phi3", **LONG_ROPE)
    (tmp_path / "consolidated.safetensors").write_bytes(b"not weights")
    (tmp_path / "params.json").write_text("{}", encoding="utf-8")
    opened = checkpoint(tmp_path, "model.engine_args.cache_gb=1")
    short, long = EngineSpec(opened, 512), EngineSpec(opened, 513)
    with RunningEngines([short, long]) as engines:
        (engine,) = engines.acquire([short], "vllm")
        assert engine.read([PROMPT], [()], IDS)[0, 0] == pytest.approx(expected, abs=1e-3)
        assert engine.details["context"] == 512
        assert [caveat.kind for caveat in engine.caveats] == ["Unused setting"]


@pytest.mark.vllm
def test_a_hybrid_model_reads_and_writes_on_vllm(tmp_path):
    layers = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 64}
    layers |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    expected = write_weights(tmp_path, "qwen3_next", layer_types=["linear_attention", "full_attention"], **layers)
    with RunningEngines() as engines:
        (engine,) = engines.acquire([EngineSpec(checkpoint(tmp_path, "model.dtype=bfloat16"), 2048)], "vllm")
        assert engine.read([PROMPT], [()], IDS)[0, 0] == pytest.approx(expected, abs=0.2)
        # With a seed, and longer than a block of the cache, at whose end vLLM splits a prompt.
        request = SamplingRequest(PROMPT[::-1] * 6, 7, 5)
        cold, cached = (run_async(engine.write_async([request], 1.0, None))[0] for _ in range(2))
        assert cold.tokens == 5
        assert cold == cached


@pytest.mark.parametrize(
    ("config", "hybrid"),
    [
        ({"text_config": {"layer_types": ["linear_attention", "full_attention"]}}, True),
        ({"linear_conv_kernel_dim": 4, "full_attention_interval": 4}, True),
        ({"hybrid_override_pattern": "M-M*"}, True),
        ({"mamba_d_state": 16}, True),
        ({"layer_types": ["conv", "full_attention"]}, True),
        ({"layer_types": ["sliding_attention", "full_attention"], "rope_scaling": {"type": "linear"}}, False),
    ],
)
def test_a_hybrid_model_gets_few_sequences_and_keeps_chunked_prefill(tmp_path, config, hybrid):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    assert vllm.arguments(MODEL, tmp_path, 100, Placement("vllm", (0,))).get("max_num_seqs") == (
        128 if hybrid else None
    )
    assert vllm.arguments(MODEL, tmp_path, 100, Placement("vllm"))["enable_chunked_prefill"] == hybrid


@pytest.mark.parametrize(
    ("error", "lower"),
    [
        ("ValueError: too few blocks; increase gpu_memory_utilization.", False),
        ("ValueError: no room for a cache. Increase GPU memory utilization.", False),
        ("OutOfMemoryError: CUDA out of memory.", True),
    ],
)
def test_our_advice_on_memory_never_contradicts_vllms(error, lower):
    assert ("Lower" in str(worker.explained(error, False))) == lower


def test_a_second_set_of_weights_that_vllm_would_load_is_refused(tmp_path):
    for name in ("model.safetensors", "consolidated.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"would load: consolidated\.safetensors"):
        vllm.arguments(MODEL, tmp_path, 100, Placement("vllm"))
