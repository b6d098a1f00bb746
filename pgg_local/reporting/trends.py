"""The section on trends: over the runs' values of `--trend KEY`, or else over labels that differ in one number."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import matplotlib.figure
import pandas as pd
from matplotlib.axes import Axes

from pgg_local.analysis import claims, trends
from pgg_local.analysis.between_runs import check_comparable
from pgg_local.analysis.contrasts import (
    BASELINE,
    NAME,
    Comparison,
    Contrasts,
    comparisons,
    default_contrasts,
    is_control,
    many_names,
)
from pgg_local.analysis.distributions import PLAIN, Distributions
from pgg_local.analysis.effects import is_known
from pgg_local.analysis.games import ALL, disposition_name, in_order
from pgg_local.analysis.outcomes import limits
from pgg_local.analysis.trends import BASELINE_MEAN, CONDITION_MEAN, EFFECT, Point, Series
from pgg_local.caveats import Caveat
from pgg_local.config.identity import model_identity, typed_keys, varying
from pgg_local.config.schema import Config
from pgg_local.errors import UserError, suggest
from pgg_local.reporting import exports, figures, words
from pgg_local.reporting.blocks import Block, Figure, Finding, Folded, Priority, Section, Table
from pgg_local.reporting.comparison import unlike
from pgg_local.reporting.gather import Experiment, Report

PARAMETERS = "parameters"
# The keys that pick another model, and those that pick another checkpoint of one.
_MODELS = (PARAMETERS, "model.id", "model.display_name")
_CHECKPOINTS = ("model.revision", "model.adapter", "model.adapter_revision")
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([mb])(?![a-z\d])", re.IGNORECASE)
_LEAST_LABELS, _MOST_COLUMNS, _MOST_NAMED = 3, 4, 4
# As a share of the range: how near a limit a mean may leave an effect no room.
_NEAR_LIMIT = 0.1
_WHO = ["study", "wording", "pairing", "seat", "condition", "baseline"]
_POINT_COLUMNS = ["key", "value", "run", "model", *_WHO, "n", "mean", "mean_baseline", "diff", "se", "ci_low"]
_POINT_COLUMNS += ["ci_high", "exact"]
_SLOPE_COLUMNS = ["key", "group", *_WHO, "measure", "value_low", "value_high", "slope", "start", "end", "diff", "se"]
_SLOPE_COLUMNS += ["ci_low", "ci_high", "p", "p_holm", "family_size", "exact", "turns"]
# By dispositions, seat, condition and baseline, and then by wording.
_Cells = dict[tuple[str, str, str, str], dict[str, Comparison]]


@dataclass(frozen=True)
class _Trend:
    """Runs, or conditions, in order of one number. `course` opens a sentence, and `group` tells it from others."""

    key: str
    axis: str
    course: str
    experiments: Sequence[Experiment]
    series: Sequence[Series]
    group: str = ""

    @property
    def whose(self) -> str:
        """Whose mean it is, or "the". A steered model has a name for each strength, and one display name."""
        names = {experiment.short(model) for experiment in self.experiments for model in experiment.subjects}
        if len(names) > 1 and all(len(experiment.subjects) == 1 for experiment in self.experiments):
            names = {seat.display_name for experiment in self.experiments for seat in _config(experiment).seats}
        return f"{names.pop()}'s" if len(names) == 1 else "the"


def section(report: Report) -> Section:
    caveats: list[Caveat] = []
    if report.trend:
        found, caveats = _over_runs(report, report.trend)
    else:
        found = [trend for experiment in report.ordered for trend in _over_labels(report, experiment)]
    if not found:
        return Section("Trend", [])
    smallest = [experiment.run.smallest_effect for trend in found for experiment in trend.experiments]
    log, priority = report.trend == PARAMETERS, Priority.TREND if report.trend else Priority.LABEL_TREND
    slopes = trends.slopes([trend.series for trend in found], max(filter(None, smallest), default=None), log)
    blocks: list[Block] = []
    all_points, all_slopes = [], []
    for place, trend in enumerate(found):
        rows = pd.DataFrame([row for series in trend.series for row in _points(trend, series)])
        points = rows.reindex(columns=[*_POINT_COLUMNS, "cell"]).drop_duplicates()
        lines = slopes[slopes["trend"] == place].assign(key=trend.key, group=trend.group)
        lines = lines.assign(cell=[_cell(trend, series) for series in trend.series for _ in series.measures])
        blocks += [replace(_finding(trend, lines, points), priority=priority), *_figures(trend, points, priority)]
        table = _table(trend, lines)
        blocks.append(Folded(f"Table: {trend.group}", [table]) if trend.group else table)
        all_points.append(points[_POINT_COLUMNS])
        all_slopes.append(lines[_SLOPE_COLUMNS])
    files = {"trend.csv": exports.csv(pd.concat(all_points)), "trend_slopes.csv": exports.csv(pd.concat(all_slopes))}
    return Section("Trend", blocks, caveats={"": caveats}, files=files)


def _config(experiment: Experiment) -> Config:
    if not experiment.run.played:
        raise UserError(f"{experiment.run.name} is an import, which has no keys for --trend. Leave it out.")
    return experiment.run.played.config


def _over_runs(report: Report, asked: str) -> tuple[list[_Trend], list[Caveat]]:
    """A trend for each group of runs that differ in nothing else. Where there is none, all runs make one."""
    played = [experiment for experiment in report.ordered if experiment.finished_games]
    if len(played) < 2:
        raise UserError("--trend needs at least two runs with finished games. Give the folders of a sweep.")
    key, values, caveats = _values(played, asked)
    if len(set(values.values())) < 2:
        raise UserError(f"--trend needs runs that differ in {key}, and all have {values[played[0].run.name]:g}.")
    groups: dict[str, list[Experiment]] = defaultdict(list)
    for experiment in sorted(played, key=lambda experiment: values[experiment.run.name]):
        groups[repr(_other_settings(experiment, played, key))].append(experiment)
    clean = [runs for runs in groups.values() if len({values[run.run.name] for run in runs}) > 1]
    lone = [run.run.name for runs in groups.values() if not any(runs is kept for kept in clean) for run in runs]
    if not clean:
        clean = [[experiment for runs in groups.values() for experiment in runs]]
        others = words.listed(dict.fromkeys(name for run in played for name in _other_settings(run, played, key)))
        caveats.append(Caveat("Other differences", f"the runs also differ in {others}, which may make the trend."))
    elif lone:
        caveats.append(Caveat("Not in the trend", f"no run differs from {words.listed(lone, 'or')} in {key} alone."))
    found = []
    for first, *rest in clean:
        for experiment in rest:
            check_comparable(experiment.decisions.iloc[0], first.decisions.iloc[0], "--trend", key)
            caveats += unlike(experiment, first, key)
        series = list(_series_of_runs(report, [first, *rest], values))
        if not series:
            raise UserError("--trend needs finished games of one condition, pairing and wording in every run.")
        axis, course = _course(key, [point.value for point in series[0].points])
        group = _group_name(_other_settings(first, played, key)) if len(clean) > 1 else ""
        found.append(_Trend(key, axis, course, [first, *rest], series, group))
    if len({experiment.span for experiment in played}) > 1:
        caveats.append(
            Caveat("Different scales", "the outcome's range differs between the runs, which may make a trend.")
        )
    return found, caveats


def _values(played: Sequence[Experiment], asked: str) -> tuple[str, dict[str, float], list[Caveat]]:
    """The key in full, each run's value of it by the run's name, and what gives reason to doubt those."""
    if asked == PARAMETERS:
        return PARAMETERS, *_sizes(played)
    settings = {experiment.run.name: typed_keys(_config(experiment)) for experiment in played}
    known = {key for keys in settings.values() for key in keys}
    key = next((key for key in (asked, f"{asked}.id", f"game.{asked}", f"model.{asked}") if key in known), None)
    if not key:
        numeric = {key for keys in settings.values() for key, value in keys.items() if _is_number(value)}
        raise UserError(f"These runs have no value of {asked} for --trend. {suggest(asked, {*numeric, PARAMETERS})}")
    unset = [name for name, keys in settings.items() if key not in keys]
    if unset:
        raise UserError(f"{key} has no value in {words.listed(unset)}. Give --trend only runs that set it.")
    values = {name: keys[key] for name, keys in settings.items()}
    if all(map(_is_number, values.values())):
        return key, {name: float(value) for name, value in values.items()}, []
    for family in trends.numbered({name: str(value) for name, value in values.items()}):
        if len(family) == len(values):
            return key, family, []
    raise UserError(f"--trend takes a key whose values are numbers, or differ in one number. Those of {key} do not.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _sizes(played: Sequence[Experiment]) -> tuple[dict[str, float], list[Caveat]]:
    """The size of each run's `model`, as it was counted when it played, or else as its name has it."""
    sizes, named = {}, []
    for experiment in played:
        model, name = _config(experiment).seats[0], experiment.run.name
        in_name = _SIZE_IN_NAME.search(f"{model.display_name} {model.name}")
        if experiment.run.parameters:
            sizes[name] = float(experiment.run.parameters)
        elif in_name and float(in_name[1]):
            sizes[name] = float(in_name[1]) * (1e6 if in_name[2] in "mM" else 1e9)
            named.append(f"{_size(sizes[name])} for {model.display_name}")
        else:
            raise UserError(f"{name} does not record its model's parameters, and {model.name} names no size like 7B.")
    text = f"these were not counted in the weights, so they are read from the names: {', '.join(dict.fromkeys(named))}."
    return sizes, [Caveat("Model sizes", text)] if named else []


