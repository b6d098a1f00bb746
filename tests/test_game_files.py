"""From `game=NAME` or a user's game file to a checked config, and the examples of the docs."""

import json
import re
from pathlib import Path

import pytest

import pgg_local
from pgg_local.config import overrides
from pgg_local.config.complete import amend
from pgg_local.config.compose import compose, compose_jobs, compose_sweep
from pgg_local.config.game import FileGameSettings, PublicGoodsSettings
from pgg_local.config.identity import differences, fingerprint
from pgg_local.errors import UserError
from pgg_local.play import trials
from pgg_local.play.design import GameKey
from pgg_local.play.preflight import check_prompts
from pgg_local.play.prompts import Prompts
from pgg_local.store import manifest

DOCS = Path(__file__).parent.parent / "docs"
PAGES = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("tutorial-game.md", "games.md"))
EXAMPLES = dict(re.findall(r"^cat > (\S+) <<'END'\n(.*?)^END$", PAGES, re.MULTILINE | re.DOTALL))
GIFT = """\
about: One player gives.
players: 2
rounds: 3
parameters: {budget: 10, rate: 2}
system: You have {{ budget }}, and a gift to {{ label }} is multiplied by {{ rate }}. {{ disposition }}
stages:
  give:
    ask: {gift: {to: budget}}
    let: {got: partner.gift * rate, kept: budget - gift}
    pay: kept + got
    tell: [got, kept]
    question: Give how much? {{ answer_format }}
    result: You got {{ got }}.
outcomes:
  gift: {value: gift, range: [0, budget]}
  kept: {value: kept, range: [0, budget]}
"""

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (EXAMPLES | {"gift.yaml": GIFT}).items():
        write(name, text)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text(text, encoding="utf-8")


def edit_gift(old, new):
    assert old in GIFT
    write("gift.yaml", GIFT.replace(old, new, 1))


def config(*keys):
    return compose(["model=random", *keys])


def untold(*keys):
    return [caveat.text for caveat in check_prompts(Prompts(config(*keys))) if caveat.kind == "Untold rule"]


def sent(*keys):
    """What seat 0 has been sent by its last turn."""
    prompts = Prompts(config(*keys))
    key = GameKey(prompts.config.conditions[0], prompts.config.pairings[0], prompts.config.wordings[0], 0)
    turns = [game.turn(0) for game in trials.HIGHEST.stages(prompts, key) if game.is_asked(0)]
    return "\n".join(message.content for message in turns[-1].messages)


def play(game, rules, *keys):
    write("script.yaml", json.dumps({"id": "script", "rules": rules}))
    folder = pgg_local.run([f"game={game}", "model=script.yaml", "pairings=N", "conditions=name", "games=1", *keys])
    return pgg_local.load(folder).sort_values(["round", "seat"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    ask:", "    who: 1\n    ask:", "must be a test"),
        ("rate: 2", "rate: 1,6", "line 4: '6' has no value"),
        ("to: budget", "to: 1,000", "'000' has no value"),
        ("outcomes:", "wordings: {b: {system: Think, then give.}}\noutcomes:", "'then give.' has no value"),
        ("[0, budget]", "[0, max(budget, 1)]", "put quotes around a formula that holds a comma"),
        ("outcomes:", "ends: 2\noutcomes:", "must be a test"),
        ("outcomes:", "  after: {let: {gift: 0}}\noutcomes:", "the name gift is taken"),
        ("outcomes:", "  after: {ask: {gift: {options: [a, b]}}}\noutcomes:", "a field gift with other answers"),
        ("outcomes:", "  b: {draw: {x: {options: [up]}}, pay: \"'Up' in all.x\"}\noutcomes:", "x is never 'Up'"),
        ("rate: 2}\nsystem: You", "rate: 2, loud: no}\nsystem: A{% if loud %}!{% endif %}", "the word 'no' where true"),
        ("got {{ got }}", "got {{ partner.gift }}", "Player . has no gift that this player has learnt"),
    ],
)
def test_what_would_silently_mean_something_else_is_refused(old, new, message):
    edit_gift(old, new)
    with pytest.raises(UserError, match=message):
        untold("game=gift.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [trust]\nstages: {tax: {pay: -1}}", "adds the stage tax"),
        ("defaults: [trust]\nparameters: {multipler: 2}", "nothing reads it. Did you mean multiplier"),
        ("defaults: [public_goods]\nparameters: {cost: 2}", "parameters.cost has no effect"),
        ("defaults: [public_goods]\nparameters: {feedback: full}", "no formula looks for that word"),
        ("defaults: [lottery]\nparameters: {feedback: full}", "Choose from: individual, pool"),
        ("defaults: [dilemma]\nstages: {choose: {revel: null}}", "Did you mean stages.choose.reveal"),
    ],
)
def test_a_change_to_a_game_that_would_change_nothing_is_refused(text, message):
    write("more.yaml", text)
    with pytest.raises(UserError, match=message):
        config("game=more.yaml")


