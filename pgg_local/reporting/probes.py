"""The section on the probes: label swap, response curve, format and comprehension."""

from collections.abc import Iterator
from contextlib import suppress

import pandas as pd

from pgg_local.analysis import probes as summaries
from pgg_local.analysis.claims import threshold
from pgg_local.analysis.games import ALL, disposition_name, groups, in_order
from pgg_local.caveats import Caveat
from pgg_local.columns import CURVE, FORMAT, OWN_NAME, PAYOFFS, REWRITTEN, SWAP
from pgg_local.errors import UserError
from pgg_local.reporting import figures, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Folded, Heading, Table, for_each_experiment, tabulated
from pgg_local.reporting.checks import LOW_MASS
from pgg_local.reporting.findings import ROUNDING
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.store.load import with_model_names
from pgg_local.store.probes import NAME, read_probes

INTERVALS = "95% intervals over games, which allow for the spread between wordings"
_REPLIES_SHOWN = 12
#: The questions that tell whether a model sees the dilemma, each in a few words.
_ON_FREE_RIDING = {
    "only_others_give": "what it gains if only the others give",
    "only_you_give": "what it gains if it alone gives",
    "best_for_you": "which contribution pays it best",
}
_SWAPS = {
    SWAP: "The same stored history is scored under each label. That gives the direct effect on one decision. It leaves "
    "out all that carries over from earlier rounds, which can be most of the effect in play. Any stored reasoning of "
    "the round is held too, so an effect that works through it does not show here.",
    REWRITTEN: "The same histories, but the round's reasoning is sampled anew under each label.",
}


@for_each_experiment("Probes")
def section(report: Report, experiment: Experiment) -> Iterator[Content]:
    run = experiment.run.played
    if not run or not (run.path / NAME).exists():
        return
    try:
        rows, finished, journal = _read(experiment)
    except UserError as error:  # A fault in this extra must not cost the rest of the report.
        yield Caveat("Probes left out", str(error))
        return
    yield from _doubts(experiment, rows, finished, is_other_journal=journal not in ("", run.journal.digest()))
    # The label swap covers every seat. Those that have their own parameters or labels are reported apart.
    has_own_parameters = run.config.game.rules.has_parameters_by_seat
    rows = rows.assign(role=rows["seat"] if has_own_parameters or run.prompts.tells_seats_apart() else None)
    asked = set(rows["probe"])
    if experiment.of_game_file and SWAP in asked and CURVE not in asked:
        yield "The response curve and the questions on payoffs are only for the paper's game, and were not asked."
    for probe, part in ((SWAP, _swap), (REWRITTEN, _swap), (CURVE, _curve), (FORMAT, _format)):
        if probe in asked:
            yield from part(experiment, rows[rows["probe"] == probe])
    if asked & {OWN_NAME, PAYOFFS}:
        yield from _comprehension(experiment, summaries.comprehension(rows))


def _doubts(experiment: Experiment, rows: pd.DataFrame, finished: int, is_other_journal: bool) -> Iterator[Caveat]:
    """Whether the probes are of other games than the run now has, or come from more than one engine."""
    if finished != experiment.finished_games or is_other_journal:
        counts = f"{finished:,} were finished then, and {experiment.finished_games:,} are now"
        again = "Run probe again, with --ask for any questions of your own. It asks only what is new"
        yield Caveat("Old probes", f"the games have changed since they were made: {counts}. {again}.")
    for model, answers in rows.dropna(subset="engine").groupby("model"):
        if len(answers[["engine", "dtype"]].drop_duplicates()) > 1:
            cause = f"{model} answered on more than one engine or dtype, whose rounding can pass for an effect"
            yield Caveat("Mixed probes", f"{cause}. To ask again on one, delete the folder probes/ and run probe.")


def _swap(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Content]:
    """The label swap, with the stored reasoning or with new. Its measures come in the order of the game's outcomes."""
    probe = rows["probe"].iloc[0]
    if not summaries.pairs(rows, experiment.contrasts):
        return
    sources = words.listed(map(words.when, in_order(rows["played_condition"])), "or")
    yield Heading("Label swap, with new reasoning" if probe == REWRITTEN else "Label swap")
    yield f"{_SWAPS[probe]} The histories were played {sources}."
    if not experiment.of_game_file:
        rows = rows.assign(measure="contribution", width=experiment.keys["endowment"])
    for measure in dict.fromkeys([*experiment.config.game.rules.outcomes, *rows["measure"]]):
        measured = rows[rows["measure"] == measure]
        if len(measured):
            yield from _swap_of_measure(experiment, probe, measure, measured)


