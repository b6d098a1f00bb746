"""The sections on effects: every contrast, the own name among many, each round, and the order of the words."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import matplotlib.figure
import numpy as np
import pandas as pd

from pgg_local.analysis import claims, intervals
from pgg_local.analysis.contrasts import NAME, many_names
from pgg_local.analysis.effects import COLUMNS, as_only_round, effects_by_round, headline, published
from pgg_local.analysis.games import ALL, groups, in_order
from pgg_local.analysis.outcomes import FINAL_POINTS
from pgg_local.analysis.verdicts import CELL, among_names, name_effects
from pgg_local.columns import GAME_COLUMNS, expected_column
from pgg_local.game.rules import Outcome
from pgg_local.reporting import blocks, exports, figures, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Folded, Priority, Section, Table
from pgg_local.reporting.findings import first_contrast, main_rows
from pgg_local.reporting.forest import Forest, Panel
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.reporting.play import shows_points

# Each kind of name is drawn as the condition of that kind is in every other figure.
_NAME_KINDS = {NAME: "its own name", "other_name": "real names", "fake_name": "invented names"}
_NAMES_HEADINGS = {
    "own": "Own name",
    "others": "Real names, mean",
    "interval": "Predicted range",
    "rank": "Rank from the top",
    "p": "p",
    "p_rank": "p of its rank",
    "invented": "Invented names, mean",
}
_NAMES_CAPTION = (
    "Each point is one name's effect against no name. The band is where the real names predict that one more real name "
    "falls 95 times in 100 if their effects are normal, allowing for the error of the games."
)
_NAMES_NOTE = (
    "The name is the unit of each test, and the own name is ranked among the real ones. The p of its rank is one test "
    "for all settings: the share of the names that lie as far from the rest in some setting."
)
_MOST_ROUNDS = 50


def section(report: Report) -> Section:
    tested = [experiment for experiment in report.ordered if len(experiment.main)]
    content: list[Content] = list(_main(tested[0])) if len(report.experiments) == 1 and tested else []
    content += _every_effect(report, tested, folded=bool(content) or len(report.experiments) > 1)
    tables: dict[str, list[Table]] = defaultdict(list)
    for_latex: dict[str, list[tuple[str, pd.DataFrame]]] = defaultdict(list)
    for experiment in tested:
        titles = {outcome.name: words.terms(outcome).mean for outcome in experiment.reported}
        titles |= {name: name.replace("_", " ") for name in experiment.effects if name not in titles}
        for name, title in titles.items():
            if len(experiment.effects[name]) and (name != FINAL_POINTS or shows_points(experiment)):
                table = _table(experiment, experiment.effects[name], report.title(experiment))
                tables[title].append(table)
                if name in experiment.outcomes:
                    for_latex[title].append((f"{table.caption}: effects on the {title}", table.frame))
    content += [Folded(f"Table: {title}", tables[title]) for title in dict.fromkeys([*for_latex, *tables])]
    effects = blocks.collected("Effects", {"": [*content, *_csv_files(report)]})
    latex = exports.latex([table for of_title in for_latex.values() for table in of_title])
    return replace(effects, files={**effects.files, "effects.tex": latex})


def _csv_files(report: Report) -> Iterator[Csv]:
    """effects.csv for each run's default outcome, even if it has no rows, and a file for each other outcome."""
    tested = [experiment for experiment in report.experiments if len(experiment.main)]
    if not tested:
        yield Csv("effects.csv", pd.DataFrame(columns=COLUMNS))
    for experiment in tested:
        for name in experiment.outcomes:
            file = "effects.csv" if name == experiment.outcome.name else f"effects_{name}.csv"
            yield Csv(file, published(experiment.effects[name], report.has_game_files))


