"""From decisions to games, which are the unit of every test."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from pgg_local.analysis import outcomes
from pgg_local.analysis.distributions import floats, opening_means
from pgg_local.analysis.intervals import ALPHA, Integers, Values
from pgg_local.analysis.outcomes import CONTRIBUTION, FINAL_POINTS, FIRST_ROUND
from pgg_local.columns import GAME_COLUMNS, RUN_COLUMNS, expected_column, split_labels, written
from pgg_local.config.game import PUBLIC_GOODS
from pgg_local.errors import UserError
from pgg_local.game.rules import Outcome
from pgg_local.game.strategies import STRATEGIES

#: All seats alike; or, as a wording, the extrapolation to wordings like those played.
ALL = "all"
#: As a wording, the mean over those that were played.
MEAN = "all_played"
CONDITIONS = ("no_name", "name", "self", "other_name", "fake_name", "human", "true_name")
DISPOSITIONS = {"C": "collective", "N": "neutral", "S": "selfish"}
GAME = [*RUN_COLUMNS, *GAME_COLUMNS]
ROLE = ["model", "pairing", "disposition"]
#: The fewest games that get a band. With fewer, it is wider than the scale and hides the lines.
LEAST_GAMES = 5
#: With fewer games than this, a contrast counts as a pilot.
PILOT = 20
# What a table means where it lacks these columns, as one of format 1 or of the paper's game does.
_DEFAULTS: dict[str, Any] = {"finished": True, "variations": "{}", "outcomes": "", "game_name": PUBLIC_GOODS}
_DEFAULTS |= {"word_order": 0, "word_orders": 1}
# The columns that tell a run and its outcomes. What one run lacks leaves the others exact.
_RULES = ["run", "outcomes", "variations", "rounds", "players", "endowment", "multiplier"]


def disposition_name(letter: str) -> str:
    return DISPOSITIONS.get(letter, f"persona {letter}")


def short_pairing(letters: str) -> str:
    """One letter if all players have that disposition, however many they are, and otherwise the whole pairing."""
    return letters[0] if len(set(letters)) == 1 else letters


def marked(rows: pd.DataFrame, flag: str) -> pd.Series:
    """Which rows have a flag set. A table may lack the column if none has."""
    return rows[flag].eq(True) if flag in rows else pd.Series(False, rows.index)


def groups(frame: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each group with its keys by name. A null key, such as an import's seed, is a key like any other."""
    for values, group in frame.groupby(list(keys), dropna=False, observed=True, sort=True):
        yield dict(zip(keys, values, strict=True)), group


def in_order(conditions: Iterable[str]) -> list[str]:
    """The usual conditions first, then the user's own by name."""
    present = set(conditions)
    return [name for name in CONDITIONS if name in present] + sorted(present - set(CONDITIONS))


def game_ids(frame: pd.DataFrame) -> Integers:
    """For each decision, a number that it shares with the others of its game."""
    return np.asarray(frame.groupby(GAME, dropna=False, observed=True, sort=False).ngroup(), dtype=np.int64)


def roles(frame: pd.DataFrame) -> pd.Series:
    """For each row, the seat that it has in a fixed group, or stands for among strangers."""
    return (frame["seat"].astype("int64") % frame["players"].astype("int64")).rename("seat")


