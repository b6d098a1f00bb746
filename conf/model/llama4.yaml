# The paper's Llama. The checkpoint is already FP8, which vLLM reads from its config.
id: meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8
display_name: Llama 4 Maverick
gated: true
hardware: 8 x H100 80 GB
needs_gpu: true
gpus: 8
memory_gb: 480
time: "04:00:00"
engine_args:
  language_model_only: true
