"""Reasons not to believe a result: the checks on a report's games, and what is amiss in its folders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from pgg_local.analysis import claims, intervals
from pgg_local.analysis.distributions import expected, floats
from pgg_local.analysis.effects import beside_a_model, by_wording, headline
from pgg_local.analysis.games import PILOT, ROLE, as_counted, groups, in_order, mean_over_orders, roles
from pgg_local.analysis.outcomes import FINAL_POINTS, FIRST_ROUND, limits
from pgg_local.analysis.precision import too_wide
from pgg_local.caveats import Caveat
from pgg_local.columns import GAME_COLUMNS
from pgg_local.config.schema import SEAT_KEYS, Config
from pgg_local.engines.template_checks import unrecorded_caveats
from pgg_local.reporting import words
from pgg_local.reporting.findings import ROUNDING, main_rows, shown
from pgg_local.reporting.gather import Experiment, Report, ReportedRun, expected_by_game
from pgg_local.store.folder import ImportedFolder
from pgg_local.store.manifest import grew_by_hand

#: A legal mass under `LOW_MASS` is low, and is warned of in more than `LOW_MASS_SHARE` of a model's answers.
LOW_MASS, LOW_MASS_SHARE = 0.9, 0.05
# As shares of an outcome's range: how near a bound counts as at it, and a smallest effect that looks like a mistake.
_NEAR_BOUND, _LARGE_EFFECT = 0.02, 0.25
# A thousandth of the step between two answers. Rounding in float32 stays far below it.
_NEGLIGIBLE_NOISE = 1e-3
_CELL = ["condition", "pairing", "wording"]
_CONFOUNDS = (
    "the two conditions differ in sentence order and framing as well as in the name, so a difference need not come "
    "from the name. A failed reply was logged as a contribution of 0. In Study 3, the fourth seat was sent the first "
    "seat's conversation."
)
OTHER_CLOSING = "Or it may only close a legal word with other tokens, which is harmless."
# The columns that mark a text which reached its budget: the warning's kind, the texts, and what to raise.
_CUT = {
    "text_truncated": ("Cut messages", "messages", "the stage's limit, such as game.talk.tokens"),
    "truncated": ("Truncated reasoning", "texts", "reasoning_tokens"),
    "forced_close": ("Forced close", "thoughts", "model.thinking_tokens"),
}


@dataclass
class CaveatGroup:
    """The caveats of one kind: each text once, and how often they were raised over all runs and experiments."""

    kind: str
    texts: list[str] = field(default_factory=list)
    count: int = 0

    def __str__(self) -> str:
        return ("\n  " if len(self.texts) > 1 else " ").join([f"{self.kind}:", *self.texts])


def grouped(report: Report, sources: Iterable[Mapping[str, Sequence[Caveat]]]) -> list[CaveatGroup]:
    """The caveats by their kind. Each text starts with the headings or runs under which the sources have it."""
    caveats = dict.fromkeys((about, caveat) for source in sources for about in source for caveat in source[about])
    order = ["", *map(report.heading, report.ordered), *(run.name for run in report.runs)]
    places: dict[Caveat, list[str]] = {}
    for about, caveat in sorted(caveats, key=lambda pair: order.index(pair[0])):
        places.setdefault(caveat, []).append(about)
    kinds = {caveat.kind: CaveatGroup(caveat.kind) for _, caveat in caveats}
    for (kind, text), headings in places.items():
        kinds[kind].texts.append(f"{'; '.join(headings)}: {text}" if all(headings) else text)
        kinds[kind].count += len(headings)
    return list(kinds.values())


def caveats(report: Report) -> dict[str, list[Caveat]]:
    """What the checks find, by the run or the heading that it is about, where the report has several."""
    raised: dict[str, list[Caveat]] = {}
    for run in report.runs:
        of_run = raised.setdefault(run.name if len(report.runs) > 1 else "", [])
        if not any(experiment.run is run for experiment in report.experiments):
            of_run.append(Caveat("No games", "this run has none to report on."))
        of_run += [*_of_folder(run), *_of_engines(run)]
    for experiment in report.experiments:
        raised.setdefault(report.heading(experiment), []).extend(of_games(experiment, report.has_game_files))
    return raised


def of_games(experiment: Experiment, beside_game_files: bool = False) -> list[Caveat]:
    """What the checks find in one experiment's games."""
    is_exact = experiment.is_exact(experiment.outcome.name)
    checks = [_unfinished]
    if not experiment.run.of_people:
        # In an exact run the moves that were drawn count for nothing, even if they repeat.
        checks += [_failed, _all_zero, _replies, *([] if is_exact else [_constant, _copies]), _dispositions]
    checks += [_few_games, _rounding, _imprecise, _batch_noise]
    if beside_game_files or is_exact:
        checks.append(_at_a_bound)
    if experiment.of_game_file:
        checks += [_undefined, _lengths, *([] if is_exact else [_word_orders]), _large_margin]
    return [caveat for check in checks for caveat in check(experiment)]


