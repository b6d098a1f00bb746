"""From run folders to effects.csv, effects.tex, figures/ and report.html."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pgg_local.errors import NO_SPACE, RunError, UserError
from pgg_local.report import (
    baseline,
    comparison,
    effects,
    findings,
    methods,
    names,
    page,
    play,
    probes,
    reasoning,
    rounds,
    style,
    viewer,
)
from pgg_local.report.blocks import Section
from pgg_local.report.data import Report
from pgg_local.report.doubts import doubts
from pgg_local.report.gather import gather
from pgg_local.store import derived, manifest
from pgg_local.store.folder import Folder

log = logging.getLogger(__name__)

# The page, in order. The checks stand beside the first section.
SECTIONS: list[Callable[[Report], Section]] = [
    findings.section,
    names.section,
    effects.section,
    rounds.section,
    baseline.section,
    comparison.section,
    probes.section,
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
    with style.drawing():
        sections = [section(report) for section in SECTIONS]
        warnings = list(dict.fromkeys([*doubts(report), *(text for one in sections for text in one.warnings)]))
        content = {name: text.encode() for section in sections for name, text in section.files.items()}
        content |= page.render(report, sections, warnings)
    try:
        derived.write_report(out, content, folders, options)
    except OSError as error:
        raise _unwritable(out, error) from error
    for warning in warnings:
        log.warning("%s", warning)
    return findings.lines(sections)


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