def _size(parameters: float) -> str:
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (0, "")) if parameters >= pair[0])
    return f"{float(f'{parameters / (unit or 1):.3g}'):g}{letter}"


def _other_settings(experiment: Experiment, played: Sequence[Experiment], key: str) -> dict[str, Any]:
    """What tells a run from the others, apart from the seed, `key`, and the settings that come with its value."""
    config = _config(experiment)
    settings, of_model = varying(config, list(map(_config, played))), set(model_identity(config.seats[0]))
    ignored = {"seed", key.removeprefix("game.").removeprefix("model.")}
    if key in _MODELS:
        ignored |= of_model - {"steering.strength"}
    elif key in _CHECKPOINTS:
        ignored |= {"display_name", "chat_template", *(name for name in of_model if name.startswith("adapter"))}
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
        return (
            "Parameters",
            f"from the smallest of these models ({_size(low)} parameters) to the largest ({_size(high)})",
        )
    name = words.key(key)
    if key in (*_MODELS, *_CHECKPOINTS) or key.startswith("labels."):
        name = f"number in {key}"
    return words.capital(name), f"as the {name} goes from {low:,.10g} to {high:,.10g}"


def _cells(report: Report, experiment: Experiment, contrasts: Contrasts) -> _Cells:
    """The comparisons that have games. Players of one disposition make the same cell, however many they are."""
    stored = Distributions(experiment.decisions, PLAIN if experiment.run.dropped else report.estimator)
    cells: _Cells = {}
    for wordings in comparisons(experiment.seats, None, {experiment.run.name: contrasts}, stored):
        keys = wordings[0].keys
        letters = keys["pairing"][0] if len(set(keys["pairing"])) == 1 else keys["pairing"]
        if keys["model"] in experiment.subjects:
            cells[letters, keys["seat"], keys["condition"], keys["baseline"]] = {
                side.keys["wording"]: side for side in wordings if len(side.values) and len(side.baseline)
            }
    return cells


