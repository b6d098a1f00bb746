"""`game.population`: groups that are drawn anew in each round, and people who played so."""

import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.analysis.between_runs import RunPair
from pgg_local.analysis.effects import effects_by_round
from pgg_local.analysis.sanctions import targeted, with_rotating_name
from pgg_local.config.compose import compose
from pgg_local.config.files import builtin_names
from pgg_local.errors import UserError
from pgg_local.play import draws
from pgg_local.play.design import GameKey
from pgg_local.reporting import build, strangers, viewer
from pgg_local.reporting import humans as people_section
from pgg_local.reporting.blocks import Figure
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder
from pgg_local.workflows.humans.importer import import_humans
from pgg_local.workflows.humans.seats import probe_humans

PUBLISHED = Path(__file__).parent.parent.parent / "shared" / "humans" / "fischbacher_gaechter.dta"
SMALL = ["study=3", "conditions=[no_name,name]", "pairings=N", "wordings=pool", "games=2", "game.rounds=3", "out=run"]
MEETING = ["condition", "game", "round", "group"]


@pytest.fixture
def play(cli, no_report):
    def run(*keys):
        given = {key.partition("=")[0] for key in keys}
        usual = [key for key in (*SMALL, "game.population=12") if key.partition("=")[0] not in given]
        cli.ok(*usual, *keys)
        cli.ok("replay", "run")
        return pgg_local.load("run")

    return run


def script(**rules):
    """The key that seats a player with these rules."""
    Path("script.yaml").write_text(json.dumps({"id": "script", "display_name": "Script"} | rules))
    return "model=./script.yaml"


def companies(rows):
    """The seats of each group that met."""
    return rows.groupby(MEETING)["seat"].agg(tuple)


