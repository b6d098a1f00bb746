"""The sections that describe play: the paper's figures, and the distribution of answers."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm

from pgg_local.analysis import curves, words
from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, DISPOSITIONS, disposition_name, groups, in_order
from pgg_local.analysis.intervals import ALPHA
from pgg_local.config.schema import SEAT_KEYS
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Section
from pgg_local.reporting.data import Experiment, Report

_BANDS = (
    f"95% t intervals over games, where there are at least {curves.LEAST_GAMES}. Seats with one model and disposition "
    "are averaged unless they are told different things, and wordings are taken together."
)
_MOST_COLUMNS = 6


def section(report: Report) -> Section:
    blocks: list[Block] = []
    for one in _played(report):
        blocks += report.heading(one)
        by_round = _with_roles(curves.means(one.decisions, "contribution", ["round", *_apart(one)]))
        for model in one.models:
            caption = f"Mean contribution of {one.short(model)} by round. Bands are {_BANDS}{_lengths(one)}"
            figure = _rounds(one, by_round[by_round["model"] == model])
            blocks.append(Figure(report.figure_name("rounds", one) + _suffix(one, model), figure, caption))
        blocks.append(Figure(report.figure_name("points", one), _points(one), f"Mean final points, with {_BANDS}"))
        for figure in _grids(one):
            caption = "The difference in mean contribution, in points a round. A star marks p < 0.05 after Holm."
            blocks.append(Figure(report.figure_name("grid", one), figure, caption))
    return Section("Play", blocks)


def answers_section(report: Report) -> Section:
    blocks: list[Block] = []
    for one in _played(report):
        exact = one.decisions["probabilities"].notna().all()
        what = "The mean probability of each answer" if exact else "How often each answer was given"
        caption = f"{what}, by round and the player's own disposition, over all pairings and wordings.{_lengths(one)}"
        blocks += report.heading(one)
        blocks += [Figure(report.figure_name("answers", one), figure, caption) for figure in _answers(one)]
    return Section("Answers", blocks)


def _apart(one: Experiment) -> list[str]:
    return ["seat"] if one.told_apart else []


def _suffix(one: Experiment, model: str) -> str:
    """What a model adds to the name of its figure: nothing for the first, and then the key that chose it."""
    if model == one.models[0]:
        return ""
    seat = one.seats.loc[one.seats["model"] == model, "seat"].min()
    return f" {SEAT_KEYS[1]}" if len(one.models) == 2 else f" seat {seat}"


def _lengths(one: Experiment) -> str:
    if one.decisions["length"].nunique() < 2:
        return ""
    return " The games differ in length, and each round counts those that reached it."


def _played(report: Report) -> list[Experiment]:
    """The experiments that have finished games. Many control names would crowd the figures, and are left out."""
    return [_without_names(one) for one in report.experiments if len(one.decisions)]


def _without_names(one: Experiment) -> Experiment:
    names = many_names(one.seats["condition"].unique())
    decisions, seats = (each[~each["condition"].isin(names)] if names else each for each in (one.decisions, one.seats))
    return replace(one, decisions=decisions, seats=seats) if seats["finished"].any() else one


def _with_roles(means: pd.DataFrame) -> pd.DataFrame:
    """`curves.means` with each row's `role` in words, sorted by those."""
    seats = means["seat"] if "seat" in means else [None] * len(means)
    keys = list(zip(means["model"], means["pairing"], means["disposition"], seats, strict=True))
    cells = {key: (key[1], str(key[1].index(key[2]) if key[3] is None else key[3])) for key in keys}
    roles = {key: words.role(*key[1:3]) if key[3] is None else words.cell(*cells[key]) for key in cells}
    uses = Counter((key[0], role) for key, role in roles.items())
    for key, role in roles.items():
        roles[key] += f" ({exports.pairing(key[1])})" if uses[key[0], role] > 1 else ""
    order = sorted(range(len(keys)), key=lambda row: words.cell_order(*cells[keys[row]]))
    return means.assign(role=[roles[key] for key in keys]).iloc[order]


def _rounds(one: Experiment, means: pd.DataFrame) -> matplotlib.figure.Figure:
    roles = list(means.groupby("role", sort=False))
    figure, axes = style.titled_panels([words.capital(str(role)) for role, _ in roles])
    looks = style.condition_looks(means["condition"].unique())
    for ax, (_, rows) in zip(axes, roles, strict=True):
        for condition, (colour, marker) in looks.items():
            x, mean, half = rows.loc[rows["condition"] == condition, ["round", "mean", "half"]].to_numpy(float).T
            if len(x) == 1:
                ax.vlines(x, mean - half, mean + half, color=colour, alpha=0.3, linewidth=6)
            ax.fill_between(x, mean - half, mean + half, color=colour, alpha=0.18, linewidth=0)
            ax.plot(x, mean, color=colour, marker=marker, markersize=1.8)
    endowment = one.keys["endowment"]
    axes[0].set(ylim=(-0.03 * endowment, 1.03 * endowment), xlim=(0.5, means["round"].max() + 0.5))
    axes[0].xaxis.set_major_locator(style.whole_numbers())
    axes[0].yaxis.set_major_locator(style.whole_numbers())
    figure.supxlabel("Round")
    figure.supylabel(style.wrapped(f"Contribution of {one.short(means['model'].iloc[0])}", 32), ha="left")
    style.legend(figure, looks)
    return figure


