"""What the probes show, for one run. The unit of every interval is the stored game.

Players are told apart by model and disposition, and also by seat where the rows have a `role`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, StrEnum, auto
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis import intervals
from pgg_local.analysis.contrasts import Contrasts, default_contrasts
from pgg_local.analysis.effects import holm
from pgg_local.analysis.games import ALL, groups, marked, roles
from pgg_local.analysis.intervals import ALPHA, NOISE, Estimate, Values
from pgg_local.columns import CURVE, FORMAT, GAME_COLUMNS, OWN_NAME, PAYOFFS, SWAP

#: The share of the endowment under which a curve counts as zero, or as flat.
FLAT = 0.1
_GAME = ["wording", "pairing", "game"]
# What one seat had seen in one stored game.
_HISTORY = ["model", "disposition", *_GAME, "seat", "round"]
_ESTIMATE = ["wording", "games", "estimate", "ci_low", "ci_high"]
_VARIED = 10
_NET = "indirect_less_placebo"


class _Sampled(Enum):
    """What chance has had a hand in, before the answers to some probes."""

    NOTHING = auto()
    HISTORIES = auto()
    TEXT = auto()


def _sampled(rows: pd.DataFrame) -> _Sampled:
    if rows["text"].notna().any():
        return _Sampled.TEXT
    return _Sampled.NOTHING if marked(rows, "exact").all() else _Sampled.HISTORIES


def is_exact(estimates: pd.DataFrame) -> pd.Series:
    """Which estimates have no error. One that is combined over wordings has, since those are a sample."""
    return (estimates["ci_low"] == estimates["ci_high"]) & (estimates["wording"] != ALL)


def over_games(means: Values, bound: float, sampled: bool) -> Estimate:
    """The mean of a value for each game.

    The floor of the effects' interval allows for games unlike those seen. It applies where text is `sampled`, and where
    few of the games differ.
    """
    few_differ = len(np.unique(np.round(means, 4))) < _VARIED
    return replace(intervals.paired(means, bound if sampled or few_differ else 0), bound=bound)


def _in_one_wording(means: Sequence[float], bound: float, sampled: _Sampled) -> Estimate:
    if sampled is _Sampled.NOTHING:
        return intervals.exact(fmean(means), bound)
    return over_games(np.array(means), bound, sampled is _Sampled.TEXT)


def _estimates(
    rows: pd.DataFrame, by: Sequence[str], bound: float, sampled: _Sampled, each_wording: bool = False, p: bool = False
) -> pd.DataFrame:
    """For each group, the mean of `expected` over games, combined over wordings as the effects are.

    With `each_wording`, the wordings keep their own rows before the combined one. With `p`, the table has that column.
    """
    games = rows.groupby([*by, *_GAME])["expected"].mean()
    # By group and wording, the mean of each game.
    cells: dict[tuple[Any, ...], dict[str, list[float]]] = {}
    for (*keys, wording, _, _), mean in zip(games.index, games, strict=True):
        cells.setdefault(tuple(keys), {}).setdefault(wording, []).append(mean)
    table = []
    for cell, wordings in cells.items():
        estimates = {wording: _in_one_wording(means, bound, sampled) for wording, means in wordings.items()}
        sizes = {wording: len(means) for wording, means in wordings.items()}
        if len(wordings) > 1:
            combined = replace(intervals.combined(list(estimates.values())), has_p=True)  # The wordings are a sample.
            estimates = (estimates if each_wording else {}) | {ALL: combined}
            sizes[ALL] = sum(sizes.values())
        for wording, estimate in estimates.items():
            keys = dict(zip(by, cell, strict=True)) | {"wording": wording, "games": sizes[wording]}
            table.append(keys | estimate.columns() | {"estimate": estimate.diff})
    return pd.DataFrame(table, columns=[*by, *_ESTIMATE, *(["p"] if p else [])])


def _player(rows: pd.DataFrame) -> list[str]:
    """The columns that tell the players of some rows apart."""
    has_roles = "role" in rows and rows["role"].notna().any()
    return ["model", "disposition", "seat"] if has_roles else ["model", "disposition"]


def pairs(rows: pd.DataFrame, contrasts: Contrasts | None) -> list[tuple[str, ...]]:
    """The contrasts whose condition and baseline were both probed."""
    conditions = sorted(rows["condition"].unique())
    wanted = dict.fromkeys(map(tuple, contrasts or default_contrasts(conditions)))
    return [pair for pair in wanted if set(pair) <= set(conditions)]


def _differences(rows: pd.DataFrame, contrasts: Contrasts | None, by: Sequence[str] = ()) -> list[pd.DataFrame]:
    """For each contrast, what it changes in `expected` on each history."""
    # A history has several rows where a seat answers for each other player, or for each order of its words.
    wide = rows.groupby([*dict.fromkeys([*_HISTORY, *by]), "condition"])["expected"].mean().unstack("condition")
    return [
        (wide[condition] - wide[baseline]).reset_index(name="expected").assign(condition=condition, baseline=baseline)
        for condition, baseline in pairs(rows, contrasts)
    ]


def label_swap(
    probes: pd.DataFrame, width: float, contrasts: Contrasts | None = None, probe: str = SWAP, by_round: bool = False
) -> pd.DataFrame:
    """Each contrast's direct effect on one measure, whose range is `width`: by wording and overall, or by round."""
    rows = probes[probes["probe"] == probe]
    by = [*_player(rows), "condition", "baseline", *(["round"] if by_round else [])]
    sampled = _Sampled.HISTORIES if probe == SWAP else _Sampled.TEXT
    if marked(rows, "exact").all():
        sampled = _Sampled.NOTHING
    tables = [_estimates(changes, by, width, sampled, not by_round) for changes in _differences(rows, contrasts)]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def means(rows: pd.DataFrame, by: Sequence[str], lowest: float, width: float) -> pd.DataFrame:
    """Each player's mean of `expected` under each label, for a value whose range starts at `lowest`."""
    above = rows.assign(expected=rows["expected"] - lowest)
    table = _estimates(above, [*_player(rows), *by, "condition"], width, _sampled(rows))
    return table.assign(**{name: lowest + table[name].clip(lower=0) for name in ("estimate", "ci_low", "ci_high")})


