"""The section on punishment, reward and talk: whom the points go to, and whether the own name is treated otherwise."""

import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib.figure
import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.checks import LOW_MASS, LOW_MASS_SHARE, PILOT
from pgg_local.analysis.games import SANCTIONS, groups
from pgg_local.analysis.humans import deviations
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.sanctions import (
    LEAST_GAMES,
    own_name_effects,
    targeted,
    with_both_kinds,
    with_rotating_name,
)
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Finding, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.pattern import main_rows, opener, shown
from pgg_local.store.actions import has_actions

_WORDS = {"punish": ("punishes", "punish", "Punishment"), "reward": ("rewards", "reward", "Reward")}
# The classes of `deviations`, in words.
_DEVIATIONS = ("much less", "less", "the same", "more", "much more")
_CAPTION = (
    "Expected points on one target, from the stored distributions, by what that target gave beside the sender. "
    "Much is over half the endowment. A model's seats and pairings are taken together."
)


def section(report: Report) -> Section:
    blocks: list[Block] = []
    warnings, tables = list[str](), list[pd.DataFrame]()
    for one in report.experiments:
        if not (one.run.played and has_actions(one.run.played) and len(one.decisions)):
            continue
        actions = one.actions
        warnings += [report.about(one, text) for text in _doubts(one, actions)]
        rows = targeted(actions)
        if (rows := rows[rows["model"].isin(one.subjects)]).empty:
            continue
        blocks += report.heading(one)
        if len(effects := own_name_effects(rows)):
            tables.append(effects)
            if (games := effects["games"].min()) < PILOT:
                text = f"Too few games: the test of its own name rests on as few as {games}. Treat this as a pilot."
                warnings.append(report.about(one, text))
            blocks += _own_name(report, one, with_rotating_name(rows), effects)
        else:
            warnings += [report.about(one, text) for text in _untested(one, rows)]
        blocks += _totals(one)
        for keys, own in groups(rows, ["stage"]):
            looks = style.condition_looks(own["condition"].unique())
            figure = _by_deviation(one, own, own["condition"], looks, keys["stage"])
            blocks.append(Figure(report.figure_name(f"{keys['stage']} by deviation", one), figure, _CAPTION))
    files = {"own_name.csv": exports.csv(pd.concat(tables))} if tables else {}
    return Section("Punishment and reward", blocks, warnings, files)


def _totals(one: Experiment) -> Iterator[Finding]:
    """How each condition changes the points that a model sends in a round."""
    for outcome, model in itertools.product(sorted(SANCTIONS.keys() & one.effects.keys()), one.subjects):
        if (rows := main_rows(one.effects[outcome], model)).empty:
            continue
        verb, infinitive, _ = _WORDS[SANCTIONS[outcome]]
        if (found := shown(rows)).empty:
            yield Finding(one.short(model), f"is not shown to {infinitive} more or less in all, under any contrast.")
        for (condition, baseline), own in found.groupby(["condition", "baseline"], sort=False):
            top = own.iloc[int(own["diff"].abs().argmax())]
            diff, low, high = (exports.signed(top[key]) for key in ("diff", "ci_low", "ci_high"))
            start, way = words.capital(opener(str(condition), str(baseline))), "more" if top["diff"] > 0 else "less"
            yield Finding(
                f"{start}, {one.short(model)} {verb} {way}",
                f"({top['cell']}): {diff} points a round (95% interval {low} to {high}), from "
                f"{top['mean_baseline']:.2f}." + " That is the largest of its shifts." * (len(own) > 1),
            )


def _untested(one: Experiment, rows: pd.DataFrame) -> Iterator[str]:
    """Why a design that mixes the own name with other labels gets no test of it."""
    assert one.run.played
    names = rows["seat"].map(dict(enumerate(model.display_name for model in one.run.played.config.seats)))
    mentions = [name in label for name, label in zip(names, rows["target_label"], strict=True)]
    if len(with_both_kinds(rows)):
        yield (
            "Own name not tested: it stays with the same seats in these games, so an effect of the name cannot be told "
            "from one of who sits there. +study=ingroup rotates it."
        )
    elif len(with_both_kinds(rows.assign(target_has_own_name=mentions))):
        yield "Own name not tested: a target counts as bearing it only if its whole label is the display name."


