"""Score the stored reasoning with a language model."""
