"""What the sections draw on: the runs, split into experiments and summarised once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pgg_local.analysis.checks import checks
from pgg_local.analysis.effects import unit_effects
from pgg_local.analysis.games import OUTCOMES, game_ids, groups, in_games_with, per_seat, per_unit
from pgg_local.analysis.keywords import KEYWORDS
from pgg_local.analysis.verdicts import check_smallest_effect
from pgg_local.columns import RUN_COLUMNS, SETTINGS
from pgg_local.config.identity import seat_names, varying
from pgg_local.engines.template_checks import stored_template_warnings
from pgg_local.report.blocks import Block, Heading
from pgg_local.store.folder import Folder, ImportedFolder, RunFolder, run_name
from pgg_local.store.tables import DECISIONS, batches


@dataclass(frozen=True)
class ReportedRun:
    """A run folder in a report. `dropped` counts the games left out for holding a failed reply."""

    folder: Folder
    smallest_effect: float | None
    dropped: int

    @property
    def name(self) -> str:
        return run_name(self.folder.path)

    @property
    def played(self) -> RunFolder | None:
        """The folder, unless it is an import."""
        return self.folder if isinstance(self.folder, RunFolder) else None

    @property
    def engines(self) -> list[dict[str, Any]]:
        """Each distinct way in which a language model was run, under the name that the tables give it."""
        if not self.played:
            return []
        # A header lists its engines by seat, and its last entry stands for all later seats.
        starts = [
            header["engines"][: seat + 1][-1] | {"model": name}
            for header in self.played.journal.headers
            for seat, name in enumerate(seat_names(self.played.config))
        ]
        return list({repr(engine): engine for engine in starts if engine["engine"] != "scripted"}.values())


@dataclass(frozen=True)
class Experiment:
    """One study and lineup of a run: a played run has one, and an import has several.

    `keys` are its RUN_COLUMNS. `decisions` are those of finished games, with text columns as categories.
    `seats` is `per_seat` of all its games, and `effects` has a table for each outcome.
    """

    run: ReportedRun
    keys: dict[str, Any]
    decisions: pd.DataFrame
    seats: pd.DataFrame
    effects: dict[str, pd.DataFrame]

    @property
    def models(self) -> list[str]:
        return list(self.seats.sort_values("seat")["model"].unique())

    @property
    def finished_games(self) -> int:
        return int(self.seats["finished"].sum() // self.keys["players"])

    def short(self, model: str) -> str:
        """A model's name without its owner, unless that is what tells two apart."""
        tails = [name.rpartition("/")[2] for name in self.models]
        return model.rpartition("/")[2] if len(set(tails)) == len(tails) else model


@dataclass(frozen=True)
class Report:
    """All that the sections of a page draw on."""

    runs: list[ReportedRun]
    experiments: list[Experiment]
    keywords: Sequence[str]

    def title(self, experiment: Experiment) -> str:
        """Such as "Study 3, SmolLM2-135M-Instruct", then what tells it from the other runs."""
        title = f"Study {experiment.keys['study']}, {' with '.join(map(experiment.short, experiment.models))}"
        return f"{title} ({origin})" if (origin := self.origin(experiment)) else title

    def origin(self, experiment: Experiment) -> str:
        """The run's name, and the settings that vary among the played runs of its study. Empty for a lone run."""
        if len(self.runs) == 1:
            return ""
        played = [
            one.keys for one in self.experiments if one.run.played and one.keys["study"] == experiment.keys["study"]
        ]
        swept = [key for key in SETTINGS if experiment.run.played and len({keys[key] for keys in played}) > 1]
        parts = [f"{key} {experiment.keys[key]}" for key in swept]
        return ", ".join([experiment.run.name, *parts, *self._variant(experiment)])

    def _variant(self, experiment: Experiment) -> Iterator[str]:
        """What no column tells apart among the runs of one study and lineup, such as a dtype or a display name."""
        if not experiment.run.played:
            return
        peers = [
            one.run.played.config
            for one in self.experiments
            if one.run.played and all(one.keys[key] == experiment.keys[key] for key in ("study", "lineup"))
        ]
        for name, value in varying(experiment.run.played.config, peers).items():
            if not (value is None or name in SETTINGS or name.endswith("chat_template")):
                yield f"{name} {value:.12}" if name.endswith("revision") else f"{name} {value}"

    def heading(self, experiment: Experiment) -> list[Block]:
        """A heading for the experiment's blocks, where the report has several experiments."""
        return [Heading(self.title(experiment))] if len(self.experiments) > 1 else []

    def about(self, experiment: Experiment, text: str) -> str:
        """`text`, after the experiment's title where the report has several."""
        return f"{self.title(experiment)}: {text}" if len(self.experiments) > 1 else text

    def figure_name(self, kind: str, experiment: Experiment) -> str:
        return kind if len(self.experiments) == 1 else f"{kind} {self.title(experiment)}"

    @property
    def warnings(self) -> list[str]:
        found = [f"{run.name}: {text}" if len(self.runs) > 1 else text for run in self.runs for text in self._of(run)]
        for one in self.experiments:
            planned = sum(one.run.played.cells.values()) if one.run.played else None
            texts = checks(one.decisions, one.seats, one.effects["contribution"], planned, _rounded(one.run))
            found += [self.about(one, text) for text in texts]
        return found

    def _of(self, run: ReportedRun) -> Iterator[str]:
        if not any(one.run is run for one in self.experiments):
            yield "No games: this run has none to report on yet."
        if run.dropped:
            yield f"Dropped games: {run.dropped:,} held a failed reply and are left out, which may itself bias a cell."
        if isinstance(run.folder, ImportedFolder):
            yield from (f"Damaged file, not imported: {name}" for name in run.folder.source.get("damaged", []))
        else:
            yield from (f"Damaged journal: {message}" for message in run.folder.journal.damage)
            if run.folder.journal.ignored:
                yield f"Ignored journal lines: {run.folder.journal.ignored:,} are on no game's longest chain of rounds."
            yield from _template_warnings(run.folder)
        for model in dict.fromkeys(engine["model"] for engine in run.engines):
            own = [engine for engine in run.engines if engine["model"] == model]
            if any(engine.get("rounded_logits") for engine in own):
                yield (
                    f"Rounded logits: the engine of {model} rounded them to 16 bits. All games of a cell share their "
                    "first prompt, so this biases the effect, and more games do not help."
                )
            ways = dict.fromkeys(map(_way, own))
            if len(ways) > 1:
                yield (
                    f"Mixed engines: {model} played on {' and '.join(ways)}. Where two conditions differ in that, "
                    "rounding can pass for an effect."
                )


