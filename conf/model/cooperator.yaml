# Gives everything.
id: cooperator
strategy: cooperator
display_name: Cooperator
hardware: none (scripted)
gpus: 0
memory_gb: 2
