"""Put a model in each person's seat: score it on the history that the person really faced."""

import asyncio
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from pgg_local.analysis.humans import HUMAN
from pgg_local.config.identity import model_identity, treatment
from pgg_local.config.schema import Config
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.running import RunningEngines
from pgg_local.errors import UserError
from pgg_local.play import draws, replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game, Turn
from pgg_local.play.players import ScriptedPlayer
from pgg_local.play.prompts import Prompts
from pgg_local.play.writing import think
from pgg_local.store.folder import ImportedFolder
from pgg_local.store.log import Answer, Results, key_of
from pgg_local.store.probes import write_predictions
from pgg_local.workflows.describe import caveats_of
from pgg_local.workflows.humans.importer import LabGame, lab_games, prompts_by_game, study_config
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.questions import ask, check_keys, engine_columns
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)


class _PersonTurn(NamedTuple):
    """A turn as a model is shown it, with what the person answered, by the keys of its fields."""

    config: Config
    turn: Turn
    answers: dict[str, int]

    @property
    def seed(self) -> int:
        """The seed of the thought before the reply, which the conditions share."""
        turn, seed = self.turn, self.config.seed
        return draws.derive(draws.sampling_seed(seed, turn.key, turn.round, turn.seat, paired=True), turn.stage)

    def key(self, model: str) -> str:
        """The same for all turns that put the same thing to `model`, so that they are asked once."""
        # Stored answers are found by this text, so it keeps the form that it has always had.
        *earlier, last = [
            f"Number(name={field.key!r}, values={field.values}, target={field.target})" for field in self.turn.fields
        ]
        before = ", ".join(f"({field}, {value})" for field, value in zip(earlier, self.answers.values(), strict=False))
        seed = self.seed if self.config.seats[0].thinks else None
        return key_of(model, self.turn.digest, f"[{before}]", last, self.config.temperature, seed)

    def rows(self, answer: Answer) -> Iterator[dict[str, Any]]:
        turn, name = self.turn, self.config.seats[0].display_name
        shared = {"condition": turn.key.condition, "game": turn.key.game, "round": turn.round, "seat": turn.seat}
        shared |= {"stage": turn.stage, "engine": answer.get("engine"), "dtype": answer.get("dtype")}
        shared["contribution"] = self.answers.get("contribution", turn.view.values.get("contribution"))
        for field, (probabilities, legal_mass) in zip(turn.fields, answer["fields"], strict=True):
            row = shared | {"value": self.answers[field.key], "probabilities": probabilities, "legal_mass": legal_mass}
            row["expected"] = sum(points * chance for points, chance in enumerate(probabilities))
            if field is turn.fields[0]:  # The thought stands once.
                row |= {key: answer.get(key) for key in ("thinking", "forced_close")}
            if field.target is not None:
                row["target"] = turn.members[field.target]
                row["target_has_own_name"] = turn.prompts.labels(turn.round)[field.target] == name
                row["target_contribution"] = turn.view.revealed["contribution"][field.target]
            yield row


def configure(folder: ImportedFolder, keys: Sequence[str]) -> dict[str, Config]:
    """For each study of the import, its first game with the chosen model in every seat."""
    if not check_keys("probe", keys, ("model", "engine", "temperature", "seed", "wordings")) & {"model", "model.id"}:
        raise UserError("people played these games, so name the model to put in their seats, as in model=smollm2.")
    configs = {name: study_config(study, keys) for name, study in folder.source["studies"].items()}
    if any(config.wordings[1:] for config in configs.values()):
        raise UserError("a model is put in people's seats under one wording at a time. Run probe once for each.")
    return configs


