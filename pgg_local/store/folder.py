"""A run folder, opened for reading. It gives the same tables whether its games were played in it or imported."""

import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.caveats import Caveat
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.schema import ANALYSIS_KEYS, Config
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Game, Round, game_length
from pgg_local.play.prompts import Prompts
from pgg_local.store import files, manifest, tables
from pgg_local.store.journal import Journal, check_headers, mixed_error
from pgg_local.store.log import Results

log = logging.getLogger(__name__)

#: The `kind` in the source of games that people played.
HUMANS = "humans"
# What the columns that format 1 lacks hold for the paper's games, where they are not empty.
_OF_THE_PAPER = {"finished": True, "scripted": False, "length": 20, "forced_close": False, "estimator": "plain"}


class Progress(NamedTuple):
    """How many games of a cell are finished, how many are not, and how many of those have begun."""

    done: int
    missing: int
    begun: int


@dataclass(frozen=True)
class _Folder(ABC):
    """What callers may ask of any folder."""

    path: Path

    @property
    def name(self) -> str:
        return run_name(self.path)

    @property
    def of_humans(self) -> bool:
        """Whether people played its games."""
        return False

    @property
    def contrasts(self) -> Sequence[tuple[str, str]]:
        """The pairs of conditions that the run chose to compare, if it chose any."""
        return ()

    @property
    def smallest_effect(self) -> float | None:
        return None

    @property
    def action_schema(self) -> pa.Schema:
        return tables.ACTIONS

    def built_from(self) -> dict[str, Any]:
        """What its tables and report record, so that a stale one is noticed. An import never changes, and has none."""
        return {}

    @abstractmethod
    def decision_batches(self) -> Iterator[pa.Table]:
        """The table of decisions, a part at a time."""

    @abstractmethod
    def action_batches(self) -> Iterator[pa.Table]:
        """The table of all answers besides a plain contribution. There is at least one part, which may be empty."""

    def decisions(self) -> pa.Table:
        return pa.concat_tables(self.decision_batches())

    def actions(self) -> pa.Table:
        return pa.concat_tables(self.action_batches())

    def later_caveats(self) -> list[Caveat]:
        """The caveats of the models that `probe` and `judge` have asked."""
        logs = [self.path / "probes" / "caveats", *sorted(self.path.glob("judgements/*/caveats"))]
        return [Caveat(**caveat) for path in logs for caveat in Results(path).answers.values()]


@dataclass(frozen=True)
class ImportedFolder(_Folder):
    """Games that people played, or the paper's logs. They have tables, and no config or journal."""

    source: dict[str, Any]

    @property
    def of_humans(self) -> bool:
        return self.source.get("kind") == HUMANS

    @property
    def has_actions(self) -> bool:
        return any("punish" in study["game"]["stages"] for study in self.source.get("studies", {}).values())

    @property
    def decision_schema(self) -> pa.Schema:
        has_strangers = any("populations" in study for study in self.source.get("studies", {}).values())
        return tables.DECISIONS_AMONG_STRANGERS if has_strangers else tables.DECISIONS

    def decision_batches(self) -> Iterator[pa.Table]:
        return self._read(tables.IMPORTED_DECISIONS, self.decision_schema)

    def action_batches(self) -> Iterator[pa.Table]:
        if self.has_actions:
            yield from self._read(tables.IMPORTED_ACTIONS, tables.ACTIONS)
        yield tables.ACTIONS.empty_table()

    def _read(self, name: str, schema: pa.Schema) -> Iterator[pa.Table]:
        """A table that the import wrote, under the name that its folder has now."""
        shared = {} if self.of_humans else {column: _OF_THE_PAPER.get(column) for column in tables.NEW_IN_FORMAT_2}
        shared["run"] = self.name
        try:
            with tables.open_native(self.path / name) as file:
                for batch in pq.ParquetFile(file).iter_batches():
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    columns |= {column: pa.repeat(value, len(batch)) for column, value in shared.items()}
                    yield pa.table(columns, schema=schema)
        except PermissionError:
            raise
        except (OSError, KeyError, ValueError):
            command = "import-humans" if self.of_humans else "import-paper"
            raise UserError(f"{self.path / name} is missing or damaged. Run {command} again.") from None

    def write(self, parquet: Mapping[str, pa.Table], text: Mapping[str, str]) -> None:
        """Write the record of the source and these files, unless the folder holds other games."""
        held = manifest.read_import(self.path) if manifest.exists(self.path) else self.source
        if not held or held.get("sha256") != self.source["sha256"]:
            raise UserError(f"{self.path} already holds other games. Choose another --out.")
        format = 2 if self.decision_schema is tables.DECISIONS else 3
        record = {"format": format, "kind": "imported", "created": manifest.now(), "source": self.source}
        try:
            # run.json goes first, so that the same command mends a folder that is half written.
            for name, content in {manifest.NAME: files.json_text(record), **text}.items():
                files.write_text(self.path / name, content)
            for name, table in parquet.items():
                tables.write_table(self.path / name, table.schema, [table])
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from error


