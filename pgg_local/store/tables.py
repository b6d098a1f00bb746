"""The tables of decisions and actions: their columns, the rows that a game gives, and their files.

A decision is a seat's round. An action is one field of a reply: in the public goods game of formats 1 and 2, a message
or the points that a seat puts on one target, and in any other game every answer and every lot.
"""

import itertools
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pgg_local.columns import GAME_COLUMNS, GENERAL, RUN_COLUMNS, expected_column, lineup, needs_general_estimator
from pgg_local.config.game import PublicGoodsSettings
from pgg_local.config.identity import seat_names
from pgg_local.config.schema import Config
from pgg_local.game.formula import Number, number
from pgg_local.game.names import GameError
from pgg_local.game.rules import seated
from pgg_local.game.state import Field, Matching, SeatRound
from pgg_local.play.design import GameKey
from pgg_local.play.game import NOT_ASKED, Choice, Decision, Game, Round, game_length
from pgg_local.play.prompts import Prompts
from pgg_local.store import files

if TYPE_CHECKING:
    import pandas as pd

#: The values of one row, by column. A column that is left out is empty.
Record = dict[str, Any]

DECISIONS_FILE, ACTIONS_FILE = "decisions.parquet", "actions.parquet"
IMPORTED_DECISIONS, IMPORTED_ACTIONS = "imported.parquet", "imported_actions.parquet"
_BATCH_ROWS = 20_000
_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "floats": pa.list_(pa.float64()),
    "texts": pa.list_(pa.string()),
}


def schema(**columns: str) -> pa.Schema:
    """A table's schema, from the name of each column's type."""
    return pa.schema((name, _TYPES[kind]) for name, kind in columns.items())


DECISIONS = pa.unify_schemas(
    [
        schema(run="text", study="text", lineup="text", temperature="float", multiplier="float", endowment="int"),
        schema(rounds="int", players="int", seed="int", decoding="text"),
        schema(condition="text", label="text", pairing="text", wording="text", game="int", round="int", seat="int"),
        schema(model="text", disposition="text", contribution="int", pool="int", gain="float", total="float"),
        schema(probabilities="floats", legal_mass="float", reasoning="text", truncated="bool", failed="bool"),
        schema(finished="bool", scripted="bool", length="int", thinking="text", forced_close="bool"),
        schema(punishment_sent="int", punishment_received="int", reward_sent="int", reward_received="int"),
        schema(variations="text", contrasts="text", smallest_effect="float", estimator="text", city="text"),
    ]
)
ACTIONS = pa.unify_schemas(
    [
        pa.schema(map(DECISIONS.field, [*RUN_COLUMNS, *GAME_COLUMNS, "round", "seat", "model", "disposition"])),
        schema(stage="text", target="int", target_label="text", value="int", probabilities="floats", text="text"),
        schema(order="int", contribution="int", target_contribution="int", target_has_own_name="bool"),
        schema(legal_mass="float", text_truncated="bool", reasoning="text", truncated="bool", thinking="text"),
        schema(forced_close="bool", finished="bool", scripted="bool"),
    ]
)
NEW_IN_FORMAT_2 = DECISIONS.names[DECISIONS.names.index("finished") :]
#: The decisions of people whose groups changed.
DECISIONS_AMONG_STRANGERS = pa.unify_schemas([DECISIONS, schema(role="int", group="int", belief="int")])
_OF_GAME_FILES = schema(game_name="text", role="int", word_order="int")
# The columns that the public goods game fills, and that any game may have as outcomes.
_MEASURES = ("contribution", "pool", "punishment_sent", "punishment_received", "reward_sent", "reward_received")
# The stages of the public goods game in which points are sent, and what their columns are called.
_SANCTIONS = {"punish": "punishment", "reward": "reward"}
# The columns that the analysis and the export add.
_DERIVED = re.compile(r"first_round|final_points|by_round|(game|pair|player)_id|others_last|expected|p_\d+")


def decision_schema(config: Config) -> pa.Schema:
    """The columns of a run's decisions. A game file adds two for each outcome: its value, and its expected value."""
    if isinstance(config.game, PublicGoodsSettings):
        return DECISIONS
    added = schema(outcomes="text", answer_index="int", drawn_length="int", word_orders="int")
    groups = schema(group="int") if config.game.population else ()
    rules, fields = config.game.rules, {field.name: field for field in (*DECISIONS, *_OF_GAME_FILES, *added, *groups)}
    for name in rules.outcomes:
        is_taken = (name in fields and name not in _MEASURES) or _DERIVED.fullmatch(name)
        if is_taken or expected_column(name) in rules.outcomes:
            raise GameError(rules.file, f"outcomes.{name}", f"the tables have a column {name} already. Rename it")
        fields |= {column: pa.field(column, pa.float64()) for column in (name, expected_column(name))}
    return pa.schema(fields.values())


