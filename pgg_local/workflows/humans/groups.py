"""From the rows of a table to whole games. Every gap, duplicate and impossible value is named."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pgg_local.errors import UserError
from pgg_local.workflows.humans.sheet import Row, read_sheet

log = logging.getLogger(__name__)
Item = TypeVar("Item")

PLAIN = ("group", "round", "player", "contribution")
DRYAD = ("groupid", "subjectid", "p", "city", "period", "senderscontribution", "otherscontribution", "punishment")
_EXPERIMENTS = {"n-experiment": False, "p-experiment": True}
_DRYAD_PLAYERS, _DRYAD_ROUNDS = 4, 10
_MOST_ROUNDS, _SHOWN = 1000, 20


@dataclass
class Group:
    """One game, with its moves by round, player and target."""

    name: str
    punishes: bool
    city: str | None
    #: What messages call it.
    title: str
    rows: dict[tuple[int, str], list[Row]] = field(default_factory=dict)
    contributions: dict[tuple[int, str], int] = field(default_factory=dict)
    points: dict[tuple[int, str, str], int] = field(default_factory=dict)

    @cached_property
    def players(self) -> list[str]:
        """Its players in order of seat, which is that of their ids."""
        names = {player for _, player in self.rows}
        return sorted(names, key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name))

    @cached_property
    def rounds(self) -> int:
        return max(round for round, _ in self.rows)

    def others(self, player: str) -> list[str]:
        return [other for other in self.players if other != player]

    def where(self, round: int, player: str) -> str:
        return f"player {player} in round {round} of {self.title}"


def read_groups(path: Path, endowment: int, most: int) -> tuple[list[Group], bool]:
    """The games of a file in the order in which they appear, and whether it has the layout of the Dryad file."""
    header, rows = read_sheet(path, (PLAIN, DRYAD))
    is_dryad = set(DRYAD) <= set(header)
    for name in (*DRYAD, "recpun") if is_dryad else (*PLAIN, "target", "punishment", "city"):
        if header.count(name) > 1:
            raise UserError(f"{path} has two columns called {name}. Rename or remove one.")
    if not is_dryad and ("target" in header) != ("punishment" in header):
        raise UserError(f"{path} has only one of the columns target and punishment. Give both, or neither.")
    if not is_dryad and (
        unread := [name for name in header if name not in (*PLAIN, "target", "punishment", "city", "")]
    ):
        log.info("These columns are not read: %s.", ", ".join(unread))
    if not rows:
        raise UserError(f"{path} has a header and no rows. Give a table with a row for each player and round.")
    reader = _Reader(path, endowment, most)
    return reader.dryad(rows) if is_dryad else reader.plain(rows), is_dryad


class _Reader:
    def __init__(self, path: Path, endowment: int, most: int) -> None:
        self._path, self._endowment, self._most = path, endowment, most
        self._groups: dict[str, Group] = {}

    def plain(self, rows: Sequence[Row]) -> list[Group]:
        self._check_each(rows, lambda row: row.name("group"))
        punishing = {row.name("group") for row in rows if _punishes(row)}

        def add(row: Row) -> None:
            name, city = row.name("group"), row.text("city") if row.cells.get("city") else None
            group = Group(name, name in punishing, city, f"group {name}")
            self._add(row, group, row.whole("round", 1, _MOST_ROUNDS), row.name("player"), "contribution")

        self._check_each(rows, add)
        for punishes in (False, True):
            if groups := [group for group in self._groups.values() if group.punishes == punishes]:
                players = _usual(len(group.players) for group in groups)
                self._refuse(_gaps(groups, players, _usual(group.rounds for group in groups)))
        return self._check_turns(self._plain_turn)

    def dryad(self, rows: Sequence[Row]) -> list[Group]:
        def add(row: Row) -> None:
            if (punishes := _EXPERIMENTS.get(row.text("p").lower())) is None:
                raise ValueError(f"row {row.number} has p {row.text('p')!r:.40}, not N-experiment or P-experiment")
            name = row.name("groupid")
            group = Group(name, punishes, row.text("city"), f"group {name} of the {'NP'[punishes]}-experiment")
            self._add(row, group, row.whole("period", 1, _DRYAD_ROUNDS), row.name("subjectid"), "senderscontribution")

        self._check_each(rows, add)
        self._refuse(_gaps(self._groups.values(), _DRYAD_PLAYERS, _DRYAD_ROUNDS))
        self._check_turns(self._dryad_turn)
        return self._check_turns(self._received)

    def _add(self, row: Row, new: Group, round: int, player: str, column: str) -> None:
        group, given = self._groups.setdefault(new.title, new), row.whole(column, 0, self._endowment, "--endowment")
        if group.city != new.city:
            raise ValueError(f"row {row.number} puts {group.title} in {new.city}, and an earlier row in {group.city}")
        rows = group.rows.setdefault((round, player), [])
        if (before := group.contributions.setdefault((round, player), given)) != given:
            raise ValueError(
                f"rows {rows[0].number} and {row.number} give {group.where(round, player)} two contributions, "
                f"{before} and {given}"
            )
        rows.append(row)

    def _plain_turn(self, group: Group, round: int, player: str) -> None:
        seen: dict[str | None, int] = {}
        for row in group.rows[round, player]:
            target = row.name("target") if group.punishes else None
            if seen.setdefault(target, row.number) != row.number:
                twice = group.where(round, player) + (f", with target {target}" if target else "")
                raise ValueError(f"rows {seen[target]} and {row.number} are both for {twice}")
            if target is not None:
                if target not in group.others(player):
                    raise ValueError(f"row {row.number} has target {target}, which is no other player of {group.title}")
                group.points[round, player, target] = row.whole("punishment", 0, self._most, "--most")
        if group.punishes and (missing := [other for other in group.others(player) if other not in seen]):
            raise ValueError(f"{group.where(round, player)} has no row for target {missing[0]}, not even one of 0")

    def _dryad_turn(self, group: Group, round: int, player: str) -> None:
        """The file names no target: a player's rows are for the others in ascending order of their ids."""
        rows, others = group.rows[round, player], group.others(player)
        where = f"{group.where(round, player)} (rows {', '.join(str(row.number) for row in rows[:6])})"
        if len(rows) != len(others):
            raise ValueError(f"{where} has {len(rows)} rows, and needs one for each of the {len(others)} others")
        stated = [row.whole("otherscontribution", 0, self._endowment) for row in rows]
        given = [group.contributions[round, other] for other in others]
        if sorted(stated) != sorted(given):
            raise ValueError(f"{where} has otherscontribution {stated}, where the others gave {given}")
        if group.punishes and stated != given:
            raise ValueError(f"{where} has its rows out of the downloaded order, which is all that tells the targets")
        for row, other in zip(rows, others, strict=True):
            if group.punishes:
                group.points[round, player, other] = row.whole("punishment", 0, self._most)
            elif row.has("punishment") and row.whole("punishment", 0, self._most):
                raise ValueError(f"row {row.number} has punishment in the N-experiment, which had none")

    def _received(self, group: Group, round: int, player: str) -> None:
        for row in group.rows[round, player]:
            if group.punishes and "recpun" in row.cells:
                sent = sum(group.points[round, other, player] for other in group.others(player))
                if (stated := row.whole("recpun", 0, self._most * _DRYAD_PLAYERS)) != sent:
                    where = group.where(round, player)
                    raise ValueError(f"row {row.number} has recpun {stated}, but the others put {sent} on {where}")

    def _check_turns(self, check: Callable[[Group, int, str], None]) -> list[Group]:
        groups = list(self._groups.values())
        self._check_each([(group, *turn) for group in groups for turn in group.rows], lambda turn: check(*turn))
        return groups

    def _check_each(self, items: Iterable[Item], check: Callable[[Item], object]) -> None:
        problems = []
        for item in items:
            try:
                check(item)
            except ValueError as error:
                problems.append(str(error))
        self._refuse(problems)

    def _refuse(self, problems: Iterable[str]) -> None:
        if found := list(problems):
            for problem in found[1:_SHOWN]:
                log.warning("Also: %s.", problem)
            more = f", and {len(found) - 1:,} more" if found[1:] else ""
            raise UserError(f"{self._path}: {found[0]}{more}. Correct the file, or take that group out whole.")


def _punishes(row: Row) -> bool:
    """Whether a row is of a game with punishment. In other games the column may be empty or hold 0."""
    return row.has("target") or (row.has("punishment") and bool(row.cells["punishment"].strip("0.,")))


def _usual(values: Iterable[int]) -> int:
    """The commonest value, and the largest of several."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _gaps(groups: Iterable[Group], players: int, rounds: int) -> Iterator[str]:
    for group in groups:
        size = f"{group.title} has {len(group.players)} player{'s' * (len(group.players) > 1)}"
        if len(group.players) != players:
            yield f"{size} ({', '.join(group.players[:12])}), where the other groups have {players}"
        elif not 2 <= players <= 32:
            yield f"{size}, and a game needs from 2 to 32"
        elif group.rounds > rounds:
            yield f"{group.title} goes on to round {group.rounds}, where the other groups end at {rounds}"
        else:
            turns = itertools.product(range(1, rounds + 1), group.players)
            yield from (f"there is no row for {group.where(*turn)}" for turn in turns if turn not in group.rows)
