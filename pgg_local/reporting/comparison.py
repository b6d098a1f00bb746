"""The sections on several runs: side by side, never merged, and each tested against a baseline."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from pgg_local.analysis import claims
from pgg_local.analysis.between_runs import CELL_COLUMNS, EFFECT_COLUMNS, RunPair
from pgg_local.analysis.contrasts import BASELINE, NAME
from pgg_local.analysis.distributions import PLAIN
from pgg_local.analysis.effects import beside_a_model, by_wording, is_known, with_holm
from pgg_local.analysis.games import ALL, PILOT, disposition_name, in_order, short_pairing
from pgg_local.caveats import Caveat
from pgg_local.columns import GAME_COLUMNS, SETTINGS
from pgg_local.config.parts import wording_difference
from pgg_local.errors import UserError
from pgg_local.reporting import blocks, findings, words
from pgg_local.reporting.blocks import Content, Csv, Figure, Finding, Folded, Priority, Section, Table
from pgg_local.reporting.forest import Forest, Panel
from pgg_local.reporting.gather import Experiment, Report

_MOST_PATTERNS = 4
_FAMILY = "over all of these runs"
_LINE = ["experiment", "model"]


@blocks.for_the_report("Side by side")
def section(report: Report) -> Iterator[Content]:
    if len(report.experiments) < 2:
        return
    # Only effects in one unit share a figure.
    if len({(experiment.game_name, experiment.outcome.name) for experiment in report.experiments}) == 1:
        yield from _overview(report)
    table = pd.DataFrame(map(_settings, report.ordered))
    same = [key for key in ("game", *SETTINGS) if table[key].nunique(dropna=False) == 1]
    shared = ", ".join(f"{key} {value}" for key, value in table.loc[0, same].dropna().items())
    caption = "No games are merged across rows." + (f" All have {shared}." if shared else "")
    yield Folded("Table: what was played", [Table(table.drop(columns=same).rename(columns=words.capital), caption)])


def _settings(experiment: Experiment) -> dict[str, object]:
    keys, run = experiment.keys, experiment.run
    row = {"run": run.name, "study": keys["study"], "game": experiment.game_name}
    row["models"] = ", ".join(map(experiment.short, experiment.models))
    row |= {key: None if pd.isna(keys[key]) else str(keys[key]) for key in SETTINGS}
    row["reasoning"] = "yes" if experiment.decisions["reasoning"].notna().any() else "no"
    if run.played:
        row["reminder"] = "yes" if experiment.config.reminder else "no"
        row["dtype"] = ", ".join(sorted({engine["dtype"] for engine in run.engines if engine["dtype"]})) or None
    return row | {"games": experiment.finished_games}


def _as_one_family(rows: pd.DataFrame) -> pd.Series:
    """`p_holm` corrected over all these rows, since a sentence on many runs has many chances to be wrong."""
    return pd.Series(np.maximum(rows["p_holm"].astype(float), with_holm(rows)["p_holm"]))


def _overview(report: Report) -> Iterator[Content]:
    """The commonest contrast, in the pairings that any number of players can have: those of one disposition."""
    tables = [experiment.of_subjects(findings.main_rows(experiment.main)) for experiment in report.ordered]
    firsts = Counter(tuple(rows.iloc[0][["condition", "baseline"]]) for rows in tables if len(rows))
    if not firsts:
        return
    condition, baseline = firsts.most_common(1)[0][0]
    rows = pd.concat([table.assign(experiment=place) for place, table in enumerate(tables)], ignore_index=True)
    rows = rows[(rows["condition"] == condition) & (rows["baseline"] == baseline)]
    is_alike = rows["pairing"].map(short_pairing).str.len() == 1
    if is_alike.any():
        rows = rows[is_alike].assign(title="all " + rows["letter"].map(disposition_name))
    rows = pd.concat([_line(report, line) for _, line in rows.groupby(_LINE, sort=False)])
    # This comes after `_line`, which compares with effects that have only their own run's correction.
    rows["p_holm"] = _as_one_family(rows)
    start = words.opener(condition, baseline)
    if (condition, baseline) == (NAME, BASELINE):
        start = "when the other players are called by the model's own name"
    subject, sentences = _patterns(rows, start, _one_model(report.experiments))
    if is_alike.any() and not is_alike.all():
        sentences.append("This counts the games in which all players have one disposition.")
    yield Finding(words.capital(subject), " ".join(sentences), priority=Priority.SIDE_BY_SIDE)
    titled = rows.sort_values("letter", kind="stable").groupby("title" if is_alike.any() else "cell", sort=False)
    plot = Forest([Panel(words.capital(str(title)), part) for title, part in titled])
    plot.lines = list(rows["line"].unique())
    figure = plot.figure(f"{words.terms(rows).axis}:\n{words.contrast(condition, baseline)}")
    yield Figure("side by side", figure, f"The effect in each run. {plot.marks(_FAMILY)}", Priority.SIDE_BY_SIDE)


def _line(report: Report, rows: pd.DataFrame) -> pd.DataFrame:
    """One model's rows of one experiment, with its `name`, their `line` in the plot, and whether they are `flagged`."""
    place, model, study = rows.iloc[0][["experiment", "model", "study"]]
    experiment = report.ordered[place]
    partners = [experiment.short(other) for other in experiment.models if other != model]
    peers = [peer for peer in report.experiments if peer.keys["study"] == study]
    notes = [words.study(study)] if len(peers) < len(report.experiments) else []
    if partners and any(model in peer.subjects and peer.models != experiment.models for peer in peers):
        notes.append(f"with {words.listed(partners)}")
    notes.append(report.origin(experiment))
    if rows["n"].max() < PILOT and not rows["exact"].all():
        notes.append("pilot")
    name = experiment.short(model) + (f" ({', '.join(filter(None, notes))})" if any(notes) else "")
    by_seat = rows.duplicated("pairing").any()
    lines = [f"{name}, {words.ordinal(seat)} seat" if by_seat and seat != ALL else name for seat in rows["seat"]]
    flagged = bool(findings.rests_on_flagged_games(experiment, model, rows))
    return rows.assign(name=name, line=lines, flagged=flagged, imported=not experiment.run.played)


