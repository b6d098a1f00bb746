"""Draw one token from a row of logits. The random numbers come from the CPU, so they are the same on any device."""

import numpy as np
import torch
from torch import Tensor

from pgg_local.config.schema import Sampler
from pgg_local.errors import RunError


def draw(logits: Tensor, temperature: float, seed: int, step: int, sampler: Sampler) -> int:
    """The token at position `step` of the request with `seed`."""
    top = logits.max()
    if not top.isfinite():
        raise RunError("the model gave NaN or impossible logits. If it runs in float16, try bfloat16")
    if temperature == 0:
        return int(logits.argmax())
    scaled = (logits - top).double() / temperature
    return _gumbel_max(scaled, seed, step) if sampler == "gumbel" else _inverse_cdf(scaled, seed, step)


def _gumbel_max(logits: Tensor, seed: int, step: int) -> int:
    """Each token has noise of its own, so rounding changes the draw about as often as it moves probability."""
    uniform = torch.from_numpy(np.random.default_rng([seed, step]).random(len(logits))).to(logits.device)
    return int((logits - uniform.log_().neg_().log_()).argmax())


def _inverse_cdf(logits: Tensor, seed: int, step: int) -> int:
    """The sampler of format 1. Rounding in any token shifts all that follow it, so batches change far more draws."""
    cumulative = logits.exp().cumsum(0)
    number = np.random.default_rng(seed).random(step + 1)[-1]
    return int(torch.searchsorted(cumulative, cumulative[-1] * number, right=True))
