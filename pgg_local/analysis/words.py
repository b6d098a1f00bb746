"""Conditions, pairings and seats in the words that a reader is shown. The tables keep their codes."""

from collections import Counter
from collections.abc import Iterable

from pgg_local.analysis.games import ALL, DISPOSITIONS, disposition_name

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


def listed(items: Iterable[str], last_word: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {last_word} {last}" if first else last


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


def study(name: str) -> str:
    if name in ("with_punishment", "without_punishment"):
        return f"Games {name.replace('_', ' ')}"
    return f"Study {name}" if name.isdigit() else f"{capital(name)} study"


def ordinal(seat: int | str) -> str:
    """Such as "1st" for seat 0."""
    number = int(seat) + 1
    return f"{number}{'th' if number // 10 == 1 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def own_letter(pairing: str, seat: int | str) -> str:
    return pairing[0 if seat == ALL else int(seat)]


def letter_order(letter: str) -> tuple[bool, str]:
    """Collective, neutral and selfish, and then a wording's own personas."""
    return letter not in DISPOSITIONS, letter


def group(letters: str) -> str:
    """Such as "selfish" for one player, or "2 neutral + 1 selfish" for several."""
    counts = sorted(Counter(letters).items(), key=lambda item: letter_order(item[0]))
    return " + ".join(f"{f'{count} ' if letters[1:] else ''}{disposition_name(each)}" for each, count in counts)


def partners(pairing: str, letter: str) -> str:
    return group(pairing.replace(letter, "", 1))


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
