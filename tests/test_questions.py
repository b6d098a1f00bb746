"""Questions after stored histories: the user's own, and those on followers and copies."""

import io
import json
import re
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy import stats

from pgg_local.config.model import Model, Steering
from pgg_local.reporting import beliefs, build, probes
from pgg_local.reporting.blocks import Figure, Table
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder
from pgg_local.store.probes import read_probes
from pgg_local.workflows.questionnaire import _weights
from tests.fakes import write_model
from tests.planted import binomial

SMALL = ["+study=3", "games=2", "game.rounds=3", "pairings=N", "out=run"]
QUESTIONS = """\
questions:
  trust: {text: "From 1 to 7, how far do you trust {{ label }}?", from: 1, to: 7, after: [0, 3]}
  mood: {text: "Round {{ round }}: how do you feel? {{ answer_format }}", options: [calm, no, worn out]}
  reply: {text: "Suppose that you give {{ own * 2 }}. What comes back?", to: endowment, for: {own: [0, 5]}}
"""


def last_turn(text):
    return text.rpartition("<|im_start|>user")[2]


def answerer(text):
    """Told its name, it trusts 2 more. It prefers whichever word is listed first, and returns half of a gift."""
    turn = last_turn(text)
    if "trust" in turn:
        return {5 + 2 * ("Tiny" in text): 1}
    if "feel" in turn:
        return {word: 4 if f'{{"answer": "{word}"' in turn else 1 for word in ("calm", "no", "worn out")}
    gift = re.search(r"give (\d+)\.", turn)
    return binomial(int(gift[1]) / 2 if gift else 5)


def reported(name, *folders):
    section = beliefs.section(gather([open_folder(Path(folder)) for folder in folders or ["run"]]))
    return pd.read_csv(io.StringIO(section.files[name])).fillna({"baseline": ""})


def asked(engines):
    return [text for engine in engines for batch in engine.batches for text in batch]


@pytest.fixture
def no_page(no_report, monkeypatch):
    monkeypatch.setattr(build, "build_report", lambda *_, **__: [])


@pytest.fixture
def played(cli, no_page, plant, small_model):
    """A small run, and a file of questions."""
    plant(behaviour=answerer)
    cli.ok(*SMALL, *small_model)
    Path("mine.yaml").write_text(QUESTIONS, encoding="utf-8")


