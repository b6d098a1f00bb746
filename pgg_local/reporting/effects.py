"""The section on effects: a forest plot of every contrast, and the tables behind it."""

from collections.abc import Iterator, Sequence

import pandas as pd

from pgg_local.analysis import words
from pgg_local.analysis.contrasts import many_names
from pgg_local.analysis.effects import COLUMNS, headline
from pgg_local.analysis.games import ALL, SANCTIONS
from pgg_local.reporting import exports, style
from pgg_local.reporting.blocks import Block, Figure, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report
from pgg_local.reporting.forest import Panel, forest, line_height, marks, reach
from pgg_local.reporting.latex import latex
from pgg_local.reporting.pattern import first_contrast, main_rows, with_cells

_OUTCOMES = {
    "contribution": "mean contribution",
    "first_round": "first round",
    "final_points": "final points",
    **{name: name.replace("_", " ") for name in SANCTIONS},
}
_BAND = " The yellow band is the smallest effect of interest."


def section(report: Report) -> Section:
    tested = [one for one in report.experiments if len(one.effects["contribution"])]
    ordered = sorted(tested, key=report.place)
    blocks: list[Block] = list(_main(tested[0])) if len(report.experiments) == 1 and tested else []
    studies = list(dict.fromkeys(one.keys["study"] for one in ordered))
    for study in studies:
        figures = list(_forests(report, [one for one in ordered if one.keys["study"] == study], len(studies) > 1))
        folded = figures and (blocks or len(report.experiments) > 1)
        blocks += [Folded(f"{words.study(study)}: every contrast, pairing and wording", figures)] if folded else figures
    for outcome, name in _OUTCOMES.items():
        having = [one for one in ordered if len(one.effects.get(outcome, ()))]
        tables = [Table(exports.readable(one, outcome), report.title(one)) for one in having]
        blocks += [Folded(f"Table: {name}", tables)] if tables else []
    every = [one.effects["contribution"] for one in tested] or [pd.DataFrame(columns=COLUMNS)]
    tex = latex(
        [
            (f"{report.title(one)}: effects on the {_OUTCOMES[outcome]}", exports.readable(one, outcome))
            for outcome in ("contribution", *SANCTIONS)
            for one in ordered
            if len(one.effects.get(outcome, ()))
        ]
    )
    files = {"effects.csv": exports.csv(pd.concat(every)), "effects.tex": tex}
    for outcome in SANCTIONS:
        if sent := [one.effects[outcome] for one in tested if outcome in one.effects]:
            files[f"effects_{outcome}.csv"] = exports.csv(pd.concat(sent))
    return Section("Effects", blocks, files=files)


def _main(one: Experiment) -> Iterator[Figure]:
    """The effects that the finding is about, where the full plot holds more than those."""
    table = one.effects["contribution"]
    rows = main_rows(table[table["model"].isin(one.subjects)]).sort_values("place", kind="stable")
    if rows.empty or (len(first := first_contrast(rows)) == len(rows) and table["wording"].nunique() == 1):
        return
    rows, margin = rows[rows["baseline"] == first["baseline"].iloc[0]], one.run.smallest_effect
    if len(first) <= 4 and len(first) < len(rows):
        rows = rows.assign(line=rows["condition"].map(words.condition))
        cells = rows.groupby(["model", "cell"], sort=False)
        panels = [Panel(_title(one, str(model), str(cell)), own, margin) for (model, cell), own in cells]
    else:
        rows, contrast = first.assign(line=first["cell"]), words.contrast(*first.iloc[0][["condition", "baseline"]])
        panels = [Panel(_title(one, model, contrast), rows[rows["model"] == model], margin) for model in one.subjects]
    figure = forest(panels, list(rows["line"].unique()), 4, limit := reach(rows))
    over = ", on average over the wordings" if table["wording"].nunique() > 1 else ""
    caption = f"Against play {words.when(first['baseline'].iloc[0])}{over}. {marks(rows, limit)}"
    yield Figure("main effects", figure, caption + _BAND * bool(margin))


def _title(one: Experiment, model: str, text: str) -> str:
    return f"{one.short(model)}\n{text}" if len(one.models) > 1 else words.capital(text)


def _forests(report: Report, experiments: Sequence[Experiment], named: bool) -> Iterator[Figure]:
    """A panel for each contrast and model, so that models and runs stand side by side."""
    found: dict[tuple[str, str], list[Panel]] = {}
    for one in experiments:
        table = with_cells(one.effects["contribution"].dropna(subset="diff"))
        table = table.assign(line=table["cell"], thin=~table.index.isin(headline(table).index))
        table = table[~table["condition"].isin(many_names(table["condition"]))].assign(imported=not one.run.played)
        for model in one.subjects:
            own = table[table["model"] == model]
            for pair in dict.fromkeys(zip(own["condition"], own["baseline"], strict=True)):
                title = _title(one, model, words.contrast(*pair))
                if len(report.experiments) > 1:
                    title = "\n".join(filter(None, [one.short(model), report.origin(one), words.contrast(*pair)]))
                rows = own[(own["condition"] == pair[0]) & (own["baseline"] == pair[1])]
                found.setdefault(pair, []).append(Panel(title, rows, one.run.smallest_effect))
    panels = [panel for contrast in found.values() for panel in contrast]
    if not panels:
        return
    rows = pd.concat([panel.rows for panel in panels], ignore_index=True)
    keys = sorted(rows[["pairing", "seat", "line"]].to_numpy().tolist(), key=lambda key: words.cell_order(*key[:2]))
    lines, limit = list(dict.fromkeys(key[2] for key in keys)), reach(rows)
    columns = 4 if len(panels) in (4, 7, 8) else 3
    height = 0.6 + len(lines) * line_height(len(lines), rows.loc[rows["thin"], "wording"].nunique())
    size = columns * max(1, int((style.PAGE_HEIGHT - 1) / height))
    caption = marks(rows, limit)
    if (rows["wording"] == ALL).any():
        caption += " The black interval extrapolates to other wordings like these, and so allows for their spread."
    caption += _BAND * any(panel.smallest_effect for panel in panels)
    name = f"effects study {experiments[0].keys['study']}" if named else "effects"
    for first in range(0, len(panels), size):
        yield Figure(name, forest(panels[first : first + size], lines, columns, limit), caption)
