"""A LoRA adapter's folder: whether it belongs to its base model, and the template and tokenizer saved beside it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.caveats import Caveat
from pgg_local.config.choices import HUB_ID
from pgg_local.config.model import Model, is_path
from pgg_local.engines.files import hub, lora, tokenizers, weights
from pgg_local.engines.files.tokenizers import Vocabulary
from pgg_local.errors import UserError

# Where trainers save weights that they trained along with an adapter.
_TRAINED_APART = ("new_embeddings.safetensors", "new_embeddings.bin", "non_lora_trainables.bin", "trainable_params.bin")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "generation_config.json"),
)
_DESCRIPTION = [hub.ADAPTER_CONFIG, "config.json", *_TOKENIZER_FILES, *tokenizers.TEMPLATE_FILES, *_TRAINED_APART]
# A repository has at least one of these. PEFT never fetches them, and we fetch them after an adapter's description.
_FETCHED_LAST = [".gitattributes", "README.md"]
# What copies and quantised versions add to a model's name.
_COPY = re.compile(r"^meta-|(-(unsloth|bnb|[48]bit|fp8|bf16|awq|gptq|int[48]|dynamic|hf))+$")
# The keys that a trainer changes in its copy of the base's config, and that no engine's arithmetic takes from there.
_TRAINING_KEYS = re.compile(r"_.*|.*(dtype|_token_id|_version|dropout)|architectures|quantization_config|use_cache")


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

    def at_hand(self) -> Path | None:
        """The folder with its config, if this machine has one."""
        return hub.folder_with(hub.ADAPTER_CONFIG, self.id, self.revision or None)

    def folder(self, whole: bool = True) -> Path:
        """A folder with its config and tokenizer, and if `whole` its weights, downloading what is missing."""
        folder = Path(self.id) if is_path(self.id) else self._fetch(whole)
        needed = [folder / hub.ADAPTER_CONFIG, hub.adapter_weights(folder)] if whole else [folder / hub.ADAPTER_CONFIG]
        for path in needed:
            if not path.is_file():
                raise UserError(f"the adapter {self.id} has no {path.name}. Give what PEFT's save_pretrained writes.")
        return folder

    def _fetch(self, whole: bool) -> Path:
        asked = Model(id=self.id, display_name="-", revision=self.revision or None)
        cached = self.at_hand()
        folder = cached or hub.fetch(asked, _DESCRIPTION, self.base)
        pinned = asked.model_copy(update={"revision": folder.name})
        if not _is_described(folder):
            with suppress(UserError):  # What is cached can still play, with a warning.
                if cached:
                    hub.fetch(pinned, _DESCRIPTION, self.base)
                hub.fetch(pinned, _FETCHED_LAST, self.base)
        for name in (hub.ADAPTER_WEIGHTS, hub.PICKLED_ADAPTER):
            if whole and not hub.adapter_weights(folder).is_file():
                hub.fetch(pinned, [name], self.base)
        return folder


def _is_described(snapshot: Path) -> bool:
    """Whether a cached adapter is known to have the template and tokenizer files that the Hub has for it."""
    return any((snapshot / name).exists() for name in _FETCHED_LAST)


def of(model: Model) -> Adapter | None:
    """The adapter of a model, if it has one. Its revision may be empty until the model's files are read."""
    return Adapter(model.adapter, model.adapter_revision or "", model.id) if model.adapter else None


def is_downloaded(model: Model) -> bool:
    """Whether this machine has the weights of the model's adapter, or it has none. The Hub is not asked."""
    adapter = of(model)
    if not adapter:
        return True
    folder = adapter.at_hand()
    return bool(folder and hub.adapter_weights(folder).exists())