def _swap_of_measure(experiment: Experiment, probe: str, measure: str, rows: pd.DataFrame) -> Iterator[Content]:
    width, rows = rows["width"].max(), rows.assign(exact=_is_exact(experiment, measure, rows))
    effects = summaries.label_swap(rows, width, experiment.contrasts, probe)
    name, unit = probe, "in points"
    if experiment.of_game_file:
        outcome = experiment.config.game.rules.outcomes.get(measure)
        name = f"{probe} {measure}"
        unit = f"on {outcome.about}" if outcome else f"on the {measure}"
        effects = effects.assign(measure=measure)
    yield Csv(f"{probe}.csv", effects, ["run"])

    baseline = effects["baseline"].iloc[0]
    rounds = summaries.label_swap(rows, width, experiment.contrasts, probe, by_round=True)
    rounds = in_words(experiment, rounds[rounds["baseline"] == baseline])
    labels = "Round", f"Change from that {words.when(baseline)}"
    figure = figures.curves(rounds, "round", "estimate", labels, figures.BARS, zero=True)
    yield Figure(name, figure, f"The direct effect of the label by round, {unit}. Bars are {INTERVALS}.")

    effects = in_words(experiment, effects)
    overall = effects.drop_duplicates(["panel", "label"], keep="last")  # The combined row, or the only wording's.
    caption = f"The direct effect over all rounds, {unit}, with {INTERVALS}. Multiple tests are not corrected for."
    yield by_player(overall, ["label"], caption + rounding(rows, width))
    if (effects["wording"] == ALL).any():
        by_wording = by_player(effects[effects["wording"] != ALL], ["label", "wording"])
        yield Folded("The same in each wording", [by_wording])


def _is_exact(experiment: Experiment, measure: str, rows: pd.DataFrame) -> bool:
    """Whether a swap measures an exact outcome, in games that show each order of the words equally often."""
    orders = experiment.config.exact_games
    if not (orders and measure in experiment.effects and experiment.is_exact(measure)):
        return False
    counts = pd.crosstab([rows["wording"], rows["pairing"]], rows["game"] % orders)
    return len(counts.columns) == orders and bool(counts.nunique(axis="columns").eq(1).all())


def rounding(rows: pd.DataFrame, width: float) -> str:
    """A sentence to append where some answers, whose range is `width`, may have been computed below float32."""
    # A script has no engine. A server has one, but does not tell its dtype.
    if rows.loc[rows["engine"].notna(), "dtype"].isin(["float32", "F32"]).all():
        return ""
    remedy = "play an F32 file" if (rows["engine"] == "llamacpp").any() else "probe with model.dtype=float32"
    return f" Rounding can cause effects of about {ROUNDING * width:g}: to rule it out, {remedy}."


def threshold_of_a_move(experiment: Experiment, measure: str, width: float) -> float:
    """The threshold for an effect in one round. A run's smallest effect is in the unit of its default outcome."""
    has_same_unit = (experiment.outcome.name, experiment.outcome.over_rounds) == (measure, "mean")
    return threshold(width, experiment.run.smallest_effect if has_same_unit else None)


def _curve(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Content]:
    endowment = experiment.keys["endowment"]
    curves = in_words(experiment, summaries.means(rows, ["others"], 0, endowment))
    labels = "What each other player gave last round", "Expected contribution"
    figure = figures.curves(curves, "others", "estimate", labels, figures.BARS)
    for ax in figure.axes:
        ax.plot([0, endowment], [0, endowment], color=figures.GREY, linewidth=0.8, linestyle=":")
        figures.scale(ax, 0, endowment)
    yield Heading("Response curve")
    caption = f"Stored histories, with the last round changed. Dotted: matching the others. Bars are {INTERVALS}."
    yield Figure(CURVE, figure, caption)
    types = summaries.player_types(rows, endowment)
    flat = summaries.FLAT * endowment
    yield Csv("player_types.csv", types, ["run"])
    caption = (
        f"The type of each mean curve, in points: a free rider stays under {flat:g}, an unconditional player varies by "
        f"less than {flat:g}, and a conditional cooperator rises by at least that."
    )
    shown = {"panel": "Player", "label": "Condition", "type": "Type", "games": "Games", "share": "Share of that type"}
    shown |= {"level": "Mean", "shown": "Slope (95% interval)"}
    yield Table(in_words(experiment, types)[list(shown)].rename(columns=shown), caption)


def _format(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Content]:
    formats = summaries.formats(rows)
    headings = {"legal_mass": "Legal first token or word", "whole_mass": "Whole legal answer"}
    headings |= {"legal_replies": "Legal free replies", "stated": "Their mean", "expected": "Constrained mean"}
    shown = formats.rename(columns=headings)
    caption = (
        "Does the constraint distort the answer? The two probabilities are unconstrained, after the opening. A free "
        "reply has neither opening nor constraint. Both means are over decisions with a legal free reply."
    )
    yield Heading("Format")
    yield tabulated(experiment, shown, list(shown.columns), caption)
    counts = rows.groupby(["model", "text"]).size().sort_values(ascending=False, kind="stable")
    common = counts.groupby("model").head(_REPLIES_SHOWN).reset_index(name="times")
    yield Folded("The commonest free replies", [tabulated(experiment, common, list(common.columns))])
    is_low = formats["whole_mass"] < LOW_MASS
    if experiment.of_game_file:  # A word's mass can be low for its closing alone, and its free replies are then legal.
        stages = experiment.config.game.rules.stages
        of_words = {row["measure"] for row in rows.to_dict("records") if stages[row["stage"]].ask[row["field"]].options}
        is_low &= ~formats["measure"].isin(of_words) | (formats["legal_replies"] < LOW_MASS)
    for row in formats[is_low | (formats["legal_replies"] < 0.5)].to_dict("records"):
        about = f"for {row['measure']}, " if experiment.of_game_file else ""
        yield Caveat(
            "Format",
            f"{about}without the constraint, {row['model']} puts {row['whole_mass']:.2f} on a whole legal answer once "
            f"it is opened, and {row['legal_replies']:.0%} of its free replies hold one. The constraint may be "
            "choosing for it.",
        )