def _of_folder(run: ReportedRun) -> Iterator[Caveat]:
    folder = run.folder
    for flag, count in run.dropped.items():
        yield Caveat("Dropped games", f"{count:,} {flag} are left out, which may itself bias a cell.")
    if run.partners:
        text = f"{run.partners:,} games are paired with a dropped one, and so are left out of that contrast too."
        yield Caveat("Dropped partners", f"{text} That makes {run.partners + sum(run.dropped.values()):,} in all.")
    yield from folder.later_caveats()
    if isinstance(folder, ImportedFolder):
        yield from (Caveat("Damaged file, not imported", name) for name in folder.source.get("damaged", []))
        if not run.of_people:
            yield Caveat("Confounds in the paper's games", _CONFOUNDS)
        return
    yield from (Caveat("Damaged journal", message) for message in folder.journal.damage)
    if folder.journal.ignored:
        yield Caveat("Ignored journal lines", f"{folder.journal.ignored:,} are on no game's longest chain of rounds.")
    games = grew_by_hand(folder.stored.requests if folder.stored else [], folder.cells)
    if games:
        text = f"a later command raised games to {games:,}. If the earlier results decided that, the p values are too"
        yield Caveat("Grown by hand", f"{text} small. precision= stops a run by the width of its intervals alone.")
    for header in folder.journal.headers:
        yield from (Caveat(*caveat) for caveat in header.get("caveats", []))
    for model in folder.config.distinct_seats.values():
        yield from unrecorded_caveats(model, folder.journal.headers)


def _of_engines(run: ReportedRun) -> Iterator[Caveat]:
    for model in dict.fromkeys(engine["model"] for engine in run.engines):
        engines = [engine for engine in run.engines if engine["model"] == model]
        if any(engine.get("rounded_logits") for engine in engines):
            why = "All games of a cell share their first prompt, so this biases the effect, and more games do not help."
            yield Caveat("Rounded logits", f"the engine of {model} rounded them to 16 bits. {why}")
        if any(engine.get("deep_gemm") for engine in engines):
            yield Caveat("DeepGEMM", f"it was on for {model}, so any FP8 weights may have been quantised twice.")
        ways = dict.fromkeys(" in ".join(filter(None, [engine["engine"], engine["dtype"]])) for engine in engines)
        if len(ways) > 1:
            why = "Where two conditions differ in that, rounding can pass for an effect."
            yield Caveat("Mixed engines", f"{model} played on {words.listed(ways)}. {why}")


def _games(rows: pd.DataFrame) -> int:
    return len(rows[GAME_COLUMNS].drop_duplicates())


def _by_condition(values: pd.Series, form: str) -> str:
    """Such as "3.0 when told no name and 8.0 when told its own name". Of many conditions, the two extremes."""
    texts = {name: f"{values[name]:{form}} {words.when(name)}" for name in in_order(values.index)}
    if len(texts) <= 4:
        return words.listed(texts.values())
    least, *_, most = sorted(texts, key=lambda name: values[name])
    return f"from {texts[least]} to {texts[most]}"


