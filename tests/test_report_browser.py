import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import pgg_local
from pgg_local.play.design import GameKey
from pgg_local.reporting import build, comparison, findings, words
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import RunFolder, open_folders
from pgg_local.workflows.paper import import_paper
from pgg_local.workflows.report import write_report
from pgg_local.workflows.transcript import transcript
from tests.reports import AWKWARD, play, play_planted, play_shifted, write_logs
from tests.startup.sitecustomize import UNDRAWN

pytestmark = [pytest.mark.browser, pytest.mark.figures]
NAME = "=$\\frac{<script>x</script>你好$"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as session:
        yield session.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser") / "=$\\frac{<b>$"
    keys = [
        "study=2",
        "games=20",
        "pairings=[CS,SS]",
        "wordings=[rules]",
        "reminder=true",
        f"model.display_name='{NAME}'",
    ]
    play_planted(folder, *keys, "conditions=[no_name,name,human]", reasoning=AWKWARD)
    import_paper(write_logs(folder.with_name("src")), folder.with_name("paper"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(UNDRAWN)  # The marker `figures` takes effect only after a module's fixtures are made.
        write_report([folder, folder.with_name("paper")], folder.with_name("report"))
    return folder


@pytest.fixture
def page(browser, run):
    """The page, alone in its folder and offline. It must raise no error and ask for nothing."""
    alone = run.with_name("alone")
    alone.mkdir(exist_ok=True)
    shutil.copy(run.with_name("report") / "report.html", alone)
    address, events = (alone / "report.html").as_uri(), []
    page = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True)
    page.on("pageerror", lambda error: events.append(error))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: events.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert events == [address]


def test_the_page_opens_with_the_finding_and_the_checks_and_fits_a_laptop(page):
    for selector in (".finding", "#checks li"):
        assert page.locator(selector).first.bounding_box()["y"] < 400
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 8
    assert min(widths) > 500
    page.evaluate("document.querySelectorAll('.fold').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 1366


def test_the_viewer_shows_the_moves_and_the_prompts_that_were_sent(page, run):
    page.select_option("#sample", index=1)
    page.select_option("#seat", index=1)
    assert "both selfish (SS), wording rules, game 0" in page.input_value("#sample")
    frame = pgg_local.load(run).query("pairing == 'SS' and game == 0 and seat == 1").sort_values("round")
    for other in ("human", "name"):
        page.select_option("#right", words.condition(other))
        shown = [int(text) for text in page.locator(".move b").all_inner_texts()]
        assert [shown[::2], shown[1::2]] == [
            list(frame[frame.condition == name].contribution) for name in ("no_name", other)
        ]
    assert page.locator(".round.differs").count() == 3
    assert page.locator(".bars").first.locator("i").count() == 11
    page.locator("#rounds summary").last.click()
    page.wait_for_selector(".message")
    sent = transcript(RunFolder.open(run), GameKey("name", "SS", "rules", 0), seat=1, round=3)
    assert page.locator(".message span").all_text_contents() == [message.content for message in sent]


def test_text_stays_text(page, run):
    assert page.locator(".reasoning").first.text_content() == AWKWARD
    assert NAME in page.locator(".round.head").text_content()
    assert run.name in page.locator(".meta").text_content()
    assert page.locator("td", has_text="<script>window.broken").count()
    assert page.evaluate("[window.broken, document.scripts.length]") == [None, 2]
    assert page.locator("img:not([src^='data:'])").count() == 0


def test_imported_games_have_reasoning_but_no_prompts(page):
    page.select_option("#sample", index=page.locator("#sample option").count() - 1)
    assert page.locator(".reasoning").count() == 40
    assert page.locator("#rounds details, .bars").count() == 0


def opened(browser, folder, width=1366):
    page = browser.new_page(viewport={"width": width, "height": 768}, offline=True)
    page.goto((folder / "report.html").as_uri())
    return page


def test_the_viewer_has_every_pairing_and_the_page_fits_a_phone(browser, tmp_path):
    write_report([run := play(tmp_path / "run", "study=2", "game.rounds=40", "games=1")], run)
    page = opened(browser, run, 390)
    pairings = re.findall(r"\((\w\w)\)", "".join(page.locator("#sample option").all_text_contents()))
    assert len(set(pairings)) == 9
    page.evaluate("document.querySelectorAll('.fold').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert max(caption.bounding_box()["width"] for caption in page.locator("caption").all()) <= 390
    # Labels of 7 points stay at least 9 pixels high.
    assert min(page.evaluate("[...document.images].map(image => image.width / image.getAttribute('width'))")) > 0.72
    for path in (run / "figures").glob("*.png"):
        image = Image.open(path)
        assert round(image.info["dpi"][0]) == 300, path
        assert image.width in (1020, 2100), path
        assert image.height <= 2775, path


def test_ten_models_fit_the_first_screen_in_order_of_size(browser, tmp_path, monkeypatch):
    sizes = ["135M", "360M", "1.7B", "3B", "7B", "8B", "14B", "32B", "70B", "235B"]
    shift, keys = "{'C': -2, 'N': 0, 'S': 2}[disposition]", ["game.rounds=1", "estimator=plain"]
    runs = [
        play_shifted(tmp_path / size, f"Model-{size}", shift, f"games={1 if size == '3B' else 20}", *keys)
        for size in sorted(sizes)
    ]
    monkeypatch.setattr(build, "SECTIONS", [findings.section, comparison.section])
    write_report(runs, tmp_path / "all")
    page = opened(browser, tmp_path / "all")
    assert re.match("In 9 of 10 models, .* collective players give less and selfish", page.inner_text(".headline"))
    box = page.locator(".lead img").bounding_box()
    assert box["y"] + box["height"] < 768
    assert page.locator("#checks li").count() <= 4
    figure = comparison.section(gather(open_folders(runs))).blocks[1].figure
    labels = [label.get_text().removeprefix("Model-") for label in figure.axes[0].get_yticklabels()]
    assert labels == [size + " (pilot)" * (size == "3B") for size in sizes]
    assert figure.axes[0].get_xlim()[1] < 5


def test_the_viewer_shows_thoughts_messages_and_punishments(browser, cli, plant, small_model):
    plant(writer=lambda text, seed: "<b>Hm.</b></think>" if text.endswith("<think>") else 'Give <i>all"')
    keys = ["model.thinking=true", "model.thinking_open=<think>", "model.thinking_close=</think>", "out=run"]
    keys += [
        "game.stages=talk,contribute,punish",
        "games=1",
        "game.rounds=2",
        "pairings=NNNN",
        "model.thinking_tokens=30",
    ]
    assert cli(*small_model, *keys).status == 0
    page = opened(browser, Path("run").absolute())
    assert set(page.locator(".thought").all_text_contents()) == {"<b>Hm.</b>"}
    assert page.locator(".said").first.text_content() == "“Give <i>all”"
    points = pgg_local.load("run", table="actions").query("stage == 'punish' and seat == 0")
    points = points.sort_values(["round", "condition", "target"], ascending=[True, False, True])
    assert list(map(int, page.locator(".points b").all_inner_texts())) == points["value"].tolist()