def per_seat(frame: pd.DataFrame) -> pd.DataFrame:
    """A row per game and seat, with each outcome, whether the game is `finished` and the seat `scripted`.

    Where nothing is sampled before an outcome, the column `<outcome>_expected` has its exact mean.
    Among strangers a row is the mean of all seats that have one role, so that a population counts as one game.
    The table may be cut to some rounds. A finished game must then hold all of them.
    """
    _check_decisions(frame)
    rounds, seat = (frame[name].to_numpy(dtype=np.int64) for name in ("round", "seat"))
    # A table of format 1 has no `length`, and its games all have `rounds`.
    length = frame.get("length", frame["rounds"]).fillna(frame["rounds"]).to_numpy(dtype=np.int64)
    places = pd.DataFrame({"id": game_ids(frame), "seat": seat, "round": rounds, "row": np.arange(len(frame))})
    if places.duplicated(["id", "seat", "round"]).any():
        raise UserError("The table holds some decisions twice, which would count them twice. Load each run once.")
    by_seat = places.groupby(["id", "seat"])
    seats = by_seat.agg({"row": "first", "round": "max"}).reset_index()
    players = np.asarray(by_seat.ngroup(), dtype=np.int64)
    keys, games = _seat_keys(frame, seats["row"]), seats["id"]
    reached = seats["round"].groupby(games).transform("max")
    horizon = reached.groupby([keys[name] for name in RUN_COLUMNS], dropna=False).transform("max")
    keys["finished"] &= reached == np.minimum(horizon, length[seats["row"]])
    values = _over_rounds(frame, players, keys["outcomes"], rounds == length)
    values = values.join(_exact_means(keys, games, frame[rounds == 1].set_axis(players[rounds == 1])))
    keys["seat"] = roles(keys)
    is_first = ~seats.assign(seat=keys["seat"]).duplicated(["id", "seat"])
    return keys.join(values.groupby([games, keys["seat"]]).transform("mean"))[is_first].reset_index(drop=True)


def _check_decisions(frame: pd.DataFrame) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"The table is a {type(frame).__name__}. Pass the DataFrame that pgg_local.load returns.")
    listings = frame.get("outcomes", pd.Series(np.nan, frame.index))
    names = [outcome.name for text in listings.dropna().unique() for outcome in outcomes.listed_outcomes(text)]
    if listings.isna().any() or not names:
        names.append(CONTRIBUTION)
    needed = dict.fromkeys([*GAME, "round", "seat", "model", "disposition", "total", *names])
    missing = [name for name in needed if name not in frame]
    if missing:
        raise UserError(f"The table lacks {', '.join(missing)}. Pass the decisions that pgg_local.load returns.")
    lacks_contribution = CONTRIBUTION in names and (frame[CONTRIBUTION].isna() & listings.isna()).any()
    if lacks_contribution or frame["total"].isna().any():
        raise UserError("Some decisions have no contribution or total. Leave their games out whole.")


def _seat_keys(frame: pd.DataFrame, rows: pd.Series) -> pd.DataFrame:
    """What the decisions at these places say of their game and seat."""
    keys = frame.filter([*GAME, "seat", "model", "disposition", "label", "scripted", *_DEFAULTS]).iloc[rows]
    keys = keys.astype(dict.fromkeys(keys.select_dtypes("category"), "str")).reset_index(drop=True)
    for name, default in _DEFAULTS.items():
        keys[name] = keys[name].astype(object).fillna(default).astype(type(default)) if name in keys else default
    is_strategy = keys["model"].isin(STRATEGIES)
    return keys.assign(scripted=keys.get("scripted", is_strategy).fillna(is_strategy).astype(bool))


def as_counted(decisions: pd.DataFrame, values: Values, outcome: Outcome) -> Values:
    """An outcome's `values` by decision. In a sum a round with none adds 0, so every seat that it covers has a sum."""
    adds_nothing = np.isnan(values) & roles(decisions).isin(outcome.seats).to_numpy()
    return np.where(adds_nothing & (outcome.over_rounds == "sum"), 0, values)


def _over_rounds(frame: pd.DataFrame, players: Integers, listings: pd.Series, is_last: Any) -> pd.DataFrame:
    """Each outcome's sum over the rounds, or its mean over those in which it has a value, and NaN if there is none.

    `players` has each decision's row in the result, and `listings` each of those rows' value of `outcomes`.
    """

    def by_player(name: str, rounds: Any = True) -> Any:
        return pd.Series(np.where(rounds, floats(frame[name]), np.nan)).groupby(players)

    values = pd.DataFrame({FIRST_ROUND: np.nan, FINAL_POINTS: by_player("total", is_last).mean()})
    for listing in listings.unique():
        listed = {outcome.name: outcome for outcome in outcomes.listed_outcomes(listing or "[]")}
        sanctions = [name for name in outcomes.SANCTIONS if name in frame and frame[name].notna().any()]
        rows, names = listings == listing, list(listed) or [CONTRIBUTION, *sanctions]
        for name in names:
            if name in listed and listed[name].over_rounds == "sum":
                terms = pd.Series(as_counted(frame, floats(frame[name]), listed[name]))
                values.loc[rows, name] = terms.groupby(players).sum(min_count=1)
            else:
                values.loc[rows, name] = by_player(name).mean()
        values.loc[rows, FIRST_ROUND] = by_player(names[0], frame["round"] == 1).mean()
    return values


