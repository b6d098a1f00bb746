"""Cells, games and shards."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pgg_local.config.schema import Config


class Cell(NamedTuple):
    condition: str
    pairing: str
    wording: str


class GameKey(NamedTuple):
    condition: str
    pairing: str
    wording: str
    game: int

    @property
    def cell(self) -> Cell:
        return Cell(self.condition, self.pairing, self.wording)

    def __str__(self) -> str:
        return f"game {self.game} of {self.condition}/{self.pairing}/{self.wording}"


def cells(config: Config) -> dict[Cell, int]:
    """The number of games in each cell."""
    product = itertools.product(config.conditions, config.pairings, config.wordings)
    return {Cell(*cell): config.games for cell in product}


def games(planned: Mapping[Cell, int], shard: int = 0, shards: int = 1) -> Iterator[GameKey]:
    """The games of one shard. Those that share their luck are dealt out together, and stay next to each other.

    Low game numbers come first, so that a run which is cut short is still balanced.
    """
    ordered = sorted(planned, key=lambda cell: (cell.wording, cell.pairing, cell.condition))
    groups = [list(group) for _, group in itertools.groupby(ordered, key=lambda cell: (cell.wording, cell.pairing))]
    pairs = (
        [GameKey(*cell, game) for cell in group if game < planned[cell]]
        for game in range(max(planned.values()))
        for group in groups
    )
    return itertools.chain.from_iterable(itertools.islice(filter(None, pairs), shard, None, shards))
