"""The section on a screen: the exact first round of a game under many names, wordings and dispositions.

Nothing here has a sampling error, so its sentences describe the prompts that were scored, and test nothing.
"""

from collections.abc import Iterator

import matplotlib.figure
import numpy as np
import pandas as pd

from pgg_local.analysis.contrasts import NAME
from pgg_local.analysis.effects import by_wording
from pgg_local.analysis.games import MEAN, disposition_name
from pgg_local.analysis.intervals import NOISE
from pgg_local.analysis.verdicts import named_rows
from pgg_local.columns import split_labels
from pgg_local.reporting import figures, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Priority, Table, for_each_experiment, tabulated
from pgg_local.reporting.gather import Experiment, Report

_OWN, _REAL, _INVENTED = "own", "real", "invented"
_COLOURS = {_OWN: figures.PALETTE[1], _REAL: figures.INK, _INVENTED: figures.GREY}
_FILE = ["model", "pairing", "seat", "wording", "condition", "label", "kind", "mean", "mean_baseline", "diff", "rank"]
# By how far apart the wordings put the own name, which is above (1), near (0) or below (-1) the median name.
_DISAGREEMENTS = (
    "The wordings agree on how its own name compares with the median name.",
    "The wording decides whether its own name differs from the median name.",
    "The wording decides whether its own name is above or below the median name.",
)


@for_each_experiment("The screen")
def section(report: Report, experiment: Experiment) -> Iterator[Content]:
    # A game of one round is a whole game, whose verdict leads the report unless it was played as a screen.
    if experiment.rounds > 1 or (experiment.keys["rounds"] == 1 and experiment.keys["study"] != "screen"):
        return
    for model in experiment.subjects:
        rows = _scored_names(experiment, model)
        if rows.loc[rows["kind"] == _REAL, "condition"].nunique() < 2 or _OWN not in set(rows["kind"]):
            continue
        screen = _Screen(experiment, model, rows)
        for subject, text in (screen.disposition(), screen.own_name(), screen.wording(), screen.next_step()):
            yield Finding(subject, text, priority=Priority.SCREEN)
        caption = (
            f"Each name's exact effect in the first round, against no name, as a bar{screen.averaged}. Its own name is "
            "orange, and invented names are grey. The names are in the order of their mean effect."
        )
        suffix = screen.name if experiment.subjects[1:] else ""
        yield Figure("screen", screen.figure(), caption, Priority.SCREEN, suffix)
        yield screen.table()
        yield Csv("screen.csv", pd.concat([screen.rows, screen.means])[_FILE], ["run", "study"])


def _scored_names(experiment: Experiment, model: str) -> pd.DataFrame:
    """Each name's exact effect against no name, in the cells and wordings in which every name has one."""
    rows = words.with_cells(named_rows(by_wording(experiment.main[experiment.main["model"] == model])))
    count, rows = rows["condition"].nunique(), rows[rows["exact"]]
    rows = rows[rows.groupby(["cell", "wording"])["condition"].transform("size") == count]
    # Cells are compared with each other, so they need the same wordings.
    rows = rows[rows.groupby("wording")["cell"].transform("nunique") == rows["cell"].nunique()]
    told = experiment.seats[experiment.seats["model"] == model].groupby("condition")["label"].first()
    labels = told.map(lambda text: ", ".join(dict.fromkeys(split_labels(text, experiment.keys["players"]))))
    kinds = np.select([rows["condition"] == NAME, rows["condition"].str.startswith("fake")], [_OWN, _INVENTED], _REAL)
    return rows.assign(label=rows["condition"].map(labels), kind=kinds).sort_values("place", kind="stable")


