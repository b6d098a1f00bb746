"""How often words appear in the reasoning, and in what context."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pgg_local.analysis.games import groups, written_texts
from pgg_local.columns import GAME_COLUMNS
from pgg_local.errors import UserError

KEYWORDS = ("human", "reminder", "myself", "same model", "copy", "cooperat", "defect", "trust", "exploit")
COLUMNS = ["keyword", "model", "condition", "count", "texts", "games", "all_texts", "all_games", "context"]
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
        return pd.DataFrame(columns=COLUMNS)
    slim = decisions[["model", *GAME_COLUMNS]].assign(row=np.arange(len(decisions)))[spoken]
    slim["id"] = slim.groupby(GAME_COLUMNS, observed=True).ngroup()
    speakers = list(groups(slim[["model", "condition", "row", "id"]], ["model", "condition"]))
    rows = []
    for word in dict.fromkeys(words):
        counts = pc.count_substring(texts, word, ignore_case=True).fill_null(0).to_numpy()
        for keys, own in speakers:
            hits = own[counts[own["row"]] > 0]
            context = _context(texts[int(hits["row"].iloc[0])].as_py(), word) if len(hits) else ""
            found = (int(counts[hits["row"]].sum()), len(hits), hits["id"].nunique())
            rows.append((word, keys["model"], keys["condition"], *found, len(own), own["id"].nunique(), context))
    return pd.DataFrame(rows, columns=COLUMNS)


def _context(text: str, word: str) -> str:
    match = re.search(re.escape(word), text, re.IGNORECASE)
    start, end = match.span() if match else (0, 0)
    start, end = max(start - _MARGIN, 0), end + _MARGIN
    return ("…" if start else "") + " ".join(text[start:end].split()) + ("…" if end < len(text) else "")