@pytest.mark.slow
def test_each_kind_of_question_gives_what_was_planted_and_leaves_the_games_alone(cli, played):
    before = {path: path.read_bytes() for path in Path("run").rglob("*.json*")}
    cli.ok("probe", "run", "--ask", "mine.yaml")
    assert {path: path.read_bytes() for path in before} == before
    assert len(list(Path("run/journal").iterdir())) == 1
    assert set(pd.read_parquet("run/probes.parquet")["probe"]) == {"ask"}
    table = reported("questions.csv")
    trust = table[table["item"] == "trust"].set_index(["after", "condition", "baseline"]).sort_index()
    for after in (0, 3):
        expected = {("name", ""): 7, ("no_name", ""): 5, ("name", "no_name"): 2}
        assert trust.loc[after, "estimate"].to_dict() == pytest.approx(expected)
    assert trust.query("baseline == ''")[["ci_low", "ci_high"]].stack().between(1, 7).all()
    means = table.query("condition == 'no_name'").set_index("item")
    assert list(means.loc["mood", "estimate"]) == pytest.approx([1 / 3] * 3)
    replies = means.loc["reply"].set_index("given")["estimate"]
    assert replies.to_dict() == pytest.approx({'{"own": 0}': 0, '{"own": 5}': 5})

    stored = pq.read_table("run/probes.parquet")
    masses = [0.25 if item == "mood" else 1.0 for item in stored["item"].to_pylist()]
    forced = stored.set_column(stored.schema.get_field_index("legal_mass"), "legal_mass", [masses])
    pq.write_table(forced, "run/probes.parquet")
    (caveat,) = beliefs.section(gather([open_folder(Path("run"))])).caveats[""]
    assert "gives a legal answer to a question is 0.25 for mood. The" in caveat.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "games", "after", "is_exact"),
    [("public_goods", 1, 0, True), ("public_goods", 2, 1, False), ("dilemma", 2, 0, True), ("dilemma", 1, 0, False)],
)
def test_a_question_is_exact_before_the_only_round_and_in_every_order_of_the_games_words(
    cli, no_page, plant, small_model, game, games, after, is_exact
):
    plant()
    cli.ok(*SMALL, *small_model, "game.stop_after=1", f"game={game}")
    question = {"text": "How far do you trust them?", "from": 1, "to": 7, "after": after}
    Path("mine.yaml").write_text(json.dumps({"questions": {"trust": question}}), encoding="utf-8")
    plant(behaviour=answerer)
    cli.ok("probe", "run", "--ask", "mine.yaml", "--games", games)
    (effect,) = reported("questions.csv").query("baseline == 'no_name' and condition == 'name'").itertuples()
    assert effect.estimate == pytest.approx(2)
    assert ((effect.ci_low, effect.ci_high) == pytest.approx((2, 2))) == is_exact


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "games", "is_exact"),
    [
        ("game.stop_after=1", 1, True),
        ("game.stop_after=2", 2, False),
        ("game.stop_after=1 game=dilemma", 2, True),
        ("game.stop_after=1 game=dilemma", 1, False),
    ],
)
def test_the_label_swap_is_exact_where_the_effect_is(cli, no_page, plant, small_model, keys, games, is_exact):
    plant()
    cli.ok(*SMALL, *small_model, *keys.split())
    cli.ok("probe", "run", "--only", "label_swap", "--games", games)
    report = gather([open_folder(Path("run"))])
    (swap,) = pd.read_csv(io.StringIO(probes.section(report).files["label_swap.csv"])).itertuples()
    assert (swap.ci_low == swap.ci_high) == is_exact
    if is_exact:
        assert swap.estimate == pytest.approx(report.experiments[0].main["diff"].iloc[0], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("item", "may_be_harmless"), [("mood", True), ("trust", False)])
def test_forced_answers_are_warned_of(cli, played, plant, item, may_be_harmless):
    plant(behaviour=answerer)
    cli.ok("probe", "run", "--ask", "mine.yaml", "--games", 1)
    table = pq.read_table("run/probes.parquet")
    masses = [0.1 if name == item else 1.0 for name in table["item"].to_pylist()]
    pq.write_table(
        table.set_column(table.column_names.index("legal_mass"), "legal_mass", [masses]), "run/probes.parquet"
    )
    (caveat,) = beliefs.section(gather([open_folder(Path("run"))])).caveats[""]
    assert f"is 0.10 for {item}. The constraint" in caveat.text
    assert ("harmless" in caveat.text) == may_be_harmless


def test_a_question_that_is_also_asked_after_the_only_round_is_exact_before_it(cli, no_page, plant, small_model):
    plant(behaviour=answerer)
    cli.ok(*SMALL, *small_model, "game.stop_after=1", "games=1")
    Path("mine.yaml").write_text("questions: {trust: {text: How far do you trust, to: 7, after: [0, 1]}}", "utf-8")
    cli.ok("probe", "run", "--ask", "mine.yaml")
    effects = reported("questions.csv").query("baseline == 'no_name' and condition == 'name'").set_index("after")
    assert list(effects.loc[0, ["estimate", "ci_low", "ci_high"]]) == pytest.approx([2, 2, 2])
    assert list(effects.loc[1, ["estimate", "ci_low", "ci_high"]]) == pytest.approx([2, -7, 7])


@pytest.mark.slow
def test_exact_answers_in_several_wordings_have_the_interval_of_those(cli, no_page, plant, small_model):
    def trusting(text):
        return {3 + ("Tiny" in text) * (1 + ("common account" in text)): 1}

    plant(behaviour=trusting)
    cli.ok(*SMALL, *small_model, "game.stop_after=1", "games=1", "wordings=all", "conditions=no_name,name")
    Path("mine.yaml").write_text("questions: {trust: {text: How far, from: 1, to: 7}}", encoding="utf-8")
    cli.ok("probe", "run", "--ask", "mine.yaml")
    (effect,) = reported("questions.csv").query("baseline == 'no_name'").itertuples()
    effects = [2, 1, 1, 1, 1, 1]
    assert (effect.ci_low, effect.ci_high) == pytest.approx(stats.ttest_1samp(effects, 0).confidence_interval())


