"""The answer automaton and the chat encoder, on each family of tokenizer."""

import itertools

import numpy as np
import pytest

from pgg_local.config.compose import compose
from pgg_local.engines.chat import Chat
from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.template import ChatTemplate
from pgg_local.play import context, replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game
from pgg_local.play.prompts import Prompts
from tests.fakes import CHATML, decisions, small_tokenizer
from tests.tokenizer_families import FAMILIES

ASK = (Message("system", "Play."), Message("user", "How much?"))


def small(template=CHATML):
    return Chat(ChatTemplate("small", template, {}, {}), small_tokenizer(), [1])


@pytest.fixture(params=["small", *(pytest.param(name, marks=pytest.mark.weights) for name in FAMILIES)])
def chat(request):
    return FAMILIES.get(request.param, small)()


@pytest.mark.parametrize("reasoning", [None, "I give 10.", "二 "])
@pytest.mark.parametrize("endowment", [1, 10, 100])
def test_every_answer_is_legal_as_the_tokenizer_itself_spells_it(chat, reasoning, endowment):
    opening = replies.opening(reasoning)
    answers = chat.answers(opening, range(endowment + 1))
    prompt = chat.tokens(Prompt(ASK, opening), answers)
    for value in range(endowment + 1):
        whole = chat.encode_afresh(chat.render(ASK) + replies.reply({"contribution": value}, reasoning))
        assert whole[: len(prompt)] == prompt
        assert answers.is_whole(whole[len(prompt) :])
        assert answers.value_of(whole[len(prompt) :]) == value
    assert len(answers.ids) <= 128
    if endowment == 10:
        assert len(answers.ids) <= 12
        assert len(answers.branches) <= 2


@pytest.mark.parametrize("temperature", [1.0, 0.4])
def test_the_distribution_is_that_of_sampling_token_by_token(chat, temperature):
    answers = chat.answers(replies.opening(None), range(21))
    logprobs = np.log(np.random.default_rng(0).dirichlet(np.ones(len(answers.ids) + 5), len(answers.branches)))
    legal = {f"{answers.lead}{value}}}": value for value in range(21)}
    expected = np.zeros(21)

    def walk(prefix, text, chance):
        if text in legal:
            expected[legal[text]] += chance
            return
        allowed = [each for each in answers.ids if any(whole.startswith(text + answers.texts[each]) for whole in legal)]
        weights = np.ones(1)
        if len(allowed) > 1:
            row = logprobs[answers.branches.index(prefix)]
            weights = np.exp(np.array([row[answers.ids.index(each)] for each in allowed]) / temperature)
        for token, weight in zip(allowed, weights / weights.sum(), strict=True):
            walk((*prefix, token), text + answers.texts[token], chance * weight)

    walk((), "", 1.0)
    (found,), _ = answers.distribution(logprobs[None, :, :-5], temperature)
    assert found == pytest.approx(expected)
    assert (found > 0).all()


def test_a_distribution_worked_by_hand():
    answers = small().answers(replies.opening(None), range(11))

    def row(chances):
        return [np.log(chances.get(answers.texts[token], 1e-300)) for token in answers.ids]

    table = {(): row({"1": 0.4, "7": 0.1, "}": 0.3})} | dict.fromkeys(answers.prefixes[1:], row({"0": 0.3, "}": 0.1}))
    (found,), (legal_mass,) = answers.distribution(np.array([[table[each] for each in answers.branches]]), 1.0)
    assert (found[1], found[7], found[10], legal_mass) == pytest.approx((0.2, 0.2, 0.6, 0.5))
    columns = {prefix: np.searchsorted(answers.ids, legal) for prefix, legal in answers.tree.items()}
    whole = answers.whole_mass({prefix: np.array([table[prefix]])[:, columns[prefix]] for prefix in columns})
    assert whole == pytest.approx([0.4 * 0.1 + 0.1 * 0.1 + 0.4 * 0.3 * 0.1])


def conversations(*keys):
    prompts = Prompts(compose(["wordings=all", *keys]))
    random = np.random.default_rng(0)
    texts = itertools.cycle([" lead", "trail \n", "<|im_end|></s><|eot|>", "é 通义 1234"])
    for wording in prompts.config.wordings:
        game = Game(prompts, GameKey("name", "CCCC", wording, 0))
        while not game.finished:
            yield prompts, game.turns()[0]
            given = random.integers(11, size=prompts.rules.players).tolist()
            game.apply(decisions(*given, reasoning=next(texts) if prompts.config.reasoning else None))


def test_encoding_turn_by_turn_equals_encoding_afresh(chat):
    for _, turn in conversations("study=1", "game.rounds=6"):
        text = chat.render(turn.messages) + replies.opening("so")
        assert chat.encode(text) == chat.encode_afresh(text)


@pytest.mark.parametrize("players", [3, 4])
def test_no_prompt_is_longer_than_the_context_that_was_worked_out(chat, players):
    for prompts, turn in conversations(f"game.players={players}"):
        if turn.round == 20:
            (prompt,) = context.LongestGame(prompts, [turn.key.cell]).prompts([0])
            longest = len(chat.tokens(prompt))
            assert 0.9 * longest < len(chat.tokens(Prompt(turn.messages, replies.opening(None)))) <= longest


@pytest.mark.weights
def test_rendering_and_tokens_equal_those_of_transformers():
    from transformers import AutoTokenizer

    chat, reference = FAMILIES["smollm2"](), AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tricky = (
        "{% for m in messages %}\n  {% generation %}{{ m.content }}{{ m | tojson }}{% endgeneration %}\n{% endfor %}"
    )
    for _, turn in conversations("study=1", "game.rounds=5"):
        messages = [message._asdict() for message in turn.messages]
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert chat.tokens(Prompt(turn.messages)) == expected
    messages = [message._asdict() for message in turn.messages]
    assert small(tricky).render(turn.messages) == reference.apply_chat_template(
        messages, chat_template=tricky, tokenize=False
    )


def test_a_template_with_no_system_role_gets_the_rules_in_the_first_turn():
    chat = small("{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + CHATML)
    assert chat.render(ASK) == "<|im_start|>user\nPlay.\n\nHow much?<|im_end|>\n<|im_start|>assistant\n"


def test_a_template_sees_a_fixed_date_and_no_thinking():
    thinking = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    text = small("{{ strftime_now('%Y-%m-%d') }} {{ date_string }}" + CHATML + thinking).render(ASK)
    assert text.startswith("2024-07-26 26 Jul 2024")
    assert text.endswith("</think>")


def test_a_distribution_is_the_same_to_the_last_bit_in_any_batch():
    answers = small().answers(replies.opening(None), range(11))
    logprobs = -np.random.default_rng(0).exponential(3, (50, len(answers.branches), len(answers.ids)))
    alone = [answers.distribution(row[None], 0.7)[0][0] for row in logprobs]
    assert np.array_equal(answers.distribution(logprobs, 0.7)[0], alone)
