"""The table of actions: a row for each message, and for the points that a seat puts on each target."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from pgg_local.columns import GAME_COLUMNS, RUN_COLUMNS
from pgg_local.config.identity import seat_names
from pgg_local.game.stages import Contribute
from pgg_local.play.design import GameKey
from pgg_local.store.folder import Folder, ImportedFolder, RunFolder
from pgg_local.store.tables import DECISIONS, imported_batches, run_columns, schema

NAME, IMPORTED = "actions.parquet", "imported_actions.parquet"
ACTIONS = pa.unify_schemas(
    [
        pa.schema(map(DECISIONS.field, [*RUN_COLUMNS, *GAME_COLUMNS, "round", "seat", "model", "disposition"])),
        schema(stage="text", target="int", target_label="text", value="int", probabilities="floats", text="text"),
        schema(order="int", contribution="int", target_contribution="int", target_has_own_name="bool"),
        schema(legal_mass="float", text_truncated="bool", reasoning="text", truncated="bool", thinking="text"),
        schema(forced_close="bool", finished="bool", scripted="bool"),
    ]
)


def has_actions(folder: Folder) -> bool:
    if isinstance(folder, RunFolder):
        return len(folder.config.game.stages) > 1
    return folder.of_humans and any(len(each["game"]["stages"]) > 1 for each in folder.source["studies"].values())


def _rows(run: RunFolder, key: GameKey, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    seats = run.config.seats
    shared = run_columns(run) | key._asdict() | {"finished": run.is_finished(key)}
    labels = [run.prompts.of(key.cell, seat, key.game).labels for seat in range(len(seats))]
    for round, played in enumerate(run.journal.rounds(key), 1):
        given = [decision.choices[0].value for decision in played[Contribute.name]]
        for stage in (stage for stage in run.config.game.stages if stage != Contribute.name):
            for seat, (model, decision) in enumerate(zip(seats, played[stage], strict=True)):
                row = shared | {"round": round, "seat": seat, "model": names[seat], "stage": stage}
                row |= {"disposition": key.pairing[seat], "contribution": given[seat], "scripted": model.scripted}
                # What the model wrote before its reply stands once, with the reply's first field.
                written = {
                    name: getattr(decision, name) for name in ("reasoning", "truncated", "thinking", "forced_close")
                }
                for order, (value, probabilities, legal_mass, target, truncated) in enumerate(decision.choices):
                    answer = {"text": value, "text_truncated": truncated}
                    if target is not None:
                        label = labels[seat][target]
                        answer = {"target": target, "target_label": label, "target_contribution": given[target]}
                        answer |= {"target_has_own_name": label == model.display_name, "value": value}
                        answer |= {"probabilities": probabilities, "legal_mass": legal_mass}
                    yield row | answer | {"order": order} | ({} if order else written)


def action_batches(folder: Folder) -> Iterator[pa.Table]:
    """The actions of a folder, some games at a time. A game with no stage but contributing has none."""
    rows: list[dict[str, Any]] = []
    if isinstance(folder, RunFolder) and has_actions(folder):
        names = seat_names(folder.config)
        for key in sorted(folder.journal):
            rows += _rows(folder, key, names)
            if len(rows) >= 20_000:
                yield pa.Table.from_pylist(rows, ACTIONS)
                rows = []
    elif isinstance(folder, ImportedFolder) and has_actions(folder):
        yield from imported_batches(folder, IMPORTED, ACTIONS)
    yield pa.Table.from_pylist(rows, ACTIONS)
