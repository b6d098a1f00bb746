"""From the keys that name or change a player to the checked `Model` of each seat."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pgg_local.config import choices, gguf_header, overrides
from pgg_local.config.files import read_text, user_path
from pgg_local.config.model import THINKING_KEYS, Model, file_revision, is_path
from pgg_local.config.overrides import Tree, merged
from pgg_local.config.schema import SEAT_KEYS
from pgg_local.config.validation import validate
from pgg_local.errors import UserError

log = logging.getLogger(__name__)

# What follows a model's own name in that of its repository or file.
_QUANTISATION = r"(UD-)?[IT]?Q\d\w*|B?F16|F32|FP16|MXFP4\w*"
_NAME_ENDING = re.compile(r"(-(instruct|it|chat|hf|fp8|awq|gptq))+$", re.IGNORECASE)
_GGUF_ENDING = re.compile(rf"((^|[-_. ])(instruct|it|chat|hf|gguf|i1|imat|qat|{_QUANTISATION}))+$", re.IGNORECASE)
# What a stored seat has from its model or its adapter, and would be wrong of another. The revision comes first.
_RESOLVED_FROM = {
    "id": ("revision", "display_name", "chat_template", "answer_open", *THINKING_KEYS),
    "adapter": ("adapter_revision", "adapter_tokenizer_revision", "chat_template"),
}


def changed(seat: Tree, changes: Tree) -> Tree:
    """A seat with `changes`. The name is the treatment, so another model's is never kept."""
    return dict(merged(seat | {"display_name": None} if "id" in changes else seat, changes))


def changed_stored(seat: Tree, changes: Tree) -> Tree:
    """A stored seat with `changes`, and nothing from a model, adapter, vector or way to think that they replace."""
    stale: set[str] = set()
    for source, resolved in _RESOLVED_FROM.items():
        old, new = seat.get(source), changes.get(source, seat.get(source))
        # A folder may just have moved, which its stored hash will tell.
        has_moved = old and new and is_path(old) and user_path(new).exists() and resolved[0] not in changes
        if new != old and not has_moved and not choices.is_scripted(seat):
            stale.update(resolved)
    if "chat_template" in stale and seat.get("chat_template") and "chat_template" not in changes:
        log.warning("the new model or adapter brings its own chat template. If you gave the run one, give it again.")
    if "thinking" not in stale and seat.get("thinking") is True and changes.get("thinking", True) is not True:
        stale.update(key for key in seat if key.startswith("thinking_"))
    if "chat_template" in changes and seat.get("thinking_close") and "thinking_close" not in stale:
        stale.update(("thinking_open", "thinking_close"))
        log.warning("the new chat template brings its own thinking markers. If you gave the run any, give them again.")
    kept = {key: value for key, value in seat.items() if key not in stale}
    if seat.get("steering") and isinstance(changes.get("steering"), dict) and "vector" in changes["steering"]:
        kept["steering"] = seat["steering"] | {"revision": None}
    return dict(merged(kept, changes))


def pop_seats(tree: Tree, config_dir: Path | None, change: Callable[[Tree, Tree], Tree]) -> list[Model]:
    """Take every key that names or changes a player out of `tree`, and return the players.

    `change` applies the keys `seats.all.*`, which pass over scripted players, and those of the seat's own number.
    """
    listed, changes = tree.pop("seats", None), tree.pop(overrides.SEAT_SETTINGS, {})
    seats = [tree.pop("model", {}), tree.pop("opponent", {}), *tree.pop("later_seats", [])]
    if listed is not None:
        if not isinstance(listed, list) or not 2 <= len(listed) <= 32:
            raise UserError("seats must list 2 to 32 players, as in seats=[smollm2,matcher,matcher].")
        seats = [_listed_seat(f"seats.{number}", entry, config_dir) for number, entry in enumerate(listed)]
    elif len(seats) == 2:
        if not changes:
            return [_model(role, seat) for role, seat in zip(SEAT_KEYS, seats, strict=True)]
        players = str(tree["game"]["players"]).removesuffix(".0")  # It is not checked yet, and may be text.
        if not players.isdecimal() or not 2 <= int(players) <= 32:
            raise UserError(f"game.players={players}: it must be a whole number from 2 to 32.")
        seats += [seats[1]] * (int(players) - 2)
    unknown = changes.keys() - {"all", *map(str, range(len(seats)))}
    if unknown:
        raise UserError(f"there is no seat {min(unknown)}. Seats count from 0 to {len(seats) - 1}.")
    models = []
    for number, seat in enumerate(seats):
        for_all = {} if choices.is_scripted(seat) else changes.get("all", {})
        models.append(_model(f"seats.{number}", change(seat, merged(for_all, changes.get(str(number), {})))))
    return models


