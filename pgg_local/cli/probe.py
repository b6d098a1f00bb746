"""Ask the stored games what no sampled log can answer: label swap, response curve, format and comprehension.

Run it again to resume, or after the run has grown. The answers go to probes.parquet and into the report.
"""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pgg_local.cli import arguments as keys
from pgg_local.config.compose import amend
from pgg_local.config.identity import differences
from pgg_local.config.schema import Config
from pgg_local.engines.pool import EnginePool, Need
from pgg_local.errors import UserError
from pgg_local.play.prompts import Scripts
from pgg_local.store import manifest
from pgg_local.store.journal import Journal
from pgg_local.store.manifest import Manifest
from pgg_local.store.results import Results
from pgg_local.workflows import questions as asking
from pgg_local.workflows.plan import prepare
from pgg_local.workflows.probe import table
from pgg_local.workflows.probe.comprehension import comprehension
from pgg_local.workflows.probe.histories import Histories
from pgg_local.workflows.probe.question import Question, answerer, keys_of

log = logging.getLogger(__name__)

# The longest answer, and a token after it.
_REPLY_TOKENS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", type=keys.folder, help="a played run")
    keys.add_keys(parser, "where and how the run's models run, as in engine=vllm or model.url=URL")
    for flag, default, meaning in (
        ("--games", 20, "use the first N games of each cell"),
        ("--levels", 11, "points on the response curve"),
        ("--sample", 100, "decisions of each model for the format probe"),
    ):
        parser.add_argument(
            flag, metavar="N", type=asking.positive, default=default, help=f"{meaning} (default: {default})"
        )


def main(args: argparse.Namespace) -> int:
    folder = args.dir
    if args.levels < 3:
        raise UserError("a response curve needs three points to have a shape. Raise --levels.")
    stored = manifest.read_played(folder)
    asked = configure(stored.config, args.keys)
    scripts = Scripts(stored.config)
    histories = Histories(scripts, Journal(folder, stored.fingerprint), args.games)
    if not histories.games:
        raise UserError(f"{folder} has no finished game to probe. Finish some with: resume {folder}")
    tests = list(comprehension(scripts))
    questions = [*histories.counterfactuals(args.levels), *histories.formats(args.sample), *tests]
    config, needs = _prepare(folder, stored, asked, tests)
    keyed = list(zip(keys_of(config, questions), questions, strict=True))
    results = Results(folder / "probes")
    wanted = {key: question for key, question in keyed if not question.scripted}
    pending = {key: question for key, question in wanted.items() if key not in results.answers}
    if wanted:
        log.info("%s of %s distinct questions are left to ask.", f"{len(pending):,}", f"{len(wanted):,}")
    _ask(config, needs, pending, results)
    answered = (
        (question, {"probabilities": question.scripted} if question.scripted else results.answers[key])
        for key, question in keyed
    )
    table.write_probes(folder, stored.config, answered, len(histories.finished))
    return asking.finish(folder, table.NAME)


def configure(stored: Config, arguments: Sequence[str]) -> Config:
    """The stored config, with other ways to run the same models. Only the dtype may change their arithmetic."""
    asking.check_keys("probe", arguments, ("model", "opponent", "engine"))
    asked = amend(stored, arguments)
    # A model that is named again, as after its folder has moved, is still the stored one.
    kept = {
        role: model.model_copy(
            update={
                key: getattr(stored.roles[role], key)
                for key in ("revision", "chat_template")
                if not getattr(model, key)
            }
        )
        for role, model in asked.roles.items()
    }
    asked = asked.model_copy(update=kept)
    if found := differences(stored, asked, ignoring=("dtype",)):
        raise UserError(f"probe asks the models that played, but {found[0]}. Leave that key out.")
    return asked


def _prepare(folder: Path, stored: Manifest, asked: Config, tests: list[Question]) -> tuple[Config, dict[str, Need]]:
    """Check the models against the run as a resume would, and only then give them the dtype that was asked for."""
    as_played = {
        role: model.model_copy(update={"dtype": stored.config.roles[role].dtype}) for role, model in asked.roles.items()
    }
    run = prepare(asked.model_copy(update={**as_played, "out": str(folder)}), cells=stored.cells)
    needs = {}
    for role, (checkpoint, context) in run.needs.items():
        sizes = [len(checkpoint.chat.tokens(test.prompt)) + _REPLY_TOKENS for test in tests if test.role == role]
        checkpoint = replace(checkpoint, model=asked.roles[role])
        needs[role] = Need(checkpoint, min(max([context, *sizes]), checkpoint.context))
    return asked, needs


def _ask(config: Config, needs: dict[str, Need], pending: dict[str, Question], results: Results) -> None:
    """One model at a time, since no question needs both."""
    with EnginePool(list(needs.values())) as pool:
        for role, need in needs.items():
            roles = config.roles.keys() if config.model == config.opponent else {role}
            own = {key: each for key, each in pending.items() if each.role in roles and key not in results.answers}
            if own:
                (engine,) = pool.acquire([need], config.engine)
                asking.ask(engine, own, answerer(config), results, "questions")
