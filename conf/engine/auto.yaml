# @package _global_
# vLLM where it is installed and has a GPU, else Transformers. Decided where the games are played.
engine: auto
