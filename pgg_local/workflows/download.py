"""Fetch the files of models, for use with no internet."""

from collections.abc import Iterable, Iterator

from pgg_local.config.schema import Config, Model
from pgg_local.engines.base import Variant
from pgg_local.engines.files import adapters, hub
from pgg_local.engines.files.checkpoint import open_checkpoint
from pgg_local.engines.pool import checked_weights


def download(configs: Iterable[Config]) -> Iterator[str]:
    """Fetch each model of `configs` once, and yield a sentence on it."""
    seats = [model for config in configs for model in config.seats]
    for model in {(model.id, model.revision, adapters.of(model), not model.url): model for model in seats}.values():
        if model.scripted:
            yield f"{model.id} is scripted, and needs no files."
        elif model.url and not model.gguf:
            yield f"{model.id} is served, so only its tokenizer is needed: {hub.description_folder(model)}"
        else:
            check_files(model)
            yield f"{model.id} is ready: {hub.weights_folder(model)}"
        adapter = adapters.of(model)
        if adapter:  # Even for a served model, since its files are how the server's copy is checked.
            yield f"The adapter {adapter.id} is ready: {adapter.folder()}"


def check_files(model: Model) -> None:
    """Fetch a model, and refuse broken files, without loading its weights or running any code that it comes with."""
    checkpoint = open_checkpoint(hub.with_content_hash(model), quick=bool(model.trusts_code))
    if not model.url:
        checked_weights(checkpoint, [Variant.of(checkpoint.model)])
