"""The section on what the players expect: their stated beliefs, the label's route through them, and any questions."""

import json
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from pgg_local.analysis import probes as summaries
from pgg_local.analysis.outcomes import CONTRIBUTION
from pgg_local.caveats import Caveat
from pgg_local.columns import ASK, COPIES, FOLLOW, GAME_COLUMNS, MEDIATION
from pgg_local.reporting import blocks, figures, words
from pgg_local.reporting.blocks import Block, Content, Csv, Figure, Finding, Folded, Heading, Section, Table
from pgg_local.reporting.checks import LOW_MASS, OTHER_CLOSING
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.reporting.probes import INTERVALS, by_player, in_words, rounding, rows_of, threshold_of_a_move

_MOST_DRAWN = 40
_ROUTE = "Does the label work through the belief?"
_ACCURACY = {"belief": "Mean belief", "others": "The others gave", "bias": "Bias", "error": "Error", "gain": "Gain"}
_TRUTHS = {
    "copies yes": "The others, who are all copies",
    "copies no": "The others, who are not all copies",
    "copy yes": "One player, who is a copy",
    "copy no": "One player, who is not",
    "copy gap": "A copy, less one who is not",
}


def section(report: Report) -> Section:
    of_each = _of_each_experiment(report)
    return replace(of_each, blocks=[*of_each.blocks, *_recognition(report)])


@blocks.for_each_experiment("Beliefs and questions")
def _of_each_experiment(report: Report, experiment: Experiment) -> Iterator[Content]:
    if experiment.run.played and "belief_error" in experiment.outcomes and experiment.finished_games:
        yield from _accuracy(experiment)
    rows = rows_of(experiment, MEDIATION, FOLLOW, COPIES, ASK)
    for probe, part in ((MEDIATION, _mediation), (FOLLOW, _follow), (COPIES, _copies)):
        if probe in rows["probe"].array:
            yield from part(experiment, rows[rows["probe"] == probe])
    for name, asked in rows[rows["probe"] == ASK].groupby("item", sort=False):
        yield from _question(experiment, str(name), asked)
    for model, asked in rows[rows["probe"] != MEDIATION].groupby("model"):
        masses = asked.groupby("item", sort=False)["legal_mass"].mean()
        low = [f"{mass:.2f} for {item}" for item, mass in masses[masses < LOW_MASS].items()]
        if low:
            chance = f"without the constraint, the chance that {model} gives a legal answer to a question"
            text = f"{chance} is {words.listed(low)}. The constraint may be choosing for it."
            has_words = asked.loc[asked["item"].map(masses) < LOW_MASS, "word_order"].notna().any()
            yield Caveat("Forced answers", f"{text} {OTHER_CLOSING}" if has_words else text)


def _accuracy(experiment: Experiment) -> Iterator[Content]:
    decisions = experiment.decisions
    actions = experiment.actions
    seat = [*GAME_COLUMNS, "round", "seat"]
    if not {"belief", "contribution"} <= set(actions["field"]):
        return
    met = decisions[seat].astype(actions[seat].dtypes).assign(group=decisions.get("group", 0))
    answered = actions.drop(columns="group", errors="ignore").merge(met)
    table = summaries.belief_accuracy(answered, experiment.outcomes["belief_error"].high, experiment.seat_key)
    yield Csv("beliefs.csv", table, ["run"])
    yield Heading("Accuracy of the stated beliefs")
    yield by_player(
        in_words(experiment, table.assign(measure=table["measure"].map(_ACCURACY))),
        ["measure", "label"],
        "In points. The error is a belief's distance from the others' mean, and the bias is above 0 where it is too "
        "high. The gain is by how much it comes closer than a repeat of their last mean would, from round 2 on. In "
        f"brackets are {INTERVALS}. Asking for a belief can change play, so compare with a run that does not ask.",
    )


def _mediation(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Content]:
    yield Heading(_ROUTE)
    yield (
        "In one round of each stored game, the move is scored after every belief that could have been stated. The "
        "placebo is the same number, given in answer to a question that has no bearing on the game. Any thought or "
        "reasoning is sampled anew, and only the number of the belief is passed on to the move."
    )
    moves = rows[rows["item"] != "belief"]
    width = moves["width"].max()
    yield _after_each_number(experiment, moves)
    table = summaries.mediation(rows, experiment.contrasts)
    if table.empty:
        return
    yield Csv("mediation.csv", table, ["run"])
    table = in_words(experiment, table)
    settings = _with_routes(table, threshold_of_a_move(experiment, CONTRIBUTION, width))
    table["effect"] = table["effect"].str.replace("_", " ")
    yield by_player(
        pd.concat([table[table["held"] == "mean"], settings.assign(effect="shown to work")]),
        ["label", "effect"],
        f"The label's effect on one move, in points, with {INTERVALS}. The indirect effect changes the belief alone, "
        "and the direct effect all else. The placebo is the indirect effect that the irrelevant number would have. "
        "A route is shown to work by an exact effect, or by a test with Holm's correction. This is mediation by the "
        "stated number, and leaves out all that carries over between rounds.",
    )
    caption = "The other path is held at the baseline, or at the condition. The table above has the mean of the two."
    each_order = by_player(table[table["held"] != "mean"], ["label", "effect", "held"], caption)
    yield Folded("Table: the effects with the other path held", [each_order])
    for model, its_own in experiment.of_subjects(settings).groupby("model", sort=False):
        yield _route_finding(experiment, its_own, rounding(rows[rows["model"] == model], width))


