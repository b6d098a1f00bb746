"""From the rows of a table to whole games. Every gap, duplicate and impossible value is named.

A game is a fixed group, or a population of strangers. The frame `rows` has a row for each of the file's, by its number.
Three of its columns hold what messages call a thing, and so tell it from the others: `title` for a game, `meeting` for
a group in one round, and `turn` for a player in one round. A `period` is a round as the file numbers it.
"""

import re
from collections.abc import Iterator

import pandas as pd

from pgg_local.analysis.humans import STRANGER_STUDIES, STUDIES, published
from pgg_local.errors import UserError
from pgg_local.workflows.humans.sheet import Sheet, refuse

_MOST_ROUNDS, _MOST_PLAYERS = 1000, 32
_PUNISHMENT_WORDS = re.compile(r"punish|sanction|deduct|(?<![a-z])pun(?![a-z])")
_SESSION_WORDS = re.compile("sess|treat|condition")


def read_games(sheet: Sheet, endowment: int, most: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table's rows, and the points on each target, with the columns of a run's tables. `most` is the most points."""
    rows = _dryad_groups(sheet) if sheet.is_dryad else _lab_groups(sheet)
    rows = rows.assign(row=rows.index, met=rows["name"], strangers=False, order=_file_order(rows))
    rows["player"], rows["city"] = sheet.ids("player"), sheet.texts("city")
    rows["period"] = rows["round"] = sheet.wholes("round", _MOST_ROUNDS)
    rows["contribution"] = sheet.wholes("contribution", endowment, " (see --endowment)")
    rows["meeting"] = rows["title"] + " in round " + rows["period"].astype(str)
    if rows["period"].min() == 0:
        sheet.notes.append("The file's round 0 is read as round 1. If it was practice, take it out.")
        rows["round"] += 1
    if not sheet.is_dryad and _players_change_groups(rows):
        rows = _follow_players(rows)
    rows["turn"] = _turns(rows)
    _refuse_two(rows, "title", "city", "cities")
    _refuse_two(rows, "turn", "met", "groups")
    _refuse_two(rows, "turn", "contribution", "contributions", _session_hint(sheet))

    rows["punishes"] = rows["session"] == "P" if sheet.is_dryad else _punishes(sheet, rows)
    rows["study"] = rows["punishes"].map(STUDIES).mask(rows["strangers"], rows["punishes"].map(STRANGER_STUDIES))
    for _, study in rows.groupby("study"):
        _refuse_gaps(study.drop_duplicates("turn"), sheet.is_dryad)
    rows["game"] = _numbered(rows.groupby("title")["order"].transform("min"), rows["study"])
    rows["seat"] = _numbered(_id_order(rows["player"]), rows["title"])
    rows["group"] = _numbered(_id_order(rows["met"]), rows["title"], rows["round"])
    rows["belief"] = _beliefs(sheet, rows, endowment)
    if sheet.is_dryad:
        return rows, _dryad_points(sheet, rows, endowment, most)
    if not sheet.is_nonzero("payoff").any():  # Payoffs would show the faults that this looks for.
        _refuse_unread_columns(sheet, rows)
    return rows, _lab_points(sheet, rows, most)


def _lab_groups(sheet: Sheet) -> pd.DataFrame:
    """The group of each row. Those with no move leave the sheet: oTree also exports groups that were only opened."""
    # A spreadsheet saves merged cells as blanks below the first.
    session, group = sheet.ids("session", where=bool(sheet.has("session").any())), sheet.ids("group")
    qualified = _qualified(session, group)
    is_played = sheet.has("contribution").groupby(qualified).transform("any")
    if not is_played.any():
        raise UserError("it holds no contribution. Name their column: --column contribution=NAME.")
    if not is_played.all():
        names = ", ".join(sorted(set(qualified[~is_played])))
        sheet.notes.append(f"These groups have no contribution at all, and are left out: {names}.")
    sheet.cells = sheet.cells[is_played]
    name = qualified if qualified[is_played].nunique() > group[is_played].nunique() else group
    return pd.DataFrame({"session": session, "name": name, "title": "group " + name})[is_played]


def _dryad_groups(sheet: Sheet) -> pd.DataFrame:
    """The groups of Herrmann, Thöni and Gächter, whose ids repeat between their two experiments."""
    experiment, name = sheet["p"].str.lower().map({"n-experiment": "N", "p-experiment": "P"}), sheet.ids("group")
    sheet.refuse_cells("p", experiment.isna(), "not N-experiment or P-experiment")
    title = "group " + name + " of the " + experiment + "-experiment"
    return pd.DataFrame({"session": experiment, "name": name, "title": title})


def _players_change_groups(rows: pd.DataFrame) -> bool:
    turns = rows.drop_duplicates(["meeting", "player"])
    groups, at_once = turns.groupby("title"), turns.groupby(["session", "player", "round"]).size()
    are_whole = (groups.size() == groups["player"].nunique() * groups["round"].max()).all()
    # An id that is in two groups at once follows no person. In groups that are not whole, a few may be typos.
    are_numbered_within_groups = (at_once.max() if are_whole else _usual(at_once)) > 1
    return not are_numbered_within_groups and bool(turns.groupby(["session", "player"])["title"].nunique().max() > 1)


def _follow_players(rows: pd.DataFrame) -> pd.DataFrame:
    """Make one game of all who may have met: a lab session if the file names any, or else a circle of meetings."""
    person, circle = rows.groupby(["session", "player"]).ngroup(), rows["order"]
    while True:  # The lowest number spreads through each circle.
        spread = circle.groupby(person).transform("min").groupby(rows["meeting"]).transform("min")
        if spread.equals(circle):
            break
        circle = spread
    mixes = person.groupby(circle).transform("nunique") > person.groupby(rows["meeting"]).transform("nunique")
    is_whole_session = (rows["session"] != "") & mixes.groupby(rows["session"]).transform("any")
    strangers = is_whole_session | mixes.groupby(circle).transform("any")
    number = circle.rank(method="dense").astype(int).astype(str)
    name = rows["session"].where(is_whole_session, _qualified(rows["session"], number))
    return rows.assign(name=name, title=("group " + name).mask(strangers, "population " + name), strangers=strangers)


def _refuse_gaps(turns: pd.DataFrame, is_dryad: bool) -> None:
    """The games of a study have one length, their groups have one size, and each player has every round."""
    members = turns.groupby("meeting")["player"].agg(players="size", ids=lambda ids: ", ".join(sorted(ids)[:12]))
    last, size = _usual(turns.groupby("title")["period"].max()), _usual(members["players"])
    if is_dryad:
        last, size = published().rules["rounds"], published().rules["players"]
    late = turns[turns["period"] > last].drop_duplicates("title")
    _refuse(late, "{title} goes on to round {period}, where the other groups end at {last}", last=last)
    periods = pd.Series(range((turns["period"] - turns["round"]).min() + 1, last + 1), name="period")
    due = _turns(turns[["title", "player"]].drop_duplicates().merge(periods, how="cross"))
    refuse("there is no row for " + due[~due.isin(turns["turn"])])
    uneven = members[members["players"] != size].reset_index()
    _refuse(uneven, "{meeting} has {players} players ({ids}), where the other groups have {size}", size=size)
    if not 2 <= size <= _MOST_PLAYERS:
        refuse([f"the groups are of size {size}, and a game needs from 2 to {_MOST_PLAYERS} players"])


def _punishes(sheet: Sheet, rows: pd.DataFrame) -> pd.Series:
    """Whether each row's game has punishment. In other games the column `punishment` may be empty or hold 0."""
    roles = sheet.target_roles or ["punishment"]
    filled = pd.concat(map(sheet.has, roles), axis=1).sum(axis=1)
    nonzero = pd.concat(map(sheet.is_nonzero, roles), axis=1).sum(axis=1)
    aims = filled > 0 if sheet.target_roles else sheet.has("target") | (nonzero > 0)
    punishes = aims.groupby(rows["title"]).transform("any")
    # A blank means no points. A group with nothing but blanks may instead have had no punishment stage.
    blank = rows["title"][filled.groupby(rows["title"]).transform("max") == 0]
    writes_zeros = (filled > nonzero)[aims].any()
    is_unclear = (aims.any() and not writes_zeros) if sheet.target_roles else writes_zeros
    unclear = blank if sheet.target_roles else blank[punishes]
    if is_unclear and len(unclear):
        raise UserError(
            f"every punishment of {unclear.iloc[0]} is blank, so it is not clear whether it could punish. "
            "Write 0 if it could. Otherwise import it from a file without those columns."
        )
    due = len(roles) - 1 if sheet.target_roles else 1  # Where each player has a column, its own is no target.
    if (punishes & (filled < due)).any():
        sheet.notes.append("A blank punishment is read as 0 points.")
    return punishes


def _pairs(rows: pd.DataFrame) -> pd.DataFrame:
    """Each turn with each `other` player of its group, whose seat is the `target`, and with what that one `gave`."""
    turns, names = rows.drop_duplicates("turn"), {"player": "other", "seat": "target", "contribution": "gave"}
    others = turns[["meeting", *names]].rename(columns=names)
    return turns.merge(others).query("seat != target").sort_values(["row", "target"])


def _lab_points(sheet: Sheet, rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """Punishment has a column for each target or a row for each. One row with no target stands for no points at all."""
    aims = (sheet.has("target") | sheet.is_nonzero("punishment")).groupby(rows["turn"]).transform("any")
    rows = rows.assign(other=sheet.ids("target", where=aims), value=_points(sheet, "punishment", most))
    rows["first"] = rows.groupby(["turn", "other"])["row"].transform("first")
    _refuse(rows.query("first != row"), "rows {first} and {row} are both for {turn}" + _session_hint(sheet))
    punishing = rows[rows["punishes"]]
    aimed = pd.concat(_points_by_column(sheet, punishing, most)) if sheet.target_roles else rows[aims]
    pairs = _pairs(punishing.drop(columns=["other", "value"]))
    aimed = aimed.merge(pairs[["turn", "other", "target"]], how="left")
    _refuse(aimed[aimed["target"].isna()], "row {row} has target {other}, which is no other player of {meeting}")
    points = pairs.merge(aimed[["turn", "other", "value"]], how="left")
    is_missing = points["value"].isna() & points["turn"].isin(aimed["turn"])
    _refuse(points[is_missing], "{turn} has no row for target {other}, not even one of 0")
    return points.assign(value=points["value"].fillna(0).astype(int))


def _points_by_column(sheet: Sheet, rows: pd.DataFrame, most: int) -> Iterator[pd.DataFrame]:
    """A column's number is its target's position in the group or, where the file has none, the target's id."""
    rows = rows.assign(role="target " + sheet.ids("position", where=False).where(sheet.has("position"), rows["player"]))
    unclear = rows.index[~rows["role"].isin(sheet.target_roles) | rows.duplicated(["meeting", "role"])]
    if len(unclear):
        raise UserError(
            f"the columns {', '.join(sheet.columns[role] for role in sheet.target_roles)} do not tell who punishes the "
            f"player of row {unclear[0]}. Their numbers must be the players' ids, or those of --column position=NAME."
        )
    for role in sheet.target_roles:
        other = rows["meeting"].map(rows[rows["role"] == role].set_index("meeting")["player"])
        is_aimed = other.notna() & (rows["role"] != role)
        sheet.refuse_cells(role, sheet.is_nonzero(role)[rows.index] & ~is_aimed, "which is aimed at no other player")
        yield rows.assign(other=other, value=_points(sheet, role, most))[is_aimed]


def _points(sheet: Sheet, role: str, most: int) -> pd.Series:
    return sheet.wholes(role, most, " (see --most)", where=sheet.is_nonzero(role))


def _dryad_points(sheet: Sheet, rows: pd.DataFrame, endowment: int, most: int) -> pd.DataFrame:
    """The Dryad file names no target: a player's rows are for the others in ascending order of their ids."""
    pairs, punishes = _pairs(rows), rows["punishes"]
    turns = pairs.groupby("turn").agg(row=("row", "first"), punishes=("punishes", "first"), given=("gave", list))
    turns["said"] = sheet.wholes("otherscontribution", endowment).groupby(rows["turn"]).agg(list)
    differs = turns["said"].map(sorted) != turns["given"].map(sorted)
    _refuse(
        turns[differs | (turns["punishes"] & (turns["said"] != turns["given"]))].sort_values("row").reset_index(),
        "the rows of {turn} (from row {row}) have otherscontribution {said}, where the others gave {given}. One is "
        "missing, doubled, changed or out of the downloaded order, which is all that tells the targets",
    )
    sheet.refuse_cells("punishment", sheet.is_nonzero("punishment") & ~punishes, "but the N-experiment had none")
    rows = rows.assign(nth=rows.groupby("turn").cumcount(), value=sheet.wholes("punishment", most, where=punishes))
    points = pairs.assign(nth=pairs.groupby("turn").cumcount()).merge(rows[punishes][["turn", "nth", "value"]])
    if "recpun" in sheet.columns:
        rows = rows.join(points.groupby(["meeting", "other"])["value"].sum().rename("sent"), on=["meeting", "player"])
        rows["recpun"] = sheet.wholes("recpun", most * _MOST_PLAYERS, where=punishes)
        wrong = rows.query("punishes and recpun != sent")
        _refuse(wrong, "row {row} has recpun {recpun}, but the others put {sent:g} on {turn}")
    return points


def _beliefs(sheet: Sheet, rows: pd.DataFrame, endowment: int) -> pd.Series | None:
    """Only those of strangers are read. A table of partners gives the same import with them and without."""
    strangers = rows["strangers"]
    if not (sheet.has("belief") & strangers).any():
        sheet.columns.pop("belief", None)
        return None
    beliefs = sheet.wholes("belief", endowment, " (to leave the beliefs unread, give --column belief=)", strangers)
    _refuse_two(rows.assign(belief=beliefs)[strangers], "turn", "belief", "beliefs")
    return beliefs.astype(object).where(strangers, None)


def _refuse_unread_columns(sheet: Sheet, rows: pd.DataFrame) -> None:
    """A game with punishment must not pass for one without, nor two treatments' groups of one id for one group."""
    for column in filter(_PUNISHMENT_WORDS.search, sheet.unread):
        if not rows["punishes"].any() and sheet.cells[column].str.fullmatch(r"-?[0.,]*[1-9][\d.,]*").any():
            raise UserError(
                f"it has the column {column}, which does not tell who punished whom. Give a row for each target, with "
                "--column target=NAME --column punishment=NAME. If the game had no punishment, remove the column."
            )
    for column in filter(_SESSION_WORDS.search, sheet.unread):
        players = rows.assign(kind=sheet.cells[column]).query("round == 1").drop_duplicates("turn")
        for title, kinds in players.groupby("title")["kind"]:
            if kinds.nunique() > 1 and kinds.value_counts().min() > 1:
                raise UserError(
                    f"the players of {title} differ in the column {column}, so they may be several groups. "
                    f"If so, give --column session={column}. Otherwise remove the column."
                )


def _refuse(rows: pd.DataFrame, problem: str, **values: int | str) -> None:
    """Stop if there are any `rows`. Their columns and `values` fill the braces in `problem`."""
    refuse(problem.format_map(row) for row in rows.assign(**values).to_dict("records"))


def _refuse_two(rows: pd.DataFrame, owner: str, column: str, plural: str, hint: str = "") -> None:
    """Refuse rows that disagree on a `column`, of which each `owner`, a game or a turn, has one value."""
    first = rows.groupby(owner)[["row", column]].transform("first")
    rows = rows.assign(owner=rows[owner], first=first["row"], old=first[column], new=rows[column]).query("old != new")
    _refuse(rows, "rows {first} and {row} give {owner} two {plural}, {old} and {new}" + hint, plural=plural)


def _session_hint(sheet: Sheet) -> str:
    is_known = sheet.is_dryad or "session" in sheet.columns
    return "" if is_known else " (if ids repeat between lab sessions, give --column session=NAME)"


def _turns(rows: pd.DataFrame) -> pd.Series:
    return "player " + rows["player"] + " in round " + rows["period"].astype(str) + " of " + rows["title"]


def _qualified(session: pd.Series, name: pd.Series) -> pd.Series:
    return name.mask(session != "", session + "/" + name)


def _file_order(rows: pd.DataFrame) -> pd.Series:
    """The place of each row, once those of each group stand together."""
    return rows.groupby("title", sort=False).ngroup().rank(method="first")


def _id_order(ids: pd.Series) -> pd.Series:
    """The place of each id: numbers by size, and then names."""
    numbers = sorted(filter(str.isdecimal, set(ids)), key=lambda number: (len(number), number))
    return ids.map({name: place for place, name in enumerate(numbers + sorted(set(ids).difference(numbers)))})


def _numbered(places: pd.Series, *within: pd.Series) -> pd.Series:
    """The different `places` of each part of the table, numbered from 0 in their order."""
    return places.groupby(list(within)).rank(method="dense").astype(int) - 1


def _usual(values: pd.Series) -> int:
    """The commonest value, and the largest of several."""
    return int(values.mode().max())
