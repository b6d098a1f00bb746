"""Who decides for a seat: a language model or a scripted strategy."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pgg_local.config.schema import Config
from pgg_local.engines.base import Engine
from pgg_local.engines.messages import Distribution, Message, Prompt, digest
from pgg_local.game.strategies import STRATEGIES
from pgg_local.play import draws, replies
from pgg_local.play.game import Table
from pgg_local.play.replies import Move

#: Tokens by which reasoning may pass its budget once it is quoted and escaped.
REASONING_SLACK = 8


class Turn(NamedTuple):
    table: Table
    seat: int

    def messages(self) -> tuple[Message, ...]:
        return self.table.seats[self.seat].messages()

    def uniform(self, config: Config) -> float:
        return draws.uniform(config.seed, self.table.key, self.table.round, self.seat)

    def seed(self, config: Config) -> int:
        return draws.sampling_seed(config.seed, self.table.key, self.table.round, self.seat, config.decoding == "exact")


class Player(Protocol):
    @property
    def engine(self) -> Engine | None: ...

    def decide(self, turns: Sequence[Turn]) -> list[Move]: ...


class ScriptedPlayer:
    engine = None

    def __init__(self, config: Config, strategy: str) -> None:
        self._config, self._rules, self._strategy = config, config.game.rules, STRATEGIES[strategy]

    def decide(self, turns: Sequence[Turn]) -> list[Move]:
        return [self._move(turn) for turn in turns]

    def _move(self, turn: Turn) -> Move:
        probabilities = self._strategy(self._rules, turn.table.seats[turn.seat].seen)
        if self._config.decoding == "exact":
            contribution = draws.inverse_cdf(probabilities, turn.uniform(self._config))
            return Move(contribution, digest(turn.messages()), probabilities)
        luck = (turn.seed(self._config) >> 10) / 2**53
        return Move(draws.inverse_cdf(probabilities, luck), digest(turn.messages()))


class Reasoning(NamedTuple):
    text: str | None = None
    truncated: bool = False


class ModelPlayer:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self.engine = config, engine

    def decide(self, turns: Sequence[Turn]) -> list[Move]:
        config, values = self._config, self._config.game.rules.contributions
        conversations = [turn.messages() for turn in turns]
        reasons = [Reasoning()] * len(turns)
        if config.reasoning:
            reasons = self.reason(conversations, [turn.seed(config) for turn in turns])
        prompts = [Prompt(each, replies.opening(why.text)) for each, why in zip(conversations, reasons, strict=True)]
        scores: Sequence[Distribution | tuple[None, None]]
        if config.decoding == "exact":
            scores = exact = self.engine.score(prompts, values, config.temperature)
            contributions = [
                draws.inverse_cdf(score.probabilities, turn.uniform(config))
                for turn, score in zip(turns, exact, strict=True)
            ]
        else:
            scores = [(None, None)] * len(turns)
            seeds = [turn.seed(config) for turn in turns]
            contributions = self.engine.sample(prompts, values, config.temperature, seeds)
        return [
            Move(contribution, digest(messages), score[0], score[1], *why)
            for contribution, messages, score, why in zip(contributions, conversations, scores, reasons, strict=True)
        ]

    def reason(self, conversations: Sequence[tuple[Message, ...]], seeds: Sequence[int]) -> list[Reasoning]:
        """Write freely up to a quote. Where that quote was escaped, the string is still open, so write on."""
        config = self._config
        assert config.reasoning_tokens
        written, left = [""] * len(seeds), [config.reasoning_tokens] * len(seeds)
        reasons: dict[int, Reasoning] = {}
        while pending := [number for number in range(len(seeds)) if number not in reasons]:
            completions = self.engine.generate(
                [Prompt(conversations[number], replies.REASONING_OPENING + written[number]) for number in pending],
                [left[number] for number in pending],
                config.temperature,
                [draws.derive(seeds[number], left[number]) for number in pending],
                stop='"',
            )
            for number, completion in zip(pending, completions, strict=True):
                written[number] += completion.text
                left[number] -= max(completion.tokens, 1)
                text, closed = replies.read_string(written[number])
                if closed or completion.finish == "eos":
                    reasons[number] = self._within_budget(Reasoning(text))
                elif completion.finish == "length" or left[number] <= 0:
                    reasons[number] = self._within_budget(Reasoning(text, truncated=True))
        return [reasons[number] for number in range(len(seeds))]

    def _within_budget(self, reasoning: Reasoning) -> Reasoning:
        """Escaping can make a text longer than it was written, and the context has room only for the budget."""
        text, limit = reasoning.text or "", (self._config.reasoning_tokens or 0) + REASONING_SLACK
        while (excess := len(self.engine.chat.encode_afresh(replies.quoted(text))) - limit) > 0:
            text = text[: -max(excess // 6, 1)]
        return reasoning if text == reasoning.text else Reasoning(text, truncated=True)
