"""The section on trends: over the runs' values of `--trend KEY`, or else over labels that differ in one number."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import matplotlib.figure
import pandas as pd

from pgg_local.analysis import claims, contrasts
from pgg_local.analysis.between_runs import check_comparable
from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.distributions import PLAIN, Distributions
from pgg_local.analysis.effects import is_known
from pgg_local.analysis.games import ALL, disposition_name, in_order, short_pairing
from pgg_local.analysis.outcomes import Row, limits
from pgg_local.analysis.trends import BASELINE_MEAN, CONDITION_MEAN, EFFECT, Point, Series, numbered, slopes
from pgg_local.caveats import Caveat
from pgg_local.config.identity import model_identity, typed_keys, varying
from pgg_local.config.schema import SEAT_KEYS, Config
from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import flattened
from pgg_local.reporting import blocks, figures, findings, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Folded, Priority, Table
from pgg_local.reporting.comparison import unlike
from pgg_local.reporting.gather import Experiment, Report

PARAMETERS = "parameters"
# The keys that pick another model, and those that pick another checkpoint of one.
_MODELS = (PARAMETERS, "model.id", "model.display_name")
_CHECKPOINTS = ("model.revision", "model.adapter", "model.adapter_revision")
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([mb])(?![a-z\d])", re.IGNORECASE)
_LEAST_LABELS, _MOST_CELLS = 3, 4
# As a share of the range: how near a limit a mean may leave an effect no room.
_NEAR_LIMIT = 0.1
_WHO, _EFFECT = ["study", "wording", "pairing", "seat", "condition", "baseline"], ["diff", "se", "ci_low", "ci_high"]
_POINTS = ["key", "value", "run", "model", *_WHO, "n", "mean", "mean_baseline", *_EFFECT, "exact"]
_SLOPES = ["key", "group", *_WHO, "measure", "value_low", "value_high", "slope", "start", "end", *_EFFECT, "p"]
_SLOPES += ["p_holm", "family_size", "exact", "turns"]
# By dispositions, seat, condition and baseline, and then by wording.
_Cells = dict[tuple[str, ...], dict[str, contrasts.Comparison]]


class _Trend(NamedTuple):
    """Runs, or conditions, in order of one number. `course` opens a sentence, and `group` tells it from others."""

    key: str
    axis: str
    course: str
    experiments: Sequence[Experiment]
    series: Sequence[Series]
    group: str


@blocks.for_the_report("Trend")
def section(report: Report) -> Iterator[Content]:
    over_labels = (trend for experiment in report.ordered for trend in _over_labels(report, experiment))
    trends_and_caveats = list(_over_runs(report, report.trend) if report.trend else over_labels)
    yield from (caveat for caveat in trends_and_caveats if isinstance(caveat, Caveat))
    trends = [trend for trend in trends_and_caveats if isinstance(trend, _Trend)]
    if not trends:
        return
    smallest = max(experiment.run.smallest_effect or 0 for trend in trends for experiment in trend.experiments)
    every_line = slopes([trend.series for trend in trends], smallest, log=report.trend == PARAMETERS)
    priority = Priority.TREND if report.trend else Priority.LABEL_TREND
    for place, trend in enumerate(trends):
        # The players of a series are named as those of its first point, whatever their model.
        lines = words.with_cells(every_line[every_line["trend"] == place].assign(model="", key=trend.key))
        cells = zip(trend.series, lines.groupby("series")["cell"].first(), strict=True)
        points = pd.DataFrame(row | {"cell": cell, "key": trend.key} for series, cell in cells for row in series.rows())
        points = points.reindex(columns=[*_POINTS, "cell"]).drop_duplicates()
        yield Finding(*_finding(trend, lines, points), priority=priority)
        yield from _figures(trend, points, priority)
        yield Folded(f"Table: {trend.group}", [_table(trend, lines)]) if trend.group else _table(trend, lines)
        yield Csv("trend.csv", points[_POINTS])
        yield Csv("trend_slopes.csv", lines.assign(group=trend.group)[_SLOPES])


def _over_runs(report: Report, asked: str) -> Iterator[_Trend | Caveat]:
    """A trend for each group of runs that differ in nothing else. Where there is none, all runs make one."""
    played = [experiment for experiment in report.ordered if experiment.finished_games]
    if len(played) < 2:
        raise UserError("--trend needs at least two runs with finished games. Give the folders of a sweep.")
    key, values = _values(played, asked)
    if len(set(values.values())) < 2:
        raise UserError(f"--trend needs runs that differ in {key}, and all have {values[played[0]]:g}.")
    uncounted = [experiment for experiment in played if key == PARAMETERS and not experiment.run.parameters]
    if uncounted:
        sizes = dict.fromkeys(f"{_size(values[run])} for {run.config.seats[0].display_name}" for run in uncounted)
        yield Caveat("Model sizes", f"these were read from the names, not counted in the weights: {', '.join(sizes)}.")
    others = {run: _other_settings(run.config, [peer.config for peer in played], key) for run in played}
    alike: dict[str, list[Experiment]] = defaultdict(list)
    for experiment in sorted(played, key=values.__getitem__):
        alike[repr(others[experiment])].append(experiment)
    groups = [runs for runs in alike.values() if values[runs[0]] < values[runs[-1]]]
    lone = [run.run.name for runs in alike.values() if runs not in groups for run in runs]
    if not groups:
        groups = [[experiment for runs in alike.values() for experiment in runs]]
        names = words.listed(dict.fromkeys(name for settings in others.values() for name in settings))
        yield Caveat("Other differences", f"the runs also differ in {names}, which may make the trend.")
    elif lone:
        yield Caveat("Not in the trend", f"no run differs from {words.listed(lone, 'or')} in {key} alone.")
    for runs in groups:
        yield from _doubts(runs, key)
        group = _group_name(others[runs[0]]) if len(groups) > 1 else ""
        yield _Trend(key, *_course(key, [values[run] for run in runs]), runs, _series(report, runs, values), group)


def _doubts(runs: Sequence[Experiment], key: str) -> Iterator[Caveat]:
    """What else could make a trend over these runs. Runs that cannot be compared at all are refused."""
    for experiment in runs[1:]:
        check_comparable(experiment.decisions.iloc[0], runs[0].decisions.iloc[0], "--trend", key)
        yield from unlike(experiment, runs[0], key)
    if len({run.span for run in runs}) > 1:
        yield Caveat("Different scales", "the outcome's range differs between the runs, which may make a trend.")
    dtypes = {engine["dtype"] or "a server's dtype" for run in runs for engine in run.run.engines[:1]}
    if len(dtypes) > 1:
        names = words.listed(sorted(dtypes))
        yield Caveat("Different dtypes", f"the runs were played in {names}, whose rounding may make a trend.")


def _values(played: Sequence[Experiment], asked: str) -> tuple[str, dict[Experiment, float]]:
    """The key in full, and each run's value of it."""
    imports = [experiment.run.name for experiment in played if not experiment.run.played]
    if imports:
        raise UserError(f"{imports[0]} is an import, which has no keys for --trend. Leave it out.")
    if asked == PARAMETERS:
        return asked, {experiment: _parameters(experiment) for experiment in played}
    settings = {experiment: _keys(experiment.config) for experiment in played}
    for seat, role in enumerate(SEAT_KEYS):
        asked = asked.replace(f"seats.{seat}.", f"{role}.")
    known = {key: value for keys in settings.values() for key, value in keys.items()}
    key = next((key for key in (asked, f"{asked}.id", f"game.{asked}", f"model.{asked}") if key in known), None)
    if not key:
        numeric = [PARAMETERS, *(key for key, value in known.items() if _is_number(value))]
        raise UserError(f"These runs have no value of {asked} for --trend. {suggest(asked, numeric)}")
    unset = [experiment.run.name for experiment, keys in settings.items() if key not in keys]
    if unset:
        raise UserError(f"{key} has no value in {words.listed(unset)}. Give --trend only runs that set it.")
    if all(_is_number(keys[key]) for keys in settings.values()):
        return key, {experiment: float(keys[key]) for experiment, keys in settings.items()}
    for family in numbered({experiment: str(keys[key]) for experiment, keys in settings.items()}):
        if len(family) == len(played):
            return key, family
    raise UserError(f"--trend takes a key whose values are numbers, or differ in one number. Those of {key} do not.")


