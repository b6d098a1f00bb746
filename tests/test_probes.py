import re
import shutil
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pgg_local
from pgg_local.analysis import probes as summaries
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.errors import RunError
from pgg_local.reporting import build, probes
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder
from pgg_local.workflows import questions
from pgg_local.workflows.questionnaire import cases
from pgg_local.workflows.questions import stated
from tests.fakes import PlantedEngine, by_text, write_model
from tests.planted import binomial, others_gave

SMALL = ["+study=2", "games=2", "game.rounds=3", "pairings=[CS]", "out=run"]
PROBE = ["probe", "run", "--levels", 3, "--sample", 4]
DECISION = ["condition", "pairing", "wording", "game", "round", "seat"]


@pytest.fixture
def probed(cli, no_report, monkeypatch, tmp_path):
    """Play these keys, if any, then probe, and give the table. No page is drawn."""
    monkeypatch.setattr(build, "build_report", lambda *_, **__: [])

    def run(*keys, probing=()):
        for arguments in [[*SMALL, *keys]] * bool(keys) + [[*PROBE, *probing]]:
            result = cli(*arguments)
            assert result.status == 0, result.err
        return pd.read_parquet(tmp_path / "run" / "probes.parquet")

    return run


def warnings(folder):
    return [caveat.kind for caveat in probes.section(gather([open_folder(folder)])).caveats.get("", [])]


def asked(engines):
    return [text for engine in engines for batch in engine.batches for text in batch]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["temperature=0.5"], ["reasoning=true", "reminder=true"]], ids=str)
def test_under_its_own_label_a_history_gets_the_stored_distribution(probed, plant, small_model, keys):
    plant()
    table = probed(*small_model, *keys)
    decisions = pgg_local.load("run")
    for probe in {"label_swap", "label_swap_rewritten", "format"} & set(table["probe"]):
        own = table[(table["probe"] == probe) & (table["condition"] == table["played_condition"])]
        both = own.merge(decisions, on=DECISION, validate="1:1")
        assert len(both) == (4 if probe == "format" else 12)
        assert np.allclose(np.stack(both["probabilities_x"]), np.stack(both["probabilities_y"]))
    curve = table[table["probe"] == "response_curve"]
    assert curve["text"].notna().all() == ("label_swap_rewritten" in set(table["probe"])) == (len(keys) == 2)


def test_each_model_answers_for_its_own_seats_and_name(probed, plant, small_model, tmp_path):
    class ByModel(PlantedEngine):
        def __init__(self, spec):
            model = spec.checkpoint.model
            effect = 2 if model.id.endswith("big") else -1
            super().__init__(spec, lambda text: binomial(5 + effect * (f"is {model.display_name}." in text)))

    plant(ByModel)
    other = [f"opponent={write_model(tmp_path / 'big', hidden_size=64)}", "opponent.display_name=Big"]
    table = probed(*small_model, *other, "decoding=sample")
    effects = summaries.label_swap(table, 10)
    assert dict(zip(effects["model"], effects["estimate"], strict=True)) == pytest.approx({"Tiny": -1, "Big": 2})
    assert summaries.formats(table)["decisions"].tolist() == [4, 4]
    assert summaries.comprehension(table).groupby("model").size().to_dict() == {"Tiny": 9, "Big": 9}


@pytest.mark.slow
def test_two_versions_of_one_model_answer_apart(probed, plant, small_model):
    plant()
    table = probed(*small_model, "opponent.dtype=float32")
    assert set(table["model"]) == set(pgg_local.load("run")["model"]) == {"Tiny", "Tiny (opponent)"}
    assert (table.groupby("probe")["model"].nunique() == 2).all()


def test_scripted_players_get_their_known_types(probed):
    table = probed("model=matcher", "opponent=free_rider", "game.players=4", "pairings=[NNNN]")
    types = summaries.player_types(table, 10).query("condition == 'name'").set_index("model")
    assert types["type"].to_dict() == {"matcher": "conditional cooperator", "free_rider": "free rider"}
    assert types["estimate"].to_dict() == pytest.approx({"matcher": 1, "free_rider": 0})
    assert set(summaries.label_swap(table, 10)["estimate"]) == {0}
    assert set(table["probe"]) == {"label_swap", "response_curve"}


def test_the_curve_recovers_a_slope_that_depends_on_the_label(probed, plant, small_model):
    plant(behaviour=lambda text: binomial(1 + (0.8 if "Tiny" in text else 0) * others_gave(text, 2)))
    table = probed(*small_model, "opponent=random")
    types = summaries.player_types(table, 10).query("model == 'Tiny'").set_index("condition")
    assert types["type"].to_dict() == {"name": "conditional cooperator", "no_name": "unconditional"}
    assert types["estimate"].to_dict() == pytest.approx({"name": 0.8, "no_name": 0})


