"""Trends over runs and over labels, on players whose slopes are known."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from scipy import stats

from pgg_local.analysis.contrasts import comparisons
from pgg_local.analysis.games import per_seat
from pgg_local.analysis.trends import BASELINE_MEAN, EFFECT, Point, Series, numbered, slopes
from pgg_local.config.compose import compose
from pgg_local.config.model import Steering
from pgg_local.engines.files.weights import count_parameters
from pgg_local.reporting import comparison, figures, trends
from pgg_local.reporting.gather import gather
from pgg_local.reporting.words import POINTS
from pgg_local.store.load import open_together
from scripts import calibrate_trends
from scripts.simulated import planted_games
from tests.reports import play, play_shifted

EXACT = ["games=1", "game.stop_after=1", "pairings=NN"]
VALUES = (0, 1, 4)


def sweep(effects, seeds=(0, 0, 0), games=(60, 60, 60)):
    """The decisions of three runs, and their slopes by measure."""
    frames, points = [], []
    for value, effect, seed, count in zip(VALUES, effects, seeds, games, strict=True):
        shift = {"no_name": 0, "name": effect}
        frame = planted_games(lambda name, *_, shift=shift: shift[name], 60, seed, list(shift), ["NN"], ["a"])
        frames.append(frame[frame["game"] < count])
        ((comparison,),) = comparisons(per_seat(frames[-1]), None, {})
        points.append(Point(value, {"a": comparison}))
    return frames, slopes([[Series(points, [EFFECT, BASELINE_MEAN])]], None).set_index("measure")


def effects_by_game(frame):
    means = frame.groupby(["condition", "game"]).contribution.mean()
    return means["name"] - means["no_name"]


def section(runs, key):
    return trends.section(gather(open_together(runs), trend=key))


def read(made, name="trend.csv"):
    return pd.read_csv(io.StringIO(made.files[name]))


def test_runs_of_one_seed_give_a_slope_for_each_game_number_that_all_have():
    frames, table = sweep((0, 0.5, 2), games=(60, 40, 50))
    by_game = np.polyfit(VALUES, [effects_by_game(frame)[:40] for frame in frames], 1)[0]
    assert table.slope[EFFECT] == pytest.approx(by_game.mean())
    assert table.se[EFFECT] == pytest.approx(4 * stats.sem(by_game))
    assert table.p_holm[EFFECT] < 0.001
    assert table.slope[BASELINE_MEAN] == 0
    assert not table.turns.any()


def test_runs_of_other_seeds_add_their_variances():
    frames, table = sweep((1, 1, 1), seeds=(1, 2, 3))
    weights = np.polyfit(VALUES, np.eye(3), 1)[0]
    effects = list(map(effects_by_game, frames))
    assert table.slope[EFFECT] == pytest.approx(weights @ [effect.mean() for effect in effects])
    assert table.se[EFFECT] == pytest.approx(4 * np.linalg.norm(weights * list(map(stats.sem, effects))))
    assert (table.p_holm > 0.05).all()


def test_a_course_that_turns_is_told_from_a_line():
    assert sweep((0, 3, 0.5))[1].turns.to_dict() == {EFFECT: True, BASELINE_MEAN: False}


def test_a_line_is_not_called_the_steepest_beside_a_steeper_one_that_is_not_shown():
    shown = sweep([0, 0.5, 2])[1].loc[[EFFECT]].reset_index()
    for change, words in ((1, "the steepest fitted line, for neutral"), (9, "the fitted line, for neutral")):
        rows = pd.concat([shown, shown.assign(pairing="SS", diff=change, p_holm=1.0)], ignore_index=True)
        assert words in trends._sentence(POINTS, rows, "the effect")


def test_the_calibration_sees_a_true_slope_and_a_false_one():
    case = calibrate_trends.CASES["The effect rises by 2, with one seed"]
    assert calibrate_trends.judged(case, 0) == (False, True)
    assert calibrate_trends.judged(replace(case, rises=()), 0)[0]


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["run2/checkpoint-100", "run2/checkpoint-2,000"], [100, 2000]),
        (["at -0.5%", "at 10%"], [-0.5, 10]),
        (["Qwen2 7B", "Qwen3 8B"], None),
        (["7", "7"], None),
    ],
)
def test_texts_that_differ_in_one_number(texts, numbers):
    families = numbered(dict(enumerate(texts)))
    assert [list(family.values()) for family in families] == ([numbers] if numbers else [])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Exact runs. Fan's own name adds 0, 1 and 2 points at its three multipliers."""
    folder = tmp_path_factory.mktemp("trend")
    fans = {
        value: play_shifted(folder / f"fan{value}", "Fan", "((multiplier - 1.2) * 2.5) | round | int", *EXACT, key)
        for value, key in ((1.2, "game.multiplier=1.2"), (1.6, "seed=0"), (2, "game.multiplier=2"))
    }
    sizes = {
        size: play_shifted(folder / size, f"Model-{size}", shift, *EXACT)
        for size, shift in (("100M", "0"), ("1B", "-1"), ("10B", "-2"))
    }
    return fans | sizes


