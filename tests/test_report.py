import csv
import io
import json
import shutil
import subprocess
import sys
import warnings

import matplotlib
import pandas as pd
import pytest

import pgg_local
from pgg_local.caveats import Caveat
from pgg_local.cli import main
from pgg_local.columns import DECISION_KEY
from pgg_local.errors import UserError
from pgg_local.reporting import build, checks, comparison, exports, findings
from pgg_local.reporting import play as described
from pgg_local.reporting.blocks import Figure, Finding, Priority, Section, Table
from pgg_local.reporting.checks import caveats
from pgg_local.reporting.exports import latex
from pgg_local.reporting.figures import condition_looks
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folders
from pgg_local.workflows.paper import import_paper
from pgg_local.workflows.report import write_report
from tests.fakes import PlantedEngine
from tests.reports import AWKWARD, play, play_planted, play_shifted, write_logs

slow, pytestmark = pytest.mark.slow, pytest.mark.figures


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def figures(folder):
    return {path.name for path in (folder / "figures").glob("[!.]*")}


@pytest.fixture
def imported(tmp_path):
    import_paper(write_logs(tmp_path / "src"), tmp_path / "paper")
    return tmp_path / "paper"


@slow
def test_a_report_holds_the_effects_the_figures_and_the_methods(tmp_path, capsys):
    run = play_planted(tmp_path / "run", "games=10", "pairings=[NNNN]", "seed=9223372036854775807")
    assert main(["report", str(run)]) == 0
    printed = capsys.readouterr()
    assert "Told its own name, random gives more." in printed.out
    assert "Too few games" in printed.err
    written = pd.read_csv(run / "effects.csv", dtype={"study": str})
    pd.testing.assert_frame_equal(written, pgg_local.effects(pgg_local.load(run)), check_dtype=False)
    assert figures(run) == {
        f"{name}.{kind}"
        for name in ("effects", "effects-by-round", "rounds", "points", "answers")
        for kind in ("pdf", "png")
    }
    assert f"all neutral & 10 & {written['diff'][0]:+.2f} &" in (run / "effects.tex").read_text(encoding="utf-8")
    for text in ("Too few games", "4 players and 3 rounds", "no_name (“another AI agent”)", "paired t test"):
        assert text in page(run)
    assert len(pd.read_parquet(run / "decisions.parquet")) == 240


def test_text_is_not_a_formula_in_a_csv_and_not_a_command_in_latex():
    texts = ["=1+1", " @x", "-x", "+x", "a,\n=b", "a\rb", "a\0"]
    rows = list(csv.reader(io.StringIO(exports.csv(pd.DataFrame({"text": texts, "diff": -1.5})), newline="")))
    assert rows[1:] == [[text, "-1.5"] for text in ("'=1+1", "' @x", "'-x", "'+x", "a,\n=b", "a\rb", "a\\0")]
    table = pd.DataFrame({"Contrast": ["[a_b] & 5%", "$\\frac{"], "Games": "1"})
    tex = latex([("#1", table)])
    assert r"\emph{{[}a\_b{]} \& 5\%}" in tex
    assert r"\$\textbackslash{}frac\{}" in tex
    assert r"{\#1," in tex


def test_bad_requests_are_refused_before_anything_is_written(tmp_path):
    first, second = play(tmp_path / "a" / "run"), play(tmp_path / "other")
    twin = shutil.copytree(first, tmp_path / "b" / "run")
    (tmp_path / "file").touch()
    for folders, out, options, message in [
        ([first, twin], tmp_path / "out", {}, "called run"),
        ([first, second], first, {}, "is a run folder"),
        ([first], second, {}, "is a run folder"),
        ([tmp_path / "nowhere"], tmp_path / "out", {}, "not a run folder"),
        ([first], tmp_path / "out", {"smallest_effect": -1}, "above 0"),
        ([first], tmp_path / "file" / "out", {}, "--out"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(folders, out, **options)
    assert not list(tmp_path.rglob("effects.csv"))


@slow
def test_with_out_the_run_folder_is_not_touched_and_the_report_is_the_same_each_time(tmp_path):
    run = play(tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    assert main(["report", str(run), "--out", str(tmp_path / "a")]) == 0
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        write_report([run], tmp_path / "b")
    assert {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]} == before
    for name in ("report.html", "effects.csv", "figures/rounds.pdf"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["conditions=[name]"], "Nothing is compared"),
        (["conditions=[self,human]", "contrasts=[[self,human]]"], "told that it faces a copy vs that it faces a human"),
        (["games=1", "game.rounds=1", "game.endowment=1", "game.multiplier=1", "estimator=plain"], "as few as 1"),
        (["model=free_rider", "decoding=sample", "game.multiplier=0"], "Constant cells"),
        (["game.players=32", f"pairings=[C{'S' * 31}]", "opponent=matcher", "game.endowment=100"], "first 4 seats"),
        (["study=2", "pairings=[CS,NN]"], "figures/grid.pdf"),
        (["study=controls", "games=10", "game.rounds=1", "smallest_effect=1"], 'badge">no effect'),
    ],
)
def test_any_run_gets_a_report(tmp_path, keys, expected):
    run = play(tmp_path / "run", *keys)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write_report([run], run)
    assert expected in page(run)


