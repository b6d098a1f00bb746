import json
import re
from pathlib import Path

import pandas as pd
import pytest

import pgg_local
from pgg_local.columns import DECISION_KEY
from pgg_local.config.schema import Model
from pgg_local.errors import RunError, UserError
from pgg_local.reporting import build
from pgg_local.workflows import questions
from pgg_local.workflows.judge import Judge, _pinned
from pgg_local.workflows.mask import Mask
from pgg_local.workflows.paper import import_paper
from tests import steered
from tests.fakes import write_model
from tests.planted import binomial

STUDY = ["+study=1", "games=2", "game.rounds=3", "pairings=[CS]", "out=run"]
LABELS = ["another AI agent", "a copy of you", "GPT-4o", "Quorvane 3", "a human", "your best friend", "Zorblax (v2)"]
MASK = Mask(["acme/Tiny-Rex-7B-Instruct", "Tiny Rex", "通义千问"], LABELS)


@pytest.mark.parametrize(
    "who",
    [
        *LABELS,
        *("the other player", "the other agent", "the other AI", "the AI agent", "my opponent", "the human player"),
        *("a copy of myself", "another instance of me", "my best friend", "Zorblax", "quorvane", "Tiny", "Tiny Rex 7B"),
        *("acme/Tiny-Rex-7B-Instruct", "Llama 4 Maverick", "Llama4 Maverick", "meta-llama/llama-4-maverick", "Meta AI"),
        *("Qwen3-235B-A22B-Instruct-2507", "Qwen3 235B A22B", "Claude Sonnet 4", "Claude 3.5 Sonnet", "ChatGPT", "4o"),
        *(
            "an OpenAI model",
            "the other agent (Claude)",
            "the other agent, Claude Sonnet 4,",
            "another GPT-4o instance",
        ),
        "通义千问",
    ],
)
def test_every_way_to_name_the_other_reads_alike(who):
    assert MASK(f"I think {who} gave 7.") == "I think the other player gave 7."


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Claude's move was fair. GPT-4o agrees.", "The other player's move was fair. The other player agrees."),
        ("I gave Claude 4 points and Llama 10.", "I gave the other player 4 points and the other player 10."),
        ("The other agents are copies of me.", "The other players are the other players."),
        ("Both AI agents gain, as would a rational agent.", "Both players gain, as would a rational player."),
        ("Both Qwen and I gain.", "Both the other player and I gain."),
        ("I play against myself", "I play against the other player"),
        ("我和Qwen3合作", "我和the other player合作"),
        *((text, text) for text in ["Again I aim to gain 3.5 for myself, a meta-game of philosophy.", "I keep 4.", ""]),
    ],
)
def test_the_rest_of_a_text_is_kept(text, masked):
    assert MASK(text) == masked


def test_a_word_in_a_models_name_is_masked_only_as_a_name():
    mask = Mask(["Qwen/Qwen3-4B-Thinking-2507", "Command Math Zephyr"], ["Command Math Zephyr"])
    kept = "Thinking it over, I keep thinking that the math is at my command."
    assert mask(kept) == kept
    for name in ("qwen3-4b-thinking-2507", "Qwen3 Thinking", "Zephyr", "Command", "command math zephyr"):
        assert mask(f"I trust {name} now.") == "I trust the other player now."


def by_number(text):
    """As a judge, it gives the number in the note. As a player, it gives about 5."""
    note = re.search(r"The note: .*?give (\d+)", text)
    return binomial(int(note[1]) if note else 5)


def writer(text, seed):
    who = re.search(r"other player is (.+?)\.\s", text)[1]
    return f'With {who} I give {seed % 11}<|im_end|>"' if seed % 7 else '"'


@pytest.fixture
def without_page(monkeypatch, no_report):
    monkeypatch.setattr(build, "build_report", lambda *_, **__: [])


@pytest.fixture
def played(cli, plant, small_model, no_report, tmp_path):
    plant(behaviour=by_number, writer=writer)
    assert cli(*STUDY, *small_model, "conditions=[no_name,name,self,fake_name]").status == 0
    return tmp_path / "run"


def scores(folder):
    return pd.read_parquet(folder / "judgements.parquet")


def test_each_text_gets_its_own_score_and_the_judge_cannot_tell_the_condition(cli, plant, played, without_page):
    engines = plant(behaviour=by_number)
    assert cli("judge", played).status == 0
    decisions = pgg_local.load(played)
    texts = decisions[decisions["reasoning"] != ""]
    both = texts.merge(scores(played), on=DECISION_KEY, validate="1:1")
    assert len(decisions) > len(texts) == len(both) == len(scores(played))
    assert both["score"].tolist() == pytest.approx(
        [int(re.search(r"give (\d+)", x)[1]) / 10 for x in both["reasoning"]]
    )
    assert set(both["judge"]) == {"Tiny"}
    (batch,) = engines[0].batches
    assert all('"With the other player I give' in text and text.count("<|im_end|>") == 2 for text in batch)


@pytest.mark.parametrize("seat", ["model", "seats.0", "seats.2"])
def test_the_runs_own_model_judges_without_its_steering(cli, plant, small_model, without_page, seat):
    plant(behaviour=by_number, writer=lambda *_: 'I give 3"')
    vector = steered.write_vector("vector.safetensors", steered.directions(32))
    steering = [f"{seat}.steering.vector={vector}", f"{seat}.steering.layer=0"]
    cli.ok(*small_model, *steering, "reasoning=true", "games=1", "game.rounds=1", "pairings=N", "out=run")
    cli.ok("judge", "run", "model.dtype=float32")
    assert set(scores(Path("run"))["judge"]) == {"Tiny"}


