"""Resolve a config into a plan that is ready to play. This loads no weights and writes nothing."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgg_local.caveats import Caveat
from pgg_local.config.compose import Job
from pgg_local.config.game import FileGameSettings
from pgg_local.config.identity import fingerprint
from pgg_local.config.model import THINKING_KEYS
from pgg_local.config.parts import with_released_text
from pgg_local.config.schema import Config, Model
from pgg_local.engines import hardware
from pgg_local.engines.files import hub, weights
from pgg_local.engines.files.checkpoint import Checkpoint, check_tokens, correction, open_checkpoint
from pgg_local.engines.running import EngineSpec
from pgg_local.errors import UserError
from pgg_local.play import context, design, preflight
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from pgg_local.play.writing import SLACK
from pgg_local.store import formats, manifest
from pgg_local.store.journal import Header, check_headers, ran_own_code, read_headers
from pgg_local.workflows.doctor.checks import require_playable

if TYPE_CHECKING:  # Tables need pyarrow, and `doctor --gpu` makes a plan on an image that lacks it.
    from pgg_local.store.folder import RunFolder

log = logging.getLogger(__name__)

REVISION_KEYS = ("revision", "adapter_revision", "adapter_tokenizer_revision")
# Known only once the model's files have been read.
_RESOLVED_LATER = ("revision", "chat_template", "reasoning_tokens", *THINKING_KEYS)


@dataclass(frozen=True)
class Plan:
    """A run with everything decided: its config has the revisions, chat templates and reasoning budget filled in."""

    config: Config
    folder: Path
    fingerprint: str
    cells: Mapping[Cell, int]
    #: The engine that each seat needs, by seat. Scripted seats have none.
    specs: Mapping[int, EngineSpec]
    #: A sentence for each model to which the first release sent other tokens.
    corrections: Sequence[str] = ()
    #: The analysis settings that the user set, if only to null.
    stated: frozenset[str] = frozenset()
    #: The stored configs whose games it plays, where it stands for a whole folder.
    resumes: Sequence[Config] = ()
    #: Its place in its sweep.
    number: int = 0
    #: What its prompts and its models' files give reason to doubt.
    caveats: Sequence[Caveat] = ()
    #: If it is one game of `each_game`, the folder that holds the runs of them all, and their one report.
    parent: Path | None = None

    @property
    def report_folder(self) -> Path:
        return self.parent or self.folder

    @property
    def requests(self) -> Sequence[Config]:
        return self.resumes or [self.config]

    @property
    def has_precision(self) -> bool:
        """Whether `cells` are only caps."""
        return any(config.precision for config in self.requests)

    @property
    def seats(self) -> list[Model]:
        return self.config.seats

    def open(self) -> "RunFolder":
        """What the folder holds of this plan's games so far. The folder need not exist."""
        from pgg_local.store.folder import RunFolder

        return RunFolder(self.folder, self.config, self.cells, self.fingerprint)


