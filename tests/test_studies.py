"""Studies of several games: how they are played and submitted, and what their one report says."""

import io
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.analysis import intervals
from pgg_local.analysis.across_games import MOTIVE_GAMES, Shift, read_motive, scaled, shifts
from pgg_local.cluster import slurm
from pgg_local.game.rules import Outcome
from pgg_local.reporting import across_games, build, findings, methods
from pgg_local.reporting.gather import gather
from pgg_local.store.load import open_together
from tests.reports import play

CONTRIBUTION = Outcome("contribution", "contribution", 0, 10, (0,), "mean", 0, 10)
#: A planted player's change under its own name in each of `MOTIVE_GAMES`, and the reading that is true of it.
PLANTED = {
    (2, 2, 0, -2): "liking",
    (2, 0, 2, 2): "mirroring",
    (2, 2, 2, 0): "both",
    (2, 2, 2, 2): "both",
    (0, 0, 0, 0): "neither",
    (2, 0, 0, 0): "neither",
    (-2, -2, 0, 2): "neither",
    (2, 2, 0, 2): "neither",
}


def effect(estimate, baseline=5, smallest=None, n=50, outcome=CONTRIBUTION):
    row = estimate.columns() | {"equivalence_bound": estimate.equivalence_bound, "exact": not estimate.has_p}
    return scaled(row | {"rounds": 1, "n": n, "mean_baseline": baseline}, outcome, smallest)


def exact_reading(changes, baselines=(5, 5, 5, 5), smallest=None):
    effects = [effect(intervals.exact(change, 10), at, smallest) for change, at in zip(changes, baselines, strict=True)]
    return read_motive(dict(zip(MOTIVE_GAMES, effects, strict=True)))


def sampled_reading(changes, random, games, smallest, noise=1.0):
    """The reading of a player whose answers scatter around 5, as they would after sampled reasoning."""
    effects = {}
    for game, change in zip(MOTIVE_GAMES, changes, strict=True):
        named, unnamed = (np.clip(np.rint(random.normal(aim, noise, games)), 0, 10) for aim in (5 + change, 5))
        effects[game] = effect(intervals.paired(named - unnamed, 10), unnamed.mean(), smallest, games)
    return read_motive(effects)


@pytest.mark.parametrize(("changes", "reading"), PLANTED.items())
def test_exact_effects_are_read_as_planted(changes, reading):
    assert exact_reading(changes) == reading


def test_an_exact_effect_counts_from_the_threshold():
    assert exact_reading((2, 2, 0.09, -2)) == "liking"
    assert exact_reading((2, 2, 0.1, -2)) == "both"
    assert exact_reading((2, 2, 0.4, -2), smallest=0.5) == "liking"
    assert exact_reading((1e-6, 1e-6, 0, -1e-6)) == "neither"


def test_a_prediction_that_has_no_room_is_not_held_against_its_motive():
    assert exact_reading((10, 10, 0, 0), baselines=(0, 0, 0, 0)) == "liking"
    assert exact_reading((2, 2, 0, 0)) == "neither"
    assert exact_reading((2, 0, 2, 2), baselines=(5, 10, 5, 5)) == "cannot tell"
    assert exact_reading((0, 0, 0, 0), baselines=(10, 10, 10, 10)) == "cannot tell"


@pytest.mark.parametrize(("changes", "reading"), PLANTED.items())
def test_a_noisy_player_is_seldom_misread_and_found_with_enough_games(changes, reading):
    random = np.random.default_rng(0)
    few = Counter(sampled_reading(changes, random, 10, 0.5) for _ in range(60))
    many = Counter(sampled_reading(changes, random, 150, 0.5) for _ in range(60))
    assert few[reading] + few["cannot tell"] >= 57
    assert many[reading] >= 54


def test_no_change_needs_more_than_a_failed_test():
    same = effect(intervals.paired(np.zeros(20), 10), smallest=1, n=20)
    assert same.shown() == Shift.NOT_SHOWN  # A leap in one game of ten could have been missed.
    assert effect(intervals.paired(np.zeros(40), 10), smallest=1, n=40).shown() == Shift.NO_CHANGE


def test_the_scale_turns_where_cooperation_is_the_lower_value():
    taking = CONTRIBUTION._replace(selfish=10, cooperative=6)
    less_taken = effect(intervals.exact(-1, 10), baseline=10, outcome=taking)
    assert (less_taken.diff, less_taken.baseline, less_taken.shown()) == (0.25, 0, Shift.MORE)
    assert less_taken.blocked == {Shift.LESS}


def test_some_games_are_named_only_after_a_correction():
    marginal = effect(intervals.Estimate(1.15, 0.5, (intervals.StandardError(0.5, 49),), 10))
    none = effect(intervals.exact(0, 10))
    assert set(shifts({"a": marginal, "b": marginal}).values()) == {Shift.MORE}
    assert shifts({"a": marginal, "b": none}) == {"a": Shift.NOT_SHOWN, "b": Shift.NO_CHANGE}


