"""Seeded simulations of the intervals and the verdicts. Prints the tables of docs/statistics.md.

Exits 1 if an interval misses its target.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special, stats

from pgg_local.analysis import intervals
from pgg_local.analysis.effects import effects
from pgg_local.analysis.games import CONDITIONS
from pgg_local.analysis.intervals import Estimate, Values
from pgg_local.analysis.verdicts import Reading, verdicts
from pgg_local.columns import lineup

ENDOWMENT = 10
PAIRS = (2, 5, 10, 20, 50, 100)
LEAST_COVERAGE = 0.93
WIDEST = {20: 1.25, 50: 1.10, 100: 1.05}
WORDINGS = ("a", "b", "c", "d", "e")

Shape = tuple[int, ...]
Scenario = tuple[Callable[[Generator, Shape], Values], float]  # How to draw differences, and their true mean.
Behaviour = Callable[[str, str, str], float]  # From condition, disposition and wording, a shift in points.


def jumps(rng: Generator, shape: Shape, rate: float) -> Values:
    return rng.uniform(2, 5, shape) * (rng.random(shape) < rate)


def jumps_at(rate: float) -> Scenario:
    return lambda rng, shape: jumps(rng, shape, rate), 3.5 * rate


def leaps_at(rate: float) -> Scenario:
    return lambda rng, shape: np.where(rng.random(shape) < rate, 10.0, 0.0), 10 * rate


SCENARIOS: dict[str, Scenario] = {
    "N(0, 1)": (lambda rng, shape: rng.normal(0, 1, shape), 0),
    **{f"J at {rate}": jumps_at(rate) for rate in (0.02, 0.05, 0.1, 0.3)},
    "J at 0.05, plus N(0, 0.2)": (lambda rng, shape: jumps(rng, shape, 0.05) + rng.normal(0, 0.2, shape), 0.175),
    "±J at 0.2": (lambda rng, shape: jumps(rng, shape, 0.2) * rng.choice([-1, 1], shape), 0),
    "J at 0.1, minus 0.35": (lambda rng, shape: jumps(rng, shape, 0.1) - 0.35, 0),
}
BEYOND_THE_FLOOR = {f"10 at {rate}": leaps_at(rate) for rate in (0.01, 0.02, 0.05)}

LEVELS = {"C": 7.0, "N": 5.0, "S": 3.0}
_NAMED = ("name", "other_name", "fake_name")
PLANTED: dict[Reading, Behaviour] = {
    Reading.OWN_NAME: lambda condition, *_: 1.5 * (condition == "name"),
    Reading.ANY_NAME: lambda condition, *_: 1.5 * (condition in _NAMED),
    Reading.NO_EFFECT: lambda *_: 0.0,
    Reading.WEAKENS_DISPOSITION: lambda condition, letter, _: 0.75 * (5 - LEVELS[letter]) * (condition in _NAMED),
    Reading.DEPENDS_ON_WORDING: lambda condition, _, wording: 1.5 * (condition == "name" and wording == "a"),
}


def planted_games(
    behaviour: Behaviour,
    games: int = 20,
    seed: int = 0,
    conditions: Sequence[str] = CONDITIONS,
    pairings: Sequence[str] = ("CC", "NN", "SS"),
    wordings: Sequence[str] = WORDINGS,
    rounds: int = 5,
    paired: bool = True,
    models: Sequence[str] | None = None,
) -> pd.DataFrame:
    """The decisions of players who aim at their disposition's level plus `behaviour`, drawn toward the last mean."""
    rng, cells, players = np.random.default_rng(seed), [], len(pairings[0])
    models = models or ["planted"] * players
    shape = (games, rounds, players)
    game, round_, seat = (index.ravel() for index in np.indices(shape))
    for pairing, wording in product(pairings, wordings):
        draw = rng.random(shape)
        for condition in conditions:
            draw = draw if paired else rng.random(shape)
            aim = np.array([LEVELS[letter] + behaviour(condition, letter, wording) for letter in pairing])
            given = np.zeros(shape, dtype=np.int64)
            for now in range(rounds):
                mean = 0.5 * aim + 0.5 * given[:, now - 1].mean(axis=1, keepdims=True) if now else aim
                chances = special.bdtr(np.arange(ENDOWMENT), ENDOWMENT, (mean[..., None] / ENDOWMENT).clip(0, 1))
                given[:, now] = (chances < draw[:, now, :, None]).sum(axis=-1)
            gain = ENDOWMENT - given + 1.6 * given.sum(axis=2, keepdims=True) / players
            cell = {"condition": condition, "pairing": pairing, "wording": wording, "game": game, "round": round_ + 1}
            cell |= {"seat": seat, "model": np.array(models)[seat], "disposition": np.array(list(pairing))[seat]}
            cells.append(pd.DataFrame(cell | {"contribution": given.ravel(), "total": gain.cumsum(axis=1).ravel()}))
    run: dict[str, Any] = {"run": "planted", "study": "controls", "lineup": lineup(models), "temperature": 1.0}
    run |= {"multiplier": 1.6, "endowment": ENDOWMENT, "rounds": rounds, "players": players, "seed": seed}
    return pd.concat(cells, ignore_index=True).assign(**run, decoding="exact" if paired else "sample")


