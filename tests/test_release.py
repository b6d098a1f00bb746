"""What users of the first release have must not change. These tests run that commit beside this one."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgg_local
from scripts.stand_in import StandIn, write_model
from tests.release import FORMATS, Release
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
    "own/model/weights.yaml": "id: ../../tiny\ndisplay_name: W\n",
    "own/wording/garden.yaml": WORDING,
    "own/slurm/lab.yaml": "account: lab\nsetup: echo ${HOME}\n",
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(FORMATS[1], tmp_path_factory.mktemp("release"))


def test_every_spelling_gives_the_same_folder_config_and_prompt(cli, release):
    write_model(Path("tiny"))
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    # A job's script names its folder, and the hash of its whole config.
    commands = [
        [*command, *shlex.split(line)]
        for line in SPELLINGS.strip().splitlines()
        for command in (["plan"], ["submit", "--dry-run"])
    ]
    for words, (status, out, err) in zip(commands, release(*commands), strict=True):
        assert status == 0, (words, err)
        now = cli(*words)
        # Runs of one model now share a job, which must still name the same folders and configs.
        compared = hashes if words[0] == "submit" and "study=mine,blocks" in words else essentials
        assert (now.status, compared(now.out)) == (0, compared(out)), (words, now.err)


def hashes(text):
    found = set(re.findall(r"\b[0-9a-f]{12,}\b", text))
    assert len(found) == 6
    return found


def essentials(text):
    return re.findall(r"^(?:#SBATCH|arguments=).*", text, re.MULTILINE) if "#SBATCH" in text else text


def test_every_refusal_stands(cli, release, plant):
    plant()
    commands = [arguments.split() for arguments, _ in BAD_KEYS]
    assert [status for status, _, _ in release(*commands)] == [cli(*words).status for words in commands]


@pytest.mark.parametrize(
    "keys",
    [
        "+study=3 game.rounds=4 games=2 conditions=no_name,name,human temperature=0.7",
        "+study=1 opponent.display_name=Twin pairings=CS,SC games=2 game.rounds=3 reasoning_tokens=5",
        "+study=2 opponent=matcher pairings=NN wordings=all games=1 game.rounds=3 decoding=sample game.multiplier=1.7",
    ],
)
def test_a_command_sends_the_same_prompts_and_resumes_what_the_release_left(cli, release, keys):
    model = write_model(Path("model").absolute())
    with StandIn(model) as server:
        words = [*keys.split(), f"model={model}", "model.display_name=Tiny", f"model.url={server.url}"]
        assert release([*words, "shards=2"], [*words, "shard=1", "shards=2"])[1][0] == 0
        (folder,) = Path("runs").iterdir()
        sent, then, server.prompts = set(map(tuple, server.prompts)), pgg_local.load(folder), []
        left = folder.rename("left")

        assert cli(*words).status == 0
        assert set(map(tuple, server.prompts)) == sent
        pd.testing.assert_frame_equal(pgg_local.load(folder), then.assign(estimator="adjusted"))

        shutil.rmtree(folder)
        for journal in left.rename(folder).glob("journal/*"):
            journal.write_bytes(journal.read_bytes()[: journal.stat().st_size * 2 // 3])
        assert 0 < len(pgg_local.load(folder)) < len(then)
        assert "Resuming after" in cli(*words).err
    pd.testing.assert_frame_equal(pgg_local.load(folder), then)
    assert cli("replay", folder).status == 0


@pytest.mark.weights
def test_the_half_played_fixture_is_finished_as_the_release_finishes_it(cli, release):
    words = ["+study=1", "model=smollm2", "opponent=matcher", "model.dtype=float32", "model.engine_args.cache_gb=0.07"]
    words += ["games=2", "pairings=CS,SC", "game.rounds=3", "reasoning_tokens=8"]
    name = "study1-smollm2-135m-instruct-vs-matcher-79c7777aaaf9"
    ours, theirs = (
        shutil.copytree(Path(__file__).parent / "fixtures" / "half-played", Path(parent, name))
        for parent in ("runs", "theirs")
    )
    assert "Resuming after 24 of 48" in cli(*words).err
    assert release(["resume", theirs, "--no-report"])[0][0] == cli("replay", ours).status == 0
    now, then = pgg_local.load(ours), pgg_local.load(theirs)
    exact = now.columns.drop(["probabilities", "legal_mass"])
    pd.testing.assert_frame_equal(now[exact], then[exact])
    assert len(now) == 48 and np.stack(now.probabilities) == pytest.approx(np.stack(then.probabilities), abs=1e-4)
    assert (
        "Reasoning that agrees, after the same history: 12 of 12"
        in cli("rerun", theirs, "--out", "again", "games=1").out
    )


def test_a_released_run_whose_answers_started_elsewhere_opens_but_cannot_grow(cli, release):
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
        assert release([*words, "out=old"])[0][0] == 0
        assert cli(*words, "out=old").status == cli("replay", "old").status == 0
        for command in ([*words, "out=old", "games=2"], ["resume", "old", "games=2"], ["probe", "old"]):
            result = cli(*command)
            assert result.status == 2 and "elsewhere than its replies start" in result.err
        assert cli("status", "old").status == 0 and "Misplaced answers" in cli("report", "old").err
        assert "may disagree" in cli("rerun", "old", "--out", "new").err
    shutil.copytree("old/journal", "new/journal", dirs_exist_ok=True)
    assert "sent this model other tokens" in cli("status", "new").err


def test_released_runs_with_random_text_open_and_with_mixed_text_do_not(cli, release):
    keys = ["model=random", "game.rounds=2", "pairings=NNNN", "conditions=no_name,x"]
    Path("chance.yaml").write_text(WORDING.replace("玩游戏", "{{ [1, 2] | random }}"), encoding="utf-8")
    shards = [[*keys, f"labels.x=Label {n}", f"shard={n}", "shards=2", f"out={n}"] for n in (0, 1)]
    played = release([*keys, "labels.x={{ [3, 4] | random }}", "wordings=chance", "out=chance"], *shards)
    assert [status for status, _, _ in played] == [0, 0, 0]
    assert len(pgg_local.load("chance")) == 32 and "Prompts not shown" in cli("report", "chance").err
    shutil.copytree("1/journal", "0/journal", dirs_exist_ok=True)
    assert "game 1 of x/NNNN/pool was sent other text" in cli("status", "0").err


def test_a_released_folder_keeps_its_estimates_until_its_owner_asks(cli, release):
    keys = ["model=random", "opponent=matcher", "game.rounds=3", "pairings=NNNN", "games=12", "wordings=pool,rules"]
    assert release([*keys, "decoding=exact", "out=old"])[0][0] == 0
    then = pd.read_csv("old/effects.csv")
    assert cli(*keys, "out=old").status == cli("report", "old").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("old/effects.csv")[then.columns], then)
    assert cli("report", "old", "--estimator", "adjusted", "--out", "asked").status == 0
    assert set(pd.read_csv("asked/effects.csv").estimator) == {"adjusted"} != set(pgg_local.load("old").estimator)
    assert cli(*keys, "estimator=adjusted", "out=old").status == cli(*keys, "out=old").status == 0
    assert set(pgg_local.load("old").estimator) == {"adjusted"}
