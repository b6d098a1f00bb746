"""Is it the self, or any name? The reading that a table of effects supports, in plain words."""

import math
from typing import NamedTuple

import pandas as pd

from pgg_local.analysis.claims import is_shift, is_tested
from pgg_local.analysis.contrasts import BASELINE, ENOUGH_NAMES, NAME
from pgg_local.analysis.effects import beside_a_model
from pgg_local.analysis.games import groups
from pgg_local.analysis.intervals import ALPHA
from pgg_local.analysis.verdicts import Evidence, Reading, bound, check_smallest_effect
from pgg_local.columns import RUN_COLUMNS, lineup
from pgg_local.reporting import words

_TOO_FEW = f"Showing that the self is special takes {ENOUGH_NAMES} real names or more, which +study=names has."


class Verdict(NamedTuple):
    """The reading for one model of a run, with the sentence that supports it."""

    model: str
    reading: Reading
    sentence: str


def verdicts(table: pd.DataFrame, smallest_effect: float | None = None) -> list[Verdict]:
    """A verdict for each model of each run in `table`, which is `effects(frame)`.

    `smallest_effect` is the least difference worth caring about. Without it, that is 1% of the outcome's range.
    """
    check_smallest_effect(smallest_effect)
    models = groups(table[~beside_a_model(table)], [*RUN_COLUMNS, "model"])
    return [Verdict(keys["model"], *_Reader(rows, smallest_effect).verdict()) for keys, rows in models]


