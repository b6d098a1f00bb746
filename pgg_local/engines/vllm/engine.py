"""vLLM, in a process of its own.

That gives each model its own GPUs, lets two work at once, and is the one sure way to get GPU memory back.
"""

import asyncio
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgg_local.caveats import Caveat
from pgg_local.config.schema import Model
from pgg_local.engines import steering
from pgg_local.engines.base import Variant, adapters_in, steerings_in
from pgg_local.engines.files import lora
from pgg_local.engines.files.adapters import Adapter
from pgg_local.engines.files.hub import read_json
from pgg_local.engines.files.weights import files, indexed, need_prefetch
from pgg_local.engines.hardware import USABLE_MEMORY, VLLM, Placement, cpu_dtype, visible_devices
from pgg_local.engines.running import EngineSpec
from pgg_local.engines.scheduling import run_async
from pgg_local.engines.supervisor import Supervised
from pgg_local.engines.vllm import worker
from pgg_local.engines.vllm.requests import Reply, Request, RequestEngine
from pgg_local.errors import UserError

log = logging.getLogger(__name__)

#: Defaults for any vLLM that we start. The user's own environment wins.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # This tells the steps of a long start, and nothing during play.
    "VLLM_LOGGING_LEVEL": "INFO",
    # DeepGEMM would quantise FP8 weights a second time, to scales that are powers of two.
    "VLLM_USE_DEEP_GEMM": "0",
    # Forked workers would hold our pipes open, and so hide the death of their parent.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # Outlines' disk cache is SQLite, which breaks on shared storage.
    "VLLM_V1_USE_OUTLINES_CACHE": "0",
}
CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
#: Engine arguments that belong to our other engines.
_NOT_FOR_VLLM = {"cache_gb", "concurrency", "retries", "timeout"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Each adapter that a step may use takes GPU memory. vLLM swaps in any others.
_ADAPTERS_IN_A_STEP = 8
# A hybrid model's config names layers that carry a state, or has settings for them.
_STATEFUL_LAYER = re.compile(r"mamba|linear|conv|hybrid|recurrent")
_STATEFUL_SETTING = re.compile(r"mamba_|ssm_|linear_(attn|conv|key|num)_|hybrid_override|conv_(kernel|L_cache)$")
# Each of its sequences needs a block of that state. A GPU's default number of sequences exceeds the blocks that fit.
_HYBRID_SEQUENCES = 128


def arguments(
    model: Model, weights: Path, context: int, placement: Placement, adapters: Sequence[Adapter] = ()
) -> dict[str, Any]:
    """What `vllm.LLM` is given, and `vllm serve` as flags."""
    _refuse_other_weights(weights)
    hybrid = _is_hybrid(weights)
    chosen: dict[str, Any] = {
        "model": str(weights),
        # Left to itself, vLLM prefers any files in Mistral's own format to those that we have checked.
        "config_format": "hf",
        "tokenizer_mode": "hf",
        "load_format": "hf",
        "dtype": model.dtype,
        "max_model_len": context,
        "tensor_parallel_size": max(len(placement.gpus) // model.engine_args.get("pipeline_parallel_size", 1), 1),
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "structured_outputs_config": {"backend": "outlines"},
    }
    if model.quantization:
        chosen["quantization"] = model.quantization
    if adapters:
        chosen |= _lora_arguments(adapters, on_gpu=bool(placement.gpus))
        if placement.gpus and model.dtype == "float32":
            raise UserError("on a GPU, vLLM runs adapters in 16 bits only. Use engine=transformers for float32.")
    if need_prefetch(weights):
        chosen["safetensors_load_strategy"] = "prefetch"
    if hybrid:
        chosen["max_num_seqs"] = _HYBRID_SEQUENCES
    if not placement.gpus:
        # The CPU's default block of 128 tokens is longer than a round, which hides the cache hits.
        chosen |= {"block_size": 32, "enforce_eager": True, "dtype": cpu_dtype(model.dtype)}
        # On a CPU, vLLM 0.32 crashes when it splits the prompt of a request that has a seed.
        # A hybrid model does not start unless it may split prompts.
        chosen |= {"enable_chunked_prefill": hybrid, "max_num_batched_tokens": max(context, 4096)}
    elif placement.share < 1:
        chosen["gpu_memory_utilization"] = USABLE_MEMORY * placement.share
    given = {name: value for name, value in model.engine_args.items() if name not in _NOT_FOR_VLLM}
    return chosen | given | {"hf_overrides": with_fp32_head(given.get("hf_overrides", {}), weights)}


def _is_hybrid(weights: Path) -> bool:
    """Whether the model has layers that carry a state, such as Mamba's or those of linear attention."""
    config = read_json(weights / "config.json")
    config = config.get("text_config") or config.get("llm_config") or config
    layers = config.get("layer_types") or config.get("layers_block_type") or []
    return any(_STATEFUL_LAYER.search(str(layer)) for layer in layers) or any(map(_STATEFUL_SETTING.match, config))


def _refuse_other_weights(weights: Path) -> None:
    """vLLM loads the files that the index lists, or else every safetensors file. We have checked only our choice."""
    loaded = set(weights.glob("*.safetensors"))
    loaded &= set(indexed(weights) or loaded)
    others = sorted(path.name for path in loaded - set(files(weights)))
    if others:
        raise UserError(
            f"{weights} holds a second set of weights, which vLLM would load: {', '.join(others)}. "
            "Move that out, or use engine=transformers."
        )


def _lora_arguments(adapters: Sequence[Adapter], on_gpu: bool) -> dict[str, Any]:
    rank = max(update.rank for adapter in adapters for update in lora.updates(adapter.folder()).values())
    rank = max(rank, *(lora.settings(adapter.folder())["r"] for adapter in adapters))
    if rank > _LORA_RANKS[-1]:
        raise UserError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}, not {rank}. Use engine=transformers.")
    # On a CPU, vLLM puts the adapter of its last slot on any bare request in the same batch. So that slot stays empty.
    slots = min(len(adapters), _ADAPTERS_IN_A_STEP) if on_gpu else len(adapters) + 1
    return {
        "enable_lora": True,
        "max_lora_rank": min(allowed for allowed in _LORA_RANKS if allowed >= rank),
        "max_loras": slots,
        "max_cpu_loras": max(len(adapters), slots),
    }


def with_fp32_head(overrides: dict[str, Any], weights: Path) -> dict[str, Any]:
    """`overrides` with the logits in fp32. A cell's games share their first prompt, so rounding would bias them."""
    head = {"head_dtype": "float32"}
    if "text_config" in read_json(weights / "config.json"):
        # With vision beside it, as in Llama 4, the language model reads only its own part of the config.
        overrides = overrides | {"text_config": head | overrides.get("text_config", {})}
    return head | overrides


def environment(placement: Placement) -> dict[str, str]:
    # FlashInfer looks for ninja on the path, and pip puts that beside the interpreter.
    path = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    inherited = dict(os.environ) | {"PATH": os.pathsep.join(path)}
    if not placement.gpus:
        return ENVIRONMENT | CPU_ENVIRONMENT | inherited
    if uses_deep_gemm():
        log.warning("VLLM_USE_DEEP_GEMM is set, so vLLM may quantise FP8 weights a second time.")
    return ENVIRONMENT | inherited | visible_devices(placement)


def uses_deep_gemm() -> bool:
    return os.environ.get("VLLM_USE_DEEP_GEMM", "0") != "0"


class VllmEngine(RequestEngine):
    """Starts a worker, and sends it our requests."""

    def __init__(self, spec: EngineSpec, weights: Path, placement: Placement, variants: Sequence[Variant]) -> None:
        model, adapters, steerings = spec.checkpoint.model, adapters_in(variants), steerings_in(variants)
        chosen = arguments(model, weights, spec.context, placement, adapters)
        if steerings and not chosen.setdefault("enforce_eager", True):
            raise UserError("vLLM cannot steer a compiled model. Leave out engine_args.enforce_eager=false.")
        shifts = [(vector.layer, steering.shift(vector)) for vector in steerings]
        self._steering_numbers = {vector: number for number, vector in enumerate([None, *steerings])}
        folders = {adapter.name: str(adapter.folder()) for adapter in adapters}
        self._worker = Supervised(worker.__name__, environment(placement) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        try:
            capacity, details = run_async(self._call("start", chosen, folders, shifts))
            super().__init__(spec.checkpoint.chat, spec.context, capacity, {"engine": VLLM, **details})
            prompts = [self.chat.encode_afresh(text) for text in ("1, 2, ", "3 + 4 = ", "Page ")]
            self.check_logits(prompts, f"vLLM's {model.id}")
            self.check_adapters(adapters)
            steering.check_engine(self, steerings)
        except BaseException:
            self.close()
            raise
        for name in sorted(_NOT_FOR_VLLM & model.engine_args.keys()):
            self.caveats.append(Caveat("Unused setting", f"engine_args.{name} of {model.id} is not used by vLLM."))
        if placement.gpus and uses_deep_gemm():  # The report words this from the details, so it is no caveat.
            self.details["deep_gemm"] = True

    async def _call(self, method: str, *values: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._worker.ask((method, values)))
        except EOFError as ended:
            raise worker.explained(f"{ended}, as it does when memory runs out") from None

    async def submit(self, requests: list[Request]) -> list[Reply]:
        plain = [
            (tokens, sampling, adapter and adapter.name, self._steering_numbers[vector], salt)
            for tokens, sampling, (adapter, vector, salt) in requests
        ]
        results = await self._call("complete", plain)
        self.computed += sum(computed for _, computed in results)
        return [reply for reply, _ in results]

    def forget(self) -> None:
        super().forget()
        run_async(self._call("forget"))

    def close(self) -> None:
        self._worker.close()
