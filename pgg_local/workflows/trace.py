"""Find where in a model its own name acts, and test whether one direction carries that. No game is played.

The work is done a few prompts at a time. Each part is kept in files that are named by all that it depends on, so a
stopped command goes on, and no activations pile up in memory.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, groupby, islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.numpy

from pgg_local.analysis import trace as analysis
from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.trace import ADD, BARE, DIRECTION, PATCH, REMOVE, STRENGTHS, real_names
from pgg_local.config import overrides
from pgg_local.config.compose import compose_jobs
from pgg_local.config.identity import differences, model_identity, seat_names, treatment
from pgg_local.config.schema import Config
from pgg_local.engines import hardware
from pgg_local.engines.answers import Answers, Floats, Tokens
from pgg_local.engines.running import EngineSpec
from pgg_local.errors import UserError
from pgg_local.play.design import GameKey
from pgg_local.reporting.exports import csv
from pgg_local.store import files, tables
from pgg_local.store.derived import refuse_lost_decisions
from pgg_local.store.folder import RunFolder
from pgg_local.store.log import key_of, short_hash
from pgg_local.terminal import progress
from pgg_local.workflows import probe
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.histories import Histories
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.questions import Probe
from pgg_local.workflows.trust import refuse_code_from

if TYPE_CHECKING:
    from pgg_local.engines.transformers.tracer import Tracer, Vectors

log = logging.getLogger(__name__)

Row = dict[str, Any]
#: Vectors for each condition or name.
ByName = dict[str, "Vectors"]
_READINGS = pa.unify_schemas(
    [
        tables.schema(prompt="int", wording="text", pairing="text", game="int", seat="int", held_out="bool"),
        tables.schema(operation="text", condition="text", source="text", layer="int", strength="float"),
        tables.schema(mean="float", legal_mass="float", length="float", dtype="text"),
    ]
)
# Prompts of one wording start alike, so this many are computed together.
_GROUP_SIZE = 4
# The last block's patch may miss the name's own reading by this share of the range, from rounding.
_TOLERANCE = 1e-3
# The keys in which the sweep of whole games may differ from the traced run.
_NOT_SWEPT = ("study", "game.stop_after")


def traced_seat(config: Config) -> int:
    """The first seat with a language model, which is the model that is traced."""
    for seat, model in enumerate(config.seats):
        if not model.scripted:
            return seat
    raise UserError("trace looks inside a language model, and this run has only scripted players.")


def configure(stored: Config, keys: Sequence[str]) -> Config:
    """The stored config, with the traced model loaded here on Transformers. A run that cannot be traced is refused."""
    config = probe.configure(stored, keys, "trace")
    model, typed = config.seats[traced_seat(config)], overrides.parse(keys)
    if not {BASELINE, NAME} <= set(config.conditions) or not real_names(config.conditions):
        raise UserError("trace needs no_name, name and other real names. Play +study=screen, and trace that.")
    if len(config.wordings) < 2:
        raise UserError("trace derives a direction on some wordings and tests it on others. Play at least two.")
    asks_for_server = any(key.endswith(".url") and url for key, url in typed.items())
    if typed.get("engine", hardware.AUTO) not in (hardware.AUTO, hardware.TRANSFORMERS) or asks_for_server:
        raise UserError("trace needs the model's blocks, so it runs only on engine=transformers, and with no url.")
    if model.gguf:
        raise UserError("trace cannot reach the blocks of a GGUF model. Trace a run of its Transformers weights.")
    if model.steers:
        raise UserError("this run's model is already steered. Trace a run of the bare model.")
    needs = hardware.vllm_only_settings(model)
    if needs:
        fix = "If it fits one GPU, add model.gpus=1" if model.gpu_count > 1 else "Trace a run without that setting"
        raise UserError(f"trace runs on Transformers and on one device, and {model.id} uses {needs[0]}. {fix}.")
    seats = [seat.model_copy(update={"url": None}) if seat == model else seat for seat in config.seats]
    return config.with_seats(seats, engine=hardware.TRANSFORMERS)


class _Prompt(NamedTuple):
    """One stored decision, as it would be asked under each condition."""

    columns: Row
    probes: dict[str, Probe]


_Group = Sequence[_Prompt]


class _Prompts:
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

    def _half(self, held_out: bool) -> Iterator[_Prompt]:
        seen: set[str] = set()
        for key in self._games:
            for probes in zip(*(self._first_round(key, name) for name in self._conditions), strict=True):
                row, mark = probes[0].row, key_of(key.wording, [asked.key("") for asked in probes])
                if row["measure"] == self.measure and mark not in seen:
                    columns = {name: row[name] for name in ("wording", "pairing", "game", "seat")}
                    columns |= {"prompt": len(seen), "held_out": key.wording in self.held_out}
                    seen.add(mark)
                    if columns["held_out"] == held_out:
                        yield _Prompt(columns, dict(zip(self._conditions, probes, strict=True)))

    def groups(self, held_out: bool) -> Iterator[_Group]:
        """The prompts of one half of the wordings, a few of one wording at a time, with a progress bar."""
        with progress(sum(1 for _ in self._half(held_out)), 0, "prompts") as bar:
            for _, alike in groupby(self._half(held_out), lambda prompt: prompt.columns["wording"]):
                while group := list(islice(alike, _GROUP_SIZE)):
                    yield group
                    bar.update(len(group))


class _Change(NamedTuple):
    """What was done for a reading: an operation at one block, with the output or direction of the name `source`."""

    operation: str
    source: str | None = None
    layer: int | None = None
    strength: float | None = None


class _Passes:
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

    def _question(self, prompt: _Prompt, condition: str) -> tuple[Tokens, Answers]:
        chat = self._spec.checkpoint.chat
        asked = prompt.probes[condition]
        answers = chat.answers(asked.prompt.opening, asked.values, asked.closing)
        return chat.tokens(asked.prompt, answers), answers

    def _rows(self, prompt: _Prompt, condition: str, logprobs: Floats, changes: Iterable[_Change]) -> list[Row]:
        """A reading for each row of `logprobs`."""
        asked = prompt.probes[condition]
        chances, masses = self._question(prompt, condition)[1].distribution(logprobs, asked.temperature)
        shared = prompt.columns | {"condition": condition, "dtype": self._tracer.details["dtype"]}
        readings = zip(changes, chances @ np.array(asked.by_answer), masses, strict=True)
        return [shared | change._asdict() | {"mean": mean, "legal_mass": mass} for change, mean, mass in readings]

    def read(self, group: _Group, file: Path | None, layer: int = 0, tested: ByName | None = None) -> list[Row]:
        """Read prompts under each condition, and patch names into them. Remove any `tested` directions at `layer`.

        `file` gets the activations: [row, block, width], with a row for each condition of each prompt in turn.
        """
        self._tracer.forget()  # No result then depends on what was computed before.
        rows: list[Row] = []
        by_prompt: list[tuple[_Prompt, ByName]] = [(prompt, {}) for prompt in group]
        for condition in group[0].probes:
            for prompt, outputs in by_prompt:
                logprobs, outputs[condition] = self._tracer.activations(*self._question(prompt, condition))
                rows += self._rows(prompt, condition, logprobs, [_Change(BARE)])
        means = {(row["prompt"], row["condition"]): row["mean"] for row in rows}
        at_choice = []
        for prompt, outputs in by_prompt:
            names = [NAME] if tested else [NAME, *real_names(outputs)]
            blocks = range(len(outputs[NAME]))
            patches = {_Change(PATCH, name, block): outputs[name][block] for block, name in product(blocks, names)}
            patched = self._patched(prompt, BASELINE, patches)
            for row in patched[-len(names) :]:
                self._check_last_block(row["mean"], means[row["prompt"], row["source"]])
            rows += patched
            if tested:
                rows += self._patched(prompt, NAME, dict(_removals(outputs, layer, tested)))
            _, answers = self._question(prompt, BASELINE)
            at_choice += [by_block[:, answers.first_choice] for by_block in outputs.values()]
        if file:
            _save(file, {"activations": np.stack(at_choice)})
        return rows

    def _check_last_block(self, patched: float, named: float) -> None:
        """With the last block's output under a name, the model must answer as it does under that name."""
        if abs(patched - named) > _TOLERANCE * self._width:
            raise UserError(
                f"{self._model.id} cannot be traced: the output of its last block does not settle its answer. "
                f"Patched in, it gives {patched:.3f}, and its own prompt gives {named:.3f}."
            )

    def _patched(self, prompt: _Prompt, condition: str, outputs: dict[_Change, "Vectors"]) -> list[Row]:
        patches = [(change.layer or 0, output) for change, output in outputs.items()]
        return self._rows(prompt, condition, self._tracer.patched(*self._question(prompt, condition), patches), outputs)

    def add(self, group: _Group, layer: int, tested: ByName) -> list[Row]:
        """Add each direction at each strength under no name, as `model.steering` would."""
        added = {_Change(ADD, name, layer, times): times * tested[name] for name, times in product(tested, STRENGTHS)}
        questions = [self._question(prompt, BASELINE) for prompt in group]
        readings = zip(group, self._tracer.steered(questions, layer, np.stack([*added.values()])), strict=True)
        return [row for prompt, logprobs in readings for row in self._rows(prompt, BASELINE, logprobs, added)]