def _points(one: Experiment) -> matplotlib.figure.Figure:
    means = _with_roles(curves.means(one.seats[one.seats["finished"]], "final_points", _apart(one)))
    looks = style.condition_looks(means["condition"].unique())
    height = 0.3 + 0.12 * len(looks) + means.groupby("model")["role"].nunique().max() * (0.12 + 0.055 * len(looks))
    figure, axes = style.panels(len(one.models), 2, 2.4, height, margin=1, share_y=False)
    for ax, model in zip(axes, one.models, strict=True):
        own = means[means["model"] == model]
        labels = list(own["role"].unique())
        for index, (condition, (colour, marker)) in enumerate(looks.items()):
            rows = own[own["condition"] == condition]
            y = rows["role"].map(labels.index).to_numpy(float) + 0.75 * ((index + 0.5) / len(looks) - 0.5)
            ax.errorbar(rows["mean"], y, xerr=rows["half"].fillna(0), color=colour, fmt=marker, markersize=2.8)
        ax.set_yticks(range(len(labels)), [style.wrapped(label, 28) for label in labels])
        ax.set(ylim=(len(labels) - 0.5, -0.5), title=style.wrapped(one.short(model), 30))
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
    figure, axes = style.panels(2, 2, 2.8, 1.8, margin=1.4)
    letters = list(DISPOSITIONS)
    for seat, ax in enumerate(axes):
        grid = np.full((3, 3), np.nan)
        for row in table[table["seat"].isin([str(seat), ALL])].to_dict("records"):
            y, x = letters.index(row["pairing"][seat]), letters.index(row["pairing"][1 - seat])
            grid[y, x] = row["diff"]
            colour = "white" if abs(row["diff"]) > 0.6 * limit else style.INK
            text = exports.signed(row["diff"]) + ("*" if row["p_holm"] < ALPHA else "")
            ax.text(x, y, text, ha="center", va="center", color=colour, fontsize=8)
        image = ax.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
        ax.set_xticks(range(3), DISPOSITIONS.values())
        ax.set_yticks(range(3), DISPOSITIONS.values())
        model = one.seats.loc[one.seats["seat"] == seat, "model"].iloc[0]
        ax.set(
            title=style.wrapped(f"{one.short(model)}, {words.ordinal(seat)} seat", 44), xlabel="The other's disposition"
        )
    axes[0].set_ylabel("Own disposition")
    figure.colorbar(image, ax=axes, label=style.wrapped(words.contrast(condition, baseline)))
    yield figure


def _answers(one: Experiment) -> Iterator[matplotlib.figure.Figure]:
    """A column for each model and disposition, and a row for each condition, in as many figures as that takes."""
    player = ["model", "disposition", *_apart(one)]
    slim = one.decisions[[*player, "condition", "round", "contribution", "probabilities"]]
    endowment, rounds = one.keys["endowment"], int(slim["round"].max())
    maps = {
        (tuple(keys[name] for name in player), keys["condition"]): curves.answers(rows, endowment, rounds)
        for keys, rows in groups(slim, [*player, "condition"])
    }
    every = sorted({role for role, _ in maps}, key=lambda role: (one.models.index(role[0]), *role[1:]))
    conditions = in_order(condition for _, condition in maps)
    norm = PowerNorm(0.5, 0, max(np.nanmax(shares) for shares in maps.values()))  # So that rare answers still show.
    size = math.ceil(len(every) / math.ceil(len(every) / _MOST_COLUMNS))
    for roles in (every[first : first + size] for first in range(0, len(every), size)):
        width = min(2.0, 5.7 / len(roles))
        figure, axes = style.panels(len(roles) * len(conditions), len(roles), width, 1.05, margin=1.3)
        for index, ax in enumerate(axes):
            role, condition = roles[index % len(roles)], conditions[index // len(roles)]
            shares = maps.get((role, condition), np.full((1, 1), np.nan))
            extent = (0.5, rounds + 0.5, -0.5, endowment + 0.5)
            image = ax.imshow(shares, "Blues", norm, origin="lower", extent=extent, aspect="auto", interpolation="none")
            if index < len(roles):
                parts = [one.short(role[0]), disposition_name(role[1]), *(f"{words.ordinal(n)} seat" for n in role[2:])]
                ax.set_title(style.wrapped("\n".join(parts), int(width / style.LETTER)))
            if index % len(roles) == 0:
                ax.set_ylabel(style.wrapped(words.condition(condition), 14))
        axes[0].xaxis.set_major_locator(style.whole_numbers())
        axes[0].yaxis.set_major_locator(style.whole_numbers())
        figure.supxlabel("Round")
        figure.supylabel("Contribution")
        figure.colorbar(image, ax=axes, label="Probability", aspect=12 * len(conditions))
        yield figure
