# @package _global_
# The embedded engine, for a CPU or one GPU.
engine: transformers