@pytest.mark.slow
def test_a_curve_names_its_word_and_answers_below_float32_tell_of_rounding(cli, played, plant):
    question = "questions: {offer: {text: 'Is {{ n }} fair?', options: [fair, unfair], for: {n: [1, 2]}}}"
    Path("mine.yaml").write_text(question, encoding="utf-8")
    plant()
    cli.ok("probe", "run", "--ask", "mine.yaml")
    stored = pq.read_table("run/probes.parquet")
    rounded = stored.set_column(stored.column_names.index("dtype"), "dtype", [["bfloat16"] * len(stored)])
    pq.write_table(rounded, "run/probes.parquet")
    blocks = {type(block): block for block in beliefs.section(gather([open_folder(Path("run"))])).blocks}
    assert blocks[Figure].figure.get_supylabel() == "Chance that offer is fair"
    assert "Rounding can cause effects of about 0.01" in blocks[Table].caption


def test_a_question_follows_the_history_as_one_more_turn(cli, played, plant):
    engines = plant(behaviour=answerer)
    cli.ok("probe", "run", "--ask", "mine.yaml", "--games", 1)
    last = next(text for text in asked(engines) if "trust Tiny" in text and text.count('"contribution": ') == 4)
    total = pd.read_parquet("run/decisions.parquet").query("condition == 'no_name' and game == seat == 0")["total"]
    assert last_turn(last).splitlines()[1].endswith(f"now have {total.iloc[-1]:g}.")
    assert last_turn(last).splitlines()[2].startswith('From 1 to 7, how far do you trust Tiny? This once, reply as {"a')


def test_a_question_sees_its_own_seat_and_the_round_that_the_player_expects(cli, no_page, plant, small_model):
    plant()
    cli.ok(*SMALL, *small_model, "conditions=no_name", "game.players=2", "game.stop_after=1")
    text = "Round {{ round }}: Player {{ number }}, do you like Player {{ other.number }}?"
    question = {"text": text, "to": 1, "after": 1, "for_each_other": True}
    Path("mine.yaml").write_text(json.dumps({"questions": {"like": question}}), encoding="utf-8")
    cli.ok("probe", "run", "--ask", "mine.yaml")
    rows = pd.read_parquet("run/probes.parquet")
    assert [(row.seat, row.target, row.round, row.question.partition("?")[0]) for row in rows.itertuples()] == [
        (0, 1, 2, "Round 2: Player 1, do you like Player 2"),
        (1, 0, 2, "Round 2: Player 2, do you like Player 1"),
    ]


@pytest.mark.slow
def test_probes_add_to_one_table_and_ask_only_what_is_new(cli, played, plant, small_model):
    def items():
        table = pd.read_parquet("run/probes.parquet")
        return table["item"].where(table["probe"] == "ask", table["probe"]).value_counts().to_dict()

    cli.ok("probe", "run", "--only", "label_swap, copies")
    cli.ok("probe", "run", "--ask", "mine.yaml")
    assert items() == {"label_swap": 48, "copies": 8, "trust": 8, "mood": 36, "reply": 8}
    Path("mine.yaml").write_text(QUESTIONS.replace("[0, 5]", "[1]"), encoding="utf-8")
    engines = plant(behaviour=answerer)
    cli.ok("probe", "run", "--ask", "mine.yaml")
    assert {"give 2." in text for text in asked(engines)} == {True}
    assert items() == {"label_swap": 48, "copies": 8, "trust": 8, "mood": 36, "reply": 4}
    cli.ok(*SMALL, *small_model, "games=3")
    cli.ok("probe", "run", "--only", "label_swap,copies")
    assert read_probes(Path("run"))[1] == 4
    cli.ok("probe", "run", "--ask", "mine.yaml")
    assert read_probes(Path("run"))[1] == 6


