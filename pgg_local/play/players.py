"""Who decides for a seat: a language model or a scripted strategy."""

from collections.abc import Mapping
from typing import Protocol

from pgg_local.config.schema import Config
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.game.strategies import STRATEGIES
from pgg_local.play import draws, replies
from pgg_local.play.game import Choice, Decision, Turn
from pgg_local.play.reasoning import reasoner


class Player(Protocol):
    """Anything that can take a seat. One player serves its seat in many games at once."""

    async def decide(self, turn: Turn) -> Decision: ...


def draw(config: Config, turn: Turn, probabilities: tuple[float, ...]) -> int:
    """The value that the turn's common random number picks from a distribution."""
    return draws.inverse_cdf(probabilities, draws.uniform(config.seed, turn.key, turn.round, turn.seat))


def _sampling_seed(config: Config, turn: Turn) -> int:
    return draws.sampling_seed(config.seed, turn.key, turn.round, turn.seat, paired=config.decoding == "exact")


class ScriptedPlayer:
    """Plays one of the built-in strategies."""

    def __init__(self, config: Config, strategy: str) -> None:
        self._config, self._rules, self._strategy = config, config.game.rules, STRATEGIES[strategy]

    async def decide(self, turn: Turn) -> Decision:
        return self.decision(turn)

    def decision(self, turn: Turn) -> Decision:
        """`decide`, for callers that have no event loop."""
        probabilities = self._strategy(self._rules, turn.outcomes)
        if self._config.decoding == "exact":
            choice = Choice(draw(self._config, turn, probabilities), probabilities)
        else:
            choice = Choice(draws.inverse_cdf(probabilities, draws.unit(_sampling_seed(self._config, turn))))
        return Decision((choice,), turn.digest)


class ModelPlayer:
    """Asks a language model: for its reasoning, if the run has any, and then for its answer."""

    def __init__(self, config: Config, model: LanguageModel) -> None:
        self._config, self._model, self._reasoner = config, model, reasoner(config)

    async def decide(self, turn: Turn) -> Decision:
        config, (field,) = self._config, turn.fields
        seed = _sampling_seed(config, turn) if config.reasoning or config.decoding == "sample" else 0
        reasoning = await self._reasoner.reason(self._model, turn.messages, seed)
        prompt = Prompt(turn.messages, replies.opening(reasoning.text, field.name))
        if config.decoding == "exact":
            scored = await self._model.score(prompt, field.values, config.temperature)
            choice = Choice(draw(config, turn, scored.probabilities), *scored)
        else:
            choice = Choice(await self._model.sample(prompt, field.values, config.temperature, seed))
        return Decision((choice,), turn.digest, *reasoning)


def seat_players(config: Config, models: Mapping[int, LanguageModel]) -> list[Player]:
    """A player for each seat. `models` has the language model of each seat that is not scripted."""
    return [
        ScriptedPlayer(config, model.strategy) if model.strategy else ModelPlayer(config, models[seat])
        for seat, model in enumerate(config.seats)
    ]