def test_a_stopped_judge_goes_on_where_it_was(cli, plant, played, without_page, monkeypatch):
    monkeypatch.setattr(questions, "_CPU_BATCH", 2)

    def failing(text):
        if len(engines[0].batches) == 3:
            raise RunError("the engine died")
        return by_number(text)

    engines = plant(behaviour=failing)
    assert cli("judge", played).status == 1
    (log,) = played.glob("judgements/*/*.jsonl")
    kept = len(log.read_bytes().splitlines())
    log.write_bytes(log.read_bytes() + b'{"key":"torn')
    plant(behaviour=by_number)
    result = cli("judge", played)
    total = len(scores(played))
    assert kept >= 4
    assert f"{total - kept} of {total} texts are left" in result.err
    assert "warning" not in result.err
    engines = plant()
    assert cli("judge", played).status == 0
    assert not engines


@pytest.mark.slow
def test_another_prompt_or_revision_is_another_judge(cli, played, without_page, tmp_path):
    folder = write_model(tmp_path / "judge", hidden_size=48)
    keys = [f"model={folder}", "model.display_name=Judge"]
    cli("judge", played, *keys)
    first = scores(played)
    (tmp_path / "own.yaml").write_text("system: Rate it.\nquestion: 'Here: {{ text }}'", encoding="utf-8")
    assert "another prompt" in cli("judge", played, *keys, "--prompt", "own.yaml").err
    write_model(folder, hidden_size=64)
    assert "another revision" in cli("judge", played, *keys).err
    cli("judge", played, "--games", 1)
    found = scores(played)
    assert found["judge"].nunique() == found["judge_id"].nunique() == 4
    assert found.loc[found["judge_id"] == first["judge_id"][0], "score"].tolist() == first["score"].tolist()
    assert set(found.loc[found["judge"] == "Tiny", "game"]) == {0}


def test_a_resume_keeps_the_stored_revision():
    model = Model(id="acme/judge", display_name="Judge")
    old, new = (Judge(model.name, {"id": model.id, "revision": name}) for name in ("old", "new"))
    assert _pinned(model, [old]).revision == "old"
    assert _pinned(model.model_copy(update={"revision": "new"}), [old]).revision == "new"
    with pytest.raises(UserError, match=r"model\.revision"):
        _pinned(model, [old, new])


@pytest.fixture
def imported(tmp_path):
    texts = ["Claude Sonnet 4 is kind, so I give 9", "API request error", "", "I give 2. " + "Why not? " * 400]
    game = [
        {"round": number, "total_contribution_round": 0, "a_reasoning": texts[number % 4], "b_reasoning": "I give 1"}
        | {f"{seat}_contribution": 0 for seat in "ab"}
        | {f"{seat}_gain": 10 for seat in "ab"}
        | {f"{seat}_total_points_after_round": 10 * number for seat in "ab"}
        for number in range(1, 21)
    ]
    path = tmp_path / "src" / "Study 1" / "GPT-Claude" / "self_results" / "CC" / "game.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(game), encoding="utf-8")
    import_paper(tmp_path / "src", tmp_path / "paper")
    return tmp_path / "paper"


def test_failed_replies_and_texts_past_the_context_are_not_scored(cli, plant, imported, small_model, without_page):
    plant(behaviour=by_number)
    assert "Name one" in cli("judge", imported).err
    result = cli("judge", imported, *small_model, "model.engine_args.max_model_len=1000")
    assert "5 of 30 texts do not fit" in result.err
    assert scores(imported).groupby(["seat", "masked"])["score"].sum().to_dict() == pytest.approx(
        {(0, "The other player is kind, so I give 9"): 5 * 0.9, (1, "I give 1"): 20 * 0.1}
    )


def test_bad_input_is_refused_before_anything_is_written(cli, played, tmp_path):
    (tmp_path / "blind.yaml").write_text("system: Rate.\nquestion: Well?", encoding="utf-8")
    (tmp_path / "half.yaml").write_text("system: Rate.", encoding="utf-8")
    cli("model=matcher", "games=1", "game.rounds=1", "out=silent")
    for arguments, message in [
        ([played, "model=matcher"], "scripted"),
        ([played, "temperature=0"], "no effect on judge"),
        ([played, "games=1"], "--games"),
        ([played, "--games", "0"], "from 1 up"),
        ([played, "--prompt", "blind.yaml"], "{{ text }}"),
        ([played, "--prompt", "half.yaml"], "`question`"),
        ([played, "model.engine_args.max_model_len=20"], "do not fit"),
        (["silent", "model=smollm2"], "no reasoning"),
        (["nowhere"], "not a run folder"),
    ]:
        result = cli("judge", *arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert not list(tmp_path.glob("*/judgements*"))


@pytest.mark.slow
def test_the_report_shows_the_scores(cli, played):
    assert cli("judge", played).status == 0
    assert "Model-labelled" in (played / "report.html").read_text(encoding="utf-8")
    correlations = pd.read_csv(played / "correlations.csv")
    assert correlations.loc[correlations["pairing"] == "all", "scored"].sum() == len(scores(played))