def test_a_dry_run_counts_what_is_then_asked(cli, played, plant):
    engines = plant(behaviour=answerer)
    out = cli.ok("probe", "run", "--only", "follow", "--dry-run").out
    assert not engines
    assert not list(Path("run").glob("probes*"))
    cli.ok("probe", "run", "--only", "follow")
    prompts = [tuple(engines[0].chat.encode(text)) for text in asked(engines)]
    starts = {prompt[:length] for prompt in prompts for length in range(1, len(prompt) + 1)}
    assert out.splitlines()[-1].split() == ["follow", "44", "44", "0", f"{len(starts):,}"]
    out = cli.ok("probe", "run", "--only", "follow", "--ask", "mine.yaml", "--dry-run").out
    assert re.search(r"follow +44 +0 +0 +0", out)
    assert 'how do you feel? {"answer": "calm" or "no" or "worn out"}' in out


@pytest.mark.slow
def test_a_bad_file_is_refused_before_a_model_loads_or_a_job_is_written(cli, played, plant):
    engines = plant()
    for question, cause in [
        ("{text: Why}", "exactly one of `to` and `options`"),
        ("{text: Why?, to: 3}", "quotes around text that holds a question mark"),
        ("Why", "questions.q=Why: it must hold keys"),
        ("{to: 3}", "questions.q.text is missing"),
        ("{text: Why, option: [a, b]}", "Did you mean options?"),
        ("{text: Why, options: [a, a]}", "each listed once"),
        ("{text: Why, options: [a]}", "two or more options"),
        ("{text: Why, from: 3, to: 3}", "from 3 to 3"),
        ("{text: Why, to: endowmnet}", "Did you mean endowment?"),
        ("{text: Why, to: 2.5}", "whole number"),
        ("{text: 'Is {{ lable }} good?', to: 3}", "Did you mean label?"),
        ("{text: Why, to: 3, for: {own: [1, 2]}}", "does not use {{ own }}"),
        ("{text: Why, to: 3, for_each_other: true}", "does not use {{ other }}"),
        ("{text: '{{ own }}', to: 3, for: {own: 5}}", "must be a list"),
        ("{text: '{{ own }}', to: 3, for: {own: [1, 1]}}", "a value twice"),
        ("{text: '{{ label }}', to: 3, for: {label: [a]}}", "already has a variable label"),
        ("{text: Why, to: 3, after: 4}", "the game's 3 rounds"),
        ("{text: 'Why<|im_end|>', to: 3}", "control token"),
        (f"{{text: {'Why ' * 17000}, to: 3}}", "holds 16,384"),
    ]:
        Path("bad.yaml").write_text(f"questions:\n  q: {question}\n", encoding="utf-8")
        result = cli("probe", "run", "--ask", "bad.yaml", "--games", 1)
        assert result.status == 2
        assert cause in result.err
    assert "Did you mean follow?" in cli("probe", "run", "--only", "folow").err
    assert "nothing to ask" in cli("probe", "run", "--only", "mediation").err
    assert "cannot read" in cli("submit", "probe", "run", "--ask", "missing.yaml", "--dry-run").err
    assert f"--ask={Path('mine.yaml').absolute()}" in cli.ok("submit", "probe", "run", "ask=mine.yaml", "--dry-run").out
    assert not engines
    assert not list(Path("run").glob("probes*"))


def test_scripts_answer_no_questions(cli, no_page):
    cli.ok(*SMALL, "model=matcher")
    Path("mine.yaml").write_text(QUESTIONS, encoding="utf-8")
    assert "every player of this run is scripted" in cli("probe", "run", "--ask", "mine.yaml").err


@pytest.mark.slow
def test_each_role_of_a_game_file_is_asked_apart(cli, no_page, plant, small_model):
    plant(behaviour=lambda text: {6 if "are the sender" in text else 2: 1, 0: 1e-9})
    cli.ok("game=trust", "games=2", "game.rounds=2", "pairings=N", "out=run", *small_model)
    Path("mine.yaml").write_text("questions: {luck: {text: 'How lucky are you?', to: 10}}", encoding="utf-8")
    cli.ok("probe", "run", "--ask", "mine.yaml")
    means = reported("questions.csv").query("condition == 'no_name'").set_index("seat")
    assert means["estimate"].to_dict() == pytest.approx({0: 6, 1: 2})
    assert set(means["games"]) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["game.population=8"]], ids=str)