def _listed_seat(role: str, entry: Any, config_dir: Path | None) -> Tree:
    """The settings for an entry of `seats`. An adapter's folder stands for its base model with that adapter."""
    if isinstance(entry, dict):
        if choices.is_scripted(entry) or "id" not in entry:
            return entry
        return dict(merged(choices.model_settings(role, str(entry.pop("id")), config_dir), entry))
    name = str(entry)
    choices.refuse_clash("model", name, Path.cwd())
    adapter_config = user_path(name) / "adapter_config.json"
    if not adapter_config.is_file():
        return choices.model_settings(role, name, config_dir)
    try:
        base = json.loads(read_text(adapter_config))["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError):
        base = None
    if not base:
        raise UserError(f"{adapter_config} names no base model. Give a model file with `id:` and `adapter:`.")
    return choices.model_settings(role, str(base), config_dir) | {"adapter": name}


def _model(role: str, settings: Tree) -> Model:
    """A checked model, with its paths absolute, its chat template read, and its default display name."""
    if not settings.get("id"):
        raise UserError(f"the {role} has no id. Give it `id:` with a Hugging Face id or a folder.")
    source, model = str(settings["id"]), dict(settings)
    if choices.is_scripted(model):
        model, name = {"gpus": 0, "memory_gb": 2} | model, source
    else:
        model["id"], model["gguf"], name = _weights(role, source)
    model["display_name"] = model.get("display_name") or name
    if not model["display_name"]:
        raise UserError(f'nothing in {source} says what the `name` condition calls it. Add {role}.display_name="NAME".')
    adapter, template = model.get("adapter"), model.get("chat_template")
    if adapter and user_path(adapter).is_dir():
        model["adapter"] = str(user_path(adapter).resolve())
    elif adapter and not choices.HUB_ID.fullmatch(adapter):
        raise UserError(f"{role}.adapter is {adapter}, which is neither a folder nor a Hugging Face id. Check it.")
    if isinstance(template, str) and "{" not in template:
        model["chat_template"] = read_text(user_path(template))
    if model.get("steering") is not None:
        model["steering"] = _steering(role, model["steering"])
    return validate(Model, model, block=role)


def _steering(role: str, steering: Any) -> Tree | None:
    """The steering with its file's absolute path and hash. A vector that is set to null means no steering."""
    if not isinstance(steering, dict) or "vector" not in steering:
        raise UserError(f"{role}.steering has no vector. Give {role}.steering.vector=FILE and {role}.steering.layer=N.")
    if steering["vector"] is None:
        return None
    path = user_path(str(steering["vector"]))
    if not steering.get("revision") and not path.is_file():  # With a hash, the file is checked when it is read.
        raise UserError(f"{role}.steering.vector is {path}, which is not a file. Check the path.")
    return steering | {"vector": str(path), "revision": steering.get("revision") or file_revision(path)}


def _weights(role: str, source: str) -> tuple[str, str | None, str]:
    """A language model's id, its GGUF file type, and the name that they suggest, which tells no quantisation."""
    path = user_path(source)
    if choices.names_gguf_file(source):
        # The file itself may be a link, as in the Hub's cache, and its other parts are found by its name.
        path = gguf_header.parts(path.parent.resolve() / path.name)[0]
        header, name = gguf_header.read_header(path), _GGUF_ENDING.sub("", gguf_header.PART.sub("", path.name))
        # A header often has the name of a training run or a folder, so it counts only where the file's tells nothing.
        if not name or path.suffix.lower() != ".gguf" or name.lower().startswith(("model", "ggml-model", "sha256")):
            name = _GGUF_ENDING.sub("", str(header.metadata.get("general.name", "")))
        return str(path), header.file_type, name.replace("-", " ")
    if on_hub := choices.HUB_GGUF.fullmatch(source):
        name = _GGUF_ENDING.sub("", on_hub[1].partition("/")[2])
        return f"{on_hub[1]}:{on_hub[2].upper()}", on_hub[2].upper(), name.replace("-", " ")
    if path.is_dir():
        return str(path.resolve()), None, ""
    if not choices.HUB_ID.fullmatch(source):
        raise UserError(f"the {role}'s folder {source} does not exist. Check the path.")
    return source, None, _NAME_ENDING.sub("", source.partition("/")[2]).replace("-", " ")