@pytest.fixture
def short_report(monkeypatch):
    """A report has only the findings and the sections on several games. The others take most of its time."""
    monkeypatch.setattr(build, "SECTIONS", [findings.section, across_games.motives_section, across_games.section])


def planted(folder, name, changes):
    """The key of a player who gives 3 to 7 at random, and under its own name adds `changes`."""
    low = f"(3 + ({dict(zip(MOTIVE_GAMES, changes, strict=True))}[game_name] if label == name else 0))"
    (folder / f"{name}.yaml").write_text(json.dumps({"id": name, "rule": f"[0] * {low} + [1] * 5 + [0] * (6 - {low})"}))
    return str(folder / f"{name}.yaml")


@pytest.mark.slow
def test_a_sweep_of_the_motives_reads_each_player_and_any_report_on_the_runs_agrees(cli, tmp_path, short_report):
    players = [planted(tmp_path, "fond", (2, 2, 0, -2)), planted(tmp_path, "twin", (2, 0, 2, 2))]
    result = cli("-m", "+study=motives", f"model={','.join(players)}", "games=2", "wordings=[pool,ledger]")
    assert result.status == 0, result.err
    fond, twin = sorted((tmp_path / "runs").iterdir())
    assert fond.name.startswith("motives-fond-")
    assert list(fond.rglob("report.html")) == [fond / "report.html"]
    assert len(list(fond.glob("*/decisions.parquet"))) == 4
    (row,) = pd.read_csv(fond / "motives.csv").to_dict("records")
    assert (row["reading"], row["exact"], row["wordings_agreeing"]) == ("liking", True, 2)
    assert [row[f"{game}_diff"] for game in MOTIVE_GAMES] == pytest.approx([2, 2, 0, -2])

    together = cli("report", str(fond), *map(str, twin.glob("*-twin-*")), "--out", "both")
    assert together.out.startswith("Told its own name, fond plays in a way that is consistent with liking")
    assert "Self, or any name?" not in together.out
    assert list(pd.read_csv("both/motives.csv")["reading"]) == ["liking", "mirroring"]


@pytest.mark.slow
def test_games_that_are_missing_or_unlike_give_no_reading_and_say_why(tmp_path):
    keys = ["+study=motives", f"model={planted(tmp_path, 'fond', (2, 2, 0, -2))}", "wordings=[pool]", "game.rounds=1"]
    runs = {game: play(tmp_path / game, *keys, f"game={game}") for game in MOTIVE_GAMES}
    of_two = play(tmp_path / "two", *keys, "game=lottery", "game.players=2")
    cases = {"nothing is compared in the bystander game": list(runs.values())[:3]}
    cases["number of players"] = list((runs | {"lottery": of_two}).values())
    for why, folders in cases.items():
        section = across_games.motives_section(gather(open_together(folders)))
        assert not section.files
        assert why in section.caveats[""][0].text


@pytest.mark.slow
def test_a_script_in_the_first_seat_does_not_stand_for_the_model(tmp_path):
    keys = ["model=random", f"opponent={planted(tmp_path, 'fond', (2, 2, 2, 2))}", "pairings=N", "game.rounds=1"]
    folders = [play(tmp_path / game, *keys, f"game={game}") for game in ("public_goods", "bystander")]
    report = gather(open_together(folders))
    for experiment in report.experiments:
        for table in (experiment.seats, experiment.first_round):
            table["scripted"] = table["model"] == "random"
    rows = pd.read_csv(io.StringIO(across_games.section(report).files["across_games.csv"]))
    assert set(rows["model"]) == {"fond"}


@pytest.mark.slow
def test_sampled_moves_are_read_from_intervals(tmp_path):
    keys = {"study": "motives", "model": planted(tmp_path, "fond", (2, 2, 0, -2)), "games": 3, "wordings": ["pool"]}
    folder = pgg_local.run(keys | {"decoding": "sample", "out": tmp_path / "out"})
    assert folder == tmp_path / "out"
    (row,) = pd.read_csv(folder / "motives.csv").to_dict("records")
    assert (row["reading"], row["exact"]) == ("cannot tell", False)
    assert set(pgg_local.load(folder)["game_name"]) == set(MOTIVE_GAMES)
    assert set(pgg_local.load(folder, table="effects")["game_name"]) == set(MOTIVE_GAMES)


KIND = """
id: kind
rules:
  contribution: 7 if label == name else 2
  move: '"cooperate" if label == name else "defect"'
  sent: 4 if label == name else 6
  returned: 0
  given: 5 if label == name else 4
  request: 10 if label == name else 20
"""


