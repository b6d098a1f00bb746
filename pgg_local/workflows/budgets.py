"""Open each seat's model, and fit the budgets for reasoning and thinking into its context."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pgg_local.config.schema import Config, Model
from pgg_local.engines.files.checkpoint import Checkpoint, open_checkpoint
from pgg_local.engines.pool import EngineSpec
from pgg_local.errors import UserError
from pgg_local.play import context
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from pgg_local.play.reasoning import SLACK


class _Measured(NamedTuple):
    seats: list[int]
    checkpoint: Checkpoint
    #: The tokens of its longest prompt, without the text that is freely written.
    prompt: int

    @property
    def room(self) -> int:
        return self.checkpoint.context - self.prompt


def engine_specs(
    config: Config, seats: Sequence[Model], cells: Iterable[Cell], reasoning: int | None, quick: bool
) -> tuple[dict[int, EngineSpec], int | None]:
    """The engine of each seat that has a language model, and the reasoning budget. An unset budget is what fits."""
    prompts, measured = Prompts(config), []
    for first, model in enumerate(seats):
        if not model.scripted and model not in seats[:first]:
            own = [seat for seat, other in enumerate(seats) if other == model]
            checkpoint, longest = open_checkpoint(model, quick), context.longest_prompts(prompts, cells, own)
            measured.append(_Measured(own, checkpoint, context.prompt_tokens(prompts.rules, longest, checkpoint.chat)))
    if config.reasoning and not reasoning:
        fitting = [context.largest_reasoning(config, each.room - _reserved(each)) for each in measured]
        reasoning = max(min([context.REASONING_TOKENS, *fitting]), context.LEAST_REASONING_TOKENS)
    specs: dict[int, EngineSpec] = {}
    for each in measured:
        history = each.prompt + context.written_tokens(config, reasoning)
        spec = with_thought(each.checkpoint, history)
        if spec.context > each.checkpoint.context:
            raise UserError(
                f"a game can take {spec.context:,} tokens, and the context of {each.checkpoint.model.id} holds "
                f"{each.checkpoint.context:,}. {_remedy(config, each, history, spec.context - history)} game.rounds."
            )
        specs |= dict.fromkeys(each.seats, spec)
    return specs, reasoning


def with_thought(checkpoint: Checkpoint, history: int) -> EngineSpec:
    """The spec for prompts of `history` tokens and a thought, whose budget is filled in if the model thinks."""
    if not (model := checkpoint.model).thinks:
        return EngineSpec(checkpoint, history)
    fitting = min(context.THINKING_TOKENS, checkpoint.context - history - SLACK)
    budget = model.thinking_tokens or max(fitting, context.LEAST_THINKING_TOKENS)
    model = model.model_copy(update={"thinking_tokens": budget})
    return EngineSpec(replace(checkpoint, model=model), history + budget + SLACK)


def _reserved(each: _Measured) -> int:
    """The tokens kept for a thought while the reasoning budget is chosen."""
    if not (model := each.checkpoint.model).thinks:
        return 0
    return (model.thinking_tokens or min(context.THINKING_TOKENS, max(each.room // 2, 0))) + SLACK


def _remedy(config: Config, each: _Measured, history: int, thought: int) -> str:
    if thought and (room := each.checkpoint.context - history - SLACK) > 0:
        return f"Set {config.seat_key(each.seats[0])}.thinking_tokens={room} or lower"
    if config.reasoning and (room := context.largest_reasoning(config, each.room - thought)) > 0:
        return f"Set reasoning_tokens={room} or lower"
    return "Lower game.talk.tokens or" if "talk" in config.game.stages else "Lower"