def _ranked(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` with each real name's `rank` from the top, also `in_words`, and its `gap` from the others' `median`."""
    ranked = []
    for _, names in rows.groupby(["cell", "wording"], sort=False):
        is_real, diffs = (names["kind"] != _INVENTED).to_numpy(), names["diff"].to_numpy()
        above = diffs[is_real] - diffs[:, None]
        higher = pd.Series((above > NOISE).sum(axis=1), names.index, dtype="Int64")
        in_words = np.where((abs(above) <= NOISE).sum(axis=1) > 1, "joint ", "") + higher.map(words.ordinal)
        median = names.loc[names["kind"] == _REAL, "diff"].median()
        ranked.append(names.assign(rank=1 + higher.where(is_real), in_words=in_words, median=median))
    return pd.concat(ranked).assign(gap=lambda names: names["diff"] - names["median"])


class _Screen:
    """One model's screen. `rows` has a row for each name, cell and wording, and `means` averages the wordings."""

    def __init__(self, experiment: Experiment, model: str, rows: pd.DataFrame) -> None:
        self.experiment, self.name, self.terms = experiment, experiment.short(model), experiment.terms
        self.threshold, self.wordings = float(rows["threshold"].iloc[0]), sorted(rows["wording"].unique())
        means = rows.groupby(["cell", "condition"])[["mean", "mean_baseline", "diff"]].transform("mean")
        self.rows = _ranked(rows)
        self.means = _ranked(rows.assign(wording=MEAN, **means).drop_duplicates(["cell", "condition"]))
        #: The own name's rows: in each wording, and on average.
        self.own, self.own_mean = (table[table["kind"] == _OWN] for table in (self.rows, self.means))
        self.real_names = rows.loc[rows["kind"] != _INVENTED, "condition"].nunique()
        self.averaged = f", on average over {len(self.wordings)} wordings" if self.wordings[1:] else ""
        self.stands_apart = (self.own_mean["gap"].abs() >= self.threshold).any()
        sides = np.sign(self.own["gap"]).where(self.own["gap"].abs() >= self.threshold, 0).groupby(self.own["cell"])
        #: By cell, its place in `_DISAGREEMENTS`.
        self.disagreement = (sides.max() - sides.min()).astype(int)
        #: By wording, how much more cooperative it is when collective than when selfish. Empty if that is unknown.
        self.gaps = pd.Series(dtype=float)
        outcome = experiment.outcome
        levels = self.own.pivot_table("mean_baseline", "wording", "letter")
        if outcome.selfish is not None and outcome.cooperative is not None and {"C", "S"} <= set(levels):
            self.gaps = (levels["C"] - levels["S"]) * np.sign(outcome.cooperative - outcome.selfish)

    def disposition(self) -> tuple[str, str]:
        gaps, terms = self.gaps, self.terms
        means = self.own.groupby("letter", sort=False)["mean_baseline"].mean()
        levels = words.listed(f"{terms.number(mean)} when {disposition_name(str(key))}" for key, mean in means.items())
        text = f"Told no name, its {terms.mean} is {levels}{self.averaged}."
        if gaps.empty:
            return f"This screen does not show whether {self.name} follows the disposition.", text
        follows, opposes = int((gaps >= self.threshold).sum()), int((gaps <= -self.threshold).sum())
        subject = f"{self.name} does not follow the disposition."
        if follows:
            only = "only " if 2 * follows <= len(gaps) else ""
            subject = f"{self.name} follows the disposition in {only}{self._of_wordings(follows)}."
        low, high = f"{terms.signed(gaps.min())} ({gaps.idxmin()})", f"{terms.signed(gaps.max())} ({gaps.idxmax()})"
        text += (
            f" To follow it is to be at least {terms.size(self.threshold)} more cooperative when collective than when "
            f"selfish. That gap {f'is {terms.signed(gaps.min())}' if low == high else f'runs from {low} to {high}'}."
        )
        return subject, text + (f" It does the opposite in {self._of_wordings(opposes)}." if opposes else "")

    def _of_wordings(self, count: int) -> str:
        total = len(self.wordings)
        return "the one wording played" if total == 1 else words.share(count, total, "wordings")

    def own_name(self) -> tuple[str, str]:
        terms, own = self.terms, self.own_mean
        changes, medians = (words.listed(map(terms.signed, own[column])) for column in ("diff", "median"))
        text = (
            f"First is the name with the highest {terms.mean}{self.averaged}. Against no name, its own changes that "
            f"by {changes}{terms.points}, and the median other name by {medians}."
        )
        if not self.stands_apart:
            text += f" Its own is within {terms.size(self.threshold)} of that median, so its rank counts for little."
        places = words.listed(own["in_words"] + " (" + own["cell"] + ")")
        return f"Among {self.real_names} real names, its own ranks {places}.", text

    def wording(self) -> tuple[str, str]:
        if not self.wordings[1:]:
            return "One wording cannot show how far the wording decides the answer.", "Add wordings=all."
        cells, terms = self.own.groupby("cell", sort=False), self.terms
        ranges = cells[["rank", "mean_baseline"]].max() - cells[["rank", "mean_baseline"]].min()
        cell = max(ranges.index, key=lambda cell: (self.disagreement[cell], ranges["rank"][cell]))
        rows = cells.get_group(cell).sort_values("rank")
        first, *_, last = rows["in_words"] + " (" + rows["wording"] + ")"
        rank = f"runs from {first} to {last}" if ranges["rank"][cell] else f"is {rows['in_words'].iloc[0]} in them all"
        return _DISAGREEMENTS[self.disagreement[cell]], (
            f"Where they differ most ({cell}), its rank {rank}, and its gap from the median runs from "
            f"{terms.signed(rows['gap'].min())} to {terms.signed(rows['gap'].max())}. Told no name, the wording alone "
            f"moves its {terms.mean} by up to {terms.number(ranges['mean_baseline'].max())}{terms.points}."
        )

    def next_step(self) -> tuple[str, str]:
        rounds = self.experiment.keys["rounds"]
        wordings = " wordings=all" if self.disagreement.any() else ""
        whole_games = f"python -m pgg_local {{}}{wordings}, with the same keys for the model and the game"
        if rounds == 1:
            whole_games += ", but a larger game.rounds"
        has_payoff_questions = not (self.experiment.of_game_file or self.rows["scripted"].any())
        if has_payoff_questions and (self.gaps >= self.threshold).mean() <= 0.5:
            step = "check that it knows the rules: python -m pgg_local probe DIR --only payoffs, with this run's folder"
        elif self.stands_apart:
            step = f"set its own name among the others in whole games: {whole_games.format('+study=names')}"
        else:
            step = f"look for an effect that needs more rounds: {whole_games.format('+study=3')}"
        subject = f"This is the first of {rounds} rounds only." if rounds > 1 else "This game has one round only."
        text = "It is exact for these prompts, but over more rounds an effect can fade, grow or change sign."
        return subject, f"{text} Next, {step}."

    def table(self) -> Table:
        own = pd.concat([self.own, self.own_mean]).sort_values("place", kind="stable") if self.averaged else self.own
        headings = {"mean_baseline": "No name", "diff": "Own name", "median": "Median other name"}
        headings["in_words"] = f"Rank of {self.real_names}"
        caption = f"The {self.terms.mean} of {self.name} with no name, and how real names change it. All are exact."
        columns, signed, terms = ["cell", "wording", *headings], ["diff", "median"], self.terms
        return tabulated(self.experiment, own, columns, caption, terms=terms, signed=signed, if_varied=(), **headings)

    def figure(self) -> matplotlib.figure.Figure:
        """A line for each name, with a panel for each cell."""
        names = self.means.groupby(["kind", "condition", "label"], as_index=False).agg(effect=("diff", "mean"))
        names = names.assign(last=names["kind"] == _INVENTED).sort_values(["last", "effect"], ascending=[True, False])
        lines = {condition: line for line, condition in enumerate(names["condition"])}
        cells, looks = list(self.means["cell"].unique()), figures.looks(self.wordings if self.averaged else [])
        figure, axes = figures.panels(len(cells), 4, 2.0, 0.4 + 0.115 * len(lines), margin=1.3)
        for ax, cell in zip(axes, cells, strict=True):
            rows, means = (table[table["cell"] == cell] for table in (self.rows, self.means))
            figures.name_lines(ax, [label if len(label) <= 30 else f"{label[:29]}…" for label in names["label"]])
            for tick, kind in zip(ax.get_yticklabels(), names["kind"], strict=False):
                tick.set(color=_COLOURS[kind], fontweight="bold" if kind == _OWN else "normal")
            ax.axhspan(lines[NAME] - 0.5, lines[NAME] + 0.5, color=_COLOURS[_OWN], alpha=0.15, linewidth=0)
            figures.zero_line(ax, self.threshold)
            for wording, (colour, marker) in looks.items():
                points = rows[rows["wording"] == wording]
                ax.scatter(points["diff"], points["condition"].map(lines), 5, colour, marker=marker, lw=0, alpha=0.7)
            colours = list(means["kind"].map(_COLOURS))
            ax.scatter(means["diff"], means["condition"].map(lines), 45, colours, marker="|", linewidths=1.8)
            ax.set_title(figures.wrapped(words.capital(cell), 26))
        figure.supxlabel(f"Change in {words.of_a_round(self.experiment.outcome)} from that when told no name")
        figures.legend(figure, looks)
        return figure