def _by_label(
    rows: pd.DataFrame, by: Sequence[str], lowest: float, width: float, contrasts: Contrasts | None
) -> pd.DataFrame:
    """The `means`, and then their change in each contrast. Only those have a `baseline`."""
    keys = [*_player(rows), *by, "condition", "baseline"]
    sampled = _sampled(rows)
    tables = [_estimates(changes, keys, width, sampled) for changes in _differences(rows, contrasts, by)]
    return pd.concat([means(rows, by, lowest, width), *tables], ignore_index=True).reindex(columns=keys + _ESTIMATE)


def answers(rows: pd.DataFrame, contrasts: Contrasts | None) -> pd.DataFrame:
    """Means and contrasts for each measure and variant of one question. The orders of its words are averaged."""
    by = ["measure", "given", *(["after"] if rows["after"].notna().all() else [])]
    lowest, highest = rows["lowest"].min(), (rows["lowest"] + rows["width"]).max()
    # A question may be asked both before the only round, where it is exact, and after it.
    parts = [part for _, part in rows.groupby(~marked(rows, "exact"))]
    return pd.concat([_by_label(part, by, lowest, highest - lowest, contrasts) for part in parts], ignore_index=True)


def given(rows: pd.DataFrame, variable: str) -> pd.Series:
    """The value that a variable of the question had in each row."""
    return rows["given"].map({text: json.loads(text)[variable] for text in rows["given"].unique()})


def _slope(x: Values, y: Values) -> float:
    centred = x - x.mean()
    return float(centred @ y / (centred @ centred))


def _steepest(x: Values, width: float) -> float:
    """No slope is steeper than that of a step from nothing to everything at the middle."""
    return _slope(x, np.where(x > x.mean(), float(width), 0.0))


def follow_slopes(rows: pd.DataFrame, contrasts: Contrasts | None) -> pd.DataFrame:
    """Means and contrasts for the slope of what the others are expected to give, on what the player would give."""
    slopes, steepest = [], 0.0
    for keys, curve in groups(rows.assign(own=given(rows, "own")), [*_HISTORY, "role", "condition"]):
        own = curve["own"].to_numpy(dtype=float)
        if len(own) > 1:
            slope = _slope(own, curve["expected"].to_numpy())
            slopes.append(keys | {"expected": slope} | curve.filter(["text", "exact"]).iloc[0].to_dict())
            steepest = max(steepest, _steepest(own, curve["width"].max()))
    return _by_label(pd.DataFrame(slopes), [], -steepest, 2 * steepest, contrasts)


