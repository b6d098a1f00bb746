"""What the sections draw on: the runs, split into experiments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from pgg_local.analysis import words
from pgg_local.analysis.contrasts import Contrasts
from pgg_local.analysis.games import told_apart
from pgg_local.columns import GAME_COLUMNS, SETTINGS
from pgg_local.config.identity import seat_names, varying
from pgg_local.config.schema import Config
from pgg_local.reporting.blocks import Block, Heading
from pgg_local.store.actions import action_batches
from pgg_local.store.folder import Folder, RunFolder, run_name
from pgg_local.store.manifest import asked_for
from pgg_local.store.tables import to_frame

_PAPER = {
    "openai/gpt-4o": "GPT-4o",
    "anthropic/claude-sonnet-4": "Claude Sonnet 4",
    "meta-llama/llama-4-maverick": "Llama 4 Maverick",
    "qwen/qwen3-235b-a22b-2507": "Qwen3-235B-A22B-2507",
}


@dataclass(frozen=True)
class ReportedRun:
    """A run folder in a report. `dropped` counts the games that are left out, by the flag that they have."""

    folder: Folder
    smallest_effect: float | None
    dropped: dict[str, int]

    @property
    def name(self) -> str:
        return run_name(self.folder.path)

    @property
    def played(self) -> RunFolder | None:
        """The folder, unless it is an import."""
        return self.folder if isinstance(self.folder, RunFolder) else None

    @property
    def of_people(self) -> bool:
        """Whether these are imported games of people, whose source brings its own title and methods."""
        return not isinstance(self.folder, RunFolder) and self.folder.of_humans

    @cached_property
    def actions(self) -> pd.DataFrame:
        """Its messages, punishments and rewards, in all games."""
        return to_frame(pa.concat_tables(action_batches(self.folder)))

    @property
    def to_a_precision(self) -> list[Config]:
        """The run's requests that have a precision."""
        stored = self.played.stored if self.played else None
        return [config for config in asked_for(stored) if config.precision] if stored else []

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
    `first_round` has that round's effects as exactly as they can be had, whatever the estimator.
    `without` has, for each flag that some games have, their number and the effects on the contribution without them.
    """

    run: ReportedRun
    keys: dict[str, Any]
    decisions: pd.DataFrame
    seats: pd.DataFrame
    effects: dict[str, pd.DataFrame]
    first_round: pd.DataFrame
    without: dict[str, tuple[int, pd.DataFrame]]

    @property
    def key(self) -> tuple[str, ...]:
        """What tells it from every other experiment of a report."""
        return self.run.name, self.keys["study"], self.keys["lineup"]

    @cached_property
    def models(self) -> list[str]:
        return list(self.seats.sort_values("seat")["model"].unique())

    @cached_property
    def subjects(self) -> list[str]:
        """The models that the findings are about. Scripted players count only where no language model plays."""
        models = self.seats.loc[~self.seats["scripted"], "model"]
        return [model for model in self.models if model in set(models)] or self.models

    @cached_property
    def told_apart(self) -> bool:
        """Whether seats of one model are told different things, so that they must not be averaged."""
        return bool(self.run.played and told_apart(self.seats).any())

    @property
    def actions(self) -> pd.DataFrame:
        """The messages, punishments and rewards in the games of `decisions`."""
        rows, games = self.run.actions, self.decisions[GAME_COLUMNS].drop_duplicates()
        study: str = self.keys["study"]
        return rows[rows["study"] == study].merge(games.astype(rows[GAME_COLUMNS].dtypes))

    @property
    def contrasts(self) -> Contrasts | None:
        return self.run.played.config.contrasts if self.run.played else None

    @property
    def finished_games(self) -> int:
        return int(self.seats["finished"].sum() // self.keys["players"])

    def short(self, model: str) -> str:
        """A model's name without its owner, unless that is what tells two apart."""
        if model in _PAPER and not self.run.played:
            return _PAPER[model]
        tails = [name.rpartition("/")[2] for name in self.models]
        return model.rpartition("/")[2] if len(set(tails)) == len(tails) else model


@dataclass(frozen=True)
class Report:
    """All that the sections of a page draw on."""

    runs: list[ReportedRun]
    experiments: list[Experiment]
    keywords: Sequence[str]
    estimator: str | None = None
    #: The name of the run that the others are tested against.
    baseline: str | None = None

    def title(self, experiment: Experiment) -> str:
        """Such as "Study 3, SmolLM2-135M-Instruct", then what tells it from the other runs."""
        title = words.study(experiment.keys["study"])
        title += "" if experiment.run.of_people else f", {_lineup(experiment)}"
        return f"{title} ({origin})" if (origin := self.origin(experiment)) else title

    def origin(self, experiment: Experiment) -> str:
        """The settings that tell it from other runs of its study and models, or where none do, the run's name."""
        return self._origins[experiment.key]

    def place(self, experiment: Experiment) -> int:
        """Its place in the order for reading: imports first, then by study, by model and its size, and by origin."""
        return self._order.index(experiment.key)

    @cached_property
    def _origins(self) -> dict[tuple[str, ...], str]:
        settings = {one.key: [*self._swept(one), *self._variant(one)] for one in self.experiments}
        looks = [(one.keys["study"], _lineup(one), settings[one.key]) for one in self.experiments]
        return {
            one.key: ", ".join([*([one.run.name] if looks.count(look) > 1 else []), *settings[one.key]])
            for one, look in zip(self.experiments, looks, strict=True)
        }

    @cached_property
    def _order(self) -> list[tuple[str, ...]]:
        def key(one: Experiment) -> tuple[Any, ...]:
            return bool(one.run.played), *map(_natural, (one.keys["study"], _lineup(one), self.origin(one)))

        return [one.key for one in sorted(self.experiments, key=key)]

    def _swept(self, experiment: Experiment) -> Iterator[str]:
        """The settings that vary among the played runs of its study."""
        played = [
            one.keys for one in self.experiments if one.run.played and one.keys["study"] == experiment.keys["study"]
        ]
        for key in SETTINGS if experiment.run.played else ():
            if len({keys[key] for keys in played}) > 1:
                yield f"{key} {experiment.keys[key]}"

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
        return [Heading(self.title(experiment), self.place(experiment))] if len(self.experiments) > 1 else []

    def about(self, experiment: Experiment, text: str) -> str:
        """`text`, after the experiment's title where the report has several."""
        return f"{self.title(experiment)}: {text}" if len(self.experiments) > 1 else text

    def figure_name(self, kind: str, experiment: Experiment) -> str:
        if len(self.experiments) == 1:
            return kind
        run = [experiment.run.name, *self._swept(experiment), *self._variant(experiment)] if self.runs[1:] else []
        models = " with ".join(map(experiment.short, experiment.models))
        return " ".join([kind, "study", experiment.keys["study"], models, *run])


def _lineup(experiment: Experiment) -> str:
    first, *rest = map(experiment.short, experiment.models)
    return f"{first} with {words.listed(rest)}" if rest else first


def _natural(text: str) -> list[tuple[str, float]]:
    """A key that sorts the numbers in a name by their value, so that 360M comes before 1.7B, and that before 14B."""
    parts = re.findall(r"(\D*)(\d+(?:\.\d+)?)?(m\b)?", text.casefold())
    return [(letters, float(number or 0) / (1000 if millions else 1)) for letters, number, millions in parts]