def _patterns(rows: pd.DataFrame, start: str, model: str) -> tuple[str, list[str]]:
    """The commonest pattern, and sentences on the others, each with the models that show it."""
    lines = [line for _, line in rows.groupby(_LINE, sort=False)]
    terms = words.terms(rows)
    names: dict[str, list[str]] = {}
    for line in lines:
        names.setdefault(findings.pattern(line), []).append(line["name"].iloc[0])
    silent = names.pop("", [])
    if not names and claims.is_negligible(rows).all():
        least = terms.size(rows["threshold"].max())
        same = f"{terms.gives} the same{words.over_wordings(rows)}"
        return f"{start}, {model or 'every model'} {same}, to within {least}.", []
    if not names:
        when = f"when {start}" if start.startswith("told") else start
        subject = f"These games do not show that {model or 'any model'} {terms.gives} {terms.either_way} {when}."
        return subject, ["Nor do they show that there is no effect."]
    (top, showing), *rest = sorted(names.items(), key=lambda item: -len(item[1]))
    sentences = [f"For {words.few(group)}, {text}." for text, group in rest[: _MOST_PATTERNS - 1]]
    listings = {
        "Other shifts are shown for {}.": [name for _, group in rest[_MOST_PATTERNS - 1 :] for name in group],
        "No shift is shown for {}.": silent,
        "For {} this rests on games that the checks flag.": list(rows.loc[rows["flagged"], "name"].unique()),
    }
    sentences += [template.format(words.few(group)) for template, group in listings.items() if group]
    if len(showing) < len(lines):
        caution = "None of this shows that they differ from each other."
        sentences = [f"That is shown for {words.few(showing)}.", *sentences, caution]
    unit = "runs" if rows["experiment"].nunique() == len(lines) else "cases"
    share = words.share(len(showing), len(lines), "models" if rows["model"].nunique() == len(lines) else unit)
    studies = rows.loc[rows["name"].isin(showing), "study"].unique()
    are_whole_studies = len(showing) == rows.loc[rows["study"].isin(studies), "name"].nunique()
    if are_whole_studies and len(studies) < len(showing) < len(lines):
        share = f"every model of {words.listed(map(words.study, studies))}"
    return f"in {share}, {start}, {top}." if len(lines) > 1 else f"{start}, {top}.", sentences


def _one_model(experiments: Sequence[Experiment]) -> str:
    """The one model that all findings are about, if there is one."""
    first = experiments[0]
    is_alone = len(first.subjects) == 1 and all(experiment.models == first.models for experiment in experiments)
    return first.short(first.subjects[0]) if is_alone else ""


