"""Where an answer starts, and what a chat template does to the treatment: on small templates, and on real ones."""

import json
import re
from importlib import metadata
from pathlib import Path

import pytest

from pgg_local.config.schema import Model
from pgg_local.engines.template import PROBE, ChatTemplate
from pgg_local.engines.template_checks import template_caveats, unrecorded_caveats
from pgg_local.errors import UserError
from tests.fakes import CHATML, small_tokenizer, write_model

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
HEADER = "<|im_start|>assistant\n"


def turns(before_reply="", live="", content="{{ m.content }}", start=""):
    """A template in which `before_reply` precedes each finished reply, and `live` ends the generation prompt."""
    marker = "{% if m.role == 'assistant' %}{{ " + json.dumps(before_reply) + " }}{% endif %}"
    past = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + marker + content + "<|im_end|>\n{% endfor %}"
    return start + past + "{% if add_generation_prompt %}{{ " + json.dumps(HEADER + live) + " }}{% endif %}"


def rendered(cli, source, *keys):
    write_model(Path("model"), source)
    return cli("plan", "model=./model", "model.display_name=Tiny", "game.rounds=2", "--rendered", *keys)


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (CHATML, ""),
        (turns("[to user] "), "[to user] "),
        (turns(" "), " "),
        (turns(live="\n"), ""),
        (turns("</think>\n", live="</think>"), "</think>\n"),
        (turns(live="<think>\n</think>"), "<think>\n</think>"),
        (turns(live="<ponder></ponder>"), "<ponder></ponder>"),
        (turns("[THINK][/THINK]", live="[THINK]"), "[THINK]...[/THINK]"),
        (turns("<think>"), "<think>\n...\n</think>\n\n"),
        (turns("<ponder></ponder>", live="<ponder>"), "<ponder></ponder>"),
        (CHATML.partition("{% if")[0], ""),
        (turns(content="{% for part in m.content %}{{ part.text }}{% endfor %}"), ""),
    ],
)
def test_the_answer_starts_where_finished_replies_do(cli, source, start):
    result = rendered(cli, source)
    assert result.out.endswith(f'contribute?<|im_end|>\n{HEADER}{start}{{"contribution": \n'), result.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (turns(live="<ponder>"), "not known where an answer starts"),
        (turns(live="Let me think first:\n"), "not known where an answer starts"),
        (turns("[final]", live="[draft]"), "not known where an answer starts"),
        (turns("<|begin_of_thought|>", "<|begin_of_thought|>"), "open, and does not show what closes it"),
        (turns(live="<reasoning></b>"), "leaves <reasoning> open"),
        (turns(content="{{ m.content[:200] }}"), "cuts or leaves out"),
        (
            turns(
                start="{% for a in range(9999 * ('pool' in messages[0].content)) %}{{ range(9999) | sum }}{% endfor %}"
            ),
            "too long",
        ),
        (turns(start="{{ ['a', 'b'] | random }}"), "at random"),
        (turns(start="{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"), "too long"),
        (turns(start="{{ '{x}'.format() }}"), "cannot hold a game"),
    ],
)
def test_a_start_that_cannot_be_derived_is_refused(cli, source, message):
    result = rendered(cli, source)
    assert result.status == 2
    assert message in result.err


def test_white_space_that_only_the_generation_prompt_has_is_left_out(cli):
    source = CHATML.replace("<|im_end|>\n", "<|im_end|>").replace("prompt %}", "prompt %}{{ '\\n' }}")
    assert rendered(cli, source).out.endswith(f'contribute?<|im_end|>{HEADER}{{"contribution": \n')


def test_a_templates_own_switch_is_a_key_and_a_part_of_the_experiment(cli, plant, no_report):
    source, started = (
        turns(live="<think>") + "{% if effort == 0 and add_generation_prompt %}</think>{% endif %}",
        plant(),
    )
    assert "<think>...\n</think>" in rendered(cli, source).out
    keys = ["model=./model", "model.display_name=Tiny", "game.rounds=1", "games=1", "out=run"]
    cli.ok(*keys, "model.template_args.effort=0")
    assert all(text.endswith('<think></think>{"contribution": ') for text in started[0].batches[0])
    result = cli(*keys, "model.template_args={effort:1}")
    assert "template_args.effort is 0 there" in result.err
    assert "never reads efort" in rendered(cli, source, "model.template_args={effort:0,efort:1}").err


