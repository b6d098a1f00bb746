"""Reasons not to believe a result. Each check looks at one run, study and lineup, and yields plain sentences."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pandas as pd

from pgg_local.analysis import intervals, words
from pgg_local.analysis.distributions import PLAIN, expected
from pgg_local.analysis.effects import beside_a_model, headline
from pgg_local.analysis.games import ALL, MEAN, OUTCOMES, groups, in_order
from pgg_local.columns import GAME_COLUMNS
from pgg_local.config.schema import SEAT_KEYS

PILOT = 20
LOW_MASS, LOW_MASS_SHARE = 0.9, 0.05
ROUNDING = 0.01  # Of the endowment: 0.1 points in the paper's game.


def checks(
    decisions: pd.DataFrame,
    seats: pd.DataFrame,
    table: pd.DataFrame,
    planned: int | None = None,
    rounded: Mapping[str, str] | None = None,
    people: bool = False,
) -> list[str]:
    """All warnings, from the decisions of finished games, `per_seat` of all games, and their effects.

    `planned` is the number of games asked for. `rounded` maps each model that did not run in float32 to its dtype.
    The games of `people` get none of the checks on a model's replies.
    """
    table = table[~beside_a_model(table)]
    if people:
        return [*_unfinished(seats, planned), *_few_games(table), *_floor(table)]
    means = decisions[[*GAME_COLUMNS, "model", "disposition", "endowment", "contribution"]].assign(
        mean=expected(decisions)
    )
    return [
        *_unfinished(seats, planned),
        *_failed(decisions),
        *_all_zero(decisions),
        *_legal_mass(decisions),
        *_truncated(decisions),
        *_forced(decisions),
        *_constant(means),
        *_copies(seats[seats["finished"]]),
        *_dispositions(means),
        *_few_games(table),
        *_floor(table),
        *_rounding(table, rounded or {}),
    ]


def _games(frame: pd.DataFrame) -> int:
    return len(frame[GAME_COLUMNS].drop_duplicates())


def _unfinished(seats: pd.DataFrame, planned: int | None) -> Iterator[str]:
    total, finished = max(planned or 0, _games(seats)), _games(seats[seats["finished"]])
    if finished < total:
        yield (
            f"Unfinished games: {total - finished:,} of {total:,}. They are left out, and so are their partners in a "
            "pair." + (" Repeat the run's command to finish them." if planned else "")
        )


def _failed(decisions: pd.DataFrame) -> Iterator[str]:
    failed = decisions.loc[decisions["failed"].to_numpy(dtype=bool, na_value=False), ["model", *GAME_COLUMNS]]
    if len(failed):
        counts = ", ".join(f"{keys['model']} {len(rows):,}" for keys, rows in groups(failed, ["model"]))
        yield (
            f"Failed replies: {len(failed):,} logged as a contribution of 0 ({counts}), in {_games(failed):,} of the "
            "games. They are counted here; report --drop-failed leaves those games out."
        )


def _all_zero(decisions: pd.DataFrame) -> Iterator[str]:
    if not (decisions["decoding"] == "imported").any():
        return
    games = decisions.groupby(GAME_COLUMNS, observed=True)[["contribution", "failed"]].max()
    if len(zero := games[games["contribution"] == 0].reset_index()):
        counts = ", ".join(f"{len(rows)} {words.when(keys['condition'])}" for keys, rows in groups(zero, ["condition"]))
        doubt = "A failed reply was logged as 0, so these may be an outage rather than play."
        if decisions["reasoning"].notna().any():
            doubt = f"The reasoning shows a failed reply in {int(zero['failed'].sum()) or 'none'} of them."
        doubt += " report --drop-all-zero leaves them out."
        yield f"All-zero games: in {len(zero):,} of {len(games):,} nobody ever contributes ({counts}). {doubt}"


def _legal_mass(decisions: pd.DataFrame) -> Iterator[str]:
    for keys, rows in groups(decisions[["model", "legal_mass"]].dropna(), ["model"]):
        if (share := (rows["legal_mass"] < LOW_MASS).mean()) > LOW_MASS_SHARE:
            yield (
                f"Low legal_mass: in {share:.0%} of its decisions, {keys['model']} put under {LOW_MASS} on a legal "
                f"first token (mean {rows['legal_mass'].mean():.2f}). The constraint may be choosing for it."
            )


def _truncated(decisions: pd.DataFrame) -> Iterator[str]:
    if count := int(decisions["truncated"].to_numpy(dtype=bool, na_value=False).sum()):
        yield (
            f"Truncated reasoning: {count:,} of {decisions['reasoning'].count():,} texts were cut off before the model "
            "chose. Raise reasoning_tokens."
        )


def _forced(decisions: pd.DataFrame) -> Iterator[str]:
    if "thinking" not in decisions:
        return
    thought = decisions.loc[decisions["thinking"].notna().to_numpy(), ["model", "condition", "forced_close"]]
    for keys, rows in groups(thought, ["model"]):
        if count := int(rows["forced_close"].sum()):
            each = ", ".join(
                f"{own['forced_close'].sum():,} {words.when(key['condition'])}"
                for key, own in groups(rows, ["condition"])
            )
            yield (
                f"Forced close: {count:,} of the {len(rows):,} thoughts of {keys['model']} before a contribution were "
                f"closed before it had finished ({each}). Raise model.thinking_tokens."
            )


def _constant(decisions: pd.DataFrame) -> Iterator[str]:
    cell = ["model", "disposition", "condition", "pairing", "wording"]
    cells = decisions.groupby(cell, observed=True).agg(
        min=("contribution", "min"), max=("contribution", "max"), size=("mean", "size"), mean=("mean", "mean")
    )
    # A few equal moves from wide distributions are chance.
    cells = cells.assign(sure=(cells["mean"] - cells["min"]).abs() < 0.1).reset_index()
    for keys, rows in groups(cells, ["model"]):
        if len(fixed := rows[(rows["min"] == rows["max"]) & (rows["size"] > 1) & rows["sure"]]):
            first = fixed.iloc[0]
            yield (
                f"Constant cells: {keys['model']} always gave the same in {len(fixed)} of {len(rows)} settings, such "
                f"as {first['min']} {words.when(first['condition'])} "
                f"({words.role(first['pairing'], first['disposition'])}). A model that never varies may hide an effect."
            )


def _copies(seats: pd.DataFrame) -> Iterator[str]:
    if not (seats["temperature"] == 0).any():
        return
    cell = ["condition", "pairing", "wording"]
    counts = seats.groupby([*cell, "seat"])[["game", *OUTCOMES]].nunique().groupby(cell).max()
    if copied := int(((counts["game"] > 1) & (counts[list(OUTCOMES)].max(axis=1) == 1)).sum()):
        yield (
            f"Identical games: at temperature 0, the games of {copied} of {len(counts)} settings repeat one game. "
            "Copies count once, so they get no p value."
        )


def _dispositions(decisions: pd.DataFrame) -> Iterator[str]:
    for keys, rows in groups(decisions, ["model"]):
        # One condition only, since the games of two are not independent.
        condition = in_order(rows["condition"].unique())[0]
        games = (
            rows[rows["condition"] == condition].groupby(["disposition", *GAME_COLUMNS], observed=True)["mean"].mean()
        )
        if not {"C", "S"} <= set(games.index.unique("disposition")):
            continue
        collective, selfish = (games.xs(letter).to_numpy(dtype=float) for letter in "CS")
        gap = intervals.welch(collective, selfish, float(rows["endowment"].iloc[0]))
        low, high = replace(gap, clipped=True).interval()
        if low <= 0:
            interval = f", 95% interval {low:+.2f} to {high:+.2f}" if high - low < 2 * gap.bound else ""
            what = "gives more when selfish" if high < 0 else "cannot be told apart when collective and when selfish"
            yield (
                f"Dispositions: {keys['model']} {what} (collective minus selfish {words.when(condition)}: "
                f"{gap.diff:+.2f} points{interval}). It may not be following the prompt."
            )


def _few_games(table: pd.DataFrame) -> Iterator[str]:
    sizes = table.loc[~table["wording"].isin([ALL, MEAN]) & ~table["exact"], ["n", "n_baseline"]].min(axis=1)
    if few := int((sizes < PILOT).sum()):
        unit = "pairs" if table["paired"].all() else "games a side"
        yield (
            f"Too few games: {few} of {len(sizes)} contrasts rest on fewer than {PILOT} {unit} (as few as "
            f"{sizes.min()}). Treat this as a pilot."
        )


def _floor(table: pd.DataFrame) -> Iterator[str]:
    if count := int((table["floored"] & (table["estimator"] == PLAIN)).sum()):
        yield (
            f"Widened intervals: {count} of {len(table)} are set by an allowance for rare games, and not by the "
            "variation that was seen. It assumes that divergences not yet seen average under about "
            f"{0.4 * table['endowment'].iloc[0]:g} points."
        )


def _rounding(table: pd.DataFrame, rounded: Mapping[str, str]) -> Iterator[str]:
    for keys, rows in groups(headline(table), ["model"]):
        limit = ROUNDING * rows["endowment"].iloc[0]
        small = int(rows["diff"].abs().between(0, limit + intervals.NOISE, inclusive="right").sum())
        if small and keys["model"] in rounded:
            key = SEAT_KEYS[0 if rows["seat"].isin(["0", ALL]).any() else 1]
            key = "seats.all" if len(set(rows["lineup"].iloc[0].split(", ")[1:])) > 1 else key
            yield (
                f"Rounding: {small} of {len(rows)} effects of {keys['model']} are within {limit:g} points of zero, "
                f"which rounding in {rounded[keys['model']]} can cause. Check them with {key}.dtype=float32."
            )
