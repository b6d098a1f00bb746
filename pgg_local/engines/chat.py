"""From a conversation to the tokens that the model reads.

This uses `tokenizers` and Jinja directly, because Transformers would import torch. Tests hold it equal to
`apply_chat_template`.
"""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from pgg_local.engines.answers import Answers, Tokens
from pgg_local.engines.messages import Message, Prompt
from pgg_local.errors import UserError

# Some templates print today's date, which would change every prompt overnight. This is Llama 3.1's own default.
_DATE = datetime(2024, 7, 26)
_PROBE = (
    Message("system", "Rules, 1 of 4."),
    Message("user", "Ask, 2 of 4?"),
    Message("assistant", '{"answer": 3}'),
    Message("user", "Ask again,\n4 of 4?"),
)
# Enough of an opening to fix how the answer after it is tokenised.
_OPENING_TAIL = 12


class _Generation(jinja2.ext.Extension):
    """The `{% generation %}` block, which marks text for training and changes none of it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(template: str, special_tokens: dict[str, str]) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {
        **special_tokens,
        "raise_exception": _refuse,
        "strftime_now": _DATE.strftime,
        "date_string": "26 Jul 2024",
        "enable_thinking": False,
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
    }
    return environment.from_string(template)


class Chat:
    """A model's chat template and tokenizer."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, template: str, special_tokens: dict[str, str], eos: Sequence[int]
    ) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.name = name
        self.eos = list(eos)
        self._tokenizer = tokenizer
        self._answers: dict[tuple[str, range], Answers] = {}
        self._added: list[Any] = list(tokenizer.get_added_tokens_decoder().values())
        #: Whether the system prompt opens the first user turn, for want of a system role.
        self.folds_system = False
        probe = self._check_template(template, special_tokens)
        self._boundary = self._find_boundary(probe)
        self._encode_turn = lru_cache(maxsize=32_768)(lambda text: self.encode_afresh(self._boundary + text))
        if self.encode(probe) != self.encode_afresh(probe):
            self._boundary = ""

    def _check_template(self, template: str, special_tokens: dict[str, str]) -> str:
        fix = "Choose an instruct model, or give a template with model.chat_template=FILE."
        problem = "it leaves out some of the messages"
        for folds_system in (False, True):
            self.folds_system = folds_system
            try:
                self._template = _compile(template, special_tokens)
                probe = self.render(_PROBE)
            except (jinja2.TemplateError, TypeError) as error:
                problem = str(error)
                continue
            if all(message.content in probe for message in _PROBE):
                break
        else:
            raise UserError(f"the chat template of {self.name} cannot hold a game: {problem}. {fix}")
        if probe.rfind("<think>") > probe.rfind("</think>") and probe.rfind("<think>") > probe.rfind("4 of 4"):
            raise UserError(f"the chat template of {self.name} leaves <think> open, so no answer can start. {fix}")
        return probe

    def _find_boundary(self, probe: str) -> str:
        """A control token between turns. The tokenizer never merges across it, so turns can be encoded one by one."""
        texts = [token.content for token in self._added]
        safe = [
            token.content
            for token in self._added
            if token.content in probe
            and not (token.lstrip or token.single_word or token.normalized)
            and sum(token.content in text for text in texts) == 1
        ]
        return str(max(safe, key=probe.count, default=""))

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation in the model's template, up to where its reply starts."""
        if self.folds_system and messages[0].role == "system":
            messages = [Message("user", f"{messages[0].content}\n\n{messages[1].content}"), *messages[2:]]
        return self._template.render(messages=[{"role": role, "content": content} for role, content in messages])

    def encode_afresh(self, text: str) -> Tokens:
        # The template writes the start token itself.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode(self, text: str) -> Tokens:
        """The same tokens as `encode_afresh`, for the cost of the turns not seen before."""
        if not self._boundary:
            return self.encode_afresh(text)
        start, *turns = text.split(self._boundary)
        tokens = self.encode_afresh(start) if start else []
        for turn in map(self._encode_turn, turns):
            tokens += turn
        return tokens

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def tokens(self, prompt: Prompt, answers: Answers | None = None) -> Tokens:
        return self.encode(self.render(prompt.messages) + (answers.stem(prompt.opening) if answers else prompt.opening))

    def answers(self, opening: str, values: range) -> Answers:
        key = (opening[-_OPENING_TAIL:], values)
        if key not in self._answers:
            self._answers[key] = Answers(self.encode_afresh, self.decode, self.eos[0], *key)
        return self._answers[key]

    def control_token_in(self, text: str) -> str | None:
        """The first control token that `text` spells out, and that the model would not read as text."""
        return next((token.content for token in self._added if token.special and token.content in text), None)
