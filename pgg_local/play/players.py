"""Who decides for a seat: a language model, a built-in strategy, or a rule of the user's own."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol

from pgg_local.config.model import RULE_KEYS
from pgg_local.config.schema import Config
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.errors import UserError
from pgg_local.game.rules import nested, player_number
from pgg_local.game.state import Field, View
from pgg_local.game.strategies import STRATEGIES, always, matcher, others_mean
from pgg_local.play import draws, replies
from pgg_local.play.game import Choice, Decision, Turn
from pgg_local.play.rendering import evaluate
from pgg_local.play.writing import reason, think, within_budget, write_string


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
            asked = Prompt(turn.messages, opening, replies.closing(field, turn.fields), prompt.thought)
            choice = await (self._write(turn, field, asked) if field.is_text else self._choose(turn, field, asked))
            choices.append(_placed(choice, turn, field))
            answered[field.key] = choice.value
        decision = Decision(tuple(choices), turn.digest, reasoning=reasoning.text, truncated=reasoning.cut)
        return decision._replace(thinking=thought.text, forced_close=thought.cut)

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


class ScriptedPlayer:
    """Plays the strategy or the rules of a seat. `readers` are the models that would read its messages.

    It needs no rule for a text, where it says nothing, nor to punish or reward, where it gives the fewest points.
    Nor does it need one in the stage `believe`, where it expects what the others last gave.
    """

    def __init__(self, config: Config, seat: int, readers: Sequence[Chat] = ()) -> None:
        self._config, self._rules, self._model, self._readers = config, config.game.rules, config.seats[seat], readers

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

    def distribution(self, turn: Turn, field: Field, answered: replies.Answers) -> tuple[float, ...]:
        """The probability of each legal answer, after the fields of this turn that are `answered`."""
        key, rule = self._rule(turn, field)
        if not rule:
            return self._without_rule(turn, field, key)
        answer, legal = self._answer(turn, field, answered), field.values
        if type(answer) is not bool and isinstance(answer, int | float | str) and answer in legal:
            return always(answer, legal)
        if _are_weights(answer, len(legal)):
            return tuple(weight / math.fsum(answer) for weight in answer)
        single = f"a whole number from {legal[0]} to {legal[-1]}" if isinstance(legal, range) else f"one of {legal}"
        weights = f"a list of {len(legal)} weights that are not negative and not all 0"
        raise self._illegal(turn, field, f"{answer!r:.60}. It must give {single}, or {weights}")

    def _illegal(self, turn: Turn, field: Field, problem: str) -> UserError:
        where = f"the {self._rule(turn, field)[0]} of {self._model.id}"
        return UserError(f"in round {turn.round} of {turn.key}, {where} gave {problem}. Correct the rule.")

    def _rule(self, turn: Turn, field: Field) -> tuple[str, str | None]:
        """The key of the rule for a field, and that rule if the player has it."""
        if field.name in self._model.rules:
            return f"rules.{field.name}", self._model.rules[field.name]
        if field.name == self._rules.main_field:
            return "rule", self._model.rule
        is_points = field.target is not None and isinstance(field.values, range)
        if (turn.stage == "talk" and field.is_text) or (turn.stage in ("punish", "reward") and is_points):
            return RULE_KEYS[turn.stage], getattr(self._model, RULE_KEYS[turn.stage])
        return f"rules.{field.name}", None

    def _without_rule(self, turn: Turn, field: Field, key: str) -> tuple[float, ...]:
        strategy = self._model.strategy
        if field.is_forced or key in ("punish_rule", "reward_rule"):
            return always(field.values[0], field.values)
        if strategy == "random" or (strategy and field.name == "contribution" and isinstance(field.values, range)):
            return STRATEGIES[strategy](field.values, turn.history)
        if (turn.stage, key) == ("believe", "rules.belief") and isinstance(field.values, range):
            return matcher(field.values, turn.history)
        raise UserError(
            f"{self._model.id} has no rule for {field.name}, which {self._rules.file} asks of seat {turn.seat}. "
            f"Add `rules: {{{field.name}: EXPRESSION}}` to its model file, or choose the player random."
        )

    def _answer(self, turn: Turn, field: Field, answered: replies.Answers) -> Any:
        """What the field's rule gives. With no rule, it is an empty text."""
        key, rule = self._rule(turn, field)
        if not rule:
            return ""
        game, main = self._config.game, self._rules.main_field
        values = nested(_in_floats(self._rules.constants(turn.round)[turn.role]))
        values |= dict.fromkeys(self._rules.visible(turn.stage, settled=False)) | _told(turn, turn.round, turn.view)
        values |= {asked.name: answered[asked.key] for asked in turn.fields if asked.name in answered}
        values |= {"game_name": game.name, "rounds": game.rounds if game.tell_rounds else None, "seat": turn.seat}
        values |= {"name": self._model.display_name, "disposition": turn.key.pairing[turn.role]}
        values |= {"label": turn.prompts.label(turn.round), "options": turn.prompts.options}
        if "history" in rule:
            values["history"] = [_past(turn, round + 1) for round in range(len(turn.history))]
        if field.target is not None:
            values |= {"own": turn.view.values.get(main), "theirs": turn.view.revealed.get(main, {}).get(field.target)}
            values |= {"their_seat": turn.members[field.target], "label": turn.prompts.labels(turn.round)[field.target]}
        return evaluate(f"the {key} of {self._model.id}", rule, values)


def _told(turn: Turn, round: int, view: View) -> dict[str, Any]:
    """All that the seat has learnt in a round, of itself and of the other players."""
    others = [
        {"number": player_number(seat), "label": label}
        | _in_floats({name: by_seat[seat] for name, by_seat in view.revealed.items() if seat in by_seat})
        for seat, label in turn.prompts.labels(round).items()
    ]
    return _in_floats(view.values) | {"other_players": others} | ({"partner": others[0]} if len(others) == 1 else {})


def _past(turn: Turn, round: int) -> dict[str, Any]:
    """An item of `history`. In a public goods game it has the others' mean, and any points that were received."""
    past = turn.history[round - 1]
    told, mean = _told(turn, round, past.view), others_mean(past)
    return told if mean is None else {"others_mean": float(mean), "punishment_received": 0, "reward_received": 0} | told


def _in_floats(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(value) if type(value) is Fraction else value for name, value in values.items()}


def _are_weights(weights: Any, count: int) -> bool:
    if not isinstance(weights, list | tuple) or len(weights) != count:
        return False
    return all(type(weight) in (int, float) and 0 <= weight < 1e300 for weight in weights) and any(weights)


def seat_players(config: Config, models: Mapping[int, LanguageModel]) -> list[Player]:
    """A player for each seat. `models` has the language model of each seat that is not scripted."""
    readers = list(dict.fromkeys(model.chat for model in models.values()))
    return [
        ModelPlayer(config, seat, models[seat], readers) if seat in models else ScriptedPlayer(config, seat, readers)
        for seat in range(config.game.players)
    ]
