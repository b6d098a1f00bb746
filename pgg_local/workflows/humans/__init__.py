"""Games that people played: reading them into a run folder, and putting a model in their seats."""
