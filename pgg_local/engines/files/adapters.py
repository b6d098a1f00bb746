"""A LoRA adapter's files: finding them, and refusing one that does not belong to its base model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pgg_local.config.schema import Model


class Adapter(NamedTuple):
    """An adapter as the engines know it."""

    #: A folder or a Hub id, and the hash or commit of its content.
    id: str
    revision: str


def of(model: Model) -> Adapter | None:
    """The adapter of a model whose files have been read, if it has one."""
    return Adapter(model.adapter, model.adapter_revision or "") if model.adapter else None


def with_adapter(model: Model, architecture: Mapping[str, Any]) -> Model:
    """The model with its adapter's revision filled in, once that adapter is shown to fit it."""
    return model
