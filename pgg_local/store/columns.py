"""The columns of `decisions.parquet`."""

from collections.abc import Sequence

import pyarrow as pa

from pgg_local.config.identity import model_identity
from pgg_local.config.schema import Config

_RUN = [
    ("run", pa.string()),
    ("study", pa.string()),
    ("lineup", pa.string()),
    ("temperature", pa.float64()),
    ("multiplier", pa.float64()),
    ("endowment", pa.int64()),
    ("rounds", pa.int64()),
    ("players", pa.int64()),
    ("seed", pa.int64()),
    ("decoding", pa.string()),
]
DECISIONS = pa.schema(
    [
        *_RUN,
        ("condition", pa.string()),
        ("label", pa.string()),
        ("pairing", pa.string()),
        ("wording", pa.string()),
        ("game", pa.int64()),
        ("round", pa.int64()),
        ("seat", pa.int64()),
        ("model", pa.string()),
        ("disposition", pa.string()),
        ("contribution", pa.int64()),
        ("pool", pa.int64()),
        ("gain", pa.float64()),
        ("total", pa.float64()),
        ("probabilities", pa.list_(pa.float64())),
        ("legal_mass", pa.float64()),
        ("reasoning", pa.string()),
        ("truncated", pa.bool_()),
        ("failed", pa.bool_()),
    ]
)

RUN_COLUMNS = [name for name, _ in _RUN]
GAME_COLUMNS = ["condition", "pairing", "wording", "game"]
# What picks out one decision within a run folder. An import holds several studies and lineups.
DECISION_KEY = ["study", "lineup", *GAME_COLUMNS, "round", "seat"]


def seat_models(config: Config) -> list[str]:
    """The `model` column, by seat. Two versions of one model get two names, or their seats would be averaged."""
    first, others = config.model.name, config.opponent.name
    if first == others and model_identity(config.model) != model_identity(config.opponent):
        others += " (opponent)"
    return [first, *[others] * (config.game.players - 1)]


def lineup(models: Sequence[str]) -> str:
    """The `lineup` column, from the model in each seat."""
    return ", ".join(models)