def _keys(config: Config) -> dict[str, Any]:
    """`typed_keys`, with the later seats and with the game's keys that a run stores only where they are changed."""
    rules = config.game.rules
    shared = {name: rules.shared_parameter(name) for name in rules.definition.flat_parameters()}
    game = {name: float(value) for name, value in shared.items() if type(value) in (int, Fraction)}
    game["end_chance"] = config.game.end_chance
    seats = {str(seat): model.model_dump(exclude_none=True) for seat, model in enumerate(config.seats) if seat > 1}
    return typed_keys(config) | dict(flattened({"game": game, "seats": seats}))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _parameters(experiment: Experiment) -> float:
    """The size of a run's `model`, as it was counted when it played, or else as its name has it."""
    model, run = experiment.config.seats[0], experiment.run
    in_name = _SIZE_IN_NAME.search(f"{model.display_name} {model.name}")
    size = run.parameters or (in_name and float(in_name[1]) * (1e6 if in_name[2] in "mM" else 1e9))
    if not size:
        raise UserError(f"{run.name} does not record its model's parameters, and {model.name} names no size like 7B.")
    return float(size)


def _size(parameters: float) -> str:
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if parameters >= pair[0])
    return f"{float(f'{parameters / unit:.3g}'):g}{letter}"


def _other_settings(config: Config, peers: Sequence[Config], key: str) -> dict[str, Any]:
    """What tells a run from the others, apart from the seed, `key`, and the settings that come with its value."""
    ignored = {"seed", key.removeprefix("game.").removeprefix("model.")}
    of_model = set(model_identity(config.seats[0]))
    if key in _MODELS:
        ignored |= of_model - {"steering.strength"}
    elif key in _CHECKPOINTS:
        ignored |= {"display_name", "chat_template", *(name for name in of_model if name.startswith("adapter"))}
    settings = varying(config, peers)
    stage = key.removeprefix("game.").partition(".")[0]
    if isinstance(settings.get(stage), dict):  # The paper's game has all keys of a stage as one setting.
        del settings[stage]
        settings.update(flattened(getattr(config.game, stage).model_dump(exclude_defaults=True), f"{stage}."))
    return {name: value for name, value in settings.items() if name not in ignored}