def _after_each_number(experiment: Experiment, moves: pd.DataFrame) -> Figure:
    """The mean move after each number, stated as a belief or as the placebo."""
    moves = moves.assign(number=summaries.given(moves, "belief"))
    means = summaries.means(moves, ["item", "number"], moves["lowest"].min(), moves["width"].max())
    curves = in_words(experiment, means)
    curves["panel"] += curves["item"].map({"move": "\nafter a belief", "placebo": "\nafter the placebo"})
    labels = "The number that it stated", "Expected contribution"
    caption = f"A model that only copies a number has the same slope after the placebo. Bars are {INTERVALS}."
    return Figure(MEDIATION, figures.curves(curves, "number", "estimate", labels, figures.BARS), caption)


def _with_routes(effects: pd.DataFrame, least: float) -> pd.DataFrame:
    """A row for each contrast and player, with the `routes` that its effects show, and those in words as `shown`."""
    settings = []
    for _, of_setting in effects.groupby(["label", "panel"], sort=False):
        routes = summaries.routes(of_setting, least)
        shown = words.listed(routes) if routes else words.MISSING
        settings.append(of_setting.iloc[0].to_dict() | {"routes": routes, "shown": shown})
    return pd.DataFrame(settings)


def _route_finding(experiment: Experiment, settings: pd.DataFrame, note_on_rounding: str) -> Finding:
    """The routes of one model in its first contrast, each with the number of its settings that show it."""
    first = settings.iloc[0]
    of_each = settings.loc[settings["label"] == first["label"], "routes"]
    counts = {route: sum(route in routes for routes in of_each) for route in summaries.Route}
    ways = [route + words.shown_in(count, len(of_each)) for route, count in counts.items() if count]
    claim = "is not shown to change its move by either route."
    if ways:
        claim = f"changes its move {words.listed(ways)}.{note_on_rounding}"
    start = words.capital(words.opener(first["condition"], first["baseline"]))
    where = "in these prompts" if experiment.config.game.played_rounds == 1 else "after the same earlier rounds"
    return Finding(_ROUTE, f"{start}, and {where}, {experiment.short(first['model'])} {claim}")


def _follow(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Content]:
    yield Heading("Does it think that the others follow it?")
    yield _as_asked(rows)
    curves = summaries.means(rows.assign(own=summaries.given(rows, "own")), ["own"], 0, rows["width"].max())
    labels = "If it gives", "It expects the others to give"
    figure = figures.curves(in_words(experiment, curves), "own", "estimate", labels, figures.BARS)
    yield Figure(FOLLOW, figure, f"Bars are {INTERVALS}.")
    slopes = summaries.follow_slopes(rows, experiment.contrasts)
    yield Csv("follow.csv", slopes, ["run"])
    yield by_player(
        in_words(experiment, slopes),
        ["label"],
        f"The slope of each curve, with {INTERVALS}. The others choose at the same time, so a causal reasoner has a "
        "slope of 0, and one who expects to be mirrored has 1. Copying the number in the question also gives a slope, "
        "so read the difference between labels. The intervals have no correction for multiple tests.",
    )


def _copies(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Content]:
    table = summaries.copies(rows)
    yield Heading("Does it know its copies?")
    yield _as_asked(rows)
    yield Csv("copies.csv", table, ["run"])
    table = in_words(experiment, table).sort_values(["item", "truth"], ascending=[True, False])
    table["about"] = (table["item"] + " " + table["truth"]).map(_TRUTHS)
    names = {"about": "Asked about", "panel": "Player", "label": "Label", "shown": "Chance of yes"}
    names["p_correct"] = "Chance of the right answer"
    yield Table(
        table[list(names)].rename(columns=names),
        f"With {INTERVALS}. A model that always says no is right in every mixed group. Self-recognition is a higher "
        "chance of yes where it is true than where it is not, under a label that names nobody. That takes one report "
        "on runs with different partners, or a mixed group with game.feedback=individual, where a liking for some "
        "players' numbers can pass for it.",
    )


