"""A LoRA adapter's files: finding them, and refusing one that does not belong to its base model."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.config.choices import HUB_ID
from pgg_local.config.model import is_path
from pgg_local.config.schema import Model
from pgg_local.engines.files import hub, lora, weights
from pgg_local.errors import UserError

log = logging.getLogger(__name__)

# What copies and quantised versions add to a model's name.
_COPY = re.compile(r"^meta-|(-(unsloth|bnb|[48]bit|fp8|bf16|awq|gptq|int[48]|dynamic|hf))+$")


class Adapter(NamedTuple):
    """An adapter as the engines know it."""

    #: A folder or a Hub id, and the hash or commit of its content.
    id: str
    revision: str
    #: The id of the model that it is put on.
    base: str

    @property
    def name(self) -> str:
        """What vLLM calls it. That follows its content, since vLLM tells cached keys apart by this name."""
        return f"adapter-{self.revision[-16:]}"

    def folder(self) -> Path:
        """A folder with the whole adapter, downloading what is missing."""
        return hub.adapter_folder(self.id, self.revision, self.base, whole=True)


def of(model: Model) -> Adapter | None:
    """The adapter of a model whose files have been read, if it has one."""
    return Adapter(model.adapter, model.adapter_revision or "", model.id) if model.adapter else None


def among(models: Iterable[Model]) -> list[Adapter]:
    """The adapters of some models, each once."""
    return list(dict.fromkeys(filter(None, map(of, models))))


def is_downloaded(model: Model) -> bool:
    """Whether this machine has the weights of the model's adapter, or it has none. The Hub is not asked."""
    folder = model.adapter and hub.adapter_at_hand(model.adapter, model.adapter_revision)
    return not model.adapter or bool(folder and (folder / hub.ADAPTER_WEIGHTS).exists())


def with_adapter(model: Model, architecture: Mapping[str, Any]) -> Model:
    """The model with its adapter's revision filled in, once that adapter is shown to fit it."""
    if not model.adapter:
        return model
    local = is_path(model.adapter)
    folder = hub.adapter_folder(model.adapter, model.adapter_revision, model.id, whole=local)
    base = hub.description_folder(model)
    _check_base(model, base, str(lora.settings(folder).get("base_model_name_or_path") or ""))
    if (folder / hub.ADAPTER_WEIGHTS).exists():
        lora.check_fit(folder, model.id, base, architecture)
    if (own := folder / "chat_template.jinja").exists() and own.read_text("utf-8", "replace") != model.chat_template:
        log.warning("%s comes with another chat template. To use it, set model.chat_template=%s.", model.adapter, own)
    revision = (model.adapter_revision or hub.adapter_hash(folder)) if local else folder.name
    return model.model_copy(update={"adapter_revision": revision})


def _plain_name(address: str) -> str | None:
    """A Hub model's name as all its copies have it, or None where the address does not tell."""
    found = hub.snapshot_of(address)
    name = found[0] if found else address if HUB_ID.fullmatch(address) and not Path(address).exists() else None
    return name and _COPY.sub("", name.rpartition("/")[2].lower())


def _weight_hashes(folder: Path) -> list[str]:
    present = folder.is_dir() and weights.are_present(folder)
    return sorted(map(hub.file_hash, weights.files(folder))) if present else []


def _check_base(model: Model, base: Path, named: str) -> None:
    """Refuse an adapter that names another base. Models of one shape, such as base and instruct, differ only so."""
    theirs, ours = _plain_name(named), _plain_name(model.id)
    if theirs and ours:
        differs = theirs != ours
    elif is_path(named) and Path(named) != base and (hashes := _weight_hashes(Path(named))):
        differs = _weight_hashes(base) not in ([], hashes)
    else:
        differs = False
    if differs:
        raise UserError(
            f"the adapter {model.adapter} was trained on {named:.200}, not {model.id}. Choose that model. If the two "
            "are the same, change base_model_name_or_path in a copy of its adapter_config.json."
        )
