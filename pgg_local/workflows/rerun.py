"""How closely two runs agree, decision by decision."""

from dataclasses import dataclass
from pathlib import Path

from pgg_local.store import manifest
from pgg_local.store.journal import Journal


@dataclass
class Agreement:
    """Counts over what both runs hold."""

    #: Whether scripted seats were left out. Beside a model they would only pad its agreement.
    models_only: bool = False
    games: int = 0
    same_games: int = 0
    moves: int = 0
    same_moves: int = 0
    reasonings: int = 0
    same_reasonings: int = 0
    #: Decisions that were scored after the same prompt and the same reasoning.
    distributions: int = 0
    #: The largest gap in any one probability, and the sum of the total variation distances.
    largest_gap: float = 0.0
    total_distance: float = 0.0


def compare(first: Path, second: Path) -> Agreement:
    before_run, after_run = manifest.read_played(first), manifest.read_played(second)
    old, new = Journal(first, before_run.fingerprint), Journal(second, after_run.fingerprint)
    lineups = list(zip(before_run.config.seats, after_run.config.seats, strict=False))
    asked = [seat for seat, (one, other) in enumerate(lineups) if not (one.strategy and other.strategy)]
    seats = asked or range(len(lineups))
    found = Agreement(models_only=len(seats) < len(lineups))
    for key in sorted(set(old) & set(new)):
        rounds = zip(old.rounds(key), new.rounds(key), strict=False)
        pairs = [(before[seat], after[seat]) for before, after in rounds for seat in seats]
        same = sum(before.contribution == after.contribution for before, after in pairs)
        found.games += 1
        found.same_games += same == len(pairs)
        found.moves += len(pairs)
        found.same_moves += same
        for before, after in pairs:
            if before.prompt != after.prompt:
                continue
            if before.reasoning is not None:
                found.reasonings += 1
                found.same_reasonings += before.reasoning == after.reasoning
            ours, theirs = before.probabilities or (), after.probabilities or ()
            if before.reasoning == after.reasoning and len(ours) == len(theirs) > 0:
                gaps = [abs(one - other) for one, other in zip(ours, theirs, strict=True)]
                found.distributions += 1
                found.largest_gap = max(found.largest_gap, *gaps)
                found.total_distance += sum(gaps) / 2
    return found
