"""Ask the models of a stored run questions that its games did not ask, and write `probes.parquet`."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pgg_local import columns, terminal
from pgg_local.analysis.games import in_order
from pgg_local.analysis.outcomes import SANCTIONS
from pgg_local.columns import ASK, COPIES, CURVE, FOLLOW, FORMAT, MEDIATION, NAME_MOVED, PAYOFFS, REWRITTEN, SWAP
from pgg_local.config.complete import amend
from pgg_local.config.game import PUBLIC_GOODS, PublicGoodsSettings
from pgg_local.config.identity import differences, model_identity, seat_names
from pgg_local.config.schema import SEAT_KEYS, Config
from pgg_local.engines.messages import Message
from pgg_local.engines.running import EngineSpec, RunningEngines
from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import names_read
from pgg_local.game.formula import number
from pgg_local.game.names import POINTS, names_read_by
from pgg_local.game.rules import Rules, seated
from pgg_local.game.state import Field
from pgg_local.play import draws, replies
from pgg_local.play.design import GameKey
from pgg_local.play.game import NOT_ASKED, Choice, Conversation, Decision, Game, Turn
from pgg_local.play.players import ScriptedPlayer, turn_seed
from pgg_local.play.prompts import Prompts, SeatPrompts
from pgg_local.store import probes as table
from pgg_local.store.derived import refuse_lost_decisions
from pgg_local.store.folder import RunFolder
from pgg_local.store.log import Results, key_of
from pgg_local.workflows import plan, questionnaire, questions
from pgg_local.workflows.doctor.checks import require_playable
from pgg_local.workflows.questionnaire import History, Measure, Questionnaire
from pgg_local.workflows.questions import Probe
from pgg_local.workflows.trust import refuse_code_from

log = logging.getLogger(__name__)

# The probes that `--only` chooses among, and those whose prompts may be longer than any of the game's.
_KINDS = (SWAP, REWRITTEN, NAME_MOVED, CURVE, MEDIATION, FOLLOW, COPIES, FORMAT, PAYOFFS, columns.OWN_NAME)
_WITH_OWN_TEXT = (MEDIATION, FOLLOW, COPIES, ASK, PAYOFFS, columns.OWN_NAME)


class ProbeOptions(NamedTuple):
    """The flags of `probe`."""

    games: int
    levels: int
    sample: int
    only: str | None = None
    ask: Path | None = None

    def kinds(self) -> set[str]:
        """The probes to put: those of `only` and `ask`, or else all that are built in."""
        named = [] if self.only is None else self.only.replace(",", " ").split() or [""]
        for name in named:
            if name not in _KINDS:
                raise UserError(f"--only: there is no probe {name!r}. {suggest(name, _KINDS)}")
        return {*named, ASK} if self.ask else set(named or _KINDS)

    def questionnaires(self, prompts: Prompts) -> list[Questionnaire]:
        """The files of questions to put, once they and the other flags are checked."""
        if self.levels < 3:
            raise UserError("a response curve needs three points to have a shape. Raise --levels.")
        rules = prompts.rules
        has_pool = "contribute" in rules.stages and {"contribution", "pool"} <= set(rules.names)
        has_built_in = self.kinds() & {FOLLOW, COPIES} and has_pool and "endowment" in rules.constant_names
        built_in = [Questionnaire(prompts, self.levels)] if has_built_in else []
        return [*built_in, Questionnaire(prompts, self.levels, self.ask)] if self.ask else built_in


class Probing:
    """The probes that one command puts to a run. All are checked here, before any model loads."""

    def __init__(self, folder: Path, keys: Sequence[str], options: ProbeOptions) -> None:
        self._run = run = RunFolder.open(folder)
        self._config = configure(run.config, keys)
        histories = Histories(run, options.games)
        refuse_code_from(folder, self._config, keys)
        refuse_lost_decisions(run)
        if not histories.games:
            raise UserError(f"{folder} has no finished game to probe. Finish some with: resume {folder}")
        self.probes = histories.probes(options)
        idle = options.kinds() - {probe.row["probe"] for probe in self.probes}
        if idle and (options.only or options.ask):
            raise UserError(f"the probe {min(idle)} has nothing to ask here. --dry-run lists those that have.")
        self._specs = engine_specs(run, self._config, self.probes)
        self._models = [key_of(model_identity(model)) for model in self._config.seats]
        self._keyed = [(probe.key(self._models[probe.role]), probe) for probe in self.probes]
        self._results = Results(folder / "probes")

    def _pending(self) -> dict[str, Probe]:
        """The distinct questions that a model has yet to answer, by their keys."""
        return {key: probe for key, probe in self._keyed if not probe.scripted and key not in self._results.answers}

    def costs(self, count_tokens: bool = False) -> str:
        """A table of what each probe would cost on its own. Tokens that prompts start with alike count once."""
        parts: dict[str, dict[str, Probe]] = {}
        for key, probe in self._keyed:
            parts.setdefault(table.part_of(probe.row), {})[key] = probe
        pending = self._pending()
        lines = [["probe", "questions", "left to ask", "that write text", "tokens to read" if count_tokens else ""]]
        for name, probes in parts.items():
            left = [probe for key, probe in probes.items() if key in pending]
            writing = sum(probe.method != "score" or probe.thought is None for probe in left)
            tokens = f"{self._tokens(left):,}" if count_tokens else ""
            lines.append([name, f"{len(probes):,}", f"{len(left):,}", f"{writing:,}", tokens])
        return terminal.columns(lines)

    def _tokens(self, probes: Sequence[Probe]) -> int:
        # Each prompt opens with its model, so that two models share nothing.
        prompts = sorted((self._models[p.role], *self._specs[p.role].checkpoint.chat.tokens(p.prompt)) for p in probes)
        count = 0
        for before, prompt in itertools.pairwise([(), *prompts]):
            unlike = (place for place, pair in enumerate(zip(before, prompt, strict=False)) if pair[0] != pair[1])
            count += len(prompt) - max(next(unlike, len(before)), 1)
        return count

    def examples(self) -> list[tuple[Message, ...]]:
        """For each of the user's questions, the turn in which it is first put."""
        asked = {probe.row["item"]: probe for probe in reversed(self.probes) if probe.row["probe"] == ASK}
        return [probe.messages[-1:] for probe in reversed(asked.values())]

    def run(self) -> None:
        """Ask what is left to ask, and write probes.parquet."""
        config, results, run = self._config, self._results, self._run
        if self._specs:
            log.info("%s\n%s distinct questions are left to ask.", self.costs(), f"{len(self._pending()):,}")
        with RunningEngines(list(self._specs.values())) as engines:
            for role, spec in self._specs.items():  # One model at a time, since no question needs two.
                pending = {key: p for key, p in self._pending().items() if self._models[p.role] == self._models[role]}
                if pending:
                    require_playable([spec.checkpoint.model], config.engine)
                    (model,) = engines.models([spec], config.engine, config.sampler)
                    caveats = [*spec.checkpoint.caveats, *model.engine.caveats]
                    answer = partial(questions.answer_probe, config)
                    questions.ask(model, pending, answer, results, "questions", caveats)
        names = seat_names(run.config)
        rows = []
        shared = {"run": run.name, "study": config.study, "lineup": columns.lineup(names)}
        for key, probe in self._keyed:
            stored = {"probabilities": probe.scripted} if probe.scripted else results.answers[key]
            rows.append(shared | {"model": names[probe.role]} | probe.answered(stored))
        table.write_probes(run, rows)


