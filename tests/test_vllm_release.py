"""What we pass to vLLM, against the source of the newest official release that has been downloaded."""

import ast
import asyncio
import importlib.metadata
import importlib.util
import re
import tomllib
import zipfile
from functools import cache
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from pgg_local.cluster.vllm_serve import flags
from pgg_local.config.choices import presets
from pgg_local.config.identity import SPEED_ARGS
from pgg_local.config.schema import Model
from pgg_local.engines import running
from pgg_local.engines.base import SamplingRequest
from pgg_local.engines.hardware import Placement
from pgg_local.engines.vllm import engine as vllm
from tests.test_requests import IDS, PREFIXES, Echo

ROOT = Path(__file__).parent.parent
official = pytest.mark.vllm


WHEELS = {Version(path.name.split("-")[1]): path for path in ROOT.glob(".venv-vllm/official/vllm-*.whl")}


@cache
def source(path):
    if WHEELS:
        return zipfile.ZipFile(WHEELS[max(WHEELS)]).read(f"vllm/{path}").decode()
    return (Path(importlib.util.find_spec("vllm").origin).parent / path).read_text(encoding="utf-8")


def node(path, name):
    return next(each for each in ast.walk(ast.parse(source(path))) if getattr(each, "name", None) == name)


def members(path, name):
    body = node(path, name).body
    fields = {each.target.id for each in body if isinstance(each, ast.AnnAssign)}
    return fields | {each.name for each in body if isinstance(each, ast.FunctionDef)}


def parameters(path, name, method):
    function = next(each for each in node(path, name).body if getattr(each, "name", None) == method)
    return {each.arg for each in function.args.args + function.args.kwonlyargs}


@official
@pytest.mark.parametrize("preset", [name for name, preset in presets().items() if "strategy" not in preset])
def test_every_engine_argument_exists(preset):
    model = Model.model_validate(presets()[preset] | {"quantization": "fp8"})
    known = members("engine/arg_utils.py", "EngineArgs")
    for placement in (Placement("vllm"), Placement("vllm", tuple(range(model.gpus)), 0.5)):
        passed = vllm.arguments(model, Path("weights"), 1234, placement)
        assert passed.keys() <= known
    assert (passed["tensor_parallel_size"], passed["max_model_len"]) == (model.gpus, 1234)
    assert passed["hf_overrides"] == {"head_dtype": "float32"}
    assert passed["enable_prefix_caching"] is True
    assert SPEED_ARGS - known == {"cache_gb", "concurrency", "retries", "timeout"}


@official
def test_every_sampling_parameter_exists():
    engine, batch = Echo(), [SamplingRequest([1], 0, 5)]
    engine.read([[1]], PREFIXES, IDS)
    asyncio.run(engine.write_async(batch, 1.0, '"'))
    asyncio.run(engine.constrain_async(batch, engine.chat.answers('{"contribution": ', range(11)), 1.0))
    passed = {name for request in engine.requests for name in request.sampling}
    assert {"logprob_token_ids", "stop", "structured_outputs"} <= passed
    assert passed | {"detokenize", "output_kind"} <= members("sampling_params.py", "SamplingParams")
    assert passed <= members("entrypoints/openai/completion/protocol.py", "CompletionRequest")
    assert "regex" in members("sampling_params.py", "StructuredOutputsParams")


