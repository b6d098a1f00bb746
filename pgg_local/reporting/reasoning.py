"""The section on the reasoning: keywords, and a judge's scores against the game's default outcome."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from pgg_local.analysis.games import ALL, in_order, written_texts
from pgg_local.analysis.reasoning import correlations, keywords
from pgg_local.caveats import Caveat
from pgg_local.errors import UserError
from pgg_local.reporting import words
from pgg_local.reporting.blocks import Content, Csv, Folded, Table, for_each_experiment, tabulated
from pgg_local.reporting.checks import LOW_MASS
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.store.load import with_model_names
from pgg_local.store.tables import read_parquet

_KEYS = ["run", "study", "lineup"]
_HEADINGS = {"rho_round_means": "Spearman, round means", "rho_decisions": "Spearman, decisions"}


@for_each_experiment("Reasoning")
def section(report: Report, experiment: Experiment) -> Iterator[Content]:
    counts = keywords(experiment.decisions, report.keywords)
    if counts.empty:
        return
    yield Csv("keywords.csv", counts, _KEYS)
    columns = {"Keyword": list(counts["keyword"].unique())}
    for model in experiment.models:
        of_model = counts[counts["model"] == model]
        for condition in in_order(of_model["condition"]):
            rows = of_model[of_model["condition"] == condition]
            title = f"{experiment.short(model)}\n{words.condition(condition)} ({rows['all_games'].iloc[0]:,} games)"
            columns[title] = [f"{n:,} ({games:,})" for n, games in zip(rows["count"], rows["games"], strict=True)]
    caption = "Uses of each keyword, as a substring in any case, and in brackets the number of games that hold one."
    yield Table(pd.DataFrame(columns), caption)
    if counts["count"].any():
        used = counts[counts["count"] > 0]
        shown = ["keyword", "model", "condition", "context"]
        yield Folded("Keywords in context", [tabulated(experiment, used, shown, "The first use of each.")])
    yield from _judged(experiment)


def _judged(experiment: Experiment) -> Iterator[Content]:
    decisions = experiment.decisions
    folder = experiment.run.folder
    scores = pd.DataFrame()
    path = folder.path / "judgements.parquet"
    try:
        if path.exists():
            judged = with_model_names(read_parquet(path).to_pandas(), folder)
            scores = correlations(decisions, judged, experiment.outcome.name)
    except (OSError, pa.ArrowException, KeyError, UserError) as error:  # It must not cost the rest of the report.
        unreadable = f"{path.name} of {experiment.run.name} cannot be read. Delete it and run judge again."
        yield Caveat("Judge's scores left out", str(error) if isinstance(error, UserError) else unreadable)
        return
    if scores.empty:
        yield "No judge has scored this reasoning. The judge command does that with a local model."
        return
    yield Csv("correlations.csv", scores, _KEYS)
    columns = ["judge", "model", "condition", "pairing", "texts_scored", "mean_score", *_HEADINGS.values()]
    shown = scores.rename(columns=_HEADINGS | {"scored": "texts_scored"})
    is_whole = scores["pairing"] == ALL
    caption = (
        "Model-labelled scores of the reasoning, from 0 (defecting) to 1 (cooperative), against "
        f"{experiment.outcome.about}, in the seats and rounds where that has a value. The paper correlates round "
        "means, which any shared trend over the rounds inflates."
    )
    yield tabulated(experiment, shown[is_whole], columns, caption, if_varied=["pairing"])
    yield Folded("The same for each pairing", [tabulated(experiment, shown[~is_whole], columns)])
    texts = (written_texts(decisions).str.strip().str.len().gt(0) & ~decisions["failed"].fillna(False)).sum()
    for judge, rows in scores[is_whole].groupby("judge"):
        scored = rows["scored"].sum()
        if scored < texts:
            yield Caveat("Partly judged", f"{judge} has scored {scored:,} of {texts:,} texts.")
        mass = (rows["legal_mass"] * rows["scored"]).sum(min_count=1) / scored
        if mass < LOW_MASS:
            yield Caveat("Low legal_mass of the judge", f"{judge} put {mass:.2f} on a legal score, on average.")
