"""Who decides for a seat: a language model or a script."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pgg_local.config.schema import Config
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.game.state import Field
from pgg_local.play import draws, replies
from pgg_local.play.game import Choice, Decision, Turn
from pgg_local.play.reasoning import reason, think, within_budget, write_string
from pgg_local.play.scripted import Script


class Player(Protocol):
    """Anything that can take a seat. One player serves its seat in many games at once."""

    async def decide(self, turn: Turn) -> Decision: ...


def draw(config: Config, turn: Turn, field: Field, probabilities: tuple[float, ...]) -> Any:
    """The answer that the field's common random number picks from a distribution."""
    number = draws.uniform(config.seed, turn.key, turn.round, turn.seat, field)
    return field.values[draws.inverse_cdf(probabilities, number)]


def _seed(config: Config, turn: Turn, field: Field | None = None) -> int:
    return turn_seed(config.seed, turn, config.decoding == "exact", field)


def turn_seed(run_seed: int, turn: Turn, paired: bool, field: Field | None = None) -> int:
    """The seed of what is sampled in a turn, or for one of its fields. A lone contribution has the plain one."""
    seed = draws.sampling_seed(run_seed, turn.key, turn.round, turn.seat, paired)
    if turn.stage == "contribute" and len(turn.fields) == 1:
        return seed
    return draws.derive(seed, turn.stage, field and field.key)


def _placed(choice: Choice, turn: Turn, field: Field) -> Choice:
    """A choice, with as much as it takes to tell which field of the turn it answers."""
    has_others = any(asked.name != field.name for asked in turn.fields)
    if field.target is None and not has_others:
        return choice
    return choice._replace(target=field.target, field=field.name if has_others else None)


class ScriptedPlayer(Script):
    """Plays the script of a seat. `readers` are the models that would read its messages."""

    def __init__(self, config: Config, seat: int, readers: Sequence[Chat] = ()) -> None:
        super().__init__(config, seat)
        self._readers = readers

    async def decide(self, turn: Turn) -> Decision:
        return self.decision(turn)

    def decision(self, turn: Turn) -> Decision:
        """`decide`, for callers that have no event loop."""
        choices, answered = list[Choice](), dict[str, Any]()
        for field in turn.fields:
            choice = self._write(turn, field, answered) if field.is_text else self._choose(turn, field, answered)
            choices.append(_placed(choice, turn, field))
            answered[field.key] = choice.value
        return Decision(tuple(choices), turn.digest)

    def _choose(self, turn: Turn, field: Field, answered: replies.Answers) -> Choice:
        config, probabilities = self._config, self.distribution(turn, field, answered)
        if config.decoding == "exact":
            return Choice(draw(config, turn, field, probabilities), probabilities)
        return Choice(field.values[draws.inverse_cdf(probabilities, draws.unit(_seed(config, turn, field)))])

    def _write(self, turn: Turn, field: Field, answered: replies.Answers) -> Choice:
        text = self._answer(turn, field, answered)
        if not isinstance(text, str) or any("\ud800" <= char <= "\udfff" for char in text):
            raise self._illegal(turn, field, f"{text!r:.60}, which is not text")
        if within_budget(text, field.tokens, self._readers, replies.quoted_message) != text:
            raise self._illegal(turn, field, f"a {field.name} of more than its {field.tokens} tokens")
        return Choice(str(text))


class ModelPlayer:
    """Asks a language model: for its thought and its reasoning, if it has them, and then for each field in turn."""

    def __init__(self, config: Config, seat: int, model: LanguageModel, readers: Sequence[Chat] = ()) -> None:
        self._config, self._settings, self._model, self._readers = config, config.seats[seat], model, readers

    async def decide(self, turn: Turn) -> Decision:
        config, model, prompt = self._config, self._model, Prompt(turn.messages)
        seed = _seed(config, turn) if config.reasoning or self._settings.thinks else 0
        thought = await think(model, self._settings, prompt, seed)
        prompt = Prompt(turn.messages, thought=thought.text or "")
        reasoning = await reason(model, config, prompt, seed)
        choices, answered = list[Choice](), dict[str, Any]()
        for field in turn.fields:
            opening = replies.opening(reasoning.text, field.key, answered)
            asked = Prompt(turn.messages, opening, "}" if field is turn.fields[-1] else ",", prompt.thought)
            choice = await (self._write(turn, field, asked) if field.is_text else self._choose(turn, field, asked))
            choices.append(_placed(choice, turn, field))
            answered[field.key] = choice.value
        return Decision(tuple(choices), turn.digest, *reasoning, *thought)

    async def _choose(self, turn: Turn, field: Field, prompt: Prompt) -> Choice:
        config = self._config
        if field.is_forced:
            return Choice(field.values[0], (1.0,))
        if config.decoding == "exact":
            scored = await self._model.score(prompt, field.values, config.temperature)
            return Choice(draw(config, turn, field, scored.probabilities), *scored)
        return Choice(await self._model.sample(prompt, field.values, config.temperature, _seed(config, turn, field)))

    async def _write(self, turn: Turn, field: Field, prompt: Prompt) -> Choice:
        opened, seed = prompt._replace(opening=f'{prompt.opening}"'), _seed(self._config, turn, field)
        text, cut = await write_string(self._model, opened, field.tokens, self._config.temperature, seed)
        kept = within_budget(text or "", field.tokens, self._readers, replies.quoted_message)
        return Choice(kept, truncated=cut or kept != text)


def seat_players(config: Config, models: Mapping[int, LanguageModel]) -> list[Player]:
    """A player for each seat. `models` has the language model of each seat that is not scripted."""
    readers = list(dict.fromkeys(model.chat for model in models.values()))
    return [
        ModelPlayer(config, seat, models[seat], readers) if seat in models else ScriptedPlayer(config, seat, readers)
        for seat in range(config.game.players)
    ]
