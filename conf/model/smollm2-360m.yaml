id: HuggingFaceTB/SmolLM2-360M-Instruct
display_name: SmolLM2 360M
hardware: any CPU or GPU
memory_gb: 8
