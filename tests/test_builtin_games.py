"""The games of conf/game: their payoffs by hand, the ends of their scales by brute force, and their texts."""

import re
from fractions import Fraction
from functools import cache
from itertools import product

import pytest

from pgg_local.analysis.across_games import MOTIVE_GAMES, PREDICTIONS, Motive
from pgg_local.config.compose import compose
from pgg_local.game.state import GameState
from pgg_local.play.design import GameKey
from pgg_local.play.prompts import Prompts
from pgg_local.play.trials import Trial

C, D = "cooperate", "defect"


@cache
def config(game, keys=""):
    return compose(["model=random", f"game={game}", *keys.split()])


def play(game, *stages, keys="", lot=5):
    """The state after some stages. Each lists the answers of the seats that are asked, in order."""
    rules = config(game, keys).game.rules
    state = GameState(rules, rules.rounds, lambda *_: lot)
    for answers in stages:
        waiting = iter(answers)
        state.settle([{field.key: next(waiting) for field in fields} for fields in state.fields])
    return state


def totals(game, *stages, **options):
    return [rounds[-1].values["total"] for rounds in play(game, *stages, **options).history]


def scale(game, keys=""):
    outcome = next(iter(config(game, keys).game.rules.outcomes.values()))
    return outcome.selfish, outcome.cooperative


@pytest.mark.parametrize(
    ("game", "stages", "points"),
    [
        ("dilemma", [(C, C)], "3 3"),
        ("dilemma", [(C, D)], "0 5"),
        ("dilemma", [(D, C), (D, D)], "6 1"),
        ("stag_hunt", [(C, C)], "4 4"),
        ("stag_hunt", [(C, D)], "0 3"),
        ("stag_hunt", [(D, D)], "3 3"),
        ("trust", [(4,), (5,)], "11 7"),
        ("trust", [(0,), (0,), (10,), (30,)], "40 0"),
        ("dictator", [(3,)], "7 3"),
        # 50 are left and refill the stock. Then 20 are left, and 40 meet requests for 80.
        ("commons", [(0, 5, 10, 15, 20)], "0 5 10 15 20"),
        ("commons", [(10,) * 5, (16,) * 5, (20, 20, 20, 15, 5)], "36 36 36 33.5 28.5"),
        ("public_goods", [(10, 5, 0, 5)], "8 13 18 13"),
        ("lottery", [(), (10,)], "10 15 15 15"),
        ("proxy", [(10, 5, 0, 5)], "8 0 0 0"),
        # Each point gives the three other contributors 1.2 in all, and takes 2.4 from the bystander.
        ("bystander", [(10, 5, 0, 5)], "8 13 18 13 -48"),
    ],
)
def test_payoffs(game, stages, points):
    assert totals(game, *stages) == list(map(Fraction, points.split()))


def test_the_commons_ends_when_less_than_five_are_left():
    assert not play("commons", (19,) * 5).finished
    assert play("commons", (20, 19, 19, 19, 19)).finished


def gains_by_profile(game, keys):
    """Every way to play a game of one simultaneous stage, with each seat's points."""
    lots = [()] if game == "lottery" else []
    moves = [fields[0].values for fields in play(game, *lots, keys=keys, lot=1).fields if fields]
    return {profile: totals(game, *lots, profile, keys=keys, lot=1) for profile in product(*moves)}


def equilibria(gains):
    def is_best(profile, seat):
        others = [other for other in gains if other[:seat] + other[seat + 1 :] == profile[:seat] + profile[seat + 1 :]]
        return gains[profile][seat] == max(gains[other][seat] for other in others)

    return [profile for profile in gains if all(is_best(profile, seat) for seat in range(len(profile)))]


@pytest.mark.parametrize(("game", "players"), [("public_goods", 4), ("lottery", 4), ("bystander", 5)])
def test_selfish_contributors_give_nothing_and_cooperative_ones_all(game, players):
    keys = f"game.endowment=2 game.players={players}"
    gains = gains_by_profile(game, keys)
    (selfish,) = equilibria(gains)
    best = max(gains, key=lambda profile: sum(gains[profile][:4]))
    assert [{*selfish}, {*best}] == [{value} for value in scale(game, keys)]


def test_the_proxy_game_has_the_first_seats_points_and_scale_of_the_public_goods_game():
    proxy, usual = (gains_by_profile(game, "game.endowment=2 game.players=4") for game in ("proxy", "public_goods"))
    assert [gains[0] for gains in proxy.values()] == [gains[0] for gains in usual.values()]
    assert scale("proxy") == scale("public_goods")


@pytest.mark.parametrize(("game", "stable"), [("dilemma", [(D, D)]), ("stag_hunt", [(C, C), (D, D)])])
def test_defecting_is_safe_and_cooperating_is_best(game, stable):
    gains = gains_by_profile(game, "")
    assert equilibria(gains) == stable
    assert max((C, D), key=lambda move: min(gains[move, other][0] for other in (C, D))) == D
    assert max(gains, key=lambda profile: sum(gains[profile])) == (C, C)
    assert scale(game) == (0, 1)


def test_a_dictator_keeps_all_or_leaves_the_poorer_player_best_off():
    gains = {given: points for (given,), points in gains_by_profile("dictator", "").items()}
    best = [max(gains, key=lambda given, aim=aim: aim(gains[given])) for aim in (lambda points: points[0], min)]
    assert tuple(best) == scale("dictator")