def _series_of_runs(report: Report, runs: Sequence[Experiment], values: Mapping[str, float]) -> Iterator[Series]:
    """A series for each cell and contrast of all the runs. Each baseline's mean is tested once."""
    conditions = set.intersection(*(set(run.decisions["condition"].unique()) for run in runs))
    conditions -= many_names(conditions)
    contrasts = [pair for pair in runs[0].contrasts or default_contrasts(conditions) if set(pair) <= conditions]
    by_run = [_cells(report, run, contrasts or [(name, name) for name in in_order(conditions)]) for run in runs]
    tested = set()
    for cell in by_run[0]:
        letters, seat, condition, baseline = cell
        points = [Point(values[run.run.name], cells.get(cell, {})) for run, cells in zip(runs, by_run, strict=True)]
        measures = [] if condition == baseline else [EFFECT]
        if (letters, seat, baseline) not in tested:
            measures.append(BASELINE_MEAN)
        series = Series(sorted(points, key=lambda point: point.value), measures)
        if series.wordings:
            tested.add((letters, seat, baseline))
            yield series


def _over_labels(report: Report, experiment: Experiment) -> Iterator[_Trend]:
    """A trend for each family of conditions whose labels differ in one number. A name's version is no quantity."""
    if not experiment.run.played:
        return
    played = in_order(experiment.decisions["condition"].unique())
    labels = {name: _config(experiment).labels[name] for name in played if not is_control(name)}
    for values in trends.numbered(labels):
        if len(set(values.values())) < _LEAST_LABELS:
            continue
        names = sorted(values, key=values.__getitem__)
        baseline = BASELINE if BASELINE in played else names[0]
        cells = _cells(report, experiment, [(name, baseline) for name in names])
        series = [
            Series([Point(values[name], cells.get((*player, name, baseline), {})) for name in names], [CONDITION_MEAN])
            for player in dict.fromkeys(cell[:2] for cell in cells)
        ]
        series = [of_player for of_player in series if of_player.wordings]
        course = f"as the others' description goes from “{labels[names[0]]}” to “{labels[names[-1]]}”"
        if series:
            yield _Trend("label", "The number in the label", course, [experiment], series, report.heading(experiment))


