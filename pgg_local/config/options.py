"""Values in Hydra's grammar."""

from pgg_local.config.hydra_config import element as element
