"""One run against another."""

from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from pgg_local.analysis.between_runs import RunPair
from pgg_local.reporting.comparison import baseline_section, section
from pgg_local.reporting.gather import FAILED, gather
from pgg_local.store.load import open_together
from scripts.simulated import planted_games
from tests import planted
from tests.reports import play_shifted

small = partial(
    planted_games, conditions=["no_name", "name"], pairings=["NN"], wordings=["a"], estimator="adjusted", scripted=False
)
BASE = small(lambda *_: 0.0, run="base")


def tuned(**options):
    """Gives 1 more throughout, and 0.5 more again under its own name."""
    return small(lambda condition, *_: 1 + 0.5 * (condition == "name"), run="tuned", **options)


@pytest.mark.slow
def test_runs_of_one_seed_are_paired_and_others_are_not():
    paired, apart = (RunPair(tuned(seed=seed), BASE, None) for seed in (0, 1))
    cells, loose = (pair.cells().set_index("condition") for pair in (paired, apart))
    assert cells.paired.all()
    assert not loose.paired.any()
    assert (cells.se < loose.se / 3).all()
    assert cells["diff"].to_dict() == pytest.approx({"no_name": 1, "name": 1.5}, abs=0.05)
    games = [frame.query("condition == 'name'").groupby("game").contribution.mean() for frame in (tuned(seed=1), BASE)]
    assert loose.p["name"] == pytest.approx(stats.ttest_ind(*games, equal_var=False).pvalue)
    for pair in (paired, apart):
        (row,) = pair.effects(None).itertuples()
        assert row.diff == pytest.approx(0.5, abs=0.1)
        assert row.diff == pytest.approx(row.effect - row.effect_baseline)
        assert row.ci_low < 0.5 < row.ci_high
        assert (row.run, row.baseline_run) == ("tuned", "base")


def test_seats_are_averaged_only_where_they_are_alike_in_both():
    cells = RunPair(tuned(models=["x", "y"]), BASE, "plain").cells()
    found = cells[["seat", "model", "baseline_model"]].drop_duplicates().to_numpy().tolist()
    assert found == [["0", "x", "planted"], ["1", "y", "planted"]]
    assert set(cells.estimator) == {"plain"}


@pytest.mark.slow
@pytest.mark.figures
def test_one_temperature_against_another(cli, plant, small_model, no_report):
    plant(behaviour=lambda text: planted.binomial(1))
    keys = [*small_model, "game.players=2", "pairings=NN", "games=30", "game.rounds=2"]
    for name, more in {"a": [], "b": ["temperature=4"], "short": ["game.rounds=1"], "other": ["pairings=CC"]}.items():
        cli(*keys, *more, f"out={name}")
    finding = cli("report", "b", "--baseline", "a").out
    assert finding.startswith("Compared with temperature 1.0, Tiny gives more with temperature 4.0.")
    assert "paired by their random numbers" in finding
    assert pd.read_csv("comparison/comparison.csv")[["run", "baseline_run"]].to_numpy().tolist() == [["b", "a"]] * 2
    assert (pd.read_csv("comparison/comparison_effects.csv")["diff"] == 0).all()
    for name, message in {"short": "game.rounds=1", "other": "in common", "a": "another run"}.items():
        result = cli("report", name, "--baseline", "a", "--out", "refused")
        assert result.status == 2
        assert message in result.err
        assert not Path("refused/report.html").exists()


@pytest.mark.slow
def test_the_tables_name_each_condition_and_call_no_other_interval_widened(tmp_path):
    keys = ["game.rounds=2", "pairings=NN", "games=6"]
    runs = [play_shifted(tmp_path / name, "Fan", shift, *keys) for name, shift in (("base", "0"), ("tuned", "1"))]
    ((cells, effects),) = baseline_section(gather(open_together(runs), baseline="base")).folds.values()
    assert sorted(cells.frame["Condition"]) == ["told its own name", "told no name"]
    assert not effects.frame["95% interval"].str.contains("widened").any()


@pytest.mark.slow
def test_the_finding_says_which_difference_is_largest_and_which_games_are_paired(tmp_path):
    keys = ["game.rounds=2", "pairings=NN"]
    runs = [
        play_shifted(tmp_path / "base", "Fan", "0", *keys, "games=30"),
        play_shifted(tmp_path / "tuned", "Fan", "2", *keys, "games=30"),
        play_shifted(tmp_path / "pilot", "Fan", "3", *keys, "games=1", "seed=2"),
    ]
    text = baseline_section(gather(open_together(runs), baseline="base", estimator="plain")).blocks[0].text
    assert text.startswith("The largest difference that is shown is +2.00 points a round")
    assert "The games of some runs are paired by their random numbers." in text


def test_the_overview_blames_flagged_games_only_for_what_rests_on_them(tmp_path):
    keys = ["game.rounds=1", "pairings=NN", "games=2", "estimator=plain"]
    studies = {"Ann": 1, "Bob": 1, "Cy": 2, "Di": 2}
    runs = [play_shifted(tmp_path / name, name, "2", *keys, f"study={study}") for name, study in studies.items()]
    report = gather(open_together(runs))
    ann, bob, cy, di = report.ordered
    # The shifts of Study 2 are shown in their own runs, but not after the correction over all four.
    for experiment, p in ((ann, 0.001), (bob, 0.001), (cy, 0.04), (di, 0.04)):
        experiment.main[["p", "p_holm"]] = p
    ann.without[FAILED] = (1, ann.main.assign(p_holm=1.0))
    cy.without[FAILED] = (1, cy.main)
    finding = section(report).blocks[0]
    assert finding.subject.startswith("In every model of Study 1, when the other players are called")
    assert "No shift is shown for Cy (Study 2, pilot) and Di (Study 2, pilot)." in finding.text
    assert "For Ann (Study 1, pilot) this rests on games that the checks flag." in finding.text
