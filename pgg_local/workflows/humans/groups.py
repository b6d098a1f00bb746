"""From the rows of a table to whole games. Every gap, duplicate and impossible value is named.

A game is a fixed group, or a population of strangers. The frame `rows` has a row for each of the file's, by its number.
Besides the columns of a run's tables (`study`, `game`, `round`, `seat`, `group` and so on), it has these:

    row, order     the row's number, and its place once the rows of each group stand together
    session, met   the file's ids for the lab session, or "", and for the group that the player was in
    period         the round as the file numbers it, which may be from 0
    name           the game's id in participants.csv
    strangers      whether the game's groups change
    punishes       whether the game has punishment

Three more hold what a message calls a thing, and so also serve as its key:

    title          a game, as in "group 7" or "population A"
    meeting        a group in one round, as in "group 7 in round 2"
    turn           a player in one round, as in "player 3 in round 2 of group 7"
"""

import re

import pandas as pd

from pgg_local.analysis.humans import STRANGER_STUDIES, STUDIES, published
from pgg_local.config.game import MOST_STRANGERS
from pgg_local.errors import UserError
from pgg_local.reporting.words import counted
from pgg_local.workflows.humans.sheet import Sheet, refuse

_MOST_ROUNDS, _MOST_PLAYERS = 1000, 32
_PUNISHMENT_WORDS = re.compile(r"punish|sanction|deduct|(?<![a-z])pun(?![a-z])")
_SESSION_WORDS = re.compile("sess|treat|condition")
_NONZERO_NUMBER = r"-?[0.,]*[1-9][\d.,]*"
_BLANK_IS_ZERO = "A blank punishment is read as 0 points. If some rounds had no punishment, import them separately."


