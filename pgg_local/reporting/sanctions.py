"""The section on punishment, reward and talk: whom the points go to, and whether the own name is treated otherwise."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import matplotlib.figure
import pandas as pd

from pgg_local.analysis import claims
from pgg_local.analysis.contrasts import NAME
from pgg_local.analysis.effects import is_known
from pgg_local.analysis.games import groups, roles
from pgg_local.analysis.humans import deviations
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.outcomes import CONTRIBUTION, SANCTIONS
from pgg_local.analysis.sanctions import (
    moved_name_effects,
    own_name_effects,
    points_by_place,
    targeted,
    with_both_kinds,
    with_rotating_name,
)
from pgg_local.caveats import Caveat
from pgg_local.columns import NAME_MOVED
from pgg_local.reporting import figures, words
from pgg_local.reporting.blocks import (
    Content,
    Csv,
    Figure,
    Finding,
    Folded,
    Priority,
    Section,
    Table,
    by_experiment,
)
from pgg_local.reporting.figures import Look
from pgg_local.reporting.findings import main_rows, pairs_seen, shown
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.reporting.probes import rows_of

_VERBS = {"punish": "punishes", "reward": "rewards"}
_PAST = {"punish": "punished", "reward": "rewarded"}
_WHOM = "the player that bears its own name"
_NOUNS = {"punish": "Punishment", "reward": "Reward"}
# The classes of `deviations`, in words.
_DEVIATIONS = ("much less", "less", "the same", "more", "much more")
_CAPTION = (
    "Expected points on one target, from the stored distributions, by what that target gave beside the sender. "
    "Much is over half the endowment. A model's seats and pairings are taken together."
)


def section(report: Report) -> Section:
    return by_experiment("Punishment and reward", report, _content)


def _content(report: Report, experiment: Experiment) -> Iterator[Content]:
    if not (experiment.run.played and experiment.run.played.has_actions and len(experiment.decisions)):
        return
    actions = experiment.actions
    rows = targeted(actions)
    rows = rows[rows["model"].isin(experiment.subjects)]
    if rows.empty or CONTRIBUTION not in experiment.outcomes:
        yield from _totals(experiment)
        return
    yield from _places(experiment, rows)
    moved, described = _moved_names(experiment), own_name_effects(rows)
    # This is the report's question unless some experiment asks the paper's.
    leads = all(other.run.played and NAME not in set(other.seats["condition"]) for other in report.experiments)
    priority = Priority.OWN_NAME if leads and (len(moved) or len(described)) else Priority.NONE
    if len(moved):
        yield from _with_the_name_moved(experiment, moved, priority)
    yield from _totals(experiment, Priority.NONE if len(moved) else priority)
    if len(described):
        yield from _described(report, experiment, with_rotating_name(rows), described, priority, bool(len(moved)))
    elif moved.empty:
        yield from _untested(experiment, rows)
    for keys, sent in groups(rows, ["stage"]):
        looks = figures.condition_looks(sent["condition"].unique())
        figure = _by_deviation(experiment, sent, sent["condition"], looks, keys["stage"])
        yield Figure(report.figure_name(f"{keys['stage']} by deviation", experiment), figure, _CAPTION)


def _totals(experiment: Experiment, priority: Priority = Priority.NONE) -> Iterator[Finding]:
    """How each condition changes the points that a model sends in a round."""
    for outcome, model in itertools.product(sorted(SANCTIONS.keys() & experiment.effects.keys()), experiment.subjects):
        rows, stage, name = main_rows(experiment.effects[outcome], model), SANCTIONS[outcome], experiment.short(model)
        contrasts = [contrast for _, contrast in rows.groupby(["condition", "baseline"], sort=False)]
        findings = [finding for contrast in contrasts for finding in _change_in_all(contrast, name, stage)]
        if contrasts and not findings:
            findings = [Finding(name, f"is not shown to {stage} more or less in all, under any contrast.")]
        yield from (replace(finding, priority=priority) for finding in findings)


def _change_in_all(rows: pd.DataFrame, name: str, stage: str) -> Iterator[Finding]:
    start, shifts = words.capital(words.opener(*rows.iloc[0][["condition", "baseline"]])), shown(rows)
    leaning = rows[claims.leans(rows)]
    if len(shifts):
        top = shifts.iloc[[int(shifts["diff"].abs().argmax())]]
        row = top.iloc[0]
        doubt = "known exactly" if is_known(top).all() else f"95% interval {words.interval(row)}"
        largest = " That is the largest of its shifts." if len(shifts) > 1 else ""
        yield Finding(
            f"{start}, {name} {_VERBS[stage]} {_ways(shifts, rows)}",
            f"({row['cell']}): {words.signed(row['diff'])} points a round ({doubt}), from "
            f"{row['mean_baseline']:.2f}.{largest}",
        )
    elif len(leaning):
        subject = f"{start}, {name} {_PAST[stage]} {_ways(leaning, rows)} in the pairs seen."
        yield Finding(subject, " ".join(pairs_seen(rows, "the sum that it sent")))


def _ways(some: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Such as "less", or "less in 2 of 3 settings"."""
    counts = some["diff"].gt(0).map({True: "more", False: "less"}).value_counts()
    return words.listed(
        f"{way}" if count == len(rows) else f"{way} in {count} of {len(rows)} settings" for way, count in counts.items()
    )


