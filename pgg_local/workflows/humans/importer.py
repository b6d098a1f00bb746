"""Games that people played, settled under their lab's rules and written as a run folder."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from pgg_local.analysis.humans import HUMAN, NAMED, PEOPLE, UNNAMED, published
from pgg_local.columns import lineup
from pgg_local.config.compose import compose
from pgg_local.config.files import naming
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.game.state import places
from pgg_local.play.design import GameKey
from pgg_local.play.game import NOT_ASKED, Choice, Decision, Round
from pgg_local.play.prompts import Prompts
from pgg_local.reporting.exports import csv
from pgg_local.reporting.words import counted, listed
from pgg_local.store import manifest, tables
from pgg_local.store.folder import HUMANS, ImportedFolder, run_name
from pgg_local.store.tables import GameRows, Record, StoredGame, run_columns
from pgg_local.workflows.humans.groups import read_games
from pgg_local.workflows.humans.sheet import Sheet, read_sheet

# What a table holds of people's moves. An import's hash is taken over these, so a further one makes it another import.
_RULE_COLUMNS = ("multiplier", "endowment", "rounds", "players", "variations")
_TURN_COLUMNS = ("condition", "pairing", "game", "length", "round", "seat", "disposition", "finished", "contribution")
_DECISION_COLUMNS = (*_TURN_COLUMNS, "pool", "gain", "total", "punishment_sent", "punishment_received")
_ACTION_COLUMNS = (*_TURN_COLUMNS, "stage", "target", "target_contribution", "value")
_STRANGER_COLUMNS = (*_DECISION_COLUMNS, "role", "group", "belief")
_OF_PEOPLE: Record = {"wording": "lab", "decoding": HUMAN, "model": PEOPLE, "estimator": "plain"}
_OF_PEOPLE |= dict.fromkeys(("scripted", "truncated", "failed", "forced_close"), False)
_TURN = ["study", "game", "round", "seat"]
# The stages that a lab's game may have. In one that it lacks, no seat has an answer.
_STAGES = ("believe", "contribute", "pay_belief", "punish")
# The data of the published experiments settle neither of these.
_OPEN_RULES = ("punish.capped", "feedback")
# Stata's floats, and files that keep six significant digits, are off by less than this.
_LEAST_TOLERANCE = 0.001
_MOST_ENDOWMENT = 100


class LabGame(NamedTuple):
    """The rounds of a game that people played, and the seats of each group in each of them."""

    rounds: list[Round]
    groups: list[list[list[int]]]

    def matching(self, round: int) -> list[list[int]]:
        return self.groups[round - 1]

    def add_round(self, moves: Sequence[Record]) -> None:
        """Add each seat's row of decisions, which also has the `points` that it put on each target."""
        members = defaultdict(list)
        for seat, move in enumerate(moves):
            members[move.get("group") or 0].append(seat)
        groups = [members[number] for number in sorted(members)]
        played = {stage: [NOT_ASKED] * len(moves) for stage in _STAGES}
        for group in groups:
            for seat in group:
                move, points = moves[seat], moves[seat]["points"]
                aimed = [(place, other) for place, other in enumerate(places(group, seat)) if other in points]
                played["punish"][seat] = Decision(tuple(Choice(points[other], target=place) for place, other in aimed))
                played["contribute"][seat] = Decision((Choice(move["contribution"]),))
                if move.get("belief") is not None:
                    played["believe"][seat] = Decision((Choice(move["belief"]),))
        self.rounds.append(played)
        self.groups.append(groups)


def lab_games(moves: list[Any], punishments: list[Any]) -> dict[tuple[str, int], LabGame]:
    """By study and number, the games in the rows of a table of decisions and of one of punishments."""
    turn_of = itemgetter(*_TURN)
    points: dict[object, dict[int, int]] = defaultdict(dict)
    for row in punishments:
        points[turn_of(row)][row["target"]] = row["value"]
    games: dict[tuple[str, int], LabGame] = {}
    for (study, number, _), seats in groupby(sorted(moves, key=turn_of), itemgetter("study", "game", "round")):
        game = games.setdefault((study, number), LabGame([], []))
        game.add_round([move | {"points": points[turn_of(move)]} for move in seats])
    return games


