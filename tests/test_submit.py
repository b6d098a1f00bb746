"""What `submit` asks for, and what it refuses. test_slurm.py runs the jobs."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from pgg_local.cluster import resources, scripts, servers, slurm, vllm_serve
from pgg_local.config.compose import compose
from pgg_local.config.files import bundled
from pgg_local.config.overrides import read_block
from pgg_local.config.schema import Slurm
from pgg_local.engines.files import adapters, hub, weights
from pgg_local.play import design
from pgg_local.store import manifest
from pgg_local.workflows.doctor import software
from pgg_local.workflows.plan import make_plan
from tests.fakes import answered

SCRIPTED = ["model=matcher", "opponent=random", "games=2", "game.rounds=2"]


@pytest.fixture
def queue(monkeypatch):
    """The calls of sbatch: the script's text, its arguments and the jobs that it waits for."""
    calls = []

    def sbatch(script, arguments=(), after=()):
        calls.append((script.read_text(encoding="utf-8"), list(arguments), list(after)))
        return str(len(calls))

    monkeypatch.setenv("PGG_SKIP_CHECKS", "torch")  # No job runs, so this torch need not be for a GPU.
    monkeypatch.setattr(slurm, "require", lambda: None)
    monkeypatch.setattr(slurm, "queued", lambda name: [])
    monkeypatch.setattr(slurm, "sbatch", sbatch)
    return calls


@pytest.fixture
def no_hub(monkeypatch):
    def missing(model):
        raise hub.UnavailableError(f"{model.id} is not on this machine.")

    monkeypatch.setattr(hub, "description_folder", missing)


def directives(text):
    return [line.removeprefix("#SBATCH ") for line in text.splitlines() if line.startswith("#SBATCH")]


def test_a_dry_run_writes_nothing_and_prints_what_is_then_queued(cli, queue):
    keys = [*SCRIPTED, "shards=4", "slurm.throttle=2", "slurm.account=lab", "slurm.setup=module load cuda"]
    shown = cli("submit", *keys, "--dry-run")
    assert shown.status == 0
    assert not list(Path().iterdir())
    assert not queue
    cli.ok("submit", *keys)
    (games, _, _), (report, _, after) = queue
    assert shown.out == f"{games}\n{report}\n"
    assert after == ["1"]
    assert {"--array=0-3%2", "--account=lab", "--requeue"} <= set(directives(games))
    assert "\nmodule load cuda\n" in games
    assert "\nmodule load cuda\n" in report
    assert "--gres" not in games


def test_the_papers_pair_gets_twelve_gpus_on_two_nodes(cli, no_hub):
    result = cli("submit", "+study=1", "model=llama4", "opponent=qwen3", "slurm.gpu_type=h100", "--dry-run")
    asked = [line for line in directives(result.out) if line.startswith(("--gres", "--mem", "hetjob", "--array"))]
    assert asked == ["--gres=gpu:h100:8", "--mem=480G", "hetjob", "--gres=gpu:h100:4", "--mem=320G", "--mem=16G"]
    assert "--serve" in result.out
    assert "not on this machine" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "nodes"),
    [
        (["model=llama4"], [(8, 18, 480)]),
        (["model=qwen3", "opponent=llama4-scout"], [(8, 18, 640)]),
        (["model=qwen3", "opponent=llama4-scout", "slurm.gpus_per_node=4"], [(4, 10, 320)] * 2),
        (["model=phi4", "opponent.display_name=Other"], [(1, 4, 64)]),
        (["model=phi4", "opponent=qwen3-8b", "slurm.gpus=1"], [(1, 4, 112)]),
        (["model=llama4", "model.url=http://127.0.0.1:1", "opponent=phi4"], [(1, 4, 64)]),
        (["model=smollm2", "model.gpus=0", "slurm.cpus=8", "slurm.memory_gb=3"], [(0, 8, 3)]),
        (["seats=[phi4,qwen3,llama4,qwen3-8b]"], [(6, 14, 432), (8, 18, 480)]),
        (["seats=[phi4,qwen3-8b,qwen3,llama4-scout]"], [(2, 6, 112), (8, 18, 640)]),
        (["seats=[matcher,phi4,qwen3-8b,smollm2]", "slurm.gpus_per_node=2"], [(2, 6, 112), (1, 4, 8)]),
        (["seats=[phi4,qwen3-8b,smollm2,phi4]", "slurm.gpus_per_node=2", "slurm.gpus=2"], [(2, 6, 120)]),
        (["seats=[llama4,smollm2,matcher,llama4]", "seats.1.gpus=0"], [(8, 18, 488)]),
    ],
)
def test_resources_follow_the_presets(keys, nodes):
    config = compose(keys)
    assert resources.nodes(config.seats, config.slurm) == nodes


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("5", 300), ("5:30", 330), ("1:00:01", 3601), ("2-3", 183_600), ("1-0:30", 88_200), ("0", float("inf"))],
)
def test_time_limits(time, seconds):
    assert resources.seconds(time, "key") == seconds