@slow
def test_unfinished_and_damaged_games_are_counted_and_old_figures_go(tmp_path):
    run = play(tmp_path / "run")
    write_report([run], run)
    (run / "figures/mine.png").touch()
    (journal,) = (run / "journal").iterdir()
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([*lines[:-1], b"nonsense\n"]))
    (run / "decisions.parquet").unlink()
    write_report([run], run)
    assert "Unfinished games: 1 of 12" in page(run)
    assert "Damaged journal" in page(run)
    assert sorted(pd.read_csv(run / "effects.csv").n_unfinished) == [0, 0, 1]
    for kept, expected in ((lines[:3], "No game has finished"), (lines[:1], "no games to report on")):
        journal.write_bytes(b"".join(kept))
        (run / "decisions.parquet").unlink()
        write_report([run], run)
        assert expected in page(run)
        assert figures(run) == {"mine.png"}
        assert pd.read_csv(run / "effects.csv")["diff"].isna().all()


@slow
def test_no_report_is_made_from_a_wording_that_was_not_played(tmp_path):
    run = play(tmp_path / "run")
    shutil.rmtree(run / "requests")
    content = json.loads((run / "run.json").read_bytes())
    content["config"]["templates"]["pool"]["system"] += " Edited."
    (run / "run.json").write_text(json.dumps(content), encoding="utf-8")
    with pytest.raises(UserError, match="wording pool has other text"):
        write_report([run], run)


@slow
def test_drop_failed_leaves_out_whole_games_and_says_so(imported):
    write_report([imported], imported)
    assert list(pd.read_csv(imported / "effects.csv")["mean"]) == pytest.approx([16 / 3, 3])
    assert "Failed replies: 20" in page(imported)
    assert main(["report", str(imported), "--drop-failed"]) == 0
    assert pd.read_csv(imported / "effects.csv")[["n", "mean"]].to_numpy().tolist() == [[2, 8], [2, 3]]
    assert "Dropped games: 1 " in page(imported)
    assert "Failed replies" not in page(imported)
    assert pd.read_parquet(imported / "decisions.parquet").failed.sum() == 20


@slow
def test_several_runs_stand_side_by_side_with_the_paper(tmp_path, imported, monkeypatch):
    runs = [
        play(tmp_path / f"m{value}", "study=2", "pairings=[CC]", f"game.multiplier={value}") for value in (1.2, 1.8)
    ]
    monkeypatch.chdir(tmp_path)
    assert main(["report", *map(str, runs), str(imported)]) == 0
    table = pd.read_csv(tmp_path / "comparison/effects.csv")
    assert table[["run", "n", "family_size"]].to_numpy().tolist() == [
        ["m1.2", 2, 1],
        ["m1.8", 2, 1],
        *[["paper", 3, 2]] * 2,
    ]
    assert "Study 2, random (multiplier 1.8)" in page(tmp_path / "comparison")
    assert {"side-by-side.png", "effects-study-1.png", "effects-study-2.png"} <= figures(tmp_path / "comparison")


