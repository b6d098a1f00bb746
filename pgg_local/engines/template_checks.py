"""Warnings about a chat template that changes the treatment: what the model is told, and how it may answer."""

import re
from collections.abc import Iterator
from contextlib import suppress

from pgg_local.config.files import bundled, read_yaml
from pgg_local.config.schema import Model
from pgg_local.engines.template import PROBE, ChatTemplate
from pgg_local.engines.thinking import ThinkingTemplate, has_switch, is_named_for_reasoning
from pgg_local.errors import UserError

_CONTROL_TOKEN = re.compile(r"<[^<>\s]*>")
_INTRODUCTION = r"(?:[Yy]ou are|[Yy]ou're|[Yy]our name is|call you|called|named|known as|I am)\s+(?!A[In]?\b)[A-Z]\w+"
_THINKING = re.compile(r"think|thought|reasoning[ _](content|effort|strength)", re.IGNORECASE)
_ROLES = {"system", "user", "assistant", "model", "human", "bot", "the"}


def template_warnings(template: ChatTemplate, model: Model, has_thinking_token: bool = False) -> Iterator[str]:
    text = template.probe(len(PROBE))
    if naming := _naming(text, model):
        yield (
            f"Named by its template: the chat template of {model.name} adds “{naming}” to every prompt, so the model "
            "is told a name under no_name too. Remove that with model.template_args or model.chat_template."
        )
    if text.rfind(PROBE[0].content) > text.find(PROBE[2].content):
        yield (
            f"Moving system prompt: the chat template of {model.name} puts it in the last turn, so the rules and the "
            "label follow the history, as a reminder does."
        )
    if template.close:
        if not model.thinks:
            yield (
                f"No thinking: {model.name} is trained to think before every answer, and thinking=false gives it an "
                "empty thought. That may not be how it would play."
            )
        return
    by_vocabulary = has_thinking_token and "instruct" not in model.name.lower()
    may_think = by_vocabulary or _THINKING.search(template.source) or is_named_for_reasoning(model)
    if may_think and not has_switch(template):
        yield (
            f"No thinking: {model.name} may be trained to think before it answers, and its chat template has no "
            "enable_thinking switch. Here it answers at once. If it should think, set model.thinking=true."
        )


def stored_template_warnings(model: Model, by_first_release: bool) -> Iterator[str]:
    """The warnings for a model of a stored run, whose files need not be at hand."""
    tokens = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}
    template: ChatTemplate | None = None
    with suppress(UserError):
        if model.thinking_close:
            template = ThinkingTemplate(model, model.chat_template or "", tokens, ())
        else:
            template = ChatTemplate(model.name, model.chat_template or "", tokens, model.template_args)
        yield from template_warnings(template, model)
    if by_first_release and (not template or any(template.start)):
        yield (
            f"Misplaced answers: an earlier release played {model.name}, and opened its answers elsewhere than its "
            "replies start. Play the run again in a new folder."
        )


def _naming(text: str, model: Model) -> str | None:
    """The words around a name in the text that the template adds of its own."""
    for message in PROBE:
        text = text.replace(message.content, "\n")
    lists = read_yaml(bundled("conf") / "masks.yaml")
    own = {word.lower() for word in re.findall(r"(?:^|/|\n)([^\W\d_]{3,})", f"{model.name}\n{model.display_name}")}
    names = "|".join(map(re.escape, sorted({*lists["names"], *own} - _ROLES)))
    pattern = rf"[^.\n]{{0,60}}(?:{_INTRODUCTION}|(?i:(?<![a-z])(?:{names})(?![a-z])))[^.\n]{{0,60}}"
    return found[0].strip() if (found := re.search(pattern, _CONTROL_TOKEN.sub("\n", text))) else None
