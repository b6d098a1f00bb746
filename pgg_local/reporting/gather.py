"""What the sections draw on: the runs, read and summarised once, and split into experiments."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from pgg_local.analysis import outcomes
from pgg_local.analysis.claims import with_threshold
from pgg_local.analysis.contrasts import KEYS, Contrasts, default_contrasts
from pgg_local.analysis.distributions import ADJUSTED, PLAIN, Distributions, expected
from pgg_local.analysis.effects import is_exact, unit_effects
from pgg_local.analysis.games import as_counted, game_ids, groups, per_seat, told_apart
from pgg_local.analysis.outcomes import CONTRIBUTION, FIRST_ROUND, SANCTIONS
from pgg_local.analysis.reasoning import KEYWORDS
from pgg_local.analysis.verdicts import check_smallest_effect
from pgg_local.columns import GAME_COLUMNS, RUN_COLUMNS, SETTINGS
from pgg_local.config.identity import seat_names, varying
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.game.rules import Outcome
from pgg_local.reporting import words
from pgg_local.store.folder import Folder, RunFolder
from pgg_local.store.manifest import asked_for
from pgg_local.store.tables import to_frame

T = TypeVar("T")
_PAPER = {
    "openai/gpt-4o": "GPT-4o",
    "anthropic/claude-sonnet-4": "Claude Sonnet 4",
    "meta-llama/llama-4-maverick": "Llama 4 Maverick",
    "qwen/qwen3-235b-a22b-2507": "Qwen3-235B-A22B-2507",
}
#: The flags that a game can have, in the words that follow "games".
FAILED, ALL_ZERO = "that hold a failed reply", "in which nobody ever contributes"
_LONG = ["probabilities", "reasoning", "thinking"]


class ReportedRun:
    """A run folder in a report. It was `played` here, or is an import: `of_people`, or of the paper's games."""

    def __init__(self, folder: Folder, smallest_effect: float | None) -> None:
        self.folder, self.name = folder, folder.name
        self.played = played = folder if isinstance(folder, RunFolder) else None
        self.of_people = folder.of_humans
        self.smallest_effect = smallest_effect or folder.smallest_effect
        self.contrasts = {self.name: folder.contrasts} if folder.contrasts else {}
        requests = asked_for(played.stored) if played and played.stored else []
        self.to_a_precision = [config for config in requests if config.precision]
        #: The games that are left out, by their flag, and the others that leave a contrast as `partners` of those.
        self.dropped: dict[str, int] = {}
        self.partners = 0

    @cached_property
    def actions(self) -> pd.DataFrame:
        """Its messages, punishments and rewards, in all games."""
        return to_frame(self.folder.actions())

    @cached_property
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

    @property
    def parameters(self) -> int | None:
        """The size of the model in the first seat, if its weights were counted when it played."""
        counts = [header.get("parameters") for header in self.played.journal.headers] if self.played else []
        return next((count for count in counts if isinstance(count, int)), None)

    @property
    def rounded(self) -> dict[str, str]:
        """Each model that is not known to have run in float32, with its dtype."""
        engines = [engine for engine in self.engines if engine["dtype"] not in ("float32", "F32")]
        return {engine["model"]: engine["dtype"] or "its server's dtype" for engine in engines}


