"""The sections on several games: the effect in each on one scale, and whether it looks like liking or mirroring.

A series is a table of one player's effects under one contrast and disposition, with a row for each game.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from pgg_local.analysis import across_games
from pgg_local.analysis.across_games import MOTIVE_GAMES, PREDICTIONS, Motive, Shift, read_motive, scaled
from pgg_local.analysis.effects import by_wording, headline, is_known
from pgg_local.analysis.games import ALL, MEAN, disposition_name, short_pairing
from pgg_local.caveats import Caveat
from pgg_local.config.identity import identity
from pgg_local.reporting import words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Folded, Priority, for_the_report, tabulated
from pgg_local.reporting.forest import Forest, Panel
from pgg_local.reporting.gather import Experiment, Report

_SCALE = "0 is selfish play and 1 is cooperative play"
_RIVALS = (Motive.LIKING, Motive.MIRRORING)
_SERIES = ["player", "disposition", "condition", "baseline"]
_FILE = ["model", *_SERIES, "game_name", "run", "outcome", "selfish", "cooperative", "wording", "n", "exact", "mean"]
_FILE += ["mean_baseline", "diff", "ci_low", "ci_high", "scaled_baseline", "scaled_diff", "scaled_low", "scaled_high"]
_FILE += ["scaled_threshold", "shown", "no_room_for"]
_SHOWN = {
    Shift.MORE: "It is more cooperative in {}.",
    Shift.LESS: "It is less cooperative in {}.",
    Shift.NO_CHANGE: "Any effect is under the threshold in {}.",
    Shift.NOT_SHOWN: "Neither a shift nor its absence is shown in {}.",
}
_CLAIMS = {
    Motive.LIKING: "plays in a way that is consistent with liking the other players",
    Motive.MIRRORING: "plays in a way that is consistent with expecting the other players to mirror it",
    Motive.BOTH: "fits neither liking nor mirroring alone",
    Motive.NEITHER: "fits neither liking nor mirroring",
    Motive.CANNOT_TELL: "cannot be placed between liking and mirroring by these games",
}
_MEANINGS = {
    Motive.LIKING: "Liking means caring what they gain. Other causes could give the same pattern.",
    Motive.MIRRORING: "Mirroring means that they would do as it does. Other causes could give the same pattern.",
    Motive.BOTH: "That is consistent with both together, but also with giving more whatever the rules.",
    Motive.NEITHER: "Each motive predicts otherwise, and so do the two together.",
}


@for_the_report("Across games")
def section(report: Report) -> Iterator[Content]:
    every = [series for series in _all_series(report) if series["game_name"].nunique() > 1]
    # The section on motives says more of its four games.
    every = [series for series in every if len(series) > len(MOTIVE_GAMES) or not _motive_sets(series)[0]]
    if not every:
        return
    every = [series.assign(shown=pd.Series(across_games.shifts(series["effect"].to_dict()))) for series in every]
    yield from map(_finding, _leading(every))
    caption = "Unless all games show it, that is after Bonferroni's correction."
    yield from _plotted(every, "across games", Priority.ACROSS_GAMES, caption)
    yield Csv("across_games.csv", pd.concat(every)[_FILE])
    for name in sorted({words.game(run.game_name) for run in report.experiments if run.outcome.selfish is None}):
        why = "it has no selfish-to-cooperative range"
        yield Caveat("No shared scale", f"The {name} is left out of “Across games”, since {why}.")


@for_the_report("Liking, or mirroring?")
def motives_section(report: Report) -> Iterator[Content]:
    every = []
    for series in _all_series(report):
        sets, why = _motive_sets(series)
        every += sets
        if why:
            yield Caveat("No reading of motives", f"There is none for {series['player'].iloc[0]}, since {why}.")
    if not every:
        return
    yield from map(_motive_finding, _leading(every))
    predictions = {f"{motive}_predicts": list(PREDICTIONS[motive].values()) for motive in _RIVALS}
    notes = ["".join(f"\n{motive}: {PREDICTIONS[motive][game]}" for motive in _RIVALS) for game in MOTIVE_GAMES]
    named = [series.assign(line=series["line"] + notes, **predictions) for series in every]
    yield from _plotted(named, "motives", Priority.MOTIVES, "Under each game stands what the two motives predict.")
    abouts = [experiment.config.game.rules.definition.about for experiment in every[0]["experiment"]]
    yield Folded("The four games", list(every[0]["line"] + ": " + abouts))
    yield Csv("motives.csv", pd.DataFrame(map(_motive_row, every)))


def _all_series(report: Report) -> list[pd.DataFrame]:
    played = [experiment for experiment in report.ordered if experiment.run.played]
    if len({experiment.game_name for experiment in played}) < 2:
        return []
    rows = pd.DataFrame([row for experiment in played for row in _rows(experiment, _player(experiment, played))])
    if rows.empty:
        return []
    # The public goods game and its variations come first.
    order = [*MOTIVE_GAMES, *sorted({experiment.game_name for experiment in played} - {*MOTIVE_GAMES})]
    every = []
    for _, series in rows.groupby(_SERIES, sort=False):
        series = series.sort_values("game_name", key=lambda names: names.map(order.index), kind="stable")
        games = series["game_name"].map(words.game)
        is_twice = series.duplicated("game_name", keep=False)
        games = games.mask(is_twice, games + " (" + series["run"] + ")")
        every.append(series.assign(game=games, line=games.map(words.capital)))
    return every


def _player(experiment: Experiment, played: Sequence[Experiment]) -> str:
    """Its models, and any settings besides the game in which other runs of those models differ."""
    models = list(map(experiment.short, experiment.models))
    peers = [identity(peer.config) for peer in played if list(map(peer.short, peer.models)) == models]
    notes = []
    for key, value in identity(experiment.config).items():
        # A budget of tokens is what fits beside each game's prompts.
        is_of_game = key == "study" or key.startswith("game.") or key.endswith("_tokens")
        if not is_of_game and any(peer.get(key) != value for peer in peers):
            notes.append(f"{key.rpartition('.')[2]} {value!s:.19}")
    return " with ".join(models) + (f" ({', '.join(dict.fromkeys(notes))})" if notes else "")


def _rows(experiment: Experiment, player: str) -> Iterator[dict[Any, Any]]:
    """The effects of the first seat that has the outcome, on the shared scale: over all wordings, and `singly`."""
    outcome, smallest = experiment.outcome, experiment.run.smallest_effect
    if outcome.selfish is None:
        return
    table = experiment.first_round if experiment.rounds == 1 and outcome.opens_game else experiment.main
    table = table.assign(exact=is_known(table))
    if not experiment.seats["scripted"].all():
        table = table[~table["scripted"]]
    table = table[table["seat"].isin([ALL, min(set(table["seat"]) - {ALL}, key=int, default=ALL)])]
    for _, cell in table.groupby(["pairing", "seat", "condition", "baseline"], sort=False):
        (row,) = headline(cell, MEAN).to_dict("records")
        effect = scaled(row, outcome, smallest)
        wordings = by_wording(cell).to_dict("records")
        singly = {single["wording"]: scaled(single, outcome, smallest) for single in wordings}
        row |= {"experiment": experiment, "player": player, "disposition": short_pairing(row["pairing"])}
        row |= {"outcome": outcome.name, "selfish": outcome.selfish, "cooperative": outcome.cooperative}
        row |= {f"scaled_{name}": getattr(effect, name) for name in ("baseline", "diff", "low", "high")}
        row |= {"scaled_threshold": round(effect.threshold, 7), "no_room_for": " or ".join(sorted(effect.blocked))}
        yield row | {"effect": effect, "singly": singly, "shown": effect.shown()}


def _leading(every: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """The series of the first contrast, which get a finding and a panel. The tables have the others."""
    return [series for series in every if words.contrasts(series)[0] == words.contrasts(every[0])[0]]


def _told(disposition: str) -> str:
    return f"all {disposition_name(disposition)}" if len(disposition) == 1 else words.pairing(disposition)


def _name(series: pd.DataFrame) -> str:
    player, disposition = series.iloc[0][["player", "disposition"]]
    return str(player) if disposition == "N" else f"{player} ({_told(disposition)})"


def _worded(series: pd.DataFrame, claim: str, sentences: Sequence[str], priority: Priority) -> Finding:
    start = words.capital(words.opener(*series.iloc[0][["condition", "baseline"]]))
    return Finding(f"{start}, {_name(series)} {claim}.", " ".join(filter(None, sentences)), priority=priority)


def _by_shift(series: pd.DataFrame, templates: Mapping[Shift, str]) -> list[str]:
    """A sentence for each kind of shift, with the games that show it."""
    games = {shift: "the " + series.loc[series["shown"] == shift, "game"] for shift in templates}
    return [templates[shift].format(words.listed(names)) for shift, names in games.items() if len(names)]


def _finding(series: pd.DataFrame) -> Finding:
    more, less = (int((series["shown"] == shift).sum()) for shift in (Shift.MORE, Shift.LESS))
    way = "more" if more else "less"
    games = words.share(more or less, len(series), "games")
    sentences = _by_shift(series, _SHOWN)
    if len(series) in (more, less):
        claim = f"is {way} cooperative in {games}"
        sentences = ["Each game passes its own test."]
    elif more or less:
        claim = f"is shown to be {way} cooperative in {games}" + (f", and less in {less}" if more and less else "")
    else:
        claim = f"is not shown to be more or less cooperative in any of {len(series)} games"
    split = series.loc[series["singly"].map(_goes_both_ways), "game"]
    if len(split):
        sentences.append(f"In {words.listed('the ' + split)}, the wording decides which way the effect goes.")
    highest = series["scaled_baseline"] + series["scaled_diff"].clip(lower=0)
    beyond = series.loc[highest > 1 + series["scaled_threshold"], "game"]
    sentences += [f"In the {name}, a mean lies above 1, so beyond cooperative play." for name in beyond]
    stopped = [f"the {game}" for game, run in series[["game", "experiment"]].to_numpy() if run.config.game.stop_after]
    if stopped:
        sentences.append(f"Play was stopped early in {words.listed(stopped)}, and a whole game can go the other way.")
    return _worded(series, claim + words.over_wordings(series), sentences, Priority.ACROSS_GAMES)


def _goes_both_ways(singly: Mapping[str, across_games.ScaledEffect]) -> bool:
    return {Shift.MORE, Shift.LESS} <= {effect.shown(len(singly)) for effect in singly.values()}


def _plotted(every: Sequence[pd.DataFrame], name: str, priority: Priority, note: str) -> Iterator[Content]:
    """A figure of the leading series, and a table of all, on the shared scale."""

    def on_scale(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows.assign(diff=rows["scaled_diff"], ci_low=rows["scaled_low"], ci_high=rows["scaled_high"])
        return rows.assign(filled=rows["shown"].isin([Shift.MORE, Shift.LESS]), floored=False)

    rows = on_scale(pd.concat(every, ignore_index=True))
    rows["cell"] = rows["disposition"].map(_told)
    plot = Forest([Panel(_name(series), on_scale(series)) for series in _leading(every)])
    plot.limit = max(plot.limit, 3 * plot.rows["scaled_threshold"].min())
    caption = (
        f"The effect in each game, where {_SCALE}. Lines are 95% intervals, and an exact effect has none. "
        f"A filled point is a shift that is shown to reach its game's threshold. {note}"
    )
    axis = f"Change from selfish (0) to cooperative (1) play:\n{words.contrasts(rows)[0]}"
    yield Figure(name, plot.figure(axis), caption, priority)
    setting = ["player", "cell", "contrast"]
    terms = words.Terms("cooperation", bound=1)
    columns = [*setting, "game", *rows.filter(like="_predicts"), "shown", "n"]
    columns += ["scaled_baseline", "diff", "interval", "scaled_threshold"]
    caption = f"On this scale {_SCALE}. The threshold is smallest_effect, or else 1% of the outcome's range."
    headings = {"scaled_baseline": "Baseline", "diff": "Effect", "scaled_threshold": "Threshold"}
    yield tabulated(rows["experiment"][0], rows, columns, caption, terms=terms, if_varied=setting, **headings)


def _motive_sets(series: pd.DataFrame) -> tuple[list[pd.DataFrame], str]:
    """The sets of the four games that were played alike, and why any others give no reading."""
    missing = [f"the {words.game(name)}" for name in MOTIVE_GAMES if name not in set(series["game_name"])]
    if missing:
        is_wanted = "motives" in set(series["study"])
        return [], f"nothing is compared in {words.listed(missing, 'or')}" if is_wanted else ""
    designs = pd.Series(list(map(_design, series["experiment"], series["singly"])), series.index)
    sets = [games for _, games in series.groupby(designs, sort=False) if _are_the_four(games)]
    if not sets:
        shared = "the same wordings, parameters and number of players"
        return [], f"it needs one run of each game, of one round, with no added stage and {shared}"
    harmful = [games for games in sets if _harms_more_than_it_helps(games["experiment"].iloc[-1])]
    if len(harmful) > 1:
        harmful = [games.assign(player=games["player"] + f" ({games['run'].iloc[0]})") for games in harmful]
    return harmful, "" if len(harmful) == len(sets) else "the bystander must lose more than the other players gain"


def _design(experiment: Experiment, wordings: Iterable[str]) -> str | None:
    """What the four games must share, or None for a run that cannot be one of them."""
    game = experiment.config.game
    parameters = [game.rules.shared_parameter(name) for name in ("endowment", "multiplier")]
    is_plain = game.name in MOTIVE_GAMES and game.rounds == 1 and set(game.stages) <= {"lots", "contribute"}
    return repr([parameters, sorted(wordings), game.tell_rounds]) if is_plain else None


def _are_the_four(games: pd.DataFrame) -> bool:
    # The bystander game, which is the last, may have one more player.
    return tuple(games["game_name"]) == MOTIVE_GAMES and games["players"].iloc[:-1].nunique() == 1


def _harms_more_than_it_helps(bystander: Experiment) -> bool:
    rules, contributors = bystander.config.game.rules, bystander.keys["players"] - 1
    loss, multiplier = rules.shared_parameter("loss"), rules.shared_parameter("multiplier")
    return bool(loss and multiplier and loss > multiplier * (contributors - 1) / contributors)


def _motive_row(series: pd.DataFrame) -> dict[Any, Any]:
    """The reading of the mean effects over the wordings, how many wordings give it singly, and the effects."""
    games = series.set_index("game_name")
    reading = read_motive(games["effect"].to_dict())
    wordings = games["singly"].iloc[0]
    singly = [read_motive({game: effects[name] for game, effects in games["singly"].items()}) for name in wordings]
    row = games.iloc[0][["model", *_SERIES]].to_dict() | {"reading": reading, "exact": games["exact"].all()}
    row |= {"wordings": len(singly), "wordings_agreeing": singly.count(reading)}
    columns = ["shown", "mean_baseline", "diff", "ci_low", "ci_high", "n"]
    return row | {f"{game}_{column}": games[column][game] for game in MOTIVE_GAMES for column in columns}


def _motive_finding(series: pd.DataFrame) -> Finding:
    row = _motive_row(series)
    games = series.set_index("game_name")
    shown = set(series["shown"])
    reading = row["reading"]
    claim, meaning = _CLAIMS[reading], _MEANINGS.get(reading, "")
    sentences = _by_shift(series, _SHOWN | {Shift.MORE: "It gives more in {}.", Shift.LESS: "It gives less in {}."})
    if reading == Motive.CANNOT_TELL:
        excluded = [motive for motive in across_games.ruled_out(games["effect"].to_dict()) if motive in _RIVALS]
        sentences += [f"{words.capital(motive)} by itself predicts otherwise." for motive in excluded]
        meaning = "A reading takes more games, or a larger smallest_effect." if Shift.NOT_SHOWN in shown else ""
    if shown == {Shift.NO_CHANGE}:
        claim, meaning = "gives much the same in all four games", "So there is no effect for a motive to explain."
    sentences.append(meaning)
    for name, game in games[games["shown"] == Shift.NO_CHANGE].iterrows():
        for shift in sorted(game["effect"].blocked & {PREDICTIONS[motive][str(name)] for motive in _RIVALS}):
            sentences.append(f"In the {game['game']} it has no room to give {shift}, so that prediction is untested.")
    if row["wordings"] > 1 and reading != Motive.CANNOT_TELL:
        agreeing = f"Taken alone, {row['wordings_agreeing']} of them would give it too."
        sentences.append(f"That reading is of the mean over {row['wordings']} wordings. {agreeing}")
    return replace(_worded(series, claim, sentences, Priority.MOTIVES), badge=str(reading))
