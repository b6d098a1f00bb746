"""The games that one shard of a plan has left to play."""

from collections.abc import Iterator
from dataclasses import replace

from pgg_local.config.schema import ANALYSIS_KEYS
from pgg_local.play import design
from pgg_local.play.design import GameKey
from pgg_local.store import manifest
from pgg_local.store.folder import RunFolder
from pgg_local.workflows.plan import Plan
from pgg_local.workflows.precision import StoppingRule, groups_of_shard


class Share:
    """One shard's games. In a run to a precision they are those up to the next look, and `refresh` finds the next."""

    def __init__(self, plan: Plan, shard: int, shards: int) -> None:
        self._plan, self._shard, self._rule = plan, (shard, shards), None
        if plan.has_precision:
            self._shard, self._rule = (0, 1), StoppingRule(plan.requests, groups_of_shard(plan.cells, shard, shards))
        self.run = self._open()

    def _open(self) -> RunFolder:
        if not self._rule:
            return self._plan.open()
        run = self._plan.open()
        if manifest.exists(run.path):  # The rule reads the intervals that the folder's report will show.
            stored = manifest.read_played(run.path)
            own = {key: getattr(run.config, key) for key in ANALYSIS_KEYS}
            settings = {key: value for key, value in own.items() if value or key in self._plan.stated}
            run = replace(run, config=stored.config.model_copy(update=settings), cells={**run.cells, **stored.cells})
        return run.with_cells(self._rule.due(run))

    def refresh(self) -> bool:
        """Read the journal again once the games are played. Returns whether more are now due."""
        if self._rule:
            self.run = self._open()
        return bool(self._rule) and any(self.unfinished())

    def games(self) -> Iterator[GameKey]:
        return design.games(self.run.cells, *self._shard)

    def unfinished(self) -> Iterator[GameKey]:
        return self.run.unfinished(*self._shard)


def unfinished_shards(plan: Plan) -> list[int]:
    """The shards that have games left."""
    shards = plan.config.shards
    if not plan.has_precision:
        return plan.open().unfinished_shards(shards)
    left = {(key.pairing, key.wording) for key in Share(plan, 0, 1).unfinished()}
    return [shard for shard in range(shards) if left & groups_of_shard(plan.cells, shard, shards)]
