"""The section that says how the numbers came about, as a paragraph to adapt for a paper."""

from collections.abc import Iterable, Iterator, Sequence

from pgg_local.analysis.adjusted import LEAST_PAIRS
from pgg_local.analysis.distributions import ADJUSTED, PLAIN
from pgg_local.analysis.games import ALL
from pgg_local.config.identity import seat_names
from pgg_local.config.schema import Config, Model
from pgg_local.report import exports
from pgg_local.report.blocks import Block, Heading, Section
from pgg_local.report.data import Experiment, Report, ReportedRun
from pgg_local.store.folder import ImportedFolder, RunFolder


def section(report: Report) -> Section:
    blocks: list[Block] = []
    for run in report.runs:
        experiments = [one for one in report.experiments if one.run is run]
        finished = sum(one.finished_games for one in experiments)
        if isinstance(run.folder, RunFolder):
            design = [*_design(run.folder, finished), *_decisions(run.folder.config), *_software(run, run.folder)]
        else:
            design = list(_imported(run, run.folder, finished))
        blocks += [Heading(run.name)] if len(report.runs) > 1 else []
        blocks += filter(None, [" ".join(design), " ".join(_statistics(run, experiments))])
    return Section("Methods", blocks)


def _listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _player(model: Model) -> str:
    if model.scripted:
        return f"the scripted strategy {model.id}"
    details = [model.revision and f"revision {model.revision}", model.quantization and f"{model.quantization} weights"]
    return f"{model.name} ({', '.join(filter(None, details))})" if any(details) else model.name


def _design(folder: RunFolder, finished: int) -> Iterator[str]:
    config, game, seats = folder.config, folder.config.game, folder.config.distinct_seats
    yield (
        f"We ran an iterated public goods game after Long and Teplica (arXiv 2508.18467), with {game.players} players "
        f"and {_counted(game.rounds, 'round')}. In each round a player received {_counted(game.endowment, 'point')} "
        f"and contributed a whole number of them to a pool, which was multiplied by {game.multiplier:g} and shared "
        "equally."
    )
    first, *others = map(_player, seats.values())
    if len(set(seat_names(config))) == 1:
        yield f"Every seat was played by {first}."
    else:
        others = ["another version of it" if other == first else other for other in others]
        yield f"Seat 0 was {first}, playing with {_listed(others)}."
    labels = []
    for condition, cell in {cell.condition: cell for cell in folder.cells}.items():
        texts = dict.fromkeys(folder.prompts.of(cell, seat).recorded_label for seat in seats)
        labels.append(f"{condition} (“{'” or “'.join(texts)}”)")
    yield f"The prompts of the conditions differed only in what they called another player: {_listed(labels)}."
    least, most = min(folder.cells.values()), max(folder.cells.values())
    fewest = f"{least:,} to " if least < most else ""
    yield (
        f"Each seat was collective (C), neutral (N) or selfish (S), in {_counted(len(config.pairings), 'pairing')} "
        f"({', '.join(map(exports.pairing, config.pairings))}) and {_counted(len(config.wordings), 'wording')} "
        f"({', '.join(config.wordings)}). We planned {fewest}{_counted(most, 'game')} per "
        f"cell, and finished {finished:,} of {sum(folder.cells.values()):,}."
    )


def _decisions(config: Config) -> Iterator[str]:
    has_model = not all(model.scripted for model in config.seats)
    if config.reminder:
        yield "A reminder ended the prompt of every round."
    if config.reasoning and has_model:
        yield f"Before each answer a model wrote its reasoning, in at most {config.reasoning_tokens} tokens."
    if has_model:
        how = "We computed the exact distribution of" if config.decoding == "exact" else "We sampled token by token"
        yield f"{how} each answer, constrained by Outlines to the legal ones, at temperature {config.temperature:g}."
    if config.decoding == "exact":
        yield (
            "Each contribution was drawn by inverting its distribution at a random number that the conditions shared "
            f"(seed {config.seed}), so that games are paired across conditions."
        )
    else:
        yield f"The conditions' random numbers were independent (seed {config.seed})."


def _software(run: ReportedRun, folder: RunFolder) -> Iterator[str]:
    for engine in run.engines:
        details = ", ".join(filter(None, [engine["device"], engine["dtype"]]))
        yield f"{engine['model']} ran on the {engine['engine']} engine{f' ({details})' if details else ''}."
    headers = folder.journal.headers
    versions = {
        f"{name} {version}": None for header in headers for name, version in header["versions"].items() if version
    }
    commits = {f"commit {header['commit']}": None for header in headers if header["commit"]}
    if versions:
        yield f"Installed were {_listed(versions)}{f', with pgg_local at {_listed(commits)}' if commits else ''}."
    yield f"The run's fingerprint is {folder.fingerprint}."


def _imported(run: ReportedRun, folder: ImportedFolder, finished: int) -> Iterator[str]:
    yield (
        f"We reanalysed {_counted(finished, 'game')} logged by Long and Teplica (arXiv 2508.18467; "
        f"{folder.source['repository']}): 20 rounds, with 10 points a round, a multiplier of 1.6 and temperature 1."
    )
    if not run.dropped:
        yield f"Every decision was kept, including {folder.source['failed']:,} visibly failed replies scored as 0."


def _statistics(run: ReportedRun, experiments: Sequence[Experiment]) -> Iterator[str]:
    tables = [one.effects["contribution"] for one in experiments if len(one.effects["contribution"])]
    if not tables:
        return
    yield (
        "The unit of analysis was the game, and the outcome a seat's mean contribution, averaged over the seats where "
        "all had the same model and disposition. Unfinished games were left out."
    )
    for flag, count in run.dropped.items():
        yield f"We left out the games {flag} ({count:,})."
    for config in run.to_a_precision:
        yield (
            f"We played {_listed(map(exports.pairing, config.pairings))} in {_listed(config.wordings)} until the 95% "
            f"intervals were within ±{config.precision:g} points, looking only at their widths, or up to "
            f"{_counted(config.games, 'game')} per cell."
        )
    estimators = set(tables[0]["estimator"])
    if ADJUSTED in estimators:
        yield (
            "Each game's outcome was adjusted by a cross-fitted control variate, made from the differences between the "
            "moves and their stored distributions. Conditions were compared by a paired t test whose standard error "
            "was enlarged for heavy tails, and for rare events that those distributions allow."
        )
        if PLAIN in estimators:
            yield f"Contrasts with fewer than {LEAST_PAIRS} pairs were not adjusted."
    elif tables[0]["paired"].all():
        yield (
            "Conditions were compared by a paired t test whose standard error was enlarged for heavy tails, and was at "
            "least the endowment divided by twice the number of pairs."
        )
    else:
        yield "Conditions were compared by Welch's t test."
    if (tables[0]["wording"] == ALL).any():
        yield (
            "Effects were averaged over wordings with equal weights, taking the wider of the t interval across "
            "wordings and the interval from their own standard errors. That extrapolates to other wordings like these."
        )
    families = dict(sorted((table["study"].iloc[0], int(table["family_size"].iloc[0])) for table in tables))
    sizes = _listed(f"{_counted(size, 'test')} in Study {study}" for study, size in families.items())
    yield f"Intervals are 95% and unadjusted; p values were adjusted by Holm's method within each study ({sizes})."
    if run.smallest_effect:
        yield f"Equivalence was tested by two one-sided tests at 5%, with a margin of {run.smallest_effect:g} points."
