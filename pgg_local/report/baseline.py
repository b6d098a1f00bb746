"""The section that tests each run against one of them."""

from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis.between_runs import RunPair
from pgg_local.analysis.distributions import PLAIN
from pgg_local.analysis.effects import beside_a_model
from pgg_local.analysis.games import ALL, MEAN
from pgg_local.analysis.intervals import ALPHA
from pgg_local.errors import UserError
from pgg_local.report import exports
from pgg_local.report.blocks import Block, Finding, Folded, Section, Table
from pgg_local.report.data import Experiment, Report


def section(report: Report) -> Section:
    if not report.baseline:
        return Section("Against the baseline", [])
    blocks: list[Block] = []
    cells, effects = [], []
    for one, base in _pairs(report):
        pair = RunPair(
            one.decisions, base.decisions, PLAIN if one.run.dropped or base.run.dropped else report.estimator
        )
        cells.append(pair.cells())
        effects.append(pair.effects(one.contrasts or base.contrasts))
        if cells[-1].empty:
            raise UserError(f"{one.run.name} and {base.run.name} have no condition, pairing and wording in common.")
        blocks += [Finding(report.title(one), _summary(cells[-1], effects[-1])), _table(cells[-1], "mean", "Mean")]
        if len(effects[-1]):
            blocks.append(
                Folded("Table: the difference between the effects", [_table(effects[-1], "effect", "Effect")])
            )
    if not cells:
        raise UserError(f"--baseline needs finished games in {report.baseline}, and in another run to test against it.")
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


def _summary(cells: pd.DataFrame, effects: pd.DataFrame) -> str:
    rows = cells[~beside_a_model(cells) & ~cells["wording"].isin([ALL, MEAN]) & cells["p"].notna()]
    if rows.empty:
        return f"against {cells['baseline_run'].iloc[0]}: each cell repeats one game, so there is no test to make."
    known = rows[rows["p_holm"] < ALPHA]
    how = "with games paired by their random numbers" if cells["paired"].all() else "as independent games"
    text = (
        f"against {cells['baseline_run'].iloc[0]}, {how}: it gives more in {(known['diff'] > 0).sum()} and less in "
        f"{(known['diff'] < 0).sum()} of {len(rows)} comparisons, after Holm's correction."
    )
    if tests := int(effects["p_holm"].notna().sum()):
        text += f" {(effects['p_holm'] < ALPHA).sum()} of {tests} effects are shown to differ between the runs."
    return text


def _table(rows: pd.DataFrame, value: str, title: str) -> Table:
    names = rows["condition"] + " \N{MINUS SIGN} " + rows["baseline"] if "baseline" in rows else rows["condition"]
    columns = {
        "Condition": names,
        "Cell": [exports.cell(row) for _, row in rows.iterrows()],
        "Wording": rows["wording"].replace(exports.POOLED),
        title: rows[value],
        "In the baseline": rows[f"{value}_baseline"],
        "Difference": rows["diff"].map(exports.signed),
        "95% interval": exports.interval(rows),
        "p (Holm)": rows["p_holm"].map(exports.p_value),
    }
    return Table(pd.DataFrame(columns), "Contributions in points a round.")
