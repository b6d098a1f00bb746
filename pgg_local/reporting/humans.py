"""The section that sets games beside those that people played."""

from collections.abc import Iterator

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pgg_local.analysis import curves, humans, words
from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.games import groups
from pgg_local.errors import UserError
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.predictions import Predicted, moves_of
from pgg_local.store.folder import ImportedFolder
from pgg_local.store.predictions import Predictions, prediction_files, read_predictions

_CITIES = "People in 16 cities"
_INTERVALS = f"95% intervals over games, where there are at least {curves.LEAST_GAMES}"
_COLUMNS = {
    "games": "Games",
    "contribution": "Mean contribution",
    "gain": "Mean gain a round",
    "points": "Mean points on one target",
    "antisocial": "Antisocial share of points",
}


def section(report: Report) -> Section:
    blocks: list[Block] = []
    warnings: list[str] = []
    tables: dict[str, list[pd.DataFrame]] = {}
    for one in report.experiments:
        if not len(one.decisions):
            continue
        own = _Beside(report, one)
        if found := list(own.blocks()):
            blocks += [*report.heading(one), *found]
        warnings += own.warnings
        for name, table in own.tables:
            keys = {key: one.keys[key] for key in ("run", "study")}
            tables.setdefault(name, []).append(table.assign(**keys)[[*keys, *table]])
    return Section("People", blocks, warnings, {name: exports.csv(pd.concat(own)) for name, own in tables.items()})


