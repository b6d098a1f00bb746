"""Hydra's own flags, folders and launchers, and what interpolation may touch."""

import json
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.hydra_config import HydraConfig
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import pgg_local
from pgg_local.config.compose import compose, compose_jobs
from pgg_local.config.files import builtin_names, bundled
from pgg_local.errors import UserError
from pgg_local.game.definition import flattened
from pgg_local.store.folder import RunFolder
from tests.cluster import local_cluster, slurm

SMALL = ["model=random", "games=1", "game.rounds=2", "pairings=NNNN"]


def sweep(*keys, config_dir=None):
    return [job.config for job in compose_jobs(keys, config_dir, multirun=True)]


def test_cfg_prints_the_composed_config_and_plays_nothing(cli):
    keys = ["+study=3", "model=llama4", "games=${game.rounds}"]
    job = yaml.safe_load(cli(*keys, "--cfg", "job").out)
    assert (job["games"], job["model"]["gpus"], "hydra" in job) == ("${game.rounds}", 8, False)
    result = cli(*keys, "--cfg", "job", "--resolve")
    assert yaml.safe_load(result.out) == job | {"games": 20}
    result = cli(*keys, "-c", "job", "-p", "game")
    assert yaml.safe_load(result.out) == job["game"]
    result = cli("--cfg", "all", "hydra.run.dir=x")
    assert yaml.safe_load(result.out)["hydra"]["run"] == {"dir": "x"}
    result = cli("--cfg", "hydra", "hydra.run.dir=x")
    assert yaml.safe_load(result.out)["hydra"]["run"] == {"dir": "x"}
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_built_in_files_merge_as_hydra_would_merge_them(cli):
    with hydra.initialize_config_dir(str(bundled("conf")), version_base=None):
        for study in sorted(set(builtin_names("study")) - {"games", "motives"}):
            keys = [f"study='{study}'", "model=llama4", "engine=vllm", "slurm=preemptible"]
            theirs = dict(flattened(OmegaConf.to_container(hydra.compose("config", keys))))
            ours = dict(flattened(yaml.safe_load(cli(*keys, "--cfg", "job").out)))
            given = {key: value for key, value in theirs.items() if value is not None}
            assert {key: ours[key] for key in given} == given, study


@pytest.mark.parametrize(
    "keys",
    [
        "+study=1 model=matcher opponent=random game.multiplier=1.5 slurm.time=12:00:00",
        "model=llama4 model.engine_args.tag='1e3' game.players=3 slurm.setup=${HOME} model.revision=???",
        "game=trust",
        "+study=motives model=random opponent.display_name=Twin",
        "each_game=public_goods,dilemma,trust game.rounds=2 game.multiplier=2",
        "each_game=public_goods,commons seats=random,matcher,random pairings=S",
    ],
)
def test_what_cfg_prints_can_be_played_as_a_study(cli, keys):
    Path("saved.yaml").write_text(cli.ok(*keys.split(), "--cfg", "job", "--resolve").out, encoding="utf-8")
    saved, typed = ([job.config for job in compose_jobs(words)] for words in (["study=saved.yaml"], keys.split()))
    assert saved == typed


def test_cfg_prints_a_letter_for_each_seat_and_a_single_value_as_it_is(cli):
    assert cli.ok("game.players=3", "--cfg", "job", "-p", "pairings").out == "- CCC\n- NNN\n- SSS\n"
    assert cli.ok("--cfg", "job", "-p", "labels.name").out == "{{ name }}\n"


def test_a_typed_key_replaces_a_block_with_a_value_and_a_value_with_a_block(tmp_path):
    (tmp_path / "ours.yaml").write_text("id: acme/ours\nengine_args: {a: {level: 3}, b: 3}", encoding="utf-8")
    config = compose([f"model={tmp_path / 'ours'}", "model.engine_args.a=0", "model.engine_args.b.level=0"])
    assert config.seats[0].engine_args == {"a": 0, "b": {"level": 0}}


def test_a_games_keys_take_interpolations_and_casts():
    config = compose(["games=3", "game.players=${games}", "seats=random,random,matcher", "game.multiplier=float(2)"])
    assert (config.game.players, config.game.multiplier, config.pairings[0]) == (3, 2, "CCC")


def test_a_seats_keys_count_when_the_number_of_players_comes_as_text(monkeypatch):
    monkeypatch.setenv("PLAYERS", "3")
    config = compose(["model=random", "game.players=${oc.env:PLAYERS}", "seats.1.display_name=Bob"])
    assert [seat.display_name == "Bob" for seat in config.seats] == [False, True, False]


def test_a_folder_named_after_the_job_is_the_same_inside_another_hydra_application():
    keys = ["out=/runs/${hydra:job.name}"]
    assert compose(keys).out == "/runs/pgg_local"
    with hydra.initialize_config_dir(str(bundled("conf")), "theirs", version_base=None):
        assert compose(keys).out == "/runs/pgg_local"