def _table(experiment: Experiment, rows: pd.DataFrame, caption: str) -> Table:
    columns = ["contrast", "model", "cell", "wording", "n"]
    if rows["n_undefined"].any():
        columns.append("n_undefined")
    if rows["paired"].any() and not rows.loc[rows["wording"] != ALL, "exact"].all():
        columns.append("n_differing")
    columns += ["mean", "mean_baseline", "diff", "interval", "p", "p_holm"]
    sizes = [str(n) if n == other else f"{n}, {other}" for n, other in zip(rows["n"], rows["n_baseline"], strict=True)]
    rows, terms = rows.assign(n=sizes), words.terms(rows)
    return blocks.tabulated(experiment, rows, columns, caption, terms=terms, if_varied=["model", "wording"])


def _title(experiment: Experiment, model: str, text: str) -> str:
    return f"{experiment.short(model)}\n{text}" if len(experiment.models) > 1 else words.capital(text)


def _main(experiment: Experiment) -> Iterator[Figure]:
    """The effects that the finding is about, where the full plot holds more than those."""
    rows = main_rows(experiment.of_subjects(experiment.main)).sort_values("place", kind="stable")
    first, has_wordings = first_contrast(rows), experiment.main["wording"].nunique() > 1
    if rows.empty or (len(first) == len(rows) and not has_wordings):
        return
    baseline = rows["baseline"].iloc[0]
    if len(first) <= 4 and len(first) < len(rows):
        rows = rows[rows["baseline"] == baseline].assign(
            panel=rows["cell"], line=rows["condition"].map(words.condition)
        )
    else:
        rows = first.assign(panel=words.contrasts(first), line=first["cell"])
    parts, margin = rows.groupby(["model", "panel"], sort=False), experiment.run.smallest_effect
    forest = Forest([Panel(_title(experiment, str(model), str(title)), part, margin) for (model, title), part in parts])
    caption = f"Against play {words.when(baseline)}{', on average over the wordings' if has_wordings else ''}."
    yield Figure("main effects", forest.figure(), f"{caption} {forest.marks()}", Priority.EFFECTS)


def _every_effect(report: Report, ordered: Sequence[Experiment], folded: bool) -> Iterator[Content]:
    """The plots of all contrasts. Only the effects of one study, game and outcome share an axis."""
    has_studies = len({experiment.keys["study"] for experiment in ordered}) > 1
    has_games = len({experiment.game_name for experiment in ordered}) > 1
    plots: dict[tuple[str, ...], dict[str, list[Panel]]] = defaultdict(dict)
    for experiment in ordered:
        for outcome in experiment.reported:
            which = [words.game(experiment.game_name)] if has_games else []
            which += [] if outcome == experiment.outcome else [outcome.about]
            for contrast, panel in _panels(report, experiment, outcome):
                plots[experiment.keys["study"], outcome.name, *which].setdefault(contrast, []).append(panel)
    for (study, _, *which), by_contrast in plots.items():
        forest = Forest([panel for panels in by_contrast.values() for panel in panels])  # Models stand side by side.
        cells = sorted(forest.rows.to_dict("records"), key=lambda row: words.cell_order(row["pairing"], row["seat"]))
        forest.lines = list(dict.fromkeys(cell["line"] for cell in cells))
        name = " ".join([f"effects study {study}" if has_studies else "effects", *which])
        pages = [Figure(name, page, forest.marks(), Priority.EFFECTS) for page in forest.pages()]
        summary = f"{', '.join([words.study(study), *which])}: every contrast, pairing and wording"
        yield from [Folded(summary, pages)] if folded else pages


def _panels(report: Report, experiment: Experiment, outcome: Outcome) -> Iterator[tuple[str, Panel]]:
    """A panel for each model and contrast, after that contrast in words."""
    margin = experiment.run.smallest_effect if outcome == experiment.outcome else None
    table = words.with_cells(experiment.effects[outcome.name].dropna(subset="diff"))
    table = table.assign(line=table["cell"], thin=~table.index.isin(headline(table).index))
    table = table.assign(contrast=words.contrasts(table), imported=not experiment.run.played)
    table = table[~table["condition"].isin(many_names(table["condition"]))]
    for model in experiment.subjects:
        for contrast, rows in table[table["model"] == model].groupby("contrast", sort=False):
            title = _title(experiment, model, str(contrast))
            if len(report.experiments) > 1:
                title = "\n".join(filter(None, [experiment.short(model), report.origin(experiment), str(contrast)]))
            yield str(contrast), Panel(title, rows, margin)


