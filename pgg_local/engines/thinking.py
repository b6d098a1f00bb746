"""Whether a model thinks before it answers, and the markers around its thought."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2

from pgg_local.config.schema import Model
from pgg_local.engines.template import CLOSES_BLOCK, PROBE, ChatTemplate, OpenThinkingError, ReplyStart, open_thinking
from pgg_local.errors import UserError


class Markers(NamedTuple):
    """The text before a thought, and that between the thought and the answer."""

    open: str
    close: str


# For the templates that cannot show a finished thought. The white space is used where they show no empty one either.
_FAMILIES = (
    Markers("<|channel>thought\n", "\n<channel|>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<think>\n", "\n</think>\n\n"),
)
_THOUGHT = "A thought, 7 of 6."
REASONING_NAME = re.compile(
    r"(?<!no)(?<!non)(?<!no[-_ ])(?<!non[-_ ])(think|reason)|\bR1\b|qwq|magistral|gpt-oss", re.IGNORECASE
)


class ThinkingTemplate(ChatTemplate):
    """A template with its thinking switched on. A reply starts inside the thought, which we open if it does not."""

    def __init__(self, model: Model, source: str, special: Mapping[str, str], vocabulary: Collection[str]) -> None:
        self._opening, self.close = model.thinking_open or "", model.thinking_close or ""
        self._vocabulary = vocabulary
        switches: dict[str, Any] = {"enable_thinking": True} if "enable_thinking" in source else {}
        if re.search(r"\bthinking is (not )?defined", source):  # DeepSeek V3.1
            switches["thinking"] = True
        if "[THINK]" in source and "reasoning_effort" in source:  # Mistral Medium and Large
            switches["reasoning_effort"] = "high"
        super().__init__(model.id, source, special, ({} if model.thinking is False else switches) | model.template_args)

    def _find_start(self) -> ReplyStart:
        """This also finds the markers: the user's where they are given, and otherwise the template's."""
        live = self.after_turn(1, 2)
        named = [family for family in _FAMILIES if family.open.strip() in self._opening]
        family = named[0] if named else _family_of(self.source, self._vocabulary)
        known = self._shown_markers(live) or (self._spaced(family) if family else Markers("", ""))
        opening = self._opening or known.open
        self.close = self.close or known.close or closing_of(opening)
        if not self.close and open_thinking(live + opening):
            raise UserError(
                f"the chat template of {self.name} leaves {open_thinking(live + opening)} open, and does not show what "
                "closes it. Set model.thinking_close, or turn thinking off with model.template_args.NAME=VALUE."
            )
        if not self.close:
            fix = "Leave out model.thinking, or give its markers with model.thinking_open and model.thinking_close."
            raise UserError(f"{self.name} shows no way to think. {fix}")
        first_marker = re.search(r"<[^<>]+>|\[[^\[\]]+\]", self.close)
        self.stop = first_marker[0] if first_marker else self.close.strip()
        if not (CLOSES_BLOCK.search(live) and live.rstrip().endswith(self.stop)):
            return ReplyStart(add="" if live.rstrip().endswith(opening.strip()) else opening)
        # The generation prompt ends with an empty thought, and the user's opening marker takes its place.
        if not self._opening:
            raise UserError(
                f"the chat template of {self.name} closes the thought itself. Set the variable that turns thinking "
                "on, with model.template_args.NAME=VALUE, or give the marker that opens one as model.thinking_open."
            )
        first = opening.strip() if opening.strip() in live else self.stop
        return ReplyStart(drop=live[live.rindex(first) :], add=opening)

    def _shown_markers(self, live: str) -> Markers | None:
        """The markers as the template writes them around the thought of a finished reply."""
        *asked, reply = self.as_dicts(PROBE[:3])
        reply |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        with suppress(jinja2.TemplateError, TypeError):
            text = self.probe(3, messages=[*asked, reply]).partition(PROBE[2].content)[0]
            before, thought, close = text.rpartition(PROBE[1].content)[2].partition(_THOUGHT)
            if thought and close.strip() and before.startswith(live):
                return Markers(before[len(live) :], close)
        return None

    def _spaced(self, family: Markers) -> Markers:
        """A family's markers, with the white space of the empty thought in a past reply, or with thinking off."""
        opener, closer = family.open.strip(), family.close.strip()
        switched_off = self.probe(2, enable_thinking=False).rpartition(PROBE[1].content)[2]
        for text in (self.after_turn(1, 4), switched_off):
            before, closed, after = text.rpartition(closer)
            _, opened, inside = before.rpartition(opener)
            if closed and opened and inside:
                return Markers(family.open, family.close.rstrip() + after)
            if closed:
                return Markers(opener, closer + after)
        return family


def _family_of(source: str, vocabulary: Collection[str]) -> Markers | None:
    """The family whose markers stand in a template, or else among a tokenizer's added tokens."""
    written = [family for family in _FAMILIES if any(marker.strip() in source for marker in family)]
    added = [family for family in _FAMILIES if family.close.strip() in vocabulary]
    return next(iter(written + added), None)


def closing_of(opening: str) -> str:
    """The end tag of a plain tag, as </plan> is of <plan>. It is empty for any other text."""
    tag = re.fullmatch(r"([<\[◁])([\w:]+[>\]▷])", opening.strip())
    return f"{tag[1]}/{tag[2]}" if tag else ""


def has_switch(template: ChatTemplate) -> bool:
    """Whether a template that is not thinking ends the thought itself, or heeds `enable_thinking`."""
    with suppress(jinja2.TemplateError, TypeError):
        closed = CLOSES_BLOCK.search(template.after_turn(1, 2))
        return bool(closed) or template.probe(2, enable_thinking=True) != template.probe(2)
    return False


def _must_think(template: ChatTemplate, model: Model, vocabulary: Collection[str]) -> bool:
    """Whether the model always thinks, though its template leaves the opening marker for it to write."""
    if "<|channel|>analysis" in template.source:
        return True
    if has_switch(template):
        return False
    with suppress(jinja2.TemplateError, TypeError):  # Mistral's tell it to think in their default system prompt.
        if "[THINK]" in template.probe(2, messages=[{"role": "user", "content": "?"}]):
            return True
    # Only a Hub id counts. A display name is the treatment, and a folder's name is no part of the experiment.
    return not model.is_local and bool(REASONING_NAME.search(model.id) and _family_of(template.source, vocabulary))


def open_template(
    model: Model, source: str, special_tokens: Mapping[str, str], vocabulary: Collection[str] = ()
) -> tuple[Model, ChatTemplate]:
    """The model's template, and the model with `thinking` decided and its markers filled in.

    `vocabulary` holds its added tokens. A model that must think and has `thinking=false` gets an empty thought.
    """
    template = None
    if not (model.thinks or model.thinking_open or model.thinking_close):
        with suppress(OpenThinkingError):
            template = ChatTemplate(model.id, source, special_tokens, model.template_args)
    if template and not _must_think(template, model, vocabulary):
        unused = sorted(key for key in model.model_dump() if key.startswith("thinking_"))
        if unused:
            raise UserError(f"model.{unused[0]} has no effect, as {model.id} does not think. Add model.thinking=true.")
    else:
        template = ThinkingTemplate(model, source, special_tokens, vocabulary)
        opening = template.start.add if template.start.add.strip() else None
        resolved = {"thinking": model.thinking is not False, "thinking_open": opening, "thinking_close": template.close}
        model = model.model_copy(update=resolved)
    template.answer_open = model.answer_open or ""
    return model, template
