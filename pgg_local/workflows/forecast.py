"""What a run would take, as text: its tokens, memory and time, a sample prompt, and the games for a precision."""

import math
from collections.abc import Iterator
from pathlib import Path

from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.schema import Config, Model
from pgg_local.engines.messages import Prompt
from pgg_local.errors import UserError
from pgg_local.game.rules import seated
from pgg_local.play import replies
from pgg_local.play.design import GameKey, deciding_seats
from pgg_local.play.game import Turn
from pgg_local.play.prompts import Prompts
from pgg_local.play.trials import Trial
from pgg_local.store.load import load_decisions
from pgg_local.terminal import columns, transcript_text
from pgg_local.workflows.describe import describe, warn_of_templates
from pgg_local.workflows.doctor.diagnosis import require
from pgg_local.workflows.doctor.splitting import split
from pgg_local.workflows.plan import Plan

# These costs are worked out on paper for Llama 4 Maverick on 8 H100s, and are not measured.
_LOAD_MINUTES = (7, 20)
_PREFILL_TOKENS_PER_SECOND = 60_000
_BATCH = 256
_DECODE_STEP_SECONDS = (10 + 17 * (1 - math.exp(-_BATCH / 128)) + 0.03 * _BATCH) / 1000
# What a turn adds to a conversation. The rest of its prompt is in the cache.
_NEW_TOKENS = 100
# In the paper's logs Llama reasons for about 50 tokens, and Qwen for 95.
_REASONING_TOKENS = 75


def forecast(plan: Plan, rendered: bool = False) -> Iterator[str]:
    """The lines that `plan` prints. With `rendered`, the sample prompt is given as each model reads it."""
    config = plan.config
    require(diagnosis for spec in plan.specs.values() for diagnosis in split(spec.checkpoint.model))
    warn_of_templates(plan)
    yield from describe(plan)
    for key in ("conditions", "pairings", "wordings"):
        yield f"  {key}: {', '.join(getattr(config, key))}"
    yield f"  folder: {plan.folder}"
    for seat in config.distinct_seats:
        yield from _demands(plan, seat)
    yield from _advice_on_shards(plan)
    yield from _sample_prompts(plan, rendered)


