"""The pattern in one model's effects, in words. Only a shift that survives Holm's correction is named."""

from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.contrasts import BASELINE, many_names
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, DISPOSITIONS, MEAN
from pgg_local.analysis.intervals import ALPHA

_MOST_NAMED = 3


def main_rows(table: pd.DataFrame, model: str | None = None, pooled: str = MEAN) -> pd.DataFrame:
    """A row for each contrast and cell, with the `cell` in words. Many control names are left to their own section."""
    rows = with_cells(headline(table, pooled).dropna(subset="diff"))
    rows = rows[~rows["condition"].isin(many_names(rows["condition"]))]
    return rows[rows["model"] == model] if model else rows


def with_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` with each one's `cell` in words, its own disposition's `letter`, and the cell's `place` in their order."""
    keys = list(zip(rows["model"], rows["pairing"], rows["seat"], strict=True))
    names = {model: words.cells(key[1:] for key in keys if key[0] == model) for model in rows["model"].unique()}
    order = sorted({key[1:] for key in keys}, key=lambda key: words.cell_order(*key))
    return rows.assign(
        cell=[names[key[0]][key[1:]] for key in keys],
        letter=[words.own_letter(*key[1:]) for key in keys],
        place=[order.index(key[1:]) for key in keys],
    )


def first_contrast(rows: pd.DataFrame) -> pd.DataFrame:
    keys = rows[["condition", "baseline"]]
    return rows[(keys == keys.iloc[0]).all(axis=1)] if len(rows) else rows


def shown(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["p_holm"] < ALPHA]


def opener(condition: str, baseline: str) -> str:
    """How a sentence on a contrast starts, such as "told its own name"."""
    start = words.when(condition).removeprefix("when ")
    return start if baseline == BASELINE else f"{start} rather than {words.when(baseline).removeprefix('when ')}"


def pattern(rows: pd.DataFrame, subject: str | None = None) -> str:
    """Such as "collective players give less and selfish ones more", or "" where no shift is shown.

    `rows` are one model's `main_rows` of one contrast. `subject` stands for the players where the disposition makes
    no difference.
    """
    found = shown(rows)
    if found.empty:
        return ""
    if subject and rows["letter"].nunique() == 1:
        return f"{subject} gives {_ways(rows)}"
    if len(rows) == len(found) and (found["diff"] > 0).nunique() == 1 and rows["letter"].nunique() > 1:
        start = f"{subject} gives" if subject else "players give"
        return f"{start} {_way(found)} in every disposition played"
    parts: list[str] = []
    for letter in sorted(found["letter"].unique(), key=words.letter_order):
        who = f"players of persona {letter}" + ("" if parts else " give")
        if letter in DISPOSITIONS:
            who = f"{DISPOSITIONS[letter]} {'ones' if parts else 'players give'}"
        parts.append(f"{who} {_ways(rows[rows['letter'] == letter])}")
    return "; ".join(parts) if any(" and " in part or "," in part for part in parts) else words.listed(parts)


def _way(rows: pd.DataFrame) -> str:
    return "more" if rows["diff"].iloc[0] > 0 else "less"


def _ways(rows: pd.DataFrame) -> str:
    """The directions shown in the cells of one disposition, each with its places unless it holds in all."""
    found = shown(rows)
    sides = sorted((own for own in (found[found["diff"] < 0], found[found["diff"] > 0]) if len(own)), key=len)
    return ", but ".join(" ".join([_way(own), *_where(own, rows)]) for own in reversed(sides))


def _where(own: pd.DataFrame, rows: pd.DataFrame) -> Iterator[str]:
    if len(own) == len(rows):
        return
    own, rest = own.sort_values("place"), rows.drop(own.index)
    here, elsewhere = ([words.partners(*key) for key in each[["pairing", "letter"]].to_numpy()] for each in (own, rest))
    if not set(here) & set(elsewhere) and len(set(here)) <= _MOST_NAMED:
        yield f"with {words.listed(dict.fromkeys(here), 'or')} partners"
    elif not {*own["seat"]} & {*rest["seat"], ALL} and own["seat"].nunique() <= _MOST_NAMED:
        yield f"in the {words.listed(map(words.ordinal, own['seat'].unique()), 'or')} seat"
    else:
        yield f"in {len(own)} of {len(rows)} settings"
