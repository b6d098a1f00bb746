"""SLURM jobs, and the servers that they start."""