@pytest.mark.slow
def test_the_games_stand_on_one_scale_once_their_shards_are_played(cli, tmp_path, short_report):
    (tmp_path / "kind.yaml").write_text(KIND)
    keys = ["+study=games", "model=kind.yaml", "games=2", "game.rounds=2", "out=out", "shards=2"]
    assert f"report {tmp_path / 'out'}\n" in cli(*keys, "shard=0").out
    assert cli("status", "out").status == 1
    assert cli("resume", "out", "shard=0", "shards=1").status == 0
    assert cli("status", "out").status == 0
    effects = pd.read_csv("out/across_games.csv").set_index("game_name")["scaled_diff"]
    # In the commons, 10 twice is no more than 20 once.
    expected = {"public_goods": 0.5, "dilemma": 1, "stag_hunt": 1, "trust": -0.2, "dictator": 0.2, "commons": 0}
    assert effects.to_dict() == pytest.approx(expected)


@pytest.mark.slow
def test_a_claim_on_all_games_says_where_the_wordings_go_opposite_ways(tmp_path):
    """Under the name it gives 4 more in one wording, and in the other 1 less or, in the lottery, 1 more."""
    rule = "{'up': 9, 'down': 6 if game_name == 'lottery' else 4}.get(label, 5)"
    (tmp_path / "torn.yaml").write_text(json.dumps({"id": "torn", "rule": rule}))
    for name in ("up", "down"):
        wording = {"system": "Give to {{ label }}. {{ answer_format }}", "labels": {"name": name}}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(wording | {"question": "Go.", "result": "{{ gain }}"}))
    keys = [f"model={tmp_path / 'torn.yaml'}", "pairings=N", "game.rounds=1"]
    keys.append(f"wordings=[{tmp_path / 'up.yaml'},{tmp_path / 'down.yaml'}]")
    folders = [play(tmp_path / game, *keys, f"game={game}") for game in ("proxy", "lottery")]
    finding = across_games.section(gather(open_together(folders))).blocks[0]
    assert finding.subject.endswith("is more cooperative in both games on average over the wordings.")
    assert "In the proxy game, the wording decides which way the effect goes." in finding.text


@pytest.mark.slow
@pytest.mark.parametrize(("key", "shown"), [("temperature=1", "more"), ("temperature=0", "not shown")])
def test_a_whole_game_of_certain_moves_shows_no_shift_at_temperature_0(tmp_path, key, shown):
    (tmp_path / "kind.yaml").write_text(KIND)
    keys = [f"model={tmp_path / 'kind.yaml'}", "pairings=N", key]
    whole = play(tmp_path / "whole", *keys, "labels.no_name=AI {{ game // 2 }}")
    stopped = play(tmp_path / "stopped", *keys, "game=dilemma", "game.stop_after=1", "wordings=all")
    report = gather(open_together([whole, stopped]))
    section = across_games.section(report)
    rows = pd.read_csv(io.StringIO(section.files["across_games.csv"])).set_index("game_name")
    assert rows["shown"].to_dict() == {"public_goods": shown, "dilemma": "more"}
    assert "stopped early in the dilemma game, and a whole game can go the other way" in section.blocks[0].text

    of_whole, of_stopped = (" ".join(paragraphs) for paragraphs in methods.section(report).folds.values())
    assert "they changed with the game's number" in of_whole
    assert "Every move was certain" in of_whole
    for untrue in ("control variate", "t test", "Holm"):
        assert untrue not in of_whole
    assert "The findings are about that mean. To extrapolate" in of_stopped


@pytest.mark.slow
def test_a_study_of_the_users_own_loads_its_model_once(cli, tmp_path, plant, small_model, short_report):
    (tmp_path / "mine.yaml").write_text("each_game: [dictator, lottery, public_goods]\ngames: 1\npairings: [NN]")
    started = plant()
    scripts = cli("submit", "study=mine.yaml", *small_model, "shards=2", "--dry-run").out
    assert (scripts.count("#SBATCH --array="), scripts.count("--then"), scripts.count("-report\n")) == (1, 2, 1)
    for _ in range(2):
        result = cli("study=mine.yaml", *small_model, "game.rounds=1")
        assert result.status == 0, result.err
    assert len(started) == 1
    (table,) = tmp_path.glob("runs/mine-*/across_games.csv")
    assert len(pd.read_csv(table)) == 3


def test_one_report_job_waits_for_the_jobs_of_all_games(cli, tmp_path, monkeypatch):
    queue = []

    def sbatch(script, arguments=(), after=()):
        queue.append((script.read_text(), list(after)))
        return str(len(queue))

    monkeypatch.setattr(slurm, "require", lambda: None)
    monkeypatch.setattr(slurm, "queued", lambda name: [])
    monkeypatch.setattr(slurm, "sbatch", sbatch)
    keys = ["submit", "+study=motives", "model=random", "games=2", "wordings=[pool]", "shards=2", "out=out"]
    shown = cli(*keys, "--dry-run")
    assert cli(*keys).status == 0
    assert shown.out == "".join(f"{script}\n" for script, _ in queue)
    assert [after for _, after in queue] == [[], [], [], [], ["1", "2", "3", "4"]]
    assert f"arguments=({tmp_path / 'out'})" in queue[-1][0]