def _removals(outputs: ByName, layer: int, directions: ByName) -> Iterator[tuple[_Change, "Vectors"]]:
    """The output under the own name, with the coordinate along each direction set to its mean under the other names."""
    own_name = outputs[NAME][layer]
    beyond_others = own_name - np.mean([outputs[name][layer] for name in real_names(outputs)], axis=0)
    for name, vector in directions.items():
        unit = vector / (np.linalg.norm(vector) or 1)
        yield _Change(REMOVE, name, layer), own_name - np.outer(beyond_others @ unit, unit)


class _Parts:
    """The files of finished work: a group's readings in each step, and its activations where they are kept."""

    def __init__(self, folder: Path, model: object, saves_activations: bool) -> None:
        self._folder, self._model = folder / "trace", model
        self.saves_activations = saves_activations
        self.activations_folder = folder / "activations" if saves_activations else self._folder
        #: The files of readings that this trace is made of, and what each row of its activations is.
        self.used: list[Path] = []
        self.index: list[Row] = []

    def _name(self, group: _Group, *more: object) -> str:
        asked = [
            (prompt.columns, name, asked.key(""), list(asked.by_answer))
            for prompt in group
            for name, asked in prompt.probes.items()
        ]
        return key_of(self._model, asked, *more)

    def activations_file(self, group: _Group) -> Path:
        """Where a group's activations go. If they are saved for the user, their rows join the `index`."""
        path = self.activations_folder / f"{self._name(group)}.safetensors"
        if self.saves_activations:
            saved = [{"condition": condition} | prompt.columns for prompt in group for condition in prompt.probes]
            self.index += [{"file": path.name, "row": row} | columns for row, columns in enumerate(saved)]
        return path

    def readings(self, group: _Group, step: object, compute: Callable[[], list[Row]], also: Path | None) -> pa.Table:
        """The readings of one step on a group. They are computed unless they, and the file `also`, are at hand."""
        path = self._folder / f"{self._name(group, step)}.parquet"
        self.used.append(path)
        with suppress(OSError, pa.ArrowException, safetensors.SafetensorError):
            if also:
                safetensors.numpy.load(also.read_bytes())
            return tables.read_parquet(path)
        table = pa.Table.from_pylist(compute(), _READINGS)
        tables.write_table(path, _READINGS, [table])
        return table