def test_other_options_reach_sbatch_and_those_for_gpus_skip_the_report():
    extra = ["--qos long -Ca100|h100", "--gpus=2", "--mem-per-gpu=9G", "--comment='a -b'", "--exclusive"]
    settings, node = Slurm(extra=extra, partition="gpu", report_partition="cpu"), resources.Node(2, 6, 8)
    games = directives(scripts.play("job", Path("/a%b"), [], settings, [node], "4", array=[0, 1, 2, 5]))
    assert {"--qos=long", '--constraint="a100|h100"', '--comment="a -b"', "--exclusive", "--gpus=2"} <= set(games)
    assert {"--array=0-2,5", "--signal=B:USR1@60", "--output=/a%%b/logs/play-%A_%a.log"} <= set(games)
    assert not any(line.startswith(("--gres", "--mem=")) for line in games)
    report = directives(scripts.report("job", Path("/a"), settings))
    assert {"--partition=cpu", "--qos=long"} <= set(report)
    assert not any("gpu" in line or "h100" in line for line in report)


def test_short_options_take_their_long_forms_and_an_empty_value_stays():
    settings = Slurm(extra=["--qos=short", "-q long -x node1", '--account=""'], account="lab")
    games = scripts.play("job", Path("/a"), [], settings, [resources.Node(0, 2, 4)], "4")
    for script in (games, scripts.report("job", Path("/a"), settings)):
        given = [line for line in directives(script) if re.match("-[qx]|--(qos|exclude|account)", line)]
        assert given == ['--account=""', "--qos=long", "--exclude=node1"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["slurm.time=soon"], "not a time limit"),
        (["slurm.extra=qos=long"], "not an sbatch option"),
        (["slurm.extra=--array=1-9"], "use shards"),
        (["slurm.partition=a\ntouch made"], "line break"),
        (["out=a\\b"], "backslash"),
        (["slurm.setup=export HF_TOKEN=hf_abc"], "must hold no key"),
        (["shard=1", "shards=2"], "Leave out shard"),
        (["model=llama4", "slurm.gpus_per_node=4"], "a node has 4"),
        (["model=llama4", "slurm.gpus=2"], "slurm.gpus is 2"),
        (["model=qwen3", "opponent=llama4-scout", "slurm.gpus=4"], "cannot share"),
        (["model=llama4", "engine=transformers"], "several GPUs"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(cli, no_hub, keys, message):
    result = cli("submit", *SCRIPTED, *keys, "--dry-run")
    assert result.status == 2
    assert message in result.err
    assert "hf_abc" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["seats=[phi4,phi4,matcher,llama4]", "slurm.gpus_per_node=4"], "needs 8 GPUs, and a node has 4"),
        (["seats=[phi4,qwen3,llama4,llama4-scout]", "slurm.gpus=8"], "these models take 3"),
        (["seats=[phi4,qwen3,llama4,phi4]", "seats.0.url=http://127.0.0.1:1"], "Leave out the url"),
    ],
)
def test_seats_that_cannot_fit_are_refused(cli, no_hub, keys, message):
    result = cli("submit", *keys, "--dry-run")
    assert result.status == 2
    assert message in result.err


