"""What each command does, from a config or a run folder to a result. Nothing here parses arguments."""
