"""Checks of a loaded model: whether it would open its reply and end its number as we do for it, and its batch noise.

Every request here is cold: it leaves nothing in an engine's caches that a game could meet, so it changes no move.
"""

import logging
import re
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from pgg_local.caveats import Caveat
from pgg_local.engines.answers import Tokens, Values
from pgg_local.engines.base import SamplingRequest
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.template import THINKING_MARKER, open_thinking
from pgg_local.engines.thinking import closing_of

log = logging.getLogger(__name__)

# A tag such as <answer> or <|START_RESPONSE|>, or capitals in brackets such as [THINK], with the space around it.
_MARKER = re.compile(rf"\s*(?:[<◁【][^\s\d<>][^\n<>]*?[>▷】]|\[/?[A-Z][A-Z_ ]+\]|(?i:{THINKING_MARKER.pattern}))\s*")
# How a marker can start. The last is what a token decodes to if it holds only part of a character.
_BRACKETS = ("<", "[", "◁", "【", "\ufffd")
# Enough for a long marker that is spelt a letter at a time.
_MARKER_TOKENS = 40
# A model may copy these from the format that it is asked to reply in.
_PLACEHOLDERS = ("<integer>", "<text>")
# The share of answers in which the constraint may overrule the model, after their first token, without a warning.
# It is high because small models often waver there: SmolLM2-135M has 0.47 on the first prompt of Study 3.
_MOST_OVERRULED = 0.8
# Sequences beside a prompt, so that even a lone one is also read in company.
_COMPANY = (17, 40, 75)


def opening_caveats(model: LanguageModel, prompt: Prompt, values: Values, key: str) -> Iterator[Caveat]:
    """Where the model would reply to `prompt` otherwise than we make it. `key` is the config key of its seat."""
    chat = model.chat
    opened = model.model.thinking_open or ""
    if model.model.thinks:
        marker = _wanted_marker(model, Prompt(prompt.messages, thought=None))
        if marker and open_thinking(marker):
            yield _missing(model, "its thought", marker, f"Set {_setting(f'{key}.thinking_open', opened + marker)}.")
        unopened = chat.encode(chat.template.generation_prompt(prompt.messages))
        if opened and _first_text(model, unopened).startswith(("{", "`")):  # Which is the answer itself.
            text = f"{model.model.name} would answer at once, and thinks only because we open a thought for it."
            fix = f"It may not be trained to. If so, leave out {key}.thinking and its markers."
            yield Caveat("Forced thinking", f"{text} {fix}")
        prompt = prompt._replace(thought="Done.")  # Short, so that it fits any budget.
    marker = _wanted_marker(model, prompt._replace(opening=""))
    if marker:
        where = "its answer after a thought" if chat.template.close else "its reply"
        yield _missing(model, where, marker, _advice(model, marker, key))
    if isinstance(values, range):  # For words, `legal_mass` shows this.
        yield from _overruled(model, prompt, values)


def _first_text(model: LanguageModel, tokens: Tokens) -> str:
    """How the model's likeliest text starts. It is one token, unless that may be the start of a marker."""
    text = ""
    for budget in (1, min(_MARKER_TOKENS, model.engine.context - len(tokens))):
        written = model.engine.write_cold(SamplingRequest(tokens, 0, budget, variant=model.variant))
        if written is None:
            log.info("The engine of %s could not be asked how the model would open its reply.", model.model.name)
            break
        text = written.text
        if text.strip() and not text.lstrip().startswith(_BRACKETS):
            break
    return text


def _wanted_marker(model: LanguageModel, prompt: Prompt) -> str | None:
    """The marker with which the model would go on from `prompt`, with the white space around it."""
    marker = _MARKER.match(_first_text(model, model.chat.tokens(prompt)))
    return marker[0] if marker and marker[0].strip() not in _PLACEHOLDERS else None


def _missing(model: LanguageModel, where: str, marker: str, advice: str) -> Caveat:
    text = f"{model.model.name} would open {where} with {marker.strip()}, which we do not write,"
    return Caveat("Missing marker", f"{text} so it answers where it was not trained to. {advice}")


def _advice(model: LanguageModel, marker: str, key: str) -> str:
    """The keys that would have us write `marker`."""
    before_answer = _setting(f"{key}.answer_open", (model.model.answer_open or "") + marker)
    if model.chat.template.close:
        return f"Set {before_answer}."
    to_think = f"{key}.thinking=true {_setting(f'{key}.thinking_open', marker)}"
    if not closing_of(marker):
        to_think += f", and give the marker that ends a thought as {key}.thinking_close"
    if open_thinking(marker):
        return f"To let it think, set {to_think}."
    return f"Set {before_answer}. If the marker opens a thought instead, set {to_think}."


def _setting(key: str, text: str) -> str:
    """A key with its value, as it is typed in a shell."""
    escaped = text.replace("\n", "\\n")
    if escaped != escaped.strip():  # Without quotes of its own, the value would be trimmed.
        escaped = f'"{escaped}"'
    return f"{key}={shlex.quote(escaped)}"


def _overruled(model: LanguageModel, prompt: Prompt, values: range) -> Iterator[Caveat]:
    """Where the model wants no legal way to go on with a number that it has begun. `legal_mass` cannot show this."""
    chat = model.chat
    answers = chat.answers(prompt.opening, values, prompt.closing)
    longer = {chat.encode_afresh(f"1{character}")[-1] for character in "0123456789."}
    ids = sorted({*answers.ids, *longer})
    logprobs = model.engine.read_cold([[chat.tokens(prompt, answers)]], answers.prefixes, ids, model.variant)
    if logprobs is None:
        return
    shares = answers.overruled([dict(zip(ids, np.exp(row), strict=True)) for row in logprobs[0]], longer)
    total = sum(shares.values())
    if total > _MOST_OVERRULED:
        begun = max(shares, key=shares.__getitem__).strip()
        yield Caveat(
            "Overruled answers",
            f"in {total:.0%} of its answers to its first prompt, {model.model.name} begins a legal number and then "
            f"wants to go on in a way that is not legal, most often after “{begun}”. The constraint chooses for it "
            "there, and legal_mass, which covers only the first token, does not show that.",
        )


def batch_noise(model: LanguageModel, prompts: Sequence[Prompt], values: Values, temperature: float) -> float | None:
    """The widest spread of a prompt's expected answer: read alone, among the others, and after its cached start.

    A word counts as its place among `values`. It is None from an engine that cannot read cold.
    """
    engine, answers = model.engine, model.chat.answers(prompts[0].opening, values, prompts[0].closing)
    sequences = [model.chat.tokens(prompt, answers) for prompt in prompts]
    key = (model.variant, values, temperature, *map(tuple, sequences))
    if key not in engine.noise:
        company = [sequences[0][-length:] for length in _COMPANY]
        starts = [tokens[: 3 * len(tokens) // 4] for tokens in sequences]
        shapes = [[[company + sequences]], [[starts, sequences]], [[[tokens]] for tokens in sequences]]
        numbers = np.array(values if isinstance(values, range) else range(len(values)))
        means = []
        for shape in shapes:
            parts = [engine.read_cold(batches, answers.branches, answers.ids, model.variant) for batches in shape]
            readings = [part for part in parts if part is not None]
            if not readings:
                return None
            logprobs = np.concatenate(readings)[-len(sequences) :]
            means.append(answers.distribution(logprobs, temperature)[0] @ numbers)
        engine.noise[key] = float(f"{np.ptp(means, axis=0).max():.2g}")
    return engine.noise[key]
