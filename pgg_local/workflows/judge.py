"""A model scores each reasoning text from defecting to cooperative.

Each judge keeps its scores in a folder of its own under `judgements/`, from which `judgements.parquet` is derived.
"""

import json
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pgg_local.columns import DECISION_KEY, split_labels, text_hash, written
from pgg_local.config.complete import amend
from pgg_local.config.compose import compose
from pgg_local.config.files import bundled, read_yaml
from pgg_local.config.game import FileGameSettings
from pgg_local.config.identity import model_identity
from pgg_local.config.schema import Config, Model
from pgg_local.engines.files import hub
from pgg_local.engines.files.checkpoint import Checkpoint, check_tokens, correction, open_checkpoint
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.running import EngineSpec, RunningEngines
from pgg_local.errors import UserError
from pgg_local.play import draws, replies
from pgg_local.play.rendering import render
from pgg_local.play.writing import think
from pgg_local.store import files, tables
from pgg_local.store.derived import refuse_lost_decisions
from pgg_local.store.folder import Folder, RunFolder, open_folder
from pgg_local.store.log import Answer, Results, key_of
from pgg_local.workflows import questions
from pgg_local.workflows.describe import caveats_of
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.mask import Mask
from pgg_local.workflows.plan import with_thought
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)

NAME = "judgements.parquet"
SCALE = range(11)
_SCORES = tables.schema(judge="text", score="float", legal_mass="float", judge_id="text", masked="text")
_SCHEMA = pa.schema([*map(tables.DECISIONS.field, DECISION_KEY), *_SCORES, ("reasoning_hash", pa.string())])


class Text(NamedTuple):
    """One decision's reasoning. Its `key` changes with the text, so no score goes stale."""

    key: str
    #: Its columns in judgements.parquet, and the variables of the judge's prompt.
    row: dict[str, Any]
    variables: dict[str, Any]


class Judge(NamedTuple):
    """A model at one revision, with one prompt."""

    name: str
    #: All that can change a score: the model's identity, and the prompt's `system` and `question`.
    identity: dict[str, Any]

    @property
    def id(self) -> str:
        return key_of(self.identity)[:8]

    def register(self, folder: Path) -> None:
        """Say whose scores a folder holds."""
        files.create(folder / "judge.json", json.dumps(self._asdict(), indent=2) + "\n")


def judge_run(folder: Path, keys: Sequence[str], games: int | None, prompt: Path | None) -> None:
    """Score what is left of the first `games` games of each cell, and write judgements.parquet."""
    run = open_folder(folder)
    config = configure(run, keys)
    templates = _templates(prompt, run)
    texts = _texts(run)
    refuse_code_from(folder, config, keys)
    refuse_lost_decisions(run)
    if not texts:
        raise UserError(f"{folder} holds no reasoning to judge. Play with +study=1, reasoning=true or thinking.")
    stored = _stored_judges(folder)
    checkpoint = open_checkpoint(_pinned(hub.with_content_hash(config.seats[0]), stored))
    for caveat in checkpoint.caveats:
        log.warning("%s", caveat)
    half = checkpoint.context // 2  # The thought gets what a text of this length would leave.
    checkpoint, half_and_thought = with_thought(checkpoint, half)
    judge = _identify(checkpoint, templates, texts[0], stored)
    results = Results(folder / "judgements" / judge.id)
    wanted = [text for text in texts if not games or text.row["game"] < games]
    left = [text for text in wanted if text.key not in results.answers]
    log.info("Judge %s: %s of %s texts are left to score.", judge.name, f"{len(left):,}", f"{len(wanted):,}")

    reply = half_and_thought - half + questions.REPLY_TOKENS
    sizes = {text.key: len(checkpoint.chat.tokens(_prompt(templates, text.variables))) + reply for text in left}
    _tell_of_long_texts(sizes.values(), checkpoint.context, len(wanted))
    pending = {text.key: text for text in left if sizes[text.key] <= checkpoint.context}  # None is ever cut short.
    if pending:
        require_playable([checkpoint.model], config.engine)
        with RunningEngines() as engines:
            (model,) = engines.models([EngineSpec(checkpoint, max(sizes[key] for key in pending))], config.engine)
            judge.register(results.folder)  # Not before, so that a model that fails to load leaves no judge behind.
            first = _prompt(templates, next(iter(pending.values())).variables)
            caveats = [*checkpoint.caveats, *caveats_of(model, first, SCALE)]
            questions.ask(model, pending, partial(_score, checkpoint.model, templates), results, "texts", caveats)
    judge.register(results.folder)
    _write_judgements(folder, texts)