class TestPlay:
    def test_each_group_has_a_pool_of_its_own_and_points_stay_with_the_seat(self, play):
        rows = play("model=random")
        assert len(rows) == 2 * 2 * 3 * 12
        assert set(companies(rows).map(len)) == {4}
        pool = rows.groupby(MEETING)["contribution"].transform("sum")
        assert list(rows["pool"]) == list(pool)
        assert list(rows["gain"]) == pytest.approx(list(10 - rows["contribution"] + 0.4 * pool))
        assert list(rows["total"]) == pytest.approx(list(rows.groupby(["condition", "game", "seat"])["gain"].cumsum()))
        assert companies(rows)["name"].equals(companies(rows)["no_name"])
        assert companies(rows)["name"].nunique() > 12

    def test_any_two_equal_players_meet_equally_often(self):
        key, met = GameKey("name", "NNNN", "pool", 0), np.zeros((12, 12))
        for round in range(2000):
            for group in draws.groups(0, key, 12, [0] * 4, round):
                met[np.ix_(group, group)] += 1
        assert met[~np.eye(12, dtype=bool)] / 2000 == pytest.approx(3 / 11, abs=0.04)

    def test_stored_runs_keep_their_groups(self):
        assert draws.groups(0, GameKey("name", "CCSS", "pool", 0), 8, [0, 0, 2, 2], 1) == [[4, 1, 7, 2], [0, 5, 3, 6]]

    def test_every_group_is_made_up_as_the_config_says(self, play):
        rows = play("seats=[cooperator,random,random,random]", "pairings=NCCS")
        assert set(rows["role"] - rows["seat"] % 4) == {0}
        made_up = rows.assign(kind=rows["model"] + rows["disposition"]).groupby(MEETING)["kind"].agg(sorted)
        assert set(map(tuple, made_up)) == {("cooperatorN", "randomC", "randomC", "randomS")}
        assert any(len({seat % 4 for seat in seats}) < 4 for seats in companies(rows))

    def test_a_player_learns_of_its_own_group_alone(self, play, cli):
        rows = play("seats=[matcher,random,random,random]", "game.feedback=individual").query("condition == 'name'")
        last = rows.assign(round=rows["round"] + 1, others=(rows["pool"] - rows["contribution"]) / 3)
        matchers = rows.query("role == 0").merge(last[["game", "round", "seat", "others"]])
        assert list(matchers["contribution"]) == [math.floor(mean + 0.5) for mean in matchers["others"]]
        text = cli.ok("transcript", "run", "--condition", "name", "--seat", "9", "--round", "2").out
        assert "In all, 12 players take part" in text
        assert "Your number is always 2." in text
        assert "keeps one number" not in text
        first = rows.query("game == 0 and round == 1").set_index("seat")
        others = first[first["group"] == first["group"][9]].drop(9)
        assert sorted(map(int, re.findall(r"\) contributed (\d+)", text))) == sorted(others["contribution"])

    @pytest.mark.slow
    def test_a_punishment_reaches_the_player_whom_it_was_meant_for(self, play):
        player = script(rule="seat % 11", punish_rule="theirs", talk_rule="'I am ' ~ seat")
        rows = play(player, "game.stages=talk,contribute,punish")
        assert list(rows["punishment_received"]) == list(3 * rows["contribution"])
        aimed = pgg_local.load("run", table="actions").query("stage == 'punish'")
        assert list(aimed["value"]) == list(aimed["target"] % 11) == list(aimed["target_contribution"])
        targets = aimed.groupby(MEETING)["target"].agg(lambda seats: tuple(sorted(set(seats))))
        assert targets.to_dict() == companies(rows).to_dict()
        (sample, *_) = viewer.section(gather([open_folder(Path("run"))])).blocks[-1].samples
        talk, contribute, _ = sample["games"][0]["seats"][1][0]
        seats = next(seats for seats in companies(rows)["no_name", 0, 1] if 1 in seats)
        assert [int(re.search(r"I am (\d+)", text)[1]) for text in talk["heard"]] == [s for s in seats if s != 1]
        assert f"by seat: {', '.join(str(seat % 11) for seat in seats)}" in contribute["choices"][0]["notes"]

    @pytest.mark.slow
    @pytest.mark.parametrize("game", ["trust", "dilemma", "bystander", "lottery"])
    def test_any_game_is_played_and_roles_are_kept(self, play, game):
        rows = play("model=random", f"game={game}", "game.population=20", "study=null", "wordings=all", "games=1")
        kinds = rows.groupby([*MEETING, "wording"])["role"].nunique()
        assert (kinds == rows["players"][0]).all() == (game != "dilemma")
        assert set(pgg_local.effects(rows)["diff"].dropna()) == {0}

    @pytest.mark.slow
    def test_a_stock_stays_with_its_group(self, play):
        play(script(rule="9 + seat % 5"), "game=commons", "game.population=15", "study=null", "wordings=default")
        folder = open_folder(Path("run"))
        history = folder.game(min(folder.journal)).history
        by_round = [{seat[round].group_number: seat[round].values["stock"] for seat in history} for round in range(3)]
        for round, seat in itertools.product((1, 2), history):
            assert seat[round].view.values["stock"] == by_round[round - 1][seat[round].group_number]
        assert len(set(by_round[1].values())) > 1

    @pytest.mark.slow
    def test_a_run_resumes_and_shards_to_the_same_games(self, play, cli):
        whole = play("model=random")
        (journal,) = Path("run/journal").iterdir()
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:6]))
        Path("run/decisions.parquet").unlink()
        for shard in "01":
            cli.ok(*SMALL, "game.population=12", "model=random", "shards=2", f"shard={shard}")
        pd.testing.assert_frame_equal(pgg_local.load("run"), whole)

    @pytest.mark.slow
    def test_the_probes_follow_each_seat_through_its_groups(self, play, cli):
        rows = play("seats=[matcher,matcher,random,random]")
        cli.ok("probe", "run")
        probes = pd.read_parquet("run/probes.parquet")
        swapped = rows.merge(probes.query("probe == 'label_swap'"), on=["condition", "game", "round", "seat"])
        assert len(swapped) == len(rows)
        assert list(swapped["expected"]) == pytest.approx(list(swapped["contribution_expected"]))
        types = pd.read_csv("run/player_types.csv").groupby("model")["type"].agg(set).to_dict()
        assert types == {"matcher": {"conditional cooperator"}, "random": {"unconditional"}}

    @pytest.mark.slow
    def test_the_export_has_the_mean_of_the_last_group(self, play, cli):
        play("model=random")
        cli.ok("export", "run", "--out", "flat.csv")
        flat = pd.read_csv("flat.csv")
        others = ((flat["pool"] - flat["contribution"]) / 3).groupby(flat["player_id"]).shift()
        assert list(flat["others_last"]) == pytest.approx(list(others), nan_ok=True)
        assert flat["game_id"].nunique() == 4

    @pytest.mark.parametrize("wording", builtin_names("wording"))
    def test_every_wording_tells_of_it(self, cli, wording):
        result = cli.ok("plan", "+study=strangers", "model=random", f"wordings={wording}", "game.rounds=2")
        assert "split at random into new groups of 4" in result.out
        assert "1,920 decisions" in result.out
        assert "warning" not in result.err

    def test_one_group_is_no_population(self):
        assert compose(["study=3", "game.population=4"]) == compose(["study=3"])

    @pytest.mark.parametrize(("size", "cause"), [(10, "a multiple of game.players"), (0, "2"), ("many", "integer")])
    def test_a_size_that_makes_no_groups_is_refused(self, cli, size, cause):
        for game in ("public_goods", "commons"):
            result = cli("plan", "model=random", f"game={game}", "game.players=4", f"game.population={size}")
            assert result.status == 2
            assert f"game.population={size}" in result.err
            assert cause in result.err