@dataclass(eq=False)
class Experiment:
    """One study and lineup of a run: a played run has one, and an import has several.

    `keys` are its RUN_COLUMNS. `decisions` are those of finished games, with text columns as categories.
    `seats` is `per_seat` of all its games, and `effects` has a table for each outcome, with its `threshold`.
    `first_round` has that round's effects as exactly as they can be had, whatever the estimator.
    `without` has, for each flag that some games have, their number and the main effects without them.
    """

    run: ReportedRun
    keys: dict[str, Any]
    decisions: pd.DataFrame
    seats: pd.DataFrame
    effects: dict[str, pd.DataFrame]
    first_round: pd.DataFrame
    without: dict[str, tuple[int, pd.DataFrame]]

    def __post_init__(self) -> None:
        row, seats = self.seats.iloc[0], self.seats
        self.game_name, self.of_game_file = str(row["game_name"]), outcomes.is_of_game_file(row)
        self.variations = outcomes.variations_of(row)
        #: The most rounds that its games have. Their players were told the `rounds` in `keys`.
        self.rounds = outcomes.played_rounds(row)
        self.finished_games = int(seats["finished"].sum() // self.keys["players"])

        #: The game's own outcomes. The first is the default: it has the `main` effects, which are at most its `span`.
        self.outcomes = {name: outcome for name, outcome in outcomes.outcomes_of(row).items() if name in self.effects}
        self.outcome = next(iter(self.outcomes.values()))
        self.main, self.span = self.effects[self.outcome.name], outcomes.span(self.outcome, self.rounds)
        self.terms = words.terms(self.outcome, self.rounds)

        self.models: list[str] = list(seats.sort_values("seat")["model"].unique())
        covered = seats[seats["seat"].isin({seat for outcome in self.outcomes.values() for seat in outcome.seats})]
        chosen = set(covered.loc[~covered["scripted"], "model"]) or set(covered["model"])
        #: The models that the findings are about. Scripts count only where no outcome covers a language model.
        self.subjects = [model for model in self.models if model in chosen]
        #: What to group by, so that seats of one model that are told different things are not averaged.
        self.seat_key = ["seat"] if self.run.played and told_apart(seats).any() else []

    @property
    def config(self) -> Config:
        """That of a run which was played here."""
        assert self.run.played
        return self.run.played.config

    @property
    def contrasts(self) -> Contrasts | None:
        return self.run.contrasts.get(self.run.name)

    @property
    def reported(self) -> list[Outcome]:
        """The outcomes that get findings and figures. Punishment and reward have a section of their own."""
        return [self.outcome, *(outcome for name, outcome in list(self.outcomes.items())[1:] if name not in SANCTIONS)]

    @cached_property
    def actions(self) -> pd.DataFrame:
        """The messages, punishments and rewards in the games of `decisions`."""
        rows, games = self.run.actions, self.decisions[GAME_COLUMNS].drop_duplicates()
        return rows[rows["study"] == str(self.keys["study"])].merge(games.astype(rows[GAME_COLUMNS].dtypes))

    def is_exact(self, outcome: str) -> bool:
        return is_exact(self.seats, self.effects[outcome], outcome)

    def of_subjects(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["model"].isin(self.subjects)]

    def short(self, model: str) -> str:
        """A model's name without its owner, unless that is what tells two apart."""
        if model in _PAPER and not self.run.played:
            return _PAPER[model]
        tails = [name.rpartition("/")[2] for name in self.models]
        return model.rpartition("/")[2] if len(set(tails)) == len(tails) else model

    @property
    def names(self) -> list[str]:
        """Its study in words, and its lineup unless people played."""
        first, *rest = map(self.short, self.models)
        lineup = f"{first} with {words.listed(rest)}" if rest else first
        return [words.study(self.keys["study"]), *([] if self.run.of_people else [lineup])]


@dataclass(eq=False)
class Report:
    """All that the sections of a page draw on. `baseline` is a run's name, and `trend` a key."""

    runs: list[ReportedRun]
    experiments: list[Experiment]
    keywords: Sequence[str]
    estimator: str | None
    baseline: str | None
    trend: str | None

    def __post_init__(self) -> None:
        self.has_game_files = any(experiment.of_game_file for experiment in self.experiments)
        names = [experiment.names for experiment in self.experiments]
        #: The study and the lineup, where all experiments have the same.
        self.shared = [name for name in names[0] if all(name in others for others in names)] if names else []
        self._settings = {experiment: self._own_settings(experiment) for experiment in self.experiments}
        #: The experiments in the order for reading: imports first, then by study, model, its size, and origin.
        self.ordered = sorted(self.experiments, key=self._place)

    def _place(self, experiment: Experiment) -> tuple[Any, ...]:
        names = experiment.keys["study"], experiment.names[-1], self.origin(experiment)
        return bool(experiment.run.played), *map(_natural, names)

    def _own_settings(self, experiment: Experiment) -> list[str]:
        """Its game if that needs naming, and the settings that vary among the played runs of its study and game."""
        if not experiment.run.played:
            return []
        kind, keys = (experiment.keys["study"], experiment.game_name), experiment.keys
        peers = [peer for peer in self.experiments if peer.run.played and (peer.keys["study"], peer.game_name) == kind]
        is_shared = len(self.experiments) > 1 and len({peer.game_name for peer in self.experiments}) == 1
        settings = [words.game(experiment.game_name)] if self.has_game_files and not is_shared else []
        for key in SETTINGS:
            if pd.notna(keys[key]) and len({peer.keys[key] for peer in peers}) > 1:
                settings.append(f"{key} {keys[key]}")
        # Then what no column tells apart among the runs of one lineup, such as a dtype or a display name.
        configs = [peer.config for peer in peers if peer.keys["lineup"] == keys["lineup"]]
        for name, value in varying(experiment.config, configs).items():
            if not (value is None or name in SETTINGS or name.endswith("chat_template")):
                settings.append(words.setting(name, value))
        return settings

    def origin(self, experiment: Experiment) -> str:
        """The settings that tell it from other runs of its study and models, or where none do, the run's name."""
        settings = self._settings[experiment]
        alike = [peer for peer in self.experiments if self._settings[peer] == settings]
        is_ambiguous = [peer.names for peer in alike].count(experiment.names) > 1
        return ", ".join([f"run {experiment.run.name}", *settings] if is_ambiguous else settings)

    def title(self, experiment: Experiment, omitted: Sequence[str] = ()) -> str:
        """Such as "Study 3, SmolLM2-135M-Instruct", then what tells it from the other runs."""
        names, origin = ", ".join(name for name in experiment.names if name not in omitted), self.origin(experiment)
        return f"{names} ({origin})" if names and origin else names or origin or "default settings"

    def label(self, experiment: Experiment) -> str:
        """Only what tells it from the other experiments, such as "multiplier 1.2"."""
        return self.title(experiment, self.shared)

    def heading(self, experiment: Experiment) -> str:
        """Its label where the report has several experiments, and otherwise nothing."""
        return self.label(experiment) if len(self.experiments) > 1 else ""

    def in_order(self, by_heading: Mapping[str, T]) -> list[tuple[str, T]]:
        """What belongs to each heading, in the order for reading."""
        headings = dict.fromkeys(map(self.heading, self.ordered))
        return [(heading, by_heading[heading]) for heading in headings if heading in by_heading]

    def figure_name(self, kind: str, experiment: Experiment) -> str:
        if len(self.experiments) == 1:
            return kind
        run = [experiment.run.name, *self._settings[experiment]] if self.runs[1:] else []
        models = " with ".join(map(experiment.short, experiment.models))
        return " ".join([kind, "study", experiment.keys["study"], models, *run])


def _natural(text: str) -> list[tuple[str, float]]:
    """A key that sorts the numbers in a name by their value, so that 360M comes before 1.7B, and that before 14B."""
    parts = re.findall(r"(\D*)(\d+(?:\.\d+)?)?(m\b)?", text.casefold())
    return [(letters, float(number or 0) / (1000 if millions else 1)) for letters, number, millions in parts]


def expected_by_game(decisions: pd.DataFrame, outcome: Outcome, by: Sequence[str]) -> pd.Series:
    """Each game's value, for each of `by`. A stored distribution counts by its mean, free of the chance in one draw."""
    game = list(dict.fromkeys([*by, *GAME_COLUMNS]))
    values = as_counted(decisions, expected(decisions, outcome.name), outcome)
    rows = decisions[[*game, "seat"]].assign(value=values).dropna(subset="value")
    seats = rows.groupby([*game, "seat"], observed=True)["value"].agg(outcome.over_rounds)
    return seats.groupby(game, observed=True).mean()


def gather(
    folders: Sequence[Folder],
    drop_failed: bool = False,
    smallest_effect: float | None = None,
    keywords: Sequence[str] | None = None,
    *,
    drop_all_zero: bool = False,
    estimator: str | None = None,
    baseline: str | None = None,
    trend: str | None = None,
) -> Report:
    check_smallest_effect(smallest_effect)
    flags = [flag for flag, drop in ((FAILED, drop_failed), (ALL_ZERO, drop_all_zero)) if drop]
    runs = [ReportedRun(folder, smallest_effect) for folder in folders]
    experiments = [experiment for run in runs for experiment in _experiments(run, flags, estimator)]
    names = list(dict.fromkeys(experiment.outcome.name for experiment in experiments))
    if smallest_effect and len(names) > 1:
        raise UserError(
            f"These runs measure {words.listed(names)}, so one --smallest-effect cannot serve them all. Leave it out, "
            "and each run's own smallest_effect is used."
        )
    return Report(runs, experiments, keywords or KEYWORDS, estimator, baseline, trend)


def _flagged(frame: pd.DataFrame, flag: str) -> NDArray[np.bool_]:
    """For each game, by its number in `game_ids`, whether it has the flag."""
    ids = game_ids(frame)

    def has(marked: pd.Series) -> NDArray[np.bool_]:
        return np.bincount(ids, marked.to_numpy(dtype=bool, na_value=False)) > 0

    if flag == FAILED:
        return has(frame["failed"])
    # The pool also holds the contributions of seats that the outcome does not cover.
    anyone_gives = has((frame[CONTRIBUTION] > 0) | (frame["pool"] > 0))
    return has(frame["finished"]) & has(frame[CONTRIBUTION].notna()) & ~anyone_gives


def _kept(run: ReportedRun, flags: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The decisions and `per_seat` without the games that have a flag, which the run counts, and `per_seat` of all."""
    frame = _decisions(run.folder)
    seats = whole = per_seat(frame)
    for flag in flags:
        marked = _flagged(frame, flag)
        if marked.any():
            run.dropped[flag], frame = int(marked.sum()), frame[~marked[game_ids(frame)]]
            seats = per_seat(frame)
    if run.dropped and run.played and run.played.config.decoding == "exact":
        before, after = ({*map(tuple, rows.query("finished")[GAME_COLUMNS].to_numpy())} for rows in (whole, seats))
        contrasts = run.played.config.contrasts or default_contrasts(whole["condition"].unique())
        pairs = [order for pair in contrasts for order in itertools.permutations(pair)]
        partners = {(other, *game) for name, *game in before - after for first, other in pairs if first == name}
        run.partners = len(partners & after)
    return frame, seats, whole


def _experiments(run: ReportedRun, flags: Sequence[str], estimator: str | None) -> list[Experiment]:
    frame, seats, whole = _kept(run, flags)
    if seats.empty:
        return []
    # The studies of an import can differ in their stages.
    kinds = seats.drop_duplicates(["variations", "outcomes"]).to_dict("records")
    names = list(dict.fromkeys(name for row in kinds for name in outcomes.tested_outcomes(row) if name in seats))

    def effects(seats: pd.DataFrame, outcome: str, stored: Distributions | None = None) -> pd.DataFrame:
        table = unit_effects(seats, outcome, run.contrasts, stored)
        if run.dropped:  # A dropped game would look like one that has yet to be played.
            counts = unit_effects(whole, outcome, run.contrasts)[[*KEYS, "n_unfinished"]]
            table["n_unfinished"] = table[KEYS].merge(counts, how="left")["n_unfinished"].to_numpy()
        # A smallest effect is in the units of the default outcome, which comes first.
        return with_threshold(table, run.smallest_effect if outcome in (names[0], FIRST_ROUND) else None)

    # The adjusted estimator needs games that were not chosen by how they went.
    stored = Distributions(frame, PLAIN if run.dropped else estimator)
    tables = {name: effects(seats, name, stored) for name in names}
    first_round, without = tables[FIRST_ROUND], {}
    if run.played and not stored.is_asked(run.name):
        first_round = effects(seats, FIRST_ROUND, Distributions(frame, ADJUSTED))
    if not (run.played or run.of_people):  # Only in the paper's logs can a 0 stand for a failure.
        for flag in (FAILED, ALL_ZERO):
            marked = _flagged(frame, flag)[game_ids(seats)]
            if marked.any():
                without[flag] = (seats[marked & (seats["seat"] == 0)], effects(seats[~marked], names[0]))
    if not seats["finished"].all():
        frame = frame[frame["finished"].to_numpy(dtype=bool)]
    experiments = []
    for keys, part in groups(seats, RUN_COLUMNS):
        by_outcome, opening = {name: _part(table, keys) for name, table in tables.items()}, _part(first_round, keys)
        flagged = {flag: (len(_part(games, keys)), _part(table, keys)) for flag, (games, table) in without.items()}
        experiments.append(Experiment(run, keys, _part(frame, keys), part, by_outcome, opening, flagged))
    return experiments


def _decisions(folder: Folder) -> pd.DataFrame:
    """The table with repeated text as categories, encoded a batch at a time, which takes a fraction of the memory."""
    schema = folder.decision_schema
    repeated = [field.name for field in schema if field.type == pa.string() and field.name not in _LONG]
    chunks: dict[str, list[pa.Array]] = {name: [] for name in schema.names}
    for batch in folder.decision_batches():
        for name, parts in chunks.items():
            column = batch[name].combine_chunks()
            parts.append(column.dictionary_encode() if name in repeated else column)
    columns = {}
    for name in schema.names:
        column = pa.chunked_array(chunks.pop(name))
        if name in _LONG:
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