def test_missing_weights_name_their_download(cli, queue, small_model, monkeypatch):
    monkeypatch.setattr(hub, "description_folder", lambda model: Path(small_model[0].removeprefix("model=")))
    result = cli("submit", "-m", "model=smollm2", "seed=1,2", "slurm.account=lab")
    assert result.status == 2
    assert result.err.endswith("python -m pgg_local download -m model=smollm2 seed=1,2\n")
    assert not queue
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_sweep_is_checked_whole_and_each_run_gets_its_jobs(cli, queue):
    result = cli("submit", "-m", *SCRIPTED, "seed=1,-2")
    assert result.status == 2
    assert not queue
    cli.ok("submit", "-m", *SCRIPTED, "seed=1,2", "out=sweep")
    assert [after for _, _, after in queue] == [[], ["1"], [], ["3"]]
    assert sorted(manifest.read_played(folder).config.seed for folder in Path("sweep").iterdir()) == [1, 2]


@pytest.fixture
def downloaded(small_model, monkeypatch):
    monkeypatch.setattr(weights, "are_present", lambda folder: True)
    return [*small_model, "games=2", "game.rounds=2", "out=sweep"]


@pytest.mark.slow
def test_the_runs_of_a_lineup_share_a_job_and_each_has_a_report(cli, queue, downloaded):
    keys = ["-m", *downloaded, "seed=1,2,3", "model.dtype=float32,bfloat16", "shards=2"]
    shown = cli("submit", *keys, "--dry-run")
    assert not list(Path().iterdir())
    cli.ok("submit", *keys)
    assert shown.out == "".join(f"{script}\n" for script, _, _ in queue)
    assert [after for _, _, after in queue] == [[], ["1"], ["1"], ["1"], [], ["5"], ["5"], ["5"]]
    for (script, _, _), dtype in zip(queue[::4], ("float32", "bfloat16"), strict=True):
        played = [manifest.read_played(folder).config for folder in Path("sweep").iterdir() if folder.name in script]
        assert sorted((config.seed, config.seats[0].dtype) for config in played) == [(1, dtype), (2, dtype), (3, dtype)]
        assert "--array=0-1" in directives(script)
        assert "\nrequeues=30\n" in script


def test_runs_that_differ_in_their_time_limit_each_keep_it(cli, queue, downloaded):
    cli.ok("submit", "-m", *downloaded[:-1], "model.time=10,20", "seed=${model.time}")
    limits = [line for script, _, after in queue if not after for line in directives(script) if "--time" in line]
    assert limits == ["--time=10", "--time=20"]


@pytest.mark.slow
def test_a_shared_job_has_only_the_runs_and_shards_with_games_left(cli, queue, downloaded, plant):
    plant()
    for seed, shard in [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (3, 1), (3, 2)]:
        cli.ok("-m", *downloaded, f"seed={seed}", f"shard={shard}", "shards=3")
    result = cli("submit", "-m", *downloaded, "seed=1,2,3", "shards=3")
    assert "Nothing is left" in result.out
    assert [after for _, _, after in queue] == [[], [], ["2"], ["2"]]
    assert "--array=0,2" in directives(queue[1][0])
    assert queue[1][0].count("--then") == 1


@pytest.mark.slow
def test_a_shared_job_loads_once_and_outlives_a_folder_that_was_removed(cli, queue, downloaded, plant):
    started = plant()
    cli.ok("submit", "-m", *downloaded[:-2], "game.rounds=2,3,4", "out=sweep")
    arguments = shlex.split(re.search(r'^arguments=\((.*) "\$@"\)', queue[0][0], re.MULTILINE)[1])
    shutil.rmtree(arguments[1])
    result = cli(*arguments, "shard=0")
    assert result.status == 2
    assert f"{arguments[1]} is left out" in result.err
    assert len(started) == 1
    statuses = [cli("status", folder).status for folder in Path("sweep").iterdir()]
    assert statuses == [0, 0]


def test_runs_that_are_served_together_get_servers_for_the_longest(monkeypatch, downloaded, tmp_path):
    orders = []

    class Supervised:
        running = True

        def __init__(self, *_, **__):
            pass

        def ask(self, order):
            orders.append(order)
            return answered(len(orders), False, None)

        def close(self):
            pass

    monkeypatch.setattr(servers, "Supervised", Supervised)
    monkeypatch.setattr(servers.Connection, "is_ready", lambda *_: True)
    monkeypatch.setattr(servers, "require_playable", lambda *_: None)
    keys = [*downloaded, "opponent.dtype=float32"]
    plans = [make_plan(compose([*keys, f"game.rounds={rounds}", f"out={tmp_path}"])) for rounds in (2, 9)]
    with servers.served_together(plans) as served:
        ports = [[spec.checkpoint.model.url[-1] for spec in plan.specs.values()] for plan in served]
    assert ports == [["1", "2", "2", "2"]] * 2
    assert [order[2] for order in orders] == [plans[1].specs[0].context] * 2


