"""Word answers and unusual ranges, from their tokens to each engine's distribution."""

import json
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import pytest
from scipy import stats

from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.running import RunningEngines
from pgg_local.engines.vllm.requests import MOST_IDS, reading_plan
from pgg_local.errors import UserError
from tests import real
from tests.test_answers import small
from tests.tokenizer_families import FAMILIES

OPENING = '{"move": '
PROMPT = Prompt((Message("system", "Play."), Message("user", "Which?")), OPENING)
WORDS = ("keep", "give", "give all", "give half", "giver", "coopérer", "合作", 'say "no"')
CASES = [WORDS, ("option B", "option A"), ("only",), range(10, 20), range(-12, 4), range(95, 106), range(7, 8)]


def reply(value, closing="}"):
    return OPENING + json.dumps(value, ensure_ascii=False) + closing


@pytest.mark.parametrize("closing", ["}", ","])
@pytest.mark.parametrize("family", ["small", *(pytest.param(name, marks=pytest.mark.weights) for name in FAMILIES)])
def test_every_answer_is_legal_as_the_tokenizer_spells_it(family, closing):
    chat = FAMILIES.get(family, small)()
    for values in [*CASES, range(1001), range(-500, 501), tuple(f"plan {number}" for number in range(1001))]:
        answers = chat.answers(OPENING, values, closing)
        prompt = chat.tokens(PROMPT, answers)
        for value in values:
            whole = chat.encode(chat.render(PROMPT.messages) + reply(value, closing))
            assert whole[: len(prompt)] == prompt
            assert answers.value_of(whole[len(prompt) :]) == value
        read = defaultdict(set)
        for visit, sampling in reading_plan(answers.branching):
            assert len(sampling["logprob_token_ids"]) <= MOST_IDS
            for prefix in visit:
                read[prefix].update(sampling["logprob_token_ids"])
        assert read.keys() == set(answers.branches)
        assert all(read[prefix] >= set(legal) for prefix, legal in answers.branching.items())
        assert chat.answers(OPENING, values, closing) is answers


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (range(1002), "1 to 1,001 legal answers"),
        ((), "1 to 1,001 legal answers"),
        (("stop", "stop"), "cannot spell every answer"),
        (("go", "<|im_end|>"), "holds a control token"),
    ],
)
def test_answers_that_cannot_be_asked_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        small().answers(OPENING, values)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small random model whose vocabulary has a token for each of `many_words`."""
    from pgg_local.engines.random_model import write_random_model

    folder = tmp_path_factory.mktemp("words") / "random"
    write_random_model(folder, [reply(word) for word in many_words()])
    return folder


def many_words():
    """More than one request to vLLM can ask about."""
    return tuple(first + second for first in "abcdefghijkl" for second in "mnopqrstuvwx")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("transformers", marks=pytest.mark.slow),
        pytest.param("vllm", marks=pytest.mark.vllm),
        pytest.param("server", marks=pytest.mark.vllm),
    ],
)
def engine(request, folder):
    keys = [f"model={folder}", "model.display_name=Random", "model.dtype=float32", "game.rounds=1"]
    with RunningEngines() as engines:
        if request.param != "server":
            yield real.start(engines, *keys, f"engine={request.param}")
            return
        from pgg_local.cluster.servers import served_together
        from pgg_local.config.compose import compose
        from pgg_local.workflows.plan import make_plan

        with served_together([make_plan(compose([*keys, f"out={folder.parent / 'run'}"]))]) as (plan,):
            yield real.Blocking(engines.models([plan.specs[0]], "server")[0])


@cache
def plain_model(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_forward_passes(folder, values, temperature):
    """Each value's probability under the constraint, and the unconstrained mass of all. One pass reads each answer."""
    import torch

    tokenizer, model = plain_model(folder)
    messages = [message._asdict() for message in PROMPT.messages]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    answers = [tokenizer.encode(text + reply(value)) for value in values]
    start = len(tokenizer.encode(text + OPENING))
    if any(tokens[:start] != tokenizer.encode(text + OPENING) for tokens in answers):
        start -= 1  # The space has joined the answer.
    probabilities, mass = [], 0.0
    for tokens in answers:
        with torch.no_grad():
            logits = model(torch.tensor([tokens])).logits[0].double()
        constrained = free = 1.0
        for at in range(start, len(tokens)):
            legal = sorted({other[at] for other in answers if other[:at] == tokens[:at]})
            constrained *= float((logits[at - 1, legal] / temperature).softmax(0)[legal.index(tokens[at])])
            free *= float(logits[at - 1].softmax(0)[tokens[at]])
        probabilities.append(constrained)
        mass += free
    return probabilities, mass


def test_scores_equal_plain_forward_passes(engine, folder):
    assert len(engine.chat.answers(OPENING, many_words()).ids) > MOST_IDS
    for values in [*CASES, many_words()]:
        probabilities, mass = plain_forward_passes(folder, values, 0.7)
        (score,) = engine.score([PROMPT], values, 0.7)
        assert score.probabilities == pytest.approx(probabilities, abs=1e-4)
        assert engine.whole_mass([PROMPT], values) == [pytest.approx(mass, rel=1e-3, abs=0)]
        if isinstance(values, tuple):
            assert score.legal_mass == pytest.approx(mass, rel=1e-3, abs=0)


@pytest.mark.parametrize("values", [WORDS, range(-11, 3)], ids=["words", "numbers"])
def test_samples_follow_the_exact_distribution(engine, values):
    count, temperature = 400, 2.0
    (score,) = engine.score([PROMPT], values, temperature)
    drawn = Counter(engine.sample([PROMPT] * count, values, temperature, range(count)))
    counts = [drawn[value] for value in values]
    assert sum(counts) == count
    assert stats.chisquare(counts, np.array(score.probabilities) * count).pvalue > 0.001
    assert stats.chisquare(counts).pvalue < 1e-6, "the test cannot tell this distribution from an even one"
    (greedy,) = engine.score([PROMPT], values, 0.0)
    assert engine.sample([PROMPT], values, 0.0, [0]) == [values[np.argmax(greedy.probabilities)]]
