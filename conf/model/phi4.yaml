id: microsoft/phi-4
display_name: Phi-4
hardware: one GPU with 40 GB
needs_gpu: true
memory_gb: 64
