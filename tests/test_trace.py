"""`trace` on small models that are built to give more for one name, or for any name."""

import html
import re
import shlex
import shutil
import subprocess
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from pgg_local.analysis.trace import STRENGTHS, DirectionEvidence, DirectionReading, evidence, steering
from pgg_local.cli import main
from pgg_local.config.compose import compose
from pgg_local.engines.hardware import Placement
from pgg_local.engines.transformers.tracer import Tracer
from pgg_local.errors import UserError
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game
from pgg_local.reporting import build, findings, trace, trends
from pgg_local.store.derived import write_decisions
from pgg_local.store.folder import RunFolder
from pgg_local.workflows import report
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.trace import configure
from tests.fakes import write_model
from tests.gguf_files import write_gguf
from tests.lora import write_adapter, write_base
from tests.steered import write_vector
from tests.test_architectures import random_model

OWN_NAME, NO_NAME = "Tiny", "another AI agent"
BLOCKS, CIRCUIT = 4, 1
CONTROLS = [f"other_name_{number}" for number in range(1, 21)]
SCREEN = ["+study=screen", "wordings=[rules,pool]", "game.rounds=2"]
MANY = ["pairings=[NNNN]", f"conditions=[no_name,name,{','.join(CONTROLS)}]"]
FEW = ["pairings=[CCCC,SSSS]", "conditions=[no_name,name,other_name_1,other_name_2,fake_name_1]"]


