id: HuggingFaceTB/SmolLM2-1.7B-Instruct
display_name: SmolLM2 1.7B
hardware: a CPU with 16 GB, or any GPU
memory_gb: 16
