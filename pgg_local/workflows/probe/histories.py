"""The questions that are made from stored games: label swap, response curve and format."""

from collections.abc import Iterator, Sequence
from typing import Any

from pgg_local.analysis.games import in_order
from pgg_local.engines.messages import Prompt, digest
from pgg_local.errors import UserError
from pgg_local.game.strategies import STRATEGIES
from pgg_local.play import draws, replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import Seat
from pgg_local.play.prompts import Scripts
from pgg_local.play.replies import Move
from pgg_local.store.columns import seat_models
from pgg_local.store.journal import Journal
from pgg_local.workflows.probe.question import CURVE, FORMAT, REWRITTEN, SWAP, Question

Rounds = Sequence[Sequence[Move]]


class Histories:
    """The first `games` games of each cell, where they are finished."""

    def __init__(self, scripts: Scripts, journal: Journal, games: int) -> None:
        self._scripts, self._config, self._rules, self._journal = scripts, scripts.config, scripts.rules, journal
        self._models = seat_models(scripts.config)
        self.finished = [key for key in journal if journal.length(key) == scripts.rules.rounds]
        self.games = sorted(key for key in self.finished if key.game < games)

    def counterfactuals(self, levels: int) -> Iterator[Question]:
        """The label swap and the response curve. A conversation's questions stay together, for the engine's cache."""
        conditions = in_order(self._config.conditions)
        for key in self._sources():
            rounds = self._journal.rounds(key)
            drawn = self._curve_seats(key)
            for condition in conditions:
                for seat in range(self._rules.players):
                    yield from self._swap(key, rounds, condition, seat)
                    if seat in drawn and self._rules.rounds > 1:
                        yield from self._curve(key, rounds, condition, seat, levels)

    def formats(self, sample: int) -> Iterator[Question]:
        """`sample` decisions of each language model, as they were asked. They are drawn from all conditions."""
        rules, seated = self._rules, zip(self._models, self._config.seats, strict=True)
        for name in dict.fromkeys(name for name, model in seated if not model.strategy):
            seats = [seat for seat, model in enumerate(self._models) if model == name]
            every = [(key, seat, at + 1) for key in self.games for seat in seats for at in range(rules.rounds)]
            for key, seat, round in sorted(sorted(every, key=lambda each: self._draw(FORMAT, *each))[:sample]):
                rounds = self._journal.rounds(key)
                player = self._seat(key, key.condition, seat, rounds[: round - 1])
                question = self._question(FORMAT, key, key.condition, seat, player, rounds[round - 1][seat].reasoning)
                yield question._replace(method="format", seed=self._draw("free reply", key, seat, round))

    def _sources(self) -> list[GameKey]:
        """For each pairing and wording, the games of one condition: `no_name`, whose history names nobody."""
        played: dict[tuple[str, str], set[str]] = {}
        for key in self.games:
            played.setdefault((key.pairing, key.wording), set()).add(key.condition)
        return [key for key in self.games if key.condition == in_order(played[key.pairing, key.wording])[0]]

    def _draw(self, purpose: str, *parts: object) -> int:
        return draws.derive("probe", purpose, self._config.seed, *parts)

    def _curve_seats(self, key: GameKey) -> set[int]:
        """One seat for each model and disposition at the table."""
        alike: dict[tuple[str, str], list[int]] = {}
        for seat, model in enumerate(self._models):
            alike.setdefault((model, key.pairing[seat]), []).append(seat)
        return {seats[key.game % len(seats)] for seats in alike.values()}

    def _seat(self, key: GameKey, condition: str, seat: int, rounds: Rounds) -> Seat:
        player = Seat(self._rules, self._scripts.of(key.cell._replace(condition=condition), seat))
        for moves in rounds:
            _observe(player, seat, moves)
        return player

    def _swap(self, key: GameKey, rounds: Rounds, condition: str, seat: int) -> Iterator[Question]:
        player = self._seat(key, condition, seat, [])
        for moves in rounds:
            question = self._question(SWAP, key, condition, seat, player, moves[seat].reasoning)
            if condition == key.condition and digest(question.prompt.messages) != moves[seat].prompt:
                raise UserError(
                    f"run.json does not give the prompt that was sent in round {player.round} of {key}. "
                    "Restore it from a copy."
                )
            yield question
            if self._config.reasoning:
                yield self._rewritten(self._question(REWRITTEN, key, condition, seat, player, None), key)
            _observe(player, seat, moves)

    def _curve(self, key: GameKey, rounds: Rounds, condition: str, seat: int, levels: int) -> Iterator[Question]:
        """A stored history, in whose last round every other player now gives one amount."""
        rules = self._rules
        before = self._draw(CURVE, key.pairing, key.wording, key.game) % (rules.rounds - 1)
        own = rounds[before][seat]
        for others in sorted({round(step * rules.endowment / (levels - 1)) for step in range(levels)}):
            player = self._seat(key, condition, seat, rounds[:before])
            player.observe(own.contribution, own.contribution + others * (rules.players - 1), own.reasoning)
            question = self._question(CURVE, key, condition, seat, player, None, others=others)
            # The stored reasoning answers what really happened, so it cannot stand here.
            yield self._rewritten(question, key) if self._config.reasoning else question

    def _rewritten(self, question: Question, key: GameKey) -> Question:
        seed = draws.sampling_seed(self._config.seed, key, question.row["round"], question.row["seat"], paired=True)
        return question._replace(method="reason", seed=seed)

    def _question(
        self, probe: str, key: GameKey, condition: str, seat: int, player: Seat, reasoning: str | None, **more: Any
    ) -> Question:
        model = self._config.seats[seat]
        row = key._asdict() | {"probe": probe, "condition": condition, "played_condition": key.condition}
        row |= {"round": player.round, "seat": seat, "model": self._models[seat], "disposition": key.pairing[seat]}
        return Question(
            row | more,
            "opponent" if seat else "model",
            Prompt(player.messages(), replies.opening(reasoning)),
            self._rules.contributions,
            self._config.temperature,
            scripted=STRATEGIES[model.strategy](self._rules, player.seen) if model.strategy else None,
        )


def _observe(player: Seat, seat: int, moves: Sequence[Move]) -> None:
    player.observe(moves[seat].contribution, sum(move.contribution for move in moves), moves[seat].reasoning)
