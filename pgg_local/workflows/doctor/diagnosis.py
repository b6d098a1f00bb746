"""What a check finds, and which findings stop a command."""

import logging
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pgg_local.errors import UserError

log = logging.getLogger(__name__)


class Diagnosis(NamedTuple):
    """What a check found. Only `failed` stops a command, so a check that cannot tell says `unknown`."""

    check: str
    status: Literal["ok", "unknown", "warning", "failed", "skipped"]
    #: For a warning or a failure, the cause and the fix.
    text: str


def with_skips(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    """Each diagnosis once. A fault is marked as skipped if the user has waived its check, for misjudging a machine."""
    waived = os.environ.get("PGG_SKIP_CHECKS", "").replace(",", " ").split()
    faults = ("warning", "failed")
    return [
        finding._replace(status="skipped") if finding.check in waived and finding.status in faults else finding
        for finding in dict.fromkeys(findings)
    ]


def require(findings: Iterable[Diagnosis]) -> None:
    """Raise the first failure, or else log the warnings."""
    findings = with_skips(findings)
    failures = [finding.text for finding in findings if finding.status == "failed"]
    if failures:
        raise UserError(failures[0])
    for finding in findings:
        if finding.status == "warning":
            log.warning("%s", finding.text)
