"""From run folders to effects.csv, effects.tex, figures/ and report.html."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pgg_local.errors import NO_SPACE, RunError, UserError
from pgg_local.reporting import (
    across_games,
    beliefs,
    checks,
    comparison,
    effects,
    figures,
    findings,
    humans,
    methods,
    opening,
    page,
    play,
    probes,
    reasoning,
    sanctions,
    screen,
    trace,
    trends,
    viewer,
)
from pgg_local.reporting.blocks import Section
from pgg_local.reporting.gather import Report, gather
from pgg_local.store import derived, manifest
from pgg_local.store.folder import Folder

log = logging.getLogger(__name__)

# The page, in order. The findings of all go into the first, and the checks stand beside its lead.
SECTIONS: list[Callable[[Report], Section]] = [
    findings.section,
    trends.section,
    comparison.baseline_section,
    across_games.motives_section,
    across_games.section,
    comparison.section,
    screen.section,
    effects.names_section,
    effects.section,
    sanctions.section,
    humans.section,
    effects.rounds_section,
    effects.word_order_section,
    beliefs.section,
    probes.section,
    trace.section,
    play.section,
    play.answers_section,
    reasoning.section,
    viewer.section,
    methods.section,
]


def build_report(folders: Sequence[Folder], out: Path, **options: Any) -> list[str]:
    """Write the report into `out`, log its checks as warnings, and return its findings, a sentence or two a line.

    `options` are those of `gather`. All files are made in memory first, so that they are replaced almost at once.
    """
    report = gather(folders, **options)
    conditions = {name for experiment in report.experiments for name in experiment.seats["condition"].unique()}
    with figures.drawing(conditions):
        sections = opening.arranged(report, [section(report) for section in SECTIONS])
        caveats = checks.grouped(report, [checks.caveats(report), *(section.caveats for section in sections)])
        content = {name: text.encode() for section in sections for name, text in section.files.items()}
        content |= page.render(report, sections, caveats)
    try:
        derived.write_report(out, content, folders, options)
    except OSError as error:
        raise _unwritable(out, error) from error
    for caveat in caveats:
        log.warning("%s", caveat)
    return opening.lines(report, sections[0])


def prepare(out: Path, folders: Sequence[Path]) -> None:
    """Make `out`, and refuse it if the report on `folders` cannot go there."""
    if manifest.exists(out) and [out.resolve()] != [folder.resolve() for folder in folders]:
        raise UserError(f"{out} is a run folder, and this would replace its own report. Choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise _unwritable(out, error) from error


def _unwritable(out: Path, error: OSError) -> Exception:
    if error.errno in NO_SPACE:
        return RunError(f"cannot write the report to {out}: {error.strerror}. Free some space")
    return UserError(f"Cannot write the report to {out}: {error.strerror}. Give report another folder with --out.")
