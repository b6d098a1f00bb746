"""The section that shows a sample of games, round by round. viewer.js draws it."""

import json
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, takewhile, zip_longest
from typing import Any

import pandas as pd

from pgg_local.analysis.games import groups, in_order
from pgg_local.caveats import Caveat
from pgg_local.engines.messages import Message
from pgg_local.errors import UserError
from pgg_local.game.state import Field
from pgg_local.play.design import GameKey
from pgg_local.play.game import Choice, Decision, Game
from pgg_local.reporting import words
from pgg_local.reporting.blocks import Content, Viewer, for_the_report
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.store.folder import RunFolder

# These keep the page small, whatever the size of the run. Every pairing gets one game, even beyond them.
_CHARACTERS, _SAMPLES, _SEATS, _ROUNDS = 2_000_000, 12, 4, 100
_FLAGS = {"failed": "failed reply", "truncated": "reasoning cut off", "forced_close": "thought closed before its end"}
_GAME = ["pairing", "wording", "game"]

Record = dict[Any, Any]


@for_the_report("Games")
def section(report: Report) -> Iterator[Content]:
    ours_first = sorted(report.ordered, key=lambda experiment: not experiment.run.played)
    played = [experiment for experiment in ours_first if len(experiment.decisions)]
    samples = []
    for experiment in played:
        room, pairings = _CHARACTERS // len(played), experiment.decisions["pairing"].nunique()
        for count, pick in enumerate(_picks(experiment)):
            if count >= pairings and (room < 0 or count >= _SAMPLES):
                break
            sample = _Sample(experiment, pick)
            samples.append(sample.content(report.heading(experiment)))
            room -= len(json.dumps(samples[-1]))
            if sample.altered:
                why = f"the templates in {experiment.run.name}/run.json no longer give those sent."
                yield Caveat("Prompts not shown", why)
    text = "Games of every pairing under two conditions, from one seat's point of view."
    text += " The grey notes show the other seats' answers, even those that this seat was not told."
    if any(sample["paired"] for sample in samples):
        text += " Paired games share their random numbers, and the rounds in which their moves differ are marked."
        text += " Bars are the probabilities of the legal answers in order, with the one drawn in orange."
    if any(experiment.decisions["seat"].max() >= _SEATS or experiment.rounds > _ROUNDS for experiment in played):
        text += f" Only the first {_SEATS} seats and {_ROUNDS} rounds are here; the transcript command shows any."
    if samples:
        yield text
        yield Viewer(samples)


def _picks(experiment: Experiment) -> list[Record]:
    """The first game of each pairing, and where games are paired the one that differs most; then other wordings."""
    means = experiment.seats.query("finished").groupby([*_GAME, "condition"])[experiment.outcome.name].mean()
    games = means.groupby(_GAME).agg(["size", "min", "max"]).reset_index()
    games = games[games["size"] == games.groupby(_GAME[:2])["size"].transform("max")]
    queues = []
    for _, rows in groups(games.assign(gap=(games["max"] - games["min"]).fillna(0)), ["pairing"]):
        firsts = rows.drop_duplicates("wording")[_GAME].to_dict("records")
        (widest,) = rows.nlargest(1, "gap")[_GAME].to_dict("records")
        if experiment.keys["decoding"] == "exact" and widest not in firsts:
            firsts.insert(1, widest | {"why": " (differs most)"})
        queues.append(firsts)
    return list(filter(None, chain.from_iterable(zip_longest(*queues))))


