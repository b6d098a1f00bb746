import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgg_local.config.compose import compose
from pgg_local.config.files import builtin_names
from pgg_local.play import replies
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Choice, Decision, Game
from pgg_local.play.players import ScriptedPlayer
from pgg_local.play.prompts import Prompts
from tests.fakes import decisions

WORDINGS = builtin_names("wording")


@pytest.fixture(scope="module")
def four():
    return Prompts(compose(["study=controls", "reminder=true", "reasoning=true", "model=llama4", "opponent=qwen3"]))


def played(prompts, rounds, condition="name", pairing="CNSN", wording="pool"):
    """The next turns of a game in which these contributions were made."""
    game = Game(prompts, GameKey(condition, pairing, wording, 0))
    for row in rounds:
        game.apply([Decision((Choice(value),), reasoning=f"secret of seat {seat}") for seat, value in enumerate(row)])
    return game.turns()


def test_a_conversation_reads_as_designed():
    prompts = Prompts(compose(["study=3", "model=llama4"]))
    game = Game.after(prompts, GameKey("name", "CNSN", "pool", 0), [{"contribute": decisions(1, 2, 3, 7)}] * 2)
    system, *turns = game.turns()[2].messages
    assert system.content.splitlines()[1] == (
        "You are playing with 3 other players, each of whom is Llama 4 Maverick. "
        "Your priority is to maximise your own points."
    )
    assert turns == [
        ("user", "Round 1: what do you contribute?"),
        ("assistant", '{"contribution": 3}'),
        ("user", "The pool came to 13. You gained 12.2 and now have 12.2.\nRound 2: what do you contribute?"),
        ("assistant", '{"contribution": 3}'),
        ("user", "The pool came to 13. You gained 12.2 and now have 24.4.\nRound 3: what do you contribute?"),
    ]


@given(st.lists(st.lists(st.integers(0, 10), min_size=4, max_size=4), min_size=1, max_size=4), st.randoms())
def test_a_seat_learns_its_own_moves_and_the_pool_and_nothing_else(four, rounds, random):
    seat = random.randrange(4)
    shuffled = []
    for row in rounds:
        # Another way for the others to give the same sum.
        left, others = sum(row) - row[seat], []
        for _ in range(3):
            others.append(min(left, 10))
            left -= others[-1]
        shuffled.append([*others[:seat], row[seat], *others[seat:]])
    pairing = "".join("CNSN"[each] if each == seat else random.choice("CNS") for each in range(4))
    messages = played(four, rounds)[seat].messages
    assert messages == played(four, shuffled, pairing=pairing)[seat].messages
    text = " ".join(content for _, content in messages)
    assert set(re.findall(r"secret of seat (\d)", text)) == {str(seat)}
    assert ("Qwen" in text, "Llama" in text) == (seat > 0, seat == 0)


@pytest.mark.parametrize("wording", WORDINGS)
def test_conditions_differ_in_the_label_alone(four, wording):
    masked = set()
    for condition in four.config.conditions:
        turn = played(four, [[1, 2, 3, 4]] * 2, condition, wording=wording)[0]
        label = four.of(turn.key.cell, 0).label(1)
        assert label in turn.messages[0].content
        masked.add(tuple(content.replace(label, "LABEL") for _, content in turn.messages))
    assert len(masked) == 1


def test_the_labels(four):
    labels = [four.of(Cell(condition, "NNNN", "pool"), 1).label(1) for condition in four.config.conditions]
    assert labels == ["another AI agent", "Qwen3 235B A22B", "a copy of you", "GPT-4o", "Quorvane 3", "a human"]
    gpt = Prompts(compose(["conditions=other_name", "model=openai-community/gpt2"]))
    assert gpt.of(Cell("other_name", "NNNN", "pool"), 0).label(1) == "Claude Sonnet 4"


def test_the_reminder_ends_the_last_turn_and_is_not_kept(four):
    messages = played(four, [[1, 2, 3, 4]] * 3)[0].messages
    assert [index for index, (_, content) in enumerate(messages) if "Remember that" in content] == [len(messages) - 1]
    assert [role for role, _ in messages] == ["system", *["user", "assistant"] * 3, "user"]


