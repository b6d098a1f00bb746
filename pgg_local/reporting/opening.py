"""The top of the report: a sentence on the experiment, the main finding with its figure, and the other findings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from pgg_local.analysis import words
from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.games import in_order
from pgg_local.analysis.verdicts import Reading
from pgg_local.reporting import baseline, comparison, effects, findings, humans, names, play, sanctions
from pgg_local.reporting.blocks import Block, Figure, Finding, Heading, Lead, Section
from pgg_local.reporting.data import Experiment, Report

Sections = Mapping[Callable[[Report], Section], Section]

_STAGES = {"talk": "messages", "punish": "punishment", "reward": "reward"}
_MOST_NAMED = 4


def sentence(report: Report) -> str:
    """Who played what, and what was varied."""
    played = [one for one in report.experiments if one.finished_games]
    if not played:
        return ""
    count = words.counted(sum(one.finished_games for one in played), "public goods game")
    conditions = in_order(name for one in played if not one.run.of_people for name in one.seats["condition"].unique())
    if len(played) == 1:
        return f"{_players(played[0])} played {count}{_rules(played[0])}{_told(conditions)}."
    models = {model for one in played if not one.run.of_people for model in one.subjects}
    who = [words.counted(len(models), "model")] * bool(models) + ["people"] * any(one.run.of_people for one in played)
    return f"{words.capital(words.listed(who))} played {count} in {len(played)} experiments{_told(conditions)}."


def _players(one: Experiment) -> str:
    if one.run.of_people:
        return f"Groups of {one.keys['players']} people"
    if len(one.models) == 1:
        return f"{one.keys['players']} copies of {one.short(one.models[0])}"
    if len(one.models) > _MOST_NAMED:
        return f"{len(one.models)} different players"
    return words.listed(map(one.short, one.models))


def _rules(one: Experiment) -> str:
    game = one.run.played.config.game if one.run.played else None
    text = f" of {'up to ' if game and game.end_chance else ''}{words.counted(one.keys['rounds'], 'round')}"
    stages = [_STAGES[name] for name in game.stages if name in _STAGES] if game else []
    return f"{text} with {words.listed(stages)}" if stages else text


def _told(conditions: Sequence[str]) -> str:
    if conditions == [BASELINE, NAME]:
        return ", each player being told either no name for the others or that they bear its own"
    return f", under {len(conditions)} descriptions of the other players" if conditions[1:] else ""


def arranged(report: Report, made: Sections) -> list[Section]:
    """The sections, of which the first now starts with the lead and holds the findings of all."""
    first = next(iter(made.values()))
    lead, figure = _lead(report, made)
    moved = [*lead, figure]
    titles = {id(block): heading.text for each in made.values() for heading, block in _under_headings(each) if heading}
    lead = [
        replace(each, subject=f"{titles[id(each)]}: {each.subject}") if id(each) in titles else each for each in lead
    ]
    if figure and id(figure) in titles:
        figure = replace(figure, caption=f"{titles[id(figure)]}. {figure.caption}")

    def stays(block: Block) -> bool:
        return not any(block is each for each in moved)

    groups: dict[Heading | None, list[Block]] = {None: []}
    for section in made.values():
        for heading, block in _under_headings(section):
            if stays(block) and (section is first or isinstance(block, Finding)):
                groups.setdefault(heading, []).append(block)
    blocks: list[Block] = [Lead(lead, figure), *groups.pop(None)]
    for heading in sorted(filter(None, groups), key=lambda heading: heading.place or 0):
        blocks += [heading, *groups[heading]]
    rest = [
        replace(section, blocks=[block for block in section.blocks if stays(block) and not isinstance(block, Finding)])
        for section in made.values()
        if section is not first
    ]
    return [replace(first, blocks=blocks), *rest]


def _under_headings(section: Section) -> Iterator[tuple[Heading | None, Block]]:
    """Each block with the heading of the experiment that it is about, where the report has several."""
    heading = None
    for block in section.blocks:
        if isinstance(block, Heading) and block.place is not None:
            heading = block
        else:
            yield heading, block


def _lead(report: Report, made: Sections) -> tuple[list[Finding], Figure | None]:
    """The findings that answer the report's question, and the figure that shows them."""

    def parts(*functions: Callable[[Report], Section]) -> tuple[list[Finding], Figure | None]:
        blocks = [each for function in functions if function in made for each in _under_headings(made[function])]
        found = [block for heading, block in blocks if isinstance(block, Finding) and not heading]
        return found, next((block for _, block in blocks if isinstance(block, Figure)), None)

    if all(lead := parts(baseline.section)):
        return lead
    if all(one.keys["study"] == "ingroup" for one in report.experiments) and sanctions.section in made:
        blocks = made[sanctions.section].blocks
        if found := [block for block in blocks if isinstance(block, Finding)]:
            return found[:1], next((block for block in blocks if isinstance(block, Figure)), None)
    if all(one.run.of_people for one in report.experiments) and humans.section in made:
        blocks = made[humans.section].blocks
        if found := [block for block in blocks if isinstance(block, Finding)]:  # A model has taken their seats.
            figures = (block for block in blocks if isinstance(block, Figure))
            return found, next((figure for figure in figures if figure.name.startswith("predictions")), None)
    if all(lead := parts(comparison.section)):
        return lead
    figure = parts(names.section, effects.section, humans.section, play.section)[1]
    if len(report.experiments) > 1:
        return _each(made[findings.section]) if findings.section in made else [], figure
    return [each for each in parts(findings.section)[0] if each.badge != Reading.CANNOT_TELL], figure


def _each(section: Section) -> list[Finding]:
    """The first finding of each experiment, after its title."""
    firsts: dict[Heading, Finding] = {}
    for heading, block in _under_headings(section):
        if heading and isinstance(block, Finding):
            firsts.setdefault(heading, Finding(f"{heading.text}:", block.subject))
    return [firsts[heading] for heading in sorted(firsts, key=lambda heading: heading.place or 0)]


def lines(section: Section) -> list[str]:
    """The first of the `arranged` sections, as text for a terminal."""
    texts = []
    lead, *rest = section.blocks
    assert isinstance(lead, Lead)
    for block in [*lead.findings, *rest]:
        if isinstance(block, Finding):
            texts.append(" ".join(filter(None, [block.subject, block.badge and f"[{block.badge}]", block.text])))
        else:
            texts.append(f"{block.text}:" if isinstance(block, Heading) else str(block))
    return texts
