"""Where a model's files are: a local folder, the Hugging Face cache, or failing those the Hub. Also their revisions.

A GGUF model has no folder of its own. Where a function gives a model's folder, it gives that model's first file.
"""

import hashlib
import json
import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from pgg_local.config import gguf_header
from pgg_local.config.model import Model, is_path
from pgg_local.engines.files import weights
from pgg_local.errors import UserError

log = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
_DESCRIPTION = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_WEIGHTS = "*.safetensors"
# Copies in other formats, which can double the download.
_COPIES = ["*/*", "consolidated*"]
_HASHED = {".json", ".jinja", ".model", ".txt", ".safetensors", ".bin", ".py"}
# The base of every network fault. huggingface_hub takes it from httpx in version 1, and from httpx2 in version 2.
_HttpError = errors.HTTPError  # type: ignore[attr-defined]


class UnavailableError(UserError):
    """The model may well exist, but this machine cannot get its files."""


def read_json(path: Path) -> dict[str, Any]:
    """The settings in one of a model's files, or none where it lacks that file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise gguf_header.damaged(path, "is not valid JSON") from None


def read_config(folder: Path, model: Model | None = None) -> dict[str, Any]:
    """`config.json`, then the language model's part of it, and then the `hf_overrides` of `model`."""
    config = read_json(folder / "config.json")
    overrides = model.engine_args.get("hf_overrides", {}) if model else {}
    try:
        return {**config, **(config.get("text_config") or {}), **overrides, **overrides.get("text_config", {})}
    except TypeError:
        raise UserError(f"the text_config of {folder}, or of hf_overrides, is no block of settings. Mend it.") from None


def snapshot_of(path: str) -> tuple[str, str] | None:
    """The Hub id and the commit of a folder in a Hugging Face cache."""
    match = re.search(r"models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?$", path)
    return (f"{match[1]}/{match[2]}", match[3]) if match else None


def commit_of(folder: Path) -> str:
    """The commit that a folder or a GGUF file in the cache belongs to."""
    return next((path.name for path in (folder, *folder.parents) if path.parent.name == "snapshots"), folder.name)


def folder_with(name: str, address: str, revision: str | None) -> Path | None:
    """The folder that `address` is, or else that Hub id's folder in the cache, if it has the file `name`."""
    if is_path(address):
        return Path(address)
    try:
        cached = huggingface_hub.try_to_load_from_cache(address, name, revision=revision)
    except errors.HFValidationError:
        raise UserError(f"{address} is not a valid Hugging Face id. Check its spelling.") from None
    return Path(cached).parent if isinstance(cached, str) else None


