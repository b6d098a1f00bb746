"""Inject faults into real processes, and check that each run ends identical to one that met none.

    python -m scripts.faults                      200 kills and every other fault, against a stand-in server
    python -m scripts.faults --kills 8            the quick form
    python -m scripts.faults --real --kills 20    kills and a lack of memory, on SmolLM2-135M in float32

It exits with 1 at the first check that fails. Linux only.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from pgg_local import cli
from pgg_local.engines.messages import Message, digest
from pgg_local.store import manifest
from pgg_local.store.folder import RunFolder
from pgg_local.store.journal import Journal
from pgg_local.workflows.replay import replay
from pgg_local.workflows.rerun import compare
from scripts.stand_in import Answer, Json, StandIn, write_model

# Each start is forked from a process that has done the imports, so that kills land in our code.
_CONTEXT = multiprocessing.get_context("forkserver")
_TURN = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", re.DOTALL)


def check(holds: object, claim: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {claim}")


def _command(words: list[str], log: Path, file_limit: int | None) -> None:
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a kill would leave behind.
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.exit(cli.main(words))


class Start:
    """One process of the command line."""

    def __init__(self, folder: Path, words: Sequence[str], file_limit: int | None = None) -> None:
        self._folder, self._earlier = folder, set(folder.glob("journal/*"))
        self._log = folder.with_name(f"{folder.name}-{time.monotonic_ns()}.log")
        self.process = _CONTEXT.Process(target=_command, args=(list(words), self._log, file_limit))
        self.process.start()

    def until_playing(self) -> None:
        while self.process.is_alive() and set(self._folder.glob("journal/*")) == self._earlier:
            time.sleep(0.002)

    def end(self) -> tuple[int | None, str]:
        """The exit status and the last line of output."""
        self.process.join()
        text = self._log.read_text(encoding="utf-8") if self._log.exists() else ""
        check("Traceback" not in text, f"no traceback:\n{text}")
        return self.process.exitcode, text.strip().rpartition("\n")[2]


class Bench:
    """An experiment, and its uninterrupted run to compare with."""

    def __init__(self, scratch: Path, keys: list[str], server: StandIn | None, seed: int) -> None:
        self.keys, self.server, self.random = keys, server, random.Random(seed)
        self._folders = (scratch / f"run{number}" for number in itertools.count())
        self.largest_gap = 0.0
        self.reference, began = self.folder(), time.time()
        start = self.start(self.reference)
        start.until_playing()
        #: The seconds before play and of play, which scale the moments of the kills.
        self.startup = time.time() - began
        status, last = start.end()
        check(status == 0, f"an uninterrupted run ends well: {last}")
        self.playing = next(self.reference.glob("journal/*")).stat().st_mtime - began - self.startup
        self.rounds = sum(lengths(self.reference).values())

    def folder(self) -> Path:
        return next(self._folders)

    def start(self, folder: Path, *keys: str, file_limit: int | None = None) -> Start:
        """By `resume` where it can be, which leaves out the report and the seconds that it takes."""
        first = [*self.keys, f"out={folder}"]
        return Start(
            folder, [*(["resume", str(folder), "--no-report"] if manifest.exists(folder) else first), *keys], file_limit
        )

    def registered(self) -> Path:
        """A new folder with no games. The last of 1000 shards has none to play."""
        folder = self.folder()
        self.start(folder, "shard=999", "shards=1000").end()
        return folder

    def recovers(self, folder: Path) -> None:
        status, last = self.start(folder).end()
        check(status == 0, f"the run resumes: {last}")
        check(not replay(folder).mismatches, f"replay finds nothing wrong: {replay(folder).mismatches}")
        check(lengths(folder) == lengths(self.reference), "every round is played")
        found = compare(self.reference, folder)
        check(found.same_moves == found.distributions == found.moves, "every prompt and move is the same")
        # A real model's arithmetic varies in its last digits with the batch.
        check(found.largest_gap <= (0 if self.server else 1e-4), f"every probability is the same: {found.largest_gap}")
        self.largest_gap = max(self.largest_gap, found.largest_gap)

    def stops(self, start: Start, saying: str) -> str:
        status, last = start.end()
        check(status == 1 and saying in last, f"it stops with status 1 and says {saying!r}: {status}, {last}")
        return last


def journal(folder: Path) -> Journal:
    return RunFolder.open(folder).journal


def lengths(folder: Path) -> dict[object, int]:
    found = journal(folder) if manifest.exists(folder) else None
    return {key: found.length(key) for key in found} if found else {}


def _built_on_is_kept(server: StandIn, folder: Path) -> None:
    """The server is a witness: a round that a later prompt told of had finished, so the journal must hold it."""
    prompts, server.prompts = server.prompts, []
    found = journal(folder)
    kept = {decision.prompt for key in found for played in found.rounds(key) for decision in played["contribute"]}
    for text in server.tokenizer.decode_batch(prompts, skip_special_tokens=False):
        messages = [Message(*turn) for turn in _TURN.findall(text)]
        check(len(messages) == 2 or digest(messages[:-2]) in kept, "a round that a later prompt told of is kept")


def kills(bench: Bench, count: int) -> str:
    killed = in_play = runs = 0
    while killed < count:
        folder, before = bench.folder(), dict[object, int]()
        if bench.server:
            bench.server.prompts.clear()
        while killed < count and sum(before.values()) < bench.rounds:
            shards = bench.random.randint(1, 3)
            start = bench.start(folder, f"shard={bench.random.randrange(shards)}", f"shards={shards}")
            if early := bench.random.random() < 0.2:
                time.sleep(bench.random.uniform(0, bench.startup))
            else:
                start.until_playing()
                time.sleep(bench.random.uniform(0, bench.playing / (10 if bench.server else 4)))
            start.process.kill()
            status, last = start.end()
            check(status in (0, -signal.SIGKILL), f"a start after a kill works: {last}")
            killed, in_play = killed + bool(status), in_play + bool(status and not early)
            after = lengths(folder)
            check(all(after.get(key, 0) >= length for key, length in before.items()), "no game gets shorter")
            if bench.server and manifest.exists(folder):
                _built_on_is_kept(bench.server, folder)
            before = after
        bench.recovers(folder)
        check(not journal(folder).damage and not journal(folder).ignored, "no round is damaged or recorded twice")
        runs += 1
    return (
        f"{killed} kills, {in_play} of them after play began. Runs of {bench.rounds} rounds: {runs}. "
        f"The largest gap in a probability is {bench.largest_gap:.2g}."
    )


def full_disk(bench: Bench) -> str:
    folder, size = bench.registered(), next(bench.reference.glob("journal/*")).stat().st_size
    message = bench.stops(bench.start(folder, file_limit=size // 2), "Free some space")
    check(lengths(folder), "the rounds before the disk filled are kept")
    bench.recovers(folder)
    return message


def _edited(bench: Bench, edit: Callable[[bytes], bytes]) -> Path:
    folder = bench.registered()
    (folder / "journal").mkdir(exist_ok=True)
    (source,) = bench.reference.glob("journal/*")
    (folder / "journal" / source.name).write_bytes(edit(source.read_bytes()))
    return folder


def torn_line(bench: Bench) -> str:
    folder = _edited(bench, lambda data: data[: -bench.random.randint(2, 200)])
    check(sum(lengths(folder).values()) == bench.rounds - 1 and not journal(folder).damage, "only that round is lost")
    bench.recovers(folder)
    return "The one round is played again."


def damaged_line(bench: Bench) -> str:
    def flip(data: bytes) -> bytes:
        at = data.index(b'"contribution":', bench.random.randrange(len(data) // 2)) + len(b'"contribution":')
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    folder = _edited(bench, flip)
    check(mismatches := replay(folder).mismatches, "replay catches one edited contribution")
    bench.recovers(folder)
    return mismatches[0]


def two_writers(bench: Bench) -> str:
    folder = bench.registered()
    statuses = [start.end()[0] for start in [bench.start(folder), bench.start(folder)]]
    check(statuses == [0, 0] and journal(folder).ignored, "both play the same games to the end")
    bench.recovers(folder)
    return f"{journal(folder).ignored} repeated lines are ignored."


def _server_fault(bench: Bench, answer: Answer, failing: Callable[[int], bool], saying: str | None) -> str:
    server, folder, asked = bench.server, bench.registered(), itertools.count()
    assert server
    failed = []

    def fault(body: Json) -> Answer:
        if failing(next(asked)):
            failed.append(body)
            return answer
        return server.complete(body)

    server.fault = fault
    start = bench.start(folder, f"model.engine_args.retries={1 if saying else 6}")
    if saying:
        message = bench.stops(start, saying)
        check(lengths(folder), "the rounds before the fault are kept")
    else:
        check(start.end()[0] == 0 and failed, "retries are enough")
        message = f"{len(failed)} requests are sent again."
    server.fault = server.complete
    bench.recovers(folder)
    return message


def out_of_memory(bench: Bench) -> str:
    """The process may have 8 GB: enough for the weights, but not for the cache that it is asked to keep."""
    folder = bench.registered()
    start = bench.start(folder, "model.engine_args.cache_gb=50")
    assert start.process.pid
    resource.prlimit(start.process.pid, resource.RLIMIT_DATA, (2**33, 2**33))
    message = bench.stops(start, "memory")
    bench.recovers(folder)
    return message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the moments, shards and edits")
    parser.add_argument("--real", action="store_true", help="use SmolLM2-135M in float32")
    args = parser.parse_args()
    modules = ["pgg_local.cli", "pgg_local.cluster.servers", "pgg_local.workflows.resume", "pgg_local.reporting.build"]
    modules += ["transformers.models.auto.tokenization_auto", "transformers.models.llama.configuration_llama"]
    if args.real:
        modules += ["pgg_local.engines.transformers.engine", "transformers.models.llama.modeling_llama"]
    _CONTEXT.set_forkserver_preload([*modules, "scripts.stand_in"])
    faults: dict[str, Callable[[Bench], str]] = {"SIGKILL": lambda bench: kills(bench, args.kills)}
    with ExitStack() as stack:
        scratch, server = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if args.real:
            keys = ["model=smollm2", "model.dtype=float32", "engine=transformers", "games=1", "game.rounds=4"]
            keys += ["game.players=2", "pairings=[CS,SC]"]
            faults["out of memory"] = out_of_memory
        else:
            server = stack.enter_context(StandIn(write_model(scratch / "model")))
            keys = [f"model={scratch / 'model'}", "model.display_name=Stand-in", f"model.url={server.url}"]
            keys += ["games=2", "game.rounds=6", "model.engine_args.concurrency=12"]
            busy, broken = (429, "busy"), (500, {"error": {"message": "EngineCore is out of memory"}})
            faults |= {
                "full disk": full_disk,
                "torn line": torn_line,
                "damaged line": damaged_line,
                "two writers": two_writers,
                "429 now and then": lambda bench: _server_fault(bench, busy, lambda n: n % 100 in (50, 51), None),
                "500 now and then": lambda bench: _server_fault(bench, broken, lambda n: n % 100 == 50, None),
                "429 for good": lambda bench: _server_fault(bench, busy, lambda n: n > 80, "answered 429"),
                "500 for good": lambda bench: _server_fault(bench, broken, lambda n: n > 80, "out of memory"),
                "server dies": lambda bench: _server_fault(bench, None, lambda n: n > 80, "cannot be reached"),
            }
        Start(scratch / "warm", ["--version"]).end()  # Waits for the imports, which are no part of a start.
        bench = Bench(scratch, keys, server, args.seed)
        for name, fault in faults.items():
            print(f"{name}: {fault(bench).replace(str(scratch), '')}", flush=True)
    print("Every run ended with the prompts and moves of the uninterrupted one.")


if __name__ == "__main__":
    main()
