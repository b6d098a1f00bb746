"""The section that sets several runs and studies side by side, never pooled."""

from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.effects import headline
from pgg_local.analysis.games import ALL, DISPOSITIONS
from pgg_local.columns import SETTINGS
from pgg_local.report import style
from pgg_local.report.blocks import Figure, Section, Table
from pgg_local.report.data import Experiment, Report
from pgg_local.report.effects import AXIS, MARKS
from pgg_local.report.forest import Panel, forest, reach


def section(report: Report) -> Section:
    if len(report.experiments) < 2:
        return Section("Side by side", [])
    table = pd.DataFrame(map(_settings, report.experiments))
    same = [key.capitalize() for key in SETTINGS if table[key.capitalize()].nunique(dropna=False) == 1]
    shared = ", ".join(f"{key.lower()} {table[key][0]}" for key in same if pd.notna(table[key][0]))
    caption = "What was played. Nothing is pooled across rows." + (f" All have {shared}." if shared else "")
    return Section("Side by side", [*_overview(report), Table(table.drop(columns=same), caption)])


def _settings(one: Experiment) -> dict[str, object]:
    row: dict[str, object] = {"Run": one.run.name, "Study": one.keys["study"]}
    row["Models"] = ", ".join(map(one.short, one.models))
    row |= {key.capitalize(): None if pd.isna(one.keys[key]) else str(one.keys[key]) for key in SETTINGS}
    row["Reasoning"] = "yes" if one.decisions["reasoning"].notna().any() else "no"
    if one.run.played:
        row["Reminder"] = "yes" if one.run.played.config.reminder else "no"
        row["Dtype"] = ", ".join(sorted({engine["dtype"] for engine in one.run.engines if engine["dtype"]})) or None
    return row | {"Games": one.finished_games}


def _overview(report: Report) -> Iterator[Figure]:
    """The pairings that every study has, whatever its number of players: those in which all seats are alike."""
    tables = []
    for one in sorted(report.experiments, key=lambda one: one.keys["study"]):
        table = headline(one.effects["contribution"]).dropna(subset="diff")
        table = table[table["model"].isin(one.subjects)]
        alike = table["pairing"].map(lambda letters: len(set(letters)) == 1).astype(bool)
        table = table[alike & (table["condition"] == NAME) & (table["baseline"] == BASELINE)].sort_values("seat")
        seats = table.groupby("model")["seat"].transform("nunique")
        origin = f"\n{style.wrapped(report.origin(one), 48)}".rstrip()
        lines = [
            f"Study {one.keys['study']}, {one.short(model)}"
            + (f", seat {seat}" if count > 1 and seat != ALL else "")
            + origin
            for model, seat, count in zip(table["model"], table["seat"], seats, strict=True)
        ]
        tables += [table.assign(line=lines, wording="")] if lines else []
    if not tables:
        return
    rows = pd.concat(tables, ignore_index=True)
    panels = [Panel(f"All {word}", rows[rows["pairing"].str[0] == letter]) for letter, word in DISPOSITIONS.items()]
    axis = f"{AXIS}: {NAME} \N{MINUS SIGN} {BASELINE}"
    figure = forest([one for one in panels if len(one.rows)], list(rows["line"].unique()), 3, axis, reach(rows))
    yield Figure("side by side", figure, f"The effect of the name where every seat has the same disposition. {MARKS}")
