"""What a run sends follows from its keys, whichever command starts it and whoever wrote its folder."""

import json
import os
import re
import shlex
import shutil
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import pgg_local
from pgg_local.columns import join_labels, split_labels
from pgg_local.config import parts
from pgg_local.config.complete import amend
from pgg_local.config.compose import compose
from pgg_local.config.files import bundled
from pgg_local.errors import UserError
from pgg_local.play import preflight
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Prompts
from pgg_local.play.rendering import render
from pgg_local.play.trials import Trial
from pgg_local.store import derived, formats, manifest
from pgg_local.store.folder import RunFolder
from pgg_local.workflows import trust
from pgg_local.workflows.trust import refuse_code_from

SMALL = ["model=random", "game.players=2", "pairings=NN", "games=1", "game.rounds=2"]
BARE = {
    "system": "Give. {{ label }} {{ disposition }}",
    "dispositions": {"C": "c", "S": "s"},
    "result": "You gained {{ gain }}.",
    "question": "Round {{ round }}?",
}

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def play(cli):
    def run(*words):
        result = cli(*words)
        assert result.status == 0, result.err
        return result

    return run


def write_wording(base=BARE, **changes):
    Path("mine.yaml").write_text(yaml.safe_dump(base | changes), encoding="utf-8")
    return "wordings=mine.yaml"


def pool_wording():
    return yaml.safe_load((bundled("conf") / "wording" / "pool.yaml").read_text(encoding="utf-8"))


def sent(folder):
    """The hash of each prompt in a folder's journal."""
    run = RunFolder.open(Path(folder))
    rounds = [played for key in sorted(run.journal) for played in run.journal.rounds(key)]
    return [decision.prompt for played in rounds for stage in played.values() for decision in stage]


def as_released(folder):
    """Take from a folder's requests what earlier releases did not record."""
    for path in manifest.request_paths(Path(folder)):
        content = json.loads(path.read_bytes())
        del content["record"]["wording_files"], content["record"]["noted"]
        path.write_text(json.dumps(content), encoding="utf-8")


@pytest.mark.parametrize(
    ("before", "after", "is_own"),
    [
        ("game.tell_rounds=false", "game.tell_rounds=true", False),
        ("game.stages=contribute,punish", "game.stages=contribute", True),
        ("game.stages=contribute", "game.stages=talk,contribute", True),
        ("game.end_chance=0", "game.end_chance=0.1", False),
        ("game.rounds=1", "game.rounds=3", False),
        ("conditions=no_name,name", "conditions=no_name,human", True),
    ],
)
def test_a_rerun_sends_the_prompts_of_a_fresh_run(play, before, after, is_own):
    keys = [*SMALL, write_wording(pool_wording(), labels={"human": "un humain"}) if is_own else "wordings=pool"]
    play(*keys, before, "out=old")
    play(*keys, after, "out=fresh")
    Path("mine.yaml").unlink(missing_ok=True)
    play("rerun", "old", "--out", "new", after)
    assert sent("new") == sent("fresh")


def test_a_resume_gives_a_new_condition_the_label_of_its_wording(play):
    play(*SMALL, write_wording(labels={"human": "un humain"}), "out=run")
    play("resume", "run", "conditions=no_name,human")
    assert "un humain" in set(pgg_local.load("run")["label"])


def test_a_released_folder_asks_for_the_wording_file_that_it_kept_only_in_part(cli, play):
    wording = write_wording(pool_wording(), question="Well?")
    play(*SMALL, wording, "game.tell_rounds=false", "out=old")
    play(*SMALL, wording, "out=fresh")
    as_released("old")
    rerun = ["rerun", "old", "--out", "new", "game.tell_rounds=true"]
    assert "Give its file again" in cli(*rerun).err
    play(*rerun, wording)
    assert sent("new") == sent("fresh")


@pytest.mark.parametrize("key", ["model.id", "seats.0.id"])
def test_another_model_keeps_nothing_of_the_stored_one(key):
    stored = compose(["model=phi4", "model.revision=abc", "model.chat_template={{ messages }}"])
    model = amend(stored, [f"{key}=owner/Other"]).seats[0]
    assert (model.display_name, model.revision, model.chat_template) == ("Other", None, None)