def human_config(game: Mapping[str, Any], keys: Sequence[str] = ()) -> Config:
    """The study `ingroup` with the `game.*` keys of an import, in which the others may also be called human."""
    conditions = [HUMAN, UNNAMED, NAMED] if "punish" in game["stages"] else [HUMAN]
    rules = [f"game.{key}={json.dumps(value)}" for key, value in game.items()]
    return compose(["study=ingroup", f"conditions=[{','.join(conditions)}]", *rules, *keys])


def study_config(study: Record, keys: Sequence[str] = ()) -> Config:
    """The config of an imported study's first game."""
    return human_config(study["game"] | {"population": study.get("populations", [None])[0]}, keys)


def prompts_by_game(config: Config, study: Record) -> list[Prompts]:
    """For each game of an imported study, its rules and texts. Those of strangers have the size of its population."""
    sizes = study.get("populations", [None] * study["games"])
    games = {size: config.game.model_copy(update={"population": size}) for size in sizes}
    by_size = {size: Prompts(config.model_copy(update={"game": game})) for size, game in games.items()}
    return [by_size[size] for size in sizes]


def import_humans(
    path: Path,
    out: Path,
    stated: Mapping[str, Any],
    columns: Mapping[str, str] | None = None,
    worksheet: str | None = None,
) -> Record:
    """Write the games in a file as the run folder `out`, and return what its run.json says of them.

    The user gave the `game.*` keys that are `stated`, the names of some `columns`, and the `worksheet`.
    """
    human_config(published().rules | dict(stated))  # So that a rule is refused before a move that breaks it.
    with naming(path):
        sheet = read_sheet(path, columns or {}, worksheet)
        rules = _LabRules(sheet, stated)
        rows, points = read_games(sheet, rules.values["endowment"], rules.values["punish.most"])
        studies = rules.studies(rows)
        decisions, actions = _settle(studies, rows, points)
        rules_used = [rules.describe(name, study["game"]) for name, study in studies.items()]
        payoffs_checked = _check_payoffs(sheet, rows, decisions, rules_used)
    people = _participants(rows)
    content = json.dumps([studies, people.values.tolist(), decisions, actions], sort_keys=True)
    source = {
        "kind": HUMANS,
        **_description(path, sheet, studies),
        "sha256": hashlib.sha256(content.encode()).hexdigest(),
        "studies": studies,
        "games": rows["title"].nunique(),
        "decisions": len(decisions),
        "notes": [*_columns_used(sheet), *sheet.notes, *rules_used, payoffs_checked],
    }
    other = next(out.glob("[!.]*"), None)
    if other and not manifest.exists(out):
        raise UserError(f"{out} holds {other.name} but is not a run folder. Choose a new or empty --out.")
    folder = ImportedFolder(out, source)
    parquet = {
        tables.IMPORTED_DECISIONS: pa.Table.from_pylist(decisions, folder.decision_schema),
        tables.IMPORTED_ACTIONS: pa.Table.from_pylist(actions, folder.action_schema),
    }
    folder.write(parquet, {"participants.csv": csv(people)})
    return source


def _participants(rows: pd.DataFrame) -> pd.DataFrame:
    """The file's own ids for each game and seat."""
    people = rows.drop_duplicates(["title", "seat"]).sort_values(["strangers", "punishes", "game", "seat"])
    city = people["city"].astype(object).where(people["city"] != "", None)
    return people.assign(group=people["name"], city=city)[["study", "game", "seat", "group", "player", "city"]]


def _columns_used(sheet: Sheet) -> Iterator[str]:
    if sheet.is_dryad:
        return
    names = [name if name == role else f"{name} as {role}" for role, name in sheet.columns.items()]
    yield f"Columns read: {', '.join(names)}."
    if sheet.unread:
        yield f"These columns are not read: {', '.join(sheet.unread)}."


def _settle(studies: Record, rows: pd.DataFrame, points: pd.DataFrame) -> tuple[list[Record], list[Record]]:
    """The rows of the tables of decisions and of actions, with the gains that the rules give."""
    moves = rows.drop_duplicates("turn").to_dict("records")
    games = lab_games(moves, points[[*_TURN, "target", "value"]].to_dict("records"))
    cities = rows.groupby(["study", "game"])["city"].first()
    builder = cache(GameRows)
    decisions, actions = [], []
    for name, study in studies.items():
        columns = _STRANGER_COLUMNS if "populations" in study else _DECISION_COLUMNS
        players = study["game"]["players"]
        for number, prompts in enumerate(prompts_by_game(study_config(study), study)):
            played = games[name, number]
            key = GameKey(HUMAN, "N" * players, prompts.config.wordings[0], number)
            game = StoredGame(key, played.rounds, len(played.rounds), played.matching)
            shared = _select(run_columns(prompts.config), _RULE_COLUMNS) | _OF_PEOPLE
            shared |= {"study": name, "lineup": lineup([PEOPLE] * players)}
            city = {"city": cities[name, number] or None}
            decisions += [shared | _select(row, columns) | city for row in builder(prompts).decisions(game)]
            punishments = [row for row in builder(prompts).actions(game) if row["stage"] == "punish"]
            actions += [shared | _select(row, _ACTION_COLUMNS) | {"target_has_own_name": False} for row in punishments]
    return decisions, actions