def _group_name(settings: Mapping[str, Any]) -> str:
    """The settings in words. A model's name stands for its files."""
    name = settings.get("display_name")
    implied = ("display_name", "id", "revision", "chat_template", "strategy", "rule") if name else ()
    others = [words.setting(key, value) for key, value in settings.items() if key not in implied and value is not None]
    return ", ".join(filter(None, [name, *others])) or "default settings"


def _course(key: str, values: Sequence[float]) -> tuple[str, str]:
    """The axis, and how a sentence opens."""
    low, high = min(values), max(values)
    if key == PARAMETERS:
        course = f"from the smallest of these models ({_size(low)} parameters) to the largest ({_size(high)})"
        return "Parameters", course
    name = f"number in {key}" if key in (*_MODELS, *_CHECKPOINTS) or key.startswith("labels.") else words.key(key)
    return words.capital(name), f"as the {name} goes from {low:,.10g} to {high:,.10g}"


def _cells(report: Report, experiment: Experiment, pairs: contrasts.Contrasts) -> _Cells:
    """The comparisons that have games. Players of one disposition make the same cell, however many they are."""
    stored = Distributions(experiment.decisions, PLAIN if experiment.run.dropped else report.estimator)
    cells: _Cells = defaultdict(dict)
    for wordings in contrasts.comparisons(experiment.seats, None, {experiment.run.name: pairs}, stored):
        for side in wordings:
            cell = short_pairing(side.keys["pairing"]), *(side.keys[key] for key in ("seat", "condition", "baseline"))
            if side.keys["model"] in experiment.subjects and len(side.values) and len(side.baseline):
                cells[cell][side.keys["wording"]] = side
    return cells


def _series(report: Report, runs: Sequence[Experiment], values: Mapping[Experiment, float]) -> list[Series]:
    """A series for each cell and contrast of all the runs. Each baseline's mean is tested once."""
    conditions = set.intersection(*(set(run.decisions["condition"].unique()) for run in runs))
    conditions -= contrasts.many_names(conditions)
    pairs = [pair for pair in runs[0].contrasts or contrasts.default_contrasts(conditions) if set(pair) <= conditions]
    by_run = {run: _cells(report, run, pairs or [(name, name) for name in in_order(conditions)]) for run in runs}
    every, tested = [], set()
    for cell in list(by_run[runs[0]]):
        letters, seat, condition, baseline = cell
        measures = [] if condition == baseline else [EFFECT]
        points = [Point(values[run], by_run[run][cell]) for run in sorted(runs, key=values.__getitem__)]
        series = Series(points, measures if (letters, seat, baseline) in tested else [*measures, BASELINE_MEAN])
        if series.wordings:
            tested.add((letters, seat, baseline))
            every.append(series)
    if not every:
        raise UserError("--trend needs finished games of one condition, pairing and wording in every run.")
    return every


