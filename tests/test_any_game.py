"""What the paper's game has, in a user's own game: models, tables, `replay`, `probe`, `judge`, `plan` and the page."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pgg_local.caveats import Caveat
from pgg_local.config.compose import compose
from pgg_local.engines import hardware
from pgg_local.engines.messages import Prompt
from pgg_local.errors import UserError
from pgg_local.play import replies
from pgg_local.play.game import Choice, Decision, Game
from pgg_local.reporting import build, checks, methods, viewer
from pgg_local.reporting.gather import gather
from pgg_local.store import tables
from pgg_local.store.folder import RunFolder
from pgg_local.store.journal import Journal, JournalWriter
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.replay import replay
from scripts import stand_in
from tests import lora
from tests.fakes import by_text_among, write_model

pytestmark = pytest.mark.usefixtures("no_report")

# Seat 0 draws a price, writes a note and makes an offer. Seat 1 gives a verdict, and a tip if the offer leaves room for
# one. Seat 2 only gains. A refusal in round 2 ends the game.
MARKET = """
about: A seller makes an offer, and a buyer may take it.
players: 3
rounds: 3
parameters: {most: 5}
round: [offer, answer, tip]
system: You are in seat {{ role }}, and the others are {{ label }}. {{ disposition }}
stages:
  offer:
    who: role == 0
    draw: {cost: {from: 1, to: 2}}
    show: [cost]
    ask: {note: {text: 6}, price: {from: 3, to: most}, colour: {options: [pink, dark green, blue]}}
    let: {asked: sum(all.price), passed_on: "all.note[0]"}
    tell: [asked, passed_on]
    question: It costs you {{ cost }}. Reply as {{ answer_format }}
    result: The price is {{ asked }}, with the note {{ passed_on }}.
  answer:
    who: role == 1
    ask: {verdict: {options: [take, refuse]}}
    let: {sold: "count(all.verdict, 'take')"}
    pay: sold * [asked, most - asked, 1][role]
    question: Do you buy? Reply as {{ answer_format }}
  tip:
    who: role == 1
    ask: {tip: {to: most - asked}}
    question: What do you tip? Reply as {{ answer_format }}
    result: You have {{ total }}.
ends: round == 2 and not sold
outcomes:
  taken: {who: role == 1, value: verdict == "take", range: [0, 1]}
  markup: {who: role == 0, value: price - cost, range: [1, most]}
  tipped: {who: role == 1, value: 2 * tip, range: [0, 2 * most]}
