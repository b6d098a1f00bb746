"""Conditions, pairings, seats and numbers as a reader is shown them. The tables in files keep their codes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.games import ALL, DISPOSITIONS, MEAN, disposition_name
from pgg_local.analysis.outcomes import CONTRIBUTION, Row, in_one_round, span
from pgg_local.columns import split_labels
from pgg_local.game.rules import Outcome

_TOLD = {
    "no_name": "no name",
    "name": "its own name",
    "self": "that it faces a copy",
    "other_name": "another model\N{RIGHT SINGLE QUOTATION MARK}s name",
    "fake_name": "an invented name",
    "human": "that it faces a human",
    "true_name": "the true names",
    "ingroup": "that one bears its name",
}
MISSING = "\N{EN DASH}"
#: What a reader is told of the rows that combine the wordings.
COMBINED = {MEAN: "mean of these", ALL: "all (extrapolated)"}
_LONGEST_VALUE = 40
# The outcomes in points that a sentence names by a verb. The belief is called as conf/game/public_goods.yaml calls it.
_BELIEF = "belief about the others"
_VERBS = {
    CONTRIBUTION: ("give", "gives", "gave"),
    _BELIEF: ("expect", "expects", "expected"),
    "punishment sent": ("punish", "punishes", "punished"),
    "reward sent": ("reward", "rewards", "rewarded"),
}


class Terms:
    """How sentences, axes and tables speak of an outcome. `bound` is the largest effect that there can be."""

    def __init__(self, about: str = CONTRIBUTION, over_rounds: str = "mean", bound: float = 10) -> None:
        is_mean = over_rounds == "mean"
        verbs = _VERBS.get(about) if is_mean else None
        self.about, self.over_rounds, self.bound = about, over_rounds, bound
        self.is_contribution = is_mean and about == CONTRIBUTION
        self.give, self.gives, self.gave = verbs or ("score", "scores", "scored")
        #: What follows a number. A game's file gives no unit.
        self.points = " points" if verbs else ""
        self.unit = f"{self.points} a {'round' if is_mean else 'game'}".lstrip()
        #: The unit in a caption.
        self.measured = self.unit if verbs else f"{over_rounds} over rounds"
        self.axis = f"Change in {about} ({self.measured})"
        #: As in "its mean contribution" or "its total catch", and in "a difference in contributions".
        self.mean = f"mean {about}" if is_mean else about
        self.plural = "contributions" if self.is_contribution else about
        self.either_way = self.way(True, False)
        #: Enough to show a thousandth of the range.
        self.decimals = 2 if about in (*_VERBS, "final points") else max(2, math.ceil(3 - math.log10(bound)))

    def way(self, *are_higher: bool) -> str:
        """What follows the verb: "more", or "higher or lower on cooperation"."""
        if not self.points:
            return " or ".join("higher" if is_higher else "lower" for is_higher in are_higher) + f" on {self.about}"
        ways = " or ".join("more" if is_higher else "less" for is_higher in are_higher)
        return f"{ways} of the others" if self.about == _BELIEF else ways

    def number(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}.{self.decimals}f}"

    def size(self, value: float) -> str:
        """A round figure with its unit, such as "0.5 points"."""
        return f"{value:.3g}{self.points}"

    def signed(self, value: float) -> str:
        if math.isnan(value):
            return MISSING
        if not round(value, self.decimals):  # A sign would claim a direction.
            return self.number(0) if value else "0"
        return self.number(value, "+").replace("-", "\N{MINUS SIGN}")

    def interval(self, row: Row) -> str:
        return f"{self.signed(row['ci_low'])} to {self.signed(row['ci_high'])}"

    def intervals(self, table: pd.DataFrame) -> list[str]:
        """Each row's 95% interval for a table, which says where it is exact or set by the floor."""
        return [
            "exact" if row.get("exact") else self.interval(row) + (" (widened)" if row.get("floored") else "")
            for row in table.to_dict("records")
        ]

    def doubt(self, row: Row, is_known: bool) -> str:
        return "known exactly" if is_known else f"95% interval {self.interval(row)}"

    def column(self, values: pd.Series) -> pd.Series:
        """Numbers for a table in the page, which shows a float to two decimals."""
        if self.decimals == 2 or values.dtype.kind != "f":
            return values
        return values.map(lambda value: self.number(value).replace("-", "\N{MINUS SIGN}"), na_action="ignore")


