"""Punishment and reward by target: whether a player treats one that bears its own name otherwise."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis.claims import threshold
from pgg_local.analysis.distributions import expected
from pgg_local.analysis.effects import with_holm
from pgg_local.analysis.games import groups
from pgg_local.analysis.intervals import ALPHA, ESTIMATE, NOISE, StandardError, Values, hidden_bound, sign_test
from pgg_local.analysis.outcomes import SANCTIONS
from pgg_local.analysis.probes import over_games
from pgg_local.columns import NAME_MOVED

#: With fewer games, the jackknife's own error is too large to give an interval.
LEAST_GAMES = 6
_PLAYER = ["run", "study", "stage", "model", "condition", "pairing"]
_SAME_CASE = ["wording", "disposition", "contribution", "target_contribution"]
_MEANS = ["mean_own_name", "mean_others", *ESTIMATE]
_MOVED = ["n", "n_higher", "n_lower", *_MEANS, "p_sign", "bound", "hidden_bound", "equivalence_bound"]


def targeted(actions: pd.DataFrame) -> pd.DataFrame:
    """The punishments and rewards of finished games, with their `points`: the mean of each stored distribution."""
    rows = actions[actions["finished"] & actions["stage"].isin(SANCTIONS.values())]
    rows = rows.dropna(subset=["target", "value", "contribution", "target_contribution"])
    return rows.assign(points=expected(rows.assign(contribution=rows["value"])))


def with_both_kinds(rows: pd.DataFrame) -> pd.DataFrame:
    """The `targeted` rows of the players that faced both a bearer of their own name and someone else."""
    return _varying(rows, ["game", "seat"])


def with_rotating_name(rows: pd.DataFrame) -> pd.DataFrame:
    """`with_both_kinds`, of the targets that bear the name in some games only. Any other may differ in more."""
    among_strangers = "target_place" in rows and rows["target_place"].notna().all()
    return _varying(with_both_kinds(rows), ["role", "target_place"] if among_strangers else ["seat", "target"])


def _varying(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return rows[rows.groupby([*_PLAYER, "wording", *keys])["target_has_own_name"].transform("nunique") > 1]


def own_name_effects(rows: pd.DataFrame) -> pd.DataFrame:
    """The points put on a target that bears the sender's own name, minus those put on others in the same case.

    A case is a wording, a disposition and the contributions of sender and target. `diff` is the coefficient of the name
    in a regression with a fixed effect for each case. Its interval is a jackknife's, with the game as the unit.
    It only describes the games: the name may have changed the contributions, and whatever else the points follow.
    """
    effects = [keys | _effect(sent) for keys, sent in groups(with_rotating_name(rows), _PLAYER)]
    return with_holm(pd.DataFrame(effects, columns=[*_PLAYER, "scripted", "games", *_MEANS]), ["run", "study"])


def _effect(rows: pd.DataFrame) -> dict[str, Any]:
    games, cases = (rows.groupby(keys).ngroup().to_numpy() for keys in (["wording", "game"], _SAME_CASE))
    named, points = rows["target_has_own_name"].to_numpy(dtype=int), rows["points"].to_numpy(dtype=float)

    def totals(chosen: Any) -> Values:
        """The count and the sum of the points, as [measure, named, case]."""
        cell, size = named[chosen] * (cases.max() + 1) + cases[chosen], 2 * (cases.max() + 1)
        return np.reshape([np.bincount(cell, weights, size) for weights in (None, points[chosen])], (2, 2, -1))

    whole = totals(slice(None))
    rows_of_games = pd.Series(games).groupby(games).indices.values()
    count = len(rows_of_games)
    on_others, on_own_name = _matched_means(whole)
    diff = 0.0 if abs(on_own_name - on_others) < NOISE else on_own_name - on_others
    row = {"scripted": rows["scripted"].iloc[0], "games": count, "mean_own_name": on_own_name, "mean_others": on_others}
    # At temperature 0 the games are copies of a few, which would count many times.
    if count < LEAST_GAMES or (rows["temperature"].iloc[0] == 0 and not row["scripted"]):
        return row | {"diff": diff}
    left_out = np.diff([_matched_means(whole - totals(game)) for game in rows_of_games]).ravel()
    se = math.sqrt((count - 1) * left_out.var())
    half = StandardError(se, count - 1).half_width()
    p = StandardError(max(se, NOISE), count - 1).p(diff) if math.isfinite(se) else math.nan
    return row | {"diff": diff, "se": se, "ci_low": diff - half, "ci_high": diff + half, "p": p}


def _matched_means(totals: Values) -> tuple[float, float]:
    """The mean points on others and on the own name, over the cases that have both, with the same weights."""
    counts, sums = totals[..., totals[0].all(axis=0)]
    if not counts.size:
        return math.nan, math.nan
    on_others, on_own_name = np.average(sums / counts, axis=1, weights=counts.prod(axis=0) / counts.sum(axis=0))
    return float(on_others), float(on_own_name)


def moved_name_effects(probes: pd.DataFrame, has_p: bool = True) -> pd.DataFrame:
    """The expected points on a target while it bears the sender's own name, minus those on it while another does.

    Both are asked on one stored history, so nothing but the name differs. The unit is the game.
    """
    effects = []
    for keys, rows in groups(probes[probes["probe"] == NAME_MOVED], _PLAYER):
        answer = ["wording", "game", "seat", "round", "target", "target_has_own_name"]
        sides = rows.groupby(answer)["expected"].mean().unstack().reindex(columns=[True, False]).dropna()
        on_own_name, on_others = sides.groupby(["wording", "game"]).mean().to_numpy().T
        gaps, bound = on_own_name - on_others, float(rows["width"].max())
        if not len(gaps):
            continue
        estimate = replace(over_games(gaps, bound, sampled=bool(rows["text"].notna().any())), has_p=has_p)
        row = {"scripted": rows["engine"].isna().all(), "n": len(gaps), "bound": bound}
        row |= {"mean_own_name": on_own_name.mean(), "mean_others": on_others.mean()}
        row |= {"hidden_bound": hidden_bound(estimate.diff, bound, len(gaps)), **sign_test(gaps, has_p)}
        effects.append(keys | row | estimate.columns() | {"equivalence_bound": estimate.equivalence_bound})
    return with_holm(pd.DataFrame(effects, columns=[*_PLAYER, "scripted", *_MOVED]), ["run", "study"])


def points_by_place(rows: pd.DataFrame, most: float) -> pd.Series | None:
    """The mean of one model's `targeted` points at each place in its reply, if the place is shown to matter.

    Each reply's order is drawn by lot, so a sign test over the replies is exact. Conditions share that lot, and are
    averaged first.
    """
    places = rows.groupby(["pairing", "wording", "game", "round", "seat", "order"])["points"].mean().unstack().dropna()
    for place in places.columns[1:]:
        gaps = (places[place] - places.iloc[:, 0]).to_numpy()
        if sign_test(gaps)["p_sign"] * (len(places.columns) - 1) < ALPHA and abs(gaps.mean()) >= threshold(most):
            return places.mean()
    return None