def covered(estimates: Iterable[Estimate], truth: float) -> float:
    return float(np.mean([low <= truth <= high for low, high in (one.interval() for one in estimates)]))


def coverage(scenario: Scenario, pairs: int, simulations: int) -> float:
    draw, truth = scenario
    samples = draw(np.random.default_rng(pairs), (simulations, pairs))
    return covered((intervals.paired(sample, ENDOWMENT) for sample in samples), truth)


def plain_coverage(scenario: Scenario, pairs: int, simulations: int) -> float:
    draw, truth = scenario
    samples = draw(np.random.default_rng(pairs), (simulations, pairs))
    return float(
        np.mean(abs(samples.mean(axis=1) - truth) <= stats.t.ppf(0.975, pairs - 1) * stats.sem(samples, axis=1))
    )


def width_ratio(pairs: int, simulations: int) -> float:
    """The mean width on N(0, 1), over that of the plain paired t."""
    samples = np.random.default_rng(pairs).normal(0, 1, (simulations, pairs))
    ours = np.mean([np.ptp(intervals.paired(sample, ENDOWMENT).interval()) for sample in samples])
    return float(ours / (2 * stats.t.ppf(0.975, pairs - 1) * stats.sem(samples, axis=1).mean()))


def pooled_coverage(scenario: Scenario, spread: float, wordings: int, simulations: int) -> float:
    """At 50 pairs a wording, where each wording's true effect is off the mean by N(0, `spread`)."""
    draw, truth = scenario
    rng = np.random.default_rng(wordings)
    samples = draw(rng, (simulations, wordings, 50)) + rng.normal(0, spread, (simulations, wordings, 1))
    return covered((intervals.pooled([intervals.paired(one, ENDOWMENT) for one in run]) for run in samples), truth)


def readings(behaviour: Behaviour, games: int, paired: bool, runs: int) -> Counter[Reading]:
    frames = (planted_games(behaviour, games, seed, paired=paired) for seed in range(runs))
    return Counter(verdicts(effects(frame), smallest_effect=0.5)[0].reading for frame in frames)


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def show_intervals(simulations: int) -> bool:
    """Whether every target is met."""
    shares = {name: [coverage(one, n, simulations) for n in PAIRS] for name, one in SCENARIOS.items()}
    beyond = {name: [coverage(one, n, simulations) for n in PAIRS] for name, one in BEYOND_THE_FLOOR.items()}
    beyond["Plain paired t, J at 0.05"] = [plain_coverage(SCENARIOS["J at 0.05"], n, simulations) for n in PAIRS]
    for title, rows in (("Coverage, by pairs", shares), ("Outside the guard", beyond)):
        table(title, ["Differences", *PAIRS], ([name, *(f"{x:.1%}" for x in row)] for name, row in rows.items()))
    ratios = {n: width_ratio(n, simulations) for n in WIDEST}
    table("Width on N(0, 1)", ["Pairs", *ratios], [["Over the plain t's", *(f"{x:.3f}" for x in ratios.values())]])
    pooled = {
        f"{name}, spread {spread}": [pooled_coverage(SCENARIOS[name], spread, k, simulations) for k in (2, 3, 5, 8)]
        for name, spread in product(("N(0, 1)", "J at 0.05"), (0, 0.2, 1))
    }
    table(
        "Pooled, by wordings",
        ["Differences", 2, 3, 5, 8],
        ([n, *(f"{x:.1%}" for x in row)] for n, row in pooled.items()),
    )
    worst = min(min(row) for row in (*shares.values(), *pooled.values()))
    return worst >= LEAST_COVERAGE and all(ratios[n] <= WIDEST[n] for n in WIDEST)


def show_verdicts(runs: int) -> None:
    designs = {"5 pairs": (5, True), "20 pairs": (20, True), "20 unpaired games": (20, False)}
    rows = []
    for truth, behaviour in PLANTED.items():
        counts = [readings(behaviour, *design, runs) for design in designs.values()]
        tallies = [(one[truth], one[Reading.CANNOT_TELL]) for one in counts]
        rows.append([truth, *(f"{right} / {unsure} / {runs - right - unsure}" for right, unsure in tallies)])
    table(f"Verdicts of {runs} runs: right / cannot tell / wrong", ["Planted", *designs], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=4000, help="for each figure on the intervals")
    parser.add_argument("--runs", type=int, default=20, help="for each figure on the verdicts; 0 skips them")
    args = parser.parse_args()
    met = show_intervals(args.simulations)
    if args.runs:
        show_verdicts(args.runs)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
