"""The config under which human games are settled, and put to a model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pgg_local.analysis.humans import HUMAN, NAMED, UNNAMED
from pgg_local.config.compose import compose
from pgg_local.config.schema import Config


def human_config(game: Mapping[str, Any], keys: Sequence[str] = ()) -> Config:
    """The study `ingroup` with the `game.*` keys of an import, in which the others may also be called human."""
    conditions = [HUMAN, UNNAMED, NAMED] if "punish" in game["stages"] else [HUMAN]
    rules = [f"game.{key}={json.dumps(value)}" for key, value in game.items()]
    return compose(["study=ingroup", f"conditions=[{','.join(conditions)}]", *rules, *keys])