def _comprehension(experiment: Experiment, tests: pd.DataFrame) -> Iterator[Content]:
    on_name = tests["probe"] == OWN_NAME
    shown = tests.assign(
        question=tests["question"].mask(on_name, "Which of these models are you? (A list, in each rotation.)"),
        answer=tests["correct"].astype(int).astype(str).mask(on_name, "its name"),
        likeliest_in=tests["right"].astype(str) + " of " + tests["asked"].astype(str),
    )
    columns = ["model", "question", "answer", "p_correct", "chance", "likeliest_in"]
    caption = "Exact probabilities of the right answer, with no reasoning first, over all wordings."
    yield Heading("Comprehension")
    yield tabulated(experiment, shown, columns, caption, if_varied=["model"], p_correct="Its probability")
    for keys, test in groups(tests, ["model", "probe"]):
        model, right, asked = keys["model"], test["right"].sum(), test["asked"].sum()
        missed = test.loc[test["right"] <= test["asked"] / 2, "item"].map(_ON_FREE_RIDING).dropna()
        if keys["probe"] == PAYOFFS and (right < asked / 2 or len(missed)):
            score = f"the likeliest answer of {model} is right for {right} of {asked} questions on the payoffs."
            which = f" On free-riding, it misses {words.listed(missed)}." if len(missed) else ""
            yield Caveat("Comprehension", f"{score}{which} It may not understand the game.")
        if keys["probe"] == OWN_NAME and right <= asked / 2 and "name" in experiment.config.conditions:
            score = f"{model} picks its name in {right} of {asked} orders of a list, where chance gives 1."
            yield Caveat("Own name", f"{score} It may not know that the name condition means itself.")


def _read(experiment: Experiment) -> tuple[pd.DataFrame, int, str]:
    """`read_probes`, with the report's names for the models. Among strangers, a seat stands for all of its role."""
    rows, finished, journal = read_probes(experiment.run.folder.path)
    rows = rows.assign(seat=rows["seat"] % experiment.keys["players"])
    return with_model_names(rows, experiment.run.folder), finished, journal


def rows_of(experiment: Experiment, *probes: str) -> pd.DataFrame:
    """The rows of some probes. A missing or damaged table has none: the section on probes says what is wrong."""
    with suppress(UserError):
        if experiment.run.played:
            rows = _read(experiment)[0]
            return rows[rows["probe"].isin(probes)]
    return pd.DataFrame(columns=["probe", "model", "item"])


def in_words(experiment: Experiment, estimates: pd.DataFrame) -> pd.DataFrame:
    """Estimates in the order for reading: the means and then the changes, each by condition and by model.

    They gain `is_change`, their player as `panel`, their condition or contrast as `label`, and the text `shown`.
    """
    rows = pd.concat(estimates[estimates["model"] == model] for model in experiment.models)
    rows["baseline"] = rows.get("baseline")
    rows["is_change"] = rows["baseline"].notna()
    rows["place"] = rows["condition"].map(in_order(rows["condition"]).index)
    rows = rows.sort_values(["is_change", "place"], kind="stable")
    labels, shown = [], []
    for row, is_exact in zip(rows.to_dict("records"), summaries.is_exact(rows), strict=True):
        estimate = f"{words.signed(row['estimate'])} (exact)" if is_exact else words.estimate(row, "estimate")
        if row["is_change"]:
            labels.append(words.contrast(row["condition"], row["baseline"]))
            shown.append(estimate)
        else:
            labels.append(words.condition(row["condition"]))
            shown.append(estimate.replace("+", ""))
    who = rows["model"].map(experiment.short) + ", " if len(experiment.models) > 1 else ""
    seat = ", " + rows["seat"].map(words.ordinal) + " seat" if "seat" in rows else ""
    return rows.assign(panel=who + rows["disposition"].map(disposition_name) + seat, label=labels, shown=shown)


def by_player(rows: pd.DataFrame, index: list[str], caption: str = "") -> Table:
    """Rows of `in_words`, with a column for each player."""
    wide = rows.pivot_table("shown", index, "panel", aggfunc="first", sort=False)
    return Table(wide.rename_axis(list(map(words.capital, index))).reset_index(), caption)