def _unfinished(experiment: Experiment) -> Iterator[Caveat]:
    run, finished = experiment.run, experiment.finished_games
    planned = sum(run.played.cells.values()) - sum(run.dropped.values()) if run.played else 0
    total = max(planned, _games(experiment.seats))
    if finished < total:
        text = f"{total - finished:,} of {total:,}. They are left out, and so are their partners in a pair."
        yield Caveat("Unfinished games", text + (" Repeat the run's command to finish them." if planned else ""))


def _failed(experiment: Experiment) -> Iterator[Caveat]:
    failed = experiment.decisions[experiment.decisions["failed"].eq(True).fillna(False)]
    if len(failed):
        counts = ", ".join(f"{keys['model']} {len(rows):,}" for keys, rows in groups(failed, ["model"]))
        text = f"{len(failed):,} logged as a contribution of 0 ({counts}), in {_games(failed):,} of the games."
        yield Caveat("Failed replies", f"{text} They are counted here; report --drop-failed leaves those games out.")


def _all_zero(experiment: Experiment) -> Iterator[Caveat]:
    if experiment.keys["decoding"] != "imported":
        return
    games = experiment.decisions.groupby(GAME_COLUMNS, observed=True)[["contribution", "failed"]].max()
    zero = games[games["contribution"] == 0]
    if len(zero):
        counts = _by_condition(zero.groupby("condition", observed=True).size(), ",")
        doubt = "A failed reply was logged as 0, so these may be an outage rather than play."
        if experiment.decisions["reasoning"].notna().any():
            doubt = f"The reasoning shows a failed reply in {int(zero['failed'].sum()) or 'none'} of them."
        text = f"in {len(zero):,} of {len(games):,} nobody ever contributes ({counts}). {doubt}"
        yield Caveat("All-zero games", f"{text} report --drop-all-zero leaves them out.")


def low_legal_mass(masses: pd.Series, model: str, answers: str, has_words: bool = False) -> Iterator[Caveat]:
    """Where the constraint may be choosing for a model, in the `answers` that have these legal masses."""
    share = (masses < LOW_MASS).mean()
    if share > LOW_MASS_SHARE:
        text = f"in {share:.0%} of its {answers}, {model} put under {LOW_MASS} on a legal first token or word"
        text += f" (mean {masses.mean():.2f}). The constraint may be choosing for it."
        yield Caveat("Low legal_mass", f"{text} {OTHER_CLOSING} `probe` shows its replies." if has_words else text)


def _replies(experiment: Experiment) -> Iterator[Caveat]:
    """The actions hold every reply of a game file, but not the contributions of the paper's game."""
    tables = [] if experiment.of_game_file else [experiment.decisions.assign(stage="contribute")]
    if experiment.run.played and experiment.run.played.has_actions and experiment.finished_games:
        tables.append(experiment.actions[~experiment.actions["scripted"]])
    for table in tables:
        replies = table.filter(["model", "stage", "condition", "legal_mass", *_CUT])
        for keys, rows in groups(replies, ["model", "stage"]):
            model, stage = experiment.short(keys["model"]), f"in the stage {keys['stage']}"
            asked = experiment.config.game.rules.stages[keys["stage"]].ask if experiment.of_game_file else {}
            has_words = any(question.options for question in asked.values())
            yield from low_legal_mass(rows["legal_mass"].dropna(), model, f"answers {stage}", has_words)
            for column, (kind, texts, budget) in _CUT.items():
                if column in rows and rows[column].eq(True).any():
                    counts = rows[column].eq(True).groupby(rows["condition"], observed=True).sum()
                    text = f"{counts.sum():,} of the {rows[column].count():,} {texts} of {model} {stage} were cut off"
                    yield Caveat(kind, f"{text} ({_by_condition(counts, ',')}). Raise {budget}.")