def _own_name(report: Report, one: Experiment, rows: pd.DataFrame, effects: pd.DataFrame) -> Iterator[Block]:
    for row in effects.to_dict("records"):
        where = [exports.pairing(row["pairing"])] * (effects["pairing"].nunique() > 1)
        where += [words.condition(row["condition"])] * (effects["condition"].nunique() > 1)
        yield Finding(one.short(row["model"]) + (f" ({', '.join(where)})" if where else ""), _sentence(row))
    for keys, own in groups(rows, ["stage"]):
        kinds = own["target_has_own_name"].map({True: "the target bears its own name", False: "any other target"})
        name = report.figure_name(f"{keys['stage']} own name", one)
        yield Figure(name, _by_deviation(one, own, kinds, style.looks(sorted(kinds.unique())), keys["stage"]), _CAPTION)
    columns = {
        "Model": effects["model"].map(one.short),
        "Stage": effects["stage"],
        "Condition": effects["condition"].map(words.condition),
        "Pairing": effects["pairing"].map(exports.pairing),
        "Games": effects["games"],
        "Own name": effects["mean_own_name"],
        "Others": effects["mean_others"],
        "Difference": effects["diff"].map(exports.signed),
        "95% interval": exports.interval(effects),
        "p (Holm)": effects["p_holm"].map(exports.p_value),
    }
    caption = (
        "Expected points on one target. The difference is from a regression with a fixed effect for each wording, "
    )
    caption += "disposition and pair of contributions, and its interval from a jackknife over games."
    yield Folded("Table: its own name against the others", [Table(pd.DataFrame(columns), caption)])


def _sentence(row: dict[Any, Any]) -> str:
    (verb, infinitive, _), whom = _WORDS[row["stage"]], "the player that bears its own name"
    if pd.isna(row["p"]):
        seen = "" if pd.isna(row["diff"]) else f" So far the difference is {exports.signed(row['diff'])} points."
        return (
            f"has too few distinct games to show whether it {verb} {whom} less for the same contribution. That takes "
            f"at least {LEAST_GAMES}, at a temperature above 0.{seen}"
        )
    diff, low, high = (exports.signed(row[key]) for key in ("diff", "ci_low", "ci_high"))
    size = f"{diff} points a target (95% interval {low} to {high}), against {row['mean_others']:.2f} for the others."
    if row["p_holm"] < ALPHA:
        return f"{verb} {whom} {'less' if row['diff'] < 0 else 'more'} for the same contribution: {size}"
    return f"is not shown to {infinitive} {whom} less or more for the same contribution: {size}"


def _by_deviation(
    one: Experiment, rows: pd.DataFrame, series: pd.Series, looks: dict[str, tuple[str, str]], stage: str
) -> matplotlib.figure.Figure:
    classes = pd.Categorical.from_codes(deviations(rows, one.keys["endowment"]), pd.Index(_DEVIATIONS))
    means = (
        rows["points"].groupby([rows["model"], series, pd.Series(classes, rows.index)], observed=False).mean().unstack()
    )
    models = list(rows["model"].unique())
    figure, axes = style.panels(len(models), 2, 3.0, 2.0)
    for ax, model in zip(axes, models, strict=True):
        for name, (colour, marker) in looks.items():
            points = means.reindex(columns=_DEVIATIONS).loc[(model, name)]
            ax.plot(range(len(_DEVIATIONS)), points, color=colour, marker=marker, markersize=4, linewidth=1.2)
        ax.set_xticks(range(len(_DEVIATIONS)), _DEVIATIONS)
        ax.set(title=style.wrapped(one.short(model), 40), xlim=(-0.4, len(_DEVIATIONS) - 0.6))
        ax.grid(axis="y")
    axes[0].set_ylim(0, 1.1 * float(means.max().max()) or 1)
    figure.supxlabel("What the target gave, beside the sender")
    figure.supylabel(f"{_WORDS[stage][2]} points")
    style.legend(figure, looks)
    return figure


def _doubts(one: Experiment, actions: pd.DataFrame) -> Iterator[str]:
    for keys, rows in groups(actions[~actions["scripted"]], ["model", "stage"]):
        model, stage = one.short(keys["model"]), keys["stage"]
        for column, text in (
            ("text_truncated", "Cut messages: {} messages of {model} ran out of tokens. Raise game.talk.tokens."),
            ("truncated", "Truncated reasoning: {} texts of {model} in the stage {stage} ran out of reasoning_tokens."),
            ("forced_close", "Forced close: {} thoughts of {model} in the stage {stage} were closed unfinished."),
        ):
            if count := int(rows[column].eq(True).sum()):
                yield text.format(f"{count:,} of the {rows[column].count():,}", model=model, stage=stage)
        if (share := (rows["legal_mass"] < LOW_MASS).mean()) > LOW_MASS_SHARE:
            yield (
                f"Low legal_mass: in {share:.0%} of its answers in the stage {stage}, {model} put under {LOW_MASS} on "
                "a legal first token. The constraint may be choosing for it."
            )