def _save(path: Path, tensors: ByName) -> None:
    with files.replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(tensors))


def trace_run(folder: Path, keys: Sequence[str], games: int | None, save_activations: bool) -> None:
    """Do what is left to do, and write trace.parquet and direction.safetensors."""
    run = RunFolder.open(folder)
    config = configure(run.config, keys)
    refuse_code_from(folder, config, keys)
    refuse_lost_decisions(run)
    conditions = [BASELINE, NAME, *real_names(config.conditions)]
    if save_activations:
        conditions += [name for name in config.conditions if name not in conditions]
    seat = traced_seat(config)
    prompts = _Prompts(run, games or config.game.rules.word_orders, conditions)
    passes = _Passes(probe.engine_specs(run, config, [])[seat], prompts.width)
    parts = _Parts(folder, model_identity(config.seats[seat]), save_activations)

    activations, layer = _derive(prompts, passes, parts)
    means = dict(zip(conditions, activations, strict=True))
    directions = _directions(means)
    _test(prompts, passes, parts, layer, {name: by_block[layer] for name, by_block in directions.items()})

    _save(folder / analysis.DIRECTION_FILE, {f"direction.{block}": row for block, row in enumerate(directions[NAME])})
    about = {"model": prompts.model, "measure": prompts.measure, "width": prompts.width, "cells": len(run.cells)}
    described = _READINGS.with_metadata({"trace": json.dumps(about | _sweep(run.config, prompts.held_out))})
    every_part = chain(map(tables.read_parquet, parts.used), [_lengths(directions, means[BASELINE])])
    tables.write_table(folder / analysis.READINGS_FILE, described, every_part)
    if save_activations:
        files.write_text(parts.activations_folder / "rows.csv", csv(pd.DataFrame(parts.index)))