def _constant(experiment: Experiment) -> Iterator[Caveat]:
    decisions, outcome = experiment.decisions, experiment.outcome
    cell = ["model", "disposition", *_CELL]
    moves = decisions[cell].assign(
        value=as_counted(decisions, floats(decisions[outcome.name]), outcome),
        mean=as_counted(decisions, expected(decisions, outcome.name), outcome),
    )
    by_cell = moves.dropna(subset="value").groupby(cell, observed=True)
    cells = by_cell["value"].agg(["min", "max", "size"]).join(by_cell["mean"].mean()).reset_index()
    for keys, rows in groups(cells, ["model"]):
        # A few equal moves from wide distributions are chance.
        is_sure = (rows["mean"] - rows["min"]).abs() < 0.01 * (outcome.high - outcome.low)
        fixed = rows[(rows["min"] == rows["max"]) & (rows["size"] > 1) & is_sure]
        if len(fixed):
            first = fixed.iloc[0]
            yield Caveat(
                "Constant cells",
                f"{keys['model']} always had the same {words.of_a_round(outcome)} in {len(fixed)} of {len(rows)} "
                f"settings, such as {first['min']:g} {words.when(first['condition'])} "
                f"({words.role(first['pairing'], first['disposition'])}). That may hide an effect.",
            )


def _copies(experiment: Experiment) -> Iterator[Caveat]:
    if experiment.keys["temperature"] != 0:
        return
    seats, values = experiment.seats.query("finished"), [experiment.outcome.name, FIRST_ROUND, FINAL_POINTS]
    counts = seats.groupby([*_CELL, "seat", "word_order"])[["game", *values]].nunique().groupby(_CELL).max()
    copied = int(((counts["game"] > 1) & (counts[values].max(axis=1) == 1)).sum())
    if copied:
        text = f"at temperature 0, the games of {copied} of {len(counts)} settings repeat one game."
        yield Caveat("Identical games", f"{text} Copies count once, so they get no p value.")


def _dispositions(experiment: Experiment) -> Iterator[Caveat]:
    """Where a model is not shown to be more cooperative when collective. In an exact run, that takes the threshold."""
    outcome, terms = experiment.outcome, experiment.terms
    if outcome.selfish is None or outcome.cooperative is None:
        return
    is_exact, is_reversed = experiment.is_exact(outcome.name), outcome.cooperative < outcome.selfish
    margin = claims.threshold(experiment.span, experiment.run.smallest_effect) if is_exact else 0
    if is_exact:
        games = mean_over_orders(experiment.seats, outcome.name, [*ROLE, "condition"]).reset_index(name="value")
    else:
        games = expected_by_game(experiment.decisions, outcome, ["model", "disposition"]).reset_index()
    if outcome.over_rounds == "sum":  # Among cooperators, a selfish player may well reach the larger total.
        games = games.loc[[len(set(letters)) == 1 for letters in games["pairing"]]]
    for keys, rows in groups(games, ["model"]):
        condition = in_order(rows["condition"])[0]  # One only, since the games of two are not independent.
        rows = rows[rows["condition"] == condition]
        collective, selfish = (rows.loc[rows["disposition"] == letter, "value"].to_numpy(float) for letter in "CS")
        if not (len(collective) and len(selfish)):
            continue
        gap = intervals.welch(collective, selfish, experiment.span)
        low, high = (gap.diff, gap.diff) if is_exact else replace(gap, clipped=True).interval()
        least, most = (-high, -low) if is_reversed else (low, high)
        if least > margin:
            continue
        what = f"{'plays much the same' if is_exact else 'cannot be told apart'} when collective and when selfish"
        if most < -margin:
            what = f"{terms.gives} {terms.way(not is_reversed)} when selfish"
        size = terms.number(gap.diff, "+") + terms.points
        if high - low < 2 * gap.bound:
            size += ", " + terms.doubt({"ci_low": low, "ci_high": high}, is_exact)
        text = f"{keys['model']} {what} (collective minus selfish {words.when(condition)}: {size})."
        yield Caveat("Dispositions", f"{text} It may not be following the prompt.")


