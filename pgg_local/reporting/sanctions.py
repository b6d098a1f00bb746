"""The section on punishment and reward: whom the points go to, and whether the own name is treated otherwise."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from pgg_local.analysis import claims, sanctions
from pgg_local.analysis.contrasts import NAME
from pgg_local.analysis.games import groups, roles
from pgg_local.analysis.humans import deviations
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.outcomes import CONTRIBUTION, SANCTIONS, Row
from pgg_local.caveats import Caveat
from pgg_local.columns import NAME_MOVED
from pgg_local.reporting import figures, findings, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Folded, Priority, for_each_experiment, tabulated
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.reporting.probes import rows_of

_VERBS = {"punish": "punishes", "reward": "rewards"}
_NOUNS = {"punish": "punishment", "reward": "reward"}
_WHOM = "the player that bears its own name"


@for_each_experiment("Punishment and reward")
def section(report: Report, experiment: Experiment) -> Iterator[Content]:
    if not (experiment.run.played and experiment.run.played.has_actions and len(experiment.decisions)):
        return
    names = sorted(SANCTIONS.keys() & experiment.effects.keys())
    totals = [finding for name in names for finding in findings.on_outcome(experiment, name)]
    rows = experiment.of_subjects(sanctions.targeted(experiment.actions))
    if rows.empty or CONTRIBUTION not in experiment.outcomes:
        yield from totals
        return
    yield from _places(experiment, rows)
    moved = _moved_names(experiment)
    described = sanctions.own_name_effects(rows)
    # This is the report's question unless some experiment asks the paper's.
    leads = all(other.run.played and NAME not in set(other.seats["condition"]) for other in report.experiments)
    priority = Priority.OWN_NAME if leads and (len(moved) or len(described)) else Priority.NONE
    for subject, row, rank in _subjects(experiment, moved, priority):
        claim, text = moved_name_claim(row)
        yield Finding(f"{subject} {claim}.", text, priority=rank)
    if len(moved):
        yield Csv("name_moved.csv", moved)
        yield from totals
    else:
        yield from (replace(finding, priority=priority) for finding in totals)
    if len(described):
        yield from _described(experiment, sanctions.with_rotating_name(rows), described, priority, len(moved) > 0)
    elif moved.empty:
        yield from _untested(experiment, rows)
    yield from _by_deviation(experiment, rows, "by deviation", Priority.NONE)


def _places(experiment: Experiment, rows: pd.DataFrame) -> Iterator[Caveat]:
    for keys, sent in groups(rows, ["model", "stage"]):
        most = experiment.config.game.rules.shared_parameter(f"{keys['stage']}.most")
        means = sanctions.points_by_place(sent, float(most or sent["value"].max() or 1))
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
    names = roles(rows).map(dict(enumerate(model.display_name for model in experiment.config.seats)))
    mentions = [name in label for name, label in zip(names, rows["target_label"], strict=True)]
    if len(sanctions.with_both_kinds(rows)):
        why = "it stays with the same seats in these games, so an effect of the name cannot be told from one of who "
        yield Caveat("Own name not tested", f"{why}sits there. The command probe moves it from one target to the next.")
    elif len(sanctions.with_both_kinds(rows.assign(target_has_own_name=mentions))):
        yield Caveat("Own name not tested", "a target bears it only if its whole label is the display name.")


def _moved_names(experiment: Experiment) -> pd.DataFrame:
    """The effects of moving the own name between targets. They have no rows unless the run has been probed."""
    probes = experiment.of_subjects(rows_of(experiment, NAME_MOVED))
    if probes.empty:
        return pd.DataFrame()
    # At temperature 0 a model's games are copies of a few, which would count many times.
    has_p = bool(experiment.keys["temperature"] != 0 or probes["engine"].isna().all())
    return sanctions.moved_name_effects(probes, has_p)


def _subjects(experiment: Experiment, effects: pd.DataFrame, priority: Priority) -> Iterator[tuple[str, Row, Priority]]:
    """Each row, after its model's name and whatever tells it from the other rows. Only the first has the `priority`."""
    for row in effects.to_dict("records"):
        names = {"pairing": words.pairing(row["pairing"]), "condition": words.condition(row["condition"])}
        where = ", ".join(name for key, name in names.items() if effects[key].nunique() > 1)
        yield experiment.short(row["model"]) + (f" ({where})" if where else ""), row, priority
        priority = Priority.NONE