class _Beside:
    """One experiment, if people played it or it has their rules."""

    def __init__(self, report: Report, one: Experiment) -> None:
        self.report, self.one, self.endowment = report, one, int(one.keys["endowment"])
        self.is_human = one.run.of_people
        self.study = humans.matching_study(one.keys, one.seats["variations"].iloc[0])
        self.tables: list[tuple[str, pd.DataFrame]] = []
        self.warnings: list[str] = []
        self.apart = ["seat"] if one.told_apart else []

    def blocks(self) -> Iterator[Block]:
        if not (self.is_human or self.study):
            return
        one, punished = self.one, self.one.actions.query("stage == 'punish'")
        if self.is_human:
            yield from self._summary(punished)
        else:
            yield (
                f"These are the rules of {humans.published().credit}. Its participants read other instructions and "
                "were paid, so their play is a point of reference, and no test is made against it."
            )
        for model in one.subjects:
            suffix = "" if model == one.subjects[0] else f" {one.short(model)}"
            if self.study:
                caption = (
                    f"Mean contribution of {self._who(model)} by round, with {_INTERVALS}. The grey band runs from the "
                    f"lowest to the highest city {self.study.replace('_', ' ')}, and the dashed line is the cities' "
                    "mean. Both are from the city means in CORE's Doing Economics."
                )
                name = self.report.figure_name("people", one) + suffix
                yield Figure(name, self._contributions(self._of(model, one.decisions)), caption)
            if len(own := self._of(model, punished)):
                caption = (
                    f"Mean points that {self._who(model)} put on one target, with {_INTERVALS}. Punishing a target who "
                    "gave at least as much is called antisocial. A class that never arose is left empty."
                )
                yield Figure(self.report.figure_name("people punishment", one) + suffix, self._points(own), caption)
        if isinstance(folder := one.run.folder, ImportedFolder) and self.is_human:
            yield from self._predictions(folder, moves_of(one.decisions, punished))

    def _predictions(self, folder: ImportedFolder, moves: dict[str, pd.DataFrame]) -> Iterator[Block]:
        """Each model that has taken these people's seats."""
        found = []
        for path in prediction_files(folder):
            try:
                rows, settings = read_predictions(folder, path)
            except UserError as error:  # A fault in this extra must not cost the rest of the report.
                self.warnings.append(f"Probes left out: {error}")
                continue
            rows = rows[(rows["study"] == self.one.keys["study"]) & rows["game"].isin(moves["contribute"]["game"])]
            if len(rows):
                found.append((rows["model"].iloc[0].rpartition("/")[2], path.stem, Predictions(rows, settings)))
        names = [name for name, *_ in found]
        for name, predictor, each in sorted(found):
            own = Predicted(name if names.count(name) == 1 else f"{name} ({predictor})", each, moves, self.endowment)
            yield from own.blocks(self.report.figure_name("predictions", self.one), folder.source["public"])
            self.tables += own.tables().items()
            self.warnings += [self.report.about(self.one, text) for text in own.warnings()]

    def _who(self, model: str) -> str:
        return "the imported players" if self.is_human else self.one.short(model)

    def _of(self, model: str, frame: pd.DataFrame) -> pd.DataFrame:
        """One model's rows. Many control names would crowd the figures, and are left out."""
        names = many_names(frame["condition"].unique())
        if not (rows := frame[frame["model"] == model])["condition"].isin(names).all():
            return rows[~rows["condition"].isin(names)]
        return rows

    def _summary(self, punished: pd.DataFrame) -> Iterator[Block]:
        decisions = self.one.decisions
        whole = pd.DataFrame([humans.summary(decisions, punished)])
        note = "Antisocial points are those on a target who gave at least as much." if len(punished) else ""
        yield Table(whole.rename(columns=_COLUMNS), note)
        cities = pd.DataFrame(
            {"city": keys["city"]} | humans.summary(own, punished[punished["game"].isin(own["game"])])
            for keys, own in groups(decisions[decisions["city"].notna()], ["city"])
        )
        self.tables.append(("people.csv", pd.concat([whole.assign(city="all")[["city", *whole]], cities])))
        if len(cities) > 1:
            yield Folded("Table: each city", [Table(cities.rename(columns=_COLUMNS | {"city": "City"}))])

    def _looks(self, rows: pd.DataFrame) -> dict[str, tuple[str, str]]:
        return style.condition_looks(rows["condition"].unique())

    def _legend(self, figure: matplotlib.figure.Figure, looks: dict[str, tuple[str, str]]) -> None:
        series = {"Imported games": next(iter(looks.values()))} if self.is_human else looks
        style.legend(figure, series | ({_CITIES: (style.GREY, "s")} if self.study else {}))

    def _panels(self, means: pd.DataFrame) -> tuple[matplotlib.figure.Figure, list[tuple[Axes, pd.DataFrame]]]:
        roles = list(groups(means, ["pairing", "disposition", *self.apart]))
        figure, axes = style.panels(len(roles), 3, 6.4 if len(roles) == 1 else 3.4, 2.8 if len(roles) <= 3 else 1.8)
        for ax, (role, _) in zip(axes, roles, strict=True):
            ax.grid(axis="y")
            if len(roles) > 1:
                seat = f", {words.ordinal(role['seat'])} seat" if self.apart else ""
                ax.set_title(style.wrapped(words.capital(words.role(role["pairing"], role["disposition"])) + seat))
        return figure, [(ax, rows) for ax, (_, rows) in zip(axes, roles, strict=True)]

    def _contributions(self, decisions: pd.DataFrame) -> matplotlib.figure.Figure:
        means, people = (
            curves.means(decisions, "contribution", ["round", *self.apart]),
            humans.published().contributions,
        )
        (figure, panels), looks, cities = self._panels(means), self._looks(means), people[str(self.study)]
        rounds = np.arange(1, len(cities["mean"]) + 1)
        for ax, rows in panels:
            ax.fill_between(rounds, cities["lowest"], cities["highest"], color=style.GREY, alpha=0.22, linewidth=0)
            ax.plot(rounds, cities["mean"], color=style.GREY, linestyle="--", linewidth=1.2)
            for condition, (colour, marker) in looks.items():
                x, mean, half = rows.loc[rows["condition"] == condition, ["round", "mean", "half"]].to_numpy(float).T
                ax.fill_between(x, mean - half, mean + half, color=colour, alpha=0.18, linewidth=0)
                ax.plot(x, mean, color=colour, marker=marker, markersize=3.5, linewidth=1.4)
            ax.set(ylim=(-0.03 * self.endowment, 1.03 * self.endowment), xticks=rounds)
            ax.yaxis.set_major_locator(style.whole_numbers())
        figure.supxlabel("Round")
        figure.supylabel(f"Contribution, of {self.endowment}")
        self._legend(figure, looks)
        return figure

    def _points(self, punished: pd.DataFrame) -> matplotlib.figure.Figure:
        classed = punished.assign(deviation=humans.deviations(punished, self.endowment))
        means = humans.clustered_means(classed, "value", [*curves.ROLE, *self.apart, "condition", "deviation"])
        (figure, panels), looks, names = self._panels(means), self._looks(means), humans.deviation_names(self.endowment)
        spans = np.take(humans.deviation_spans(self.endowment), means["deviation"], axis=0)
        table = means.drop(columns="deviation").assign(deviation_from=spans[:, 0], deviation_to=spans[:, 1])
        if self.study:
            table["people"] = np.take(humans.published().punishment, means["deviation"])
        self.tables.append(("people_punishment.csv", table))
        for ax, rows in panels:
            if self.study:
                ax.bar(range(len(names)), humans.published().punishment, 0.7, color=style.GREY, alpha=0.35)
            for index, (condition, (colour, marker)) in enumerate(looks.items()):
                own = rows[rows["condition"] == condition]
                x = own["deviation"] + 0.6 * ((index + 0.5) / len(looks) - 0.5)
                ax.errorbar(x, own["mean"], own["half"].fillna(0), color=colour, fmt=marker, ms=5)
            ax.set_xticks(range(len(names)), [name.replace(" to ", "\nto ") if panels[1:] else name for name in names])
        panels[0][0].set_ylim(bottom=-0.03 * panels[0][0].get_ylim()[1])
        figure.supxlabel("The target's contribution minus the punisher's")
        figure.supylabel("Punishment points")
        self._legend(figure, looks)
        return figure
