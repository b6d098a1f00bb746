"""The section on `trace`: where the own name acts, its direction, and what that does beside other names' directions."""

import json
import shlex
from collections.abc import Iterator

import pyarrow as pa

from pgg_local.analysis import trace as analysis
from pgg_local.analysis.contrasts import NAME
from pgg_local.analysis.trace import ADD, DIRECTION, DIRECTION_FILE, READINGS_FILE, REMOVE, STRENGTHS, DirectionReading
from pgg_local.caveats import Caveat
from pgg_local.reporting import figures, words
from pgg_local.reporting.blocks import Command, Content, Csv, Figure, Finding, Heading, for_each_experiment, tabulated
from pgg_local.reporting.gather import Experiment, Report
from pgg_local.reporting.probes import threshold_of_a_move
from pgg_local.store.tables import read_parquet

TITLE = "Inside the model"
_OWN = "own name"
_OWN_LOOK = {_OWN: figures.Look(figures.PALETTE[1], "o")}
_CONCLUSIONS = {
    DirectionReading.NO_GAP: "That gap is under the threshold of {threshold}, so there is no mean gap to carry. Gaps "
    "of opposite signs, as between dispositions, would cancel in it.",
    DirectionReading.TOO_FEW_NAMES: "It takes 19 other real names to single one out, as in +study=screen.",
    DirectionReading.LIKE_OTHERS: "To be singled out, it must rank in the top 5%, and its slope must give a change "
    "of {threshold} at the largest strength.",
    DirectionReading.OPPOSITE: "It stands out, but it steers against the gap, so it does not explain it.",
    DirectionReading.DAMAGES: "It stands out, but the legal mass falls from {mass:.2f} to {least_mass:.2f}, so that "
    "may be damage.",
    DirectionReading.ONLY_STEERS: "{removed} It stands out, but its removal does not show that it carries the gap.",
    DirectionReading.CARRIES: "{removed} So in these prompts it carries {share:.0%} of the gap. That does not show "
    "that it stands for the self: it may hold no more than the answer that the name has led to.",
}


@for_each_experiment(TITLE)
def section(report: Report, experiment: Experiment) -> Iterator[Content]:
    run = experiment.run.played
    if not run or not (run.path / READINGS_FILE).exists():
        return
    try:
        traced = _Traced(experiment)
    except (OSError, pa.ArrowException, LookupError, TypeError, ValueError):  # It must not cost the rest of the report.
        yield Caveat("Trace left out", f"{READINGS_FILE} cannot be read. Run trace again.")
        return
    prompts = words.counted(traced.patching["prompts"].iloc[0], "distinct prompt")
    yield (
        f"This looks inside {experiment.short(traced.about['model'])} as it answers in round 1, on {prompts} of the "
        f"games with no name. Each number is an exact mean {traced.terms.about}, and holds for these prompts. Any "
        "earlier answer, such as a belief, and any message, thought or reasoning is held as it was played, so an "
        "effect through it does not show."
    )
    for part in (traced.where, traced.what, traced.whether, traced.verdict, traced.sweep):
        yield from part()
    if traced.about["cells"] != len(run.cells):
        yield Caveat("Old trace", "the run has gained conditions, pairings or wordings since. Run trace again.")
    rounded = sorted(set(traced.readings["dtype"].dropna()) - {"float32"})
    if rounded:
        doubt = "whose rounding can pass for a small effect or swallow a short direction"
        fix = "To rule that out, run trace with model.dtype=float32"
        yield Caveat("Rounded trace", f"it was computed in {words.listed(rounded)}, {doubt}. {fix}.")