def _derive(prompts: _Prompts, passes: _Passes, parts: _Parts) -> tuple[Floats, int]:
    """On the first half of the wordings: the mean activations [condition, block, width], and the block to test at."""
    log.info("Patching names into the prompts with no name, and deriving their directions.")
    total: Any = 0.0
    restored: Any = 0.0
    count = 0
    for group in prompts.groups(held_out=False):
        path = parts.activations_file(group)
        readings = parts.readings(group, PATCH, partial(passes.read, group, path), path)
        restored += analysis.restored_differences(readings.to_pandas())
        activations = safetensors.numpy.load(path.read_bytes())["activations"]
        total += np.sum(np.split(activations, len(group)), axis=0, dtype=np.float64)
        count += len(group)
    return total / count, analysis.tested_layer(restored)


def _test(prompts: _Prompts, passes: _Passes, parts: _Parts, layer: int, tested: ByName) -> None:
    """On the other half: remove and add each of the `tested` directions."""
    log.info("Adding and removing %d directions at block %d, on the other wordings.", len(tested), layer)
    mark = key_of(layer, {name: short_hash(vector.tobytes()) for name, vector in tested.items()})
    for group in prompts.groups(held_out=True):
        file = parts.activations_file(group) if parts.saves_activations else None
        parts.readings(group, (REMOVE, mark), partial(passes.read, group, file, layer, tested), file)
        parts.readings(group, (ADD, mark, STRENGTHS), partial(passes.add, group, layer, tested), None)


def _lengths(directions: ByName, unnamed: Floats) -> pa.Table:
    """Each direction's length at each block, as a share of that of the mean activation under no name."""
    rows = []
    for name, by_block in directions.items():
        for block, length in enumerate(np.linalg.norm(by_block, axis=1) / np.linalg.norm(unnamed, axis=1)):
            rows.append(_Change(DIRECTION, name, block)._asdict() | {"length": length})
    return pa.Table.from_pylist(rows, _READINGS)


def _directions(means: dict[str, Floats]) -> ByName:
    """For each real name, its mean activations less those of the other real names: [block, width].

    The own name is left out of the controls, which would otherwise each hold a share of its direction.
    """
    controls, directions = real_names(means), {}
    for name in (NAME, *controls):
        others = [means[control] for control in controls if control != name]
        if others:
            directions[name] = (means[name] - np.mean(others, axis=0)).astype(np.float32)
    return directions


def _sweep(config: Config, wordings: Sequence[str]) -> Row:
    """The keys of whole games in the held-out wordings, and the `settings` that make them the same experiment."""
    lists = {"conditions": [BASELINE, NAME], "pairings": config.pairings, "wordings": wordings}
    design = ["games=20", *(f"{key}=[{','.join(names)}]" for key, names in lists.items())]
    if config.game.stop_after:
        design.append("game.stop_after=null")
    sweep: Row = {"design": design, "steered": config.seat_key(traced_seat(config)), "settings": None}
    with suppress(UserError):
        sweep["settings"] = _settings(config, design)
    return sweep


def _settings(config: Config, design: Sequence[str]) -> list[str] | None:
    """Keys that give the experiment of `config`, checked as a resume would be. The user's own game file has none."""
    model = config.seats[0]
    keys = [f"model={model.id}", f"model.display_name={model.display_name}", f"game={config.game.name}"]
    for of_model in (True, False):  # The other seats follow the model, so they are compared once that is right.
        given = treatment(compose_jobs([*keys, *design], multirun=True)[0].config)
        for key, value in treatment(config).items():
            is_unplayed = key.startswith("labels.") and key not in given
            is_left_out = is_unplayed or key.endswith((*_NOT_SWEPT, "chat_template")) or not overrides.is_known(key)
            if key.startswith("model.") == of_model and given.get(key) != value and not is_left_out:
                keys.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    job, *others = compose_jobs([*keys, *design], multirun=True)
    if others or differences(config, make_plan(job.config, quick=True).config, ignoring=_NOT_SWEPT):
        return None
    return keys
