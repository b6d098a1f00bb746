"""What a server must show before we believe it: which model it holds, and what its numbers mean."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgg_local.config.choices import HUB_ID
from pgg_local.config.model import is_path
from pgg_local.config.schema import Model
from pgg_local.engines.answers import Floats
from pgg_local.engines.files import hub
from pgg_local.engines.files.adapters import Adapter
from pgg_local.errors import UserError

SUPPORTED = "The only server that is supported is `vllm serve`, version 0.32 or later."
#: What `vllm serve` writes for minus infinity.
FLOOR = -9999.0
# The likeliest of a million tokens has at least this log-probability.
_LEAST_TOP = -14.0
# Logits of 1 or more in bfloat16 or float16 are multiples of this.
_GRID = 2.0**-10


class Served(NamedTuple):
    """A model as a server lists it."""

    #: What requests must call it.
    name: str
    context: int | None
    #: Whether the server showed that it loaded our very revision.
    verified: bool


def _source(card: dict[str, Any]) -> tuple[str | None, str | None]:
    """The Hub id and the commit that the server loaded, as far as it tells."""
    root = str(card.get("root") or "")
    return hub.snapshot_of(root) or (root if HUB_ID.fullmatch(root) else None, None)


def _holds(card: dict[str, Any], model: Model) -> bool:
    # An alias can say anything, so what was loaded comes first.
    source, _ = _source(card)
    if not model.is_local:
        return (source or str(card["id"])).lower() == model.id.lower()
    return bool(_visible(card)) or card["id"] in (model.id, model.display_name)


def _visible(card: dict[str, Any], config: str = "config.json") -> Path | None:
    """The folder that the server loaded, where this machine sees it too."""
    root = Path(str(card.get("root") or ""))
    try:
        return root if root.is_absolute() and (root / config).is_file() else None
    except OSError:
        return None


def identify(cards: list[dict[str, Any]], model: Model, url: str) -> Served:
    """The entry of `/v1/models` that is `model`."""
    bases = [card for card in cards if not card.get("parent")]  # The others are LoRA adapters.
    card = next((card for card in bases if _holds(card, model)), None)
    if card is None and not any("root" in card for card in cards):
        raise UserError(f"the server at {url} does not list {model.id}, and does not look like vLLM. {SUPPORTED}")
    if card is None:
        held = ", ".join(dict.fromkeys(_source(card)[0] or str(card["id"]) for card in bases)) or "no model"
        raise UserError(
            f"the server at {url} holds {held:.200}, not {model.id}. Check the url. "
            f"If it loaded a copy from a folder, give it the full path and --served-model-name {model.id}."
        )
    folder = _visible(card)
    revision = (hub.content_hash(folder) if folder else None) if model.is_local else _source(card)[1]
    if revision and revision != model.revision:
        fix = f"Serve {model.id}" + ("" if model.is_local else f" with --revision {model.revision}")
        raise UserError(f"the server at {url} holds revision {revision} and this run needs {model.revision}. {fix}.")
    return Served(str(card["id"]), card.get("max_model_len"), bool(revision))


def _is_adapter(card: dict[str, Any], adapter: Adapter) -> bool | None:
    """Whether an entry holds our very adapter, or None where it does not show what it holds."""
    folder, (source, commit) = _visible(card, hub.ADAPTER_CONFIG), _source(card)
    if is_path(adapter.id):
        return hub.adapter_hash(folder) == adapter.revision if folder else None
    if commit:
        return commit == adapter.revision
    if folder:
        return hub.adapter_hash(folder) == hub.adapter_hash(adapter.folder())
    return False if source and source.lower() != adapter.id.lower() else None


def identify_adapter(cards: list[dict[str, Any]], base: Served, adapter: Adapter, url: str) -> Served:
    """The entry of `/v1/models` that is `adapter`. A name counts only where the files cannot be seen."""
    loaded = [(card, _is_adapter(card, adapter)) for card in cards if card.get("parent")]
    names = {adapter.name, adapter.id, Path(adapter.id).name}
    shown = [card for card, same in loaded if same]
    named = [card for card, same in loaded if same is None and names & {card["id"], card.get("root")}]
    if not shown and not named:
        held = ", ".join(f"{card['id']} from {card.get('root')}" for card, _ in loaded)
        raise UserError(
            f"the server at {url} does not hold the adapter {adapter.id} at this run's revision. It has "
            f"{held or 'no adapter':.300}. Start it with --enable-lora --lora-modules "
            f"{shlex.quote(f'{adapter.name}={adapter.id}')}."
        )
    return Served(str((shown or named)[0]["id"]), base.context, bool(shown))


def are_raw(free: list[dict[int, float]], forced: list[dict[int, float]]) -> bool:
    """Whether these are the model's own log-probabilities.

    `free` rows include the likeliest token, which tells them from logits. `forced` rows were asked with only one
    token allowed, which must not show in them.
    """
    rows = [np.array(list(row.values())) for row in free]
    normalised = all(row.max() >= _LEAST_TOP and np.logaddexp.reduce(row) <= 1e-3 for row in rows)
    return normalised and all(min(row.values()) > FLOOR for row in forced)


def are_rounded(rows: list[dict[int, float]]) -> bool:
    """Whether the logits were projected in 16 bits. Then differences of log-probabilities fall on a grid.

    A float32 difference lands this near the grid 1 time in 25.
    """
    steps: Floats = np.concatenate([np.diff(sorted(row.values())) for row in rows]) / _GRID
    return bool(np.mean(np.abs(steps - steps.round()) < 0.02) > 0.5)