def baseline_section(report: Report) -> Section:
    if not report.baseline:
        return Section("Against the baseline", [])
    pairs = list(_pairs(report))
    if not pairs:
        raise UserError(f"--baseline needs finished games in {report.baseline}, and in another run to test against it.")
    by_pair = [_differences(report, experiment, base) for experiment, base in pairs]
    cells, effects = (pd.concat(tables, ignore_index=True) for tables in zip(*by_pair, strict=True))
    corrected = _as_one_family(pd.concat([cells, effects], ignore_index=True)).to_numpy()
    of_cells, of_effects = corrected[: len(cells)], corrected[len(cells) :]
    content: dict[str, list[Content]] = defaultdict(list)
    content[""].append(Csv("comparison.csv", cells[CELL_COLUMNS].assign(p_holm_all=of_cells)))
    content[""].append(Csv("comparison_effects.csv", effects[EFFECT_COLUMNS].assign(p_holm_all=of_effects)))
    cells, effects = cells.assign(p_holm=of_cells), effects.assign(p_holm=of_effects)
    by_label = {report.label(experiment): experiment for experiment, _ in pairs}
    for table in (cells, effects):
        for label, rows in table.groupby("label", sort=False):
            content[str(label)].append(_table(by_label[str(label)], rows))
    bases = {report.label(base) for _, base in pairs}
    name = bases.pop() if len(bases) == 1 else report.baseline
    content[""].append(_baseline_finding(pairs, name, _compared(cells), _compared(effects)))
    content[""] += _baseline_figure(by_label, name, _compared(cells))
    content[""] += [caveat for pair in pairs for caveat in unlike(*pair)]
    return blocks.collected(f"Against {name}", content)


def _pairs(report: Report) -> Iterator[tuple[Experiment, Experiment]]:
    """Each experiment with its baseline. Of an import's several, that is the one with the same study and lineup."""
    played = [experiment for experiment in report.experiments if len(experiment.decisions)]
    bases = [experiment for experiment in played if experiment.run.name == report.baseline]
    for experiment, base in itertools.product(played, bases):
        matches = len(bases) == 1 or all(base.keys[key] == experiment.keys[key] for key in ("study", "lineup"))
        if matches and experiment.run.name != report.baseline:
            yield experiment, base


def _differences(report: Report, experiment: Experiment, base: Experiment) -> list[pd.DataFrame]:
    """An experiment against its baseline: the differences in the means of their cells, and in their effects."""
    estimator = PLAIN if experiment.run.dropped or base.run.dropped else report.estimator
    pair = RunPair(experiment.decisions, base.decisions, estimator)
    tables = pair.cells(), pair.effects(experiment.contrasts or base.contrasts)
    if tables[0].empty:
        raise UserError(f"{experiment.run.name} and {base.run.name} have no condition, pairing and wording in common.")
    smallest = experiment.run.smallest_effect or base.run.smallest_effect
    return [claims.with_threshold(table, smallest).assign(label=report.label(experiment)) for table in tables]