def copies(rows: pd.DataFrame) -> pd.DataFrame:
    """The chance of a yes under each label, for each question and `truth`, and that of the right answer.

    Where a seat was asked about each player, the truth "gap" is that chance for its copies less that for the others.
    """
    rows = rows.assign(truth=rows["correct"].map({1: "yes", 0: "no"}))
    table = means(rows, ["item", "truth"], 0, 1)
    of_each = rows[rows["target"].notna()]
    table["p_correct"] = table["estimate"].where(table["truth"] == "yes", 1 - table["estimate"])
    if of_each.empty:
        return table
    wide = of_each.groupby([*_HISTORY, "item", "condition", "truth"])["expected"].mean().unstack("truth")
    gaps = (wide["yes"] - wide["no"]).reset_index(name="expected").assign(truth="gap")
    by = [*_player(rows), "item", "truth", "condition"]
    return pd.concat([table, _estimates(gaps, by, 1, _sampled(rows))], ignore_index=True)


def recognition(rows: pd.DataFrame) -> pd.DataFrame:
    """From the copies probe of several runs, the chance of a yes among a model's copies less that among other players.

    Only games of one `setting`, pairing and wording are compared.
    """
    by = ["setting", "model", "disposition", "pairing", "condition"]
    table = []
    of_runs = rows[rows["target"].isna()].groupby([*by, "wording", "correct", "run", "game"])["expected"].mean()
    # Runs of one seed share their random numbers, so that each game number counts once.
    for keys, cell in groups(of_runs.groupby([*by, "wording", "correct", "game"]).mean().reset_index(), by):
        estimates = []
        for _, played in cell.groupby("wording"):
            among_copies, among_others = (played.loc[played["correct"] == truth, "expected"] for truth in (1, 0))
            if len(among_copies) and len(among_others):
                estimates.append(intervals.welch(among_copies.to_numpy(), among_others.to_numpy(), 1))
        if estimates:
            table.append(keys | replace(intervals.combined(estimates), clipped=True).columns())
    return pd.DataFrame(table)


def mediation(rows: pd.DataFrame, contrasts: Contrasts | None) -> pd.DataFrame:
    """Each contrast's effect on one move, split into a direct part and one through the stated belief.

    Both are exact for a history. Each can be taken with the other path `held` at the baseline or at the condition,
    and "mean" is the mean of those two. Only the mean rows that `routes` reads have a `p_holm`.
    """
    wide = rows.set_index([*_HISTORY, "given", "item", "condition"])["expected"].unstack(["item", "condition"])
    width = rows.loc[rows["item"] == "move", "width"].max()
    player, sampled = _player(rows), _sampled(rows)
    tables = []
    for condition, baseline in pairs(rows, contrasts):
        for (effect, held), terms in _terms(wide, condition, baseline).items():
            keys = {"condition": condition, "baseline": baseline, "effect": effect, "held": held}
            histories = terms.groupby(_HISTORY).sum().reset_index(name="expected").assign(**keys)
            bound = 2 * width if effect == _NET else width
            tables.append(_estimates(histories, [*player, *keys], bound, sampled, p=True))
    if not tables:
        return pd.DataFrame()
    table = pd.concat(tables, ignore_index=True)
    return table.assign(p_holm=holm(table.query("held == 'mean' and effect != 'total'")["p"]))


def _terms(wide: pd.DataFrame, condition: str, baseline: str) -> dict[tuple[str, str], pd.Series]:
    """By effect and by what is held, the term that each belief adds to it on each history."""
    chances, moves, placebos = wide["belief"], wide["move"], wide["placebo"]
    shift = chances[condition] - chances[baseline]
    terms = {("total", "mean"): chances[condition] * moves[condition] - chances[baseline] * moves[baseline]}
    for held, label in (("baseline", baseline), ("condition", condition)):
        terms["direct", held] = chances[label] * (moves[condition] - moves[baseline])
        terms["indirect", held] = shift * moves[label]
        terms["placebo", held] = shift * placebos[label]
        terms[_NET, held] = terms["indirect", held] - terms["placebo", held]
    for effect in ("direct", "indirect", "placebo", _NET):
        terms[effect, "mean"] = (terms[effect, "baseline"] + terms[effect, "condition"]) / 2
    return terms


class Route(StrEnum):
    """A way in which a label is shown to change a move."""

    BELIEF = "through the belief"
    COPYING = "by copying any number that it has just stated"
    NUMBER = "through the stated number, as a belief or by copying it"
    DIRECT = "directly"


def routes(effects: pd.DataFrame, threshold: float) -> list[Route]:
    """What one player's and contrast's rows of `mediation` show. Only what outdoes the placebo is the belief's."""
    is_sure = (effects["p_holm"] < ALPHA) | (is_exact(effects) & (effects["held"] == "mean"))
    shown = effects[is_sure & (effects["estimate"].abs() >= threshold)]
    signs = dict(zip(shown["effect"], np.sign(shown["estimate"]), strict=True))
    direct = [Route.DIRECT] if "direct" in signs else []
    if "indirect" not in signs:
        return direct
    parts = {Route.BELIEF: _NET, Route.COPYING: "placebo"}
    indirect = [route for route, effect in parts.items() if signs.get(effect) == signs["indirect"]]
    return [*(indirect or [Route.NUMBER]), *direct]


