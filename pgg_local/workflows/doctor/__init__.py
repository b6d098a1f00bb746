"""Whether a machine can play a config, and how to mend it if not."""