def _compared(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that a sentence counts: one for each wording, and none of a script that only echoes a model."""
    return by_wording(rows[~beside_a_model(rows)]).dropna(subset="diff")


def _table(experiment: Experiment, rows: pd.DataFrame) -> Table:
    what, value = ("contrast", "effect") if "effect" in rows else ("condition", "mean")
    columns = [what, "model", "cell", "wording", value, f"{value}_baseline", "diff", "interval", "p_holm"]
    terms = experiment.terms
    headings = {f"{value}_baseline": "In the baseline"}
    caption = f"{words.capital(terms.about)} ({terms.measured}). Holm's correction is made {_FAMILY}."
    return blocks.tabulated(experiment, rows, columns, caption, terms=terms, if_varied=["model"], **headings)


def _baseline_figure(by_label: Mapping[str, Experiment], base: str, cells: pd.DataFrame) -> Iterator[Figure]:
    panels = []
    for label, rows in cells.groupby("label", sort=False):
        experiment = by_label[str(label)]
        order = rows["condition"].map(in_order(rows["condition"]).index)
        rows = words.with_cells(rows).assign(order=order).sort_values(["place", "order"], kind="stable")
        parts = [rows["model"].map(experiment.short), rows["cell"], rows["condition"].map(words.condition)]
        varied = [part for part in (*parts, rows["wording"]) if part.nunique() > 1] or [rows["cell"]]
        panels.append(Panel(str(label), rows.assign(line=[", ".join(texts) for texts in zip(*varied, strict=True)])))
    if panels:
        plot, terms = Forest(panels), experiment.terms
        figure = plot.figure(f"Difference in {terms.about} ({terms.measured})")
        yield Figure("baseline", figure, f"Each run minus {base}. {plot.marks(_FAMILY)}", Priority.BASELINE)


def _baseline_finding(
    pairs: Sequence[tuple[Experiment, Experiment]], base: str, cells: pd.DataFrame, effects: pd.DataFrame
) -> Finding:
    """One sentence on all runs' means, and then one on the first of their effects."""
    if not claims.is_tested(cells).any():
        subject = f"Each run repeats one game, so there is no test to make against {base}."
        return Finding(subject, "", priority=Priority.BASELINE if len(cells) else Priority.NONE)
    experiments = list(itertools.chain(*pairs))
    terms = experiments[0].terms
    has_one_lineup = all(other.models == experiments[0].models for other in experiments)

    def clause(way: str, labels: Sequence[str], last_word: str = "and") -> str:
        """What the one model does in these runs, or else what their models do."""
        if not has_one_lineup:
            verb = terms.give if labels[1:] and last_word == "and" else terms.gives
            return f"{words.few(labels, last_word)} {verb} {way}"
        places = [f"{'in' if label.startswith(('run ', 'Study ')) else 'with'} {label}" for label in labels]
        return f"{_one_model(experiments) or 'a player'} {terms.gives} {way} {words.few(places, last_word)}"

    ways = _by_way(cells, terms.way(True), terms.way(False))
    silent = ways.pop(("", ""), [])
    sentences = [_largest(terms, cells), *_on_effects(effects)]
    if ways:
        claim = ", and ".join(clause(way, labels) + note for (way, note), labels in ways.items())
        if silent:
            sentences.insert(1, f"No difference is shown for {words.few(silent, 'or')}.")
    elif claims.is_negligible(cells).all():
        claim = f"{clause('the same', silent)}, to within {terms.size(cells['threshold'].max())}"
    else:
        claim = f"these games do not show that {clause(terms.either_way, silent, 'or')}"
    return Finding(f"Compared with {base}, {claim}.", " ".join(sentences), priority=Priority.BASELINE)


def _largest(terms: words.Terms, cells: pd.DataFrame) -> str:
    largest = findings.largest(words.with_cells(cells))
    top = largest.iloc[0]
    doubt = terms.doubt(top, bool(is_known(largest).all())) if claims.is_tested(largest).all() else "one game repeats"
    where = f"{top['label']}, {top['cell']}, {words.condition(top['condition'])}; {doubt}"
    what = "difference" if abs(top["diff"]) == cells["diff"].abs().max() else "difference that is shown"
    text = f"The largest {what} is {terms.signed(top['diff'])} {terms.unit} ({where})."
    if is_known(cells).all():
        return f"{text} The means are exact."
    if not cells["paired"].any():
        return f"{text} The games are independent."
    return f"{text} The games{'' if cells['paired'].all() else ' of some runs'} are paired by their random numbers."


def _on_effects(effects: pd.DataFrame) -> Iterator[str]:
    if claims.is_tested(effects).any():
        ways = _by_way(findings.first_contrast(effects), "higher", "lower")
        shown = ", and ".join(f"{way} for {words.few(labels)}{note}" for (way, note), labels in ways.items() if way)
        effect = words.effect(*effects.iloc[0][["condition", "baseline"]])
        yield f"{words.capital(effect)} is {shown or 'not shown to differ'}."


def _by_way(table: pd.DataFrame, higher: str, lower: str) -> dict[tuple[str, str], list[str]]:
    """The runs' labels, by the way that is shown in each, such as "more", and a note if it is not in every row."""
    labels: dict[tuple[str, str], list[str]] = {}
    for label, rows in table.groupby("label", sort=False):
        rises = findings.shown(rows)["diff"] > 0
        way, note = "", ""
        if rises.nunique() == 2:
            way = f"{higher} in some settings but {lower} in others"
        elif len(rises):
            way, note = higher if rises.all() else lower, words.shown_in(len(rises), len(rows))
        labels.setdefault((way, note), []).append(str(label))
    return labels


def unlike(first: Experiment, second: Experiment, varied: str = "") -> Iterator[Caveat]:
    """What sets two runs apart besides their settings: the text of a wording or a label, or how long games last."""
    if not (first.run.played and second.run.played):
        return
    names, ours, theirs = f"{first.run.name} and {second.run.name}", first.config, second.config
    difference = wording_difference(ours, theirs)
    if difference:
        yield Caveat("Different wordings", f"{names} {difference}")
    wordings = [wording for wording in ours.wordings if wording in theirs.wordings]
    shared = [name for name in ours.conditions if name in theirs.conditions and f"labels.{name}" != varied]
    relabelled = [name for name in shared if any(ours.label(name, w) != theirs.label(name, w) for w in wordings)]
    if relabelled:
        text = f"have different text for the label of {words.listed(relabelled)}, so a difference may come from that."
        yield Caveat("Different labels", f"{names} {text}")
    lengths = [side.decisions.groupby(GAME_COLUMNS, observed=True)["round"].max().mean() for side in (first, second)]
    # Where only the seed decides a length, it has one distribution in both.
    rules = [config.game.model_dump(include={"rounds", "end_chance", "stop_after"}) for config in (ours, theirs)]
    if lengths[0] != lengths[1] and (ours.game.rules.definition.ends or rules[0] != rules[1]):
        yield Caveat(
            "Runs of different lengths",
            f"the games of {names} last {lengths[0]:.1f} and {lengths[1]:.1f} rounds on average. An outcome over "
            "other rounds can differ even where each round's play is the same.",
        )
