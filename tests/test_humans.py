"""Games that people played: their import, and a model in their seats."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgg_local
from pgg_local.analysis import humans
from pgg_local.config.compose import compose
from pgg_local.errors import UserError
from pgg_local.reporting import humans as people_section
from pgg_local.reporting.blocks import Figure, Finding
from pgg_local.reporting.gather import gather
from pgg_local.store.folder import open_folder
from pgg_local.workflows import report
from pgg_local.workflows.humans.importer import import_humans
from pgg_local.workflows.humans.seats import probe_humans

SHARED = Path(__file__).parent.parent.parent / "shared" / "humans"
# Ann gives all and Bob nothing. She puts 10 points on him, and he 1 on her.
SMALL = """\
group,round,player,contribution,target,punishment,city
g,1,Ann,20,Bob,10,Zürich
g,1,Bob,0,Ann,1,Zürich
g,2,Ann,10,Bob,0,Zürich
g,2,Bob,10,Ann,0,Zürich
"""
DRYAD = "groupid,subjectid,p,city,period,senderscontribution,otherscontribution,punishment,recpun"


@pytest.fixture
def imported(tmp_path):
    def run(content, stated=None, out="people"):
        (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        import_humans(tmp_path / "table.csv", tmp_path / out, stated or {})
        return tmp_path / out

    return run


def planted(games=6, rounds=3, give=None):
    """Groups of four, who put a point on a target for every four that it gave less than they did."""
    random, lines = np.random.default_rng(0), ["group,round,player,contribution,target,punishment"]
    for game in range(games):
        for round in range(1, rounds + 1):
            given = [give(round, seat) for seat in range(4)] if give else random.integers(0, 21, 4)
            lines += [
                f"{game},{round},{seat},{given[seat]},{other},{max(given[seat] - given[other], 0) // 4}"
                for seat in range(4)
                for other in range(4)
                if other != seat
            ]
    return "\n".join(lines)


def dryad_rows():
    """One group in both experiments. Its ids sort in another order as text, and only 8 punishes, and only 10."""
    ids = [8, 9, 10, 11]
    return [
        f"1,{own},{p}-experiment,Bonn,{period},{own},{other},"
        + ("," if p == "N" else f"{2 * ((own, other) == (8, 10))},{2 * (own == 10)}")
        for p in "NP"
        for period in range(1, 11)
        for own in ids
        for other in ids
        if other != own
    ]


def dryad(rows):
    return "\r".join(['\ufeff"A title, with a comma",,', "More,,", ",,", DRYAD, *rows])


def section(folder):
    return people_section.section(gather([open_folder(folder)]))


def findings(found):
    return " ".join(block.text for block in found.blocks if isinstance(block, Finding))


def table(found, name):
    header, *rows = (line.split(",") for line in found.files[name].splitlines())
    frame = pd.DataFrame(rows, columns=header).replace("", np.nan)
    return frame.astype({name: float for name in frame if re.match("mean|diff|ci_|people|games", name)})


class TestImport:
    def test_gains_follow_the_rules(self, imported):
        rows = pgg_local.load(folder := imported(SMALL))
        # Ann: 16 - 10 - 3. Bob: 36 - 1 - 30.
        assert rows["gain"].tolist() == [3, 5, 26, 26]
        assert rows["total"].tolist() == [3, 5, 29, 31]
        assert rows[["punishment_sent", "punishment_received"]].to_numpy().tolist()[:2] == [[10, 1], [1, 10]]
        assert json.loads(rows["variations"][0])["punish"] == {"most": 10, "cost": 1, "impact": 3, "capped": True}
        assert set(rows["city"]) == {"Zürich"}
        assert not rows["failed"].any()
        aimed = pgg_local.load(folder, table="actions")[
            ["run", "seat", "target", "value", "contribution", "target_contribution"]
        ]
        assert aimed.to_numpy().tolist()[:2] == [["people", 0, 1, 10, 20, 0], ["people", 1, 0, 1, 0, 20]]
        assert pd.read_csv(folder / "participants.csv")["player"].tolist() == ["Ann", "Bob"]

    @pytest.mark.parametrize(("capped", "bob"), [(True, -2), (False, -12)])
    def test_the_rules_may_be_the_users_own(self, imported, capped, bob):
        stated = {"endowment": 25, "multiplier": 1.5, "punish.cost": 2.0, "punish.impact": 5.0, "punish.capped": capped}
        assert pgg_local.load(imported(SMALL, stated))["gain"].tolist()[:2] == [20 - 20 - 5, bob]

    @pytest.mark.slow
    def test_every_way_of_saving_gives_the_same_games(self, imported):
        folder = imported(SMALL)
        header, *rows = SMALL.splitlines()
        for content in [
            SMALL.replace("\n", "\r\n").encode("utf-8-sig") + b",,,,,,\r\n\r\n",
            SMALL.replace(",", "\t").encode("utf-16"),
            SMALL.replace(",", "\t").encode("utf-16-be"),
            "sep=;\n" + SMALL.replace(",", ";").replace(";20;", ";20,00;"),
            # Excel's plain CSV in a column that is not read.
            SMALL.replace("city", "city,note").encode().replace(b"rich", b"rich,caf\xe9"),
            "\r".join([header.title().replace(",", " , "), *reversed(rows)]),
        ]:
            assert imported(content) == folder  # A folder refuses any other games.
        with pytest.raises(UserError, match="already holds other games"):
            imported(SMALL.replace("Bob,10,Z", "Bob,9,Z"))

    @pytest.mark.parametrize(
        ("old", "new", "message"),
        [
            ("g,2,Bob,10,Ann,0,Zürich\n", "", "no row for player Bob in round 2 of group g"),
            ("g,2,", "g,3,", "no row for player Ann in round 2 of group g, and 1 more"),
            ("city\n", "city\ng,1,Bob,0,Ann,1,Zürich\n", "rows 2 and 4 are both for player Bob in round 1"),
            ("city\n", "city\ng,1,Bob,5,Ann,1,Zürich\n", "two contributions, 5 and 0"),
            ("Ann,20", "Ann,21", "row 2 has contribution '21', not a whole number from 0 to 20 (see --endowment)"),
            ("Ann,20", "Ann,2.5", "row 2 has contribution '2.5'"),
            ("Ann,20", "Ann,-1", "row 2 has contribution '-1'"),
            ("Ann,20", "Ann,", "row 2 has no contribution"),
            ("Bob,10,Z", "Bob,11,Z", "row 2 has punishment '11'"),
            ("20,Bob", "20,Ann", "row 2 has target Ann, which is no other player"),
            ("20,Bob", "20,", "row 2 has no target"),
            ("g,1,Ann", "g,-1,Ann", "row 2 has round '-1'"),
            ("g,1,Ann", "NA,1,Ann", "row 2 has group 'NA', which stands for a missing value"),
            ("1,Zürich", "1,Bonn", "rows 2 and 3 give group g two cities, Zürich and Bonn"),
            ("1,Zürich", "1,Zürich,7", "more cells than the header"),
            ("player", "who", "has no column called player"),
            ("city", "Round", "two columns called round"),
            ("target", "victim", "only one of the columns"),
            ("group", "PK\x03\x04", "is no .xlsx workbook"),
        ],
    )
    def test_a_fault_is_named_and_nothing_is_written(self, imported, tmp_path, old, new, message):
        with pytest.raises(UserError, match=re.escape(message)):
            imported(SMALL.replace(old, new))
        assert not (tmp_path / "people").exists()

    @pytest.mark.parametrize(
        ("dropped", "message"),
        [
            (r"0,1,0,\d+,3,", "player 0 in round 1 of group 0 has no row for target 3"),
            (r"2,3,", "no row for player 0 in round 3 of group 2"),
            (r"2,\d,3,", "group 2 in round 1 has 3 players"),
        ],
    )
    def test_a_group_is_whole(self, imported, dropped, message):
        with pytest.raises(UserError, match=message):
            imported("\n".join(line for line in planted().splitlines() if not re.match(dropped, line)))

    @pytest.mark.parametrize(("city", "encoding"), [("Zürich", "cp1252"), ("Łódź", "cp1250")])
    def test_a_name_in_a_legacy_encoding_is_never_guessed(self, imported, city, encoding):
        with pytest.raises(UserError, match=r"row 2 has city .*, whose letters need the sheet saved as CSV UTF-8"):
            imported(SMALL.replace("Zürich", city).encode(encoding))

    def test_an_id_that_looks_like_a_formula_stays_text(self, imported):
        folder = imported(SMALL.replace("Ann", "=1+1"))
        assert pd.read_csv(folder / "participants.csv")["player"].tolist() == ["'=1+1", "Bob"]

    def test_a_folder_of_other_files_is_left_alone(self, imported):
        with pytest.raises(UserError, match="is not a run folder"):
            imported(SMALL, out=".")

    @pytest.mark.slow
    def test_the_two_experiments_stay_apart(self, imported):
        rows = pgg_local.load(folder := imported(dryad(dryad_rows())))
        assert rows.groupby("study")["punishment_sent"].count().to_dict() == {
            "with_punishment": 40,
            "without_punishment": 0,
        }
        aimed = pgg_local.load(folder, table="actions").query("value > 0")
        assert set(zip(aimed["study"], aimed["seat"], aimed["target"], strict=True)) == {("with_punishment", 0, 2)}
        assert imported(dryad(dryad_rows()).replace(",", ";").replace("\r", "\r\n").encode("utf-16")) == folder
        with pytest.raises(UserError, match="Leave out --multiplier"):
            imported(dryad(dryad_rows()), {"multiplier": 2.0})

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda rows: rows[:-1], r"player 11 in round 10 of group 1 of the P-experiment .* \[8, 9\], where"),
            (lambda rows: [*rows, rows[0]], r"otherscontribution \[9, 10, 11, 9\]"),
            (lambda rows: rows[::-1], r"\[10, 9, 8\], where .* out of the downloaded order"),
            (lambda rows: [*rows[:-1], rows[-1][:-1] + "3"], "row 244 has recpun 3, but the others put 0"),
            (lambda rows: [rows[0][:-1] + "1,", *rows[1:]], "row 5 has punishment '1', but the N-experiment had"),
            (lambda rows: [rows[0].replace("8,9", "8,7"), *rows[1:]], r"otherscontribution \[7, 10, 11\]"),
        ],
    )
    def test_the_dryad_file_must_agree_with_itself(self, imported, change, message):
        with pytest.raises(UserError, match=message):
            imported(dryad(change(dryad_rows())))

    @pytest.mark.slow
    def test_the_published_figures(self, tmp_path):
        if not SHARED.exists():
            pytest.skip("the human games are not at ../shared/humans, beside the paper's logs")
        import_humans(SHARED / "herrmann.csv", tmp_path, {})
        found = section(tmp_path)
        whole = table(found, "people.csv").query("city == 'all'").set_index("study").drop(columns=["run", "city"])
        assert whole.astype(float).round(4).loc["with_punishment"].tolist() == [221, 13.3867, 21.8437, 0.5406, 0.3623]
        assert whole.astype(float).round(4).loc["without_punishment"].tolist()[:2] == [15, 6.7483]
        assert table(found, "people_punishment.csv")["mean"].round(2).tolist() == [2.34, 0.90, 0.16, 0.41, 0.56]
        for punishes, own in pd.read_csv(SHARED / "by_round.csv").groupby("punishment"):
            built_in = humans.published().contributions[humans.STUDIES[punishes == "yes"]]
            assert list(built_in.values()) == own.iloc[:, 2:].T.to_numpy().tolist()


# Ann gives 8 and Bob 2. With 10 points each and a multiplier of 1.6, they gain 10 and 16.
PAIR = "group,round,player,contribution,{}\n1,1,Ann,8,{}\n1,1,Bob,2,{}\n"
OTREE = """\
participant.id_in_session,participant.code,participant.payoff,player.id_in_group,player.payoff,player.contribution,\
group.id_in_subsession,subsession.round_number,session.code
1,zq,99.0,1,23.0,3.0,1,1,first
2,ab,99.0,2,22.0,4.0,1,1,first
1,cd,0.0,1,0.0,,1,1,unplayed
2,ef,0.0,2,0.0,,1,1,unplayed
"""
ZTREE = """\
240301_0930 1 subjects Period Subject Group Profit Quiz
240301_0930 1 subjects 1 1 1 0 3
240301_0930 2 globals Period NumPeriods Endowment EfficiencyFactor
240301_0930 2 globals 0 1 10 1.5
240301_0930 2 subjects Period Subject Group Profit Contribution
240301_0930 2 subjects 0 1 1 10 0
240301_0930 2 subjects 0 2 1 10 0
240301_0930 2 globals Period NumPeriods Endowment EfficiencyFactor
240301_0930 2 globals 1 1 10 1.5
240301_0930 2 subjects Period Subject Group Profit Contribution
240301_0930 2 subjects 1 1 1 9.5 8
240301_0930 2 subjects 1 2 1 15.5 2
240301_0930 2 session Subject FinalProfit
240301_0930 2 session 1 9.5
""".replace(" ", "\t")
BY_COLUMN = "group,round,player,contribution,punish_1,punish_2,punish_3\n1,1,1,20,,0,2\n1,1,2,20,0,,0\n1,1,3,0,0,0,\n"
SESSIONS = "session,group,round,player,contribution\nA,1,1,1,10\nA,1,1,2,10\nB,1,1,3,0\nB,1,1,4,0\n"


class TestLabFiles:
    @pytest.mark.parametrize(
        ("content", "stated", "gains"),
        [
            (SESSIONS, {"endowment": 10}, [16, 16, 10, 10]),
            (PAIR.format("endowment", 10, 10), {}, [10, 16]),
            (PAIR.format("Multiplier", 2, ""), {}, [22, 28]),
            (PAIR.format("MPCR", 0.75, 0.75), {}, [19.5, 25.5]),
            (PAIR.format("profit", 20, 26), {"multiplier": 1.55}, [19.75, 25.75]),
            (PAIR.format("profit", '"19,8"', '"25,8"'), {"multiplier": 1.55}, [19.75, 25.75]),
            ("Group,Period,Subject,Contribution\n1,0,1,8\n1,0,2,2\n1,1,1,0\n1,1,2,0", {}, [20, 26, 20, 20]),
            (SMALL.replace(",0,Z", ",,Z"), {}, [3, 5, 26, 26]),
            (SMALL.replace("Bob,0,Z", ",,Z"), {}, [3, 5, 26, 26]),
            (PAIR.format("profit", "19.79999923", "2.58E+01"), {"multiplier": 1.55}, [19.75, 25.75]),
            (SMALL.replace("Ann", "Zoë").replace("Zoë", "Zoe\u0308", 1), {}, [5, 3, 26, 26]),
            ("group,round,player,contribution,earnings\n1,1,a,0,20\n1,1,b,0,20\n1,2,a,0,40\n1,2,b,0,40", {}, [20] * 4),
            (BY_COLUMN, {"multiplier": 1.5}, [18, 20, 34]),
            (OTREE, {}, [22.6, 21.6]),
            ("\n".join(ZTREE.splitlines()[9:12]), {"endowment": 10, "multiplier": 1.5}, [9.5, 15.5]),
        ],
        ids=lambda value: value[:50] if isinstance(value, str) else "",
    )
    def test_the_gains_are_the_labs(self, imported, content, stated, gains):
        assert pgg_local.load(imported(content, stated))["gain"].tolist() == gains

    @pytest.mark.parametrize(
        ("content", "stated", "message"),
        [
            (PAIR.format("endowment", 30, 10), {}, "row 2 has endowment '30', and row 3 has endowment '10'"),
            (PAIR.format("endowment", 10, 10), {"endowment": 20}, "does not fit the endowment 20"),
            (PAIR.format("profit", 20, 27), {}, "row 3 has profit '27', where these rules give 26"),
            (PAIR.format("profit", 19.7, 26), {}, "row 2 has profit '19.7', where these rules give 20"),
            (PAIR.format("profit", "high", 26), {}, "row 2 has profit 'high', which is not a number"),
            (PAIR.format("punishment_received", 0, 2), {}, "punishment_received, which does not tell who"),
            (BY_COLUMN.replace("1,1,3,", "1,1,7,"), {}, "do not tell who punishes the player of row 4"),
            (BY_COLUMN.replace("20,,0", "20,1,0"), {}, "row 2 has punish_1 '1', which is aimed at no other player"),
            (SMALL + "h,1,Cy,0,Di,,Bonn\nh,1,Di,0,Cy,,Bonn", {}, "every punishment of group h is blank"),
            (SESSIONS + "A,2,2,1,0\nA,1,2,2,0", {}, "group A/1 in round 1 has 2 players (1, 2), where the"),
            ("participant.code,game.1.player.contribution\nab,3", {}, "download the per-app table"),
            (ZTREE, {}, "Save the game's rows of the table `subjects`"),
            (PAIR.replace("contribution", "give"), {}, "give --column contribution=NAME"),
        ],
        ids=lambda value: value[-30:] if isinstance(value, str) else "",
    )
    def test_a_game_that_would_be_misread_is_refused(self, imported, tmp_path, content, stated, message):
        with pytest.raises(UserError, match=re.escape(message)):
            imported(content, stated)
        assert not (tmp_path / "people").exists()

    @pytest.mark.slow
    def test_stata_and_excel_give_the_games_of_the_csv(self, imported, tmp_path):
        folder = imported(SMALL, {"multiplier": 1.7})
        frame = pd.read_csv(tmp_path / "table.csv").assign(multiplier=1.7)
        types = {"city": "category", "player": "category", "contribution": "float32", "multiplier": "float32"}
        frame.astype(types).to_stata(tmp_path / "lab.dta", version=118, value_labels={"punishment": {0: "none"}})
        with pd.ExcelWriter(tmp_path / "lab.xlsx") as workbook:
            pd.DataFrame({"About": ["Our pilot"]}).to_excel(workbook, sheet_name="Notes")
            frame.to_excel(workbook, sheet_name="Games", startrow=2)
        for name in ("lab.dta", "lab.xlsx"):
            assert import_humans(tmp_path / name, folder, {})["decisions"] == 4  # A folder refuses any other games.

    def test_one_of_several_sheets_is_chosen_by_name(self, tmp_path):
        with pd.ExcelWriter(tmp_path / "lab.xlsx") as workbook:
            for name, given in (("May", 1), ("June", 2)):
                rows = {"group": 1, "round": 1, "player": [1, 2], "contribution": given}
                pd.DataFrame(rows).to_excel(workbook, sheet_name=name)
        with pytest.raises(UserError, match="several sheets: May, June"):
            import_humans(tmp_path / "lab.xlsx", tmp_path / "run", {})
        import_humans(tmp_path / "lab.xlsx", tmp_path / "run", {}, worksheet="June")
        assert pgg_local.load(tmp_path / "run")["contribution"].tolist() == [2, 2]

    def test_columns_are_mapped_and_the_rules_are_printed(self, cli, monkeypatch):
        monkeypatch.setattr(report, "refresh_report", lambda folder: None)
        Path("lab.csv").write_text("group,Runde,player,contribution,Budget,profit\n1,1,a,8,10,0.5\n1,1,b,2,10,0.8")
        columns = ["--column", "round=Runde", "--column", "endowment=Budget", "--column", "payoff="]
        result = cli("import-humans", "lab.csv", "--out", "lab", "--feedback", "pool", *columns)
        assert "endowment 10 (column budget), multiplier 1.6 (assumed), feedback pool (given)" in result.out
        assert pgg_local.load("lab")["gain"].tolist() == [10, 16]


class TestBesidePeople:
    @pytest.mark.parametrize(
        ("keys", "study"),
        [
            ([], "with_punishment"),
            (["game.punish.capped=false"], "with_punishment"),
            (["game.stages=[contribute]"], "without_punishment"),
            (["game.punish.impact=2"], None),
            (["game.stages=[talk,contribute,punish]"], None),
            (["game.stages=[contribute,reward]"], None),
            (["game.tell_rounds=false"], None),
            (["game.rounds=9"], None),
        ],
    )
    def test_only_the_same_rules_match(self, keys, study):
        game = compose(["study=punishment", *keys]).game
        assert humans.matching_study(game.model_dump(), json.loads(json.dumps(game.variations))) == study

    @pytest.mark.slow
    def test_a_run_is_drawn_beside_them(self, cli, no_report):
        Path("stern.yaml").write_text(
            "id: stern\nrule: '[0, 5, 20, 20][seat]'\npunish_rule: '3 if theirs < own else 1'"
        )
        assert cli("study=punishment", "model=stern.yaml", "games=1", "conditions=[no_name]", "out=run").status == 0
        found = section(Path("run"))
        assert [block.name for block in found.blocks if isinstance(block, Figure)] == ["people", "people punishment"]
        points = table(found, "people_punishment.csv")
        assert points["mean"].tolist() == [3, 3, 1, 1, 1]
        assert points["people"].tolist() == [2.33, 0.93, 0.20, 0.45, 0.67]

    def test_intervals_are_over_games(self):
        rows = pd.DataFrame({"game": np.repeat(range(5), 100), "value": np.repeat([0.0, 1, 2, 3, 4], 100), "all": 0})
        (row,) = humans.clustered_means(rows, "value", ["all"]).itertuples()
        assert (row.mean, row.half) == pytest.approx((2, 2.776 * math.sqrt(2.5 / 5)), abs=1e-3)


class TestScores:
    def test_by_hand(self):
        found = humans.scores(np.array([[0.5, 0.25, 0.25], [1, 0, 0]]), np.array([1, 2]))
        assert found[humans.RANKED].tolist() == [0.5**2 + 0.25**2, 2]
        assert found[humans.LOG_LOSS].tolist() == [math.log(4), math.inf]

    def test_cities_that_differ_widen_the_interval(self):
        games = pd.DataFrame({"game": range(60), "city": np.repeat(list("abcdef"), 10)})
        values = pd.Series(np.repeat(np.arange(6.0), 10))
        by_city, by_game = humans.over_games(values, games), humans.over_games(values, games[["game"]])
        assert by_city == humans.over_games(values[::10], games[::10]) | {"games": 60, "decisions": 60}
        assert by_city["ci_high"] - 2.5 > 4 * (by_game["ci_high"] - 2.5)

    def test_the_baselines_learn_from_other_games_alone(self):
        random, values = np.random.default_rng(0), np.zeros((200, 20), int)
        for round in range(20):
            stays = (random.random(200) < 0.6) & (round > 0)
            values[:, round] = np.where(stays, values[:, round - 1], random.choice(3, 200, p=[0.5, 0.3, 0.2]))
        games, rounds = np.indices(values.shape).reshape(2, -1)
        moves = pd.DataFrame({"game": games, "round": rounds + 1, "seat": 0, "target": np.nan, "value": values.flat})
        moves = moves.assign(own_share=moves.groupby("game")["value"].shift() / 2, their_share=0)
        found = humans.baselines(moves, 3)
        assert found["last_move"][0] == pytest.approx([0.5, 0.3, 0.2], abs=0.04)
        assert found["last_move"][1] == pytest.approx(
            0.4 * np.array([0.5, 0.3, 0.2]) + 0.6 * np.eye(3)[values[0, 0]], abs=0.03
        )
        assert found["table"][1] == pytest.approx(found["last_move"][1], abs=0.03)
        moves.loc[1:19, "value"] = (moves.loc[1:19, "value"] + 1) % 3
        for name, changed in humans.baselines(moves, 3).items():
            assert (changed[:2] == found[name][:2]).all()


class TestInTheirSeats:
    def probe(self, folder, games=None, **rules):
        (path := folder.parent / "planted.yaml").write_text(json.dumps({"id": "planted", **rules}))
        probe_humans(open_folder(folder), [f"model={path}"], games)
        return section(folder)

    @pytest.mark.slow
    def test_the_peoples_own_rule_predicts_them_exactly(self, imported):
        folder = imported(planted(give=lambda round, seat: 5 * seat + round))
        found = self.probe(folder, rule="5 * seat + round", punish_rule="[own - theirs, 0] | max // 4")
        scores = table(found, "predictions.csv")
        assert (scores.query("forecast == 'model'")["mean"] == 0).all()
        assert (scores.query("forecast != 'model'")["diff_high"] < 0).all()
        assert findings(found).count("better than") == 6
        assert (table(found, "predictions_own_name.csv")["mean"] == 0).all()
        assert "is not shown to punish a target that bears its own name more or less" in findings(found)

    @pytest.mark.slow
    def test_a_lenient_player_is_found_and_sees_the_real_history(self, imported):
        folder = imported(planted())
        found = self.probe(
            folder, 5, rule="history[-1].contribution if history else 0", punish_rule="5 - 2 * (label == name)"
        )
        effects = table(found, "predictions_own_name.csv").set_index("targets")
        assert effects["mean"].to_dict() == {"own_name": -2, "others": 0, "difference": -2}
        assert "punishes a target that bears its own name less" in findings(found)
        assert "punishments worse than overall frequencies" in findings(found)
        rows = pd.read_parquet(folder / "probes.parquet").query("stage == 'contribute'")
        assert len(rows) == 5 * 3 * 4
        assert (rows["expected"] == rows.groupby(["game", "seat"])["value"].shift(fill_value=0)).all()

    def test_a_name_that_changes_all_punishment_is_no_leniency(self):
        moves = pd.DataFrame({"game": 0, "round": 1, "seat": 0, "target": [1, 2, 3]})
        named = moves.assign(condition="ingroup", expected=[1, 2, 3], target_has_own_name=[True, False, False])
        rows = pd.concat([named, moves.assign(condition="no_name", expected=[2, 3, 4], target_has_own_name=False)])
        assert humans.own_name(rows)["mean"].tolist() == [-1, -1, 0]

    @pytest.mark.slow
    @pytest.mark.figures
    def test_a_model_is_asked_once_and_told_the_truth(self, cli, imported, plant, small_model, monkeypatch):
        def behaviour(text):
            if text.endswith('"contribution": '):
                return np.eye(21)[7]
            (target,) = re.findall(r'"player_(\d)": $', text)
            return np.eye(11)[1 if f"Player {target} (Tiny)" in text else 4]

        monkeypatch.setattr(report, "refresh_report", lambda path: [])
        folder, started = imported(planted(2, 2, lambda round, seat: 5 * seat + round)), plant(behaviour=behaviour)
        assert "name the model" in cli("probe", folder).err
        assert "has no effect" in cli("probe", folder, *small_model, "game.rounds=3").err
        assert cli("probe", folder, *small_model, "--games", 1).status == 0
        texts = [text for batch in started[0].batches for text in batch]
        last = [text for text in texts if "you are Player 4" in text and "a human" in text and "Round 2" in text]
        assert all("Player 2 (a human) contributed 6" in text and '{"contribution": 16}' in text for text in last)
        # The last target follows what the person gave the others, and not what the model would have.
        earlier = re.findall(r'"player_(\d)": (\d)', max(last, key=len).rpartition("assistant")[2])
        assert len(earlier) == 2
        assert dict(earlier).items() <= {"1": "3", "2": "2", "3": "1"}.items()
        for games in (2, 1):
            assert cli("probe", folder, *small_model, "--games", games).status == 0
        assert len(started) == 2
        assert not {text for batch in started[1].batches for text in batch} & set(texts)
        effects = table(section(folder), "predictions_own_name.csv")
        assert effects["mean"].tolist() == pytest.approx([-3, 0, -3])
        assert set(effects["games"]) == {2}

    @pytest.mark.slow
    def test_a_model_that_thinks_does_so_once_a_turn(self, imported, plant, tmp_path):
        from tests.fakes import CHATML, write_model

        template = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"
        plant(behaviour=lambda text: np.eye(11)[3 * ("Hmm." in text)], writer=lambda text, seed: "Hmm.</think>")
        folder = imported(planted(1, 1))
        keys = [f"model={write_model(tmp_path / 'm', template)}", "model.display_name=M", "model.thinking=true"]
        probe_humans(open_folder(folder), keys, 1)
        rows = pd.read_parquet(folder / "probes.parquet")
        assert rows["expected"].tolist() == pytest.approx([3] * len(rows))
        assert rows["thinking"].dropna().tolist() == ["Hmm."] * (4 + 3 * 4)

    @pytest.mark.slow
    def test_the_page_speaks_of_people_alone(self, cli):
        Path("lab.csv").write_text("group,round,player,contribution\n1,1,a,0\n1,1,b,0\n2,1,a,3\n2,1,b,4\n")
        assert cli("import-humans", "lab.csv", "--out", "lab", "--endowment", 5).status == 0
        Path("lab/probes").mkdir()
        Path("lab/probes/torn.parquet").write_text("PAR1")
        assert cli("probe", "lab", "model=matcher").status == 0
        page = Path("lab/report.html").read_text(encoding="utf-8")
        assert "The human games in lab.csv" in page
        assert "matcher in people" in page
        assert "torn.parquet cannot" in page
        assert not re.search("Teplica|failed repl|outage|Herrmann", page)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('1,1,A,8,\n1,1,B,2,"5 inch\n2,1,A,8,\n2,1,B,2,\n', "quote"),
        ('1,1,A,8,\n1,1,B,2,"5 inch\n2,1,A,8,\n2,1,B,2,6 inch"\n', "quote"),
        ("NA,1,A,8,\nNA,1,B,2,\n", "missing value"),
    ],
)
def test_no_row_is_lost_to_a_stray_quote_or_a_missing_id(cli, rows, message):
    Path("lab.csv").write_text(f"group,round,player,contribution,note\n{rows}")
    result = cli("import-humans", "lab.csv", "--out", "run")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("treatment", "AABB", "--column session=treatment"),
        ("session", ["A", "", "B", ""], "row 3 has no session"),
        ("pun_2", "3000", "does not tell who punished whom"),
    ],
)
def test_a_column_that_would_change_the_games_is_not_passed_over(cli, column, cells, message):
    rows = [f"1,1,{player},5,{cell}\n" for player, cell in enumerate(cells, 1)]
    Path("lab.csv").write_text(f"group,round,player,contribution,{column}\n{''.join(rows)}")
    result = cli("import-humans", "lab.csv", "--out", "run")
    assert result.status == 2
    assert message in result.err
