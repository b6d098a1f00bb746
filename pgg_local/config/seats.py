"""`seats=[...]`, which names a player for each seat, and `seats.N.KEY`, which changes one of them."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgg_local.config import choices
from pgg_local.config.files import read_text, user_path
from pgg_local.config.overrides import SEAT_SETTINGS
from pgg_local.errors import UserError

Tree = dict[str, Any]


def resolve_seats(tree: Tree, config_dir: Path | None) -> None:
    """Replace `seats` and its keys in `tree` by the completed `model`, `opponent` and `later_seats`."""
    listed, changes = tree.pop("seats", None), tree.pop(SEAT_SETTINGS, {})
    if listed is None and not changes and not tree.get("later_seats"):
        tree |= {key: _completed(key, tree.get(key, {})) for key in ("model", "opponent")}
        return
    seats = _current(tree) if listed is None else _listed(listed, config_dir)
    for number in sorted(changes.keys() - {"all", *map(str, range(len(seats)))}):
        raise UserError(f"there is no seat {number}. Seats count from 0 to {len(seats) - 1}.")
    for number, seat in enumerate(seats):
        shared = {} if choices.is_scripted(seat) else changes.get("all", {})
        own = changes.get(str(number), {})
        # The name is the treatment, so another model's is never kept.
        unnamed = {"display_name": None} if "id" in shared | own else {}
        seats[number] = _completed(f"seats.{number}", _merged(_merged(seat | unnamed, shared), own))
    tree["model"], tree["opponent"], *later = seats
    tree["later_seats"] = later if any(seat != seats[1] for seat in later) else []


def _merged(seat: Tree, changes: Tree) -> Tree:
    blocks = [key for key, new in changes.items() if isinstance(new, dict) and isinstance(seat.get(key), dict)]
    return seat | changes | {key: _merged(seat[key], changes[key]) for key in blocks}


def _current(tree: Tree) -> list[Tree]:
    """The seats as `model` and `opponent`, or a stored config, fill them."""
    players = tree["game"]["players"]
    if not isinstance(players, int) or not 2 <= players <= 32:
        raise UserError(f"game.players={players}: it must be a whole number from 2 to 32.")
    later = tree.get("later_seats") or [tree["opponent"]] * (players - 2)
    return copy.deepcopy([tree["model"], tree["opponent"], *later])


def _listed(entries: Sequence[Any], config_dir: Path | None) -> list[Tree]:
    if not isinstance(entries, list) or not 2 <= len(entries) <= 32:
        raise UserError("seats must list a player for each of 2 to 32 seats, as in seats=[smollm2,matcher,matcher].")
    return [_seat(f"seats.{number}", entry, config_dir) for number, entry in enumerate(entries)]


def _seat(role: str, entry: Any, config_dir: Path | None) -> Tree:
    """The settings for an entry of `seats`. An adapter's folder stands for its base model with that adapter."""
    if isinstance(entry, dict):
        if choices.is_scripted(entry) or "id" not in entry:
            return entry
        return _merged(
            _settings(role, str(entry["id"]), config_dir), {key: entry[key] for key in entry.keys() - {"id"}}
        )
    choices.refuse_clash("model", name := str(entry), Path.cwd())
    if (described := user_path(name) / "adapter_config.json").is_file():
        try:
            base = json.loads(read_text(described))["base_model_name_or_path"]
        except (ValueError, LookupError, TypeError):
            base = None
        if not base:
            raise UserError(f"{described} names no base model. Give a model file with `id:` and `adapter:`.")
        return _settings(role, str(base), config_dir) | {"adapter": name}
    return _settings(role, name, config_dir)


def _settings(role: str, name: str, config_dir: Path | None) -> Tree:
    choice = choices.model_choice(role, name, config_dir)
    return choices.presets()[choice] if isinstance(choice, str) else choice


def _completed(role: str, settings: Tree) -> Tree:
    model = choices.complete_model(role, settings)
    if isinstance(template := model.get("chat_template"), str) and "{" not in template:
        model["chat_template"] = read_text(user_path(template))
    return model
