"""All that can be known of a model without its weights, and the refusal of those that we cannot ask properly."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgg_local.caveats import Caveat
from pgg_local.config.gguf_header import FLOAT_TYPES
from pgg_local.config.model import Model
from pgg_local.engines import steering
from pgg_local.engines.chat import Chat
from pgg_local.engines.files import adapters, gguf_model, hub, tokenizers, weights
from pgg_local.engines.messages import Prompt
from pgg_local.engines.thinking import open_template
from pgg_local.errors import UserError


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, tokenizer and chat template."""

    #: The model as configured, with its revision and chat template filled in.
    model: Model
    chat: Chat
    #: `config.json`, with the language model's part on top where the model also has vision.
    architecture: dict[str, Any]
    #: The longest sequence that it takes.
    context: int
    #: Transformers' own tokenizer, unless the checkpoint was opened quickly.
    reference: Any
    runs_own_code: bool
    #: What its files give reason to doubt.
    caveats: tuple[Caveat, ...] = ()

    def weight_bytes(self) -> int:
        return weights.total_bytes(hub.description_folder(self.model))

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


def open_checkpoint(model: Model, quick: bool = False) -> Checkpoint:
    """Read a model's files. A local folder's revision must have been set to its `hub.content_hash`.

    With `quick`, neither Transformers nor any of its code is loaded. That will do to count tokens, but not to play.
    """
    folder = hub.description_folder(model)
    model = model.model_copy(update={"revision": model.revision if model.is_local else hub.commit_of(folder)})
    try:
        return _open(model, folder, quick)
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"a file in {folder} has a value of the wrong kind: {error!r:.200}. Copy it again.") from None


def _open(model: Model, folder: Path, quick: bool) -> Checkpoint:
    runs_own_code = not model.gguf and _runs_own_code(model, folder)
    architecture = gguf_model.config(folder) if model.gguf else hub.read_config(folder, model)
    if model.steering:
        steering.check_fit(model.steering, model.id, architecture)
    model, caveats = adapters.with_adapter(model, folder, architecture, quick)
    if model.gguf and model.gguf not in FLOAT_TYPES:
        text = (
            f"{model.name} is another model than the one it was made from. Quantisation can move an effect by as much "
            "as the effect itself, so these results hold for this file alone."
        )
        caveats.append(Caveat("Quantised weights", text))
    source = model.chat_template or (gguf_model if model.gguf else tokenizers).chat_template(folder)
    if not source:
        raise UserError(f"{model.id} has no chat template. Use its instruct version, or give model.chat_template=FILE.")
    model = model.model_copy(update={"chat_template": source})
    if model.gguf:
        vocabulary = gguf_model.vocabulary(folder, model.revision)
    else:
        vocabulary = tokenizers.load(folder, folder, model.id, model.revision, runs_own_code, quick)
        vocabulary = vocabulary.ending_as(folder, architecture.get("eos_token_id"))
    model, vocabulary = adapters.with_tokenizer(model, folder, vocabulary, runs_own_code)
    if not vocabulary.eos:
        raise UserError(f"{model.id} names no end-of-turn token. Set eos_token in its tokenizer_config.json.")
    model, template = open_template(model, source, vocabulary.special, vocabulary.added)
    chat = Chat(template, vocabulary.tokenizer, vocabulary.eos)
    context = min(_context(architecture), model.engine_args.get("max_model_len", 2**31))
    chunk = hub.read_config(folder).get("attention_chunk_size")
    if chunk and architecture["attention_chunk_size"] is None:  # Full attention is the same model only within a chunk.
        context = min(context, chunk)
    return Checkpoint(model, chat, architecture, int(context), vocabulary.reference, runs_own_code, tuple(caveats))


def _runs_own_code(model: Model, folder: Path) -> bool:
    """Whether code in the folder is to run, which the user must say. A folder that holds no decoder is refused."""
    config = hub.read_json(folder / "config.json")
    if (folder / hub.ADAPTER_CONFIG).exists():
        raise UserError(f"{model.id} is a LoRA adapter. Give its base model, and this as model.adapter.")
    if not config:
        raise UserError(f"{model.id} has no config.json. Check the id or path. Give GGUF as FILE or OWNER/REPO:QUANT.")
    if config.get("is_encoder_decoder"):
        raise UserError(f"{model.id} is an encoder-decoder model. Choose a decoder-only chat model.")
    has_code = bool(config.get("auto_map") or tokenizers.settings(folder).get("auto_map"))
    if has_code and model.trusts_code is None and not model.url:
        raise UserError(
            f"{model.id} comes with code of its own, which may compute otherwise than the library's. Set "
            "model.engine_args.trust_remote_code=true to run it, or =false to play without it."
        )
    return has_code and bool(model.trusts_code)


def _context(architecture: dict[str, Any]) -> int:
    """The longest sequence that a model takes, with any scaling of its position encoding."""
    names = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
    limit = int(next((architecture[name] for name in names if architecture.get(name)), 2**31))
    rope = architecture.get("rope_scaling") or architecture.get("rope_parameters") or {}
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor") or 1
    if kind == "yarn":
        return max(limit, int(factor * rope.get("original_max_position_embeddings", limit)))
    # Gemma 3 states the length that it has once it is scaled.
    scales = kind in ("linear", "dynamic") and "gemma3" not in architecture.get("model_type", "")
    return int(limit * factor) if scales else limit


def check_tokens(checkpoint: Checkpoint, prompt: Prompt) -> None:
    """Refuse a model for which our text or token ids for `prompt` are not those of Transformers."""
    chat, reference, name = checkpoint.chat, checkpoint.reference, checkpoint.model.id
    template, ours = chat.template, chat.tokens(prompt)
    text = template.as_transformers_renders(reference, prompt.messages).removesuffix(template.start.drop)
    text += template.start.add + template.closed(prompt.thought) + prompt.opening
    theirs = list(reference(text, add_special_tokens=False, verbose=False)["input_ids"])
    if ours != theirs:
        at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), -1)
        fault = f"our tokens for {name} differ from Transformers' own, at {chat.decode(ours[at:][:8])!r}."
        raise UserError(f"{fault} Check its tokenizer's files and its chat template.")
    if max(ours) >= checkpoint.architecture.get("vocab_size", 2**31):
        fault = f"{name} has no embedding for the token {chat.decode([max(ours)])!r}, whose id is {max(ours)}."
        raise UserError(f"{fault} Use the tokenizer that it was trained with.")


def correction(checkpoint: Checkpoint, prompts: Sequence[Prompt]) -> str | None:
    """A sentence on how the first release's tokens for `prompts` differ from ours, if they do."""
    name, start = checkpoint.model.id, checkpoint.chat.template.start
    if checkpoint.model.gguf:  # That release could not play it at all.
        return None
    if checkpoint.chat.template.close:
        return f"That release gave {name} no thought before its answers."
    if any(start):
        return f"That release opened the answers of {name} elsewhere than its replies start: before {start.add!r}."
    try:
        then = open_checkpoint(checkpoint.model, quick=True).chat
    except UserError:  # That release could not play it at all.
        return None
    same = all(then.tokens(prompt) == checkpoint.chat.tokens(prompt) for prompt in prompts)
    return None if same else f"That release read only the tokenizer.json of {name}, and so sent other tokens."
