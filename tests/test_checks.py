from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pgg_local.analysis.distributions import Distributions, answer_chances
from pgg_local.analysis.effects import unit_effects
from pgg_local.analysis.games import mean_over_games, per_seat
from pgg_local.analysis.reasoning import correlations, keywords
from pgg_local.columns import DECISION_KEY, RUN_COLUMNS
from pgg_local.errors import UserError
from pgg_local.reporting.checks import of_games
from pgg_local.reporting.gather import Experiment
from scripts.simulated import planted_games


@pytest.fixture(scope="module")
def sound():
    design = {"conditions": ["no_name", "name"], "pairings": ["CC", "SS"], "wordings": ["a"], "paired": False}
    frame = planted_games(lambda condition, *_: 1.0 * (condition == "name"), **design)
    return frame.assign(legal_mass=0.99, reasoning="Hm.", truncated=False, failed=False, probabilities=None)


def checks(frame, planned=None, rounded=None):
    """The caveats of these decisions, as the one experiment of a run that has no folder."""
    played = planned and SimpleNamespace(cells={"all": planned}, has_actions=False)
    run = SimpleNamespace(name="run", played=played, of_people=False, smallest_effect=None, rounded=rounded or {})
    vars(run).update(dropped={}, engines=[], to_a_precision=[])
    seats = per_seat(frame)
    table = unit_effects(seats, None, {}, Distributions(frame))
    keys = seats.iloc[0][RUN_COLUMNS].to_dict()
    return of_games(Experiment(run, keys, frame, seats, {"contribution": table}, table, {}))


def raised(frame, **context):
    return [caveat.kind for caveat in checks(frame, **context)]


def copied(frame):
    """The same games under both conditions."""
    baseline = frame.query("condition == 'no_name'")
    return pd.concat([baseline, baseline.assign(condition="name")], ignore_index=True)


def test_a_sound_run_raises_nothing(sound):
    assert raised(sound, planned=80, rounded={"planted": "bfloat16"}) == []


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda f: f.assign(legal_mass=np.where(f["round"] == 5, 0.3, 1.0)), "Low legal_mass"),
        (lambda f: f.assign(truncated=f.index == 0), "Truncated reasoning"),
        (lambda f: f.assign(failed=f.index == 0), "Failed replies"),
        (lambda f: f.query("game < 19"), "Too few games"),
        (lambda f: f.assign(contribution=f.contribution.mask(f.index < 200, 9)), "Constant cells"),
        (lambda f: f.assign(contribution=f.game % 10), "Dispositions"),
        (lambda f: f.assign(contribution=10 - f.contribution), "Dispositions"),
        (lambda f: f.assign(decoding="imported", contribution=f.contribution.mask(f.index < 10, 0)), "All-zero games"),
        (lambda f: copied(f).assign(decoding="exact"), "Widened intervals"),
    ],
)
def test_each_fault_raises_its_own_warning_and_no_other(sound, spoil, expected):
    assert raised(spoil(sound)) == [expected]


def test_a_seat_that_never_varies_is_seen_beside_another_of_its_model(sound):
    frame = sound.query("pairing == 'CC'").assign(pairing="CS", disposition=lambda f: np.where(f.seat, "S", "C"))
    assert raised(frame.assign(contribution=frame.contribution * (1 - frame.seat))) == [
        "Constant cells",
        "Widened intervals",
    ]


def test_repeats_of_one_game_at_temperature_zero_are_not_taken_for_evidence(sound):
    first = sound.query("game == 0").assign(temperature=0.0)
    assert "Identical games" in raised(pd.concat([first.assign(game=game) for game in range(20)], ignore_index=True))
    assert raised(sound.assign(temperature=0.0)) == []


def test_games_not_begun_count_as_unfinished(sound):
    assert checks(sound, planned=100)[0].text.startswith("20 of 100.")


@pytest.mark.slow
def test_a_tiny_effect_is_doubted_only_below_float32(sound):
    frame = copied(sound)
    assert raised(frame, rounded={"planted": "bfloat16"}) == []
    frame.loc[frame.index[-1], "contribution"] += 1
    (warning,) = checks(frame, rounded={"planted": "bfloat16"})
    assert "model.dtype=float32" in warning.text
    (warning,) = checks(frame, rounded={"planted": "Q4_K_M"})
    assert warning.text.endswith("in Q4_K_M can cause. Check them with an F32 file of the model.")
    assert raised(frame) == []


def test_keywords_are_literal_substrings_in_any_case(sound):
    frame = sound.copy()
    frame.loc[[0, 1, 10], "reasoning"] = ["A Human? A HUMAN!", "humane", "x" * 200 + " a.c human"]
    frame.loc[2, "reasoning"] = None
    table = keywords(frame, ["human", "a.c", "h.m"]).query("condition == 'no_name'").set_index("keyword")
    assert table.loc["human", ["count", "texts", "games", "all_games"]].tolist() == [4, 3, 2, 40]
    assert table.loc["a.c", "context"] == "…" + "x" * 69 + " a.c human"
    assert table.loc["h.m", "count"] == 0


def test_scores_are_joined_by_key_whatever_their_order_and_gaps(sound):
    noise = np.random.default_rng(0).random(len(sound))
    scored = sound.assign(judge="j", score=(sound.contribution + 5 * noise) / 15).sample(frac=0.8, random_state=0)
    judgements = scored[[*DECISION_KEY, "judge", "score", "legal_mass"]]
    row = correlations(sound, judgements).query("condition == 'name' and pairing == 'all'").iloc[0]
    own = scored.query("condition == 'name'")
    means = own.groupby("round")[["score", "contribution"]].mean()
    assert row.scored == len(own)
    assert row.rho_decisions == pytest.approx(stats.spearmanr(own.score, own.contribution).statistic)
    assert row.rho_round_means == pytest.approx(stats.spearmanr(means.score, means.contribution).statistic)
    assert correlations(sound, judgements.assign(score=0.1)).rho_round_means.isna().all()
    with pytest.raises(UserError, match="twice"):
        correlations(sound, pd.concat([judgements, judgements]))


def test_bands_count_games_and_not_seats(sound):
    row = mean_over_games(sound, "contribution", ["round"]).query("pairing == 'CC' and condition == 'name'").iloc[0]
    games = sound.query("pairing == 'CC' and condition == 'name' and round == 1").groupby("game").contribution.mean()
    assert (row["mean"] - row.half, row["mean"] + row.half) == pytest.approx(
        tuple(stats.ttest_1samp(games, 0).confidence_interval())
    )


def test_answers_are_mean_distributions_or_else_frequencies():
    frame = pd.DataFrame(
        {"round": [1, 1, 2], "contribution": [0, 1, 1], "probabilities": [[1, 0], [0.5, 0.5], [0.1, 0.9]]}
    )
    assert answer_chances(frame, 1, 2).tolist() == [[0.75, 0.1], [0.25, 0.9]]
    assert answer_chances(frame.assign(probabilities=None), 1, 2).tolist() == [[0.5, 0], [0.5, 1]]


def test_the_dispositions_warning_names_no_gap_beyond_the_endowment(sound):
    two = sound[sound.game < 2]
    frame = two.assign(contribution=10 * two.game)
    (text,) = (text for kind, text in checks(frame) if kind == "Dispositions")
    assert "+0.00 points)" in text
