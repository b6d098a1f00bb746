"""What the seats of an experiment were told of each other, in words."""

from collections.abc import Iterator

from pgg_local.analysis import words
from pgg_local.columns import LABEL_SEPARATOR
from pgg_local.reporting.data import Experiment

_MOST = 4


def quoted(label: str) -> str:
    """A value of the `label` column, in which each other player may have its own."""
    return words.listed(f"“{each}”" for each in dict.fromkeys(label.split(LABEL_SEPARATOR)))


def told_by_seat(one: Experiment, condition: str, model: str) -> Iterator[str]:
    """A sentence on which of a model's seats was told what under a condition, if they were not all told the same."""
    if not one.told_apart:
        return
    rows = one.seats[(one.seats["condition"] == condition) & (one.seats["model"] == model)]
    seats: dict[str, list[str]] = {}
    for seat, labels in rows.groupby("seat")["label"]:
        texts = sorted(set(map(quoted, labels)))
        told = words.listed(texts, "or") if len(texts) <= _MOST else "labels that vary by game"
        seats.setdefault(told, []).append(words.ordinal(str(seat)))
    if len(seats) > 1:
        each = [f"{told} to the {words.listed(own)} seat{'s' if own[1:] else ''}" for told, own in seats.items()]
        yield f"{words.capital(words.when(condition))}, the others were described as {'; as '.join(each)}."