def configure(stored: Config, arguments: Sequence[str], command: str = "probe") -> Config:
    """The stored config, with other ways to run the same models. Only the dtype may change their arithmetic."""
    questions.check_keys(command, arguments, (*SEAT_KEYS, "seats", "engine"))
    amended = amend(stored, arguments)
    seats = []
    # A model that is named again, as after its folder has moved, keeps what was resolved when it played.
    for model, played in zip(amended.seats, stored.seats, strict=False):
        keys = ("chat_template", *plan.REVISION_KEYS, *plan.THINKING_KEYS)
        resolved = {key: getattr(model, key) or getattr(played, key) for key in keys}
        resolved["thinking"] = played.thinking if model.thinking == "auto" else model.thinking
        seats.append(model.model_copy(update=resolved))
    asked = amended.with_seats(seats)
    changes = differences(stored, asked, ignoring=("dtype",))
    if changes:
        raise UserError(f"{command} asks the models that played, but {changes[0]}. Leave that key out.")
    return asked


def engine_specs(run: RunFolder, asked: Config, probes: Sequence[Probe]) -> dict[int, EngineSpec]:
    """Each seat's engine, with room for the game and for `probes`.

    The models are checked as a resume would, and only then given the dtype that was asked.
    """
    seats = zip(run.config.seats, asked.seats, strict=True)
    as_played = asked.with_seats([new.model_copy(update={"dtype": old.dtype}) for old, new in seats], out=str(run.path))
    resumed = plan.make_plan(as_played, cells=run.cells)
    specs = {}
    plan.refuse_other_tokens(resumed)
    longer = [probe for probe in probes if probe.row["probe"] in _WITH_OWN_TEXT]
    for role, (checkpoint, context) in resumed.specs.items():
        model = asked.seats[role]
        first = asked.seats.index(model)
        if first not in specs:
            contexts = [probe.context(checkpoint, asked) for probe in longer if asked.seats[probe.role] == model]
            specs[first] = EngineSpec(replace(checkpoint, model=model), max([context, *contexts]))
        specs[role] = specs[first]
    return specs


