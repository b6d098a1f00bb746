"""How far a run has got."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from pgg_local.play import design
from pgg_local.play.design import Cell
from pgg_local.store.journal import Journal


class Progress(NamedTuple):
    """The games of one cell."""

    done: int
    begun: int
    waiting: int


def by_cell(journal: Journal, cells: Mapping[Cell, int], rounds: int) -> dict[Cell, Progress]:
    planned = [key for key in journal if key.game < cells.get(key.cell, 0)]
    touched = Counter(key.cell for key in planned)
    done = Counter(key.cell for key in planned if journal.length(key) >= rounds)
    return {
        cell: Progress(done[cell], touched[cell] - done[cell], games - touched[cell]) for cell, games in cells.items()
    }


def missing_games(journal: Journal, cells: Mapping[Cell, int], rounds: int) -> int:
    return sum(cell.begun + cell.waiting for cell in by_cell(journal, cells, rounds).values())


def unfinished_shards(journal: Journal, cells: Mapping[Cell, int], rounds: int, shards: int) -> list[int]:
    return [
        shard
        for shard in range(shards)
        if any(journal.length(key) < rounds for key in design.games(cells, shard, shards))
    ]