def with_adapter(model: Model, base: Path, architecture: Mapping[str, Any], quick: bool) -> tuple[Model, list[Caveat]]:
    """The model with its adapter's revision and template, once that adapter is shown to fit it, and what is in doubt.

    With `quick`, the adapter's weights are neither downloaded nor searched for values.
    """
    adapter = of(model)
    if not adapter:
        return model, []
    folder = adapter.folder(whole=is_path(adapter.id))
    revision = (adapter.revision or hub.adapter_hash(folder)) if is_path(adapter.id) else folder.name
    caveats = list(_check_base(model, base, lora.settings(folder)))
    if not quick:
        with suppress(UserError):  # A server may have the weights.
            adapter._replace(revision=revision).folder()
    if hub.adapter_weights(folder).exists():
        lora.check_fit(folder, model.id, base, architecture)
        if not quick and lora.is_untrained(folder):
            text = f"every update in {adapter.id} is zero, so it plays with the bare model's weights."
            caveats.append(Caveat("Untrained adapter", text))
    elif not quick:
        caveats.append(Caveat("Unchecked adapter", f"the weights of {adapter.id} cannot be downloaded, to be checked."))
    caveats += _check_other_files(adapter.id, folder, base)
    template = tokenizers.chat_template(folder)
    if not model.chat_template and not template and tokenizers.has_named_templates(folder):
        raise UserError(f"the adapter {adapter.id} has chat templates, but no default. Give model.chat_template=FILE.")
    if model.chat_template and template and model.chat_template.strip() != template.strip():
        text = f"the adapter {adapter.id} was saved with another chat template than the one that it plays with."
        caveats.append(Caveat("Other template", f"{text} For its own, start a run without model.chat_template."))
    resolved = {"adapter_revision": revision, "chat_template": model.chat_template or template}
    return model.model_copy(update=resolved), caveats


def _check_other_files(adapter: str, folder: Path, base: Path) -> Iterator[Caveat]:
    """Refuse weights that were trained with the adapter and saved apart. Name whatever else goes unused."""
    for name in _TRAINED_APART:
        if (folder / name).exists():
            fix = "Merge them and the adapter into the base, and give the merged folder as the model."
            raise UserError(f"{name} beside the adapter {adapter} holds trained weights that are not LoRA. {fix}")
    if not is_path(adapter) and not _is_described(folder):
        yield Caveat(
            "Unchecked adapter",
            f"only a part of {adapter} is cached, and the Hub does not give the rest, so any chat template or "
            "tokenizer of its own may be missing. Run `download` where there is internet.",
        )
    used = (hub.adapter_weights(folder).name, "chat_template.jinja")
    patterns = ("*.safetensors", "pytorch_model*.bin", "*.jinja")
    unused = sorted(path.name for pattern in patterns for path in folder.glob(pattern) if path.name not in used)
    original, copy = hub.read_json(base / "config.json"), hub.read_json(folder / "config.json")
    changed = [key for key in copy if original.get(key, copy[key]) != copy[key] and not _TRAINING_KEYS.fullmatch(key)]
    if changed:
        unused.append(f"a config.json with another {min(changed)} than the base's")
    if unused:
        yield Caveat("Unused files", f"beside {adapter}, and not used by PEFT or here: {', '.join(unused)}.")


def _check_base(model: Model, base: Path, config: Mapping[str, Any]) -> Iterator[Caveat]:
    """Refuse an adapter that names another base. Models of one shape, such as base and instruct, differ only so."""
    named, commit = str(config.get("base_model_name_or_path") or ""), str(config.get("revision"))
    same = _is_same_model(named, model.id, base)
    trained = f"the adapter {model.adapter} was trained on {named or 'a model that it does not name':.200}"
    if same is False:
        fix = "If the two are the same, change base_model_name_or_path in a copy of its adapter_config.json."
        raise UserError(f"{trained}, not {model.id}. Choose that model. {fix}")
    if re.fullmatch("[0-9a-f]{40}", commit) and not model.is_local and commit != model.revision:
        trained = f"{trained} at revision {commit}"
        same = None
    if same is None:
        doubt = "Whether these are the same could not be checked. If not, its results mean nothing."
        yield Caveat("Unchecked base", f"{trained}, and plays on {model.id}. {doubt}")


def _is_same_model(named: str, base_id: str, base: Path) -> bool | None:
    """By their names on the Hub, or else by their weights. None where neither tells."""
    if _plain_name(named) and _plain_name(base_id):
        return _plain_name(named) == _plain_name(base_id)
    if not os.path.isdir(named):  # noqa: PTH112, since Path takes "" for this folder and raises on odd text.
        return None
    if Path(named).samefile(base):
        return True
    if not (weights.are_present(Path(named)) and weights.are_present(base)):
        return None
    return sorted(map(hub.file_hash, weights.files(Path(named)))) == sorted(map(hub.file_hash, weights.files(base)))