def make_plan(
    config: Config,
    *,
    cells: Mapping[Cell, int] | None = None,
    here: bool = False,
    in_sweep: bool = False,
    quick: bool = False,
) -> Plan:
    """Resolve `config`, and check all that can be checked without the weights.

    `cells` replaces the product of the config's lists. With `here`, this machine must be able to run the models.
    With `in_sweep`, `out` is the folder that holds the runs. A `quick` plan is only to show: it skips the
    checks that need Transformers.
    """
    config, folder, mark = _locate(config, in_sweep)
    stored = manifest.read_to_extend(folder)
    if stored:
        if config.precision and not cells:
            from pgg_local.workflows.precision import with_partners

            config = with_partners(config, stored.config)
        config = with_released_text(config, stored.config)
        manifest.refuse_if_different(folder, stored.config, config, _RESOLVED_LATER)
        config, mark = _as_played(config, stored.config, mark == stored.fingerprint), stored.fingerprint
    cells, prompts = cells or design.cells(config), Prompts(config)
    if isinstance(config.game, FileGameSettings):
        from pgg_local.store.tables import decision_schema

        decision_schema(config)  # It refuses an outcome that is named like another column.
    caveats = preflight.check_prompts(prompts)
    # An earlier release played empty labels, and its folders must still resume.
    preflight.check_labels(prompts, {cell: cells[cell] for cell in cells if not stored or cell not in stored.cells})
    preflight.check_scripts(prompts, cells)
    if here:
        require_playable(list(playing_models(config, config.seats).values()), config.engine)
    config, specs = _with_engines(config, cells, quick)
    caveats += [caveat for spec in specs.values() for caveat in spec.checkpoint.caveats]
    plan = Plan(config, folder, mark, cells, specs, caveats=list(dict.fromkeys(caveats)))
    if stored:
        manifest.refuse_if_different(folder, stored.config, config)
        _refuse_other_code(plan, check_headers(folder, stored.config, config))
    if here:
        _refuse_hot_sampling(plan)
    if specs and not quick:
        plan = replace(plan, corrections=list(_check_models(plan)))
    if plan.corrections and any(plan.open().unfinished()):
        refuse_other_tokens(plan)
    return plan


def playing_models(config: Config, seats: Sequence[Model]) -> dict[int, Model]:
    """By seat, the language models to load. One that sits only in seats with no move is not among them."""
    deciding = [seats[seat] for seat in design.deciding_seats(config.game.rules)]
    return {seat: model for seat, model in enumerate(seats) if model in deciding and not model.scripted}


def _refuse_hot_sampling(plan: Plan) -> None:
    """Refuse a temperature at which vLLM would not sample. Exact distributions are worked out here, at any."""
    config = plan.config
    writes = config.reasoning or any(question.text for question in config.game.rules.questions.values())
    for seat in plan.specs:
        model = plan.seats[seat]
        sampled = {"temperature": config.temperature} if writes or config.decoding == "sample" else {}
        if model.thinks:
            sampled[f"{config.seat_key(seat)}.thinking_temperature"] = model.thinking_temperature
        too_hot = [key for key, temperature in sampled.items() if temperature > 2]
        if too_hot and hardware.place([model], config.engine)[0].engine in (hardware.VLLM, hardware.SERVER):
            raise UserError(f"vLLM samples at no temperature above 2. Lower {too_hot[0]}, or use engine=transformers.")


def _as_played(config: Config, played: Config, is_same_command: bool) -> Config:
    """`config` with what its folder's first start resolved, even if the Hub or the room in the context has changed."""
    seats = []
    for model, before in zip(config.seats, played.seats, strict=True):
        unset = [key for key in REVISION_KEYS if not getattr(model, key)]
        keys = (*REVISION_KEYS, *THINKING_KEYS) if is_same_command else unset
        seats.append(model.model_copy(update={key: getattr(before, key) for key in keys}))
    budget = (played if is_same_command else config).reasoning_tokens
    return config.with_seats(seats, reasoning_tokens=budget, sampler=played.sampler)


def _check_models(plan: Plan) -> Iterator[str]:
    """Check each model's tokens on real prompts, and any weights that are at hand. Yields the plan's `corrections`."""
    # A cell for each label and wording, which is where unusual characters come from.
    cells = {(cell.condition, cell.wording): cell for cell in plan.cells}.values()
    longest = context.LongestGame(Prompts(plan.config), cells)
    for seat in plan.specs.keys() & plan.config.distinct_seats:
        checkpoint, samples = plan.specs[seat].checkpoint, longest.prompts(_seats_like(plan.config, seat))
        for prompt in samples:
            check_tokens(checkpoint, prompt)
        # A local folder may hold no weights at all until they are needed, but never only some of them.
        folder = hub.description_folder(checkpoint.model)
        begun = checkpoint.model.is_local and any(path.exists() for path in weights.files(folder))
        if not checkpoint.model.url and (begun or weights.are_present(folder)):
            weights.check(folder, checkpoint.architecture)
        corrected = correction(checkpoint, samples)
        if corrected:
            yield corrected