def _select(row: Record, columns: Sequence[str]) -> Record:
    return {name: row.get(name) for name in columns}


def _description(path: Path, sheet: Sheet, studies: Mapping[str, Record]) -> Record:
    """The words with which a report names and credits the games."""
    credit, title = run_name(path), f"The human games in {run_name(path)}"
    if sheet.is_dryad:
        credit, title = published().credit, "The human games of Herrmann, Thöni and Gächter"
    elif sheet.is_fischbacher:
        credit, title = published().strangers.credit, "The human games of Fischbacher and Gächter"
    played = " ".join(sentence for name, study in studies.items() for sentence in _how_played(name, study))
    methods = f"We reanalysed games that people played, from {credit}. {played} We computed the gains from the moves."
    return {"title": title, "credit": credit, "methods": methods, "public": sheet.is_dryad or sheet.is_fischbacher}


def _how_played(name: str, study: Record) -> Iterator[str]:
    """The sentences of the methods on one study."""
    game, games = study["game"], study["games"]
    rules = f"{game['rounds']} rounds of {game['endowment']} points with a multiplier of {game['multiplier']:g}"
    if "populations" in study:
        sizes = listed(map(str, sorted(set(study["populations"]))), "or")
        who = f"{counted(games, 'population')} of {sizes}"
        yield f"In groups of {game['players']} that changed between rounds, {who} played {rules}."
        yield "A whole population counts as one game."
    else:
        who = f"{counted(games, 'fixed group')} of {game['players']}"
        yield f"{name.replace('_', ' ').capitalize()}, {who} played {rules}."
    if "believe" in game["stages"]:
        yield "Each player also guessed the others' mean contribution. Any pay for that is left out."
    if "punish" in game["stages"]:
        cap = ", and we took it that a target lost at most that round's gain" if game["punish.capped"] else ""
        yield f"A player could put up to {game['punish.most']} points on each other player."
        yield f"A point cost its sender {game['punish.cost']:g} and its target {game['punish.impact']:g}{cap}."


