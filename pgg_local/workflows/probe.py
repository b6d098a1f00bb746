"""Ask the models of a stored run questions that its games did not ask, and write `probes.parquet`."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pgg_local import columns, terminal
from pgg_local.columns import ASK, COPIES, CURVE, FOLLOW, FORMAT, MEDIATION, NAME_MOVED, PAYOFFS, REWRITTEN, SWAP
from pgg_local.config.complete import amend
from pgg_local.config.identity import differences, model_identity, seat_names
from pgg_local.config.model import THINKING_KEYS
from pgg_local.config.schema import SEAT_KEYS, Config, Model
from pgg_local.engines.messages import Message
from pgg_local.engines.running import EngineSpec, RunningEngines
from pgg_local.engines.transformers.prefix_cache import common_length, packed
from pgg_local.errors import UserError, suggest
from pgg_local.play.prompts import Prompts
from pgg_local.store.derived import refuse_lost_decisions
from pgg_local.store.folder import RunFolder
from pgg_local.store.log import Results, key_of
from pgg_local.store.probes import part_of, write_probes
from pgg_local.workflows import plan, questions
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.histories import Histories, has_curve
from pgg_local.workflows.questionnaire import Questionnaire, comprehension
from pgg_local.workflows.questions import Probe
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)

# The probes that `--only` chooses among, and those whose prompts may be longer than any of the game's.
_KINDS = (SWAP, REWRITTEN, NAME_MOVED, CURVE, MEDIATION, FOLLOW, COPIES, FORMAT, PAYOFFS, columns.OWN_NAME)
_WITH_OWN_TEXT = (MEDIATION, FOLLOW, COPIES, ASK, PAYOFFS, columns.OWN_NAME)


class ProbeOptions(NamedTuple):
    """The flags of `probe`."""

    games: int
    levels: int
    sample: int
    only: str | None = None
    ask: Path | None = None

    def kinds(self) -> set[str]:
        """The probes to put: those of `only` and `ask`, or else all that are built in."""
        if self.only is None:
            return {ASK} if self.ask else set(_KINDS)
        named = self.only.replace(",", " ").split() or [""]
        for name in named:
            if name not in _KINDS:
                raise UserError(f"--only: there is no probe {name!r}. {suggest(name, _KINDS)}")
        return {*named, ASK} if self.ask else set(named)

    def questionnaires(self, prompts: Prompts) -> list[Questionnaire]:
        """The files of questions to put, once they and the other flags are checked."""
        if self.levels < 3:
            raise UserError("a response curve needs three points to have a shape. Raise --levels.")
        rules = prompts.rules
        has_pool = "contribute" in rules.stages and {"contribution", "pool"} <= set(rules.names)
        files = []
        if self.kinds() & {FOLLOW, COPIES} and has_pool and "endowment" in rules.constant_names:
            files.append(Questionnaire(prompts, self.levels))
        if self.ask:
            files.append(Questionnaire(prompts, self.levels, self.ask))
        return files


class Probing:
    """The probes that one command puts to a run. All are checked here, before any model loads."""

    def __init__(self, folder: Path, keys: Sequence[str], options: ProbeOptions) -> None:
        self._run = run = RunFolder.open(folder)
        self._config = configure(run.config, keys)
        refuse_code_from(folder, self._config, keys)
        refuse_lost_decisions(run)
        histories = Histories(run, options.games)
        if not histories.games:
            raise UserError(f"{folder} has no finished game to probe. Finish some with: resume {folder}")
        self.probes = self._chosen(histories, options)
        self._specs = engine_specs(run, self._config, self.probes)
        #: By role, a hash of the model. Roles that have the same one share their answers.
        self._models = [key_of(model_identity(model)) for model in self._config.seats]
        self._keyed = [(probe.key(self._models[probe.role]), probe) for probe in self.probes]
        self._results = Results(folder / "probes")

    def _chosen(self, histories: Histories, options: ProbeOptions) -> list[Probe]:
        """The probes of the kinds that `options` ask for. A kind that was named must have some."""
        kinds = options.kinds()
        prompts = self._run.prompts
        probes = list(histories.counterfactuals(kinds, options.levels, options.questionnaires(prompts)))
        if NAME_MOVED in kinds:
            probes += histories.moved_names()
        if FORMAT in kinds:
            probes += histories.formats(options.sample)
        probes += comprehension(prompts)
        idle = kinds - {probe.row["probe"] for probe in probes}
        if idle and (options.only or options.ask):
            raise UserError(f"the probe {min(idle)} has nothing to ask here. --dry-run lists those that have.")
        if CURVE in kinds and not has_curve(self._config):
            log.info("The response curve and the questions on payoffs are only for the paper's game, and are left out.")
        return [probe for probe in probes if probe.row["probe"] in kinds]

    def _pending(self) -> dict[str, Probe]:
        """The distinct questions that a model has yet to answer, by their keys."""
        return {key: probe for key, probe in self._keyed if not probe.scripted and key not in self._results.answers}

    def costs(self, count_tokens: bool = False) -> str:
        """A table of what each probe would cost on its own."""
        parts: dict[str, dict[str, Probe]] = {}
        for key, probe in self._keyed:
            parts.setdefault(part_of(probe.row), {})[key] = probe
        pending = self._pending()
        lines = [["probe", "questions", "left to ask", "that write text", "tokens to read" if count_tokens else ""]]
        for name, probes in parts.items():
            left = [probe for key, probe in probes.items() if key in pending]
            writing = sum(probe.writes for probe in left)
            tokens = f"{self._tokens(left):,}" if count_tokens else ""
            lines.append([name, f"{len(probes):,}", f"{len(left):,}", f"{writing:,}", tokens])
        return terminal.columns(lines)

    def _tokens(self, probes: Sequence[Probe]) -> int:
        """The tokens that the models must read. Those with which a model's prompts start alike count once."""
        by_model: dict[str, list[bytes]] = {}
        for probe in probes:
            chat = self._specs[probe.role].checkpoint.chat
            by_model.setdefault(self._models[probe.role], []).append(packed(chat.tokens(probe.prompt)))
        count = 0
        for prompts in by_model.values():
            for before, prompt in itertools.pairwise([b"", *sorted(prompts)]):
                count += len(prompt) // 4 - common_length(before, prompt)  # A token has 4 bytes.
        return count

    def examples(self) -> list[tuple[Message, ...]]:
        """For each of the user's questions, the turn in which it is first put."""
        turns: dict[str, tuple[Message, ...]] = {}
        for probe in self.probes:
            if probe.row["probe"] == ASK:
                turns.setdefault(probe.row["item"], probe.messages[-1:])
        return list(turns.values())

    def run(self) -> None:
        """Ask what is left to ask, and write probes.parquet."""
        if self._specs:
            log.info("%s\n%s distinct questions are left to ask.", self.costs(), f"{len(self._pending()):,}")
        with RunningEngines(list(self._specs.values())) as engines:
            for role in self._specs:  # One model at a time, since no question needs two.
                self._ask(engines, role)
        names = seat_names(self._run.config)
        shared = {"run": self._run.name, "study": self._config.study, "lineup": columns.lineup(names)}
        rows = []
        for key, probe in self._keyed:
            answer = {"probabilities": probe.scripted} if probe.scripted else self._results.answers[key]
            rows.append(shared | {"model": names[probe.role]} | probe.answered(answer))
        write_probes(self._run, rows)

    def _ask(self, engines: RunningEngines, role: int) -> None:
        """Have the model of one role answer its pending questions. It is loaded only if it has any."""
        config, spec = self._config, self._specs[role]
        roles = [other for other, model in enumerate(self._models) if model == self._models[role]]
        pending = {key: probe for key, probe in self._pending().items() if probe.role in roles}
        if not pending:
            return
        require_playable([spec.checkpoint.model], config.engine)
        (model,) = engines.models([spec], config.engine, config.sampler)
        caveats = [*spec.checkpoint.caveats, *model.engine.caveats]
        questions.ask(model, pending, partial(questions.answer_probe, config), self._results, "questions", caveats)