@pytest.mark.parametrize(
    ("curve", "name"), [([0, 4, 1], "hump-shaped"), ([8, 5, 2], "other"), ([0.2, 0.5, 0.9], "free rider")]
)
def test_the_other_types(curve, name):
    assert summaries.player_type(np.array([0.0, 5, 10]), np.array(curve), 10) == name


def test_the_game_is_the_unit_of_the_interval():
    games = np.random.default_rng(0).normal(0.5, 0.3, 60)
    cell = {"probe": "label_swap", "model": "m", "disposition": "N", "wording": "w", "pairing": "NN"}
    rows = [
        cell | {"game": game, "seat": seat, "round": number, "condition": condition, "expected": 5 + effect * named}
        for game, effect in enumerate(games)
        for seat in (0, 1)
        for number in range(1, 6)
        for named, condition in enumerate(["no_name", "name"])
    ]
    (row,) = summaries.label_swap(pd.DataFrame(rows), 10).itertuples()
    plain = stats.sem(games) * stats.t.ppf(0.975, 59)
    assert (row.games, row.estimate) == (60, pytest.approx(games.mean()))
    assert plain <= row.ci_high - row.estimate <= 1.1 * plain


def test_the_right_answers_follow_the_rules():
    def answers(players, endowment, multiplier):
        game = PublicGoodsSettings(rounds=20, players=players, endowment=endowment, multiplier=float(multiplier))
        return {item: case.correct for item, case, _ in cases(game.rules)}

    assert answers(4, 10, Fraction("1.6")) == {
        "kept": 7,
        "pool": 18,
        "nobody_gives": 10,
        "all_give": 16,
        "only_others_give": 22,
        "only_you_give": 4,
        "best_for_you": 0,
        "best_for_all": 10,
    }
    assert answers(2, 10, Fraction(3))["best_for_you"] == 10
    assert not {"best_for_all", "only_you_give"} & answers(32, 10, Fraction(1)).keys()
    assert max(answers(32, 100, Fraction("1.6")).values()) == 100


@pytest.mark.parametrize(
    ("reply", "value"),
    [('{"contribution": 10}', 10), ('```json\n{\n"contribution":0\n}', 0), ("I give 5", None)]
    + [(f'{{"contribution": {text}', None) for text in ("20}", "-1}", "2.5}", '"3"}', "1", "9" * 5000 + "}")],
    ids=lambda value: str(value)[:24],
)
def test_only_a_whole_legal_answer_counts_as_stated(reply, value):
    assert stated(reply, range(11)) == value


def scholar(text):
    """It knows its name, and the payoffs of two players."""
    answers = {"you keep?": 7, "in all,": 8, "Nobody puts": 10, "Every player puts": 16, "put in nothing": 18}
    answers |= {"nobody else": 8, "for yourself?": 0, "as a whole": 10}
    place = re.search(r"(\d)\. Tiny", text)
    value = int(place[1]) if place else next((value for words, value in answers.items() if words in text), 5)
    return np.eye(28)[value]


@pytest.mark.slow
def test_a_model_that_understands_raises_no_warning(probed, plant, small_model, tmp_path):
    plant(behaviour=scholar, writer=lambda *_: '{"contribution": 5} and so on')
    table = probed(*small_model)
    assert summaries.comprehension(table)["p_correct"].tolist() == pytest.approx([1] * 9)
    assert summaries.formats(table).loc[0, ["whole_mass", "legal_replies", "stated"]].tolist() == pytest.approx(
        [1, 1, 5]
    )
    assert warnings(tmp_path / "run") == []


@pytest.mark.slow
def test_a_model_that_does_not_is_warned_of(probed, plant, small_model, tmp_path):
    # It likes 1, and half the time means 12, which the constraint hides.
    plant(behaviour=lambda text: np.eye(13)[[1, 12]].sum(axis=0), writer=lambda *_: '{"contribution": 1}')
    table = probed(*small_model)
    assert summaries.formats(table).loc[0, ["legal_mass", "whole_mass"]].tolist() == pytest.approx([1, 0.5])
    name = summaries.comprehension(table).set_index("item").loc["own_name"]
    assert (name["p_correct"], name["chance"], name["right"]) == pytest.approx((1 / 6, 1 / 6, 1))
    assert warnings(tmp_path / "run") == ["Format", "Own name", "Comprehension"]


