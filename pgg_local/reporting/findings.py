"""The section that says what came out, in plain words."""

from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.checks import ROUNDING
from pgg_local.analysis.contrasts import BASELINE, NAME, many_names
from pgg_local.analysis.distributions import expected
from pgg_local.analysis.games import ALL, MEAN, SANCTIONS, disposition_name, in_order
from pgg_local.analysis.verdicts import verdicts
from pgg_local.reporting import exports
from pgg_local.reporting.blocks import Block, Finding, Section
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.doubts import rounded
from pgg_local.reporting.labels import told_by_seat
from pgg_local.reporting.pattern import first_contrast, main_rows, opener, pattern, shown

QUESTION = "Self, or any name?"


def section(report: Report) -> Section:
    answers = [_verdicts(one) for one in report.experiments]
    # One answer for all, as in the paper's data, is said once.
    shared = len(answers) > 1 and all(answer == answers[0] for answer in answers)
    blocks: list[Block] = [*answers[0]] if shared else []
    for one, answer in zip(report.experiments, answers, strict=True):
        blocks += report.heading(one)
        blocks += [*_effects(one), *([] if shared else answer)]
    return Section("Findings", blocks or [Finding("There are no games to report on,", "so there is nothing to find.")])


def _effects(one: Experiment) -> Iterator[Block]:
    if main_rows(one.effects["contribution"]).empty:
        yield _nothing_compared(one)
    for model in one.subjects:
        if len(rows := main_rows(one.effects["contribution"], model)):
            first = first_contrast(rows)
            sentences = [*_sizes(first), *_extrapolation(one, model, first), *_flagged(one, model, first)]
            sentences += told_by_seat(one, first["condition"].iloc[0], model)
            more, first_round = list(_other_contrasts(one, rows)), list(_first_round(one, model))
            if _too_few(first):  # The first round is then all that is known.
                sentences = first_round + sentences
            else:
                more += first_round
            yield Finding(_headline(one, model, first), " ".join(sentences))
            if more:
                yield (f"{one.short(model)}: " if len(one.subjects) > 1 else "") + " ".join(more)


def _headline(one: Experiment, model: str, rows: pd.DataFrame) -> str:
    start, name = words.capital(opener(*rows.iloc[0][["condition", "baseline"]])), one.short(model)
    tested = rows[rows["p"].notna()]
    if tested.empty:
        return f"{name} repeats one game in each setting, so there is no test to make."
    if found := pattern(rows, name):
        return f"{start}, {found}." if found.startswith(name) or len(one.models) == 1 else f"{name}: {start}, {found}."
    if _too_few(rows):
        when = words.when(rows["condition"].iloc[0])
        return f"{name} has played too few games to show whether it gives more or less {when}."
    if (rows["diff"] == 0).all():
        return f"{start}, {name} gave no more and no less."
    return f"{start}, {name} is not shown to give more or less."


def _too_few(rows: pd.DataFrame) -> bool:
    """Whether no shift is shown, and some interval is too wide to say anything."""
    return shown(rows).empty and bool((rows["ci_high"] - rows["ci_low"] >= rows["endowment"]).any())


def _sizes(rows: pd.DataFrame) -> Iterator[str]:
    repeated, tested, found = rows[rows["p"].isna()], rows[rows["p"].notna()], shown(rows)
    than = f"Against play {words.when(rows['baseline'].iloc[0])}"
    if rows["wording"].isin([MEAN, ALL]).any():
        than += ", and on average over the wordings played"
    if len(tested) and (rows["diff"] == 0).all():
        yield f"{than}, the difference in these games is exactly 0 in every setting."
    elif len(tested):
        among = found if len(found) else tested
        top = among.iloc[int(among["diff"].abs().argmax())]
        diff, low, high = (exports.signed(top[key]) for key in ("diff", "ci_low", "ci_high"))
        what = ("largest " if len(among) > 1 else "") + ("shift" if len(found) else "difference")
        doubt = "it may well be chance" if _too_few(rows.loc[[top.name]]) else f"95% interval {low} to {high}"
        yield f"{than}, the {what} is {diff} points a round ({top['cell']}; {doubt})."
        if len(found) and (still := sorted({*tested["letter"]} - {*found["letter"]}, key=words.letter_order)):
            yield f"No shift is shown for {words.listed(map(disposition_name, still), 'or')} players."
    if len(repeated):
        start = "Where one game repeats there is no test to make, and" if len(tested) else f"{than},"
        yield f"{start} the difference is {_listed(repeated)}."


