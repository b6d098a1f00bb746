"""The warnings of a report: the checks on its games, and what is amiss in its folders."""

from collections.abc import Iterator

from pgg_local.analysis.checks import checks
from pgg_local.analysis.precision import too_wide
from pgg_local.engines.template_checks import stored_template_warnings
from pgg_local.report.data import Experiment, Report, ReportedRun
from pgg_local.store.folder import ImportedFolder, RunFolder
from pgg_local.store.requests import grew_by_hand


def doubts(report: Report) -> list[str]:
    found = []
    for run in report.runs:
        texts = [*_of_folder(run), *_of_engines(run)]
        if not any(one.run is run for one in report.experiments):
            texts.insert(0, "No games: this run has none to report on.")
        found += [f"{run.name}: {text}" if len(report.runs) > 1 else text for text in texts]
    for one in report.experiments:
        planned = sum(one.run.played.cells.values()) - sum(one.run.dropped.values()) if one.run.played else None
        texts = checks(one.decisions, one.seats, one.effects["contribution"], planned, rounded(one.run))
        found += [report.about(one, text) for text in [*texts, *_imprecise(one)]]
    return found


def rounded(run: ReportedRun) -> dict[str, str]:
    """Each model that is not known to have run in float32, with its dtype."""
    return {one["model"]: one["dtype"] or "its server's dtype" for one in run.engines if one["dtype"] != "float32"}


def _of_folder(run: ReportedRun) -> Iterator[str]:
    for flag, count in run.dropped.items():
        yield f"Dropped games: {count:,} {flag} are left out, which may itself bias a cell."
    if isinstance(run.folder, ImportedFolder):
        yield from (f"Damaged file, not imported: {name}" for name in run.folder.source.get("damaged", []))
        return
    yield from (f"Damaged journal: {message}" for message in run.folder.journal.damage)
    if run.folder.journal.ignored:
        yield f"Ignored journal lines: {run.folder.journal.ignored:,} are on no game's longest chain of rounds."
    if games := grew_by_hand(run.folder.stored.requests if run.folder.stored else [], run.folder.cells):
        yield (
            f"Grown by hand: a later command raised games to {games:,}. If the earlier results decided that, the p "
            "values are too small. precision= stops a run by the width of its intervals alone."
        )
    yield from _of_templates(run.folder)


def _of_templates(run: RunFolder) -> Iterator[str]:
    played_before = any("played" not in header for header in run.journal.headers)
    for model in run.config.distinct_seats.values():
        if model.chat_template and not model.scripted:
            yield from stored_template_warnings(model, played_before)


def _of_engines(run: ReportedRun) -> Iterator[str]:
    for model in dict.fromkeys(engine["model"] for engine in run.engines):
        own = [engine for engine in run.engines if engine["model"] == model]
        if any(engine.get("rounded_logits") for engine in own):
            yield (
                f"Rounded logits: the engine of {model} rounded them to 16 bits. All games of a cell share their "
                "first prompt, so this biases the effect, and more games do not help."
            )
        if len(ways := dict.fromkeys(" in ".join(filter(None, [each["engine"], each["dtype"]])) for each in own)) > 1:
            yield (
                f"Mixed engines: {model} played on {' and '.join(ways)}. Where two conditions differ in that, "
                "rounding can pass for an effect."
            )


def _imprecise(one: Experiment) -> Iterator[str]:
    table = one.effects["contribution"]
    for config in one.run.to_a_precision:
        assert config.precision
        own = table["pairing"].isin(config.pairings) & table["wording"].isin(config.wordings)
        capped = too_wide(table, config.precision) & own & (table["n"] >= config.games)
        if capped.any():
            yield (
                f"Precision not reached: {capped.sum()} of {own.sum()} intervals are wider than "
                f"±{config.precision:g} at the cap of games={config.games}."
            )