def _way(engine: dict[str, Any]) -> str:
    way = " in ".join(filter(None, [engine["engine"], engine["dtype"]]))
    return f"{way} with its own code" if engine.get("own_code") else way


def _template_warnings(run: RunFolder) -> Iterator[str]:
    """What each model's chat template does to the treatment."""
    played_before = any("played" not in header for header in run.journal.headers)
    for model in run.config.distinct_seats.values():
        if model.chat_template and not model.strategy:
            yield from stored_template_warnings(model, played_before)


def gather(
    folders: Sequence[Folder],
    drop_failed: bool = False,
    smallest_effect: float | None = None,
    keywords: Sequence[str] | None = None,
) -> Report:
    check_smallest_effect(smallest_effect)
    report = Report([], [], keywords or KEYWORDS)
    for folder in folders:
        frame, dropped, contrasts, smallest = _decisions(folder), 0, {}, smallest_effect
        if drop_failed and (marked := in_games_with(frame, frame["failed"])).any():
            frame, dropped = frame[~marked], len(np.unique(game_ids(frame)[marked]))
        if isinstance(folder, RunFolder):
            smallest = smallest or folder.config.smallest_effect
            contrasts = {run_name(folder.path): folder.config.contrasts} if folder.config.contrasts else {}
        run = ReportedRun(folder, smallest, dropped)
        seats = per_seat(frame)
        units = per_unit(seats)
        tables = {outcome: unit_effects(units, outcome, contrasts) for outcome in OUTCOMES}
        if not seats["finished"].all():
            frame = frame[in_games_with(frame, frame["round"] == frame["rounds"])]
        report.runs.append(run)
        for keys, own in groups(seats, RUN_COLUMNS):
            effects = {outcome: _part(table, keys) for outcome, table in tables.items()}
            report.experiments.append(Experiment(run, keys, _part(frame, keys), own, effects))
    return report


def _decisions(folder: Folder) -> pd.DataFrame:
    """The table with repeated text as categories, encoded a batch at a time, which takes a fraction of the memory."""
    repeated = [field.name for field in DECISIONS if field.type == pa.string() and field.name != "reasoning"]
    chunks: dict[str, list[pa.Array]] = {name: [] for name in DECISIONS.names}
    for batch in batches(folder):
        for name, own in chunks.items():
            column = batch[name].combine_chunks()
            own.append(column.dictionary_encode() if name in repeated else column)
    columns = {}
    for name in DECISIONS.names:
        column = pa.chunked_array(chunks.pop(name))
        if name in ("probabilities", "reasoning"):
            columns[name] = pd.Series(pd.arrays.ArrowExtensionArray(column))
        elif name in repeated:
            values = column.to_pandas()
            columns[name] = values.cat.reorder_categories(sorted(values.cat.categories))
        else:
            nullable = {pa.bool_(): pd.BooleanDtype()} | ({pa.int64(): pd.Int64Dtype()} if name == "seed" else {})
            columns[name] = column.to_pandas(types_mapper=nullable.get)
        pa.default_memory_pool().release_unused()
    return pd.DataFrame(columns, copy=False)


def _part(frame: pd.DataFrame, keys: dict[str, Any]) -> pd.DataFrame:
    """One experiment's rows. They usually lie together, and a slice copies nothing."""
    rows = np.flatnonzero((frame["study"] == keys["study"]) & (frame["lineup"] == keys["lineup"]))
    together = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return frame.iloc[rows[0] : rows[-1] + 1] if together else frame.iloc[rows]


def _rounded(run: ReportedRun) -> dict[str, str]:
    return {one["model"]: one["dtype"] or "its server's dtype" for one in run.engines if one["dtype"] != "float32"}