@dataclass(frozen=True)
class RunFolder(_Folder):
    """A played run. Its journal is indexed once, when it is first needed."""

    config: Config
    cells: Mapping[Cell, int]
    fingerprint: str
    stored: manifest.Manifest | None = None

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        stored = manifest.read_played(path)
        for message in stored.damage:
            log.warning("%s", message)
        return cls(path, stored.config, stored.cells, stored.fingerprint, stored)

    def with_cells(self, cells: Mapping[Cell, int]) -> "RunFolder":
        """The same run and the same index of its journal, with other numbers of games to hold."""
        other = replace(self, cells=cells)
        vars(other).update(journal=self.journal, prompts=self.prompts)
        return other

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.config)

    @cached_property
    def journal(self) -> Journal:
        """The journal, which every reader gets from here. One that holds another experiment's games is refused."""
        journal = Journal(self.path, self.fingerprint)
        for name, key, round in journal.spot_checks(check_headers(self.path, self.config)):
            if self._sent_other_text(key, journal.rounds(key)[:round]):
                raise mixed_error(self.path, name, f"{key} was sent other text than run.json gives")
        return journal

    def refuse_changed_prompts(self) -> None:
        """Refuse to add to games that were sent other prompts than they would be now. One of each cell is checked."""
        for key in {key.cell: key for key in sorted(self.journal)}.values():
            if self._sent_other_text(key, self.journal.rounds(key)):
                cause = f"{key} of {self.path} was sent other text than this version of pgg_local would send"
                raise UserError(f"{cause}. Finish the run with the version that began it, or choose a new out=.")

    def _sent_other_text(self, key: GameKey, rounds: Sequence[Round]) -> bool:
        """Whether the prompts of the last of `rounds` are not those that the config gives, where that can be told."""
        with suppress(LookupError, TypeError, ValueError):  # Faults of other kinds, which `replay` names.
            game = Game.after(self.prompts, key, rounds[:-1])
            for decisions in game.replay(rounds[-1:]):
                if any(turn.digest != decisions[turn.seat].prompt for turn in game.turns()):
                    return True
        return False

    @property
    def contrasts(self) -> Sequence[tuple[str, str]]:
        return self.config.contrasts or ()

    @property
    def smallest_effect(self) -> float | None:
        return self.config.smallest_effect

    def built_from(self) -> dict[str, Any]:
        decisions = sum(map(self.journal.length, self.journal)) * self.config.game.seat_count
        sizes = {"journal": self.journal.digest(), "decisions": decisions}
        return sizes | self.config.model_dump(mode="json", include=set(ANALYSIS_KEYS))

    def game(self, key: GameKey) -> Game:
        """A game as the journal leaves it."""
        return Game.after(self.prompts, key, self.journal.rounds(key))

    @property
    def has_actions(self) -> bool:
        return len(self.config.game.stages) > 1 or not isinstance(self.config.game, PublicGoodsSettings)

    @property
    def decision_schema(self) -> pa.Schema:
        return tables.decision_schema(self.config)

    @property
    def action_schema(self) -> pa.Schema:
        return tables.action_schema(self.config)

    def decision_batches(self, games: Iterable[GameKey] | None = None) -> Iterator[pa.Table]:
        for message in self.journal.damage[:3]:
            log.warning("%s: %s. Any round that cannot be verified is left out.", self.path, message)
        rows = tables.GameRows(self.prompts).decisions
        return self._batches(rows, self.journal if games is None else games, self.decision_schema)

    def action_batches(self) -> Iterator[pa.Table]:
        rows = tables.GameRows(self.prompts).actions
        return self._batches(rows, self.journal if self.has_actions else (), self.action_schema)

    def _batches(self, rows: Callable[..., Any], keys: Iterable[GameKey], schema: pa.Schema) -> Iterator[pa.Table]:
        unplanned = [key for key in self.journal if not self.is_planned(key)]
        if unplanned:
            raise UserError(f"{self.path} holds {unplanned[0]}, which run.json does not plan. Restore run.json.")
        games = (tables.StoredGame(key, self.journal.rounds(key), self.length(key)) for key in sorted(keys))
        return tables.in_batches(map(rows, games), schema, tables.run_columns(self.config) | {"run": self.name})

    def is_planned(self, key: GameKey) -> bool:
        return key.game < self.cells.get(key.cell, 0)

    def length(self, key: GameKey) -> int:
        """The number of rounds that a game has once it is finished. Until its rules have ended it, that is the most."""
        return self.journal.length(key) if self.journal.ended_early(key) else game_length(self.config, key)

    def is_finished(self, key: GameKey) -> bool:
        return self.journal.length(key) >= self.length(key)

    def unfinished(self, shard: int = 0, shards: int = 1) -> Iterator[GameKey]:
        """The games of a shard that have rounds left to play."""
        return (key for key in design.games(self.cells, shard, shards) if not self.is_finished(key))

    def progress(self) -> dict[Cell, Progress]:
        counts = Counter((key.cell, self.is_finished(key)) for key in self.journal if self.is_planned(key))
        return {
            cell: Progress(counts[cell, True], games - counts[cell, True], counts[cell, False])
            for cell, games in self.cells.items()
        }


Folder = RunFolder | ImportedFolder


def open_folder(path: Path) -> Folder:
    source = manifest.read_import(path)
    return RunFolder.open(path) if source is None else ImportedFolder(path, source)


def open_human_games(path: Path) -> ImportedFolder | None:
    """The folder, if it holds games that people played."""
    folder = ImportedFolder(path, manifest.read_import(path) or {})
    return folder if folder.of_humans else None


def open_folders(paths: Sequence[Path]) -> list[Folder]:
    """Folders that are to share a table, in which only their names tell them apart."""
    if not paths:
        raise UserError("no run folder was given. Give one or more.")
    name, count = Counter(map(run_name, paths)).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} of the run folders are called {name}, which would give duplicate rows. Rename one.")
    return [open_folder(path) for path in paths]


def run_name(path: Path) -> str:
    """The `run` column: the folder's name."""
    return os.fsencode(Path(os.path.normpath(path.absolute())).name).decode("utf-8", "replace")
