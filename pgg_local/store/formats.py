"""The versions of the run folder's format, and what a reader must know of the older ones.

A folder keeps the format that it was created in. Format 2 adds the fingerprint and the analysis settings to each
request, says in each journal header what was `played`, draws tokens by Gumbel-max, and has the adjusted estimator by
default. Its tables have more columns, and record what they were built from. Format 3 is for every run that needs a
game file: its config holds the game's rules, and its tables have the columns of that game.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pgg_local.columns import needs_general_estimator
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.schema import Config
from pgg_local.errors import UserError

#: The newest format, which is the last that this release reads.
FORMAT = 3


def format_for(config: Config) -> int:
    """The format of a new folder: the oldest that holds it, so that an earlier release can still read it."""
    has_rules = any(model.rules for model in config.seats)
    has_new_texts = any(wording.stages or wording.label_change for wording in config.templates.values())
    is_new_game = config.game.stop_after or not isinstance(config.game, PublicGoodsSettings)
    return 3 if has_rules or has_new_texts or is_new_game else 2


def refuse_newer(folder: Path, format: object) -> None:
    if isinstance(format, int) and format > FORMAT:
        raise UserError(f"{folder} has format {format}, and this pgg_local reads up to format {FORMAT}. Upgrade it.")


def load_config(stored: dict[str, Any], format: int) -> Config:
    if format == 1:
        stored = {"estimator": "plain"} | stored | {"sampler": "inverse_cdf"}
    return Config.model_validate(stored)


def dump_config(config: Config, format: int) -> dict[str, Any]:
    if format > 1:
        return config.model_dump()
    return config.model_dump(exclude={"sampler", "estimator"} if config.estimator == "plain" else {"sampler"})


def stored_estimator(config: Config, format: int, before: str | None = None, is_stated: bool = False) -> str | None:
    """The `estimator` that a folder stores after a command with `config`. It had stored `before`.

    The second release stored `adjusted` for games with stages or a random length, but gave them the plain estimator.
    Its folders keep that word, and so their numbers. A newer folder stores nothing, and gets the general estimator.
    """
    asked = config.estimator or (None if is_stated else before)
    if asked == before == "adjusted":
        return asked
    chosen = asked or ("plain" if format == 1 else "adjusted")
    return None if chosen == "adjusted" and needs_general_estimator(config.game.variations) else chosen


def from_first_release(headers: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The names of the journal files that the first release wrote. Their headers have only a fingerprint."""
    return [name for name, header in headers.items() if "played" not in header]


def tells_of_own_code(header: Mapping[str, Any]) -> bool:
    """Whether a header shows which models ran their own code. On Transformers, the first release ran none."""
    return "played" in header or any(engine["engine"] == "transformers" for engine in header.get("engines", []))
