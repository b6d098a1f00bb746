"""Hide from the judge whom a player thought it was playing with."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pgg_local.config.files import bundled, read_yaml

MASK = "the other player"
_DETERMINER = r"(?:the|an?|another|my|our|your|other|fellow|same|identical)"
_SELF = r"(?:myself|yourself|itself|ourselves|me|you)"
# Not \b, which finds no edge between a name and the Chinese around it.
_START, _END = r"(?<![a-z0-9])", r"(?![a-z0-9])"
_PLURAL = re.compile(r"(?i)\b(?:agents|players|ais|copies|humans|instances|models|opponents|people)\b")
_QUALIFIED = re.compile(r"(?i)\b(?:each|either|neither|every|any|one|(?:a|an) [\w-]+) $")
_PART = re.compile(r"\w+(?:\.\d+)?")
# The lists of words in conf/masks.yaml.
_Lists = Mapping[str, list[str]]
_MASKED = rf"{MASK}s?"
_REPEATED = re.compile(rf"({_MASKED})(?: \({_MASKED}\)|, (?:who is )?{_MASKED},| (?:named|called) {_MASKED})")


def _either(patterns: Iterable[str]) -> str:
    """A pattern for any of `patterns`, the longest first. With no patterns it matches nothing."""
    return f"(?:{'|'.join(sorted(set(patterns), key=lambda text: (-len(text), text))) or '(?!)'})"


def _phrase(text: str) -> str:
    """A label as a player would repeat it: after any article, and with "you" turned into "me"."""
    words = re.sub(rf"(?i)^(?:{_DETERMINER}\s+)+", "", text.strip()).split()
    turned = {"you": _SELF, "yourself": _SELF, "your": "(?:your|my)"}
    return r"[\s-]+".join(turned.get(word.lower(), re.escape(word)) for word in words)


def _stem(part: str) -> str:
    """The letters that start a part of a name, as "Qwen" does "Qwen3", if there are three or more."""
    match = re.match(r"[^\W\d_]{3,}", part)
    return match[0] if match else ""


def _stem_pattern(part: str, leads: bool) -> str:
    """A pattern for a part of a name. One that could be an ordinary word, such as "Thinking", must look like a name.

    It then needs its capital. Unless it `leads` the name, it must not owe that to the start of a sentence.
    """
    stem = _stem(part)
    if stem != part or not (stem.istitle() or stem.islower() or stem.isupper()):
        return re.escape(stem)
    return ("" if leads else r"(?<=[\w,;(/-][ (/_-])") + f"(?-i:{re.escape(stem.title())}|{re.escape(stem.upper())})"


def _any_of(words: Iterable[str]) -> str:
    return _either(map(re.escape, words))


def _family(lists: _Lists, parts: Sequence[str], texts: Sequence[str]) -> str:
    """A pattern for a family or a maker, with any number that is joined to it: "Claude", "Qwen2.5", "meta-llama"."""
    common = {"", "the", *lists["suffixes"], *lists["players"], *(name.lower() for name in lists["capitalised"])}
    leading = {_stem(word) for text in texts for word in re.findall(r"(?:^|/)(\w+)", text)}
    of_run = [_stem_pattern(part, _stem(part) in leading) for part in parts if _stem(part).lower() not in common]
    capitalised = [f"(?-i:{name})" for name in lists["capitalised"]]
    stem = _either([*map(re.escape, lists["names"]), *of_run, *capitalised])
    return rf"(?:meta-(?=llama))?{stem}(?:\d[a-z0-9]*(?:\.\d+)?)?"


def _version(lists: _Lists, parts: Sequence[str]) -> str:
    """A pattern for what follows a family: "-v0.3", " 235B", " Instruct". In "Claude 4 points", 4 is no version."""
    number = r"[-_]v?\d[a-z0-9]*(?:\.\d+)?"
    size = r"(?:a?\d+(?:\.\d+)?[bemo])"
    suffix = _any_of([*lists["suffixes"], *(part for part in parts if re.search(r"\d", part))])
    return rf"{number}|[ _-](?:{size}|{suffix}(?!\.\d| points?{_END}))|[-_]{_any_of(parts)}"


def _mention(name: str, version: str, noun: str, models: Sequence[str], labels: Sequence[str]) -> str:
    """A pattern for a whole mention of another player: "Claude", "another GPT-4o instance", "a copy of myself"."""
    whole = rf"{_either(map(_phrase, [*models, *labels]))}s?"
    oneself = rf"(?:(?<=against )|(?<=playing with ))(?:myself|itself)|versions?(?= of {_SELF})"
    term = rf"(?:{name}|{whole}|{noun}|{oneself}){_END}"
    # A label of several words is tried first, since it may only start with a name or a noun.
    long_label = rf"{_either(_phrase(label) for label in labels if ' ' in label)}s?{_END}(?![-.]\w)"
    of_whom = rf" of (?:{_DETERMINER} )*(?:{_SELF}{_END}|{term})"
    continued = rf"(?:[ -](?:{term}|players?{_END})|{version}{_END}|{of_whom})*"
    return rf"(?:{_DETERMINER} )*(?:{long_label}|{term}){continued}"


class Mask:
    """Turns every name, label and word for another player into one phrase, with its article and version."""

    def __init__(self, models: Iterable[str], labels: Iterable[str]) -> None:
        lists = read_yaml(bundled("conf") / "masks.yaml")
        models, labels = list(models), [label for label in labels if label.strip()]
        # The parts that can count alone: "Qwen3" and "4B" of a model's name, and only the proper nouns of a label.
        parts = _PART.findall(" ".join(models))
        parts += [part for part in _PART.findall(" ".join(labels)) if not part.islower()]
        family, version = _family(lists, parts, [*models, *labels]), _version(lists, parts)
        name = rf"(?:{family}|4o|a?\d+b)(?:(?:[ /_-]{family}|{version}){_END})*"
        noun = rf"{_any_of(lists['players'])}s?"
        mention = _mention(name, version, noun, models, labels)
        other_player = rf"(?:the |an)?other players?{_END}(?: {name}{_END})?"
        self._pattern = re.compile(rf"{_START}(?:{mention}|{other_player})", re.IGNORECASE)
        self._bare = re.compile(rf"{noun}(?: {noun})*", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        masked = _REPEATED.sub(r"\1", self._pattern.sub(self._replacement, text))
        return re.sub(rf"(^|[.!?]\s+|\n){MASK}", rf"\1{MASK.capitalize()}", masked)

    def _replacement(self, match: re.Match[str]) -> str:
        """The mask for a match. "Both agents" and "a rational agent" may include the writer, so they become players."""
        plural = "s" if _PLURAL.search(match[0]) else ""
        before = match.string[max(match.start() - 40, 0) : match.start()]
        if self._bare.fullmatch(match[0]) and (plural or _QUALIFIED.search(before)):
            return f"player{plural}"
        return MASK + plural
