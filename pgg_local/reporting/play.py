"""The sections that describe play: the paper's figures, and the distribution of answers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm

from pgg_local.analysis.distributions import answer_chances
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import (
    ALL,
    DISPOSITIONS,
    LEAST_GAMES,
    ROLE,
    disposition_name,
    in_order,
    mean_over_games,
    mean_over_orders,
)
from pgg_local.analysis.intervals import ALPHA, Values
from pgg_local.analysis.outcomes import CONTRIBUTION, FINAL_POINTS
from pgg_local.config.schema import SEAT_KEYS
from pgg_local.game.rules import Outcome
from pgg_local.reporting import figures, words
from pgg_local.reporting.blocks import Figure, Priority, for_each_experiment
from pgg_local.reporting.findings import first_contrast, without_controls
from pgg_local.reporting.gather import Experiment, Report

Answers = Sequence[int] | Sequence[str]
_MOST_COLUMNS, _MOST_ANSWERS = 6, 2000


@for_each_experiment("Play")
def section(report: Report, experiment: Experiment) -> Iterator[Figure]:
    if experiment.decisions.empty:
        return
    for outcome in experiment.reported:
        yield from _by_round(experiment, outcome)
    if shows_points(experiment):
        has_roles = len(experiment.outcome.seats) < experiment.keys["players"]
        by = ["seat"] if has_roles else experiment.seat_key
        means, how = _means(experiment, experiment.seats.query("finished"), FINAL_POINTS, by)
        means = means.assign(line=means["panel"], panel=means["model"].map(experiment.short))
        yield Figure("points", figures.dots(means, "mean", "Final points"), f"Mean final points. {how}")
    yield from _grid(experiment)


def shows_points(experiment: Experiment) -> bool:
    """Whether the final points are worth showing. In an exact run they may rest on the draws of one game a cell."""
    are_drawn = experiment.is_exact(experiment.outcome.name) and not experiment.is_exact(FINAL_POINTS)
    return not are_drawn or experiment.seats["game"].nunique() >= LEAST_GAMES


def _means(experiment: Experiment, rows: pd.DataFrame, outcome: str, by: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """`mean_over_games` in order, with each row's players in words as its `panel`, and its caption."""
    if experiment.is_exact(outcome):
        keys = [*ROLE, "condition", *(key for key in by if key != "round")]
        means = mean_over_orders(experiment.seats, outcome, keys).reset_index(name="mean").assign(round=1)
        how = "The means are known exactly."
    else:
        means = mean_over_games(rows, outcome, by)
        how = f"The 95% t intervals are over games, where there are at least {LEAST_GAMES}."
    titles, order = [], []
    for row in means.to_dict("records"):
        pairing, seat = row["pairing"], str(row.get("seat", row["pairing"].index(row["disposition"])))
        title = words.cell(pairing, seat) if "seat" in row else words.role(pairing, row["disposition"])
        titles.append(words.capital(title))
        order.append((experiment.models.index(row["model"]), words.cell_order(pairing, seat)))
    means = means.assign(panel=titles).iloc[sorted(range(len(means)), key=order.__getitem__)]
    # Pairings that differ only in their order give a player the same role.
    is_ambiguous = means.groupby(["model", "panel"], observed=True)["pairing"].transform("nunique") > 1
    letters = means["pairing"].astype(str).map(words.pairing)
    means["panel"] = means["panel"].astype(str) + (" (" + letters.astype(str) + ")").where(is_ambiguous, "")
    how += " Wordings are averaged, and so are seats that have one model and disposition and are told the same."
    return without_controls(means), how


def _lengths(experiment: Experiment) -> str:
    differ = experiment.decisions["length"].nunique() > 1
    return " The games differ in length, and each round counts those that reached it." if differ else ""