class _Sample:
    """One game number of one pairing and wording, under every condition. Each message is stored once."""

    def __init__(self, experiment: Experiment, pick: Record) -> None:
        self.experiment = experiment
        self.key, self.why = [pick[name] for name in _GAME], pick.get("why", "")
        self.shown = range(min(experiment.keys["players"], _SEATS))
        self.messages: dict[Message, int] = {}
        self.moves: dict[tuple[Any, ...], int] = {}
        self.altered = False

    def content(self, heading: str) -> Record:
        experiment, frame = self.experiment, self.experiment.decisions
        pairing, wording, game = self.key
        chosen = (frame["game"] == game) & (frame["pairing"] == pairing) & (frame["wording"] == wording)
        rows = frame[chosen & (frame["round"] <= _ROUNDS)].sort_values(["round", "seat"])
        models = rows.drop_duplicates("seat")["model"]
        title = f"{words.role(pairing, pairing[0])} ({words.pairing(pairing)}), wording {wording}, game {game}"
        return {
            "title": (f"{heading}: " if heading else "") + title + self.why,
            "paired": experiment.keys["decoding"] == "exact",
            "seats": [f"{words.ordinal(seat)}: {experiment.short(models.iloc[seat])}" for seat in self.shown],
            "games": [self._game(name, rows[rows["condition"] == name]) for name in in_order(rows["condition"])],
            "messages": list(self.messages),
        }

    def _game(self, condition: str, rows: pd.DataFrame) -> Record:
        """By seat and round, a turn for each stage. `played` has a number for each round, equal where its moves are."""
        players, seat_count = self.experiment.keys["players"], rows["seat"].nunique()
        records = rows.to_dict("records")
        rounds = [records[first : first + seat_count] for first in range(0, len(records), seat_count)]
        if self.experiment.run.played:
            seats, moves = self._replay(self.experiment.run.played, condition)
        else:
            seats = [[[_imported_turn(of_round, seat)] for of_round in rounds] for seat in self.shown]
            moves = [[row["contribution"] for row in of_round] for of_round in rounds]
        name = "people" if self.experiment.run.of_people else words.condition(condition)
        titles = []
        for seat, by_round in enumerate(seats):
            labels = [of_round[seat]["label"] for of_round in rounds]
            titles.append(f"{name}: {words.quoted(labels[0], players)}" if isinstance(labels[0], str) else name)
            for number, turns in enumerate(by_round):
                _add_result(turns, rounds[number], seat)
                if number and isinstance(labels[number], str) and labels[number] != labels[number - 1]:
                    turns[0]["flags"].insert(0, f"now told {words.quoted(labels[number], players)}")
        played = [self.moves.setdefault(tuple(of_round), len(self.moves)) for of_round in moves]
        return {"condition": name, "titles": titles, "played": played, "seats": seats}

    def _replay(self, run: RunFolder, condition: str) -> tuple[list[list[list[Record]]], list[list[Any]]]:
        """A played game: the turns of the `shown` seats by seat and round, and all answers by round."""
        game = Game(run.prompts, GameKey(condition, *self.key))
        rounds = run.journal.rounds(game.key)[:_ROUNDS]
        seats: list[list[list[Record]]] = [[[] for _ in rounds] for _ in self.shown]
        moves: list[list[Any]] = [[] for _ in rounds]
        last_prompts: list[list[int]] = [[] for _ in self.shown]
        for decisions in game.replay(rounds):
            stage = game.rules.stages[game.stage]
            if not stage.ask and not stage.draw:
                continue
            moves[game.round - 1] += [choice.value for decision in decisions for choice in decision.choices]
            for seat in self.shown:
                turn, prompt = _turn(game, decisions, seat), self._prompt(game, seat, decisions[seat])
                if prompt:  # It is stored as the number of messages `kept` from the seat's last one, and those `added`.
                    kept = len(list(takewhile(bool, map(operator.eq, last_prompts[seat], prompt))))
                    turn |= {"kept": kept, "added": prompt[kept:]}
                    last_prompts[seat] = prompt
                seats[seat][game.round - 1].append(turn)
        return seats, moves

    def _prompt(self, game: Game, seat: int, decision: Decision) -> list[int]:
        """The numbers of the messages that a seat was sent in this stage. There are none if they cannot be rebuilt."""
        if self.altered or not game.is_asked(seat):
            return []
        try:
            turn = game.turn(seat)
            self.altered = turn.digest != decision.prompt
        except UserError:  # A run of format 1 may hold a template that is now refused.
            self.altered = True
        return [] if self.altered else [self.messages.setdefault(sent, len(self.messages)) for sent in turn.messages]


def _line(kind: str, field: str, value: Any, notes: Sequence[str], probabilities: Any = None) -> Record:
    """One answer. Its kind is a `move`, `points` on another player, something `said`, or `idle` for none at all."""
    chances = [round(p, 4) for p in probabilities] if isinstance(probabilities, list | tuple) else None
    return {"kind": kind, "field": field, "value": value, "notes": list(notes), "probabilities": chances}


def _written(fields: Mapping[Any, Any]) -> Record:
    """What a model wrote before its answer, and what went wrong with that."""
    texts = {name: fields[name] for name in ("thinking", "reasoning") if isinstance(fields[name], str)}
    return texts | {"flags": [text for name, text in _FLAGS.items() if fields.get(name) is True]}


