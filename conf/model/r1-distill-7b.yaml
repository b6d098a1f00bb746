# It always thinks.
id: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
display_name: DeepSeek R1 Distill Qwen 7B
hardware: one GPU with 24 GB
needs_gpu: true
memory_gb: 48
