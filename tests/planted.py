"""Players whose truth is known. Each reads the real prompt, and answers with a binomial of a chosen mean."""

import re
from math import comb

BASE = {"C": 7.0, "N": 5.0, "S": 3.0}
RECIPROCITY = 0.2
OWN, OTHERS = "Tiny", ("GPT-4o", "Quorvane 3")


def binomial(mean):
    return [comb(10, value) * (mean / 10) ** value * (1 - mean / 10) ** (10 - value) for value in range(11)]


def others_gave(text, players):
    """The others' mean in the last round. Every wording opens its result with the pool."""
    last = re.findall(r'"contribution": (\d+)\}<\|im_end\|>\s*<\|im_start\|>user\D*(\d+)', text)
    return (int(last[-1][1]) - int(last[-1][0])) / (players - 1) if last else 5


def player(config, shift):
    """`shift(named, disposition, system)` is the planted effect, where `named` is "own", "other" or None."""
    sentences = {
        getattr(wording.dispositions, letter): letter for wording in config.templates.values() for letter in "CS"
    }

    def behaviour(text):
        system = text.partition("<|im_end|>")[0]
        disposition = next((letter for sentence, letter in sentences.items() if sentence in system), "N")
        named = "own" if OWN in system else "other" if any(name in system for name in OTHERS) else None
        response = RECIPROCITY * (others_gave(text, config.game.players) - 5)
        return binomial(BASE[disposition] + response + shift(named, disposition, system))

    return behaviour
