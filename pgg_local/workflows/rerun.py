"""Play a stored config again in another folder, and measure how closely the two runs agree."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pgg_local.config import overrides
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play.game import Decision
from pgg_local.store import formats, manifest
from pgg_local.store.folder import RunFolder
from pgg_local.store.journal import check_headers
from pgg_local.workflows import run, trust
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.resume import REQUESTED, amended

log = logging.getLogger(__name__)


@dataclass
class Agreement:
    """Counts over what both runs hold."""

    #: Whether scripted seats were left out. Beside a model they would only pad its agreement.
    models_only: bool
    #: The games of the first run that the second lacks.
    unmatched: int
    games: int = 0
    same_games: int = 0
    moves: int = 0
    same_moves: int = 0
    reasonings: int = 0
    same_reasonings: int = 0
    #: The distributions that followed the same text: how many, their largest gap, and their summed total variation.
    distributions: int = 0
    largest_gap: float = 0.0
    total_distance: float = 0.0

    def add(self, old: Decision, new: Decision) -> bool:
        """Count a decision as both runs made it. Returns whether all its moves agree."""
        same_text = (old.prompt, old.thinking, old.reasoning) == (new.prompt, new.thinking, new.reasoning)
        if old.prompt == new.prompt and (old.reasoning is not None or old.thinking is not None):
            self.reasonings += 1
            self.same_reasonings += same_text
        same_so_far = True  # The fields after a different answer follow other text.
        for first, second in zip(old.choices, new.choices, strict=False):
            before, after = first.probabilities or (), second.probabilities or ()
            if same_text and same_so_far and len(before) == len(after) > 0:
                gaps = [abs(chance - other) for chance, other in zip(before, after, strict=True)]
                self.distributions += 1
                self.largest_gap = max(self.largest_gap, *gaps)
                self.total_distance += sum(gaps) / 2
            self.moves += 1
            self.same_moves += first.value == second.value
            same_so_far &= first.value == second.value
        return same_so_far


def rerun(folder: Path, out: Path, keys: Sequence[str]) -> Agreement:
    """Play the run in `folder` again in `out`, with `keys` changed."""
    stored = manifest.read_played(folder)
    released = formats.from_first_release(check_headers(folder, stored.config))
    if out.resolve() == folder.resolve():
        raise UserError("--out is the run itself. Give a new folder.")
    config, new = amended(stored.config, keys, out, stored)
    trust.refuse_code_from(folder, config, keys)
    plan = make_plan(config, cells=None if new else stored.cells, here=True)
    if released and plan.corrections:
        log.warning("the runs may disagree, since an earlier release played the first. %s", " ".join(plan.corrections))
    # A folder that grew has cells that are no product of lists. They are asked for as they were at first.
    requests = manifest.asked_for(stored)
    if new or (plan.cells == design.cells(config) and not any(request.precision for request in requests)):
        requests = [plan.config]
    kept = [key for key in REQUESTED if key not in ("smallest_effect", "estimator")]
    asked = [plan.config.model_copy(update={key: getattr(request, key) for key in kept}) for request in requests]
    # No job is written here, so nobody has confirmed a stranger's lines of shell. They do not become the user's own.
    typed, for_jobs = overrides.parse(keys), trust.risky_in_slurm(config.slurm)
    unconfirmed = [setting for setting in for_jobs if setting.key not in typed and not trust.is_own(folder, setting)]
    with run.undoing_false_starts([plan]):
        plan = run.register(replace(plan, resumes=asked), asked)
        trust.note_as_own(out, [setting for setting in trust.risky(plan.config) if setting not in unconfirmed])
        if plan.has_precision and not new:  # It might stop before it has all the games that the first run holds.
            held = {key.cell: key.game + 1 for key in sorted(RunFolder.open(folder).journal)}
            as_held = replace(plan, config=plan.config.model_copy(update={"precision": None}), cells=held, resumes=())
            run.play(as_held, plan)
        else:
            run.play(plan)
    run.finish(plan)
    return compare(folder, out)


def compare(first: Path, second: Path) -> Agreement:
    """The agreement of two runs, over the rounds that both hold."""
    old, new = RunFolder.open(first), RunFolder.open(second)
    shared = range(min(old.config.game.seat_count, new.config.game.seat_count))
    seats = [seat for seat in shared if not (_is_scripted(old, seat) and _is_scripted(new, seat))] or shared
    agreement = Agreement(models_only=len(seats) < len(shared), unmatched=len(set(old.journal) - set(new.journal)))
    for key in sorted(set(old.journal) & set(new.journal)):
        rounds = zip(old.journal.rounds(key), new.journal.rounds(key), strict=False)
        stages = [(before[name], after[name]) for before, after in rounds for name in before if name in after]
        agreeing = [agreement.add(before[seat], after[seat]) for before, after in stages for seat in seats]
        agreement.games += 1
        agreement.same_games += all(agreeing)
    return agreement


def _is_scripted(run: RunFolder, seat: int) -> bool:
    return run.config.seats[seat % run.config.game.players].scripted  # The seats repeat through a population.
