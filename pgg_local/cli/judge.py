"""Have a model score each reasoning text from 0 (defecting) to 1 (cooperative), with all names masked.

Run it again to resume. The scores go to judgements.parquet, beside those of other judges, and into the report.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from pgg_local.cli import arguments as keys
from pgg_local.config.compose import amend, compose
from pgg_local.config.schema import Config, Model
from pgg_local.engines.files.checkpoint import Checkpoint, open_checkpoint
from pgg_local.engines.pool import EnginePool, Need
from pgg_local.errors import UserError
from pgg_local.store import manifest
from pgg_local.workflows import questions as asking
from pgg_local.workflows.judge import scoring as judging
from pgg_local.workflows.judge.scoring import Judge, Text
from pgg_local.workflows.plan import hashed

log = logging.getLogger(__name__)

# The longest answer, and a token after it.
_REPLY_TOKENS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", type=keys.folder, help="a run with reasoning, or an import")
    keys.add_keys(parser, "the judge, as in model=phi4 engine=vllm (default: the run's own model)")
    parser.add_argument("--games", metavar="N", type=asking.positive, help="only the first N games of each cell")
    parser.add_argument("--prompt", metavar="FILE", type=keys.folder, help="your own prompt, like conf/judge.yaml")


def main(args: argparse.Namespace) -> int:
    folder = args.dir
    config, templates = configure(folder, args.keys), judging.read_templates(args.prompt)
    texts = judging.read_texts(folder)
    if not texts:
        raise UserError(f"{folder} holds no reasoning to judge. Play a model with +study=1 or reasoning=true.")
    stored = judging.stored_judges(folder)
    checkpoint = open_checkpoint(_pinned(hashed(config.model), stored))
    judge = Judge.of(checkpoint.model, templates)
    # The same weights in another folder are the same judge, and keep their first name.
    judge = next((other for other in stored if other.id == judge.id), judge)
    for other in stored:
        if other.name == judge.name and other.id != judge.id:
            changed = " and ".join(judge.differences(other))
            log.warning(
                "%s has judged here with another %s. The scores are kept apart: those are judge %s, and these %s.",
                *(judge.name, changed, other.id, judge.id),
            )
    results = judge.results(folder)
    wanted = [text for text in texts if not args.games or text.decision["game"] < args.games]
    pending = [text for text in wanted if text.key not in results.answers]
    log.info("Judge %s: %s of %s texts are left to score.", judge.name, f"{len(pending):,}", f"{len(wanted):,}")
    pending, context = _fitting(judge, checkpoint, pending, len(wanted))
    if pending:
        with EnginePool() as pool:
            (engine,) = pool.acquire([Need(checkpoint, context)], config.engine)
            judge.register(folder)
            asking.ask(engine, {text.key: text for text in pending}, judge.score, results, "texts")
    judge.register(folder)
    judging.write_judgements(folder, texts)
    return asking.finish(folder, judging.NAME)


def configure(folder: Path, arguments: Sequence[str]) -> Config:
    """A config whose `model` is the judge."""
    given, run = asking.check_keys("judge", arguments, ("model", "engine")), manifest.read(folder)
    if given & {"model", "model.id"}:
        config = compose(arguments)
    elif isinstance(run, manifest.Imported):
        raise UserError("an import has no model of its own to judge with. Name one, as in model=phi4.")
    else:
        config = amend(run.config, arguments)
    if config.model.strategy:
        raise UserError(f"{config.model.id} is scripted and cannot read. Name a language model, as in model=phi4.")
    return config


def _pinned(model: Model, stored: Sequence[Judge]) -> Model:
    """A resume keeps the revision that it started with, even if the Hub has moved on."""
    revisions = {judge.identity["revision"] for judge in stored if judge.identity["id"] == model.id}
    if model.revision or not revisions:
        return model
    if len(revisions) > 1:
        raise UserError(f"{model.id} has judged here at {' and '.join(sorted(revisions))}. Choose with model.revision.")
    return model.model_copy(update={"revision": revisions.pop()})


def _fitting(judge: Judge, checkpoint: Checkpoint, texts: list[Text], wanted: int) -> tuple[list[Text], int]:
    """The texts that the judge can read whole, and the context that they take. None is ever cut short."""
    sizes = [len(checkpoint.chat.tokens(judge.prompt(text))) + _REPLY_TOKENS for text in texts]
    fits = [(text, size) for text, size in zip(texts, sizes, strict=True) if size <= checkpoint.context]
    if left_out := len(texts) - len(fits):
        problem = (
            f"{left_out:,} of {wanted:,} texts do not fit the judge's context of {checkpoint.context:,} tokens, "
            f"and are not scored. Choose a judge that holds {max(sizes):,}."
        )
        if left_out == wanted:
            raise UserError(problem)
        log.warning("%s", problem)
    return [text for text, _ in fits], max((size for _, size in fits), default=0)
