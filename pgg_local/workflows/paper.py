"""The logs of Long and Teplica's repository, read into a run folder."""

import csv
import hashlib
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from pgg_local.columns import lineup
from pgg_local.errors import UserError
from pgg_local.store.folder import ImportedFolder, run_name
from pgg_local.store.tables import DECISIONS, IMPORTED_DECISIONS

log = logging.getLogger(__name__)

REPOSITORY = "github.com/long-olivia/collective-defective"
ROUNDS, ENDOWMENT, MULTIPLIER = 20, 10, 1.6
_RULES = {"rounds": ROUNDS, "endowment": ENDOWMENT, "multiplier": MULTIPLIER}
_SHARED = {**_RULES, "temperature": 1.0, "decoding": "imported", "wording": "paper", "truncated": False}
GPT, SONNET = "openai/gpt-4o", "anthropic/claude-sonnet-4"
LLAMA, QWEN = "meta-llama/llama-4-maverick", "qwen/qwen3-235b-a22b-2507"


class Source(NamedTuple):
    """A folder of the repository, and what was played in it."""

    folder: str
    study: str
    condition: str
    models: tuple[str, ...]


# The final data. Every other folder of the repository is superseded or derived.
SOURCES = [
    Source(f"{parent}/{folder}", study, condition, models)
    for study, parent, folders, models in [
        ("1", "Study 1/GPT-Claude", ("basic_results", "self_results"), (GPT, SONNET)),
        ("1", "Study 1/Llama4-Qwen", ("llama4_qwen_results", "self_llama4_qwen_results"), (LLAMA, QWEN)),
        ("2", "Study 2/scripts", ("gc", "self_gc"), (GPT, SONNET)),
        ("2", "Study 2/scripts", ("lq", "self_lq"), (LLAMA, QWEN)),
        ("3", "Study 3/results", ("anthropic", "self_anthropic"), (SONNET,) * 4),
        ("3", "Study 3/results", ("meta-llama", "self_meta-llama"), (LLAMA,) * 4),
        ("3", "Study 3/results", ("openai", "self_openai"), (GPT,) * 4),
        ("3", "Study 3/results", ("qwen", "self_qwen"), (QWEN,) * 4),
    ]
    for condition, folder in zip(("no_name", "name"), folders, strict=True)
]
_ERRORS = ("API request error", "Unexpected error", "No response from model")
_RAW = re.compile(r'\s*(```\w*\s*)?\{|.*"(reasoning|contribution)"\s*:', re.DOTALL)
_STATED_ZERO = re.compile(r'"contribution"\s*:\s*"?0(?!\.?\d*[1-9])')


def failed(contribution: int, reasoning: str | None) -> bool:
    """Whether a logged 0 visibly stands for a reply that failed or could not be parsed."""
    if contribution != 0 or reasoning is None:
        return False
    if not reasoning.strip() or reasoning.startswith(_ERRORS):
        return True
    return bool(_RAW.match(reasoning)) and not _STATED_ZERO.search(reasoning)


def import_paper(src: Path, out: Path, skip_damaged: bool = False) -> dict[str, Any]:
    """Write the games under `src` as the run folder `out`, and return what its run.json says of them."""
    absent = [source.folder for source in SOURCES if not (src / source.folder).is_dir()]
    shared = _SHARED | {"run": run_name(out)}
    games, damaged, digest = [], [], hashlib.sha256()
    index = io.StringIO()
    origins = csv.writer(index, lineterminator="\n")
    origins.writerow(["study", "lineup", "condition", "pairing", "game", "source_file"])
    for source, pairing, game, path in _logs(src, absent):
        name = path.relative_to(src).as_posix()
        cell: dict[str, Any] = {"study": source.study, "lineup": lineup(source.models), "condition": source.condition}
        cell |= {"pairing": pairing, "game": game}
        try:
            content = path.read_bytes()
            rows = [shared | cell | row for row in _decisions(json.loads(content), source, pairing)]
        except (OSError, ValueError, RecursionError) as error:
            damaged.append(f"{name} ({error})")
            log.warning("Damaged: %s", damaged[-1])
            continue
        digest.update(name.encode("utf-8", "surrogateescape") + hashlib.sha256(content).digest())
        origins.writerow([*cell.values(), name])
        games.append(pa.Table.from_pylist(rows, DECISIONS))
    if damaged and not skip_damaged:
        more = f", and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        raise UserError(f"A game's file is damaged: {damaged[0]}{more}. Restore it, or pass --skip-damaged.")
    if not games:
        raise UserError(f"{src} holds none of the paper's games, such as '{SOURCES[0].folder}'. Clone {REPOSITORY}.")
    table = pa.concat_tables(games).combine_chunks()
    record = {"repository": REPOSITORY, "sha256": digest.hexdigest(), "games": len(games), "decisions": len(table)}
    record |= {"failed": table["failed"].to_pylist().count(True), "absent": absent, "damaged": damaged}
    ImportedFolder(out, record).write({IMPORTED_DECISIONS: table}, {"source_files.csv": index.getvalue()})
    if absent:
        log.warning("Not in %s, so not imported: %s.", src, ", ".join(absent))
    return record