def folder_at_hand(model: Model) -> Path | None:
    """The folder with a model's config, if this machine has one."""
    if model.is_local or not model.gguf:
        return folder_with("config.json", model.id, model.revision)
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{_repository(model).replace('/', '--')}")
    commit = model.revision or "main"
    if (cache / "refs" / commit).is_file():
        commit = (cache / "refs" / commit).read_text(encoding="ascii").strip()
    snapshot = cache / "snapshots" / commit
    name = _gguf_name(model, [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")])
    return snapshot / name if name else None


def _repository(model: Model) -> str:
    return model.id.partition(":")[0]


def _gguf_name(model: Model, names: Iterable[str]) -> str | None:
    """Among a repository's files, the first part of the one with the quantisation of `model`."""
    ending = re.compile(rf"(^|[-._/]){re.escape(str(model.gguf))}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    # The part that reads images is often named as the model is. So is a variant, such as UD-Q2_K beside Q2_K.
    matches = sorted((name for name in names if ending.search(name) and "mmproj" not in name.lower()), key=len)
    stems = [ending.sub("", name.rpartition("/")[2]) for name in matches]
    if any(stem not in (stems[0], f"{stems[0]}-UD") for stem in stems):
        raise UserError(f"{model.id} could be {' or '.join(matches)}. Download the one you want, and give its path.")
    return matches[0] if matches else None


@contextmanager
def _asking_the_hub(model: Model, base: str | None = None) -> Iterator[None]:
    """Explain why the Hub does not give `model`. With `base`, it stands for an adapter of that model."""
    key = "model.adapter_revision" if base else "model.revision"
    keys = [f"model={base}", f"model.adapter={model.id}"] if base else [f"model={model.id}"]
    keys += [f"{key}={model.revision}"] if model.revision else []
    download = f"Where there is internet, run: python -m pgg_local download {shlex.join(keys)}"
    licence = f"https://huggingface.co/{_repository(model)}"
    gated = f"{model.id} is gated. Accept its licence at {licence}, then set HF_TOKEN or run `hf auth login`."
    if model.gated and not huggingface_hub.get_token():
        raise UnavailableError(f"{gated} {download}" if huggingface_hub.is_offline_mode() else gated)
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except errors.GatedRepoError:
        raise UnavailableError(gated) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{model.id} has no revision {model.revision}. Check {key}.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"the Hub has no model {model.id}. Check the id, and set HF_TOKEN if it is private.") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, _HttpError):
        missing = f"{model.id} is not on this machine, and the Hub does not answer or does not serve it."
        raise UnavailableError(f"{missing} {download}") from None


def fetch(model: Model, patterns: list[str], base: str | None = None) -> Path:
    """Download the files that match, and any code that is trusted. With `base`, `model` stands for an adapter of it."""
    allowed = [*patterns, "*.py"] if model.trusts_code else patterns
    with _asking_the_hub(model, base), nullcontext() if _WEIGHTS in patterns else disable_progress_bars():
        download = huggingface_hub.snapshot_download
        return Path(download(model.id, revision=model.revision, allow_patterns=allowed, ignore_patterns=_COPIES))


def _fetch_gguf(model: Model) -> Path:
    repository = _repository(model)
    with _asking_the_hub(model):
        names = huggingface_hub.list_repo_files(repository, revision=model.revision)
        name = _gguf_name(model, names)
        if not name:
            offered = ", ".join(name for name in names if name.endswith(".gguf")) or "none"
            raise UserError(f"{repository} has no {model.gguf} file. Its GGUF files are: {offered}.")
        log.info("Fetching the weights of %s.", model.id)
        parts = [part.as_posix() for part in gguf_header.parts(Path(name))]
        return Path(huggingface_hub.snapshot_download(repository, revision=model.revision, allow_patterns=parts), name)


def _is_described(model: Model, folder: Path) -> bool:
    """Whether the cache has the model's tokenizer, template and trusted code. In a GGUF they come with the weights."""
    if model.gguf:
        return weights.are_present(folder)
    settings = folder / "tokenizer_config.json"
    return (
        settings.exists()
        and any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
        and (any(folder.glob("chat_template.*")) or b'"chat_template"' in settings.read_bytes())
        and (not model.trusts_code or any(folder.glob("*.py")))
    )


def description_folder(model: Model) -> Path:
    """A folder with the model's config and tokenizer. What is cached is used without asking the Hub."""
    folder = folder_at_hand(model)
    if folder and (model.is_local or _is_described(model, folder)):
        return folder
    try:
        return _fetch_gguf(model) if model.gguf else fetch(model, _DESCRIPTION)
    except UserError:
        if folder and (folder / "tokenizer.json").exists():  # Offline, with a model that has no template of its own.
            return folder
        raise


def weights_folder(model: Model) -> Path:
    """A folder with the whole model, downloading what is missing."""
    if model.gguf:
        return description_folder(model)
    folder = folder_at_hand(model)
    if not folder or not (model.is_local or weights.are_present(folder)):
        log.info("Fetching the weights of %s.", model.id)
        folder = fetch(model, [*_DESCRIPTION, _WEIGHTS])
    if weights.are_present(folder):
        return folder
    fix = "Copy the whole model there." if model.is_local else f"Run: python -m pgg_local download model={model.id}"
    if any(folder.glob("*.gguf")):
        fix = "To play its GGUF weights, give the path of the file itself."
    raise UserError(f"the safetensors weights of {model.id} are missing or incomplete. {fix}")


def adapter_weights(folder: Path) -> Path:
    """The file of an adapter's weights, which need not exist. Like PEFT and vLLM, it prefers safetensors."""
    pickled = (folder / PICKLED_ADAPTER).is_file() and not (folder / ADAPTER_WEIGHTS).is_file()
    return folder / (PICKLED_ADAPTER if pickled else ADAPTER_WEIGHTS)


def file_hash(path: Path) -> str:
    """A file's SHA-256. That of a large file is cached by path, size and times, since it can take minutes to read."""
    status = path.stat()
    key = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pgg_local" / "hashes"
    note = cache / hashlib.sha256(os.fsencode(key)).hexdigest()
    with suppress(OSError):
        known = note.read_text(encoding="ascii")
        if len(known) == 64:
            return known
    if status.st_size > 1_000_000_000:
        log.info("Hashing %s, once.", path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size > 100_000_000:
        with suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            note.write_text(digest, encoding="ascii")
    return digest


def revision_of(paths: Iterable[Path]) -> str:
    """One hash of the names and the content of those of `paths` that are files."""
    files = [path for path in paths if path.is_file() and not path.name.startswith(".")]
    listing = "".join(f"{file_hash(path)}  {path.name}\n" for path in files)
    return "sha256:" + hashlib.sha256(os.fsencode(listing)).hexdigest()


def content_hash(folder: Path) -> str:
    """The revision of a local model. That of a GGUF model does not depend on what its files are called."""
    if folder.is_file():
        weights.check(folder, {})
        first, *rest = map(file_hash, weights.files(folder))
        return "sha256:" + (hashlib.sha256("".join([first, *rest]).encode()).hexdigest() if rest else first)
    return revision_of(sorted(path for path in folder.iterdir() if path.suffix in _HASHED))


def adapter_hash(folder: Path) -> str:
    """The revision of a local adapter: its config and weights. Its template and tokenizer have keys of their own."""
    return revision_of([folder / ADAPTER_CONFIG, adapter_weights(folder)])


def with_content_hash(model: Model) -> Model:
    """The model, with the revisions of its local folders filled in."""
    for key, address, hashed in ("revision", model.id, content_hash), ("adapter_revision", model.adapter, adapter_hash):
        if address and is_path(address):
            asked, revision = getattr(model, key), hashed(Path(address))
            if asked and asked != revision:
                fix = f"A folder's revision is its content. To play other weights, add model.{key}=null."
                raise UserError(f"{address} does not hold revision {asked}. {fix}")
            model = model.model_copy(update={key: revision})
    return model
