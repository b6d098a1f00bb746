"""Find where in a model its own name acts, and test whether one direction carries that. No game is played.

The work is done a few prompts at a time. Each part is kept in files that are named by all that it depends on, so a
stopped command goes on, and no activations pile up in memory.
"""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.numpy

from pgg_local.analysis import trace as analysis
from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.trace import ADD, DIRECTION, PATCH, REMOVE, STRENGTHS, real_names
from pgg_local.config import overrides
from pgg_local.config.identity import model_identity
from pgg_local.config.schema import Config
from pgg_local.engines import hardware
from pgg_local.engines.answers import Floats
from pgg_local.errors import UserError
from pgg_local.reporting.exports import csv
from pgg_local.store import files, tables
from pgg_local.store.derived import refuse_lost_decisions
from pgg_local.store.folder import RunFolder
from pgg_local.store.log import key_of, short_hash
from pgg_local.workflows import probe
from pgg_local.workflows.trace_passes import (
    ByName,
    Intervention,
    Passes,
    PromptGroup,
    Row,
    TracedPrompts,
    save_tensors,
    traced_seat,
)
from pgg_local.workflows.trace_sweep import sweep_of_whole_games
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)

_READINGS = pa.unify_schemas(
    [
        tables.schema(prompt="int", wording="text", pairing="text", game="int", seat="int", held_out="bool"),
        tables.schema(operation="text", condition="text", source="text", layer="int", strength="float"),
        tables.schema(mean="float", legal_mass="float", length="float", dtype="text"),
    ]
)


def configure(stored: Config, keys: Sequence[str]) -> Config:
    """The stored config, with the traced model loaded here on Transformers. A run that cannot be traced is refused."""
    config = probe.configure(stored, keys, "trace")
    model, typed = config.seats[traced_seat(config)], overrides.parse(keys)
    if model.gguf:
        raise UserError("trace cannot reach the blocks of a GGUF model. Trace a run of its Transformers weights.")
    if model.steers:
        raise UserError("this run's model is already steered. Trace a run of the bare model.")
    if not {BASELINE, NAME} <= set(config.conditions) or not real_names(config.conditions):
        raise UserError("trace needs no_name, name and other real names. Play +study=screen, and trace that.")
    if len(config.wordings) < 2:
        raise UserError("trace derives a direction on some wordings and tests it on others. Play at least two.")
    asks_for_server = any(key.endswith(".url") and url for key, url in typed.items())
    if typed.get("engine", hardware.AUTO) not in (hardware.AUTO, hardware.TRANSFORMERS) or asks_for_server:
        raise UserError("trace needs the model's blocks, so it runs only on engine=transformers, and with no url.")
    needs = hardware.vllm_only_settings(model)
    if needs:
        fix = "If it fits one GPU, add model.gpus=1" if model.gpu_count > 1 else "Trace a run without that setting"
        raise UserError(f"trace runs on Transformers and on one device, and {model.id} uses {needs[0]}. {fix}.")
    seats = [seat.model_copy(update={"url": None}) if seat == model else seat for seat in config.seats]
    return config.with_seats(seats, engine=hardware.TRANSFORMERS)


class _Parts:
    """The files of finished work: a group's readings in each step, and its activations where they are kept."""

    def __init__(self, folder: Path, model: object, saves_activations: bool) -> None:
        self._folder, self._model = folder / "trace", model
        self.saves_activations = saves_activations
        self.activations_folder = folder / "activations" if saves_activations else self._folder
        #: The files of readings that this trace is made of, and what each row of its activations is.
        self.used: list[Path] = []
        self.index: list[Row] = []

    def _name(self, group: PromptGroup, *more: object) -> str:
        asked = [
            (prompt.columns, condition, question.key(""), list(question.by_answer))
            for prompt in group
            for condition, question in prompt.probes.items()
        ]
        return key_of(self._model, asked, *more)

    def activations_file(self, group: PromptGroup) -> Path:
        """Where a group's activations go. If they are saved for the user, their rows join the `index`."""
        path = self.activations_folder / f"{self._name(group)}.safetensors"
        if self.saves_activations:
            saved = [{"condition": condition} | prompt.columns for prompt in group for condition in prompt.probes]
            self.index += [{"file": path.name, "row": row} | columns for row, columns in enumerate(saved)]
        return path

    def readings(
        self, group: PromptGroup, step: object, compute: Callable[[], list[Row]], also: Path | None
    ) -> pa.Table:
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
    prompts = TracedPrompts(run, games or config.game.rules.word_orders, conditions)
    passes = Passes(probe.engine_specs(run, config, [])[seat], prompts.width)
    parts = _Parts(folder, model_identity(config.seats[seat]), save_activations)

    activations, layer = _derive(prompts, passes, parts)
    means = dict(zip(conditions, activations, strict=True))
    directions = _directions(means)
    _test(prompts, passes, parts, layer, {name: by_block[layer] for name, by_block in directions.items()})

    own_direction = {f"direction.{block}": row for block, row in enumerate(directions[NAME])}
    save_tensors(folder / analysis.DIRECTION_FILE, own_direction)
    about = {"model": prompts.model, "measure": prompts.measure, "width": prompts.width, "cells": len(run.cells)}
    about |= sweep_of_whole_games(run.config, prompts.held_out)
    described = _READINGS.with_metadata({"trace": json.dumps(about)})
    every_part = chain(map(tables.read_parquet, parts.used), [_lengths(directions, means[BASELINE])])
    tables.write_table(folder / analysis.READINGS_FILE, described, every_part)
    if save_activations:
        files.write_text(parts.activations_folder / "rows.csv", csv(pd.DataFrame(parts.index)))


def _derive(prompts: TracedPrompts, passes: Passes, parts: _Parts) -> tuple[Floats, int]:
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


def _test(prompts: TracedPrompts, passes: Passes, parts: _Parts, layer: int, tested: ByName) -> None:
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
            rows.append(Intervention(DIRECTION, name, block)._asdict() | {"length": length})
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
