"""The legal answers as a tree of tokens, and the exact distribution of sampling under it."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from outlines_core import Index, Vocabulary

from pgg_local.errors import RunError, UserError

Tokens = list[int]
Prefix = tuple[int, ...]
Floats = NDArray[np.float64]
#: The legal answers to one question: whole numbers, or words.
Values = range | tuple[str, ...]
#: What to ask of an engine: the tokens whose log-probabilities are wanted after each prefix of an answer.
Wanted = Mapping[Prefix, Tokens]
#: Its reply: after each prefix, the raw log-probabilities [prompt, wanted token].
Readings = Mapping[Prefix, Floats]

# Below vLLM's limit of 1,024 tokens that may be allowed at one step.
_MOST_VALUES = 1001
# Outlines counts every way to spell a number, and the ways multiply with its digits.
_LARGEST_FOR_OUTLINES = 100


def checked(legal: Floats) -> Floats:
    """Log-probabilities [prompt, legal token], unless they are such that no answer can be drawn from them."""
    if not (legal <= 1e-3).all() or not np.isfinite(legal.max(axis=1)).all():
        raise RunError("the model gave NaN or impossible log-probabilities. If it runs in float16, try bfloat16")
    # Row by row in memory, so that NumPy sums a row in the same order however many others there are.
    return np.ascontiguousarray(legal)


def _split_opening(encode: Callable[[str], Tokens], opening: str, answers: list[Tokens]) -> tuple[int, str]:
    """How many tokens of every answer are the opening's, and the end of the opening that they leave to the answer.

    Some vocabularies join the space to the number or the quote, and then it belongs to the answer.
    """
    for end in range(len(opening), 0, -1):
        stem = encode(opening[:end])
        if all(tokens[: len(stem)] == stem for tokens in answers):
            return len(stem), opening[end:]
    raise UserError("this model's tokenizer does not split an answer from its opening. Choose another model.")


class Answers:
    """The ways to finish `opening` with one of `values`, spelt as JSON, and `closing`.

    Each answer is tokenised whole, as the model saw such text in training, and the opening's tokens stay in the prompt.
    For the numbers from 0 or 1 up to at most 100, Outlines adds every other spelling that the same tokens allow.
    Words and other ranges have only the tokenizer's own spelling.
    """

    def __init__(
        self,
        encode: Callable[[str], Tokens],
        decode: Callable[[Tokens], str],
        eos: int,
        opening: str,
        values: Values,
        closing: str = "}",
    ) -> None:
        if not 1 <= len(values) <= _MOST_VALUES:
            raise UserError(f"a question needs 1 to {_MOST_VALUES:,} legal answers, and this has {len(values):,}.")
        self.values, self.closing, self.eos = values, closing, eos
        self.are_words = not isinstance(values, range)
        whole = [encode(opening + json.dumps(value, ensure_ascii=False) + closing) for value in values]
        shared, self.lead = _split_opening(encode, opening, whole)
        self._decode, self._stem_tokens = decode, whole[0][:shared]
        self.ids = sorted({token for tokens in whole for token in tokens[shared:]})
        #: The tokens of each whole answer, with its place among `values`.
        self.paths = {tuple(tokens[shared:]): place for place, tokens in enumerate(whole)}
        #: The regular expression and the automaton, where Outlines is used.
        self.pattern: str | None = None
        self.index: Index | None = None
        if isinstance(values, range) and values.start in (0, 1) and values[-1] <= _LARGEST_FOR_OUTLINES:
            self.paths = self._outlines_paths(values)
        if len(set(self.paths.values())) != len(values):
            limits = f"from {values[0]} to {values[-1]}"
            raise UserError(f"this model's tokenizer cannot spell every answer {limits}. Choose another model.")
        self.longest = max(map(len, self.paths))
        #: The legal tokens after each prefix of an answer, ascending. A prefix comes before those that extend it.
        self.tree: dict[Prefix, Tokens] = {}
        for path in sorted(self.paths):
            for depth, token in enumerate(path):
                legal = self.tree.setdefault(path[:depth], [])
                if token not in legal[-1:]:
                    legal.append(token)
        #: The part of the tree that a score needs: its root, and where the model has a choice. The legal mass of words
        #: is that of the whole answer, so they need all of it.
        self.branching = {
            prefix: legal for prefix, legal in self.tree.items() if self.are_words or not prefix or len(legal) > 1
        }
        self.prefixes, self.branches = list(self.tree), list(self.branching)

    @cached_property
    def positions(self) -> list[Prefix]:
        """The prefixes that a model must read for a score: `branches`, and those that lead to one."""
        needed = {branch[:length] for branch in self.branches for length in range(len(branch) + 1)}
        return [prefix for prefix in self.tree if prefix in needed]

    @property
    def first_choice(self) -> int:
        """The place among `positions` where the model first has a choice. A word's opening quote gives it none."""
        return next(place for place, prefix in enumerate(self.positions) if len(self.tree[prefix]) > 1)

    @cached_property
    def texts(self) -> dict[int, str]:
        """The text of each of `ids`. It is decoded after the opening, since sentencepiece drops a space at a start."""
        start = len(self._decode(self._stem_tokens))
        return {token: self._decode([*self._stem_tokens, token])[start:] for token in self.ids}

    def _spelt(self, tokens: Prefix) -> str:
        return "".join(self.texts.get(token, f"<token {token}>") for token in tokens)

    def _outlines_paths(self, values: range) -> dict[Prefix, int]:
        """Every spelling that Outlines allows with our tokens. There are none if one leads to a dead end."""
        # Longest first: Outlines stops a choice at its first match, so 1 would hide 10.
        self.pattern = f"{self.lead}({'|'.join(map(str, sorted(values, reverse=True)))}){re.escape(self.closing)}"
        places = {f"{self.lead}{value}{self.closing}": place for place, value in enumerate(values)}
        vocabulary: dict[str, list[int]] = {}
        for token, text in self.texts.items():
            vocabulary.setdefault(text, []).append(token)
        try:
            self.index = index = Index(self.pattern, Vocabulary(self.eos, vocabulary))
        except ValueError:
            return {}
        paths: dict[Prefix, int] = {}
        unfinished: list[tuple[Prefix, int]] = [((), index.get_initial_state())]
        while unfinished:
            prefix, state = unfinished.pop()
            if index.is_final_state(state):
                paths[prefix] = places[self._spelt(prefix)]
                continue
            allowed = sorted(index.get_allowed_tokens(state) or [], reverse=True)
            if not allowed:
                return {}
            unfinished += [((*prefix, token), index.get_next_state(state, token)) for token in allowed]
        return paths

    def stem(self, opening: str) -> str:
        """The part of an opening that goes into the prompt."""
        return opening.removesuffix(self.lead)

    def is_whole(self, tokens: Sequence[int]) -> bool:
        return tuple(tokens) in self.paths

    def value_of(self, tokens: Sequence[int]) -> int | str:
        """The value of sampled tokens, which may end the turn. "1" may start "10", so only a closed answer counts."""
        path = tuple(token for token in tokens if token != self.eos)
        if path not in self.paths:
            text = self._spelt(path)[:40]
            raise RunError(f"the engine answered {text!r}, which is cut off or ignores the constraint")
        return self.values[self.paths[path]]

    def _sum_over_paths(self, steps: Mapping[Prefix, Floats]) -> Floats:
        """The chance [prompt, value], from that of each legal token after some prefixes. Other steps are certain."""
        count = len(steps[()])
        reached: dict[Prefix, Floats] = {(): np.ones(count)}
        for prefix, tokens in self.tree.items():
            chance, step = reached.pop(prefix), steps.get(prefix)
            for place, token in enumerate(tokens):
                reached[(*prefix, token)] = chance if step is None else chance * step[:, place]
        totals = np.zeros((count, len(self.values)))
        for path, place in self.paths.items():
            totals[:, place] += reached[path]
        return totals

    def score(self, readings: Readings, temperature: float) -> tuple[Floats, Floats]:
        """Probabilities in the order of `values`, and the legal mass, from the readings of `branching`.

        The legal mass of numbers is that of the first token. For words that token is often just the quote, so theirs
        is that of the whole answer.
        """
        legal = {prefix: checked(logprobs) for prefix, logprobs in readings.items()}
        steps = {}
        for prefix, logprobs in legal.items():
            if temperature == 0:
                weights = np.eye(logprobs.shape[1])[logprobs.argmax(axis=1)]
            else:
                weights = np.exp((logprobs - logprobs.max(axis=1, keepdims=True)) / temperature)
            steps[prefix] = weights / weights.sum(axis=1, keepdims=True)
        legal_mass = self.whole_mass(legal) if self.are_words else np.exp(legal[()]).sum(axis=1)
        # Rounding in fp32 can lift the sum a hair over 1.
        return self._sum_over_paths(steps), np.minimum(legal_mass, 1.0)

    def distribution(self, logprobs: Floats, temperature: float) -> tuple[Floats, Floats]:
        """`score`, from one table of raw log-probabilities [prompt, `branches`, `ids`]."""
        columns = {prefix: np.searchsorted(self.ids, legal) for prefix, legal in self.branching.items()}
        readings = {prefix: logprobs[:, place, columns[prefix]] for place, prefix in enumerate(columns)}
        return self.score(readings, temperature)

    def whole_mass(self, readings: Readings) -> Floats:
        """The unconstrained chance of a whole legal answer, from the readings of the whole `tree`."""
        steps = {prefix: np.exp(checked(logprobs)) for prefix, logprobs in readings.items()}
        return np.asarray(self._sum_over_paths(steps).sum(axis=1))

    def overruled(self, chances: Sequence[Mapping[int, float]], longer: Collection[int]) -> dict[str, float]:
        """For each begun answer, such as "1", the chance that the constraint first overrules the model just after it.

        `chances` has each token's unconstrained probability after each of `prefixes`. Where several tokens are legal,
        any other counts. Where only one is, the number is settled, unless the model wants one of the `longer` tokens.
        """
        reached: dict[Prefix, float] = {(): 1.0}
        shares: dict[str, float] = {}
        for (prefix, legal), chance in zip(self.tree.items(), chances, strict=True):
            mass, begun = sum(chance[token] for token in legal), self._spelt(prefix)
            illegal = 1 - mass if len(legal) > 1 else sum(chance[token] for token in longer if token not in legal)
            if not begun.strip():  # That is for `legal_mass` to report.
                illegal = 0.0
            shares[begun] = shares.get(begun, 0.0) + reached[prefix] * illegal
            for token in legal:
                reached[(*prefix, token)] = reached[prefix] * (1 - illegal) * (chance[token] / mass if mass else 0.0)
        return shares
