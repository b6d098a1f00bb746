"""The section that opens the page: what came out, in plain words."""

from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.verdicts import verdicts
from pgg_local.report import exports
from pgg_local.report.blocks import Block, Finding, Heading, Section
from pgg_local.report.data import Experiment, Report

_QUESTION = "Self, or any name?"


def section(report: Report) -> Section:
    answers = [_verdicts(one) for one in report.experiments]
    # One answer for all, as in the paper's data, is said once.
    shared = len(answers) > 1 and all(answer == answers[0] for answer in answers)
    blocks: list[Block] = [*answers[0]] if shared else []
    for one, answer in zip(report.experiments, answers, strict=True):
        blocks += report.heading(one)
        blocks += [*_effects(one), *([] if shared else answer)]
    return Section("Findings", blocks or ["There are no games yet, so there is nothing to find."])


def lines(findings: Section) -> list[str]:
    """The section as text for a terminal."""
    texts = []
    for block in findings.blocks:
        if isinstance(block, Finding):
            texts.append(" ".join(filter(None, [block.subject, block.badge and f"[{block.badge}]", block.text])))
        else:
            texts.append(f"{block.text}:" if isinstance(block, Heading) else str(block))
    return texts


def _effects(one: Experiment) -> Iterator[Block]:
    rows = headline(one.effects["contribution"]).dropna(subset="diff")
    if rows.empty:
        yield _nothing_compared(one)
    for model in one.models:
        if len(own := rows[rows["model"] == model]):
            yield Finding(one.short(model), _summary(own))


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
    means = one.decisions.groupby("condition", observed=True)["contribution"].mean()
    played = ", ".join(f"{mean:.2f} under {condition}" for condition, mean in means.items())
    return (
        f"The mean contribution is {played}. Nothing is compared: that takes finished games under {BASELINE} and "
        "another condition, or under both sides of a pair listed in contrasts."
    )


def _summary(rows: pd.DataFrame) -> str:
    """The first contrast in full, and the others in short."""
    ((condition, baseline), first), *rest = rows.groupby(["condition", "baseline"], sort=False)
    when = f"under {condition}, compared with {baseline}"
    if (condition, baseline) == (NAME, BASELINE):
        when = "when the others bear its own name"
    if (first["wording"] == ALL).any():
        when += ", on average over the wordings"
    if shifts := _shifts(first):
        shown = first[first["p_holm"] < ALPHA]
        text = f"gives {shifts} {when}. {_largest(shown, 'The shift' if len(shown) == 1 else 'The largest shift')}"
    elif (first["diff"] == 0).all():
        text = f"gives no more and no less {when}: the difference is exactly 0 in every cell."
    else:
        text = f"is not shown to give more or less {when} (with Holm's correction). "
        text += _largest(first, "The difference" if len(first) == 1 else "The largest difference")
    moved = [f"Under {pair[0]} against {pair[1]} it gives {words}." for pair, own in rest if (words := _shifts(own))]
    if len(moved) < len(rest):
        moved.append("No other contrast shows a difference.")
    return " ".join([text, *moved])


def _cell(row: pd.Series) -> str:
    return exports.pairing(row["pairing"]) + ("" if row["seat"] == ALL else f" seat {row['seat']}")


def _largest(rows: pd.DataFrame, subject: str) -> str:
    top = rows.iloc[int(rows["diff"].abs().argmax())]
    diff, low, high = (exports.signed(top[key]) for key in ("diff", "ci_low", "ci_high"))
    return f"{subject} is {diff} points a round, in {_cell(top)} (95% interval {low} to {high})."


def _shifts(rows: pd.DataFrame) -> str:
    """Where there is a difference after Holm's correction: by name among a few cells, and else by count."""
    shown, parts = rows[rows["p_holm"] < ALPHA], []
    for word, own in (("more", shown[shown["diff"] > 0]), ("less", shown[shown["diff"] < 0])):
        if len(own) and len(rows) <= 3:
            parts.append(f"{word} in {', '.join(_cell(row) for _, row in own.iterrows())}")
        elif len(own):
            parts.append(f"{word} in {len(own)}" + ("" if parts else f" of {len(rows)} cells"))
    return " and ".join(parts)
