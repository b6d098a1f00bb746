"""Which conditions are compared, and the games that each comparison rests on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis import adjusted, intervals, outcomes
from pgg_local.analysis.distributions import Distributions
from pgg_local.analysis.games import ALL, MEAN, groups, in_order, told_apart
from pgg_local.analysis.intervals import NOISE, Estimate, Integers, Values
from pgg_local.analysis.outcomes import CONTRIBUTION, FINAL_POINTS, FIRST_ROUND, SANCTIONS
from pgg_local.columns import GAME_COLUMNS, RUN_COLUMNS, expected_column, needs_general_estimator
from pgg_local.errors import UserError, suggest
from pgg_local.game.rules import Outcome

Contrasts = Sequence[Sequence[str]]
NAME, BASELINE = "name", "no_name"
CONTROLS = ("other_name", "fake_name")
#: With fewer, the own name would be the extreme one in more than 1 case of 20 by chance, in each direction.
ENOUGH_NAMES = 19
KEYS = [*RUN_COLUMNS, "wording", "pairing", "model", "seat", "condition", "baseline"]
# A player's outcome in each game of a cell, by its number: None if it is unfinished, and NaN if it has no value.
_Cell = dict[int, float | None]


def is_control(condition: str) -> bool:
    """Whether a condition is a name that is not the model's own: `other_name`, `fake_name_7` and the like."""
    return condition in CONTROLS or condition.startswith(tuple(f"{name}_" for name in CONTROLS))


def many_names(conditions: Iterable[str]) -> set[str]:
    """The control names among `conditions`, if they are enough to be taken as a sample of names."""
    controls = set(filter(is_control, conditions))
    return controls if len(controls) >= ENOUGH_NAMES else set()


def default_contrasts(conditions: Iterable[str]) -> list[tuple[str, str]]:
    """Each condition against `no_name`, then `name` against each other name, unless those are many."""
    present = in_order(conditions)
    few = [] if many_names(present) else filter(is_control, present)
    wanted = [(name, BASELINE) for name in present if name != BASELINE] + [(NAME, name) for name in few]
    return [pair for pair in wanted if set(pair) <= set(present)]


def chosen(frame: pd.DataFrame, contrasts: Contrasts | None) -> Mapping[str, Contrasts]:
    """The contrasts of each run that does not take the default: the caller's, checked, or else its config's."""
    if contrasts is None:
        stored = frame.reindex(columns=["run", "contrasts"]).dropna().drop_duplicates().to_numpy()
        return {run: json.loads(pairs) for run, pairs in stored} | dict(frame.attrs.get("contrasts", {}))
    if isinstance(contrasts, str) or not isinstance(contrasts, Iterable):
        raise UserError(f"contrasts must be a list of pairs, as in [('name', 'no_name')], not {contrasts!r}.")
    contrasts = list(contrasts)
    present = set(frame["condition"].unique())
    for pair in contrasts:
        if isinstance(pair, str) or not isinstance(pair, Sized) or len(pair) != 2 or pair[0] == pair[1]:
            raise UserError(f"A contrast is two different conditions, as in [('name', 'no_name')], not {pair!r}.")
        for name in pair:
            if name not in present:
                raise UserError(f"No game has the condition {name!r}. {suggest(str(name), present)}")
    return dict.fromkeys(frame["run"].unique(), contrasts)