def _by_round(experiment: Experiment, outcome: Outcome) -> Iterator[Figure]:
    decisions = experiment.decisions
    means, how = _means(experiment, decisions, outcome.name, ["round", *experiment.seat_key])
    how += _lengths(experiment)
    if decisions.loc[(decisions["seat"] % experiment.keys["players"]).isin(outcome.seats), outcome.name].isna().any():
        how += " A round counts the games that have a value in it."
    kind = "rounds" if outcome == experiment.outcome else f"rounds {outcome.name}"
    for model, rows in means.groupby("model", observed=True, sort=False):
        what = f"{words.of_a_round(outcome)} ({experiment.short(str(model))})"
        style = figures.BAND if experiment.rounds > 1 else figures.POINTS  # Lone points would hide each other.
        figure = figures.curves(rows, "round", "mean", ("Round", words.capital(what)), style)
        figures.scale(figure.axes[0], outcome.low, outcome.high)
        # Any model but the first is named by the key that chose it.
        seat = experiment.seats.loc[experiment.seats["model"] == model, "seat"].min()
        key = SEAT_KEYS[1] if len(experiment.models) == 2 else f"seat {seat}"
        yield Figure(kind, figure, f"Mean {what} by round. {how}", Priority.PLAY, suffix=key if seat else "")


def _grid(experiment: Experiment) -> Iterator[Figure]:
    """For two players in mixed pairings: the first contrast, by a seat's own disposition and the other's."""
    letters, terms = list(DISPOSITIONS), experiment.terms
    table = headline(experiment.main).dropna(subset="diff")
    table = first_contrast(table.loc[[set(pairing) <= set(letters) for pairing in table["pairing"]]])
    if experiment.keys["players"] != 2 or all(len(set(pairing)) == 1 for pairing in table["pairing"]):
        return
    limit = max(float(table["diff"].abs().max()), 0.1 * experiment.span)
    figure, axes = figures.panels(len(experiment.outcome.seats), 2, 2.8, 1.8, margin=1.4)
    for seat, ax in zip(experiment.outcome.seats, axes, strict=True):
        grid = np.full((3, 3), np.nan)
        for row in table[table["seat"].isin([str(seat), ALL])].to_dict("records"):
            y, x = letters.index(row["pairing"][seat]), letters.index(row["pairing"][1 - seat])
            grid[y, x] = row["diff"]
            colour = "white" if abs(row["diff"]) > 0.6 * limit else figures.INK
            text = terms.signed(row["diff"]) + ("*" if row["p_holm"] < ALPHA else "")
            ax.text(x, y, text, ha="center", va="center", color=colour, fontsize=8)
        image = ax.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
        ax.set_xticks(range(3), DISPOSITIONS.values())
        ax.set_yticks(range(3), DISPOSITIONS.values())
        model = experiment.short(experiment.models[-1 if seat else 0])
        ax.set(title=figures.wrapped(f"{model}, {words.ordinal(seat)} seat", 44), xlabel="The other's disposition")
    axes[0].set_ylabel("Own disposition")
    figure.colorbar(image, ax=axes, label=figures.wrapped(words.contrasts(table)[0]))
    marks = "It is exact." if table["exact"].all() else "A star marks p < 0.05 after Holm."
    yield Figure("grid", figure, f"The difference in {terms.about} ({terms.measured}). {marks}")


@for_each_experiment("Answers")
def answers_section(report: Report, experiment: Experiment) -> Iterator[Figure]:
    """The answers to each field that is one number or word."""
    if experiment.decisions.empty:
        return

    def caption(has_chances: object) -> str:
        what = "The mean probability of each answer" if has_chances else "How often each answer was given"
        return f"{what}, by round and the player's disposition, over all pairings and wordings.{_lengths(experiment)}"

    if not experiment.of_game_file:
        rows = experiment.decisions[[*ROLE, "seat", "condition", "round", CONTRIBUTION, "probabilities"]]
        endowment = experiment.keys["endowment"]
        chances = partial(answer_chances, endowment=endowment)
        for figure in _heat_maps(experiment, rows, CONTRIBUTION, range(endowment + 1), chances):
            yield Figure("answers", figure, caption(rows["probabilities"].notna().all()))
        return
    actions = experiment.actions.query("options.notna() and target.isna() and not drawn")
    for field, rows in actions.groupby("field", sort=False):
        answers: Answers = list(rows["options"].iloc[0])
        text = caption(rows["probabilities"].notna().any())
        if rows["value"].notna().all():
            lows, highs = ({int(options[end]) for options in rows["options"]} for end in (0, -1))
            answers = range(min(lows), max(highs) + 1)
            if len(lows) > 1 or len(highs) > 1:
                text += " The legal answers vary, and one that was not legal counts with a chance of 0."
        if len(answers) <= _MOST_ANSWERS:
            for figure in _heat_maps(experiment, rows, str(field), answers, partial(_field_chances, answers=answers)):
                yield Figure(f"answers {field}", figure, text)