@blocks.for_each_experiment("Its own name among others")
def names_section(report: Report, experiment: Experiment) -> Iterator[Content]:
    among, terms = experiment.of_subjects(among_names(experiment.main)), experiment.terms
    if among.empty:
        return
    yield Csv("names.csv", among)
    rows = among.rename(columns={"predicted_low": "ci_low", "predicted_high": "ci_high"})
    who = rows["model"].map(experiment.short) + ", " if len(experiment.subjects) > 1 else ""
    rows["cell"] = who + rows["pairing"].combine(rows["seat"], words.cell)
    rows["rank"] = rows["rank"].astype(str) + " of " + (rows["names"] + 1).astype(str)
    yield Figure("names", _strips(experiment, rows), _NAMES_CAPTION, Priority.NAMES)
    caption = f"Effects on the {terms.about} ({terms.measured}). {_NAMES_NOTE}"
    columns, signed = ["cell", *_NAMES_HEADINGS], ["own", "others", "invented"]
    yield blocks.tabulated(experiment, rows, columns, caption, terms=terms, signed=signed, **_NAMES_HEADINGS)


def _strips(experiment: Experiment, among: pd.DataFrame) -> matplotlib.figure.Figure:
    by_cell, looks = name_effects(experiment.main).groupby(["model", *CELL]), figures.condition_looks(_NAME_KINDS)
    figure, (ax,) = figures.panels(1, 1, 5.5, 0.3 + 0.45 * len(among), margin=1.5)
    for y, cell in enumerate(among.to_dict("records")):
        rows = by_cell.get_group(tuple(cell[key] for key in ("model", *CELL)))
        ax.fill_betweenx([y - 0.36, y + 0.36], cell["ci_low"], cell["ci_high"], color="#dde1e6", linewidth=0)
        for kind, (colour, marker) in looks.items():
            x = rows.loc[rows["condition"].str.startswith(kind), "diff"]
            # Spread out, so that equal effects do not hide each other.
            heights, size = (y, 40) if len(x) == 1 else (y + np.linspace(-0.27, 0.27, len(x)), 9)
            ax.scatter(x, heights, s=size, color=colour, marker=marker, zorder=size)
    figures.zero_line(ax, claims.threshold(experiment.span, experiment.run.smallest_effect))
    ax.set_xlabel(experiment.terms.axis)
    figures.name_lines(ax, list(among["cell"]))
    figures.legend(figure, {_NAME_KINDS[kind]: look for kind, look in looks.items()})
    return figure


@blocks.for_each_experiment("Effects by round")
def rounds_section(report: Report, experiment: Experiment) -> Iterator[Content]:
    if experiment.is_exact(experiment.outcome.name):
        table = as_only_round(experiment.main)
    else:
        table = effects_by_round(experiment.decisions, experiment.run.contrasts)
    if table.empty:
        return
    yield Csv("effects_by_round.csv", published(table, report.has_game_files))
    rows = experiment.of_subjects(main_rows(table, combined=ALL))
    if experiment.rounds == 1 or rows.empty:
        return
    baseline, terms = rows["baseline"].iloc[0], words.terms(rows)
    rows = rows[rows["baseline"] == baseline].assign(order=rows["model"].map(experiment.models.index))
    who = rows["model"].map(experiment.short) + "\n" if len(experiment.subjects) > 1 else ""
    rows = rows.assign(panel=who + rows["cell"].astype("str")).sort_values(["order", "place"], kind="stable")
    change = f"Change in {terms.about} from that {words.when(baseline)}"
    caption = "Bands are 95% intervals of the plain estimator for each round, with no correction for their number."
    if experiment.of_game_file and table["n_undefined"].any():
        caption += " A round counts only the pairs whose games both have a value there, which play may have decided."
    yield Figure("effects by round", figures.curves(rows, "round", "diff", ("Round", change), zero=True), caption)
    rows = rows.assign(column=rows["panel"] + "\n" + rows["condition"].map(words.condition), Round=rows["round"])
    wide = rows[rows["round"] <= _MOST_ROUNDS].pivot_table("diff", "Round", "column", sort=False)
    caption = f"{change}{', in points' if terms.points else ''}. effects_by_round.csv has the intervals."
    shown = Table(wide.apply(terms.column).reset_index(), caption)
    yield Folded("Table: effects by round", [shown])