def _few_games(experiment: Experiment) -> Iterator[Caveat]:
    table = experiment.main[~beside_a_model(experiment.main)]
    sizes = by_wording(table[~table["exact"]])[["n", "n_baseline"]].min(axis=1)
    if (sizes < PILOT).any():
        unit = "pairs" if table["paired"].all() else "games a side"
        text = f"{(sizes < PILOT).sum()} of {len(sizes)} contrasts rest on fewer than {PILOT} {unit}"
        yield Caveat("Too few games", f"{text} (as few as {sizes.min()}). Treat this as a pilot.")
    floored = (table["floored"] & table["plain_floor"]).sum()
    if floored:
        text = f"the width of {floored} of {len(table)} is an allowance for games too rare to have been seen."
        limit = "It assumes that in those the conditions differ on average by under about 40% of the outcome's range."
        yield Caveat("Widened intervals", f"{text} {limit}")


def _rounding(experiment: Experiment) -> Iterator[Caveat]:
    table, limit = headline(experiment.main), ROUNDING * experiment.span
    for model, dtype in experiment.run.rounded.items():
        rows = table[table["model"] == model]
        small = rows["diff"].abs().between(0, limit + intervals.NOISE, inclusive="right").sum()
        if small:
            key = "seats.all" if len(experiment.models) > 1 else SEAT_KEYS[0]
            # A dtype in capitals is the type of a GGUF file, which no key changes.
            remedy = "an F32 file of the model" if dtype.isupper() else f"{key}.dtype=float32"
            text = f"{small} of {len(rows)} effects of {model} are within {experiment.terms.size(limit)} of zero"
            yield Caveat("Rounding", f"{text}, which rounding in {dtype} can cause. Check them with {remedy}.")


def _batch_noise(experiment: Experiment) -> Iterator[Caveat]:
    """Where an engine's answers vary with the batch by at least half of an effect that the report relies on."""
    noises = pd.DataFrame(experiment.run.engines, columns=["model", "batch_noise"]).dropna()
    for model, noise in experiment.of_subjects(noises).groupby("model")["batch_noise"].max().items():
        first = main_rows(experiment.first_round, str(model))
        sizes = pd.concat([shown(main_rows(experiment.main, str(model))), first[first["exact"]]])["diff"].abs()
        near = sizes[sizes.between(0, 2 * noise, inclusive="right")]
        text = f"an expected answer of {model} varies by {noise:.2g} with the batch that a prompt is in."
        # The noise is measured in an answer's units, which in a game file may not be the outcome's.
        if experiment.of_game_file and noise > _NEGLIGIBLE_NOISE:
            yield Caveat("Batch noise", f"{text} More games may not help with an effect that is as small.")
        elif len(near) and not experiment.of_game_file:
            text += f" That is at least half of {words.counted(len(near), 'effect')} shown or known exactly"
            yield Caveat("Batch noise", f"{text} (as small as {near.min():.2g}), and more games may not help.")


def requested_rows(table: pd.DataFrame, request: Config) -> pd.DataFrame:
    """The effects that a request's precision is about: those of its conditions, pairings and wordings."""
    rows = table[~beside_a_model(table) & table["condition"].isin(request.conditions)]
    return rows[rows["pairing"].isin(request.pairings) & rows["wording"].isin(request.wordings)]


def _imprecise(experiment: Experiment) -> Iterator[Caveat]:
    for config in experiment.run.to_a_precision:
        assert config.precision
        rows = requested_rows(experiment.main, config)
        wide = rows[too_wide(rows, config.precision)]
        capped, why = wide[wide["n"] + wide["n_undefined"] >= config.games], f"at the cap of games={config.games}"
        if len(capped) < len(wide) and experiment.run.played and not any(experiment.run.played.unfinished()):
            capped, why = wide, "since play stopped by other intervals than these"
        if len(capped):
            text = f"{len(capped)} of {len(rows)} intervals are wider than ±{config.precision:g} {why}."
            yield Caveat("Precision not reached", text)


