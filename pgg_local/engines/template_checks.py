"""Caveats about a chat template that changes the treatment: what the model is told, and how it may answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pgg_local.caveats import Caveat
from pgg_local.config.files import bundled, read_yaml
from pgg_local.config.schema import Model
from pgg_local.engines.template import PROBE, THINKING_MARKER, ChatTemplate
from pgg_local.engines.thinking import REASONING_NAME, ThinkingTemplate, has_switch
from pgg_local.errors import UserError

_INTRODUCTION = r"(?:[Yy]ou are|[Yy]ou're|[Yy]our name is|call you|called|named|known as|I am)\s+(?!A[In]?\b)[A-Z]\w+"
_ROLES = {"system", "user", "assistant", "model", "human", "bot", "the"}
# In place of a stored run's special tokens, since its model's files need not be at hand.
_ANY_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}


def template_caveats(template: ChatTemplate, model: Model) -> Iterator[Caveat]:
    """What can be told from a model's template and its name, without its weights."""
    rendered = template.probe(len(PROBE))
    its_template = f"the chat template of {model.name}"
    naming = _naming(rendered, model)
    if naming:
        text = f"{its_template} adds “{naming}” to every prompt, so the model is told a name under no_name too."
        yield Caveat("Named by its template", f"{text} Remove that with model.template_args or model.chat_template.")
    if rendered.rfind(PROBE[0].content) > rendered.find(PROBE[2].content):
        text = "puts it in the last turn, so the rules and the label follow the history, as a reminder does."
        yield Caveat("Moving system prompt", f"{its_template} {text}")
    # A tab or a run of spaces is how a template's source is indented. No model's format has one before a reply.
    indentation = re.search(r"(\t|  )\s*$", template.start.add)
    if indentation:
        text = f"{its_template} puts {indentation[0]!r} before its past replies, so each answer starts with that too."
        fix = "If it is only the template's indentation, give a copy without it as model.chat_template."
        yield Caveat("Stray white space", f"{text} {fix}")
    if model.thinks:
        return
    if template.close:
        text = f"{model.name} is trained to think before every answer, and thinking=false gives it an empty thought."
        yield Caveat("No thinking", f"{text} That may not be how it would play.")
    # Once a template has closed an empty thought, asking the model cannot show that it would have thought.
    elif has_switch(template) and REASONING_NAME.search(f"{model.display_name} {model.id.rpartition('/')[2]}"):
        text = f"{model.name} has the name of a model that thinks, but its chat template switches that off."
        yield Caveat("No thinking", f"{text} If it should think, set model.thinking=true.")


def unrecorded_caveats(model: Model, headers: Sequence[Mapping[str, Any]]) -> Iterator[Caveat]:
    """The caveats of a model that an earlier release played, and that its journal's `headers` therefore lack."""
    by_first_release = any("played" not in header for header in headers)
    recorded = any("caveats" in header for header in headers)
    if model.scripted or not model.chat_template or (recorded and not by_first_release):
        return
    template: ChatTemplate | None = None
    with suppress(UserError):
        if model.thinking_close:
            template = ThinkingTemplate(model, model.chat_template, _ANY_TOKENS, ())
        else:
            template = ChatTemplate(model.name, model.chat_template, _ANY_TOKENS, model.template_args)
    if by_first_release and (not template or any(template.start)):
        text = f"an earlier release played {model.name}, and opened its answers elsewhere than its replies start."
        yield Caveat("Misplaced answers", f"{text} Play the run again in a new folder.")
    if recorded or not template:
        return
    yield from template_caveats(template, model)
    may_think = THINKING_MARKER.search(template.source) or REASONING_NAME.search(model.name)
    if may_think and not template.close and not has_switch(template):
        text = f"{model.name} may be trained to think, and answered at once. The release that played it did not ask"
        yield Caveat("No thinking", f"{text} how it would open its reply. Playing one game in a new folder does.")


def _naming(text: str, model: Model) -> str | None:
    """The words around a name in the text that the template adds of its own."""
    for message in PROBE:
        text = text.replace(message.content, "\n")
    own_names = re.findall(r"(?:^|/|\n)([^\W\d_]{3,})", f"{model.name}\n{model.display_name}".lower())
    names = "|".join(map(re.escape, sorted({*read_yaml(bundled("conf") / "masks.yaml")["names"], *own_names} - _ROLES)))
    pattern = rf"[^.\n]{{0,60}}(?:{_INTRODUCTION}|(?i:(?<![a-z])(?:{names})(?![a-z])))[^.\n]{{0,60}}"
    naming = re.search(pattern, re.sub(r"<[^<>\s]*>", "\n", text))  # Without the control tokens.
    return naming[0].strip() if naming else None
