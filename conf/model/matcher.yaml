# Gives half, then the others' last mean.
id: matcher
strategy: matcher
display_name: Matcher
hardware: none (scripted)
gpus: 0
memory_gb: 2