def test_adapters_must_be_downloaded_and_share_their_bases_job(cli, queue, downloaded, tmp_path, monkeypatch):
    snapshot = tmp_path / "models--org--tuned" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (snapshot / "adapter_config.json").write_text(json.dumps(settings), encoding="utf-8")
    monkeypatch.setattr(adapters.Adapter, "at_hand", lambda *_: snapshot)
    keys = ["-m", *downloaded, "seats.2.adapter=null,org/tuned"]
    result = cli("submit", *keys)
    assert result.status == 2
    assert "adapter org/tuned are missing" in result.err
    assert not queue
    assert "pgg_local download -m" in result.err
    assert result.err.endswith("seats.2.adapter=null,org/tuned\n")
    monkeypatch.setattr(adapters, "is_downloaded", lambda model: True)
    cli.ok("submit", *keys)
    assert [after for _, _, after in queue] == [[], ["1"], ["1"]]


def test_a_gpu_job_is_refused_on_a_torch_for_the_cpu(cli, queue, downloaded, monkeypatch):
    monkeypatch.delenv("PGG_SKIP_CHECKS")
    monkeypatch.setattr(software, "torch_build", lambda: software.TorchBuild("2.13.0+cpu", None, True))
    result = cli("submit", *downloaded)
    assert result.status == 2
    assert "PGG_INSTALL=gpu" in result.err
    assert not queue
    assert not list(Path().iterdir())
    cli.ok("submit", *downloaded, "slurm.gpus=0")


def test_a_login_node_with_no_compiler_is_only_warned_of(cli, queue, downloaded, monkeypatch, tmp_path):
    monkeypatch.setattr("pgg_local.engines.hardware.installed", lambda package: True)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    plain, with_setup = (
        cli("submit", *downloaded, "engine=vllm", *keys) for keys in ([], ["slurm.setup=module add gcc"])
    )
    assert plain.status == with_setup.status == 0
    assert "no C compiler" in plain.err
    assert "compiler" not in with_setup.err


def test_plan_says_when_more_shards_would_only_add_loading(cli, no_hub):
    short, long = (
        cli("plan", *keys, "model=llama4", "shards=4").out for keys in (["study=3"], ["study=1", "games=300"])
    )
    assert "An estimate" in short
    assert "a minute or less" in short
    assert "more than shards=1 would mostly add loading, and you ask for 4" in short
    assert "about 41 minutes" in long
    assert "more than shards=5 would mostly add loading\n" in long
    for keys in (SCRIPTED, ["model=qwen3-8b"]):
        result = cli("plan", *keys)
        assert "shards" not in result.out


def test_a_second_submit_adds_the_report_job_that_was_refused(cli, queue, monkeypatch):
    monkeypatch.setattr(slurm, "queued", lambda name: [] if name.endswith("-report") else ["7"])
    result = cli("submit", *SCRIPTED, "slurm.report_partition=cpu")
    assert "Job 7 is already queued" in result.out
    ((report, _, after),) = queue
    assert after == ["7"]
    assert "--partition=cpu" in directives(report)
    monkeypatch.setattr(slurm, "queued", lambda name: ["7"])
    cli.ok("submit", *SCRIPTED)
    assert len(queue) == 1