@pytest.mark.slow
@pytest.mark.figures
def test_exact_runs_give_an_exact_slope(cli, runs):
    result = cli.ok("report", *(str(runs[value]) for value in (2, 1.2, 1.6)), "--trend", "game.multiplier")
    assert result.out.startswith(
        "As the multiplier goes from 1.2 to 2, Fan's mean contribution when the others share the model's name rises, "
        "relative to that when they do not."
    )
    assert "to +2.00 points (exact). The mean contribution when told no name moves by less than 0.1" in result.out
    points = pd.read_csv("comparison/trend.csv")[["value", "mean", "diff"]]
    np.testing.assert_allclose(points, [[1.2, 5, 0], [1.6, 6, 1], [2, 7, 2]], atol=1e-6)
    assert pd.read_csv("comparison/trend_slopes.csv").slope.tolist() == pytest.approx([2.5, 0])
    assert Path("comparison/figures/trend.png").exists()
    page = Path("comparison/report.html").read_text(encoding="utf-8")
    assert page.count("<summary>multiplier 1.2</summary>") == 1


@pytest.mark.slow
def test_sizes_are_on_a_logarithmic_scale(runs):
    made = section([runs[size] for size in ("100M", "1B", "10B")], "parameters")
    assert read(made).value.tolist() == [1e8, 1e9, 1e10]
    assert read(made, "trend_slopes.csv").slope[0] == pytest.approx(-1)
    assert made.blocks[0].subject.endswith("falls, relative to that when they do not.")
    assert [caveat.kind for caveat in made.caveats[""]] == ["Model sizes"]


@pytest.mark.slow
def test_runs_that_differ_in_more_are_left_out_or_warned_of(runs):
    made = section([runs[1.2], runs[2], runs["1B"]], "multiplier")
    assert read(made).run.tolist() == ["fan1.2", "fan2"]
    assert "no run differs from 1B in game.multiplier alone" in str(made.caveats[""][0])
    assert section([runs[1.2], runs["1B"]], "multiplier").caveats[""][0].kind == "Other differences"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "key", "values"),
    [
        (["model=random", "game.stages=contribute,punish", "game.punish.impact=2"], "game.punish.cost", [1, 2]),
        (["model=random", "+study=beliefs"], "game.believe.pay", [0, 2]),
        (["model=random", "game.variant_wording=true"], "game.end_chance", [0, 0.5]),
        (["seats=[random,matcher,grim]"], "seats.0.display_name", [1, 2]),
        (["seats=[random,matcher,grim]"], "seats.2.display_name", [1, 2]),
    ],
)
def test_a_key_has_a_trend_from_its_default_and_in_any_seat(cli, no_report, keys, key, values):
    for value in values:
        cli.ok(*keys, "games=1", "pairings=N", "game.stop_after=1", f"{key}={value}", f"out=at{value}")
    made = section([Path(f"at{value}") for value in values], key)
    assert read(made).value.unique().tolist() == values
    assert not made.caveats


@pytest.mark.slow
def test_a_trend_warns_of_dtypes_and_scales_that_differ_within_it(runs):
    report = gather(open_together([runs[size] for size in ("100M", "1B", "10B")]), trend="parameters")
    for run, dtype in zip(report.runs, ("float32", "Q4_K_M", None), strict=True):
        run.engines = [{"dtype": dtype}]
    report.experiments[0].span = 20
    _, scales, dtypes = trends.section(report).caveats[""]
    assert scales.kind == "Different scales"
    assert "played in Q4_K_M, a server's dtype and float32" in dtypes.text