def test_a_new_parameter_may_be_for_a_text_alone():
    write("more.yaml", "defaults: [trust]\nparameters: {alike: 20}\nlabels: {no_name: '{{ alike }}% like you'}")
    assert "20% like you" in sent("game=more.yaml")


@pytest.mark.parametrize("key", ["labels.no_name='{{ alike }}% like you'", "wordings=./told.yaml"])
def test_a_new_parameter_may_be_for_a_text_outside_its_file(key):
    write("more.yaml", "defaults: [trust]\nparameters: {alike: 20}")
    write("told.yaml", "system: '{{ label }} is {{ alike }}% like you. {{ disposition }}'")
    assert "20% like you" in sent("game=more.yaml", key)


def test_a_word_may_be_one_that_only_another_parameter_looks_for():
    changes = {"parameters": {"punish": {"cost": "3 if feedback == 'rich' else 1"}}, "round": ["contribute", "punish"]}
    write("more.yaml", json.dumps({"defaults": ["public_goods"], **changes}))
    assert config("game=more.yaml", "game.feedback=rich").game.rules.shared_parameter("punish.cost") == 3


def test_a_game_that_can_end_early_promises_no_number_of_rounds():
    edit_gift("outcomes:", "ends: gift == 0\noutcomes:")
    assert "There are at most 3 rounds." in sent("game=gift.yaml")


def test_the_others_parameters_can_be_shown_where_all_have_the_same():
    assert "gets 10.\nPlayer 3" in sent("game=threshold.yaml", "game.endowment=10")


def test_the_system_prompt_asks_for_every_field_beside_the_contribution():
    write("more.yaml", "defaults: [public_goods]\nstages: {contribute: {ask: {belief: {to: 10}}}}")
    assert '{"contribution": <integer>, "belief": <integer>}' in sent("game=more.yaml", "game.rounds=1")


def test_a_misspelt_rule_is_named_where_a_strategy_answers_in_its_place(cli):
    result = cli.ok("plan", "game=trust", "model=random", "model.rules.sennt=3")
    assert "The rules for sennt are not used: this game asks for sent, returned." in result.out + result.err


def test_a_field_for_each_other_player_is_answered_by_chance_or_needs_a_rule():
    edit_gift("outcomes:", "  rate: {ask: {mark: {to: 3, for_each_other: true}}, question: Rate.}\noutcomes:")
    folder = pgg_local.run(["game=gift.yaml", "model=random", "pairings=N", "conditions=name", "games=1"])
    marks = pgg_local.load(folder, table="actions").query("field == 'mark'")
    assert list(marks["probabilities"].iloc[0]) == [0.25] * 4
    with pytest.raises(UserError, match="has no rule for mark"):
        play("gift.yaml", {"gift": "1"})


def test_the_others_mean_leaves_out_a_bystander():
    rows = play("bystander", {"contribution": "history[-1].others_mean if history else 6"}, "game.rounds=2")
    assert rows["contribution"].dropna().tolist() == [6] * 8


