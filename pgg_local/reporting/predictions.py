"""The blocks on a model that was put in people's seats."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pgg_local.analysis import humans, predictions
from pgg_local.analysis.checks import LOW_MASS, LOW_MASS_SHARE, PILOT
from pgg_local.analysis.curves import LEAST_GAMES
from pgg_local.analysis.predictions import FREQUENCIES, LAST_MOVE, LOG_LOSS, MODEL, MOVE, RANKED
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Finding, Heading, Table
from pgg_local.store.predictions import Predictions

_NOUNS = {"contribute": "contributions", "punish": "punishments"}
_FORECASTS = {MODEL: "The model", FREQUENCIES: "Overall frequencies", LAST_MOVE: "Repeating the last move"}
_RULES = {RANKED: "Ranked score", LOG_LOSS: "Log loss"}
_PEOPLE, _MODEL = (style.GREY, "s"), (style.PALETTE[0], "o")
_SCORING = (
    "Lower is better. The ranked probability score is in points, and credits a near miss. The log loss is in nats, and "
    "is infinite if a move was given no chance. Both baselines are fitted on the other games. Brackets hold 95% "
    f"intervals over games, where there are at least {LEAST_GAMES}, with no correction for their number."
)


class Predicted:
    """One model in the seats of one experiment. `moves` has all that its people chose, by stage."""

    def __init__(self, name: str, found: Predictions, moves: Mapping[str, pd.DataFrame], endowment: int) -> None:
        self.name, (self.rows, self.settings), self.endowment = name, found, endowment
        among_humans = self.rows[self.rows["condition"] == humans.HUMAN]
        self.asked = {stage: among_humans[among_humans["stage"] == stage] for stage in moves}
        self.accuracy = {stage: predictions.accuracy(self.asked[stage], own) for stage, own in moves.items()}
        self.games, self.all_games = self.rows["game"].nunique(), moves["contribute"]["game"].nunique()
        self.own_name = predictions.own_name(self.rows[self.rows["stage"] == "punish"])

    def tables(self) -> dict[str, pd.DataFrame]:
        accuracy = pd.concat(table.assign(stage=stage) for stage, table in self.accuracy.items())
        tables = {"predictions.csv": accuracy, "predictions_own_name.csv": self.own_name}
        keys = {key: self.rows[key].iloc[0] for key in ("model", "predictor")}
        return {name: table.assign(**keys) for name, table in tables.items() if len(table)}

    def warnings(self) -> Iterator[str]:
        if self.games < PILOT:
            yield f"Too few games: {self.name} took people's seats in only {self.games}. Treat this as a pilot."
        if (share := (self.rows["legal_mass"] < LOW_MASS).mean()) > LOW_MASS_SHARE:
            yield (
                f"Low legal_mass: in {share:.0%} of its answers in people's seats, {self.name} put under {LOW_MASS} on "
                "a legal first token. The constraint may be choosing for it."
            )
        if forced := int(self.rows["forced_close"].eq(True).sum()):
            yield (
                f"Forced close: {forced:,} of the {self.rows['thinking'].count():,} thoughts of {self.name} in "
                "people's seats were closed before it had finished. Raise model.thinking_tokens."
            )

    def blocks(self, figure_name: str, is_public: bool) -> Iterator[Block]:
        yield Heading(f"{self.name} in people's seats")
        yield " ".join(self._method(is_public))
        for stage, noun in _NOUNS.items():
            if stage in self.asked:
                yield Finding(self.name, f"{self._verdict(stage, noun)} {self._departure(stage)}")
        if len(self.own_name):
            yield Finding(self.name, self._leniency())
        yield Table(pd.DataFrame(self._score_rows()), _SCORING)
        caption = (
            f"What the people did, and what {self.name} expects to do on the same histories. Bands and whiskers are "
            f"95% intervals over games, where there are at least {LEAST_GAMES}."
        )
        yield Figure(f"{figure_name} {self.name}", self._figure(), caption)

    def _method(self, is_public: bool) -> Iterator[str]:
        settings = self.settings
        some = f"{self.games:,} of the {self.all_games:,} games, drawn by lot"
        where = "every game" if self.games == self.all_games else some
        yield f"It was scored on each person's real history, in {where}."
        if settings["scripted"]:
            return
        yield (
            f"It read the wording {settings['wording']}, in which the others were called human, at temperature "
            f"{settings['temperature']:g}. It was asked to play, and not to guess what a person would do."
        )
        if settings["thinks"]:
            yield "Its answers follow one sampled thought a turn."
        if "punish" in self.asked:
            yield "Each punishment follows the person's own answers for the targets that come earlier in that reply."
        if is_public:
            yield "The data are public, so the model may have seen them in training."
        else:
            yield "If these data are public, the model may have seen them in training."

    def _verdict(self, stage: str, noun: str) -> str:
        rows = self.accuracy[stage].query(f"rule == '{RANKED}'").set_index("forecast")
        own, *others = (f"{rows['mean'][name]:.2f}" for name in _FORECASTS)
        numbers = f"its ranked probability score is {own}, against {' and '.join(others)}, where lower is better"
        if self.games < LEAST_GAMES:
            return f"has too few games to be tested against the baselines on people's {noun}: {numbers}."
        signs = "better than", "worse than", "not clearly unlike"
        parts = [
            f"{_sign(rows['diff_low'][name], rows['diff_high'][name], *signs)} {_FORECASTS[name].lower()}"
            for name in (FREQUENCIES, LAST_MOVE)
        ]
        return f"predicts people's {noun} {', and '.join(parts)}: {numbers}."

    def _departure(self, stage: str) -> str:
        asked = self.asked[stage]
        gap = predictions.over_games(asked["expected"] - asked["value"], asked["game"])
        people, model = predictions.answer_shares(asked)
        answer, verb = int(np.abs(model - people).argmax()), "give" if stage == "contribute" else "put on one target"
        return (
            f"It would {verb} {asked['expected'].mean():.2f} points where they {verb.replace('give', 'gave')} "
            f"{asked['value'].mean():.2f}, a gap of {_estimate(gap, '95% interval ')}. It departs most on the answer "
            f"{answer}, which has {model[answer]:.0%} of its probability and {people[answer]:.0%} of their moves."
        )

    def _leniency(self) -> str:
        rows = {row["targets"]: row for _, row in self.own_name.iterrows()}
        if "own_name" not in rows:
            return "was shown no target with its own name."
        own, target = rows["own_name"], "a target that bears its own name"
        words = (f"punishes {target} less", f"punishes {target} more", f"is not shown to punish {target} more or less")
        tested = rows.get("difference", own)  # A name may soften a player towards every target.
        text = (
            f"{_sign(tested['ci_low'], tested['ci_high'], *words)}. On the same history, the name changes its "
            f"points on that target by {_estimate(own, '95% interval ')}, from where all are called AI agents."
        )
        if "difference" in rows:
            text += (
                f" Its points on the other targets change by {_estimate(rows['others'])}, which leaves "
                f"{_estimate(rows['difference'])} for that target alone."
            )
        return text

    def _score_rows(self) -> Iterator[dict[str, str]]:
        for stage, table in self.accuracy.items():
            for name, words in _FORECASTS.items():
                cells = {"Moves": _NOUNS[stage].capitalize(), "Forecast": words}
                for _, row in table[table["forecast"] == name].iterrows():
                    rule, gap = _RULES[row["rule"]], {"mean": row["diff"], "ci_low": row["diff_low"]}
                    cells[rule] = "infinite" if math.isinf(row["mean"]) else f"{row['mean']:.2f}"
                    difference = exports.MISSING if name == MODEL else _estimate(gap | {"ci_high": row["diff_high"]})
                    cells[f"Model's {rule.lower()} minus this"] = difference
                yield cells

    def _figure(self) -> matplotlib.figure.Figure:
        figure = matplotlib.figure.Figure(figsize=(style.PAGE, 0.4 + 2 * len(self.asked)), layout="constrained")
        axes = figure.subplots(len(self.asked), 2, squeeze=False)
        for (left, right), (stage, asked) in zip(axes, self.asked.items(), strict=True):
            if stage == "contribute":
                _means(left, asked, "round")
                left.set(xlabel="Round", ylabel="Mean contribution", ylim=(0, self.endowment))
                left.xaxis.set_major_locator(style.whole_numbers())
                left.yaxis.set_major_locator(style.whole_numbers())
            else:
                _means(left, asked.assign(deviation=humans.deviations(asked, self.endowment)), "deviation")
                left.set_xticks(range(5), humans.deviation_names(self.endowment))
                left.set(xlabel="The target's contribution minus the punisher's", ylabel="Mean punishment points")
                left.set(xlim=(-0.5, 4.5), ylim=(-0.03 * left.get_ylim()[1], None))
            for shift, shares, look in zip(
                (-0.2, 0.2), predictions.answer_shares(asked), (_PEOPLE, _MODEL), strict=True
            ):
                right.bar(np.arange(len(shares)) + shift, 100 * shares, 0.4, color=look[0])
            right.set(
                xlabel="Contribution" if stage == "contribute" else "Punishment points", ylabel="Per cent of moves"
            )
            right.xaxis.set_major_locator(style.whole_numbers())
        for ax in axes.flat:
            ax.grid(axis="y")
        style.legend(figure, {"People": _PEOPLE, self.name: _MODEL})
        return figure


def moves_of(decisions: pd.DataFrame, punished: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """All that people chose, by stage, in the columns that the baselines read."""
    stages = {"contribute": decisions.assign(target=np.nan, value=decisions["contribution"]), "punish": punished}
    return {stage: own[[*MOVE, "value"]].astype({"target": float}) for stage, own in stages.items() if len(own)}


def _means(ax: Axes, asked: pd.DataFrame, by: str) -> None:
    for shift, column, (colour, marker) in ((-0.08, "value", _PEOPLE), (0.08, "expected", _MODEL)):
        x, mean, half = humans.clustered_means(asked, column, [by])[[by, "mean", "half"]].to_numpy(float).T
        if by == "round":
            ax.fill_between(x, mean - half, mean + half, color=colour, alpha=0.18, linewidth=0)
            ax.plot(x, mean, color=colour, marker=marker, markersize=3.5, linewidth=1.4)
        else:
            ax.errorbar(x + shift, mean, np.nan_to_num(half), color=colour, fmt=marker, markersize=5)


def _sign(low: float, high: float, below: str, above: str, neither: str) -> str:
    return below if high < 0 else above if low > 0 else neither


def _estimate(row: "Mapping[str, Any] | pd.Series", label: str = "") -> str:
    if math.isinf(row["mean"]):
        return "infinite"
    mean, low, high = (exports.signed(row[key]) for key in ("mean", "ci_low", "ci_high"))
    return mean if math.isnan(row["ci_low"]) else f"{mean} ({label}{low} to {high})"
