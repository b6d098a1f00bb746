"""A model's tokenizer and chat template: read as Transformers does, or from `tokenizer.json` alone, which is quick."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer

from pgg_local.config.files import read_text
from pgg_local.engines.files.hub import read_json
from pgg_local.errors import UserError, first_line

#: Where a chat template may be saved, in the order in which they count.
TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json", "processor_config.json")
_SAMPLE = "they keep their points"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


class Vocabulary(NamedTuple):
    """A tokenizer, with the roles that the model's files give to its tokens."""

    tokenizer: Tokenizer
    #: Transformers' own tokenizer, unless the files were read quickly.
    reference: Any
    #: The template's variables, such as `eos_token`.
    special: dict[str, Any]
    #: The ids that the generation config, or else the model's config, says end a turn.
    declared_ends: Sequence[int | None] = ()

    @property
    def eos(self) -> list[int]:
        """The ids that end a turn."""
        ends = [self.tokenizer.token_to_id(self.special.get("eos_token", "")), *self.declared_ends]
        return [token for token in dict.fromkeys(ends) if token is not None]

    @property
    def added(self) -> set[str]:
        return {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}

    def ending_as(self, folder: Path, default: Any) -> Self:
        """With the ends of the generation config in `folder`, or else with `default`."""
        ends = read_json(folder / "generation_config.json").get("eos_token_id", default)
        return self._replace(declared_ends=ends if isinstance(ends, list) else [ends])


def settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.model", "vocab.*"))


def chat_template(folder: Path) -> str | None:
    """The folder's default chat template, in whichever file it was saved."""
    plain, *in_settings = (folder / name for name in TEMPLATE_FILES)
    if plain.exists():
        return read_text(plain)
    for path in in_settings:
        template = read_json(path).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if template:
            return template.get("default") if isinstance(template, dict) else str(template)
    return None


def has_named_templates(folder: Path) -> bool:
    """Whether it has chat templates for particular uses, such as tools."""
    listed = settings(folder).get("chat_template")
    return bool(listed and not isinstance(listed, str)) or any(folder.glob("additional_chat_templates/*.jinja"))


def special_tokens(named: dict[str, Any]) -> dict[str, Any]:
    """The text of each special token in a tokenizer's settings."""
    tokens = {name: named[name] for name in _SPECIAL_TOKENS if named.get(name)}
    return {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}


@contextmanager
def reading(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # These libraries raise nothing narrower.
        raise UserError(f"cannot read the {what} in {folder}: {first_line(error)}. Check the model's files.") from None


@lru_cache(maxsize=8)
def load(folder: Path, base: Path, name: str, revision: str | None, trusts_code: bool, quick: bool) -> Vocabulary:
    """The tokenizer in `folder`, for the model whose config is in `base`. It has no `declared_ends` yet.

    A `quick` one lacks what other files add to `tokenizer.json`. `revision` keeps a changed folder out of the cache.
    """
    path = folder / "tokenizer.json"
    if quick and not path.exists():
        converted = load(folder, base, name, revision, False, False)
        return Vocabulary(converted.tokenizer, None, special_tokens(settings(folder)))
    reference = None if quick else _from_transformers(folder, base, name, trusts_code)
    backend = getattr(reference, "backend_tokenizer", None)
    if not backend and not path.exists():
        raise UserError(f"{name} has no tokenizer.json, and Transformers cannot convert its tokenizer to one.")
    with reading("tokenizer", folder):
        tokenizer = Tokenizer.from_str(backend.to_str() if backend else path.read_text(encoding="utf-8"))
    if reference is None:
        return Vocabulary(tokenizer, None, special_tokens(settings(folder)))
    return Vocabulary(tokenizer, reference, {role: text for role, text in reference.special_tokens_map.items() if text})


def _from_transformers(folder: Path, base: Path, name: str, trusts_code: bool) -> Any:
    """Transformers' own tokenizer. It imports torch."""
    import transformers

    if not has_vocabulary(folder):
        raise UserError(f"cannot read the tokenizer in {folder}, which has no tokenizer.json or tokenizer.model.")
    with reading("config.json", base):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(base)
        # vLLM knows some kinds of model that Transformers does not.
        if trusts_code or stored.get("model_type") in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trusts_code)
        else:
            config = transformers.PreTrainedConfig.from_dict(stored)
    config.name_or_path = name  # By which Transformers knows the models whose own files name the wrong class.
    with reading("tokenizer", folder):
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
