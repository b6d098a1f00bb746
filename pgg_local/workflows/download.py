"""Fetch the files of models, for use with no internet."""

from collections.abc import Iterable, Iterator, Sequence

from huggingface_hub import is_offline_mode

from pgg_local.config.model import is_path
from pgg_local.config.schema import Config, Model
from pgg_local.engines.base import Variant
from pgg_local.engines.files import adapters, hub, weights
from pgg_local.engines.files.checkpoint import open_checkpoint
from pgg_local.engines.running import checked_weights
from pgg_local.workflows.doctor.diagnosis import Diagnosis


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


def missing_weights(seats: Sequence[Model], command: str, obstacle: str | None = None) -> Iterator[Diagnosis]:
    """The weights that are not here. `command` fetches them, and so does play, unless there is an `obstacle`."""
    if is_offline_mode():
        obstacle = obstacle or "HF_HUB_OFFLINE is set"
    missing = {}
    for model in seats:
        # A GGUF model's tokenizer is in the same file, so a served one needs that too.
        if model.gguf or not (model.scripted or model.url):
            folder = hub.folder_at_hand(model) if model.gguf else hub.description_folder(model)
            if not (folder and weights.are_present(folder)):
                missing[model.id] = f"the weights of {model.id}"
        if model.adapter and not adapters.is_downloaded(model):  # A server's copy is checked against these files.
            missing[model.adapter] = f"the weights of the adapter {model.adapter}"
    for address, what in missing.items():
        if is_path(address):
            yield Diagnosis("weights", "failed", f"{what} are missing. Copy the whole model there.")
        elif obstacle:
            yield Diagnosis("weights", "failed", f"{what} are missing, and {obstacle}. With internet, run: {command}")
        else:
            yield Diagnosis("weights", "warning", f"{what} are not downloaded. Play fetches them, or run: {command}")