def probe_humans(folder: ImportedFolder, keys: Sequence[str], most: int | None) -> None:
    """Ask what is left to ask of `most` games of each study, or of all, and write the model's predictions."""
    plans = {}
    for study, config in configure(folder, keys).items():
        refuse_code_from(folder.path, config, keys)
        # A plan checks the model and sizes its engine. It writes nothing, so its folder never comes to exist.
        plans[study] = make_plan(config.model_copy(update={"out": str(folder.path / "probes" / "unplayed")}), here=True)
    games = lab_games(folder.decisions().to_pylist(), folder.actions().to_pylist())
    results, rows = Results(folder.path / "probes"), []
    with RunningEngines([spec for plan in plans.values() for spec in plan.specs.values()]) as engines:
        for study, plan in plans.items():
            described = folder.source["studies"][study]
            prompts = prompts_by_game(plan.config, described)
            # The games are drawn by lot, since a file is often in order of city or session.
            numbers = sorted(range(described["games"]), key=partial(draws.derive, "human games", study))[:most]
            turns = [turn for number in numbers for turn in _turns(prompts[number], number, games[study, number])]
            for turn, answer in zip(turns, _answers(study, plan, turns, engines, results), strict=True):
                rows += [{"study": study, "model": plan.seats[0].name} | row for row in turn.rows(answer)]
    model, config = plan.seats[0], plan.config
    predictor = key_of([treatment(plan.config) for plan in plans.values()])[:12]
    settings = {
        "display_name": model.display_name,
        "revision": model.revision,
        "scripted": model.scripted,
        "wording": config.wordings[0],
        "temperature": config.temperature,
        "thinks": model.thinks,
    }
    write_predictions(folder, predictor, rows, settings)


def _turns(prompts: Prompts, number: int, played: LabGame) -> Iterator[_PersonTurn]:
    """A game's turns: all of them among humans, and the punishments under the other labels."""
    config = prompts.config
    for condition in config.conditions:
        key, turns = GameKey(condition, config.pairings[0], config.wordings[0], number), []
        game = Game(prompts, key, matching=played.matching)
        for decisions in game.replay(played.rounds):
            if condition != HUMAN and game.stage != "punish":
                continue
            for turn in game.turns():
                answers = {field.key: decisions[turn.seat].choice(field).value for field in turn.fields}
                turns.append(_PersonTurn(config, turn, answers))
        yield from sorted(turns, key=lambda person: person.turn.seat)  # A conversation stays together, for the cache.


def _answers(
    study: str, plan: Plan, turns: Sequence[_PersonTurn], engines: RunningEngines, results: Results
) -> list[Answer]:
    if not plan.specs:
        script = ScriptedPlayer(plan.config, 0)
        return [
            {"fields": [(script.distribution(turn, field, {}), None) for field in turn.fields]} for _, turn, _ in turns
        ]
    identity = key_of(model_identity(plan.seats[0]))
    keys = [turn.key(identity) for turn in turns]
    pending = {key: turn for key, turn in zip(keys, turns, strict=True) if key not in results.answers}
    counts = f"{len(pending):,} of {len(set(keys)):,}"
    log.info("Games %s: %s distinct turns are left to ask.", study.replace("_", " "), counts)
    if pending:
        (model,) = engines.models([plan.specs[0]], plan.config.engine, plan.config.sampler)
        first = turns[0].turn
        caveats = caveats_of(model, Prompt(first.messages, replies.opening(None)), first.fields[0].values)
        ask(model, pending, _answer, results, "turns", [*plan.caveats, *caveats])
    return [results.answers[key] for key in keys]


async def _answer(model: LanguageModel, person: _PersonTurn) -> Answer:
    """The distribution of each field, after the person's own answers to those before it."""
    config, turn, answers = person
    thought = await think(model, config.seats[0], Prompt(turn.messages), person.seed)
    scoring = []
    for place, field in enumerate(turn.fields):
        opening = replies.opening(None, field.key, dict(itertools.islice(answers.items(), place)))
        prompt = Prompt(turn.messages, opening, replies.closing(field, turn.fields), thought.text or "")
        scoring.append(model.score(prompt, field.values, config.temperature))
    fields = list(map(tuple, await asyncio.gather(*scoring)))
    return {"fields": fields, "thinking": thought.text, "forced_close": thought.cut} | engine_columns(model)
