"""The stored distributions of a table of decisions: their means, and each cell's as arrays."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pgg_local.analysis.adjusted import Moves, Surprises, answer_surprises
from pgg_local.analysis.intervals import Integers, Values
from pgg_local.analysis.outcomes import CONTRIBUTION, Row, is_of_game_file, played_rounds, variations_of
from pgg_local.columns import GENERAL, RUN_COLUMNS, expected_column
from pgg_local.errors import UserError, suggest
from pgg_local.game.rules import Outcome

ADJUSTED, PLAIN = ESTIMATORS = ("adjusted", "plain")
_CELL = [*RUN_COLUMNS, "pairing", "wording", "condition"]


def expected(frame: pd.DataFrame, outcome: str = CONTRIBUTION) -> Values:
    """For each decision of one game's runs, the outcome's mean over the stored distribution, or else its value."""
    column = expected_column(outcome)
    means = floats(frame[column]) if column in frame else contribution_means(frame)
    return np.where(np.isnan(means), floats(frame[outcome]), means)


def opening_means(rows: pd.DataFrame, games: pd.Series, outcome: str) -> pd.Series:
    """For one run's decisions of round 1, the outcome's mean over each distribution, or NaN where it is not exact."""
    if is_of_game_file(rows.iloc[0]):
        means = rows.get(expected_column(outcome), pd.Series(np.nan, rows.index)).astype(float)
    else:
        means = pd.Series(contribution_means(rows) if _are_as_played(rows.sort_index()) else np.nan, rows.index)
    means = means.mask(_has_sampled_text(rows))
    # A model's seats are averaged, so one of them cannot be exact without the others.
    is_unknown = means.isna() & rows[outcome].notna()
    return means.mask(is_unknown.groupby([games, rows["model"]], observed=True).transform("any"))


def answer_chances(decisions: pd.DataFrame, endowment: int, rounds: int) -> Values:
    """[contribution, round]: the mean distribution, or else the frequency. A round that no game reached is NaN."""
    if decisions["probabilities"].notna().all():
        chances = pc.list_flatten(_lists(decisions)).to_numpy().reshape(-1, endowment + 1)
    else:
        chances = decisions[[CONTRIBUTION]].to_numpy(dtype=np.int64) == np.arange(endowment + 1)
    return pd.DataFrame(chances).groupby(floats(decisions["round"])).mean().reindex(range(1, rounds + 1)).to_numpy().T


def floats(column: pd.Series) -> Values:
    return column.to_numpy(dtype=float, na_value=np.nan)


class Distributions:
    """The cells of the runs that ask for the adjusted estimator: by their column, unless an `estimator` is given."""

    def __init__(self, frame: pd.DataFrame, estimator: str | None = None) -> None:
        if estimator not in (None, GENERAL, *ESTIMATORS):
            raise UserError(f"There is no estimator {estimator!r}. {suggest(str(estimator), ESTIMATORS)}")
        # Released folders with stages say `adjusted` in the column, but had the plain estimator.
        stated = frame.get("estimator", PLAIN) if estimator is None else {PLAIN: PLAIN}.get(estimator, GENERAL)
        runs = frame[["run"]].assign(form=stated).dropna().drop_duplicates()
        self._frame = frame
        self._asked = set(runs["run"][runs["form"] != PLAIN])
        #: The runs that may have the estimator's general form.
        self.general = set(runs["run"][runs["form"] == GENERAL])

    def is_asked(self, run: str) -> bool:
        return run in self._asked

    @cached_property
    def _cells(self) -> dict[Any, Any]:
        """The places of each cell's decisions in the table."""
        cells = self._frame[_CELL]
        numbers = cells.groupby(_CELL, observed=True, dropna=False, sort=False).ngroup()
        return {_cell(cells.iloc[rows[0]]): rows for rows in numbers.groupby(numbers.to_numpy()).indices.values()}

    def _rows(self, keys: Row, games: Integers) -> pd.DataFrame | None:
        """The decisions in these games of a cell, in order, unless text was sampled or their moves were changed."""
        rows: pd.DataFrame = self._frame.iloc[self._cells.get(_cell(keys), [])]
        rows = rows[rows["game"].isin(games)].sort_values(["game", "round", "seat"])
        if rows.empty or _lists(rows) is None or _has_sampled_text(rows).any():
            return None
        return rows if is_of_game_file(rows.iloc[0]) or _are_as_played(rows) else None

    def moves(self, keys: Row, games: Integers, rounds: int) -> Moves | None:
        """These games of a cell, or None unless they have each seat's distribution in each of so many `rounds`."""
        rows = self._rows(keys, games)
        shape = (len(games), rounds, keys["players"])
        if rows is None or len(rows) != np.prod(shape):
            return None
        flat = pc.list_flatten(_lists(rows)).to_numpy()
        if len(flat) != len(rows) * (keys["endowment"] + 1):
            return None
        return Moves(rows[CONTRIBUTION].to_numpy(dtype=np.int64).reshape(shape), flat.reshape(*shape, -1).astype(float))

    def surprises(self, keys: Row, games: Integers, outcome: Outcome) -> Surprises | None:
        """These games of a cell for the general form, or None unless they are whole."""
        rows = self._rows(keys, games)
        if rows is None:
            return None
        run, first_rows = rows.iloc[0], rows.drop_duplicates("game")
        answer, length = ("answer_index", "drawn_length") if is_of_game_file(run) else (CONTRIBUTION, "length")
        seats = int(variations_of(run).get("population") or keys["players"])
        rounds = played_rounds(run)
        if not {answer, length, "length"} <= {*rows.columns} or rows[length].isna().any():
            return None
        if len(first_rows) != len(games) or len(rows) != first_rows["length"].sum() * seats:
            return None
        places = np.searchsorted(games, rows["game"]), rows["round"].to_numpy() - 1, rows["seat"].to_numpy()
        by_decision, has_value = np.zeros((len(games), rounds, seats, 2)), np.zeros((len(games), rounds, seats), bool)
        by_decision[places] = _surprises(_lists(rows), floats(rows[answer]))
        has_value[places] = rows[outcome.name].notna()
        sure_after = np.where(has_value.any(axis=1), has_value.argmax(axis=1) + 1, rounds)
        # An outcome has an expected value only if no move decides whom it covers. Round 1's is then sure beforehand.
        if not is_of_game_file(run) or rows.filter([expected_column(outcome.name)]).notna().any(axis=None):
            sure_after[has_value[:, 0]] = 0
        # Among strangers, the seats of one role are taken together.
        by_decision = by_decision.reshape(len(games), rounds, -1, keys["players"], 2).mean(axis=2)
        sure_after = sure_after.reshape(len(games), -1, keys["players"]).max(axis=1)
        return Surprises(by_decision, first_rows[length].to_numpy(dtype=np.int64), sure_after)