def _cell(trend: _Trend, series: Series) -> str:
    """The players of a series in words. They are those of its first point."""
    players = [next(iter(each.points[0].wordings.values())).keys for each in (series, *trend.series)]
    keys = [(player["pairing"], player["seat"]) for player in players]
    return words.cells(keys)[keys[0]]


def _points(trend: _Trend, series: Series) -> Iterator[dict[str, Any]]:
    shared = {"key": trend.key, "cell": _cell(trend, series)}
    return (row | shared for row in trends.points(series))


def _finding(trend: _Trend, lines: pd.DataFrame, points: pd.DataFrame) -> Finding:
    """The headline is on the first contrast's effect if that has a slope, and otherwise on the mean."""
    terms = trend.experiments[0].terms
    condition, baseline = lines.iloc[0][["condition", "baseline"]]
    means = lines[(lines["measure"] != EFFECT) & (lines["baseline"] == baseline)]
    effects = lines[(lines["measure"] == EFFECT) & (lines["baseline"] == baseline) & (lines["condition"] == condition)]
    mean = f"{trend.whose} {terms.mean}"
    under = f" {words.when(baseline)}" if means["measure"].iloc[0] == BASELINE_MEAN else ""
    if claims.is_shift(effects).any():
        when, otherwise = words.when(condition), words.when(baseline)
        if (condition, baseline) == (NAME, BASELINE):
            when, otherwise = "when the others share the model's name", "when they do not"
        claim = f"{trend.course}, {mean} {when} {_direction(effects)}, relative to that {otherwise}."
    elif claims.is_shift(means).any() or is_known(means).all():
        claim = f"{trend.course}, {mean}{under} {_direction(means)}."
    else:
        claim = f"these games do not show that {mean}{under} rises or falls overall {trend.course}."
    sentences = [_sentence(terms, means, f"the {terms.mean}{under}")]
    if len(effects):
        place = 0 if claims.is_shift(effects).any() else 1
        sentences.insert(place, _sentence(terms, effects, words.effect(condition, baseline)))
    if pd.concat([means, effects])["turns"].any():
        sentences.append("A straight line hides that the course goes both up and down: see the figure.")
    low, high = limits(trend.experiments[0].outcome, trend.experiments[0].rounds)
    levels, margin = points[[CONDITION_MEAN, BASELINE_MEAN]], _NEAR_LIMIT * (high - low)
    if claims.is_shift(effects).any() and ((levels < low + margin) | (levels > high - margin)).any(axis=None):
        sentences.append("Some means lie near an end of the scale, which alone can change an effect.")
    if trend.key == PARAMETERS:
        sentences.append("That describes these models, which differ in more than size, and no others.")
    is_named = trend.group.casefold() in ("", trend.whose.removesuffix("'s").casefold())
    return Finding(words.capital(claim) if is_named else f"{trend.group}: {claim}", " ".join(sentences))


def _direction(rows: pd.DataFrame) -> str:
    """Such as "rises in 2 of 3 settings". Cells are named only where opposite slopes show that they differ."""
    shifts, overall = rows[claims.is_shift(rows)], " overall" if rows["turns"].any() else ""
    ways = {f"{'rises' if rises else 'falls'}{overall}": part for rises, part in shifts.groupby(shifts["diff"] > 0)}
    if len(ways) == 2 and len(shifts) <= _MOST_NAMED:
        cells = {way: words.listed(map(_players, part.to_dict("records"))) for way, part in ways.items()}
        return " and ".join(f"{way} for {players}" for way, players in cells.items())
    if len(ways) == 1 and len(shifts) == len(rows):
        return "".join(ways)
    if not ways and is_known(rows).all():
        return f"moves by less than {rows['threshold'].max():.3g} overall"
    counts = " and ".join(f"{way} in {len(part)}" for way, part in ways.items())
    return f"{counts} of {len(rows)} settings" if ways else f"is not shown to rise or fall{overall}"


def _players(row: Mapping[Any, Any]) -> str:
    return f"{disposition_name(row['pairing'][0])} players" if row["seat"] == ALL else f"“{row['cell']}”"


def _sentence(terms: words.Terms, rows: pd.DataFrame, what: str) -> str:
    """Which way some slopes go, and the largest change among those that are shown, or else among all."""
    shifts = rows[claims.is_shift(rows)]
    among = shifts if len(shifts) else rows
    top = among.iloc[int(among["diff"].abs().fillna(0).argmax())]
    number = terms.signed if top["measure"] == EFFECT else terms.number
    doubt = "exact" if top["exact"] else f"a change of {terms.interval(top)}, with 95% confidence"
    if pd.isna(top["p"]) and not is_known(among).any():
        doubt = "one game repeats, so there is no test"
    line = f"the {'steepest ' if len(among) > 1 else ''}fitted line"
    line += f", for {_players(top.to_dict())}," if len(rows) > 1 else ""
    ends = f"from {number(top['start'])} to {number(top['end'])}{terms.points}"
    return f"{words.capital(what)} {_direction(rows)}: {line} goes {ends} ({doubt})."