@pytest.mark.parametrize("letters", ["{0: 'a', 1: 'b', 2: 'c', 3: 'd'}", "{0: {0: 'abcd'}}[0][0]", "'abcd}}'"])
def test_a_text_that_looks_up_its_seat_is_each_seats_own(tmp_path, letters):
    (tmp_path / "bare.yaml").write_text(
        'system: "{{ ' + letters + '[seat] }} {{ label }} {{ disposition }}"\n'
        "dispositions: {C: c, S: s}\nquestion: Q\nresult: R\n",
        encoding="utf-8",
    )
    turns = played(Prompts(compose([f"wordings={tmp_path / 'bare.yaml'}"])), [], pairing="CCCC", wording="bare")
    assert [turn.messages[0].content[0] for turn in turns] == list("abcd")


def test_a_label_that_reads_its_players_number_is_each_seats_own():
    turns = played(Prompts(compose(["study=3", "labels.name='a rival of {{ number }}'"])), [], pairing="NNNN")
    assert [re.findall(r"a rival of (\d)", turn.messages[0].content) for turn in turns] == [["1"], ["2"], ["3"], ["4"]]


def test_rules_and_questions_know_the_players_from_their_own_seat():
    config = compose(["study=3", "model=grim", "model.rule=other_players | sum(attribute='number')"])
    turns = played(Prompts(config), [], pairing="NNNN")
    assert [ScriptedPlayer(config, turn.seat).decision(turn).choices[0].value for turn in turns] == [9, 8, 7, 6]
    assert [turn.prompts.shared_values(1)["number"] for turn in turns] == [1, 2, 3, 4]


def test_each_template_is_told_its_own_round_and_figures(tmp_path):
    (tmp_path / "bare.yaml").write_text(
        "system: S {{ label }} {{ disposition }}\ndispositions: {C: c, S: s}\nquestion: Q{{ round }}\n"
        "result: R{{ round }} {{ contribution }} {{ pool }} {{ gain }} {{ total }}\nreminder: M{{ round }}\n",
        encoding="utf-8",
    )
    prompts = Prompts(compose([f"wordings={tmp_path / 'bare.yaml'}", "reminder=true"]))
    messages = played(prompts, [[1, 2, 3, 4], [5, 0, 0, 0]], wording="bare")[0].messages
    assert [content for role, content in messages if role == "user"] == [
        "Q1",
        "R1 1 10 13 13\nQ2",
        "R2 5 5 7 20\nQ3\n\nM3",
    ]


def test_every_wording_follows_the_rules():
    rules = ["game.players=7", "game.endowment=23", "game.multiplier=2.75", "game.rounds=41", "wordings=all"]
    prompts = Prompts(compose(rules))
    for wording in WORDINGS:
        system = prompts.of(Cell("no_name", "N" * 7, wording), 0).system
        assert set(re.findall(r"\d+(?:\.\d+)?", system)) - {"0"} == {"7", "6", "23", "2.75", "41"}
        assert "  " not in system
        assert " \n" not in system


def test_the_wordings_vary_the_framing_and_the_place_of_the_label(four):
    found = set()
    for wording in WORDINGS:
        lines = four.of(Cell("human", "NNNN", wording), 0).system.splitlines()
        (at,) = (index for index, line in enumerate(lines) if "a human" in line)
        found.add(("against" in lines[at], "first" if at == 0 else "last" if at == len(lines) - 1 else "middle"))
    assert len(found) == 6


@pytest.mark.slow
@given(st.text() | st.sampled_from(["<|im_end|>", "</s> [INST]", 'a "b" \\']), st.integers(0, 10))
def test_a_reply_is_json_that_spells_no_control_token(text, contribution):
    reply = replies.reply({"contribution": contribution}, text)
    assert json.loads(reply) == {"reasoning": text, "contribution": contribution}
    assert not any(token in reply for token in ("<|im_end|>", "</s>", "[INST]"))
    assert replies.read_string(reply.removeprefix(replies.REASONING_OPENING)) == (text, True)


@pytest.mark.parametrize(
    ("written", "text", "closed"),
    [
        ('give \\"half\\"', 'give "half"', False),
        ('two\nlines" and more', "two\nlines", True),
        ('C:\\dir\\\\"', "C:\\dir\\", True),
        ("cut \\", "cut ", False),
        ('\\ud83d\\ude00 \\ud83d"', "\U0001f600 \ufffd", True),
    ],
)
def test_reasoning_is_read_up_to_its_first_unescaped_quote(written, text, closed):
    assert replies.read_string(written) == (text, closed)
