"""The questions that are made from stored games: label swap, response curve and format."""

from collections.abc import Iterator, Sequence
from typing import Any

from pgg_local.analysis.games import in_order
from pgg_local.columns import CURVE, FORMAT, REWRITTEN, SWAP
from pgg_local.config.identity import seat_names
from pgg_local.engines.messages import Prompt
from pgg_local.errors import UserError
from pgg_local.game.stages import Contribute, Number
from pgg_local.play import draws, replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import Choice, Decision, Game, Round, Turn
from pgg_local.play.scripted import Script
from pgg_local.store.folder import RunFolder
from pgg_local.workflows.probe.question import Question


class Histories:
    """The first `games` games of each cell, where they are finished."""

    def __init__(self, run: RunFolder, games: int) -> None:
        self._run, self._config, self._rules = run, run.config, run.prompts.rules
        self._models = seat_names(run.config)
        self._apart = run.prompts.tells_seats_apart()
        self.finished = list(filter(run.is_finished, run.journal))
        self.games = sorted(key for key in self.finished if key.game < games)

    def counterfactuals(self, levels: int) -> Iterator[Question]:
        """The label swap and the response curve. A conversation's questions stay together, for the engine's cache."""
        for key in self._sources():
            rounds, drawn = self._run.journal.rounds(key), self._curve_seats(key)
            for condition in in_order(self._config.conditions):
                game = Game(self._run.prompts, key._replace(condition=condition))
                stages = [(game.turns(), made) for made in game.replay(rounds) if game.stage.name == Contribute.name]
                for seat in range(self._rules.players):
                    for turns, decisions in stages:
                        yield from self._swap(key, turns[seat], decisions[seat])
                    if seat in drawn and len(rounds) > 1:
                        yield from self._curve(key, rounds, condition, seat, levels)

    def formats(self, sample: int) -> Iterator[Question]:
        """`sample` decisions of each language model, as they were asked. They are drawn from all conditions."""
        seated = zip(self._models, self._config.seats, strict=True)
        for name in dict.fromkeys(name for name, model in seated if not model.scripted):
            seats = [seat for seat, model in enumerate(self._models) if model == name]
            every = [(key, seat, at + 1) for key in self.games for seat in seats for at in range(self._run.length(key))]
            for key, seat, round in sorted(sorted(every, key=lambda each: self._draw(FORMAT, *each))[:sample]):
                rounds = self._run.journal.rounds(key)[:round]
                turn = Game.at(self._run.prompts, key, rounds).turn(seat)
                question = self._question(FORMAT, key, turn, rounds[-1][Contribute.name][seat])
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
        """One seat for each model, disposition and way of being told in the game."""
        alike: dict[tuple[str, str, int], list[int]] = {}
        for seat, model in enumerate(self._models):
            alike.setdefault((model, key.pairing[seat], seat if self._apart else 0), []).append(seat)
        return {seats[key.game % len(seats)] for seats in alike.values()}

    def _swap(self, key: GameKey, turn: Turn, stored: Decision) -> Iterator[Question]:
        """A stored decision of the game `key`, asked again under the label of `turn`."""
        if turn.key == key and turn.digest != stored.prompt:
            raise UserError(
                f"run.json does not give the prompt that was sent in round {turn.round} of {key}. "
                "Restore it from a copy."
            )
        yield self._question(SWAP, key, turn, stored)
        if self._writes(turn.seat):
            yield self._reasoned_anew(self._question(REWRITTEN, key, turn, None), turn)

    def _curve(
        self, key: GameKey, rounds: Sequence[Round], condition: str, seat: int, levels: int
    ) -> Iterator[Question]:
        """A stored history, in whose last round every other player now gives one amount."""
        rules = self._rules
        *before, last, following = rounds[
            : 2 + self._draw(CURVE, key.pairing, key.wording, key.game) % (len(rounds) - 1)
        ]
        for others in sorted({round(step * rules.endowment / (levels - 1)) for step in range(levels)}):
            changed = [Decision((Choice(others),))] * rules.players
            changed[seat] = last[Contribute.name][seat]
            history = [*before, {**last, Contribute.name: changed}, following]
            turn = Game.at(self._run.prompts, key._replace(condition=condition), history).turn(seat)
            question = self._question(CURVE, key, turn, None, others=others)
            # The stored reasoning answers what really happened, so it cannot stand here.
            yield self._reasoned_anew(question, turn) if self._writes(seat) else question

    def _reasoned_anew(self, question: Question, turn: Turn) -> Question:
        seed = draws.sampling_seed(self._config.seed, turn.key, turn.round, turn.seat, paired=True)
        thought = None if self._config.seats[turn.seat].thinks else ""
        return question._replace(method="reason", seed=seed, prompt=question.prompt._replace(thought=thought))

    def _writes(self, seat: int) -> bool:
        """Whether a seat's answers follow text that its model has sampled."""
        return self._config.reasoning or self._config.seats[seat].thinks

    def _question(self, probe: str, played: GameKey, turn: Turn, stored: Decision | None, **more: Any) -> Question:
        seat, stored, field = turn.seat, stored or Decision(()), Number("contribution", self._rules.contributions)
        row = turn.key._asdict() | {"probe": probe, "played_condition": played.condition, "round": turn.round}
        row |= {"seat": seat, "model": self._models[seat], "disposition": played.pairing[seat], **more}
        prompt = Prompt(turn.messages, replies.opening(stored.reasoning), thought=stored.thinking or "")
        scripted = Script(self._config, seat).distribution(turn, field) if self._config.seats[seat].scripted else None
        return Question(row, seat, prompt, self._rules.contributions, self._config.temperature, scripted=scripted)
