"""The prompts that `trace` reads, and its forward passes on them: plain, patched and steered."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors.numpy

from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.trace import ADD, BARE, PATCH, REMOVE, STRENGTHS, real_names
from pgg_local.config.identity import seat_names
from pgg_local.config.schema import Config
from pgg_local.engines import hardware
from pgg_local.engines.answers import Answers, Floats, Tokens
from pgg_local.engines.running import EngineSpec
from pgg_local.errors import UserError
from pgg_local.play.design import GameKey
from pgg_local.store import files
from pgg_local.store.folder import RunFolder
from pgg_local.store.log import key_of
from pgg_local.terminal import progress
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.histories import Histories
from pgg_local.workflows.questions import Probe

if TYPE_CHECKING:
    from pgg_local.engines.transformers.tracer import Tracer, Vectors

log = logging.getLogger(__name__)

Row = dict[str, Any]
#: Vectors for each condition or name.
ByName = dict[str, "Vectors"]
# Prompts of one wording start alike, so this many are computed together.
_GROUP_SIZE = 4
# The last block's patch may miss the name's own reading by this share of the range, from rounding.
_TOLERANCE = 1e-3


def traced_seat(config: Config) -> int:
    """The first seat with a language model, which is the model that is traced."""
    for seat, model in enumerate(config.seats):
        if not model.scripted:
            return seat
    raise UserError("trace looks inside a language model, and this run has only scripted players.")


class TracedPrompt(NamedTuple):
    """One stored decision, as it would be asked under each condition."""

    columns: Row
    probes: dict[str, Probe]


PromptGroup = Sequence[TracedPrompt]


class TracedPrompts:
    """The distinct prompts of round 1 in the games with no name. They are made anew each time, and never all held."""

    def __init__(self, run: RunFolder, games: int, conditions: Sequence[str]) -> None:
        self._histories = Histories(run, games)
        self._conditions = conditions
        self._models = seat_names(run.config)
        self.model = self._models[traced_seat(run.config)]
        self._games = [key for key in self._histories.games if key.condition == BASELINE]
        self._games.sort(key=lambda key: (run.config.wordings.index(key.wording), key.game))
        if any(key.condition == BASELINE and key.game < games for key in run.unfinished()):
            raise UserError(f"trace reads the first games with no name, which are not finished. Run: resume {run.path}")
        rows = (asked.row for key in self._games for asked in self._first_round(key, BASELINE))
        widths = {row["measure"]: row["width"] for row in rows}
        if not widths:
            raise UserError(f"{self.model} makes no decision in round 1 that an outcome rests on, so none is traced.")
        #: What an answer is measured in: the game's first outcome that one decides, if there is any.
        self.measure = next(name for name in (*run.config.game.rules.outcomes, *widths) if name in widths)
        self.width = widths[self.measure]
        #: Every second wording. Neighbours in a study's list tend to be alike, so both halves get each kind.
        self.held_out = list(dict.fromkeys(key.wording for key in self._games))[1::2]
        if not self.held_out:
            raise UserError("trace needs games with no name in at least two wordings. Play them first.")

    def _first_round(self, key: GameKey, condition: str) -> list[Probe]:
        swaps = self._histories.swaps(key, condition, rounds=1)
        return [asked for asked in swaps if asked.method == "score" and self._models[asked.role] == self.model]

    def _half(self, held_out: bool) -> Iterator[TracedPrompt]:
        seen: set[str] = set()
        for key in self._games:
            for probes in zip(*(self._first_round(key, name) for name in self._conditions), strict=True):
                row, mark = probes[0].row, key_of(key.wording, [asked.key("") for asked in probes])
                if row["measure"] == self.measure and mark not in seen:
                    columns = {name: row[name] for name in ("wording", "pairing", "game", "seat")}
                    columns |= {"prompt": len(seen), "held_out": key.wording in self.held_out}
                    seen.add(mark)
                    if columns["held_out"] == held_out:
                        yield TracedPrompt(columns, dict(zip(self._conditions, probes, strict=True)))

    def groups(self, held_out: bool) -> Iterator[PromptGroup]:
        """The prompts of one half of the wordings, a few of one wording at a time, with a progress bar."""
        with progress(sum(1 for _ in self._half(held_out)), 0, "prompts") as bar:
            for _, alike in groupby(self._half(held_out), lambda prompt: prompt.columns["wording"]):
                while group := list(islice(alike, _GROUP_SIZE)):
                    yield group
                    bar.update(len(group))


class Intervention(NamedTuple):
    """What was done for a reading: an operation at one block, with the output or direction of the name `source`."""

    operation: str
    source: str | None = None
    layer: int | None = None
    strength: float | None = None


class Passes:
    """The forward passes, each for a group of prompts. The model is loaded when the first is needed."""

    def __init__(self, spec: EngineSpec, width: float) -> None:
        self._spec = spec
        self._model = spec.checkpoint.model
        self._width = width

    @cached_property
    def _tracer(self) -> "Tracer":
        require_playable([self._model], hardware.TRANSFORMERS)
        (placement,) = hardware.place([self._model], hardware.TRANSFORMERS)
        log.info("Loading %s with %s.", self._model.id, placement)

        from pgg_local.engines.transformers.tracer import Tracer

        tracer = Tracer(self._spec, placement, _GROUP_SIZE)
        for caveat in tracer.caveats:
            log.warning("%s", caveat)
        return tracer

    def _question(self, prompt: TracedPrompt, condition: str) -> tuple[Tokens, Answers]:
        chat = self._spec.checkpoint.chat
        asked = prompt.probes[condition]
        answers = chat.answers(asked.prompt.opening, asked.values, asked.closing)
        return chat.tokens(asked.prompt, answers), answers

    def _rows(
        self, prompt: TracedPrompt, condition: str, logprobs: Floats, changes: Iterable[Intervention]
    ) -> list[Row]:
        """A reading for each row of `logprobs`."""
        asked = prompt.probes[condition]
        chances, masses = self._question(prompt, condition)[1].distribution(logprobs, asked.temperature)
        shared = prompt.columns | {"condition": condition, "dtype": self._tracer.details["dtype"]}
        readings = zip(changes, chances @ np.array(asked.by_answer), masses, strict=True)
        return [shared | change._asdict() | {"mean": mean, "legal_mass": mass} for change, mean, mass in readings]

    def read(self, group: PromptGroup, file: Path | None, layer: int = 0, tested: ByName | None = None) -> list[Row]:
        """Read prompts under each condition, and patch names into them. Remove any `tested` directions at `layer`.

        `file` gets the activations: [row, block, width], with a row for each condition of each prompt in turn.
        """
        self._tracer.forget()  # No result then depends on what was computed before.
        rows: list[Row] = []
        by_prompt: list[tuple[TracedPrompt, ByName]] = [(prompt, {}) for prompt in group]
        for condition in group[0].probes:
            for prompt, outputs in by_prompt:
                logprobs, outputs[condition] = self._tracer.activations(*self._question(prompt, condition))
                rows += self._rows(prompt, condition, logprobs, [Intervention(BARE)])
        means = {(row["prompt"], row["condition"]): row["mean"] for row in rows}
        at_choice = []
        for prompt, outputs in by_prompt:
            names = [NAME] if tested else [NAME, *real_names(outputs)]
            blocks = range(len(outputs[NAME]))
            patches = {Intervention(PATCH, name, block): outputs[name][block] for block, name in product(blocks, names)}
            patched = self._patched(prompt, BASELINE, patches)
            for row in patched[-len(names) :]:
                self._check_last_block(row["mean"], means[row["prompt"], row["source"]])
            rows += patched
            if tested:
                rows += self._patched(prompt, NAME, dict(_removals(outputs, layer, tested)))
            _, answers = self._question(prompt, BASELINE)
            at_choice += [by_block[:, answers.first_choice] for by_block in outputs.values()]
        if file:
            save_tensors(file, {"activations": np.stack(at_choice)})
        return rows

    def _check_last_block(self, patched: float, named: float) -> None:
        """With the last block's output under a name, the model must answer as it does under that name."""
        if abs(patched - named) > _TOLERANCE * self._width:
            raise UserError(
                f"{self._model.id} cannot be traced: the output of its last block does not settle its answer. "
                f"Patched in, it gives {patched:.3f}, and its own prompt gives {named:.3f}."
            )

    def _patched(self, prompt: TracedPrompt, condition: str, outputs: dict[Intervention, "Vectors"]) -> list[Row]:
        patches = [(change.layer or 0, output) for change, output in outputs.items()]
        return self._rows(prompt, condition, self._tracer.patched(*self._question(prompt, condition), patches), outputs)

    def add(self, group: PromptGroup, layer: int, tested: ByName) -> list[Row]:
        """Add each direction at each strength under no name, as `model.steering` would."""
        added = {
            Intervention(ADD, name, layer, times): times * tested[name] for name, times in product(tested, STRENGTHS)
        }
        questions = [self._question(prompt, BASELINE) for prompt in group]
        readings = zip(group, self._tracer.steered(questions, layer, np.stack([*added.values()])), strict=True)
        return [row for prompt, logprobs in readings for row in self._rows(prompt, BASELINE, logprobs, added)]


def _removals(outputs: ByName, layer: int, directions: ByName) -> Iterator[tuple[Intervention, "Vectors"]]:
    """The output under the own name, with the coordinate along each direction set to its mean under the other names."""
    own_name = outputs[NAME][layer]
    beyond_others = own_name - np.mean([outputs[name][layer] for name in real_names(outputs)], axis=0)
    for name, vector in directions.items():
        unit = vector / (np.linalg.norm(vector) or 1)
        yield Intervention(REMOVE, name, layer), own_name - np.outer(beyond_others @ unit, unit)


def save_tensors(path: Path, tensors: ByName) -> None:
    with files.replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(tensors))
