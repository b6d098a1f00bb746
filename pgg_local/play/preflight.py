"""What must hold of the prompts before any weights are loaded."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from pgg_local.config.schema import Config
from pgg_local.engines.files.checkpoint import Checkpoint
from pgg_local.engines.messages import Message, Prompt
from pgg_local.errors import UserError
from pgg_local.game.rules import DECIMALS, Rules
from pgg_local.play import replies
from pgg_local.play.design import Cell
from pgg_local.play.game import Seat
from pgg_local.play.players import REASONING_SLACK
from pgg_local.play.prompts import Script, Scripts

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


def _opening_rounds(scripts: Scripts, cell: Cell, seat: int) -> tuple[Message, ...]:
    """A conversation that has used every template."""
    player = Seat(scripts.rules, scripts.of(cell, seat))
    first = player.messages()
    player.observe(0, 0)
    return player.messages() if scripts.rules.rounds > 1 else first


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


def check_prompts(scripts: Scripts) -> None:
    """Refuse a template that fails, and cells that differ in name only, whose effect would be 0 by construction."""
    config = scripts.config
    _warn_of_unfilled(config)
    for wording, seat in itertools.product(config.wordings, (0, 1)):
        seen: dict[tuple[Message, ...], tuple[str, str]] = {}
        pairings = {pairing[each]: pairing[each] * 2 for pairing in config.pairings for each in range(len(pairing))}
        for (letter, pairing), condition in itertools.product(pairings.items(), config.conditions):
            messages = _opening_rounds(scripts, Cell(condition, pairing, wording), seat)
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


def _widest(rules: Rules, most: float) -> Decimal:
    share = rules.multiplier / rules.players
    decimals = next((count for count in range(DECIMALS) if (share * 10**count).denominator == 1), DECIMALS)
    return Decimal("8" * len(str(math.ceil(most))) + ("." + "8" * decimals if decimals else ""))


def longest_prompt(rules: Rules, script: Script, reasoning: bool) -> Prompt:
    """The last round's prompt with the widest numbers, and with empty reasoning."""
    most = float(rules.endowment * (1 + rules.multiplier))
    text = "" if reasoning else None
    messages, turn = [Message("system", script.system)], script.question(1)
    for round in range(1, rules.rounds):
        messages += [Message("user", turn), Message("assistant", replies.reply(rules.endowment, text))]
        gain, total = _widest(rules, most), _widest(rules, most * round)
        result = script.result(round, rules.endowment, rules.endowment * rules.players, gain, total)
        turn = f"{result}\n{script.question(round + 1)}"
    reminder = f"\n\n{script.reminder(rules.rounds)}" if script.reminder else ""
    return Prompt((*messages, Message("user", turn + reminder)), replies.opening(text))


def _scripts_of(scripts: Scripts, cells: Iterable[Cell], role: str) -> Iterator[Script]:
    seats = [0] if role == "model" else range(1, scripts.rules.players)
    return iter(dict.fromkeys(scripts.of(cell, seat) for cell in cells for seat in seats))


def prompt_tokens(scripts: Scripts, cells: Iterable[Cell], role: str, checkpoint: Checkpoint) -> int:
    """The most tokens that a game can take in the seats of `role`, leaving out the text of any reasoning."""
    chat, longest = checkpoint.chat, 0
    for script in _scripts_of(scripts, cells, role):
        prompt = longest_prompt(scripts.rules, script, scripts.config.reasoning)
        if token := chat.control_token_in(
            " ".join(content for _, content in prompt.messages[:4] + prompt.messages[-1:])
        ):
            raise UserError(
                f"a label or wording holds {token}, which {chat.name} would read as a control token. Remove it."
            )
        longest = max(longest, len(chat.tokens(prompt, chat.answers(prompt.opening, scripts.rules.contributions))))
    return longest + _MARGIN


def context_needed(prompt: int, rounds: int, budget: int | None) -> int:
    return prompt + rounds * (budget + REASONING_SLACK if budget else 0)


def largest_budget(prompt: int, rounds: int, context: int) -> int:
    return (context - prompt) // rounds - REASONING_SLACK