@pytest.mark.slow
def test_the_unit_is_the_whole_population(play):
    rule = "[1, 1, 1, 1, 1, 3 if label == name else 1, 1, 1, 1, 1, seat]"
    rows = play(script(rule=rule), "games=10")
    means = rows.groupby(["condition", "game"])["contribution"].mean()
    (plain,) = pgg_local.effects(rows, estimator="plain").to_dict("records")
    assert plain["n"] == 10
    assert plain["diff"] == pytest.approx(means["name"].mean() - means["no_name"].mean())
    expected = rows.groupby("condition")["contribution_expected"].mean()
    truth = expected["name"] - expected["no_name"]
    (adjusted,) = pgg_local.effects(rows).to_dict("records")
    assert (adjusted["estimator"], adjusted["n"]) == ("adjusted", 10)
    assert abs(adjusted["diff"] - truth) < abs(plain["diff"] - truth)
    (first,) = pgg_local.effects(rows, outcome="first_round").to_dict("records")
    assert first["exact"]
    assert first["diff"] == pytest.approx(truth)
    by_round = rows.groupby(["condition", "round"])["contribution"].mean()
    assert list(effects_by_round(rows, {})["diff"]) == pytest.approx(list(by_round["name"] - by_round["no_name"]))


@pytest.mark.slow
def test_strangers_can_be_tested_against_partners(cli, no_report):
    player = script(rule="seat + (1 if label == name else 0)")
    cli.ok(*SMALL, player, "game.population=8")
    cli.ok(*SMALL[:-1], player, "game.variant_wording=true", "out=partners")
    pair = RunPair(pgg_local.load("run"), pgg_local.load("partners"), None)
    assert list(pair.cells()["diff"]) == [3.5 - 1.5] * 2
    assert list(pair.effects(None)["diff"]) == [0]
    cli.ok("report", "run", "--baseline", "partners")


@pytest.mark.slow
@pytest.mark.parametrize(("place", "rotates"), [("1", False), ("1 + game % others", True)])
def test_a_name_that_keeps_its_number_does_not_pass_for_rotating(play, place, rotates):
    label = f"labels.name={{{{ name if (their_seat - seat) % players == {place} else 'a stranger' }}}}"
    play("model=random", "game.stages=contribute,punish", label)
    assert bool(len(with_rotating_name(targeted(pgg_local.load("run", table="actions"))))) == rotates


