"""The config and tokenizer that a GGUF file holds, in the forms that they have for any other model."""

import re
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, normalizers, pre_tokenizers

from pgg_local.config.gguf_header import read_header
from pgg_local.engines.files.tokenizers import Vocabulary, reading
from pgg_local.errors import UserError

# Transformers' name for each setting that we read.
_SETTINGS = {
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
# Families of tokenizer, by llama.cpp's names: those that split numbers, and those that never split a word they have.
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b")
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "pixtral", "tekken")
_ENDS_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>")


def _tokenizer_facts(path: Path) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in read_header(path).metadata.items()}


def config(path: Path) -> dict[str, Any]:
    """What `config.json` would say. A file that is no whole language model is refused."""
    header = read_header(path)
    tokens = _tokenizer_facts(path).get("tokens")
    if not (tokens and header.setting("block_count")):
        others = "It may be an adapter, a control vector or the part of a model that reads images."
        raise UserError(f"{path} holds no language model with its tokenizer. {others} Give the model's own GGUF file.")
    settings = {name: header.setting(key) for name, key in _SETTINGS.items() if header.setting(key)}
    if "rope_factors_long.weight" in header.tensors:
        threshold = header.setting("rope.scaling.original_context_length")
        settings["rope_scaling"] = {"long_factor": [], "original_max_position_embeddings": threshold}
    return settings | {"vocab_size": len(tokens)}


def chat_template(path: Path) -> str | None:
    """The file's template. Many leave the start token for llama.cpp to add, and we send only what a template writes."""
    facts = _tokenizer_facts(path)
    source = facts.get("tokenizer.chat_template")
    by_default = facts.get("model") == "llama" or facts.get("pre") in _WHOLE_WORDS
    if not (source and "bos_token_id" in facts and facts.get("add_bos_token", by_default)):
        return source
    writes_it = "bos_token" in source or facts["tokens"][facts["bos_token_id"]] in source
    return str(source) if writes_it else "{{ bos_token }}" + source


@lru_cache(maxsize=4)
def vocabulary(path: Path, revision: str | None) -> Vocabulary:
    """Transformers' tokenizer, with the rules of llama.cpp's that it lacks. `revision` keeps a changed file out."""
    import transformers

    # Read in an empty folder, since Transformers would also heed a tokenizer's files beside it.
    with reading("tokenizer", path), tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.gguf").symlink_to(path)
        reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder, gguf_file="model.gguf")
    facts = _tokenizer_facts(path)
    backend = reference.backend_tokenizer
    if facts.get("pre") in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if facts.get("pre") in _WHOLE_WORDS:
        backend.model.ignore_merges = True
    if facts.get("model") == "llama" and facts.get("add_space_prefix", True):
        # Text starts with a space after every control token, and not only at the start of a prompt.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    if re.search("phi-?3", facts.get("general.name", "").lower()):  # Its control tokens swallow white space.
        added = backend.get_added_tokens_decoder().values()
        texts = {token.content for token in added} - {"<unk>", "<s>", "<|endoftext|>"}
        backend.add_special_tokens([AddedToken(text, rstrip=True, normalized=False) for text in sorted(texts)])
    # A file names one end, which is often that of a document, and llama.cpp knows the end of a turn by its spelling.
    ends = [*(facts.get(f"{end}_token_id") for end in ("eos", "eot", "eom")), *map(backend.token_to_id, _ENDS_OF_TURN)]
    special = {role: token for role, token in reference.special_tokens_map.items() if token}
    return Vocabulary(backend, reference, special, ends)
