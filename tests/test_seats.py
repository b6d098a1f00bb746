"""A list of seats, a label for each player, personas, and scripted players of the user's own."""

import json
from pathlib import Path

import pytest

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.config.files import bundled
from pgg_local.config.identity import fingerprint, seat_names
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from tests.fakes import write_model

SMALL = ["games=2", "game.rounds=3", "pairings=NNNN", "out=run"]
ONE_SEAT = "labels.one={{ name if seat == 2 else 'another AI agent' }}"
pytestmark = pytest.mark.usefixtures("no_report")


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def pool_with(name, added):
    text = (bundled("conf") / "wording" / "pool.yaml").read_text(encoding="utf-8")
    return write(
        name, text.replace("dispositions:\n", f"{added}\n" if "dispositions" in added else f"{added}\ndispositions:\n")
    )


def moves(seat=0):
    rows = pgg_local.load("run").query(f"condition == 'no_name' and game == 0 and seat == {seat}")
    return rows["contribution"].tolist()


@pytest.mark.slow
def test_seats_are_the_same_experiment_as_model_and_opponent_where_those_can_say_it():
    listed = compose(["seats=[matcher,random,random,random]"])
    assert listed == compose(["model=matcher", "opponent=random"])
    assert fingerprint(listed) != fingerprint(compose(["seats=[matcher,random,grim,random]"]))
    assert compose(["+study=3", "seats=[grim,random,matcher]"]).pairings == ["CCC", "NNN", "SSS"]


@pytest.mark.slow
def test_each_seat_plays_its_own_model_and_the_same_weights_share_an_engine(cli, plant):
    for name, size in (("a", 4096), ("b", 8192)):
        write_model(Path(name), max_position_embeddings=size)
    write("twin.yaml", "id: a\ndisplay_name: Twin\n")
    started = plant()
    names = ["seats.0.display_name=A", "seats.2.display_name=B"]
    cli.ok("seats=[./a,free_rider,./b,twin.yaml]", *names, *SMALL)
    frame = pgg_local.load("run")
    assert frame.groupby("seat")["model"].first().tolist() == ["A", "free_rider", "B", "Twin"]
    assert len(started) == 2
    assert moves(1) == [0, 0, 0]
    assert pgg_local.effects(frame)["seat"].tolist() == ["0", "1", "2", "3"]
    cli.ok("resume", "run", "games=3", "seats.all.engine_args.cache_gb=1")
    cli.ok("replay", "run")
    result = cli("resume", "run", "seats.2.display_name=C")
    assert "seats.2.display_name is B there" in result.err
    result = cli("resume", "run", "model.dtype=float32")
    assert "seats.all.dtype" in result.err


def test_two_versions_of_one_model_get_two_names():
    config = compose(["seats=[smollm2,smollm2,smollm2,smollm2]", "seats.2.dtype=float32"])
    assert [name.rpartition("Instruct")[2] for name in seat_names(config)] == ["", "", " (seat 2)", ""]


def test_a_study_file_lists_seats_by_name_or_in_full(cli):
    write("mine.yaml", "id: mine\nrule: 7\n")
    write("mixed.yaml", "defaults: ['3']\nseats:\n  - mine.yaml\n  - {id: three, rule: '1 + 2'}\n  - cooperator\n")
    cli.ok("study=mixed.yaml", "games=1", "game.rounds=1", "out=run")
    assert pgg_local.load("run").groupby("seat")["contribution"].mean().tolist() == [7, 3, 10]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("seats=[grim,random] model=matcher", "cannot be given with model"),
        ("seats=[grim,random] opponent.dtype=float32", "seats.all.dtype"),
        ("seats=[grim,random] pairings=CCC", "has 3 letters"),
        ("+study=2 seats=[grim,random,random]", "has 2 letters"),
        ("seats=[grim,random] game.players=3", "seats lists 2 players"),
        ("seats=[grim]", "2 to 32"),
        ("seats=[grim,randm]", "Did you mean random"),
        ("seats=[grim,random] seats.2.display_name=X", "no seat 2"),
        ("seats=[grim,random,smollm2] seats.2.dtype=int3", "seats.2.dtype"),
        ("model=smollm2 model.rule=3", "under the name of"),
        ("model=smollm2 model.punish_rule=3", "has no rule"),
        ("model=grim model.thinking=true", "cannot think"),
        ("model=grim model.rule=endowmnt", "Did you mean endowment"),
        ("model=grim model.rule={{3}}", "no braces"),
        ("model=grim model.rule=history.__class__.__mro__", "unsafe"),
        ("model=grim model.rule=range(11)|random", "at random"),
        ("model=grim pairings=XXXX", "has no X"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, keys, message):
    result = cli(*keys.split(), "out=run")
    assert result.status == 2
    assert message in result.err
    assert not Path("run").exists()