def configure(stored: Config, arguments: Sequence[str], command: str = "probe") -> Config:
    """The stored config, with other ways to run the same models. Only the dtype may change their arithmetic."""
    questions.check_keys(command, arguments, (*SEAT_KEYS, "seats", "engine"))
    amended = amend(stored, arguments)
    asked = amended.with_seats(list(map(_as_resolved, amended.seats, stored.seats)))
    changes = differences(stored, asked, ignoring=("dtype",))
    if changes:
        raise UserError(f"{command} asks the models that played, but {changes[0]}. Leave that key out.")
    return asked


def _as_resolved(model: Model, played: Model) -> Model:
    """A model that is named again, as after its folder has moved, keeps what was resolved when it played."""
    keys = ("chat_template", *plan.REVISION_KEYS, *THINKING_KEYS)
    resolved = {key: getattr(model, key) or getattr(played, key) for key in keys}
    resolved["thinking"] = played.thinking if model.thinking == "auto" else model.thinking
    return model.model_copy(update=resolved)


def engine_specs(run: RunFolder, asked: Config, probes: Sequence[Probe]) -> dict[int, EngineSpec]:
    """Each role's engine, with room for the game and for `probes`. Roles that have one model share it.

    The models are checked as a resume would, and only then given the dtype that was asked.
    """
    seats = zip(run.config.seats, asked.seats, strict=True)
    as_played = asked.with_seats([new.model_copy(update={"dtype": old.dtype}) for old, new in seats], out=str(run.path))
    resumed = plan.make_plan(as_played, cells=run.cells)
    plan.refuse_other_tokens(resumed)
    longer = [probe for probe in probes if probe.row["probe"] in _WITH_OWN_TEXT]
    specs: dict[int, EngineSpec] = {}
    for role, (checkpoint, context) in resumed.specs.items():
        model = asked.seats[role]
        first = asked.seats.index(model)
        if first not in specs:
            contexts = [probe.context(checkpoint, asked) for probe in longer if asked.seats[probe.role] == model]
            specs[first] = EngineSpec(replace(checkpoint, model=model), max([context, *contexts]))
        specs[role] = specs[first]
    return specs
