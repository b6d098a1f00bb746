"""The section that says what came out, in plain words. `analysis.claims` says what each sentence takes."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from pgg_local.analysis import claims
from pgg_local.analysis.contrasts import BASELINE, NAME, many_names
from pgg_local.analysis.effects import bounds, headline, is_known
from pgg_local.analysis.games import ALL, DISPOSITIONS, MEAN, disposition_name, in_order, mean_over_orders
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.verdicts import Reading
from pgg_local.reporting import words
from pgg_local.reporting.blocks import Block, Finding, Priority, Section
from pgg_local.reporting.gather import Experiment, Report, expected_by_game
from pgg_local.reporting.verdicts import verdicts

#: How far rounding below float32 can move an effect, as a share of its range: 0.1 points in the paper's game.
ROUNDING = 0.01
_MOST_NAMED, _MOST_LABELS = 3, 4


def section(report: Report) -> Section:
    if not report.experiments:
        nothing = Finding("There are no games to report on,", "so there is nothing to find.", priority=Priority.EFFECTS)
        return Section("Findings", [nothing])
    answers = list(map(_verdicts, report.experiments))
    if len(report.experiments) == 1:
        return Section("Findings", list(map(_leading, [*_effects(report.experiments[0]), *answers[0]])))
    is_shared = all(answer == answers[0] for answer in answers)  # As in the paper's data. It is then said once.
    folds = {
        report.heading(experiment): [*_effects(experiment), *([] if is_shared else answer)]
        for experiment, answer in zip(report.experiments, answers, strict=True)
    }
    return Section("Findings", answers[0] if is_shared else [], folds)


def _leading(block: Block) -> Block:
    """A lone experiment's findings open the page, but for a verdict that tells nothing."""
    if isinstance(block, Finding) and block.badge != Reading.CANNOT_TELL:
        return replace(block, priority=Priority.EFFECTS)
    return block


def _verdicts(experiment: Experiment) -> list[Finding]:
    table = experiment.of_subjects(experiment.main)
    if not ((table["condition"] == NAME) & (table["baseline"] == BASELINE) & table["diff"].notna()).any():
        return []
    question = "Self, or any name" + (f", in {experiment.terms.plural}?" if len(experiment.outcomes) > 1 else "?")
    answers = verdicts(table, experiment.run.smallest_effect)
    answers.sort(key=lambda verdict: experiment.models.index(verdict.model))
    if len({(reading, sentence) for _, reading, sentence in answers}) == 1:
        return [Finding(question, answers[0].sentence, answers[0].reading)]
    return [Finding(f"{question} For {experiment.short(model)}:", text, reading) for model, reading, text in answers]


def _effects(experiment: Experiment) -> Iterator[Block]:
    main = main_rows(experiment.main)
    if main.empty:
        yield _nothing_compared(experiment)
    for model in experiment.subjects:
        rows = main[main["model"] == model]
        if len(rows):
            first = first_contrast(rows)
            sentences = [*_extrapolation(experiment, model, first), *rests_on_flagged_games(experiment, model, first)]
            sentences += _told_by_seat(experiment, model, first["condition"].iloc[0])
            yield _finding(experiment, first, sentences)
            more = " ".join([*_other_contrasts(experiment, rows), *_first_round(experiment, model, rows)])
            if more:
                yield f"{experiment.short(model)}: {more}" if len(experiment.subjects) > 1 else more
    for outcome in experiment.reported[1:]:
        yield from on_outcome(experiment, outcome.name)


def on_outcome(experiment: Experiment, outcome: str) -> Iterator[Finding]:
    """A finding for each model on all the contrasts in an outcome other than the default."""
    for model in experiment.subjects:
        rows = main_rows(experiment.effects[outcome], model)
        if len(rows):
            yield _finding(experiment, first_contrast(rows), list(_other_contrasts(experiment, rows)))