def _exact_means(seats: pd.DataFrame, games: pd.Series, openings: pd.DataFrame) -> pd.DataFrame:
    """The exact means of `seats`, which are in these `games`, from the decisions of round 1, indexed like them."""
    means = pd.DataFrame(index=seats.index)
    for _, alike in seats.groupby(_RULES, dropna=False):
        run, rows = alike.iloc[0], openings[openings.index.isin(alike.index)]
        has_one_round = outcomes.played_rounds(run) == 1
        for name, outcome in outcomes.outcomes_of(run).items():
            if rows.empty or not outcome.opens_game:
                continue
            known = opening_means(rows, games[rows.index], name)
            if outcome == outcomes.default_outcome(run):
                means.loc[rows.index, expected_column(FIRST_ROUND)] = known
            if has_one_round:
                means.loc[rows.index, expected_column(name)] = known
            if has_one_round and not run["outcomes"] and "stages" not in outcomes.variations_of(run):
                # The points of the paper's game are linear in the contributions.
                share = run["multiplier"] * known.groupby(games).transform("mean", skipna=False)
                means.loc[rows.index, expected_column(FINAL_POINTS)] = run["endowment"] - known + share
    return means


def told_apart(seats: pd.DataFrame) -> pd.Series:
    """For each row of `per_seat`, whether any game of its run gives two seats of one model different labels."""
    labels = seats.get("label", pd.Series("", seats.index)).fillna("").astype("str")
    pairs = list(zip(labels.tolist(), seats["players"].tolist(), strict=True))
    unordered = {pair: str(sorted(split_labels(*pair))) for pair in set(pairs)}
    told = pd.Series([unordered[pair] for pair in pairs], seats.index, dtype="str")
    kinds = told.groupby([seats[name] for name in (*GAME, "model")], dropna=False).transform("nunique")
    return (kinds > 1).groupby([seats[name] for name in RUN_COLUMNS], dropna=False).transform("any")


def written_texts(decisions: pd.DataFrame) -> pd.Series:
    """For each decision, the thought and the reasoning that came before it, as the judge and the keywords read them."""
    if "thinking" not in decisions or decisions["thinking"].isna().all():
        return decisions["reasoning"]
    pairs = decisions[["thinking", "reasoning"]].astype(object)
    pairs = pairs.where(pairs.notna(), None)
    texts = [None if pair == (None, None) else written(*pair) for pair in pairs.itertuples(index=False, name=None)]
    return pd.Series(texts, decisions.index, dtype="str")


def mean_over_games(frame: pd.DataFrame, value: str, by: Sequence[str] = ()) -> pd.DataFrame:
    """The `mean` of `value` over games, with the `half` width of its 95% t interval, per role, condition and `by`.

    Seats with one model and disposition are averaged first, since the seats of a game are not independent.
    With "seat" in `by` they stay apart.
    """
    cell = [*ROLE, "condition", *by]
    if "seat" in by and "players" in frame:
        frame = frame.assign(seat=roles(frame))
    games = frame.groupby(list(dict.fromkeys([*cell, *GAME_COLUMNS])), observed=True)[value].mean()
    table = games.dropna().groupby(cell, observed=True).agg(["mean", "sem", "size"]).reset_index()
    table["half"] = stdtrit(table["size"] - 1, 1 - ALPHA / 2) * table["sem"].where(table["size"] >= LEAST_GAMES)
    return table


def mean_over_orders(seats: pd.DataFrame, outcome: str, by: Sequence[str]) -> pd.Series:
    """An exact outcome's mean in each group of `per_seat`'s rows. Each order of the words weighs the same."""
    by_order = seats[seats["finished"]].groupby([*by, "word_order"])[expected_column(outcome)].mean()
    return by_order.groupby(list(by)).mean().dropna()
