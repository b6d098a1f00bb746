"""An estimate of how long a run plays, against how long its model takes to load.

The costs are worked out on paper for Llama 4 Maverick on 8 H100s, and are not measured.
"""

import math
from collections.abc import Iterator

from pgg_local.config.schema import Config, Model
from pgg_local.workflows.plan import Plan

_LOAD_MINUTES = (7, 20)
_PREFILL_TOKENS_PER_SECOND = 60_000
_BATCH = 256
_DECODE_STEP_SECONDS = (10 + 17 * (1 - math.exp(-_BATCH / 128)) + 0.03 * _BATCH) / 1000
# What a turn adds to a conversation. The rest of its prompt is in the cache.
_NEW_TOKENS = 100
# In the paper's logs Llama reasons for about 50 tokens, and Qwen for 95.
_REASONING_TOKENS = 75


def _round_seconds(config: Config, model: Model) -> float:
    """What one seat costs its engine in one round. A thought or a message is taken to fill its budget."""
    game = config.game
    answers = sum(game.players - 1 if stage in ("punish", "reward") else 1 for stage in game.stages)
    reasoning = min(_REASONING_TOKENS, config.reasoning_tokens or _REASONING_TOKENS) if config.reasoning else 0
    thought = (model.thinking_tokens or 0) if model.thinks else 0
    written = answers + len(game.stages) * (reasoning + thought) + (game.talk.tokens if "talk" in game.stages else 0)
    return len(game.stages) * _NEW_TOKENS / _PREFILL_TOKENS_PER_SECOND + written * _DECODE_STEP_SECONDS / _BATCH


def play_minutes(plan: Plan) -> float:
    """The estimated time of all the plan's games in one shard, once the models are loaded."""
    seconds = sum(_round_seconds(plan.config, model) for model in plan.seats if not model.scripted)
    return seconds * plan.config.game.rounds * sum(plan.cells.values()) / 60


def advice_on_shards(plan: Plan) -> Iterator[str]:
    """The number of shards beyond which each would load for longer than it plays.

    It is only for models on several GPUs. One GPU holds few games at once, and loads its model quickly.
    """
    if not any(model.gpu_count > 1 and not model.url for model in plan.seats):
        return
    minutes, (shortest, longest) = play_minutes(plan), _LOAD_MINUTES
    most = max(int(minutes / shortest), 1)
    about = "a minute or less" if minutes < 1.5 else f"about {minutes:,.0f} minutes"
    yield "\nAn estimate, on paper, at the speed of llama4 on 8 H100s:"
    yield f"  the games take {about} in all, and each shard first loads for {shortest} to {longest} minutes"
    asked = f", and you ask for {plan.config.shards}" if plan.config.shards > most else ""
    yield f"  more than shards={most} would mostly add loading{asked}"
