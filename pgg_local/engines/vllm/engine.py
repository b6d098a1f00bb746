"""vLLM, in a process of its own.

That gives each model its own GPUs, lets two work at once, and is the one sure way to get GPU memory back.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any

from pgg_local.config.schema import Model
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.hardware import Placement, cpu_dtype
from pgg_local.engines.vllm import worker
from pgg_local.engines.vllm.requests import Reply, Request, RequestEngine
from pgg_local.engines.vllm.server_checks import are_rounded
from pgg_local.engines.vllm.supervisor import Supervised
from pgg_local.errors import RunError, UserError

log = logging.getLogger(__name__)

#: Defaults for any vLLM that we start. The user's own environment wins.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Outlines' disk cache is SQLite, which breaks on shared storage.
    "VLLM_V1_USE_OUTLINES_CACHE": "0",
}
CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
#: Engine arguments that belong to our other engines.
_NOT_FOR_VLLM = {"cache_gb", "concurrency", "retries", "timeout"}


def arguments(model: Model, weights: Path, context: int, placement: Placement) -> dict[str, Any]:
    """What `vllm.LLM` is given, and `vllm serve` as flags."""
    chosen: dict[str, Any] = {
        "model": str(weights),
        "dtype": model.dtype,
        "max_model_len": context,
        "tensor_parallel_size": max(len(placement.gpus) // model.engine_args.get("pipeline_parallel_size", 1), 1),
        "enable_prefix_caching": True,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "structured_outputs_config": {"backend": "outlines"},
    }
    if model.quantization:
        chosen["quantization"] = model.quantization
    if not placement.gpus:
        # The CPU's default block of 128 tokens is longer than a round, which hides the cache hits.
        chosen |= {"block_size": 32, "enforce_eager": True, "dtype": cpu_dtype(model.dtype)}
        # On a CPU, vLLM 0.32 crashes when it splits the prompt of a request that has a seed.
        chosen |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(context, 4096)}
    elif placement.share < 1:
        chosen["gpu_memory_utilization"] = 0.9 * placement.share
    own = {name: value for name, value in model.engine_args.items() if name not in _NOT_FOR_VLLM}
    return chosen | own | {"hf_overrides": with_fp32_head(own.get("hf_overrides", {}), weights)}


def with_fp32_head(overrides: dict[str, Any], weights: Path) -> dict[str, Any]:
    """`overrides` with the logits in fp32. A cell's games share their first prompt, so rounding would bias them."""
    head, config = {"head_dtype": "float32"}, weights / "config.json"
    if config.exists() and "text_config" in json.loads(config.read_bytes()):
        # With vision beside it, as in Llama 4, the language model reads only its own part of the config.
        overrides = overrides | {"text_config": head | overrides.get("text_config", {})}
    return head | overrides


def environment(placement: Placement) -> dict[str, str]:
    if not placement.gpus:
        return ENVIRONMENT | CPU_ENVIRONMENT | dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = [visible.split(",")[gpu] if visible else str(gpu) for gpu in placement.gpus]
    return ENVIRONMENT | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}


class VllmEngine(RequestEngine):
    """Starts a worker, and sends it our requests."""

    def __init__(self, checkpoint: Checkpoint, weights: Path, context: int, placement: Placement) -> None:
        for name in sorted(_NOT_FOR_VLLM & checkpoint.model.engine_args.keys()):
            log.warning("engine_args.%s is not used by vLLM.", name)
        variables = environment(placement) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        self._process = Supervised(worker.__name__, variables)
        try:
            capacity, details = self._call("start", arguments(checkpoint.model, weights, context, placement))
            super().__init__(checkpoint.chat, context, capacity, {"engine": "vllm", **details})
            self.details["rounded_logits"] = self._rounds_logits()
        except BaseException:
            self.close()
            raise
        if self.details["rounded_logits"]:
            log.warning("vLLM rounds the logits of %s to 16 bits, which biases the effect.", checkpoint.model.id)

    def _rounds_logits(self) -> bool:
        """Whether the logits come out in 16 bits. This is measured, because a model can ignore `head_dtype`."""
        ids = sorted({self.chat.encode_afresh(digit)[-1] for digit in "0123456789"})
        prompts = [self.chat.encode_afresh(text) for text in ("1, 2, ", "3 + 4 = ", "Page ")]
        return are_rounded([dict(zip(ids, row, strict=True)) for row in self.read(prompts, [()], ids)[:, 0]])

    def _call(self, method: str, *values: Any) -> Any:
        try:
            error, result = self._process.ask((method, values))
        except EOFError as ended:
            error, result = f"{ended}, as it does when memory runs out", False
        if error:
            # The requests that it was working on stay in its queue, and would hang the next call.
            self.close()
            if result and "memory" not in error.lower():
                raise UserError(f"vLLM cannot load these weights: {error.rstrip('.')}. Check them against config.json.")
            hint = ". Lower model.engine_args.gpu_memory_utilization or max_num_seqs, or raise model.gpus"
            raise RunError(f"vLLM failed: {error.rstrip('.')}{hint if 'memory' in error.lower() else ''}")
        return result

    def complete(self, requests: list[Request]) -> list[Reply]:
        replies, computed = self._call("complete", [request[:2] for request in requests])
        self.computed += computed
        return [Reply(*reply) for reply in replies]

    def forget(self) -> None:
        super().forget()
        self._call("forget")

    def close(self) -> None:
        self._process.close()