def _other_contrasts(one: Experiment, rows: pd.DataFrame) -> Iterator[str]:
    """The contrasts after the first. Those with one pattern share a sentence."""
    _, *rest = rows.groupby(["condition", "baseline"], sort=False)
    found: dict[str, list[str]] = {}
    for (condition, baseline), own in rest:
        found.setdefault(pattern(own, "it"), []).append(opener(str(condition), str(baseline)))
    silent = found.pop("", None)
    yield from (f"{words.capital(words.listed(starts, 'or'))}, {text}." for text, starts in found.items())
    if silent and not many_names(one.seats["condition"]) and rows["p"].notna().any():
        yield "No other contrast shows a difference in contributions."


def _first_round(one: Experiment, model: str) -> Iterator[str]:
    rows = first_contrast(main_rows(one.first_round, model))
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
        return "0" if len(rows) == 1 else "0 in every setting"
    if len(rows) > 3:
        low, high = map(exports.signed, (rows["diff"].min(), rows["diff"].max()))
        return f"from {low} to {high} points in {len(rows)} settings"
    units = [" points", "", ""]
    each = zip(rows["diff"], units, rows["cell"], strict=False)
    return words.listed(f"{exports.signed(diff)}{unit} ({cell})" for diff, unit, cell in each)


def _extrapolation(one: Experiment, model: str, played: pd.DataFrame) -> Iterator[str]:
    if (played["wording"] == MEAN).any() and (found := pattern(played, "it")):
        wider = pattern(first_contrast(main_rows(one.effects["contribution"], model, ALL)), "it")
        then = "the same holds" if wider == found else wider or "no shift is shown"
        yield f"Extrapolated to other wordings like these, {then}."


def _flagged(one: Experiment, model: str, rows: pd.DataFrame) -> Iterator[str]:
    """Say where the finding would be another without the games that the checks flag."""
    for flag, (count, table) in one.without.items():
        rest = first_contrast(main_rows(table, model))
        if count and shifted_cells(rest) != shifted_cells(rows):
            then = pattern(rest, "it") or "no shift is shown"
            yield f"This rests on flagged games: without the {count:,} {flag}, {then}."


def shifted_cells(rows: pd.DataFrame) -> set[tuple[str, str, bool]]:
    return {(row["pairing"], row["seat"], row["diff"] > 0) for row in shown(rows).to_dict("records")}


def _verdicts(one: Experiment) -> list[Finding]:
    table = one.effects["contribution"]
    if not ((table["condition"] == NAME) & (table["baseline"] == BASELINE) & table["diff"].notna()).any():
        return []
    question = f"{QUESTION[:-1]}, in contributions?" if SANCTIONS.keys() & one.effects.keys() else QUESTION
    found = sorted(verdicts(table, one.run.smallest_effect), key=lambda verdict: one.models.index(verdict.model))
    if len({(verdict.reading, verdict.sentence) for verdict in found}) == 1:
        return [Finding(question, found[0].sentence, found[0].reading)]
    return [Finding(f"{question} For {one.short(each.model)}:", each.sentence, each.reading) for each in found]


def _nothing_compared(one: Experiment) -> Finding:
    if one.decisions.empty:
        return Finding("No game has finished,", "so nothing is compared yet.")
    if one.run.of_people:
        return Finding(f"People contribute {one.decisions['contribution'].mean():.2f} points on average.", "")
    means = pd.Series(expected(one.decisions)).groupby(one.decisions["condition"].to_numpy()).mean()
    played = words.listed(f"{means[condition]:.2f} {words.when(condition)}" for condition in in_order(means.index))
    why = (
        f"Nothing is compared: that takes finished games under {BASELINE} and another condition, or under both sides "
        "of a pair listed in contrasts."
    )
    return Finding(f"The mean contribution is {played}.", why)