@dataclass(frozen=True)
class Comparison:
    """The outcomes of the finished games of two cells. If `paired`, they are in step, and `games` has their numbers."""

    run: "MeasuredRun"
    keys: dict[str, Any]
    values: Values
    baseline: Values
    paired: bool
    games: Integers
    #: The order in which each game of `values`, and of `baseline`, listed its words.
    word_orders: tuple[Integers, Integers]
    bound: float
    scripted: bool
    unfinished: int
    #: The finished pairs, or games if not `paired`, that are left out because they have no value of the outcome.
    undefined: int
    #: The outcomes as they were played, where the adjusted estimator has replaced them.
    played: "Comparison | None" = None
    floor: adjusted.Floor | None = None
    #: Whether the stored distributions give the difference with no sampling error.
    exact: bool = False

    @property
    def differences(self) -> Values:
        differences = self.values - self.baseline
        return np.where(np.abs(differences) < NOISE, 0.0, differences)

    def estimate(self, size: int | None = None) -> Estimate:
        if self.exact:
            return intervals.exact(float(self.values.mean() - self.baseline.mean()), self.bound)
        if self.paired:
            estimate = intervals.paired(self.differences, self.bound, size, self.floor)
        else:
            estimate = intervals.welch(self.values, self.baseline, self.bound, size)
        # At temperature 0 the games that list their words alike can be copies of one game, which count once.
        copies = self.keys["temperature"] == 0 and all(
            len(set(zip(orders, values, strict=True))) == len(set(orders))
            for orders, values in zip(self.word_orders, (self.values, self.baseline), strict=True)
        )
        return replace(estimate, has_p=not copies)


def described(sides: Sequence[Comparison]) -> dict[str, Any]:
    """For a row that rests on these comparisons: the keys of the first, and what `claims` asks of a row."""
    return sides[0].keys | {
        "exact": all(side.exact for side in sides),
        "scripted": all(side.scripted for side in sides),
        "bound": max(side.bound for side in sides),
        # One run at temperature 0 is enough to make a whole game uncertain.
        "temperature": min(side.keys["temperature"] for side in sides),
        "played_rounds": max(side.run.rounds for side in sides),
    }