def action_schema(config: Config) -> pa.Schema:
    if isinstance(config.game, PublicGoodsSettings):
        return ACTIONS
    groups = schema(group="int", target_place="int") if config.game.population else ()
    return pa.schema([*ACTIONS, *_OF_GAME_FILES, *schema(field="text", options="texts", drawn="bool"), *groups])


def run_columns(config: Config) -> Record:
    """The values that all rows of a config share, but for the run's name."""
    game, rules = config.game, config.game.rules
    multiplier = rules.shared_parameter("multiplier")
    variations = game.variations | game.model_dump(include={"stop_after"})
    return {
        **config.model_dump(include={"study", "temperature", "seed", "decoding", "smallest_effect"}),
        **game.model_dump(include={"rounds", "players"}),
        "lineup": lineup(seat_names(config)),
        "multiplier": float(multiplier) if isinstance(multiplier, int | Fraction) else None,
        "endowment": _whole(rules.shared_parameter("endowment")),
        "failed": False,
        "variations": json.dumps(variations) if variations else None,
        "contrasts": json.dumps(config.contrasts, ensure_ascii=False) if config.contrasts else None,
        "estimator": config.estimator or (GENERAL if needs_general_estimator(game.variations) else "adjusted"),
        "game_name": game.name,
        "word_orders": rules.word_orders,
        "outcomes": json.dumps([outcome._asdict() for outcome in rules.outcomes.values()], ensure_ascii=False),
    }


class StoredGame(NamedTuple):
    """The rounds that a game has so far, and its `length` once it is finished."""

    key: GameKey
    rounds: Sequence[Round]
    length: int
    #: The groups of strangers, where they were not drawn from the seed.
    matching: Matching | None = None


class _Answer(NamedTuple):
    """One field of a seat's round. A lot has no place in a reply, and no decision that holds it."""

    stage: str
    field: Field
    choice: Choice
    order: int | None = None
    decision: Decision = NOT_ASKED