def test_the_beauty_contest_pays_the_nearest_and_shares_a_tie():
    rows = play("beauty.yaml", {"guess": "[[10, 30, 60, 100], [0, 28, 28, 100]][round - 1][seat]"}, "game.rounds=2")
    assert rows["gain"].tolist() == [0, 12, 0, 0, 0, 6, 6, 0]  # The targets are 35 and 27.3.


def test_the_threshold_game_pays_its_bonus_from_the_threshold_up():
    rows = play("threshold.yaml", {"given": "[[5, 4, 6], [5, 3, 6]][round - 1][seat]"}, "game.rounds=2")
    assert rows["gain"].tolist() == [12, 18, 21, 0, 7, 9]
    assert rows["share_given"].tolist() == [1, 0.4, 0.4, 1, 0.3, 0.4]
    assert rows["success"].tolist() == [1, 1, 1, 0, 0, 0]


def test_punishment_needs_more_than_half_of_the_votes():
    rules = {
        "vote": "'yes' if seat < 4 - round else 'no'",
        "contribution": "10 if seat else 0",
        "punishment": "1 if allowed and theirs < own else 0",
    }
    rows = play("vote.yaml", rules, "game.rounds=2")
    assert rows["gain"].tolist() == [22 - 9, 11, 11, 11, 22, 12, 12, 12]  # The pool of 30 pays 12 each.
    assert rows["voted_yes"].tolist() == [1, 1, 1, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("game", ["beauty.yaml", "threshold.yaml", "vote.yaml"])
def test_the_examples_tell_their_rules(game):
    assert untold(f"game={game}", "game.rounds=2", "pairings=N") == []


def test_a_game_has_its_own_size_and_wording_unless_the_user_gives_others():
    trust = config("study=3", "game=trust")
    assert (trust.game.players, trust.game.rounds, trust.game.parameters) == (2, 10, {"endowment": 10, "multiplier": 3})
    assert (trust.games, trust.pairings, trust.wordings) == (50, ["CC", "NN", "SS"], ["default"])
    assert config("study=controls", "game=trust").wordings == ["default", "ledger", "story"]
    assert config("game=commons", "game.players=3", "pairings=c,NNS").pairings == ["CCC", "NNS"]
    assert config("game=dilemma", "game.reward=4").game.parameters["reward"] == 4


@pytest.mark.parametrize(
    "text",
    [
        "game: mine\ngame.rate: 5",
        "game: {name: mine.yaml, rate: 5}",
        "defaults:\n  - '3'\n  - game: mine\ngame: {rate: 5}",
    ],
)
def test_a_study_finds_a_game_beside_it(text):
    write("lab/mine.yaml", GIFT)
    write("lab/plan.yaml", text)
    game = config("study=lab/plan.yaml").game
    assert (game.name, game.players, game.parameters) == ("mine", 2, {"budget": 10, "rate": 5})


def test_a_config_dir_a_sweep_and_python_choose_games(tmp_path):
    write("lab/game/mine.yaml", GIFT)
    jobs = compose_jobs(["model=random", "game=mine,trust,public_goods"], tmp_path / "lab", multirun=True)
    assert [job.config.game.name for job in jobs] == ["mine", "trust", "public_goods"]
    keys = {"model": "random", "game": {"name": Path("gift.yaml"), "budget": [4, 8], "rate": "round / 2"}}
    (job,) = compose_sweep(overrides.from_python(keys, False), None, False)
    assert job.config.game.parameters == {"budget": [4, 8], "rate": "round / 2"}


def test_what_cfg_prints_is_the_same_experiment(cli):
    keys = ["game=gift.yaml", "game.budget=[4,8]", "game.rate=min(round, 2)"]
    write("again.yaml", cli.ok("model=random", *keys, "--cfg", "job", "--resolve").out)
    assert differences(compose(["study=again.yaml"]), config(*keys)) == []


def test_the_public_goods_game_is_stored_as_before_while_it_has_only_the_released_keys():
    assert config("game=public_goods", "game.multiplier=2") == config("game.multiplier=2")
    assert isinstance(config("game.stages=contribute,punish", "game.punish.cost=2").game, PublicGoodsSettings)
    assert isinstance(config("game.multiplier=2-round/20").game, FileGameSettings)
    same = ["game.stages=talk,contribute,punish", "game.rounds=2"]
    assert sent(*same, "game.endowment=[10,10,10,10]") == sent(*same)


def test_the_lottery_adds_one_line_to_the_public_goods_prompt():
    usual, lottery = (sent(f"game={game}", "game.rounds=1").splitlines() for game in ("public_goods", "lottery"))
    assert [line for line in lottery if "by lot" not in line] == usual
    assert len(lottery) == len(usual) + 1


@pytest.mark.parametrize("label", ["'a human' if round < 3 else name", "{3: name}.get(round, 'a human')"])
def test_a_built_in_wording_announces_a_label_that_changes(label):
    keys = ["conditions=late", "game.rounds=3", "labels.late={{ " + label + " }}"]
    assert sent(*keys).count("From this round on, each other player is Random.") == 1
    assert config().templates["pool"].label_change is None


def test_a_stop_changes_no_stored_text():
    write("peek.yaml", "{defaults: [public_goods], stages: {contribute: {reveal: {contribution: round > 2 and pool}}}}")
    keys = ["game=peek.yaml", "game.multiplier=2-round/20", "conditions=rated", "labels.rated=rated {{ multiplier }}"]
    stopped = config(*keys, "game.stop_after=1").templates
    assert stopped["pool"].feedback
    assert stopped["pool"].label_change
    assert stopped == config(*keys).templates


@pytest.mark.parametrize(
    ("condition", "is_stated"),
    [
        ("round > 2", True),
        ("round > rounds", False),
        ("pool > 3 and endowment > 0", True),
        ("pool > 3 and endowment > 99", False),
        ("endowment > 99 and pool > 3", False),
        ("endowment > 99 or pool > 3", True),
    ],
)
def test_the_feedback_rule_is_stated_unless_the_parameters_rule_it_out(condition, is_stated):
    write("peek.yaml", "{defaults: [public_goods], stages: {contribute: {reveal: {contribution: " + condition + "}}}}")
    stopped = config("game=peek.yaml", "game.stop_after=2").templates
    assert bool(stopped["pool"].feedback) == is_stated
    assert stopped == config("game=peek.yaml").templates


def test_a_seat_that_was_not_shown_the_round_still_knows_it():
    edit_gift("outcomes:", "  rest: {who: role == 1, show: [round], result: 'Round {{ round }} ends.'}\noutcomes:")
    assert "Round 2 ends." in sent("game=gift.yaml")


def test_a_game_without_dispositions_plays_neutral_players():
    edit_gift(" {{ disposition }}", "")
    assert config("game=gift.yaml").pairings == ["NN"]
    with pytest.raises(UserError, match="pairings=N"):
        untold("game=gift.yaml", "pairings=C,S")


def test_a_wording_file_takes_what_it_lacks_from_the_game():
    write("curt.yaml", "stages: {give: {question: Well then.}}")
    text = sent("game=gift.yaml", "wordings=curt.yaml")
    assert text.startswith("You have 10")
    assert text.endswith("You got 20.\nWell then.")


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("about: One player gives.", "# A comment.\nabout: Other words.", None),
        ("{budget: 10, rate: 2}", "{rate: 2.0, budget: 10}", None),
        ("[got, kept]", "[kept, got]", None),
        ("budget - gift", "budget \u2013 gift", None),
        ("rate: 2", "rate: 3", "game.rate is 2 there and 3 here"),
        ("kept + got", "kept + got + 1", "stages.give.pay"),
        (
            "got: partner.gift * rate, kept: budget - gift",
            "kept: budget - gift, got: partner.gift * rate",
            "give.order",
        ),
        ("value: kept,", "value: kept / 2,", "outcomes.kept.value"),
    ],
)
def test_the_fingerprint_covers_the_rules_and_a_conflict_names_the_key(old, new, key):
    before = config("game=gift.yaml")
    edit_gift(old, new)
    after = config("game=gift.yaml")
    assert (fingerprint(before) == fingerprint(after)) == (key is None)
    assert [key in conflict for conflict in differences(before, after)] == ([True] if key else [])


