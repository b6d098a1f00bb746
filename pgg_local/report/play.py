"""The sections that describe play: the paper's figures, and the distribution of answers."""

from collections.abc import Iterator
from dataclasses import replace

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm

from pgg_local.analysis import curves
from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, DISPOSITIONS, disposition_name, groups, in_order
from pgg_local.analysis.intervals import ALPHA
from pgg_local.config.schema import SEAT_KEYS
from pgg_local.report import exports, style
from pgg_local.report.blocks import Block, Figure, Section
from pgg_local.report.data import Experiment, Report

_BANDS = (
    f"95% t intervals over games, where there are at least {curves.LEAST_GAMES}. Seats with one model and disposition "
    "are averaged, and wordings taken together."
)


def section(report: Report) -> Section:
    blocks: list[Block] = []
    for one in _played(report):
        blocks += report.heading(one)
        by_round = curves.means(one.decisions, "contribution", ["round"])
        for model in one.models:
            name = report.figure_name("rounds", one) + ("" if model == one.models[0] else f" {SEAT_KEYS[1]}")
            caption = f"Mean contribution of {one.short(model)} by round. Bands are {_BANDS}"
            blocks.append(Figure(name, _rounds(one, by_round[by_round["model"] == model]), caption))
        blocks.append(Figure(report.figure_name("points", one), _points(one), f"Mean final points, with {_BANDS}"))
        for figure in _grids(one):
            caption = "The difference in mean contribution, in points a round. A star marks p < 0.05 after Holm."
            blocks.append(Figure(report.figure_name("grid", one), figure, caption))
    return Section("Play", blocks)


def answers_section(report: Report) -> Section:
    blocks: list[Block] = []
    for one in _played(report):
        blocks += report.heading(one)
        exact = one.decisions["probabilities"].notna().all()
        what = "The mean probability of each answer" if exact else "How often each answer was given"
        caption = f"{what}, by round and the player's own disposition, over all pairings and wordings."
        blocks.append(Figure(report.figure_name("answers", one), _answers(one), caption))
    return Section("Answers", blocks)


def _played(report: Report) -> list[Experiment]:
    """The experiments that have finished games. Many control names would crowd the figures, and are left out."""
    return [_without_names(one) for one in report.experiments if len(one.decisions)]


def _without_names(one: Experiment) -> Experiment:
    names = many_names(one.seats["condition"].unique())
    decisions, seats = (each[~each["condition"].isin(names)] if names else each for each in (one.decisions, one.seats))
    return replace(one, decisions=decisions, seats=seats) if seats["finished"].any() else one


def _role(pairing: str, disposition: str) -> str:
    return f"{exports.pairing(pairing)}: {disposition_name(disposition)}"


def _rounds(one: Experiment, means: pd.DataFrame) -> matplotlib.figure.Figure:
    roles = list(groups(means, ["pairing", "disposition"]))
    columns = 5 if len(roles) > 9 else 3
    figure, axes = style.panels(len(roles), columns, 10.2 / columns, 2.6 if len(roles) <= 3 else 1.6)
    looks = style.condition_looks(means["condition"].unique())
    for ax, (role, rows) in zip(axes, roles, strict=True):
        for condition, (colour, marker) in looks.items():
            x, mean, half = rows.loc[rows["condition"] == condition, ["round", "mean", "half"]].to_numpy(float).T
            if len(x) == 1:
                ax.vlines(x, mean - half, mean + half, color=colour, alpha=0.3, linewidth=6)
            ax.fill_between(x, mean - half, mean + half, color=colour, alpha=0.18, linewidth=0)
            ax.plot(x, mean, color=colour, marker=marker, markersize=2.6, linewidth=1.2)
        ax.set_title(_role(role["pairing"], role["disposition"]))
        ax.grid(axis="y")
    endowment = one.keys["endowment"]
    axes[0].set(ylim=(-0.03 * endowment, 1.03 * endowment), xlim=(0.5, one.keys["rounds"] + 0.5))
    axes[0].xaxis.set_major_locator(style.whole_numbers())
    axes[0].yaxis.set_major_locator(style.whole_numbers())
    figure.supxlabel("Round")
    figure.supylabel(style.wrapped(f"Contribution of {one.short(means['model'].iloc[0])}", 40), ha="left")
    style.legend(figure, looks)
    return figure


