"""Ask a language model to score answers or to write. Knows nothing of the game."""