class GameRows:
    """Builds the rows of a config's games, whoever played them.

    A game file is played again from its journal. That takes three times as long as the rows of formats 1 and 2 need,
    since there a seat's gain follows from a few whole numbers, and is worked out once for each set of them.
    """

    def __init__(self, prompts: Prompts) -> None:
        self._prompts, self._config, self._rules = prompts, prompts.config, prompts.rules
        self._names = seat_names(self._config)
        self._outcome_by_answer = lru_cache(maxsize=4096)(self._rules.outcome_by_answer)
        self._gain = lru_cache(maxsize=2**16)(self._work_out_gain)
        is_papers = isinstance(self._config.game, PublicGoodsSettings)
        self.decisions = self._paper_decisions if is_papers else self._file_decisions
        self.actions = self._paper_actions if is_papers else self._file_actions

    def _seat_columns(self, game: StoredGame) -> list[Record]:
        """For each seat of one group, the columns that are the same in every round, and its `texts`."""
        key, orders = game.key, self._rules.word_orders
        shared = key._asdict() | {"length": game.length, "finished": len(game.rounds) >= game.length}
        shared["word_order"] = key.game % orders if orders > 1 else None
        seats = []
        for seat, model in enumerate(self._config.seats):
            row = shared | {"seat": seat, "role": seat, "model": self._names[seat], "scripted": model.scripted}
            seats.append(row | {"disposition": key.pairing[seat], "texts": self._prompts.of(key.cell, seat, key.game)})
        return seats

    def _action(self, turn: Record, choice: Choice, is_text: bool, order: int | None, decision: Decision) -> Record:
        """One field's row. What the model wrote before its reply stands once, with the reply's first field."""
        row = turn | {"order": order, "probabilities": choice.probabilities, "legal_mass": choice.legal_mass}
        row["text" if isinstance(choice.value, str) else "value"] = choice.value
        row["text_truncated"] = choice.truncated if is_text else None
        if choice.target is not None:
            label = turn["texts"].labels(turn["round"])[choice.target]
            row |= {"target_place": choice.target, "target_label": label}
            row["target_has_own_name"] = label == self._config.seats[turn["role"]].display_name
        return row | _written(decision) if order == 0 else row

    def _paper_decisions(self, game: StoredGame) -> Iterator[Record]:
        seats = self._seat_columns(game)
        totals: list[Number] = [0] * len(seats)
        for round, played in enumerate(game.rounds, 1):
            pool = sum(decision.choices[0].value for decision in played["contribute"])
            points = {stage: _sent_and_received(played[stage]) for stage in self._rules.stages if stage in _SANCTIONS}
            for seat, decision in enumerate(played["contribute"]):
                (choice,) = decision.choices
                own_points = [(stage, *points[stage][seat]) for stage in points]
                gain = self._gain(choice.value, pool, *own_points)
                totals[seat] += gain
                row = seats[seat] | _written(decision)
                row.update(round=round, label=row["texts"].recorded_label(round), contribution=choice.value, pool=pool)
                row.update(gain=float(gain), total=float(totals[seat]))
                row.update(probabilities=choice.probabilities, legal_mass=choice.legal_mass)
                for stage, sent, received in own_points:
                    row[f"{_SANCTIONS[stage]}_sent"], row[f"{_SANCTIONS[stage]}_received"] = sent, received
                yield row

    def _work_out_gain(self, contribution: int, pool: int, *sanctions: tuple[str, int, int]) -> Number:
        """A seat's gain, by the formulas of the game's file. A sanction is a stage, with points sent and received."""
        stages: Any = self._rules.stages
        (scope,) = seated([self._rules.constants(1)[0] | {"contribution": contribution, "pool": pool}])
        scope.values["gain"] = stages["contribute"].pay(scope)
        for stage, sent, received in sanctions:
            (field,) = stages[stage].ask
            scope.values[field], scope.received[field] = [sent], {0: received}
            for name, formula in stages[stage].let.items():
                scope.values[name] = formula(scope)
            scope.values["gain"] += stages[stage].pay(scope)
        return number(scope.values["gain"])

    def _paper_actions(self, game: StoredGame) -> Iterator[Record]:
        seats, stages = self._seat_columns(game), [stage for stage in self._rules.stages if stage != "contribute"]
        for round, played in enumerate(game.rounds, 1):
            given = {seat: decision.choices[0].value for seat, decision in enumerate(played["contribute"])}
            for stage, seat in itertools.product(stages, given):
                turn = seats[seat] | {"round": round, "stage": stage, "contribution": given[seat]}
                for order, choice in enumerate(played[stage][seat].choices):
                    row = self._action(turn, choice, stage == "talk", order, played[stage][seat])
                    yield row | {"target": choice.target, "target_contribution": given.get(choice.target)}

    def _replayed(self, stored: StoredGame) -> Iterator[tuple[Record, SeatRound, list[_Answer]]]:
        """By round and then by seat: the columns that name the seat's round, and its values and answers."""
        game = Game(self._prompts, stored.key, matching=stored.matching)
        by_role = self._seat_columns(stored)
        answers: dict[tuple[int, int], list[_Answer]] = defaultdict(list)
        for decisions in game.replay(stored.rounds):
            for seat, decision in enumerate(decisions):
                answers[game.round, seat] += _answers(game, seat, decision)
        for (round, seat), own_answers in answers.items():
            finished = game.history[seat][round - 1]
            row = by_role[seat % len(by_role)] | {"seat": seat, "round": round, "group": finished.group_number}
            yield row | {name: _whole(finished.values.get(name)) for name in _MEASURES}, finished, own_answers

    def _file_decisions(self, game: StoredGame) -> Iterator[Record]:
        stages, main_field = self._rules.stages, self._rules.main_field
        before_main = set(itertools.takewhile(lambda name: main_field not in stages[name].ask, stages))
        drawn_length = game_length(self._config, game.key)
        for row, finished, answers in self._replayed(game):
            row |= {"label": row["texts"].recorded_label(row["round"]), "drawn_length": drawn_length}
            row |= {"gain": float(finished.values["gain"]), "total": float(finished.values["total"])}
            row |= _all_written([answer.decision for answer in answers if answer.order == 0])
            # The numbers and words that the seat chose. The row has the main one's distribution, or else the first's.
            chosen = [answer for answer in answers if answer.order is not None and answer.field.target is None]
            chosen = [answer for answer in chosen if not answer.field.is_text]
            main = min(chosen, key=lambda answer: answer.field.name != main_field, default=None)
            if main:
                row |= {"probabilities": main.choice.probabilities, "legal_mass": main.choice.legal_mass}
            # An answer before the main field may decide whether that is asked, which would bias the adjusted estimator.
            if main and main.stage not in before_main:
                row["answer_index"] = main.field.values.index(main.choice.value)
            yield row | self._outcomes(row, finished, chosen)

    def _outcomes(self, row: Record, finished: SeatRound, chosen: Sequence[_Answer]) -> Record:
        """Each outcome, and its mean over the stored distribution where one answer decides it."""
        columns: Record = dict.fromkeys(self._rules.outcomes)
        for name, value in finished.outcomes.items():
            columns[name] = float(value)
            for answer in chosen:
                field, probabilities = answer.field, answer.choice.probabilities
                values = self._outcome_by_answer(name, row["round"], row["role"], field.name, field.values)
                if values and probabilities:
                    weighted = zip(probabilities, values, strict=True)
                    columns[expected_column(name)] = math.fsum(chance * float(value) for chance, value in weighted)
        return columns

    def _file_actions(self, game: StoredGame) -> Iterator[Record]:
        rows, stages = [], list(self._rules.stages)
        for turn, finished, answers in self._replayed(game):
            for stage, field, choice, order, decision in answers:
                row = self._action(turn, choice, field.is_text, order, decision)
                row |= {"stage": stage, "field": field.name, "drawn": order is None}
                row["options"] = None if field.is_text else _options(field.values)
                if field.target is not None:
                    row["target"] = finished.members[field.target]
                    row["target_contribution"] = _whole(finished.group[field.target].get("contribution"))
                rows.append(row)
        yield from sorted(rows, key=lambda row: (row["round"], stages.index(row["stage"])))


