"""Checks that every real engine must pass, against a plain fp32 forward pass that shares no code with it."""

import asyncio
from functools import cache

import numpy as np
from scipy import stats

from pgg_local.config.compose import compose
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.scheduling import run_async
from pgg_local.play import replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game
from pgg_local.play.prompts import Prompts
from pgg_local.workflows.plan import make_plan
from tests.fakes import decisions

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VALUES = range(11)
SHORT = Prompt((Message("system", "Give 0 to 10."), Message("user", "Go.")), replies.opening(None))


class Blocking:
    """A language model that is asked a batch at a time. All else is its engine's."""

    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model.engine, name)

    @staticmethod
    def _all(ask, *lists):
        async def ask_all():
            return await asyncio.gather(*map(ask, *lists))

        return run_async(ask_all())

    def score(self, prompts, values, temperature):
        return self._all(lambda prompt: self.model.score(prompt, values, temperature), prompts)

    def whole_mass(self, prompts, values):
        return self._all(lambda prompt: self.model.whole_mass(prompt, values), prompts)

    def sample(self, prompts, values, temperature, seeds):
        return self._all(lambda prompt, seed: self.model.sample(prompt, values, temperature, seed), prompts, seeds)

    def generate(self, prompts, budgets, temperature, seeds, stop=None, top_p=1.0):
        def ask(prompt, budget, seed):
            return self.model.generate(prompt, budget, temperature, seed, stop, top_p)

        return self._all(ask, prompts, budgets, seeds)


def seats(engines, *keys):
    plan = make_plan(compose(["out=/nonexistent/run", *keys]))
    return list(map(Blocking, engines.models([plan.specs[seat] for seat in sorted(plan.specs)], plan.config.engine)))


def start(engines, *keys):
    return seats(engines, *keys)[0]


@cache
def game(condition="name"):
    """The prompts of one seat in each of 20 rounds."""
    played, prompts = Game(Prompts(compose([])), GameKey(condition, "NNNN", "pool", 0)), []
    for round in range(20):
        prompts.append(Prompt(played.turns()[0].messages, replies.opening(None)))
        others = round * 13 % 31
        played.apply(decisions(round * 7 % 11, others // 3, (others + 1) // 3, (others + 2) // 3))
    return prompts


@cache
def _plain_model():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2), AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@cache
def plain_forward_pass(messages, temperature=1.0):
    """The distribution and legal mass, written out for SmolLM2's digits."""
    import torch

    tokenizer, model = _plain_model()
    chat = [message._asdict() for message in messages]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + '{"contribution": 1'
    with torch.no_grad():
        first, second = model(**tokenizer(text, return_tensors="pt"), logits_to_keep=2).logits[0].double()
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    chances = (first[digits] / temperature).softmax(0).tolist()
    goes_on, stops = (second[tokenizer.convert_tokens_to_ids(["0", "}"])] / temperature).softmax(0).tolist()
    return [chances[0], chances[1] * stops, *chances[2:], chances[1] * goes_on], float(first.softmax(0)[digits].sum())


def largest_error(engine, temperature=1.0, beside=("no_name",), rounds=20):
    """Over the first and last rounds, with the rounds before in the cache and other games in the batch."""
    engine.forget()
    batches = list(zip(game(), *map(game, beside), strict=True))[:rounds]
    found = [engine.score(batch, VALUES, temperature)[0] for batch in batches]
    errors = []
    for round in (0, rounds - 1):
        probabilities, legal_mass = plain_forward_pass(game()[round].messages, temperature)
        errors += [*np.subtract(found[round].probabilities, probabilities), found[round].legal_mass - legal_mass]
    return np.abs(errors).max()


def check_greedy_sampling_gives_the_exact_answer(engine):
    prompts = [game()[0], game()[1], SHORT]
    exact = [np.argmax(score.probabilities) for score in engine.score(prompts, VALUES, 0.0)]
    assert engine.sample(prompts, VALUES, 0.0, range(3)) == exact
    assert len(set(engine.sample([SHORT] * 20, VALUES, 2.0, range(20)))) > 3


def check_sampling_follows_the_exact_distribution(engine, count):
    """For a small model: a real one takes minutes over this many samples. At temperature 2 every answer is common."""
    exact, cooler = (np.array(engine.score([SHORT], VALUES, heat)[0].probabilities) for heat in (2.0, 1.0))
    counts = np.bincount(engine.sample([SHORT] * count, VALUES, 2.0, range(count)), minlength=11)
    assert len(counts) == 11
    assert counts.min() > 0
    assert stats.chisquare(counts, exact * count).pvalue > 0.001
    assert stats.chisquare(counts, cooler * count).pvalue < 1e-6, "the test cannot tell temperatures apart"


def check_generation(engine):
    prompt = Prompt((Message("user", "Count from one to ten in words, with commas."),), "one, two, three,")
    greedy, short = engine.generate([prompt] * 2, [12, 1], 0.0, [1, 2], stop=",")
    assert greedy == (" four,", 2, "stop")
    assert short == (" four", 1, "length")
    (ended,) = engine.generate([Prompt((Message("user", "Say only OK."),), "OK.")], [60], 0.0, [0])
    assert ended.finish == "eos"
    assert "<|im_end|>" not in ended.text
    story = Prompt((Message("user", "Tell a story."),))
    first, again, other = (each.text for each in engine.generate([story] * 3, [8] * 3, 1.0, [1, 1, 2]))
    assert first == again != other
    assert engine.generate([story], [8], 1.0, [2], top_p=1e-6) == engine.generate([story], [8], 0.0, [0])
    done = Prompt((Message("user", "Say only OK."),), "OK.")
    assert engine.generate([done], [60], 0.0, [0], "<|im_end|>") == [(ended.text + "<|im_end|>", ended.tokens, "stop")]
    # After the end of a turn comes a control token that ends none.
    after = Prompt(done.messages, "OK.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n")
    assert engine.generate([after], [9], 0.0, [0], "<|im_start|>") == [("<|im_start|>", 1, "stop")]
    assert engine.generate([after], [9], 0.0, [0], "<|im_start|>assistant\n")[0].text == "<|im_start|>assistant\n"
