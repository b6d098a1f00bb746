"""How many tokens a seat's conversation can take, and the budgets with which it fits a model's context."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from functools import partial

from pgg_local.config.game import PublicGoodsSettings
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Prompt
from pgg_local.errors import UserError
from pgg_local.game.rules import shown
from pgg_local.game.state import Field, View, has_choice
from pgg_local.play import replies, trials
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Conversation, Exchange
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.play.writing import SLACK

#: The budgets of reasoning and of a thought where the context has room, and the least that they fall to unasked.
REASONING_TOKENS, LEAST_REASONING_TOKENS = 500, 16
THINKING_TOKENS, LEAST_THINKING_TOKENS = 4096, 256
# The closing tokens of the last answer, and room for numbers that tokenise worse than the ones we try.
_MARGIN = 16
# Real play may reach this many times the points of any trial, and this many times the length of a game file's text.
_POINTS_MARGIN, _TEXT_MARGIN = Fraction(3, 2), 1.1


class LongestGame:
    """A game that is longer than any real one: at each stage, the longest that any trial game had there."""

    def __init__(self, prompts: Prompts, cells: Iterable[Cell]) -> None:
        self._prompts, self._cells, rules = prompts, list(cells), prompts.rules
        # By seat, its stages in all the trials.
        self._tried: list[list[Exchange]] = [[] for _ in range(rules.players)]
        for trial in (*trials.EXTREMES, *trials.scattered(rules)[:3]):
            silent = trial._replace(text="", reasoning="" if prompts.config.reasoning else None)
            *_, game = silent.stages(prompts, GameKey(*self._cells[0], 0))
            for tried, conversation in zip(self._tried, game.conversations, strict=True):
                tried += conversation.unrendered
        points, budgets = defaultdict[str, set[Fraction]](set), defaultdict[tuple[str, str], int](int)
        for exchange in itertools.chain(*self._tried):
            for name, value in exchange.after.values.items():
                if type(value) is Fraction and name != "total":
                    points[name].add(value)
            for field in exchange.fields:
                budgets[exchange.stage, field.key] = max(budgets[exchange.stage, field.key], field.tokens)
        self._widest = {name: _widest(values, rules.rounds) for name, values in points.items()}
        self._messages = rules.rounds * rules.players * sum(tokens + SLACK for tokens in budgets.values() if tokens)
        stages = [{exchange.stage for exchange in tried if exchange.fields} for tried in self._tried]
        self._turns = rules.rounds * max(1, *map(len, stages))
        self._chosen: dict[tuple[str, int], list[Exchange]] = {}

    def written_tokens(self, reasoning: int | None) -> int:
        """The most tokens of freely written text that a history holds: its own reasoning, and everyone's messages."""
        return self._messages + (self._turns * (reasoning + SLACK) if reasoning else 0)

    def largest_reasoning(self, room: int) -> int:
        """The largest reasoning budget with which the written text of a whole game takes at most `room` tokens."""
        return (room - self._messages) // self._turns - SLACK

    def prompts(self, seats: Sequence[int]) -> list[Prompt]:
        """The last prompt of each distinct conversation in `seats`, with empty reasoning and messages."""
        distinct = {
            self._prompts.kind(cell, seat, game): (cell, seat, game)
            for cell in self._cells
            for seat in reversed(seats)
            for game in trials.tried_games(self._prompts, cell)
        }
        last_prompts = []
        for cell, seat, game in distinct.values():
            texts, key = self._prompts.of(cell, seat, game), (cell.wording, seat)
            if key not in self._chosen:
                self._chosen[key] = self._longest_exchanges(texts, seat)
            if self._chosen[key]:
                last_prompts.append(_last_prompt(texts, self._chosen[key]))
        return last_prompts

    def prompt_tokens(self, seats: Sequence[int], chat: Chat) -> int:
        """The most tokens that a prompt of `seats` takes with its answer, without the text that is freely written."""
        longest = 0
        for prompt in self.prompts(seats):
            chat.template.check(prompt.messages)
            token = chat.control_token_in(" ".join(dict.fromkeys(text for _, text in prompt.messages)))
            if token:
                raise UserError(f"a label or wording holds {token}, a control token of {chat.name}. Remove it.")
            longest = max(longest, len(chat.tokens(prompt, chat.answers(prompt.opening, range(10)))))
        if any(question.text for question in self._prompts.rules.questions.values()):
            token = chat.control_token_in(" ".join(map(replies.quoted_message, chat.control_tokens)))
            if token:
                raise UserError(f"a message could pass {token} to {chat.name} as a control token. Leave out talk.")
        answer = self._longest_answer(seats, chat)
        if isinstance(self._prompts.config.game, PublicGoodsSettings):
            return longest + _MARGIN
        return math.ceil(longest * _TEXT_MARGIN) + answer + _MARGIN

    def _longest_answer(self, seats: Sequence[int], chat: Chat) -> int:
        """The tokens of the longest answer. `chat` refuses one that its tokenizer cannot spell."""
        widest: dict[tuple[str, str], Field] = {}
        for exchange in itertools.chain(*(self._tried[seat] for seat in seats)):
            for field in exchange.fields:
                key = (field.name, replies.closing(field, exchange.fields))
                if len(field.values) > (len(widest[key].values) if key in widest else 1):
                    widest[key] = field
        answers = [
            chat.answers(replies.opening(None, field.key), field.values, end) for (_, end), field in widest.items()
        ]
        return max((legal.longest for legal in answers), default=0)

    def _longest_exchanges(self, texts: SeatPrompts, seat: int) -> list[Exchange]:
        """A seat's longest stages, up to its last turn. The last round of any trial stands for those after it."""
        tried, rules = defaultdict[tuple[int, str], list[Exchange]](list), self._prompts.rules
        for exchange in self._tried[seat]:
            tried[exchange.round, exchange.stage].append(exchange)
        reached = max(round for round, _ in tried)
        chosen = []
        for round, stage in itertools.product(range(1, rules.rounds + 1), rules.stages):
            exchanges = tried[min(round, reached), stage]
            # A template may say more of the real points than of the widest, so both are measured.
            widened = [exchange._replace(after=self._widened(exchange.after, round)) for exchange in exchanges]
            distinct = {repr(exchange): exchange for exchange in (*widened, *exchanges)}
            chosen.append(max(distinct.values(), key=partial(_characters, texts)))
        while chosen and not has_choice(chosen[-1].fields):
            chosen.pop()
        return chosen

    def _widened(self, view: View, round: int) -> View:
        points = {name: by_round[0] for name, by_round in self._widest.items() if name in view.values}
        return View({**view.values, **points, "total": self._widest["gain"][round - 1]}, view.revealed)