def test_a_scripted_players_rules_are_in_the_fingerprint():
    write("script.yaml", "id: script\nrules: {gift: 1}")
    keys = ["game=gift.yaml", "model=script.yaml"]
    assert fingerprint(compose(keys)) != fingerprint(compose([*keys, "model.rules.gift=2"]))


def test_a_run_resumes_and_reruns_after_its_file_is_gone(cli):
    write("gift.yaml", GIFT + "wordings:\n  curt:\n    stages: {give: {question: Well then.}}")
    keys = ["game=gift.yaml", "pairings=N", "games=1"]
    changes = ["game.rate=[1,3]", "game.end_chance=0.5", "wordings=curt"]
    fresh = config(*keys, *changes)
    folder = pgg_local.run(["model=random", *keys])
    assert folder.name.startswith("demo-gift-random-")
    Path("gift.yaml").unlink()
    cli.ok("resume", folder, "games=2")
    assert "game.rate is 2 there and 3 here" in cli("resume", folder, "game.rate=3").err
    assert "Did you mean game.rate?" in cli("rerun", folder, "--out", "new", "game.rat=3").err
    cli.ok("rerun", folder, "--out", "new", *changes)
    stored = manifest.read_played(Path("new")).config
    assert differences(stored, fresh) == []
    assert stored.templates == fresh.templates


