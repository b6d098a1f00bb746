"""The `doctor` command: every check of one config, and the trial of `doctor --gpu`.

It imports nothing for tables or figures, so it runs on a bare PyTorch image.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pgg_local.config.compose import Job, compose
from pgg_local.config.files import bundled
from pgg_local.engines import hardware
from pgg_local.engines.files import hub
from pgg_local.engines.messages import Prompt
from pgg_local.engines.running import RunningEngines
from pgg_local.engines.scheduling import run_async
from pgg_local.errors import RunError, UserError, first_line
from pgg_local.play import design, replies
from pgg_local.play.game import Decision, Game, Turn
from pgg_local.play.loop import play_games
from pgg_local.play.players import Player, seat_players
from pgg_local.play.prompts import Prompts
from pgg_local.workflows.doctor import checks, room, software
from pgg_local.workflows.doctor.diagnosis import Diagnosis, with_skips
from pgg_local.workflows.download import missing_weights
from pgg_local.workflows.plan import Plan, make_plan

_KEYS = ("engine", "games", "game.rounds", "model.gpus", "model.dtype", "model.engine_args")
# With reasoning, so that writing and scoring share the batches, as they do in Study 1.
_SIZE = ("games=8", "game.rounds=10", "reasoning=true", "reasoning_tokens=4")
_COMPARED = 32
#: Each prompt that was answered, with its distribution.
_Record = dict[Prompt, Sequence[float]]
# The largest gap in any probability. A GPU may multiply fp32 matrices with the 10 bits of TF32.
_TOLERANCES = {"float32": 0.005, "float16": 0.005, "bfloat16": 0.03}


def examine_job(job: Job, download: str) -> Iterator[Diagnosis]:
    """The checks that play runs, and also those that it would meet only when it loads or writes."""
    config = job.config
    findings = with_skips(checks.examine(config.seats, config.engine))
    yield from findings
    if any(finding.check == "files" and finding.status == "failed" for finding in findings):
        return  # The plan would only meet the same fault.
    missing = list(missing_weights([model for model in config.seats if model.gguf], download))
    if missing:  # The other checks would fetch the whole model.
        yield from missing
        return
    try:
        plan = make_plan(config, in_sweep=job.in_sweep)
        missing = list(missing_weights(plan.seats, download))
    except hub.UnavailableError as error:
        yield Diagnosis("files", "failed", str(error))
        return
    yield from missing
    if not missing and hardware.loaded(plan.seats):
        yield Diagnosis("weights", "ok", "downloaded")
    nearest = next(folder for folder in (plan.folder, *plan.folder.parents) if folder.exists())
    free = room.free_bytes(nearest)
    if os.access(nearest, os.W_OK):
        space = "" if free is None else f", with {room.gigabytes(free)} free"
        yield Diagnosis("folder", "ok", f"{nearest} is writable{space}")
    else:
        yield Diagnosis("folder", "failed", f"{nearest} is read-only. Choose another out=.")
    for url in dict.fromkeys(model.url for model in plan.seats if model.url):
        yield Diagnosis("server", "unknown", f"{url} is checked when play starts")


class _Recorded:
    """A player that keeps each prompt with its distribution."""

    def __init__(self, player: Player, record: _Record) -> None:
        self._player, self._record = player, record

    async def decide(self, turn: Turn) -> Decision:
        decision = await self._player.decide(turn)
        prompt = Prompt(turn.messages, replies.opening(decision.reasoning))
        self._record[prompt] = decision.choices[0].probabilities or ()
        return decision


def trial(keys: Sequence[str]) -> Iterator[Diagnosis]:
    """A short real run on a small model with random weights, checked against a plain fp32 pass.

    It tries each installed engine, or the one that `keys` choose, bare and with a steered seat. It needs no download.
    """
    for name in (key.lstrip("+").partition("=")[0] for key in keys):
        if not any(name == known or name.startswith(f"{known}.") for known in _KEYS):
            raise UserError(f"doctor --gpu plays its own model, and takes no {name}. It takes: {', '.join(_KEYS)}.")
    asked = compose(keys)
    gpus = asked.seats[0].gpu_count
    if not hardware.installed("torch"):
        yield software.torch(None)
        return
    if gpus and not hardware.gpu_count():
        yield software.torch("this needs a GPU")
        yield Diagnosis("engine", "failed", "torch sees no GPU. Use a GPU node, or add model.gpus=0 for the CPU.")
        return
    from pgg_local.engines.random_model import write_random_model

    engines = [hardware.TRANSFORMERS]
    if hardware.installed("vllm"):
        engines = [hardware.VLLM] if gpus > 1 else [*engines, hardware.VLLM]
    with tempfile.TemporaryDirectory(prefix="pgg-doctor-") as scratch:
        wordings = [path.read_text(encoding="utf-8") for path in sorted((bundled("conf") / "wording").glob("*.yaml"))]
        folder = Path(scratch, "random")
        write_random_model(folder, wordings)
        trial_keys = [f"model={folder}", "model.display_name=Random", f"out={Path(scratch, 'run')}", *_SIZE]
        for engine in engines if asked.engine == hardware.AUTO else [asked.engine]:
            yield from _try_engine([*trial_keys, *keys, f"engine={engine}"], folder)


def _try_engine(keys: Sequence[str], folder: Path) -> Iterator[Diagnosis]:
    from pgg_local.engines.random_model import write_random_vector

    config = compose(keys)
    findings = with_skips(checks.examine(config.seats, config.engine))
    yield from (finding for finding in findings if finding.check != "engine" or finding.status != "ok")
    if any(finding.status == "failed" for finding in findings):
        return
    vector = folder.with_name("vector.safetensors")
    steering = [f"seats.0.steering.vector={vector}", f"seats.0.steering.layer={write_random_vector(vector)}"]
    check: str = config.engine
    try:
        bare, steered = make_plan(config), make_plan(compose([*keys, *steering]))
        # On a GPU the bare model gets a start of its own, since vLLM compiles it only where no seat is steered.
        with RunningEngines([] if config.seats[0].gpu_count else list(steered.specs.values())) as engines:
            yield _play(check, bare, engines, folder)
            check = "steering"
            yield _play(check, steered, engines, folder)
    except (UserError, RunError) as error:
        yield Diagnosis(check, "failed", str(error))
    except Exception as error:  # A GPU's faults come as any type, and the other engine is still worth trying.
        yield Diagnosis(check, "failed", f"{type(error).__name__}: {first_line(error)}")


def _play(check: str, plan: Plan, engines: RunningEngines, folder: Path) -> Diagnosis:
    from pgg_local.engines.random_model import plain_distributions

    config, begun = plan.config, time.perf_counter()
    models = dict(zip(plan.specs, engines.models(list(plan.specs.values()), config.engine), strict=True))
    details, loaded = models[0].engine.details, time.perf_counter()
    records: dict[bool, _Record] = {model.steers: {} for model in plan.seats}
    seated = zip(seat_players(config, models), plan.seats, strict=True)
    prompts = Prompts(config)
    players = [_Recorded(player, records[model.steers]) for player, model in seated]
    games = [Game(prompts, key) for key in design.games(plan.cells, 0, 1)]
    run_async(play_games(iter(games), players, lambda _: None, len(games)))
    decisions = len(games) * config.game.rounds * config.game.players
    rate = decisions / (time.perf_counter() - loaded)
    gaps = []
    for steered, record in records.items():  # Some prompts of each kind, from the first round to the last.
        asked = sorted(record, key=lambda prompt: (len(prompt.messages), prompt))
        chosen = [asked[at] for at in np.unique(np.linspace(0, len(asked) - 1, _COMPARED).astype(int))]
        gaps += list(np.abs(plain_distributions(folder, chosen, steered) - [record[prompt] for prompt in chosen]))
    gap, tolerance = np.max(gaps), _TOLERANCES[details["dtype"]]
    played = (
        f"{decisions:,} decisions on {details['device']} in {details['dtype']}: {rate:,.0f} decisions/s, after a "
        f"start of {loaded - begun:.0f} s. Over {len(gaps)} prompts, the largest gap to a plain fp32 pass is {gap:.2g}"
    )
    if gap <= tolerance:
        return Diagnosis(check, "ok", f"{played}, within the {tolerance} allowed.")
    return Diagnosis(check, "failed", f"{played}, above the {tolerance} allowed. Do not trust this engine here.")