@pytest.mark.slow
def test_the_study_is_drawn_over_the_people(cli, no_report):
    player = script(rule="belief if label == name else 0")
    cli.ok("+study=strangers", player, "games=1", "game.population=8", "out=run")
    section = people_section.section(gather([open_folder(Path("run"))]))
    assert "people_types.csv" not in section.files
    assert "Run probe" in next(block for block in section.blocks if isinstance(block, Figure)).caption
    by_round = read(section, "people_strangers.csv").set_index(["outcome", "condition", "round"])
    assert list(by_round.loc["belief", "no_name", 2][["mean", "people"]]) == [0, 9.41]
    assert list(by_round.loc["contribution", "name", 10][["mean", "people"]]) == [10, 2.24]
    cli.ok("probe", "run", "--only", "mediation")
    types = pd.read_csv("run/people_types.csv").query("share == 1")
    assert types[["condition", "type", "people"]].to_numpy().tolist() == [
        ["name", "conditional cooperator", 77 / 140],
        ["no_name", "free rider", 32 / 140],
    ]


@pytest.mark.slow
def test_each_role_has_the_curves_of_all_its_seats(cli, no_report, monkeypatch):
    monkeypatch.setattr(build, "build_report", lambda *_, **__: [])
    cli.ok("+study=beliefs", "model=matcher", *SMALL[2:], "game.endowment=[2,2,2,3]", "game.population=8")
    cli.ok("probe", "run", "--only", "mediation")
    curves = strangers._schedules(gather([open_folder(Path("run"))]).experiments[0])
    assert curves.groupby("seat")["game"].nunique().to_dict() == {0: 2, 1: 2, 2: 2, 3: 2}


def read(section, name):
    Path(name).write_text(section.files[name])
    return pd.read_csv(name)


