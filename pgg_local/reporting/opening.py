"""The top of the report: a sentence on the experiment, the main finding with its figure, and the other findings."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.reporting import words
from pgg_local.reporting.blocks import Block, Figure, Finding, Lead, Priority, Section
from pgg_local.reporting.gather import Experiment, Report

_STAGES = {"talk": "messages", "believe": "stated beliefs", "punish": "punishment", "reward": "reward"}
Leader = TypeVar("Leader", Finding, Figure)


def sentence(report: Report) -> str:
    """Who played what, and what was varied."""
    played = [experiment for experiment in report.experiments if experiment.finished_games]
    if not played:
        return ""
    count = sum(experiment.finished_games for experiment in played)
    kinds = {words.game(experiment.game_name) for experiment in played}
    games = words.counted(count, *kinds) if len(kinds) == 1 else f"{count:,} games of {len(kinds)} kinds"
    of_models = [experiment for experiment in played if not experiment.run.of_people]
    conditions = {name for experiment in of_models for name in experiment.seats["condition"].unique()}
    told = f", under {len(conditions)} descriptions of the other players" if len(conditions) > 1 else ""
    if conditions == {BASELINE, NAME}:
        told = ", each player being told either no name for the others or that they bear its own"
    if len(played) == 1:
        return f"{_players(played[0])} played {games}{_rules(played[0])}{told}."
    models = {model for experiment in of_models for model in experiment.subjects}
    players = [words.counted(len(models), "model")] if models else []
    if len(of_models) < len(played):
        players.append("people")
    return f"{words.capital(words.listed(players))} played {games}{_stop(played)} in {len(played)} experiments{told}."


def _stop(experiments: Sequence[Experiment]) -> str:
    """The round after which all of them were stopped, if that came before the end that their players expected."""
    stop, *others = {experiment.variations.get("stop_after") for experiment in experiments}
    return f" (stopped after round {stop})" if stop and not others else ""


def _players(experiment: Experiment) -> str:
    models, size = words.few(list(map(experiment.short, experiment.models))), experiment.keys["players"]
    if "population" in experiment.variations:
        sizes = sorted({json.loads(text)["population"] for text in experiment.seats["variations"].unique()})
        who = "people" if experiment.run.of_people else f"players ({models})"
        return f"Populations of {words.listed(map(str, sizes), 'or')} {who}, in new groups of {size} in each round,"
    if experiment.run.of_people:
        return f"Groups of {size} people"
    return f"{size} copies of {models}" if len(experiment.models) == 1 else models


def _rules(experiment: Experiment) -> str:
    rounds = words.counted(experiment.keys["rounds"], "round")
    if not experiment.run.played:
        return f" of {rounds}"
    game = experiment.config.game
    text = f" of up to {rounds}" if game.end_chance or game.rules.definition.ends else f" of {rounds}"
    text += _stop([experiment])
    stages = [_STAGES[name] for name in game.stages if name in _STAGES]
    return f"{text} with {words.listed(stages)}" if stages else text


def arranged(report: Report, sections: Sequence[Section]) -> list[Section]:
    """The sections, of which the first now starts with the lead and holds the findings of all."""
    # Each block, after the place of its section and the heading of its experiment, if the report has several.
    placed = [
        (place, heading, block)
        for place, section in enumerate(sections)
        for heading, blocks in {"": section.blocks, **section.folds}.items()
        for block in blocks
    ]
    findings, figures = _highest(placed, Finding), _highest(placed, Figure)[:1]
    leading = [block for _, block in (*findings, *figures)]
    if not findings:  # None is about all the experiments, so the headline of each leads.
        firsts = [(heading, fold[0]) for heading, fold in report.in_order(sections[0].folds) if fold]
        findings = [(heading, Finding("", first.subject)) for heading, first in firsts if isinstance(first, Finding)]
    # Blocks that have left their experiment's fold start with its heading.
    lead = Lead(
        [replace(block, subject=f"{head}: {block.subject}".strip()) if head else block for head, block in findings],
        [replace(block, caption=f"{head}. {block.caption}") if head else block for head, block in figures],
    )
    kept: list[dict[str, list[Block]]] = [{"": []} for _ in sections]
    kept[0][""].append(lead)
    for place, heading, block in placed:
        if not any(block is leader for leader in leading):
            kept[0 if isinstance(block, Finding) else place].setdefault(heading, []).append(block)
    return [replace(section, blocks=rest.pop(""), folds=rest) for section, rest in zip(sections, kept, strict=True)]


def _highest(placed: Sequence[tuple[int, str, Block]], kind: type[Leader]) -> list[tuple[str, Leader]]:
    """The findings, or the figures, that have the highest priority, each with its heading."""
    candidates = [(heading, block) for _, heading, block in placed if isinstance(block, kind) and block.priority]
    top = max((block.priority for _, block in candidates), default=None)
    return [(heading, block) for heading, block in candidates if block.priority == top]


def lines(report: Report, section: Section) -> list[str]:
    """The first of the `arranged` sections, as text for a terminal."""
    lead, *rest = section.blocks
    assert isinstance(lead, Lead)
    priority = max((finding.priority for finding in lead.findings), default=Priority.NONE)
    if priority >= Priority.ACROSS_GAMES:  # Each run's own findings would bury the one on all of them.
        return list(map(_line, lead.findings))
    if priority == Priority.SCREEN:  # Only the verdict adds to a screen's.
        rest = [block for block in rest if isinstance(block, Finding) and block.badge]
    for heading, fold in report.in_order(section.folds):
        rest += [f"{heading}:", *fold]
    return list(map(_line, [*lead.findings, *rest]))


def _line(block: Block) -> str:
    if not isinstance(block, Finding):
        return str(block)
    return " ".join(filter(None, [block.subject, block.badge and f"[{block.badge}]", block.text]))
