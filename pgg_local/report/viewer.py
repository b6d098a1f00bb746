"""The section that shows a sample of games, round by round. viewer.js draws it."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import pandas as pd

from pgg_local.analysis.games import groups, in_order
from pgg_local.engines.messages import Message
from pgg_local.errors import UserError
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game
from pgg_local.report import exports
from pgg_local.report.blocks import Section, Viewer
from pgg_local.report.data import Experiment, Report

# These keep the page small, whatever the size of the run.
_DECISIONS, _SAMPLES, _SEATS, _ROUNDS = 4000, 12, 4, 100


class _Pick(NamedTuple):
    pairing: str
    wording: str
    game: int
    why: str = ""


def section(report: Report) -> Section:
    played = [one for one in report.experiments if len(one.decisions)]
    samples, warnings = [], []
    for one in played:
        size = one.seats["condition"].nunique() * min(one.keys["players"], _SEATS) * min(one.keys["rounds"], _ROUNDS)
        for pick in _picks(one)[: max(1, min(_SAMPLES, _DECISIONS // len(played) // size))]:
            sample = _Sample(one, pick)
            samples.append(sample.content(report.about(one, "")))
            if sample.altered:
                warnings.append(
                    f"Prompts not shown: the templates in {one.run.name}/run.json no longer give those sent."
                )
    text = "A sample of games under two conditions, from one seat's point of view."
    if any(sample["paired"] for sample in samples):
        text += " Paired games share their random numbers, and the rounds in which their moves differ are marked."
        text += " Bars are the probabilities of the contributions from 0 up, with the one drawn in orange."
    if any(one.keys["players"] > _SEATS or one.keys["rounds"] > _ROUNDS for one in played):
        text += f" Only the first {_SEATS} seats and {_ROUNDS} rounds are here; the transcript command shows any."
    return Section("Games", [text, Viewer(samples)] if samples else [], warnings)


def _picks(one: Experiment) -> list[_Pick]:
    """The first game of each pairing, and where games are paired the one that differs most; then other wordings."""
    cell = ["pairing", "wording", "game"]
    means = one.seats[one.seats["finished"]].groupby([*cell, "condition"])["contribution"].mean()
    games = means.groupby(cell).agg(["size", "min", "max"]).reset_index()
    games = games[games["size"] == games.groupby(cell[:2])["size"].transform("max")]
    queues = []
    for _, pairing in groups(games.assign(gap=games["max"] - games["min"]), ["pairing"]):
        firsts = [_Pick(*row) for row in pairing.drop_duplicates("wording")[cell].itertuples(index=False)]
        widest = pairing.iloc[int(pairing["gap"].argmax())]
        key = (widest["pairing"], widest["wording"], int(widest["game"]))
        if one.keys["decoding"] == "exact" and widest["gap"] > 0 and _Pick(*key) not in firsts:
            firsts.insert(1, _Pick(*key, " (differs most)"))
        queues.append(firsts)
    return [pick for pick in chain.from_iterable(zip_longest(*queues)) if pick]


class _Sample:
    """One game number of one pairing and wording, under every condition. Each message is stored once."""

    def __init__(self, one: Experiment, pick: _Pick) -> None:
        self.one, self.pick = one, pick
        self.messages: dict[Message, int] = {}
        self.altered = False

    def content(self, prefix: str) -> dict[str, Any]:
        one, pick, frame = self.one, self.pick, self.one.decisions
        chosen = (frame["game"] == pick.game) & (frame["pairing"] == pick.pairing) & (frame["wording"] == pick.wording)
        rows = frame[chosen & (frame["round"] <= _ROUNDS)].sort_values(["round", "seat"])
        games = [self._game(name, rows[rows["condition"] == name]) for name in in_order(rows["condition"])]
        models = rows["model"].iloc[: min(one.keys["players"], _SEATS)]
        return {
            "title": f"{prefix}{exports.pairing(pick.pairing)}, wording {pick.wording}, game {pick.game}{pick.why}",
            "paired": one.keys["decoding"] == "exact",
            "seats": [f"{seat}: {one.short(model)}" for seat, model in enumerate(models)],
            "games": games,
            "messages": list(self.messages),
        }

    def _game(self, condition: str, rows: pd.DataFrame) -> dict[str, Any]:
        players = self.one.keys["players"]
        moves = [_move(row) for row in rows.to_dict("records")]
        seats = [moves[seat::players] for seat in range(min(players, _SEATS))]
        for number, prompts in enumerate(self._prompts(condition, len(seats))):
            for seat, prompt in zip(seats, prompts, strict=True):
                seat[number] |= prompt
        labels = " / ".join(rows["label"].dropna().unique())
        return {
            "condition": condition,
            "title": f"{condition}: “{labels}”" if labels else condition,
            "given": rows["contribution"].to_numpy().reshape(-1, players).tolist(),
            "seats": seats,
        }

    def _prompts(self, condition: str, seats: int) -> Iterator[list[dict[str, Any]]]:
        """By round and seat: how many messages are `kept` from the last prompt, and which are `added`."""
        if not (run := self.one.run.played):
            return
        game = Game(run.prompts, GameKey(condition, self.pick.pairing, self.pick.wording, self.pick.game))
        before = [list[int]()] * seats
        for decisions in game.replay(run.journal.rounds(game.key)[:_ROUNDS]):
            if game.stage.name != "contribute":
                continue
            try:
                turns = game.turns()[:seats]
            except UserError:  # A run of format 1 may hold a template that is now refused.
                turns = []
            if not turns or any(turn.digest != decisions[turn.seat].prompt for turn in turns):
                self.altered = True
                return
            now = [[self.messages.setdefault(each, len(self.messages)) for each in turn.messages] for turn in turns]
            yield [_change(old, new) for old, new in zip(before, now, strict=True)]
            before = now


def _change(old: list[int], new: list[int]) -> dict[str, Any]:
    kept = next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(old))
    return {"kept": kept, "added": new[kept:]}


def _move(row: dict[Any, Any]) -> dict[str, Any]:
    move = {"contribution": row["contribution"], "total": round(row["total"], 2)}
    if isinstance(row["probabilities"], list):
        move["probabilities"] = [round(p, 4) for p in row["probabilities"]]
    if isinstance(row["reasoning"], str):
        move["reasoning"] = row["reasoning"]
    return move | {flag: True for flag in ("failed", "truncated") if row[flag] is True}
