"""How a game's definition is checked and applied, with no text and no players."""

from fractions import Fraction

import pytest
import yaml

from pgg_local.game.definition import GameDefinition
from pgg_local.game.names import GameError
from pgg_local.game.rules import Rules
from pgg_local.game.state import FreeText, GameState

BASE = """
players: 3
rounds: 3
parameters: {most: 4}
round: [pick]
stages: {pick: {ask: {x: {to: most}}, pay: x}}
outcomes: {x: {value: x, range: [0, most]}}
"""


def rules(changes=""):
    return Rules(GameDefinition(**yaml.safe_load(BASE) | (yaml.safe_load(changes) or {})), "mine.yaml")


def start(changes="", lot=None):
    checked = rules(changes)
    return GameState(checked, checked.rounds, lot)


def pick(state, *values):
    return state.settle([{"x": value} for value in values])


def test_parameters_may_differ_by_seat_and_round():
    state = start("parameters: {base: [1, 2, 3], most: base * round + min(all.base)}")
    assert [fields[0].values for fields in state.fields] == [range(3), range(4), range(5)]
    pick(state, 0, 0, 0)
    assert [fields[0].values for fields in state.fields] == [range(4), range(6), range(8)]
    assert state.rules.outcomes["x"].high == 10


def test_stopping_early_changes_nothing_of_what_is_known_to_vary():
    whole = rules("parameters: {most: 3 + (round - 1) * seat}")
    stopped = Rules(whole.definition, "mine.yaml", stop_after=1)
    assert (stopped.varying_by_round, stopped.varying_by_seat) == (["most"], whole.varying_by_seat)


def test_an_outcome_that_play_stops_before_is_not_exact():
    whole = rules("outcomes: {last: {who: round == rounds, value: x, range: [0, most]}}")
    assert not Rules(whole.definition, "mine.yaml", stop_after=1).outcomes["last"].opens_game


def test_every_seat_reads_before_any_is_changed():
    state = start("{state: {held: seat}, stages: {pick: {ask: {x: {to: 1}}, let: {held: sum(rest.held)}, pay: held}}}")
    assert [view.values["gain"] for view in pick(state, 0, 0, 0)] == [3, 2, 1]
    assert [view.values["total"] for view in pick(state, 0, 0, 0)] == [6, 6, 6]


def test_a_seat_knows_only_its_answers_and_what_it_is_shown_or_told():
    state = start(
        "stages: {pick: {draw: {luck: {to: 9}, hint: {to: 9}}, show: hint, ask: {x: {to: most}},"
        " let: {sum_x: sum(all.x), secret: 7}, tell: sum_x, reveal: {x: seat == 0}}}",
        lot=lambda round, seat, field: seat + len(field.name),
    )
    assert state.views[1].values == {"gain": 0, "total": 0, "hint": 5}
    first, second, _ = pick(state, 1, 2, 3)
    assert second.values == {"gain": 0, "total": 0, "hint": 5, "x": 2, "sum_x": 6}
    assert (first.revealed, second.revealed) == ({"x": {1: 2, 2: 3}}, {})


def test_answers_aimed_at_each_other_player_reach_only_their_target():
    state = start(
        "stages: {pick: {ask: {x: {to: most}, gift: {to: 9, for_each_other: true},"
        " note: {text: 5, for_each_other: true}}, pay: sum(received.gift) - sum(gift), reveal: [note]}}"
    )
    assert len({(field.stream, field.target) for field in state.fields[0]}) == 5
    answers = [
        {field.key: f"{seat} to {field.target}" if field.is_text else seat for field in fields}
        for seat, fields in enumerate(state.fields)
    ]
    views = state.settle(answers)
    assert [view.values["gain"] for view in views] == [3, 0, -3]
    assert views[0].revealed == {"note": {1: "1 to 0", 2: "2 to 0"}}
    assert isinstance(views[0].revealed["note"][1], FreeText)


def test_an_outcome_has_no_value_where_its_who_is_false():
    state = start("outcomes: {share: {who: role > 0 and sum(all.x) > 0, value: x / sum(all.x), range: [0, 1]}}")
    pick(state, 0, 0, 0)
    pick(state, 1, 2, 0)
    assert state.rules.outcomes["share"].seats == (1, 2)
    assert [[past.outcomes for past in history] for history in state.history[:2]] == [
        [{}, {}],
        [{}, {"share": Fraction(2, 3)}],
    ]


def test_an_outcome_that_some_legal_answer_leaves_undefined_has_no_value_by_answer():
    checked = rules("outcomes: {x: {value: 1 / (x - 2), range: [-1, 1]}}")
    assert checked.outcome_by_answer("x", 1, 0, "x", [1, 3]) == [-1, 1]
    assert checked.outcome_by_answer("x", 1, 0, "x", range(5)) is None


