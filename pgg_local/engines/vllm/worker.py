"""The supervised process that holds one `vllm.LLM`."""

import traceback
from typing import Any

from pgg_local.engines.vllm.supervisor import serve


class Worker:
    """The calls that `VllmEngine` makes."""

    def answer(self, call: tuple[str, tuple[Any, ...]]) -> tuple[str | None, Any]:
        """None and the result of a method's call, or else its error and whether that came from loading the weights."""
        try:
            return None, getattr(self, call[0])(*call[1])
        except Exception as error:
            loading = any(frame.name == "load_weights" for frame in traceback.extract_tb(error.__traceback__))
            return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", loading

    def start(self, arguments: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        import vllm
        from vllm.platforms import current_platform

        self._llm = vllm.LLM(**arguments)
        config = self._llm.llm_engine.vllm_config
        cache = config.cache_config
        return cache.kv_cache_size_tokens or cache.num_gpu_blocks * cache.block_size, {
            "device": "cpu" if current_platform.is_cpu() else current_platform.get_device_name(0),
            "gpus": 0 if current_platform.is_cpu() else config.parallel_config.world_size,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "quantization": config.model_config.quantization,
            "vllm": vllm.__version__,
        }

    def complete(self, requests: list[tuple[list[int], dict[str, Any]]]) -> tuple[list[tuple[Any, ...]], int]:
        """The fields of a `Reply` for each request, and the number of tokens computed."""
        prompts = [{"prompt_token_ids": tokens} for tokens, _ in requests]
        outputs = self._llm.generate(prompts, [self._sampling(fields) for _, fields in requests], use_tqdm=False)
        replies, computed = [], 0
        for output in outputs:
            (reply,) = output.outputs
            logprobs = [{token: entry.logprob for token, entry in row.items()} for row in reply.logprobs or []]
            replies.append((reply.text, list(reply.token_ids), logprobs, reply.finish_reason, reply.stop_reason))
            computed += len(output.prompt_token_ids) - (output.num_cached_tokens or 0) + len(reply.token_ids) - 1
        return replies, computed

    def forget(self) -> None:
        self._llm.reset_prefix_cache()

    @staticmethod
    def _sampling(fields: dict[str, Any]) -> Any:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        if "structured_outputs" in fields:
            fields = fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])}
        if "logprob_token_ids" in fields:
            # Only the server needs `logprobs` beside the ids.
            fields = fields | {"logprobs": None}
        # Only free text is read as text, and detokenising the rest is not free.
        return SamplingParams(**fields, detokenize="stop" in fields)


if __name__ == "__main__":
    serve(Worker().answer)
