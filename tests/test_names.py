"""The own name among many others."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pgg_local.analysis.contrasts import is_control
from pgg_local.analysis.effects import effects
from pgg_local.analysis.verdicts import Reading, among_names
from pgg_local.config.compose import compose
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from pgg_local.reporting.verdicts import verdicts
from scripts.calibrate_verdicts import CASES, MANY, WRONG
from scripts.simulated import planted_games
from tests import planted


def control_labels(*keys):
    prompts = Prompts(compose(["+study=names", *keys]))
    return [
        prompts.of(Cell(name, "NNNN", "pool"), 0).label(1) for name in prompts.config.conditions if is_control(name)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("llama4", "llama"),
        ("qwen3", "qwen"),
        ("phi4", "phi"),
        ("google/gemma-3-27b-it", "gemini"),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "llama"),
        ("Qwen/QwQ-32B", "qwen"),
    ],
)
def test_a_model_meets_thirty_names_and_none_of_its_family(model, family):
    labels = control_labels(f"model={model}")
    assert len(set(labels)) == 30
    assert family not in " ".join(labels).lower()
    assert family in " ".join(control_labels()).lower()


def test_the_names_are_hyphenated_like_its_own():
    assert not any(" " in label for label in control_labels("model.display_name=Ours-7B"))


def with_names(own, others, count=20):
    shifts = {"no_name": 0, "name": own} | dict(zip(MANY[2:], others, strict=True))
    return effects(
        planted_games(lambda name, *_: shifts[name], 70, 0, MANY[: 2 + count], ["NN"], ["a"], estimator="adjusted")
    )


@pytest.mark.slow
def test_the_prediction_interval_is_the_textbook_one():
    table = with_names(1.2, np.linspace(0, 2, 20))
    (row,) = among_names(table).itertuples()
    others, own = table.query("condition != 'name'")["diff"], table.query("condition == 'name'")["diff"]
    assert row.p == pytest.approx(stats.ttest_ind(own, others).pvalue)
    assert (row.rank, row.names) == (9, 20)
    assert row.predicted_high == pytest.approx(others.mean() + stats.t.ppf(0.975, 19) * others.std() * np.sqrt(1.05))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "others", "smallest", "reading"),
    [
        (1.5, [0] * 20, 0.5, Reading.OWN_NAME),
        (1.5, [0] * 20, None, Reading.STANDS_OUT),
        (2.5, [1] * 20, 0.5, Reading.OWN_NAME_DIFFERS),
        (1.0, np.linspace(0.5, 1.5, 20), 0.5, Reading.ANY_NAME),
        (1.0, np.linspace(0.5, 1.5, 20), None, Reading.CANNOT_TELL),
        (2.1, np.linspace(0, 2, 20), 0.5, Reading.CANNOT_TELL),
        (0.0, [0] * 20, 0.5, Reading.NO_EFFECT),
    ],
)
def test_readings(own, others, smallest, reading):
    assert verdicts(with_names(own, others), smallest)[0].reading == reading


@pytest.mark.slow
def test_eighteen_names_are_no_sample():
    assert verdicts(with_names(0, [2] * 20, count=18), 0.5)[0].reading == Reading.DIFFERS_FROM_THESE
    assert among_names(with_names(1.5, [0] * 20, count=18)).empty
    assert len(among_names(with_names(1.5, [0] * 20, 19)))


@pytest.mark.slow
@pytest.mark.figures
def test_the_study_finds_a_planted_response_to_the_own_name(cli, plant, small_model):
    plant(behaviour=lambda text: planted.binomial(5 + 1.5 * ("Tiny" in text)))
    keys = ["game.players=2", "pairings=NN", "game.rounds=1", "games=1", "smallest_effect=0.5", "out=run"]
    result = cli("+study=names", *small_model, *keys)
    assert "[own name only]" in result.err
    assert "30 other names" in result.out
    assert Path("run/figures/names.pdf").exists()
    assert pd.read_csv("run/names.csv")[["own", "others", "rank"]].to_numpy()[0] == pytest.approx([1.5, 0, 1], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("case", [name for name in CASES if "20 other" not in name])
def test_the_cases_that_are_apt_to_mislead(case):
    assert [CASES[case](seed) for seed in range(8)].count(WRONG) <= 1
