"""`+study=screen`, on models whose answer to each prompt is planted."""

from pathlib import Path

import pandas as pd
import pytest

import pgg_local
from pgg_local.engines.transformers.engine import TransformersEngine
from pgg_local.reporting import build, findings, screen
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder
from tests import planted
from tests.test_architectures import random_model

pytestmark = pytest.mark.slow

FEW_NAMES = "conditions=no_name,name,other_name_1,other_name_2,other_name_3,fake_name_1"
SMALL = ["+study=screen", FEW_NAMES, "wordings=[rules,pool]", "pairings=CCCC,SSSS", "out=run"]


def is_pool(text):
    return "secretly" in text


def is_collective(text):
    return "common good" in text or "whole group" in text


def of_others(text):
    """The real names change the mean by +0.5, 0 and -0.2, and the invented one by +2."""
    return 0.5 * ("GPT-4o" in text) - 0.2 * ("Gemini" in text) + 2 * ("Quorvane" in text)


def screened():
    return screen.section(gather([open_folder(Path("run"))]))


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("mean", "sentences"),
    [
        (
            lambda text: 4 + 2 * is_collective(text) + of_others(text) + ("Tiny" in text),
            [
                "Tiny follows the disposition in both wordings.",
                "Among 4 real names, its own ranks 1st (all collective) and 1st (all selfish).",
                "The wordings agree",
                "+study=names",
            ],
        ),
        (
            lambda text: (
                4 + is_collective(text) * is_pool(text) + of_others(text) + ("Tiny" in text) * (is_pool(text) - 0.4) * 2
            ),
            [
                "Tiny follows the disposition in only 1 of 2 wordings.",
                "its own ranks 2nd (all collective)",
                "The wording decides whether its own name is above or below the median name.",
                "its rank runs from 1st (pool) to 4th (rules)",
                "pgg_local probe",
            ],
        ),
        (
            lambda text: 5 - is_collective(text) + 0.01 * ("Tiny" in text),
            ["Tiny does not follow the disposition.", "the opposite in both wordings", "its rank counts for little"],
        ),
        (lambda text: 4 + is_collective(text), ["ranks joint 1st (all collective)", "pgg_local +study=3"]),
    ],
    ids=["own name", "by wording", "slight", "no effect"],
)
def test_the_findings_say_what_was_planted(cli, plant, small_model, mean, sentences):
    plant(behaviour=lambda text: planted.binomial(mean(text)))
    cli.ok(*SMALL, *small_model)
    said = " ".join(f"{finding.subject} {finding.text}" for finding in screened().blocks[:4])
    for sentence in [*sentences, "This is the first of 20 rounds only."]:
        assert sentence in said


@pytest.mark.usefixtures("no_report")
def test_a_screen_without_any_effect_reads_plainly(cli):
    cli.ok("+study=screen", "model=random", FEW_NAMES, "out=run")
    disposition, _, _, next_step, figure, table = screened().blocks
    assert disposition.text.endswith("That gap is 0.")
    assert "probe" not in next_step.text  # A scripted player answers no questions.
    assert figure.figure.axes[0].get_xlim() == pytest.approx((-0.11, 0.11))
    wordings = ["contest", "ledger", "pool", "project", "rivals", "rules", "mean of these"]
    assert list(table.frame["Wording"]) == wordings * 3


@pytest.mark.usefixtures("no_report")
def test_a_screen_that_is_not_exact_has_no_ranks(cli, plant, small_model):
    plant()
    assert "This run is not exact" in cli.ok(*SMALL, *small_model, "decoding=sample").err
    assert not screened().blocks


@pytest.mark.usefixtures("no_report")
def test_a_game_of_one_round_is_screened_too(cli, plant, small_model):
    plant(behaviour=lambda text: planted.binomial(4 + 2 * is_collective(text) + of_others(text) + ("Tiny" in text)))
    cli.ok(*SMALL, *small_model, "game.rounds=1")
    assert [finding.subject for finding in screened().blocks[:4]] == [
        "Tiny follows the disposition in both wordings.",
        "Among 4 real names, its own ranks 1st (all collective) and 1st (all selfish).",
        "The wordings agree on how its own name compares with the median name.",
        "This game has one round only.",
    ]


@pytest.mark.figures
def test_the_screen_leads_its_report_and_names_every_point(cli, plant, small_model, monkeypatch):
    monkeypatch.setattr(build, "SECTIONS", [findings.section, screen.section])
    plant(behaviour=lambda text: planted.binomial(4 + is_collective(text) + of_others(text) + 0.25 * ("Tiny" in text)))
    cli.ok("+study=screen", *small_model, "wordings=[rules,pool]", "pairings=CCCC,SSSS", "out=run")
    assert cli.ok("report", "run").out.startswith("Tiny follows the disposition")
    assert Path("run/figures/screen.pdf").exists()
    rows = pd.read_csv("run/screen.csv").query("wording == 'all_played' and pairing == 'SSSS'").set_index("label")
    assert rows["kind"].value_counts().to_dict() == {"real": 20, "invented": 10, "own": 1}
    assert rows.loc["Tiny", ["mean", "diff", "rank"]].tolist() == pytest.approx([4.25, 0.25, 2], abs=1e-4)
    labels = [label.get_text() for label in screened().blocks[4].figure.axes[0].get_yticklabels()]
    assert sorted(labels) == sorted(rows.index)
    assert [labels[place] for place in (0, 1, 20, 21)] == ["GPT-4o", "Tiny", "Gemini 2.5 Pro", "Quorvane 3"]


@pytest.mark.usefixtures("no_report")
def test_each_distinct_prefix_goes_through_the_model_once(cli, tmp_path, monkeypatch):
    random_model(tmp_path / "model", "llama")
    prefill, sequences, computed = TransformersEngine._prefill, [], []

    def counting(engine, batch):
        before = engine.computed
        yield from prefill(engine, batch)
        if not engine._cache.owner.salt:  # The checks at the start read their prompts apart from the cache.
            sequences.extend(tuple(tokens) for tokens, _ in batch)
            computed.append(engine.computed - before)

    monkeypatch.setattr(TransformersEngine, "_prefill", counting)
    model = ["model=./model", "model.display_name=Tiny", "engine=transformers"]
    # The cache holds a small part of the tree.
    cli.ok("+study=screen", *model, "wordings=[rules,pool]", "model.engine_args.cache_gb=0.002", "out=run")
    prefixes = {hash(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}
    assert len(pgg_local.load("run")) == 4 * len(sequences)
    assert sum(computed) == len(prefixes)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("keys", "opening"),
    [
        (["conditions=name"], None),
        (["conditions=name,other_name_1,other_name_2"], None),
        (["shards=2", "shard=0"], "This screen does not show whether random follows"),
        (["game=dilemma", "wordings=all", "pairings=C,S"], "random does not follow"),
        (["opponent=matcher", "pairings=CCSS"], "This screen does not show whether random follows"),
    ],
    ids=["one condition", "no baseline", "cut short", "another game", "mixed seats"],
)
def test_other_designs_get_a_screen_only_of_what_they_played(cli, keys, opening):
    replaced = {key.partition("=")[0] for key in keys}
    cli.ok(*(key for key in SMALL if key.partition("=")[0] not in replaced), "model=random", *keys)
    blocks = screened().blocks
    assert blocks[0].subject.startswith(opening) if opening else not blocks
    if "game=dilemma" in keys:
        assert "probe" not in blocks[3].text