class MeasuredRun:
    """The games of one run, as `per_seat` has them, and the outcome that is compared."""

    def __init__(self, keys: dict[str, Any], seats: pd.DataFrame, outcome: Outcome) -> None:
        self.keys, self.seats, self.outcome = keys, seats, outcome
        first = seats.iloc[0]
        self.game_name = first["game_name"]
        self.default = outcomes.default_outcome(first)
        self.of_game_file = outcomes.is_of_game_file(first)
        self.rounds = outcomes.played_rounds(first)
        # Where the conditions are two runs, a stage that either of them adds counts for the comparison.
        self.variations: dict[str, Any] = {}
        for variations in sorted(seats["variations"].unique()):
            self.variations |= json.loads(variations)
        # A run that is cut short may not have played every order of its words.
        self.word_orders = int(max(seats["word_orders"].max(), seats["word_order"].max() + 1))

    def units(self, columns: Sequence[Any]) -> pd.DataFrame:
        """Some `columns` of the seats that the outcome covers.

        Those of a game are averaged into seat `all` where they are several, have one model and are told alike, and
        all of the game's players have one disposition. A seat with no value has no part in that mean.
        """
        covered = self.outcome.seats
        seats = self.seats[self.seats["seat"].isin(covered)]
        kinds = seats.groupby("pairing")[["seat", "model", "disposition"]].transform("nunique")
        alike = (kinds["seat"] == len(covered)) & (kinds["model"] == 1) & (kinds["disposition"] == 1)
        if len(covered) < self.keys["players"]:
            alike &= seats["pairing"].map(lambda letters: len(set(letters)) == 1)
        # The final points of seats that the default outcome tells apart are those of different roles.
        is_one_role = self.outcome.name != FINAL_POINTS or covered == self.default.seats
        alike &= is_one_role and len(covered) > 1 and not told_apart(seats).any()
        named = seats.assign(seat=seats["seat"].astype("str").mask(alike, ALL))
        units = named.groupby([*GAME_COLUMNS, "seat", "model", "finished", "scripted"], dropna=False)
        # Only a game file's outcome can be undefined for a seat. Anywhere else, that is a fault in the table.
        return units[list(columns)].mean(skipna=self.of_game_file).reset_index()

    def compared(self, units: pd.DataFrame, column: Any, contrasts: Contrasts | None) -> Iterator[list[Comparison]]:
        """The plain `comparisons` of one column of its `units`."""
        pairs = default_contrasts(units["condition"].unique()) if contrasts is None else contrasts
        # By player, then by wording and condition, then by game.
        players: dict[tuple[str, str, str], dict[tuple[str, str], _Cell]] = {}
        names = ["pairing", "seat", "model", "wording", "condition", "game", "finished", column]
        for pairing, seat, model, wording, condition, game, finished, value in units[names].to_numpy(object).tolist():
            cells = players.setdefault((pairing, seat, model), {})
            cells.setdefault((wording, condition), {})[game] = value if finished else None
        in_turn = sorted(players, key=lambda player: (player[0], len(player[1]), player[1]))
        wordings = sorted(units["wording"].unique())
        scripts = set(units.loc[units["scripted"], "model"].unique())
        for (condition, baseline), (pairing, seat, model) in product(dict.fromkeys(map(tuple, pairs)), in_turn):
            keys = {"pairing": pairing, "model": model, "seat": seat, "condition": condition, "baseline": baseline}
            cells = players[pairing, seat, model]
            compared = []
            for wording in wordings:
                sides = [cells.get((wording, name), {}) for name in (condition, baseline)]
                if all(sides):
                    compared.append(self._compare(self.keys | keys | {"wording": wording}, sides, model in scripts))
            if compared:
                yield compared

    def _compare(self, keys: dict[str, Any], sides: Sequence[_Cell], scripted: bool) -> Comparison:
        paired = keys["decoding"] == "exact"
        numbers = np.array(sorted({*sides[0], *sides[1]}))
        # These arrays are [side, game].
        values = np.array([[side.get(number) for number in numbers] for side in sides], dtype=float)
        is_finished = np.array([[side.get(number) is not None for number in numbers] for side in sides])
        is_used = ~np.isnan(values)
        if paired:
            is_used[:] = is_used.all(axis=0)
            unfinished, undefined = (~is_finished).sum(), (is_finished.all(axis=0) & ~is_used[0]).sum()
        else:
            unfinished, undefined = sum(map(len, sides)) - is_finished.sum(), (is_finished & ~is_used).sum()
        return Comparison(
            run=self,
            keys=keys,
            values=values[0, is_used[0]],
            baseline=values[1, is_used[1]],
            paired=paired,
            games=numbers[is_used[0]],
            word_orders=(numbers[is_used[0]] % self.word_orders, numbers[is_used[1]] % self.word_orders),
            bound=self._bound(keys["seat"]),
            scripted=scripted,
            unfinished=int(unfinished),
            undefined=int(undefined),
        )

    def _bound(self, seat: str) -> float:
        """The largest difference in the outcome that the rules allow."""
        if self.outcome.name != FINAL_POINTS:
            return outcomes.span(self.outcome, self.rounds)
        if self.of_game_file:  # Its file does not bound the points, so the widest gap that was seen stands in.
            points = self.seats[FINAL_POINTS]
            return float(np.nanmax([1, points.max() - points.min(), points.abs().max()]))
        others, share = self.keys["players"] - 1, self.keys["multiplier"] / self.keys["players"]
        per_point = abs(self.keys["multiplier"] - 1) if seat == ALL else abs(1 - share) + share * others
        terms = [self.variations[stage] for stage in SANCTIONS.values() if stage in self.variations]
        sanctions = sum(others * term["most"] * (term["cost"] + term["impact"]) for term in terms)
        return float(self.rounds * (self.keys["endowment"] * per_point + sanctions))


def measured_runs(seats: pd.DataFrame, outcome: str | None) -> list[MeasuredRun]:
    """The runs that have this outcome. With none given, each has its default one."""
    runs, known = [], {FIRST_ROUND, FINAL_POINTS}
    for keys, its_seats in groups(seats, RUN_COLUMNS):
        tested = outcomes.tested_outcomes(its_seats.iloc[0])
        known |= tested.keys()
        name = next(iter(tested)) if outcome is None else outcome
        if name in tested and name in seats:
            runs.append(MeasuredRun(keys, its_seats, tested[name]))
    if runs or outcome is None or (seats.empty and outcome in {CONTRIBUTION, *known}):
        return runs
    if outcome in SANCTIONS:
        raise UserError(f"No game in the table has the stage {SANCTIONS[outcome]}, so there is no {outcome}.")
    raise UserError(f"There is no outcome {outcome!r}. {suggest(str(outcome), known)}")


