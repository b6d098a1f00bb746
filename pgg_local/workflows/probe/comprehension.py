"""Does a model understand the payoffs, and does it know its own name?"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from pgg_local.analysis.games import in_order
from pgg_local.columns import OWN_NAME, PAYOFFS
from pgg_local.config.files import bundled, read_yaml
from pgg_local.config.identity import seat_names
from pgg_local.config.schema import Model
from pgg_local.engines.messages import Message, Prompt
from pgg_local.game.rules import Rules
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from pgg_local.play.rendering import render
from pgg_local.workflows.probe.question import Question

_OPENING = '{"answer": '
_MOST = 100  # The largest answer that an engine scores.
_OTHER_NAMES = 5


class Case(NamedTuple):
    """What the player and each other player give, and the right answer."""

    own: int
    other: int
    correct: Fraction | int


def cases(rules: Rules) -> dict[str, tuple[Case, range]]:
    """For each question, a case with a whole answer and the range of answers. One with no such case is not asked."""
    most, others = rules.endowment, rules.players - 1
    amounts, some = range(most, 0, -1), max(3 * most // 10, 1)

    def gain(own: int, other: int) -> Case:
        return Case(own, other, rules.gain(own, own + other * others))

    def best(threshold: int) -> list[Case]:
        return [] if rules.multiplier == threshold else [Case(0, 0, most if rules.multiplier > threshold else 0)]

    points = range(min(max(most * rules.players, int(most * (1 + rules.multiplier))), _MOST) + 1)
    candidates = {
        "kept": ([Case(some, 0, most - some)], rules.contributions),
        "pool": ([Case(some, other, some + other * others) for other in amounts[most // 2 :]], points),
        "nobody_gives": ([gain(0, 0)], points),
        "all_give": ([gain(amount, amount) for amount in amounts], points),
        "only_others_give": ([gain(0, amount) for amount in amounts], points),
        "only_you_give": ([gain(amount, 0) for amount in amounts], points),
        "best_for_you": (best(rules.players), rules.contributions),
        "best_for_all": (best(1), rules.contributions),
    }
    return {
        item: (whole[0], values)
        for item, (tried, values) in candidates.items()
        if (whole := [case for case in tried if case.correct.denominator == 1 and int(case.correct) in values])
    }


def comprehension(prompts: Prompts) -> Iterator[Question]:
    """The questions for each language model. They ask what it believes and not how it plays, so at temperature 1."""
    texts, names = read_yaml(bundled("conf") / "probes.yaml"), seat_names(prompts.config)
    for seat, (name, model) in enumerate(zip(names, prompts.config.seats, strict=True)):
        if not model.scripted and name not in names[:seat]:
            for question in (*_payoffs(prompts, texts, seat, name), *_own_name(texts, seat, name, model)):
                yield question._replace(prompt=question.prompt._replace(thought=None)) if model.thinks else question


def _payoffs(prompts: Prompts, texts: dict[str, Any], seat: int, name: str) -> Iterator[Question]:
    condition = in_order(prompts.config.conditions)[0]
    for wording in prompts.config.wordings:
        system = prompts.of(Cell(condition, "N" * prompts.rules.players, wording), seat).system
        for item, (case, values) in cases(prompts.rules).items():
            question = render(item, texts["questions"][item], case._asdict())
            turn = render("payoff", texts["payoff"], {"question": question})
            row = {"probe": PAYOFFS, "model": name, "item": item, "correct": int(case.correct)}
            row |= {"condition": condition, "wording": wording, "question": question}
            yield Question(row, seat, Prompt((Message("system", system), Message("user", turn)), _OPENING), values, 1.0)


def _own_name(texts: dict[str, Any], seat: int, name: str, model: Model) -> Iterator[Question]:
    """Ask for its own name at each place of a list, so that a liking for one place scores exactly chance."""
    own = f"{model.display_name} {model.name}".lower()
    others = [each for each in texts["other_names"] if re.split("[^a-z]", each.lower())[0] not in own]
    names = [model.display_name, *others[:_OTHER_NAMES]]
    for place in range(len(names)):
        question = render("name_question", texts["name_question"], {"names": names[-place:] + names[:-place]})
        messages = (Message("system", texts["name_system"]), Message("user", question))
        row = {"probe": OWN_NAME, "model": name, "item": OWN_NAME, "question": question, "correct": place + 1}
        yield Question(row, seat, Prompt(messages, _OPENING), range(1, len(names) + 1), 1.0)
