"""How many tokens a seat's conversation can take, and the budgets with which it fits a model's context."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from pgg_local.config.schema import Config
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt
from pgg_local.errors import UserError
from pgg_local.game.rules import DECIMALS, Rules
from pgg_local.game.stages import Action, Number, Stage, Talk, stages
from pgg_local.play import replies
from pgg_local.play.conversation import Conversation, Exchange
from pgg_local.play.design import Cell
from pgg_local.play.preflight import tried_games
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.play.reasoning import SLACK

#: The budgets of reasoning and of a thought where the context has room, and the least that they fall to unasked.
REASONING_TOKENS, LEAST_REASONING_TOKENS = 500, 16
THINKING_TOKENS, LEAST_THINKING_TOKENS = 4096, 256
# The closing tokens of the last answer, and room for numbers that tokenise worse than the ones we try.
_MARGIN = 16


def _widest(rules: Rules, rounds: int) -> Fraction:
    """A number with as many signs and digits as any that the points of so many rounds can have."""
    most, steps = rules.endowment * (1 + rules.multiplier), [rules.multiplier / rules.players]
    sanctions = [
        terms for name, terms in (("punish", rules.punishment), ("reward", rules.reward)) if name in rules.stages
    ]
    for terms in sanctions:
        most += (rules.players - 1) * terms.most * (terms.cost + terms.impact)
        steps += [terms.cost, terms.impact]
    exact = (count for count in range(DECIMALS) if all((step * 10**count).denominator == 1 for step in steps))
    decimals = next(exact, DECIMALS)
    widest = Fraction(int("8" * (len(str(math.ceil(most * rounds))) + decimals)), 10**decimals)
    return -widest if sanctions else widest


def _largest_action(stage: Stage, seat: int) -> Action:
    return {field.name: field.values[-1] if isinstance(field, Number) else "" for field in stage.fields(seat)}


def longest_prompt(rules: Rules, texts: SeatPrompts, reasoning: bool, seat: int = 0) -> Prompt:
    """The prompt of a game's last answer, with the widest numbers, and with empty reasoning and messages."""
    conversation, text, seats = Conversation(texts), "" if reasoning else None, range(rules.players)
    *earlier, (_, last) = [(round, stage) for round in range(1, rules.rounds + 1) for stage in stages(rules)]
    told: dict[str, object] = {}
    for round, stage in earlier:
        actions, gain = [_largest_action(stage, each) for each in seats], _widest(rules, 1)
        feedback = stage.settle(actions, [abs(gain)] * rules.players).feedback[seat]
        told = {**told, **feedback, "gain": gain, "total": _widest(rules, round)}
        conversation.add(Exchange(stage.name, round, stage.fields(seat), actions[seat], text, told))
    *answered, (field, _) = _largest_action(last, seat).items()
    messages = conversation.messages(last.name, rules.rounds, last.fields(seat))
    return Prompt(messages, replies.opening(text, field, dict(answered)))


def longest_prompts(prompts: Prompts, cells: Iterable[Cell], seats: Sequence[int]) -> list[Prompt]:
    """The longest prompt of each distinct conversation in `seats`."""
    distinct = {
        prompts.of(cell, seat, game): seat
        for cell in cells
        for seat in reversed(seats)
        for game in tried_games(prompts, cell)
    }
    return [longest_prompt(prompts.rules, texts, prompts.config.reasoning, seat) for texts, seat in distinct.items()]


def prompt_tokens(rules: Rules, prompts: Iterable[Prompt], chat: Chat) -> int:
    """The most tokens that any of `prompts` takes with its answer, leaving out all text that is freely written."""
    longest = 0
    for prompt in prompts:
        chat.template.check(prompt.messages)
        every_template = prompt.messages[: 2 + 2 * len(rules.stages)] + prompt.messages[-1:]
        if token := chat.control_token_in(" ".join(text for _, text in every_template)):
            raise UserError(
                f"a label or wording holds {token}, which {chat.name} would read as a control token. Remove it."
            )
        longest = max(longest, len(chat.tokens(prompt, chat.answers(prompt.opening, rules.contributions))))
    _check_fields(rules, chat)
    return longest + _MARGIN


def _check_fields(rules: Rules, chat: Chat) -> None:
    """Refuse a tokenizer that cannot spell some answer, or that has a control token which a message could hold."""
    for stage in stages(rules):
        fields = stage.fields(0)
        if isinstance(field := fields[0], Number):
            for closing in "},"[: len(fields)]:
                chat.answers(replies.opening(None, field.name), field.values, closing)
        elif token := chat.control_token_in(" ".join(map(replies.quoted_message, chat.control_tokens))):
            raise UserError(f"a message could pass {token} to {chat.name} as a control token. Leave out talk.")


def written_tokens(config: Config, reasoning: int | None) -> int:
    """The most tokens of freely written text that a history holds: its own reasoning, and everyone's messages."""
    game = config.game
    messages = game.players * (game.talk.tokens + SLACK) if Talk.name in game.stages else 0
    return game.rounds * (messages + (len(game.stages) * (reasoning + SLACK) if reasoning else 0))


def largest_reasoning(config: Config, room: int) -> int:
    """The largest reasoning budget with which the written text of a whole game takes at most `room` tokens."""
    return (room - written_tokens(config, None)) // (config.game.rounds * len(config.game.stages)) - SLACK