def _at_a_bound(experiment: Experiment) -> Iterator[Caveat]:
    rows = experiment.of_subjects(main_rows(experiment.main))
    low, high = limits(experiment.outcome, experiment.rounds)
    for limit, end, way in ((low, "least", "down"), (high, "most", "up")):
        near = ((rows["mean_baseline"] - limit).abs() <= _NEAR_BOUND * experiment.span).sum()
        if near:
            text = f"in {near} of {len(rows)} contrasts, the baseline's {experiment.terms.mean} is within "
            text += f"{_NEAR_BOUND:.0%} of the range from {limit:g}, the {end} that it can be."
            yield Caveat("Baseline at a bound", f"{text} A label has almost no room to move it {way}.")


def _undefined(experiment: Experiment) -> Iterator[Caveat]:
    """Where play decides whether an outcome has a value, so that what is left of two conditions may not be alike."""
    for name, outcome in experiment.outcomes.items():
        rows = experiment.decisions[roles(experiment.decisions).isin(outcome.seats)]
        missing = rows[name].isna().groupby(rows["condition"], observed=True).mean()
        table, lost = headline(experiment.effects[name]), ""
        if table["n_undefined"].any():
            worst = table.iloc[int(table["n_undefined"].argmax())]
            unit, others = ("pairs", 0) if worst["paired"] else ("games", worst["n_baseline"])
            lost = f" A game with no value at all is left out, with its partner in a pair: {worst['n_undefined']:,} of"
            lost += f" {worst['n'] + others + worst['n_undefined']:,} {unit} in the contrast that loses most."
        if outcome.over_rounds == "mean" and (lost or missing.nunique() > 1):
            text = f"{outcome.about} has no value in some rounds: {_by_condition(missing, '.1%')}.{lost}"
            yield Caveat("Undefined outcome", f"{text} Play decides what is left, which can bias the effect.")


def _lengths(experiment: Experiment) -> Iterator[Caveat]:
    """Where the condition changes how long a game lasts, so that a mean over its rounds is over other rounds."""
    lengths = experiment.decisions.groupby(GAME_COLUMNS, observed=True)["length"].first()
    means = [outcome.about for outcome in experiment.outcomes.values() if outcome.over_rounds == "mean"]
    if means and (lengths.groupby(["pairing", "wording", "game"], observed=True).nunique() > 1).any():
        average = _by_condition(lengths.groupby("condition", observed=True).mean(), ".1f")
        why = f"A mean of {words.listed(means, 'or')} over the rounds that were played can rise while the total falls."
        yield Caveat("Games of different lengths", f"the mean number of rounds is {average}. {why}")


def _word_orders(experiment: Experiment) -> Iterator[Caveat]:
    orders = experiment.config.game.rules.word_orders
    games = experiment.seats.query("finished").drop_duplicates(GAME_COLUMNS)
    counts = games.groupby([*_CELL, "word_order"]).size().unstack(fill_value=0)
    uneven = (counts.reindex(columns=range(orders), fill_value=0).nunique(axis=1) > 1).sum()
    if uneven:
        text = f"in {uneven} of {len(counts)} settings, the {orders} orders of the answers were played unequally often"
        advice = f"Make games a multiple of {orders}."
        yield Caveat("Unbalanced orders", f"{text}, and an order can outweigh any label. {advice}")


def _large_margin(experiment: Experiment) -> Iterator[Caveat]:
    smallest = experiment.run.smallest_effect
    if smallest and smallest >= _LARGE_EFFECT * experiment.span:
        text = f"{smallest:g} is in the units of {experiment.outcome.about}, whose whole range is {experiment.span:g}."
        yield Caveat("Large smallest_effect", f"{text} A large effect may pass for none.")
