id: Qwen/Qwen2.5-7B-Instruct
display_name: Qwen2.5 7B
hardware: one GPU with 24 GB
needs_gpu: true
memory_gb: 48
