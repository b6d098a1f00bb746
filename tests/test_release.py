"""What users of a release have must not change. These tests run each released commit beside this code."""

import io
import re
import shlex
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import pgg_local
from pgg_local.game.definition import flattened
from scripts.stand_in import StandIn, write_model
from tests.release import FORMATS, released
from tests.test_bad_input import BAD_KEYS
from tests.test_config import STUDY, WORDING
from tests.test_templates import turns

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]

SPELLINGS = r"""
+study=3 model=random
++study='2' model=Matcher opponent=Free-Rider
--study 1 --model=random --game.rounds 3
study=controls model=cooperator conditions=No-Name,Name contrasts=[[Name,No-Name]] smallest_effect=0.5
model=random pairings=nnnn,ccss wordings=all
model=random "pairings=['CCSS', \"SSCC\"]" temperature=1 seed=007
model=random game.players=3 game={rounds:2,endowment:5} game.multiplier=1e0
model=random games=1 games=1_000 reasoning=True reminder=false decoding=sample
model=random "model.display_name=Zoë's model (v2), 50% \\" opponent.display_name=007 "out=~/é b/"
model=random 'model.display_name=${oc.env:HOME} ${seed} \\${x} ???' 'out=$HOME/${HOME}/a=b'
model=random model.display_name=??? opponent.display_name=true
model=random conditions=name,β,a-b "labels.β=an {{ name }}, 'b'" labels.a-b=[x] labels.name=1.10
model=random conditions=name,x "labels={x:Bob}"
model=random slurm=preemptible slurm.time=12:00:00 slurm.account=007 "slurm.setup=module load a,b ${X}" shards=3
model=random "slurm.extra=[--qos=long,'--comment=a, b']" slurm.partition=null
model=random slurm.requeues=2 contrasts=null out=null
model=tiny model.display_name=Tiny model.dtype=FP32 model.gpus=[0] model.engine_args.max_num_seqs=4 engine=vllm
model=./tiny model.display_name=Tiny "model.engine_args={a:{b:[1,x]},c:null}" opponent.engine_args.d=1.0
model=ours.yaml opponent=ours opponent.dtype=bf16 opponent.display_name=Twin +study=1 reasoning_tokens=9
model=ours model.engine_args.hf_overrides.rope_theta=1e6 opponent=matcher
model=ours opponent.engine_args.cache_gb=1 model.url=http://127.0.0.1:1/v1 engine=server
model=matcher opponent.id=./tiny opponent.display_name=Tiny
study=mine
study=./mine.yaml model=random games=2 game.rounds=2 slurm=preemptible
study=blocks
study=blocks opponent=matcher model.dtype=float32
--config-dir own study=theirs slurm=lab
--config-dir own model=weights wordings=garden,pool
-m +study=2,3 model=random,matcher seed=range(2) out=sweep
-m model=random "pairings=[CCCC,SSSS],[NNNN]" game.multiplier=1.5,2
-m model=random "model.display_name=Ann,'B, c'" temperature=choice(1,0.5)
-m study=mine,blocks games=1,2
"""
FILES = {
    "mine.yaml": STUDY,
    "中文.yaml": WORDING,
    "ours.yaml": "id: tiny\ndisplay_name: Ours\ntime: 1:30:00\nengine_args: {max_num_seqs: 2}\n",
    "blocks.yaml": "model: {id: tiny, display_name: Block}\ngame.rounds: 2\nengine: transformers\nout: a ${b}\n",
    "own/study/theirs.yaml": "defaults: [controls, {model: matcher}]\nwordings: garden\nopponent: random\n",
    "own/study/placed.yaml": "defaults: [/study/theirs]\nhydra: {sweep: {dir: '${hydra:job.name}'}}\n",
    "own/model/weights.yaml": "id: ../../tiny\ndisplay_name: W\n",
    "own/wording/garden.yaml": WORDING,
    "own/slurm/lab.yaml": "account: lab\nsetup: echo ${HOME}\n",
}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """From a commit, its command line. Each starts when it is first needed."""
    with ExitStack() as stack:
        yield cache(lambda commit: stack.enter_context(released(commit, tmp_path_factory.mktemp(commit))))


@pytest.fixture
def first_release(releases):
    return releases(FORMATS[1])


def write_files():
    write_model(Path("tiny"))
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def test_every_spelling_gives_the_same_folder_config_and_prompt(cli, releases):
    write_files()
    # A job's script names its folder, and the hash of its whole config.
    commands = [
        [*command, *shlex.split(line)]
        for line in SPELLINGS.strip().splitlines()
        for command in (["plan"], ["submit", "--dry-run"])
    ]
    for words in commands:
        now = cli.ok(*words).out
        # The first release gave each run of one model a job of its own. The folders and configs must be the same.
        compared = hashes if words[0] == "submit" and "study=mine,blocks" in words else essentials
        first, second = (releases(commit).ok(*words).out for commit in FORMATS.values())
        assert compared(now) == compared(first), words
        assert essentials(now) == essentials(second), words


