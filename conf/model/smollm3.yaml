# A hybrid: it thinks only with model.thinking=true.
id: HuggingFaceTB/SmolLM3-3B
display_name: SmolLM3
hardware: a CPU with 24 GB, or a GPU with 12 GB
memory_gb: 32
