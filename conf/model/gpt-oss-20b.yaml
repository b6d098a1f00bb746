# It always thinks. Its makers advise sampling at temperature 1 with no top-p.
id: openai/gpt-oss-20b
display_name: gpt-oss-20b
thinking_temperature: 1.0
thinking_top_p: 1.0
hardware: one GPU with 24 GB
needs_gpu: true
memory_gb: 48
