"""Steered seats on a small model with random weights, and the plain Transformers hooks that they must equal."""

import copy

import numpy as np
import safetensors.numpy

from pgg_local.config.compose import compose
from pgg_local.engines.messages import Prompt
from pgg_local.play import replies
from pgg_local.play.game import Game
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.run import play_missing, register
from tests import lora, real

ROUNDS = 4


def directions(width=64, seed=0):
    return np.random.default_rng(seed).normal(size=(2, width)).astype(np.float32)


def write_vector(path, rows):
    safetensors.numpy.save_file({f"direction.{block}": row for block, row in enumerate(rows)}, path)
    return path


def hooked(model, layer, shift):
    import torch

    model = copy.deepcopy(model)
    model.model.layers[layer].register_forward_hook(lambda _, __, output: output + torch.from_numpy(shift))
    return model


def write_lineup(adapted):
    """Four seats: steered, at strength 0, steered at the last block on top of an adapter, and steered the other way."""
    rows, (_, base, second, _) = directions(), adapted.merged
    vector = write_vector(adapted.folder / "vector.safetensors", rows)
    keys = [*adapted.keys[:3], f"model.steering.vector={vector}", "model.steering.layer=0"]
    keys += [f"seats.{seat}.steering.strength={strength}" for seat, strength in enumerate([1.5, 0, 3, -1.5])]
    keys += [f"seats.2.adapter={adapted.folder / 'second'}", "seats.2.steering.layer=1", f"game.rounds={ROUNDS}"]
    models = [hooked(base, 0, 1.5 * rows[0]), base, hooked(second, 1, 3 * rows[1]), hooked(base, 0, -1.5 * rows[0])]
    return lora.Lineup(adapted.folder, keys, models)


def plan(lineup, engine):
    keys = ["reasoning=true", "reasoning_tokens=4", "games=1", "pairings=NNNN", "conditions=name", f"engine={engine}"]
    return make_plan(compose([*lineup.keys, *keys, f"out={lineup.folder / f'steered-{engine}'}"]))


def check_each_seat_equals_a_plain_hook(plan, engines, lineup):
    """In a game whose seats all start from one prompt, and then in what they score, sample and write."""
    import torch

    play_missing(register(plan), engines)
    run, gaps = plan.open(), []
    (key,) = run.journal
    game, chat = Game(run.prompts, key), plan.specs[0].checkpoint.chat
    for decisions in game.replay(run.journal.rounds(key)):
        for turn, decision, model in zip(game.turns(), decisions, lineup.merged, strict=True):
            prompt = Prompt(turn.messages, replies.opening(decision.reasoning))
            answers = chat.answers(prompt.opening, real.VALUES)
            tokens = chat.tokens(prompt, answers)
            with torch.no_grad():
                passes = [model(torch.tensor([[*tokens, *prefix]]), logits_to_keep=1) for prefix in answers.branches]
            logprobs = torch.cat([output.logits for output in passes], 1).double().log_softmax(-1)[..., answers.ids]
            gaps.append(answers.distribution(logprobs.numpy(), 1.0)[0][0] - decision.choices[0].probabilities)
    assert len(gaps) == ROUNDS * 4
    assert np.abs(gaps).max() < 1e-4
    lora.check_each_seat_equals_its_merged_weights(
        real.seats(engines, *lineup.keys, f"engine={plan.config.engine}"), lineup
    )
