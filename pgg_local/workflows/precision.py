"""Which games a run to a precision is due to play.

Nothing of this is stored. It follows from the requests and the journal, so every shard and every resume agrees.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from pgg_local.config.schema import Config
from pgg_local.play import design
from pgg_local.play.design import Cell, GameKey
from pgg_local.store import manifest, tables
from pgg_local.store.folder import Folder, RunFolder

F = TypeVar("F", bound=Folder)
#: A pairing and a wording, whose conditions stop together.
Group = tuple[str, str]


def groups_of_shard(cells: Mapping[Cell, int], shard: int, shards: int) -> set[Group]:
    """In a run to a precision each shard takes whole groups, so that none has to wait for another's games."""
    return set(sorted({(cell.pairing, cell.wording) for cell in cells})[shard::shards])


class StoppingRule:
    """The games that are due for some configs, as the journal grows. Each look at the intervals is taken once."""

    def __init__(self, asked: Sequence[Config], groups: set[Group] | None = None) -> None:
        self._asked, self._groups = asked, groups
        self._looked: dict[tuple[int, Group, int], bool] = {}

    def due(self, run: RunFolder) -> dict[Cell, int]:
        """For each cell, the games up to its next look, or up to the look at which it stopped."""
        due: Counter[Cell] = Counter()
        for number, config in enumerate(self._asked):
            groups = groups_of_shard(design.cells(config), 0, 1)
            for group in groups if self._groups is None else groups & self._groups:
                size = self._size(run, number, group) if config.precision else config.games
                due |= {Cell(condition, *group): size for condition in config.conditions}
        for key in filter(run.is_planned, run.journal):  # A game that has begun is played to its end.
            if key.cell in due:
                due[key.cell] = max(due[key.cell], key.game + 1)
        return {cell: due[cell] for cell in {**run.cells, **due} if cell in due}

    def _size(self, run: RunFolder, number: int, group: Group) -> int:
        from pgg_local.analysis.precision import is_precise, looks  # It loads pandas.

        config, frame = self._asked[number], None
        assert config.precision
        for size in looks(config.games):
            keys = [GameKey(condition, *group, game) for condition in config.conditions for game in range(size)]
            if size == config.games or not all(map(run.is_finished, keys)):
                break
            if (number, group, size) not in self._looked:
                if frame is None:
                    own = [key for key in run.journal if key[1:3] == group and key.condition in config.conditions]
                    frame = tables.to_frame(tables.read_games(run, own))
                self._looked[number, group, size] = is_precise(frame[frame["game"] < size], config.precision)
            if self._looked[number, group, size]:
                break
        return size


def with_due_games(folder: F) -> F:
    """The folder with the games that are due in place of its caps, if any of its requests has a precision."""
    if isinstance(folder, RunFolder) and folder.stored:
        asked = manifest.asked_for(folder.stored)
        if any(config.precision for config in asked):
            return folder.with_cells(StoppingRule(asked).due(folder))  # type: ignore[return-value]
    return folder
