"""What must hold of the prompts before any weights are loaded."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from pgg_local.config.schema import Config
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Message, Prompt
from pgg_local.errors import UserError
from pgg_local.game.rules import DECIMALS, Outcome, Rules
from pgg_local.game.stages import Contribute
from pgg_local.play import replies
from pgg_local.play.conversation import Conversation, Exchange
from pgg_local.play.design import Cell, GameKey
from pgg_local.play.game import Choice, Decision, Game, Turn
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.play.reasoning import REASONING_SLACK

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 500
MIN_BUDGET = 16
# The closing tokens of the last answer, and room for numbers that tokenise worse than the ones we try.
_MARGIN = 16
# The paper's, which a wording may well spell out.
_USUAL_RULES = {"endowment": 10, "multiplier": 1.6}
# As Python's format strings and Hydra write a variable. To Jinja it is plain text.
_SINGLE_BRACES = re.compile(
    r"(?<!\{)\{ ?(name|label|disposition|players|others|rounds?|endowment|multiplier|answer_format"
    r"|contribution|pool|gain|total) ?\}(?!\})"
)


def sample_turn(prompts: Prompts, cell: Cell, seat: int, given: int = 0, reasoning: str | None = None) -> Turn:
    """A turn that has used every template: in round 2, if there is one, after everyone has contributed `given`."""
    game = Game(prompts, GameKey(*cell, 0))
    if game.rules.rounds > 1:
        game.apply([Decision((Choice(given),), reasoning=reasoning)] * game.rules.players)
    return game.turns()[seat]


def _warn_of_unfilled(config: Config) -> None:
    """Legal templates that most likely do not say what their author meant."""
    texts = {f"labels.{name}": config.labels[name] for name in config.conditions}
    texts |= {f"wording {name}": wording.model_dump_json() for name, wording in config.templates.items()}
    for where, text in texts.items():
        if found := _SINGLE_BRACES.search(text):
            log.warning("%s sends %s as it stands. For its value, write {{ %s }}.", where, found[0], found[1])
    for name, (rule, usual) in itertools.product(config.templates, _USUAL_RULES.items()):
        if getattr(config.game, rule) != usual and not re.search(rf"\{{[{{%][^}}]*{rule}", texts[f"wording {name}"]):
            log.warning("wording %s has no {{ %s }}, so the players are not told of game.%s.", name, rule, rule)


def _render_every_round(rules: Rules, texts: SeatPrompts) -> None:
    """Render all that two games would send: one in which nobody contributes, and one in which all give everything."""
    for round in range(1, rules.rounds + 1):
        texts.question(Contribute.name, round)
        texts.reminder(round)
        for own in (0, rules.endowment) if round < rules.rounds else ():
            gain = rules.gain(own, own * rules.players)
            texts.result(Contribute.name, round, Outcome(own, own * rules.players, gain, gain * round)._asdict())


def check_prompts(prompts: Prompts) -> None:
    """Refuse a template that fails, and cells that differ in name only, whose effect would be 0 by construction."""
    config = prompts.config
    _warn_of_unfilled(config)
    for wording, seat in itertools.product(config.wordings, config.distinct_seats):
        seen: dict[tuple[Message, ...], tuple[str, str]] = {}
        for letter, condition in itertools.product(dict.fromkeys("".join(config.pairings)), config.conditions):
            cell = Cell(condition, letter * config.game.players, wording)
            _render_every_round(prompts.rules, prompts.of(cell, seat))
            messages = sample_turn(prompts, cell, seat).messages
            twin_letter, twin = seen.setdefault(messages, (letter, condition))
            if twin != condition:
                raise UserError(
                    f"conditions {twin} and {condition} give identical prompts in wording {wording}. "
                    "Give them different labels, and use {{ label }} in the wording."
                )
            if twin_letter != letter:
                raise UserError(
                    f"dispositions {twin_letter} and {letter} give identical prompts in wording {wording}. "
                    "Give them different sentences, and use {{ disposition }} in the wording."
                )


def _widest(rules: Rules, most: float) -> Fraction:
    """A number of points with as many digits as any up to `most`."""
    share = rules.multiplier / rules.players
    decimals = next((count for count in range(DECIMALS) if (share * 10**count).denominator == 1), DECIMALS)
    return Fraction(int("8" * (len(str(math.ceil(most))) + decimals)), 10**decimals)


def longest_prompt(rules: Rules, texts: SeatPrompts, reasoning: bool) -> Prompt:
    """The last round's prompt with the widest numbers, and with empty reasoning."""
    conversation, text = Conversation(texts), "" if reasoning else None
    most, action = float(rules.endowment * (1 + rules.multiplier)), {"contribution": rules.endowment}
    for round in range(1, rules.rounds):
        points = _widest(rules, most), _widest(rules, most * round)
        outcome = Outcome(rules.endowment, rules.endowment * rules.players, *points)
        conversation.add(Exchange(Contribute.name, round, action, text, outcome._asdict()))
    return Prompt(conversation.messages(Contribute.name, rules.rounds), replies.opening(text))


def longest_prompts(prompts: Prompts, cells: Iterable[Cell], seats: Sequence[int]) -> list[Prompt]:
    """The longest prompt of each distinct conversation in `seats`."""
    distinct = dict.fromkeys(prompts.of(cell, seat) for cell in cells for seat in seats)
    return [longest_prompt(prompts.rules, texts, prompts.config.reasoning) for texts in distinct]


def prompt_tokens(rules: Rules, prompts: Iterable[Prompt], chat: Chat) -> int:
    """The most tokens that any of `prompts` takes with its answer, leaving out the text of any reasoning."""
    longest = 0
    for prompt in prompts:
        chat.template.check(prompt.messages)
        if token := chat.control_token_in(" ".join(text for _, text in prompt.messages[:4] + prompt.messages[-1:])):
            raise UserError(
                f"a label or wording holds {token}, which {chat.name} would read as a control token. Remove it."
            )
        longest = max(longest, len(chat.tokens(prompt, chat.answers(prompt.opening, rules.contributions))))
    return longest + _MARGIN


def context_needed(prompt: int, rounds: int, budget: int | None) -> int:
    """The tokens of a whole game, in which every round spends its reasoning budget."""
    return prompt + rounds * (budget + REASONING_SLACK if budget else 0)


def largest_budget(prompt: int, rounds: int, context: int) -> int:
    """The largest reasoning budget with which a whole game fits the context."""
    return (context - prompt) // rounds - REASONING_SLACK