def test_another_model_in_one_seat_leaves_the_others_as_they_were():
    stored = compose(["model=phi4", "model.revision=abc", "model.chat_template={{ messages }}"])
    assert amend(stored, ["seats.0.id=owner/Other"]).seats[1:] == stored.seats[1:]


@pytest.mark.parametrize("seat", ["model", "seats.0"])
@pytest.mark.parametrize("key", ["thinking=false", "thinking=auto", "chat_template={{ messages }}"])
def test_another_way_to_think_keeps_no_stored_markers(seat, key):
    resolved = ["thinking=true", "thinking_tokens=64", "thinking_open=<think>", "thinking_close=</think>"]
    stored = compose(["model=phi4", *(f"model.{setting}" for setting in resolved)])
    model = amend(stored, [f"{seat}.{key}"]).seats[0]
    assert (model.thinking_open, model.thinking_close) == (None, None)


def test_another_adapter_keeps_nothing_of_the_stored_one():
    resolved = ["model.adapter_revision=abc", "model.chat_template={{ messages }}"]
    model = amend(compose(["model=phi4", "model.adapter=owner/old", *resolved]), ["model.adapter=owner/new"]).seats[0]
    assert (model.adapter, model.adapter_revision, model.chat_template) == ("owner/new", None, None)


def test_a_baseline_can_have_the_wording_of_a_game_with_stages():
    talk, plain = compose(["study=talk"]), compose(["study=3"])
    assert "game.variant_wording=true" in parts.wording_difference(talk, plain)
    assert parts.wording_difference(talk, compose(["study=3", "game.variant_wording=true"])) is None
    assert parts.wording_difference(plain, compose(["study=3", "game.rounds=1"])) is None


@pytest.mark.parametrize(
    "question", ["{{ label if round == 3 }}?", "{{ label if round == 5 }}?", "{{ label if round == 1 }}?"]
)
def test_a_label_that_is_shown_in_one_round_tells_conditions_apart(play, question):
    play(*SMALL, write_wording(system="Give.", question=question), "game.rounds=5")


def test_a_label_that_is_shown_after_some_moves_tells_conditions_apart(play):
    play(*SMALL, write_wording(system="Give.", result="{{ gain }} {{ label if pool > 2 * contribution }}"))


def test_a_label_in_a_round_that_is_never_played_does_not(cli):
    assert "identical prompts" in cli(*SMALL, write_wording(system="Give.", question="{{ label if round == 3 }}?")).err


@pytest.mark.parametrize(
    ("changes", "rounds", "warns"),
    [
        ({"result": "You gained {{ 10 - contribution }}."}, 2, True),
        ({"result": "Done.", "reminder": "{{ multiplier }}"}, 2, True),
        ({}, 1, True),
        ({}, 2, False),
        ({"result": "Done.", "question": "It pays {{ multiplier }}."}, 2, False),
    ],
)
def test_a_wording_that_never_shows_the_payoffs_gets_a_warning(cli, changes, rounds, warns):
    config = compose([*SMALL, write_wording(**changes), f"game.rounds={rounds}"])
    assert ("Payoffs never shown" in [caveat.kind for caveat in preflight.check_prompts(Prompts(config))]) == warns


@pytest.mark.parametrize("label", ["{{ '' }}", "{{ 'x' if seat }}", "{{ 'x' if game != 40 }}", "{{ '\u200b' }}"])
def test_an_empty_label_is_refused(cli, label):
    assert "labels.x is empty" in cli(*SMALL, "games=50", "conditions=no_name,x", f"labels.x={label}").err


@given(st.lists(st.sampled_from(["A", "B", "A | B", "B | A", "A |", "| B"]), min_size=1, max_size=3))
def test_the_label_column_can_be_read_back(labels):
    read = split_labels(join_labels(labels), len(labels) + 1)
    assert read == labels or [*{*labels}] == read


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_rule_that_failed_at_once_can_be_corrected(cli, play, monkeypatch, is_foreseen):
    if not is_foreseen:
        monkeypatch.setattr(preflight, "check_scripts", lambda *_: None)
    Path("own.yaml").write_text("id: own\nrule: '1'\n", encoding="utf-8")
    keys = [*SMALL, "model=own.yaml", "out=run", "pairings=NN,SS" if is_foreseen else "pairings=SS"]
    assert "Correct the rule" in cli(*keys, "model.rule=99 if disposition == 'S' else 1").err
    play(*keys)