def _field_chances(rows: pd.DataFrame, answers: Answers, rounds: int) -> Values:
    """`answer_chances`, for the actions of one field. Where no distribution is stored, the answer counts whole."""
    places = {str(answer): place for place, answer in enumerate(answers)}
    given = rows["value"].astype("int64").astype("str") if isinstance(answers, range) else rows["text"]
    mass = np.zeros((rounds, len(answers)))
    for round, options, stored, answer in zip(
        rows["round"], rows["options"], rows["probabilities"], given, strict=True
    ):
        first, chances = (places[answer], [1]) if stored is None else (places[options[0]], stored)
        mass[round - 1, first : first + len(chances)] += chances
    counts = np.bincount(rows["round"] - 1, minlength=rounds)
    return np.asarray(mass.T / np.where(counts, counts, np.nan))


def _heat_maps(
    experiment: Experiment, rows: pd.DataFrame, field: str, answers: Answers, chances: Callable[..., Values]
) -> Iterator[matplotlib.figure.Figure]:
    """A column for each model and disposition, and a row for each condition, in as many figures as that takes."""
    rows = without_controls(rows.assign(seat=rows["seat"] % experiment.keys["players"]))
    rounds = int(rows["round"].max())
    parts = rows.groupby(["condition", "model", "disposition", *experiment.seat_key], observed=True)
    maps: dict[tuple[Any, ...], Values] = {keys: chances(part, rounds=rounds) for keys, part in parts}
    players = sorted({keys[1:] for keys in maps}, key=lambda player: (experiment.models.index(player[0]), player))
    conditions, lowest = in_order(rows["condition"].unique()), answers.start if isinstance(answers, range) else 0
    norm = PowerNorm(0.5, 0, max(map(np.nanmax, maps.values())))  # So that rare answers still show.
    extent = (0.5, rounds + 0.5, lowest - 0.5, lowest + len(answers) - 0.5)
    size = math.ceil(len(players) / math.ceil(len(players) / _MOST_COLUMNS))
    for first in range(0, len(players), size):
        shown = players[first : first + size]
        width = min(2.0, 5.7 / len(shown))
        figure, axes = figures.panels(len(shown) * len(conditions), len(shown), width, 1.05, margin=1.3)
        for ax, (condition, player) in zip(axes, product(conditions, shown), strict=True):
            shares = maps.get((condition, *player), [[np.nan]])
            image = ax.imshow(shares, "Blues", norm, origin="lower", extent=extent, aspect="auto", interpolation="none")
        for ax, (model, letter, *seats) in zip(axes, shown, strict=False):
            lines = [experiment.short(model), disposition_name(letter), *(f"{words.ordinal(n)} seat" for n in seats)]
            ax.set_title(figures.wrapped("\n".join(lines), int(width / figures.LETTER)))
        for ax, condition in zip(axes[:: len(shown)], conditions, strict=True):
            ax.set_ylabel(figures.wrapped(words.condition(condition), 14))
        axes[0].xaxis.set_major_locator(figures.whole_numbers())
        axes[0].yaxis.set_major_locator(figures.whole_numbers())
        if not isinstance(answers, range):
            axes[0].set_yticks(range(len(answers)), [figures.wrapped(str(word), 14) for word in answers])
        figure.supxlabel("Round")
        figure.supylabel(words.capital(field.replace("_", " ")))
        figure.colorbar(image, ax=axes, label="Probability", aspect=12 * len(conditions))
        yield figure
