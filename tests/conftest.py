import gc
import os
from typing import NamedTuple

import pytest
from hypothesis import settings

from pgg_local.cli import main
from pgg_local.engines import hardware, pool
from pgg_local.store.derived import write_decisions
from pgg_local.store.folder import open_folder
from pgg_local.workflows import report
from tests.fakes import PlantedEngine, write_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# With torch and pandas loaded, the collector's usual passes take a tenth of the time.
gc.set_threshold(50_000)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def no_report(monkeypatch):
    """A run ends with its table alone. Figures take seconds, and have tests of their own."""
    monkeypatch.setattr(report, "write_results", lambda path: write_decisions(open_folder(path)))


@pytest.fixture(autouse=True)
def undrawn_figures(request, monkeypatch):
    """Unless a test is marked `figures`, a report's figures are built but not drawn, which is most of its time."""
    blank = {"name": "blank", "source": "", "width": 1, "height": 1}
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("pgg_local.reporting.page._Gallery.save", lambda gallery, block: blank)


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

        monkeypatch.setattr(pool, "start", start)
        return started

    return install


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under PGG_LOCAL_NO_SKIPS a skip fails, unless it is for what no install can bring."""
    outcome = yield
    excused = any(reason in str(outcome.longrepr) for reason in ("paper's logs", "shallow clone"))
    if outcome.skipped and os.environ.get("PGG_LOCAL_NO_SKIPS") and not excused:
        outcome.outcome = "failed"
    return outcome
