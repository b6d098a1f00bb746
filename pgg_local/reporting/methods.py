"""The section that says how the numbers came about, as paragraphs to adapt for a paper. methods.jinja has the text."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from pgg_local.analysis.adjusted import LEAST_PAIRS
from pgg_local.analysis.distributions import ADJUSTED
from pgg_local.analysis.effects import by_wording
from pgg_local.analysis.games import disposition_name
from pgg_local.columns import split_labels
from pgg_local.config.game import FileGameSettings
from pgg_local.config.identity import seat_names
from pgg_local.config.model import RULE_KEYS
from pgg_local.config.schema import Config, Model
from pgg_local.game.definition import FieldRule
from pgg_local.game.rules import Rules
from pgg_local.play.design import deciding_seats
from pgg_local.reporting import words
from pgg_local.reporting.blocks import Block, Folded, Section, collected
from pgg_local.reporting.checks import requested_rows
from pgg_local.reporting.gather import Experiment, Report, ReportedRun
from pgg_local.reporting.words import listed, ordinal
from pgg_local.store.folder import RunFolder


def section(report: Report) -> Section:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)  # The page escapes the paragraphs.
    environment.filters.update(counted=words.counted, listed=listed, pairing=words.pairing, game=words.game)
    environment.filters.update(seats=_seats, g="{:g}".format, n="{:,}".format)
    template = environment.from_string((resources.files("pgg_local.reporting") / "methods.jinja").read_text("utf-8"))
    content: dict[str, list[Block]] = {"": []}
    for run in report.runs:
        experiments = [experiment for experiment in report.experiments if experiment.run is run]
        values = _of_run(run, experiments) | (_of_play(run.played) if run.played else {})
        texts = (template.render(values, paragraph=name) for name in ("design", "statistics"))
        paragraphs = [" ".join(text.split()) for text in texts if text.strip()]
        if len(experiments) == 1:
            content.setdefault(report.heading(experiments[0]), []).extend(paragraphs)
        else:
            content[""] += [Folded(run.name, paragraphs)] if len(report.runs) > 1 else paragraphs
    return collected("Methods", content)


def _of_run(run: ReportedRun, experiments: Sequence[Experiment]) -> dict[str, Any]:
    """What the template is told of any run."""
    tables = [experiment.main for experiment in experiments if len(experiment.main)]
    families = dict(sorted((table["study"].iloc[0], int(table["family_size"].iloc[0])) for table in tables))
    requested = [(request, requested_rows(table, request)) for request in run.to_a_precision for table in tables]
    return {
        "run": run,
        "of_game_file": bool(run.played and isinstance(run.played.config.game, FileGameSettings)),
        "experiment": experiments[0] if experiments else None,
        "finished": sum(experiment.finished_games for experiment in experiments),
        "effects": tables[0].to_dict("list") if tables else None,
        "sampled": by_wording(tables[0]).query("not exact").to_dict("list") if tables else None,
        "is_ridge": any((table["plain_floor"] & (table["estimator"] == ADJUSTED)).any() for table in tables),
        "families": [f"{words.counted(size, 'test')} in {words.study(study)}" for study, size in families.items()],
        "least_pairs": LEAST_PAIRS,
        "precisions": [(request, (rows["ci_high"] - rows["ci_low"]).max() / 2) for request, rows in requested],
    }


def _of_play(folder: RunFolder) -> dict[str, Any]:
    """What the template is told of a run that was played here."""
    config, headers, rules = folder.config, folder.journal.headers, folder.config.game.rules
    letters, deciding = sorted(set("".join(config.pairings)), key=words.letter_order), deciding_seats(rules)
    texts = {folder.prompts.of(cell, seat) for cell in folder.cells for seat in deciding}
    labels = [{seat.recorded_label(round + 1) for round in range(rules.rounds)} for seat in texts]
    versions = (f"{name} {version}" for header in headers for name, version in header["versions"].items() if version)
    return {
        "config": config,
        "game": config.game,
        "rules": rules,
        "parameters": _parameters(rules),
        "stages": [_stage(rules, name) for name, stage in rules.stages.items() if stage.ask or stage.draw],
        "idle": [seat for seat in range(rules.players) if seat not in deciding],
        "has_model": any(not config.seats[seat].scripted for seat in deciding),
        "models": dict(zip(seat_names(config), config.seats, strict=True)),
        "lineup": _lineup(config),
        "labels": _labels(folder),
        "labels_change": any(len(of_seat) > 1 for of_seat in labels),
        "dispositions": [f"{disposition_name(letter)} ({letter})" for letter in letters],
        "planned": list(folder.cells.values()),
        "versions": list(dict.fromkeys(versions)),
        "commits": list(dict.fromkeys(f"commit {header['commit']}" for header in headers if header["commit"])),
    }


def _parameters(rules: Rules) -> list[str]:
    """Each parameter with its value, but for the blocks that belong to a stage which was not played."""
    unplayed = rules.definition.stages.keys() - rules.stages.keys()
    return [
        f"{name} = {', '.join(map(str, value)) + ' by seat' if isinstance(value, list) else value}"
        for name, value in rules.definition.flat_parameters().items()
        if "." not in name or name.partition(".")[0] not in unplayed
    ]


def _stage(rules: Rules, name: str) -> str:
    """A sentence on who took part in a stage, and on what was drawn and asked there."""
    stage = rules.stages[name]
    who = "each player" if stage.who.source == "True" else f"each player for whom {stage.who.source}"
    parts = [f"had {field} drawn by lot ({_legal(question)})" for field, question in stage.draw.items()]
    if stage.ask:
        parts.append(f"was asked for {listed(f'{field} ({_legal(asked)})' for field, asked in stage.ask.items())}")
    return f"In the stage “{name}”, {who} {listed(parts)}."


def _legal(question: FieldRule) -> str:
    if question.text:
        legal = f"a text of at most {question.text.source} tokens"
    elif question.highest:
        legal = f"a whole number from {question.lowest.source} to {question.highest.source}"
    else:
        legal = listed((f"“{word}”" for word in question.options or ()), "or")
    return f"{legal}, for each other player" if question.for_each_other else legal


def _player(model: Model) -> str:
    if model.scripted:
        rules = [f"{key} “{getattr(model, key)}”" for key in RULE_KEYS.values() if getattr(model, key)]
        rules += [f"rule for {field} “{rule}”" for field, rule in model.rules.items()]
        return f"the scripted strategy {model.id}" + (f" ({', '.join(rules)})" if rules else "")
    details = [model.revision and f"revision {model.revision}", model.quantization and f"{model.quantization} weights"]
    if model.adapter:
        details.append("a LoRA adapter" + (f" at revision {model.adapter_revision}" if model.adapter_revision else ""))
    if model.steering and model.steers:
        layer, strength = model.steering.layer, model.steering.strength
        details.append(
            f"with {strength:.15g} times direction.{layer} of the file {model.steering.revision} added to the output "
            f"of block {layer} at every position, where blocks count from 0"
        )
    details += [f"template variable {name}={value}" for name, value in model.template_args.items()]
    return f"{model.name} ({', '.join(filter(None, details))})" if any(details) else model.name


def _seats(seats: Sequence[int]) -> str:
    if len(seats) > 2 and seats[-1] - seats[0] == len(seats) - 1:
        return f"the {ordinal(seats[0])} to {ordinal(seats[-1])} seats"
    return f"the {listed(map(ordinal, seats))} seat{'s' if seats[1:] else ''}"


def _lineup(config: Config) -> str:
    seats: dict[str, list[int]] = {}
    for seat, name in enumerate(seat_names(config)):
        seats.setdefault(name, []).append(seat)
    players = [_player(config.seats[taken[0]]) for taken in seats.values()]
    if len(players) == 1:
        return f"Every seat was played by {players[0]}."
    parts = [
        f"{'another version of ' if player in players[:place] else ''}{player} in {_seats(taken)}"
        for place, (player, taken) in enumerate(zip(players, seats.values(), strict=True))
    ]
    return f"The players were {listed(parts)}."


def _labels(folder: RunFolder) -> list[str]:
    """What each condition called the other players: once if all seats were told the same, and else seat by seat."""
    players, conditions = folder.config.game.players, []
    for condition in dict.fromkeys(cell.condition for cell in folder.cells):
        cells = {cell.wording: cell for cell in folder.cells if cell.condition == condition}.values()
        told: dict[str, list[int]] = {}
        for seat in range(players):
            labels = dict.fromkeys(folder.prompts.of(cell, seat).recorded_label(1) for cell in cells)
            texts = [listed(f"“{part}”" for part in split_labels(label, players)) for label in labels]
            told.setdefault(" or ".join(texts), []).append(seat)
        parts = [f"{text} for {_seats(seats)}" for text, seats in told.items()] if len(told) > 1 else list(told)
        conditions.append(f"{condition} ({'; '.join(parts)})")
    return conditions
