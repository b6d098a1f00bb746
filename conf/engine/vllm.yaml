# @package _global_
# The production engine: one vLLM process for each model.
engine: vllm