def test_seats_whose_labels_hold_a_bar_are_kept_apart(play):
    played = play(*SMALL, "conditions=no_name,x", "labels.x={{ 'B | A' if seat else 'A | B' }}", "out=run")
    assert set(pgg_local.load("run")["label"]) == {"another AI agent", "A | B", "B | A"}
    assert "2nd" in played.out


@pytest.mark.slow
def test_a_report_warns_of_a_baseline_in_another_wording(play):
    play(*SMALL, "games=2", "out=plain")
    play(*SMALL, "games=2", "game.feedback=individual", "out=shown")
    assert "game.variant_wording=true" in play("report", "shown", "--baseline", "plain").err


def test_a_rule_that_fails_later_keeps_its_rounds(cli):
    Path("own.yaml").write_text("id: own\nrule: 99 if round == 2 else 1\n", encoding="utf-8")
    assert cli(*SMALL, "model=own.yaml", "out=run").status == 2
    assert sent("run")


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["out=sweep hydra.sweep.subdir=${hydra:job.num}", "out=sweep/${hydra:job.num}"])
def test_a_launcher_takes_a_folder_that_counts_the_jobs(play, keys):
    play("-m", *SMALL, "seed=4,5", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1", *keys.split())
    assert [manifest.read_played(Path("sweep", name)).config.seed for name in "01"] == [4, 5]


@pytest.mark.parametrize(
    "keys",
    [
        ["seats=[matcher,grim]"],
        ["seats=[matcher,phi4,phi4]", "seats.0.display_name=M", "seats.all.dtype=float32"],
        ["seats.2.display_name=Third"],
    ],
)
def test_a_printed_config_with_seats_can_be_played(play, keys):
    printed = play(*keys, "--cfg", "job").out
    Path("saved.yaml").write_text(printed, encoding="utf-8")
    assert compose(["study=saved.yaml"]) == compose(keys)
    assert "seat_settings" not in printed


def test_an_export_replaces_no_file_of_the_report(cli, play):
    play(*SMALL, "out=run")
    assert cli("export", "run", "--out", "run/effects_by_round.csv").status == 2
    derived.write_report(Path("run"), {"new_table.csv": b""}, [RunFolder.open(Path("run"))], {})
    for name in ("new_table.csv", "Effects.CSV", "figures/../effects.csv"):
        assert "belongs to" in cli("export", "run", "--out", f"run/{name}").err
    for _ in range(2):
        play("export", "run", "--out", "run/decisions.csv")


def test_every_csv_file_that_the_code_names_is_reserved(tmp_path):
    (tmp_path / "run.json").touch()
    code = "".join(path.read_text(encoding="utf-8") for path in bundled("reporting").glob("*.py"))
    for name in re.findall(r'"(\w+\.csv)"', code):
        assert derived.is_reserved(tmp_path / name), name


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize(
    "keys",
    [[], ["game.stages=contribute,punish,reward", "game.punish.most=1", "game.reward.most=1"], ["game.end_chance=0.1"]],
)
def test_no_wording_puts_a_plural_after_one(keys, rounds):
    ones = [f"game.rounds={rounds}", "game.endowment=1", "game.multiplier=1", "reminder=true"]
    prompts = Prompts(compose([*SMALL, "wordings=all", *ones, *keys]))
    for wording in prompts.config.wordings:
        for first in (0, 1):
            messages = preflight._sent(prompts, GameKey("name", "NN", wording, 0), Trial(first, 0))
            text = " ".join(message.content for message in messages)
            assert not re.search(r"(?<![\d.])1 (\w+ )?(rounds|points|times)|are (at most )?1 ", text)


@pytest.mark.parametrize("wording", ["pool", "rules"])
def test_a_released_folder_keeps_its_plurals_and_resumes(play, monkeypatch, wording):
    keys = [*SMALL, "game.rounds=1", f"wordings={wording}", "out=run"]
    with monkeypatch.context() as released:
        in_use = parts.in_use
        released.setattr(parts, "in_use", lambda *given: parts._in_plural(in_use(*given)))
        play(*keys)
    play(*keys, "games=2")
    play("resume", "run", "games=3")
    play("replay", "run")
    play("rerun", "run", "--out", "again")
    assert "1 rounds" in play("transcript", "run", "--condition", "name").out
    assert sent("again") == sent("run")


BIG = "{% set big = 'a ' * 400000 %}"
SLOW = [
    "{{ 5|round(-90000000) }}",
    "{{ 5.5|round(90000000, 'ceil') }}",
    "{{ (10 ** 4000) ** 50000 }}",
    "{{ multiplier.scaleb(999000)|int }}",
    "{{ ('a' * 900000)|wordwrap(1) }}",
    "{{ ('<>' * 900000)|striptags }}",
    "{{ ('(' * 90000)|urlize }}",
    "{{ ([[0] * 30] * 30000)|sum(start=[]) }}",
    "{{ [1]|batch(90000000, 0)|list }}",
    "{{ ('%999999s' * 20000) % (('a',) * 20000) }}",
    "{{ '{:{}}'.format(1, '9999999999') }}",
    "{{ '%9999999999s' is divisibleby 1 }}",
    "{{ (1).to_bytes(90000000) }}",
    BIG + "{{ ('{0}' * 90000).format(big) }}",
    BIG + "{{ big.translate({97: big}) }}",
    BIG + "{{ [big] * 900000 }}",
    BIG + "{{ range(20000)|select|join(big) }}",
    BIG + "{{ range(20000)|select|map(attribute='x', default=big)|list }}",
    BIG + "{% for _ in range(90000) %}{% if 'a b' in big %}{% endif %}{% endfor %}",
    BIG + "{% for _ in range(90000) %}{% if big[::-1] %}{% endif %}{% endfor %}",
    BIG + "{{ (['a b'] * 90000)|select('in', big)|list }}",
    "{% set top = namespace(x=1) %}{% for _ in range(60) %}{% set new = namespace() %}{% set new.a = top.x %}"
    "{% set new.b = top.x %}{% set top.x = new %}{% endfor %}{{ top }}",
]


@pytest.mark.parametrize("source", SLOW, ids=range(len(SLOW)))
def test_a_template_that_would_take_minutes_is_refused(source):
    with pytest.raises(UserError, match="cannot be used"):
        render("labels.x", source, {"multiplier": Decimal("1.6")})


def test_ordinary_uses_of_those_filters_work():
    source = (
        "{{ 1234|round(-2) }} {{ '%.1f'|format(2) }} {{ '{:>3}'.format(7) }} {{ [1, 2]|select|sum }} {{ 4 is even }}"
    )
    assert render("labels.x", source, {}) == "1200 2.0   7 3 True"


RISKY = [
    "model.engine_args.trust_remote_code=true",
    "model.engine_args.worker_cls=their.Worker",
    "model.engine_args.compilation_config={backend: their.backend}",
    "model.url=http://127.0.0.1:9",
    "opponent.engine_args.trust_remote_code=true",
    "slurm.setup=touch 'a b', c",
    "slurm.setup=[module load x,echo 1]",
    "slurm.extra=--export=BASH_ENV=their.sh",
]


def store(name, key):
    config = compose(["model=phi4", key])
    manifest.register(Path(name), config, "0" * 12)
    trust.note_as_own(Path(name), trust.risky(config))


def confirm(name, *keys):
    config = amend(manifest.read_played(Path(name)).config, keys)
    refuse_code_from(Path(name), config, keys, config.slurm)


@pytest.mark.parametrize("key", RISKY)
def test_a_strangers_settings_are_shown_and_refused_until_typed_again(cli, key):
    store("own", key)
    shutil.copytree("own", "theirs")
    Path("own").rename("moved")
    confirm("moved")
    with pytest.raises(UserError, match="no record that you stored them") as refusal:
        confirm("theirs")
    confirm("theirs", *shlex.split(str(refusal.value).partition("\n")[2], comments=True))


@pytest.mark.parametrize("role", ["model", "opponent"])
def test_null_for_a_whole_seat_confirms_nothing(cli, role):
    manifest.register(Path("theirs"), compose(["model=phi4", f"{role}.url=http://127.0.0.1:9"]), "0" * 12)
    with pytest.raises(UserError, match="no record that you stored them"):
        confirm("theirs", f"{role}=null")
    confirm("theirs", f"{role}=phi4")


def test_trusting_one_model_does_not_trust_another(cli):
    config = compose(["model=phi4", "opponent=their/model", RISKY[4]])
    manifest.register(Path("theirs"), config, "0" * 12)
    with pytest.raises(UserError, match="their/model"):
        confirm("theirs", RISKY[0])


@pytest.mark.parametrize("command", ["resume", "rerun --out new", "probe", "judge", "submit probe", "submit judge"])
def test_no_command_takes_a_strangers_word_for_running_code(cli, command):
    manifest.register(Path("theirs"), compose(["model=phi4", RISKY[0]]), "0" * 12)
    refused = cli(*command.split(), "theirs", *(["--dry-run"] if "submit" in command else []))
    assert "no record that you stored them" in refused.err


def test_lines_of_shell_do_not_become_ones_own_by_playing_them_on(cli, play):
    play(*SMALL, "slurm.setup=echo mine", "out=own")
    assert "echo mine" in play("submit", "probe", "own", "--dry-run").out
    shutil.copytree("own", "theirs")
    play("resume", "theirs", "games=2")
    play("rerun", "theirs", "--out", "again")
    for folder in ("theirs", "again"):
        assert "slurm.setup=echo mine" in cli("submit", "probe", folder, "--dry-run").err
    assert "echo mine" not in play("submit", "probe", "theirs", "--dry-run", "slurm.setup=[]").out


def test_a_job_finds_the_notes_of_ones_own_runs_without_ones_environment(cli, tmp_path):
    script = cli("submit", *SMALL, "slurm.extra=--export=NONE", "--dry-run").out
    assert f"export XDG_STATE_HOME={tmp_path / 'state'}\n" in script


def test_a_released_run_is_ones_own_where_it_was_written(cli, monkeypatch):
    manifest.register(Path("run"), compose(["model=phi4", RISKY[0]]), "0" * 12)
    as_released("run")
    monkeypatch.setattr(trust, "_WRITING_SECONDS", 600)
    confirm("run")
    (path,) = manifest.request_paths(Path("run"))
    path.write_text(re.sub(r'"time": "\d{4}-', '"time": "2001-', path.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(UserError, match="no record that you stored them"):
        confirm("run")


def test_a_run_of_the_first_release_is_still_ones_own_once_it_has_grown(cli, monkeypatch):
    monkeypatch.setattr(formats, "format_for", lambda config: 1)
    manifest.register(Path("run"), compose(["model=phi4", RISKY[0]]), "0" * 12)
    (first,) = manifest.request_paths(Path("run"))
    manifest.register(Path("run"), compose(["model=phi4", RISKY[0], "games=9", "slurm.setup=later"]), "0" * 12)
    created, stat = datetime.fromisoformat(manifest.read_played(Path("run")).created).timestamp(), Path.stat

    def status_at(path, **options):
        return os.stat_result((*stat(path, **options)[:9], created if path == first else others_written))

    monkeypatch.setattr(Path, "stat", status_at)
    others_written = created + 3600
    confirm("run", "slurm.setup=[]")
    with pytest.raises(UserError, match=r"slurm\.setup=later"):
        confirm("run")
    others_written = created - 60  # Only a copy has a request that is older than its folder.
    with pytest.raises(UserError, match="no record that you stored them"):
        confirm("run", "slurm.setup=[]")


def test_a_template_variable_named_like_a_marker_keeps_its_type():
    assert compose(["model.template_args.answer_open=1"]).seats[0].template_args == {"answer_open": 1}