def _answers(game: Game, seat: int, decision: Decision) -> Iterator[_Answer]:
    """A seat's lots and answers in the stage that `game` has reached, in the order in which they were given."""
    for field, value in game.lots[seat]:
        chances = (1 / len(field.values),) * len(field.values)
        yield _Answer(game.stage, field, Choice(value, chances, target=field.target))
    choices = [(field, decision.choice(field)) for field in game.fields[seat]]
    if len(decision.choices) > 1:
        choices.sort(key=lambda pair: decision.choices.index(pair[1]))
    for order, (field, choice) in enumerate(choices):
        yield _Answer(game.stage, field, choice, order, decision)


def _whole(value: Any) -> int | None:
    return value if type(value) is int else None


def _written(decision: Decision) -> Record:
    """What a model wrote before its reply."""
    return {name: getattr(decision, name) for name in ("reasoning", "truncated", "thinking", "forced_close")}


def _all_written(turns: Sequence[Decision]) -> Record:
    """What a model wrote in all of its turns in a round, in their order."""
    row: Record = {flag: any(getattr(turn, flag) for turn in turns) for flag in ("truncated", "forced_close")}
    for kind in ("reasoning", "thinking"):
        texts = [getattr(turn, kind) for turn in turns if getattr(turn, kind) is not None]
        row[kind] = "\n\n".join(filter(None, texts)) if texts else None
    return row


def _sent_and_received(decisions: Sequence[Decision]) -> list[tuple[int, int]]:
    """By seat, the points that it put on the others, and those that they put on it."""
    received = Counter[int | None]()
    for decision in decisions:
        for choice in decision.choices:
            received[choice.target] += choice.value
    return [(sum(choice.value for choice in own.choices), received[seat]) for seat, own in enumerate(decisions)]


@lru_cache(maxsize=256)
def _options(legal: range | tuple[str, ...]) -> list[str]:
    return list(map(str, legal))


def in_batches(games: Iterable[Iterable[Record]], schema: pa.Schema, shared: Mapping[str, Any]) -> Iterator[pa.Table]:
    """The rows of `games` as tables of some whole games each, with the `shared` values in every row."""

    def table(rows: Sequence[Record]) -> pa.Table:
        columns = [
            [shared[name]] * len(rows) if name in shared else [row.get(name) for row in rows] for name in schema.names
        ]
        return pa.table(columns, schema=schema)

    rows: list[Record] = []
    for game in games:
        rows += game
        if len(rows) >= _BATCH_ROWS:
            yield table(rows)
            rows = []
    yield table(rows)


def open_native(path: Path) -> pa.OSFile:
    """A file for Arrow to read. Its threads can let go of a Python file while Python exits, which aborts the process.

    The path is given as bytes, since it may not be UTF-8.
    """
    return pa.OSFile(os.fsencode(path))


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    with open_native(path) as file:
        return pq.ParquetFile(file).read(columns)


def write_table(path: Path, schema: pa.Schema, parts: Iterable[pa.Table]) -> None:
    """Write a Parquet file, which appears whole or not at all."""
    with files.writing(path) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for part in parts:
            writer.write_table(part)


def to_frame(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and a shard does not need it.

    frame: pd.DataFrame = table.to_pandas()
    if table["seed"].null_count:  # An import has no seed, and a float would round those of the other runs.
        frame["seed"] = table["seed"].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return frame
