"""Batch noise: how far an answer's expected value moves with nothing but the batch that it is computed in."""

from collections.abc import Sequence

import numpy as np

from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel

# Sequences beside a prompt, so that even a lone one is also read in company.
_COMPANY = (17, 40, 75)


def batch_noise(model: LanguageModel, prompts: Sequence[Prompt], values: range, temperature: float) -> float | None:
    """The widest spread of a prompt's expected answer: read alone, among the others, and after its cached start.

    No score is kept, and no keys that a game could meet. It is None from an engine that cannot read cold.
    """
    engine, answers = model.engine, model.chat.answers(prompts[0].opening, values, prompts[0].closing)
    sequences = [model.chat.tokens(prompt, answers) for prompt in prompts]
    key = (model.adapter, values, temperature, *map(tuple, sequences))
    if key not in engine.noise:
        company = [sequences[0][-length:] for length in _COMPANY]
        starts = [tokens[: 3 * len(tokens) // 4] for tokens in sequences]
        shapes = [[[company + sequences]], [[starts, sequences]], [[[tokens]] for tokens in sequences]]
        means = []
        for shape in shapes:
            parts = [engine.read_cold(batches, answers.branches, answers.ids, model.adapter) for batches in shape]
            if not (found := [part for part in parts if part is not None]):
                return None
            logprobs = np.concatenate(found)[-len(sequences) :]
            means.append(answers.distribution(logprobs, temperature)[0] @ np.array(values))
        engine.noise[key] = float(f"{np.ptp(means, axis=0).max():.2g}")
    return engine.noise[key]