class _LabRules:
    """An option, a published experiment and a column may each give a rule, and must agree. Any other is assumed."""

    def __init__(self, sheet: Sheet, stated: Mapping[str, Any]) -> None:
        self._sheet, self._stated = sheet, stated
        known = published().strangers.rules if sheet.is_fischbacher else published().rules
        self.values, self._origins = published().rules | known | dict(stated), dict.fromkeys(stated, "given")
        if sheet.is_dryad or sheet.is_fischbacher:
            for key in sorted(known.keys() - _OPEN_RULES):
                self._take(key, known[key], "published")
        if sheet.has("endowment").any():
            sheet.wholes("endowment", _MOST_ENDOWMENT, where=sheet.has("endowment"))
            self._take("endowment", int(self._constant("endowment")), f"column {sheet.columns['endowment']}")
        if sheet.has("multiplier").any():
            self._take("multiplier", self._constant("multiplier"), f"column {sheet.columns['multiplier']}")

    def studies(self, rows: pd.DataFrame) -> dict[str, Record]:
        """For each study, its number of games, its `game.*` keys, and the sizes of any populations."""
        if not rows["punishes"].any() and any(key.startswith("punish.") for key in self._stated):
            raise UserError("it holds no punishment. Add the columns target and punishment, or leave out its terms.")
        if rows["punishes"].all() and self.values["feedback"] == "pool":
            raise UserError("a player who punishes sees what each other gave. Leave out --feedback.")
        studies = {}
        for (strangers, punishes, name), study in rows.groupby(["strangers", "punishes", "study"]):
            players = int(study.groupby("meeting")["seat"].nunique().max())
            sizes = study.groupby("game")["seat"].nunique()
            self._take_mpcr(players)
            first = ["believe"] if study["belief"].notna().any() else []
            game = self.values | {"players": players, "rounds": int(study["round"].max())}
            game["stages"] = [*first, "contribute", "punish"] if punishes else [*first, "contribute"]
            unused = "feedback" if punishes else "punish."
            game = {key: value for key, value in game.items() if not key.startswith(unused)}
            studies[str(name)] = {"games": len(sizes), "game": game}
            if strangers:
                studies[str(name)]["populations"] = sizes.tolist()
        return studies

    def describe(self, study: str, game: Mapping[str, Any]) -> str:
        """A sentence with each rule of a game, and where it came from."""
        rules = [f"players {game['players']}", f"rounds {game['rounds']}"]
        for key, value in game.items():
            if key not in ("players", "rounds", "stages"):
                shown = f"{value:g}" if isinstance(value, float) else str(value).lower()
                rules.append(f"{key.removeprefix('punish.')} {shown} ({self._origins.get(key, 'assumed')})")
        return f"Rules {study.replace('_', ' ')}: {', '.join(rules)}."

    def _constant(self, role: str) -> float:
        """The rule in a column, on which all rows that have it must agree."""
        values = self._sheet.numbers(role).drop_duplicates()
        if len(values) > 1:
            quotes = ", and ".join(self._sheet.quote(role, row) for row in values.index[:2])
            raise UserError(
                f"{quotes}. An import has one {role} for all players and rounds. If it differs between groups, import "
                "each kind from a file of its own."
            )
        return float(values.iloc[0])

    def _take(self, key: str, value: object, origin: str) -> None:
        if key in self._origins and self.values[key] != value:
            flag = key.removeprefix("punish.")
            raise UserError(
                f"{value} ({origin}) does not fit the {flag} {self.values[key]} ({self._origins[key]}). "
                f"Leave out --{flag}, or leave a column unread, as with --column mpcr=."
            )
        self.values[key], self._origins[key] = value, origin

    def _take_mpcr(self, players: int) -> None:
        """The marginal per capita return is the multiplier over the players. A file may round it, as 0.53 for 1.6/3."""
        if self._sheet.has("mpcr").any():
            mpcr = self._constant("mpcr")
            is_rounded = abs(self.values["multiplier"] / players - mpcr) <= min(_tolerance([mpcr]), 0.005)
            if not (is_rounded and "multiplier" in self._origins):
                self._take("multiplier", float(Decimal(str(mpcr)) * players), f"column {self._sheet.columns['mpcr']}")


def _check_payoffs(sheet: Sheet, rows: pd.DataFrame, decisions: list[Record], rules: Sequence[str]) -> str:
    """Refuse a file whose payoffs are neither our gains under `rules` nor their totals. Else say what was checked."""
    payoffs = sheet.numbers("payoff")
    if not payoffs.any():  # oTree exports a payoff of 0 where an app sets none.
        return "The gains are not checked, since no column of payoffs was found, or it holds nothing but 0."
    settled = pd.DataFrame(decisions).set_index(_TURN)[["gain", "total"]]
    ours, tolerance = rows.join(settled, on=_TURN).loc[payoffs.index, ["gain", "total"]], _tolerance(payoffs)
    is_wrong = ours.sub(payoffs, axis=0).abs() > tolerance + 1e-9
    wrong = ours["gain"][is_wrong["gain"]]
    if len(wrong) and is_wrong["total"].any():
        raise UserError(
            f"{sheet.quote('payoff', wrong.index[0])}, where these rules give {wrong.iloc[0]:g}, and {len(wrong):,} of "
            f"{len(ours):,} rows differ. {' '.join(rules)} Give the lab's rules as options (see --help). If "
            f"{payoffs.name} is not the round's gain in points, give --column payoff=NAME, or no NAME for none."
        )
    checked = f"{'running totals' if len(wrong) else 'gains'} agree with the column {payoffs.name}"
    return f"The {checked} in all {len(ours):,} rows that have it, within {tolerance:g}."


def _tolerance(values: Iterable[float]) -> float:
    """What rounding may have changed in a column: half of the last decimal place that any of its values uses."""
    shortened = [Decimal(f"{value:.6g}").normalize() for value in values]  # A float stores 19.8 as 19.79999923.
    places = max(0, *(-int(value.as_tuple().exponent) for value in shortened))
    return max(0.5 / 10.0**places, _LEAST_TOLERANCE)
