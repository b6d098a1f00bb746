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
    blocks: list[Block] = []
    for one in report.experiments:
        blocks += [Heading(report.title(one))] if len(report.experiments) > 1 else []
        blocks += _findings(one)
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


def _findings(one: Experiment) -> Iterator[Block]:
    table = one.effects["contribution"]
    rows = headline(table).dropna(subset="diff")
    if rows.empty:
        yield _nothing_compared(one)
        return
    for model in one.models:
        if len(own := rows[rows["model"] == model]):
            yield Finding(one.short(model), _summary(own))
    if not ((rows["condition"] == NAME) & (rows["baseline"] == BASELINE)).any():
        return
    found = verdicts(table, one.run.smallest_effect)
    if len({(verdict.reading, verdict.sentence) for verdict in found}) == 1:
        yield Finding(_QUESTION, found[0].sentence, found[0].reading)
        return
    for verdict in sorted(found, key=lambda verdict: one.models.index(verdict.model)):
        yield Finding(f"{_QUESTION} For {one.short(verdict.model)}:", verdict.sentence, verdict.reading)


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
    contrasts = dict(list(rows.groupby(["condition", "baseline"], sort=False)))
    (condition, baseline), first = next(iter(contrasts.items()))
    when = f"under {condition} than under {baseline}"
    if (condition, baseline) == (NAME, BASELINE):
        when = "when the others bear its own name than when they have none"
    if shifts := _shifts(first):
        text = f"gives {shifts} {when}."
        first = first[first["p_holm"] < ALPHA]
    elif (first["diff"] == 0).all():
        text = f"gives no more and no less {when}: the difference is exactly 0 in every cell."
    else:
        text = f"is not shown to give more or less {when}, after Holm's correction."
    if (first["diff"] != 0).any():
        top = first.iloc[int(first["diff"].abs().argmax())]
        cell = exports.pairing(top["pairing"]) + ("" if top["seat"] == ALL else f", seat {top['seat']}")
        diff, low, high = (exports.signed(top[key]) for key in ("diff", "ci_low", "ci_high"))
        which = "largest of these differences" if shifts else "largest difference"
        text += f" The {which} is {diff} points a round, in {cell} (95% interval {low} to {high})."
    rest = list(contrasts.items())[1:]
    moved = [f"{words} under {pair[0]} than {pair[1]}" for pair, own in rest if (words := _shifts(own))]
    if moved:
        text += f" It gives {'; '.join(moved)}."
    if len(moved) < len(rest):
        text += " No other contrast shows a difference."
    return text


def _shifts(rows: pd.DataFrame) -> str:
    shown = rows.loc[rows["p_holm"] < ALPHA, "diff"]
    counts = [(word, int(count)) for word, count in (("more", (shown > 0).sum()), ("less", (shown < 0).sum())) if count]
    if len(rows) == 1:
        return counts[0][0] if counts else ""
    return " and ".join(f"{word} in {count}" for word, count in counts) + f" of {len(rows)} cells" if counts else ""