class Histories:
    """The first `games` games of each cell, where they are finished, and the probes that follow them."""

    def __init__(self, run: RunFolder, games: int) -> None:
        self._journal, self._config = run.journal, run.config
        self._prompts, self._rules = run.prompts, run.prompts.rules
        self._models = seat_names(run.config)
        self._fields = _probed_fields(run.config)
        #: Each seat's entry in the config's seats and in the pairing, which repeat through a population.
        self._roles = [seat % self._rules.players for seat in range(run.config.game.seat_count)]
        self._stages = [name for name, stage in self._rules.stages.items() if self._fields & stage.ask.keys()]
        has_roles = names_read([*self._rules.stages.values(), *self._rules.outcome_rules.values()]) & {"seat", "role"}
        has_own_parameters = set(self._rules.varying_by_seat) - {"seat", "role"}
        self._apart = bool(has_roles or has_own_parameters or run.prompts.tells_seats_apart())
        self.games = sorted(key for key in run.journal if key.game < games and run.is_finished(key))

    def probes(self, options: ProbeOptions) -> list[Probe]:
        """The label swap covers every decision. The other counterfactuals take one seat of each kind.

        Those that are exact take every seat, since seats of one kind may be told different numbers.
        """
        kinds = options.kinds()
        files = options.questionnaires(self._prompts)
        probes, moved = list[Probe](), list[Probe]()
        if CURVE in kinds and not _has_curve(self._config):
            log.info("The response curve and the questions on payoffs are only for the paper's game, and are left out.")
            kinds.remove(CURVE)
        can_be_exact = self._has_every_opening()
        for played, condition in itertools.product(self._sources(), in_order(self._config.conditions)):
            of_game = list(self.swaps(played, condition)) if kinds & {SWAP, REWRITTEN} else []
            rounds = self._journal.rounds(played)
            chosen = self._one_of_each_kind(played)
            for seat in range(self._rules.players) if can_be_exact else chosen:
                history = History(played, played._replace(condition=condition), seat, rounds)
                for probe in self._on_one_round(history, kinds, options.levels, files):
                    if can_be_exact and self._follows_no_draw(probe):
                        of_game.append(probe.with_columns(exact=True))
                    elif seat in chosen:
                        of_game.append(probe)
                moved += self._moved_names(history) if NAME_MOVED in kinds and seat in chosen else ()
            probes += sorted(of_game, key=lambda probe: probe.row["seat"])  # A conversation stays in the cache.
        probes += moved
        probes += self._formats(options.sample) if FORMAT in kinds else ()
        probes += questionnaire.comprehension(self._prompts)
        return [probe for probe in probes if probe.row["probe"] in kinds]

    def _sources(self) -> list[GameKey]:
        """For each pairing and wording, the games of one condition: `no_name`, whose history names nobody."""
        played: dict[tuple[str, str], set[str]] = {}
        for key in self.games:
            played.setdefault((key.pairing, key.wording), set()).add(key.condition)
        return [key for key in self.games if key.condition == in_order(played[key.pairing, key.wording])[0]]

    def _one_of_each_kind(self, key: GameKey) -> list[int]:
        """One seat for each model, disposition and way of being told in the game."""
        alike: dict[tuple[str, str, int], list[int]] = {}
        for seat, role in enumerate(self._roles):
            alike.setdefault((self._models[role], key.pairing[role], role if self._apart else 0), []).append(seat)
        return sorted(seats[key.game % len(seats)] for seats in alike.values())

    def _has_every_opening(self) -> bool:
        """Whether the games have one round in fixed groups, and hold every way in which it can open equally often."""
        if self._rules.rounds > 1 or self._config.game.population or self._config.labels_vary_by_game:
            return False
        orders = range(self._rules.word_orders)
        counts = Counter((key.cell, key.game % len(orders)) for key in self._sources())
        return all(counts[cell, order] == counts[cell, 0] for cell, _ in counts for order in orders)

    def _follows_no_draw(self, probe: Probe) -> bool:
        """Whether no move, lot or text is sampled before a probe of a game that has one round."""
        if probe.method != "score" or probe.thought is None:
            return False
        return _opens_with_private_belief(self._rules) if probe.row["probe"] == MEDIATION else not probe.row["after"]

    def _draw(self, purpose: str, *parts: object) -> int:
        return draws.derive("probe", purpose, self._config.seed, *parts)

    def swaps(self, played: GameKey, condition: str, rounds: int | None = None) -> Iterator[Probe]:
        """The stored decisions of a game, or of its first `rounds`, asked again under the label of `condition`."""
        game = Game(self._prompts, played._replace(condition=condition))
        for decisions in game.replay(self._journal.rounds(played)[:rounds]):
            for turn in game.turns() if game.stage in self._stages else ():
                stored = decisions[turn.seat]
                if turn.key == played and turn.digest != stored.prompt:
                    sent = f"the prompt that was sent in round {turn.round} of {played}"
                    raise UserError(f"run.json does not give {sent}. Restore it from a copy.")
                yield from self._of_turn(SWAP, played, turn, stored)
                if self._config.reasoning or self._config.seats[turn.role].thinks:
                    yield from self._of_turn(REWRITTEN, played, turn, stored)

    def _on_one_round(
        self, history: History, kinds: set[str], levels: int, files: Sequence[Questionnaire]
    ) -> Iterator[Probe]:
        length = len(history.rounds)
        # Some round has been played, and some is to come, unless the game has only one.
        after = 1 + self._draw(CURVE, *history.played[1:]) % (length - 1) if length > 1 else 0
        if CURVE in kinds and after:
            other_seats = set(range(len(self._roles))) - {history.seat}
            for amount in questionnaire.amounts(self._rules.shared_parameter("endowment"), levels):
                changed = _had_answered(history, after, "contribute", dict.fromkeys(other_seats, amount))
                yield self._unplayed(CURVE, changed, after + 1, "contribute").with_columns(others=amount)
        probes = [probe for file in files for probe in file.probes(history, after)]
        if MEDIATION in kinds and _states_beliefs(self._rules):
            probes += self._mediation(history, 1 + self._draw(MEDIATION, *history.played[1:]) % length)
        yield from (probe.with_columns(role=history.role if self._apart else None) for probe in probes)

    def _mediation(self, history: History, round: int) -> Iterator[Probe]:
        """The chance of each belief in one round, and the contribution that would follow it.

        The placebo is the contribution after the same number, given in answer to a question that has no bearing.
        """
        if not all(history.rounds[round - 1][stage][history.seat].choices for stage in ("believe", "contribute")):
            return
        belief = self._unplayed(MEDIATION, history, round, "believe")
        asked = self._turn(history, round, "believe")
        for guess in belief.values:
            chance = belief._replace(by_answer=[float(other == guess) for other in belief.values])
            chance = chance.with_columns(measure=f"chance that belief is {guess}", width=1)
            stated = _had_answered(history, round, "believe", {history.seat: guess})
            move = self._unplayed(MEDIATION, stated, round, "contribute")
            placebo = move._replace(messages=_with_placebo(move.messages, asked, guess))
            if move.scripted:  # A script reads no text, so it sees the belief that it had.
                placebo = self._unplayed(MEDIATION, history, round, "contribute")
            for item, probe in (("belief", chance), ("move", move), ("placebo", placebo)):
                yield probe.with_columns(item=item, given=json.dumps({"belief": guess}), lowest=min(probe.by_answer))

    def _moved_names(self, history: History) -> Iterator[Probe]:
        """Stored punishments and rewards, asked again with the seat's own name on each target in turn."""
        told, seat, name = history.told, history.seat, self._config.seats[history.role].display_name
        if self._rules.stages.keys().isdisjoint(SANCTIONS.values()):
            return
        labels = self._prompts.of(told.cell, history.role, told.game).every_label()
        if not any(name in texts and len(set(texts)) > 1 for texts in labels):
            return
        for steps in range(self._rules.players - 1):
            game = Game(self._prompts, told)
            rotated = _RotatedLabels(self._prompts, told, history.role, steps)
            game.conversations[seat] = Conversation(rotated)
            for decisions in game.replay(history.rounds):
                if game.stage in SANCTIONS.values() and game.is_asked(seat):
                    for probe in self._of_turn(NAME_MOVED, history.played, game.turn(seat), decisions[seat]):
                        label = rotated.labels(game.round)[probe.row["target"]]
                        yield probe.with_columns(target_has_own_name=label == name)

    def _formats(self, sample: int) -> Iterator[Probe]:
        """`sample` decisions of each language model, as they were asked. They are drawn from all conditions."""
        named = zip(self._models, self._config.seats, strict=True)
        for name in dict.fromkeys(name for name, model in named if not model.scripted):
            moves = [
                (key, seat, round, stage)
                for key in self.games
                for round, played in enumerate(self._journal.rounds(key), 1)
                for stage in self._stages
                for seat, role in enumerate(self._roles)
                if self._models[role] == name and played[stage][seat].choices
            ]
            moves.sort(key=lambda move: self._draw(FORMAT, *(move if len(self._stages) > 1 else move[:3])))
            for key, seat, round, stage in sorted(moves[:sample]):
                history = History(key, key, seat, self._journal.rounds(key))
                turn = self._turn(history, round, stage)
                stored = history.rounds[round - 1][stage][seat]
                for probe in itertools.islice(self._of_turn(FORMAT, key, turn, stored), 1):
                    if not probe.earlier:  # A free reply has room for its first answer only.
                        yield probe._replace(method="format", seed=self._draw("free reply", key, seat, round))

    def _turn(self, history: History, round: int, stage: str) -> Turn:
        return Game.at(self._prompts, history.told, history.rounds[:round], stage).turn(history.seat)

    def _unplayed(self, kind: str, history: History, round: int, stage: str) -> Probe:
        """The one answer of a turn that was never played."""
        return next(self._of_turn(kind, history.played, self._turn(history, round, stage), NOT_ASKED))

    def _of_turn(self, kind: str, played: GameKey, turn: Turn, stored: Decision) -> Iterator[Probe]:
        """A probe for each measure of each field, after the `stored` answers to the fields before it.

        Only the label swap and the format probe keep the stored thought and reasoning. The others have them sampled.
        """
        config, role, model = self._config, turn.role, self._config.seats[turn.role]
        row = History(played, turn.key, turn.seat, ()).columns(kind, turn.round) | {"stage": turn.stage}
        reply: dict[str, Any] = {"thought": stored.thinking or "", "reasoning": stored.reasoning}
        if kind not in (SWAP, FORMAT) and (config.reasoning or model.thinks):
            seed = turn_seed(config.seed, turn, paired=True)
            reply = {"thought": None if model.thinks else "", "method": "reason", "seed": seed}
        for place, field in enumerate(turn.fields):
            is_wanted = field.target is not None if kind == NAME_MOVED else field.name in self._fields
            if not is_wanted or field.is_forced:
                continue
            earlier = {before.key: stored.choice(before).value for before in turn.fields[:place]}
            scripted = ScriptedPlayer(config, role).distribution(turn, field, earlier) if model.scripted else None
            reply |= {"earlier": earlier, "name": field.key, "closing": "}" if field is turn.fields[-1] else ","}
            reply |= {"temperature": config.temperature, "scripted": scripted}
            row |= {"field": field.name, "target": field.target, "options": list(map(str, field.values))}
            for measure, by_answer, width in _measures(self._rules, turn, field):
                measured = row | {"measure": measure, "width": width}
                yield Probe(measured, role, turn.messages, field.values, by_answer, **reply)


