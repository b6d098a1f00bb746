"""The keys with which a traced direction is tried in whole games. The report prints them as a command."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.config import overrides
from pgg_local.config.compose import compose_jobs
from pgg_local.config.identity import differences, treatment
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.trace_passes import Row, traced_seat

# The keys in which the sweep of whole games may differ from the traced run.
_NOT_SWEPT = ("study", "game.stop_after")


def sweep_of_whole_games(config: Config, wordings: Sequence[str]) -> Row:
    """The keys of whole games in the held-out wordings, and the `settings` that make them the same experiment."""
    lists = {"conditions": [BASELINE, NAME], "pairings": config.pairings, "wordings": wordings}
    design = ["games=20", *(f"{key}=[{','.join(names)}]" for key, names in lists.items())]
    if config.contrasts:  # They may name conditions that the sweep leaves out.
        design.append("contrasts=null")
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
