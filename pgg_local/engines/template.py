"""A model's chat template: from a conversation to the text that the model reads, up to where its reply starts."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple, NoReturn, TypeVar

import jinja2.ext

from pgg_local import sandbox
from pgg_local.engines.messages import Message
from pgg_local.errors import UserError, first_line

#: A conversation in which each message can be found again once it is rendered.
PROBE = (
    Message("system", "Rules, 1 of 6."),
    Message("user", "Ask, 2 of 6?"),
    Message("assistant", '{"answer": 3}'),
    Message("user", "Ask again,\n4 of 6?"),
    Message("assistant", '{"answer": 5}'),
    Message("user", "Ask once more, 6 of 6?"),
)
# Some templates print today's date, which would change every prompt overnight. This is Llama 3.1's own default.
_DATE = datetime(2024, 7, 26)
# gpt-oss's template would otherwise tell the model that it is ChatGPT, under every condition.
_IDENTITY = "You are a large language model."
# What templates see unless `model.template_args` says otherwise.
_VARIABLES = {"date_string": "26 Jul 2024", "enable_thinking": False, "model_identity": _IDENTITY}
#: A marker that opens or ends thinking, such as <think>, [/THINK], <|begin_of_thought|> or Gemma's <|channel>thought.
THINKING_MARKER = re.compile(
    r"[<\[◁][^\s<>\[\]]*(?:think|thought|reason)[^\s<>\[\]]*[>\]▷]|<\|channel>thought|<channel\|>", re.IGNORECASE
)
#: The end of a block, as in </think>, [/THINK], <channel|> and <|END_THINKING|>.
CLOSES_BLOCK = re.compile(r"(</[^<>]+>|\[/THINK\]|<\w+\|>|<\|end_(of_)?th\w+\|>)\s*$", re.IGNORECASE)
_FIX = "Choose an instruct model, or give a template with model.chat_template=FILE."
E = TypeVar("E", bound=sandbox.Deterministic)


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, *rest: Any, **options: Any) -> str:
    named = dict(zip(("separators", "sort_keys"), rest, strict=False))
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **named | options)


def _environment(kind: type[E], variables: Mapping[str, Any]) -> E:
    """An environment that renders as Transformers' does. It is our own, since Transformers would import torch."""
    environment = kind(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
    environment.globals |= {"tools": None, "documents": None, **variables}
    return environment


def open_thinking(text: str) -> str | None:
    """The marker of a thinking block that `text` leaves open."""
    markers: list[str] = THINKING_MARKER.findall(text)
    is_open = markers and not re.search(r"/|end|no_?think|<channel", markers[-1], re.IGNORECASE)
    return markers[-1] if is_open else None


class OpenThinkingError(UserError):
    """A template that opens a thought, so that no answer can start until that is closed."""


class ReplyStart(NamedTuple):
    """How a template's generation prompt must change, so that the reply starts where finished replies do."""

    drop: str = ""
    add: str = ""


class ChatTemplate:
    """A template that has been shown to hold a game, and to give a place where an answer can start."""

    #: For a model that thinks: the text between a thought and its answer, and the marker in it that ends the thought.
    close = stop = ""
    #: What the user has us write just before each answer.
    answer_open = ""
    #: Whether the system prompt opens the first user turn, for want of a system role.
    folds_system = False
    _takes_parts = False

    def __init__(self, name: str, source: str, special_tokens: Mapping[str, str], arguments: Mapping[str, Any]) -> None:
        self.name, self.source, self.variables = name, source, {**_VARIABLES, **arguments}
        variables = {**special_tokens, **self.variables}
        # A `generation` block marks text for training, and changes none of it.
        code = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        code = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", code)
        with self._rendering():
            self._bounded = sandbox.compile_bounded(_environment(sandbox.Bounded, variables), code)
            self._find_message_form()
            self.start = self._find_start()
            self._template = _environment(sandbox.Deterministic, variables).compile_template(code)
        unread = sorted(key for key in arguments if key not in source)
        if unread:
            raise UserError(f"the chat template of {name} never reads {unread[0]}. Check model.template_args.")

    @contextmanager
    def _rendering(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # A template can raise whatever the methods of its values can.
            problem = f"{str(error).rstrip('.'):.200}"
            raise UserError(f"the chat template of {self.name} cannot hold a game: {problem}. {_FIX}") from None

    def _find_message_form(self) -> None:
        """Find how the template takes messages: with or without a system role, and as text or as a list of parts."""
        problems: list[object] = []
        for takes_parts, folds_system in itertools.product((False, True), repeat=2):
            self._takes_parts, self.folds_system = takes_parts, folds_system
            try:
                text = self.probe(len(PROBE))
                if all(message.content in text for message in PROBE):
                    return
                problems.append("it leaves out some of the messages")
            except (jinja2.TemplateError, TypeError, AttributeError) as error:
                problems.append(error)
        _refuse(problems[1])

    def _find_start(self) -> ReplyStart:
        start = self._reply_start(1)
        if start != self._reply_start(3):
            _refuse("it starts the first reply otherwise than later ones")
        self._refuse_open_thinking(self.after_turn(1, 2) + start.add)
        return start

    def _refuse_open_thinking(self, start: str) -> None:
        if open_thinking(start) or self.variables["enable_thinking"]:
            opened = open_thinking(start) or "thinking"
            raise OpenThinkingError(f"the chat template of {self.name} leaves {opened} open, so no answer can start.")

    def _reply_start(self, turn: int) -> ReplyStart:
        """Compare the generation prompt after a user's turn with what precedes a finished reply to that turn."""
        live = self.after_turn(turn, turn + 1)
        past = last = self.after_turn(turn, turn + 3)
        with suppress(jinja2.TemplateError):  # Some refuse a conversation that ends with a reply.
            last = self.after_turn(turn, turn + 2)
        self._refuse_open_thinking(live)
        # An empty thinking block that only the latest finished reply gets is for training, and no sign of thinking.
        if last.startswith(live) and not (live == past and THINKING_MARKER.search(last[len(live) :])):
            return ReplyStart(add=last[len(live) :])
        if past.startswith(live):
            return ReplyStart(add=past[len(live) :])
        if "".join(live.split()) == "".join(past.split()):  # They differ only in white space.
            return ReplyStart(drop=live, add=past)
        closed = CLOSES_BLOCK.search(live)  # They differ by an empty thought, as a hybrid model's do.
        if closed and (live.startswith(past.rstrip()) or past.rstrip().endswith(closed[1])):
            return ReplyStart()
        raise UserError(
            f"the chat template of {self.name} opens a reply with {live[-80:]!r}, and a finished one with "
            f"{past[-80:]!r}, so it is not known where an answer starts. If it opens a thought, give "
            "model.thinking_open and model.thinking_close. Otherwise give a template with model.chat_template=FILE."
        )

    def probe(self, count: int, **variables: Any) -> str:
        """The first `count` messages of `PROBE`, with the template's own generation prompt if a reply is due."""
        values = {"messages": self.as_dicts(PROBE[:count]), "add_generation_prompt": count % 2 == 0, **variables}
        return sandbox.render_bounded(self._bounded, values)

    def after_turn(self, turn: int, count: int) -> str:
        """In `probe(count)`, the text between the user's message number `turn` and the reply to it."""
        text = self.probe(count).partition(PROBE[turn + 1].content)[0]
        return text.rpartition(PROBE[turn].content)[2].rpartition(PROBE[0].content)[2]

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse a template that cuts, drops or loops on the messages of a real game, though it passed `PROBE`."""
        with self._rendering():
            values = {"messages": self.as_dicts(messages), "add_generation_prompt": True}
            text = " ".join(sandbox.render_bounded(self._bounded, values, scale=len(messages) // 2).split())
            for content, count in Counter(" ".join(message.content.split()) for message in messages).items():
                if text.count(content) < count:
                    _refuse(f"it cuts or leaves out the message that starts {content[:30]!r}")

    def as_dicts(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """The messages in the form that the template takes."""
        if self.folds_system and messages[0].role == "system":
            messages = [Message("user", f"{messages[0].content}\n\n{messages[1].content}"), *messages[2:]]
        if self._takes_parts:
            return [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in messages]
        return [{"role": role, "content": content} for role, content in messages]

    def generation_prompt(self, messages: Sequence[Message], **variables: Any) -> str:
        """The conversation as Transformers' `apply_chat_template` ends it."""
        with self._rendering():
            return self._template.render(messages=self.as_dicts(messages), add_generation_prompt=True, **variables)

    def as_transformers_renders(self, reference: Any, messages: Sequence[Message]) -> str:
        """The generation prompt from Transformers' tokenizer `reference`, with our variables and our fixed date."""
        # Transformers gives a template today's date, and takes no function in its place. So a macro looks up ours.
        dates: dict[str, str] = {}
        self.generation_prompt(messages, strftime_now=lambda format: dates.setdefault(format, _DATE.strftime(format)))
        source = "{% macro strftime_now(format) %}{{ _dates[format] }}{% endmacro %}{{ '' }}" + self.source
        options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False, "_dates": dates}
        try:
            return str(reference.apply_chat_template(self.as_dicts(messages), **self.variables | options))
        except Exception as error:  # A template can raise anything.
            problem = first_line(error)
            raise UserError(f"Transformers cannot render the chat template of {self.name}: {problem}.") from None

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the model's reply starts."""
        return self.generation_prompt(messages).removesuffix(self.start.drop) + self.start.add

    def closed(self, thought: str | None) -> str:
        """A thought, and all that stands between it and the answer. With None, the model is yet to think."""
        if thought is None:
            return ""
        if not self.close:
            return self.answer_open
        return (thought.rstrip() if self.close[0].isspace() else thought) + self.close + self.answer_open