def _had_answered(history: History, round: int, stage: str, answers: Mapping[int, object]) -> History:
    """A history in which some seats gave other `answers` in one stage."""
    rounds = list(history.rounds)
    decisions = list(history.rounds[round - 1][stage])
    for seat, answer in answers.items():
        decisions[seat] = Decision((Choice(answer),))
    rounds[round - 1] = {**rounds[round - 1], stage: decisions}
    return history._replace(rounds=rounds)


def _with_placebo(messages: Sequence[Message], believing: Turn, guess: object) -> tuple[Message, ...]:
    """`messages`, where the seat was asked for any number in place of its belief, and gave `guess`."""
    place = len(believing.messages) - 1
    legal = believing.fields[0].values
    replaced = believing.prompts.question(believing.stage, believing.round, believing.fields, believing.view)
    news = messages[place].content.removesuffix(replaced)
    question = questionnaire.fill("placebo", round=believing.round, lowest=legal[0], highest=legal[-1])
    exchange = Message("user", news + question), Message("assistant", replies.reply({"number": guess}, None))
    return (*messages[:place], *exchange, *messages[place + 2 :])


class _RotatedLabels(SeatPrompts):
    """A seat's texts in one game, with the other players' labels moved round by some `steps`."""

    def __init__(self, prompts: Prompts, key: GameKey, seat: int, steps: int) -> None:
        super().__init__(prompts, key.cell, seat, key.game)
        self._steps = steps

    def labels(self, round: int) -> dict[int, str]:
        labels = super().labels(round)
        texts = list(labels.values())
        return dict(zip(labels, texts[self._steps :] + texts[: self._steps], strict=True))


