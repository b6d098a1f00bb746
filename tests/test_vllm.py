"""Real vLLM, on real weights."""

import json

import numpy as np
import pytest

import pgg_local
from pgg_local.engines.pool import EnginePool
from pgg_local.engines.vllm.engine import with_fp32_head
from tests import real

pytestmark = pytest.mark.vllm


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine():
        with EnginePool() as pool:
            yield real.start(pool, "engine=vllm", "model.dtype=float32")

    def test_exact_scoring_equals_a_plain_forward_pass_and_hits_the_cache(self, engine):
        assert real.largest_error(engine, temperature=0.7) < 1e-4
        assert engine.computed < 2 * 2 * len(engine.chat.tokens(real.game()[-1]))

    def test_it_equals_transformers_where_answers_branch_further(self, engine):
        with EnginePool() as pool:
            engines = [engine, real.start(pool, "engine=transformers", "model.dtype=float32")]
            scores = [each.score(real.game()[:2], range(31), 1.0) for each in engines]
            masses = [each.whole_mass(real.game()[:1], real.VALUES) for each in engines]
        ours, theirs = (np.array([[*score.probabilities, score.legal_mass] for score in each]) for each in scores)
        assert ours == pytest.approx(theirs, abs=1e-4)
        assert masses[0] == pytest.approx(masses[1], abs=1e-4)

    def test_outlines_samples_from_the_exact_distribution(self, engine):
        real.check_sampling_follows_the_exact_distribution(engine, 700)

    def test_generation(self, engine):
        real.check_generation(engine)


def test_study_1_with_two_models(cli, no_report, tmp_path):
    keys = ["+study=1", "opponent=smollm2-360m", "games=1", "pairings=CS", "game.rounds=2", "reasoning_tokens=10"]
    status, _, err = cli(*keys, "model.dtype=bfloat16", "opponent.dtype=float32", "engine=vllm", "out=run")
    assert status == 0, err
    frame = pgg_local.load("run")
    assert frame.groupby("seat").model.unique().map(list).tolist() == [
        [real.SMOLLM2],
        ["HuggingFaceTB/SmolLM2-360M-Instruct"],
    ]
    assert len(frame) == 8
    assert frame.reasoning.str.len().max() > 10
    assert frame.legal_mass.min() > 0.9
    assert np.stack(frame.probabilities).sum(axis=1) == pytest.approx(1)
    (journal,) = (tmp_path / "run" / "journal").iterdir()
    engines = json.loads(journal.read_bytes().splitlines()[0])["engines"]
    found = [(each["engine"], each["dtype"], each["rounded_logits"]) for each in engines]
    assert found == [("vllm", "bfloat16", False), ("vllm", "float32", False)]


def test_the_fp32_head_reaches_the_language_model_inside_llama_4(tmp_path):
    import torch
    from transformers import Llama4Config
    from vllm.config import ModelConfig, VllmConfig

    # The config has its vision part, but names a class that loads without torchvision.
    Llama4Config(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)

    def head(overrides):
        model = ModelConfig(str(tmp_path), skip_tokenizer_init=True, max_model_len=64, hf_overrides=overrides)
        # As vLLM's Llama 4 builds its language model.
        inner = VllmConfig(model_config=model).with_hf_config(model.hf_config.text_config, ["LlamaForCausalLM"])
        return inner.model_config.head_dtype

    assert head({"head_dtype": "float32"}) == torch.bfloat16, "vLLM now passes it down, so ours need not"
    assert head(with_fp32_head({}, tmp_path)) == torch.float32
