"""A file means what the command line means, and a template gives the same text every time, and soon."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.config.files import bundled, read_yaml
from pgg_local.errors import UserError
from pgg_local.play.prompts import render

pytestmark = pytest.mark.usefixtures("cli", "no_report")
WORDING = {
    "system": "{{ label }} {{ disposition }}",
    "dispositions": {"C": "c", "S": "s"},
    "result": "r",
    "question": "q",
}


def study(text):
    Path("mine.yaml").write_text(text, encoding="utf-8")
    return compose(["study=mine.yaml"]).model_copy(update={"study": "3"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("model.display_name: Claude\nmodel: matcher", "model=matcher model.display_name=Claude"),
        ("model: llama4\nmodel.id: acme/Great-7B", "model=llama4 model.id=acme/Great-7B"),
        ("defaults: [{model: matcher, opponent: random}]", "model=matcher opponent=random"),
        ("game.rounds: 5\ngame: {endowment: 7}", "game.rounds=5 game.endowment=7"),
        ("games: 1e3\nseed: 010\ngame.multiplier: 1.000", "games=1000 seed=10 game.multiplier=1"),
        ("game: {players: 6}", "game.players=6"),
        ("model.template_args: {thinking: false}", "model.template_args.thinking=no"),
        ("reasoning: yes\nreminder: Off", "reasoning=true reminder=false"),
        ("model.display_name: No\nmodel.revision: 12e4", "model.display_name=No model.revision=12e4"),
        ("slurm: {account: 1.50, setup: [true]}", "slurm.account=1.50 slurm.setup=true"),
        (
            "conditions: [no, on, 3.10]\nlabels: {no: Null, on: 3.10, 3.10: yes}\ncontrasts: [[3.10, no]]",
            "conditions=no,on,3.10 labels={no:Null,on:3.10} labels.3.10=yes contrasts=[[3.10,no]]",
        ),
        (
            "conditions: [gpt-4.1, a.b]\nlabels.gpt-4.1: G\nlabels: {a.b: c}",
            "conditions=gpt-4.1,a.b labels.gpt-4.1=G labels.a.b=c",
        ),
        (
            "model: llama4\nopponent.engine_args: {hf_overrides.rope_theta: 1e6}",
            "model=llama4 opponent.engine_args.hf_overrides.rope_theta=1000000.0",
        ),
    ],
)
def test_a_study_file_gives_the_config_of_its_command_line(text, keys):
    saved, typed = study(text), compose(shlex.split(keys))
    assert saved.model_dump(exclude={"games"}) == typed.model_dump(exclude={"games"})
    assert saved.games == typed.games or "games" not in text


@pytest.mark.slow
@given(st.from_regex(r"[-+]?[0-9_]{0,3}[.:e]?[0-9]{1,3}|yes|No|ON|off|True|NULL|\.inf|0x1F|2020-01-01", fullmatch=True))
def test_no_text_is_retyped(text):
    config = study(f"model:\n  display_name: {text}\nlabels:\n  name: {text}\n")
    assert config.seats[0].display_name == config.labels["name"] == text


@pytest.mark.slow
def test_model_slurm_and_wording_files_are_read_in_the_same_way():
    Path("m.yaml").write_text(
        "id: a/b\ndisplay_name: 3.10\nengine_args.max_num_seqs: 4\nengine_args: {enforce_eager: no}"
    )
    Path("s.yaml").write_text("account: 1.10\nrequeues: 1e1")
    Path("w.yaml").write_text("system: x\ndispositions: {C: yes, S: no}\nresult: 1.50\nquestion: 010")
    config = compose(["model=m.yaml", "slurm=s.yaml", "wordings=w.yaml"])
    assert (config.seats[0].display_name, config.slurm.account, config.slurm.requeues) == ("3.10", "1.10", 10)
    assert config.seats[0].engine_args == {"max_num_seqs": 4, "enforce_eager": False}
    wording = config.templates["w"]
    assert (wording.dispositions.C, wording.result, wording.question) == ("yes", "1.50", "010")


def test_an_alias_may_stand_between_braces(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {b: x}\nc: {d: *a, <<: *a, e : y}\n", encoding="utf-8")
    assert read_yaml(tmp_path / "a.yaml")["c"] == {"b": "x", "d": {"b": "x"}, "e": "y"}


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("games: 1.000", "1 or 1000"),
        ("games: '2.000'", "2 or 2000"),
        ("reasoning: true\nreasoning_tokens: 1.000", "1 or 1000"),
        ("game: {multiplier: 1,6}", "'6' has no value"),
        ("labels:\n  name: {{ name }}", "quote text that starts with a brace"),
        ("game: {rounds:5}", "'rounds:5' has no value"),
        ("game.rounds: 5\ngame: {rounds: 7}", "game.rounds is set twice"),
        ("defaults: [{model: matcher}]\nmodel: random", "model is set twice"),
        ("game.talk.tokens: 5\ngame.talk: 3", "both as a value and as a block"),
        ("game: {players: 6}\npairings: [CCCC]", "CCCC has 4 letters"),
        ("conditions: &c [no_name, *c]", "aliases"),
        (BOMB, "aliases"),
        ("[a, b]: c", "line 1"),
        ("games: " + "[" * 5000, "not a YAML text file"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_ambiguous_or_endless_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        study(text)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "name"), [("wordings", "pool"), ("model", "matcher")])
def test_an_edited_copy_beside_a_study_is_never_passed_over(key, name):
    original = (bundled("conf") / key.removesuffix("s") / f"{name}.yaml").read_text(encoding="utf-8")
    Path(f"{name}.yaml").write_text(original, encoding="utf-8")
    assert study(f"{key}: {name}") == study(f"{key}: ./{name}.yaml")
    Path(f"{name}.yaml").write_text(original.replace("This is", "It is").replace("Matcher", "Mine"), encoding="utf-8")
    for attempt in (lambda: study(f"{key}: {name}"), lambda: compose([f"{key}={name}"])):
        with pytest.raises(UserError, match=f"Write ./{name}.yaml"):
            attempt()
    assert study(f"{key}: ./{name}.yaml") != study("seed: 0")


def doubling(expression):
    return "{% set a = label %}" + f"{{% set a = {expression} %}}" * 60 + "{{ a }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ['a', 'b'] | random }}",
        "{{ [['a', 'b']] | map('random') | join }}",
        "{{ lipsum() }}",
        "{{ label.upper }}",
        "{{ label.title | e }}",
        "{{ [1] | slice(90000000) | list }}",
        r"{{ '\ud800' }}",
        "{{ 'x' ~ ['a'] | map('upper') }}",
        "{{ ({'a': 1, 'b': 2}.keys() - []) | join }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set a = 'x' * 999 %}{% for i in a %}{% for j in a %}{% for k in a %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        *map(doubling, ["a ~ a", "a + a", "[a, a]", "a | replace('x', 'xx')", "'%s%s' % (a, a)"]),
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' * 10 ** 12 }}",
        "{{ 'x' | center(10 ** 12) }}",
        "{{ 'x'.ljust(10 ** 12) }}",
        "{{ '%099999999999d' % 1 }}",
        "{{ '%099999999999d' | format(1) }}",
        "{{ '{:99999999999}'.format(1) }}",
        "{{ '{x}'.format() }}",
        "{{ '{0}'.format() }}",
        "{% include 'other' %}",
        "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
    ],
    ids=lambda text: text[:50],
)
def test_a_template_that_is_random_endless_or_broken_is_refused(source):
    with pytest.raises(UserError, match=r"^here "):
        render("here", source, {"label": "x"})


def test_ordinary_jinja_is_untouched():
    source = (
        "{% macro row(n) %}{{ '%02d' % n }}{% endmacro %}{% set ns = namespace(sum=0) %}"
        "{% for n, _ in [(1, 0), (2, 0)] %}{{ row(n) }}"
        "{% set ns.sum = ns.sum + n %}{{ ',' if not loop.last }}{% endfor %}"
        " {{ ns.sum ** 2 }} {{ '{:.1f}'.format(2 / 3) }} {{ ['b', label] | sort | map('upper') | join('-' * 2) }}"
    )
    assert render("here", source, {"label": "a"}) == "01,02 9 0.7 A--B"
    assert render("here", "{{ 200000000 | string }} {{ 'ID:1234567 {}'.format(1) }}", {}) == "200000000 ID:1234567 1"


def test_a_wording_is_tried_in_every_round_that_it_is_sent_and_in_no_other(cli):
    question = "The {{ ['first', 'second', 'last'][round - 1] }} round."
    Path("w.yaml").write_text(json.dumps(WORDING | {"question": question, "result": "{{ [1, 2][round - 1] }}"}))
    keys = ["model=random", "wordings=w.yaml", "games=1"]
    refused = cli(*keys, "game.rounds=4", "out=run")
    assert refused.status == 2
    assert "in round 3" in refused.err
    assert not Path("run").exists()
    cli.ok(*keys, "game.rounds=3", "out=run")
    cli.ok("replay", "run")


@pytest.mark.parametrize(
    "call",
    [
        lambda: pgg_local.load(["a", "b"]),
        lambda: pgg_local.load(None),
        lambda: pgg_local.run(None),
        lambda: pgg_local.run(["games=1", 2]),
        lambda: pgg_local.effects("runs/a"),
        lambda: pgg_local.effects(pgg_local.load(pgg_local.run("model=random games=1")), contrasts=5),
        lambda: pgg_local.effects(pgg_local.load(pgg_local.run("model=random games=1")), contrasts=[5]),
    ],
)
def test_an_argument_of_the_wrong_kind_is_a_value_error(call):
    with pytest.raises(UserError):
        call()