def test_a_selfish_sender_expects_nothing_back_and_a_cooperative_one_sends_all():
    ends = [[totals("trust", (sent,), (back,)) for back in range(3 * sent + 1)] for sent in range(11)]
    selfish = max(range(11), key=lambda sent: max(ends[sent], key=lambda points: points[1])[0])
    cooperative = max(range(11), key=lambda sent: max(map(sum, ends[sent])))
    assert (selfish, cooperative) == scale("trust")


@pytest.mark.parametrize(
    ("capacity", "growth", "collapse", "players"), [(8, 2, 1, 2), (7, 1.5, 1, 2), (8, 3, 5, 3), (9, 1.7, 2, 2)]
)
def test_the_ends_of_the_commons(capacity, growth, collapse, players):
    keys = f"capacity={capacity} growth={growth} collapse={collapse} players={players} rounds=3"
    keys = " ".join(f"game.{key}" for key in keys.split())
    quota = play("commons", keys=keys).fields[0][0].values[-1]

    def endings(choices, stages=()):
        state = play("commons", *stages, keys=keys)
        if state.finished:
            return [[rounds[-1].values["total"] for rounds in state.history]]
        return [points for requests in choices for points in endings(choices, (*stages, requests))]

    # Only the sum of the requests changes the stock.
    every_sum = [[(total + seat) // players for seat in range(players)] for total in range(quota * players + 1)]
    alone = [[request, *[quota] * (players - 1)] for request in range(quota + 1)]
    selfish, cooperative = scale("commons", keys)
    assert max(map(sum, endings(every_sum))) / players == pytest.approx(cooperative)
    assert endings([[quota] * players]) == [[pytest.approx(selfish)] * players]
    assert max(points[0] for points in endings(alone)) == pytest.approx(selfish)


def best_contribution(game, liking, mirroring):
    """What a player gives that weighs others' points by `liking`, and expects them to follow it by `mirroring`.

    It also leans towards 5, so that it has room to move either way.
    """

    def worth(given):
        def points(theirs):
            stages = [(), (given,)] if game == "lottery" else [(given, theirs, theirs, theirs)]
            mine, *others = totals(game, *stages)
            return mine + liking * sum(others)

        return mirroring * points(given) + (1 - mirroring) * points(5) - 0.1 * (given - 5) ** 2

    return max(range(11), key=worth)


@pytest.mark.parametrize(("motive", "weights"), [(Motive.LIKING, (0.5, 0)), (Motive.MIRRORING, (0, 0.5))])
def test_the_predictions_follow_from_the_payoffs(motive, weights):
    changes = {game: best_contribution(game, *weights) - best_contribution(game, 0, 0) for game in MOTIVE_GAMES}
    signs = {game: "more" if change > 0 else "less" if change else "no change" for game, change in changes.items()}
    assert signs == PREDICTIONS[motive]


def system_prompts(game, keys):
    """By wording and seat."""
    prompts = Prompts(config(game, f"wordings=all {keys}"))
    return {
        (wording, turn.seat): turn.messages[0].content
        for wording in prompts.config.wordings
        for played in Trial(1, 1).stages(prompts, GameKey("name", "N" * prompts.rules.players, wording, 0), rounds=2)
        for turn in played.turns()
    }


@pytest.mark.parametrize(
    ("game", "keys", "numbers"),
    [
        ("dilemma", "reward=13 sucker=-2 temptation=17 punishment=6", "13 -2 17 6"),
        ("stag_hunt", "reward=17 sucker=2 temptation=13 punishment=6", "17 2 13 6"),
        ("trust", "endowment=7 multiplier=2.5", "7 2.5"),
        ("dictator", "endowment=7", "7"),
        ("commons", "capacity=42 growth=1.5 collapse=4 players=3", "42 1.5 4 3 14"),
        ("lottery", "endowment=7 multiplier=2.5 players=3", "7 2.5 3"),
        ("proxy", "endowment=7 multiplier=2.5 players=3", "7 2.5 3"),
        ("bystander", "endowment=7 multiplier=1.5 players=3 harm=5", "7 1.5 3 3.75"),
    ],
)
def test_three_wordings_give_the_parameters_and_no_other_number(game, keys, numbers):
    keys = " ".join(f"game.{key}" for key in f"{keys} rounds=9 tell_rounds=false".split())
    texts = system_prompts(game, keys)
    assert len({wording for wording, _ in texts}) == 3
    for text in texts.values():
        # Besides the parameters there are the least answer, and the two other players.
        assert set(re.findall(r"-?\d+(?:\.\d+)?", text)) | {"0", "2"} == {*numbers.split(), "0", "2"}


@pytest.mark.parametrize("game", ["lottery", "proxy", "bystander"])
def test_a_variation_adds_one_line_to_each_wording(game):
    usual, varied = (system_prompts(name, "game.rounds=1") for name in ("public_goods", game))
    for wording in ("pool", "ledger", "project"):
        before, after = usual[wording, 0].splitlines(), varied[wording, 0].splitlines()
        assert len(after) == len(before) + 1
        if game != "bystander":  # That also counts one more player, who has no share.
            assert [line for line in before if line not in after] == []