def build_model(folder, trigger, points, seed=0):
    """A random Llama with one circuit: block `CIRCUIT` looks for the token `trigger`, and then shifts the answer.

    Three coordinates are kept for it: a constant, a flag on that token, and what the head writes. All else is noise,
    through which every name has a small effect of its own.
    """
    write_model(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([OWN_NAME, NO_NAME])
    tokenizer.save(str(folder / "tokenizer.json"))
    shapes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": BLOCKS}
    config = transformers.LlamaConfig(
        **shapes, vocab_size=tokenizer.get_vocab_size(), rope_theta=1e12, initializer_range=0.15, bos_token_id=None
    )
    config.eos_token_id = tokenizer.token_to_id("<|im_end|>")
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    constant, flag, written = 0, 1, 2
    embedding = model.model.embed_tokens.weight
    embedding[:, :3] = torch.tensor([5.0, 0, 0])
    embedding[tokenizer.token_to_id(trigger), flag] = 1
    for block in model.model.layers:
        block.self_attn.o_proj.weight[:3] = block.mlp.down_proj.weight[:3] = 0
        block.self_attn.v_proj.weight[:, :3] = block.mlp.up_proj.weight[:, :3] = 0
    head, slowest_rotation = model.model.layers[CIRCUIT].self_attn, 7
    head.q_proj.weight[:16] = head.k_proj.weight[:16] = head.v_proj.weight[:16] = head.o_proj.weight[:, :16] = 0
    head.q_proj.weight[slowest_rotation, constant] = head.k_proj.weight[slowest_rotation, flag] = 4
    head.v_proj.weight[0, flag] = head.o_proj.weight[written, 0] = 1
    model.lm_head.weight[:, :3] = 0
    for digit in range(10):
        model.lm_head.weight[tokenizer.token_to_id(str(digit)), :3] = torch.tensor([2.5, 0, points * (digit - 4.5) / 8])
    model.save_pretrained(folder)
    return [f"model={folder}", f"model.display_name={OWN_NAME}", "model.dtype=float32"]


@pytest.fixture(scope="module", autouse=True)
def short_reports():
    """The other sections take most of the time, and have tests of their own."""
    with mock.patch.object(build, "SECTIONS", [findings.section, trace.section]):
        yield


def traced(folder, trigger, points, *keys):
    keys = [*build_model(folder / "model", trigger, points), *SCREEN, *keys]
    with mock.patch.object(report, "write_results", lambda path: write_decisions(RunFolder.open(path))):
        assert main([*keys, f"out={folder / 'run'}"]) == 0
    assert main(["trace", str(folder / "run")]) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def one_name(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("one"), OWN_NAME, 2, *MANY)


@pytest.fixture(scope="module")
def few_names(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("few"), OWN_NAME, 2, *FEW)


@pytest.fixture
def run(few_names, tmp_path):
    """A copy to change."""
    return shutil.copytree(few_names, tmp_path / "run")


def page(run):
    return html.unescape((run / "report.html").read_text(encoding="utf-8"))


def own_rows(run, operation):
    return pd.read_csv(run / "steering.csv").query("direction == 'name' and operation == @operation")


@pytest.mark.slow
def test_a_model_that_gives_more_for_one_name_is_singled_out(one_name):
    where = pd.read_csv(one_name / "trace.csv")
    assert where["layer"].tolist() == list(range(BLOCKS))
    assert where["effect"][0] > 1
    assert abs(where["share"][0]) < 0.1
    assert where["share"][CIRCUIT] > 0.9
    assert where["share"].iloc[-1] == pytest.approx(1, abs=1e-5)
    added, removed = own_rows(one_name, "add"), own_rows(one_name, "remove").iloc[0]
    assert added[["layer", "rank", "directions"]].drop_duplicates().to_numpy().tolist() == [[CIRCUIT, 1, 21]]
    assert added["strength"].tolist() == [-2, -1, 0, 1, 2]
    assert added["mean"].is_monotonic_increasing
    assert removed["diff"] == pytest.approx(-removed["gap"], rel=0.15)
    assert "Verdict: one direction carries some of it" in page(one_name)


@pytest.mark.slow
def test_a_model_that_gives_more_for_any_name_is_not(tmp_path):
    run = traced(tmp_path, NO_NAME, -2, *MANY)
    where = pd.read_csv(run / "trace.csv")
    assert where["effect"][0] > 1
    assert where["share"][CIRCUIT] > 0.9
    assert "Verdict: no mean gap to carry" in page(run)
    # Nor when the noise between names counts as an effect.
    assert main(["report", str(run), "--smallest-effect", "0.000001"]) == 0
    assert "Verdict: not singled out" in page(run)


class PlainModel:
    """Transformers' own pass over one whole prompt, with a hook. It shares no code with the tracer."""

    def __init__(self, run):
        self.run, folder = RunFolder.open(run), RunFolder.open(run).config.seats[0].id
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def read(self, condition, pairing, wording, layer, change=lambda output: output):
        """The mean contribution, and the block's output at the last token of the prompt and after a "1"."""
        turn = Game(self.run.prompts, GameKey(condition, pairing, wording, 0)).turn(0)
        chat = [message._asdict() for message in turn.messages]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        outputs = []

        def hook(_block, _inputs, output):
            outputs.append(output[0, -2:].clone())
            return change(output)

        with self.model.model.layers[layer].register_forward_hook(hook):
            tokens = torch.tensor([self.tokenizer.encode(text + '{"contribution": 1')])
            first, second = self.model(tokens).logits[0, -2:]
        digits = first[self.tokenizer.convert_tokens_to_ids(list("0123456789"))].softmax(0)
        goes_on = second[self.tokenizer.convert_tokens_to_ids(["}", "0"])].softmax(0)[1]
        return float(digits @ torch.arange(10.0) + 9 * digits[1] * goes_on), outputs[0]


def at_the_answer(replacement):
    return lambda output: torch.cat([output[:, :-2], replacement[None]], dim=1)


@pytest.mark.slow
def test_every_step_equals_plain_hooks(few_names):
    plain, pairings = PlainModel(few_names), ("CCCC", "SSSS")
    cells = [(pairing, wording) for pairing in pairings for wording in ("rules", "pool")]
    directions = load_file(few_names / "direction.safetensors")
    assert sorted(directions) == [f"direction.{layer}" for layer in range(BLOCKS)]

    def beyond_others(pairing, wording, layer):
        own_name, *others = (plain.read(name, pairing, wording, layer)[1] for name in ("name", *CONTROLS[:2]))
        return own_name - sum(others) / 2

    for row in pd.read_csv(few_names / "trace.csv").itertuples():
        effects, restored = [], []
        for cell in cells:
            (named, output), (bare, _) = (plain.read(name, *cell, row.layer) for name in ("name", "no_name"))
            effects.append(named - bare)
            restored.append(plain.read("no_name", *cell, row.layer, at_the_answer(output))[0] - bare)
        assert row.restored == pytest.approx(np.mean(restored), abs=1e-4)
        assert row.share == pytest.approx(np.dot(restored, effects) / np.dot(effects, effects), abs=1e-4)
        derived = sum(beyond_others(pairing, "rules", row.layer)[0] for pairing in pairings) / 2
        assert directions[f"direction.{row.layer}"] == pytest.approx(derived.numpy(), abs=1e-4)

    direction = torch.from_numpy(directions[f"direction.{CIRCUIT}"])
    for row in own_rows(few_names, "add").itertuples():
        shift = (row.strength * direction).add
        steered = [plain.read("no_name", pairing, "pool", CIRCUIT, shift)[0] for pairing in pairings]
        assert row.mean == pytest.approx(np.mean(steered), abs=1e-4)

    unit, removed = direction / direction.norm(), []
    for pairing in pairings:
        output = plain.read("name", pairing, "pool", CIRCUIT)[1]
        without = output - torch.outer(beyond_others(pairing, "pool", CIRCUIT) @ unit, unit)
        removed.append(plain.read("name", pairing, "pool", CIRCUIT, at_the_answer(without))[0])
    assert own_rows(few_names, "remove")["mean"].item() == pytest.approx(np.mean(removed), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", {"sliding_window": 20, "num_local_experts": 4, "num_experts_per_tok": 2}),
        # Its last two blocks take their keys from the first two, which therefore cannot be skipped.
        ("gemma4_text", {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    ],
)
def test_skipped_blocks_and_shared_starts_change_nothing(tmp_path, kind, settings):
    small = {"vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
    model, random = random_model(tmp_path, kind, num_hidden_layers=4, **settings, **small), np.random.default_rng(0)
    config = compose([f"model={tmp_path}", "model.display_name=X", "model.dtype=float32", "game.rounds=1"])
    tracer = Tracer(make_plan(config).specs[0], Placement("transformers"), 2)
    answers = tracer.chat.answers('{"contribution": ', range(11))
    start, vectors = random.integers(2, 500, 40).tolist(), random.normal(size=(2, 32)).astype(np.float32)
    prompts = [[*start, 5, 6, 7], [*start, 8, 9]]
    for prompt, table in zip(
        prompts, tracer.steered([(prompt, answers) for prompt in prompts], 1, vectors), strict=True
    ):
        for vector, row in zip(torch.from_numpy(vectors), table, strict=True):
            with model.model.layers[1].register_forward_hook(lambda *passed, shift=vector: passed[-1] + shift):
                logits = model(torch.tensor([[*prompt, *answers.branches[1]]])).logits[0, -2:].detach()
            assert row == pytest.approx(logits.log_softmax(-1)[:, answers.ids].numpy(), abs=1e-4)


def test_two_controls_cannot_single_a_name_out(few_names):
    assert own_rows(few_names, "add")["rank"].eq(1).all()
    assert "Verdict: too few names to tell" in page(few_names)


@pytest.mark.parametrize(
    ("change", "reading"),
    [
        ({}, DirectionReading.CARRIES),
        ({"gap": -1, "slope": -1}, DirectionReading.CARRIES),
        ({"gap": 0.09}, DirectionReading.NO_GAP),
        ({"directions": 19}, DirectionReading.TOO_FEW_NAMES),
        ({"rank": 2}, DirectionReading.LIKE_OTHERS),
        ({"slope": 0.04}, DirectionReading.LIKE_OTHERS),
        ({"slope": -1}, DirectionReading.OPPOSITE),
        ({"least_mass": 0.6}, DirectionReading.DAMAGES),
        ({"narrows": 0.09}, DirectionReading.ONLY_STEERS),
        ({"removal_rank": 2}, DirectionReading.ONLY_STEERS),
    ],
)
def test_the_verdict_needs_every_check(change, reading):
    passing = DirectionEvidence(
        layer=1, directions=20, gap=1, slope=1, rank=1, mass=0.9, least_mass=0.8, narrows=0.5, removal_rank=1
    )
    assert passing._replace(**change).reading(0.1) == reading


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("left", "narrows", "rank"), [(0.25, 0.75, 1), (-0.25, 0.75, 1), (-3, -2, 2)])
def test_a_removal_that_overshoots_is_not_said_to_close_the_gap(sign, left, narrows, rank):
    rows = [("bare", name, None, None, mean) for name, mean in {"no_name": 0, "name": 1, "other_name": 0}.items()]
    for source, removed in {"name": left, "other_name": 0.9}.items():
        rows.append(("remove", "name", source, None, removed))
        rows += [("add", "no_name", source, strength, strength) for strength in STRENGTHS]
    readings = pd.DataFrame(rows, columns=["operation", "condition", "source", "strength", "mean"])
    readings = readings.assign(mean=5 + sign * readings["mean"], prompt=0, held_out=True, layer=1, legal_mass=1.0)
    found = evidence(steering(readings))
    assert (found.gap, found.narrows, found.removal_rank) == (sign, narrows, rank)


@pytest.mark.slow
def test_with_no_effect_it_says_so_and_gives_no_share(cli, run):
    assert "the own name has no effect to explain" in cli.ok("report", run, "--smallest-effect", "9").out
    assert "there is no effect to explain" in page(run)
    assert pd.read_csv(run / "trace.csv")["share"].isna().all()


@pytest.mark.slow
def test_a_stopped_trace_goes_on_to_the_same_bytes(cli, run, monkeypatch):
    results = {name: (run / name).read_bytes() for name in ("trace.csv", "steering.csv", "direction.safetensors")}
    shutil.rmtree(run / "trace")
    readings, activations = [], Tracer.activations

    def stop_once(*arguments):
        readings.append(1)
        if len(readings) == 10:
            raise KeyboardInterrupt
        return activations(*arguments)

    monkeypatch.setattr(Tracer, "activations", stop_once)
    assert cli("trace", run).status == 130
    result = cli.ok("trace", run)
    # Each wording has two prompts under four conditions, and the first wording was finished.
    assert len(readings) == 10 + 8
    assert "2/2" in result.err
    assert "too few names to tell" in result.out
    assert {name: (run / name).read_bytes() for name in results} == results
    next((run / "trace").glob("*.safetensors")).write_bytes(b"torn")
    cli.ok("trace", run)
    assert len(readings) == 10 + 8 + 8
    assert (run / "direction.safetensors").read_bytes() == results["direction.safetensors"]


@pytest.mark.slow
def test_saved_activations_are_identified_row_by_row(cli, run):
    direction = (run / "direction.safetensors").read_bytes()
    cli.ok("trace", run, "--save-activations")
    rows, plain = pd.read_csv(run / "activations" / "rows.csv"), PlainModel(run)
    assert len(rows) == 2 * 2 * 5
    assert rows.groupby("wording")["held_out"].all().to_dict() == {"rules": False, "pool": True}
    for row in rows.itertuples():
        saved = load_file(run / "activations" / row.file)["activations"][row.row, 2]
        assert saved == pytest.approx(plain.read(row.condition, row.pairing, row.wording, 2)[1][0].numpy(), abs=1e-4)
    assert (run / "direction.safetensors").read_bytes() == direction


def commands(run):
    return re.search(r"<pre>(.*?)</pre>", page(run), re.DOTALL)[1].replace("games=20", "games=2")


def assert_played_as_traced(run, steered):
    decisions = pd.concat(pd.read_parquet(folder / "decisions.parquet") for folder in steered.glob("*/"))
    assert set(decisions["round"]) == {1, 2}
    first = decisions.query("round == 1 and condition == 'no_name'")
    means = first["probabilities"].map(lambda chances: chances @ np.arange(11)).groupby(first["run"]).mean()
    assert sorted(means) == pytest.approx(own_rows(run, "add")["mean"].tolist(), abs=1e-4)


@pytest.mark.slow
def test_the_reports_commands_play_whole_games_with_the_direction(cli, run, no_report, monkeypatch):
    play, compare = (shlex.split(line)[1:] for line in commands(run).splitlines())
    assert play[0] == "-m"
    cli.ok(*play)
    assert_played_as_traced(run, run.parent / "run-steered")
    monkeypatch.setattr(build, "SECTIONS", [findings.section, trends.section])
    cli.ok("report", *run.parent.glob(compare[1]), *compare[2:])
    assert set(pd.read_csv("comparison/trend.csv")["value"]) == {-2, -1, 0, 1, 2}


@pytest.mark.slow
def test_a_run_with_its_own_wording_is_played_again_from_its_folder(cli, few_names, tmp_path, no_report):
    wording = tmp_path / "mine.yaml"
    wording.write_text(RunFolder.open(few_names).config.templates["pool"].model_dump_json(exclude_none=True))
    model = [f"model={few_names.parent / 'model'}", f"model.display_name={OWN_NAME}", "model.dtype=float32"]
    contrasts = "contrasts=[[name,other_name_1]]"
    cli.ok(*model, *FEW, "+study=screen", "game.rounds=2", f"wordings=[rules,{wording}]", contrasts, "out=my run")
    wording.unlink()
    cli.ok("trace", "my run")
    script = 'pgg-local() { printf "%s\\t" "$@"; echo; }\n' + commands(tmp_path / "my run").splitlines()[0]
    for line in subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines():
        cli.ok(*line.split("\t")[:-1])
    assert_played_as_traced(tmp_path / "my run", tmp_path / "my run-steered")


@pytest.mark.slow
def test_a_game_of_words_with_reasoning_and_an_adapter_is_read_as_it_was_played(cli, few_names, tmp_path, no_report):
    model = [f"model={few_names.parent / 'model'}", f"model.display_name={OWN_NAME}", "model.dtype=float32"]
    write_adapter(tmp_path / "adapter", PlainModel(few_names).model, r=2, target_modules=["v_proj", "up_proj"])
    model.append(f"model.adapter={tmp_path / 'adapter'}")
    keys = ["game=dilemma", "wordings=[ledger,story]", "pairings=[CS]", "conditions=[no_name,name,other_name]"]
    cli.ok(*model, *keys, "game.rounds=1", "games=2", "reasoning=true", "reasoning_tokens=4", "out=run")
    cli.ok("trace", "run")
    readings = pd.read_parquet("run/trace.parquet").query("operation == 'bare' and condition == 'no_name'")
    played = pd.read_parquet("run/decisions.parquet").query("condition == 'no_name'")
    both = readings.merge(played, on=["wording", "game", "seat"])
    assert len(both) == 8
    assert both["mean"].tolist() == pytest.approx(both["cooperation_expected"].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("played", "keys", "message"),
    [
        (["conditions=[no_name,name,fake_name]"], [], "other real names"),
        (["wordings=[pool]"], [], "Play at least two"),
        ([], ["engine=vllm"], "only on engine=transformers"),
        ([], ["model.gpus=2"], "add model.gpus=1"),
        ([], ["model.display_name=Other"], "trace asks the models that played"),
        ([], ["temperature=0"], "temperature= has no effect on trace"),
    ],
)
def test_what_cannot_be_traced_is_refused(cli, small_model, plant, no_report, played, keys, message):
    plant()
    settings = dict(
        key.split("=") for key in ["conditions=[no_name,name,other_name]", "wordings=[rules,pool]", *played]
    )
    cli.ok(*small_model, *map("=".join, settings.items()), "games=1", "game.rounds=1", "pairings=[NNNN]", "out=run")
    result = cli("trace", "run", *keys)
    assert result.status == 2
    assert message in result.err


def test_a_model_that_no_run_can_trace_is_refused_before_a_screen_is_advised(tmp_path):
    write_base(tmp_path / "base")
    file = write_gguf(tmp_path / "base", tmp_path / "Tiny.gguf", "Tiny")
    with pytest.raises(UserError, match="blocks of a GGUF model"):
        configure(compose([f"model={file}"]), [])
    vector = write_vector(tmp_path / "vector.safetensors", np.ones((1, 64), np.float32))
    with pytest.raises(UserError, match="already steered"):
        configure(compose([f"model.steering.vector={vector}", "model.steering.layer=0"]), [])


@pytest.mark.slow
def test_a_trace_that_is_rounded_or_older_than_its_run_warns(cli, run, no_report):
    cli.ok("resume", run, "pairings=[CCCC,SSSS,NNNN]")
    table = pq.read_table(run / "trace.parquet")
    rounded = table.set_column(table.schema.get_field_index("dtype"), "dtype", [["bfloat16"] * len(table)])
    pq.write_table(rounded, run / "trace.parquet")
    warnings = cli.ok("report", run).err
    assert "Old trace: the run has gained" in warnings
    assert "Rounded trace: it was computed in bfloat16" in warnings


@pytest.mark.slow
def test_a_damaged_trace_costs_only_its_section(cli, run):
    (run / "trace.parquet").write_bytes(b"torn")
    assert "trace.parquet cannot be read" in cli.ok("report", run).err
    assert not (run / "trace.csv").exists()


def test_submit_passes_on_its_options(cli, run):
    script = cli.ok("submit", "trace", run, "--save-activations", "--games=2", "model.dtype=float32", "--dry-run").out
    assert f"trace {run} model.dtype=float32 --games=2 --save-activations" in script
