"""Hold the tokens that we send against Transformers' own, and against those that the first release sent."""

from collections.abc import Sequence
from typing import Any

from pgg_local.engines.files.checkpoint import Checkpoint, open_checkpoint
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.template import ChatTemplate
from pgg_local.errors import UserError, first_line

# Transformers gives a template today's date, and takes no function in its place.
_FIXED_DATE = "{% macro strftime_now(format) %}{{ _dates[format] }}{% endmacro %}{{ '' }}"


def as_transformers_renders(reference: Any, template: ChatTemplate, messages: Sequence[Message]) -> str:
    """The generation prompt from Transformers' tokenizer `reference`, with our variables and our fixed date."""
    variables, dates = dict(template.variables), dict[str, str]()
    strftime = variables.pop("strftime_now")
    template.generation_prompt(messages, strftime_now=lambda format: dates.setdefault(format, strftime(format)))
    options = {"chat_template": _FIXED_DATE + template.source, "add_generation_prompt": True, "tokenize": False}
    return str(reference.apply_chat_template(template.as_dicts(messages), **variables | options, _dates=dates))


def check_tokens(checkpoint: Checkpoint, prompt: Prompt) -> None:
    """Refuse a model for which our text or token ids for `prompt` are not those of Transformers."""
    chat, reference, name = checkpoint.chat, checkpoint.reference, checkpoint.model.id
    template, ours = chat.template, chat.tokens(prompt)
    try:
        text = as_transformers_renders(reference, template, prompt.messages)
    except Exception as error:  # A template can raise anything.
        raise UserError(f"Transformers cannot render the chat template of {name}: {first_line(error)}.") from None
    text = text.removesuffix(template.start.drop) + template.start.add
    text += template.closed(prompt.thought) + prompt.opening
    theirs = list(reference(text, add_special_tokens=False, verbose=False)["input_ids"])
    if ours != theirs:
        at = next((at for at, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other), -1)
        raise UserError(
            f"our tokens for {name} differ from Transformers' own, at {chat.decode(ours[at:][:8])!r}. "
            "Check its tokenizer's files and its chat template."
        )
    if max(ours) >= checkpoint.architecture.get("vocab_size", 2**31):
        raise UserError(
            f"the tokenizer of {name} gives {chat.decode([max(ours)])!r} the id {max(ours)}, for which the model has "
            "no embedding. Use the tokenizer that it was trained with."
        )


def correction(checkpoint: Checkpoint, prompts: Sequence[Prompt]) -> str | None:
    """A sentence on how the first release's tokens for `prompts` differ from ours, if they do."""
    name, start = checkpoint.model.id, checkpoint.chat.template.start
    if checkpoint.chat.template.close:
        return f"That release gave {name} no thought before its answers."
    if any(start):
        return f"That release opened the answers of {name} elsewhere than its replies start: before {start.add!r}."
    try:
        then = open_checkpoint(checkpoint.model, quick=True).chat
    except UserError:  # That release could not play it at all.
        return None
    same = all(then.tokens(prompt) == checkpoint.chat.tokens(prompt) for prompt in prompts)
    return None if same else f"That release read only the tokenizer.json of {name}, and so sent other tokens."