class _Traced:
    """The trace of one experiment."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        table = read_parquet(experiment.run.folder.path / READINGS_FILE)
        self.readings, self.about = table.to_pandas(), json.loads(table.schema.metadata[b"trace"])
        measure, width = self.about["measure"], self.about["width"]
        outcome = experiment.outcomes.get(measure)
        self.terms = words.Terms(words.of_a_round(outcome) if outcome else measure, bound=width)
        self.threshold = threshold_of_a_move(experiment, measure, width)
        self.patching = analysis.patching(self.readings, self.threshold)
        self.steering = analysis.steering(self.readings)
        self.evidence = analysis.evidence(self.steering)
        self.has_effect = self.patching["share"].notna().any()
        others = words.counted(self.evidence.directions - 1, "other real name")
        self.series = _OWN_LOOK | {others: figures.Look(figures.GREY, "")}

    def _size(self, value: float) -> str:
        return f"{self.terms.number(value)}{self.terms.points}"

    def _wordings(self, held_out: bool) -> str:
        names = self.readings.loc[self.readings["held_out"].eq(held_out), "wording"].unique()
        return f"the {'wordings' if len(names) > 1 else 'wording'} {words.listed(names)}"

    def where(self) -> Iterator[Content]:
        table = self.patching
        first = table.iloc[0]
        about = self.terms.about
        yield Csv("trace.csv", table, ["run"])
        yield Heading("Where the name acts")
        effect = (
            f"Against no name, the own name changes the mean {about} by {self.terms.signed(first['effect'])}, and that "
            f"of a single prompt by {self._size(first['effect_size'])} on average, up or down."
        )
        if self.has_effect:
            half = table.loc[table["share"] >= analysis.TESTED_SHARE, "layer"].min()
            yield f"{effect} Block {half} is the first to restore half of that, of blocks 0 to {table['layer'].max()}."
        else:
            yield f"{effect} That is under {self._size(self.threshold)}, so there is no effect to explain."
        column, axis = ("share", "Share restored") if self.has_effect else ("restored", f"Change in {about}")
        rows = table.assign(panel="", condition=_OWN)
        figure = figures.curves(rows, "layer", column, ("Block", axis), figures.LINES, _OWN_LOOK)
        if not self.has_effect:  # The scale of the threshold keeps noise from looking like an effect.
            reach = 1.2 * max(self.threshold, table["restored"].abs().max())
            figure.axes[0].set_ylim(-reach, reach)
        caption = (
            "What is restored when one block's output at the answer's positions, under the own name, is put into the "
            "prompt with no name. The last block restores all of the effect by construction."
        )
        yield Figure("trace where", figure, caption)

    def what(self) -> Iterator[Content]:
        layer = self.evidence.layer
        rows = self.readings[self.readings["operation"] == DIRECTION].replace(NAME, _OWN).assign(panel="")
        yield Heading("Its direction")
        yield (
            "A name's direction is a block's mean output under that name, less the mean under the other real names, "
            f"where the model first chooses a token. It comes from {self._wordings(held_out=False)}, and "
            f"the own name's is in {DIRECTION_FILE}. All are tested at block {layer}, the first that restores half of "
            "the differences between the names in those wordings. That choice treats every name alike."
        )
        labels = "Block", "Relative length"
        figure = figures.curves(rows, "layer", "length", labels, figures.LINES, self.series, by="source")
        figure.axes[0].axvline(layer, color=figures.INK, linewidth=0.7, linestyle=":")
        caption = "The length of each direction, over that of the block's mean output. Dotted: the tested block."
        yield Figure("trace direction", figure, caption)

    def whether(self) -> Iterator[Content]:
        steering = self.steering.replace(NAME, _OWN)
        added, removed = (steering[steering["operation"] == operation] for operation in (ADD, REMOVE))
        yield Csv("steering.csv", self.steering, ["run"])
        yield Heading("Whether that direction matters")
        yield (
            f"The test is on the rest, {self._wordings(held_out=True)}. Under no name, each direction is "
            "added at every position, and ranked by the size of its slope over the strengths. Under the own name, it "
            "is removed at the answer's positions: the coordinate along it is set to its mean under the other real "
            "names. The gap is the mean under the own name, less that under those names. Removal favours the own "
            "name's direction, which was fitted to that difference, so only the slope's rank is a test."
        )
        figure, (change, mass, removal) = figures.panels(3, 3, 2.2, 1.7, share="")
        for ax, column in ((change, "diff"), (mass, "legal_mass")):
            figures.draw(ax, added, "strength", column, _OWN_LOOK, "direction", figures.LINES)
        change.set(title="Added under no name", xlabel="Strength", ylabel=f"Change in {self.terms.about}")
        mass.set(title="Its legal mass", xlabel="Strength", ylim=(0, 1.05))
        colours = [_OWN_LOOK[_OWN].colour if name == _OWN else figures.GREY for name in removed["direction"]]
        removal.scatter(range(1, len(removed) + 1), removed["diff"], 9, colours)
        removal.axhline(-self.evidence.gap, color=figures.INK, linewidth=0.7, linestyle=":")
        removal.set(title="Removed under the own name", xlabel="Directions, by rank", ylabel=change.get_ylabel())
        removal.xaxis.set_major_locator(figures.whole_numbers())
        figures.legend(figure, self.series)
        yield Figure("trace steering", figure, "A line or a point for each name. Dotted: a removal of the whole gap.")
        rows = added[added["direction"] == _OWN]
        columns = ["strength", "mean", "diff", "legal_mass"]
        caption = "The own name's direction, added under no name."
        yield tabulated(self.experiment, rows, columns, caption, terms=self.terms)

    def verdict(self) -> Iterator[Content]:
        evidence = self.evidence
        terms = self.terms
        reading = evidence.reading(self.threshold)
        removed = (
            f"Removed, it {'narrows' if evidence.narrows >= 0 else 'widens'} the gap by "
            f"{self._size(abs(evidence.narrows))}, which ranks {words.ordinal(evidence.removal_rank - 1)}."
        )
        parts = {"threshold": self._size(self.threshold), "share": evidence.narrows / (abs(evidence.gap) or 1)}
        text = "" if self.has_effect else "Against no name, the own name has no effect to explain. "
        text += (
            f"In round 1 of the held-out wordings, the {terms.about} under the own name differs from that under other "
            f"real names by a mean gap of {terms.signed(evidence.gap)}{terms.points}. Added at block {evidence.layer}, "
            f"its direction changes the {terms.about} by {terms.signed(evidence.slope)} for each unit of strength, "
            f"which ranks {words.ordinal(evidence.rank - 1)} of {evidence.directions} in size. "
        )
        text += _CONCLUSIONS[reading].format(removed=removed, **parts, **evidence._asdict())
        yield Heading(f"Verdict: {reading}")
        yield text
        yield Finding(f"{TITLE}.", text, reading)

    def sweep(self) -> Iterator[Content]:
        name, steering = self.experiment.run.name, f"{self.about['steered']}.steering"
        strengths, out = [f"{strength:g}" for strength in sorted([0, *STRENGTHS])], f"./{name}-steered"
        keys = [*self.about["design"], f"{steering}.vector=./{name}/{DIRECTION_FILE}"]
        keys.append(f"{steering}.layer={self.evidence.layer}")
        if self.about["settings"]:
            keys += [f"{steering}.strength={','.join(strengths)}", f"out={out}"]
            play = shlex.join(["pgg-local", "-m", *self.about["settings"], *keys])
        else:  # Only the run folder holds all of its settings.
            again = shlex.join(["pgg-local", "rerun", f"./{name}", *keys])
            step = f"{again} {shlex.quote(steering)}.strength=$strength --out {shlex.quote(out)}/strength$strength"
            play = f"for strength in {' '.join(strengths)}; do {step}; done"
        yield "To play whole games with this direction, run these commands in the folder that holds the run."
        yield Command(f"{play}\npgg-local report {shlex.quote(out)}/*/ --trend {shlex.quote(steering)}.strength")