def _widest(points: Collection[Fraction], rounds: int) -> list[Fraction]:
    """For each round, a number with as many signs and digits as the sum of such points may have by then."""
    most = max(map(abs, points)) * _POINTS_MARGIN
    sign = -1 if min(points) < 0 else 1
    decimals = max(len(f"{shown(value):f}".partition(".")[2]) for value in points)
    digits = [len(str(math.ceil(most * round))) + decimals for round in range(1, rounds + 1)]
    return [Fraction(sign * int("8" * count), 10**decimals) for count in digits]


def _characters(texts: SeatPrompts, exchange: Exchange) -> int:
    """The length of what a stage adds to a conversation. It is 0 for widened points that a template cannot take."""
    try:
        text = texts.result(exchange.stage, exchange.round, exchange.after)
    except UserError:
        return 0
    if has_choice(exchange.fields):
        text += texts.question(exchange.stage, exchange.round, exchange.fields, exchange.before)
        text += replies.reply(exchange.answers, None)
    return len(text)


def _last_prompt(texts: SeatPrompts, exchanges: Sequence[Exchange]) -> Prompt:
    conversation = Conversation(texts)
    *conversation.unrendered, last = exchanges
    *answered, (key, _) = last.answers.items()
    messages = conversation.messages(last.stage, last.round, last.fields, last.before)
    return Prompt(messages, replies.opening(last.reasoning, key, dict(answered)))
