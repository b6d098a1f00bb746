"""Which parts of a wording an experiment uses."""

from pgg_local.config.schema import Config
from pgg_local.config.wording import BASIC_PARTS, Wording
from pgg_local.errors import UserError


def in_use(config: Config, name: str) -> Wording:
    """The wording `name` as a run stores it, so that a part which the run never sends is no part of its identity."""
    wording, game, needed = config.templates[name], config.game, _needed(config)
    for part, reason in needed.items():
        if not getattr(wording, part):
            raise UserError(
                f"wording {name} has no `{part}`, which {reason} needs. Add it, as in conf/wording/pool.yaml."
            )
    for pairing in config.pairings:
        if unknown := set(pairing) - dict(wording.dispositions).keys():
            raise UserError(
                f"pairing {pairing} may hold only C (collective), N (neutral) and S (selfish), or a letter that each "
                f"wording has under `dispositions`. Wording {name} has no {min(unknown)}."
            )
    kept = {*BASIC_PARTS, *needed, *(["length"] if game.variations else [])}
    # Labels differ between the other players only if they depend on the player.
    if any("their_" in config.label(condition, name) for condition in config.conditions):
        kept.add("roster")
    parts = wording.model_dump(include=kept)
    parts["labels"] = {each: text for each, text in wording.labels.items() if each in config.conditions}
    if game.variations and wording.variant:
        parts |= wording.variant.model_dump(exclude_none=True)
    return Wording.model_validate(parts)


def _needed(config: Config) -> dict[str, str]:
    """The parts without which the game cannot be told, each with the setting that calls for it."""
    game = config.game
    needed = {stage: f"the stage {stage}" for stage in game.stages if stage != "contribute"}
    if game.rules.individual_feedback:
        needed["feedback"] = "individual feedback"
    if needed:
        needed["numbering"] = next(iter(needed.values()))
    return needed | ({"length": "game.end_chance"} if game.end_chance else {})