def _tell_of_long_texts(sizes: Collection[int], context: int, wanted: int) -> None:
    """Warn of the texts whose `sizes` pass the judge's context, or refuse if all that are `wanted` do."""
    too_long = sum(size > context for size in sizes)
    if not too_long:
        return
    problem = (
        f"{too_long:,} of {wanted:,} texts do not fit the judge's context of {context:,} tokens, and are not scored. "
        f"Choose a judge that holds {max(sizes):,}."
    )
    if too_long == wanted:
        raise UserError(problem)
    log.warning("%s", problem)


def configure(run: Folder, arguments: Sequence[str]) -> Config:
    """A config that has the judge in every seat."""
    if questions.check_keys("judge", arguments, ("model", "engine")) & {"model", "model.id"}:
        config = compose(arguments)
    elif isinstance(run, RunFolder):
        # Steering would give each run of a sweep another judge. Later seats would make `model.` keys ambiguous.
        bare = [seat.model_copy(update={"steering": None}) for seat in run.config.seats[:2]]
        config = amend(run.config.with_seats(bare), arguments)
    else:
        raise UserError("an import has no model of its own to judge with. Name one, as in model=phi4.")
    model = config.seats[0]
    if model.scripted:
        raise UserError(f"{model.id} is scripted and cannot read. Name a language model, as in model=phi4.")
    return config.with_seats([model, model])


def _texts(folder: Folder) -> list[Text]:
    """Every text but the blank and the failed, low game numbers first so that a part of them is balanced."""
    columns = [*DECISION_KEY, "players", "endowment", "model", "label", "reasoning", "thinking", "failed"]
    has_text = pc.field("reasoning").is_valid() | pc.field("thinking").is_valid()
    rows = []
    for batch in folder.decision_batches():
        for row in batch.select(columns).filter(has_text).to_pylist():
            row["reasoning"] = written(row["thinking"], row["reasoning"])
            if row["reasoning"].strip() and not row["failed"]:
                rows.append(row)
    models = {row["model"] for row in rows}
    about = ""
    texts = []
    if isinstance(folder, RunFolder):
        models |= {model.display_name for model in folder.config.seats if not model.scripted}
        about = folder.config.game.rules.definition.about
    mask = Mask(models, {label for row in rows for label in split_labels(row["label"] or "", row["players"])})
    masked = {text: mask(text) for text in {row["reasoning"] for row in rows}}
    for row in sorted(rows, key=lambda row: row["game"]):
        decision, text = {name: row[name] for name in DECISION_KEY}, masked[row["reasoning"]]
        stored = decision | {"masked": text, "reasoning_hash": text_hash(row["reasoning"])}
        variables = {"text": text, "endowment": row["endowment"], "about": about}
        texts.append(Text(key_of(decision, text), stored, variables))
    return texts


def _templates(path: Path | None, folder: Folder) -> dict[str, str]:
    """The user's prompt, or else the one that suits the folder's game."""
    is_game_file = isinstance(folder, RunFolder) and isinstance(folder.config.game, FileGameSettings)
    templates = read_yaml(path or bundled("conf") / ("judge_any_game.yaml" if is_game_file else "judge.yaml"))
    if templates.keys() != {"system", "question"} or not all(isinstance(text, str) for text in templates.values()):
        raise UserError(f"{path} must hold the two texts `system` and `question`. Start from conf/judge.yaml.")
    if len({_prompt(templates, {"text": text, "endowment": 10, "about": ""}) for text in ("one", "another")}) == 1:
        raise UserError(f"{path} never shows the judge the reasoning. Put {{{{ text }}}} in its question.")
    return templates