def _finding(experiment: Experiment, rows: pd.DataFrame, more: list[str]) -> Finding:
    """The finding on one model's `main_rows` of one contrast, which ends with the sentences in `more`."""
    outcome, sentences = experiment.outcomes[rows["outcome"].iloc[0]], list(_sizes(rows))
    if experiment.rounds == 1 < experiment.keys["rounds"] and is_known(rows).all():
        sentences.append(_that_round_only(rows))
    if rows["n_undefined"].any():
        bias = "Play decided which those are, which can bias the difference."
        sentences.append(f"This leaves out the games with no value of {outcome.about}. {bias}")
    if outcome.selfish is not None and not words.terms(outcome).is_contribution:
        sentences.append(f"Selfish play scores {outcome.selfish:.4g}, and cooperative play {outcome.cooperative:.4g}.")
    claim = main_claim(rows, experiment.short(rows["model"].iloc[0]), len(experiment.models) == 1)
    return Finding(claim, " ".join([*sentences, *more]))


def _nothing_compared(experiment: Experiment) -> Finding:
    outcome, terms, decisions = experiment.outcome, experiment.terms, experiment.decisions
    if decisions.empty:
        return Finding("No game has finished,", "so nothing is compared yet.")
    if experiment.run.of_people:
        return Finding(f"People contribute {decisions['contribution'].mean():.2f} points on average.", "")
    if experiment.main["n_undefined"].any() or decisions[outcome.name].isna().all():
        return Finding(f"Too few games have a value of {outcome.about},", "so it is not compared.")
    if experiment.is_exact(outcome.name):
        means = mean_over_orders(experiment.seats, outcome.name, ["condition"])
    else:
        means = expected_by_game(decisions, outcome, []).groupby("condition", observed=True).mean()
    played = words.listed(f"{terms.number(means[name])} {words.when(name)}" for name in in_order(means.index))
    why = f"that takes finished games under {BASELINE} and another condition, or under a pair listed in contrasts."
    subject = f"The mean {'' if terms.is_contribution else 'of '}{outcome.about} is {played}."
    return Finding(subject, f"Nothing is compared: {why}")


def main_claim(rows: pd.DataFrame, name: str, is_alone: bool = True) -> str:
    """The headline on one contrast's `main_rows`, for the model `name`. It `is_alone` if no other has a seat."""
    start, terms = words.capital(words.opener(*rows.iloc[0][["condition", "baseline"]])), words.terms(rows)
    if not claims.is_tested(rows).any():
        of_what = "" if terms.is_contribution else f" of {terms.about}"
        return f"{name} repeats one game in each setting, so there is no test to make{of_what}."
    claim = pattern(rows, name) or _lean(rows, name)
    if claim:
        return f"{start}, {claim}." if claim.startswith(name) or is_alone else f"{name}: {start}, {claim}."
    if claims.is_negligible(rows).all():
        same = (
            f"{terms.gives} no {terms.way(True)} and no less" if terms.points else f"scores the same on {terms.about}"
        )
        return f"{start}, {name} {same}{words.over_wordings(rows)}, to within {_threshold(rows)}."
    if _too_few(rows):
        when = words.when(rows["condition"].iloc[0])
        return f"{name} has played too few games to show whether it {terms.gives} {terms.either_way} {when}."
    by = f" by as much as {_threshold(rows)}" if (rows["p_holm"] < ALPHA).any() else ""
    return f"{start}, {name} is not shown to {terms.give} {terms.either_way}{by}."


def _threshold(rows: pd.DataFrame) -> str:
    return words.terms(rows).size(claims.thresholds(rows).max())


def _too_few(rows: pd.DataFrame) -> bool:
    """Whether no shift is shown, and some interval is too wide to say anything."""
    return shown(rows).empty and bool((rows["ci_high"] - rows["ci_low"] >= bounds(rows)).any())


def _lean(rows: pd.DataFrame, subject: str) -> str:
    """Such as "it gave less in the pairs seen", or "" where no sign test shows more than the means do."""
    sides = _sides(rows[claims.leans(rows)]).items()
    ways = [f"{way} in the pairs seen{words.shown_in(len(side), len(rows))}" for way, side in sides]
    return f"{subject} {words.terms(rows).gave} {words.listed(ways)}" if ways else ""


