"""The engine that runs a Transformers model in this process."""
