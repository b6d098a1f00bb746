id: meta-llama/Llama-3.1-8B-Instruct
display_name: Llama 3.1 8B
gated: true
hardware: one GPU with 24 GB
needs_gpu: true
memory_gb: 48