class _Reader(Evidence):
    """The evidence on one model, and the sentences that can be said of it."""

    def __init__(self, rows: pd.DataFrame, smallest_effect: float | None) -> None:
        super().__init__(rows, smallest_effect)
        self.terms = words.terms(rows)
        self.least = self.terms.size(self.threshold)
        self.noun = "contribution" if self.terms.is_contribution else "outcome"
        #: How far games of an unseen kind could move the own name's effect. It is 0 where there is no sampling error.
        self.hidden = float(self.name["hidden_bound"].max())

    def verdict(self) -> tuple[Reading, str]:
        if self.name.empty:
            return Reading.CANNOT_TELL, f"No finished games compare {NAME} with {BASELINE}."
        if not is_tested(self.name).any():
            return Reading.CANNOT_TELL, "Each setting repeats one game, which cannot tell an effect from an accident."
        reading, text = self._reading()
        differing = self.among[self.invented_names_differ()]
        if len(differing):
            gaps = self._shifts(differing.assign(diff=differing["others"] - differing["invented"]))
            text += f" Real names and invented ones have different effects (real minus invented: {gaps})."
        return reading, text

    def _reading(self) -> tuple[Reading, str]:
        unsteady, signed = self.unsteady(), self.terms.signed
        by_names = self._by_many_names() if len(self.among) else self._by_few_names()
        if by_names:
            depends = f" The effect depends on the wording {self._cells(unsteady)}." if len(unsteady) else ""
            return by_names[0], by_names[1] + depends + self._scope()
        if len(unsteady):
            ends = unsteady.sort_values("diff").iloc[[0, -1]].to_dict("records")
            sizes = " to ".join(f"{signed(end['diff'])}{self.terms.points} ({end['wording']})" for end in ends)
            text = f"The wordings are shown to disagree {self._cells(unsteady)}, and no common effect of its own name"
            return Reading.DEPENDS_ON_WORDING, f"{text} stands out: it runs from {sizes}."
        limit = bound([self.name, *self.others])
        if self.rules_out(limit):
            which = "its own name and of the other names" if self.others else "its own name"
            text = f"In every setting, the effect of {which} is shown to be under {self.least}."
            return Reading.NO_EFFECT, text + self._scope()
        return Reading.CANNOT_TELL, self._shown_in_part() or self._nothing_shown(limit)

    def _by_many_names(self) -> tuple[Reading, str] | None:
        among, others_move = self.among, self.real_names_shift()
        count, beyond = int(among["names"].min()), among[self.beyond_the_rest()]
        if beyond.empty:
            shared = self.name[self.all_shift([self.name]) & others_move & (among["others"] * among["own"] > 0)]
            return self._any_name(shared, max(among["gap_bound"].max(), self.hidden), f"{count} real names on average")
        gaps = self._shifts(beyond.assign(diff=beyond["own"] - beyond["others"]))
        text = f"Its own name lies further from the rest than any of {count} real names"
        text += f" (its own minus their mean: {gaps})."
        if count < ENOUGH_NAMES:
            return Reading.DIFFERS_FROM_THESE, f"{text} {_TOO_FEW}"
        largest = max(float(rows[["diff", "hidden_bound"]].abs().max().max()) for rows in self.others)
        if self.rules_out(max(among["others_bound"].max(), largest)):
            text += f" Their mean effect is shown to be under {self.least}, and no other name is seen to reach that."
            return Reading.OWN_NAME, text
        if others_move.any() or self.any_shifts(self.others):
            return Reading.OWN_NAME_DIFFERS, f"{text} Other names move the {self.noun} too."
        return Reading.STANDS_OUT, f"{text} An effect of other names is neither shown nor ruled out."

    def _by_few_names(self) -> tuple[Reading, str] | None:
        if not self.controls:
            return None
        told = [words.condition(name).removeprefix("told ") for name in self.controls]
        names = words.listed(told) if len(told) < 4 else f"{len(told)} other names"
        ahead = self.name[self.all_shift([self.name, *self.gaps])]
        if len(ahead):
            text = f"Its own name moves the {self.noun} ({self._shifts(ahead)}), further that way than under {names}."
            if self.rules_out(bound(self.others)):
                text += f" Their effect is shown to be under {self.least}."
            elif self.any_shifts(self.others):
                text += " A name that is not its own moves it too."
            return Reading.DIFFERS_FROM_THESE, f"{text}{self._short_of_holm(ahead)} {_TOO_FEW}"
        behind = self.gaps[0][self.all_shift([*self.others, *(gap.assign(diff=-gap["diff"]) for gap in self.gaps)])]
        if len(behind):
            text = f"The {self.noun} moves under {names}, further that way than under its own name"
            text += f" (its own minus {told[0]}: {self._shifts(behind)})."
            return Reading.DIFFERS_FROM_THESE, f"{text}{self._short_of_holm(behind)} {_TOO_FEW}"
        return self._any_name(self.name[self.all_shift([self.name, *self.others])], bound(self.gaps), names)

    def _any_name(self, shared: pd.DataFrame, gap: float, names: str) -> tuple[Reading, str] | None:
        """The reading where all names shift the `shared` cells, if the own name's `gap` from them is small."""
        if shared.empty or not self.rules_out(gap):
            return None
        rest = f"The same happens under {names}, to within {self.least}.{self._short_of_holm(shared)}"
        text = f"Under its own name the {self.noun} is shifted ({self._shifts(shared)}). {rest}"
        if self.invented_names_differ().any():
            return Reading.ANY_REAL_NAME, text
        # Where collective and selfish players meet, each also follows the other, so those cells say nothing of this.
        apart = shared[[not {"C", "S"} <= set(pairing) for pairing, _ in shared.index]]
        ways = {(words.own_letter(*cell), diff > 0) for cell, diff in zip(apart.index, apart["diff"], strict=True)}
        if self.terms.is_contribution and {way for way in ways if way[0] != "N"} == {("C", False), ("S", True)}:
            start = "Under its own name, collective players give less and selfish ones more"
            return Reading.WEAKENS_DISPOSITION, f"{start} ({self._shifts(apart)}). {rest}"
        return Reading.ANY_NAME, text

    def _shown_in_part(self) -> str | None:
        """Why there is no reading although some effect is shown, if any is."""
        name, moved = self.name, self.name[self.all_shift([self.name])]
        if not self.others and (is_shift(name) & (self.p(name) < ALPHA)).any():
            return "The name has an effect, but any name might. +study=names would tell."
        if self.others and len(moved):
            rest = "but the games show neither that the other names do the same, nor that its own differs from them."
            if self.real_names_shift().any() or self.all_shift(self.others).any():
                rest = "and so do other names. A difference between its own and them is neither shown nor ruled out."
            start = f"Its own name moves the {self.noun} ({self._shifts(moved)})"
            return f"{start}, {rest}{self._short_of_holm(moved)}{self._advice()}"
        if self.others and self.any_shifts(self.others):
            return "Its own name shows no clear effect, though another name does."
        return "The shifts under its own name are within the spread of the wordings." if is_shift(name).any() else None

    def _nothing_shown(self, limit: float) -> str:
        repeated = self.name[~is_tested(self.name)]
        if len(repeated):
            return f"No effect is shown where games vary. One game repeats {self._cells(repeated)}, so has no test."
        if limit >= self.terms.bound:
            names = "" if self.others else ", and other names to compare with: +study=names"
            return f"That takes more {'games' if self.hidden else 'wordings'}{names}."
        text = f"No effect of its own name is shown to reach {self.least}"
        text += " across wordings" if self.name["spread"].notna().any() else ""
        size = self.terms.number(limit) + self.terms.points
        return f"{text}, and one of up to {size} is not ruled out.{self._advice()}"

    def _advice(self) -> str:
        """The games that a claim of no difference takes, if it is their number that stands in its way."""
        if self.rules_out(self.hidden):
            return ""
        games, margin = math.ceil(3 * self.terms.bound / self.threshold), "a larger smallest_effect"
        return f" Showing no difference takes at least {games:,} games for each condition and pairing, or {margin}."

    def _short_of_holm(self, rows: pd.DataFrame) -> str:
        """A sentence on the cells that fail Holm's correction, where the findings would seem to contradict this."""
        weak = rows[rows["p_holm"] >= ALPHA]
        if weak.empty:
            return ""
        family = f"all {int(weak['family_size'].iloc[0]):,} tests"
        return f" This holds as a planned test {self._cells(weak)}, but not after Holm's correction over {family}."

    def _scope(self) -> str:
        spread, row = self.name["spread"].max(), self.rows.iloc[0]
        text = f" Between wordings the effect has a standard deviation of at most {self.terms.number(spread)}."
        if math.isnan(spread):
            text = " This rests on one wording."
        moves_first = row.get("played_rounds", row["rounds"]) == 1 and not self.hidden
        if row["lineup"] != lineup([row["model"]] * row["players"]) and not moves_first:
            text += " The other model's label changed too, so a shift may be a response to its play."
        return text

    def _cells(self, rows: pd.DataFrame) -> str:
        """How many settings `rows` have. Naming them would suggest that the others are shown to differ."""
        count, settings = len(rows.index.unique()), len(self.name)
        if count < settings:
            return f"in {count} of {settings} settings"
        return "in this setting" if count == 1 else "in every setting"

    def _shifts(self, rows: pd.DataFrame) -> str:
        sizes = dict.fromkeys(self.terms.signed(diff) for diff in (rows["diff"].min(), rows["diff"].max()))
        return " to ".join(sizes) + self.terms.points + (f", shown {self._cells(rows)}" if len(self.name) > 1 else "")