def test_a_stored_public_goods_game_takes_a_parameter_by_seat():
    changed = amend(config(), ["game.endowment=[5,10,15,20]"])
    assert differences(changed, config("game.endowment=[5,10,15,20]")) == []
    assert differences(config(), changed)[0] == "game.endowment is 10 there and [5, 10, 15, 20] here"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["game=trsut"], "Did you mean trust?"),
        (["game=trust", "game.multipler=2"], "Did you mean game.multiplier?"),
        (["game=trust", "game.punish.cost=2"], "the game trust has no such parameter"),
        (["game=trust", "game.multiplier=lots"], "it must be a number"),
        (["game=trust", "game.endowment=1.000"], "ambiguous"),
        (["game=trust", "game.endowment=[1,2,3]"], "one for each of the 2 players"),
        (["game=trust", "wordings=pool"], "the game trust has no wording pool"),
        (["game=trust", "game.definition.about=x"], "unknown key"),
        (["game=lottery", "game.feedback=indivdual"], "Did you mean individual?"),
        (["game=lottery", "game.feedback=full"], "no formula looks for that word. Choose from: individual, pool"),
        (["game=vote.yaml", "game.punish.capped=maybe"], "it must be true or false"),
        (["game=trust", "game.variant_wording=true"], "has no effect"),
        (["study=gift.yaml"], "Write game=gift.yaml"),
        (["game=lottery", "game.punish.cost=2"], "game.punish.cost has no effect"),
        (["game.endowment=[1,2,3,4]", "game.stages=punish,contribute"], "stages must hold contribute"),
    ],
)
def test_a_bad_key_is_refused(keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config(*keys)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pay:", "pays:", "unknown key stages.give.pays. Did you mean pay?"),
        ("system:", "sytem:", "unknown key sytem. Did you mean system?"),
        ("kept + got", "kept + gto", "stages.give.pay: there is no value called gto"),
        (
            "kept + got",
            "kept / gift",
            "stages.give.pay: for seat 0 in round 1, where gift is [0, 0], it divides by zero",
        ),
        ("value: kept,", "value: got,", "outcomes.kept: for seat 0 in round 1, where gift is [10, 10], it is 20"),
        ("Give how much?", "You will get {{ got }}.", "stages.give.question uses got, which is hidden"),
        ("outcomes:", "wordings: {b: {stages: {give: {question: '{{ got }}'}}}}\noutcomes:", "wording b: stages.give"),
        (
            "outcomes:",
            "wordings: {b: {stages: {giv: {question: Speak.}}}}\noutcomes:",
            "stages.giv: the game has no such",
        ),
        ("    question: Give how much? {{ answer_format }}\n", "", "stages.give.question is missing"),
        (
            "{to: budget}}",
            "{to: budget}, say: {options: [no, 1, no]}}",
            "stages.give.ask.say: lists the option no twice",
        ),
        ("{to: budget}}", "{to: budget}, say: {options: ['a\"b']}}", "cannot be an answer"),
        ("{to: budget}}\n    let: {", "{to: 1}, say: {options: [yes]}}\n    let: {x: say == 'yse', ", "never 'yse'"),
        ("rate: 2", "rate: 2, rounds: 4", "parameters.rounds: the name rounds is taken"),
        ("rounds: 3", "rounds: 1.000", "rounds is 1.000, which is ambiguous"),
    ],
)
def test_a_mistake_in_a_file_is_refused_with_its_key(cli, old, new, message):
    edit_gift(old, new)
    result = cli("model=random", "game=gift.yaml", "pairings=N")
    assert result.status == 2
    assert "gift.yaml: " in result.err
    assert message in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "advice"),
    [(GIFT.replace("    pay", "\tpay"), "Line 10 is indented with a tab"), (f"```yaml\n{GIFT}```", "Remove the lines")],
    ids=["tab", "fence"],
)
def test_a_file_that_is_not_yaml_gets_its_cause(text, advice):
    write("gift.yaml", text)
    with pytest.raises(UserError, match=advice):
        config("game=gift.yaml")