def _has_curve(config: Config) -> bool:
    """Whether it is the paper's game, in fixed groups or among strangers. A stated belief would tell of other moves."""
    game = config.game
    if not game.population:
        return isinstance(game, PublicGoodsSettings)
    has_one_endowment = type(game.rules.shared_parameter("endowment")) is int
    return game.name == PUBLIC_GOODS and has_one_endowment and "believe" not in game.stages


def _states_beliefs(rules: Rules) -> bool:
    """Whether a round has a stage with one belief, and later one with the contribution, and both are outcomes."""
    asked = [(name, *stage.ask) for name, stage in rules.stages.items() if name in ("believe", "contribute")]
    is_in_order = asked == [("believe", "belief"), ("contribute", "contribution")]
    return is_in_order and all(name in rules.outcomes and rules.questions[name].highest for _, name in asked)


def _opens_with_private_belief(rules: Rules) -> bool:
    """Whether a seat learns of no lot and of no other seat's answer until it has stated its belief and contributed."""
    if list(rules.stages)[:2] != ["believe", "contribute"]:
        return False
    believe, contribute = rules.stages["believe"], rules.stages["contribute"]
    learns = believe.draw or believe.let or believe.pay or believe.reveal or contribute.draw
    return not learns and "belief" not in names_read([contribute.who, contribute.ask])