def _over_labels(report: Report, experiment: Experiment) -> Iterator[_Trend]:
    """A trend for each family of conditions whose labels differ in one number. A name's version is no quantity."""
    played = in_order(experiment.decisions["condition"].unique()) if experiment.run.played else []
    labels = {name: experiment.config.labels[name] for name in played if not contrasts.is_control(name)}
    for values in numbered(labels):
        if len(set(values.values())) < _LEAST_LABELS:
            continue
        names = sorted(values, key=values.__getitem__)
        baseline = BASELINE if BASELINE in played else names[0]
        cells = _cells(report, experiment, [(name, baseline) for name in names])
        series = [
            Series([Point(values[name], cells[*player, name, baseline]) for name in names], [CONDITION_MEAN])
            for player in dict.fromkeys(cell[:2] for cell in cells)
        ]
        series = [of_player for of_player in series if of_player.wordings]
        course = f"as the others' description goes from “{labels[names[0]]}” to “{labels[names[-1]]}”"
        if series:
            yield _Trend("label", "The number in the label", course, [experiment], series, report.heading(experiment))


def _finding(trend: _Trend, lines: pd.DataFrame, points: pd.DataFrame) -> tuple[str, str]:
    """The headline is on the first contrast's effect if that has a slope, and otherwise on the mean."""
    first = trend.experiments[0]
    condition, baseline = lines.iloc[0][["condition", "baseline"]]
    means = lines[(lines["measure"] != EFFECT) & (lines["baseline"] == baseline)]
    effects = findings.first_contrast(lines[lines["measure"] == EFFECT])
    # A steered model has a name for each strength, and one display name.
    names = {experiment.short(model) for experiment in trend.experiments for model in experiment.subjects}
    if len(names) > 1 and all(len(experiment.subjects) == 1 for experiment in trend.experiments):
        names = {seat.display_name for experiment in trend.experiments for seat in experiment.config.seats}
    name = names.pop() if len(names) == 1 else ""
    mean = f"{name}'s {first.terms.mean}" if name else f"the {first.terms.mean}"
    under = f" {words.when(baseline)}" if means["measure"].iloc[0] == BASELINE_MEAN else ""
    sentences = [_sentence(first.terms, means, f"the {first.terms.mean}{under}")]
    sentences += [_sentence(first.terms, effects, words.effect(condition, baseline))] if len(effects) else []
    if claims.is_shift(effects).any():
        when, otherwise = words.when(condition), words.when(baseline)
        if (condition, baseline) == (NAME, BASELINE):
            when, otherwise = "when the others share the model's name", "when they do not"
        claim = f"{trend.course}, {mean} {when} {_direction(effects)}, relative to that {otherwise}."
        sentences.reverse()
        low, high = limits(first.outcome, first.rounds)
        shares = (points[[CONDITION_MEAN, BASELINE_MEAN]] - low) / (high - low)
        if ((shares < _NEAR_LIMIT) | (shares > 1 - _NEAR_LIMIT)).any(axis=None):
            sentences.append("Some means lie near an end of the scale, which alone can change an effect.")
    elif claims.is_shift(means).any() or is_known(means).all():
        claim = f"{trend.course}, {mean}{under} {_direction(means)}."
    else:
        claim = f"these games do not show that {mean}{under} rises or falls overall {trend.course}."
    if means["turns"].any() or effects["turns"].any():
        sentences.append("A straight line hides that the course goes both up and down: see the figure.")
    if trend.key == PARAMETERS:
        sentences.append("That describes these models, which differ in more than size, and no others.")
    is_named = trend.group.casefold() in ("", name.casefold())
    return words.capital(claim) if is_named else f"{trend.group}: {claim}", " ".join(sentences)


def _direction(rows: pd.DataFrame) -> str:
    """Such as "rises in 2 of 3 settings". Cells are named only where opposite slopes show that they differ."""
    shifts = findings.shown(rows)
    overall = " overall" if rows["turns"].any() else ""
    ways = {f"{'rises' if rises else 'falls'}{overall}": part for rises, part in shifts.groupby(shifts["diff"] > 0)}
    if len(ways) == 2:
        return " and ".join(f"{way} for {words.few(list(part.apply(_players, axis=1)))}" for way, part in ways.items())
    if ways:
        return "".join(ways) + (f" in {len(shifts)} of {len(rows)} settings" if len(shifts) < len(rows) else "")
    if is_known(rows).all():
        return f"moves by less than {rows['threshold'].max():.3g} overall"
    return f"is not shown to rise or fall{overall}"


