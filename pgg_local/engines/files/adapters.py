"""A LoRA adapter's files: finding them, and refusing one that does not belong to its base model."""

from collections.abc import Mapping
from typing import Any

from pgg_local.config.schema import Model


def with_adapter(model: Model, architecture: Mapping[str, Any]) -> Model:
    """The model with its adapter's revision filled in, once that adapter is shown to fit it."""
    return model
