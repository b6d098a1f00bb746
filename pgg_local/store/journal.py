"""Read the journal. A game is its longest chain of lines, so two writers that diverge never splice a history."""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local.errors import RunError
from pgg_local.play.design import GameKey
from pgg_local.play.replies import Move
from pgg_local.store import lines


class _Link(NamedTuple):
    round: int
    hash: int
    previous: int
    file: int
    offset: int


_WIDTH = len(_Link._fields)


def _links(flat: "array[int]") -> list[_Link]:
    return [_Link(*flat[at : at + _WIDTH]) for at in range(0, len(flat), _WIDTH)]


class Journal:
    """An index of the lines as they were when it was made. Moves are read from the files on demand."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        #: What each start recorded of its engines and software.
        self.headers: list[dict[str, Any]] = []
        #: A message for each line that has changed since it was written. Such a line is not part of any game.
        self.damage: list[str] = []
        #: Sound lines that are in no game's longest chain, or that repeat one that is.
        self.ignored = 0
        #: Those of them that follow a line which is damaged or gone.
        self.orphans = 0
        self._root = lines.root(fingerprint)
        self._files = sorted((folder / "journal").glob("[!.]*.jsonl"), key=lambda path: path.name)
        # Flat arrays, at 40 bytes a line, keep memory small for any size of run.
        self._chains: dict[GameKey, array[int]] = defaultdict(lambda: array("Q"))
        for number, path in enumerate(self._files):
            self._index(number, path, fingerprint)
        self._chains = {key: chain for key, found in self._chains.items() if (chain := self._longest(found))}

    def _index(self, number: int, path: Path, fingerprint: str) -> None:
        offset = 0
        with path.open("rb") as file:
            for row, line in enumerate(file, 1):
                content = lines.unseal(line)
                if content is None:
                    if line.strip() and (line.endswith(b"\n") or _is_json(line)):  # Otherwise torn, by a kill.
                        self.damage.append(f"journal/{path.name}, line {row}{_about(line)} is damaged or was edited")
                elif "moves" in content:
                    link = (content["round"], int(content["hash"], 16), int(content["previous"], 16), number, offset)
                    self._chains[lines.key_of(content)].extend(link)
                elif content["fingerprint"] == fingerprint:
                    self.headers.append(content)
                else:
                    self.damage.append(f"journal/{path.name} belongs to another experiment")
                    return
                if not line.endswith(b"\n"):
                    return  # Its writer may be at work, and the rest of it must not be read as a line.
                offset += len(line)

    def _longest(self, found: "array[int]") -> "array[int]":
        links = _links(found)
        start = _Link(0, int(self._root, 16), 0, 0, 0)
        reached, tip = {start.hash: start}, start
        # The sort is stable, so of two chains of one length, the one that ends in the earlier file wins.
        for link in sorted(links, key=lambda link: link.round):
            parent = reached.get(link.previous)
            if parent and parent.round + 1 == link.round and link.hash not in reached:
                reached[link.hash] = link
                tip = link if link.round > tip.round else tip
        chain = []
        while tip.round:
            chain.append(tip)
            tip = reached[tip.previous]
        self.ignored += len(links) - len(chain)
        self.orphans += sum(link.hash not in reached for link in links)
        return array("Q", [value for link in reversed(chain) for value in link])

    def __iter__(self) -> Iterator[GameKey]:
        """The games that have at least one round."""
        return iter(self._chains)

    def length(self, key: GameKey) -> int:
        return len(self._chains.get(key, ())) // _WIDTH

    def tip(self, key: GameKey) -> str:
        """The hash that the game's next line must name as its previous one."""
        return f"{_Link(*self._chains[key][-_WIDTH:]).hash:016x}" if key in self._chains else self._root

    def rounds(self, key: GameKey) -> list[list[Move]]:
        """The moves of each finished round, by seat."""
        links = _links(self._chains.get(key, array("Q")))
        rounds: dict[int, list[Move]] = {}
        for number in {link.file for link in links}:
            with self._files[number].open("rb") as file:
                for link in (link for link in links if link.file == number):
                    file.seek(link.offset)
                    content = lines.unseal(file.readline())
                    if content is None or int(content["hash"], 16) != link.hash:
                        raise RunError(f"{self._files[number]} changed while it was being read")
                    rounds[link.round] = lines.moves_of(content)
        return [rounds[link.round] for link in links]


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _about(line: bytes) -> str:
    """The game and round of a damaged line, where they can still be read."""
    pattern = rb'"condition": ?"(.+?)", ?"pairing": ?"(\w+)", ?"wording": ?"(.+?)", ?"game": ?(\d+), ?"round": ?(\d+)'
    if not (found := re.search(pattern, line[:500])):
        return ""
    condition, pairing, wording, game, round = (part.decode("ascii", "replace") for part in found.groups())
    return f" (round {round} of {GameKey(condition, pairing, wording, int(game))})"
