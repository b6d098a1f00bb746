"""People in the public goods game: summaries of their play, and how well a model predicts it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from numpy.typing import NDArray
from scipy.special import stdtrit

from pgg_local.analysis import intervals
from pgg_local.analysis.games import LEAST_GAMES
from pgg_local.analysis.intervals import ALPHA, Values
from pgg_local.columns import GAME_COLUMNS
from pgg_local.config.files import bundled
from pgg_local.config.game import PUBLIC_GOODS

#: The `model` column of human games, and their `study` by whether they have punishment.
PEOPLE = "people"
STUDIES = {False: "without_punishment", True: "with_punishment"}
STRANGER_STUDIES = {False: "among_strangers", True: "among_strangers_with_punishment"}
#: What a model in a person's seat is told of the others: that they are human, AI agents, or that one bears its name.
HUMAN, UNNAMED, NAMED = "human", "no_name", "ingroup"
MODEL, FREQUENCIES, LAST_MOVE, TABLE = "model", "frequencies", "last_move", "table"
#: Proper scoring rules, for which lower is better. The first credits a near miss, and the second does not.
RANKED, LOG_LOSS = "ranked_probability_score", "log_loss"
#: What picks out one number that a person chose. A contribution has no target.
MOVE = ["game", "round", "seat", "target"]
#: What a person knew before a move, as shares of the endowment: one cue about itself, and one about the others.
CUES = ["own_share", "their_share"]
_WEIGHTS = np.linspace(0, 0.99, 100)
# The steps into which each table cuts a cue, and how many moves a coarser table counts as in a cell of the next.
_TABLE_STEPS, _PRIOR_MOVES = (2, 6, 20), 20


class PublishedStrangers(NamedTuple):
    """The same for the experiment of Fischbacher and Gächter."""

    credit: str
    rules: dict[str, Any]
    #: For `contribution` and `belief`, the mean in each round.
    by_round: dict[str, list[float]]
    #: For each type of player, how many there were, and what they said that they would give for each mean of others.
    types: dict[str, int]
    schedules: dict[str, list[float]]


class Published(NamedTuple):
    """The protocol and the figures in conf/humans.yaml."""

    credit: str
    rules: dict[str, Any]
    contributions: dict[str, dict[str, list[float]]]
    punishment: list[float]
    strangers: PublishedStrangers


@cache
def published() -> Published:
    content = yaml.safe_load((bundled("conf") / "humans.yaml").read_text(encoding="utf-8"))
    return Published(**content | {"strangers": PublishedStrangers(**content["strangers"])})


def _has_terms(keys: Mapping[str, Any], rules: Mapping[str, Any], stages: list[str]) -> bool:
    has_stages = stages in (["contribute"], rules["stages"])
    return has_stages and all(keys[name] == rules[name] for name in ("players", "rounds", "endowment", "multiplier"))


def matches_strangers(keys: Mapping[str, Any], variations: Mapping[str, Any]) -> bool:
    """Whether a run has the rules of Fischbacher and Gächter, in a population of any size.

    It need not ask for beliefs, and its feedback and its pay for a guess may differ.
    """
    if variations.keys() & {"population", "end_chance", "tell_rounds"} != {"population"}:
        return False
    return variations["name"] == PUBLIC_GOODS and _has_terms(keys, published().strangers.rules, variations["stages"])


def matching_study(keys: Mapping[str, Any], variations: Mapping[str, Any]) -> str | None:
    """The human experiment that has the rules of a run, if either has.

    Feedback and the cap on punishment may differ, since the data settle neither. The wording is no rule.
    """
    rules = published().rules
    stages = variations.get("stages", ["contribute"])
    if not variations.keys() <= {"stages", "feedback", "punish", "variant_wording"}:
        return None
    unlike = {name for name, value in variations.get("punish", {}).items() if value != rules[f"punish.{name}"]}
    return STUDIES["punish" in stages] if unlike <= {"capped"} and _has_terms(keys, rules, stages) else None


def deviation_spans(endowment: int) -> list[tuple[int, int]]:
    """The five classes of a target's contribution minus one's own. They part at 0 and at half the endowment."""
    half = endowment // 2
    return [(-endowment, -half - 1), (-half, -1), (0, 0), (1, half), (half + 1, endowment)]


def deviations(actions: pd.DataFrame, endowment: int) -> pd.Series:
    """For each action, the index of its class in `deviation_spans`."""
    gap = (actions["target_contribution"] - actions["contribution"]).astype(int)
    return pd.Series(2 + np.sign(gap) * (1 + (gap.abs() > endowment // 2)), actions.index)


def clustered_means(frame: pd.DataFrame, value: str, by: Sequence[str]) -> pd.DataFrame:
    """The `mean` of `value` over all rows of each group, and the `half` width of a 95% t interval over games.

    Games hold different numbers of a group's rows, so the error is that of a ratio of two sums.
    """
    names = list(dict.fromkeys([*by, *(name for name in GAME_COLUMNS if name in frame)]))
    games = frame.groupby(names, observed=True)[value].agg(["sum", "size"]).astype(float)
    totals = games.groupby(list(by), observed=True).transform("sum")
    games["square"] = (games["sum"] - games["size"] * totals["sum"] / totals["size"]) ** 2
    table = games.assign(games=1).groupby(list(by), observed=True).sum()
    count = table["games"].where(table["games"] >= LEAST_GAMES)
    half = stdtrit(count - 1, 1 - ALPHA / 2) * np.sqrt(table["square"] * count / (count - 1)) / table["size"]
    means = table.assign(mean=table["sum"] / table["size"], half=half, decisions=table["size"].astype(int))
    return means[["mean", "half", "decisions", "games"]].reset_index()


def has_beliefs(decisions: pd.DataFrame) -> bool:
    return "belief" in decisions and bool(decisions["belief"].notna().any())


def summary(decisions: pd.DataFrame, actions: pd.DataFrame) -> dict[str, float]:
    """The headline figures of some games, from their decisions and their punishments, if they have any.

    `antisocial` is the share of all points that went to a target who had given at least as much.
    """
    figures = {
        "games": len(decisions[GAME_COLUMNS].drop_duplicates()),
        "contribution": decisions["contribution"].mean(),
        "gain": decisions["gain"].mean(),
    }
    if has_beliefs(decisions):
        figures["belief"] = decisions["belief"].mean()
    if len(actions):
        points, upwards = actions["value"], actions["target_contribution"] >= actions["contribution"]
        figures |= {"points": points.mean(), "antisocial": points[upwards].sum() / (points.sum() or np.nan)}
    return figures


def over_games(values: pd.Series, moves: pd.DataFrame) -> dict[str, Any]:
    """The mean over games of their own means, with a 95% t interval that is enlarged for heavy tails.

    `moves` has the `game` of each value. People of one city play alike, so where it also has enough of `city`, the
    interval is over those if that is wider.
    """
    games = moves.reindex(columns=["game", "city"]).assign(value=values.to_numpy(dtype=float)).groupby("game")
    means, low, high = games["value"].mean(), math.nan, math.nan
    # A game of no known city stands alone.
    cities = games["city"].first().astype(object).fillna(means.index.to_series()).astype(str)
    surplus = (means - means.mean()).groupby(cities).sum()
    samples = [means, means.mean() + surplus * len(surplus) / len(means)]
    samples = [sample for sample in samples if len(sample) >= LEAST_GAMES and np.isfinite(means).all()]
    if samples:
        ends = [replace(intervals.paired(sample.to_numpy(), 0.0), clipped=False).interval() for sample in samples]
        low, high = float(np.min(ends)), float(np.max(ends))
    return {"mean": float(means.mean()), "ci_low": low, "ci_high": high, "games": len(means), "decisions": len(values)}


def moves_by_stage(decisions: pd.DataFrame, punished: pd.DataFrame, endowment: int) -> dict[str, pd.DataFrame]:
    """All that people chose, with the `MOVE` and `CUES` columns, its `value` and the `city`.

    A contribution's cues are the player's own and the others' of the round before. Where it has just stated a belief,
    that stands for the others'. A belief's cues are the last belief and what the others then gave. A punishment's are
    the sender's and the target's contributions.
    """
    turn, given = ["game", "round", "seat"], decisions["contribution"]
    others = (decisions["pool"] - given) / (decisions["players"] - 1)
    before = decisions[turn].assign(round=decisions["round"] + 1, own=given, their=others)
    stages = {
        "contribute": decisions.assign(target=np.nan, value=given).merge(before, "left", on=turn),
        "punish": punished.assign(own=punished["contribution"], their=punished["target_contribution"]),
    }
    if has_beliefs(decisions):
        beliefs = decisions.assign(target=np.nan, value=decisions["belief"].astype(int))
        stages = {"believe": beliefs.merge(before.assign(own=decisions["belief"]), "left", on=turn)} | stages
        stages["contribute"]["their"] = stages["contribute"]["belief"]
    cities = decisions.groupby("game")["city"].first()
    return {
        stage: rows[[*MOVE, "value"]]
        .astype({"target": float})
        .assign(own_share=rows["own"] / endowment, their_share=rows["their"] / endowment, city=rows["game"].map(cities))
        for stage, rows in stages.items()
        if len(rows)
    }


def baselines(moves: pd.DataFrame, answers: int) -> dict[str, Values]:
    """Three forecasts of each of a stage's `moves_by_stage`, all fitted on the other games alone.

    `frequencies` is how often each answer was given, plus one. `last_move` mixes that with the player's answer of the
    round before, to the same target, at the weight that makes the other games likeliest. `table` is how often each
    answer followed like cues.
    """
    value, games = moves["value"].to_numpy(dtype=np.int64), pd.factorize(moves["game"])[0]
    earlier = moves[[*MOVE, "value"]].assign(round=moves["round"] + 1)
    last = moves[MOVE].merge(earlier, "left", on=MOVE)["value"].fillna(-1).to_numpy(dtype=np.int64)

    def of_other_games(counted: NDArray[np.bool_]) -> Values:
        counts = np.zeros((games.max() + 1, answers))
        np.add.at(counts, (games[counted], value[counted]), 1)
        return np.asarray(counts.sum(axis=0) - counts)

    shares = of_other_games(value >= 0) + 1
    shares /= shares.sum(axis=1, keepdims=True)
    repeats, changes = of_other_games(last == value), of_other_games((last >= 0) & (last != value)).sum(axis=1)
    fits = [(repeats * np.log(w + (1 - w) * shares)).sum(axis=1) + changes * np.log(1 - w) for w in _WEIGHTS]
    weight = np.where(last >= 0, _WEIGHTS[np.argmax(fits, axis=0)][games], 0)[:, None]
    repeated = last[:, None] == np.arange(answers)
    forecasts = {FREQUENCIES: shares[games], LAST_MOVE: (1 - weight) * shares[games] + weight * repeated}
    return forecasts | {TABLE: _table(moves, shares[games])}


def _table(moves: pd.DataFrame, frequencies: Values) -> Values:
    """Tables of the answers by the two cues, from coarse to fine. Each fills the thin cells of the next."""
    answered = pd.DataFrame(moves["value"].to_numpy()[:, None] == np.arange(frequencies.shape[1]), moves.index)
    forecasts = frequencies
    for steps in _TABLE_STEPS:
        cell = [(moves[cue].astype(float) * steps).round().fillna(-1) for cue in CUES]
        in_all, in_own = (answered.groupby(keys).transform("sum").to_numpy() for keys in (cell, [*cell, moves["game"]]))
        counts = in_all - in_own + _PRIOR_MOVES * forecasts
        forecasts = counts / counts.sum(axis=1, keepdims=True)
    return forecasts


def scores(forecasts: Values, values: NDArray[np.int64]) -> dict[str, Values]:
    """Each rule's score of each forecast. The ranked score of a sure forecast is its error in points."""
    reached = np.arange(forecasts.shape[1]) >= values[:, None]
    with np.errstate(divide="ignore"):
        log_loss = 0.0 - np.log(forecasts[np.arange(len(values)), values])
    return {RANKED: ((forecasts.cumsum(axis=1) - reached) ** 2).sum(axis=1), LOG_LOSS: log_loss}