def moved_name_claim(row: Row) -> tuple[str, str]:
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
        f"{start} bearing it changes a target's expected points by {words.estimate(row, label='95% interval ')}, from "
        f"{row['mean_others']:.2f}. That is the direct effect on one decision."
    )
    is_large = abs(row["diff"]) >= claims.threshold(row["bound"])
    games = row["n_lower" if way == "less" else "n_higher"]
    if is_large and row["p_holm"] < ALPHA:
        return f"{_VERBS[stage]} {_WHOM} {way}", size
    if is_large and row["p_sign_holm"] < ALPHA and 2 * games > row["n_lower"] + row["n_higher"]:
        return f"{stage}ed {_WHOM} {way} in the games seen", (
            f"{start} its bearer gets {way} in {games:,} of {row['n']:,} games. That passes a sign test, but the games "
            "are too few to show a size."
        )
    return not_shown, size


def _described(
    experiment: Experiment, rows: pd.DataFrame, effects: pd.DataFrame, priority: Priority, is_probed: bool
) -> Iterator[Content]:
    """The points on a bearer of the own name and on the others, as they fell in play."""
    yield Csv("own_name.csv", effects)
    advice = "To test it, run probe on this folder, which moves the name between targets on one history."
    for subject, row, rank in _subjects(experiment, effects.dropna(subset="diff"), priority):
        text = (
            f"put {row['mean_own_name']:.2f} {_NOUNS[row['stage']]} points on {_WHOM} in play, and "
            f"{row['mean_others']:.2f} on others, for the same contributions. That is descriptive, since the name may "
            "also have changed what was given."
        )
        yield f"{subject} {text}" if is_probed else Finding(subject, f"{text} {advice}", priority=rank)
    kinds = rows["target_has_own_name"].map({True: "the target bears its own name", False: "any other target"})
    yield from _by_deviation(experiment, rows.assign(condition=kinds), "own name", priority)
    columns = ["model", "stage", "condition", "pairing", "games", "mean_own_name", "mean_others", "diff", "interval"]
    caption = (
        "Expected points on one target. The difference is from a regression with a fixed effect for each wording, "
        "disposition and pair of contributions, and its interval from a jackknife over games. It is descriptive: a "
        "player that ignores names can show such a difference, if contributions follow the name."
    )
    table = tabulated(experiment, effects, columns, caption, mean_own_name="Own name", mean_others="Others")
    yield Folded("Table: its own name against the others", [table])


def _by_deviation(experiment: Experiment, rows: pd.DataFrame, name: str, priority: Priority) -> Iterator[Figure]:
    caption = (
        "Expected points on one target, from the stored distributions, by what that target gave beside the sender. "
        "Much is over half the endowment. A model's seats and pairings are taken together."
    )
    classes = deviations(rows, int(experiment.outcomes[CONTRIBUTION].high))
    rows = rows.assign(panel=rows["model"].map(experiment.short), deviation=classes)
    for keys, sent in groups(rows, ["stage"]):
        means = sent.groupby(["panel", "condition", "deviation"])["points"].mean().reset_index()
        labels = "What the target gave, beside the sender", f"{_NOUNS[keys['stage']].capitalize()} points"
        figure = figures.curves(means, "deviation", "points", labels, figures.LINES)
        figure.axes[0].set_xticks(range(5), ["much less", "less", "the same", "more", "much more"])
        figure.axes[0].set(xlim=(-0.4, 4.4), ylim=(0, 1.1 * means["points"].max() or 1))
        yield Figure(f"{keys['stage']} {name}", figure, caption, priority)