@blocks.for_each_experiment("The order of the answers")
def word_order_section(report: Report, experiment: Experiment) -> Iterator[Content]:
    """Each outcome under each order in which a game lists its words."""
    seats = experiment.of_subjects(experiment.seats[experiment.seats["finished"]])
    if seats["word_order"].nunique() < 2:
        return
    lists = [question.options for question in experiment.config.game.rules.questions.values() if question.options]
    firsts = {
        order: words.listed(f"“{options[order % len(options)]}”" for options in lists) + " first"
        for order in seats["word_order"].unique()
    }
    for outcome in experiment.reported:
        column = expected_column(outcome.name) if experiment.is_exact(outcome.name) else outcome.name
        games = seats.groupby(["model", "word_order", *GAME_COLUMNS])[column].mean().dropna().reset_index(name="value")
        if games["word_order"].nunique() < 2:
            continue
        means = games.groupby(["model", "condition", "word_order"])["value"].agg(n="size", mean="mean").reset_index()
        means = means.assign(listed=means["word_order"].map(firsts), outcome=outcome.name)
        yield Csv("word_order.csv", means, ["run", "study"])
        for _, rows in groups(games.assign(listed=games["word_order"].map(firsts)), ["model"]):
            yield from _word_order_finding(experiment, outcome, rows)
        terms, columns = words.terms(outcome, experiment.rounds), ["model", "condition", "listed", "n", "mean"]
        caption = f"The {terms.mean}. The order moves on from game to game, and is the same under every condition."
        yield blocks.tabulated(experiment, means, columns, caption, terms=terms, listed="Order")


def _word_order_finding(experiment: Experiment, outcome: Outcome, games: pd.DataFrame) -> Iterator[Finding]:
    """The two orders that differ most. The interval allows for their being chosen among all pairs of orders."""
    condition = in_order(games["condition"])[0]  # One only, since the games of two are not independent.
    by_order = games[games["condition"] == condition].groupby("listed", sort=False)["value"]
    samples = {str(order): values.to_numpy() for order, values in by_order}
    if len(samples) < 2:
        return
    terms, exact = words.terms(outcome, experiment.rounds), experiment.is_exact(outcome.name)
    low, *_, high = sorted(samples, key=lambda order: samples[order].mean())
    gap = replace(intervals.welch(samples[high], samples[low], terms.bound), clipped=True)
    ci_low, ci_high = (gap.diff, gap.diff) if exact else gap.interval(1 - intervals.ALPHA / math.comb(len(samples), 2))
    smallest = experiment.run.smallest_effect if outcome == experiment.outcome else None
    threshold = claims.threshold(terms.bound, smallest)
    matters, aside = "matters little" if exact else "is not shown to matter", ""
    if ci_low > 0 and gap.diff >= threshold:
        matters = "matters"
    elif exact:  # The settings' gaps may cancel.
        setting = ["condition", "pairing", "wording"]
        widest = games.groupby([*setting, "listed"])["value"].mean().groupby(setting).agg(np.ptp).max()
        if widest >= threshold:
            matters, aside = "matters", f" In a single setting it is up to {terms.number(widest)}."
    scope = f", in {terms.plural}" if len(experiment.reported) > 1 else ""
    sizes = " and ".join(f"{terms.number(samples[order].mean())} with {order}" for order in (high, low))
    doubt = terms.doubt({"ci_low": ci_low, "ci_high": ci_high}, exact)
    yield Finding(
        f"The order of the answers {matters} to {experiment.short(games['model'].iloc[0])}{scope}.",
        f"{words.capital(words.when(condition))}, its {terms.mean} is {sizes} (difference {terms.signed(gap.diff)}, "
        f"{doubt}).{aside} The effects are averages over the orders.",
    )