def _deciding_models(plan: Plan) -> list[Model]:
    game = plan.config.game
    return [plan.seats[seat] for seat in deciding_seats(game.rules)] * (game.seat_count // game.players)


def _demands(plan: Plan, seat: int) -> Iterator[str]:
    """The hardware, tokens and memory that a seat's model takes."""
    model = plan.seats[seat]
    yield f"\n{model.id}\n  hardware: {model.hardware or f'{model.gpu_count} GPU, or the CPU'}"
    if seat not in plan.specs:
        return
    checkpoint, context = plan.specs[seat]
    tokens = context * _deciding_models(plan).count(model)
    yield f"  tokens: at most {context:,} in a conversation, {tokens * sum(plan.cells.values()):,} in all"
    per_token, weights = checkpoint.cache_bytes_per_token(), checkpoint.weight_bytes()
    if per_token:
        yield f"  cache: at most {_size(per_token * tokens)} for each game in flight, at 16 bits"
    if weights:
        yield f"  weights: {_size(weights)}"


def _sample_prompts(plan: Plan, rendered: bool) -> Iterator[str]:
    config = plan.config
    cell, prompts, reasoning = next(iter(plan.cells)), Prompts(config), "..." if config.reasoning else None
    key, trial = GameKey(*cell, 0), Trial(0.5, 0.5, reasoning=reasoning)
    turns = _turn_of_each_stage(prompts, key, trial)
    if isinstance(config.game, PublicGoodsSettings):
        # One turn shows all its texts: the contribution in round 2, or if there is no such round, the last of round 1.
        stage = "contribute" if config.game.played_rounds > 1 else turns[-1].stage
        turns = [turn for turn in turns if turn.stage == stage]
    # The first turn of each kind. Seats are of one kind if they have the same parameters, or with `rendered`, model.
    samples: dict[tuple[str, str], Turn] = {}
    for turn in turns:
        if not rendered:
            constants = prompts.rules.constants(turn.round)[turn.seat]
            parameters = [value for name, value in constants.items() if name not in ("seat", "role", "round")]
            samples.setdefault((turn.stage, repr(parameters)), turn)
        elif turn.seat in plan.specs:
            samples.setdefault((turn.stage, config.seats[turn.seat].model_dump_json()), turn)
    if not samples:
        raise UserError("--rendered shows a language model's chat template, and no seat has one at hand. Leave it out.")
    for turn in samples.values():
        seat = turn.seat
        title = f"\nA sample prompt: seat {seat} of {'/'.join(cell)} in round {turn.round}"
        if rendered:
            chat = plan.specs[seat].checkpoint.chat
            opening = replies.REASONING_OPENING if config.reasoning else replies.opening(None, turn.fields[0].key)
            prompt = Prompt(turn.messages, opening, thought="..." if config.seats[seat].thinks else "")
            yield f"{title}, as {chat.name} reads it.\n\n{chat.text(prompt)}"
        else:
            yield f"{title}.\n\n{transcript_text(turn.messages)}"


def _turn_of_each_stage(prompts: Prompts, key: GameKey, trial: Trial) -> list[Turn]:
    """Each seat's turn in each stage: that of round 2, which also shows the results, or else its first."""
    turns: dict[tuple[str, int], Turn] = {}
    for game in trial.stages(prompts, key):
        for seat in filter(game.is_asked, range(game.rules.players)):
            if game.round == 2 or (game.stage, seat) not in turns:
                turns[game.stage, seat] = game.turn(seat)
    return list(turns.values())


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GB" if count >= 2**30 else f"{count / 2**20:,.0f} MB"


def games_for_precision(folder: Path, precision: float) -> str:
    """How many games each cell of a pilot run needs for intervals of half-width `precision`."""
    from pgg_local.analysis.outcomes import CONTRIBUTION, default_outcome
    from pgg_local.analysis.precision import EXACT, games_needed

    decisions = load_decisions([folder])
    table = games_needed(decisions, precision)
    if table.empty:
        raise UserError(f"{folder} has no contrast to plan for. Play a pilot with at least two conditions.")
    outcome = default_outcome(decisions.iloc[0])
    unit = " points" if outcome.name == CONTRIBUTION else f" in {outcome.about}"
    shown = ["study", "wording", "pairing", "model", "seat", "condition", "baseline"]
    shown = [name for name in shown if name in shown[-2:] or table[name].nunique() > 1]
    rows = table.astype({"games_likely": "string", "games_needed": "string"})
    rows["half_width"] = table.half_width.map("{:.2f}".format).where(table.limited_by != "pilot")
    rows = rows[[*shown, "n", "half_width", "games_likely", "games_needed", "limited_by"]].fillna("-")
    notes = []
    if table.games_needed.notna().any():
        notes.append("games_needed allows for the pilot's error. A run with precision= stops by itself, often sooner.")
        notes.append(f"For ±{precision:g}{unit} wherever more games can give it: games={table.games_needed.max()}")
    if (table.limited_by == "wordings").any():
        notes.append("Where the limit is `wordings`, they disagree too much for more games to help. Add wordings.")
    if (table.limited_by == EXACT).any():
        notes.append("This run is exact, so more games add nothing. It is no pilot for games of more rounds.")
    elif table.n.min() < 20:
        notes.append(f"The pilot's smallest cell has {table.n.min()} of the 20 games that a fair guess needs.")
    return "\n".join([columns([list(rows.columns), *rows.to_numpy().tolist()]), "", *notes])


def _round_seconds(config: Config, model: Model) -> float:
    """What one seat costs its engine in one round. A thought or a message is taken to fill its budget."""
    game, rules = config.game, config.game.rules
    constants = seated(rules.constants(1))[0]
    answers = 0
    for question in rules.questions.values():
        tokens = 1
        if question.text and question.text.names <= rules.constant_names:
            tokens += int(question.text(constants))
        answers += tokens * (game.players - 1 if question.for_each_other else 1)
    reasoning = min(_REASONING_TOKENS, config.reasoning_tokens or _REASONING_TOKENS) if config.reasoning else 0
    thought = (model.thinking_tokens or 0) if model.thinks else 0
    written = answers + len(game.stages) * (reasoning + thought)
    return len(game.stages) * _NEW_TOKENS / _PREFILL_TOKENS_PER_SECOND + written * _DECODE_STEP_SECONDS / _BATCH


def _advice_on_shards(plan: Plan) -> Iterator[str]:
    """The number of shards beyond which each would load for longer than it plays.

    It is only for models on several GPUs. One GPU holds few games at once, and loads its model quickly.
    """
    if not any(model.gpu_count > 1 and not model.url for model in plan.seats):
        return
    seconds = sum(_round_seconds(plan.config, model) for model in _deciding_models(plan) if not model.scripted)
    minutes = seconds * plan.config.game.played_rounds * sum(plan.cells.values()) / 60
    shortest, longest = _LOAD_MINUTES
    most = max(int(minutes / shortest), 1)
    about = "a minute or less" if minutes < 1.5 else f"about {minutes:,.0f} minutes"
    yield "\nAn estimate, on paper, at the speed of llama4 on 8 H100s:"
    yield f"  the games take {about} in all, and each shard first loads for {shortest} to {longest} minutes"
    asked = f", and you ask for {plan.config.shards}" if plan.config.shards > most else ""
    yield f"  more than shards={most} would mostly add loading{asked}"
