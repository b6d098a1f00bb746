"""Ask the models of a stored run questions that its games did not ask."""