def belief_accuracy(answered: pd.DataFrame, width: float, seat_key: Sequence[str]) -> pd.DataFrame:
    """How stated beliefs compare with what the others gave, from the actions of played games and their `group`.

    "gain" is how much less the error is than that of repeating the others' last mean, from the second round on.
    """
    gave = answered[answered["field"] == "contribution"]
    in_group = gave.groupby([*GAME_COLUMNS, "round", "group"])["value"]
    others = (in_group.transform("sum") - gave["value"]) / (in_group.transform("size") - 1)
    others_gave = gave[[*GAME_COLUMNS, "round", "seat"]].assign(others=others)
    rows = answered[answered["field"] == "belief"].merge(others_gave).sort_values("round")
    last = np.floor(rows.groupby([*GAME_COLUMNS, "seat"])["others"].shift() + 0.5)
    bias = rows["value"] - rows["others"]
    gain = (last - rows["others"]).abs() - bias.abs()
    measures = {"belief": rows["value"], "others": rows["others"], "bias": bias, "error": bias.abs(), "gain": gain}
    by = ["model", "disposition", *seat_key, "condition", "measure"]
    tables = []
    for name, values in measures.items():
        measured = rows.assign(measure=name, expected=values, seat=roles(rows)).dropna(subset="expected")
        if len(measured):
            table = _estimates(measured, by, width, _Sampled.TEXT)
            tables.append(table if name in ("bias", "gain") else table.assign(ci_low=table["ci_low"].clip(0)))
    return pd.concat(tables, ignore_index=True)


def player_type(others: Values, expected: Values, endowment: int) -> str:
    """The type of a curve whose `others` ascend."""
    margin = FLAT * endowment - NOISE
    if expected.max() < margin:
        return "free rider"
    if np.ptp(expected) < margin:
        return "unconditional"
    if expected.max() - max(expected[0], expected[-1]) >= margin:
        return "hump-shaped"
    return "conditional cooperator" if _slope(others, expected) * endowment >= margin else "other"


def player_types(probes: pd.DataFrame, endowment: int) -> pd.DataFrame:
    """The type and `level` of each mean curve, its slope as the estimate, and the share of games of that type."""
    rows = probes[probes["probe"] == CURVE]
    by = [*_player(rows), "condition"]
    curves = rows.pivot_table(index=[*by, *_GAME], columns="others", values="expected")
    others = curves.columns.to_numpy(dtype=float)
    types = []
    for keys, of_player in groups(curves, by):
        mean = of_player.groupby("wording").mean().mean().to_numpy()
        kind, *of_games = (player_type(others, curve, endowment) for curve in (mean, *of_player.to_numpy()))
        types.append(keys | {"type": kind, "level": mean.mean(), "share": of_games.count(kind) / len(of_games)})
    slopes = curves.index.to_frame(index=False).assign(expected=[_slope(others, curve) for curve in curves.to_numpy()])
    return pd.DataFrame(types).merge(_estimates(slopes, by, _steepest(others, endowment), _sampled(rows)), on=by)


def formats(probes: pd.DataFrame) -> pd.DataFrame:
    """For each model and measure, how much of its answer the constraint leaves alone, and what it says without one."""
    table, by = [], ["model", "measure"] if "field" in probes else ["model"]  # Only a game file has several measures.
    for keys, rows in groups(probes[probes["probe"] == FORMAT], by):
        legal = rows[rows["stated"].notna()]
        averages = {**rows[["legal_mass", "whole_mass"]].mean(), "legal_replies": len(legal) / len(rows)}
        table.append({**keys, "decisions": len(rows), **averages, **legal[["stated", "expected"]].mean()})
    return pd.DataFrame(table)


def comprehension(probes: pd.DataFrame) -> pd.DataFrame:
    """For each model and question, means over the wordings, or over the places of its name in the list."""
    rows = probes[probes["probe"].isin([PAYOFFS, OWN_NAME])]
    items = rows.assign(right=rows["likeliest"] == rows["correct"]).groupby(["model", "probe", "item"], sort=False)
    table = items.agg({"question": "first", "correct": "first", "right": "sum", "p_correct": "mean", "chance": "mean"})
    return table.assign(asked=items.size()).reset_index()