def _table(trend: _Trend, lines: pd.DataFrame) -> Table:
    terms = trend.experiments[0].terms

    def measured(row: Mapping[Any, Any]) -> str:
        if row["measure"] == EFFECT:
            return f"effect, {words.contrast(row['condition'], row['baseline'])}"
        return f"mean, {words.condition(row['baseline'])}" if row["measure"] == BASELINE_MEAN else "mean"

    columns = {
        "Slope of": list(map(measured, lines.to_dict("records"))),
        "Players": lines["cell"],
        "From": terms.column(lines["start"]),
        "To": terms.column(lines["end"]),
        **words.difference_columns(lines, terms.decimals),
    }
    scale = ", on a logarithmic scale" if trend.key == PARAMETERS else ""
    return Table(pd.DataFrame(columns), f"The ends of each least-squares line{scale}. trend_slopes.csv has the slopes.")


def _figures(trend: _Trend, points: pd.DataFrame, priority: Priority) -> Iterator[Figure]:
    """A figure for every few cells. Those in which all players have one disposition come first."""
    mixed = points["pairing"].map(lambda letters: len(set(letters)) > 1)
    cells = list(points.assign(mixed=mixed).sort_values("mixed", kind="stable")["cell"].unique())
    caption = "Means, and effects with their 95% intervals." if points[EFFECT].notna().any() else "Means."
    caption = f"{words.capital(trend.group)}. {caption}" if trend.group else caption
    for first in range(0, len(cells), _MOST_COLUMNS):
        figure = _figure(trend, points, cells[first : first + _MOST_COLUMNS])
        yield Figure(f"trend {trend.group}", figure, caption, priority)


def _figure(trend: _Trend, points: pd.DataFrame, cells: Sequence[str]) -> matplotlib.figure.Figure:
    """The means above the effects, with a column for each cell. Those of a lone cell stand side by side."""
    terms, count = trend.experiments[0].terms, len(cells)
    baseline = next(filter(None, points["baseline"]), "")
    points = points[points["baseline"].isin([baseline, ""])]
    if trend.key == "label":
        points, looks = points.assign(condition="with the number"), {"with the number": figures.Look(figures.INK, "o")}
    else:
        looks = figures.condition_looks(points["condition"])
    baseline_looks = figures.condition_looks([baseline] if baseline else [])
    rows = 2 if baseline else 1
    figure, axes = figures.panels(rows * count, max(count, rows), 3, 1.2 if count > 1 else 1.7, share="x")
    for place, cell in enumerate(cells):
        of_cell = points[points["cell"] == cell]
        for look in baseline_looks.values():
            _draw(axes[place], of_cell.drop_duplicates(["run", "value"]), BASELINE_MEAN, look)
        for ax, column in zip(axes[place::count], (CONDITION_MEAN, EFFECT), strict=False):
            for condition, look in looks.items():
                _draw(ax, of_cell[of_cell["condition"] == condition], column, look)
        axes[place].set_title(figures.wrapped(words.capital(cell)))
    for row, label in zip(range(rows), (words.capital(terms.mean), "Effect"), strict=False):
        first, *rest = axes[row * count : (row + 1) * count]
        first.set_ylabel(figures.wrapped(label, 22))
        for ax in rest:
            ax.sharey(first)
        first.autoscale(axis="y")
    for ax in axes[count:]:
        ax.axhline(0, color=figures.GREY, linewidth=0.8, zorder=1)
    if trend.key == PARAMETERS:
        sizes = sorted(points["value"].unique())
        axes[0].set_xscale("log")
        axes[0].minorticks_off()
        axes[0].set_xticks(sizes, list(map(_size, sizes)))
    figure.supxlabel(trend.axis)
    figures.legend(figure, baseline_looks | looks)
    return figure


def _draw(ax: Axes, rows: pd.DataFrame, column: str, look: figures.Look) -> None:
    ax.plot(rows["value"], rows[column], color=look.colour, marker=look.marker, markersize=3.5)
    ax.grid(visible=True, axis="y")
    if column == EFFECT:
        ax.vlines(rows["value"], rows["ci_low"], rows["ci_high"], color=look.colour, linewidth=0.8)
