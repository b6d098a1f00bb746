"""A game with every stage, among four families of thinking model: their real templates on small random weights."""

import numpy as np

import pgg_local
from pgg_local.config.compose import compose
from pgg_local.engines.messages import Prompt
from pgg_local.play import replies
from pgg_local.play.game import Game
from pgg_local.workflows.plan import make_plan
from pgg_local.workflows.run import play_missing, register
from tests.test_templates import real_templates

FAMILIES = ["qwen3", "deepseek_r1_distill", "gptoss", "gemma4"]


def plan(lineup, engine):
    """The seats also keep the lineup's adapters."""
    keys = [key for key in lineup.keys if not key.startswith("game.")]
    for seat, family in enumerate(FAMILIES):
        (template := lineup.folder / f"{family}.jinja").write_text(real_templates()[family], encoding="utf-8")
        keys.append(f"seats.{seat}.chat_template={template}")
    keys += ["model.thinking=true", "model.thinking_tokens=6", "reasoning=true", "reasoning_tokens=4"]
    keys += ["game.stages=talk,contribute,punish,reward", "game.talk.tokens=4", "game.rounds=2"]
    keys += ["games=1", "pairings=NNNN", "conditions=name", f"engine={engine}", f"out={lineup.folder / engine}"]
    return make_plan(compose(keys))


def check_each_answer_is_exact_given_its_thought(plan, engines, lineup):
    import torch

    play_missing(register(plan), engines)
    run, checked = plan.open(), 0
    (key,) = run.journal
    game = Game(run.prompts, key)
    for decisions in game.replay(run.journal.rounds(key)):
        for turn, decision in zip(game.turns() if game.stage != "talk" else [], decisions, strict=False):
            chat, answered = plan.specs[turn.seat].checkpoint.chat, {}
            for field, choice in zip(turn.fields, decision.choices, strict=True):
                opening = replies.opening(decision.reasoning, field.key, answered)
                prompt = Prompt(turn.messages, opening, "}" if field is turn.fields[-1] else ",", decision.thinking)
                answers = chat.answers(opening, field.values, prompt.closing)
                tokens = chat.encode_afresh(chat.text(prompt, answers))
                with torch.no_grad():
                    rows = [
                        lineup.merged[turn.seat](torch.tensor([[*tokens, *prefix]]), logits_to_keep=1).logits[0, -1]
                        for prefix in answers.branches
                    ]
                logprobs = torch.stack(rows).double().log_softmax(-1)[None, :, answers.ids].numpy()
                gap = np.abs(answers.distribution(logprobs, 1.0)[0][0] - choice.probabilities).max()
                assert gap < 1e-3, (gap, turn.round, turn.stage, turn.seat, field.key)
                answered[field.key], checked = choice.value, checked + 1
    assert checked == 2 * 4 * (1 + 3 + 3)
    frame, actions = pgg_local.load(plan.folder), pgg_local.load(plan.folder, table="actions")
    assert frame["thinking"].nunique() >= 6
    assert np.mean(frame["forced_close"]) > 0.5
    assert actions.query("stage == 'talk'")["text"].nunique() >= 6
