"""The decisions as one flat table, with the identifiers that a mixed model needs."""

import numpy as np
import pandas as pd

from pgg_local.analysis.distributions import expected
from pgg_local.analysis.games import GAME

_OF_THE_ANALYSIS = ["contrasts", "smallest_effect", "estimator"]


def _numbered(frame: pd.DataFrame, keys: list[str]) -> pd.Series:
    return frame.groupby(keys, dropna=False, sort=False).ngroup() + 1


def flat_table(decisions: pd.DataFrame) -> pd.DataFrame:
    """A row for each decision, with no lists in it. `game` restarts in every cell, and the ids never repeat.

    Games share a `pair_id` where they share their random numbers: across conditions, and across runs of one seed.
    """
    frame = decisions.reset_index(drop=True)
    game = _numbered(frame, GAME)
    draws = frame[["seed", "pairing", "wording", "game"]].assign(alone=game.where(frame["decoding"] != "exact", 0))
    player = _numbered(frame.assign(game_id=game), ["game_id", "seat"])
    ids = {"game_id": game, "pair_id": _numbered(draws, list(draws.columns)), "player_id": player}
    others = (frame["pool"] - frame["contribution"]) / (frame["players"] - 1)
    in_order = frame["round"].sort_values(kind="stable").index
    stored = frame["probabilities"].notna().to_numpy()
    chances = np.full((len(frame), max(int(frame["endowment"].max()), 10) + 1 if len(frame) else 11), np.nan)
    for endowment, rows in frame[stored].groupby("endowment"):
        chances[rows.index, : int(str(endowment)) + 1] = np.stack(rows["probabilities"].tolist())
    added = {
        "others_last": others[in_order].groupby(player[in_order]).shift(),
        "expected": np.where(stored, expected(frame), np.nan),
        **{f"p_{value}": column for value, column in enumerate(chances.T)},
    }
    kept = frame.drop(columns=["probabilities", *_OF_THE_ANALYSIS])
    return pd.concat([pd.DataFrame(ids), kept, pd.DataFrame(added, frame.index)], axis=1)