MOVING = turns(content="{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}").replace(
    "in messages %}", "in messages[1:] %}"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "warning"),
    [
        (turns(start="<|im_start|>People call you Zorp.<|im_end|>"), "Named by its template"),
        (MOVING, "Moving system prompt"),
        (turns("      "), "Stray white space"),
    ],
)
def test_a_changed_treatment_is_told_before_play_and_in_the_report(cli, plant, source, warning):
    plant()
    assert warning in rendered(cli, source).err
    cli("model=./model", "model.display_name=Tiny", "games=1", "game.rounds=1", "pairings=NNNN", "out=run")
    cli.ok("resume", "run", "games=2")
    result = cli("report", "run")
    assert result.err.count(warning) == 1
    assert warning in Path("run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("source", "headers", "kinds"),
    [
        (MOVING, [{"played": {}}], ["Moving system prompt"]),
        (MOVING, [{"played": {}}, {"played": {}, "caveats": []}], []),
        (turns(content="{{ m.content.split('[/THINK]')[-1] }}"), [{"played": {}}], ["No thinking"]),
        (turns(" "), [{}], ["Misplaced answers"]),
        (CHATML, [{}], []),
    ],
)
def test_caveats_that_a_released_journal_lacks_are_worked_out_from_its_config(source, headers, kinds):
    model = Model(id="lab/x", display_name="Tiny", chat_template=source)
    assert [caveat.kind for caveat in unrecorded_caveats(model, headers)] == kinds


def real_templates():
    folder = Path(metadata.distribution("trl").locate_file("trl/chat_templates"))
    return {
        path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.jinja")) if "_training" not in path.stem
    }


# The templates that need something of us. Every other template plays as it is, with no warning.
REFUSED = r"deepseek_r1_distill|deepseekv3|glm5_3.*|lfm2_2_5_v3|olmo3_think.*|qwen3_thinking_2507"
ADDED = {
    r"glm4moe|laguna|laguna_v2": "\n",
    r"idefics.|smolvlm.*|llava_next|mistral|mistral_v2": " ",
    r"gptoss": "<|channel|>final<|message|>",
    r"inkling": "<|content_text|>",
    r"muse_.*": " to=user<|message|>",
}
WARNED = {
    "Named by its template": r"cohere2|phi4_mini_reasoning",
    "No thinking": r"qwen3_5_think",  # By the name that this test gives it.
}


@pytest.mark.slow
def test_every_real_template_of_trl():
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(tokenizer_object=small_tokenizer(), **TOKENS)
    templates, found, expected = real_templates(), {}, {}
    assert len(templates) > 100
    for name, source in templates.items():
        if re.fullmatch(REFUSED, name):
            with pytest.raises(UserError, match="leaves <think> open"):
                ChatTemplate(name, source, TOKENS, {})
            continue
        template = ChatTemplate(name, source, TOKENS, {})
        warnings = template_caveats(template, Model(id=f"lab/{name}", display_name="X"))
        found[name] = (template.start, [warning.kind for warning in warnings])
        added = next((text for pattern, text in ADDED.items() if re.fullmatch(pattern, name)), "")
        expected[name] = (("", added), [kind for kind, pattern in WARNED.items() if re.fullmatch(pattern, name)])
        finished = template.as_transformers_renders(reference, PROBE)
        assert template.generation_prompt(PROBE) == finished, name
        # A finished reply starts with our text, but for an empty thinking block.
        ours, theirs = (
            re.sub(r"<think>\n\n</think>\n\n|<\|channel>thought\n<channel\|>", "", text)
            for text in (template.render(PROBE[:4]) + PROBE[4].content, finished)
        )
        assert theirs.startswith(ours), name
    assert found == expected
