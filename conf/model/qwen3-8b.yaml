id: Qwen/Qwen3-8B
display_name: Qwen3 8B
hardware: one GPU with 24 GB
needs_gpu: true
memory_gb: 48
