"""A run folder, opened for reading."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config.schema import ANALYSIS_KEYS, Config
from pgg_local.errors import UserError
from pgg_local.game.stages import Contribute
from pgg_local.play import design
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game, Round, game_length
from pgg_local.play.prompts import Prompts
from pgg_local.store import headers, manifest
from pgg_local.store.journal import Journal

log = logging.getLogger(__name__)

#: The `kind` in the source of games that people played.
HUMANS = "humans"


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

    @property
    def of_humans(self) -> bool:
        """Whether people played them. Otherwise they are the paper's logs."""
        return self.source.get("kind") == HUMANS


@dataclass(frozen=True)
class RunFolder:
    """A played run. Its journal is indexed once, when it is first needed."""

    path: Path
    config: Config
    cells: Mapping[Cell, int]
    fingerprint: str
    stored: manifest.Manifest | None = None

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        return cls.of(path, manifest.read_played(path))

    @classmethod
    def of(cls, path: Path, stored: manifest.Manifest) -> "RunFolder":
        for message in stored.damage:
            log.warning("%s", message)
        return cls(path, stored.config, stored.cells, stored.fingerprint, stored)

    def with_cells(self, cells: Mapping[Cell, int]) -> "RunFolder":
        """The same run and the same index of its journal, with other numbers of games to hold."""
        other = replace(self, cells=cells)
        vars(other).update(journal=self.journal, prompts=self.prompts)
        return other

    @cached_property
    def journal(self) -> Journal:
        """The journal, which every reader gets from here. One that holds another experiment's games is refused."""
        journal = Journal(self.path, self.fingerprint)
        headers.check(self.path, self.config)
        for name, key, round in journal.spot_checks():
            if self._sent_other_text(key, journal.rounds(key)[:round]):
                raise headers.mixed(self.path, name, f"{key} was sent other text than run.json gives")
        return journal

    def _sent_other_text(self, key: GameKey, rounds: Sequence[Round]) -> bool:
        """Whether the prompts of the last of `rounds` are not those that the config gives, where that can be told."""
        with suppress(LookupError, TypeError, ValueError):  # Faults of other kinds, which `replay` names.
            turns = Game.at(self.prompts, key, rounds).turns()
            return [turn.digest for turn in turns] != [decision.prompt for decision in rounds[-1][Contribute.name]]
        return False

    def source(self) -> dict[str, Any]:
        """All that the tables and the report are built from. They record it, so that a stale one is noticed."""
        decisions = sum(map(self.journal.length, self.journal)) * self.config.game.players
        sizes = {"journal": self.journal.digest(), "decisions": decisions}
        return sizes | self.config.model_dump(mode="json", include=set(ANALYSIS_KEYS))

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.config)

    def game(self, key: GameKey) -> Game:
        """A game as the journal leaves it."""
        return Game.after(self.prompts, key, self.journal.rounds(key))

    def is_planned(self, key: GameKey) -> bool:
        return key.game < self.cells.get(key.cell, 0)

    def length(self, key: GameKey) -> int:
        """The number of rounds that a game has once it is finished."""
        return game_length(self.config, key)

    def is_finished(self, key: GameKey) -> bool:
        return self.journal.length(key) >= self.length(key)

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
    return ImportedFolder(path, stored.source) if isinstance(stored, manifest.Imported) else RunFolder.of(path, stored)


def open_human_games(path: Path) -> ImportedFolder | None:
    """The folder, if it holds games that people played."""
    stored = manifest.read(path)
    folder = ImportedFolder(path, stored.source) if isinstance(stored, manifest.Imported) else None
    return folder if folder and folder.of_humans else None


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
