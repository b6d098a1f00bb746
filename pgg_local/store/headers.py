"""The first line of each journal file, which says what was really played, and the check that all of them agree."""

from contextlib import closing
from pathlib import Path
from typing import Any

from pgg_local.config.identity import conflicts, treatment
from pgg_local.config.schema import Config
from pgg_local.errors import MixedError
from pgg_local.store import log

Header = dict[str, Any]


def describe(config: Config, corrected: bool) -> Header:
    """What a header records of the experiment. `corrected` is whether format 1's release sent other tokens."""
    return {"played": treatment(config), "sampler": config.sampler, "corrected": corrected}


def read_all(folder: Path) -> dict[str, Header]:
    """The sound headers in a run folder, by the names of their files."""
    found = {}
    for path in log.log_files(folder / "journal"):
        with closing(log.read_lines(path)) as lines:
            first = next(lines, None)
        if first and first.content and "fingerprint" in first.content:
            found[path.name] = first.content
    return found


def from_first_release(headers: dict[str, Header]) -> list[str]:
    """The files that the first release wrote, whose headers hold only a fingerprint."""
    return [name for name, header in headers.items() if "played" not in header]


def ran_own_code(header: Header) -> frozenset[str]:
    """The models that ran with the code that they come with."""
    return frozenset(engine["model"] for engine in header.get("engines", []) if engine.get("own_code"))


def check(folder: Path, config: Config) -> dict[str, Header]:
    """Refuse a journal that holds anything but parts of the experiment `config`. Returns the headers."""
    known, headers = treatment(config), read_all(folder)
    for name, header in headers.items():
        if found := conflicts(header.get("played", known), known):
            raise mixed(folder, name, "; ".join(found[:3]))
        known |= header.get("played", {})
    if len(ways := {ran_own_code(header): name for name, header in headers.items() if "played" in header}) > 1:
        raise mixed(folder, list(ways.values())[1], "a model ran with its own code in one, and without it in another")
    if any(header.get("corrected") for header in headers.values()) and (old := from_first_release(headers)):
        raise mixed(folder, old[0], "an earlier release played it, and sent this model other tokens")
    return headers


def mixed(folder: Path, name: str, difference: str) -> MixedError:
    return MixedError(
        f"{folder / 'journal' / name} is of another experiment than the rest of its folder: {difference}. "
        "Move it out, or restore run.json if that was edited."
    )
