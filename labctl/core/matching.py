"""The rules of `--match`: whether a model's answer is the expected one. `batch` and `quality` share them."""

import re
from collections.abc import Callable
from decimal import Decimal

from labctl.core.errors import InputError

DEFAULT_MATCH = "exact"

# Chinese, Japanese and Korean attach other characters to a word without a space, so theirs do not count.
_WORD_CHARACTER = r"[^\W_\u2e80-\uffff]"
# A minus sign after a digit or a letter is a dash, as in "3-4".
_NUMBER = re.compile(r"((?<![\w)])[-−])?[$€£]?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# "A" and "I" are also words, so they are no choice if an ordinary word follows.
_LETTER = r"(?<![\w'\u2019-])(?![AI] (?!is\b|or\b|and\b|because\b)[a-z])([A-J])(?![\w'\u2019-])"
# The ways in which an answer names its choice, the clearest first.
_LONE_LETTER = re.compile(r"\W*([A-Ja-j])\W*")
_STATED_CHOICE = re.compile(rf"(?i:answer|correct (?:option|choice))(?i: is)?\W*(?i:option )?{_LETTER}(?! or\b)")
_LEADING_CHOICE = re.compile(r"^\W*([A-J])\**[).:]", re.MULTILINE)


def _normalized(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _contains(answer: str, expected: str) -> bool:
    """Only whole words and whole numbers count: "no" is not in "know", and "5" is not in "2.5"."""
    wanted = re.escape(_normalized(expected) or expected.strip())
    before, after = rf"(?<!{_WORD_CHARACTER})(?<!\d[.,](?=\d))", rf"(?!{_WORD_CHARACTER})(?!(?<=\d)[.,]\d)"
    return bool(re.search(before + wanted + after, _normalized(answer)))


def _last_number(text: str) -> Decimal | None:
    if not (numbers := _NUMBER.findall(text)):
        return None
    sign, digits = numbers[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def _choice(text: str) -> str | None:
    """None if the text names no letter, or several without saying which one is the answer."""
    if lone := _LONE_LETTER.fullmatch(text):
        return lone[1].upper()
    if stated := _STATED_CHOICE.findall(text):
        return str(stated[-1])
    letters = set(_LEADING_CHOICE.findall(text) or re.findall(_LETTER, text))
    return letters.pop() if len(letters) == 1 else None


# What each rule reads from the answer and from the expected text. The two match if that is equal.
_READERS: dict[str, Callable[[str], object]] = {"exact": _normalized, "number": _last_number, "choice": _choice}
MATCH_RULES = ("exact", "contains", "number", "choice")
MATCH_HELP = f"How answers are compared with --expected: {', '.join(MATCH_RULES)}. [{DEFAULT_MATCH}]"


def matches(rule: str, answer: str, expected: str) -> bool:
    if rule == "contains":
        return _contains(answer, expected)
    found = _READERS[rule](answer)
    return found is not None and found == _READERS[rule](expected)


def check_expected(rule: str, expected: str, where: str) -> None:
    """Raises InputError if no answer could match. An empty cell is allowed, because its row is not counted."""
    if expected.strip() and rule in _READERS and _READERS[rule](expected) is None:
        needed = "a number" if rule == "number" else "a letter from A to J"
        raise InputError(f"{where}: --match {rule} needs {needed} as the expected answer, not {expected[:40]!r}")
