"""The supervised process that holds one `vllm.LLM`. It takes requests between steps, and answers each as it ends."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty
from typing import Any

from pgg_local.engines.steering import Vector
from pgg_local.engines.supervisor import channel
from pgg_local.engines.vllm import steering
from pgg_local.engines.vllm.requests import Reply
from pgg_local.errors import RunError, UserError

# An idle engine waits this long for a further message, so that requests made together share a step.
_LINGER_SECONDS = 0.003
_MOST_LINGERS = 256
# Long enough for vLLM's advice, which ends its messages.
_ERROR_LENGTH = 800
#: A request's tokens and sampling parameters, its adapter's name, its steering's number or 0, and its salt.
PlainRequest = tuple[list[int], dict[str, Any], str | None, int, str | None]


def explained(error: str, loading: bool = False) -> Exception:
    """The worker's failure, with what to do about it. `loading` is whether it came from the weights."""
    error = error.rstrip(".")
    if "utilization" in error:  # vLLM has said which way to change it: up for a cache that is too small.
        return RunError(f"vLLM failed: {error}. Give such settings under model.engine_args, or raise model.gpus")
    if "memory" in error.lower():
        advice = "Lower model.engine_args.gpu_memory_utilization or max_num_seqs, or raise model.gpus"
        return RunError(f"vLLM failed: {error}. {advice}")
    if loading:
        return UserError(f"vLLM cannot load these weights: {error}. Check them against config.json.")
    return RunError(f"vLLM failed: {error}")


def _keep_head_in_fp32(model: Any) -> None:
    """Give a model an output layer that is already in fp32. On a CPU, vLLM would convert its weights at every step."""
    import torch

    head, asked = getattr(model, "lm_head", None), getattr(getattr(model, "logits_processor", None), "head_dtype", None)
    if head is not None and asked == torch.float32 and head.weight.dtype in (torch.bfloat16, torch.float16):
        model.lm_head = copy.copy(head)  # The layer may also be the input's embedding, which must stay as it is.
        model.lm_head._parameters = head._parameters | {"weight": torch.nn.Parameter(head.weight.float(), False)}


def _allow_seeds_in_split_prompts(worker: Any) -> None:
    """Keep vLLM 0.32 from crashing on a CPU when it splits the prompt of a request that has a seed.

    It samples after each part, discards the token, and rewinds the request's generator, which only a GPU's can do.
    So we hide the generators of unfinished prompts while it samples. Later releases have another model runner.
    """
    runner = worker.model_runner
    if not hasattr(runner, "discard_request_mask"):
        return
    sample_tokens = runner.sample_tokens

    def sample_with_generators_hidden(*arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators
        hidden = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        try:
            return sample_tokens(*arguments, **options)
        finally:
            generators.update(hidden)

    runner.sample_tokens = sample_with_generators_hidden


class Worker:
    """Answers the questions of `VllmEngine`. Each names a method, which sends a result under the same number."""

    def __init__(self) -> None:
        self._questions, self._send = channel()
        #: For each unfinished call to `complete`: its number of requests, and the results so far by position.
        self._open: dict[int, tuple[int, dict[int, tuple[Reply, int]]]] = {}

    def run(self) -> None:
        """Work until the questions end, or something fails."""
        try:
            while True:
                for question in self._arrived():
                    if question is None:
                        return
                    number, (method, values) = question
                    getattr(self, method)(number, *values)
                if self._open:
                    self._step()
        except Exception as error:
            loading = any(frame.name == "load_weights" for frame in traceback.extract_tb(error.__traceback__))
            self._send(explained(f"{type(error).__name__}: {' '.join(str(error).split())[:_ERROR_LENGTH]}", loading))

    def _arrived(self) -> Iterator[tuple[int, Any] | None]:
        if not self._open:
            yield self._questions.get()
            with suppress(Empty):
                for _ in range(_MOST_LINGERS):
                    yield self._questions.get(timeout=_LINGER_SECONDS)
        for _ in range(self._questions.qsize()):
            yield self._questions.get()

    def start(
        self, number: int, arguments: dict[str, Any], adapters: dict[str, str], shifts: list[tuple[int, Vector]]
    ) -> None:
        """Load the model. `adapters` has the folder of each by name, and `shifts` each steering's block and vector."""
        import vllm
        from vllm.lora.request import LoRARequest
        from vllm.platforms import current_platform

        self._llm = vllm.LLM(**arguments)
        self._engine = self._llm.llm_engine
        self._adapters = {name: LoRARequest(name, at, path) for at, (name, path) in enumerate(adapters.items(), 1)}
        config = self._engine.vllm_config
        cache = config.cache_config
        on_one_cpu = current_platform.is_cpu() and config.parallel_config.world_size == 1
        if on_one_cpu and not adapters:
            self._llm.apply_model(_keep_head_in_fp32)
        if on_one_cpu and config.scheduler_config.enable_chunked_prefill:
            self._llm.collective_rpc(_allow_seeds_in_split_prompts)
        if shifts:
            self._llm.collective_rpc(steering.install, args=(shifts,))
        details = {
            "device": "cpu" if current_platform.is_cpu() else current_platform.get_device_name(0),
            "gpus": 0 if current_platform.is_cpu() else config.parallel_config.world_size,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "quantization": config.model_config.quantization,
            "context": config.model_config.max_model_len,
            "vllm": vllm.__version__,
        }
        capacity = cache.kv_cache_size_tokens or cache.num_gpu_blocks * cache.block_size
        self._send({number: (capacity, details)})

    def complete(self, number: int, requests: list[PlainRequest]) -> None:
        """Its result has each request's reply, with the number of tokens that were computed for it."""
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        self._open[number] = len(requests), {}
        for position, (tokens, fields, adapter, steered, salt) in enumerate(requests):
            if "structured_outputs" in fields:
                fields = fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])}
            # Only the server needs `logprobs` beside the ids. vLLM needs text only to look for a stop.
            fields = fields | {"logprobs": None, "detokenize": "stop" in fields}
            sampling = SamplingParams(**fields, output_kind=RequestOutputKind.FINAL_ONLY)
            # vLLM knows nothing of steering. Without a salt it would share cached keys between steerings.
            prompt = tokens_input(tokens, cache_salt=f"steering-{steered}-{salt}" if steered else salt)
            name, lora = steering.request_id(number, position, steered), self._adapters[adapter] if adapter else None
            self._engine.add_request(name, prompt, sampling, lora_request=lora)

    def forget(self, number: int) -> None:
        self._send({number: self._llm.reset_prefix_cache()})

    def _step(self) -> None:
        finished = {}
        for output in (output for output in self._engine.step() if output.finished):
            number, position, _ = steering.parse_id(output.request_id)
            (written,) = output.outputs
            logprobs = [{token: entry.logprob for token, entry in row.items()} for row in written.logprobs or []]
            reply = Reply(list(written.token_ids), logprobs, written.finish_reason, written.stop_reason)
            computed = len(output.prompt_token_ids) - (output.num_cached_tokens or 0) + len(reply.tokens) - 1
            count, results = self._open[number]
            results[position] = reply, computed
            if len(results) == count:
                del self._open[number]
                finished[number] = [results[index] for index in range(count)]
        if finished:
            self._send(finished)


if __name__ == "__main__":
    Worker().run()
