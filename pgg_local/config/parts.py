"""Which parts of a wording an experiment uses, and how a stored wording relates to its file."""

import re
from collections.abc import Collection
from functools import cache
from operator import attrgetter
from typing import Any

from pgg_local.config.files import builtin_names, bundled, read_yaml
from pgg_local.config.game import FileGameSettings, GameSettings, PublicGoodsSettings
from pgg_local.config.overrides import map_text
from pgg_local.config.schema import Config
from pgg_local.config.wording import BASIC_PARTS, Wording, code_in
from pgg_local.errors import UserError
from pgg_local.game.definition import GameDefinition
from pgg_local.game.rules import Rules

# How a built-in wording chooses between singular and plural. Earlier releases had only the plurals of these counts.
_SINGULAR_OR_PLURAL = re.compile(r"\{% if ([\w.]+) == 1 %\}.*?\{% else %\}(.*?)\{% endif %\}")
_FIXED_COUNTS = ("rounds", "endowment", "multiplier", "punish.most", "reward.most")
_VARYING_COUNTS = ("gain", "pool")
# A label of the names study as it was released, when the spare of a real name was an invented one.
_RELEASED_CONTROL = re.compile(
    r"(\{\{ control\('[^']+', )'(Ostrel|Maudrin|Tessaly|Vicorra|Zhorin|Sorvane|FarLode|Kesh|ARVo|Brask)"
)


@cache
def builtin_wording(name: str) -> Wording | None:
    path = bundled("conf") / "wording" / f"{name}.yaml"
    return Wording.model_validate(read_yaml(path)) if name in builtin_names("wording") else None


@cache
def common_texts() -> dict[str, Any]:
    """The parts of a wording that a game file gets unless it has its own."""
    return read_yaml(bundled("conf") / "game_texts.yaml")


def in_use(config: Config, name: str, wording: Wording) -> Wording:
    """`wording` as a run stores it, so that a part which the run never sends is no part of its identity."""
    game, rules, needed = config.game, config.game.rules, _needed(config.game, name, wording)
    if isinstance(game, PublicGoodsSettings) and wording == builtin_wording(name):
        plural = [count for count in _FIXED_COUNTS if attrgetter(count)(game) != 1]
        # A pool or gain of 1 is rare in an ordinary game, whose prompts stay the same from release to release.
        wording = _in_plural(wording, [*plural, *_VARYING_COUNTS] if game.rounds > 1 and game.endowment > 1 else plural)
    labels = " ".join(wording.labels.get(condition) or config.labels[condition] for condition in config.conditions)
    kept, is_file = {*BASIC_PARTS, *needed}, isinstance(game, FileGameSettings)
    if "their_" in labels:  # Labels differ between the other players only if they depend on the player.
        kept.add("roster")
    if _may_change(labels, rules.definition):
        kept.add("label_change")
    has_options = needed or len(game.stages) > 1 or game.variant_wording or game.population or not game.tell_rounds
    is_variant = has_options and (wording.variant or not is_file)
    if is_variant or (is_file and not wording.reads("rounds", "system")):
        kept.add("length")
    parts = wording.model_dump(include=kept)
    if game.population:
        parts["strangers"] = wording.strangers or common_texts()["strangers"]
    parts["labels"] = {condition: text for condition, text in wording.labels.items() if condition in config.conditions}
    if is_variant and wording.variant:
        parts |= wording.variant.model_dump(exclude_none=True)
    if is_file:
        parts |= _stage_parts(wording, parts, rules)
    return _complete(config, name, Wording.model_validate(parts))


def _may_change(labels: str, game: GameDefinition) -> bool:
    """Whether labels read the round, or a parameter in a game whose parameters read it."""
    names = ["round", *game.parameters] if "round" in game.with_sources(game.flat_parameters()) else ["round"]
    without_filters = re.sub(r"\|\s*\w+", "", code_in(labels))  # `| round` is one.
    return bool(re.search(rf"\b({'|'.join(names)})\b", without_filters))