@pytest.mark.parametrize(
    "line",
    [
        "study=screen",
        "study=lab/child",
        "study=named",
        "--config-dir later study=games model=olmo2-1b",
        "model=olmo2-1b model.display_name=Mine",
        "model=allenai/OLMo-2-0425-1B-Instruct",
    ],
)
def test_names_that_were_built_in_later_keep_their_meaning(cli, releases, line):
    write_model(Path("olmo2-1b"))
    files = {
        "screen.yaml": "model: matcher\ngames: 3\n",
        "lab/child.yaml": "defaults: [first]\n",
        "lab/first.yaml": "model: matcher\ngames: 4\n",
        "named.yaml": "study: motives\nmodel: matcher\n",
        "later/study/games.yaml": "games: 5\n",
        "later/model/olmo2-1b.yaml": "id: ../../olmo2-1b\ndisplay_name: Ours\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    now, then = (
        re.findall(r'folder: .*|condition calls ".*"', command.ok("plan", *line.split()).out)
        for command in (cli, releases(FORMATS[2]))
    )
    assert now
    assert now == then


@pytest.mark.parametrize(
    "line",
    [
        "study=mine,blocks seed=1,2 slurm.requeues=2 ~labels.human",
        "model=ours,random opponent=matcher conditions=[name,β] labels.β=Bob model.display_name=Zoë",
        "--config-dir own study=theirs,placed slurm=lab",
    ],
)
def test_folders_that_are_named_after_the_overrides_keep_their_names(cli, releases, line):
    write_files()
    words = ["plan", "-m", *shlex.split(line), "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    now, then = (re.findall("folder: .*", command.ok(*words).out) for command in (cli, releases(FORMATS[2])))
    assert now
    assert now == then


@pytest.mark.parametrize("line", ["study=mine games=${game.rounds}", "study=controls game.players=3 model=llama4"])
def test_cfg_prints_every_released_key_with_its_value(cli, releases, line):
    write_files()
    printed = (command.ok(*line.split(), "--cfg", "job").out for command in (cli, releases(FORMATS[2])))
    now, then = (dict(flattened(yaml.safe_load(text))) for text in printed)
    assert {key: now[key] for key in then} == then


def test_a_released_names_study_keeps_its_labels_and_gains_the_new_names(cli, releases):
    words = ["+study=names", "model=random", "model.display_name=Qwen", "pairings=NNNN", "games=2", "game.rounds=2"]
    releases(FORMATS[2]).ok(*words, "shards=2")
    (folder,) = Path("runs").iterdir()
    assert "Resuming after" in cli.ok(*words).err
    rows = pgg_local.load(folder)
    assert rows.groupby("condition")["game"].nunique().tolist() == [2] * 32
    assert set(rows.query("condition == 'other_name_5'")["label"]) == {"Zhorin3 32B"}


def hashes(text):
    found = set(re.findall(r"\b[0-9a-f]{12,}\b", text))
    assert len(found) == 6
    return found


def essentials(text):
    return re.findall(r"^(?:#SBATCH|arguments=).*", text, re.MULTILINE) if "#SBATCH" in text else text


def test_every_refusal_stands(cli, releases, plant):
    plant()
    for arguments, _ in BAD_KEYS:
        words = arguments.split()
        statuses = {command_line(*words).status for command_line in (cli, *map(releases, FORMATS.values()))}
        assert len(statuses) == 1, words


def assert_same_effects(table, path):
    """The table has every column of the effects.csv at `path`, with the same values."""
    then, now = pd.read_csv(path), pd.read_csv(io.StringIO(table.to_csv(index=False)))
    if "scripted" not in then and now["scripted"].nunique() > 1:
        # The first release counted scripted seats in a model's Holm family, which the second corrected.
        then = then.drop(columns=["p_holm", "family_size"])
    assert then["diff"].notna().any()
    pd.testing.assert_frame_equal(now[then.columns], then)


EXPERIMENTS = [
    "+study=3 game.rounds=4 games=2 conditions=no_name,name,human temperature=0.7",
    # Enough games for the adjusted estimator.
    "+study=2 opponent=random pairings=NN games=12 game.rounds=2",
    "+study=1 opponent.display_name=Twin pairings=CS,SC games=2 game.rounds=3 reasoning_tokens=5",
    "+study=2 opponent=matcher pairings=NN wordings=all games=1 game.rounds=3 decoding=sample game.multiplier=1.7",
]
NEW_IN_THE_SECOND_RELEASE = (
    "game.stages=talk,contribute,punish,reward game.talk.tokens=3 game.end_chance=0.2 game.players=3 game.rounds=3 "
    "pairings=CNS games=2 model.thinking=true model.thinking_open=<t> model.thinking_close=</t> model.thinking_tokens=3"
)


@pytest.mark.parametrize(
    ("commit", "keys"),
    [*((commit, keys) for commit in FORMATS.values() for keys in EXPERIMENTS), (FORMATS[2], NEW_IN_THE_SECOND_RELEASE)],
    ids=lambda value: value.split()[0],
)
def test_a_command_sends_the_same_prompts_and_resumes_what_the_release_left(cli, releases, commit, keys):
    release, model = releases(commit), write_model(Path("model").absolute())
    with StandIn(model) as server:
        words = [*keys.split(), f"model={model}", "model.display_name=Tiny", f"model.url={server.url}"]
        for shard in (0, 1):
            release.ok(*words, f"shard={shard}", "shards=2")
        (folder,) = Path("runs").iterdir()
        release.ok("report", folder, "--out", "reported")
        sent, then = set(map(tuple, server.prompts)), pgg_local.load(folder)
        left = folder.rename("left")

        server.prompts.clear()
        cli.ok(*words)
        assert set(map(tuple, server.prompts)) == sent
        # Only a new folder gets an estimator that came after the release.
        estimator = "general" if keys == NEW_IN_THE_SECOND_RELEASE else "adjusted"
        pd.testing.assert_frame_equal(pgg_local.load(folder), then.assign(estimator=estimator))

        shutil.rmtree(folder)
        for journal in left.rename(folder).glob("journal/*"):
            header, _, rounds = journal.read_bytes().partition(b"\n")
            journal.write_bytes(header + b"\n" + rounds[: len(rounds) * 2 // 3])
        assert 0 < len(pgg_local.load(folder)) < len(then)
        resumed = cli.ok(*words)
    assert "Resuming after" in resumed.err
    now = pgg_local.load(folder)
    pd.testing.assert_frame_equal(now, then)
    assert_same_effects(pgg_local.effects(now), "reported/effects.csv")
    cli.ok("replay", folder)


@pytest.mark.parametrize(
    ("commit", "keys"),
    [
        (FORMATS[1], "+study=1 pairings=CS reasoning_tokens=5"),
        (FORMATS[2], f"+study=ingroup {NEW_IN_THE_SECOND_RELEASE} game.end_chance=0 conditions=no_name,ingroup"),
    ],
    ids=lambda value: value.split()[0],
)
def test_what_the_release_probed_and_judged_is_not_asked_again(cli, releases, commit, keys):
    release, model = releases(commit), write_model(Path("model").absolute())
    with StandIn(model) as server:
        words = [f"model={model}", "model.display_name=Tiny", f"model.url={server.url}"]
        release.ok(*keys.split(), *words, "games=1", "game.rounds=2", "out=run")
        release.ok("probe", "run", "--levels", 3, "--sample", 2)
        release.ok("judge", "run")
        probed, judged = (pd.read_parquet(f"run/{name}.parquet") for name in ("probes", "judgements"))
        server.prompts.clear()
        cli.ok("probe", "run", "--levels", 3, "--sample", 2, "--only", ",".join(set(probed["probe"])))
        cli.ok("judge", "run")
        assert not server.prompts
    for name, then in (("probes", probed), ("judgements", judged)):
        pd.testing.assert_frame_equal(pd.read_parquet(f"run/{name}.parquet")[then.columns], then)


@pytest.mark.weights
def test_the_half_played_fixture_is_finished_as_the_release_finishes_it(cli, first_release):
    words = ["+study=1", "model=smollm2", "opponent=matcher", "model.dtype=float32", "model.engine_args.cache_gb=0.07"]
    words += ["games=2", "pairings=CS,SC", "game.rounds=3", "reasoning_tokens=8"]
    name = "study1-smollm2-135m-instruct-vs-matcher-79c7777aaaf9"
    ours, theirs = (
        shutil.copytree(Path(__file__).parent / "fixtures" / "half-played", Path(parent, name))
        for parent in ("runs", "theirs")
    )
    result = cli(*words)
    assert "Resuming after 24 of 48" in result.err
    first_release.ok("resume", theirs, "--no-report")
    cli.ok("replay", ours)
    now, then = pgg_local.load(ours), pgg_local.load(theirs)
    exact = now.columns.drop(["probabilities", "legal_mass"])
    pd.testing.assert_frame_equal(now[exact], then[exact])
    assert len(now) == 48
    assert np.stack(now.probabilities) == pytest.approx(np.stack(then.probabilities), abs=1e-4)
    result = cli("rerun", theirs, "--out", "again", "games=1")
    assert "Reasoning that agrees, after the same history: 12 of 12" in result.out


def test_a_released_run_whose_answers_started_elsewhere_opens_but_cannot_grow(cli, first_release):
    model = write_model(Path("model").absolute())
    Path("marked.jinja").write_text(turns("[to user] "), encoding="utf-8")
    with StandIn(model) as server:
        words = [
            f"model={model}",
            "model.display_name=Tiny",
            f"model.url={server.url}",
            "model.chat_template=marked.jinja",
        ]
        words += ["game.rounds=2", "pairings=NNNN", "games=1"]
        first_release.ok(*words, "out=old")
        cli.ok(*words, "out=old")
        cli.ok("replay", "old")
        for command in ([*words, "out=old", "games=2"], ["resume", "old", "games=2"], ["probe", "old"]):
            result = cli(*command)
            assert result.status == 2
            assert "elsewhere than its replies start" in result.err
        cli.ok("status", "old")
        result = cli("report", "old")
        assert "Misplaced answers" in result.err
        result = cli("rerun", "old", "--out", "new")
        assert "may disagree" in result.err
    shutil.copytree("old/journal", "new/journal", dirs_exist_ok=True)
    result = cli("status", "new")
    assert "sent this model other tokens" in result.err


def test_released_runs_with_random_text_open_and_with_mixed_text_do_not(cli, first_release):
    keys = ["model=random", "game.rounds=2", "pairings=NNNN", "conditions=no_name,x"]
    Path("chance.yaml").write_text(WORDING.replace("玩游戏", "{{ [1, 2] | random }}"), encoding="utf-8")
    first_release.ok(*keys, "labels.x={{ [3, 4] | random }}", "wordings=chance", "out=chance")
    for shard in (0, 1):
        first_release.ok(*keys, f"labels.x=Label {shard}", f"shard={shard}", "shards=2", f"out={shard}")
    assert len(pgg_local.load("chance")) == 32
    result = cli("report", "chance")
    assert "Prompts not shown" in result.err
    shutil.copytree("1/journal", "0/journal", dirs_exist_ok=True)
    result = cli("status", "0")
    assert "game 1 of x/NNNN/pool was sent other text" in result.err


def test_a_released_folder_keeps_its_estimates_until_its_owner_asks(cli, first_release):
    keys = ["model=random", "opponent=matcher", "game.rounds=3", "pairings=NNNN", "games=12", "wordings=pool,rules"]
    first_release.ok(*keys, "decoding=exact", "out=old")
    shutil.copy("old/effects.csv", "then.csv")
    cli.ok(*keys, "out=old")
    cli.ok("report", "old")
    assert_same_effects(pd.read_csv("old/effects.csv"), "then.csv")
    cli.ok("report", "old", "--estimator", "adjusted", "--out", "asked")
    assert set(pd.read_csv("asked/effects.csv").estimator) == {"adjusted"} != set(pgg_local.load("old").estimator)
    cli.ok(*keys, "estimator=adjusted", "out=old")
    cli.ok(*keys, "out=old")
    assert set(pgg_local.load("old").estimator) == {"adjusted"}


def test_a_released_folder_with_stages_keeps_the_plain_estimator_until_its_owner_asks(cli, releases):
    Path("keen.yaml").write_text('{id: keen, rule: "range(11) | list if name in label else [1] * 11"}')
    keys = ["model=keen.yaml", "game.stages=contribute,punish", "game.rounds=2", "pairings=NNNN", "games=12"]
    releases(FORMATS[2]).ok(*keys, "out=old")
    shutil.copy("old/effects.csv", "then.csv")
    cli.ok(*keys, "out=old")
    cli.ok("report", "old")
    assert_same_effects(pd.read_csv("old/effects.csv"), "then.csv")
    cli.ok("report", "old", "--estimator", "adjusted", "--out", "asked")
    assert set(pd.read_csv("asked/effects.csv").estimator) == {"adjusted"}
    cli.ok(*keys, "out=new")
    assert_same_effects(pgg_local.effects(pgg_local.load("new")).assign(run="old"), "asked/effects.csv")
    rows = pgg_local.load("new")
    assert_same_effects(pgg_local.effects(rows, estimator=rows["estimator"][0]).assign(run="old"), "asked/effects.csv")
    # The release can still read the new folder.
    assert "damaged" not in releases(FORMATS[2]).ok("status", "new").err
