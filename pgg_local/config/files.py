"""Find the built-in config files, and read the user's own however an editor saved them."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import yaml

from pgg_local.errors import UserError

MAX_FILE_BYTES = 1_000_000
_MAX_VALUES = 10_000
# The blanks that YAML needs to be plain spaces: at the start of a line, after : or -, and before a comment.
_LAYOUT = re.compile(r"^[ \t\xa0]+|(?<=[:-])[\t\xa0]+|\t+(?=#|$)", re.MULTILINE)
# A comment that looks like the rest of a text, as in `Player #2` or `Round #{{ round }}`.
_TEXT_IN_COMMENT = re.compile(r"[ \t]+#(\d| ?\{\{|\S[^\n]*\{\{)")
_COLON = re.compile(r"\s*:")
_IN_BRACES = "Between braces, give numbers no comma, quote text or a formula with one, and put a space after colons."


@cache
def bundled(name: str) -> Path:
    """The `conf` or `slurm` folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


@cache
def builtin_names(group: str) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in (bundled("conf") / group).glob("*.yaml")))


def own_files(group: str, config_dir: Path | None) -> dict[str, Path]:
    """The user's files of a group, by name."""
    return {path.stem: path for path in (config_dir / group).glob("*.y*ml")} if config_dir else {}


def user_path(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise UserError(f"{text} starts with ~ but names no user's home. Write the path in full.") from None


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Say in which file any bad input was found."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


class Unquoted(str):
    """A value that a file gives without quotes. Whether it is text or a number depends on its key."""

    def __deepcopy__(self, _: object) -> "Unquoted":
        return self


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: a repeated key is an error, and 3.10, no, 12:00:00 and dates are left as written."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases can make a small file endless, so its size is counted with them written out."""
        waiting, values, characters = [node], 0, 0
        while waiting:
            child = waiting.pop()
            if isinstance(child, yaml.ScalarNode):
                characters += len(child.value)
            else:
                values += len(child.value)
                waiting += itertools.chain(*child.value) if isinstance(child, yaml.MappingNode) else child.value
            if values > _MAX_VALUES or characters > MAX_FILE_BYTES:
                problem = f"it holds over {_MAX_VALUES:,} values or 1 MB once its aliases (*name) are written out"
                raise yaml.MarkedYAMLError(problem=problem, note="Check that no alias is inside what it names.")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
            end = value.end_mark
            # YAML reads {rate: 1,5} as a rate of 1, and a key 5 that is null.
            if node.flow_style and isinstance(key.value, str) and not _COLON.match(end.buffer, key.end_mark.pointer):
                problem = f"{key.value!r:.40} has no value"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark, note=_IN_BRACES)
            is_plain_text = isinstance(value, yaml.ScalarNode) and not value.style and value.tag.endswith(":str")
            if is_plain_text and _TEXT_IN_COMMENT.match(end.buffer, end.pointer):
                raise yaml.MarkedYAMLError(problem="the text is cut at #, which starts a comment", problem_mark=end)
        self.flatten_mapping(node)
        return {str(self.construct_scalar(key)): self.construct_object(value, True) for key, value in node.value}

    def as_written(self, node: yaml.ScalarNode) -> str | None:
        if node.style:
            return str(node.value)
        return None if node.value in ("", "~", "null") else Unquoted(node.value)


for _kind in ("str", "int", "float", "bool", "null", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.as_written)


def _decode(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. Other bytes become U+FFFD, which is harmless in a comment."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeEncodeError:
        raise UserError(f"this locale cannot spell {path}. Set PYTHONUTF8=1, or use a UTF-8 locale.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of 1 MB for a config file. Check that it is the file you mean.")
    return data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n").replace("\r", "\n")


def _not_unicode(path: Path, text: str) -> UserError:
    # Legacy encodings cannot be told apart with certainty, and a wrong guess would change a prompt.
    lines = enumerate(text.split("\n"), 1)
    line = next((number for number, row in lines if "\ufffd" in row and not row.lstrip().startswith("#")), 1)
    return UserError(f"{path}, line {line}: the text is not UTF-8. Save the file with the UTF-8 encoding.")


def read_text(path: Path) -> str:
    text = _decode(path)
    if "\ufffd" in text:
        raise _not_unicode(path, text)
    return text


@lru_cache(maxsize=128)
def _parsed(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:  # YAML needs plain spaces. A tab counts as one step of the file's own indentation.
        step = min(map(len, re.findall(r"^ +(?=[^\s#])", text, re.MULTILINE)), default=4)
        return yaml.load(_LAYOUT.sub(lambda blank: blank[0].replace("\xa0", " ").expandtabs(step), text), _Loader)


def _advice(text: str) -> str:
    """What most likely mends a file that is not valid YAML."""
    if text.lstrip().startswith("```"):
        return "Remove the lines of ``` around the text."
    tab = re.search(r"^ *\t", text, re.MULTILINE)
    if tab and re.search(r"^ +\S", text, re.MULTILINE):
        line = text.count("\n", 0, tab.start()) + 1
        return f"Line {line} is indented with a tab, and others with spaces. Use spaces throughout."
    if re.search(r"[{,] *\w+: +[^\"'\s{[][^{}\n]*\?", text):
        return "Between braces, put quotes around text that holds a question mark or a comma."
    return "Check the indentation, and quote text that starts with a brace or holds a colon or #."


def read_yaml(path: Path) -> dict[str, Any]:
    """The content of a file, in which every value is text or null."""
    # The last newline is part of a block scalar, and editors differ on whether they write one.
    text = _decode(path).removesuffix("\n") + "\n"
    try:
        content = copy.deepcopy(_parsed(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}. {error.note or _advice(text)}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise UserError(f"{path} is not a YAML text file. Save it as plain text in UTF-8.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. It needs lines of the form `key: value`.")
    if "\ufffd" in str(content):
        raise _not_unicode(path, text)
    return content
