"""Put a model in each person's seat: score it on the history that the person really faced."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import pyarrow.compute as pc

from pgg_local.analysis.humans import HUMAN
from pgg_local.config.identity import model_identity, treatment
from pgg_local.config.schema import Config
from pgg_local.engines.messages import Prompt
from pgg_local.engines.model import LanguageModel
from pgg_local.engines.pool import EnginePool
from pgg_local.errors import UserError
from pgg_local.game.state import Field
from pgg_local.play import draws, replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import Game, Round, Turn
from pgg_local.play.prompts import Prompts
from pgg_local.play.reasoning import think
from pgg_local.play.scripted import Script
from pgg_local.store.folder import ImportedFolder
from pgg_local.store.log import Answer, Results, key_of
from pgg_local.store.probes import write_predictions
from pgg_local.workflows.describe import caveats_of
from pgg_local.workflows.humans.importer import PersonRound, as_round, prompts_by_game
from pgg_local.workflows.plan import Plan, make_plan
from pgg_local.workflows.questions import ask, check_keys, engine_columns
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)


class PersonTurn(NamedTuple):
    """A turn as a model is shown it, with what the person answered in each of its fields."""

    turn: Turn
    answers: Sequence[tuple[Field, int]]

    def seed(self, config: Config) -> int:
        """The seed of the thought before the reply, which the conditions share."""
        turn = self.turn
        return draws.derive(draws.sampling_seed(config.seed, turn.key, turn.round, turn.seat, paired=True), turn.stage)

    def key(self, config: Config, model: str) -> str:
        """The same for all turns that put the same thing to `model`, so that they are asked once."""
        seed = self.seed(config) if config.seats[0].thinks else None
        # Stored answers are found by this text, so it keeps the form that it has always had.
        fields = [
            f"Number(name={field.key!r}, values={field.values}, target={field.target})" for field, _ in self.answers
        ]
        before = [f"({field}, {value})" for field, (_, value) in zip(fields[:-1], self.answers, strict=False)]
        return key_of(model, self.turn.digest, f"[{', '.join(before)}]", fields[-1], config.temperature, seed)


class _PlayedGame(NamedTuple):
    """The rounds of one game, each with its groups."""

    rounds: list[Round]
    groups: list[list[list[int]]]


def configure(folder: ImportedFolder, keys: Sequence[str]) -> dict[str, Config]:
    """For each study of the import, its first game with the chosen model in every seat."""
    if not check_keys("probe", keys, ("model", "engine", "temperature", "seed", "wordings")) & {"model", "model.id"}:
        raise UserError("people played these games, so name the model to put in their seats, as in model=smollm2.")
    configs = {name: prompts_by_game(study, keys)[0].config for name, study in folder.source["studies"].items()}
    if any(config.wordings[1:] for config in configs.values()):
        raise UserError("a model is put in people's seats under one wording at a time. Run probe once for each.")
    return configs


def probe_humans(folder: ImportedFolder, keys: Sequence[str], games: int | None) -> None:
    """Ask what is left to ask of `games` games of each study, or of all, and write the model's predictions."""
    plans = {}
    for study, config in configure(folder, keys).items():
        refuse_code_from(folder.path, config, keys)
        # A plan checks the model and sizes its engine. It writes nothing, so its folder never comes to exist.
        plans[study] = make_plan(config.model_copy(update={"out": str(folder.path / "probes" / "unplayed")}), here=True)
    results, rows = Results(folder.path / "probes"), []
    with EnginePool([spec for plan in plans.values() for spec in plan.specs.values()]) as pool:
        for study, plan in plans.items():
            shared, turns = {"study": study, "model": plan.seats[0].name}, list[PersonTurn]()
            prompts = cache(partial(_prompts, plan.config))
            for number, game in _games(folder, study, games).items():
                turns += _person_turns(prompts(sum(map(len, game.groups[0]))), number, game)
            for turn, answer in zip(turns, _answers(study, plan, turns, pool, results), strict=True):
                rows += [shared | row for row in _rows(plan.config, turn, answer)]
    config = plan.config
    model, predictor = config.seats[0], key_of([treatment(plan.config) for plan in plans.values()])[:12]
    settings = {
        "display_name": model.display_name,
        "revision": model.revision,
        "scripted": model.scripted,
        "wording": config.wordings[0],
        "temperature": config.temperature,
        "thinks": model.thinks,
    }
    write_predictions(folder, predictor, rows, settings)


def _prompts(config: Config, seats: int) -> Prompts:
    """The texts of a game with so many seats. Lab sessions differ in size."""
    population = {"population": seats} if config.game.population else {}
    return Prompts(config.model_copy(update={"game": config.game.model_copy(update=population)}))