def _plain_name(address: str) -> str | None:
    """A Hub model's name as all its copies have it, or None where the address does not tell."""
    snapshot = hub.snapshot_of(address)
    if not snapshot and (not HUB_ID.fullmatch(address) or Path(address).exists()):
        return None
    repository = snapshot[0] if snapshot else address
    return _COPY.sub("", repository.rpartition("/")[2].lower())


def with_tokenizer(model: Model, base: Path, of_base: Vocabulary, trusts_code: bool) -> tuple[Model, Vocabulary]:
    """The tokenizer to play with: the one beside the model's adapter, where that differs from the base's.

    The model then has its hash, so that it gets an engine of its own, and never adds to games played with another.
    """
    adapter = of(model)
    folder = adapter.at_hand() if adapter else None
    if not folder:
        return model, of_base
    quick = of_base.reference is None
    stored = tokenizers.settings(folder)
    revision = hub.revision_of(folder / name for name in _TOKENIZER_FILES)
    # A tokenizer that has code of its own is taken from the base, whose code alone the user can have trusted.
    if tokenizers.has_vocabulary(folder) and not stored.get("auto_map"):
        saved = tokenizers.load(folder, base, model.id, revision, trusts_code, quick)
    else:
        saved = of_base._replace(special=tokenizers.special_tokens(stored))
    vocabulary = saved._replace(special=of_base.special | saved.special).ending_as(folder, of_base.declared_ends)
    if quick:  # Only Transformers' reading of the two tells whether they differ.
        return model, vocabulary
    template = model.chat_template or ""
    padding = vocabulary.special.get("pad_token")
    # Trainers often add a token for padding, and we never pad. So it is ignored, unless it has another use.
    if not padding or padding in template or padding == vocabulary.special.get("eos_token"):
        padding = None
    _refuse_other_ids(folder, vocabulary, of_base, padding)
    if _effect(vocabulary, template, padding) == _effect(of_base, template, padding):
        return model.model_copy(update={"adapter_tokenizer_revision": None}), of_base
    return model.model_copy(update={"adapter_tokenizer_revision": revision}), vocabulary


def _refuse_other_ids(folder: Path, vocabulary: Vocabulary, of_base: Vocabulary, padding: str | None) -> None:
    """Refuse a tokenizer that is another model's, or that lacks a token which the adapter's files list."""
    ids = vocabulary.tokenizer.get_vocab()
    reserved = of_base.added  # A trainer may give such a token a new name.
    if any(ids.get(token) != id for token, id in of_base.tokenizer.get_vocab().items() if token not in reserved):
        raise UserError(f"the tokenizer in {folder} gives other ids than the base's. Choose the adapter's own base.")
    decoder = tokenizers.settings(folder).get("added_tokens_decoder") or {}
    listed = hub.read_json(folder / "added_tokens.json") | {token["content"]: int(id) for id, token in decoder.items()}
    missing = [token for token, id in listed.items() if ids.get(token) != id and token != padding]
    eos = vocabulary.special.get("eos_token")
    if eos not in ids and eos != of_base.special.get("eos_token"):
        missing.append(str(eos))
    if missing:
        raise UserError(
            f"the files in {folder} list the token {missing[0]!r:.100}, which the tokenizer lacks or gives another id. "
            "Save the whole tokenizer there, with its save_pretrained."
        )


def _effect(vocabulary: Vocabulary, template: str, padding: str | None) -> dict[str, Any]:
    """All of a tokenizer that decides the tokens of a prompt, or where a reply ends."""
    stored = json.loads(vocabulary.tokenizer.to_str())
    return {
        **{part: stored[part] for part in ("model", "normalizer", "pre_tokenizer")},
        "added": [token for token in stored["added_tokens"] if token["content"] != padding],
        "special": {role: token for role, token in vocabulary.special.items() if role in template},
        "eos": set(vocabulary.eos),
    }