def comparisons(
    seats: pd.DataFrame, outcome: str | None, contrasts: Mapping[str, Contrasts], stored: Distributions | None = None
) -> Iterator[list[Comparison]]:
    """For each contrast, pairing and seat of `per_seat`'s table, its comparison in every wording that has both cells.

    With `stored`, a run that asks for the adjusted estimator gets exact means, or else that, where they can serve.
    """
    for run in measured_runs(seats, outcome):
        name = run.outcome.name
        means = expected_column(run.outcome.name)
        pairs = contrasts.get(run.keys["run"])
        asked = stored if stored and stored.is_asked(run.keys["run"]) else None
        taken = set(run.seats["wording"].unique()) & ({ALL, MEAN} if asked else {ALL})
        if taken and run.seats["wording"].nunique() > 1:
            raise UserError(f"A wording is called {min(taken)!r}, which is the name of the wordings' mean. Rename it.")
        has_means = means in run.seats and run.seats[means].notna().any()
        units = run.units([name, means] if has_means else [name])
        if name in SANCTIONS and not run.of_game_file:
            units = units.dropna(subset=name)
        if (name == FINAL_POINTS or not run.of_game_file) and (units[name].isna() & units["finished"]).any():
            raise UserError(f"The table lacks the round that {name} is read from. Pass whole games.")
        played = run.compared(units, name, pairs)
        if not asked:
            yield from played
        elif has_means:
            for sides in zip(played, run.compared(units, means, pairs), strict=True):
                yield [_exact(plain, known) or _adjusted(plain, asked) for plain, known in zip(*sides, strict=True)]
        else:
            yield from ([_adjusted(plain, asked) for plain in wordings] for wordings in played)


def _exact(plain: Comparison, means: Comparison) -> Comparison | None:
    """The comparison of the exact `means`, if every game has one and both sides have every order of the words."""
    orders = range(plain.run.word_orders)
    if means.undefined or any(set(side) != set(orders) for side in means.word_orders):
        return None

    def balanced(values: Values, listed: Integers) -> Values:
        """The values, all shifted so that each order of the words weighs the same in their mean."""
        return np.asarray(values - values.mean() + np.mean([values[listed == order].mean() for order in orders]))

    values, baseline = map(balanced, (means.values, means.baseline), means.word_orders)
    return replace(plain, values=values, baseline=baseline, played=plain, exact=True)


def _adjusted(plain: Comparison, stored: Distributions) -> Comparison:
    """The comparison under the adjusted estimator, or else `plain`. The choice never depends on the result."""
    run, keys, games = plain.run, plain.keys, plain.games
    if not plain.paired or run.outcome.name in (FIRST_ROUND, FINAL_POINTS):
        return plain
    cells = (keys, keys | {"condition": keys["baseline"]})
    is_enough = len(games) >= adjusted.LEAST_PAIRS
    seats = list(run.outcome.seats) if keys["seat"] == ALL else [int(keys["seat"])]
    if not (run.of_game_file or needs_general_estimator(run.variations)):
        first, second = (stored.moves(cell, games, run.rounds) for cell in cells)
        if first and second and first.are_certain and second.are_certain:
            values, baseline = (side.means[..., seats].mean(axis=(1, 2)) for side in (first, second))
            return replace(plain, values=values, baseline=baseline, played=plain, exact=True)
        if first and second and is_enough:
            values, baseline = adjusted.adjusted_means((first, second), seats, games)
            return replace(plain, values=values, baseline=baseline, played=plain, floor=adjusted.floor((first, second)))
    elif is_enough and keys["run"] in stored.general:
        ours, theirs = (stored.surprises(cell, games, run.outcome) for cell in cells)
        if ours and theirs:
            chance = adjusted.chance_parts((ours, theirs), plain.differences, seats, run.outcome)
            return replace(plain, values=plain.values - chance[0], baseline=plain.baseline - chance[1], played=plain)
    return plain