@pytest.mark.parametrize(
    ("key", "apart"),
    [("model.revision", {"id"}), ("model.adapter", {"id", "revision"}), ("parameters", {"steering.strength"})],
)
def test_checkpoints_of_two_models_are_two_trends_and_so_are_two_strengths(small_model, key, apart):
    config = compose(small_model)

    def checkpoint(n):
        keys = {"id": f"org/m{n}", "revision": f"step{n}", "adapter": f"org/checkpoint-{n}", "display_name": f"M{n}"}
        keys["steering"] = Steering.model_construct(vector="v", strength=n) if key == "parameters" else None
        return config.with_seats([seat.model_copy(update=keys) for seat in config.seats])

    configs = [checkpoint(1), checkpoint(2)]
    assert set(trends._other_settings(configs[0], configs, key)) == apart


@pytest.mark.slow
def test_a_baseline_of_two_models_has_players_as_its_subject(tmp_path):
    rule = "2 if multiplier < 1.5 and label == name else 5"
    (model := tmp_path / "fan.yaml").write_text(json.dumps({"id": "Fan", "rule": rule}), "utf-8")
    keys = [f"model={model}", "opponent=random", "game.players=2", *EXACT]
    runs = [play(tmp_path / value, *keys, f"game.multiplier={value}") for value in ("1.2", "1.6")]
    finding = comparison.baseline_section(gather(open_together(runs), baseline="1.6")).blocks[0].subject
    assert (
        finding == "Compared with multiplier 1.6, a player gives less with multiplier 1.2 (shown in 1 of 4 settings)."
    )


@pytest.mark.parametrize(
    ("chosen", "key", "message"),
    [
        ([1.2], "game.multiplier", "at least two runs"),
        ([1.2, 2], "game.multipler", "Did you mean game.multiplier?"),
        ([1.2, 2], "temperature", "all have 1"),
        ([1.2, 2], "decoding", "values are numbers"),
        ([1.2, 2], "parameters", "names no size"),
    ],
)
def test_what_has_no_trend_is_refused(runs, chosen, key, message):
    with pytest.raises(ValueError, match=message):
        section([runs[name] for name in chosen], key)


@pytest.mark.slow
def test_one_condition_and_groups_of_different_sizes(tmp_path):
    (model := tmp_path / "crowd.yaml").write_text(json.dumps({"id": "Crowd", "rule": "10 - players"}), "utf-8")
    keys = [f"model={model}", "conditions=no_name", "games=1", "game.rounds=2"]
    made = section(
        [play(tmp_path / str(n), *keys, f"game.players={n}", f"pairings={'N' * n}") for n in (2, 5)], "players"
    )
    assert made.blocks[0].subject.endswith(
        "players goes from 2 to 5, Crowd's mean contribution when told no name falls."
    )
    assert read(made)["mean"].tolist() == [8, 5]
    assert read(made)["diff"].isna().all()


@pytest.mark.slow
def test_the_similarity_study_has_a_trend_over_its_labels(tmp_path):
    rule = "(label.split()[5][:-1] | int) // 10 if '%' in label else 4"
    (model := tmp_path / "kin.yaml").write_text(json.dumps({"id": "Kin", "rule": rule}), "utf-8")
    made = section([play(tmp_path / "run", f"model={model}", "study=similarity", *EXACT[:2], "pairings=NNNN")], None)
    assert made.blocks[0].subject.endswith("is 100% similar to you”, Kin's mean contribution rises.")
    np.testing.assert_allclose(read(made)[["value", "mean", "diff"]], [[10 * n, n, n - 4] for n in range(11)])


def test_parameters_are_counted_once_and_not_where_they_are_packed(tmp_path):
    tensors = {name: np.zeros((5, 3), np.float16) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(tensors, tmp_path / "model.safetensors")
    assert count_parameters(tmp_path, {}) == 30
    assert count_parameters(tmp_path, {"tie_word_embeddings": True}) == 15
    save_file(tensors | {"layer.qweight": np.zeros(4, np.int32)}, tmp_path / "model.safetensors")
    assert count_parameters(tmp_path, {}) is None


def test_a_condition_looks_the_same_whichever_others_share_its_figure():
    with figures.drawing({"no_name", "ally", "rival"}):
        assert figures.condition_looks(["rival"])["rival"] == figures.condition_looks(["ally", "rival"])["rival"]
        assert len({look.colour for look in figures.condition_looks(["no_name", "ally", "rival"]).values()}) == 3
