"""The result of one check, and what play and `submit` make of several."""

import logging
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pgg_local.errors import UserError

log = logging.getLogger(__name__)

#: Lists the checks that must not stop a command, for a machine that they misjudge.
SKIP_VARIABLE = "PGG_SKIP_CHECKS"


class Diagnosis(NamedTuple):
    """What a check found. Only `failed` stops a command, so a check that cannot tell says `unknown`."""

    check: str
    status: Literal["ok", "unknown", "warning", "failed", "skipped"]
    #: For a warning or a failure, the cause and the fix.
    text: str


def with_skips(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    """Each diagnosis once, with the faults that the user has waived marked as skipped."""
    waived = os.environ.get(SKIP_VARIABLE, "").replace(",", " ").split()
    return [
        found._replace(status="skipped") if found.check in waived and found.status in ("warning", "failed") else found
        for found in dict.fromkeys(findings)
    ]


def require(findings: Iterable[Diagnosis]) -> None:
    """Raise the first failure, or else log the warnings."""
    found = with_skips(findings)
    if failed := next((each for each in found if each.status == "failed"), None):
        raise UserError(failed.text)
    for each in found:
        if each.status == "warning":
            log.warning("%s", each.text)


def gigabytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GB"
