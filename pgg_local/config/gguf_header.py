"""The header of a GGUF file, which holds all that is known of a model but its weights.

The `gguf` package's own reader builds an array for each token of the vocabulary, which takes many seconds.
"""

import math
import mmap
import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.errors import UserError

_MAGIC = b"GGUF"
#: How the name of each part of a split model ends.
PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
#: The file types that are not quantised, with their dtypes.
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The `struct` format of each type of value, by its number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class GgufHeader(NamedTuple):
    """A model's settings, and the number of values in each tensor of one file."""

    metadata: dict[str, Any]
    tensors: dict[str, int]
    tensor_bytes: int
    #: How the weights are stored, such as F16 or Q4_K_M.
    file_type: str

    def setting(self, key: str) -> Any:
        """One of the architecture's own settings, or None. Of one that differs by layer, it is the largest."""
        value = self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")
        return max(value) if isinstance(value, list) else value


def damaged(path: Path, fault: str) -> UserError:
    """The error for any of a model's files that cannot be read."""
    return UserError(f"{path} {fault}. It may be cut short, or a Git LFS pointer. Download or copy it again.")


def is_gguf(path: Path) -> bool:
    """Whether `path` is a file that is named or starts as a GGUF file is. Ollama's have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_MAGIC)) == _MAGIC


def parts(path: Path) -> list[Path]:
    """The files of the model that `path` is or is a part of, which need not all exist."""
    split = PART.search(path.name)
    if not split:
        return [path]
    stem, count = path.name[: split.start()], int(split[1])
    return [path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def read_header(path: Path) -> GgufHeader:
    """The header of a file, which is refused unless it is as long as its header says."""
    if not path.is_file():
        raise UserError(f"{path} is missing. Download or copy the model again.")
    try:
        status = path.stat()
        return _read(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except (ValueError, LookupError, TypeError, ArithmeticError, struct.error):
        raise damaged(path, "is not a whole GGUF file") from None


def _numbers(content: mmap.mmap, format: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{format}", content.read(struct.calcsize(f"<{format}")))


def _value(content: mmap.mmap, kind: int) -> Any:
    if kind == _STRING:
        return content.read(*_numbers(content, "Q")).decode(errors="replace")
    if kind == _ARRAY:
        kind, count = _numbers(content, "IQ")
        return [_value(content, kind) for _ in range(count)]
    return _numbers(content, _NUMBERS[kind])[0]


@lru_cache(maxsize=8)
def _read(path: Path, stamp: object) -> GgufHeader:
    """`stamp` only keeps a changed file out of the cache."""
    import gguf

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        magic, version, tensor_count, key_count = _numbers(content, "4sIQQ")
        if magic != _MAGIC or version not in (2, 3):
            raise ValueError("not GGUF")
        metadata = {_value(content, _STRING): _value(content, *_numbers(content, "I")) for _ in range(key_count)}
        tensors, end, total = {}, 0, 0
        for _ in range(tensor_count):
            name, (dimensions,) = _value(content, _STRING), _numbers(content, "I")
            *shape, kind, offset = _numbers(content, f"{dimensions}QIQ")
            tensors[name] = math.prod(shape)
            # Of a type that is newer than the package, only the start can be checked.
            block_values, block_bytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 0))
            size = tensors[name] // block_values * block_bytes
            end, total = max(end, offset + size), total + size
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if tensors and len(content) < math.ceil(content.tell() / alignment) * alignment + end:
            raise ValueError("cut short")
    names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    return GgufHeader(metadata, tensors, total, names.get(metadata.get("general.file_type", -1)) or "GGUF")