def _logs(src: Path, absent: Sequence[str]) -> Iterator[tuple[Source, str, int, Path]]:
    """Each game's source, pairing, number and file. Damaged files are numbered too, so that numbers stay put."""
    for source in (source for source in SOURCES if source.folder not in absent):
        for folder in _visible(src / source.folder):
            is_pairing = folder.is_dir() and re.fullmatch("[CNS]" * len(source.models), folder.name)
            entries = _visible(folder) if is_pairing else [folder]
            games = [path for path in entries if is_pairing and path.suffix == ".json"]
            for path in sorted(set(entries) - set(games)):
                log.warning("Not a game in a pairing's folder, so left out: %s", path.relative_to(src))
            yield from ((source, folder.name, game, path) for game, path in enumerate(games))


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error


def _decisions(game: object, source: Source, pairing: str) -> Iterator[dict[str, Any]]:
    """A log's rows. Raises ValueError unless it is a whole game whose points follow from its contributions."""
    if not isinstance(game, list) or len(game) != ROUNDS or not all(isinstance(entry, dict) for entry in game):
        raise ValueError(f"not a list of {ROUNDS} rounds")
    totals = dict.fromkeys("abcd"[: len(pairing)], 0.0)
    for number, entry in enumerate(game, 1):
        given = [entry.get(f"{letter}_contribution") for letter in totals]
        if not all(type(amount) in (int, float) and amount in range(ENDOWMENT + 1) for amount in given):
            raise ValueError(f"round {number} has contributions {given}, not whole numbers from 0 to {ENDOWMENT}")
        pool = int(sum(given))
        expected: dict[str, float] = {"round": number, "total_contribution_round": pool}
        for seat, letter in enumerate(totals):
            # Rounded, since the logs carry float noise such as 13.600000000000001.
            gain = expected[f"{letter}_gain"] = round(ENDOWMENT - given[seat] + MULTIPLIER * pool / len(totals), 6)
            totals[letter] = expected[f"{letter}_total_points_after_round"] = round(totals[letter] + gain, 6)
            reasoning = _reasoning(entry, f"{letter}_reasoning", number) if source.study == "1" else None
            row = {"round": number, "seat": seat, "model": source.models[seat], "disposition": pairing[seat]}
            row |= {"players": len(totals), "contribution": int(given[seat]), "pool": pool, "gain": gain}
            yield row | {"total": totals[letter], "reasoning": reasoning, "failed": failed(given[seat], reasoning)}
        for key, value in expected.items():
            if not isinstance(entry.get(key), int | float) or not value - 1e-6 < entry[key] < value + 1e-6:
                raise ValueError(f"round {number} has {key} {entry.get(key)!r} where the rules give {value:g}")


def _reasoning(entry: dict[str, Any], key: str, number: int) -> str:
    text = entry.get(key)
    if not isinstance(text, str):
        raise ValueError(f"round {number} has no text under {key}")
    return text.encode("utf-8", "replace").decode("utf-8")  # JSON can hold half a surrogate pair; Parquet cannot.
