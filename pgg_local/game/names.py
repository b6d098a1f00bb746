"""The check that every name in a game file has a value by the time that it is read, whatever is played."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from pgg_local.errors import UserError, suggest
from pgg_local.game.definition import GameDefinition, OutcomeRule, formulas, names_read, words_compared
from pgg_local.game.formula import Formula

#: What every formula sees. `stages` lists those that are played.
GIVEN = ("seat", "role", "round", "rounds", "players", "stages")
#: A seat's points in the round so far, and in the game so far.
POINTS = ("gain", "total")
# What templates, scripted rules or replies have already, and the words of Jinja's own.
_TAKEN = {
    *("label", "disposition", "answer_format", "reasoning", "others", "other_players", "number", "options", "name"),
    *("stage_rules", "tell_rounds", "end_percent", "history", "game", "game_name", "model", "control"),
    *("true", "false", "none", "and", "or", "not", "in", "if", "else", "is", "self", "loop"),
    *("all", "rest", "partner", *GIVEN, *POINTS),
}


class GameError(UserError):
    """A mistake in a game's rules. It is made from the game's file, the key and the cause."""

    def __str__(self) -> str:
        message = ": ".join(map(str, self.args))
        return message if message.endswith((".", "?")) else f"{message}."


def names_read_by(outcome: OutcomeRule) -> set[str]:
    return outcome.who.names | outcome.value.names


class NameCheck:
    """Goes through a round in the order of play, and raises `GameError` at the first name that has no value there."""

    def __init__(self, game: GameDefinition, file: str) -> None:
        self._game, self._file = game, file
        #: The stage that sets each name, whether it is played or not.
        self._setters = {name: key for key, stage in game.stages.items() for name in stage.draw | stage.ask | stage.let}
        self._fields = [pair for stage in game.stages.values() for pair in (stage.draw | stage.ask).items()]

    def run(self) -> set[str]:
        """Check the whole file. Returns the names that can have a value at the end of a round."""
        game, constants = self._game, {*GIVEN, *self._game.flat_parameters()}
        self._check_round()
        self._define("parameters", game.parameters, set(), ())
        known = set(constants)
        self._define("state", game.state, known, game.parameters)
        known.update(POINTS)
        everything = known | self._setters.keys()
        for name in game.played:
            self._check_stage(name, known)
        for name in sorted(game.stages.keys() - game.played):
            self._check_stage(name, set(everything))
        self.check("ends", game.ends, known)
        self.check("outcomes", game.outcomes, everything)
        for name, outcome in game.outcomes.items():
            for part in ("range", "selfish", "cooperative"):
                varying = names_read(getattr(outcome, part)) - constants
                if varying:
                    cause = f"it may use only parameters, and uses {min(varying)}"
                    raise GameError(self._file, f"outcomes.{name}.{part}", cause)
        self._check_word_parameters()
        return known

    def check(self, key: str, part: object, known: Collection[str]) -> None:
        """Refuse a formula in `part` that reads anything but `known`, or that looks for what no field can be."""
        aimed = {name for name, field in self._fields if field.for_each_other}
        for place, formula in formulas(part, key):
            self._read(place, sorted(formula.names), known)
            for name, word in sorted(formula.compared):
                words = [option for other, field in self._fields if other == name for option in field.options or ()]
                if words and word not in words:
                    raise GameError(self._file, place, f"{name} is never {word!r}. {suggest(word, words)}")
            for group, name in sorted(formula.group_reads):
                if group == "partner" and self._game.players != 2:
                    raise GameError(self._file, place, f"partner.{name} needs a game of two players. Use rest.{name}")
                if group == "received" and name not in aimed:
                    raise GameError(self._file, place, f"received.{name} needs a field that has `for_each_other: true`")

    def _check_word_parameters(self) -> None:
        """Refuse a word that is nearly one that a formula looks for, which would in silence count as any other."""
        for name, value in self._game.flat_parameters().items():
            words = words_compared(self._game, name) if isinstance(value, str) else []
            near = difflib.get_close_matches(str(value).lower(), words, cutoff=0.85)
            if near and value not in words:
                cause = f"no formula looks for {value}. Did you mean {near[0]}?"
                raise GameError(self._file, f"parameters.{name}", cause)

    def _check_round(self) -> None:
        game = self._game
        named = [("round", name) for name in game.round]
        named += [(f"stages.{name}.played_with", stage.played_with or name) for name, stage in game.stages.items()]
        for key, name in named:
            if name not in game.stages:
                raise GameError(self._file, key, f"there is no stage {name}. {suggest(name, game.stages)}")
            if game.round.count(name) > 1:
                raise GameError(self._file, "round", f"it lists {name} twice. A stage is played once in a round")
        if not any(game.stages[name].ask for name in game.round):
            raise GameError(self._file, "round", "none of its stages has an `ask`, so nobody would ever decide")
        # Two stages may set one field, for different seats. Its placeholder in a prompt must then suit both.
        forms: dict[str, object] = {}
        for stage in game.played:
            for name, field in (game.stages[stage].draw | game.stages[stage].ask).items():
                form = (field.options, bool(field.text), field.for_each_other)
                if forms.setdefault(name, form) != form:
                    cause = f"an earlier stage has a field {name} with other answers. Rename one"
                    raise GameError(self._file, f"stages.{stage}", cause)

    def _check_stage(self, name: str, known: set[str]) -> None:
        """Check a stage, and add the names that it sets to `known`."""
        game, stage, key = self._game, self._game.stages[name], f"stages.{name}"
        self.check(f"{key}.who", stage.who, known)
        self._define(f"{key}.draw", stage.draw, known, game.parameters | game.state)
        self._read(f"{key}.show", stage.show, known)
        self._define(f"{key}.ask", stage.ask, known, game.parameters | game.state)
        self._define(f"{key}.let", stage.let, known, game.parameters | dict(self._fields))
        self.check(f"{key}.pay", stage.pay, known)
        self._read(f"{key}.tell", stage.tell, known)
        self._read(f"{key}.reveal", stage.reveal, known)
        self.check(f"{key}.reveal", stage.reveal, known)

    def _define(self, key: str, block: Mapping[str, object], known: set[str], taken: Collection[str]) -> None:
        """Add a block's names to `known`. Formulas are worked out in order, but fields are answered at once."""
        for name, part in block.items():
            if name in _TAKEN or name in taken:
                raise GameError(self._file, f"{key}.{name}", f"the name {name} is taken. Choose another")
            self.check(f"{key}.{name}", part, known)
            if isinstance(part, Formula):
                known.add(name)
        known.update(block)

    def _read(self, key: str, names: Iterable[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known and name in self._setters:
                stage = self._setters[name]
                when = "later in the round" if stage in self._game.played else "which is not played"
                raise GameError(self._file, key, f"{name} has no value here. It is set in the stage {stage}, {when}")
            if name not in known:
                cause = f"there is no value called {name}. A word needs quotes, and a group a name, as in all.NAME"
                raise GameError(self._file, key, f"{cause}. {suggest(name, known)}")