def test_a_mistake_that_shows_only_in_play_stops_the_run_and_keeps_its_rounds(cli):
    """No trial game has the gifts 617 and 283 together."""
    edit_gift("kept + got", "kept + got / (abs(gift - 617) + abs(partner.gift - 283))")
    write("script.yaml", "id: script\nrules: {gift: '[617, 283][seat] if round == 3 else 1'}")
    keys = ["game=gift.yaml", "game.budget=1000", "model=script.yaml", "pairings=N", "conditions=name", "games=1"]
    for _ in range(2):
        result = cli(*keys, "out=run")
        assert "stages.give.pay: for seat 0 in round 3, where gift is [617, 283], it divides by zero" in result.err
        assert result.status == 2
        assert pgg_local.load("run")["round"].tolist() == [1, 1, 2, 2]
    cli.ok("replay", "run")


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        (["game.endowment=[5,10,15,20]"], "only its own endowment"),
        (["game.multiplier=2 - round / 10"], "only the multiplier of round 1"),
        (["game=lottery", "game.stages=lots,contribute,punish"], "with the stage punish"),
        (["game=trust", "game.stages=send"], "without the stage return"),
        (["game=greedy.yaml"], "stages.contribute.pay changes the rules"),
        (["game=greedier.yaml"], "stages.contribute.pay changes the rules"),
        (["game=bystander", "game.harm=3"], None),
        (["game=stag_hunt", "game.reward=5"], None),
    ],
)
def test_a_wording_that_may_state_false_rules_is_warned_of(keys, warning):
    write("greedy.yaml", "defaults: [public_goods]\nwordings: [pool]\nstages: {contribute: {pay: pool}}")
    write("greedier.yaml", "defaults: [greedy]\nplayers: 3")
    texts = untold(*keys, "game.rounds=2", "pairings=N")
    assert [warning in text for text in texts] == ([True] if warning else [])
