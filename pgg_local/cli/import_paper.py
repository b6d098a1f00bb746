"""Read a clone of the paper's repository into a run folder, and report on it."""

import argparse
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", type=Path, help="a clone of github.com/long-olivia/collective-defective")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the run folder to write")
    parser.add_argument("--skip-damaged", action="store_true", help="name damaged files and import the rest")


def main(args: argparse.Namespace) -> int:
    from pgg_local.report.build import build_report
    from pgg_local.store.tables import write_decisions
    from pgg_local.workflows.paper import import_paper

    out = args.out.expanduser()
    record = import_paper(args.src.expanduser(), out, args.skip_damaged)
    if record["absent"]:
        log.warning("Not in %s, so not imported: %s.", args.src, ", ".join(record["absent"]))
    write_decisions(out)
    build_report([out], out)
    print("Imported {games:,} games: {decisions:,} decisions, {failed:,} of them visibly failed.".format(**record))
    print(out / "report.html")
    return 0