def _refuse_other_code(plan: Plan, played: Mapping[str, Header]) -> None:
    """Refuse to run a model's own code in a folder that was played without it, or the other way round."""
    now = {spec.checkpoint.model.name for spec in plan.specs.values() if spec.checkpoint.runs_own_code}
    for header in played.values():
        changed = now ^ ran_own_code(header)
        if changed and formats.tells_of_own_code(header):
            name = min(changed)
            raise UserError(
                f"{plan.folder} holds another experiment: {name} played there {'without' if name in now else 'with'} "
                f"its own code. Set model.engine_args.trust_remote_code={str(name not in now).lower()}."
            )


def refuse_other_tokens(plan: Plan) -> None:
    """Refuse to ask a model with other tokens than the first release sent it in the same folder."""
    if plan.corrections and formats.from_first_release(read_headers(plan.folder)):
        raise UserError(
            f"nothing can be added to {plan.folder}, which an earlier release played. {plan.corrections[0]} "
            "The folder still opens. Choose another out= to play it anew."
        )


def make_plans(jobs: Sequence[Job], plan: Callable[..., Plan] = make_plan) -> list[Plan]:
    """A plan for each job of a sweep, so that all are checked before any starts."""
    plans = []
    for number, job in enumerate(jobs):
        config, in_sweep, parent = job.config, job.in_sweep, None
        if job.group is not None:
            parent = _parent_folder([peer for peer in jobs if peer.group == job.group])
            asked, _, mark = _locate(config, in_sweep)
            folder = parent / _folder_name(config.game.name, asked, mark)
            config, in_sweep = config.model_copy(update={"out": str(folder)}), False
        plans.append(replace(plan(config, in_sweep=in_sweep), stated=job.stated, number=number, parent=parent))
    return plans


def _parent_folder(games: Sequence[Job]) -> Path:
    """The folder for the games of `each_game`. It is named as a run's is, with a fingerprint of them all."""
    config, in_sweep = games[0].config, games[0].in_sweep
    folder = Path(config.out or "runs").absolute()
    if in_sweep or not config.out:
        marks = sorted(_locate(job.config, in_sweep)[2] for job in games)
        folder /= _folder_name(config.study, config, hashlib.sha256("".join(marks).encode()).hexdigest()[:12])
    if manifest.exists(folder):
        raise UserError(f"{folder} is a run folder, and cannot hold the runs of several games. Choose another out=.")
    return folder


def preview(config: Config, *, in_sweep: bool = False, quick: bool = False) -> Plan:
    """A plan to show and not to play. A run's size is worth seeing before one has access to its models."""
    try:
        for model in config.seats:
            if model.gguf and not hub.folder_at_hand(model):
                raise hub.UnavailableError(f"{model.id} is not downloaded, and its tokenizer comes with its weights.")
        return make_plan(config, in_sweep=in_sweep, quick=quick)
    except hub.UnavailableError as error:
        log.warning("%s\nUntil then, tokens and memory are not counted and the prompts are not checked.", error)
    _, folder, mark = _locate(config, in_sweep)
    stored = manifest.read_to_extend(folder)
    return Plan(config, folder, stored.fingerprint if stored else mark, design.cells(config), {})


def _locate(config: Config, in_sweep: bool) -> tuple[Config, Path, str]:
    """The config with its local models hashed, its folder, and its fingerprint."""
    models = list(config.distinct_seats.values())
    hashed = [hub.with_content_hash(model) for model in models]
    asked = config.with_seats([hashed[models.index(model)] for model in config.seats])
    mark, out = fingerprint(asked), Path(config.out or "runs").absolute()
    if config.out and not in_sweep:
        return asked, out, mark
    title = f"study{config.study}" if config.study.isdigit() else config.study
    if isinstance(config.game, FileGameSettings):
        title += f"-{config.game.name}"
    return asked, out / _folder_name(title, config, mark), mark


