"""The Transformers engine's draws follow the distribution, and do not magnify rounding."""

import numpy as np
import pytest
from scipy import stats

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sampler", ["gumbel", "inverse_cdf"])
def test_draws_follow_the_tempered_distribution_over_seeds_and_over_steps(sampler):
    import torch

    from pgg_local.engines.transformers.sampling import draw

    logits = torch.tensor([0.0, 1.0, -torch.inf, 2.0, -1.0])
    for cases in ([(seed, 3) for seed in range(3000)], [(3, step) for step in range(3000)]):
        counts = np.bincount([draw(logits, 2.0, *case, sampler) for case in cases], minlength=5)
        expected = (logits.double() / 2).softmax(0).numpy() * 3000
        assert counts[2] == 0 and stats.chisquare(np.delete(counts, 2), np.delete(expected, 2)).pvalue > 0.001


def test_a_small_error_changes_about_as_many_draws_as_it_moves_probability():
    import torch

    from pgg_local.engines.transformers.sampling import draw

    random = np.random.default_rng(0)
    logits = torch.tensor(random.normal(size=20_000))
    rounded = logits + torch.tensor(random.normal(scale=0.005, size=20_000))
    distance = float((logits.softmax(0) - rounded.softmax(0)).abs().sum()) / 2

    def changed(sampler):
        return np.mean(
            [draw(logits, 1, seed, 0, sampler) != draw(rounded, 1, seed, 0, sampler) for seed in range(2000)]
        )

    assert changed("gumbel") < 4 * distance and changed("inverse_cdf") > 40 * distance