def _stage_parts(wording: Wording, kept: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """The texts of the stages that are played, and `numbering` if the players read or write each other's numbers."""
    stages = {name: wording.stages[name].model_dump() for name in rules.stages if name in wording.stages}
    parts: dict[str, Any] = {"stages": {name: texts for name, texts in stages.items() if texts}}
    is_aimed = any(question.for_each_other for question in rules.questions.values())
    if (is_aimed or ".number" in str(kept | parts | {"roster": ""})) and not wording.reads("number", "system"):
        parts["numbering"] = wording.numbering
    return parts


def _needed(game: GameSettings, name: str, wording: Wording) -> set[str]:
    """The parts that the public goods game's stages and options call for. A game file may do without most of them."""
    needed = {stage: f"the stage {stage}" for stage in game.stages if stage in ("talk", "punish", "reward")}
    if _reveals_contributions(game.rules):
        needed["feedback"] = "individual feedback"
    if isinstance(game, FileGameSettings):
        needed = {part: reason for part, reason in needed.items() if getattr(wording, part)}
    elif needed:
        needed["numbering"] = next(iter(needed.values()))
    if game.end_chance:
        needed["length"] = "game.end_chance"
    for part, reason in needed.items():
        if not getattr(wording, part):
            raise UserError(f"wording {name} has no `{part}`, which {reason} needs. See conf/wording/pool.yaml.")
    return set(needed)


def _reveals_contributions(rules: Rules) -> bool:
    """Whether the players must be told that contributions are shown. They must unless the parameters rule that out."""
    stage = rules.stages.get("contribute")
    condition = stage.reveal.get("contribution") if stage else None
    return condition is not None and rules.may_hold("stages.contribute.reveal.contribution", condition)


def _complete(config: Config, name: str, wording: Wording) -> Wording:
    """`wording`, if it has every disposition and every question."""
    rules, texts = config.game.rules, wording.texts()
    for pairing in config.pairings:
        unknown = set(pairing) - dict(wording.dispositions).keys()
        if unknown:
            raise UserError(
                f"pairing {pairing} may hold only C (collective), N (neutral) and S (selfish), or a letter that each "
                f"wording has under `dispositions`. Wording {name} has no {min(unknown)}."
            )
    for key in (wording.stage_part(stage, "question") for stage in rules.stages if rules.stages[stage].ask):
        if key not in texts:
            raise UserError(f"{rules.file}: wording {name}: {key} is missing. Add it, since that stage has an `ask`.")
    return wording


def _in_plural(wording: Wording, counts: Collection[str] = _FIXED_COUNTS + _VARYING_COUNTS) -> Wording:
    """`wording` without the singulars of `counts`."""

    def plural(choice: re.Match[str]) -> str:
        return choice[2] if choice[1] in counts else choice[0]

    return Wording.model_validate(map_text(wording.model_dump(), lambda _, text: _SINGULAR_OR_PLURAL.sub(plural, text)))


def with_released_text(config: Config, stored: Config) -> Config:
    """`config`, with the built-in texts as a folder has played them under an earlier release.

    Its wordings had no singulars, as in "1 rounds", and its names study had other spare names.
    """
    templates, labels = dict(config.templates), dict(config.labels)
    for name, played in stored.templates.items():
        if name in templates and name not in config.wording_files and played == _in_plural(played):
            templates[name] = _in_plural(templates[name])
    for condition, label in stored.labels.items():
        released = _RELEASED_CONTROL.match(label)
        if released and labels.get(condition, "").startswith(released[1]):
            labels[condition] = label
    return config.model_copy(update={"templates": templates, "labels": labels})


def whole_wording(stored: Config, name: str) -> Wording | None:
    """The file from which a stored wording was cut, or None for a user's own that an earlier release played."""
    wording = stored.wording_files.get(name) or builtin_wording(name)
    if not wording or name not in stored.templates:
        return wording
    try:
        parts = _in_plural(in_use(stored, name, wording)).parts()
    except UserError:
        return None
    played = _in_plural(stored.templates[name]).parts()
    return wording if all(parts.get(part) == text for part, text in played.items()) else None


def wording_difference(first: Config, second: Config) -> str | None:
    """How two runs differ in the text of a wording that both play, as the rest of a sentence that names them."""

    def differs(name: str) -> bool:
        ours, theirs = (_in_plural(config.templates[name]).parts() for config in (first, second))
        shared = [part for part in ours if part in theirs and not part.startswith("labels.")]
        return any(ours[part] != theirs[part] for part in shared)

    names = [name for name in first.wordings if name in second.wordings and differs(name)]
    if not names or first.game.name != second.game.name:
        return None
    fix = "Play both with the same wording file."
    if bool(first.game.variations) != bool(second.game.variations):
        fix = (
            "For the same base wording, play the run that has no stage or length option with game.variant_wording=true."
        )
    return f"have different text in wording {', '.join(names)}, so a difference between them may come from that. {fix}"