def test_a_key_wins_over_the_default_that_a_shell_gives_sbatch(cli, tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "$SBATCH_ACCOUNT,$SBATCH_PARTITION" >>seen\necho 1\n', "utf-8")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setattr(slurm, "queued", lambda name: [])
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SBATCH_ACCOUNT", "usual")
    monkeypatch.setenv("SBATCH_PARTITION", "usual")
    cli.ok("submit", *SCRIPTED, "slurm.account=lab")
    assert Path("seen").read_text(encoding="utf-8") == ",usual\n" * 2


def test_download_fetches_the_weights_of_a_model_that_one_seat_loads_and_the_others_are_served(cli, small_model):
    result = cli("download", *small_model, "opponent.url=http://127.0.0.1:1")
    assert result.status == 2
    assert "weights" in result.err


def test_only_shards_with_games_left_are_queued(cli, queue):
    cli.ok(*SCRIPTED, "shard=1", "shards=4", "out=run")
    cli.ok("submit", *SCRIPTED, "shards=8", "out=run")
    assert "--array=0,2-4" in directives(queue[0][0])


def test_jobs_of_two_nodes_are_throttled_by_waiting_for_each_other(cli, queue, small_model, monkeypatch):
    monkeypatch.setattr(weights, "are_present", lambda folder: True)
    monkeypatch.setattr("pgg_local.engines.hardware.installed", lambda package: True)
    keys = [*small_model, "opponent.dtype=float32", "slurm.gpus_per_node=1", "shards=3", "slurm.throttle=2"]
    cli.ok("submit", *keys)
    assert [call[1:] for call in queue] == [
        (["shard=0"], []),
        (["shard=1"], []),
        (["shard=2"], ["1"]),
        ([], ["1", "2", "3"]),
    ]


def test_a_judge_gets_its_own_resources_and_the_runs_account(cli, no_report):
    cli.ok(*SCRIPTED, "out=run", "slurm.account=lab", "slurm.memory_gb=1")
    result = cli("submit", "judge", "run", "model=qwen3", "--games", "5", "slurm.partition=big", "--dry-run")
    assert {"--gres=gpu:4", "--mem=320G", "--account=lab", "--partition=big", "--requeue"} <= set(
        directives(result.out)
    )
    assert f'arguments=(judge {Path("run").absolute()} model=qwen3 --games=5 "$@")' in result.out
    result = cli("submit", "judge", "run", "model=qwen3", "--games", "0", "--dry-run")
    assert result.status == 2
    result = cli("submit", "probe", "run", "seed=3", "--dry-run")
    assert result.status == 2


def test_engine_arguments_become_flags():
    arguments = {"model": "/a b", "enforce_eager": True, "enable_prefix_caching": False, "hf_overrides": {"a": 1}}
    assert vllm_serve.flags(arguments) == [
        "/a b",
        "--enforce-eager",
        "--no-enable-prefix-caching",
        '--hf-overrides={"a": 1}',
    ]


@pytest.mark.parametrize(("shares_gpu", "second_step"), [(True, "ready"), (False, "start")])
def test_servers_that_share_a_gpu_start_in_turn(monkeypatch, small_model, tmp_path, shares_gpu, second_step):
    steps = []

    class Supervised:
        running = True

        def __init__(self, *_):
            steps.append("start")

        def ask(self, order):
            return answered(1, shares_gpu, None)

        def close(self):
            steps.append("close")

    monkeypatch.setattr(weights, "are_present", lambda folder: True)
    monkeypatch.setattr(servers, "Supervised", Supervised)
    monkeypatch.setattr(servers.Connection, "is_ready", lambda *_: steps.append("ready") or True)
    monkeypatch.setattr(servers, "require_playable", lambda *_: None)
    with servers.served_together([make_plan(compose([*small_model, "opponent.dtype=float32", f"out={tmp_path}"]))]):
        assert steps[:2] == ["start", second_step]
        assert steps.count("start") == 2
    assert steps[-2:] == ["close", "close"]


def test_the_default_file_lists_every_key_with_its_default():
    assert read_block(bundled("conf") / "slurm" / "default.yaml", "slurm") == Slurm().model_dump()
    assert compose(["slurm=preemptible"]).slurm.requeues == 100


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_scripts_pass_shellcheck():
    filled = scripts.play("job", Path("/a b"), ["resume", "/a b"], Slurm(), [resources.Node(1, 4, 8)], "60", array=[0])
    subprocess.run(["shellcheck", "-", *bundled("slurm").iterdir()], input=filled, encoding="utf-8", check=True)


def test_ten_thousand_shards_walk_the_games_once(cli, monkeypatch):
    walks, paired = [], design.paired_games
    monkeypatch.setattr(design, "paired_games", lambda cells: walks.append(1) or paired(cells))
    result = cli("submit", "model=matcher", "games=10000", "shards=10000", "--dry-run")
    assert "--array=0-9999" in result.out
    assert len(walks) == 1