def read_games(sheet: Sheet, endowment: int, most: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table's rows, and a frame with the points (`value`) that each turn put on each `target`, up to `most`."""
    if sheet.is_dryad:
        rows = _with_moves(sheet, _dryad_groups(sheet), endowment)
        rows = _with_turns(sheet, rows)
        rows = _as_games(sheet, rows.assign(punishes=rows["session"] == "P"), endowment)
        return rows, _dryad_points(sheet, rows, endowment, most)

    rows = _with_moves(sheet, _lab_groups(sheet), endowment)
    if _players_change_groups(rows):
        rows = _with_populations(rows)
    rows = _with_turns(sheet, rows)
    punishes = _punishes_by_column(sheet, rows) if sheet.target_roles else _punishes_by_row(sheet, rows)
    rows = _as_games(sheet, rows.assign(punishes=punishes), endowment)
    if not sheet.is_nonzero("payoff").any():  # Payoffs would show either fault.
        _refuse_unread_punishment(sheet, rows)
        _refuse_unread_sessions(sheet, rows)
    return rows, _lab_points(sheet, rows, most)


def _lab_groups(sheet: Sheet) -> pd.DataFrame:
    """The group of each row. Those with no move leave the sheet: oTree also exports groups that were only opened."""
    # If one row names a session, all must: a spreadsheet saves merged cells as blanks below the first.
    session = sheet.ids("session", where=bool(sheet.has("session").any()))
    group = sheet.ids("group")
    qualified = _qualified(session, group)
    is_played = _any_within(qualified, sheet.has("contribution"))
    if not is_played.any():
        raise UserError("it holds no contribution. Name their column: --column contribution=NAME.")
    if not is_played.all():
        names = ", ".join(sorted(set(qualified[~is_played])))
        sheet.notes.append(f"These groups have no contribution at all, and are left out: {names}.")
    sheet.cells = sheet.cells[is_played]
    ids_repeat = qualified[is_played].nunique() > group[is_played].nunique()
    name = qualified if ids_repeat else group
    return pd.DataFrame({"session": session, "name": name, "title": "group " + name})[is_played]


def _dryad_groups(sheet: Sheet) -> pd.DataFrame:
    """The groups of Herrmann, Thöni and Gächter, whose ids repeat between their two experiments."""
    name = sheet.ids("group")
    experiment = sheet["p"].str.lower().map({"n-experiment": "N", "p-experiment": "P"})
    sheet.refuse_cells("p", experiment.isna(), "not N-experiment or P-experiment")
    title = "group " + name + " of the " + experiment + "-experiment"
    return pd.DataFrame({"session": experiment, "name": name, "title": title})


def _with_moves(sheet: Sheet, groups: pd.DataFrame, endowment: int) -> pd.DataFrame:
    """Add who gave what in which round. So far each of the file's groups is a game."""
    rows = groups.assign(row=groups.index, met=groups["name"], strangers=False)
    rows["order"] = rows.groupby("title", sort=False).ngroup().rank(method="first")
    rows["player"] = sheet.ids("player")
    rows["city"] = sheet.texts("city")
    rows["period"] = rows["round"] = sheet.wholes("round", _MOST_ROUNDS)
    rows["contribution"] = sheet.wholes("contribution", endowment, " (see --endowment)")
    rows["meeting"] = rows["title"] + " in round " + rows["period"].astype(str)
    if rows["period"].min() == 0:
        sheet.notes.append("The file's round 0 is read as round 1. If it was practice, take it out.")
        rows["round"] += 1
    return rows


def _players_change_groups(rows: pd.DataFrame) -> bool:
    """Whether some player is in several groups, and the ids follow people rather than restart in each group."""
    turns = rows.drop_duplicates(["meeting", "player"])
    groups = turns.groupby("title")
    are_whole = (groups.size() == groups["player"].nunique() * groups["round"].max()).all()
    # An id that is in two groups at once follows no person. In groups that are not whole, a few may be typos.
    groups_at_once = turns.groupby(["session", "player", "round"]).size()
    ids_restart = (groups_at_once.max() if are_whole else _usual(groups_at_once)) > 1
    groups_in_all = turns.groupby(["session", "player"])["title"].nunique()
    return not ids_restart and bool(groups_in_all.max() > 1)


def _with_populations(rows: pd.DataFrame) -> pd.DataFrame:
    """Make one game of all who may have met: a lab session if the file names any, or else a circle of meetings.

    Players who stay together while their group's id changes are still a fixed group.
    """
    person = rows.groupby(["session", "player"]).ngroup()
    circle = _circles(rows, person)
    people_in_circle = person.groupby(circle).transform("nunique")
    people_in_meeting = person.groupby(rows["meeting"]).transform("nunique")
    mixes = people_in_circle > people_in_meeting
    is_whole_session = (rows["session"] != "") & _any_within(rows["session"], mixes)
    strangers = is_whole_session | _any_within(circle, mixes)
    name = _qualified(rows["session"], circle.astype(str)).mask(is_whole_session, rows["session"])
    title = ("group " + name).mask(strangers, "population " + name)
    return rows.assign(name=name, title=title, strangers=strangers)


def _circles(rows: pd.DataFrame, person: pd.Series) -> pd.Series:
    """The number, from 1, of each row's circle: the people who met, directly or through others."""
    lowest = rows["order"]
    while True:  # The lowest number passes to a person's other rows, and on to those whom the person met.
        spread = lowest.groupby(person).transform("min").groupby(rows["meeting"]).transform("min")
        if spread.equals(lowest):
            return lowest.rank(method="dense").astype(int)
        lowest = spread


def _with_turns(sheet: Sheet, rows: pd.DataFrame) -> pd.DataFrame:
    """Add the turn. It may have a row for each target of punishment, and those must agree."""
    rows = rows.assign(turn=_turns(rows))
    _refuse_two(rows, "title", "city", "cities")
    _refuse_two(rows, "turn", "met", "groups")
    _refuse_two(rows, "turn", "contribution", "contributions", _session_hint(sheet))
    return rows


def _punishes_by_row(sheet: Sheet, rows: pd.DataFrame) -> pd.Series:
    """Whether each row's game has punishment. In other games the column `punishment` may be empty or hold 0."""
    is_aimed, is_filled = _is_aimed(sheet), sheet.has("punishment")
    punishes = _any_within(rows["title"], is_aimed)
    if (is_aimed & sheet.is_zero("punishment")).any():  # The table writes its zeros, so blanks may mean no such stage.
        _refuse_as_unclear(rows[punishes & ~_any_within(rows["title"], is_filled)])
    if (punishes & ~is_filled).any():
        sheet.notes.append(_BLANK_IS_ZERO)
    return punishes


def _punishes_by_column(sheet: Sheet, rows: pd.DataFrame) -> pd.Series:
    """Whether each row's game has punishment, in a table with a column for each target. Other games fill none."""
    roles = sheet.target_roles
    filled = pd.concat(map(sheet.has, roles), axis=1).sum(axis=1)
    punishes = _any_within(rows["title"], filled > 0)
    writes_zeros = any(sheet.is_zero(role).any() for role in roles)
    if punishes.any() and not writes_zeros:  # A blank game may then be one in which nobody chose to punish.
        _refuse_as_unclear(rows[~punishes])
    if (punishes & (filled < len(roles) - 1)).any():  # A player's own column is no target.
        sheet.notes.append(_BLANK_IS_ZERO)
    return punishes


def _refuse_as_unclear(blank: pd.DataFrame) -> None:
    if len(blank):
        raise UserError(
            f"every punishment of {blank['title'].iloc[0]} is blank, so it is not clear whether it could punish. "
            "Write 0 if it could. Otherwise import it from a file without those columns."
        )


def _as_games(sheet: Sheet, rows: pd.DataFrame, endowment: int) -> pd.DataFrame:
    """Sort the games into studies, refuse those that are not whole, and number the games, seats and groups."""
    rows["study"] = rows["punishes"].map(STUDIES).mask(rows["strangers"], rows["punishes"].map(STRANGER_STUDIES))
    for _, study in rows.drop_duplicates("turn").groupby("study"):
        if sheet.is_dryad:
            last_period, size = published().rules["rounds"], published().rules["players"]
        else:
            last_period, size = _usual(study.groupby("title")["period"].max()), _usual(study.groupby("meeting").size())
        _refuse_other_lengths(study, last_period)
        _refuse_other_sizes(study, size)
    rows["game"] = _numbered(rows.groupby("title")["order"].transform("min"), within=[rows["study"]])
    rows["seat"] = _numbered(_id_order(rows["player"]), within=[rows["title"]])
    rows["group"] = _numbered(_id_order(rows["met"]), within=[rows["title"], rows["round"]])
    rows["belief"] = _beliefs(sheet, rows, endowment)
    return rows


def _refuse_other_lengths(turns: pd.DataFrame, last_period: int) -> None:
    """Each player of a study has every round up to the last, and no other."""
    late = turns[turns["period"] > last_period].drop_duplicates("title")
    refuse(
        f"{turn.title} goes on to round {turn.period}, where the other groups end at {last_period}"
        for turn in late.itertuples()
    )
    first_period = 1 if turns["period"].equals(turns["round"]) else 0
    periods = pd.Series(range(first_period, last_period + 1), name="period")
    due = _turns(turns[["title", "player"]].drop_duplicates().merge(periods, how="cross"))
    refuse(f"there is no row for {turn}" for turn in due[~due.isin(turns["turn"])])


def _refuse_other_sizes(turns: pd.DataFrame, size: int) -> None:
    """The groups of a study have one size, and it and the populations are within what a game allows."""
    members = turns.groupby("meeting")["player"].agg(sorted)
    refuse(
        f"{meeting} has {counted(len(ids), 'player')} ({', '.join(ids[:12])}), where the other groups have {size}"
        for meeting, ids in members.items()
        if len(ids) != size
    )
    if not 2 <= size <= _MOST_PLAYERS:
        refuse([f"the groups are of size {size}, and a game needs from 2 to {_MOST_PLAYERS} players"])
    refuse(
        f"{title} has {players:,} players, and may have at most {MOST_STRANGERS:,}"
        for title, players in turns.groupby("title")["player"].nunique().items()
        if players > MOST_STRANGERS
    )


def _beliefs(sheet: Sheet, rows: pd.DataFrame, endowment: int) -> pd.Series | None:
    """Only those of strangers are read. A table of partners gives the same import with them and without."""
    strangers = rows["strangers"]
    if not (sheet.has("belief") & strangers).any():
        sheet.columns.pop("belief", None)
        return None
    hint = " (to leave the beliefs unread, give --column belief=)"
    beliefs = sheet.wholes("belief", endowment, hint, where=strangers)
    _refuse_two(rows.assign(belief=beliefs)[strangers], "turn", "belief", "beliefs")
    return beliefs.astype(object).where(strangers, None)


def _pairs(rows: pd.DataFrame) -> pd.DataFrame:
    """Each turn with each other player of its group: that one's id (`other`), seat (`target`) and what it `gave`."""
    turns = rows.drop_duplicates("turn")
    others = turns[["meeting"]].assign(other=turns["player"], target=turns["seat"], gave=turns["contribution"])
    return turns.merge(others, on="meeting").query("seat != target").sort_values(["row", "target"])


def _lab_points(sheet: Sheet, rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """Punishment has a column for each target or a row for each. One row with no target stands for no points at all."""
    pairs = _pairs(rows[rows["punishes"]])
    has_targets = _any_within(rows["turn"], _is_aimed(sheet))
    rows = rows.assign(other=sheet.ids("target", where=has_targets), value=_points(sheet, "punishment", most))
    rows["first_row"] = rows.groupby(["turn", "other"])["row"].transform("first")
    refuse(
        f"rows {copy.first_row} and {copy.row} are both for {copy.turn}{_session_hint(sheet)}"
        for copy in rows.query("row != first_row").itertuples()
    )
    given = _points_by_column(sheet, rows[rows["punishes"]], most) if sheet.target_roles else rows[has_targets]

    stray = given.merge(pairs[["turn", "other", "target"]], "left", on=["turn", "other"]).query("target.isna()")
    refuse(
        f"row {aim.row} has target {aim.other}, which is no other player of {aim.meeting}" for aim in stray.itertuples()
    )
    points = pairs.merge(given[["turn", "other", "value"]], "left", on=["turn", "other"])
    missing = points[points["value"].isna() & points["turn"].isin(given["turn"])]
    refuse(f"{pair.turn} has no row for target {pair.other}, not even one of 0" for pair in missing.itertuples())
    return points.assign(value=points["value"].fillna(0).astype(int))


def _points_by_column(sheet: Sheet, rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """The `rows` as if each target had one. A column's number is its target's position or, failing that, its id."""
    position = sheet.ids("position", where=False).where(sheet.has("position"), rows["player"])
    rows = rows.assign(own_role="target " + position[rows.index])
    unclear = rows.index[~rows["own_role"].isin(sheet.target_roles) | rows.duplicated(["meeting", "own_role"])]
    if len(unclear):
        raise UserError(
            f"the columns {', '.join(sheet.columns[role] for role in sheet.target_roles)} do not tell who punishes the "
            f"player of row {unclear[0]}. Their numbers must be the players' ids, or those of --column position=NAME."
        )
    parts = []
    for role in sheet.target_roles:
        target_by_meeting = rows[rows["own_role"] == role].set_index("meeting")["player"]
        other = rows["meeting"].map(target_by_meeting)
        is_aimed = other.notna() & (other != rows["player"])
        sheet.refuse_cells(role, sheet.is_nonzero(role)[rows.index] & ~is_aimed, "which is aimed at no other player")
        parts.append(rows.assign(other=other, value=_points(sheet, role, most)[rows.index])[is_aimed])
    return pd.concat(parts)


def _points(sheet: Sheet, role: str, most: int) -> pd.Series:
    return sheet.wholes(role, most, " (see --most)", where=sheet.is_nonzero(role))


def _is_aimed(sheet: Sheet) -> pd.Series:
    return sheet.has("target") | sheet.is_nonzero("punishment")


def _dryad_points(sheet: Sheet, rows: pd.DataFrame, endowment: int, most: int) -> pd.DataFrame:
    """The Dryad file names no target: a player's nth row is for the nth other, in ascending order of their ids."""
    pairs, punishes = _pairs(rows), rows["punishes"]
    _check_others_contributions(sheet, rows, pairs, endowment)
    sheet.refuse_cells("punishment", sheet.is_nonzero("punishment") & ~punishes, "but the N-experiment had none")
    given = rows.assign(nth=rows.groupby("turn").cumcount(), value=sheet.wholes("punishment", most, where=punishes))
    pairs["nth"] = pairs.groupby("turn").cumcount()
    points = pairs.merge(given.loc[punishes, ["turn", "nth", "value"]], on=["turn", "nth"])
    if "recpun" in sheet.columns:  # The points that a player received, which confirm the targets.
        received = points.groupby(["meeting", "other"])["value"].sum().rename("received")
        rows = rows.join(received, on=["meeting", "player"])
        rows["recpun"] = sheet.wholes("recpun", most * _MOST_PLAYERS, where=punishes)
        refuse(
            f"row {wrong.row} has recpun {wrong.recpun}, but the others put {wrong.received:g} on {wrong.turn}"
            for wrong in rows.query("punishes and recpun != received").itertuples()
        )
    return points


def _check_others_contributions(sheet: Sheet, rows: pd.DataFrame, pairs: pd.DataFrame, endowment: int) -> None:
    """A turn's rows must list what the others gave. Where they hold punishment, their order counts too."""
    turns = rows.drop_duplicates("turn").set_index("turn")
    turns["gave"] = pairs.groupby("turn")["gave"].agg(list)
    turns["stated"] = sheet.wholes("otherscontribution", endowment).groupby(rows["turn"]).agg(list)
    has_other_values = turns["stated"].map(sorted) != turns["gave"].map(sorted)
    has_other_order = turns["stated"] != turns["gave"]
    refuse(
        f"the rows of {wrong.turn} (from row {wrong.row}) have otherscontribution {wrong.stated}, where the others "
        f"gave {wrong.gave}. One is missing, doubled, changed or out of the downloaded order, which is all that tells "
        "the targets"
        for wrong in turns[has_other_values | (has_other_order & turns["punishes"])].reset_index().itertuples()
    )


def _refuse_unread_punishment(sheet: Sheet, rows: pd.DataFrame) -> None:
    """A game with punishment must not pass for one without."""
    if rows["punishes"].any():
        return
    for column in filter(_PUNISHMENT_WORDS.search, sheet.unread):
        if sheet.cells[column].str.fullmatch(_NONZERO_NUMBER).any():
            raise UserError(
                f"it has the column {column}, which does not tell who punished whom. Give a row for each target, with "
                "--column target=NAME --column punishment=NAME. If the game had no punishment, remove the column."
            )


def _refuse_unread_sessions(sheet: Sheet, rows: pd.DataFrame) -> None:
    """Two groups that have the same id in different treatments must not pass for one."""
    players = rows[rows["round"] == 1].drop_duplicates("turn")
    for column in filter(_SESSION_WORDS.search, sheet.unread):
        for title, treatments in sheet.cells.loc[players.index, column].groupby(players["title"]):
            if treatments.nunique() > 1 and treatments.value_counts().min() > 1:
                raise UserError(
                    f"the players of {title} differ in the column {column}, so they may be several groups. "
                    f"If so, give --column session={column}. Otherwise remove the column."
                )


def _refuse_two(rows: pd.DataFrame, key: str, column: str, plural: str, hint: str = "") -> None:
    """Refuse rows of one `key`, a game's title or a turn, that disagree on a `column`."""
    first = rows.groupby(key)[["row", column]].transform("first")
    refuse(
        f"rows {first['row'][row]} and {row} give {rows[key][row]} two {plural}, "
        f"{first[column][row]} and {rows[column][row]}{hint}"
        for row in rows.index[rows[column] != first[column]]
    )


def _session_hint(sheet: Sheet) -> str:
    is_known = sheet.is_dryad or "session" in sheet.columns
    return "" if is_known else " (if ids repeat between lab sessions, give --column session=NAME)"


def _turns(rows: pd.DataFrame) -> pd.Series:
    return "player " + rows["player"] + " in round " + rows["period"].astype(str) + " of " + rows["title"]


def _qualified(session: pd.Series, name: pd.Series) -> pd.Series:
    return name.mask(session != "", session + "/" + name)


def _any_within(keys: pd.Series, flags: pd.Series) -> pd.Series:
    """For each row, whether any row with the same key has its flag set."""
    return flags.groupby(keys).transform("any")


def _id_order(ids: pd.Series) -> pd.Series:
    """The place of each id: numbers by size, and then names."""
    numbers = sorted(filter(str.isdecimal, set(ids)), key=lambda number: (len(number), number))
    names = sorted(set(ids).difference(numbers))
    return ids.map({name: place for place, name in enumerate(numbers + names)})


def _numbered(places: pd.Series, within: list[pd.Series]) -> pd.Series:
    """The different `places` of each part of the table, numbered from 0 in their order."""
    return places.groupby(within).rank(method="dense").astype(int) - 1


def _usual(values: pd.Series) -> int:
    """The commonest value, and the largest of several."""
    return int(values.mode().max())