def _games(folder: ImportedFolder, study: str, most: int | None) -> dict[int, _PlayedGame]:
    """The rounds of some games. They are drawn by lot, since a file is often in order of city or session."""
    games = range(folder.source["studies"][study]["games"])
    chosen = sorted(games, key=lambda game: draws.derive("human games", study, game))[:most]
    wanted = (pc.field("study") == study) & pc.field("game").isin(chosen)
    points: dict[tuple[int, int, int], dict[int, int]] = defaultdict(dict)
    for row in folder.actions().filter(wanted).to_pylist():
        points[row["game"], row["round"], row["seat"]][row["target"]] = row["value"]
    rounds: dict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
    for row in folder.decisions().filter(wanted).sort_by([("round", "ascending"), ("seat", "ascending")]).to_pylist():
        rounds[row["game"], row["round"]].append(row)
    played = {game: _PlayedGame([], []) for game in chosen}
    for (game, round), rows in rounds.items():
        members, moves = defaultdict(list), {}
        for seat, row in enumerate(rows):
            members[row.get("group") or 0].append(seat)
            moves[seat] = PersonRound(row["contribution"], row.get("belief"), points[game, round, seat])
        groups = [members[number] for number in sorted(members)]
        played[game].rounds.append(as_round(moves, groups))
        played[game].groups.append(groups)
    return played


def _person_turns(prompts: Prompts, number: int, played: _PlayedGame) -> Iterator[PersonTurn]:
    """A game's turns: all of them among humans, and the punishments under the other labels.

    A conversation's turns stay together, for the engine's cache.
    """
    config = prompts.config
    for condition in config.conditions:
        key, turns = GameKey(condition, config.pairings[0], config.wordings[0], number), []
        game = Game(prompts, key, matching=lambda round: played.groups[round - 1])
        for decisions in game.replay(played.rounds):
            if condition == HUMAN or game.stage == "punish":
                for turn in game.turns():
                    decision = decisions[turn.seat]
                    turns.append(PersonTurn(turn, [(field, decision.choice(field).value) for field in turn.fields]))
        yield from sorted(turns, key=lambda person: person.turn.seat)


def _answers(study: str, plan: Plan, turns: Sequence[PersonTurn], pool: EnginePool, results: Results) -> list[Answer]:
    config = plan.config
    if not plan.specs:
        script = Script(config, 0)
        return [
            {"fields": [(script.distribution(turn, field, {}), None) for field, _ in moves]} for turn, moves in turns
        ]
    identity = key_of(model_identity(config.seats[0]))
    keys = [turn.key(config, identity) for turn in turns]
    pending = {key: turn for key, turn in zip(keys, turns, strict=True) if key not in results.answers}
    counts = f"{len(pending):,} of {len(set(keys)):,}"
    log.info("Games %s: %s distinct turns are left to ask.", study.replace("_", " "), counts)
    if pending:
        (model,) = pool.models([plan.specs[0]], config.engine, config.sampler)
        first = Prompt(turns[0].turn.messages, replies.opening(None))
        caveats = [*plan.caveats, *caveats_of(model, first, turns[0].turn.fields[0].values)]
        ask(model, pending, partial(_answer, config), results, "turns", caveats)
    return [results.answers[key] for key in keys]


async def _answer(config: Config, model: LanguageModel, person: PersonTurn) -> Answer:
    """The distribution of each field, after the person's own answers to those before it."""
    messages, earlier, scoring = person.turn.messages, dict[str, int](), []
    thought = await think(model, config.seats[0], Prompt(messages), person.seed(config))
    for field, value in person.answers:
        closing = "}" if field is person.turn.fields[-1] else ","
        prompt = Prompt(messages, replies.opening(None, field.key, earlier), closing, thought.text or "")
        scoring.append(model.score(prompt, field.values, config.temperature))
        earlier[field.key] = value
    fields = list(map(tuple, await asyncio.gather(*scoring)))
    return {"fields": fields, "thinking": thought.text, "forced_close": thought.cut} | engine_columns(model)


def _rows(config: Config, person: PersonTurn, answer: Answer) -> Iterator[dict[str, Any]]:
    turn, name = person.turn, config.seats[0].display_name
    shared = {"condition": turn.key.condition, "game": turn.key.game, "round": turn.round, "seat": turn.seat}
    shared |= {"stage": turn.stage, "engine": answer.get("engine"), "dtype": answer.get("dtype")}
    thought = {key: answer.get(key) for key in ("thinking", "forced_close")}
    for (field, value), (probabilities, legal_mass) in zip(person.answers, answer["fields"], strict=True):
        row = shared | thought | {"value": value, "probabilities": probabilities, "legal_mass": legal_mass}
        row["expected"] = sum(points * chance for points, chance in enumerate(probabilities))
        if field.target is not None:
            row |= {
                "target": turn.members[field.target],
                "target_has_own_name": turn.prompts.labels(turn.round)[field.target] == name,
            }
            row["target_contribution"] = turn.view.revealed["contribution"][field.target]
        yield row | {"contribution": value if turn.stage == "contribute" else turn.view.values.get("contribution")}
        thought = {}  # It stands once, with the reply's first field.
