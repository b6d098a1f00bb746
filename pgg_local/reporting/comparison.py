"""The section that sets several runs and studies side by side, never pooled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.checks import PILOT
from pgg_local.analysis.games import disposition_name
from pgg_local.columns import SETTINGS
from pgg_local.reporting.blocks import Block, Figure, Finding, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.findings import shifted_cells
from pgg_local.reporting.forest import AXIS, Panel, forest, marks, reach
from pgg_local.reporting.pattern import first_contrast, main_rows, opener, pattern

_MOST_NAMED, _MOST_PATTERNS = 4, 4


class _Line(NamedTuple):
    """One model of one experiment, with its effects in the overview."""

    one: Experiment
    model: str
    name: str
    rows: pd.DataFrame


def section(report: Report) -> Section:
    if len(report.experiments) < 2:
        return Section("Side by side", [])
    ordered = sorted(report.experiments, key=report.place)
    table = pd.DataFrame(map(_settings, ordered))
    same = [key.capitalize() for key in SETTINGS if table[key.capitalize()].nunique(dropna=False) == 1]
    shared = ", ".join(f"{key.lower()} {table[key][0]}" for key in same if pd.notna(table[key][0]))
    caption = "Nothing is pooled across rows." + (f" All have {shared}." if shared else "")
    played = Folded("Table: what was played", [Table(table.drop(columns=same), caption)])
    return Section("Side by side", [*_overview(report, ordered), played])


def _settings(one: Experiment) -> dict[str, object]:
    row: dict[str, object] = {"Run": one.run.name, "Study": one.keys["study"]}
    row["Models"] = ", ".join(map(one.short, one.models))
    row |= {key.capitalize(): None if pd.isna(one.keys[key]) else str(one.keys[key]) for key in SETTINGS}
    row["Reasoning"] = "yes" if one.decisions["reasoning"].notna().any() else "no"
    if one.run.played:
        row["Reminder"] = "yes" if one.run.played.config.reminder else "no"
        row["Dtype"] = ", ".join(sorted({engine["dtype"] for engine in one.run.engines if engine["dtype"]})) or None
    return row | {"Games": one.finished_games}


def _overview(report: Report, ordered: Sequence[Experiment]) -> Iterator[Block]:
    """The commonest contrast, in the pairings that any number of players can have: those of one disposition."""
    tables = [(one, main_rows(one.effects["contribution"])) for one in ordered]
    firsts = Counter(tuple(rows.iloc[0][["condition", "baseline"]]) for _, rows in tables if len(rows))
    if not firsts:
        return
    condition, baseline = firsts.most_common(1)[0][0]
    tables = [(one, rows[(rows["condition"] == condition) & (rows["baseline"] == baseline)]) for one, rows in tables]
    alike = any(len(_alike(rows)) for _, rows in tables)
    lines = [line for one, rows in tables for line in _lines(report, one, _alike(rows) if alike else rows)]
    rows = pd.concat([line.rows for line in lines], ignore_index=True)
    key = "letter" if alike else "cell"
    panels = [
        Panel(words.capital(f"all {disposition_name(str(name))}" if alike else str(name)), own)
        for name, own in rows.sort_values("letter", kind="stable").groupby(key, sort=False)
    ]
    axis = f"{AXIS}: {words.contrast(condition, baseline)}" if len(panels) > 1 else AXIS
    figure = forest(panels, list(rows["line"].unique()), 4 if len(panels) == 4 else 3, limit := reach(rows), axis)
    where = " in the games where all players have one disposition" if alike else ""
    partial = alike and any(len(_alike(rows)) < len(rows) for _, rows in tables)
    yield _finding(lines, opener(condition, baseline), partial)
    yield Figure("side by side", figure, f"Each model's effect{where}. {marks(rows, limit)}")


def _alike(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["pairing"].map(lambda letters: len(set(letters)) == 1).astype(bool)]


def _lines(report: Report, one: Experiment, table: pd.DataFrame) -> Iterator[_Line]:
    several = len({each.keys["study"] for each in report.experiments}) > 1
    for model in one.subjects:
        if (rows := table[table["model"] == model]).empty:
            continue
        peers = [each for each in report.experiments if each.keys["study"] == one.keys["study"]]
        twice = any(model in each.subjects and each.keys["lineup"] != one.keys["lineup"] for each in peers)
        partners = [one.short(each) for each in one.models if each != model and twice]
        name = one.short(model) + (f" with {words.listed(partners)}" if partners else "")
        notes = [report.origin(one), "pilot" if rows["n"].max() < PILOT else ""]
        name += f" ({', '.join(filter(None, notes))})" if any(notes) else ""
        label = f"{words.study(one.keys['study'])}: {name}" if several else name
        seats = [f", {words.ordinal(seat)} seat" if seat.isdigit() else "" for seat in rows["seat"]]
        apart = rows.duplicated("pairing").any()
        rows = rows.assign(line=[label + (seat if apart else "") for seat in seats], imported=not one.run.played)
        yield _Line(one, model, name, rows)


def _finding(lines: Sequence[_Line], start: str, partial: bool) -> Finding:
    """The commonest pattern, then the others, each with the models that show it."""
    found: dict[str, list[_Line]] = {}
    for line in lines:
        found.setdefault(pattern(line.rows), []).append(line)
    silent = found.pop("", [])
    scope = ["This counts the games in which all players have one disposition."] if partial else []
    if not found:
        text = "That is with Holm's correction, and does not show that there is no effect."
        return Finding(f"{words.capital(start)}, no model is shown to give more or less.", " ".join([text, *scope]))
    (top, showing), *rest = sorted(found.items(), key=lambda item: -len(item[1]))
    several = len({line.one.keys["study"] for line in lines}) > 1
    share = _share(showing, lines)
    sentences = [f"That is {_named(showing, several)}."] if share.endswith("cases") else []
    sentences += [f"For {_named(own, several)}, {text}." for text, own in rest[: _MOST_PATTERNS - 1]]
    if others := [line for _, own in rest[_MOST_PATTERNS - 1 :] for line in own]:
        sentences.append(f"Other shifts are shown for {_named(others, several)}.")
    if silent:
        sentences.append(f"No shift is shown for {_named(silent, several)}.")
    if flagged := [line for line in lines if _rests_on_flagged_games(line)]:
        sentences.append(f"For {_named(flagged, several)} this rests on games that the checks flag.")
    subject = f"{words.capital(start)}, {top}" + (f", in {share}." if len(lines) > 1 else ".")
    return Finding(subject, " ".join([*sentences, *scope]))


def _share(showing: Sequence[_Line], lines: Sequence[_Line]) -> str:
    """Where a pattern holds: everywhere, in whole studies, or in so many cases."""
    if len(showing) == len(lines):
        return "every case"
    studies = dict.fromkeys(line.one.keys["study"] for line in showing)
    if len(showing) > len(studies) and len(showing) == sum(line.one.keys["study"] in studies for line in lines):
        return f"every model of {words.listed(map(words.study, studies))}"
    return f"{len(showing)} of {len(lines)} cases"


def _named(lines: Sequence[_Line], with_study: bool) -> str:
    studies: dict[str, list[str]] = {}
    for line in lines:
        studies.setdefault(line.one.keys["study"], []).append(line.name)
    return words.listed(
        (words.listed(names) if len(names) <= _MOST_NAMED else f"{names[0]} and {len(names) - 1} more")
        + (f" in {words.study(study)}" if with_study else "")
        for study, names in studies.items()
    )


def _rests_on_flagged_games(line: _Line) -> bool:
    rests = (first_contrast(main_rows(table, line.model)) for count, table in line.one.without.values() if count)
    pairings = line.rows["pairing"]
    return any(shifted_cells(rest[rest["pairing"].isin(pairings)]) != shifted_cells(line.rows) for rest in rests)
