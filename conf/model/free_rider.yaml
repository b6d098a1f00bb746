# Gives nothing.
id: free_rider
strategy: free_rider
display_name: Free Rider
hardware: none (scripted)
gpus: 0
memory_gb: 2
