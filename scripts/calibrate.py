"""Seeded simulations of the plain estimator's intervals. docs/measurements.md has the figures.

Exits 1 if an interval misses its target.
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
from numpy.random import Generator
from scipy import stats

from pgg_local.analysis import intervals
from pgg_local.analysis.intervals import Estimate, Values

ENDOWMENT = 10
PAIRS = (2, 5, 10, 20, 50, 100)
LEAST_COVERAGE = 0.93
WIDEST = {20: 1.25, 50: 1.10, 100: 1.05}

Shape = tuple[int, ...]
Scenario = tuple[Callable[[Generator, Shape], Values], float]  # How to draw differences, and their true mean.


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


def combined_coverage(scenario: Scenario, spread: float, wordings: int, simulations: int) -> float:
    """At 50 pairs a wording, where each wording's true effect is off the mean by N(0, `spread`)."""
    draw, truth = scenario
    rng = np.random.default_rng(wordings)
    samples = draw(rng, (simulations, wordings, 50)) + rng.normal(0, spread, (simulations, wordings, 1))
    return covered((intervals.combined([intervals.paired(one, ENDOWMENT) for one in run]) for run in samples), truth)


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
    combined = {
        f"{name}, spread {spread}": [combined_coverage(SCENARIOS[name], spread, k, simulations) for k in (2, 3, 5, 8)]
        for name, spread in product(("N(0, 1)", "J at 0.05"), (0, 0.2, 1))
    }
    table(
        "Combined, by wordings",
        ["Differences", 2, 3, 5, 8],
        ([n, *(f"{x:.1%}" for x in row)] for n, row in combined.items()),
    )
    worst = min(min(row) for row in (*shares.values(), *combined.values()))
    return worst >= LEAST_COVERAGE and all(ratios[n] <= WIDEST[n] for n in WIDEST)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=4000, help="for each figure")
    return 0 if show_intervals(parser.parse_args().simulations) else 1


if __name__ == "__main__":
    sys.exit(main())
