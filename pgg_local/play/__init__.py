"""The design of a study, its prompts, and the loop that plays it."""
