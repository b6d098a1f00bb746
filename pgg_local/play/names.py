"""Control names: names that are like a model's own, and not of its family."""

import re


def control_name(own: str, model: str, name: str, spare: str = "", *relatives: str) -> str:
    """`name`, or else `spare` if the model is of its family, or of one of `relatives` by the same maker.

    Its words are joined by hyphens if those of the model's `own` display name are.
    """
    families = [re.split(r"[^A-Za-z]", name)[0], *relatives]
    related = spare and any(family.lower() in f"{own} {model}".lower() for family in families)
    chosen = spare if related else name
    return chosen.replace(" ", "-") if "-" in own and " " not in own else chosen
