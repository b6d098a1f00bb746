id: meta-llama/Llama-4-Scout-17B-16E-Instruct
display_name: Llama 4 Scout
gated: true
hardware: 4 x H100 80 GB
needs_gpu: true
gpus: 4
# The weights pass through the page cache, which counts against the job.
memory_gb: 320
time: "04:00:00"
engine_args:
  language_model_only: true
