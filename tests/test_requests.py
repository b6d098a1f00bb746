"""Replies in vLLM's form, sound and faulty."""

import asyncio

import pytest

from pgg_local.engines.base import BARE, SamplingRequest
from pgg_local.engines.chat import Chat
from pgg_local.engines.template import ChatTemplate
from pgg_local.engines.vllm.requests import MOST_IDS, Reply, RequestEngine
from pgg_local.errors import RunError
from tests.fakes import CHATML, small_tokenizer

IDS, PREFIXES = [5, 6], [(), (5,), (6,)]
CHAT = Chat(ChatTemplate("small", CHATML, {}, {}), small_tokenizer(), [1])


class Echo(RequestEngine):
    """The log-probability of a token is minus the sum of the sequence up to and including it."""

    def __init__(self, **fault):
        super().__init__(CHAT, 100, 100, {})
        self.fault, self.requests = fault, []

    async def submit(self, requests):
        self.requests += requests
        replies = []
        for prompt, sampling, *_ in requests:
            tokens = [sampling.get("allowed_token_ids", [9])[0]] * sampling["max_tokens"]
            ids = sampling.get("logprob_token_ids", [])
            rows = [{each: -sum([*prompt, *tokens[:at], each]) for each in ids} for at in range(len(tokens))]
            replies.append(Reply(tokens, rows, "length", None)._replace(**self.fault))
        return replies


def test_each_prefix_is_read_at_its_own_position_with_two_to_a_request():
    engine = Echo()
    assert (-engine.read([[100], [200]], PREFIXES, IDS)).tolist() == [
        [[105, 106], [110, 111], [111, 112]],
        [[205, 206], [210, 211], [211, 212]],
    ]
    assert len(engine.requests) == 4


def test_more_ids_than_a_request_takes_are_read_in_parts_and_each_keeps_its_place():
    engine = Echo()
    wanted = {(): list(range(300)), (5,): [7, 400], (6,): list(range(200, 200 + MOST_IDS)), (6, 8): [1]}
    readings = asyncio.run(engine.read_async([[1000], [2000]], wanted, BARE))
    for prefix, ids in wanted.items():
        assert (-readings[prefix]).tolist() == [[start + sum(prefix) + each for each in ids] for start in (1000, 2000)]
    assert [len(request.sampling["logprob_token_ids"]) for request in engine.requests] == [128, 128, 45, 128, 1] * 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"finish_reason": "error"}, "'error' instead of an answer"),
        ({"finish_reason": "abort"}, "'abort' instead of an answer"),
        ({"tokens": [5]}, "cut a request short"),
        ({"tokens": [7, 7]}, "ignored the token"),
        ({"logprobs": [{5: -1.0}, {5: -1.0}]}, "left out log-probabilities"),
        ({"logprobs": []}, "left out log-probabilities"),
    ],
)
def test_a_faulty_reply_is_an_error(fault, message):
    with pytest.raises(RunError, match=message):
        Echo(**fault).read([[1]], PREFIXES[:2], IDS)


def written(text, stop, finish_reason, stop_reason):
    engine = Echo(tokens=CHAT.encode_afresh(text), finish_reason=finish_reason, stop_reason=stop_reason)
    return asyncio.run(engine.write_async([SamplingRequest([1], 0, 50)], 1.0, stop))[0]


@pytest.mark.parametrize(
    ("text", "stop", "reasons", "kept", "counted", "finish"),
    [
        (' I am glad"', '"', ("stop", '"'), ' I am glad"', ' I am glad"', "stop"),
        ("café\n界", '"', ("length", None), "café\n界", "café\n界", "length"),
        ("done<|im_end|>", '"', ("stop", None), "done", "done<|im_end|>", "eos"),
        ("done<|im_end|>", None, ("stop", 1), "done", "done<|im_end|>", "eos"),
        ("done<|im_end|>", "<|im_end|>", ("stop", 1), "done<|im_end|>", "done<|im_end|>", "stop"),
        ("a\n7 and on", "\n7", ("length", None), "a\n7", "a\n7", "stop"),
    ],
)
def test_text_is_decoded_from_the_tokens_and_cut_at_the_stop(text, stop, reasons, kept, counted, finish):
    assert written(text, stop, *reasons) == (kept, len(CHAT.encode_afresh(counted)), finish)


def test_a_stop_that_the_tokens_do_not_spell_is_an_error():
    with pytest.raises(RunError, match="do not spell"):
        written("no quote", '"', "stop", '"')


def test_cold_writing_is_greedy_and_shares_no_cache():
    engine = Echo()
    texts = [engine.write_cold(SamplingRequest([1], 0, 2)).text for _ in range(2)]
    assert texts == [CHAT.decode([9, 9])] * 2
    assert [request.sampling["temperature"] for request in engine.requests] == [0, 0]
    assert len({request.variant.salt for request in engine.requests} - {None}) == 2


def test_every_sampling_parameter_is_stated():
    engine = Echo()
    asyncio.run(engine.write_async([SamplingRequest([1], 42, 3)], 0.7, '"'))
    stated = {"temperature": 0.7, "seed": 42, "max_tokens": 3, "top_p": 1, "top_k": 0, "min_p": 0}
    assert stated.items() <= engine.requests[0].sampling.items()
    assert engine.requests[0].sampling["repetition_penalty"] == 1
