"""Load a model's tokenizer: as Transformers does, to play with, or from `tokenizer.json` alone, which is quick."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pgg_local.errors import UserError, first_line

_SAMPLE = "they keep their points"


@contextmanager
def _reading(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # These libraries raise nothing narrower.
        raise UserError(f"cannot read the {what} in {folder}: {first_line(error)}. Check the model's files.") from None


@lru_cache(maxsize=4)
def from_transformers(folder: Path, name: str, revision: str | None, trusts_code: bool) -> Any:
    """Transformers' own tokenizer. It imports torch. `revision` only keeps a changed folder out of the cache."""
    import transformers

    with _reading("tokenizer", folder):
        if (
            not any(folder.glob("tokenizer.json"))
            and not any(folder.glob("*.model"))
            and not any(folder.glob("vocab.*"))
        ):
            raise FileNotFoundError("there is no tokenizer.json or tokenizer.model")
    with _reading("config.json", folder):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        # vLLM knows some kinds of model that Transformers does not.
        if trusts_code or settings.get("model_type") in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
        else:
            config = transformers.PreTrainedConfig.from_dict(settings)
    config.name_or_path = name  # By which Transformers knows the models whose own files name the wrong class.
    with _reading("tokenizer", folder):
        options = {"trust_remote_code": trusts_code, "mistral_format": False}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, **options)
    # Transformers rebuilds a tokenizer by its class, and the wrong class drops spaces or letters without a word.
    with suppress(Exception):
        tokens = tokenizer.encode(_SAMPLE, add_special_tokens=False)
        if _SAMPLE in tokenizer.decode(tokens, clean_up_tokenization_spaces=False):
            return tokenizer
    raise UserError(
        f"Transformers reads the tokenizer of {name} as a {type(tokenizer).__name__}, which garbles plain text. "
        'Set "tokenizer_class" to "PreTrainedTokenizerFast" in its tokenizer_config.json.'
    )


@lru_cache(maxsize=4)
def from_file(folder: Path, name: str, revision: str | None) -> Tokenizer:
    """The tokenizer in `tokenizer.json`, which lacks whatever the model's other files add to it."""
    with _reading("tokenizer", folder):
        if (folder / "tokenizer.json").exists():
            return Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    if backend := backend_of(from_transformers(folder, name, revision, False)):
        return backend
    raise UserError(f"{name} has no tokenizer.json, and Transformers cannot convert its tokenizer to one.")


@lru_cache(maxsize=4)
def backend_of(tokenizer: Any) -> Tokenizer | None:
    """A copy of the `tokenizers` object behind one of Transformers' tokenizers, if it has one."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return Tokenizer.from_str(backend.to_str()) if backend else None
