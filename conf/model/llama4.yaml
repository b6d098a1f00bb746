# The paper's Llama. The checkpoint is already FP8, which vLLM reads from its config.
id: meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8
display_name: Llama 4 Maverick
gated: true
hardware: 8 x H100 80 GB
needs_gpu: true
gpus: 8
memory_gb: 480
time: "04:00:00"
# Untried: model.engine_args.hf_overrides.text_config.attention_chunk_size=null should allow full CUDA graphs, for games
# of up to 8,192 tokens.
engine_args:
  language_model_only: true