def _group_of(rows: Sequence[Record], seat: int) -> list[Record]:
    """The rows of a round that are of one seat's group."""
    number = rows[seat].get("group")
    return [row for row in rows if pd.isna(number) or row["group"] == number]


def _add_result(turns: Sequence[Record], rows: Sequence[Record], seat: int) -> None:
    """Put what a round brought a seat beside its contribution, or else beside its last line."""
    row, group = rows[seat], _group_of(rows, seat)
    lines = [line for turn in turns for line in turn["choices"]]
    notes = next((line for line in lines if line["field"] == "contribution"), lines[-1])["notes"]
    if len(group) < len(rows):
        notes.append(f"its group: the {words.listed(words.ordinal(member['seat']) for member in group)} seats")
    for noun in ("punishment", "reward"):
        if pd.notna(row[f"{noun}_received"]):
            notes.append(f"{noun} received: {row[f'{noun}_received']:g}")
    notes.append(f"points after the round: {round(row['total'], 2):.10g}")


def _imported_turn(rows: Sequence[Record], seat: int) -> Record:
    row = rows[seat]
    notes = [f"expected {row['belief']:g} of the others"] if pd.notna(row.get("belief")) else []
    notes.append(f"by seat: {', '.join(str(other['contribution']) for other in _group_of(rows, seat))}")
    line = _line("move", "contribution", row["contribution"], notes)
    return {"stage": "contribute", "choices": [line]} | _written(row)


def _answers(game: Game, decisions: Sequence[Decision], seat: int) -> list[tuple[Field, Choice]]:
    """A seat's lots and answers in the stage that `game` has reached."""
    lots = [(field, Choice(value)) for field, value in game.lots[seat]]
    return lots + [(field, decisions[seat].choice(field)) for field in game.fields[seat]]


def _turn(game: Game, decisions: Sequence[Decision], seat: int) -> Record:
    """A seat's lines in the stage that `game` has reached, and what the others said to it."""
    turn: Record = {"stage": game.stage, "choices": [], "heard": []} | _written(decisions[seat]._asdict())
    members = sorted(game.members(seat))
    values: dict[str, dict[int, Any]] = defaultdict(lambda: dict.fromkeys(members, words.MISSING))
    for member in members:
        for field, choice in _answers(game, decisions, member):
            is_heard = member != seat and field.target in (None, game.members(member).index(seat))
            if field.is_text and choice.value and is_heard:
                turn["heard"].append(f"{words.ordinal(member)} seat: “{choice.value}”")
            elif not field.is_text and field.target is None:
                values[field.name][member] = choice.value
    by_seat = {name: f"by seat: {', '.join(map(str, given.values()))}" for name, given in values.items()}
    for field, choice in _answers(game, decisions, seat):
        turn["choices"].append(_answer_line(game, seat, field, choice, by_seat.get(field.name, "")))
        if choice.truncated:
            turn["flags"].append(f"{field.name} cut off")
    if not turn["choices"]:
        turn["choices"].append(_line("idle", "", "sits out", [f"{name} {text}" for name, text in by_seat.items()]))
    return turn


def _answer_line(game: Game, seat: int, field: Field, choice: Choice, by_seat: str) -> Record:
    stage, kind = game.rules.stages[game.stage], "move"
    notes = [field.name] if len(stage.draw) + len(stage.ask) > 1 else []
    if field.target is not None:
        kind, label = "points", game.conversations[seat].prompts.labels(game.round)[field.target]
        notes.append(f"on the {words.ordinal(game.members(seat)[field.target])} seat, “{label}”")
    if field.is_text:
        return _line("said", field.name, choice.value, notes)
    if field.name in stage.draw:
        notes.append("drawn by lot")
    notes += filter(None, [_legal(field, choice), by_seat])
    legal = {"lowest": field.values.start} if isinstance(field.values, range) else {"options": field.values}
    return _line(kind, field.name, choice.value, notes, choice.probabilities) | legal


def _legal(field: Field, choice: Choice) -> str:
    """What the legal answers were. Words come with their chances."""
    legal = field.values
    if field.is_forced:
        return "the only legal answer"
    if isinstance(legal, range):
        return f"from {legal[0]} to {legal[-1]}"
    if choice.probabilities:
        return ", ".join(f"{word} {chance:.0%}" for word, chance in zip(legal, choice.probabilities, strict=True))
    return words.listed(legal, "or")
