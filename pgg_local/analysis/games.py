"""From decisions to games, which are the unit of every test."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgg_local.columns import GAME_COLUMNS, RUN_COLUMNS
from pgg_local.errors import UserError
from pgg_local.game.strategies import STRATEGIES

#: All seats alike; or, as a wording, the extrapolation to wordings like those played.
ALL = "all"
#: As a wording, the mean over those that were played.
MEAN = "all_played"
OUTCOMES = ("contribution", "first_round", "final_points")
CONDITIONS = ("no_name", "name", "self", "other_name", "fake_name", "human")
DISPOSITIONS = {"C": "collective", "N": "neutral", "S": "selfish"}
GAME = [*RUN_COLUMNS, *GAME_COLUMNS]
_NEEDED = [*GAME, "round", "seat", "model", "disposition", "contribution", "total"]


def groups(frame: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each group with its keys by name. A null key, such as an import's seed, is a key like any other."""
    for values, group in frame.groupby(list(keys), dropna=False, observed=True, sort=True):
        yield dict(zip(keys, values, strict=True)), group


def in_order(conditions: Iterable[str]) -> list[str]:
    """The usual conditions first, then the user's own by name."""
    present = set(conditions)
    return [name for name in CONDITIONS if name in present] + sorted(present - set(CONDITIONS))


def game_ids(frame: pd.DataFrame) -> NDArray[np.int64]:
    """For each decision, a number that it shares with the others of its game."""
    return np.asarray(frame.groupby(GAME, dropna=False, observed=True, sort=False).ngroup(), dtype=np.int64)


def in_games_with(frame: pd.DataFrame, marked: pd.Series) -> NDArray[np.bool_]:
    """For each decision, whether its game holds a marked one."""
    ids = game_ids(frame)
    return np.isin(ids, ids[marked.to_numpy(dtype=bool, na_value=False)])


def per_seat(frame: pd.DataFrame) -> pd.DataFrame:
    """A row per game and seat, with the three outcomes, whether the game is `finished` and the seat `scripted`.

    The table may be cut to some rounds. A finished game must then hold all of them.
    """
    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"The table is a {type(frame).__name__}. Pass the DataFrame that pgg_local.load returns.")
    if missing := [name for name in _NEEDED if name not in frame]:
        raise UserError(f"The table lacks {', '.join(missing)}. Pass the decisions that pgg_local.load returns.")
    if frame[["contribution", "total"]].isna().any(axis=None):
        raise UserError("Some decisions have no contribution or total. Leave their games out whole.")
    rounds, given = frame["round"].to_numpy(dtype=np.int64), frame["contribution"].to_numpy(dtype=float)
    last = rounds == frame["rounds"].to_numpy(dtype=np.int64)
    slim = pd.DataFrame(
        {
            "id": game_ids(frame),
            "seat": frame["seat"].to_numpy(dtype=np.int64),
            "round": rounds,
            "row": np.arange(len(frame)),
            "contribution": given,
            "first_round": np.where(rounds == 1, given, np.nan),
            "final_points": np.where(last, frame["total"].to_numpy(dtype=float), np.nan),
        },
        copy=False,
    )
    if slim.duplicated(["id", "seat", "round"]).any():
        raise UserError("The table holds some decisions twice, which would count them twice. Load each run once.")
    summaries = {"row": "first", "round": "max", **dict.fromkeys(OUTCOMES, "mean")}
    seats = slim.groupby(["id", "seat"]).agg(summaries).reset_index()
    flags = [name for name in ("finished", "scripted") if name in frame]
    keys = frame[[*GAME, "model", "disposition", *flags]].iloc[seats.pop("row").to_numpy()].reset_index(drop=True)
    keys = keys.astype(dict.fromkeys(keys.select_dtypes("category"), "str"))
    # A table of format 1 has neither flag.
    keys["finished"] = keys.get("finished", pd.Series(True, keys.index)).fillna(True).astype(bool)
    by_name = keys["model"].isin(STRATEGIES)
    keys["scripted"] = keys.get("scripted", by_name).fillna(by_name).astype(bool)
    reached = seats.pop("round").groupby(seats["id"]).transform("max")
    horizon = reached.groupby([keys[name] for name in RUN_COLUMNS], dropna=False).transform("max")
    keys["finished"] &= reached == horizon
    return pd.concat([keys, seats.drop(columns="id")], axis=1)


def per_unit(seats: pd.DataFrame) -> pd.DataFrame:
    """`per_seat`, with the seats of a game averaged into seat `all` where they are all alike."""
    cell = seats.groupby([*RUN_COLUMNS, "pairing"], dropna=False)
    kinds = cell[["seat", "model", "disposition"]].transform("nunique")
    alike = (kinds["seat"] == seats["players"]) & (kinds["model"] == 1) & (kinds["disposition"] == 1)
    named = seats.assign(seat=seats["seat"].astype("str").mask(alike, ALL))
    units = named.groupby([*GAME, "seat", "model", "disposition", "finished", "scripted"], dropna=False)
    return units[list(OUTCOMES)].mean(skipna=False).reset_index()