@pytest.mark.parametrize(
    ("who", "seats"),
    [
        ("role > 0 and sum(all.x) > 3", {1, 2}),
        ("sum(all.x) > 3 and role > 0", {1, 2}),
        ("role > 0 or sum(all.x) > 3", {0, 1, 2}),
        ("x > 0 and x < 3", {0, 1, 2}),
        ("not (x > 0 and role > 0)", {0, 1, 2}),
        ("x > 0 and 1 / role > 0", {0, 1, 2}),
    ],
)
def test_a_seat_may_be_asked_unless_the_parameters_rule_that_out(who, seats):
    checked = rules("{round: [pick, b], stages: {pick: {ask: {x: {to: 4}}}, b: {who: " + who + ", ask: {y: {to: 1}}}}}")
    assert checked.seats_where("stages.b.who", checked.stages["b"].who) == seats


@pytest.mark.parametrize("part", ["ask", "draw"])
@pytest.mark.parametrize(("who", "opens_game"), [("role == 0", True), ("role < 2", False), ("true", False)])
def test_an_answer_opens_the_game_only_for_the_seats_that_give_it_first(part, who, opens_game):
    changes = {
        "round": ["lead", "follow"],
        "stages": {
            "lead": {"who": "role == 0", "ask": {"x": {"to": 4}}, "reveal": "x"},
            "follow": {"who": "role > 0", part: {"x": {"to": 4}}},
        },
        "outcomes": {"x": {"who": who, "value": "x", "range": [0, 4]}},
    }
    assert rules(yaml.safe_dump(changes)).outcomes["x"].opens_game == opens_game


@pytest.mark.parametrize(
    ("pay", "has_roles"),
    [("all.x[0]", True), ("(all.x)[0]", True), ("x * role", True), ("x in [1, 2]", False), ("x * [2, 1][0]", False)],
)
def test_seats_have_roles_only_where_a_played_formula_tells_them_apart(pay, has_roles):
    stages = {"pick": {"ask": {"x": {"to": 4}}, "pay": pay}, "unplayed": {"pay": "all.x[0]"}}
    assert rules(yaml.safe_dump({"stages": stages})).has_roles == has_roles


def test_a_game_ends_early_once_its_rule_holds_for_any_seat():
    state = start("ends: x == 4")
    pick(state, 0, 3, 0)
    assert not state.finished
    pick(state, 0, 4, 0)
    assert (state.finished, state.ended_early, state.length) == (True, True, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("stages: {pick: {ask: {x: {to: mots}}}}", r"stages.pick.ask.x.to: there is no value called mots.*mean most\?"),
        ("stages: {pick: {who: x > 0, ask: {x: {to: 1}}}}", "stages.pick.who: x has no value here"),
        ("stages: {pick: {ask: {x: {to: 1}}, tell: y}}", "stages.pick.tell: there is no value called y"),
        ("stages: {pick: {ask: {x: {to: 1}}, pay: partner.x}}", "needs a game of two players"),
        ("stages: {pick: {ask: {x: {to: 1}}, pay: sum(received.x)}}", "for_each_other"),
        ("stages: {pick: {ask: {x: {to: 1}}, let: {total: 1}}}", "stages.pick.let.total: the name total is taken"),
        ("stages: {pick: {ask: {x: {to: 1}}, let: {most: 1}}}", "the name most is taken"),
        ("stages: {pick: {ask: {x: {to: 1}}, pay: y}, later: {let: {y: 1}}}", "stage later, which is not played"),
        ("stages: {pick: {who: role == 3, ask: {x: {to: 1}}}}", "stages.pick.who: it is true for no seat"),
        ("round: [pik]", "round: there is no stage pik"),
        ("parameters: {most: [1, 2]}", "parameters.most: it lists 2 values"),
        ("parameters: {most: 1 / (round - 3) ** 2}", "parameters.most: for seat 0 in round 3, it divides by zero"),
        ("outcomes: {x: {value: x, range: [0, x]}}", "outcomes.x.range: it may use only parameters"),
        ("outcomes: {x: {who: role == 3, value: x, range: [0, 1]}}", "outcomes.x.who: it is true for no seat"),
    ],
)
def test_a_mistake_is_refused_with_its_file_key_and_cause(changes, message):
    with pytest.raises(GameError, match=f"^mine.yaml: .*{message}"):
        rules(changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            "stages: {pick: {ask: {x: {to: 4}}, pay: 1 / (x - 2)}}",
            r"pick.pay: for seat 1 .* x is \[1, 2, 3\], it divides",
        ),
        ("ends: all.x", "ends: .* a list where true or false is needed"),
        ("stages: {pick: {ask: {x: {to: 4}}, let: {y: all.x, z: all.y, w: all.z}}}", "let.w: .* nested more than 2"),
        ("outcomes: {x: {value: x, range: [0, 2]}}", "outcomes.x: for seat 2 .* outside its range of 0 to 2"),
        ("{round: [pick, again], stages: {pick: {ask: {x: {to: 4}}}, again: {ask: {x: {to: 4}}}}}", "has set x"),
        ("{round: [pick, b], stages: {pick: {ask: {x: {to: 4}}}, b: {ask: {y: {to: x / 2}}}}}", "Round it with floor"),
        ("{round: [pick, b], stages: {pick: {ask: {x: {to: 4}}}, b: {ask: {y: {from: 2, to: x}}}}}", "from 2 to 1"),
    ],
)
def test_a_mistake_that_shows_in_play_names_the_answers_that_led_to_it(changes, message):
    with pytest.raises(GameError, match=message):
        pick(start(changes), 1, 2, 3)
