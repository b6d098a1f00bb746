"""One line of the journal: a finished round of one game, sealed with a hash of the bytes before it."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pgg_local.play.design import GameKey
from pgg_local.play.replies import Move

_SEAL = b',"hash":"'
_HASH_LENGTH = 16
_TAIL = len(_SEAL) + _HASH_LENGTH + len(b'"}')
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def _hash(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:_HASH_LENGTH]


def root(fingerprint: str) -> str:
    """What the first round of every game gives as its previous line."""
    return _hash(fingerprint.encode())


def seal(content: dict[str, Any]) -> tuple[bytes, str]:
    """The line, which is ASCII, and its hash."""
    body = _ENCODER.encode(content).encode("ascii")[:-1]
    sealed = _hash(body)
    return b'%s%s%s"}\n' % (body, _SEAL, sealed.encode()), sealed


def unseal(line: bytes) -> dict[str, Any] | None:
    """The content of a line, or None if it has changed since it was written."""
    line = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    if line[-_TAIL:] != b'%s%s"}' % (_SEAL, _hash(line[:-_TAIL]).encode()):
        return None
    return dict(json.loads(line))


def encode(key: GameKey, round: int, moves: Sequence[Move], previous: str) -> tuple[bytes, str]:
    fields = [
        {
            name: value
            for name, value in zip(Move._fields, move, strict=True)
            if value is not None and value is not False
        }
        for move in moves
    ]
    return seal(key._asdict() | {"round": round, "previous": previous, "moves": fields})


def key_of(content: dict[str, Any]) -> GameKey:
    return GameKey(content["condition"], content["pairing"], content["wording"], content["game"])


def moves_of(content: dict[str, Any]) -> list[Move]:
    return [
        Move(**move | {"probabilities": tuple(move["probabilities"]) if "probabilities" in move else None})
        for move in content["moves"]
    ]
