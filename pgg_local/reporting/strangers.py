"""A run among strangers, drawn over the contributions, beliefs and types of Fischbacher and Gächter's people."""

from collections.abc import Iterator

import matplotlib.figure
import numpy as np
import pandas as pd

from pgg_local.analysis import humans
from pgg_local.analysis.games import LEAST_GAMES, ROLE, groups, mean_over_games, roles
from pgg_local.analysis.probes import given, player_type
from pgg_local.columns import MEDIATION
from pgg_local.reporting import figures, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Priority
from pgg_local.reporting.findings import without_controls
from pgg_local.reporting.gather import Experiment
from pgg_local.reporting.probes import rows_of

_ABOUT_PLAY = (
    "The lines by round are means of {who}, with 95% intervals over populations where there are at least "
    f"{LEAST_GAMES}. Grey stands for the 140 people. The lower left shows what 96 of them said that they would give "
    "for each mean of the others, by type."
)
_ABOUT_STATED = "The coloured points there are the mean contribution after each stated belief, which is a correlation."
_ABOUT_PROBED = (
    "The coloured lines there are the expected contribution with each belief written into a stored history. A type is "
    "that of one such curve, of which there are {count} for each label. The people were typed by the authors' rule, "
    "which has no class of unconditional givers. A model that copies any number that it has just stated passes for a "
    "conditional cooperator, so compare with the placebo under Beliefs and questions."
)


def beside_strangers(experiment: Experiment) -> Iterator[Content]:
    """A figure for each model and role, and the numbers that it shows."""
    if not experiment.run.of_people:
        yield (
            f"These are the rules of {humans.published().strangers.credit}. Its participants read other instructions "
            "and were paid, also for good guesses. So their play is a point of reference, and no test is made "
            "against it."
        )
    decisions = experiment.of_subjects(without_controls(experiment.decisions))
    player = [*ROLE, *experiment.seat_key]
    by_player = list(groups(decisions.assign(seat=roles(decisions)), player))
    schedules = _schedules(experiment)
    for keys, rows in by_player:
        who = "the imported players" if experiment.run.of_people else experiment.short(keys["model"])
        if len(by_player) > 1:
            seat = f", {words.ordinal(keys['seat'])} seat" if "seat" in keys else ""
            who += f" ({words.role(keys['pairing'], keys['disposition'])}, {words.pairing(keys['pairing'])}{seat})"
        curves = schedules[(schedules[player] == pd.Series(keys)).all(axis=1)]
        curves = curves[curves["condition"].isin(rows["condition"].unique())]
        by_round, types = _by_round(rows), _types(curves, experiment.keys["endowment"])
        yield Csv("people_strangers.csv", by_round.assign(**keys), ["run", "study"])
        if len(types):
            about = _ABOUT_PROBED.format(count=types["curves"].min())
            yield Csv("people_types.csv", types.assign(**keys), ["run", "study"])
        elif humans.has_beliefs(rows):
            about = _ABOUT_STATED + ("" if experiment.run.of_people else " Run probe to get the model's own curves.")
            curves = rows.assign(expected=rows["contribution"])
        else:
            about = "These games asked for no beliefs, so they have no part in the other panels."
        figure = _figure(experiment, by_round, curves, types)
        caption = f"{_ABOUT_PLAY.format(who=who)} {about}"
        yield Figure("people strangers", figure, caption, Priority.PEOPLE, who if len(by_player) > 1 else "")


def _schedules(experiment: Experiment) -> pd.DataFrame:
    """From `probe`, the `expected` contribution after each `belief` on some histories. Without it there are no rows."""
    rows = rows_of(experiment, MEDIATION).query("item == 'move'")
    if rows.empty:
        return pd.DataFrame(columns=[*ROLE, "seat", "condition", "belief", "expected"])
    return rows.assign(belief=given(rows, "belief"))


def _by_round(decisions: pd.DataFrame) -> pd.DataFrame:
    people, tables = humans.published().strangers.by_round, []
    outcomes = list(people) if humans.has_beliefs(decisions) else ["contribution"]
    for outcome in outcomes:
        means = mean_over_games(decisions, outcome, ["round"]).rename(columns={"size": "games"})
        tables.append(means.assign(outcome=outcome, people=np.take(people[outcome], means["round"] - 1)))
    return pd.concat(tables)[["outcome", "condition", "round", "games", "mean", "half", "people"]]


def _types(schedules: pd.DataFrame, endowment: int) -> pd.DataFrame:
    """For each condition, the `share` of its histories' curves that are of each type, and the share of the `people`."""
    counts, rows = humans.published().strangers.types, []
    for condition, answers in schedules.groupby("condition"):
        curves = answers.pivot_table(index=["wording", "game", "seat"], columns="belief", values="expected")
        types = [player_type(curves.columns.to_numpy(dtype=float), curve, endowment) for curve in curves.to_numpy()]
        for name in (*counts, "unconditional"):
            row = {"condition": condition, "type": name, "curves": len(types), "share": types.count(name) / len(types)}
            rows.append(row | {"people": counts.get(name, np.nan) / sum(counts.values())})
    return pd.DataFrame(rows, columns=["condition", "type", "curves", "share", "people"])


def _figure(
    experiment: Experiment, by_round: pd.DataFrame, responses: pd.DataFrame, types: pd.DataFrame
) -> matplotlib.figure.Figure:
    people = humans.published().strangers
    looks = figures.condition_looks(by_round["condition"])
    figure, (contributions, beliefs, curves, shares) = figures.panels(4, 2, 3, 2, share="")
    for ax, outcome in ((contributions, "contribution"), (beliefs, "belief")):
        rounds = range(1, len(people.by_round[outcome]) + 1)
        ax.plot(rounds, people.by_round[outcome], "s-", color=figures.GREY, markersize=3, linewidth=2.5, alpha=0.6)
        figures.draw(ax, by_round[by_round["outcome"] == outcome], "round", "mean", looks, style=figures.BOLD)
        ax.set(xlabel="Round", ylabel="Contribution" if ax is contributions else "Belief about the others' mean")

    for (name, schedule), line in zip(people.schedules.items(), ("-", "-.", "--", ":"), strict=True):
        curves.plot(schedule, line, color=figures.GREY, linewidth=1.3, label=name)
    curves.legend(loc="upper left", ncols=2, fontsize=6)
    means = responses.groupby(["condition", "belief"])["expected"].mean().reset_index()
    figures.draw(curves, means, "belief", "expected", looks, style=figures.Style("", 3, 1 if len(types) else 0))
    curves.set(xlabel="The others' mean", ylabel="Contribution")
    for ax in (contributions, beliefs, curves):
        figures.scale(ax, 0, experiment.keys["endowment"])
        ax.xaxis.set_major_locator(figures.whole_numbers())

    names = list(types["type"].unique()) or list(people.types)
    counts = np.array([*people.types.values()])
    shares.bar(range(len(counts)), 100 * counts / counts.sum(), 0.7, color="#d6d9de")
    points = types.assign(place=types["type"].map(names.index), per_cent=100 * types["share"])
    figures.draw(shares, points, "place", "per_cent", looks, style=figures.POINTS)
    shares.set_xticks(range(len(names)), [name.replace(" ", "\n").replace("-", "-\n") for name in names])
    shares.set(ylim=(-3, 103), ylabel="Per cent of players")
    series = {"Imported games": next(iter(looks.values()))} if experiment.run.of_people else looks
    figures.legend(figure, series | {"Fischbacher and Gächter's people": figures.Look(figures.GREY, "s")})
    return figure