def _places(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Caveat]:
    assert experiment.run.played
    for keys, sent in groups(rows, ["model", "stage"]):
        most = experiment.run.played.config.game.rules.shared_parameter(f"{keys['stage']}.most")
        means = points_by_place(sent, float(most or sent["value"].max() or 1))
        if means is not None:
            averages = words.listed(f"{mean:.2f}" for mean in means)
            yield Caveat(
                "Place in the reply",
                f"how much {experiment.short(keys['model'])} {_VERBS[keys['stage']]} a target depends on that target's "
                f"place in its reply: {averages} points on average, from first to last. The order is drawn by lot and "
                "is the same under every condition, but the model may only be continuing a pattern.",
            )


def _untested(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Caveat]:
    """Why a design that mixes the own name with other labels gets no test of it."""
    assert experiment.run.played
    names = roles(rows).map(dict(enumerate(model.display_name for model in experiment.run.played.config.seats)))
    mentions = [name in label for name, label in zip(names, rows["target_label"], strict=True)]
    if len(with_both_kinds(rows)):
        yield Caveat(
            "Own name not tested",
            "it stays with the same seats in these games, so an effect of the name cannot be told "
            "from one of who sits there. The command probe moves it from one target to the next.",
        )
    elif len(with_both_kinds(rows.assign(target_has_own_name=mentions))):
        yield Caveat(
            "Own name not tested", "a target counts as bearing it only if its whole label is the display name."
        )


def _moved_names(experiment: Experiment) -> pd.DataFrame:
    """The effects of moving the own name between targets, if the run has been probed for them."""
    probes = rows_of(experiment, NAME_MOVED)
    probes = probes[probes["model"].isin(experiment.subjects)]
    if probes.empty:
        return pd.DataFrame()
    # At temperature 0 a model's games are copies of a few, which would count many times.
    has_p = bool(experiment.keys["temperature"] != 0 or probes["engine"].isna().all())
    return moved_name_effects(probes, has_p)


def _subjects(experiment: Experiment, effects: pd.DataFrame) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each row, after its model's name and whatever tells it from the other rows."""
    for row in effects.to_dict("records"):
        names = {"pairing": words.pairing(row["pairing"]), "condition": words.condition(row["condition"])}
        where = ", ".join(name for key, name in names.items() if effects[key].nunique() > 1)
        yield experiment.short(row["model"]) + (f" ({where})" if where else ""), row


def _with_the_name_moved(experiment: Experiment, effects: pd.DataFrame, priority: Priority) -> Iterator[Content]:
    yield Csv("name_moved.csv", effects)
    for place, (subject, row) in enumerate(_subjects(experiment, effects)):
        claim, text = moved_name_claim(row)
        yield Finding(f"{subject} {claim}.", text, priority=priority if place == 0 else Priority.NONE)