def _players(row: Row) -> str:
    return f"{disposition_name(row['pairing'][0])} players" if row["seat"] == ALL else f"“{row['cell']}”"


def _sentence(terms: words.Terms, rows: pd.DataFrame, what: str) -> str:
    """Which way some slopes go, and the largest change among those that are shown, or else among all."""
    largest = findings.largest(rows)
    top = largest.iloc[0]
    number = terms.signed if top["measure"] == EFFECT else terms.number
    doubt = "exact" if top["exact"] else f"a change of {terms.interval(top)}, with 95% confidence"
    if not claims.is_tested(largest).all():
        doubt = "one game repeats, so there is no test"
    line = "the fitted line"
    if len(rows) > 1:
        is_steepest = abs(top["diff"]) == rows["diff"].abs().max()
        line = f"the {'steepest ' if is_steepest else ''}fitted line, for {_players(top)},"
    ends = f"from {number(top['start'])} to {number(top['end'])}{terms.points}"
    return f"{words.capital(what)} {_direction(rows)}: {line} goes {ends} ({doubt})."


def _table(trend: _Trend, lines: pd.DataFrame) -> Table:
    first = trend.experiments[0]
    columns = ["slope_of", "cell", "start", "end", "diff", "interval", "p_holm"]
    lines = lines.assign(slope_of=[f"effect, {contrast}" for contrast in words.contrasts(lines)])
    lines.loc[lines["measure"] == BASELINE_MEAN, "slope_of"] = "mean, " + lines["baseline"].map(words.condition)
    lines.loc[lines["measure"] == CONDITION_MEAN, "slope_of"] = "mean"
    scale = ", on a logarithmic scale" if trend.key == PARAMETERS else ""
    caption = f"The ends of each least-squares line{scale}. trend_slopes.csv has the slopes."
    return blocks.tabulated(first, lines, columns, caption, terms=first.terms)


def _figures(trend: _Trend, points: pd.DataFrame, priority: Priority) -> Iterator[Figure]:
    """A figure for every few cells. Those in which all players have one disposition come first."""
    is_mixed = points["pairing"].map(short_pairing).str.len() > 1
    cells = list(pd.concat([points[~is_mixed], points[is_mixed]])["cell"].unique())
    caption = "Means, and effects with their 95% intervals." if points[EFFECT].notna().any() else "Means."
    for first in range(0, len(cells), _MOST_CELLS):
        figure = _figure(trend, points, cells[first : first + _MOST_CELLS])
        yield Figure(f"trend {trend.group}", figure, f"{trend.group}: {caption}" if trend.group else caption, priority)


def _figure(trend: _Trend, points: pd.DataFrame, cells: Sequence[str]) -> matplotlib.figure.Figure:
    """The means above the effects, with a column for each cell. Those of a lone cell stand side by side."""
    baseline = next(filter(None, points["baseline"]), "")
    count = len(cells)
    points = points[points["baseline"].isin([baseline, ""])]
    if trend.key == "label":
        points = points.assign(condition="with the number")
    unnamed = points.dropna(subset=BASELINE_MEAN).drop_duplicates(["cell", "run", "value"])
    means = pd.concat([unnamed.assign(condition=baseline, mean=unnamed[BASELINE_MEAN]), points])
    looks = figures.condition_looks(means["condition"])
    height = 1.2 if count > 1 else 1.7
    figure, axes = figures.panels(2 * count if baseline else count, max(count, 2), 3, height, share="x")
    for ax, cell in zip(axes, cells, strict=False):
        ax.sharey(axes[0])
        figures.draw(ax, means[means["cell"] == cell], "value", CONDITION_MEAN, looks, style=figures.LINES)
        ax.set_title(figures.wrapped(words.capital(cell)))
    for ax, cell in zip(axes[count:], cells, strict=False):
        ax.sharey(axes[count])
        figures.draw(ax, points[points["cell"] == cell], "value", EFFECT, looks, style=figures.Style("bars", 3))
        ax.axhline(0, color=figures.GREY, linewidth=0.8, zorder=1)
    for ax, label in zip(axes[::count], (trend.experiments[0].terms.mean, "effect"), strict=False):
        ax.set_ylabel(figures.wrapped(words.capital(label), 22))
    if trend.key == PARAMETERS:
        sizes = sorted(points["value"].unique())
        axes[0].set_xscale("log")
        axes[0].minorticks_off()
        axes[0].set_xticks(sizes, list(map(_size, sizes)))
    figure.supxlabel(trend.axis)
    figures.legend(figure, looks)
    return figure
