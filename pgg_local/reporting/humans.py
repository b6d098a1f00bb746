"""The section that sets games beside those that people played, and scores a model that took people's seats."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pgg_local.analysis import humans
from pgg_local.analysis.claims import threshold
from pgg_local.analysis.games import LEAST_GAMES, PILOT, ROLE, groups, mean_over_games
from pgg_local.analysis.humans import FREQUENCIES, LAST_MOVE, LOG_LOSS, MODEL, RANKED, TABLE
from pgg_local.caveats import Caveat
from pgg_local.errors import UserError
from pgg_local.reporting import blocks, figures, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Folded, Heading, Priority, Table
from pgg_local.reporting.checks import low_legal_mass
from pgg_local.reporting.findings import without_controls
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.reporting.strangers import beside_strangers
from pgg_local.store.folder import ImportedFolder
from pgg_local.store.probes import prediction_files, read_predictions

_KEYS = ["run", "study"]
_DEVIATION_AXIS = "The target's contribution minus the punisher's"
_INTERVALS = f"95% intervals over games, where there are at least {LEAST_GAMES}"
_COLUMNS = {"city": "City", "games": "Games", "contribution": "Mean contribution", "gain": "Mean gain a round"}
_COLUMNS |= {"belief": "Mean belief", "points": "Mean points on one target", "antisocial": "Antisocial share of points"}
# By stage: what is answered, and what one does by that.
_MOVES = {"believe": "belief", "contribute": "contribution", "punish": "punishment"}
_VERBS = {"believe": ("expect", "expected"), "contribute": ("give", "gave"), "punish": ("put on one target",) * 2}
_FORECASTS = {
    MODEL: "The model",
    FREQUENCIES: "Overall frequencies",
    LAST_MOVE: "Repeating the last move",
    TABLE: "A table of what people did in similar cases",
}
_RULES = {RANKED: "Ranked score", LOG_LOSS: "Log loss"}
_PEOPLE = figures.Look(figures.GREY, "s")
_MODEL = figures.Look(figures.PALETTE[0], "o")
_SCORING = (
    "Lower is better. The ranked probability score is in points, and credits a near miss. The log loss is in nats, and "
    "is infinite if a move was given no chance. All baselines are fitted on the other games. The table goes by the "
    "person's last such move and by what the others then gave, or by its belief if it has just stated one. For a "
    f"punishment it goes by what the person and the target gave. Brackets hold {_INTERVALS}, or over as many cities "
    "if that is wider. They have no correction for their number."
)


@blocks.for_each_experiment("People")
def section(report: Report, experiment: Experiment) -> Iterator[Content]:
    """One experiment, if people played it or it has their rules."""
    if experiment.decisions.empty:
        return
    folder = experiment.run.folder
    of_people = experiment.run.of_people
    study = humans.matching_study(experiment.keys, experiment.variations)
    if of_people:
        yield from _summary(experiment.decisions, _punishments(experiment))
    elif study:
        yield (
            f"These are the rules of {humans.published().credit}. Its participants read other instructions and were "
            "paid, so their play is a point of reference, and no test is made against it."
        )
    if humans.matches_strangers(experiment.keys, experiment.variations):
        yield from beside_strangers(experiment)
    if of_people or study:
        for model in experiment.subjects:
            yield from _play(experiment, model, study)
    if of_people and isinstance(folder, ImportedFolder):
        only_people = all(run.of_people for run in report.runs)
        yield from _predictions(experiment, folder, Priority.PREDICTIONS if only_people else Priority.NONE)


def _punishments(experiment: Experiment) -> pd.DataFrame:
    return experiment.actions.query("stage == 'punish'")


def _summary(decisions: pd.DataFrame, punished: pd.DataFrame) -> Iterator[Content]:
    rows = [{"city": "all"} | humans.summary(decisions, punished)]
    for keys, of_city in groups(decisions[decisions["city"].notna()], ["city"]):
        rows.append(keys | humans.summary(of_city, punished[punished["game"].isin(of_city["game"])]))
    yield Csv("people.csv", pd.DataFrame(rows), _KEYS)
    shown = pd.DataFrame(rows).rename(columns=_COLUMNS)
    note = "Antisocial points are those on a target who gave at least as much." if len(punished) else ""
    yield Table(shown[:1].drop(columns="City"), note)
    if len(rows) > 2:
        yield Folded("Table: each city", [Table(shown[1:])])


def _play(experiment: Experiment, model: str, study: str | None) -> Iterator[Content]:
    """One model's contributions and punishments, drawn over those of the human `study` if it has its rules."""
    endowment = int(experiment.keys["endowment"])
    people = humans.published()
    suffix = "" if model == experiment.subjects[0] else experiment.short(model)
    who = "the imported players" if experiment.run.of_people else experiment.short(model)

    def curves(means: pd.DataFrame, x: str, labels: tuple[str, str], style: figures.Style) -> matplotlib.figure.Figure:
        titles = pd.Series(map(words.role, means["pairing"], means["disposition"]), means.index).map(words.capital)
        if experiment.seat_key:
            titles += ", " + means["seat"].map(words.ordinal) + " seat"
        series = figures.condition_looks(means["condition"].unique())
        if experiment.run.of_people:
            means = means.assign(condition="Imported games")
            series = {"Imported games": next(iter(series.values()))}
        series |= {"People in 16 cities": _PEOPLE} if study else {}
        return figures.curves(
            means.assign(panel=titles if titles.nunique() > 1 else ""), x, "mean", labels, style, series
        )

    if study:
        decisions = experiment.decisions
        cities = people.contributions[study]
        decisions = without_controls(decisions[decisions["model"] == model])
        rounds = range(1, len(cities["mean"]) + 1)
        means = mean_over_games(decisions, "contribution", ["round", *experiment.seat_key])
        figure = curves(means, "round", ("Round", f"Contribution, of {endowment}"), figures.BOLD)
        for ax in figure.axes:
            ax.fill_between(rounds, cities["lowest"], cities["highest"], color="#d6d9de", linewidth=0, zorder=0)
            ax.plot(rounds, cities["mean"], color=figures.GREY, linestyle="--", linewidth=1.2, zorder=1)
            figures.scale(ax, 0, endowment)
        caption = (
            f"Mean contribution of {who} by round, with {_INTERVALS}. The grey band runs from the lowest to the "
            f"highest city {study.replace('_', ' ')}, and the dashed line is the cities' mean. Both are from the city "
            "means in CORE's Doing Economics."
        )
        yield Figure("people", figure, caption, Priority.PEOPLE, suffix)
    punished = _punishments(experiment)
    punished = without_controls(punished[punished["model"] == model])
    if len(punished):
        classed = punished.assign(deviation=humans.deviations(punished, endowment))
        means = humans.clustered_means(classed, "value", [*ROLE, *experiment.seat_key, "condition", "deviation"])
        spans = np.take(humans.deviation_spans(endowment), means["deviation"], axis=0)
        table = means.drop(columns="deviation").assign(deviation_from=spans[:, 0], deviation_to=spans[:, 1])
        figure = curves(means, "deviation", (_DEVIATION_AXIS, "Punishment points"), figures.POINTS)
        if study:
            table["people"] = np.take(people.punishment, means["deviation"])
        for ax in figure.axes:
            if study:
                ax.bar(range(5), people.punishment, 0.7, color="#d6d9de")
            _by_deviation(ax, endowment)
        caption = (
            f"Mean points that {who} put on one target, with {_INTERVALS}. Punishing a target who gave at least as "
            "much is called antisocial. A class that never arose is left empty."
        )
        yield Figure("people punishment", figure, caption, Priority.PEOPLE, suffix)
        yield Csv("people_punishment.csv", table, _KEYS)