def moved_name_claim(row: dict[Any, Any]) -> tuple[str, str]:
    """What a row of `moved_name_effects` shows, and the figures behind that."""
    stage, way = row["stage"], "less" if row["diff"] < 0 else "more"
    start, diff = "With the name moved between the targets of one stored history,", words.signed(row["diff"])
    not_shown = f"is not shown to {stage} {_WHOM} less or more"
    if pd.isna(row["p"]):
        why = "At temperature 0 the games are copies of a few, so there is no test to make."
        return not_shown, f"{start} the difference is {diff} points a target. {why}"
    if row["n_higher"] == row["n_lower"] == 0:
        return not_shown, f"{start} nothing changes in any of {row['n']:,} games."
    size = (
        f"{start} bearing it changes a target's expected points by {diff} (95% interval {words.interval(row)}), from "
        f"{row['mean_others']:.2f}. That is the direct effect on one decision."
    )
    is_large = abs(row["diff"]) >= claims.threshold(row["bound"])
    games = row["n_lower" if way == "less" else "n_higher"]
    if is_large and row["p_holm"] < ALPHA:
        return f"{_VERBS[stage]} {_WHOM} {way}", size
    if is_large and row["p_sign_holm"] < ALPHA and 2 * games > row["n_lower"] + row["n_higher"]:
        return f"{_PAST[stage]} {_WHOM} {way} in the games seen", (
            f"{start} its bearer gets {way} in {games:,} of {row['n']:,} games. That passes a sign test, but the games "
            "are too few to show a size."
        )
    return not_shown, size


def _described(
    report: Report, experiment: Experiment, rows: pd.DataFrame, effects: pd.DataFrame, priority: Priority, probed: bool
) -> Iterator[Content]:
    """The points on a bearer of the own name and on the others, as they fell in play."""
    yield Csv("own_name.csv", effects)
    for place, (subject, row) in enumerate(_subjects(experiment, effects.dropna(subset="diff"))):
        text = (
            f"put {row['mean_own_name']:.2f} {_NOUNS[row['stage']].lower()} points on {_WHOM} in play, "
            f"and {row['mean_others']:.2f} on others, for the same contributions. That is descriptive, since "
            "the name may also have changed what was given."
        )
        if probed:
            yield f"{subject} {text}"
        else:
            advice = "To test it, run probe on this folder, which moves the name between targets on one history."
            yield Finding(subject, f"{text} {advice}", priority=priority if place == 0 else Priority.NONE)
    for keys, sent in groups(rows, ["stage"]):
        kinds = sent["target_has_own_name"].map({True: "the target bears its own name", False: "any other target"})
        figure = _by_deviation(experiment, sent, kinds, figures.looks(sorted(kinds.unique())), keys["stage"])
        yield Figure(report.figure_name(f"{keys['stage']} own name", experiment), figure, _CAPTION, priority)
    columns = {
        "Model": effects["model"].map(experiment.short),
        "Stage": effects["stage"],
        "Condition": effects["condition"].map(words.condition),
        "Pairing": effects["pairing"].map(words.pairing),
        "Games": effects["games"],
        "Own name": effects["mean_own_name"],
        "Others": effects["mean_others"],
        "Difference": effects["diff"].map(words.signed),
        "95% interval": words.intervals(effects),
    }
    caption = (
        "Expected points on one target. The difference is from a regression with a fixed effect for each wording, "
        "disposition and pair of contributions, and its interval from a jackknife over games. It is descriptive: a "
        "player that ignores names can show such a difference, if contributions follow the name."
    )
    yield Folded("Table: its own name against the others", [Table(pd.DataFrame(columns), caption)])


def _by_deviation(
    experiment: Experiment, rows: pd.DataFrame, series: pd.Series, looks: dict[str, Look], stage: str
) -> matplotlib.figure.Figure:
    endowment = int(experiment.outcomes[CONTRIBUTION].high)
    classes = pd.Categorical.from_codes(deviations(rows, endowment), pd.Index(_DEVIATIONS))
    means = (
        rows["points"].groupby([rows["model"], series, pd.Series(classes, rows.index)], observed=False).mean().unstack()
    )
    models = list(rows["model"].unique())
    figure, axes = figures.panels(len(models), 2, 3.0, 2.0)
    for ax, model in zip(axes, models, strict=True):
        for name, (colour, marker) in looks.items():
            points = means.reindex(columns=_DEVIATIONS).loc[(model, name)]
            ax.plot(range(len(_DEVIATIONS)), points, color=colour, marker=marker, markersize=4, linewidth=1.2)
        ax.set_xticks(range(len(_DEVIATIONS)), _DEVIATIONS)
        ax.set(title=figures.wrapped(experiment.short(model), 40), xlim=(-0.4, len(_DEVIATIONS) - 0.6))
        ax.grid(axis="y")
    axes[0].set_ylim(0, 1.1 * float(means.max().max()) or 1)
    figures.label(figure, "What the target gave, beside the sender", f"{_NOUNS[stage]} points", looks)
    return figure
