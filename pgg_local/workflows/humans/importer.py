"""Games that people played, read into a run folder."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from pgg_local.analysis.humans import HUMAN, PEOPLE, STUDIES, published
from pgg_local.columns import lineup
from pgg_local.config.schema import Config
from pgg_local.errors import UserError
from pgg_local.game.stages import Contribute, Punish
from pgg_local.play.design import GameKey
from pgg_local.play.game import Choice, Decision, Game, Round
from pgg_local.play.prompts import Prompts
from pgg_local.reporting.exports import csv
from pgg_local.store import actions, files, manifest, tables
from pgg_local.store.folder import HUMANS, run_name
from pgg_local.workflows.humans.groups import Group, read_groups
from pgg_local.workflows.humans.protocol import human_config

Record = dict[str, Any]


def import_humans(path: Path, out: Path, stated: Mapping[str, Any]) -> Record:
    """Write the games in a file as the run folder `out`, and return what its run.json says of them.

    `stated` has the `game.*` keys in which their rules differ from the published protocol.
    """
    rules = published().rules | dict(stated)
    human_config(rules)  # So that a rule is refused before a move that breaks it.
    groups, is_dryad = read_groups(path, rules["endowment"], rules["punish.most"])
    fixed = [key for key in published().rules if key not in ("punish.capped", "feedback")]
    if is_dryad and (changed := [key for key in fixed if rules[key] != published().rules[key]]):
        raise UserError(f"{path} is the Dryad file, whose rules are known. Leave out --{changed[0].split('.')[-1]}.")
    if not any(group.punishes for group in groups) and any(key.startswith("punish.") for key in stated):
        raise UserError(f"{path} holds no punishment. Add the columns target and punishment, or leave out its terms.")
    decided, punished, people, studies = list[Record](), list[Record](), list[Sequence[object]](), {}
    for punishes, study in STUDIES.items():
        if not (own := [group for group in groups if group.punishes == punishes]):
            continue
        game = rules | {"players": len(own[0].players), "rounds": own[0].rounds}
        if not punishes:
            game = {key: value for key, value in game.items() if "." not in key} | {"stages": [Contribute.name]}
        elif game.pop("feedback") == "pool" and len(own) == len(groups):
            raise UserError("a player who punishes sees what each other gave. Leave out --feedback.")
        studies[study], prompts = {"games": len(own), "game": game}, Prompts(human_config(game))
        for number, group in enumerate(own):
            key, rounds = GameKey(HUMAN, "N" * game["players"], "", number), _rounds(group)
            shared = _shared(study, prompts.config, key)
            settled = Game.after(prompts, key._replace(wording=prompts.config.wordings[0]), rounds)
            decided += [shared | {"city": group.city} | row for row in _decisions(settled, rounds)]
            punished += [shared | row for row in _punishments(rounds)]
            people += [(study, number, seat, group.name, name, group.city) for seat, name in enumerate(group.players)]
    digest = hashlib.sha256(json.dumps([studies, people, decided, punished], sort_keys=True).encode()).hexdigest()
    source = {"kind": HUMANS, **_description(path, is_dryad, studies), "sha256": digest, "studies": studies}
    source |= {"games": len(groups), "decisions": len(decided)}
    _write(out, source, decided, punished, people)
    return source


def _rounds(group: Group) -> list[Round]:
    def played(round: int) -> Round:
        given = [Decision((Choice(group.contributions[round, player]),)) for player in group.players]
        return {Contribute.name: given} | (
            {Punish.name: [aimed(round, player) for player in group.players]} if group.punishes else {}
        )

    def aimed(round: int, player: str) -> Decision:
        others = [(seat, other) for seat, other in enumerate(group.players) if other != player]
        return Decision(tuple(Choice(group.points[round, player, other], target=seat) for seat, other in others))

    return [played(round) for round in range(1, group.rounds + 1)]


def _shared(study: str, config: Config, key: GameKey) -> Record:
    game = config.game
    return {
        **key._replace(wording="lab")._asdict(),
        **game.model_dump(include={"multiplier", "endowment", "rounds", "players"}),
        "study": study,
        "lineup": lineup([PEOPLE] * game.players),
        "decoding": HUMAN,
        "model": PEOPLE,
        "disposition": "N",
        "length": game.rounds,
        "variations": json.dumps(game.variations) if game.variations else None,
        "estimator": "plain",
        "finished": True,
        **dict.fromkeys(("scripted", "truncated", "failed", "forced_close"), False),
    }


def _decisions(game: Game, rounds: Sequence[Round]) -> Iterator[Record]:
    for index, played in enumerate(rounds):
        for seat, outcomes in enumerate(game.outcomes):
            outcome = outcomes[index]
            sent, received = tables.sanctions(played, Punish.name, seat, outcome.punishment_received)
            row = {"round": index + 1, "seat": seat, "contribution": outcome.contribution, "pool": outcome.pool}
            points = {"gain": float(outcome.gain), "total": float(outcome.total)}
            yield row | points | {"punishment_sent": sent, "punishment_received": received}


def _punishments(rounds: Sequence[Round]) -> Iterator[Record]:
    for round, played in enumerate(rounds, 1):
        given = [decision.choices[0].value for decision in played[Contribute.name]]
        for seat, decision in enumerate(played.get(Punish.name, ())):
            row = {"round": round, "seat": seat, "stage": Punish.name, "contribution": given[seat]}
            for choice in decision.choices:
                assert choice.target is not None
                aim = {"target": choice.target, "target_contribution": given[choice.target]}
                yield row | aim | {"value": choice.value, "target_has_own_name": False}


def _description(path: Path, is_dryad: bool, studies: Mapping[str, Record]) -> Record:
    """The words with which a report names and credits the games."""
    name = run_name(path)
    credit = published().credit if is_dryad else name
    sentences = [f"We reanalysed games that people played, from {credit}."]
    for study, each in studies.items():
        game = each["game"]
        sentences.append(
            f"{study.replace('_', ' ').capitalize()}, {each['games']:,} fixed group{'s' * (each['games'] > 1)} of "
            f"{game['players']} played "
            f"{game['rounds']} rounds of {game['endowment']} points with a multiplier of {game['multiplier']:g}."
        )
        if Punish.name in game["stages"]:
            cap = ", and we took it that a target lost at most that round's gain" if game["punish.capped"] else ""
            sentences.append(
                f"A player could put up to {game['punish.most']} points on each other player. A point cost its sender "
                f"{game['punish.cost']:g} and its target {game['punish.impact']:g}{cap}."
            )
    title = "The human games of Herrmann, Thöni and Gächter" if is_dryad else f"The human games in {name}"
    methods = " ".join([*sentences, "We computed the gains from the moves."])
    return {"title": title, "credit": credit, "methods": methods, "public": is_dryad}


def _write(
    out: Path, source: Record, decided: list[Record], punished: list[Record], people: Sequence[Sequence[object]]
) -> None:
    if not manifest.exists(out) and out.is_dir() and (other := next(out.glob("[!.]*"), None)):
        raise UserError(f"{out} holds {other.name} but is not a run folder. Choose a new or empty --out.")
    manifest.refuse_other_games(out, source)
    participants = pd.DataFrame(people, columns=["study", "game", "seat", "group", "player", "city"])
    try:
        manifest.create_imported(out, source)  # First, so that the same command mends a folder that is half written.
        files.write_text(out / "participants.csv", csv(participants))
        for name, schema, rows in (
            (tables.IMPORTED, tables.DECISIONS, decided),
            (actions.IMPORTED, actions.ACTIONS, punished),
        ):
            tables.write_table(out / name, schema, [pa.Table.from_pylist(rows, schema)])
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from error