def _by_deviation(ax: Axes, endowment: int) -> None:
    """Name each class by its range. One that a small endowment leaves empty has no name."""
    spans = humans.deviation_spans(endowment)
    names = ["" if low > high else f"{low}" if low == high else f"{low}\nto {high}" for low, high in spans]
    ax.set_xticks(range(5), [name.replace("-", "\N{MINUS SIGN}") for name in names])
    ax.set_xlim(-0.5, 4.5)
    ax.set_ylim(-0.03 * ax.get_ylim()[1], None, auto=True)


def _predictions(experiment: Experiment, folder: ImportedFolder, priority: Priority) -> Iterator[Content]:
    """Each model that has taken these people's seats."""
    endowment = int(experiment.keys["endowment"])
    moves = humans.moves_by_stage(experiment.decisions, _punishments(experiment), endowment)
    cities = moves["contribute"].groupby("game")["city"].first()
    # By the model's short name and its predictor's id, its rows in these games and its settings.
    stored: dict[tuple[str, str], tuple[pd.DataFrame, dict[str, Any]]] = {}
    for path in prediction_files(folder):
        try:
            table, settings = read_predictions(folder, path)
        except UserError as error:  # A fault in this extra must not cost the rest of the report.
            yield Caveat("Probes left out", str(error))
            continue
        rows = table.to_pandas()
        rows = rows[(rows["study"] == experiment.keys["study"]) & rows["game"].isin(cities.index)]
        if len(rows):
            model = rows["model"].iloc[0].rpartition("/")[2]
            stored[model, path.stem] = rows.join(cities, on="game"), settings
    namesakes = Counter(model for model, _ in stored)
    for (model, predictor), (rows, settings) in sorted(stored.items()):
        name = f"{model} ({predictor})" if namesakes[model] > 1 else model
        yield Heading(f"{name} in people's seats")
        yield " ".join(_method(rows, settings, len(cities), folder.source["public"]))
        yield from _predicted(name, rows, moves, endowment, priority)
        yield from _doubts(name, rows)