def test_only_the_keys_of_hydra_that_are_used_must_resolve():
    unset = "${oc.env:NO_SUCH_PLACE}"
    keys = ["hydra/launcher=joblib", f"hydra.launcher.temp_folder={unset}", f"hydra.sweep.dir={unset}"]
    assert compose(keys) == compose([])


@pytest.mark.slow
def test_a_tilde_removes_a_key():
    assert compose(["model=llama4", "~model.engine_args.language_model_only"]).seats[1].engine_args == {}
    assert "human" not in compose(["~labels.human"]).labels
    assert compose(["~game.stages"]) == compose([])
    with pytest.raises(UserError, match="games is missing"):
        compose(["~games"])


@pytest.mark.slow
def test_glob_sweeps_a_group_with_the_users_files(tmp_path):
    assert len(sweep("model=glob(*)")) == len(builtin_names("model"))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "smollm2-ours.yaml").write_text("id: acme/ours", encoding="utf-8")
    names = [each.seats[0].display_name for each in sweep("model=glob(smol*,exclude=*1.7b)", config_dir=tmp_path)]
    assert sorted(names) == ["SmolLM2", "SmolLM2 360M", "SmolLM3", "ours"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "folders"),
    [
        ("seed=3 hydra.run.dir=a/${seed}", ["a/3"]),
        ("seed=3 out=a/${seed}", ["a/3"]),
        ("seed=3 out=${oc.env:NO_SUCH_PLACE,'a'}/${seed}", ["a/3"]),
        ("-m seed=3,4 out=a/${seed}", ["a/3", "a/4"]),
        ("-m seed=3,4 hydra.sweep.dir=a", ["a/0", "a/1"]),
        ("-m seed=3,4 hydra.sweep.dir=a hydra.sweep.subdir=seed${seed}", ["a/seed3", "a/seed4"]),
        ("-m seed=3,4 out=${oc.env:PLACE} hydra.sweep.subdir=${hydra.job.num}", ["scratch/0", "scratch/1"]),
    ],
)
def test_folders(cli, no_report, monkeypatch, keys, folders):
    monkeypatch.setenv("PLACE", "scratch")
    cli.ok(*SMALL, *keys.split())
    assert sorted(str(path.parent) for path in Path().rglob("run.json")) == folders
    assert [RunFolder.open(Path(folder)).config.seed for folder in folders] == [3, 4][: len(folders)]
    written = {path.name for path in Path(folders[0]).iterdir()}
    assert written == {"run.json", "requests", "journal", "decisions.parquet"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("out=a hydra.run.dir=b", "both name the folder"),
        ("-m seed=1,2 temperature=1,0.5 out=a/${seed}", "varies temperature"),
        ("hydra.job.chdir=true", "has no effect here"),
        ("games=${games}", "Recursive interpolation"),
        ("games=${game.runds}", "'game.runds' not found"),
        ("out=${oc.env:NO_SUCH_PLACE}", "NO_SUCH_PLACE"),
        ("-m hydra/launcher=nope", "Choose from: basic, joblib"),
        ("model=glob(*)", "Add -m"),
        ("-m study=glob([1,2])", "cannot sweep over"),
        ("-m hydra/launcher=joblib hydra.launcher.n_jobs=${oc.env:NO_SUCH_PLACE}", "NO_SUCH_PLACE"),
        ("--resolve", "Add --cfg job"),
    ],
)
def test_mistakes(cli, keys, message):
    result = cli(*SMALL, *keys.split())
    assert (result.status, list(Path().iterdir())) == (2, [])
    assert message in result.err


