"""A small tokenizer, and an engine whose behaviour a test plants. Everything above `Engine.read` stays real."""

import json
from concurrent.futures import Future
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pgg_local.config.files import bundled
from pgg_local.engines.base import Engine
from pgg_local.engines.messages import Completion
from pgg_local.engines.scheduling import on_caller_thread
from pgg_local.play.game import Choice, Decision

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def small_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [path.read_text(encoding="utf-8") for path in sorted((bundled("conf") / "wording").iterdir())]
    tokenizer.train_from_iterator(texts + ['assistant user system {"reasoning": "a", "contribution": 1}'] * 9, trainer)
    return tokenizer


def write_model(folder, template=CHATML, **config):
    """A model folder with everything but weights."""
    folder.mkdir(parents=True, exist_ok=True)
    small_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    shapes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 32}
    shapes |= {"intermediate_size": 64, "vocab_size": 900}
    config = {"model_type": "llama", "max_position_embeddings": 16384, **shapes, **config}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def decisions(*contributions, reasoning=None):
    return [Decision((Choice(value),), reasoning=reasoning) for value in contributions]


def answered(*answer):
    """What `Supervised.ask` gives, once the process has answered."""
    future = Future()
    future.set_result(answer)
    return future


def by_text(text):
    """A distribution over 0 to 10 that changes with every character of the prompt."""
    return np.random.default_rng(list(text.encode())).dirichlet(np.ones(11))


def by_text_among(*answers):
    """A behaviour like `by_text`, over any numbers and words."""
    return lambda text: dict(zip(answers, np.random.default_rng(list(text.encode())).random(len(answers)), strict=True))


class PlantedEngine(Engine):
    """`behaviour(text)` gives the weight of each answer, and `writer(text, seed)` what it writes.

    The weights are a list for the numbers from 0 up, or a dict of any numbers and words.
    """

    def __init__(self, spec, behaviour=by_text, writer=lambda text, seed: f'seed {seed % 1000}"', capacity=10**6):
        details = {"engine": "planted", "device": "cpu", "dtype": "float32"}
        super().__init__(spec.checkpoint.chat, spec.context, capacity, details)
        self.behaviour, self.writer = behaviour, writer
        self.batches, self.closed, self.revision = [], False, spec.checkpoint.model.revision

    async def read_async(self, *arguments):
        return await on_caller_thread(self.read_wanted)(*arguments)

    async def constrain_async(self, *arguments):
        return await on_caller_thread(self.constrain)(*arguments)

    async def write_async(self, *arguments):
        return await on_caller_thread(self.write)(*arguments)

    def read_cold(self, *_):
        """It refuses, so that `batches` has only what the games asked."""

    write_cold = read_cold

    def read_wanted(self, prompts, wanted, variant):
        ids = sorted({token for tokens in wanted.values() for token in tokens})
        table = self.read(prompts, list(wanted), ids, variant)
        return {prefix: table[:, at, np.searchsorted(ids, wanted[prefix])] for at, prefix in enumerate(wanted)}

    def read(self, prompts, prefixes, ids, adapter=None):
        texts = [self.chat.decode(prompt) for prompt in prompts]
        self.batches.append(texts)
        given = map(self.behaviour, texts)
        weights = [each if isinstance(each, dict) else dict(enumerate(each)) for each in given]
        closing = "," if any(self.chat.decode([token]).endswith(",") for token in ids) else "}"
        table = np.empty((len(prompts), len(prefixes), len(ids)))
        # Where the tokenizer joins the opening's last space to an answer, that space is not yet in the prompt.
        kinds = [("" if text.endswith(" ") else " ", *each) for text, each in zip(texts, weights, strict=True)]
        for kind in set(kinds):
            rows = [row for row, each in enumerate(kinds) if each == kind]
            stacked = np.array([list(weights[row].values()) for row in rows], float)
            spellings = [f"{kind[0]}{json.dumps(answer)}{closing}" for answer in kind[1:]]

            def mass(tokens, stacked=stacked, spellings=spellings):
                start = self.chat.decode(list(tokens))
                return stacked[:, [spelling.startswith(start) for spelling in spellings]].sum(axis=1)

            for at, prefix in enumerate(prefixes):
                # A tiny floor, as a real model has, so that no prefix is impossible.
                following = np.array([mass((*prefix, token)) for token in ids]).T + 1e-30
                table[rows, at] = np.log(following / following.sum(axis=1, keepdims=True))
        return table

    def constrain(self, requests, answers, temperature):
        logprobs = self.read([request.tokens for request in requests], answers.branches, answers.ids)
        rows = zip(requests, answers.distribution(logprobs, temperature)[0], strict=True)
        places = [np.random.default_rng(request.seed).choice(len(row), p=row) for request, row in rows]
        spellings = [f"{answers.lead}{json.dumps(answers.values[place])}{answers.closing}" for place in places]
        return list(map(self.chat.encode_afresh, spellings))

    def write(self, requests, temperature, stop):
        completions = []
        for request in requests:
            text = self.writer(self.chat.decode(request.tokens), request.seed)
            if stop and stop in text:
                text = text[: text.index(stop) + len(stop)]
            tokens = self.chat.encode_afresh(text)
            if len(tokens) > request.budget:
                completions.append(Completion(self.chat.decode(tokens[: request.budget]), request.budget, "length"))
            else:
                completions.append(Completion(text, len(tokens), "stop" if stop and stop in text else "eos"))
        return completions

    def close(self):
        self.closed = True
