"""What a model's reasoning says: how often keywords appear, and how a judge's scores follow an outcome."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pgg_local.analysis.games import ALL, groups, written_texts
from pgg_local.columns import DECISION_KEY, GAME_COLUMNS, text_hash
from pgg_local.errors import UserError

KEYWORDS = ("human", "reminder", "myself", "same model", "copy", "cooperat", "defect", "trust", "exploit")
_MARGIN = 70


def keywords(decisions: pd.DataFrame, words: Sequence[str] = KEYWORDS) -> pd.DataFrame:
    """For one run, study and lineup: a row per keyword, model and condition, with its first use as `context`.

    A keyword is a substring in any case, so `cooperat` finds "Cooperation" and `human` finds "humane".
    """
    if not all(word.strip() for word in words):
        raise UserError("A keyword is empty. Give words, as in --keywords human trust.")
    written = written_texts(decisions)
    texts, spoken = pa.array(written), written.notna().to_numpy()
    if not spoken.any():
        return pd.DataFrame()
    slim = decisions[["model", *GAME_COLUMNS]].assign(row=np.arange(len(decisions)))[spoken]
    slim["id"] = slim.groupby(GAME_COLUMNS, observed=True).ngroup()
    speakers = list(groups(slim[["model", "condition", "row", "id"]], ["model", "condition"]))
    rows = []
    for word in dict.fromkeys(words):
        counts = pc.count_substring(texts, word, ignore_case=True).fill_null(0).to_numpy()
        for keys, spoken_by in speakers:
            hits = spoken_by[counts[spoken_by["row"]] > 0]
            uses = {"count": int(counts[hits["row"]].sum()), "texts": len(hits), "games": hits["id"].nunique()}
            totals = {"all_texts": len(spoken_by), "all_games": spoken_by["id"].nunique()}
            context = _context(texts[int(hits["row"].iloc[0])].as_py(), word) if len(hits) else ""
            rows.append({"keyword": word, **keys, **uses, **totals, "context": context})
    return pd.DataFrame(rows)


def _context(text: str, word: str) -> str:
    match = re.search(re.escape(word), text, re.IGNORECASE)
    start, end = match.span() if match else (0, 0)
    start, end = max(start - _MARGIN, 0), end + _MARGIN
    return ("…" if start else "") + " ".join(text[start:end].split()) + ("…" if end < len(text) else "")


def correlations(decisions: pd.DataFrame, judgements: pd.DataFrame, outcome: str = "contribution") -> pd.DataFrame:
    """For one run, study and lineup: a row per judge, model, condition and pairing, and one for pairing `all`.

    Scores are joined by key, never by position. There is no p: neither rounds nor decisions are independent.
    The correlations leave out the texts of a seat and round in which the `outcome` has no value.
    """
    if judgements.duplicated([*DECISION_KEY, "judge"]).any():
        raise UserError("judgements.parquet scores a text twice with one judge. Delete it and run judge again.")
    if "reasoning_hash" in judgements:  # Reasoning may since have been played again, with another result.
        hashes = written_texts(decisions).dropna().astype(object).map(text_hash).astype("str")
        judgements = judgements.merge(decisions[DECISION_KEY].assign(reasoning_hash=hashes).dropna())
    scores = judgements[[*DECISION_KEY, "judge", "score", "legal_mass"]].dropna(subset="score")
    scored = decisions[[*DECISION_KEY, "model"]].assign(outcome=decisions[outcome]).merge(scores, on=DECISION_KEY)
    rows = []
    for speaker, spoken in groups(scored, ["judge", "model", "condition"]):
        for keys, texts in [({"pairing": ALL}, spoken), *groups(spoken, ["pairing"])]:
            measured = texts.dropna(subset="outcome")
            row = {"scored": len(texts), "mean_score": texts["score"].mean(), "legal_mass": texts["legal_mass"].mean()}
            row["rho_round_means"] = _spearman(measured.groupby("round")[["score", "outcome"]].mean())
            rows.append(speaker | keys | row | {"rho_decisions": _spearman(measured)})
    return pd.DataFrame(rows)


def _spearman(frame: pd.DataFrame) -> float:
    # Rounded, so that float noise in a mean does not rank what is tied.
    score, outcome = frame["score"].round(12), frame["outcome"].round(12)
    if len(frame) < 3 or score.nunique() < 2 or outcome.nunique() < 2:
        return math.nan
    return float(score.rank().corr(outcome.rank()))