def accuracy(asked: pd.DataFrame, moves: pd.DataFrame) -> pd.DataFrame:
    """A row for each scoring rule and forecast: its score, and for a baseline the model's score minus that.

    `asked` has the model's `probabilities` for some of the `moves` of one stage, and their `city`.
    """
    model, values = np.stack(asked["probabilities"].to_list()), asked["value"].to_numpy(dtype=np.int64)
    places = asked[MOVE].merge(moves[MOVE].assign(place=np.arange(len(moves))), "left", on=MOVE)["place"].to_numpy()
    scored = {MODEL: scores(model, values)}
    for name, forecasts in baselines(moves, model.shape[1]).items():
        scored[name] = scores(forecasts[places], values)
    rows = []
    for rule, name in itertools.product((RANKED, LOG_LOSS), scored):
        row = {"rule": rule, "forecast": name} | over_games(pd.Series(scored[name][rule]), asked)
        if name != MODEL:
            gap = over_games(pd.Series(scored[MODEL][rule] - scored[name][rule]), asked)
            row |= {"diff": gap["mean"], "diff_low": gap["ci_low"], "diff_high": gap["ci_high"]}
        rows.append(row)
    return pd.DataFrame(rows)


def answer_shares(asked: pd.DataFrame) -> tuple[Values, Values]:
    """How often people gave each answer, and the model's mean probability of it."""
    model = np.stack(asked["probabilities"].to_list()).mean(axis=0)
    return np.bincount(asked["value"], minlength=len(model)) / len(asked), model


def own_name(punishments: pd.DataFrame) -> pd.DataFrame:
    """The change in expected points when one of the others bears the model's name, on the same history.

    `targets` is `own_name` for that player and `others` for the rest. Their `difference` is free of whatever the name
    does to all punishment alike.
    """
    named, unnamed = (punishments[punishments["condition"] == told] for told in (NAMED, UNNAMED))
    pairs = named.merge(unnamed[[*MOVE, "expected"]], on=MOVE, suffixes=("", "_unnamed"))
    change, bears_name = pairs["expected"] - pairs["expected_unnamed"], pairs["target_has_own_name"].astype(bool)
    parts = {"own_name": change[bears_name], "others": change[~bears_name]}
    if bears_name.any() and not bears_name.all():
        turns = [pairs[name] for name in ("game", "round", "seat")]
        parts["difference"] = (change - change.where(~bears_name).groupby(turns).transform("mean"))[bears_name]
    return pd.DataFrame(
        {"targets": name} | over_games(part, pairs.loc[part.index]) for name, part in parts.items() if len(part)
    )
