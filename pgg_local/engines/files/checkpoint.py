"""All that can be known of a model without its weights, and the refusal of those that we cannot ask properly."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pgg_local.config.schema import Model
from pgg_local.engines.chat import Chat
from pgg_local.engines.files import hub
from pgg_local.errors import UserError

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, tokenizer and chat template."""

    #: The model as configured, with its revision and chat template filled in.
    model: Model
    chat: Chat
    #: `config.json`, with the language model's part on top where the model also has vision.
    architecture: dict[str, Any]

    @property
    def context(self) -> int:
        names = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
        limit = next((self.architecture[name] for name in names if self.architecture.get(name)), 2**31)
        return int(min(limit, self.model.engine_args.get("max_model_len") or limit))

    def weight_bytes(self) -> int:
        """From the index of a sharded model, or else from the files at hand. 0 where neither is."""
        folder = hub.description_folder(self.model)
        listed = _json(folder / "model.safetensors.index.json").get("metadata", {}).get("total_size")
        return int(listed or sum(path.stat().st_size for path in folder.glob("*.safetensors")))

    def cache_bytes_per_token(self, bytes_per_value: int = 2) -> int | None:
        """The size of one token's keys and values, where the config gives the shapes."""
        shapes = self.architecture
        try:
            heads = shapes.get("num_attention_heads") or shapes["n_head"]
            width = shapes.get("head_dim") or (shapes.get("hidden_size") or shapes["n_embd"]) // heads
            layers = shapes.get("num_hidden_layers") or shapes["n_layer"]
        except KeyError:
            return None
        return int(2 * layers * (shapes.get("num_key_value_heads") or heads) * width * bytes_per_value)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise UserError(f"{path} is not valid JSON. Download or copy the model again.") from None


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = settings.get("chat_template") or _json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _tokenizer(folder: Path) -> Tokenizer:
    try:
        if (folder / "tokenizer.json").exists():
            return Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        if not any((folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
            raise FileNotFoundError("there is no tokenizer.json")
        from transformers import AutoTokenizer

        return Tokenizer.from_str(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    except Exception as error:  # The library raises nothing narrower.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot read the tokenizer in {folder}: {cause}. Copy the whole model there.") from None


def open_checkpoint(model: Model) -> Checkpoint:
    """A local folder's revision must have been set to its `hub.content_hash`."""
    folder = hub.description_folder(model)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{model.id} is a LoRA adapter. Merge it into its base model, and give the merged folder.")
    config = _json(folder / "config.json")
    if not config:
        raise UserError(f"{model.id} has no config.json, so it is not a Transformers model. Check the id or path.")
    settings = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    template = model.chat_template or _template(folder, settings)
    if config.get("model_type") == "gpt_oss":
        raise UserError(f"{model.id} must reason in a channel of its own before it answers. Choose another model.")
    if config.get("is_encoder_decoder"):
        raise UserError(f"{model.id} is an encoder-decoder model. Choose a decoder-only chat model.")
    if not template:
        raise UserError(
            f"{model.id} has no chat template. Choose its instruct version, or give one with model.chat_template=FILE."
        )
    tokenizer = _tokenizer(folder)
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name in _SPECIAL_TOKENS
        if (token := settings.get(name))
    }
    architecture = config | config.get("text_config", {})
    declared = _json(folder / "generation_config.json").get("eos_token_id", architecture.get("eos_token_id"))
    ends = [tokenizer.token_to_id(special.get("eos_token", "")), *(declared if type(declared) is list else [declared])]
    eos = [token for token in dict.fromkeys(ends) if token is not None]
    if not eos:
        raise UserError(f"{model.id} names no end-of-turn token. Set eos_token in its tokenizer_config.json.")
    pinned = {"revision": model.revision if model.is_local else folder.name, "chat_template": template}
    return Checkpoint(model.model_copy(update=pinned), Chat(model.id, tokenizer, template, special, eos), architecture)