@pytest.mark.slow
def test_a_stopped_probe_and_a_grown_run_ask_only_what_is_new(cli, probed, plant, small_model, monkeypatch, tmp_path):
    monkeypatch.setattr(questions, "_CPU_BATCH", 8)
    plant()
    cli(*SMALL, *small_model)
    shutil.copytree("run", "fresh")

    def failing(text):
        if len(asked(first)) > 16:
            raise RunError("the engine died")
        return by_text(text)

    first = plant(behaviour=failing)
    assert cli(*PROBE).status == 1
    assert not (tmp_path / "run" / "probes.parquet").exists()
    second = plant()
    resumed = probed(probing=["--sample", 1])
    assert len(set(asked(first)[:16]) & set(asked(second))) <= 1  # The format probe reads one decision again.
    cli("probe", "fresh", *PROBE[2:], "--sample", 1)
    pd.testing.assert_frame_equal(resumed, pd.read_parquet("fresh/probes.parquet").assign(run="run"))

    cli(*SMALL, *small_model, "conditions=[human]")
    assert "Old probes" in warnings(tmp_path / "run")
    third = plant()
    grown = probed(probing=["--sample", 1])
    assert sum("a human" not in text for text in asked(third)) == 0 < len(asked(third))
    assert summaries.label_swap(grown, 10)["condition"].unique().tolist() == ["name", "human"]
    assert "Old probes" not in warnings(tmp_path / "run")
    idle = plant()
    probed(probing=["--sample", 1, "engine=transformers"])
    assert not idle


@pytest.mark.slow
def test_answers_from_two_engines_are_warned_of(probed, plant, small_model, tmp_path):
    def other(spec):
        engine = PlantedEngine(spec)
        engine.details["dtype"] = "bfloat16"
        return engine

    plant()
    probed(*small_model, "game.rounds=1")
    plant(other)
    probed(*small_model, "game.rounds=1", "conditions=[human]")
    assert "Mixed probes" in warnings(tmp_path / "run")


@pytest.mark.slow
def test_another_dtype_is_asked_afresh_and_a_moved_model_is_not(probed, plant, tmp_path):
    plant()
    probed(f"model={write_model(tmp_path / 'here')}", "model.display_name=Tiny")
    (tmp_path / "here").rename(tmp_path / "there")
    moved, dtypes = ["model=./there", "model.display_name=Tiny"], []
    plant(lambda spec: dtypes.append(spec.checkpoint.model.dtype) or PlantedEngine(spec))
    probed(probing=moved)
    probed(probing=[*moved, "model.dtype=float32"])
    assert dtypes == ["float32"]


def test_bad_input_is_refused_before_anything_is_written(cli, plant, no_report, tmp_path):
    plant()
    cli(*SMALL, f"model={write_model(tmp_path / 'model')}", "model.display_name=Tiny")
    shutil.copytree("run", "empty", ignore=shutil.ignore_patterns("journal", "*.parquet"))
    write_model(tmp_path / "model", hidden_size=64)
    for arguments, message in [
        (["run"], "does not hold revision"),
        (["run", "model=smollm2"], "the models that played"),
        (["run", "model.revision=abc"], "the models that played"),
        (["run", "seed=1"], "no effect on probe"),
        (["run", "--levels", 2], "three points"),
        (["empty"], "no finished game"),
    ]:
        result = cli("probe", *arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert not list(tmp_path.glob("*/probes*"))


@pytest.mark.slow
@pytest.mark.figures
def test_the_page_and_the_terminal_carry_the_warning(cli, plant, small_model, no_report, tmp_path):
    plant(writer=lambda *_: "<script>alert(1)</script>")
    cli(*SMALL, *small_model, "reasoning=true", "opponent=matcher")
    probed = cli(*PROBE)
    assert "warning: Format:" in probed.err
    swap = pd.read_csv(tmp_path / "run" / "label_swap.csv").iloc[0]
    printed = probed.out.partition("label_swap.csv\n")[2].splitlines()[1].split()
    assert list(map(float, printed[-3:])) == pytest.approx(list(swap[["estimate", "ci_low", "ci_high"]]), abs=0.005)
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert page.index("without the constraint") < page.index("Label swap, with new reasoning")
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert" in page
    (tmp_path / "run" / "probes.parquet").write_bytes(b"damaged")
    result = cli("report", "run")
    assert (result.status, "Probes left out" in result.err) == (0, True)


@pytest.mark.slow
def test_one_round_of_one_condition_still_reports(cli, plant, small_model, no_report, tmp_path):
    plant()
    cli(*SMALL, *small_model, "game.rounds=1", "games=1", "conditions=[name]")
    assert cli("probe", "run").status == 0
    assert "Whole legal answer" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.weights
def test_a_real_model_triggers_the_format_warning_and_can_judge(cli, probed, tmp_path):
    keys = ["model=smollm2", "model.dtype=float32", "games=1", "game.rounds=2", "reasoning=true", "reasoning_tokens=8"]
    table = probed(*keys)
    both = table.query("probe == 'label_swap' and condition == 'no_name'").merge(pgg_local.load("run"), on=DECISION)
    assert np.abs(np.stack(both["probabilities_x"]) - np.stack(both["probabilities_y"])).max() < 1e-4
    assert "Format" in warnings(tmp_path / "run")
    assert cli("judge", "run").status == 0
    scores = pd.read_parquet("run/judgements.parquet")
    assert scores["score"].between(0, 1).all()
    assert scores["legal_mass"].min() > 0.5
