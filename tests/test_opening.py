"""Asking a model how it would open its reply, and end its number."""

import itertools
import re
import shlex
from pathlib import Path

import pytest

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.engines import hardware
from pgg_local.store.journal import read_headers
from pgg_local.workflows import describe
from tests.fakes import CHATML, PlantedEngine, small_tokenizer, write_model
from tests.test_templates import HEADER, turns

SMALL = ["model=./model", "model.display_name=Tiny", "games=1", "game.rounds=1", "game.players=2", "pairings=NN"]
SMALL += ["conditions=no_name"]
THINKER = turns(live="<think>")


class Asked(PlantedEngine):
    def write_cold(self, request):
        return self.write([request], 0.0, None)[0]


def following(script):
    """A writer that goes on with `script` from wherever in it the prompt ends."""

    def writer(text, seed):
        written = text.rpartition(HEADER)[2].replace("Done.", "Hm.")
        return script.removeprefix(written) if script.startswith(written) else "Lost."

    return writer


def caveats(folder):
    return {kind: text for header in read_headers(Path(folder)).values() for kind, text in header["caveats"]}


@pytest.mark.parametrize(
    ("source", "script", "marker"),
    [
        (CHATML, "<think>\nHm.\n</think>\n\n{", "<think>"),
        (CHATML, "[THINK]Hm.[/THINK]{", "[THINK]"),
        (CHATML, "\n<answer>\n{", "<answer>"),
        (CHATML, "<|START_RESPONSE|> {", "<|START_RESPONSE|>"),
        (CHATML, "[BEGIN FINAL RESPONSE]\n{", "[BEGIN FINAL RESPONSE]"),
        (THINKER, "<think>Hm.\n</think>\n\n<answer>\n{", "<answer>"),
    ],
)
def test_a_missing_marker_is_named_with_keys_that_mend_it(cli, plant, no_report, source, script, marker):
    write_model(Path("model"), source)
    started = plant(Asked, writer=following(script))
    assert cli(*SMALL, "out=first").err.count("Missing marker") == 1
    warning = caveats("first")["Missing marker"]
    assert f"with {marker}," in warning
    keys = shlex.split(re.search(r"[Ss]et (.*?)\.( If|$)", warning)[1])
    assert cli(*SMALL, *keys, "out=mended").status == 0
    assert caveats("mended") == {}
    assert started[-1].batches[0][0].endswith(f'{HEADER}{script}"contribution": ')


@pytest.mark.parametrize("script", ["{", "```json\n{", "Let me think <b>now</b>.", "<integer>", "[1, 2]", "<3 >", ""])
def test_prose_and_code_are_no_markers(cli, plant, no_report, script):
    write_model(Path("model"))
    plant(Asked, writer=following(script))
    assert cli(*SMALL, "out=run").status == 0
    assert caveats("run") == {}


def test_a_model_that_would_answer_at_once_is_not_made_to_think_in_silence(cli, plant, no_report):
    write_model(Path("model"))
    plant(Asked, writer=following("{"))
    cli(*SMALL, "model.thinking_open=<think>", "out=run")
    assert list(caveats("run")) == ["Forced thinking"]


def chained_model(folder, *texts):
    """Real weights, in which each token of `texts` is almost surely followed by the next."""
    import torch
    import transformers

    write_model(folder, hidden_size=64, num_hidden_layers=1, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    chains = [small_tokenizer().encode(text).ids for text in texts]
    pairs = [pair for chain in chains for pair in itertools.pairwise(chain)]
    for axis, (token, then) in enumerate(pairs):
        model.model.embed_tokens.weight.data[token] = 4 * torch.eye(64)[axis]
        model.lm_head.weight.data[then, axis] = 3
    model.save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "begun"), [(" 1,", "1"), (" 25}", "2"), (" 10}", None), (" 7,", None)])
def test_a_number_that_the_model_would_not_end_legally_is_warned_of(cli, no_report, number, begun):
    chained_model(Path("model"), number)
    assert cli(*SMALL, "engine=transformers", "out=run").status == 0
    warning = caveats("run").get("Overruled answers")
    assert (warning and re.search("after “(.*)”", warning)[1]) == begun


@pytest.mark.slow
def test_the_warning_reaches_the_report_and_asking_changes_no_move(cli, monkeypatch):
    chained_model(Path("model"), "\n<out>")
    keys = [*SMALL, "game.rounds=2", "engine=transformers"]
    cli(*keys, "out=asked")
    assert "with &lt;out&gt;" in Path("asked/report.html").read_text(encoding="utf-8")
    monkeypatch.setattr(describe, "opening_caveats", lambda *arguments: ())
    cli(*keys, "out=unasked")
    asked, unasked = (list(map(list, pgg_local.load(run)["probabilities"])) for run in ("asked", "unasked"))
    assert asked == unasked


@pytest.mark.slow
@pytest.mark.parametrize("command", ["judge", "probe"])
def test_a_warning_about_a_model_that_is_asked_later_reaches_the_report(cli, plant, command):
    write_model(Path("model"))
    if command == "judge":
        plant(writer=lambda text, seed: "Plain.")
        assert cli(*SMALL, "reasoning=true", "out=run").status == 0
    else:
        Path("lab.csv").write_text("group,round,player,contribution\n1,1,a,0\n1,1,b,3\n")
        assert cli("import-humans", "lab.csv", "--out", "run", "--endowment", 10).status == 0
    assert "Missing marker" not in Path("run/report.html").read_text(encoding="utf-8")
    plant(Asked, writer=following("<answer>{"))
    assert cli(command, "run", *SMALL[:2]).status == 0
    assert "Missing marker" in Path("run/report.html").read_text(encoding="utf-8")


def test_seats_that_differ_only_in_what_opens_their_answers_share_an_engine():
    seats = compose(["model=phi4", "opponent=phi4", "opponent.answer_open=<answer>"]).seats
    assert len(hardware.distinct(seats)) == 1