"""
KEYS = ["game=market.yaml", "games=4", "pairings=NNN", "conditions=no_name,name", "out=run"]
ANY_ANSWER = by_text_among(*range(6), "pink", "dark green", "blue", "take", "refuse")
THINKING = ["model.thinking=true", "model.thinking_open=<think>", "model.thinking_close=</think>"]
THINKING += ["model.thinking_tokens=12"]
PLACE = ["condition", "game", "round", "seat"]


@pytest.fixture
def play(cli, plant, small_model, monkeypatch):
    """Play the market, by default with a planted model."""
    Path("market.yaml").write_text(MARKET, encoding="utf-8")
    monkeypatch.setattr(build, "build_report", lambda *_, **__: [])
    plant(behaviour=ANY_ANSWER)

    def run(*keys, model=small_model):
        result = cli(*KEYS, *model, *keys)
        assert result.status == 0, result.err
        return RunFolder.open(Path("run"))

    return run


def replayed_turns(run):
    """Each turn of a run, with its decision."""
    for key in run.journal:
        game = Game(run.prompts, key)
        for decisions in game.replay(run.journal.rounds(key)):
            yield from ((turn, decisions[turn.seat]) for turn in game.turns())


def scored_prompts(turn, decision):
    """The prompt, field and choice of each answer in a turn for which a model was scored."""
    answered = {}
    for field, choice in zip(turn.fields, decision.choices, strict=True):
        opening, closing = replies.opening(decision.reasoning, field.key, answered), ",}"[field is turn.fields[-1]]
        if len(field.values) > 1:
            yield Prompt(turn.messages, opening, closing, decision.thinking or ""), field, choice
        answered[field.key] = choice.value


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [[], ["reasoning=true", *THINKING], ["decoding=sample"]], ids=["plain", "text", "sample"]
)
def test_a_model_plays_every_kind_of_field_and_is_asked_only_where_it_has_a_choice(play, plant, keys):
    engines = plant(behaviour=ANY_ANSWER)
    run = play(*keys)
    actions = run.actions().to_pandas()
    assert set(actions.query("field == 'colour'")["text"]) == {"pink", "dark green", "blue"}
    assert set(actions.query("field == 'price'")["value"]) == {3, 4, 5}
    assert set(run.decisions()["length"].to_pylist()) == {2, 3}
    asked = [text for batch in engines[0].batches for text in batch]
    tips = [text.rpartition("The price is ")[2][0] for text in asked if text.rstrip().endswith('"tip":')]
    assert set(tips) == {"3", "4"}
    assert not any("seat 2" in text for text in asked)
    assert replay(run.path).mismatches == []


def test_only_a_stage_with_words_may_owe_a_low_legal_mass_to_its_closing(play):
    (experiment,) = gather([play()]).experiments
    experiment.actions["legal_mass"] = 0.5
    texts = [caveat.text for caveat in checks.of_games(experiment) if caveat.kind == "Low legal_mass"]
    excused = {re.search(r"stage (\w+)", text)[1]: "harmless" in text for text in texts}
    assert excused == {"offer": True, "answer": True, "tip": False}


def test_the_rows_of_each_kind_of_field(play, plant):
    weights = {5: 1, "dark green": 1, "take": 3, "refuse": 1}
    plant(behaviour=lambda text: weights, writer=lambda *_: 'Hi"')
    run = play("games=1", "conditions=name", "game.rounds=1")
    actions = run.actions().to_pylist()
    cost, verdict = actions[0]["value"], actions[4]["text"]
    shown = [tuple(row[name] for name in ("seat", "field", "value", "text", "order", "options")) for row in actions]
    assert shown == [
        (0, "cost", cost, None, None, ["1", "2"]),
        (0, "note", None, "Hi", 0, None),
        (0, "price", 5, None, 1, ["3", "4", "5"]),
        (0, "colour", None, "dark green", 2, ["pink", "dark green", "blue"]),
        (1, "verdict", None, verdict, 0, ["take", "refuse"]),
        (1, "tip", 0, None, 0, ["0"]),
    ]
    assert [row["drawn"] for row in actions] == [True] + [False] * 5
    assert actions[4]["probabilities"] == pytest.approx([0.75, 0.25])
    rows, sold = run.decisions().to_pydict(), float(verdict == "take")
    assert rows["gain"] == [5 * sold, 0, sold]
    assert rows["taken"] == [None, sold, None]
    assert rows["taken_expected"] == [None, pytest.approx(0.75), None]
    assert rows["markup"] == [5 - cost, None, None]
    assert rows["probabilities"][2] is None


@pytest.mark.slow
def test_a_sharded_and_resumed_run_has_the_tables_of_an_unbroken_one(play):
    whole = play()
    decisions, actions = whole.decisions(), whole.actions()
    shutil.rmtree("run")
    play("shards=2", "shard=0")
    (file,) = Path("run/journal").iterdir()
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-5]))
    assert not all(RunFolder.open(Path("run")).decisions()["finished"].to_pylist())
    play("shards=2", "shard=1")
    mended = play("shards=2", "shard=0")
    assert mended.decisions().equals(decisions)
    assert mended.actions().equals(actions)


@pytest.mark.parametrize("stages", ["contribute", "talk,contribute,reward,punish"])
def test_the_short_way_to_the_papers_rows_agrees_with_playing_the_rules(cli, stages):
    rules = "rule: '[1] * 11'\npunish_rule: '[3, 1, 1] + [0] * 8'\nreward_rule: '[1] * 11'"
    Path("lively.yaml").write_text(f"id: lively\n{rules}", encoding="utf-8")
    cli("model=lively.yaml", "games=2", "game.rounds=3", "game.multiplier=1.7", f"game.stages={stages}", "out=run")
    run = RunFolder.open(Path("run"))
    rows = tables.GameRows(run.prompts)
    played = (rows._file_decisions(tables.StoredGame(key, run.journal.rounds(key), 3)) for key in sorted(run.journal))
    (table,) = tables.in_batches(played, tables.DECISIONS, tables.run_columns(run.config) | {"run": "run"})
    assert table.equals(run.decisions())


def forge(run, change):
    """Write the journal anew with sound hashes, after `change(rounds, ended)` has had each game."""
    games = {key: change(run.journal.rounds(key), run.journal.ended_early(key)) for key in run.journal}
    header = {name: value for name, value in run.journal.headers[0].items() if name != "hash"}
    shutil.rmtree(run.path / "journal")
    with JournalWriter(Journal(run.path, run.fingerprint), header) as writer:
        for key, (rounds, ended) in games.items():
            for number, played in enumerate(rounds, 1):
                writer.append(key, number, played, ended and number == len(rounds))


def other_word(rounds, ended):
    decision = rounds[-1]["offer"][0]
    *first, colour = decision.choices
    changed = colour._replace(value="blue" if colour.value == "pink" else "pink")
    rounds[-1]["offer"][0] = decision._replace(choices=(*first, changed))
    return rounds, ended


def forced_answer(rounds, ended):
    for played in rounds:
        if not played["tip"][1].choices:
            played["tip"][1] = Decision((Choice(1),))
    return rounds, ended


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rounds, ended: (rounds, ended), None),
        (other_word, "its distribution and the seed give"),
        (forced_answer, "a seat that was not asked"),
        (lambda rounds, ended: (rounds, False), "does not end where its rules end it"),
        (lambda rounds, ended: (rounds[:1], True), "does not end where its rules end it"),
    ],
    ids=["nothing", "word", "forced", "end-hidden", "end-invented"],
)
def test_replay_catches_a_forged_journal(play, change, message):
    forge(play(), change)
    mismatches = replay(Path("run")).mismatches
    assert message in mismatches[0] if message else mismatches == []


@pytest.mark.slow
def test_replay_catches_a_changed_lot_and_a_lost_outcome(play):
    run = play()
    actions = run.actions().to_pylist()
    actions[0]["value"] = 3 - actions[0]["value"]
    changed = type(run.actions()).from_pylist(actions, run.actions().schema)
    tables.write_table(run.path / tables.ACTIONS_FILE, changed.schema, [changed])
    fewer = tables.read_parquet(run.path / tables.DECISIONS_FILE).drop_columns("markup")
    tables.write_table(run.path / tables.DECISIONS_FILE, fewer.schema, [fewer])
    assert [text.split()[0] for text in replay(run.path).mismatches] == ["decisions.parquet", "actions.parquet"]


@pytest.mark.slow
def test_plan_transcript_and_status_know_who_is_asked(cli, play, small_model):
    run = play()
    planned = cli("plan", *KEYS, *small_model).out
    assert "8 games, at most 48 decisions" in planned
    assert re.findall(r"A sample prompt: seat (\d)", planned) == ["0", "1", "1"]
    assert "Complete: 8 of 8" in cli("status", "run").out
    assert "Do you buy?" in cli("transcript", run.path, "--condition", "name", "--seat", 1, "--stage", "answer").out
    assert "no choice to make" in cli("transcript", run.path, "--condition", "name", "--seat", 2).err


@pytest.mark.slow
def test_a_model_that_only_stands_by_is_not_loaded(cli, play, plant, tmp_path):
    engines = plant(behaviour=ANY_ANSWER)
    tiny, idle = write_model(tmp_path / "tiny"), write_model(tmp_path / "idle", hidden_size=64)
    names = [f"seats.{seat}.display_name={name}" for seat, name in enumerate(["Tiny", "Tiny", "Idle"])]
    run = play("games=1", model=[f"seats=[{tiny},{tiny},{idle}]", *names])
    assert len(engines) == 1
    assert set(run.decisions()["model"].to_pylist()) == {"Tiny", "Idle"}
    assert cli("probe", "run", "--sample", 1).status == 0
    assert set(pd.read_parquet("run/probes.parquet")["model"]) == {"Tiny"}


def test_a_text_that_a_formula_passes_on_stays_quoted(play, plant):
    plant(behaviour=ANY_ANSWER, writer=lambda *_: '<b\\n\\""')
    run = play("games=1")
    buyer = next(turn for turn, _ in replayed_turns(run) if turn.seat == 1)
    assert 'with the note "\\u003cb\\n\\"".' in buyer.messages[-1].content


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["reasoning=true", *THINKING]], ids=["plain", "text"])
def test_under_its_own_label_every_probed_field_gets_its_stored_distribution(cli, play, keys):
    run = play("games=2", *keys)
    assert "only for the paper's game" in cli("probe", "run", "--sample", 3).err
    table = pd.read_parquet("run/probes.parquet")
    swaps = {"label_swap", "label_swap_rewritten"} if keys else {"label_swap"}
    assert set(table["probe"]) == {"format", "own_name", *swaps}
    stored = run.actions().to_pandas().query("condition == 'no_name' and field in ['price', 'verdict', 'tip']")
    stored = stored[stored["options"].map(len) > 1]
    for probe in swaps:
        own = table[(table["probe"] == probe) & (table["condition"] == "no_name")]
        both = own.merge(stored, on=[*PLACE, "field"], validate="1:1")
        assert len(both) == len(own) == len(stored)
        assert np.allclose(np.concatenate(both["probabilities_x"]), np.concatenate(both["probabilities_y"]))


@pytest.mark.slow
def test_the_label_swap_recovers_planted_effects_in_each_outcomes_terms(cli, play, plant, monkeypatch):
    def behaviour(text):
        named = "Tiny" in text
        return {4 if named else 3: 1, int(named): 1, "pink": 1, "take": 3 if named else 1, "refuse": 1}

    plant(behaviour=behaviour, writer=lambda *_: '{"verdict": "take"}')
    run = play("games=2")
    assert cli("probe", "run", "--sample", 8).status == 0
    section = build.probes.section(gather([RunFolder.open(run.path)]))
    Path("swap.csv").write_text(section.files["label_swap.csv"], encoding="utf-8")
    effects = pd.read_csv("swap.csv").set_index("measure")["estimate"]
    assert effects.to_dict() == pytest.approx({"markup": 1, "taken": 0.25, "tipped": 2})
    stated = pd.read_parquet("run/probes.parquet").query("probe == 'format' and field == 'verdict'")["stated"]
    assert set(stated) == {1}
    # A low mass is excused only for words, and only where their free replies are legal.
    (experiment,) = gather([RunFolder.open(run.path)]).experiments
    rows = pd.read_parquet("run/probes.parquet").query("probe == 'format'").drop_duplicates("measure")
    for legal, warned_of in [(10, {"tipped"}), (7, {"tipped", "taken"})]:
        free = pd.concat(rows.assign(whole_mass=0.02, stated=1.0 if reply < legal else np.nan) for reply in range(10))
        caveats = [part for part in build.probes._format(experiment, free) if isinstance(part, Caveat)]
        assert {re.match(r"for (\w+)", caveat.text)[1] for caveat in caveats} == warned_of


@pytest.mark.slow
def test_the_judge_and_the_keywords_read_every_turn(cli, play, plant):
    plant(behaviour=ANY_ANSWER, writer=lambda text, seed: 'trust"' if "tip?" in text[-150:] else f'so {seed % 9}"')
    run = play("reasoning=true", "games=2")
    engines = plant()
    assert cli("judge", "run").status == 0
    assert "A seller makes an offer" in engines[0].batches[0][0]
    judged = pd.read_parquet("run/judgements.parquet")
    tips = run.actions().to_pandas().query("stage == 'tip'")["reasoning"].count()
    assert set(judged["seat"]) == {0, 1}
    assert judged["masked"].str.fullmatch(r"so \d\n\ntrust").sum() == tips > 0
    files = build.reasoning.section(gather([RunFolder.open(run.path)])).files
    assert "correlations.csv" in files
    Path("keywords.csv").write_text(files["keywords.csv"], encoding="utf-8")
    assert pd.read_csv("keywords.csv").query("keyword == 'trust'")["count"].sum() == tips


@pytest.mark.slow
def test_the_viewer_and_the_methods_tell_this_game_and_no_other(play):
    report = gather([play("labels.name={{ name if round == 1 else 'a stranger' }}")])
    sample = viewer.section(report).blocks[1].samples[0]
    seller, buyer, bystander = (rounds[0] for rounds in sample["games"][1]["seats"])
    cost, note, price, colour = seller[0]["choices"]
    assert cost["notes"][:3] == ["cost", "drawn by lot", "from 1 to 2"]
    assert note["kind"] == "said"
    assert (price["lowest"], len(price["probabilities"])) == (3, 3)
    assert colour["options"] == ("pink", "dark green", "blue")
    assert ["added" in turn for turn in buyer[:2]] == [False, True]
    assert [turn["choices"][0]["kind"] for turn in bystander] == ["idle"] * 3
    assert sample["games"][1]["seats"][0][1][0]["flags"][0] == "now told “a stranger”"
    text = " ".join(methods.section(report).blocks)
    for part in ("A seller makes", "most = 5", "“take” or “refuse”", "no move for the 3rd seat", "ended early"):
        assert part in text
    assert not re.search("public goods|contribut|endowment|pool|points", text)


def test_a_server_plays_words(play, tmp_path):
    model = stand_in.write_model(tmp_path / "served")
    with stand_in.StandIn(model) as server:
        keys = [f"model={model}", "model.display_name=Tiny", "engine=server", f"model.url={server.url}"]
        run = play("games=1", "game.rounds=1", "conditions=name", model=keys)
    assert replay(run.path).mismatches == []
    assert 0 < run.decisions()["taken_expected"][1].as_py() < 1


def test_a_temperature_that_vllm_refuses_is_refused_before_it_loads(small_model, tmp_path):
    keys = [*small_model, f"out={tmp_path}/run", "model.url=http://127.0.0.1:9", "temperature=2.5"]
    assert hardware.place(make_plan(compose(keys), here=True).seats[:1], "auto")[0].engine == hardware.SERVER
    with pytest.raises(UserError, match="no temperature above 2"):
        make_plan(compose([*keys, "decoding=sample"]), here=True)


@pytest.mark.weights
def test_on_the_real_engine_each_answer_is_that_of_a_plain_forward_pass_and_fits_the_plan(cli, tmp_path):
    import torch

    Path("market.yaml").write_text(MARKET, encoding="utf-8")
    plain = lora.write_base(tmp_path / "small")
    keys = [*KEYS, "games=2", "conditions=name", "reasoning=true", "reasoning_tokens=4", "engine=transformers"]
    keys += [f"model={tmp_path / 'small'}", "model.display_name=Small", "model.dtype=float32"]
    keys = list({key.partition("=")[0]: key for key in keys}.values())
    assert cli(*keys).status == 0
    checkpoint, context = make_plan(compose(keys)).specs[0]
    chat, fields = checkpoint.chat, set()
    for turn, decision in replayed_turns(RunFolder.open(Path("run"))):
        for prompt, field, choice in scored_prompts(turn, decision):
            answers = chat.answers(prompt.opening, field.values, prompt.closing)
            tokens = chat.encode_afresh(chat.text(prompt, answers))
            with torch.no_grad():
                rows = [plain(torch.tensor([[*tokens, *prefix]])).logits[0, -1] for prefix in answers.branches]
            logprobs = torch.stack(rows).double().log_softmax(-1)[None, :, answers.ids].numpy()
            assert answers.distribution(logprobs, 1.0)[0][0] == pytest.approx(choice.probabilities, abs=1e-3)
            assert len(tokens) + answers.longest < context
            fields.add(field.name)
    assert fields == {"price", "colour", "verdict", "tip"}