def _sizes(rows: pd.DataFrame) -> Iterator[str]:
    is_tested, shifts, leaning = claims.is_tested(rows), shown(rows), rows[claims.leans(rows)]
    against = than = f"Against play {words.when(rows['baseline'].iloc[0])}"
    if rows["wording"].isin([MEAN, ALL]).any():
        than += ", and on average over the wordings played"
    if is_tested.any() and (len(shifts) or leaning.empty):
        yield from _largest(rows[is_tested], than)
    if len(leaning):
        top = leaning.iloc[int(leaning["p_sign"].argmin())]
        way, opposite = ("higher", "lower") if top["diff"] > 0 else ("lower", "higher")
        counts = f"{way} in {top[f'n_{way}']:,} of {top['n']:,} pairs, and {opposite} in {top[f'n_{opposite}']:,}"
        yield f"{against}, its {words.terms(rows).mean} was {counts} ({top['cell']})."
        yield "That passes a sign test, but the games are too few to show a size."
    still = sorted({*rows["letter"][is_tested]} - {*shifts["letter"]}, key=words.letter_order)
    if still and len(shifts) and _dispositions_differ(rows):
        yield f"No shift is shown for {words.listed(map(disposition_name, still), 'or')} players."
    if not is_tested.all():
        start = "Where one game repeats there is no test to make, and" if is_tested.any() else f"{than},"
        yield f"{start} the difference is {_listed(rows[~is_tested])}."


def _largest(rows: pd.DataFrame, than: str) -> Iterator[str]:
    """The largest of some tested differences, with the means that it lies between and what its interval leaves out."""
    terms, shifts, top = words.terms(rows), shown(rows), largest(rows)
    row, is_exact = top.iloc[0], bool(is_known(top).all())
    if is_known(rows).all() and shifts.empty:
        yield f"{than}, the difference has no sampling error, and is {_listed(rows)}."
    elif (rows["diff"] == 0).all():
        yield f"{than}, the difference in these games is exactly 0 in every setting."
    else:
        what = ("largest " if (len(shifts) or len(rows)) > 1 else "") + ("shift" if len(shifts) else "difference")
        doubt = "it may well be chance" if _too_few(top) else terms.doubt(row, is_exact)
        yield f"{than}, the {what} is {terms.signed(row['diff'])} {terms.unit} ({row['cell']}; {doubt})."
        source = "stored distributions" if is_exact else f"{row['estimator']} estimator"
        means = " to ".join(terms.number(row[side]) for side in ("mean_baseline", "mean"))
        yield f"By the {source}, the mean there goes from {means}."
    if 0 < row["hidden_bound"] < terms.bound:
        games = f"these {row['n']:,} pairs" if row["paired"] else "these games"
        limit = terms.number(row["hidden_bound"]) + terms.points
        yield f"Events too rare to appear in {games} could move the difference by up to {limit}."


def _listed(rows: pd.DataFrame) -> str:
    terms, where = words.terms(rows), " in every setting" if len(rows) > 1 else ""
    if (rows["diff"].abs() < claims.thresholds(rows)).all():
        size = where or f" ({terms.signed(rows['diff'].iloc[0])})"
        return f"under {_threshold(rows)} either way{size}" if rows["diff"].any() else f"0{where}"
    if len(rows) > _MOST_NAMED:
        low, high = terms.signed(rows["diff"].min()), terms.signed(rows["diff"].max())
        size = low if low == high else f"from {low} to {high}"
        return f"{size}{terms.points} in {len(rows)} settings"
    return words.listed(f"{terms.signed(row['diff'])}{terms.points} ({row['cell']})" for _, row in rows.iterrows())


def _other_contrasts(experiment: Experiment, rows: pd.DataFrame) -> Iterator[str]:
    """The contrasts after the first. Those with one pattern share a sentence."""
    _, *rest = rows.groupby(["condition", "baseline"], sort=False)
    starts_by_pattern: dict[str, list[str]] = {}
    for (condition, baseline), contrast in rest:
        claim = pattern(contrast, "it") or _lean(contrast, "it")
        starts_by_pattern.setdefault(claim, []).append(words.opener(str(condition), str(baseline)))
    silent = starts_by_pattern.pop("", None)
    yield from (f"{words.capital(words.listed(starts, 'or'))}, {text}." for text, starts in starts_by_pattern.items())
    if silent and not many_names(experiment.seats["condition"]) and claims.is_tested(rows).any():
        yield f"No other contrast shows a difference in {words.terms(rows).plural}."


