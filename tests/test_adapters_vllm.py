"""Real PEFT adapters and steering on real vLLM, in a process of ours and behind a server that we start."""

import pytest

from pgg_local.cluster.servers import served_together
from pgg_local.engines import steering
from pgg_local.engines.base import Variant
from pgg_local.engines.running import RunningEngines
from pgg_local.errors import UserError
from tests import lora, real, steered, thinkers

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def lineup(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # On a CPU, vLLM would spend minutes compiling for LoRA.
        yield lora.write_lineup(tmp_path_factory.mktemp("lineup"))


def test_adapters_steering_thinking_and_stages_equal_plain_passes_on_one_engine(lineup):
    steered_lineup = steered.write_lineup(lineup)
    steered_plan, thinkers_plan = steered.plan(steered_lineup, "vllm"), thinkers.plan(lineup, "vllm")
    with RunningEngines([*steered_plan.specs.values(), *thinkers_plan.specs.values()]) as engines:
        steered.check_each_seat_equals_a_plain_hook(steered_plan, engines, steered_lineup)
        thinkers.check_each_answer_is_exact_given_its_thought(thinkers_plan, engines, lineup)
        lora.check_each_seat_equals_its_merged_weights(real.seats(engines, *lineup.keys, "engine=vllm"), lineup)
        (engine,) = engines.acquire([steered_plan.specs[0]], "vllm")
        check_that_a_shared_cache_is_refused(engine, steered_plan.seats[0].steering)


def check_that_a_shared_cache_is_refused(engine, vector):
    """Bare requests get the salt of the engine's first steering, as if vLLM ignored salts."""
    submit = engine.submit

    def sharing(requests):
        salted = Variant(salt="steering-1-None")
        return submit([each if each.variant.steering else each._replace(variant=salted) for each in requests])

    engine.submit = sharing
    with pytest.raises(UserError, match="bare requests moved"):
        steering.check_engine(engine, [vector])


def test_adapters_thinking_and_stages_equal_the_merged_weights_on_one_server(lineup):
    with served_together([thinkers.plan(lineup, "server")]) as (plan,), RunningEngines() as engines:
        thinkers.check_each_answer_is_exact_given_its_thought(plan, engines, lineup)
        url = plan.specs[0].checkpoint.model.url
        seats = real.seats(engines, *lineup.keys, "engine=server", f"model.url={url}")
        lora.check_each_seat_equals_its_merged_weights(seats, lineup)
        assert seats[0].details["revision_verified"]
