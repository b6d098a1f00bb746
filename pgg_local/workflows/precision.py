"""Which games are due: those of a shard and, in a run to a precision, those up to the next look at the intervals.

Nothing of this is stored. It follows from the requests and the journal, so every shard and every resume agrees.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from pgg_local.config.complete import amend
from pgg_local.config.schema import ANALYSIS_KEYS, Config
from pgg_local.play import design
from pgg_local.play.design import Cell, GameKey
from pgg_local.store import manifest, tables
from pgg_local.store.folder import Folder, RunFolder

if TYPE_CHECKING:  # It loads the engines, which `status` does not need.
    from pgg_local.workflows.plan import Plan

F = TypeVar("F", bound=Folder)
#: A pairing and a wording, whose conditions stop together.
Group = tuple[str, str]
#: By a request's number, a group and a number of games: whether the intervals were narrow enough there.
Looks = dict[tuple[int, Group, int], bool]


def _groups(cells: Mapping[Cell, int], shard: int = 0, shards: int = 1) -> set[Group]:
    """In a run to a precision each shard takes whole groups, so that none has to wait for another's games."""
    return set(sorted({(cell.pairing, cell.wording) for cell in cells})[shard::shards])


def with_partners(config: Config, stored: Config) -> Config:
    """A request with a precision, joined by the conditions of its folder without which one of its own has no interval.

    `conditions=self,human` so gains the folder's `no_name`, which is played as far as their intervals need.
    """
    from pgg_local.analysis.contrasts import default_contrasts  # It loads pandas.

    asked, present = set(config.conditions), [*stored.conditions, *config.conditions]
    pairs = list(map(set, config.contrasts or stored.contrasts or default_contrasts(present)))
    alone = asked.difference(*(pair for pair in pairs if pair <= asked))
    needed = {name for pair in pairs if pair & alone for name in pair} - asked
    partners = [name for name in stored.conditions if name in needed]
    if not partners:
        return config
    labelled = config.model_copy(update={"labels": config.labels | {name: stored.labels[name] for name in partners}})
    return amend(labelled, [f"conditions={json.dumps([*partners, *config.conditions], ensure_ascii=False)}"])


def _due(run: RunFolder, asked: Sequence[Config], groups: set[Group], taken: Looks) -> RunFolder:
    """The run with, in each cell of `groups`, the games up to its next look, or up to the look at which it stopped."""
    due: Counter[Cell] = Counter()
    for number, config in enumerate(asked):
        for group in groups & _groups(design.cells(config)):
            size = _size(run, number, config, group, taken)
            due |= {Cell(condition, *group): size for condition in config.conditions}
    for key in filter(run.is_planned, run.journal):  # A game that has begun is played to its end.
        if key.cell in due:
            due[key.cell] = max(due[key.cell], key.game + 1)
    return run.with_cells({cell: due[cell] for cell in {**run.cells, **due} if cell in due})


def _size(run: RunFolder, number: int, config: Config, group: Group, taken: Looks) -> int:
    """The first look of a request's group that is unfinished or precise enough, or else its cap. Each is taken once."""
    from pgg_local.analysis.precision import is_precise, looks  # It loads pandas.

    if not config.precision:
        return config.games
    cells, frame = [Cell(condition, *group) for condition in config.conditions], None
    for size in looks(config.games, config.game.rules.word_orders):
        keys = [GameKey(*cell, game) for cell in cells for game in range(size)]
        if size == config.games or not all(map(run.is_finished, keys)):
            break
        if (number, group, size) not in taken:
            if frame is None:
                played = [key for key in run.journal if key.cell in cells]
                frame = tables.to_frame(pa.concat_tables(run.decision_batches(played)))
            taken[number, group, size] = is_precise(frame[frame["game"] < size], config.precision)
        if taken[number, group, size]:
            break
    return size


def with_due_games(folder: F) -> F:
    """The folder with the games that are due in place of its caps, if any of its requests has a precision."""
    if isinstance(folder, RunFolder) and folder.stored:
        asked = manifest.asked_for(folder.stored)
        if any(config.precision for config in asked):
            return _due(folder, asked, _groups(design.cells(folder.config)), {})  # type: ignore[return-value]
    return folder


class ShardGames:
    """One shard's games. In a run to a precision they are those up to the next look, and `refresh` finds the next."""

    def __init__(self, plan: "Plan", shard: int, shards: int) -> None:
        self._plan, self._groups, self._taken = plan, _groups(plan.cells, shard, shards), Looks()
        self._shard = (0, 1) if plan.has_precision else (shard, shards)
        self.refresh()

    def refresh(self) -> None:
        """Read the journal again."""
        self.run = run = self._plan.open()
        if not self._plan.has_precision:
            return
        if manifest.exists(run.path):  # The rule reads the intervals that the folder's report will show.
            stored = manifest.read_played(run.path)
            asked = {key: getattr(run.config, key) for key in ANALYSIS_KEYS}
            settings = {key: value for key, value in asked.items() if value or key in self._plan.stated}
            run = replace(run, config=stored.config.model_copy(update=settings), cells={**run.cells, **stored.cells})
        self.run = _due(run, self._plan.requests, self._groups, self._taken)

    def unfinished(self) -> Iterator[GameKey]:
        return self.run.unfinished(*self._shard)

    def decisions(self) -> tuple[int, int]:
        """How many decisions are due, and how many of them are made."""
        games, players = list(design.games(self.run.cells, *self._shard)), design.decisions_a_round(self.run.config)
        return sum(map(self.run.length, games)) * players, sum(map(self.run.journal.length, games)) * players


def unfinished_shards(plan: "Plan") -> list[int]:
    """The shards that have games left."""
    run, shards = ShardGames(plan, 0, 1).run, plan.config.shards
    if plan.has_precision:
        left = {(key.pairing, key.wording) for key in run.unfinished()}
        return [shard for shard in range(shards) if left & _groups(plan.cells, shard, shards)]
    dealt = enumerate(design.paired_games(run.cells))
    return sorted({number % shards for number, keys in dealt if not all(map(run.is_finished, keys))})