def _folder_name(title: str, config: Config, mark: str) -> str:
    """The name of a study or a game, then those of the models, and then the fingerprint."""
    names = "-vs-".join(dict.fromkeys(model.name.rpartition("/")[2] for model in config.distinct_seats.values()))
    names = names.replace("steered by -", "steered by minus ")  # A dash is also what parts the words.
    # ASCII, so that the name is the same in every locale.
    name = re.sub(r"[^a-z0-9._]+", "-", f"{title}-{names}".lower()).strip("-.")[:150]
    return f"{name}-{mark}"


def _with_engines(config: Config, cells: Iterable[Cell], quick: bool) -> tuple[Config, dict[int, EngineSpec]]:
    """The config with its models resolved and its reasoning budget, which by default is what fits. And the engines."""
    playing = playing_models(config, config.seats)
    budget = config.reasoning_tokens or (context.REASONING_TOKENS if config.reasoning else None)
    if not playing:
        return config.model_copy(update={"reasoning_tokens": budget}), {}
    longest = context.LongestGame(Prompts(config), cells)
    # By a model's first seat: its files, and the tokens of its longest prompt without the text that is freely written.
    checkpoints = {seat: open_checkpoint(playing[seat], quick) for seat in config.distinct_seats if seat in playing}
    prompts = {seat: longest.prompt_tokens(_seats_like(config, seat), checkpoints[seat].chat) for seat in checkpoints}
    if config.reasoning and not config.reasoning_tokens:
        fitting = [longest.largest_reasoning(_room_to_write(checkpoints[seat], prompts[seat])) for seat in prompts]
        budget = max(min(context.REASONING_TOKENS, *fitting), context.LEAST_REASONING_TOKENS)
    specs: dict[int, EngineSpec] = {}
    for seat, checkpoint in checkpoints.items():
        history = prompts[seat] + longest.written_tokens(budget)
        spec = with_thought(checkpoint, history)
        if spec.context > checkpoint.context:
            thought = spec.context - history
            thinking_room = checkpoint.context - history - SLACK
            reasoning_room = longest.largest_reasoning(checkpoint.context - prompts[seat] - thought) if budget else 0
            if thought and thinking_room > 0:
                fix = f"Set {config.seat_key(seat)}.thinking_tokens={thinking_room} or lower"
            elif reasoning_room > 0:
                fix = f"Set reasoning_tokens={reasoning_room} or lower"
            else:
                fix = "Lower game.talk.tokens or" if "talk" in config.game.stages else "Lower"
            raise UserError(
                f"a game can take {spec.context:,} tokens, and the context of {checkpoint.model.id} holds "
                f"{checkpoint.context:,}. {fix} game.rounds."
            )
        specs |= dict.fromkeys(_seats_like(config, seat), spec)
    seats = [specs[seat].checkpoint.model if seat in specs else model for seat, model in enumerate(config.seats)]
    return config.with_seats(seats, reasoning_tokens=budget), specs


def _seats_like(config: Config, seat: int) -> list[int]:
    return [other for other, model in enumerate(config.seats) if model == config.seats[seat]]


def with_thought(checkpoint: Checkpoint, history: int) -> EngineSpec:
    """The spec for prompts of `history` tokens and a thought, whose budget is filled in if the model thinks."""
    model = checkpoint.model
    if not model.thinks:
        return EngineSpec(checkpoint, history)
    fitting = min(context.THINKING_TOKENS, checkpoint.context - history - SLACK)
    budget = model.thinking_tokens or max(fitting, context.LEAST_THINKING_TOKENS)
    model = model.model_copy(update={"thinking_tokens": budget})
    return EngineSpec(replace(checkpoint, model=model), history + budget + SLACK)


def _room_to_write(checkpoint: Checkpoint, prompt: int) -> int:
    """The tokens that the context has for reasoning, beside the prompt and any thought."""
    model, room = checkpoint.model, checkpoint.context - prompt
    thought = model.thinking_tokens or min(context.THINKING_TOKENS, max(room // 2, 0))
    return room - thought - SLACK if model.thinks else room
