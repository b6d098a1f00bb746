"""Descriptions of play for the figures: means with bands, and the distribution of answers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import stdtrit

from pgg_local.analysis.intervals import ALPHA, Values
from pgg_local.columns import GAME_COLUMNS

ROLE = ["model", "pairing", "disposition"]
LEAST_GAMES = 5  # With fewer, a band is wider than the scale and hides the lines.


def means(frame: pd.DataFrame, value: str, by: Sequence[str] = ()) -> pd.DataFrame:
    """The `mean` of `value` over games, with the `half` width of its 95% t interval, per role, condition and `by`.

    Seats with one model and disposition are averaged first, since the seats of a game are not independent.
    With "seat" in `by` they stay apart.
    """
    cell = [*ROLE, "condition", *by]
    games = frame.groupby(list(dict.fromkeys([*cell, *GAME_COLUMNS])), observed=True)[value].mean()
    table = games.groupby(cell, observed=True).agg(["mean", "sem", "size"]).reset_index()
    table["half"] = stdtrit(table["size"] - 1, 1 - ALPHA / 2) * table["sem"].where(table["size"] >= LEAST_GAMES)
    return table


def answers(decisions: pd.DataFrame, endowment: int, rounds: int) -> Values:
    """The chance of each contribution (rows) in each round (columns): the mean distribution, or else the frequency.

    A round that no game reached is NaN.
    """
    columns = decisions["round"].to_numpy(dtype=np.int64) - 1
    mass = np.zeros((rounds, endowment + 1))
    if decisions["probabilities"].notna().all():
        flat = pc.list_flatten(pa.array(decisions["probabilities"]))
        np.add.at(mass, columns, flat.to_numpy().reshape(-1, endowment + 1))
    else:
        np.add.at(mass, (columns, decisions["contribution"].to_numpy(dtype=np.int64)), 1)
    counts = np.bincount(columns, minlength=rounds)
    return np.asarray(mass.T / np.where(counts, counts, np.nan))