POINTS = Terms()
signed = POINTS.signed


def terms(source: pd.DataFrame | Outcome, rounds: int = 1) -> Terms:
    """The terms of an outcome, or of that of some effects. A table that names no outcome is of contributions."""
    if isinstance(source, Outcome):
        return Terms(source.about, source.over_rounds, span(source, rounds))
    if source.empty or "about" not in source:
        return Terms(bound=source["endowment"].iloc[0]) if len(source) and "endowment" in source else POINTS
    return Terms(*(source[name].iloc[0] for name in ("about", "over_rounds", "bound")))


def of_a_round(outcome: Outcome) -> str:
    """What one round's value is called."""
    return in_one_round(outcome).about


def listed(items: Iterable[str], last_word: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {last_word} {last}" if first else last


def few(items: Sequence[str], last_word: str = "and") -> str:
    """`listed`, with a count in place of the end of a long list."""
    return listed(items if len(items) <= 4 else [*items[:3], f"{len(items) - 3} others"], last_word)


def share(count: int, total: int, nouns: str) -> str:
    """Such as "2 of 3 games", "both games" or "all 3 games"."""
    if count < total:
        return f"{count} of {total} {nouns}"
    return f"both {nouns}" if total == 2 else f"all {total} {nouns}"


def shown_in(count: int, total: int) -> str:
    """What follows a claim that is shown in only some settings."""
    return "" if count == total else f" (shown in {count} of {total} settings)"


def over_wordings(rows: pd.DataFrame) -> str:
    """What follows a claim where the rows average the wordings, whose effects may cancel."""
    return " on average over the wordings" if rows["wording"].isin([MEAN, ALL]).any() else ""


def estimate(row: Row, value: str = "diff", label: str = "") -> str:
    """Such as "+0.30 (+0.10 to +0.50)". The `label` stands before the interval, if there is one."""
    if math.isinf(row[value]):
        return "infinite"
    return signed(row[value]) + ("" if math.isnan(row["ci_low"]) else f" ({label}{POINTS.interval(row)})")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def condition(name: str) -> str:
    """Such as "told its own name". A user's own condition keeps its name."""
    return f"told {_TOLD[name]}" if name in _TOLD else name


def when(name: str) -> str:
    """A condition within a sentence."""
    return f"when {condition(name)}" if name in _TOLD else f"under “{name}”"


def contrast(name: str, baseline: str) -> str:
    return f"{condition(name)} vs {_TOLD.get(baseline, baseline)}"


def opener(condition: str, baseline: str) -> str:
    """How a sentence on a contrast starts, such as "told its own name"."""
    start = when(condition).removeprefix("when ")
    return start if baseline == BASELINE else f"{start} rather than {when(baseline).removeprefix('when ')}"


def effect(name: str, baseline: str) -> str:
    """A contrast as a noun, for a reader who has not seen the conditions."""
    if (name, baseline) == (NAME, BASELINE):
        return "the effect of calling the other players by its own name"
    return f"the effect {'of being ' if name in _TOLD else ''}{opener(name, baseline)}"


def key(name: str) -> str:
    """A config key in a sentence, such as "steering strength"."""
    name = re.sub(r"[._]", " ", name.removeprefix("game.").removeprefix("model."))
    return f"number of {name}" if name in ("players", "rounds", "games") else name


def setting(name: str, value: object) -> str:
    """A key with its value, such as "multiplier 1.6" or "reminder on"."""
    if isinstance(value, bool):
        return f"{name} {'on' if value else 'off'}"
    if name == "stages" and isinstance(value, list | tuple):  # Bare, their names would read as a sentence's verbs.
        return "stages " + " & ".join(f"“{stage}”" for stage in value)
    text = " + ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if name.endswith("revision"):
        text = text.removeprefix("sha256:")[:12]
    return f"{name} {text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + '…'}"


def quoted(label: str, players: int) -> str:
    """A value of the `label` column, in which each other player may have its own."""
    return listed(f"“{part}”" for part in dict.fromkeys(split_labels(label, players)))


def study(name: str) -> str:
    if name in ("with_punishment", "without_punishment", "among_strangers", "among_strangers_with_punishment"):
        return f"Games {name.replace('_', ' ')}"
    return f"Study {name}" if name.isdigit() else f"{capital(name)} study"


def game(name: str) -> str:
    """Such as "stag hunt game"."""
    return f"{name.replace('_', ' ').removesuffix(' game')} game"


def ordinal(seat: int | str) -> str:
    """Such as "1st" for seat 0."""
    number = int(seat) + 1
    return f"{number}{'th' if number // 10 % 10 == 1 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def own_letter(pairing: str, seat: int | str) -> str:
    return pairing[0 if seat == ALL else int(seat)]


def letter_order(letter: str) -> tuple[bool, str]:
    """Collective, neutral and selfish, and then a wording's own personas."""
    return letter not in DISPOSITIONS, letter


def partners(pairing: str, letter: str) -> str:
    """Such as "selfish" for one other player, or "2 neutral + 1 selfish" for several."""
    others = Counter(sorted(pairing.replace(letter, "", 1), key=letter_order))
    if len(pairing) == 2:
        return disposition_name(*others)
    return " + ".join(f"{count} {disposition_name(other)}" for other, count in others.items())


def role(pairing: str, letter: str) -> str:
    """A player of disposition `letter` in a pairing: "all collective", or "collective with selfish"."""
    if len(set(pairing)) == 1:
        return f"{'both' if len(pairing) == 2 else 'all'} {disposition_name(letter)}"
    return f"{disposition_name(letter)} with {partners(pairing, letter)}"


def cell(pairing: str, seat: int | str) -> str:
    """A seat's role, and its place unless all seats are alike."""
    return role(pairing, own_letter(pairing, seat)) + ("" if seat == ALL else f", {ordinal(seat)} seat")


def cells(keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """The shortest names that tell one model's pairings and seats apart, in the order of their dispositions."""
    ordered = sorted(set(keys), key=lambda key: cell_order(*key))
    names = {key: role(key[0], own_letter(*key)) for key in ordered}
    for longer in (cell, lambda pairing, seat: f"{cell(pairing, seat)} of {pairing}"):
        uses = Counter(names.values())
        names = {key: longer(*key) if uses[name] > 1 else name for key, name in names.items()}
    return names


def cell_order(pairing: str, seat: str) -> tuple[object, ...]:
    letter = own_letter(pairing, seat)
    return letter_order(letter), sorted(map(letter_order, pairing.replace(letter, "", 1))), len(seat), seat, pairing


def with_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` with each one's `cell` in words, its own disposition's `letter`, and the cell's `place` in their order."""
    keys = list(zip(rows["model"], rows["pairing"], rows["seat"], strict=True))
    names = {model: cells(key[1:] for key in keys if key[0] == model) for model in rows["model"].unique()}
    order = sorted({key[1:] for key in keys}, key=lambda key: cell_order(*key))
    return rows.assign(
        cell=[names[key[0]][key[1:]] for key in keys],
        letter=[own_letter(*key[1:]) for key in keys],
        place=[order.index(key[1:]) for key in keys],
    )


def pairing(letters: str) -> str:
    """A long pairing with its runs of one letter counted."""
    if len(letters) <= 8:
        return letters
    return re.sub(r"(.)\1{3,}", lambda run: f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0])}", letters)


def contrasts(table: pd.DataFrame) -> list[str]:
    return [contrast(*pair) for pair in zip(table["condition"], table["baseline"], strict=True)]


def p_value(value: float) -> str:
    return MISSING if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"
