"""Tables for other programs: any table as CSV, the decisions as one flat table, and the effects as LaTeX."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pgg_local.analysis.distributions import contribution_means
from pgg_local.analysis.games import GAME
from pgg_local.analysis.outcomes import default_outcome
from pgg_local.columns import expected_column

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_GREEK_NAMES = f"{_CAPITALS} {_CAPITALS.lower()} alpha beta epsilon zeta eta iota kappa mu nu rho tau chi"
_GREEK = "ΓΔΘΛΞΠΣΥΦΨΩγδθλξπσυφψωαβεζηικμνρτχ"
# What pdfLaTeX sets with no further package.
_BUILT_IN = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßœłšžčćńśźżřěğş"
_OF_THE_ANALYSIS = ["contrasts", "smallest_effect", "estimator"]


_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$", "\N{EN DASH}": "--"}
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | {letter: f"$\\{name}$" for letter, name in zip(_GREEK, _GREEK_NAMES.split(), strict=True)}
)


def csv(frame: pd.DataFrame) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = frame.select_dtypes(exclude=["number", "bool"])
    inert = frame.assign(**{name: texts[name].map(_inert) for name in texts.columns})
    # Python quotes a lone carriage return only if its lines end with one.
    has_return = any(isinstance(value, str) and "\r" in value for value in texts.to_numpy().flat)
    return inert.to_csv(index=False, lineterminator="\r\n" if has_return else "\n")


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\\0")  # R cuts a line at a NUL.
    return f"'{text}" if _FORMULA.match(text) else text


def latex(tables: Sequence[tuple[str, pd.DataFrame]]) -> str:
    """A longtable for each caption and table of effects, with a block of rows for each contrast."""
    lines: list[str] = []
    for title, table in tables:
        caption = f"{title}, with the game as the unit.".translate(_LATEX)
        names = [name for name in table.columns if name not in ("Contrast", "Differing", "Mean", "Baseline", "p")]
        left = names.index("Games")
        lines += [
            r"{\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\begin{{longtable}}{{{'l' * left}{'r' * (len(names) - left)}}}",
            rf"\caption{{{caption}}} \\",
            rf"\toprule {_latex_row(names)} \endfirsthead",
            rf"\toprule {_latex_row(names)} \midrule \endhead",
            r"\bottomrule \endfoot",
        ]
        for contrast, rows in table.groupby("Contrast", sort=False):
            heading = rf"\emph{{{str(contrast).translate(_LATEX)}}}"
            lines.append(rf"\midrule \multicolumn{{{len(names)}}}{{l}}{{{heading}}} \\*")
            lines += map(_latex_row, rows[names].itertuples(index=False))
        lines.append(r"\end{longtable}}")
    return "\n".join([r"% Needs \usepackage{booktabs,longtable}.", *_unicode_check("".join(lines)), *lines]) + "\n"


def _unicode_check(text: str) -> list[str]:
    """Lines that say what `text` needs, in the file and in pdfLaTeX's log, if pdfLaTeX cannot set it."""
    if all(character.isascii() or character.lower() in _BUILT_IN for character in text):
        return []
    needs = "needs XeLaTeX or LuaLaTeX, with the fontspec package and a font that has all its characters"
    return [f"% This file also {needs}.", rf"\ifdefined\Umathchar\else\typeout{{effects.tex {needs}.}}\fi"]


def _latex_row(cells: Sequence[object]) -> str:
    return " & ".join(str(cell).translate(_LATEX) for cell in cells) + r" \\"


def _numbered(frame: pd.DataFrame, keys: list[str]) -> pd.Series:
    return frame.groupby(keys, dropna=False, sort=False).ngroup() + 1


def flat_table(decisions: pd.DataFrame) -> pd.DataFrame:
    """A row for each decision, with no lists in it. `game` restarts in every cell, and the ids never repeat.

    Games share a `pair_id` where they share their random numbers: across conditions, and across runs of one seed.
    """
    frame = decisions.reset_index(drop=True)
    game = _numbered(frame, GAME)
    draws = frame[["seed", "pairing", "wording", "game"]].assign(alone=game.where(frame["decoding"] != "exact", 0))
    player = _numbered(frame.assign(game_id=game), ["game_id", "seat"])
    ids = pd.DataFrame({"game_id": game, "pair_id": _numbered(draws, list(draws.columns)), "player_id": player})
    of_games = frame.reindex(columns=["outcomes", "group"]).astype(object).fillna({"outcomes": "", "group": 0})
    value, mean = pd.Series(np.nan, frame.index), pd.Series(np.nan, frame.index)
    for listing, rows in frame.groupby(of_games["outcomes"]):
        name = default_outcome(rows.iloc[0]).name
        value[rows.index] = rows[name]
        mean[rows.index] = rows[expected_column(name)] if listing else contribution_means(rows)
    # The mean of the other seats of its group that have a value.
    of_round = value.groupby([game, frame["round"], of_games["group"]])
    count = of_round.transform("count") - value.notna()
    others = (of_round.transform("sum") - value.fillna(0)) / count.where(count > 0)
    others_last = others[frame["round"].sort_values(kind="stable").index].groupby(player).shift()
    stored = frame["probabilities"].dropna()
    sizes = stored.map(len)
    # The columns are the same whatever the decoding, and run to p_10 at least.
    width = max([11, *(frame.loc[of_games["outcomes"] == "", "endowment"].unique() + 1), *sizes.unique()])
    chances = np.full((len(frame), int(width)), np.nan)
    for size, lists in stored.groupby(sizes):
        chances[lists.index, : int(str(size))] = np.stack(lists.tolist())
    kept = frame.drop(columns=["probabilities", *_OF_THE_ANALYSIS]).assign(others_last=others_last, expected=mean)
    return pd.concat([ids, kept, pd.DataFrame(chances).add_prefix("p_")], axis=1)