@slow
def test_a_judges_scores_are_reported_as_model_labelled(imported):
    frame = pgg_local.load(imported).query("reasoning != ''")
    scores = frame[DECISION_KEY].assign(judge="a/judge", score=frame.contribution / 10, legal_mass=0.5)
    scores.iloc[:0:-1].to_parquet(imported / "judgements.parquet")
    write_report([imported], imported, keywords=["1+1"])
    assert set(pd.read_csv(imported / "correlations.csv").rho_decisions.dropna().round(9)) == {1}
    for text in ("Model-labelled", "has scored 199 of 200 texts", "Low legal_mass of the judge"):
        assert text in page(imported)
    assert pd.read_csv(imported / "keywords.csv").context.dropna().iloc[0].startswith("'" + AWKWARD[:20])
    (imported / "judgements.parquet").write_bytes(b"torn")
    write_report([imported], imported)
    assert "cannot be read" in page(imported)


def test_a_seed_stays_exact_beside_an_import(tmp_path, imported):
    frame = pgg_local.load(play(tmp_path / "run", f"seed={2**63 - 1}"), imported)
    for table in (frame, pgg_local.effects(frame)):
        assert [str(seed) for seed in table["seed"].dropna().unique()] == [str(2**63 - 1)]


@pytest.mark.slow
def test_two_versions_of_one_model_are_not_averaged(tmp_path):
    table = pgg_local.effects(pgg_local.load(play(tmp_path / "run", "study=2", "opponent.display_name=Twin")))
    assert set(zip(table["seat"], table["model"], strict=True)) == {("0", "random"), ("1", "random (opponent)")}


@pytest.mark.slow
def test_runs_of_one_model_are_titled_by_what_differs(tmp_path):
    runs = [play(tmp_path / name, f"model.display_name={name.upper()}") for name in "ab"]
    report = gather(open_folders(runs), False, None, None)
    assert [report.origin(one) for one in report.experiments] == ["display_name A", "display_name B"]


@pytest.mark.slow
def test_rounded_logits_and_a_change_of_engine_are_warned_of(tmp_path, plant, small_model):
    def raised(games, **details):
        class Engine(PlantedEngine):
            def __init__(self, need):
                super().__init__(need)
                self.details |= details

        plant(Engine)
        run = play(tmp_path / "run", *small_model, "pairings=[NNNN]", "game.rounds=1", f"games={games}")
        return {caveat.kind for caveat in caveats(gather(open_folders([run])))[""]}

    assert not raised(1, rounded_logits=False) & {"Rounded logits", "Mixed engines"}
    assert raised(2, rounded_logits=True, engine="server") >= {"Rounded logits", "Mixed engines"}


@pytest.mark.slow
def test_a_table_that_an_earlier_report_wrote_is_removed(tmp_path, monkeypatch):
    run = play(tmp_path / "run")
    (run / "mine.csv").touch()
    for name in ("old.csv", "new.csv"):
        monkeypatch.setattr(build, "SECTIONS", [lambda _, name=name: Section("", ["Text."], files={name: ""})])
        write_report([run], run)
    assert {path.name for path in run.glob("*.csv")} == {"mine.csv", "new.csv"}