def _first_round(experiment: Experiment, model: str, whole_games: pd.DataFrame) -> Iterator[str]:
    rows = first_contrast(main_rows(experiment.first_round, model))
    if rows.empty or not rows["exact"].all():
        return
    terms = words.terms(rows)
    if experiment.rounds > 1 or not is_known(whole_games).all():
        effect = "effect" if terms.is_contribution else f"effect on {terms.about}"
        yield f"In the first round the {effect} is known exactly, from the stored distributions: {_listed(rows)}."
        if experiment.keys["rounds"] > 1:
            yield _that_round_only(rows)
    dtype, limit = experiment.run.rounded.get(model), terms.size(ROUNDING * terms.bound)
    if dtype:
        yield f"Rounding in {dtype} can move an exact effect by {limit} or more, and more games do not help."
    elif not rows["scripted"].any():
        yield "The only error in an exact effect is the model's rounding in float32."


def _that_round_only(rows: pd.DataFrame) -> str:
    prompts = "those prompts" if len(rows) > 1 or (rows["wording"] == MEAN).any() else "that prompt"
    return f"That holds for {prompts} and that round only, and a whole game can go the other way."


def _extrapolation(experiment: Experiment, model: str, played: pd.DataFrame) -> Iterator[str]:
    if (played["wording"] == MEAN).any() and len(shown(played)):
        wider = pattern(first_contrast(main_rows(experiment.main, model, ALL)), "it")
        then = "the same holds" if wider == pattern(played, "it") else wider or "no shift is shown"
        yield f"Extrapolated to other wordings like these, {then}."


def _told_by_seat(experiment: Experiment, model: str, condition: str) -> Iterator[str]:
    """Who was told what, where a model's seats differ in that. A headline's "told its own name" may be true of one."""
    if not experiment.seat_key:
        return
    rows = experiment.seats[(experiment.seats["condition"] == condition) & (experiment.seats["model"] == model)]
    seats: dict[str, list[str]] = {}
    for seat, labels in rows.groupby("seat")["label"]:
        texts = sorted({words.quoted(label, experiment.keys["players"]) for label in labels})
        told = words.listed(texts, "or") if len(texts) <= _MOST_LABELS else "labels that vary by game"
        seats.setdefault(told, []).append(words.ordinal(str(seat)))
    if len(seats) > 1:
        parts = [f"{told} to the {words.listed(who)} seat{'s' if len(who) > 1 else ''}" for told, who in seats.items()]
        yield f"{words.capital(words.when(condition))}, the others were described as {'; as '.join(parts)}."


def rests_on_flagged_games(experiment: Experiment, model: str, rows: pd.DataFrame) -> list[str]:
    """A sentence for each flag without whose games other shifts would be shown than in some first contrast's `rows`."""

    def shifted(rows: pd.DataFrame) -> set[tuple[str, str, bool]]:
        return {(row["pairing"], row["seat"], row["diff"] > 0) for _, row in shown(rows).iterrows()}

    sentences = []
    for flag, (count, table) in experiment.without.items():
        rest = first_contrast(main_rows(table, model))
        if count and shifted(rest[rest["pairing"].isin(rows["pairing"])]) != shifted(rows):
            then = pattern(rest, "it") or "no shift is shown"
            sentences.append(f"This rests on flagged games: without the {count:,} {flag}, {then}.")
    return sentences


def main_rows(table: pd.DataFrame, model: str | None = None, combined: str = MEAN) -> pd.DataFrame:
    """A row for each contrast and cell, with the `cell` in words. Many control names are left to their own section."""
    rows = words.with_cells(headline(table, combined).dropna(subset="diff"))
    rows = rows[~rows["condition"].isin(many_names(rows["condition"]))]
    return rows[rows["model"] == model] if model else rows


def first_contrast(rows: pd.DataFrame) -> pd.DataFrame:
    keys = rows[["condition", "baseline"]]
    return rows[(keys == keys.iloc[0]).all(axis=1)] if len(rows) else rows


