"""Time, peak memory and page size of `report`, on an import of the paper and on multiples of it.

Needs Linux or macOS.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from pgg_local.store import manifest
from pgg_local.store.folder import ImportedFolder, open_folder
from pgg_local.store.tables import DECISIONS


def multiply(source: Path, folder: Path, times: int) -> int:
    """Write each game `times` over under new numbers, and return the number of decisions."""
    imported = manifest.read_import(source)
    if imported is None:
        sys.exit(f"{source} is not an import. Give a folder that import-paper wrote.")
    ImportedFolder(folder, imported).write({}, {})
    table, column = open_folder(source).decisions(), DECISIONS.get_field_index("game")
    with pq.ParquetWriter(folder / "imported.parquet", DECISIONS, compression="zstd") as writer:
        # Each study and lineup stays together, as in a real import.
        for keys in table.group_by(["study", "lineup"], use_threads=False).aggregate([]).to_pylist():
            part = table.filter((pc.field("study") == keys["study"]) & (pc.field("lineup") == keys["lineup"]))
            for copy in range(times):
                writer.write_table(part.set_column(column, "game", pc.add(pc.multiply(part["game"], times), copy)))
    return len(table) * times


def measure(folder: Path) -> tuple[float, int]:
    """Seconds and peak resident bytes of the whole command, start-up included."""
    command = [sys.executable, "-m", "pgg_local", "report", str(folder)]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"report failed with status {process.returncode}:\n{output.read().decode(errors='replace')}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", metavar="DIR", type=Path, help="a folder that import-paper wrote")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="the multiples to measure")
    args = parser.parse_args()
    print("| Size | Decisions | Time | Peak memory | Page |\n| --- | --- | --- | --- | --- |")
    for times in args.times:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "paper")
            rows = multiply(args.dir, folder, times)
            seconds, peak = measure(folder)
            size = (folder / "report.html").stat().st_size
        print(f"| {times}x | {rows:,} | {seconds:.0f} s | {peak / 1e9:.2f} GB | {size / 1e6:.1f} MB |", flush=True)


if __name__ == "__main__":
    main()
