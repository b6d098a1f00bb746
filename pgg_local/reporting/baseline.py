"""The section that tests each run against one of them."""

from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.between_runs import RunPair
from pgg_local.analysis.distributions import PLAIN
from pgg_local.analysis.effects import beside_a_model
from pgg_local.analysis.games import ALL, MEAN
from pgg_local.analysis.intervals import ALPHA
from pgg_local.errors import UserError
from pgg_local.reporting import exports
from pgg_local.reporting.blocks import Block, Figure, Finding, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.forest import Panel, forest, marks, reach
from pgg_local.reporting.pattern import with_cells


def section(report: Report) -> Section:
    if not report.baseline:
        return Section("Against the baseline", [])
    blocks: list[Block] = []
    cells, effects, panels = [], [], []
    for one, base in _pairs(report):
        pair = RunPair(
            one.decisions, base.decisions, PLAIN if one.run.dropped or base.run.dropped else report.estimator
        )
        cells.append(pair.cells())
        effects.append(pair.effects(one.contrasts or base.contrasts))
        if cells[-1].empty:
            raise UserError(f"{one.run.name} and {base.run.name} have no condition, pairing and wording in common.")
        tables = [_table(one, cells[-1], "mean"), *([_table(one, effects[-1], "effect")] if len(effects[-1]) else [])]
        blocks += [_finding(report.title(one), cells[-1], effects[-1]), Folded(f"Tables: {report.title(one)}", tables)]
        panels.append(Panel(report.title(one), _lined(one, _tested(cells[-1]))))
    if not cells:
        raise UserError(f"--baseline needs finished games in {report.baseline}, and in another run to test against it.")
    if len(rows := pd.concat([panel.rows for panel in panels], ignore_index=True).dropna(subset="diff")):
        axis, limit = "Difference in contribution (points a round)", reach(rows)
        figure = forest([each for each in panels if len(each.rows)], list(rows["line"].unique()), 3, limit, axis)
        blocks.insert(0, Figure("baseline", figure, f"Each run minus {report.baseline}. {marks(rows, limit)}"))
    files = {"comparison.csv": cells, "comparison_effects.csv": effects}
    return Section(
        f"Against {report.baseline}", blocks, files={name: exports.csv(pd.concat(own)) for name, own in files.items()}
    )


def _pairs(report: Report) -> Iterator[tuple[Experiment, Experiment]]:
    """Each experiment with its baseline. Of an import's several, that is the one with the same study and lineup."""
    played = [one for one in report.experiments if len(one.decisions)]
    bases = [one for one in played if one.run.name == report.baseline]
    for one in (one for one in played if one.run.name != report.baseline):
        for base in bases:
            if len(bases) == 1 or all(base.keys[key] == one.keys[key] for key in ("study", "lineup")):
                yield one, base


def _tested(cells: pd.DataFrame) -> pd.DataFrame:
    return cells[~beside_a_model(cells) & ~cells["wording"].isin([ALL, MEAN]) & cells["diff"].notna()]


def _lined(one: Experiment, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with their lines in the plot, which name the model and the wording only where those vary."""
    rows = with_cells(rows).sort_values("place", kind="stable")
    parts = [rows["model"].map(one.short), rows["cell"], rows["condition"].map(words.condition), rows["wording"]]
    named = [part for part in parts if part.nunique() > 1] or [rows["cell"]]
    return rows.assign(line=[", ".join(each) for each in zip(*named, strict=True)])


def _finding(title: str, cells: pd.DataFrame, effects: pd.DataFrame) -> Finding:
    rows, base = _tested(cells).dropna(subset="p"), cells["baseline_run"].iloc[0]
    if rows.empty:
        return Finding(title, f"repeats one game in each setting, so there is no test to make against {base}.")
    known = rows.loc[rows["p_holm"] < ALPHA, "diff"]
    more, less = (known > 0).sum(), (known < 0).sum()
    way = "gives more in some settings and less in others" if more and less else f"gives {'more' if more else 'less'}"
    where = "" if len(known) == len(rows) or (more and less) else "in some settings "
    subject = f"Against {base}, {title} " + (f"{way} {where}" if len(known) else "is not shown to give more or less")
    how = "With games paired by their random numbers" if cells["paired"].all() else "With independent games"
    text = f"{how}: it gives more in {more} and less in {less} of {len(rows)} comparisons, after Holm's correction."
    if tests := int(effects["p_holm"].notna().sum()):
        text += f" {(effects['p_holm'] < ALPHA).sum()} of {tests} effects are shown to differ between the runs."
    return Finding(f"{subject.strip()}.", text)


def _table(one: Experiment, rows: pd.DataFrame, value: str) -> Table:
    columns = {
        "Condition": exports.contrasts(rows) if "baseline" in rows else rows["condition"].map(words.condition),
        **({"Model": rows["model"].map(one.short)} if len(one.models) > 1 else {}),
        "Players": with_cells(rows)["cell"],
        "Wording": rows["wording"].replace(exports.POOLED),
        value.capitalize(): rows[value],
        "In the baseline": rows[f"{value}_baseline"],
        "Difference": rows["diff"].map(exports.signed),
        "95% interval": exports.interval(rows),
        "p (Holm)": rows["p_holm"].map(exports.p_value),
    }
    return Table(pd.DataFrame(columns), "Contributions in points a round.")