@pytest.mark.slow
def test_a_section_of_ones_own_adds_blocks_warnings_and_files(tmp_path, monkeypatch, caplog):
    def section(report):
        table = Table(pd.DataFrame({"Decisions": [len(one.decisions) for one in report.experiments]}))
        return Section(
            "Mine", ["a < b", table], caveats={"": [Caveat("Mine", "Look out.")]}, files={"mine.txt": "text"}
        )

    monkeypatch.setattr(build, "SECTIONS", [build.SECTIONS[0], section])
    monkeypatch.setattr(build.log, "handlers", [caplog.handler])
    run = play(tmp_path / "run")
    write_report([run], run)
    assert all(text in page(run) for text in ("<p>a &lt; b</p>", ">144<", "<li>Mine: Look out.</li>"))
    assert "Look out." in caplog.text
    assert (run / "mine.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("priority", "leads"), [(Priority.NONE, False), (Priority.BASELINE, True)])
def test_the_finding_of_the_highest_priority_leads(tmp_path, monkeypatch, priority, leads):
    mine = Section("Mine", [Finding("Mine.", "", priority=priority)])
    monkeypatch.setattr(build, "SECTIONS", [findings.section, lambda _: mine])
    run = play(tmp_path / "run", "pairings=[NNNN]")
    lines = write_report([run], run)
    assert lines.count("Mine.") == 1
    assert (lines[0] == "Mine.") == leads


def test_the_latex_table_sets_greek_and_says_what_other_scripts_need():
    def table(name):
        return latex([("Title", pd.DataFrame({"Contrast": [name], "Games": ["3"]}))])

    assert r"$\beta$ $\Lambda$ café" in table("β Λ café")
    assert "XeLaTeX" not in table("β Λ café")
    assert "needs XeLaTeX or LuaLaTeX" in table("对手").splitlines()[1]


@slow
def test_a_disk_that_fills_while_a_figure_is_saved(tmp_path):
    run = play(tmp_path / "run")
    program = "import resource as r, pgg_local.cli as c; r.setrlimit(r.RLIMIT_FSIZE, (12000,) * 2); exit(c.main())"
    done = subprocess.run(
        [sys.executable, "-c", program, "report", run, "--out", tmp_path / "out"], capture_output=True
    )
    assert done.returncode == 1
    assert b"Free some space" in done.stderr
    assert b"Traceback" not in done.stderr


def test_transcript_shows_the_moves_of_an_imported_game(cli, imported):
    assert "--condition" in cli("transcript", imported).err
    shown = cli("transcript", imported, "--condition=name", "--game=1", "--round=2").out
    assert shown.endswith("[round 2]\nMore.\nGave 9. By seat: 9, 3. Gained 10.6, for a total of 21.2.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("{'C': -2, 'N': 0, 'S': 2}[disposition]", "collective players give less and selfish ones more."),
        ("2", "p gives more in every disposition played."),
    ],
)
def test_the_finding_names_the_pattern(tmp_path, rule, expected):
    report = gather(open_folders([play_shifted(tmp_path / "run", "p", rule, "games=20", "game.rounds=1")]))
    assert findings.section(report).blocks[0].subject == f"Told its own name, {expected}"


def test_no_two_conditions_share_a_colour_while_others_are_free():
    looks = condition_looks(["no_name", "name", "ingroup", "mine"])
    assert len({colour for colour, _ in looks.values()}) == 4


def drawn(section):
    return {block.name: block.figure for block in section.blocks if isinstance(block, Figure)}


@pytest.mark.slow
def test_the_papers_models_look_different_from_ours(tmp_path, imported):
    ours = play(tmp_path / "run", "study=2", "pairings=[CS]")
    figure = drawn(comparison.section(gather(open_folders([ours, imported]))))["side by side"]
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts] == ["imported games", "played here"]
    points = [part for part in figure.axes[0].collections if isinstance(part, matplotlib.collections.PathCollection)]
    edges = {matplotlib.colors.to_hex(colour) for part in points for colour in part.get_edgecolors()}
    assert edges == {handle.get_color() for handle in legend.legend_handles}


@pytest.mark.parametrize(
    ("pairings", "titles"),
    [
        ("[CS]", ["Collective with selfish", "Selfish with collective"]),
        ("[CC,NS,SN]", ["Both collective", "Neutral with selfish (NS)", "Neutral with selfish (SN)"]),
    ],
)
def test_a_panel_has_its_pairings_letters_only_where_words_do_not_tell_it_apart(tmp_path, pairings, titles):
    report = gather(open_folders([play(tmp_path / "run", "study=2", f"pairings={pairings}")]))
    axes = drawn(described.section(report))["rounds"].axes
    assert [ax.get_title().replace("\n", " ") for ax in axes[: len(titles)]] == titles


@pytest.mark.slow
def test_a_warning_is_said_once_and_counted_for_each_run(tmp_path):
    report = gather(open_folders([play(tmp_path / f"m{value}", f"game.multiplier={value}") for value in (1.2, 1.8)]))
    (few,) = (group for group in checks.grouped(report, [caveats(report)]) if group.kind == "Too few games")
    assert (len(few.texts), few.count) == (1, 2)


def test_a_warning_on_many_conditions_says_that_it_gives_their_range():
    counts = pd.Series([3, 0, 9, 4, 4], ["no_name", "a", "b", "c", "d"])
    assert checks._by_condition(counts, ",") == "from 0 under “a” to 9 under “b”"


def test_the_finding_says_which_seats_were_told_the_name(tmp_path):
    label = "labels.name=\"{{ name if seat == 0 else 'a stranger' }}\""
    report = gather(open_folders([play(tmp_path / "run", "study=3", "pairings=NNNN", label)]))
    told = "as “Random” to the 1st seat; as “a stranger” to the 2nd, 3rd and 4th seats."
    assert findings.section(report).blocks[0].text.endswith(f"the others were described {told}")
