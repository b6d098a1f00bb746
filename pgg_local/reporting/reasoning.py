"""The section on the reasoning: keywords, and a judge's scores against the contributions."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from pgg_local.analysis import words
from pgg_local.analysis.checks import LOW_MASS
from pgg_local.analysis.correlations import correlations
from pgg_local.analysis.games import ALL, groups, in_order, written_texts
from pgg_local.analysis.keywords import keywords
from pgg_local.errors import UserError
from pgg_local.reporting import exports
from pgg_local.reporting.blocks import Block, Folded, Section, Table
from pgg_local.reporting.data import Experiment, Report

_JUDGED = {
    "judge": "Judge",
    "model": "Model",
    "condition": "Condition",
    "pairing": "Pairing",
    "scored": "Texts scored",
    "mean_score": "Mean score",
    "rho_round_means": "Spearman, round means",
    "rho_decisions": "Spearman, decisions",
}


def section(report: Report) -> Section:
    blocks: list[Block] = []
    warnings: list[str] = []
    tables: dict[str, list[pd.DataFrame]] = {}
    for one in report.experiments:
        if (counts := keywords(one.decisions, report.keywords)).empty:
            continue
        blocks += report.heading(one)
        blocks += _keywords(one, counts)
        tables.setdefault("keywords.csv", []).append(_keyed(one, counts))
        try:
            scores = _scores(one)
        except UserError as error:  # A fault in this extra must not cost the rest of the report.
            warnings.append(f"Judge's scores left out: {error}")
            continue
        if scores.empty:
            blocks.append("No judge has scored this reasoning. The judge command does that with a local model.")
            continue
        blocks += _judged(one, scores)
        tables.setdefault("correlations.csv", []).append(_keyed(one, scores))
        warnings += [report.about(one, text) for text in _doubts(one, scores)]
    return Section("Reasoning", blocks, warnings, {name: exports.csv(pd.concat(own)) for name, own in tables.items()})


def _keyed(one: Experiment, table: pd.DataFrame) -> pd.DataFrame:
    keys = {key: one.keys[key] for key in ("run", "study", "lineup")}
    return table.assign(**keys)[[*keys, *table.columns]]


def _in_words(one: Experiment, table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(model=table["model"].map(one.short), condition=table["condition"].map(words.condition))


def _keywords(one: Experiment, counts: pd.DataFrame) -> Iterator[Block]:
    columns = {"Keyword": list(counts["keyword"].unique())}
    for model in one.models:
        own = counts[counts["model"] == model]
        for condition in in_order(own["condition"]):
            rows = own[own["condition"] == condition]
            title = f"{one.short(model)}\n{words.condition(condition)} ({rows['all_games'].iloc[0]:,} games)"
            columns[title] = [f"{n:,} ({games:,})" for n, games in zip(rows["count"], rows["games"], strict=True)]
    caption = "Uses of each keyword, as a substring in any case, and in brackets the number of games that hold one."
    yield Table(pd.DataFrame(columns), caption)
    if len(used := counts[counts["count"] > 0]):
        shown = _in_words(one, used)[["keyword", "model", "condition", "context"]]
        yield Folded("Keywords in context", [Table(shown.rename(columns=str.capitalize), "The first use of each.")])


def _scores(one: Experiment) -> pd.DataFrame:
    path = one.run.folder.path / "judgements.parquet"
    if not path.exists():
        return pd.DataFrame()
    try:
        judgements = pd.read_parquet(path)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path.name} of {one.run.name} cannot be read. Delete it and run judge again.") from error
    return correlations(one.decisions, judgements)


def _judged(one: Experiment, scores: pd.DataFrame) -> Iterator[Block]:
    shown = _in_words(one, scores)[list(_JUDGED)].rename(columns=_JUDGED)
    yield Table(
        shown[shown["Pairing"] == ALL].drop(columns="Pairing"),
        "Model-labelled scores of the reasoning, from 0 (defecting) to 1 (cooperative), against the contributions. "
        "The paper correlates round means, which any shared trend over the rounds inflates.",
    )
    yield Folded("The same for each pairing", [Table(shown[shown["Pairing"] != ALL])])


def _doubts(one: Experiment, scores: pd.DataFrame) -> Iterator[str]:
    texts = written_texts(one.decisions).str.strip().str.len().gt(0) & ~one.decisions["failed"].fillna(False)
    for keys, rows in groups(scores[scores["pairing"] == ALL], ["judge"]):
        if (scored := rows["scored"].sum()) < texts.sum():
            yield f"Partly judged: {keys['judge']} has scored {scored:,} of {texts.sum():,} texts."
        if (mass := (rows["legal_mass"] * rows["scored"]).sum(min_count=1) / scored) < LOW_MASS:
            yield f"Low legal_mass of the judge: {keys['judge']} put {mass:.2f} on a legal score, on average."
