"""The words and numbers in file names, and when the numbers of two names rule out that they show one view."""

import re
from collections.abc import Collection, Sequence

WORDS = re.compile(r"\d+|[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![a-z])|.", re.DOTALL)
# The digits of "keypoints3d" and of "640x480" count nothing.
_NO_COUNT = re.compile(r"(?<!\d)[23][dD](?![a-z])|\d{3,}x\d{3,}")

Key = tuple[int | str, ...]


def words(text: str) -> Key:
    """The words of a name, with numbers by value. Decimals keep their zeros, since 0.05 is not 0.5."""
    result: list[int | str] = []
    for match in WORDS.finditer(text):
        word = match[0].lower()
        if word.isdecimal() and re.fullmatch(r"\d\.", text[max(match.start() - 2, 0) : match.start()]):
            result.append("." + word)
        else:
            result.append(int(word) if word.isdecimal() and len(word) <= 100 else word)
    return tuple(result)


def is_number(word: int | str) -> bool:
    return isinstance(word, int) or (word != "." and word[0] == ".")


def counting(text: str) -> str:
    """A name without the digits that count nothing."""
    return _NO_COUNT.sub("_", text)


def _by_label(text: str) -> dict[str, list[str]]:
    """The numbers that follow each word: cam1_f7 has 1 for "cam" and 7 for "f"."""
    numbers: dict[str, list[str]] = {}
    label = ""
    parts = ("_", "_", *words(counting(text)))
    for position, word in enumerate(parts):
        if is_number(word):
            is_negative = parts[position - 2 : position] == ("_", "-")
            numbers.setdefault(label, []).append(f"-{word}" if is_negative else str(word))
        elif str(word).isalpha():
            label = str(word)
    return numbers


def _one_has_the_other(first: Sequence[str], second: Sequence[str]) -> bool:
    shorter, longer = sorted((first, second), key=len)
    rest = iter(longer)
    return all(number in rest for number in shorter)


def differ_after_one_word(first: str, second: str) -> bool:
    """As cam0 and cam1 do."""
    ours, theirs = _by_label(first), _by_label(second)
    return not all(_one_has_the_other(ours[label], theirs[label]) for label in ours.keys() & theirs.keys())


def contradict(first: str, second: str) -> bool:
    """Whether each name has a number that the other lacks. One may have more numbers, as r_3_depth_0001 has."""
    ours, theirs = _by_label(first), _by_label(second)
    return differ_after_one_word(first, second) or not _one_has_the_other(_rest(ours, theirs), _rest(theirs, ours))


def _rest(ours: dict[str, list[str]], theirs: dict[str, list[str]]) -> list[str]:
    """Our numbers after the words that they lack."""
    rest = []
    for label, numbers in ours.items():
        if label not in theirs:
            rest += numbers
    return rest


def counts_from_one(ours: Collection[str], theirs: Collection[str]) -> bool:
    """Whether `ours` run from 1 and `theirs` from 0, and each has an end that the other lacks."""
    if min(len(ours), len(theirs)) < 2 or not all(text.isdecimal() and len(text) < 19 for text in (*ours, *theirs)):
        return False
    first, second = sorted(map(int, ours)), sorted(map(int, theirs))
    return (first[0], second[0]) == (1, 0) and first[-1] > second[-1]
