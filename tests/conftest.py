import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from pgg_local.cli import main
from pgg_local.engines import hardware, running
from pgg_local.store.derived import write_decisions
from pgg_local.store.folder import open_folder
from pgg_local.workflows import report
from tests.fakes import PlantedEngine, write_model
from tests.release import CommandLine
from tests.startup import sitecustomize

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The command line, run in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        capsys.readouterr()
        status = main(arguments)
        return status, *capsys.readouterr()

    return CommandLine(run)


@pytest.fixture
def no_report(monkeypatch):
    """A run ends with its table alone. Figures take seconds, and have tests of their own."""
    monkeypatch.setattr(report, "write_results", lambda path: write_decisions(open_folder(path)))


@pytest.fixture(autouse=True)
def undrawn_figures(request, monkeypatch):
    """Unless a test is marked `figures`, a report's figures are built but not drawn, which is most of its time."""
    monkeypatch.setenv(sitecustomize.UNDRAWN, "" if request.node.get_closest_marker("figures") else "1")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Settings for this process and for those that tests start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        patch.syspath_prepend(Path(sitecustomize.__file__).parent)  # vLLM's supervisor passes on our path.
        patch.setenv(sitecustomize.UNDRAWN, "1")
        if not shutil.which("nvidia-smi"):
            # On a CPU, each start of vLLM would compile parts of its sampler, and for LoRA that takes minutes.
            patch.setenv("TORCHDYNAMO_DISABLE", "1")
            # A server's engine then holds the model itself, as on one GPU, and no third process has to import vLLM.
            patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
            patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        yield


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The keys that choose a local model called Tiny, which has a tokenizer and no weights."""
    return [f"model={write_model(tmp_path_factory.mktemp('models') / 'tiny')}", "model.display_name=Tiny"]


@pytest.fixture
def plant(monkeypatch):
    """`plant(**options)` makes every engine a `PlantedEngine`, and gives the list of those that start."""
    monkeypatch.setattr(hardware, "gpu_count", lambda: 0)

    def install(engine=PlantedEngine, **options):
        started = []

        def start(spec, placement, adapters=()):
            started.append(engine(spec, **options))
            return started[-1]

        monkeypatch.setattr(running, "start", start)
        return started

    return install


def pytest_collection_modifyitems(items):
    """The files that take longest start first, so that no worker is left alone with one at the end."""
    long_files = {item.path for item in items if {"slurm", "weights", "browser", "figures"} & set(item.keywords)}
    items.sort(key=lambda item: item.path not in long_files)


def pytest_runtest_logfinish():
    """Hide from the collector what outlives a test, above all torch's modules. Every engine that closes collects."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under PGG_LOCAL_NO_SKIPS a skip fails, unless it is for what no install can bring."""
    outcome = yield
    excused = any(reason in str(outcome.longrepr) for reason in ("paper's logs", "shallow clone"))
    if outcome.skipped and os.environ.get("PGG_LOCAL_NO_SKIPS") and not excused:
        outcome.outcome = "failed"
    return outcome
