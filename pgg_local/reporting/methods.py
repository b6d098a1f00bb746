"""The section that says how the numbers came about, as a paragraph to adapt for a paper."""

from collections.abc import Iterator, Sequence

from pgg_local.analysis.adjusted import LEAST_PAIRS
from pgg_local.analysis.distributions import ADJUSTED, PLAIN
from pgg_local.analysis.games import ALL, disposition_name
from pgg_local.analysis.words import counted, letter_order, listed, ordinal, study
from pgg_local.columns import LABEL_SEPARATOR
from pgg_local.config.identity import seat_names
from pgg_local.config.model import RULE_KEYS
from pgg_local.config.schema import Config, GameSettings, Model
from pgg_local.reporting import exports
from pgg_local.reporting.blocks import Block, Folded, Section
from pgg_local.reporting.data import Experiment, Report, ReportedRun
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
        texts = list(filter(None, [" ".join(design), " ".join(_statistics(run, experiments))]))
        blocks += [Folded(run.name, texts)] if len(report.runs) > 1 else texts
    return Section("Methods", blocks)


def _player(model: Model) -> str:
    if model.scripted:
        rules = [f"{key} “{text}”" for key in RULE_KEYS.values() if (text := getattr(model, key))]
        return f"the scripted strategy {model.id}" + (f" ({', '.join(rules)})" if rules else "")
    details = [model.revision and f"revision {model.revision}", model.quantization and f"{model.quantization} weights"]
    if model.adapter:
        details.append("a LoRA adapter" + (f" at revision {model.adapter_revision}" if model.adapter_revision else ""))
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
    players = [_player(config.seats[own[0]]) for own in seats.values()]
    if len(seats) == 1:
        return f"Every seat was played by {players[0]}."
    players = [f"another version of {each}" if each in players[:at] else each for at, each in enumerate(players)]
    each = [f"{player} in {_seats(own)}" for player, own in zip(players, seats.values(), strict=True)]
    return f"The players were {listed(each)}."


def _labels(folder: RunFolder) -> Iterator[str]:
    """What each condition called the other players: once if all seats were told the same, and else seat by seat."""
    config, prompts, parts, varies = folder.config, folder.prompts, [], False
    for condition in dict.fromkeys(cell.condition for cell in folder.cells):
        cells = {cell.wording: cell for cell in folder.cells if cell.condition == condition}.values()
        told: dict[str, list[int]] = {}
        for seat in range(config.game.players):
            labels = [prompts.of(cell, seat).recorded_label for cell in cells]
            texts = [listed(f"“{each}”" for each in label.split(LABEL_SEPARATOR)) for label in dict.fromkeys(labels)]
            told.setdefault(" or ".join(texts), []).append(seat)
            varies |= labels != [prompts.of(cell, seat, 1).recorded_label for cell in cells]
        each = [f"{text} for {_seats(seats)}" for text, seats in told.items()] if len(told) > 1 else told
        parts.append(f"{condition} ({'; '.join(each)})")
    yield f"The prompts of the conditions differed only in what they called the other players: {listed(parts)}."
    if varies:
        yield "Those are the labels of the first game; they changed with the game's number."


def _length(game: GameSettings) -> Iterator[str]:
    if game.end_chance:
        yield (
            f"After each round the game ended with a chance of {100 * game.end_chance:g}%, which the players were "
            "told. A game's length was drawn from the seed, and was the same under every condition."
        )
    if not game.tell_rounds:
        yield f"The players were not told the {'largest ' if game.end_chance else ''}number of rounds."


def _stages(game: GameSettings) -> Iterator[str]:
    if "talk" in game.stages:
        yield (
            f"Before contributing, each player wrote a message of at most {counted(game.talk.tokens, 'token')}, which "
            "all the others read."
        )
    each = game.rules.individual_feedback
    yield f"After contributing, the players learnt {'what each had given' if each else 'only the size of the pool'}."
    sanctions = {
        "punish": ("punishment", game.punish, "took {:g} from"),
        "reward": ("reward", game.reward, "gave {:g} to"),
    }
    for noun, terms, effect in (sanctions[stage] for stage in game.stages if stage in sanctions):
        capped = terms is game.punish and game.punish.capped
        yield (
            f"Each could then put up to {counted(terms.most, f'{noun} point')} on each other player. A point cost the "
            f"sender {terms.cost:g} and {effect.format(terms.impact)} the target"
            + (", who could lose no more than it had gained in that round." if capped else ".")
        )
    if sanctions.keys() & game.stages:
        yield "Targets came in an order drawn from the seed, and learnt the sum that they received but not from whom."


