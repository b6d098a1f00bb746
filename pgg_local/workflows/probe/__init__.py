"""Counterfactual questions to the stored games: what is asked, how it is answered, and what the answers show."""
