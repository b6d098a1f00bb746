# @package _global_
# Every model is served by `vllm serve`, at model.url and opponent.url.
engine: server
