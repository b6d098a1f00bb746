id: HuggingFaceTB/SmolLM2-135M-Instruct
display_name: SmolLM2
hardware: any CPU or GPU
memory_gb: 8