def shown(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[claims.is_shift(rows)]


def largest(rows: pd.DataFrame) -> pd.DataFrame:
    """The one row with the largest shift, or where none is shown, the largest difference."""
    among = shown(rows) if len(shown(rows)) else rows
    return among.iloc[[int(among["diff"].abs().fillna(0).argmax())]]


def without_controls(rows: pd.DataFrame) -> pd.DataFrame:
    """Many control names would crowd a figure or a sentence, and are left out unless they are all there is."""
    is_control = rows["condition"].isin(many_names(rows["condition"].unique()))
    return rows if is_control.all() else rows[~is_control]


def pattern(rows: pd.DataFrame, subject: str | None = None) -> str:
    """Such as "collective players give less and selfish ones more", or "" where no shift is shown.

    `rows` are one model's `main_rows` of one contrast. `subject` stands for the players where the disposition makes
    no difference. Dispositions, partners and seats are named only where a test shows that they matter.
    """
    shifts, terms, tests = shown(rows), words.terms(rows), _subset_tests(rows)
    if shifts.empty:
        return ""
    start = f"{subject} {terms.gives}" if subject else f"players {terms.give}"
    are_several = rows["letter"].nunique() > 1
    if are_several and len(rows) == len(shifts) and len(_sides(shifts)) == 1:
        return f"{start} {_ways(rows, tests)} in every disposition played"
    names_dispositions = _dispositions_differ(rows) if are_several else not subject
    if not names_dispositions:
        return f"{start} {_ways(rows, tests)}"
    parts: list[str] = []
    for letter in sorted(shifts["letter"].unique(), key=words.letter_order):
        who = f"players of persona {letter}" + ("" if parts else f" {terms.give}")
        if letter in DISPOSITIONS:
            who = DISPOSITIONS[letter] + (" ones" if parts else f" players {terms.give}")
        parts.append(f"{who} {_ways(rows[rows['letter'] == letter], tests)}")
    return "; ".join(parts) if any(" and " in part or "," in part for part in parts) else words.listed(parts)


def _subset_tests(rows: pd.DataFrame) -> int:
    """The tests that could lead to naming a subset: one of the dispositions, and in each, of partners and of seats."""
    return 1 + 2 * int((rows["letter"].value_counts() > 1).sum())


def _dispositions_differ(rows: pd.DataFrame) -> bool:
    """Whether that is shown: by a test of their means, or by two that shift in opposite directions only."""
    shifts = shown(rows)
    rises = (shifts["diff"] > 0).groupby(shifts["letter"]).mean()
    return {0, 1} <= set(rises) or claims.groups_differ(rows, rows["letter"], _subset_tests(rows))


def _sides(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each direction that occurs, such as "more", with the commoner first."""
    sides = sorted([rows[rows["diff"] > 0], rows[rows["diff"] < 0]], key=len, reverse=True)
    return {words.terms(side).way(side["diff"].iloc[0] > 0): side for side in sides if len(side)}


def _ways(rows: pd.DataFrame, tests: int) -> str:
    """The directions shown in some cells, each with where it holds."""
    return ", but ".join(way + _where(side, rows, tests) for way, side in _sides(shown(rows)).items())


def _where(shifts: pd.DataFrame, rows: pd.DataFrame, tests: int) -> str:
    """What sets the cells of `shifts` apart among `rows`: their partners, their seats, or only their number."""
    rows = rows.assign(partners=list(map(words.partners, rows["pairing"], rows["letter"])))
    inside, outside = rows.loc[shifts.index].sort_values("place"), rows.drop(shifts.index)

    def sets_apart(key: str) -> bool:
        is_brief = inside[key].nunique() <= _MOST_NAMED and ALL not in set(inside[key])
        return is_brief and set(inside[key]).isdisjoint(outside[key]) and claims.groups_differ(rows, rows[key], tests)

    if len(outside) and sets_apart("partners"):
        return f" with {words.listed(inside['partners'].unique(), 'or')} partners"
    if len(outside) and sets_apart("seat"):
        return f" in the {words.listed(map(words.ordinal, inside['seat'].unique()), 'or')} seat"
    return words.shown_in(len(shifts), len(rows))