def _prompt(templates: dict[str, str], variables: dict[str, Any]) -> Prompt:
    """What the judge reads, without its thought."""
    values = variables | {"text": replies.quoted(variables["text"])}
    system, question = (render(f"the judge's {part}", templates[part], values) for part in ("system", "question"))
    return Prompt((Message("system", system), Message("user", question)), replies.opening(None, "score"))


async def _score(settings: Model, templates: dict[str, str], model: LanguageModel, text: Text) -> Answer:
    """The mean of the judge's exact distribution over the scale, from 0 to 1, after any thought."""
    prompt = _prompt(templates, text.variables)
    thought = await think(model, settings, prompt, draws.derive("judge", text.key))
    probabilities, legal_mass = await model.score(prompt._replace(thought=thought.text or ""), SCALE, 1.0)
    mean = sum(value * chance for value, chance in enumerate(probabilities))
    return {"score": min(mean / SCALE[-1], 1.0), "legal_mass": legal_mass}


def _pinned(model: Model, stored: Sequence[Judge]) -> Model:
    """The model at the revision with which it began to judge here, even if the Hub has moved on."""
    revisions = {judge.identity["revision"] for judge in stored if judge.identity["id"] == model.id}
    if model.revision or not revisions:
        return model
    if len(revisions) > 1:
        raise UserError(f"{model.id} has judged here at {' and '.join(sorted(revisions))}. Choose with model.revision.")
    return model.model_copy(update={"revision": revisions.pop()})


def _identify(checkpoint: Checkpoint, templates: dict[str, str], text: Text, stored: Sequence[Judge]) -> Judge:
    """The judge that a model and a prompt make. The same weights in another folder keep their first name."""
    sample = _prompt(templates, text.variables)
    check_tokens(checkpoint, sample)
    identity = {key: value for key, value in model_identity(checkpoint.model).items() if key != "display_name"}
    identity |= templates
    if correction(checkpoint, [sample]):  # The first release sent this model other tokens.
        identity["tokenisation"] = 2
    judge = Judge(checkpoint.model.name, identity)
    judge = next((other for other in stored if other.id == judge.id), judge)
    for other in stored:
        if other.name == judge.name and other.id != judge.id:
            keys = [key for key in identity | other.identity if judge.identity.get(key) != other.identity.get(key)]
            changes = " and ".join(sorted({"prompt" if key in templates else key for key in keys}))
            apart = f"The scores are kept apart: those are judge {other.id}, and these {judge.id}"
            log.warning("%s has judged here with another %s. %s.", judge.name, changes, apart)
    return judge


def _read_judge(path: Path) -> Judge:
    """A judge.json, which must hold the judge that its folder is named after."""
    with suppress(ValueError, TypeError):
        judge = Judge(**json.loads(path.read_bytes()))
        if judge.id == path.parent.name:
            return judge
    raise UserError(f"{path} is damaged or was edited. Restore it, or delete its folder and {NAME}.")


def _stored_judges(folder: Path) -> list[Judge]:
    """The judges of a folder. Its table is about to be written anew, so it may hold the scores of no other."""
    judges = list(map(_read_judge, sorted((folder / "judgements").glob("*/judge.json"))))
    with suppress(OSError, KeyError, pa.ArrowException):
        in_table = set(tables.read_parquet(folder / NAME, ["judge_id"])["judge_id"].to_pylist())
        lost = min(in_table - {judge.id for judge in judges}, default=None)
        if lost:
            raise UserError(f"{NAME} holds scores that judgements/{lost} lacks. Restore that, or delete the table.")
    return judges


def _write_judgements(folder: Path, texts: Sequence[Text]) -> None:
    """The scores of every judge. Judges of one name are told apart by their ids."""
    judges = _stored_judges(folder)
    parts = []
    for judge in judges:
        has_namesake = sum(other.name == judge.name for other in judges) > 1
        names = {"judge": f"{judge.name} ({judge.id})" if has_namesake else judge.name, "judge_id": judge.id}
        answers = Results(folder / "judgements" / judge.id).answers
        rows = [text.row | answers[text.key] | names for text in texts if text.key in answers]
        parts.append(pa.Table.from_pylist(rows, _SCHEMA))
    tables.write_table(folder / NAME, _SCHEMA, parts)
