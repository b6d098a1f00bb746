# Gives each amount with equal chance.
id: random
strategy: random
display_name: Random
hardware: none (scripted)
gpus: 0
memory_gb: 2
