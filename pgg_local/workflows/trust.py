"""The stored settings that can run code or send a key elsewhere, and which of them this user gave a folder.

Anyone can write anything into a run folder, so what a user typed is noted outside it, under `XDG_STATE_HOME`.
"""

import hashlib
import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config import choices, overrides
from pgg_local.config.files import user_path
from pgg_local.config.hydra_config import element
from pgg_local.config.schema import SEAT_KEYS, Config, Model, Slurm
from pgg_local.errors import UserError
from pgg_local.game.definition import flattened
from pgg_local.store import manifest

log = logging.getLogger(__name__)

# How long after the time that it records a request may have reached the disk. Format 1 records whole seconds.
_WRITING_SECONDS = 1.5


class Setting(NamedTuple):
    """A key with its value. The key of a model, as in `engine_args.worker_cls`, holds for that `model` alone."""

    key: str
    value: Any
    model: str = ""


def _risky_in_model(model: Model) -> list[Setting]:
    """Its server, which is sent the API key, and each engine argument that allows code or could name some."""
    if model.scripted or not (model.url or model.engine_args):
        return []
    of_presets = [pair for preset in choices.presets().values() for pair in flattened(preset)]
    source = model.revision if model.is_local and model.revision else f"{model.id}@{model.revision}"
    return [
        Setting(key, value, source)
        for key, value in flattened(model.model_dump(include={"url", "engine_args"}))
        if value and ("trust" in key or not (isinstance(value, int | float) or (key, value) in of_presets))
    ]


def risky_in_slurm(slurm: Slurm) -> list[Setting]:
    """Lines of shell, and options of sbatch, which can set a job's environment and overwrite files."""
    return [Setting(key, lines) for key, lines in (("slurm.setup", slurm.setup), ("slurm.extra", slurm.extra)) if lines]


def risky(config: Config) -> list[Setting]:
    of_models = [setting for model in config.distinct_seats.values() for setting in _risky_in_model(model)]
    return [*of_models, *risky_in_slurm(config.slurm)]


def _notes(folder: Path, setting: Setting) -> list[Path]:
    """The empty files that stand for a setting in a folder: by its path, and by its inode, which a move keeps."""
    state = Path(os.environ.get("XDG_STATE_HOME") or user_path("~/.local/state")) / "pgg_local" / "typed"
    places = (str(folder.resolve()), folder.stat().st_ino)
    return [state / hashlib.sha256(ascii((place, *setting)).encode()).hexdigest() for place in places]


def note_as_own(folder: Path, settings: Iterable[Setting]) -> None:
    try:
        for note in (note for setting in settings for note in _notes(folder, setting)):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    except OSError as error:
        fix = "Set XDG_STATE_HOME to a folder that you can write to."
        log.warning("cannot note that this run is your own (%s), so some keys will be asked for again. %s", error, fix)


def is_own(folder: Path, setting: Setting) -> bool:
    """Whether this user gave the folder this setting."""
    return any(map(os.path.exists, _notes(folder, setting))) or setting in _of_own_released_run(folder)


def _of_own_released_run(folder: Path) -> list[Setting]:
    """The settings that an earlier release, which kept no notes, stored here for this user.

    A file's status-change time cannot be set, and a copy or an edit renews it. So a request whose file has the time
    that it records was written in place. One that fails this discredits all, or many guesses could be sent at once.
    Format 1 records only the folder's time, so there a request may be later, and is then passed over. None may be
    earlier, or a slow copy would give that one guess many chances.
    """
    if manifest.read_import(folder) is not None:
        return []
    stored, settings = manifest.read_played(folder), []
    for path in manifest.request_paths(folder):
        request, status = manifest.read_request(path), path.stat()
        if not request or request.record.get("noted"):
            continue
        try:
            written = datetime.fromisoformat(request.record.get("time", stored.created)).timestamp()
        except (TypeError, ValueError):
            return []
        if status.st_uid == os.getuid() and abs(status.st_ctime - written) <= _WRITING_SECONDS:
            settings += risky(request.config)
        elif "time" in request.record or status.st_ctime < written:
            return []
    return settings


def refuse_code_from(folder: Path, config: Config, keys: Sequence[str], slurm: Slurm | None = None) -> None:
    """Refuse the settings of a folder that can run code, unless this user stored them or gives them again in `keys`.

    `slurm` is given where a job is to be written.
    """
    typed = dict(flattened(overrides.parse(keys)))
    unconfirmed = [line for seat in config.distinct_seats for line in _unconfirmed_in_seat(folder, config, seat, typed)]
    for setting in risky_in_slurm(slurm or Slurm()):
        if setting.key not in typed and not is_own(folder, setting):
            unconfirmed.append(_as_typed(setting.key, setting.value if len(setting.value) > 1 else setting.value[0]))
    if unconfirmed:
        # A control character could hide part of a line from the reader.
        lines = "".join(f"\n  {line if line.isprintable() else ascii(line)}" for line in unconfirmed)
        raise UserError(
            f"{folder} holds settings that can run code or be sent your keys, and there is no record that you stored "
            f"them. Add each to the command if you trust it, or give it another value, such as null or []:{lines}"
        )


def _unconfirmed_in_seat(folder: Path, config: Config, seat: int, typed: Mapping[str, Any]) -> Iterator[str]:
    """A line for each risky setting of a seat's model that the user has neither `typed` nor stored."""
    model, role = config.seats[seat], SEAT_KEYS[min(seat, 1)]
    if typed.get("seats") or typed.get(role):  # The whole seat is the user's choice. With null, it stays as stored.
        return
    # Whoever can write to the folder can change code that lies in it.
    inside = model.is_local and Path(model.id).resolve().is_relative_to(folder.resolve())
    for setting in _risky_in_model(model):
        if any(typed.get(f"{block}.{setting.key}") == setting.value for block in (f"seats.{seat}", "seats.all", role)):
            continue
        key = f"{config.seat_key(seat)}.{setting.key}"
        if inside and "trust_remote_code" in setting.key:
            raise UserError(f"this would run code in {model.id}, inside the run folder. To trust it, add {key}=true.")
        if not is_own(folder, setting):
            yield f"{_as_typed(key, setting.value)}  # {model.id}"


def _as_typed(key: str, value: Any) -> str:
    """A key and its value as one word for a shell."""
    return shlex.quote(f"{key}={value if isinstance(value, str) else element(value)}")
