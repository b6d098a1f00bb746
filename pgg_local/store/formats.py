"""The versions of the run folder's format. A folder keeps the format that it was created in.

Format 2 adds the fingerprint and the analysis settings to each request, draws tokens by Gumbel-max, and has the
adjusted estimator by default.
"""

from pathlib import Path
from typing import Any

from pgg_local.config.schema import Config
from pgg_local.errors import UserError

FORMAT = 2


def refuse_newer(folder: Path, format: object) -> None:
    if isinstance(format, int) and format > FORMAT:
        raise UserError(
            f"{folder} has format {format}, and this pgg_local reads up to format {FORMAT}. Upgrade pgg_local."
        )


def load_config(stored: dict[str, Any], format: int) -> Config:
    return Config.model_validate(
        {"estimator": "plain"} | stored | {"sampler": "inverse_cdf"} if format == 1 else stored
    )


def dump_config(config: Config, format: int) -> dict[str, Any]:
    implied = {"sampler", "estimator"} if config.estimator == "plain" else {"sampler"}
    return config.model_dump(exclude=implied if format == 1 else None)


def default_estimator(format: int) -> str:
    return "plain" if format == 1 else "adjusted"
