"""A run folder, opened for reading."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game
from pgg_local.play.prompts import Prompts
from pgg_local.store import manifest
from pgg_local.store.journal import Journal


class Progress(NamedTuple):
    """How many games of a cell are finished, how many are not, and how many of those have begun."""

    done: int
    missing: int
    begun: int


@dataclass(frozen=True)
class ImportedFolder:
    """Games that were played elsewhere. They have a table, and no config or journal."""

    path: Path
    source: dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    """A played run. Its journal is indexed once, when it is first needed."""

    path: Path
    config: Config
    cells: Mapping[Cell, int]
    fingerprint: str

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        stored = manifest.read_played(path)
        return cls(path, stored.config, stored.cells, stored.fingerprint)

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.path, self.fingerprint)

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.config)

    def game(self, key: GameKey) -> Game:
        """A game as the journal leaves it."""
        return Game.after(self.prompts, key, self.journal.rounds(key))

    def is_planned(self, key: GameKey) -> bool:
        return key.game < self.cells.get(key.cell, 0)

    def is_finished(self, key: GameKey) -> bool:
        return self.prompts.rules.ends_after(self.journal.length(key))

    def unfinished(self, shard: int = 0, shards: int = 1) -> Iterator[GameKey]:
        """The games of a shard that have rounds left to play."""
        return (key for key in design.games(self.cells, shard, shards) if not self.is_finished(key))

    def unfinished_shards(self, shards: int) -> list[int]:
        dealt = enumerate(design.paired_games(self.cells))
        return sorted({number % shards for number, keys in dealt if not all(map(self.is_finished, keys))})

    def progress(self) -> dict[Cell, Progress]:
        counts = Counter((key.cell, self.is_finished(key)) for key in self.journal if self.is_planned(key))
        return {
            cell: Progress(counts[cell, True], games - counts[cell, True], counts[cell, False])
            for cell, games in self.cells.items()
        }


Folder = RunFolder | ImportedFolder


def open_folder(path: Path) -> Folder:
    stored = manifest.read(path)
    if isinstance(stored, manifest.Imported):
        return ImportedFolder(path, stored.source)
    return RunFolder(path, stored.config, stored.cells, stored.fingerprint)


def open_folders(paths: Sequence[Path]) -> list[Folder]:
    """Folders that are to share a table, in which only their names tell them apart."""
    if not paths:
        raise UserError("no run folder was given. Give one or more.")
    name, count = Counter(map(run_name, paths)).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{count} of the run folders are called {name}, which would give duplicate rows. "
            "Give each run once, by a name of its own."
        )
    return [open_folder(path) for path in paths]


def run_name(path: Path) -> str:
    """The `run` column: the folder's name."""
    return os.fsencode(Path(os.path.normpath(path.absolute())).name).decode("utf-8", "replace")
