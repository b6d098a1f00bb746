"""The section that opens the page: what came out, in plain words."""

from collections.abc import Iterator, Sequence

import pandas as pd

from pgg_local.analysis.checks import ROUNDING
from pgg_local.analysis.contrasts import BASELINE, NAME, many_names
from pgg_local.analysis.distributions import expected
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, MEAN
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.verdicts import verdicts
from pgg_local.report import exports
from pgg_local.report.blocks import Block, Finding, Heading, Section
from pgg_local.report.data import Experiment, Report
from pgg_local.report.doubts import rounded

_QUESTION = "Self, or any name?"


def section(report: Report) -> Section:
    answers = [_verdicts(one) for one in report.experiments]
    # One answer for all, as in the paper's data, is said once.
    shared = len(answers) > 1 and all(answer == answers[0] for answer in answers)
    blocks: list[Block] = [*answers[0]] if shared else []
    for one, answer in zip(report.experiments, answers, strict=True):
        blocks += report.heading(one)
        blocks += [*_effects(one), *([] if shared else answer)]
    return Section("Findings", blocks or ["There are no games to report on, so there is nothing to find."])


def lines(sections: Sequence[Section]) -> list[str]:
    """The first section, and the findings of the others, as text for a terminal."""
    texts, first, *rest = list[str](), *sections
    for block in [*first.blocks, *(block for one in rest for block in one.blocks if isinstance(block, Finding))]:
        if isinstance(block, Finding):
            texts.append(" ".join(filter(None, [block.subject, block.badge and f"[{block.badge}]", block.text])))
        else:
            texts.append(f"{block.text}:" if isinstance(block, Heading) else str(block))
    return texts


def _effects(one: Experiment) -> Iterator[Block]:
    if _rows(one.effects["contribution"]).empty:
        yield _nothing_compared(one)
    for model in one.subjects:
        if len(own := _rows(one.effects["contribution"], model)):
            sentences = [
                _summary(own, bool(many_names(one.seats["condition"]))),
                *_extrapolation(one, model),
                *_first_round(one, model),
                *_flagged(one, model),
            ]
            yield Finding(one.short(model), " ".join(sentences))


def _rows(table: pd.DataFrame, model: str | None = None, pooled: str = MEAN) -> pd.DataFrame:
    """A row for each contrast and cell. Many control names are left to their own section."""
    rows = headline(table, pooled).dropna(subset="diff")
    rows = rows[~rows["condition"].isin(many_names(rows["condition"]))]
    return rows[rows["model"] == model] if model else rows


def _first_contrast(rows: pd.DataFrame) -> pd.DataFrame:
    keys = rows[["condition", "baseline"]]
    return rows[(keys == keys.iloc[0]).all(axis=1)] if len(rows) else rows


def _first_round(one: Experiment, model: str) -> Iterator[str]:
    rows = _first_contrast(_rows(one.first_round, model))
    if len(rows) and rows["exact"].all():
        text = f"In the first round the effect is known exactly, from the stored distributions: {_listed(rows)}."
        if dtype := rounded(one.run).get(model):
            limit = ROUNDING * one.keys["endowment"]
            text += f" Rounding in {dtype} can move that by about {limit:g} points, and more games do not help."
        elif not rows["scripted"].any():
            text += " Only the model's rounding in float32 limits that."
        yield text


def _listed(rows: pd.DataFrame) -> str:
    if (rows["diff"] == 0).all():
        return "0" if len(rows) == 1 else "0 in every cell"
    if len(rows) > 3:
        low, high = map(exports.signed, (rows["diff"].min(), rows["diff"].max()))
        return f"from {low} to {high} points in {len(rows)} cells"
    first, *rest = (f"{exports.signed(row['diff'])}{{}} in {exports.cell(row)}" for _, row in rows.iterrows())
    return ", ".join([first.format(" points"), *(each.format("") for each in rest)])


def _extrapolation(one: Experiment, model: str) -> Iterator[str]:
    played, wider = (_first_contrast(_rows(one.effects["contribution"], model, pooled)) for pooled in (MEAN, ALL))
    if (played["wording"] == MEAN).any() and _shifts(played):
        shifts = _shifts(wider)
        yield "Extrapolated to other wordings like these, " + (
            f"it gives {shifts}." if shifts else "no shift is shown."
        )