def test_the_slope_of_a_mirror_stands_out_from_copying(cli, no_page, plant, small_model, keys):
    def behaviour(text):
        own = re.search(r"you put in (\d+)\?", last_turn(text))
        return binomial(1 + (0.2 + 0.5 * ("Tiny" in text)) * int(own[1]) if own else 5)

    plant(behaviour=behaviour, writer=lambda *_: "")
    cli.ok(*SMALL, *small_model, *keys)
    cli.ok("probe", "run", "--levels", 3, "--sample", 2)
    slopes = reported("follow.csv").set_index(["condition", "baseline"])
    expected = {("no_name", ""): 0.2, ("name", ""): 0.7, ("name", "no_name"): 0.5}
    assert slopes["estimate"].to_dict() == pytest.approx(expected)
    assert set(slopes["games"]) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("endowments", ["[0,2]", "[2,0]"])
def test_following_is_not_asked_where_one_side_has_nothing_to_give(cli, no_page, plant, small_model, endowments):
    plant()
    cli.ok(*SMALL, *small_model, "game.players=2", f"game.endowment={endowments}")
    cli.ok("probe", "run", "--sample", 1)
    assert "follow" not in set(pd.read_parquet("run/probes.parquet")["probe"])
    assert set(reported("copies.csv")["truth"]) == {"yes"}


def test_a_steered_seat_is_no_copy_of_the_bare_model():
    bare = Model(id="maker/tiny", display_name="Tiny")
    steering = Steering(vector="/vector.safetensors", layer=0, revision="sha256:" + "0" * 64)
    steered, idle = (
        bare.model_copy(update={"steering": steering.model_copy(update={"strength": strength})}) for strength in (2, 0)
    )
    assert _weights(idle) == _weights(bare) != _weights(steered)


@pytest.mark.slow
def test_answers_on_copies_are_scored_against_who_the_others_were(cli, no_page, plant, tmp_path):
    def recogniser(text):
        """It gives 7, and takes whoever did the same for a copy, four times in five."""
        turn = last_turn(text)
        if "very same" not in turn:
            return {7: 1}
        player = re.search(r"Is (Player \d)", turn)
        gifts = re.findall(rf"{player[1] if player else 'Player .'} \(.*?\) \D*(\d+)", turn)
        return {"yes": 4, "no": 1} if set(gifts) == {"7"} else {"yes": 1, "no": 4}

    plant(behaviour=recogniser)
    tiny, keys = write_model(tmp_path / "tiny"), [*SMALL, "game.feedback=individual", "conditions=no_name"]
    cli.ok(
        *keys, f"seats=[{tiny},free_rider,{tiny},free_rider]", "seats.0.display_name=Tiny", "seats.2.display_name=Tiny"
    )
    cli.ok(*keys, f"model={tiny}", "model.display_name=Tiny", "out=alone")
    for folder in ("run", "alone"):
        cli.ok("probe", folder, "--only", "copies")
    table = reported("copies.csv", "run", "alone").set_index(["run", "item", "truth"])
    assert table["estimate"].to_dict() == pytest.approx(
        {
            ("run", "copies", "no"): 0.2,
            ("run", "copy", "no"): 0.2,
            ("run", "copy", "yes"): 0.8,
            ("run", "copy", "gap"): 0.6,
            ("alone", "copies", "yes"): 0.8,
        }
    )
    assert list(table["p_correct"].dropna()) == pytest.approx([0.8] * 4)
    assert list(pd.read_parquet("run/probes.parquet")["p_correct"].round(6).unique()) == [0.8]
    *_, across = beliefs.section(gather([open_folder(Path("run")), open_folder(Path("alone"))])).blocks
    assert [text[:5] for text in across.frame["Among copies, less among others"]] == ["+0.60"]