def _points(one: Experiment) -> matplotlib.figure.Figure:
    means = curves.means(one.seats[one.seats["finished"]], "final_points")
    looks = style.condition_looks(means["condition"].unique())
    roles = max(len(rows.groupby(["pairing", "disposition"])) for _, rows in groups(means, ["model"]))
    height = 0.4 + roles * (0.14 + 0.08 * len(looks))
    figure, axes = style.panels(len(one.models), 2, 4.8, height, margin=1.6, share_y=False)
    for ax, model in zip(axes, one.models, strict=True):
        own = means[means["model"] == model]
        lines = own.groupby(["pairing", "disposition"]).ngroup()
        for index, (condition, (colour, marker)) in enumerate(looks.items()):
            rows = own[own["condition"] == condition]
            y = lines[rows.index] + 0.75 * ((index + 0.5) / len(looks) - 0.5)
            ax.errorbar(rows["mean"], y, xerr=rows["half"].fillna(0), color=colour, fmt=marker, markersize=4)
        labels = [_role(**role) for role, _ in groups(own, ["pairing", "disposition"])]
        ax.set_yticks(range(len(labels)), labels)
        ax.set(ylim=(len(labels) - 0.5, -0.5), title=style.wrapped(one.short(model), 50))
        ax.grid(axis="x")
        style.stripes(ax, len(labels))
    figure.supxlabel("Final points")
    style.legend(figure, looks)
    return figure


def _grids(one: Experiment) -> Iterator[matplotlib.figure.Figure]:
    """For two players in mixed pairings: the first contrast, by a seat's own disposition and the other's."""
    table = headline(one.effects["contribution"]).dropna(subset="diff")
    table = table[table["pairing"].map(lambda letters: set(letters) <= DISPOSITIONS.keys()).astype(bool)]
    if one.keys["players"] != 2 or all(len(set(pairing)) == 1 for pairing in table["pairing"]):
        return
    condition, baseline = table.iloc[0][["condition", "baseline"]]
    table = table[(table["condition"] == condition) & (table["baseline"] == baseline)]
    limit = max(float(table["diff"].abs().max()), 0.1 * one.keys["endowment"])
    figure, axes = style.panels(2, 2, 3.7, 2.6, margin=1.6)
    letters = list(DISPOSITIONS)
    for seat, ax in enumerate(axes):
        grid = np.full((3, 3), np.nan)
        for row in table[table["seat"].isin([str(seat), ALL])].to_dict("records"):
            y, x = letters.index(row["pairing"][seat]), letters.index(row["pairing"][1 - seat])
            grid[y, x] = row["diff"]
            colour = "white" if abs(row["diff"]) > 0.6 * limit else style.INK
            text = exports.signed(row["diff"]) + ("*" if row["p_holm"] < ALPHA else "")
            ax.text(x, y, text, ha="center", va="center", color=colour, fontsize=11)
        image = ax.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
        ax.set_xticks(range(3), DISPOSITIONS.values())
        ax.set_yticks(range(3), DISPOSITIONS.values())
        model = one.seats.loc[one.seats["seat"] == seat, "model"].iloc[0]
        ax.set(title=style.wrapped(f"{one.short(model)}, seat {seat}", 44), xlabel="The other's disposition")
    axes[0].set_ylabel("Own disposition")
    figure.colorbar(image, ax=axes, label=style.wrapped(f"{condition} \N{MINUS SIGN} {baseline}"))
    yield figure


def _answers(one: Experiment) -> matplotlib.figure.Figure:
    slim = one.decisions[["model", "disposition", "condition", "round", "contribution", "probabilities"]]
    endowment, rounds = one.keys["endowment"], one.keys["rounds"]
    maps = {
        (keys["model"], keys["disposition"], keys["condition"]): curves.answers(rows, endowment, rounds)
        for keys, rows in groups(slim, ["model", "disposition", "condition"])
    }
    roles = sorted({key[:2] for key in maps}, key=lambda role: (one.models.index(role[0]), role[1]))
    conditions = in_order(key[2] for key in maps)
    figure, axes = style.panels(len(roles) * len(conditions), len(roles), min(3, 9.6 / len(roles)), 1.45, margin=1.7)
    norm = PowerNorm(0.5, 0, max(shares.max() for shares in maps.values()))  # So that rare answers still show.
    for index, ax in enumerate(axes):
        (model, disposition), condition = roles[index % len(roles)], conditions[index // len(roles)]
        shares = maps.get((model, disposition, condition), np.full((1, 1), np.nan))
        extent = (0.5, rounds + 0.5, -0.5, endowment + 0.5)
        image = ax.imshow(shares, "Blues", norm, origin="lower", extent=extent, aspect="auto", interpolation="none")
        if index < len(roles):
            ax.set_title(
                f"{style.wrapped(one.short(model), 17 if len(roles) > 3 else 34)}\n{disposition_name(disposition)}"
            )
        if index % len(roles) == 0:
            ax.set_ylabel(style.wrapped(condition, 16))
    axes[0].xaxis.set_major_locator(style.whole_numbers())
    axes[0].yaxis.set_major_locator(style.whole_numbers())
    figure.supxlabel("Round")
    figure.supylabel("Contribution")
    figure.colorbar(image, ax=axes, label="Probability", aspect=12 * len(conditions))
    return figure