def test_a_study_builds_on_another_of_the_users(tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: ['2']\nmodel: matcher\ngames: 7\nseed: 1\n", encoding="utf-8")
    (tmp_path / "top.yaml").write_text("defaults: [base]\nseed: ${games}\nopponent: random\n", encoding="utf-8")
    config = compose([f"study={tmp_path / 'top'}", "games=9"])
    assert config == compose(["study=2", "model=matcher", "opponent=random", "games=9", "seed=9"]).model_copy(
        update={"study": "top"}
    )
    (tmp_path / "base.yaml").write_text("defaults: [top]\n", encoding="utf-8")
    with pytest.raises(UserError, match="builds on itself"):
        compose([f"study={tmp_path / 'top'}"])


def test_a_study_overrides_its_defaults_wherever_self_stands(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [_self_, '2']\ngames: 7\n", encoding="utf-8")
    config = compose([f"study={tmp_path / 'mine'}"])
    assert (config.games, config.game.players) == (7, 2)


def test_of_a_game_and_each_game_the_later_is_played(cli):
    def games(*keys):
        return [job.config.game.name for job in compose_jobs(keys)]

    Path("one.yaml").write_text("defaults: [games]\ngame: trust\n", encoding="utf-8")
    assert games("study=one.yaml") == games("study=games", "game=trust") == ["trust"]
    keys = ["study=one.yaml", "each_game=dictator,dilemma"]
    Path("saved.yaml").write_text(cli.ok(*keys, "--cfg", "job").out, encoding="utf-8")
    assert games(*keys) == games("study=saved.yaml") == ["dictator", "dilemma"]
    with pytest.raises(UserError, match="game and each_game both"):
        games("game=trust", "each_game=dictator,dilemma")


def test_text_for_a_prompt_or_a_shell_stays_as_typed_with_a_warning(cli):
    keys = ["model=random", "model.display_name=R${seed}", "slurm.setup=echo ${games} ${HOME}"]
    result = cli("submit", *keys, "--dry-run")
    assert "\necho ${games} ${HOME}\n" in result.out
    assert 'calls "R${seed}"' in result.err
    assert result.err.count("stays as typed") == 2
    assert "HOME" not in result.err


pieces = st.sampled_from(["${", "}", "${seed}", "${oc.env:HOME}", "\\", "'", '"', ",", "???", "[", " ", "null", "1.10"])
texts = st.lists(pieces | st.text(st.characters(categories=["L", "N", "P", "S"])), min_size=1).map("".join)


@pytest.mark.slow
@given(texts.filter(lambda text: text == text.strip() not in ("", "null") and text[0] not in "'\""))
def test_any_text_passes_through_hydra_unchanged(tmp_path_factory, text):
    study = tmp_path_factory.mktemp("study") / "mine.yaml"
    study.write_text(yaml.safe_dump({"labels": {"no_name": text}}, allow_unicode=True), encoding="utf-8")
    config = compose([f"study={study}", f"labels.name={text}", f"model.display_name={text}"])
    assert {config.labels["no_name"], config.labels["name"], config.seats[1].display_name} == {text}


def launched(cli, *keys):
    """Sweep through a launcher, and check the runs against those of a sweep in this process."""
    swept = ["-m", *SMALL, "seed=1,2", "model.display_name=Zoë's ${x}"]
    result = cli.ok(*swept, "out=launched, b", *keys)
    assert result.out.count("report.html") == 2
    cli.ok(*swept, "out=here")
    for folder in Path("here").iterdir():
        assert pgg_local.load(Path("launched, b", folder.name)).equals(pgg_local.load(folder))
        assert Path("launched, b", folder.name, "report.html").exists()


@pytest.mark.slow
def test_a_sweep_through_joblib(cli, no_report):
    launched(cli, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")


@pytest.mark.slow
def test_a_launcher_file_of_the_users_may_read_hydras_keys(cli, no_report):
    Path("own/hydra/launcher").mkdir(parents=True)
    text = "defaults: [joblib]\nn_jobs: ${games}\ntemp_folder: ${hydra:sweep.dir}/${hydra:job.name}\n"
    Path("own/hydra/launcher/mine.yaml").write_text(text, encoding="utf-8")
    cli.ok("-m", *SMALL, "seed=3,4", "hydra.sweep.dir=a", "--config-dir", "own", "hydra/launcher=mine")
    assert [RunFolder.open(Path("a", number)).config.seed for number in "01"] == [3, 4]
    assert not HydraConfig.initialized()


@pytest.mark.parametrize("content", [b"defaults:\n\t- joblib\n", "defaults: [joblib]\n".encode("utf-16")])
def test_a_launcher_file_that_hydra_cannot_read_is_named(cli, content):
    Path("own/hydra/launcher").mkdir(parents=True)
    Path("own/hydra/launcher/mine.yaml").write_bytes(content)
    result = cli("-m", *SMALL, "--config-dir", "own", "hydra/launcher=mine")
    assert result.status == 2
    assert f"Hydra cannot read a file in {Path.cwd()}/own/hydra" in result.err


@pytest.mark.slow
def test_a_launched_sweep_is_checked_first_and_a_job_that_fails_spares_the_others(cli, small_model):
    result = cli("-m", *SMALL, "seed=1,-2", "hydra/launcher=joblib")
    assert result.status == 2
    assert not list(Path().iterdir())
    result = cli("-m", *SMALL, f"{small_model[0]},random", small_model[1], "hydra/launcher=joblib")
    assert result.status == 2
    assert "weights" in result.err.splitlines()[-1]
    assert [
        json.loads(path.with_name("run.json").read_bytes())["config"]["model"]["id"]
        for path in Path().glob("runs/*/report.html")
    ] == ["random"]


@pytest.mark.slurm
def test_a_sweep_through_submitit_on_slurm(cli, no_report):
    with local_cluster():
        launched(cli, "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=7", "hydra.launcher.mem_gb=2")
        assert slurm("scontrol", "show", "job").count("TimeLimit=00:07:00") == 2