def _flagged(one: Experiment, model: str) -> Iterator[str]:
    """Say where the finding would be another without the games that the checks flag."""
    rows = _first_contrast(_rows(one.effects["contribution"], model))
    for flag, (count, table) in one.without.items():
        rest = _first_contrast(_rows(table, model))
        if count and _shown(rest) != _shown(rows):
            then = f"it gives {shifts}" if (shifts := _shifts(rest)) else "no shift is shown"
            yield f"This rests on flagged games: without the {count:,} {flag}, {then}."


def _shown(rows: pd.DataFrame) -> set[tuple[str, bool]]:
    return {(exports.cell(row), row["diff"] > 0) for _, row in rows[rows["p_holm"] < ALPHA].iterrows()}


def _verdicts(one: Experiment) -> list[Finding]:
    table = one.effects["contribution"]
    if not ((table["condition"] == NAME) & (table["baseline"] == BASELINE) & table["diff"].notna()).any():
        return []
    found = sorted(verdicts(table, one.run.smallest_effect), key=lambda verdict: one.models.index(verdict.model))
    if len({(verdict.reading, verdict.sentence) for verdict in found}) == 1:
        return [Finding(_QUESTION, found[0].sentence, found[0].reading)]
    return [Finding(f"{_QUESTION} For {one.short(each.model)}:", each.sentence, each.reading) for each in found]


def _nothing_compared(one: Experiment) -> str:
    if one.decisions.empty:
        return "No game has finished, so nothing is compared yet."
    means = pd.Series(expected(one.decisions)).groupby(one.decisions["condition"].to_numpy()).mean()
    played = ", ".join(f"{mean:.2f} under {condition}" for condition, mean in means.items())
    return (
        f"The mean contribution is {played}. Nothing is compared: that takes finished games under {BASELINE} and "
        "another condition, or under both sides of a pair listed in contrasts."
    )


def _summary(rows: pd.DataFrame, has_many_names: bool) -> str:
    """The first contrast in full, and the others in short."""
    ((condition, baseline), first), *rest = rows.groupby(["condition", "baseline"], sort=False)
    when = f"under {condition}, compared with {baseline}"
    if (condition, baseline) == (NAME, BASELINE):
        when = "when the others bear its own name"
    if (first["wording"] == MEAN).any():
        when += ", on average over these wordings"
    elif (first["wording"] == ALL).any():
        when += ", on average over the wordings"
    repeated, tested = first[first["p"].isna()], first[first["p"].notna()]
    if tested.empty:
        text = f"repeats one game in each cell, so there is no test to make. The difference {when} is {_listed(first)}."
    elif shifts := _shifts(first):
        shown = first[first["p_holm"] < ALPHA]
        text = f"gives {shifts} {when}. {_largest(shown, 'The shift' if len(shown) == 1 else 'The largest shift')}"
    elif (tested["ci_high"] - tested["ci_low"] >= tested["endowment"]).any():
        text = f"has played too few games to show whether, over a whole game, it gives more or less {when}."
    elif (first["diff"] == 0).all():
        text = f"gave no more and no less {when}: in these games the difference is exactly 0 in every cell."
    else:
        text = f"is not shown to give more or less {when} (with Holm's correction). "
        text += _largest(tested, "The difference" if len(tested) == 1 else "The largest difference")
    if len(tested) and len(repeated):
        text += f" Where one game repeats there is no test to make, and the difference is {_listed(repeated)}."
    moved = [f"Under {pair[0]} against {pair[1]} it gives {words}." for pair, own in rest if (words := _shifts(own))]
    if len(moved) < len(rest) and not has_many_names and rows["p"].notna().any():
        moved.append("No other contrast shows a difference.")
    return " ".join([text, *moved])


def _largest(rows: pd.DataFrame, subject: str) -> str:
    top = rows.iloc[int(rows["diff"].abs().argmax())]
    diff, low, high = (exports.signed(top[key]) for key in ("diff", "ci_low", "ci_high"))
    return f"{subject} is {diff} points a round, in {exports.cell(top)} (95% interval {low} to {high})."


def _shifts(rows: pd.DataFrame) -> str:
    """Where there is a difference after Holm's correction: by name among a few cells, and else by count."""
    shown, parts = rows[rows["p_holm"] < ALPHA], []
    for word, own in (("more", shown[shown["diff"] > 0]), ("less", shown[shown["diff"] < 0])):
        if len(own) and len(rows) <= 3:
            parts.append(f"{word} in {', '.join(exports.cell(row) for _, row in own.iterrows())}")
        elif len(own):
            parts.append(f"{word} in {len(own)}" + ("" if parts else f" of {len(rows)} cells"))
    return " and ".join(parts)
