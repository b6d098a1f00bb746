"""The design of a study, its prompts and players, and the loop that plays its games."""