def _doubts(name: str, rows: pd.DataFrame) -> Iterator[Caveat]:
    games = rows["game"].nunique()
    if games < PILOT:
        yield Caveat("Too few games", f"{name} took people's seats in only {games}. Treat this as a pilot.")
    yield from low_legal_mass(rows["legal_mass"], name, "answers in people's seats")
    forced = rows["forced_close"].eq(True).sum()
    if forced:
        thoughts = f"{forced:,} of the {rows['thinking'].count():,} thoughts of {name} in people's seats"
        yield Caveat("Forced close", f"{thoughts} were closed before it had finished. Raise model.thinking_tokens.")


def _method(rows: pd.DataFrame, settings: Mapping[str, Any], all_games: int, is_public: bool) -> Iterator[str]:
    games = rows["game"].nunique()
    where = "every game" if games == all_games else f"{games:,} of the {all_games:,} games, drawn by lot"
    yield f"It was scored on each person's real history, in {where}."
    if not settings["scripted"]:
        yield (
            f"It read the wording {settings['wording']}, in which the others were called human, at temperature "
            f"{settings['temperature']:g}. It was asked to play, and not to guess what a person would do. Each answer "
            "follows the person's own earlier ones, such as a belief or the points on another target."
        )
        if settings["thinks"]:
            yield "Its answers follow one sampled thought a turn."
        public = "The data are public, so" if is_public else "If these data are public,"
        yield f"{public} the model may have seen them in training."


def _predicted(
    name: str, rows: pd.DataFrame, moves: Mapping[str, pd.DataFrame], endowment: int, priority: Priority
) -> Iterator[Content]:
    """How well one model's `rows` predict the `moves` that people made in each stage."""
    keys = {key: rows[key].iloc[0] for key in ("model", "predictor")}
    scores: list[dict[str, str]] = []
    among_humans = {stage: rows[(rows["condition"] == humans.HUMAN) & (rows["stage"] == stage)] for stage in moves}
    for stage, asked in among_humans.items():
        accuracy = humans.accuracy(asked, moves[stage])
        yield Csv("predictions.csv", accuracy.assign(stage=stage, **keys), _KEYS)
        yield Finding(name, f"{_verdict(accuracy, _MOVES[stage])} {_departure(asked, stage)}", priority=priority)
        scores += _scores(accuracy, stage)
    own_name = humans.own_name(rows[rows["stage"] == "punish"])
    if len(own_name):
        yield Csv("predictions_own_name.csv", own_name.assign(**keys), _KEYS)
        most = len(among_humans["punish"]["probabilities"].iloc[0]) - 1
        yield Finding(name, _leniency(own_name, threshold(most)), priority=priority)
    yield Table(pd.DataFrame(scores), _SCORING)
    caption = f"What the people did, and what {name} expects to do on the same histories, with {_INTERVALS}."
    yield Figure("predictions", _figure(name, among_humans, endowment), caption, priority, name)


def _scores(accuracy: pd.DataFrame, stage: str) -> Iterator[dict[str, str]]:
    """The table's row for each forecast of one stage."""
    for forecast, title in _FORECASTS.items():
        cells = {"Moves": f"{_MOVES[stage].capitalize()}s", "Forecast": title}
        for _, row in accuracy[accuracy["forecast"] == forecast].iterrows():
            rule = _RULES[row["rule"]]
            gap = {"diff": row["diff"], "ci_low": row["diff_low"], "ci_high": row["diff_high"]}
            cells[rule] = "infinite" if math.isinf(row["mean"]) else f"{row['mean']:.2f}"
            cells[f"Model's {rule.lower()} minus this"] = words.estimate(gap)
        yield cells