@official
def test_every_value_and_attribute_that_we_rely_on_exists():
    adding = parameters("v1/engine/llm_engine.py", "LLMEngine", "add_request")
    assert {"request_id", "prompt", "params", "lora_request"} <= adding
    assert "step" in members("v1/engine/llm_engine.py", "LLMEngine")
    assert "self.llm_engine = " in source("entrypoints/llm.py")
    assert '"tokens_input"' in source("inputs/__init__.py")
    assert "cache_salt" in {each.arg for each in node("inputs/engine.py", "tokens_input").args.kwonlyargs}
    assert "cache_salt" in members("entrypoints/openai/completion/protocol.py", "CompletionRequest")
    assert "FINAL_ONLY" in source("sampling_params.py")
    assert '"prefetch"' in source("config/load.py")
    lora = {"enable_lora", "max_lora_rank", "max_loras", "max_cpu_loras"}
    assert lora <= members("engine/arg_utils.py", "EngineArgs")
    assert f"Literal[1, {', '.join(map(str, vllm._LORA_RANKS))}]" in source("config/lora.py")
    assert "request.lora_request" in ast.unparse(node("v1/core/kv_cache_utils.py", "_gen_lora_extra_hash_keys"))
    assert {"reset_prefix_cache", "apply_model", "collective_rpc"} <= members("entrypoints/llm.py", "LLM")
    assert "self.vllm_config = " in source("v1/engine/llm_engine.py")
    assert {"head_dtype", "dtype", "quantization"} <= members("config/model.py", "ModelConfig")
    assert {"kv_cache_size_tokens", "num_gpu_blocks", "block_size"} <= members("config/cache.py", "CacheConfig")
    assert "world_size" in members("config/parallel.py", "ParallelConfig")
    assert {"is_cpu", "get_device_name"} <= members("platforms/interface.py", "Platform")
    assert {"text", "token_ids", "logprobs", "finish_reason", "stop_reason"} <= members(
        "outputs.py", "CompletionOutput"
    )
    assert {"prompt_token_ids", "num_cached_tokens"} <= parameters("outputs.py", "RequestOutput", "__init__")
    assert '"outlines"' in source("config/structured_outputs.py")
    assert '"raw_logprobs"' in source("config/model.py")
    assert 'getattr(config, "head_dtype"' in source("config/model.py")
    ours = [name for name in vllm.ENVIRONMENT | vllm.CPU_ENVIRONMENT if name.startswith("VLLM")]
    assert [name for name in ours if f'"{name}"' not in source("envs.py")] == []


@official
def test_the_private_fields_by_which_steering_finds_a_requests_rows_exist():
    runner = "v1/worker/gpu/model_runner.py"
    assert "input_batch = self.prepare_inputs(" in ast.unparse(node(runner, "execute_model"))
    assert ast.unparse(node(runner, "prepare_inputs").returns) == "InputBatch"
    assert {"req_ids", "query_start_loc_np"} <= members("v1/worker/gpu/input_batch.py", "InputBatch")
    assert 'f"{request.external_req_id}-{random_uuid():.8}"' in source("v1/engine/input_processor.py")
    assert "get_model" in members("v1/worker/gpu_worker.py", "Worker")
    assert "get_total_num_hidden_layers" in members("config/model.py", "ModelConfig")
    assert "args" in parameters("entrypoints/llm.py", "LLM", "collective_rpc")
    assert "request.cache_salt" in source("v1/core/kv_cache_utils.py")


@official
def test_the_pin_admits_the_release_that_is_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (pin,) = project["optional-dependencies"]["vllm"]
    assert max(WHEELS or [importlib.metadata.version("vllm")]) in Requirement(pin).specifier


@official
@pytest.mark.parametrize(
    ("argument", "path", "kind"),
    [
        ("config_format", "transformers_utils/config.py", "ConfigFormat"),
        ("tokenizer_mode", "config/model.py", "TokenizerMode"),
        ("load_format", "model_executor/model_loader/__init__.py", "LoadFormats"),
    ],
)
def test_vllm_is_held_to_transformers_format(argument, path, kind):
    passed = vllm.arguments(Model(id="org/model", display_name="Model"), Path("weights"), 100, Placement("vllm"))
    assert f"--{argument.replace('_', '-')}=hf" in flags(passed)
    assert '"hf"' in re.search(rf"{kind} = Literal\[(.*?)\]", source(path), re.DOTALL)[1]


@official
def test_the_contexts_at_which_vllm_changes_a_model_are_those_that_we_know():
    long_rope = source("model_executor/layers/rotary_embedding/phi3_long_rope_scaled_rope.py")
    assert "use_long_rope = max_model_len > original_max_position_embeddings" in long_rope
    assert f"max_model_len > {running._LLAMA4_THRESHOLD}" in source("model_executor/models/llama4.py")


def test_requirements_txt_is_the_project_with_its_vllm_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = re.findall(r"^[^#\n].*", (ROOT / "requirements.txt").read_text(encoding="utf-8"), re.MULTILINE)
    needed = project["dependencies"] + project["optional-dependencies"]["vllm"]
    assert sorted(lines) == sorted(each.partition(";")[0] for each in needed)
