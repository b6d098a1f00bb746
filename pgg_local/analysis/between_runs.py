"""One run against another: each cell's mean outcome, and each effect."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from pgg_local.analysis import intervals
from pgg_local.analysis.contrasts import Comparison, Contrasts, comparisons, described
from pgg_local.analysis.distributions import PLAIN, Distributions
from pgg_local.analysis.effects import MEANS, unit_effects, with_holm
from pgg_local.analysis.games import per_seat, roles, told_apart
from pgg_local.analysis.outcomes import default_outcome, variations_of
from pgg_local.analysis.trends import EFFECT, weighted_sum
from pgg_local.columns import RUN_COLUMNS
from pgg_local.config.game import PUBLIC_GOODS
from pgg_local.errors import UserError

_WHO = ["run", "baseline_run", "study", "wording", "pairing", "seat", "model", "baseline_model", "condition"]
_TEST = ["p_holm", "family_size", "paired", "scripted"]
CELL_COLUMNS = [*_WHO, *MEANS, *_TEST, "estimator", "diff_plain", "exact"]
EFFECT_COLUMNS = [*_WHO, "baseline", "effect", "effect_baseline", *intervals.ESTIMATE, *_TEST, "exact"]


class RunPair:
    """The finished games of one experiment, and those of its baseline."""

    def __init__(self, run: pd.DataFrame, baseline: pd.DataFrame, estimator: str | None) -> None:
        check_comparable(run.iloc[0], baseline.iloc[0], "--baseline")
        sides = run, baseline
        first, second = self._keys = [{key: side[key].iloc[0] for key in RUN_COLUMNS} for side in sides]
        # A draw depends on the seed and the decision, and on nothing that tells two runs apart.
        self._paired = first["decoding"] == second["decoding"] == "exact" and bool(first["seed"] == second["seed"])
        # With None, each run's column says which form of the adjusted estimator it has.
        are_adjusted = all(Distributions(side).is_asked(side["run"].iloc[0]) for side in sides)
        self._estimator = estimator or (None if are_adjusted else PLAIN)
        # Seats are averaged only where they are alike in both runs, so a seat's model is numbered by its two models.
        ours, theirs = (side.drop_duplicates("seat").sort_values("seat")[: first["players"]] for side in sides)
        self._models = list(zip(ours["model"], theirs["model"], strict=True))
        numbers = np.array([str(self._models.index(pair)) for pair in self._models])
        scripted = ours["scripted"].to_numpy(dtype=bool) & theirs["scripted"].to_numpy(dtype=bool)
        self._sides = [side.assign(model=numbers[roles(side)], scripted=scripted[roles(side)]) for side in sides]

    def cells(self) -> pd.DataFrame:
        """The difference in the default outcome in each cell that both hold.

        This is `effects` with the roles changed: the two runs are the conditions, and each condition is a run.
        """
        shared = self._keys[0] | {"decoding": "exact" if self._paired else "sample"}
        shared["temperature"] = max(keys["temperature"] for keys in self._keys)
        parts = [
            side.assign(**shared).assign(run=side["condition"].astype("str"), condition=role)
            for side, role in zip(self._sides, ("run", "baseline"), strict=True)
        ]
        # Where only one run is of a game file, its rows come first and describe the outcome of both.
        both = pd.concat(sorted(parts, key=lambda part: "outcomes" not in part), ignore_index=True)
        if "outcomes" in both:
            both["outcomes"] = both["outcomes"].iloc[0]
        contrasts = {condition: [("run", "baseline")] for condition in both["run"].unique()}
        table = unit_effects(per_seat(both), None, contrasts, Distributions(both, self._estimator))
        lowest = min(keys["temperature"] for keys in self._keys)  # One run at 0 is enough to make a game uncertain.
        return self._named(table.assign(condition=table["run"], temperature=lowest))

    def effects(self, contrasts: Contrasts | None) -> pd.DataFrame:
        """The difference between the two runs' effects, for each contrast, pairing, seat and wording of both."""
        shared = set.intersection(*(set(side["condition"].unique()) for side in self._sides))
        sides = [side[side["condition"].isin(shared)] for side in self._sides]
        if any(told_apart(per_seat(side)).any() for side in sides):  # Seats then stay apart in both runs.
            sides = [side.assign(model=roles(side).astype("str")) for side in sides]
        by_cell: dict[tuple[str, ...], list[Comparison]] = {}
        for side in sides:
            chosen = {side["run"].iloc[0]: contrasts} if contrasts else {}
            for comparison in chain(*comparisons(per_seat(side), None, chosen, Distributions(side, self._estimator))):
                cell = tuple(comparison.keys[key] for key in ("wording", "pairing", "seat", "condition", "baseline"))
                by_cell.setdefault(cell, []).append(comparison)
        rows = [self._row(*pair) for pair in by_cell.values() if len(pair) == 2]
        return self._named(pd.DataFrame(rows, columns=[*EFFECT_COLUMNS, "temperature", "played_rounds", "bound"]))

    def _row(self, run: Comparison, baseline: Comparison) -> dict[str, Any]:
        ours, theirs = run.estimate(), baseline.estimate()
        gap = intervals.difference(ours, theirs)
        if self._paired and gap.has_p and not (run.exact or baseline.exact):
            gap = weighted_sum([run, baseline], np.array([1.0, -1.0]), EFFECT)
        row = described([run, baseline]) | gap.columns()
        return row | {"effect": ours.diff, "effect_baseline": theirs.diff, "paired": self._paired}

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table` with the names of the runs and their models, and with Holm's correction over its rows."""
        models = [self._models[int(number)] for number in table["model"]]
        names = {"model": [pair[0] for pair in models], "baseline_model": [pair[1] for pair in models]}
        runs = {"run": self._keys[0]["run"], "baseline_run": self._keys[1]["run"], "study": self._keys[0]["study"]}
        return with_holm(table.assign(**names, **runs))


def check_comparable(run: pd.Series, baseline: pd.Series, flag: str, varied: str = "") -> None:
    """Refuse two runs, each given by one decision, unless they measure one thing in one game.

    They may differ in the key `varied`, and in what follows from it.
    """

    def rules(row: pd.Series) -> dict[str, Any]:
        rules = {"game": row.get("game_name", PUBLIC_GOODS)}
        rules |= {f"game.{name}": row[name] for name in ("players", "rounds", "endowment")}
        # A mean over other rounds would differ even if the play did not.
        rules |= {f"game.{name}": variations_of(row).get(name, "none") for name in ("end_chance", "stop_after")}
        outcome = default_outcome(row)
        if varied.startswith("game."):
            return rules | {varied: None, "outcome": outcome.name}
        scale = f"from {outcome.low:g} to {outcome.high:g} in seats {list(outcome.seats)}"
        return rules | {"outcome": f"the {outcome.over_rounds} of {outcome.name} {scale}"}

    ours, theirs = rules(run), rules(baseline)
    for key in ours:
        if pd.notna([ours[key], theirs[key]]).all() and ours[key] != theirs[key]:
            difference = f"{run['run']} has {key}={ours[key]} and {baseline['run']} has {theirs[key]}"
            raise UserError(f"{difference}, so they cannot be compared. Leave out {flag}.")