def _lists(frame: pd.DataFrame) -> pa.Array | None:
    """The `probabilities` column, unless the table lacks it or holds text there, as one read from CSV does."""
    column = pa.array(frame["probabilities"], from_pandas=True) if "probabilities" in frame else pa.nulls(0)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column if pa.types.is_list(column.type) else None


def contribution_means(frame: pd.DataFrame) -> Values:
    """For each decision of the paper's game, the mean of its stored distribution, or NaN where it has none."""
    lists = _lists(frame)
    if lists is None:
        return np.full(len(frame), np.nan)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(frame)), lengths)
    values = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
    means = np.bincount(rows, values * pc.list_flatten(lists).to_numpy(), len(frame))
    return np.where(lengths > 0, means, np.nan)


def _surprises(lists: pa.Array, answers: Values) -> Values:
    """`answer_surprises` for distributions of any sizes, and 0 where there is no distribution or no answer."""
    sizes = np.where(np.isnan(answers), 0, pc.list_value_length(lists).fill_null(0).to_numpy())
    surprises = np.zeros((len(answers), 2))
    for size in np.unique(sizes[sizes > 1]):
        rows = np.flatnonzero(sizes == size)
        probabilities = pc.list_flatten(lists.take(rows)).to_numpy().reshape(-1, size)
        surprises[rows] = answer_surprises(probabilities, answers[rows].astype(np.int64))
    return surprises


def _are_as_played(rows: pd.DataFrame) -> bool:
    """Whether these are whole rounds, in order, with the contributions that were drawn. A caller may change those."""
    given, players = rows[CONTRIBUTION].to_numpy(), int(rows["players"].iloc[0])
    if len(given) % players or not np.isin(given, range(int(rows["endowment"].iloc[0]) + 1)).all():
        return False
    return "pool" not in rows or bool((rows["pool"] == given.reshape(-1, players).sum(axis=1).repeat(players)).all())


def _has_sampled_text(rows: pd.DataFrame) -> pd.Series:
    return rows.filter(["reasoning", "thinking"]).notna().any(axis=1)


def _cell(keys: Row) -> tuple[Any, ...]:
    """A cell's key. A game may have no endowment or multiplier, and one NaN does not equal another."""
    return tuple(None if pd.isna(keys[name]) else keys[name] for name in _CELL)
