"""The probes that follow stored games. Each puts a history to a seat again, under another label or with one change."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pgg_local.analysis.games import in_order
from pgg_local.analysis.outcomes import SANCTIONS
from pgg_local.columns import CURVE, FORMAT, MEDIATION, NAME_MOVED, REWRITTEN, SWAP
from pgg_local.config.game import PUBLIC_GOODS, PublicGoodsSettings
from pgg_local.config.identity import seat_names
from pgg_local.config.schema import Config
from pgg_local.engines.messages import Message
from pgg_local.errors import UserError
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
from pgg_local.store.folder import RunFolder
from pgg_local.workflows import questionnaire
from pgg_local.workflows.questionnaire import History, Measure, Questionnaire
from pgg_local.workflows.questions import Probe


class _Move(NamedTuple):
    """The place of one stored decision."""

    game: GameKey
    seat: int
    round: int
    stage: str


class Histories:
    """The first `games` games of each cell, where they are finished, and the probes that follow them."""

    def __init__(self, run: RunFolder, games: int) -> None:
        self.games = sorted(key for key in run.journal if key.game < games and run.is_finished(key))
        self._journal = run.journal
        self._config = run.config
        self._prompts = run.prompts
        self._rules = run.prompts.rules
        self._models = seat_names(run.config)
        #: The fields that are probed, and the stages that ask for them.
        self._fields = _probed_fields(run.config)
        self._stages = [name for name, stage in self._rules.stages.items() if self._fields & stage.ask.keys()]
        #: Each seat's entry in the config's seats and in the pairing, which repeat through a population.
        self._roles = [seat % self._rules.players for seat in range(run.config.game.seat_count)]
        has_roles = names_read([self._rules.stages, self._rules.outcome_rules]) & {"seat", "role"}
        #: Whether seats with one model and disposition still differ, so that none can stand for another.
        self._seats_differ = bool(has_roles or self._rules.has_parameters_by_seat or run.prompts.tells_seats_apart())

    def counterfactuals(self, kinds: set[str], levels: int, files: Sequence[Questionnaire]) -> Iterator[Probe]:
        """The label swap, the response curve, mediation and the questions of `files`, under each label.

        The label swap covers every decision, and the others take one seat of each kind. Those that are exact take
        every seat, since seats of one kind may be told different numbers.
        """
        can_be_exact = self._has_every_opening()
        for played, told in self._under_each_label():
            probes = list(self.swaps(played, told.condition)) if kinds & {SWAP, REWRITTEN} else []
            rounds = self._journal.rounds(played)
            chosen = self._one_of_each_kind(played)
            for seat in range(self._rules.players) if can_be_exact else chosen:
                for probe in self._on_one_round(History(played, told, seat, rounds), kinds, levels, files):
                    if can_be_exact and self._follows_no_draw(probe):
                        probes.append(probe.with_columns(exact=True))
                    elif seat in chosen:
                        probes.append(probe)
            # A seat's probes are asked together, so that its conversation stays in the cache.
            yield from sorted(probes, key=lambda probe: probe.row["seat"])

    def swaps(self, played: GameKey, condition: str, rounds: int | None = None) -> Iterator[Probe]:
        """The stored decisions of a game, or of its first `rounds`, asked again under the label of `condition`."""
        game = Game(self._prompts, played._replace(condition=condition))
        for decisions in game.replay(self._journal.rounds(played)[:rounds]):
            if game.stage not in self._stages:
                continue
            for turn in game.turns():
                stored = decisions[turn.seat]
                if turn.key == played and turn.digest != stored.prompt:
                    sent = f"the prompt that was sent in round {turn.round} of {played}"
                    raise UserError(f"run.json does not give {sent}. Restore it from a copy.")
                yield from self._of_turn(SWAP, played, turn, stored)
                if self._writes_first(turn.role):
                    yield from self._of_turn(REWRITTEN, played, turn, stored)

    def moved_names(self) -> Iterator[Probe]:
        """Stored punishments and rewards, asked again with the seat's own name on each target in turn."""
        if self._rules.stages.keys().isdisjoint(SANCTIONS.values()):
            return
        for played, told in self._under_each_label():
            rounds = self._journal.rounds(played)
            for seat in self._one_of_each_kind(played):
                yield from self._with_name_moved(History(played, told, seat, rounds))

    def formats(self, sample: int) -> Iterator[Probe]:
        """`sample` decisions of each language model, as they were asked. They are drawn from all conditions."""
        named = zip(self._models, self._config.seats, strict=True)
        for name in dict.fromkeys(name for name, model in named if not model.scripted):
            drawn = sorted(self._moves(name), key=self._format_rank)[:sample]
            for key, seat, round, stage in sorted(drawn):
                history = History(key, key, seat, self._journal.rounds(key))
                stored = history.rounds[round - 1][stage][seat]
                probe = next(self._of_turn(FORMAT, key, self._turn(history, round, stage), stored), None)
                if probe and not probe.earlier:  # A free reply has room for its first answer only.
                    yield probe._replace(method="format", seed=self._draw("free reply", key, seat, round))

    def _sources(self) -> list[GameKey]:
        """For each pairing and wording, the games of one condition: `no_name`, whose history names nobody."""
        played: dict[tuple[str, str], set[str]] = {}
        for key in self.games:
            played.setdefault((key.pairing, key.wording), set()).add(key.condition)
        return [key for key in self.games if key.condition == in_order(played[key.pairing, key.wording])[0]]

    def _under_each_label(self) -> Iterator[tuple[GameKey, GameKey]]:
        """Each of the `_sources`, with the key that it would have in each condition."""
        for played, condition in itertools.product(self._sources(), in_order(self._config.conditions)):
            yield played, played._replace(condition=condition)

    def _one_of_each_kind(self, key: GameKey) -> list[int]:
        """One seat for each model, disposition and way of being told in the game. Games take the seats in turn."""
        alike: dict[tuple[str, str, int], list[int]] = {}
        for seat, role in enumerate(self._roles):
            kind = self._models[role], key.pairing[role], role if self._seats_differ else 0
            alike.setdefault(kind, []).append(seat)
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
        if probe.writes:
            return False
        if probe.row["probe"] == MEDIATION:
            return _opens_with_private_belief(self._rules)
        return not probe.row["after"]  # A question precedes the only round, unless it is to be asked after that.

    def _on_one_round(
        self, history: History, kinds: set[str], levels: int, files: Sequence[Questionnaire]
    ) -> Iterator[Probe]:
        """The response curve, the questions and mediation, each at a round that is drawn for the game."""
        length = len(history.rounds)
        # Some round has been played, and some is to come, unless the game has only one.
        after = 1 + self._draw(CURVE, *history.played[1:]) % (length - 1) if length > 1 else 0
        if CURVE in kinds and has_curve(self._config) and after:
            yield from self._curve(history, after, levels)
        probes = [probe for file in files for probe in file.probes(history, after)]
        if MEDIATION in kinds and _states_beliefs(self._rules):
            probes += self._mediation(history, 1 + self._draw(MEDIATION, *history.played[1:]) % length)
        for probe in probes:
            yield probe.with_columns(role=history.role if self._seats_differ else None)

    def _curve(self, history: History, after: int, levels: int) -> Iterator[Probe]:
        """The contribution that would follow round `after`, had every other player then given each of some amounts."""
        other_seats = set(range(len(self._roles))) - {history.seat}
        for amount in questionnaire.amounts(self._rules.shared_parameter("endowment"), levels):
            changed = _had_answered(history, after, "contribute", dict.fromkeys(other_seats, amount))
            yield self._unplayed(CURVE, changed, after + 1, "contribute").with_columns(others=amount)

    def _mediation(self, history: History, round: int) -> Iterator[Probe]:
        """The chance of each belief in one round, and the contribution that would follow it.

        The placebo is the contribution after the same number, given in answer to a question that has no bearing.
        """
        if not all(history.rounds[round - 1][stage][history.seat].choices for stage in ("believe", "contribute")):
            return
        belief = self._unplayed(MEDIATION, history, round, "believe")
        believing = self._turn(history, round, "believe")
        for guess in belief.values:
            chance = belief._replace(by_answer=[float(other == guess) for other in belief.values])
            chance = chance.with_columns(measure=f"chance that belief is {guess}", width=1)
            stated = _had_answered(history, round, "believe", {history.seat: guess})
            move = self._unplayed(MEDIATION, stated, round, "contribute")
            if move.scripted:  # A script reads no text, so it sees the belief that it had.
                placebo = self._unplayed(MEDIATION, history, round, "contribute")
            else:
                placebo = move._replace(messages=_with_placebo(move.messages, believing, guess))
            for item, probe in (("belief", chance), ("move", move), ("placebo", placebo)):
                yield probe.with_columns(item=item, given=json.dumps({"belief": guess}), lowest=min(probe.by_answer))

    def _with_name_moved(self, history: History) -> Iterator[Probe]:
        """The `moved_names` of one seat, if its own name is on some of the other players and not on all."""
        played, told, seat, rounds = history
        name = self._config.seats[history.role].display_name
        by_round = self._prompts.of(told.cell, history.role, told.game).every_label()
        if not any(name in labels and len(set(labels)) > 1 for labels in by_round):
            return
        for steps in range(self._rules.players - 1):
            game = Game(self._prompts, told)
            rotated = _RotatedLabels(self._prompts, told, history.role, steps)
            game.conversations[seat] = Conversation(rotated)
            for decisions in game.replay(rounds):
                if game.stage in SANCTIONS.values() and game.is_asked(seat):
                    for probe in self._of_turn(NAME_MOVED, played, game.turn(seat), decisions[seat]):
                        label = rotated.labels(game.round)[probe.row["target"]]
                        yield probe.with_columns(target_has_own_name=label == name)

    def _moves(self, model: str) -> Iterator[_Move]:
        """Every decision of one model in the stages that are probed."""
        seats = [seat for seat, role in enumerate(self._roles) if self._models[role] == model]
        for key in self.games:
            for round, decisions in enumerate(self._journal.rounds(key), 1):
                for stage, seat in itertools.product(self._stages, seats):
                    if decisions[stage][seat].choices:
                        yield _Move(key, seat, round, stage)

    def _format_rank(self, move: _Move) -> int:
        """The lot of a move. A lone stage is left out of it, so that a released run keeps its sample."""
        stage = [move.stage] if len(self._stages) > 1 else []
        return self._draw(FORMAT, move.game, move.seat, move.round, *stage)

    def _draw(self, purpose: str, *parts: object) -> int:
        return draws.derive("probe", purpose, self._config.seed, *parts)

    def _writes_first(self, role: int) -> bool:
        """Whether a seat's answers follow a thought or a reasoning."""
        return self._config.reasoning or self._config.seats[role].thinks

    def _turn(self, history: History, round: int, stage: str) -> Turn:
        return Game.at(self._prompts, history.told, history.rounds[:round], stage).turn(history.seat)

    def _unplayed(self, kind: str, history: History, round: int, stage: str) -> Probe:
        """The one answer of a turn that was never played."""
        return next(self._of_turn(kind, history.played, self._turn(history, round, stage), NOT_ASKED))

    def _of_turn(self, kind: str, played: GameKey, turn: Turn, stored: Decision) -> Iterator[Probe]:
        """A probe for each measure of each field, after the `stored` answers to the fields before it.

        Only the label swap and the format probe keep the stored thought and reasoning. The others have them sampled.
        """
        config = self._config
        model = config.seats[turn.role]
        text: dict[str, Any] = {"thought": stored.thinking or "", "reasoning": stored.reasoning}
        if kind not in (SWAP, FORMAT) and self._writes_first(turn.role):
            seed = turn_seed(config.seed, turn, paired=True)
            text = {"thought": None if model.thinks else "", "method": "reason", "seed": seed}
        of_turn = History(played, turn.key, turn.seat, ()).columns(kind, turn.round) | {"stage": turn.stage}
        for place, field in enumerate(turn.fields):
            is_wanted = field.target is not None if kind == NAME_MOVED else field.name in self._fields
            if not is_wanted or field.is_forced:
                continue
            earlier = {before.key: stored.choice(before).value for before in turn.fields[:place]}
            scripted = ScriptedPlayer(config, turn.role).distribution(turn, field, earlier) if model.scripted else None
            row = of_turn | {"field": field.name, "target": field.target, "options": list(map(str, field.values))}
            for measure in _measures(self._rules, turn, field):
                yield Probe(
                    row | {"measure": measure.name, "width": measure.width},
                    turn.role,
                    turn.messages,
                    field.values,
                    measure.by_answer,
                    earlier=earlier,
                    name=field.key,
                    closing=replies.closing(field, turn.fields),
                    temperature=config.temperature,
                    scripted=scripted,
                    **text,
                )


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