def _design(folder: RunFolder, finished: int) -> Iterator[str]:
    config, game = folder.config, folder.config.game
    yield (
        f"We ran an iterated public goods game after Long and Teplica (arXiv 2508.18467), with {game.players} players "
        f"and {'at most ' if game.end_chance else ''}{counted(game.rounds, 'round')}. In each round a player received "
        f"{counted(game.endowment, 'point')} and contributed a whole number of them to a pool, which was multiplied "
        f"by {game.multiplier:g} and shared equally."
    )
    yield from (*_stages(game), *_length(game), _lineup(config), *_labels(folder))
    letters = sorted(set("".join(config.pairings)), key=letter_order)
    dispositions = listed((f"{disposition_name(letter)} ({letter})" for letter in letters), "or")
    least, most = min(folder.cells.values()), max(folder.cells.values())
    fewest = f"{least:,} to " if least < most else ""
    yield (
        f"Each seat was {dispositions}, in {counted(len(config.pairings), 'pairing')} "
        f"({', '.join(map(exports.pairing, config.pairings))}) and {counted(len(config.wordings), 'wording')} "
        f"({', '.join(config.wordings)}). We planned {fewest}{counted(most, 'game')} per "
        f"cell, and finished {finished:,} of {sum(folder.cells.values()):,}."
    )


def _decisions(config: Config) -> Iterator[str]:
    has_model = not all(model.scripted for model in config.seats)
    if config.reminder:
        yield "A reminder ended the prompt of every round."
    for name, model in dict(zip(seat_names(config), config.seats, strict=True)).items():
        if model.thinks:
            yield (
                f"Before each reply {name} thought for at most {model.thinking_tokens} tokens, at temperature "
                f"{model.thinking_temperature:g} and top-p {model.thinking_top_p:g}. A thought that had not ended by "
                "then was closed, and no thought stayed in the history."
            )
    if config.reasoning and has_model:
        yield f"Before each answer a model wrote its reasoning, in at most {config.reasoning_tokens} tokens."
    if has_model:
        how = "We computed the exact distribution of" if config.decoding == "exact" else "We sampled token by token"
        yield f"{how} each answer, constrained by Outlines to the legal ones, at temperature {config.temperature:g}."
    if config.decoding == "exact":
        sampled = ["thought"] * any(model.thinks for model in config.seats)
        if sampled := sampled + ["reasoning"] * (config.reasoning and has_model):
            yield f"The distribution is exact given the sampled {listed(sampled)}."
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
        yield f"Installed were {listed(versions)}{f', with pgg_local at {listed(commits)}' if commits else ''}."
    yield f"The run's fingerprint is {folder.fingerprint}."


def _imported(run: ReportedRun, folder: ImportedFolder, finished: int) -> Iterator[str]:
    if run.of_people:
        yield folder.source["methods"]
        return
    yield (
        f"We reanalysed {counted(finished, 'game')} logged by Long and Teplica (arXiv 2508.18467; "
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
    if any(one.told_apart for one in experiments):
        yield "Since the seats were told different things, each was analysed on its own."
    for flag, count in run.dropped.items():
        yield f"We left out the games {flag} ({count:,})."
    for config in run.to_a_precision:
        yield (
            f"We played {listed(map(exports.pairing, config.pairings))} in {listed(config.wordings)} until the 95% "
            f"intervals for contributions were within ±{config.precision:g} points, looking only at their widths, "
            f"or up to {counted(config.games, 'game')} per cell."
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
    sizes = listed(f"{counted(size, 'test')} in {study(name)}" for name, size in families.items())
    yield f"Intervals are 95% and unadjusted; p values were adjusted by Holm's method within each study ({sizes})."
    if run.smallest_effect:
        yield f"Equivalence was tested by two one-sided tests at 5%, with a margin of {run.smallest_effect:g} points."