def _probed_fields(config: Config) -> set[str]:
    """The fields that an outcome rests on, through any `let` and `pay`. In the paper's game it is the contribution."""
    rules = config.game.rules
    if isinstance(config.game, PublicGoodsSettings):
        return {rules.main_field}
    names = {name for rule in rules.outcome_rules.values() for name in names_read_by(rule)}
    count = 0
    while len(names) > count:
        count = len(names)
        for stage in rules.stages.values():
            names.update(*(formula.names for name, formula in stage.let.items() if name in names))
            if stage.pay and not names.isdisjoint(POINTS):
                names |= stage.pay.names
    return {name for name, question in rules.questions.items() if name in names and not question.text}


def _measures(rules: Rules, turn: Turn, field: Field) -> list[Measure]:
    """The outcomes that an answer decides, given what the seat knows. Without one, the answer itself is measured."""
    stages = list(rules.stages)
    measures = list[Measure]()
    yet_to_change = set(POINTS).union(*(rules.stages[stage].let for stage in stages[stages.index(turn.stage) :]))
    known = rules.constants(turn.round)[turn.role] | dict(turn.view.values)
    known = {name: value for name, value in known.items() if name not in yet_to_change}
    for name, rule in rules.outcome_rules.items():
        is_aimed = field.target is not None or rule.who.group_reads or rule.value.group_reads
        if is_aimed or not rule.who.names <= known.keys() or rule.value.names - known.keys() != {field.name}:
            continue
        key, outcome = f"outcomes.{name}", rules.outcomes[name]
        if rules.work_out(f"{key}.who", rule.who, seated([known])[0]):
            scopes = [seated([known | {field.name: answer}])[0] for answer in field.values]
            by_answer = [float(rules.work_out(f"{key}.value", rule.value, scope, number)) for scope in scopes]
            measures.append(Measure(name, by_answer, outcome.high - outcome.low))
    return measures or questionnaire.answer_measures(field.name, field.values)
