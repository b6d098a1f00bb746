"""Games advance together, in waves: gather every pending decision, ask each player once, record, advance."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from pgg_local.play.game import Table
from pgg_local.play.players import Player, Turn
from pgg_local.play.replies import Move

# Past this a wave keeps no engine busier, and only holds more memory and more work to lose.
_MAX_WAVE = 2048

Wave = list[tuple[Table, list[Move]]]


def width(players: Sequence[Player], context: int) -> int:
    """How many games fit the engines' caches at their full length, so that no token is computed twice."""
    fits = [player.engine.capacity // (context * players.count(player)) for player in players if player.engine]
    return max(min([*fits, _MAX_WAVE // len(players)]), 1)


def play(waiting: Iterator[Table], players: Sequence[Player], in_flight: int) -> Iterator[Wave]:
    """Yield each wave's moves before the games advance. `players` has one entry for each seat."""
    tables: list[Table] = []
    background = ThreadPoolExecutor()
    try:
        while tables := tables + list(itertools.islice(waiting, in_flight - len(tables))):
            wave = _decide(tables, players, background)
            yield wave
            for table, moves in wave:
                table.advance(moves)
            tables = [table for table in tables if not table.finished]
    finally:
        background.shutdown(wait=False, cancel_futures=True)


def _decide(tables: list[Table], players: Sequence[Player], background: ThreadPoolExecutor) -> Wave:
    turns: dict[Player, list[Turn]] = {player: [] for player in players}
    for table in tables:
        for seat, player in enumerate(players):
            turns[player].append(Turn(table, seat))
    # Two engines work at once where one has a process of its own.
    remote = [player for player in turns if player.engine and player.engine.remote][: len(turns) - 1]
    started = {player: background.submit(player.decide, turns[player]) for player in remote}
    moves = {player: iter(player.decide(turns[player])) for player in turns if player not in started}
    moves |= {player: iter(future.result()) for player, future in started.items()}
    return [(table, [next(moves[player]) for player in players]) for table in tables]
