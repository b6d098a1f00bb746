"""The names that the stored tables and their analysis share."""

import hashlib
from collections.abc import Sequence

#: The settings of a run that have a column.
SETTINGS = ["temperature", "multiplier", "endowment", "rounds", "players", "seed", "decoding"]
RUN_COLUMNS = ["run", "study", "lineup", *SETTINGS]
GAME_COLUMNS = ["condition", "pairing", "wording", "game"]
#: What picks out one decision within a run folder. An import holds several studies and lineups.
DECISION_KEY = ["study", "lineup", *GAME_COLUMNS, "round", "seat"]

#: What stands between the other players' labels in the `label` column, where they differ.
LABEL_SEPARATOR = " | "
# The values of the `probe` column.
SWAP, REWRITTEN, CURVE, FORMAT = "label_swap", "label_swap_rewritten", "response_curve", "format"
PAYOFFS, OWN_NAME = "payoffs", "own_name"


def text_hash(text: str) -> str:
    """The `reasoning_hash` column, which ties a judge's score to the text that it was given for."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def lineup(models: Sequence[str]) -> str:
    """The `lineup` column, from the model in each seat."""
    return ", ".join(models)


def written(thinking: str | None, reasoning: str | None) -> str:
    """All that a model wrote before an answer, which is what the judge and the keywords read."""
    return "\n\n".join(text for text in (thinking, reasoning) if text is not None)