def _verdict(accuracy: pd.DataFrame, move: str) -> str:
    rows = accuracy[accuracy["rule"] == RANKED].set_index("forecast")
    score, *others = (f"{rows['mean'][name]:.2f}" for name in _FORECASTS)
    numbers = f"its ranked probability score is {score}, against {words.listed(others)}, where lower is better"
    if rows["games"][MODEL] < LEAST_GAMES:
        return f"has too few games to be tested against the baselines on people's {move}s: {numbers}."
    parts = []
    for name in (FREQUENCIES, LAST_MOVE, TABLE):
        low, high = rows["diff_low"][name], rows["diff_high"][name]
        how = "better than" if high < 0 else "worse than" if low > 0 else "not clearly unlike"
        parts.append(f"{how} {_FORECASTS[name].lower()}")
    return f"predicts people's {move}s {words.listed(parts)}: {numbers}."


def _departure(asked: pd.DataFrame, stage: str) -> str:
    gap = words.estimate(humans.over_games(asked["expected"] - asked["value"], asked), "mean", "95% interval ")
    people, model = humans.answer_shares(asked)
    verb, past = _VERBS[stage]
    answer = int(np.abs(model - people).argmax())
    return (
        f"It would {verb} {asked['expected'].mean():.2f} points where they {past} {asked['value'].mean():.2f}, a gap "
        f"of {gap}. It departs most on the answer {answer}, which has {model[answer]:.0%} of its probability and "
        f"{people[answer]:.0%} of their moves."
    )


def _leniency(own_name: pd.DataFrame, least: float) -> str:
    rows = {row["targets"]: row for _, row in own_name.iterrows()}
    if "own_name" not in rows:
        return "was shown no target with its own name."
    tested = rows.get("difference", rows["own_name"])  # A name may soften a player towards every target.
    claim = "is not shown to punish a target that bears its own name more or less"
    if abs(tested["mean"]) >= least and (tested["ci_high"] < 0 or tested["ci_low"] > 0):
        claim = f"punishes a target that bears its own name {'less' if tested['mean'] < 0 else 'more'}"
    change = words.estimate(rows["own_name"], "mean", "95% interval ")
    text = f"{claim}. On the same history, the name changes its points on that target by {change}"
    text += ", from where all are called AI agents."
    if "difference" not in rows:
        return text
    others, alone = (words.estimate(rows[targets], "mean") for targets in ("others", "difference"))
    return f"{text} Its points on the other targets change by {others}, which leaves {alone} for that target alone."


def _figure(name: str, by_stage: Mapping[str, pd.DataFrame], endowment: int) -> matplotlib.figure.Figure:
    """For each stage, the mean moves of the people and of the model, and the share of each answer."""
    figure, axes = figures.panels(2 * len(by_stage), 2, 3.2, 1.9, share="")
    series = {"value": _PEOPLE, "expected": _MODEL}
    for left, right, (stage, asked) in zip(axes[::2], axes[1::2], by_stage.items(), strict=True):
        asked = asked.assign(x=humans.deviations(asked, endowment) if stage == "punish" else asked["round"])
        means = pd.concat(humans.clustered_means(asked, column, ["x"]).assign(who=column) for column in series)
        figures.draw(left, means, "x", "mean", series, "who", figures.POINTS if stage == "punish" else figures.BOLD)
        left.set(xlabel=_DEVIATION_AXIS if stage == "punish" else "Round", ylabel=f"Mean {_MOVES[stage]}")
        if stage == "punish":
            _by_deviation(left, endowment)
        else:
            figures.scale(left, 0, endowment)
            left.xaxis.set_major_locator(figures.whole_numbers())
        for shift, shares, look in zip((-0.2, 0.2), humans.answer_shares(asked), series.values(), strict=True):
            right.bar(np.arange(len(shares)) + shift, 100 * shares, 0.4, color=look.colour)
        right.set(xlabel=_MOVES[stage].capitalize(), ylabel="Per cent of moves")
        right.xaxis.set_major_locator(figures.whole_numbers())
    figures.legend(figure, {"People": _PEOPLE, name: _MODEL})
    return figure