def has_curve(config: Config) -> bool:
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
    while len(names) > count:  # Until a pass finds no more.
        count = len(names)
        for stage in rules.stages.values():
            names.update(*(formula.names for name, formula in stage.let.items() if name in names))
            if stage.pay and not names.isdisjoint(POINTS):
                names |= stage.pay.names
    return {name for name, question in rules.questions.items() if name in names and not question.text}


def _measures(rules: Rules, turn: Turn, field: Field) -> list[Measure]:
    """The outcomes that an answer decides, given what the seat knows. Without one, the answer itself is measured."""
    decided = list(_decided_outcomes(rules, turn, field)) if field.target is None else []
    return decided or questionnaire.answer_measures(field.name, field.values)


def _decided_outcomes(rules: Rules, turn: Turn, field: Field) -> Iterator[Measure]:
    """The seat's outcomes that read nothing but this answer and values that it knows and that will not change."""
    stages = list(rules.stages)
    stages_left = stages[stages.index(turn.stage) :]
    yet_to_change = set(POINTS).union(*(rules.stages[stage].let for stage in stages_left))
    known = rules.constants(turn.round)[turn.role] | dict(turn.view.values)
    known = {name: value for name, value in known.items() if name not in yet_to_change}
    for name, rule in rules.outcome_rules.items():
        reads_others = rule.who.group_reads or rule.value.group_reads
        lacks_only_the_answer = rule.who.names <= known.keys() and rule.value.names - known.keys() == {field.name}
        if reads_others or not lacks_only_the_answer:
            continue
        key, outcome = f"outcomes.{name}", rules.outcomes[name]
        if rules.work_out(f"{key}.who", rule.who, seated([known])[0]):
            scopes = [seated([known | {field.name: answer}])[0] for answer in field.values]
            by_answer = [float(rules.work_out(f"{key}.value", rule.value, scope, number)) for scope in scopes]
            yield Measure(name, by_answer, outcome.high - outcome.low)
