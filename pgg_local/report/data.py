"""What the sections draw on: the runs, split into experiments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pgg_local.analysis.contrasts import Contrasts
from pgg_local.columns import SETTINGS
from pgg_local.config.identity import seat_names, varying
from pgg_local.config.schema import Config
from pgg_local.report.blocks import Block, Heading
from pgg_local.store.folder import Folder, RunFolder, run_name
from pgg_local.store.manifest import asked_for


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
    def models(self) -> list[str]:
        return list(self.seats.sort_values("seat")["model"].unique())

    @property
    def subjects(self) -> list[str]:
        """The models that the findings are about. Scripted players count only where no language model plays."""
        models = self.seats.loc[~self.seats["scripted"], "model"]
        return [model for model in self.models if model in set(models)] or self.models

    @property
    def contrasts(self) -> Contrasts | None:
        return self.run.played.config.contrasts if self.run.played else None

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
    estimator: str | None = None
    #: The name of the run that the others are tested against.
    baseline: str | None = None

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