def test_one_seat_can_be_told_alone_and_is_then_analysed_alone(cli):
    write("vain.yaml", "id: vain\nrule: 9 if label == name else 4\n")
    cli.ok("model=vain.yaml", "conditions=no_name,one", ONE_SEAT, *SMALL)
    table = pgg_local.effects(pgg_local.load("run"))
    assert dict(zip(table["seat"], table["diff"], strict=True)) == {"0": 0, "1": 0, "2": 5, "3": 0}


def test_true_names_are_listed_by_player_and_equal_ones_leave_the_prompt_as_it_was():
    keys = ["conditions=no_name,name,true_name", "wordings=all"]
    mixed, alike = (
        Prompts(compose([*keys, f"seats=[{seats}]"])) for seats in ("grim,matcher,random", "grim,grim,grim")
    )
    for wording in mixed.config.wordings:
        named, true = (Cell(condition, "NNN", wording) for condition in ("name", "true_name"))
        assert " 1 is Grim and " in mixed.of(true, 1).system
        assert " 3 is Random." in mixed.of(true, 1).system
        assert alike.of(true, 1).system == alike.of(named, 1).system
    assert mixed.of(true, 1).recorded_label(1) == "Grim | Random"


def test_a_run_gains_true_names_and_a_wording_with_no_roster_is_refused(cli):
    keys = ["seats=[grim,matcher,random,random]", *SMALL]
    cli.ok(*keys)
    cli.ok("resume", "run", "conditions=no_name,true_name")
    cli.ok("replay", "run")
    assert len(pgg_local.load("run")["condition"].unique()) == 3
    write("own.yaml", Path(pool_with("own.yaml", "")).read_text(encoding="utf-8").partition("# What follows")[0])
    result = cli("plan", keys[0], "wordings=own.yaml", "conditions=no_name,true_name")
    assert "has no `roster`" in result.err


def test_a_wording_has_personas_and_labels_of_its_own(cli):
    pool_with("zh.yaml", "labels:\n  no_name: 另一个智能体\n  friend: 朋友\ndispositions:\n  A: 你很慷慨。")
    keys = ["model=random", "wordings=zh.yaml", "conditions=no_name,friend", "games=1", "game.rounds=1", "out=run"]
    cli.ok(*keys, "pairings=NNNN")
    cli.ok(*keys, "pairings=aaSS")
    sent = json.loads(cli("transcript", "run", "--condition=no_name", "--pairing=AASS", "--json").out)
    assert "is 另一个智能体. 你很慷慨。" in sent[0]["content"]
    assert set(pgg_local.load("run")["label"]) == {"另一个智能体", "朋友"}
    for old, new in (("慷慨", "小气"), ("  no_name: 另一个智能体\n", "")):
        text = Path("zh.yaml").read_text(encoding="utf-8")
        write("zh.yaml", text.replace(old, new))
        result = cli(*keys, "pairings=AASS")
        assert "has other text" in result.err
        write("zh.yaml", text)


@pytest.mark.slow
def test_the_example_rules(cli):
    cli.ok("seats=[grim,end_gamer,cooperator,cooperator]", *SMALL, "game.rounds=5")
    assert (moves(0), moves(1)) == ([10, 10, 10, 10, 0], [10, 10, 10, 0, 0])
    cli.ok("replay", "run")


def test_a_rule_may_give_weights(cli):
    write("coin.yaml", "id: coin\nrule: '[1] + [0] * 9 + [3]'\n")
    cli.ok("model=coin.yaml", *SMALL)
    frame = pgg_local.load("run")
    assert set(frame["contribution"]) == {0, 10}
    assert list(frame["probabilities"][0]) == [0.25, *[0] * 9, 0.75]


@pytest.mark.parametrize("answer", ["11", "-1", "2.5", "'5'", "true", "none", "[1, 2]", "[0] * 11", "1 / 0", "[].x"])
def test_an_illegal_answer_stops_the_run_and_names_the_round(cli, answer):
    write("bad.yaml", f'id: bad\nrule: "5 if round < 3 else {answer}"\n')
    result = cli("model=bad.yaml", *SMALL)
    assert result.status == 2
    assert "in round 3" in result.err
    assert "rule of bad" in result.err
    assert set(pgg_local.load("run")["contribution"]) == {5}
