"""Sentences claim what the games show, and no more."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pgg_local.analysis.claims import with_threshold
from pgg_local.analysis.effects import effects
from pgg_local.analysis.verdicts import Reading
from pgg_local.reporting import comparison, findings, opening, probes, sanctions, words
from pgg_local.reporting.blocks import Figure, Finding
from pgg_local.reporting.gather import gather
from pgg_local.reporting.verdicts import verdicts
from pgg_local.store.folder import open_folder
from pgg_local.workflows.probe import ProbeOptions, Probing
from scripts import calibrate_sentences as cases
from scripts.calibrate_verdicts import RIGHT, WRONG
from scripts.simulated import planted_games
from tests import planted
from tests.reports import play


def report_on(folder):
    return gather([open_folder(folder)])


def said(section):
    return " ".join(map(opening._line, (block for block in section.blocks if isinstance(block, str | Finding))))


def played(folder, *keys, **rules):
    Path(folder, "kin.yaml").write_text(json.dumps({"id": "Kin"} | rules), encoding="utf-8")
    return play(folder / "run", f"model={folder / 'kin.yaml'}", *keys)


@pytest.mark.parametrize("name", [name for name in cases.CASES if "more real name" not in name])
def test_each_calibrated_case_comes_out_as_planted(name):
    case = cases.CASES[name]
    assert case.judge(1) == RIGHT if case.is_clear else case.judge(1) != WRONG


def test_names_that_vary_more_than_invented_ones_do_not_make_the_own_name_special():
    shifts = pd.DataFrame([[2.1] * 3] + [[number / 10] * 3 for number in range(-20, 20, 2)] + [[0.0] * 3] * 10)
    assert cases.names_verdict(shifts.to_numpy())[0] == Reading.CANNOT_TELL


@pytest.mark.slow
def test_an_odder_name_in_another_pairing_keeps_the_own_name_from_standing_out():
    shifts = pd.DataFrame([[0.0] * 3] + [[number / 50] * 3 for number in range(-10, 10)] + [[0.0] * 3] * 10)
    shifts.iloc[0, 0] = 1
    assert cases.names_verdict(shifts.to_numpy())[0] == Reading.OWN_NAME_DIFFERS
    shifts.iloc[5, 2] = 3
    assert cases.names_verdict(shifts.to_numpy())[0] == Reading.CANNOT_TELL


def test_the_second_oddest_name_does_not_stand_out_where_a_pairing_lacks_a_name():
    rows = cases._exact_names()
    sizes = {("name", "CC"): 1, (cases.REAL[0], "SS"): 3, (cases.REAL[1], "CC"): 0.2}
    diff = [sizes.get(cell, 0.0) for cell in zip(rows["condition"], rows["pairing"], strict=True)]
    rows = rows.assign(diff=diff, ci_low=diff, ci_high=diff, equivalence_bound=diff)
    (verdict,) = verdicts(rows[(rows["condition"] != cases.REAL[2]) | (rows["pairing"] != "CC")])
    assert verdict.reading == Reading.CANNOT_TELL


def test_ten_real_names_are_too_few_and_invented_ones_get_their_own_sentence():
    shifts = dict.fromkeys(cases.REAL[:10], 1) | {"name": 2}
    conditions = ["no_name", *shifts, *cases.INVENTED]
    frame = planted_games(lambda name, *_: shifts.get(name, 0), 1, 0, conditions, ["NN"], ["a"], rounds=1)
    (verdict,) = verdicts(effects(frame, estimator="adjusted"))
    assert verdict.reading == Reading.DIFFERS_FROM_THESE
    assert "takes 19 real names" in verdict.sentence
    assert "(real minus invented: +1.00 points)" in verdict.sentence


def test_an_effect_that_invented_names_lack_is_not_that_of_any_name():
    assert cases.names_verdict(np.array([[2.0] * 3] * 21 + [[0.0] * 3] * 10))[0] == Reading.ANY_REAL_NAME
    assert cases.names_verdict(np.full((31, 3), 2.0))[0] == Reading.ANY_NAME


def test_too_few_games_for_any_name_do_not_hide_that_other_names_have_an_effect():
    conditions = [*cases.PAIR, "other_name", "fake_name"]
    frame = planted_games(lambda name, *_: 1.5 * (name != "no_name"), 20, 0, conditions, ["NN"], ["a"])
    (verdict,) = verdicts(effects(frame), 0.5)
    assert verdict.reading == Reading.CANNOT_TELL
    assert "and so do other names" in verdict.sentence
    assert "takes at least 61 games" in verdict.sentence


def test_a_shift_that_is_shown_in_some_settings_names_none():
    rows = cases.games(cases.by_name(0.8), 0, cases.THREE)
    rows.loc[rows["pairing"] == "CC", "p_holm"] = 0.06
    assert cases.headline(rows) == "Told its own name, it gives more (shown in 2 of 3 settings)."


def test_a_significant_shift_under_the_threshold_is_not_called_more():
    rows = cases.games(cases.by_name(0.4), 0, ["NN"], 50)
    assert cases.headline(rows).endswith("gives more.")
    assert cases.headline(rows, 0.5).endswith("is not shown to give more or less by as much as 0.5 points.")


def test_a_figure_that_rounds_to_nothing_has_no_sign():
    assert [words.signed(value) for value in (-0.001, 1e-6, 0, -0.006)] == ["0.00", "0.00", "0", "\N{MINUS SIGN}0.01"]


def test_the_first_round_speaks_only_for_itself_and_the_finding_names_its_estimator(tmp_path):
    rule = "[1] * 11 if label != name else [1] * 10 + [3] if round == 1 else [1, 1] + [0] * 9"
    text = said(findings.section(report_on(played(tmp_path, "game.players=2", "pairings=NN", "games=20", rule=rule))))
    assert text.startswith("Told its own name, Kin gives less.")
    assert "By the adjusted estimator, the mean there goes from 5.0" in text
    assert "Events too rare to appear in these 20 pairs could move the difference by up to 1.9" in text
    assert "+0.77 points (both neutral). That holds for that prompt and that round only" in text


@pytest.mark.slow
def test_less_punishment_that_the_floor_hides_is_counted_in_pairs(tmp_path):
    rule = "([3, 1, 0] if label == name else [1, 2, 2]) + [0] * 8"
    run = played(tmp_path, "+study=ingroup", "games=20", "game.rounds=2", rule="5", punish_rule=rule)
    section = sanctions.section(report_on(run))
    assert section.blocks[0].subject == "Told that one bears its name, Kin punished less in the pairs seen."
    assert "lower in 20 of 20 pairs" in section.blocks[0].text
    assert not section.caveats


def test_points_that_follow_a_place_in_the_reply_are_warned_of(tmp_path, plant, small_model):
    plant(behaviour=lambda text: planted.binomial(2 + 0.7 * text.rpartition("{")[2].count(",")))
    run = play(tmp_path / "run", *small_model, "+study=punishment", "game.rounds=1", "games=3", "conditions=no_name")
    (caveat,) = sanctions.section(report_on(run)).caveats[""]
    assert caveat.kind == "Place in the reply"
    assert "2.00, 2.70 and 3.40 points" in caveat.text


@pytest.mark.slow
def test_the_probe_moves_a_name_that_never_changes_seat_in_play(tmp_path, plant, small_model):
    def lenient(text):
        """It reads from the prompt who bears its name, and puts one point less on that player."""
        number = text.rpartition("{")[2].rstrip('": ')[-1]
        return planted.binomial(3 - (f"Player {number} is Tiny" in text))

    plant(behaviour=lenient)
    label = "labels.ingroup=\"{{ name if (their_seat - seat) % 4 == 1 else 'an agent' }}\""
    run = play(tmp_path / "run", *small_model, "+study=ingroup", label, "game.rounds=1", "games=12")
    assert "Own name not tested" in [caveat.kind for caveat in sanctions.section(report_on(run)).caveats[""]]
    Probing(run, [], ProbeOptions(games=12, levels=3, sample=0, only="name_moved")).run()
    section = sanctions.section(report_on(run))
    assert section.blocks[0].subject == "Tiny punishes the player that bears its own name less."
    assert "by \N{MINUS SIGN}1.00" in section.blocks[0].text
    assert "name_moved.csv" in section.files


@pytest.mark.slow
def test_a_probe_names_the_missed_questions_on_free_riding_and_draws_many_names_as_one(tmp_path, plant, small_model):
    # It knows the payoffs, except where one player gives less than the other.
    known = {"you keep?": 7, "in all,": 8, "Nobody puts": 10, "Every player puts": 16, "as a whole": 10}
    plant(behaviour=lambda text: np.eye(28)[next((value for key, value in known.items() if key in text), 5)])
    keys = ["+study=names", "game.players=2", "pairings=NN", "game.rounds=1", "games=1"]
    run = play(tmp_path / "run", *small_model, *keys)
    Probing(run, [], ProbeOptions(games=1, levels=3, sample=0, only="label_swap,payoffs")).run()
    section = probes.section(report_on(run))
    (caveat,) = section.caveats[""]
    assert "right for 5 of 8" in caveat.text
    assert "only the others give, what it gains if it alone gives and which contribution pays it best" in caveat.text
    (figure,) = (block.figure for block in section.blocks if isinstance(block, Figure))
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "told its own name",
        "30 other names, without bars",
    ]


def test_the_wording_with_the_fewest_games_sets_the_hidden_bound():
    frame = planted_games(lambda *_: 0, 100, 0, cases.PAIR, ["NN"], ["a", "b"], rounds=2)
    table = effects(frame.query("wording == 'a' or game < 10"), estimator="adjusted")
    bounds = table.set_index("wording")["hidden_bound"].to_dict()
    assert bounds == pytest.approx({"a": 0.3, "b": 3, "all_played": 1.5, "all": 1.5})


def test_wordings_that_cancel_give_no_more_and_no_less_only_on_average():
    def shift(name, _, wording):
        return (name == "name") * {"a": 2, "b": -2}[wording]

    frame = planted_games(shift, 1, 0, cases.PAIR, ["NN"], ["a", "b"], rounds=1)
    rows = findings.main_rows(effects(frame, estimator="adjusted"))
    assert "no more and no less on average over the wordings" in findings.main_claim(rows, "it")
    lines = with_threshold(rows, None).assign(experiment=0, name="it")
    subject, _ = comparison._patterns(lines, "told its own name", "it")
    assert "gives the same on average over the wordings" in subject
