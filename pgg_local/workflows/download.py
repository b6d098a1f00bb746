"""Fetch the files of models, for use with no internet."""

from collections.abc import Iterable, Iterator

from pgg_local.config.schema import Config
from pgg_local.engines.files import hub


def download(configs: Iterable[Config]) -> Iterator[str]:
    """Fetch each model of `configs` once, and yield a sentence on it."""
    models = {(model.id, model.revision, not model.url): model for config in configs for model in config.seats}
    for model in models.values():
        if model.strategy:
            yield f"{model.id} is scripted, and needs no files."
        elif model.url:
            yield f"{model.id} is served, so only its tokenizer is needed: {hub.description_folder(model)}"
        else:
            hub.description_folder(model)
            yield f"{model.id} is ready: {hub.weights_folder(model)}"