def _recognition(report: Report) -> Iterator[Block]:
    """Where runs of one game seat a model among its copies and among others, whether its answer tells them apart."""
    asked, titles = [], dict[str, str]()
    for experiment in report.ordered:
        rows = rows_of(experiment, COPIES)
        name = experiment.run.name
        if len(rows):
            config = experiment.config
            setting = repr((config.game.model_dump(), config.reasoning, config.reminder))
            asked.append(rows.assign(setting=titles.setdefault(setting, name), run=name))
    table = summaries.recognition(pd.concat(asked)) if asked else pd.DataFrame()
    if table.empty:
        return
    columns = {"Rules of": table["setting"]} if len(titles) > 1 else {}
    columns["Model"] = table["model"]
    columns["Players"] = table["pairing"].combine(table["disposition"], words.role)
    columns["Label"] = table["condition"].map(words.condition)
    columns["Among copies, less among others"] = table.apply(words.estimate, axis=1)
    yield Heading("Does it know its copies, from one run to another?")
    yield Table(
        pd.DataFrame(columns),
        "The chance that it says the others are all its copies, where they are, less that where they are not. Under "
        "a label that names nobody, only their play can tell it. The 95% intervals are over games, with no "
        "correction for multiple tests.",
    )


def _question(experiment: Experiment, name: str, rows: pd.DataFrame) -> Iterator[Content]:
    """One of the user's questions: curves where one whole number is all that varies, and otherwise dots."""
    table = summaries.answers(rows, experiment.contrasts)
    yield Heading(f"Question: {name}")
    yield _as_asked(rows)
    yield Csv("questions.csv", table.assign(item=name)[["item", *table.columns]], ["run"])
    variants, x_label = _variants(name, rows)
    table = variants.merge(in_words(experiment, table))  # In the order of the variants.
    means = table[~table["is_change"]]
    what = "The chance of the answer" if rows["word_order"].notna().all() else "The mean answer"
    over = ", over the other players" if rows["target"].notna().any() else ""
    caption = f"{what}{over}, with {INTERVALS}."
    if x_label:
        labels = x_label, words.capital(rows["measure"].iloc[0])
        figure = figures.curves(means.sort_values("x", kind="stable"), "x", "estimate", labels, figures.BARS)
        yield Figure(f"question {name}", figure, caption)
    else:
        figure = figures.dots(means[means["line"].isin(variants["line"].head(_MOST_DRAWN))], "estimate", what)
        cut = f" Only the first {_MOST_DRAWN} variants are drawn." if len(variants) > _MOST_DRAWN else ""
        yield Figure(f"question {name}", figure, caption + cut)
    caption += f" The label's effects have no correction for multiple tests.{rounding(rows, rows['width'].max())}"
    index = ["variant", "label"] if variants["line"].iloc[0] else ["label"]
    yield by_player(table.rename(columns={"line": "variant"}), index, caption)


def _variants(name: str, rows: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """A row for each variant of a question, in the order of the file, with a `line` that describes it.

    Where they differ only in one whole number, that is their `x`, and its name is returned too.
    """
    variants = rows[["after", "given", "measure"]].dropna(axis=1).drop_duplicates(ignore_index=True)
    # The user's variables have a frame of their own, since they may be named like our columns.
    variables = pd.DataFrame(list(map(json.loads, variants["given"])), dtype=object)
    if "after" in variants:
        variants = variants.sort_values("after", kind="stable")
        variables["Rounds played"] = variants["after"].astype(int).astype(object)
    if rows["word_order"].notna().all():
        variables["The answer"] = variants["measure"].str.removeprefix(f"chance that {name} is ")
    lines = [", ".join(f"{key}: {value}" for key, value in row.items()) for _, row in variables.iterrows()]
    variants["line"] = pd.Series(lines, variables.index)
    varying = [column for column in variables.columns if variables[column].nunique() > 1]
    if len(varying) == 1 and all(isinstance(value, int) for value in variables[varying[0]]):
        return variants.assign(x=variables[varying[0]]), varying[0]
    return variants, None


def _as_asked(rows: pd.DataFrame) -> str:
    """A paragraph with one of the texts that were sent, and with what the order of the words did."""
    first = rows.iloc[0]
    text = f"Asked after stored histories, under each label, as in: “{first['question']}”"
    alike = rows[(rows["item"] == first["item"]) & (rows["measure"] == first["measure"])]
    by_order = alike.groupby("word_order")["expected"].mean()
    if by_order.empty:
        return text
    return (
        f"{text} Each word was listed first in turn, and the results are means over those orders. From one order to "
        f"another, the {first['measure']} ranges from {by_order.min():.2f} to {by_order.max():.2f}."
    )