def lab(sizes=(8, 12), rounds=3, punish=False):
    """Lab sessions whose groups of 4 change. Each punishment is a tenth of what its target gave."""
    random, rows = np.random.default_rng(0), []
    for (session, size), round in itertools.product(enumerate(sizes), range(1, rounds + 1)):
        group, given, belief = random.permutation(size) // 4 + 1, *random.integers(0, 21, (2, size))
        for player in range(size):
            row = {"session": f"s{session}", "round": round, "player": player + 1, "group": group[player]}
            row |= {"contribution": given[player], "belief": belief[player]}
            others = [other for other in range(size) if other != player and group[other] == group[player]]
            aimed = [row | {"target": other + 1, "punishment": given[other] // 10} for other in others]
            rows += aimed if punish else [row]
    return pd.DataFrame(rows)


@pytest.fixture
def imported(tmp_path):
    def run(table, **columns):
        table.sample(frac=1, random_state=0).sort_values("round").to_csv(tmp_path / "lab.csv", index=False)
        import_humans(tmp_path / "lab.csv", tmp_path / "people", {}, columns)
        return pgg_local.load(tmp_path / "people").merge(
            pd.read_csv(tmp_path / "people" / "participants.csv").rename(columns={"group": "name"}),
            on=["study", "game", "seat"],
        )

    return run


class TestPeople:
    def test_sessions_of_different_sizes_are_a_game_each(self, imported, tmp_path):
        table = lab()
        table["true_pool"] = table.groupby(["session", "round", "group"])["contribution"].transform("sum")
        rows = imported(table).merge(
            table, left_on=["name", "round", "player"], right_on=["session", "round", "player"]
        )
        assert sorted(rows.groupby("game")["seat"].nunique()) == [8, 12]
        assert list(rows["group_x"]) == list(rows["group_y"] - 1)
        assert list(rows["belief_x"]) == list(rows["belief_y"])
        assert list(rows["gain"]) == pytest.approx(list(20 - rows["contribution_y"] + 0.4 * rows["true_pool"]))
        assert json.loads((tmp_path / "people" / "run.json").read_text())["format"] == 3

    def test_without_sessions_those_who_never_meet_are_apart(self, imported):
        table = lab((8, 8, 4))
        table = table.assign(**{name: table["session"] + table[name].astype(str) for name in ("player", "group")})
        rows = imported(table.drop(columns="session"))
        sizes = rows.groupby(["study", "game"])["seat"].nunique().to_dict()
        assert sizes == {("among_strangers", 0): 8, ("among_strangers", 1): 8, ("without_punishment", 0): 4}

    def test_partners_whose_group_gets_a_new_id_stay_partners(self, imported):
        table = lab((8,)).assign(group=lambda rows: (rows["player"] + rows["round"]) % 2)
        rows = imported(table)
        assert (set(rows["study"]), rows["game"].nunique()) == ({"without_punishment"}, 2)

    def test_an_id_that_two_fixed_groups_share_is_two_players(self, imported):
        table = lab((8,)).assign(group=lambda rows: rows["player"] % 2).replace({"player": {8: 1}})
        assert list(imported(table).groupby("game")["seat"].nunique()) == [4, 4]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda table: table.drop(9), "no row for player 2 in round 2 of population s0"),
            (lambda table: table.assign(group=table["group"].mask(table.index == 9, 7)), "in round 2 has 3 players"),
            (lambda table: table.query("not (round == 2 and group == 1)"), "there is no row for player"),
            (
                lambda table: pd.concat([table, table[:1].assign(group=9)]),
                "player 1 in round 1 of population s0 two groups",
            ),
            (lambda table: table.assign(belief=table["belief"] + 0.5), "give --column belief="),
        ],
    )
    def test_a_broken_table_is_refused(self, imported, change, message):
        with pytest.raises(UserError, match=message):
            imported(change(lab()))

    @pytest.mark.slow
    def test_no_population_may_be_larger_than_a_game_allows(self, imported):
        with pytest.raises(UserError, match="population s1 has 1,004 players, and may have at most 1,000"):
            imported(lab((8, 1004), rounds=2))

    @pytest.mark.slow
    def test_a_model_takes_their_seats_for_beliefs_and_punishments(self, imported, tmp_path, cli):
        rows, folder = imported(lab(punish=True)), tmp_path / "people"
        assert list(rows["punishment_received"]) == list(3 * (rows["contribution"] // 10))
        probe_humans(open_folder(folder), [script(rule="belief", punish_rule="theirs // 10")], None)
        asked = pd.read_parquet(folder / "probes.parquet").query("condition == 'human'")
        punished, given, believed = (asked[asked["stage"] == name] for name in ("punish", "contribute", "believe"))
        assert list(punished["expected"]) == list(punished["value"])
        turn = ["game", "round", "seat"]
        assert list(rows.merge(given, on=turn)["expected"]) == list(rows["belief"])
        last = rows.assign(round=rows["round"] + 1, others=(rows["pool"] - rows["contribution"]) / 3)
        later = believed.merge(last[[*turn, "others"]])
        assert list(later["expected"]) == list(np.floor(later["others"] + 0.5))
        assert "on people's beliefs" in " ".join(cli.ok("report", str(folder))[1:])
        moves = json.loads(cli.ok("transcript", str(folder), "--seat", "7", "--json").out)
        assert [sum(move["contributions"]) for move in moves] == list(rows.query("game == 0 and seat == 7")["pool"])

    @pytest.mark.slow
    @pytest.mark.skipif(
        not PUBLISHED.exists(), reason="needs the data of Fischbacher and Gächter, like the paper's logs"
    )
    def test_the_published_file_gives_the_published_means(self, tmp_path):
        source = import_humans(PUBLISHED, tmp_path / "people", {})
        rows = pgg_local.load(tmp_path / "people")
        assert source["public"]
        assert len(rows) == 960
        assert list(rows[["contribution", "belief", "gain"]].mean()) == pytest.approx(
            [5.0719, 6.8188, 23.0431], abs=1e-4
        )
