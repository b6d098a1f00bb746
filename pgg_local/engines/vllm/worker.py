"""The process that holds one `vllm.LLM`, and answers its parent's pickled calls on the standard streams."""

import os
import pickle
import signal
import sys
import threading
import time
from typing import Any


class Worker:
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


def _follow(parent: int) -> None:
    """End with the parent, even if it was killed, so that no GPU stays taken."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vLLM logs to stdout.
    # SLURM may warn every process of a job. The parent decides what follows.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    worker = Worker()
    while True:
        try:
            method, values = pickle.load(sys.stdin.buffer)
        except EOFError:
            os.killpg(0, signal.SIGKILL)
        try:
            reply = None, getattr(worker, method)(*values)
        except Exception as error:
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", None  # type: ignore[assignment]
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
