"""What seats share: an engine where their weights agree, and scores only where all else does too."""

import numpy as np
import pytest

from pgg_local.engines.messages import Message, Prompt
from pgg_local.engines.running import RunningEngines
from tests import real
from tests.fakes import CHATML

PROMPT = Prompt((Message("system", "Give 0 to 10."), Message("user", "Go.")), '{"contribution": ')


def test_seats_with_another_template_share_the_engine_and_no_score(plant, small_model, tmp_path):
    (template := tmp_path / "other.jinja").write_text("Hello. " + CHATML, encoding="utf-8")
    keys = ["seats.1.display_name=Twin", f"seats.2.chat_template={template}", "seats.2.memory_gb=99"]
    started = plant()
    first, twin, other, _ = real.seats(RunningEngines(), *small_model, *keys)
    scores = [seat.score([PROMPT], real.VALUES, 1.0) for seat in (first, twin, other)]
    assert len(started) == 1
    assert first.model is twin.model
    assert scores[0] == scores[1] != scores[2]
    assert [text.startswith("Hello. ") for (text,) in started[0].batches] == [False, True]


def test_the_closing_and_the_thought_are_parts_of_a_question(plant, small_model):
    started = plant(behaviour=lambda text: np.arange(1, 12))
    model = real.start(RunningEngines(), *small_model)
    prompts = [PROMPT, PROMPT._replace(closing=","), PROMPT._replace(thought="Hm."), PROMPT]
    for score in model.score(prompts, real.VALUES, 1.0):
        assert score.probabilities == pytest.approx(np.arange(1, 12) / 66)
    assert sum(map(len, started[0].batches)) == 3
    assert set(model.sample([prompts[1]] * 200, real.VALUES, 1.0, range(200))) >= {1, 10}
